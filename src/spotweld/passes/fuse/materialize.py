"""Chooses the values to materialize, in a stage of their own. The rest are recomputed inline."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from spotweld.ir.graph import (
    Call,
    Concat,
    Constant,
    External,
    Graph,
    Input,
    Map,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Search,
    Store,
    Strided,
    at,
    leaves,
    positions,
)
from spotweld.ir.index import ZERO
from spotweld.ir.ops import PRIMITIVES
from spotweld.ops.skinny import MOST_ROWS
from spotweld.options import FusionOptions
from spotweld.passes.layouts import Grain

_LONG_RUN = 256
_COST_PER_VECTOR = 32  # that is lost among the work on its elements
_COST_PER_STENCIL = 16  # that is cheaper to redo at each tap than to write and read
_COST_OF_TAPS_ON_CPU = 48  # the same, for all taps together
_MANY_TAPS = 10
_MOST_LOADS = 30  # for each element of a stencil over a stencil, which two passes would not need
_COST_TO_WRAP = 12  # of a load that must look for where its index wraps around
_COST_PER_PART = 5  # of a concat past two: its tests, its load and its choice
_COST_OF_PARTS = 64  # that is cheaper than writing parts of sectors
_SECTOR = 32  # bytes. A GPU reads one that a kernel writes only part of.
_MAX_DEPTH = 64  # inlining recurses
_LARGE = 1 << 16  # elements, from which repeated arithmetic costs more than a launch


@dataclass(frozen=True)
class _Recipe:
    """What it takes to compute a value where it is used."""

    work: dict[Node, tuple[float, int]]  # cost and operations, for each use at another position
    views: dict[tuple[Node, Node], int]  # the bytes read of each source through each last view
    depth: int = 0

    @cached_property
    def reads(self) -> dict[Node, int]:
        """Bytes, by source. The taps of a strided window each take a part."""
        found = Counter[Node]()
        for (source, _), size in self.views.items():
            found[source] = min(found[source] + size, source.likely_bytes)
        return found

    @property
    def cost(self) -> float:
        return sum(cost for cost, _ in self.work.values())

    @property
    def size(self) -> int:
        return sum(size for _, size in self.work.values())


class _Lifetimes:
    """When each value is read, through views and wider casts. Time advances at each call."""

    def __init__(self, graph: Graph, users: Mapping[Node, list[Node]]) -> None:
        ticks = accumulate(int(isinstance(node, Call)) for node in graph.nodes)
        self.now = dict(zip(graph.nodes, ticks, strict=True))
        self.first: dict[Node, float] = {}
        self.last: dict[Node, float] = {}
        outputs = {x for x in leaves(graph.outputs) if isinstance(x, Node)}
        for node in reversed(graph.nodes):
            is_kept = node in outputs or (isinstance(node, Input) and not node.is_donated)
            times = [math.inf] if is_kept else []
            for user in users[node]:
                widens = isinstance(user, Map) and user.op == "cast"
                widens &= user.dtype.size > node.dtype.size
                is_same = widens or isinstance(user, Reindex | Strided | Store)
                times += (self.first[user], self.last[user]) if is_same else [self.now[user]]
            self.first[node], self.last[node] = min(times, default=0), max(times, default=0)

    def is_leaner_stored(self, node: Node, recipe: _Recipe) -> bool:
        """As a residual sum is, which would keep each of its terms alive across a call.

        The kernel that reads it first writes it, and a later one reads at least that much less.
        """
        now, size = self.now[node], node.likely_bytes
        dying = sum(read for source, read in recipe.reads.items() if self.last[source] <= now)
        is_read_across = self.first[node] == now < self.last[node]
        return is_read_across and node.numel.hint >= _LARGE and dying >= 2 * size


def _interleaves(node: Node, recipe: _Recipe, grain: Grain) -> bool:
    """Whether a concat's parts alternate so quickly that a GPU thread should write them all."""
    if not isinstance(node, Concat) or node.device == "cpu":
        return False
    length = node.shape[node.dim].hint
    if node.dim == len(node.shape) - 1 and length <= 4:
        return True
    fastest = [dim for dim in grain.order(node) if node.shape[dim] != 1][-1:]
    shares_sectors = any(x.shape[node.dim].hint * x.dtype.size % _SECTOR for x in node.inputs[:-1])
    is_short = length <= _LONG_RUN and len(node.inputs) <= 3
    # Each element then computes every part.
    return [node.dim] == fastest and is_short and shares_sectors and recipe.cost <= _COST_OF_PARTS


