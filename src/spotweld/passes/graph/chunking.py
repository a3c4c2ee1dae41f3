"""Computes a huge GEMM whose result is reduced at once, as logits are, a chunk of rows at a time.

A value is *wide* if it has the GEMM's columns. The loop makes the wide values, and only what
leaves them is kept: results for each row, and sums over the rows.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    Call,
    CallKind,
    Concat,
    Donated,
    For,
    Graph,
    Map,
    Node,
    Origin,
    Overwritten,
    Reduce,
    Reindex,
    Scatter,
    Store,
    Strided,
    as_template,
    dense_strides,
    leaves,
    positions,
    reachable,
)
from spotweld.ir.index import ONE, Expr, product
from spotweld.ir.ops import FOLDS
from spotweld.ir.rewriter import Rewriter
from spotweld.ir.structured import Dot, Placed
from spotweld.ops import control_flow, operands
from spotweld.ops.context import Setting
from spotweld.options import MemoryOptions
from spotweld.passes.graph.chunk_body import ChunkBody
from spotweld.passes.graph.row_builder import NotRowWise

_FEWEST_CHUNKS = 4
_LEAST_WIDENING = 4  # of the result's columns over those of the left operand
_TOTAL_COPIES = 3  # a total of halves is float32, and has a partial sum beside it
_ROW_MULTIPLE = 128  # that tensor cores' tiles divide


def is_huge(sizes: Iterable[int], itemsize: int, options: MemoryOptions) -> bool:
    m, n, k = sizes
    limit = _FEWEST_CHUNKS * options.chunk_mb << 20
    return 0 < limit <= m * n * itemsize and n >= _LEAST_WIDENING * k


def can_keep_total(rows: int, depth: int) -> bool:
    """Whether a weight's gradient, summed over the chunks, takes less than the GEMM's result."""
    return _TOTAL_COPIES * depth < rows


def chunk_huge_gemms(graph: Graph, setting: Setting) -> Graph:
    memory = setting.options.memory
    for root in graph.nodes if setting.has_torch else ():
        if not isinstance(root, Dot) or len(root.shape) > 2:
            continue
        if is_huge((n.hint for n in root.sizes), root.dtype.size, memory):
            with suppress(NotRowWise):
                looped = _Region(graph, root).as_loop(memory.chunk_mb << 20)
                setting.applied.append(Origin("chunked", root.origin.line))
                return chunk_huge_gemms(looped, setting)
    return graph


class _Region:
    def __init__(self, graph: Graph, root: Node) -> None:
        self.graph, self.root, self.users = graph, root, graph.users()
        self.later = reachable([root], self.users.__getitem__)
        self.columns = {root: 1}  # the dimension that has them, in each wide value
        exits: dict[Node, None] = {}
        for node in graph.nodes:
            if any(x in self.columns for x in node.inputs) and not self._widen(node):
                exits[node] = None
        self.inside = self.later & reachable(self.columns, lambda node: node.inputs)
        outputs = {x for x in leaves(graph.outputs) if isinstance(x, Node)}
        if not outputs.isdisjoint(self.columns):
            raise NotRowWise
        self.inside |= exits.keys()
        self.exits = [
            node
            for node in graph.nodes
            if node in self.inside and node not in self.columns
            if node in outputs or not self.inside.issuperset(self.users[node])
        ]

    def _widen(self, node: Node) -> bool:
        """Whether a user of a wide value is wide too."""
        dims = {self.columns[x] for x in node.inputs if x in self.columns}
        if isinstance(node, Reindex | Scatter) and node.inputs[0] not in self.columns:
            raise NotRowWise
        if isinstance(node, Reindex):
            axes = node.index[self.columns[node.inputs[0]]].axes
            dims = {dim for dim, own in enumerate(positions(node.shape)) if own.atom in axes}
        elif isinstance(node, Placed):  # whose memory is made anew
            dims = {self.columns.get(node.value, -1)}
        elif isinstance(node, Strided):
            dims = {-1}
        elif isinstance(node, Reduce | Dot):
            return False
        elif not isinstance(node, Map | Concat | Scatter | Store):
            raise NotRowWise
        if len(dims) > 1:
            raise NotRowWise
        self.columns.update(dict.fromkeys([node] * len(dims), *dims))
        return bool(dims)

    def _recomputes(self, node: Node) -> bool:
        """Also the large values that meet the wide ones, such as the one-hot labels."""
        x = node.inputs[0] if isinstance(node, Reduce) and len(node.dims) == 1 else node
        is_large = 2 * x.numel.hint >= self.root.numel.hint
        is_ours = isinstance(x, Map | Reindex | Concat | Scatter | Dot)
        return node in self.inside or (is_large and is_ours)

    def _contracted(self, node: Node) -> Node | None:
        """The wide value whose rows this exit sums over, if it does."""
        if isinstance(node, Dot):
            a, b = (self.columns.get(x) for x in node.inputs[:2])
            if len(node.shape) > 2 or (a, b) not in ((1, None), (0, None), (None, 1)):
                raise NotRowWise
            return None if a == 1 else node.inputs[b or 0].value
        (x, *_) = node.inputs
        if not isinstance(node, Reduce) or self.columns.get(x, node.dims[0]) in node.dims:
            return None
        if node.op != "sum" or node.numel != x.shape[self.columns[x]]:
            raise NotRowWise
        return x

    def _emit(self, body: ChunkBody, node: Node) -> tuple[Node, Expr]:
        """What a chunk gives for an exit, and how many rows there are in all."""
        builder = body.builder
        if x := self._contracted(node):
            if isinstance(node, Dot):
                if node.added:
                    raise NotRowWise
                a = body.placed(node.inputs[0], (None, body.row))
                a = operands.viewed(builder, a, builder.transpose)
                part = body.dot(node, a, body.placed(node.inputs[1], (body.row, None)))
            else:
                part = builder.reduce("sum", body.chunk(x, body.place(x, self.columns[x])), [0])
            rows = product(size for dim, size in enumerate(x.shape) if dim != self.columns[x])
            return builder.cast(part, node.dtype.compute), rows
        if isinstance(node, Dot):
            return body.chunk(node, (body.row, None)), node.shape[0]
        if isinstance(node, Reduce) and len(node.dims) > 1:  # the other dimensions follow the loop
            (x,) = node.inputs
            if node.op not in FOLDS or x not in self.columns:
                raise NotRowWise
            node = GraphBuilder().reduce(node.op, x, [self.columns[x]])
            self.inside.add(node)
        return body.chunk(node, body.place(node, None)), node.numel

    def as_loop(self, chunk_bytes: int) -> Graph:
        size = max(chunk_bytes // (self.root.shape[1].hint * self.root.dtype.size), 1)
        size -= size % _ROW_MULTIPLE if size > _ROW_MULTIPLE else 0
        exits = sorted(self.exits, key=lambda node: bool(self._contracted(node)))
        body, counts = ChunkBody(self._recomputes, size, len(exits)), set()
        parts: dict[Node, Node] = {}
        for node in exits:
            parts[node], rows = self._emit(body, node)
            body.write(parts[node], adds=bool(self._contracted(node)))
            counts.add(rows)
        if len(counts) != 1 or not self._pays(body, parts):
            raise NotRowWise
        (rows,), (step, sizes), rewriter = counts, body.finish(), Rewriter(self.graph)
        builder = rewriter.builder

        @cache
        def results() -> dict[Node, Node]:
            builder.origin = self.root.origin
            slices, totals = list[Any](), list[Any]()
            for node, part in parts.items():
                adds = bool(self._contracted(node))
                shape = part.shape if adds else (rows, *part.shape[1:])
                zeros = (builder.constant(0, part.dtype, part.device, shape),) * adds
                layout = {"shape": shape, "strides": dense_strides(shape)}
                (totals if adds else slices).append(
                    builder.derive(Donated, part, inputs=zeros, **layout)
                )
            read = [_in_memory(builder, rewriter[x], like.strides) for x, like in body.read.items()]
            args, _, inputs = as_template((rows, size, slices, [*totals, *read, *sizes]), {})
            loop = builder.add(For(
                target=control_flow.in_chunks, kind=CallKind.CONTROL_FLOW, args=args, inputs=inputs,
                bodies=(step,), origin=builder.origin,
            ))  # fmt: skip
            return {
                node: builder.derive(Overwritten, x, inputs=(loop, x), strides=x.strides)
                for node, x in zip(parts, [*slices, *totals], strict=True)
            }

        def finished(node: Node) -> Node:
            value = results()[node]
            if isinstance(node, Reduce) and len(node.dims) > 1 and not self._contracted(node):
                (x,) = node.inputs
                shape = tuple(ONE if dim == self.columns[x] else n for dim, n in enumerate(x.shape))
                return builder.reduce(
                    node.op, builder.reshape(value, shape), node.dims, node.vector
                )
            return builder.cast(builder.reshape(value, node.shape), node.dtype)

        return rewriter.run(lambda _, node, __: finished(node) if node in parts else None)

    def _pays(self, body: ChunkBody, parts: dict[Node, Node]) -> bool:
        """It must run the GEMM once, move no effect, and keep less than the GEMM's result."""
        before = self.graph.nodes[: self.graph.nodes.index(self.exits[0])]
        moved = reachable(body.read, lambda node: node.inputs).difference(before)
        if self.later & body.read.keys() or any(isinstance(x, Call) and x.ordered for x in moved):
            return False
        kept = sum(x.likely_bytes * (_TOTAL_COPIES if self._contracted(x) else 1) for x in parts)
        return (
            sum(node is self.root for node, _ in body.made) == 1 and kept < self.root.likely_bytes
        )


def _in_memory(builder: GraphBuilder, node: Node, strides: Any) -> Node:
    view = operands.in_place(builder, node)
    is_there = view and operands.same_strides(node.shape, view.strides, strides)
    return (
        view
        if is_there
        else builder.derive(Store, node, inputs=(node,), strides=strides, fresh=False)
    )
