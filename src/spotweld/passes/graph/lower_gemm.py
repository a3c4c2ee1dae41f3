"""Turns large GEMMs into GemmKernels, with their epilogues, where that beats the library."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.gemm_kernel import COLUMN_RUN, ROW_RUN, GemmKernel, GroupEnd, Partial, SharedSum
from spotweld.ir.graph import (
    Concat,
    Constant,
    Map,
    Node,
    Result,
    Shape,
    at,
    dense_strides,
    positions,
)
from spotweld.ir.index import ZERO, Axis, Expr, product, recombine
from spotweld.ir.kernel import Level, Load, Reduction, Value, Write
from spotweld.ir.plan import Buffer
from spotweld.ir.structured import Dot, GroupedDot, Placed, QuantizedDot
from spotweld.ops import gemm, gemm_cost, grouped_gemm, hopper_gemm, operands
from spotweld.ops.context import Context
from spotweld.ops.gemm_cost import GemmSize
from spotweld.passes.fuse.body import Mask
from spotweld.passes.fuse.stage import Home
from spotweld.passes.graph.called_kernels import CalledBody
from spotweld.passes.graph.gemm_epilogue import GemmEpilogue, distinct_shape, strides_in_memory
from spotweld.passes.graph.gemm_reductions import NO_POSITION, GemmReduction
from spotweld.passes.graph.gemm_sums import summands_of


def call_gemm_kernels(c: Context) -> None:
    dots = [x for x in c.graph.nodes if hopper_gemm.accepts(c, x)]
    by_left: dict[Node, list[Node]] = defaultdict(list)
    for dot in dots:
        by_left[_left_of(dot)].append(dot)
    hoisted: set[Node] = set()
    for dot in dots:
        if dot in c.claimed or not (_is_asked_for(c, dot) or _may_gain(dot)):
            continue
        ways = [False, True] if c.wants("epilogues", bool(summands_of(c, dot, dot))) else [False]
        plain = (x for way in ways for x in _candidates(c, dot, by_left[_left_of(dot)], way))
        gains = ((_gain(c, x, e), e) for x in plain for e in (x, *x.reducing()))
        gain, best = max(gains, key=lambda pair: pair[0])
        if _is_asked_for(c, dot) or (gain > 0 and _assumes_many_rows(c, best)):
            c.note("matmul generated", dot)
            best.take_companions(hoisted)
            hoisted |= best.hoisted(best.computed(), min(best.taken, key=c.order.__getitem__))
            c.claimed.update(best.taken, (x.node for x in best.reductions))
            for x in best.summands.values():
                # An epilogue of a GEMM that this kernel waits for might wait for it in turn.
                c.claimed.update([x.dot], *(c.users[narrow] for narrow in x.waits_for))
            _plan_kernel(c, best)


def _left_of(dot: Any) -> Node:
    return dot.inputs[0].value


def _plan_kernel(c: Context, e: GemmEpilogue) -> None:
    """Whichever of its results comes first builds it."""
    results = cache(lambda: _Body(c, e).results())
    for node in e.results(e.taken):
        c.plan(node, partial(lambda x: results()[x], node), origin=e.dots[0])

    def finished(x: GemmReduction) -> Node:
        own, extremes = ((x.source, op, x.is_by_row) for op in (x.op, x.extreme))
        return x.finished(c, results()[own], results().get(extremes))

    for reduction in e.reductions:
        c.plan(reduction.node, partial(finished, reduction))


def _is_asked_for(c: Context, dot: Node) -> bool:
    """torch's grouped GEMM is slower at every size, and keeps a graph out of CUDA graphs."""
    is_tuned = isinstance(dot, Dot) and dot.is_generated
    is_needed = isinstance(dot, GroupedDot) or not hopper_gemm.has_library(c, dot)
    return bool(c.options.fusion.matmul) or is_tuned or is_needed


def _may_gain(dot: Node) -> bool:
    adds_matrix = isinstance(dot, Dot) and dot.added and not gemm.has_bias(dot)
    return not adds_matrix and min(size.hint for size in dot.shape[-2:]) >= hopper_gemm.FEWEST_ROWS


def _assumes_many_rows(c: Context, e: GemmEpilogue) -> bool:
    """With too few tiles for the GPU, the library is quicker, so the door needs another Plan."""
    dot, floors = e.dots[0], c.setting.row_floors
    rows = dot.shape[-2]
    if not rows.symbols or dot.dtype is DType.I32:
        return True
    if floors is not None and rows.symbols <= c.input_symbols:
        floors[rows] = max(floors.get(rows, 0), min(_size(e).fewest_rows, rows.hint))
    return not c.setting.is_alternative


