"""Finds the pointwise work that a generated GEMM can take in, and how much of it pays.

Each step is a reshape of a matrix with the GEMM's rows. The two halves of a result's columns, as
in a fused gate and up projection, count as two GEMMs.
"""

from __future__ import annotations

import copy
import heapq
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.gemm_kernel import COLUMN_RUN, vector_start
from spotweld.ir.graph import (
    Concat,
    Constant,
    External,
    Iota,
    Map,
    Node,
    Reduce,
    Reindex,
    Scalar,
    Shape,
    Store,
    Strided,
    at,
    dense_strides,
    positions,
    reachable,
)
from spotweld.ir.index import ONE, ZERO, Axis, Expr, dot, product, recombine
from spotweld.ir.ops import INTEGER_DIVISIONS
from spotweld.ir.structured import GroupedDot, Placed, Structured
from spotweld.ops import operands
from spotweld.ops.context import Context
from spotweld.ops.gemm_cost import BANDWIDTH, LAUNCH_SECONDS, instructions_of
from spotweld.passes.graph.gemm_reductions import GemmReduction, reductions_of, share_read
from spotweld.passes.graph.gemm_sums import summands_of

_KEPT_APART = ("random", "probability")  # a draw, and a check with an error of its own
_MOST_STEPS, _MOST_INLINED = 48, 64
_MOST_LOADED = 8  # bytes for each element, which wait in registers
_ROUNDING = 2.5  # in instructions. Each step rounds, with a slow conversion and the way back.
_MOST_TOTALS = 2  # for each column. Any more would spill.
_WIDEST_SHARED = 8192  # columns, in a kernel that reduces both ways
_FEW = 1 / 64  # the share of a result's elements that a gather reads at next to no cost
_HIDDEN = 0.3  # what traffic costs under a GEMM, against that of a kernel of its own


class _RefusedError(Exception):
    pass


@dataclass
class _Operands:
    """What a step needs besides other steps."""

    inlined: set[Node] = field(default_factory=set)
    loaded: set[Node] = field(default_factory=set)  # of the result's size
    stored: set[Node] = field(default_factory=set)  # of those, for this alone


def _bytes(nodes: Any) -> int:
    return sum(x.likely_bytes for x in nodes)


def strides_in_memory(node: Node) -> Shape:
    return getattr(node, "strides", None) or dense_strides(node.shape)


def distinct_shape(node: Node) -> Shape:
    """Without the dimensions along which a padded tensor only repeats, as shifted labels do."""
    if not isinstance(node, Reindex) or node.lookups:
        return node.shape
    moving = {axis for entry in node.index + node.mask for axis in entry.axes}
    return tuple(
        n if i.atom in moving else ONE
        for n, i in zip(node.shape, positions(node.shape), strict=True)
    )


