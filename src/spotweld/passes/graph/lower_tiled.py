"""Turns a Tiled node into a TileKernel. Until the Plan is made, it travels as a call."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from spotweld.ir import graph, tiled, tiles
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Call, CallKind, Node, Result, Shape, as_template
from spotweld.ir.index import ONE, ZERO, Axis, Expr
from spotweld.ir.kernel import Access, Level, Reduction, Slot, Value, Write
from spotweld.ir.plan import BoundKernel, Buffer, Invoke, Launch, Plan, Work, as_view, buffer_of
from spotweld.ir.structured import Placed
from spotweld.ir.tiled import Part, Tiled
from spotweld.ir.tiles import TileKernel
from spotweld.ops import operands
from spotweld.ops.context import Context
from spotweld.passes.fuse.body import BodyBuilder, Mask
from spotweld.passes.fuse.stage import Home, Role, Stage
from spotweld.passes.memory.liveness import with_lifetimes

_INLINED = (
    graph.Constant, graph.Iota, graph.Scalar, graph.Map, graph.Reindex, graph.Concat, tiled.Scores,
    tiled.Unmasked, tiled.BelowTop, tiled.OverKeys, tiled.Weighted,
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class TileCall:
    """Numbers the kernel's buffers and arguments among the call's operands, then its results."""

    kernel: TileKernel
    buffers: tuple[int, ...]
    arguments: tuple[int, ...]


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


def launch_tile_kernels(plan: Plan) -> Plan:
    work = list(map(_launched, plan.work))
    is_same = all(new is old for new, old in zip(work, plan.work, strict=True))
    return plan if is_same else with_lifetimes(plan, work)


def _launched(step: Work) -> Work:
    if not (isinstance(step, Invoke) and isinstance(target := step.call.target, TileCall)):
        return step
    results = sorted(step.results, key=lambda result: result.path)
    given = [*step.operands, *(result.buffer for result in results)]
    views = [as_view(given[at]) for at in target.buffers]
    kernel = target.kernel.rewritten(
        lambda v: replace(v, index=v.index + views[v.slot].offset) if isinstance(v, Access) else v
    )
    buffers = tuple(view.buffer for view in views)
    kernel = replace(kernel, buffers=tuple(Slot(x.dtype, x.span) for x in buffers))
    arguments = tuple(buffer_of(given[at]) for at in target.arguments)
    return Launch(results[0].buffer.device, (BoundKernel(kernel, buffers, arguments),))


class _TileBody(BodyBuilder):
    """Whatever cannot be inlined is put into memory, and becomes an operand."""

    def __init__(self, c: Context, node: Tiled) -> None:
        self.known: dict[Node, Home] = {}
        super().__init__(self.known)
        self.c, self.node, self.memory = c, node, dict[Buffer, Node]()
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
        )  # fmt: skip
        kernel = replace(kernel, body=tuple(kernel.needed([*visits, *writes])))
        order = [*self.memory, *made]
        target = TileCall(
            kernel,
            tuple(map(order.index, self.buffers)),
            tuple(order.index(buffer) for buffer, _ in self.arguments),
        )
        sizes = (symbol.expr for symbol in kernel.symbols)  # so that it waits for them
        args, _, inputs = as_template((*self.memory.values(), *sizes), {})
        call: Any = {"target": target, "kind": CallKind.LIBRARY, "args": args, "inputs": inputs}
        return self.c.builder.add(Call(**call, origin=node.origin))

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

    def _home(self, node: Node) -> Home:
        if node not in self.known:
            is_there = isinstance(node, graph.External | graph.Store | graph.Strided)
            memory: Any = node if is_there else operands.stored(self.c.builder, node)
            buffer = Buffer(node.dtype, node.device, node.shape, memory.strides)
            self.known[node], self.memory[buffer] = Home(buffer, memory.strides or ()), memory
        return self.known[node]

    def _inline(self, node: Node, index: Shape, mask: Mask) -> Value:
        if not isinstance(node, _INLINED):
            self._home(node)
        elif isinstance(node, graph.Scalar):
            self._home(node.inputs[0])
        return super()._inline(node, index, mask)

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
        value = super()._compute(node, index, mask)
        # The pass that decides where halves are rounded will not see these.
        return self._cast(value, node.dtype) if isinstance(node, graph.Map) else value

    def _at_scores(self, nodes: tuple[Node, ...]) -> tuple[Value, ...]:
        return tuple(self._inline(x, self.score, None) for x in nodes)

    def _matrix(self, x: Any, is_by_key: bool) -> Value:
        assert isinstance(x, Placed)

        def has_dense_lines(memory: Any) -> bool:
            return memory.strides[3] == 1 and memory.strides[2] != 0

        home = self._home(self.c.operand(x, has_dense_lines, has_dense_lines))
        batch, head = self.score[:2]
        if is_by_key:
            head = self.line[1] // ((self.node.key_heads or self.node.shape[1]) // x.shape[1])
        # A broadcast is one batch or one head.
        pairs = zip(x.shape[:2], home.strides, strict=False)
        extents = (*(ONE if step == 0 else size for size, step in pairs), x.shape[2])
        places = tuple(ZERO if n == 1 else i for i, n in zip((batch, head), extents, strict=False))
        self._depth(x.shape[3])
        return self._add(
            tiles.Matrix, slot=self._slot(home.buffer), index=ZERO, dtype=DType.F32,
            places=places, extents=extents, strides=home.strides[:3], width=x.shape[3].hint,
            is_streamed=is_by_key != self.is_transposed,
        )  # fmt: skip


def _wrapped(position: Expr, size: Expr) -> Expr:
    return ZERO if size == 1 else position % size