def _candidates(
    c: Context, dot: Node, dots: list[Node], shares_sums: bool
) -> Iterator[GemmEpilogue]:
    """`dots` are those that share its left operand."""
    epilogue = partial(GemmEpilogue, c, shares_sums=shares_sums)
    yield (alone := epilogue((dot,)))
    if dot.shape[-1] % 16 == 0 and not hopper_gemm.divides_k(dot):
        halved = epilogue((dot,), is_halved=True)
        if any(halved.width_of(x) == halved.width for x in halved.taken):
            yield halved
    for other in dots:
        if (
            other not in c.claimed
            and c.order[other] > c.order[dot]
            and _are_siblings(c, dot, other)
        ):
            pair, second = epilogue((dot, other)), epilogue((other,))
            if any(x not in alone.steps and x in second.steps for x in pair.taken[2:]):  # they meet
                yield pair


def _are_siblings(c: Context, first: Any, second: Any) -> bool:
    def form(dot: Any) -> tuple[Any, ...]:
        _, b, *rest = dot.inputs
        ends = rest[0].value if isinstance(dot, GroupedDot) else None
        is_fast = _is_fast_accum(dot)
        return type(dot), dot.shape, dot.dtype, b.dtype, b.memory.strides, ends, is_fast

    return form(first) == form(second) and c.can_move(second.inputs[1:], first)


def _is_fast_accum(dot: Node) -> bool:
    return isinstance(dot, QuantizedDot | GroupedDot) and dot.is_fast_accum


def _size(e: GemmEpilogue) -> GemmSize:
    dot, a = e.dots[0], e.dots[0].inputs[0]
    return GemmSize(
        product(dot.shape[:-2]).hint, dot.shape[-2].hint, e.width.hint,
        a.shape[-1].hint * a.dtype.size, len(e.dots) * e.columns.hint // e.width.hint,
        gemm_cost.hopper_multiprocessors(dot.device), e.instructions,
        a.dtype.is_float and a.dtype.size == 1 and not _is_fast_accum(dot),
        may_split=not e.summands and not isinstance(dot, GroupedDot),
    )  # fmt: skip


def _gain(c: Context, plain: GemmEpilogue, e: GemmEpilogue) -> float:
    """The seconds that `e` saves. `plain` is the same without reductions."""
    dot, by_library, size = e.dots[0], list(e.dots), _size(e)
    a, b = dot.inputs[:2]
    by_library += e.summands
    own = gemm.epilogue_of(c, dot) if len(by_library) == 1 and isinstance(dot, Dot) else None
    if own:
        by_library = [x for x in e.steps if c.order[x] <= c.order[own.last]]
    factors = (a.numel.hint + b.numel.hint * len(e.dots)) * a.dtype.size
    theirs = size.library_seconds(factors + plain.traffic(by_library), dot.dtype is DType.I32)
    for added in (x.dot for x in e.summands.values()):
        k_bytes, read = (
            added.sizes[2].hint * a.dtype.size,
            sum(x.likely_bytes for x in added.inputs),
        )
        apart = replace(size, n=added.shape[-1].hint, k_bytes=k_bytes, sums=1)
        theirs += apart.library_seconds(read + 2 * added.likely_bytes, is_int8=False)
        size = replace(size, k_bytes=gemm_cost.joined_bytes((size.k_bytes, k_bytes)))
        factors += read
    ours = size.our_seconds(factors + e.traffic(e.taken))
    theirs += gemm_cost.GELU_SECONDS * dot.numel.hint * bool(own and own.activation == "gelu_tanh")
    saved = plain.cost(by_library) - e.cost(e.taken)
    # Alone, the two are about as quick, and the library's kernel needs no build.
    is_alone = len(e.taken) == len(e.dots) and not e.reductions and dot.dtype is not DType.I32
    return 0 if is_alone else theirs - ours + saved