class GemmEpilogue:
    """With `is_halved`, the kernel's columns are half of the one GEMM's.

    With `shares_sums`, it also takes the GEMMs that are added to its own.
    """

    def __init__(
        self, c: Context, dots: tuple[Node, ...], shares_sums: bool, is_halved: bool = False
    ) -> None:
        self.c, self.dots = c, dots
        found = (summands_of(c, x, dots[0]) for x in dots if shares_sums)
        self.summands = {add: x for own in found for add, x in own.items() if x.dot not in dots}
        self.rows, self.columns = product(dots[0].shape[:-1]), dots[0].shape[-1]
        self.width = self.columns // 2 if is_halved else self.columns
        self.starts: dict[Node, Expr] = {}  # of each view, among the columns of its source
        self.steps = {x: _Operands() for x in dots}  # in order, without the views
        self._grow()
        self.summands = {add: x for add, x in self.summands.items() if add in self.steps}
        self._choose([])

    def _choose(self, reductions: list[GemmReduction]) -> None:
        self.reductions, ends = reductions, {x.node for x in reductions}
        self._share = share_read(self.c, ends.__contains__) if reductions else lambda *_: 1.0
        choices = *self._prefixes(), self._pruned()
        self.taken = min((x for x in choices if self.summands.keys() <= set(x)), key=self.cost)
        self.inlined = set[Node]().union(*(self.steps[x].inlined for x in self.computed()))

    def reducing(self) -> Iterator[GemmEpilogue]:
        """The same with reductions over its rows, and with those over its columns too."""
        held = (x for x in (*self.steps, *self.starts) if self.width_of(x) != 1)
        found = [y for x in held for y in reductions_of(self.c, x, self._split(x.shape) or 0)]
        # A group's tiles start at any row.
        by_column = [x for x in found if not (x.is_by_row or isinstance(self.dots[0], GroupedDot))]
        if sum(self.width_of(x.source).hint for x in by_column) > _MOST_TOTALS * self.width.hint:
            by_column = []
        by_row = [x for x in found if x.is_by_row]
        for reductions in [by_column] * bool(by_column) + [by_column + by_row] * bool(by_row):
            other = copy.copy(self)
            other._choose(reductions)
            # A kernel that reads whole rows anyway reduces them for nothing.
            if reductions is by_column or not other._reads(other.taken):
                yield other

    def computed(self, taken: list[Node] | None = None) -> list[Node]:
        """The steps that the kernel stands for, and those that it only reduces."""
        sources = (x.source for x in self.reductions)
        needed = reachable(sources, lambda x: filter(self.holds, x.inputs))
        taken = self.taken if taken is None else taken
        return [*taken, *(x for x in self.steps if x in needed and x not in taken)]

    def _split(self, shape: Shape) -> int | None:
        return next((p for p in range(len(shape)) if product(shape[:p]) == self.rows), None)

    def width_of(self, node: Node) -> Expr:
        return product(node.shape[self._split(node.shape) :])

    def place(self, shape: Shape, row: Expr, column: Expr) -> Shape:
        split, index = self._split(shape), list[Expr]()
        for part, flat in ((shape[:split], row), (shape[split:], column)):
            digits = zip(part, dense_strides(part), strict=True)
            index += [flat // step % n if d else flat // step for d, (n, step) in enumerate(digits)]
        return tuple(ZERO if size == 1 else i for size, i in zip(shape, index, strict=True))

    def holds(self, node: Node) -> bool:
        return node in self.steps or node in self.starts

    def _grow(self) -> None:
        c, seen = self.c, set(self.dots)
        waiting = [(c.order[x], x) for x in self.dots]
        while waiting and len(self.steps) < _MOST_STEPS:
            _, node = heapq.heappop(waiting)
            if node in self.dots or (node not in c.claimed and self._joins(node)):
                for user in set(c.users[node]) - seen:
                    seen.add(user)
                    heapq.heappush(waiting, (c.order[user], user))

    def _joins(self, node: Node) -> bool:
        if self._split(node.shape) is None:
            return False
        if operands.is_view(node):
            return self._joins_as_view(node)
        if node in self.summands:
            self.steps[node] = _Operands()
            return True
        own = [x for x in node.inputs if self.holds(x)]
        if isinstance(node, Concat):
            is_pair = len(own) == len(node.inputs) == 2 and node.dim == len(node.shape) - 1
            if is_pair := is_pair and all(
                x.shape[-1] == self.width == self.width_of(x) for x in own
            ):
                self.steps[node] = _Operands()
            return is_pair
        others = [x for x in node.inputs if x not in own]
        if not (_is_plain(node) and node.dtype.size <= 4 and self.c.can_move(others, self.dots[0])):
            return False
        found, axes = _Operands(), (Axis(self.rows), Axis(self.width_of(node)))
        try:
            for x in others:
                self._read(x, self.place(node.shape, *(axis.expr for axis in axes)), axes, found)
        except _RefusedError:
            return False
        loaded = found.loaded.union(*(x.loaded for x in self.steps.values()))
        if sum(x.dtype.size for x in loaded) > _MOST_LOADED:
            return False
        self.steps[node] = found
        return True

    def _joins_as_view(self, view: Any) -> bool:
        (source,), split, own = view.inputs, self._split(view.shape), positions(view.shape)
        row, column = (
            dot(own[part], dense_strides(view.shape[part]))
            for part in (slice(split), slice(split, None))
        )
        before, after = self.width_of(source), self.width_of(view)
        start = recombine(dot(view.index, dense_strides(source.shape))) - row * before - column
        is_half = (before, after) == (self.columns, self.width) and start in (ZERO, self.width)
        if joins := (before == after and start == 0) or (is_half and before != after):
            self.starts[view] = start
        return joins

    def _read(self, node: Node, index: Shape, axes: tuple[Axis, Axis], found: _Operands) -> None:
        moving = [i for i, size in zip(index, distinct_shape(node), strict=True) if size != 1]
        is_full = all(any(axis in i.axes for i in moving) for axis in axes)
        if len(found.inlined) > _MOST_INLINED:
            raise _RefusedError
        if isinstance(node, Constant | Iota | Scalar):
            found.inlined.add(node)
        elif operands.is_view(node):
            found.inlined.add(node)
            self._read(node.inputs[0], tuple(at(i, index) for i in node.index), axes, found)  # type: ignore[attr-defined]
        elif (
            _is_plain(node)
            and node not in self.c.claimed
            and not (is_full and self._is_shared(node))
        ):
            found.inlined.add(node)
            for source in node.inputs:
                self._read(source, index, axes, found)
        elif is_full:
            if isinstance(node, Map) and node.op == "random":  # any other kernel draws it in place
                raise _RefusedError
            if vector_start(dot(index, strides_in_memory(node)), axes[1]) is None:
                raise _RefusedError
            found.loaded.add(node)
            is_there = (
                isinstance(node, External | Store | Strided | Structured) or node in self.c.claimed
            )
            if not is_there and len(self.c.users[node]) == 1:
                found.stored.add(node)

    def _is_shared(self, node: Node) -> bool:
        """Whether it will be in memory anyway, or is better put there than computed twice."""
        if any(isinstance(x, Store) for x in self.c.users[node]):
            return True

        def inputs(x: Node) -> tuple[Node, ...]:
            is_full = x.numel.hint >= node.numel.hint
            return x.inputs if is_full and (_is_plain(x) or operands.is_view(x)) else ()

        # A backward pass recomputes from what was saved, which a residual stream is not.
        sources = (x for x in reachable([node], inputs) if x.inputs and not inputs(x))
        is_recomputed = all(
            isinstance(x, Strided) or product(distinct_shape(x)).hint < node.numel.hint
            for x in sources
        )
        return len(self.c.users[node]) > 1 and not is_recomputed

    def _prefixes(self) -> Iterator[list[Node]]:
        steps = list(self.steps)
        return (steps[:count] for count in range(len(self.dots), len(steps) + 1))

    def _pruned(self) -> list[Node]:
        """Without each last step that gains nothing, wherever it is in the order."""
        taken = list(self.steps)
        for step in reversed(taken[len(self.dots) :]):
            if not any(user in taken for user, _ in self._users(step)):
                taken = min([x for x in taken if x is not step], taken, key=self.cost)
        return taken

    def _users(self, node: Node, is_whole: bool = True) -> Iterator[tuple[Node, bool | None]]:
        """Past our views. With each, whether it takes the step's memory as it is.

        None stands for a user that needs only a few elements.
        """
        for user in self.c.users[node]:
            if not (share := self._share(node, user)):
                continue
            if user in self.starts:
                yield from self._users(user, is_whole and user.numel == node.numel)
            elif share < _FEW and user not in self.steps:
                yield user, None
            elif isinstance(user, Store):
                is_dense = operands.same_strides(
                    user.shape, user.strides, dense_strides(user.shape)
                )
                yield user, is_whole and is_dense
            elif isinstance(user, Concat) and user not in self.steps:  # see concat_in_place.py
                is_stored = all(isinstance(x, Placed | Store) for x in self.c.readers(user))
                yield user, is_whole and is_stored
            else:
                readers = self.c.readers(user) if operands.is_view(user) else [user]
                yield user, all(isinstance(x, Placed) for x in readers)

    def take_companions(self, hoisted: set[Node]) -> None:
        """Stored or shared values that follow from what the steps load anyway.

        `hoisted` nodes are left alone, since earlier kernels wait for them.
        """
        c, axes = self.c, (Axis(self.rows), Axis(self.width))
        loaded = set[Node]().union(*(self.steps[x].loaded for x in self.computed()))
        onward = reachable(
            loaded, lambda x: (y for y in c.users[x] if _is_plain(y) or operands.is_view(y))
        )
        for node in sorted(onward - c.claimed - hoisted - set(self.steps), key=c.order.__getitem__):
            follows_ours = any(map(self.holds, node.inputs))
            if follows_ours or not (
                _is_plain(node) and node.dtype.is_narrow and node not in self.inlined
            ):
                continue
            if self._split(node.shape) is None or self.width_of(node) != self.width:
                continue
            found, index = _Operands(), self.place(node.shape, *(axis.expr for axis in axes))
            with suppress(_RefusedError):
                for x in node.inputs:
                    self._read(x, index, axes, found)
                readers = list(c.readers(node))
                is_stored = any(isinstance(x, Store) for x in readers)
                is_wanted = is_stored or min(len(readers), len(found.loaded)) > 1
                if is_wanted and found.loaded <= loaded and self._can_run_for(node):
                    self.steps[node] = found
                    self.taken.append(node)
                    self.inlined |= found.inlined

    def _can_run_for(self, companion: Node) -> bool:
        """The kernel must come before whatever reads it, and so must all that the kernel needs."""
        steps = [*self.computed(), companion]
        first = min(steps, key=self.c.order.__getitem__)
        is_circular = not self.hoisted(steps, first).isdisjoint(steps)
        return not is_circular and self.c.can_move(self._needed(steps), first)

    def _needed(self, steps: list[Node]) -> list[Node]:
        return [x for step in steps for x in step.inputs if not self.holds(x)]

    def hoisted(self, steps: list[Node], first: Node) -> set[Node]:
        """What some steps need that the graph has only from that node on."""
        order = self.c.order
        found = reachable(
            self._needed(steps), lambda x: x.inputs if order[x] > order[first] else ()
        )
        return {x for x in found if order[x] >= order[first]}

    def _behind_views(self, node: Node) -> Node:
        return self._behind_views(node.inputs[0]) if node in self.starts else node

    def results(self, taken: list[Node]) -> list[Node]:
        return [x for x in taken if any(user not in taken for user, _ in self._users(x))]

    def traffic(self, taken: list[Node]) -> int:
        """The bytes that the GEMM's kernel moves, besides its factors."""
        loaded = set[Node]().union(*(self.steps[x].loaded for x in self.computed(taken)))
        return _bytes(self.results(taken)) + _bytes(loaded) + self._partial_bytes

    @property
    def _partial_bytes(self) -> int:
        return _bytes(x.source for x in self.reductions) // COLUMN_RUN

    def _reads(self, taken: list[Node]) -> list[tuple[Node, set[Node]]]:
        """Each later user of the steps, with what its kernel loads to get them."""
        sources = {x: {x} for x in taken}
        for x in self.steps:
            if x not in taken:
                inner = (sources[self._behind_views(y)] for y in x.inputs if self.holds(y))
                sources[x] = self.steps[x].loaded.union(*inner)
        exits = ((x, user, free) for x in self.steps for user, free in self._users(x))
        return [
            (user, sources[x])
            for x, user, free in exits
            if user not in self.steps and free is not None and not (free and x in taken)
        ]

    def _is_column_reduction(self, node: Node) -> bool:
        return isinstance(node, Reduce) and node.numel == self.width_of(node.inputs[0])

    def _has_own_pass(self, column_reduction: Node, others: list[Node]) -> bool:
        """Unless the rows are very wide, it joins any kernel that does not wait for it."""
        is_wide = self.width.hint > _WIDEST_SHARED
        return is_wide or all(column_reduction in self._sources(x) for x in others)

    def _sources(self, node: Node) -> set[Node]:
        order, first = self.c.order, self.c.order[self.dots[0]]
        return reachable([node], lambda x: x.inputs if order[x] > first else ())

    def cost(self, taken: list[Node]) -> float:
        """In seconds, of the memory traffic and the launches that all of the steps then need."""
        left, reads = [x for x in self.steps if x not in taken], self._reads(taken)
        others = [x for x, _ in reads if not self._is_column_reduction(x)]
        apart = {x for x, _ in reads if x not in others and self._has_own_pass(x, others)}
        moved = _bytes(set[Node]().union(*(own for x, own in reads if x in apart)))
        # Some of those that read the steps will share a kernel.
        shared = set[Node]().union(*(own for x, own in reads if x not in apart))
        moved += max(_bytes(shared), sum(_bytes(own) for x, own in reads if x in others) // 2)
        moved += _bytes(x for x in left if any(free for _, free in self._users(x)))
        moved += _bytes(set[Node]().union(*(self.steps[x].stored for x in self.computed(taken))))
        moved += self._partial_bytes
        launches = bool(reads or self.reductions)
        return (moved + _HIDDEN * self.traffic(taken)) / BANDWIDTH + LAUNCH_SECONDS * launches

    @property
    def instructions(self) -> int:
        """For each of the kernel's rows and columns."""
        maps = (x for x in (*self.computed(), *self.inlined) if isinstance(x, Map))
        full = [x for x in maps if x.numel.hint >= (self.rows * self.width).hint]
        roundings = sum(x.dtype.is_narrow and x.op != "cast" for x in full)
        reducing = sum(x.instructions for x in self.reductions)
        return instructions_of(x.op for x in full) + int(_ROUNDING * roundings) + reducing


def _is_plain(node: Node) -> bool:
    if not isinstance(node, Map) or node.op in _KEPT_APART or node.dtype is DType.F64:
        return False
    return not (node.op in INTEGER_DIVISIONS and node.dtype.is_integer)
