"""Turns a Tiled node into a TileKernel. Until the Plan is made, it travels as a call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from spotweld.ir import graph, tiled, tiles
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, Result, Shape
from spotweld.ir.index import ONE, ZERO, Axis, Expr
from spotweld.ir.kernel import Level, Reduction, Value, Write
from spotweld.ir.plan import Buffer
from spotweld.ir.tiled import Part, Tiled
from spotweld.ir.tiles import TileKernel
from spotweld.ops.context import Context
from spotweld.passes.fuse.body import Mask
from spotweld.passes.fuse.stage import Home, Role, Stage
from spotweld.passes.graph.called_kernels import CalledBody

_INLINED = (
    graph.Constant, graph.Iota, graph.Scalar, graph.Map, graph.Reindex, graph.Concat, tiled.Scores,
    tiled.Unmasked, tiled.BelowTop, tiled.OverKeys, tiled.Weighted,
)  # fmt: skip


def call_tile_kernel(c: Context, node: Tiled) -> None:
    """Only the results that are read are computed."""
    parts = [part for part in c.users[node] if isinstance(part, Part)]

    def result(part: Part) -> Node:
        fields = {"path": (parts.index(part),), "strides": node.layouts[part.position]}
        made = c.builder.derive(Result, part, inputs=(c[node],), **fields)
        c.results.add(made)
        return made

    c.plan(node, lambda: _TileBody(c, replace(node, inputs=tuple(c.inputs(node)))).call(parts))
    for part in parts:
        c.plan(part, lambda part=part: result(part))  # type: ignore[misc]


class _TileBody(CalledBody):
    def __init__(self, c: Context, node: Tiled) -> None:
        super().__init__(c)
        self.node = node
        batch, heads, *lengths = node.shape
        self.is_transposed = node.key_heads is not None
        group = heads // node.key_heads if node.key_heads else ONE
        rows, columns = lengths[::-1] if self.is_transposed else lengths
        extents = batch, node.key_heads or heads, rows, group, columns
        self.axes = tuple(map(Axis, extents))
        b, h, self.row, g, column = (axis.expr if axis.extent != 1 else ZERO for axis in self.axes)
        self.line = (b, h, self.row)
        self.score = (
            b,
            h * group + g,
            *((column, self.row) if node.key_heads else (self.row, column)),
        )
        self.depths: dict[Expr, Axis] = {}

    def call(self, parts: list[Part]) -> Node:
        node = self.node
        block = (node.block[1], node.block[0]) if self.is_transposed else node.block
        lists = node.visits
        entry = Axis(lists[0][1].shape[3])
        visits = [self._visit(own, block[0], entry) for own in lists]
        results = [node.results[part.position] for part in parts]
        made = [
            Buffer(x.dtype, x.device, x.shape, node.layouts[part.position])
            for x, part in zip(results, parts, strict=True)
        ]
        writes = list(map(self._write, results, made))
        kernel = TileKernel(
            batch=self.axes[:2], rows=self.axes[2:3], columns=self.axes[3:],
            body=tuple(self.values.values()), buffers=(), origins=(node.origin,),
            arguments=tuple(dtype for _, dtype in self.arguments), entry=entry, block=block,
            depths=tuple(self.depths.values()), is_heavy_last=not self.is_transposed,
            is_isolated=node.is_isolated,
        )  # fmt: skip
        kernel = replace(kernel, body=tuple(kernel.needed([*visits, *writes])))
        return self.call_of(kernel, made)

    def _visit(self, nodes: tuple[Node, ...], rows: int, entry: Axis) -> Value:
        index = (*self.score[:2], self.row // rows, entry.expr)
        args = (
            self._cast(self._inline(x, tuple(map(_wrapped, index, x.shape)), None), DType.I32)
            for x in nodes
        )
        return self._add(tiles.Visit, args=tuple(args), dtype=DType.I32)

    def _write(self, result: Node, buffer: Buffer) -> Write:
        home = Home(buffer, buffer.strides or ())
        if isinstance(result, graph.Scatter):
            is_summed = isinstance(result.inputs[1], tiled.OverKeys)
            index = (*self.line, ZERO) if is_summed else self.score
            stage = Stage(result, Role.SCATTER, home, index, ())
            return self.add_stage(stage, Level.ROW if is_summed else Level.ELEMENT, Level.ROW)
        index = (*self.line, ZERO if result.shape[3] == 1 else self._depth(result.shape[3]).expr)
        return self.add_stage(Stage(result, Role.PART, home, index, ()), Level.ROW, Level.ROW)

    def _depth(self, width: Expr) -> Axis:
        return self.depths.setdefault(width, Axis(width))

    def _inlines(self, node: Node) -> bool:
        return isinstance(node, _INLINED)

    def _compute(self, node: Node, index: Shape, mask: Mask) -> Value:
        add, own = self._add, {"dtype": node.dtype}
        match node:
            case tiled.Scores():
                by_query, by_key = node.inputs
                pair = self._matrix(by_query, False), self._matrix(by_key, True)
                return add(tiles.Product, args=pair[::-1] if self.is_transposed else pair, **own)
            case tiled.Unmasked():
                return add(tiles.Visible, args=self._at_scores(node.inputs), **own)
            case tiled.BelowTop():
                args = self._at_scores(node.inputs)
                return add(tiles.Exponential, args=args, scale=node.scale, **own)
            case tiled.OverKeys():
                args = self._at_scores(node.inputs)
                return add(Reduction, args=args, op=node.op, level=Level.ROW, **own)
            case tiled.Weighted():
                matrix = self._matrix(node.inputs[1], not self.is_transposed)
                args = *self._at_scores(node.inputs[:1]), matrix
                return add(tiles.Accumulate, args=args, axis=self._depth(node.shape[3]), **own)
        return super()._compute(node, index, mask)

    def _at_scores(self, nodes: tuple[Node, ...]) -> tuple[Value, ...]:
        return tuple(self._inline(x, self.score, None) for x in nodes)

    def _matrix(self, x: Any, is_by_key: bool) -> Value:
        def has_dense_lines(memory: Any) -> bool:
            return memory.strides[3] == 1 and memory.strides[2] != 0

        batch, head, _, key = self.score
        page: tuple[Value, ...] = ()
        if isinstance(x, tiled.Paged):
            x, table = x.inputs
            place = (ZERO if table.shape[0] == 1 else batch, key // x.shape[2])
            home, page, batch = self._home(x), (self._inline(table, place, None),), ZERO
        else:
            home = self._home(self.c.operand(x, has_dense_lines, has_dense_lines))
        if is_by_key:
            head = self.line[1] // ((self.node.key_heads or self.node.shape[1]) // x.shape[1])
        else:
            head //= self.node.shape[1] // x.shape[1]
        # A broadcast is one batch or one head.
        pairs = zip(x.shape[:2], home.strides, strict=False)
        extents = (*(ONE if step == 0 else size for size, step in pairs), x.shape[2])
        places = tuple(ZERO if n == 1 else i for i, n in zip((batch, head), extents, strict=False))
        self._depth(x.shape[3])
        return self._add(
            tiles.Matrix, slot=self._slot(home.buffer), index=ZERO, dtype=DType.F32,
            places=places, extents=extents, strides=home.strides[:3], width=x.shape[3].hint,
            is_streamed=is_by_key != self.is_transposed, args=page,
        )  # fmt: skip


def _wrapped(position: Expr, size: Expr) -> Expr:
    return ZERO if size == 1 else position % size
