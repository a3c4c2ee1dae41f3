"""Chooses the values that are computed once, in a stage of their own. The rest are inlined."""

from dataclasses import dataclass

from spotweld.ir.graph import (
    Concat,
    External,
    Graph,
    Map,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Store,
    Strided,
    Update,
)
from spotweld.ir.ops import PRIMITIVES
from spotweld.options import FusionOptions

_MAX_DEPTH = 64  # inlining recurses
_LARGE = 1 << 16  # elements, from which repeated arithmetic costs more than a launch


@dataclass(frozen=True)
class _Recipe:
    """What it takes to compute a value where it is used."""

    cost: int
    size: int
    depth: int
    reads: dict[Node, int]  # bytes, by source


def in_place_scatters(graph: Graph) -> tuple[dict[Node, Node], set[Node]]:
    """The scatters that can write straight into the input that they update.

    Also the operands that must be computed beforehand, because they read that input.
    """
    users, position = graph.users(), {node: i for i, node in enumerate(graph.nodes)}
    targets: dict[Node, Node] = {}
    early: set[Node] = set()
    for update in (node for node in graph.nodes if isinstance(node, Update)):
        target, chain = update.inputs[0], [update.inputs[1].inputs[0]]
        while isinstance(chain[-1], Scatter) and (len(chain) == 1 or len(users[chain[-1]]) == 1):
            chain.append(chain[-1].inputs[0])
        if chain.pop() is not target or not chain:
            continue
        old, pending = {target}, [target]
        while pending:
            for user in users[pending.pop()]:
                if user not in old and user is not update and user not in chain:
                    old.add(user)
                    if isinstance(user, Map | Reindex | Concat | Strided):
                        pending.append(user)
        operands = {x for scatter in chain for x in scatter.inputs[1:]}
        direct = any(isinstance(x, External | Strided) for x in old & operands)
        if not direct and all(position[x] < position[chain[-1]] for x in old):
            targets |= dict.fromkeys(chain, target)
            early |= old & operands
    return targets, early


def choose_staged(graph: Graph, forced: set[Node], options: FusionOptions) -> set[Node]:
    users = graph.users()
    uses: dict[Node, int] = {}  # how many computations read a node, seen through views
    widest: dict[Node, int] = {}  # the most elements that one of them has
    for node in reversed(graph.nodes):
        views = [user for user in users[node] if isinstance(user, Reindex)]
        uses[node] = len(users[node]) + sum(uses[view] - 1 for view in views)
        widest[node] = max([node.numel.hint, *(widest[view] for view in views)])

    staged: set[Node] = set()
    recipes: dict[Node, _Recipe] = {}
    for node in graph.nodes:
        size = node.numel.hint * node.dtype.size
        recipe = _Recipe(0, 0, 0, {})
        if isinstance(node, Map | Reindex | Concat):
            recipe = _combined(node, [recipes[x] for x in node.inputs])
        computes = isinstance(node, Map | Concat) or (isinstance(node, Reindex) and node.lookups)
        is_shared = uses[node] > 1 and (
            recipe.cost > options.recompute_limit or sum(recipe.reads.values()) > 2.5 * size
        )
        is_repeated = widest[node] >= max(_LARGE, 4 * node.numel.hint) and (
            recipe.cost > 4 or len(recipe.reads) > 1
        )
        if (
            node in forced
            or isinstance(node, Reduce | Scan | Scatter)
            or (isinstance(node, Concat) and len(node.inputs) > options.max_cat_inputs)
            or (computes and any(isinstance(user, Store) for user in users[node]))
            or (computes and (is_shared or is_repeated))
            or (computes and 2 * recipe.size > options.max_size)
            or recipe.depth >= _MAX_DEPTH
        ):
            staged.add(node)
        if node in staged or isinstance(node, External | Store | Strided):
            recipe = _Recipe(0, 0, 0, {node: size})
        recipes[node] = recipe
    return staged


def _combined(node: Node, parts: list[_Recipe]) -> _Recipe:
    parts = list({id(part): part for part in parts}.values())
    own = PRIMITIVES[node.op].cost if isinstance(node, Map) else len(node.inputs) - 1
    reads: dict[Node, int] = {}
    for part in parts:
        reads |= part.reads
    if isinstance(node, Reindex):
        count = node.numel.hint
        reads = {source: min(size, count * source.dtype.size) for source, size in reads.items()}
    return _Recipe(
        own + sum(part.cost for part in parts),
        (own > 0) + sum(part.size for part in parts),
        1 + max(part.depth for part in parts),
        reads,
    )
