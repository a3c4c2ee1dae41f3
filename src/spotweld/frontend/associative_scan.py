"""Builds the two bodies of a blocked associative scan from its pointwise combine function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spotweld.frontend.lowering import Unsupported
from spotweld.frontend.values import Body, Values, example_of
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    Binding,
    Call,
    External,
    For,
    Graph,
    Input,
    Map,
    Node,
    Result,
    Store,
    Strided,
    Update,
    dense_strides,
    positions,
)
from spotweld.ir.index import ONE, ZERO, Expr, Symbol, maximum, minimum
from spotweld.ir.ops import FOLDS
from spotweld.ir.terms import Term, where
from spotweld.ops import control_flow
from spotweld.ops.control_flow import RADIX
from spotweld.ops.operands import order_of, strided
from spotweld.torch_shim.dtypes import is_plain


def associative_scan(t: Values, example: Any, combine_fn: Any, xs: Any, fixed: Any) -> list[Node]:
    if not all(is_plain(example_of(x)) for x in xs):
        raise Unsupported("it scans something other than ordinary tensors")
    body, values = Body(t, combine_fn), [t.values[x] for x in xs]
    combine = body.finish([body.values.values[x] for x in body.results])
    layouts = [tuple(map(t.sizes, x.stride())) for x in example]
    if op := _as_fold(combine):
        results = [_folded(t.builder, op, values[0])]
    else:
        shapes = [x.shape for x in _inputs_of(combine)]
        scan = _fused if shapes == [x.shape[1:] for x in values] * 2 else _blocked
        results = scan(t, combine, values, list(map(order_of, layouts)), fixed)
    return [
        x if isinstance(x, Strided) and x.strides == own else _stored(t.builder, x, own, True)
        for x, own in zip(results, layouts, strict=True)
    ]


def _stored(builder: GraphBuilder, x: Node, strides: Any, fresh: bool) -> Node:
    return builder.derive(Store, x, inputs=(x,), strides=strides, fresh=fresh)


def _as_fold(combine: Graph) -> str | None:
    """The name of the built-in scan that does the same, if there is one."""
    result, *others = combine.outputs
    if others or not isinstance(result, Map):
        return None
    takes_both = {getattr(x, "position", None) for x in result.inputs} == {0, 1}
    return next((name for name, op in FOLDS.items() if takes_both and op == result.op), None)


def _folded(builder: GraphBuilder, op: str, x: Node) -> Node:
    return builder.cast(builder.scan(op, builder.cast(x, x.dtype.compute), 0), x.dtype)


def _inputs_of(combine: Graph) -> list[Input]:
    return sorted((x for x in combine.nodes if isinstance(x, Input)), key=lambda x: x.position)


def _fused(
    t: Values, combine: Graph, xs: list[Node], orders: list[list[int]], fixed: Any
) -> list[Node]:
    """The first level, which has most of the work, is part of the graph and fuses with it.

    So are the others if the length is static, which leaves no loop for Python to run.
    """
    length = xs[0].shape[0]
    if length.constant is not None:
        return _levels(t.builder, combine, xs, orders, {}, length.constant)
    blocks = _Blocks(t.builder, combine, len(xs), length)
    return _level(blocks, xs, orders, lambda totals: _blocked(t, combine, totals, orders, fixed))


def unrolled(
    builder: GraphBuilder, combine: Graph, xs: list[Node], fixed: list[Any], longest: int
) -> list[Node]:
    """Every level is part of the graph, so nothing loops. `combine` has the graph's own sizes."""
    if op := _as_fold(combine):
        return [_folded(builder, op, xs[0])]
    given = {x: fixed[x.position - 2 * len(xs)] for x in _inputs_of(combine)[2 * len(xs) :]}
    return _levels(builder, combine, xs, [list(range(len(x.shape))) for x in xs], given, longest)


