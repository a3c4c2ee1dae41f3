"""Where only some rows of a value are read, runs the GEMMs behind it on those rows alone.

A language model's prefill reads its last position, and a classifier its first. All that follows
the last attention treats each position by itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from spotweld.ir.graph import (
    Concat,
    Graph,
    Map,
    Node,
    Reduce,
    Reindex,
    Store,
    Strided,
    leaves,
    positions,
)
from spotweld.ir.index import ZERO, product
from spotweld.ir.structured import Dot, Placed
from spotweld.ops import operands
from spotweld.ops.context import Context
from spotweld.passes.graph.row_builder import NotRowWise, Place, RowBuilder

_FEW, _MOST = 1 / 8, 15 / 16  # shares of the rows: that always pay, and that can
_COPY = 256  # multiply-adds that take as long as copying an element of an operand
_MOST_STEPS = 128  # since rebuilding recurses


def push_slices_down(c: Context) -> Graph:
    """With many rows it is a trial, since a GEMM may run twice, or its operand need a copy."""
    outputs, regions = {x for x in leaves(c.graph.outputs) if isinstance(x, Node)}, {}
    for view in c.each(Reindex) if c.options.rewrite.patterns else ():
        if _takes_rows(view):
            region = _only_for([view, *_holders(c, view)], c.users, outputs)
            if any(isinstance(x, Dot) for x in region):
                regions[view] = region
    few = {view: region for view, region in regions.items() if _share(view) <= _FEW}
    graph, pushed = _pushed(c, few), few
    if len(few) < len(regions):
        trial = _pushed(Context(c.graph, c.setting), regions)
        copied = sum(
            _share(view) * x.inputs[0].numel.hint
            for view in regions.keys() - few.keys()
            for x in regions[view]
            if isinstance(x, Dot)
        )
        if _multiply_adds(trial) + _COPY * copied < _multiply_adds(graph):
            graph, pushed = trial, regions
    for region in pushed.values():
        c.note("unread rows dropped", next(x for x in region if isinstance(x, Dot)))
    return graph


def _pushed(c: Context, regions: Mapping[Reindex, list[Node]]) -> Graph:
    for view, region in regions.items():
        c.plan(view, partial(_Rows(c, view, region).result, view))
        for x in _holders(c, view):
            c.plan(x, partial(lambda own: operands.placed(c.builder, c[own]), view))
    return c.finish()


def _holders(c: Context, view: Reindex) -> list[Node]:
    return [x for x in c.users[view] if isinstance(x, Placed) and x.value is view]


def _multiply_adds(graph: Graph) -> int:
    return sum((x.numel * x.sizes[2]).hint for x in graph.nodes if isinstance(x, Dot))


def _share(view: Reindex) -> float:
    return view.numel.hint / max(view.inputs[0].numel.hint, 1)


def _takes_rows(view: Reindex) -> bool:
    source = view.inputs[0]
    if not (operands.is_view(view) and view.shape and view.shape[-1:] == source.shape[-1:]):
        return False
    *rows, last = view.index
    is_whole = last == positions(view.shape)[-1] and not any(last.axes & x.axes for x in rows)
    return is_whole and _share(view) <= _MOST


def _only_for(ends: list[Node], users: Mapping[Node, list[Node]], outputs: set[Node]) -> list[Node]:
    """The nodes that nothing needs but those, as far back as they may work row by row."""
    found, uses = list(ends), Counter[Node]()
    for node in found:
        is_weighed = node.inputs[1:2] if isinstance(node, Dot) else ()
        for x in (x for x in dict.fromkeys(node.inputs) if x not in is_weighed):
            uses[x] += 1
            is_plain = isinstance(x, Map | Reduce | Concat | Placed | Store | Strided)
            is_plain |= operands.is_view(x) or (isinstance(x, Dot) and len(x.shape) == 2)
            is_ours = uses[x] == len(users[x]) and x not in outputs and x not in ends
            if is_plain and is_ours and len(found) < _MOST_STEPS:
                found.append(x)
    return found


class _Rows(RowBuilder):
    def __init__(self, c: Context, view: Reindex, region: list[Node]) -> None:
        super().__init__(c.builder, set(region).__contains__, product(view.shape[:-1]), ZERO)
        self.c = c

    def result(self, view: Reindex) -> Node:
        chunk = self.chunk(view, self.place(view, len(view.shape) - 1))
        return self.builder.reshape(chunk, view.shape)

    def outside(self, node: Node) -> Node:
        return self.c[node]

    def weights(self, operand: Placed) -> Node:
        return self.c[operand]

    def placed(self, operand: Placed, place: Place) -> Placed:
        """Rows of memory that others need anyway are read where they lie."""
        if not self.recomputes(operands.base_of(operand.memory)):
            rows = self.builder.reindex(self.c[operand.memory], *self.view_at(operand, place))
            if (memory := operands.in_place(self.builder, rows)) and operands.is_aligned(memory):
                return operands.placed(self.builder, self.chunk(operand.value, place), memory)
        return super().placed(operand, place)

    def _chunk(self, node: Node, place: Place) -> Node:
        """A value that is needed whole, as under a sum over the rows, stays as it is."""
        whole = product(n for n, entry in zip(node.shape, place, strict=True) if entry is None)
        if isinstance(node, Reindex) or (self.rows * whole).hint < node.numel.hint:
            with suppress(NotRowWise):
                return super()._chunk(node, place)
        return self.builder.reindex(self.outside(node), *self.view_at(node, place))