def _stored_across(
    graph: Graph, users: Mapping[Node, list[Node]], grains: Mapping[Node, Grain]
) -> set[Node]:
    """The values on the way to a store that transposes, whose kernel walks in the store's order."""

    def fastest(node: Node) -> list[int]:
        return [dim for dim in grains[node].order(node) if node.shape[dim] != 1][-1:]

    found: set[Node] = set()
    for node in reversed(graph.nodes):
        turns = isinstance(node, Store) and fastest(node) != fastest(node.inputs[0])
        if turns or (isinstance(node, Map | Reindex) and not found.isdisjoint(users[node])):
            found.add(node)
    return found


def _is_steady_along_memory(view: Node, users: list[Node], grains: Mapping[Node, Grain]) -> bool:
    """Whether a broadcast holds still over long runs, so that a value serves a whole vector."""
    moving = {axis for entry in getattr(view, "index", ()) for axis in entry.axes}
    for user in users:
        if not isinstance(user, Map):
            return False
        own, run = positions(view.shape), 1
        for dim in reversed(grains[user].order(user)):
            if own[dim].atom in moving:
                break
            run *= view.shape[dim].hint
        if run < _LONG_RUN:
            return False
    return True


def _gemm_terms(graph: Graph, users: Mapping[Node, list[Node]]) -> set[Node]:
    """The products that are only summed, and the casts of their factors."""
    terms: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node, Map) and node.op == "mul":
            is_term = all(isinstance(user, Reduce) and user.op == "sum" for user in users[node])
        else:
            is_term = isinstance(node, Map) and node.op == "cast" and terms.issuperset(users[node])
        if is_term:
            terms.add(node)
    return terms


def _serves_few_vectors(view: Node, users: list[Node], terms: set[Node]) -> bool:
    """Whether a matrix meets so few vectors that a GEMM computes each of its elements once."""
    most = MOST_ROWS if view.dtype.is_narrow else 8
    size = view.inputs[0].numel.hint
    return terms.issuperset(users) and 4 * size <= view.numel.hint <= most * size


def choose_staged(
    graph: Graph, forced: set[Node], grains: Mapping[Node, Grain], options: FusionOptions
) -> set[Node]:
    users = graph.users()
    uses: dict[Node, int] = {}  # how many computations read a node, seen through views
    widest: dict[Node, int] = {}  # the most elements that one of them has
    widest_moving: dict[Node, int] = {}  # the same, of those that need it anew in each lane
    steady: set[Node] = set()
    terms, turned = _gemm_terms(graph, users), _stored_across(graph, users, grains)
    for node in reversed(graph.nodes):
        views = [user for user in users[node] if isinstance(user, Reindex)]
        uses[node] = len(users[node]) + sum(uses[view] - 1 for view in views)
        steady.update(v for v in {*views} - turned if _is_steady_along_memory(v, users[v], grains))
        views = [view for view in views if not _serves_few_vectors(view, users[view], terms)]
        moving = [view for view in views if view not in steady]
        widest[node] = max([node.numel.hint, *(widest[view] for view in views)])
        widest_moving[node] = max([node.numel.hint, *(widest_moving[view] for view in moving)])

    lifetimes = _Lifetimes(graph, users)
    staged: set[Node] = set()
    recipes: dict[Node, _Recipe] = {}
    for node in graph.nodes:
        size = node.likely_bytes
        recipe = _Recipe({}, {})
        if isinstance(node, Map | Reindex | Concat):
            recipe = _combined(node, [recipes[x] for x in node.inputs], node in steady)
        computes = isinstance(node, Map | Concat) or (isinstance(node, Reindex) and node.lookups)
        if node in terms and node.numel.hint > 8 * grains[node].elements > 0:
            computes = False  # they are far too many to store
        is_shared = uses[node] > 1 and (
            recipe.cost > options.recompute_limit or sum(recipe.reads.values()) > 2.5 * size
        )
        many = max(_LARGE, 4 * node.numel.hint)
        is_repeated = (widest[node] >= many and recipe.cost > _COST_PER_VECTOR) or (
            widest_moving[node] >= many and (recipe.cost > 4 or len(recipe.reads) > 1)
        )
        if (taps := _taps(node, users[node])) > 2.5:
            is_repeated |= recipe.cost > _COST_PER_STENCIL or taps * len(recipe.views) > _MOST_LOADS
            is_repeated |= node.device == "cpu" and taps * recipe.cost > _COST_OF_TAPS_ON_CPU
        is_repeated |= len(recipe.reads) > 1 and _feeds_wide_stencil(node, users[node])
        is_repeated |= len(recipe.work) > 1 and _is_resampled(node, users[node])
        is_repeated |= widest_moving[node] >= many and _narrows_a_total(node, recipe)
        if is_repeated and (steps := _from_mask(node, recipes)):
            mask, *later = steps
            staged.add(mask)
            recipes[mask] = _Recipe({}, {(mask, mask): mask.likely_bytes})
            for step in later:
                recipes[step] = _combined(step, [recipes[x] for x in step.inputs], is_steady=False)
            recipe, is_repeated, is_shared = recipes[node], False, False
        is_stored = any(isinstance(user, Store) for user in users[node])
        if (
            node in forced
            or isinstance(node, Reduce | Scan | Scatter | Search)
            or (isinstance(node, Concat) and len(node.inputs) > options.max_cat_inputs)
            or (computes and is_stored and not _interleaves(node, recipe, grains[node]))
            or (computes and (is_shared or is_repeated))
            or (computes and lifetimes.is_leaner_stored(node, recipe))
            or (computes and 2 * recipe.size > options.max_size)
            or recipe.depth >= _MAX_DEPTH
        ):
            staged.add(node)
        if node in staged or isinstance(node, External | Store | Strided):
            recipe = _Recipe({}, {(node, node): size})
        recipes[node] = recipe
    return staged