def _levels(
    builder: GraphBuilder, combine: Graph, xs: list[Node], orders: list[list[int]],
    fixed: dict[Any, Node], longest: int,
) -> list[Node]:  # fmt: skip
    def scanned(totals: list[Node]) -> list[Node]:
        if longest <= RADIX:  # nothing reads the total of the only block
            return xs
        pairs = zip(totals, orders, strict=True)
        totals = [_stored(builder, x, dense_strides(x.shape, order), False) for x, order in pairs]
        return _levels(builder, combine, totals, orders, fixed, -(-longest // RADIX))

    blocks = _Blocks(builder, combine, len(xs), xs[0].shape[0])
    blocks.fixed = fixed
    return _level(blocks, xs, orders, scanned)


def _level(
    blocks: _Blocks,
    xs: list[Node],
    orders: list[list[int]],
    scan_totals: Callable[[list[Node]], list[Node]],
) -> list[Node]:
    builder, origin = blocks.builder, blocks.builder.origin
    totals = blocks.totals(xs, blocks.count)
    builder.origin = origin
    rows, results = blocks.scanned(xs, scan_totals(totals)), []
    for x, order, own in zip(xs, orders, zip(*rows, strict=True), strict=True):
        parts = [builder.reshape(row, (blocks.count, ONE, *x.shape[1:])) for row in own]
        whole = builder.concat(parts, 1, (blocks.count, ONE * RADIX, *x.shape[1:]))
        step, *steps = dense_strides((blocks.count * RADIX, *x.shape[1:]), order)
        memory = _stored(builder, whole, (step * RADIX, step, *steps), True)
        results.append(strided(builder, memory, x.shape, (step, *steps)))
    return results


def _blocked(
    t: Values, combine: Graph, xs: list[Node], orders: list[list[int]], fixed: Any
) -> list[Node]:
    length, pairs = xs[0].shape[0], list(zip(xs, orders, strict=True))
    graphs = [
        _Level(combine, orders, length).reducing(),
        _Level(combine, orders, length).scanning(),
    ]
    dense = [_stored(t.builder, x, dense_strides(x.shape, order), False) for x, order in pairs]
    args = orders, dense, [t.operand(x, fresh=True) for x in fixed]
    call, results = t.control_flow(For, control_flow.associative_scan, graphs, args, ()), []
    for at, (x, order) in enumerate(pairs):
        shape = ((length + RADIX - 1) // RADIX * RADIX, *x.shape[1:])
        layout = {"shape": shape, "strides": dense_strides(shape, order)}
        padded = t.builder.derive(Result, x, inputs=(call,), path=(at,), **layout)
        results.append(t.builder.slice(padded, 0, ZERO, length))
    return results


class _Blocks:
    """The arithmetic of one level, on blocks of RADIX rows."""

    def __init__(self, builder: GraphBuilder, combine: Graph, tensors: int, length: Expr) -> None:
        self.builder, self.combine, self.last = builder, combine, length - 1
        self.operands, self.fixed = _inputs_of(combine)[: 2 * tensors], dict[Node, Node]()
        self.count = (length + RADIX - 1) // RADIX

    def totals(self, xs: list[Node], blocks: Expr) -> list[Node]:
        """Of the first so many blocks. That of a block that is not full means nothing."""
        totals = self._row(xs, blocks, 0)
        for r in range(1, RADIX):
            totals = self._combined(totals, self._row(xs, blocks, r))
        return totals

    def scanned(self, xs: list[Node], totals: list[Node]) -> list[list[Node]]:
        """Each row of the blocks in each result, given the scanned totals."""
        builder, first = self.builder, self._row(xs, self.count, 0)
        before = self._rows(totals, self.count, lambda j: maximum(j - 1, ZERO))
        rows: list[list[Node]] = [[]]
        for x, y in zip(first, self._combined(before, first), strict=True):
            block = Term(builder, builder.iota(positions(x.shape)[0], x.device, x.shape))
            rows[0].append(where(block > 0, Term(builder, y), Term(builder, x)).to(x.dtype).node)
        for r in range(1, RADIX):
            rows.append(self._combined(rows[-1], self._row(xs, self.count, r)))
        return rows

    def _row(self, xs: list[Node], blocks: Expr, r: int) -> list[Node]:
        return self._rows(xs, blocks, lambda j: minimum(j * RADIX + r, self.last))

    def _rows(self, xs: list[Node], blocks: Expr, row: Any) -> list[Node]:
        """Of each tensor, the row that the function `row` gives for each block."""
        shapes = [(blocks, *x.shape[1:]) for x in xs]
        return [
            self.builder.reindex(x, shape, (row(positions(shape)[0]), *positions(shape)[1:]))
            for x, shape in zip(xs, shapes, strict=True)
        ]

    def _combined(self, left: list[Node], right: list[Node]) -> list[Node]:
        """The combine function, with a leading dimension on all that depends on its operands."""
        builder, blocks = self.builder, left[0].shape[0]
        batched: dict[Node, Node] = dict(zip(self.operands, [*left, *right], strict=True))
        plain = dict(self.fixed)

        def widened(x: Node) -> Node:
            return batched.get(x) or builder.broadcast(plain[x], (blocks, *x.shape))

        for node in self.combine.nodes:
            builder.origin, is_batched = node.origin, not batched.keys().isdisjoint(node.inputs)
            if isinstance(node, Input):
                continue
            if is_batched and isinstance(node, Map):
                batched[node] = builder.map(node.op, *map(widened, node.inputs), dtype=node.dtype)
            elif is_batched or isinstance(node, Call | External):
                raise Unsupported("its combine function is not pointwise")
            else:
                plain[node] = builder.rebuild(node, tuple(plain[x] for x in node.inputs))
        return list(map(widened, self.combine.outputs))


class _Level:
    """A body that serves every level of the scan, since its length is a symbol."""

    def __init__(self, combine: Graph, orders: list[list[int]], traced: Expr) -> None:
        self.orders, self.builder = orders, GraphBuilder()
        inputs, count, self.arity = _inputs_of(combine), len(orders), 0
        self.left = inputs[:count]
        self.length, self.xs = self._tensors(Symbol("length", 1, traced.hint), binds_sizes=True)
        self.blocks = _Blocks(self.builder, combine, count, self.length)
        self.blocks.fixed = {x: self._input(x) for x in inputs[2 * count :]}

    def _input(self, like: Input, **changes: Any) -> Node:
        self.arity += 1
        return self.builder.add(replace(like, position=self.arity - 1, **changes))

    def _tensors(self, length: Symbol, binds_sizes: bool = False) -> tuple[Expr, list[Node]]:
        made: list[Node] = []
        for x, order in zip(self.left, self.orders, strict=True):
            bindings = [] if made else [Binding(length, "size", 0)]
            bindings += [replace(b, dim=b.dim + 1) for b in x.bindings if binds_sizes]
            shape = (length.expr, *x.shape)
            strides = dense_strides(shape, order)
            made.append(self._input(x, shape=shape, strides=strides, bindings=tuple(bindings)))
        return length.expr, made

    def reducing(self) -> Graph:
        """The total of each block but the last, which nothing follows."""
        totals = self.blocks.totals(self.xs, (self.length - 1) // RADIX)
        pairs = zip(totals, self.orders, strict=True)
        outputs = [
            _stored(self.builder, x, dense_strides(x.shape, order), True) for x, order in pairs
        ]
        return self.builder.finish(outputs, self.arity)

    def scanning(self) -> Graph:
        """Takes the scanned totals, and then memory for each row of a block in each result."""
        builder, blocks = self.builder, self.blocks.count
        _, totals = self._tensors(Symbol("totals", 1, max(blocks.hint, 1)))
        rows = self.blocks.scanned(self.xs, totals)
        for like, order, values in zip(
            self.left, self.orders, zip(*rows, strict=True), strict=True
        ):
            step, *steps = dense_strides((blocks * RADIX, *like.shape), order)
            for x in values:
                place = self._input(
                    like, shape=x.shape, strides=(step * RADIX, *steps), bindings=()
                )
                ready = _stored(builder, x, dense_strides(x.shape, order), False)
                builder.derive(Update, place, inputs=(place, ready))
        return builder.finish([], self.arity)