class _Body(CalledBody):
    """It walks old nodes, and reads the memory of new ones."""

    def __init__(self, c: Context, epilogue: GemmEpilogue) -> None:
        super().__init__(c)
        self.e, dot = epilogue, epilogue.dots[0]
        a = dot.inputs[0]
        batches = dot.inputs[2].shape[0] if isinstance(dot, GroupedDot) else product(dot.shape[:-2])
        self.axes = tuple(map(Axis, (batches, dot.shape[-2], epilogue.width, a.shape[-1])))
        self.batch = self.axes[0].expr if batches != 1 else ZERO
        self.m, self.n, self.k = (axis.expr for axis in self.axes[1:])
        self.row = self.m + (self.batch * dot.shape[-2] if len(dot.shape) > 2 else ZERO)
        self.left = self._factor(dot, c.inputs(dot)[0], (self.m, self.k), -1)
        # What is scaled is summed first, and so comes last among the axes.
        self.summands = sorted(epilogue.summands.values(), key=lambda x: x.scale != 1)
        self.depths = {x.dot: Axis(x.dot.sizes[2]) for x in self.summands}
        self._step = cache(self._computed_step)

    def results(self) -> dict[Any, Node]:
        """By old node, and the partial results by their source, operation and direction."""
        e, dot, (batch, m, n, k) = self.e, self.e.dots[0], self.axes
        made: dict[Any, Buffer] = {x: self._write(x) for x in e.results(e.taken)}
        keys = ((x.source, op, x.is_by_row) for x in e.reductions for op in (x.extreme, x.op) if op)
        made |= {key: self._write_partials(*key) for key in dict.fromkeys(keys)}
        if isinstance(dot, GroupedDot):
            axis = k if hopper_gemm.divides_k(dot) else m
            ends = grouped_gemm.checked_ends(self.c, dot, axis.extent)
            end = self._read(ends, (self.batch,))
            self._add(GroupEnd, args=(end,), dtype=end.dtype, axis=axis)
        covered = (*e.computed(), *self.depths, *(x.node for x in e.reductions))
        origins = tuple(dict.fromkeys(x.origin for x in covered))
        kernel = GemmKernel(
            batch=(batch,), rows=(m, n), columns=(k, *self.depths.values()),
            body=tuple(self.values.values()), buffers=(),
            arguments=tuple(dtype for _, dtype in self.arguments), origins=origins,
            is_fast_accum=_is_fast_accum(dot),
        )  # fmt: skip
        call = self.call_of(kernel, [*made.values()])
        results: dict[Any, Node] = {
            key: self.c.builder.derive(
                Result, dot, shape=x.shape, dtype=x.dtype, strides=x.strides, inputs=(call,),
                path=(place,),
            )
            for place, (key, x) in enumerate(made.items())
        }  # fmt: skip
        self.c.results.update(results.values())
        return results

    def _starts(self, node: Node) -> list[Expr]:
        return [ZERO] if self.e.width_of(node) == self.e.width else [ZERO, self.e.width]

    def _store(self, buffer: Buffer, offset: Expr, value: Value) -> None:
        place = {"slot": self._slot(buffer), "dtype": value.dtype, "level": Level.ROW}
        self._indexed(Write, offset, (value,), **place)

    def _write(self, node: Node) -> Buffer:
        buffer = Buffer(node.dtype, node.device, node.shape, dense_strides(node.shape))
        for start in self._starts(node):
            offset = self.row * self.e.width_of(node) + self.n + start
            self._store(buffer, offset, self._step(node, start))
        return buffer

    def _write_partials(self, source: Node, op: str, is_by_row: bool) -> Buffer:
        starts, width, (batch, m, n, _) = self._starts(source), self.e.width_of(source), self.axes
        if is_by_row:
            runs = (n.extent + COLUMN_RUN - 1) // COLUMN_RUN
            shape = self.e.rows, runs * len(starts)
            places = [(self.row, self.n // COLUMN_RUN + runs * at) for at in range(len(starts))]
        else:
            runs = (m.extent + ROW_RUN - 1) // ROW_RUN
            shape = batch.extent * runs, width
            places = [(self.batch * runs + self.m // ROW_RUN, self.n + x) for x in starts]
        dtype = DType.I32 if op.startswith("arg") else DType.F32
        buffer = Buffer(dtype, source.device, shape, dense_strides(shape))
        for start, (row, column) in zip(starts, places, strict=True):
            value = self._partial(op, self._step(source, start), start, is_by_row)
            self._store(buffer, row * shape[1] + column, value)
        return buffer

    def _partial(self, op: str, x: Value, start: Expr, is_by_row: bool) -> Value:
        f32, i32, test = DType.F32, DType.I32, DType.BOOL
        if op == "sum_exp":  # below a maximum that is kept finite, so that infinities add up
            top = self._partial("max", x, start, is_by_row)
            top = self._op("max", f32, top, self._literal(-f32.largest, f32))
            top = self._op("min", f32, top, self._literal(f32.largest, f32))
            op, x = "sum", self._op("exp", f32, self._op("sub", f32, x, top))
        elif op.startswith("arg"):
            is_best = self._op("eq", test, x, self._partial(op[3:], x, start, is_by_row))
            wins = self._op("bit_or", test, is_best, self._op("ne", test, x, x))
            column = self._cast(self._index(self.n + start), i32)
            op, x = "min", self._op("where", i32, wins, column, self._literal(NO_POSITION, i32))
        return self._add(Partial, op=op, is_by_row=is_by_row, args=(x,), dtype=x.dtype)

    def _computed_step(self, node: Node, start: Expr) -> Value:
        """At the kernel's row, and `start` columns past the kernel's."""
        if node in self.e.starts:
            return self._step(node.inputs[0], start + self.e.starts[node])
        if isinstance(node, Concat):
            return self._step(node.inputs[start != 0], ZERO)
        if node in self.e.summands:
            return self._step(next(filter(self.e.holds, node.inputs)), start)
        index = self.e.place(node.shape, self.row, self.n + start)
        if not isinstance(node, Map):
            return self._cast(self._product(node, index), node.dtype)
        args = [
            self._step(x, start) if self.e.holds(x) else self._inline(x, index, None)
            for x in node.inputs
        ]
        return self._cast(self._map(node, args, None), node.dtype)

    def _sum(self, dot: Node, left: Value, k: Expr, column: Expr) -> Value:
        dtype = DType.F32 if dot.dtype.is_float else DType.I32
        right = self._factor(dot, self.c.inputs(dot)[1], (k, column), -2)
        terms = self._op("mul", dtype, self._cast(left, dtype), self._cast(right, dtype))
        return self._add(Reduction, op="sum", args=(terms,), dtype=dtype, level=Level.ROW)

    def _summand(self, dot: Dot, column: Expr) -> Value:
        k = self.depths[dot].expr
        return self._sum(dot, self._factor(dot, self.c.inputs(dot)[0], (self.m, k), -1), k, column)

    def _product(self, dot: Node, index: Shape) -> Value:
        dtype, (_, _, *rest) = DType.F32 if dot.dtype.is_float else DType.I32, self.c.inputs(dot)
        total = self._sum(dot, self.left, self.k, index[-1])
        if added := [x for x in reversed(self.summands) if x.into is dot]:
            args = *(self._summand(x.dot, index[-1]) for x in added), total
            total = self._add(SharedSum, args=args, dtype=dtype, scale=added[0].scale)

        def times(x: Value, factor: float) -> Value:
            return x if factor == 1 else self._op("mul", dtype, x, self._literal(factor, dtype))

        if isinstance(dot, Dot):
            total = times(total, dot.alpha)
            for term in dot.inputs[2:]:
                own = self._read(self.c[term], index)
                total = self._op("add", dtype, total, times(own, dot.beta))
        elif isinstance(dot, QuantizedDot):
            for op, x in zip(("mul", "mul", "add"), rest, strict=False):
                own = self._read(self.c.builder.broadcast(x.value, dot.shape), index)
                total = self._op(op, dtype, total, own)
        else:
            for x, place in zip(rest[1:], ((self.m,), (self.batch, index[-1])), strict=False):
                total = self._op("mul", dtype, total, self._read(x.value, place))
        return total

    def _read(self, new: Any, index: Shape) -> Value:
        """What a view shows is read where it lies."""
        if isinstance(new, Constant):
            return self._literal(new.value, new.dtype)
        source, place = (new.inputs[0], new.index) if operands.is_view(new) else (new, None)
        home = super()._home(source)
        offset = home.at(tuple(at(entry, index) for entry in place) if place is not None else index)
        return self._load_at(home, offset)

    def _load(self, node: Node, index: Shape, mask: Mask) -> Value:
        return self._load_at(home := self.known[node], recombine(home.at(index)))

    def _load_at(self, home: Home, offset: Expr) -> Value:
        own = {"masked": False, "slot": self._slot(home.buffer), "dtype": home.buffer.dtype.compute}
        return self._indexed(Load, offset, (), **own)

    def _factor(self, dot: Node, x: Placed, index: Shape, k: int) -> Value:
        is_loadable = partial(hopper_gemm.is_loadable, dot, k=k)

        def may_differ(view: Any) -> bool:
            """Siblings' operands lie the same way."""
            return (view.strides[k] == 1) == (x.memory.strides[k] == 1) or len(self.e.dots) == 1

        home = super()._home(self.c.operand(x, is_loadable, may_differ))
        return self._load_at(home, home.at((self.batch, *index)[-len(x.shape) :]))

    def _inlines(self, node: Node) -> bool:
        return node in self.e.inlined

    def _home(self, node: Node) -> Home:
        if node not in self.known:
            new, builder = self.c[node], self.c.builder
            if (shape := distinct_shape(node)) != node.shape:
                once = operands.stored(builder, builder.reindex(new, shape, positions(shape)))
                strides = tuple(
                    ZERO if n == 1 else step
                    for n, step in zip(shape, dense_strides(shape), strict=True)
                )
                new = operands.strided(builder, once, node.shape, strides)
            elif new.dtype is not DType.OPAQUE and getattr(new, "strides", ()) is not None:
                new = operands.in_place(self.c.builder, new) or operands.stored(
                    self.c.builder, new, strides_in_memory(node)
                )
            self.known[node] = super()._home(new)
        return self.known[node]