def _from_mask(node: Node, recipes: Mapping[Node, _Recipe]) -> list[Node]:
    """A large value that is one of two constants takes fewer bytes as its condition.

    The list leads from that to the value, and is empty for any other value.
    """
    if not isinstance(node, Map) or node.numel.hint < _LARGE or not node.inputs:
        return []
    first, *others = node.inputs
    if not (isinstance(first, Map) and recipes[first].work):
        return []
    if node.op == "cast" and (steps := _from_mask(first, recipes)):
        return [*steps, node]
    chooses = node.op == "where" and all(isinstance(x, Constant) for x in others)
    return [first, node] if chooses else []


def _taps(node: Node, users: list[Node]) -> float:
    """At how many shifts each element is read, for each of which it would be computed."""
    size, taps = node.numel.hint, Counter[object]()
    for view in {user for user in users if isinstance(user, Reindex) and size >= _LARGE}:
        moves = tuple(entry - at(entry, (ZERO,) * len(view.shape)) for entry in view.index)
        taps[view.shape, moves] += min(view.numel.hint, size)
    return max(taps.values(), default=0) / max(size, 1)


def _feeds_wide_stencil(node: Node, users: list[Node]) -> bool:
    """Whether it has so many taps that even a second load for each costs more than a pass."""
    size = node.numel.hint
    taps = sum(min(x.numel.hint, size) for x in users if isinstance(x, Reindex))
    return size >= _LARGE and taps >= _MANY_TAPS * size


def _is_resampled(node: Node, users: list[Node]) -> bool:
    """Whether a CPU reads elements more than once, and lane by lane, so each should be one load."""
    views = [user for user in users if isinstance(user, Reindex) and user.inputs[0] is node]
    # The first element of a window has no mask to tell it by.
    are_windows = any(map(_has_uneven_windows, views))
    taken = sum(view.numel.hint for view in views if view.lookups or are_windows)
    return node.device == "cpu" and taken >= max(1.25 * node.numel.hint, _LARGE)


def _has_uneven_windows(view: Reindex) -> bool:
    return any(any(test.applications()) for test in view.mask)


def _narrows_a_total(node: Node, recipe: _Recipe) -> bool:
    """Such a cast joins its reduction's kernel for free, and leaves fewer bytes to read."""
    is_cast = isinstance(node, Map) and node.op == "cast" and node.dtype.is_narrow
    return is_cast and [type(source) for source in recipe.reads] == [Reduce]


def _wraps_on_cpu(node: Node) -> bool:
    """As `roll` does. The modulo of a reshape has no shift, and staging removes it."""
    if not isinstance(node, Reindex) or node.device != "cpu":
        return False
    atoms = (x for entry in node.index for x in entry.applications() if x.op == "mod")
    return any(() in x.left.by_axes() for x in atoms)


def _combined(node: Node, parts: list[_Recipe], is_steady: bool) -> _Recipe:
    views = {key: size for part in parts for key, size in part.views.items()}
    depth = 1 + max(part.depth for part in parts)
    if isinstance(node, Map):
        work = {step: effort for part in parts for step, effort in part.work.items()}
        return _Recipe(work | {node: (PRIMITIVES[node.op].cost, 1)}, views, depth)
    # Behind a view or a concat, work is done at another position, and so shared with nothing.
    own = len(parts) - 1
    cost = own + sum(part.cost for part in parts) / (8 if is_steady else 1)
    cost += _COST_TO_WRAP * _wraps_on_cpu(node)
    cost += _COST_PER_PART * (own - 1) if isinstance(node, Concat) else 0
    share = min(node.numel.hint / max(node.inputs[0].numel.hint, 1), 1)
    views = {
        (x, node): min(size, max(node.numel.hint * x.dtype.size, int(size * share)))
        for x, size in _Recipe({}, views).reads.items()
    }
    return _Recipe({node: (cost, own + sum(part.size for part in parts))}, views, depth)
