"""Inlines Graph nodes, at a given position, into the scalar values of a Kernel."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from spotweld.ir import graph
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, Shape, at
from spotweld.ir.index import ZERO, Axis, DataAxis, Expr, as_expr, minimum, nonnegative, within
from spotweld.ir.kernel import (
    Argument,
    Bind,
    Bisect,
    Fault,
    Guard,
    Index,
    Indexed,
    Level,
    Literal,
    Load,
    Op,
    Prefix,
    Random,
    Reduction,
    Test,
    Value,
    Write,
)
from spotweld.ir.ops import INTEGER_DIVISIONS
from spotweld.ir.plan import Buffer
from spotweld.passes.fuse.stage import Home, Role, Stage

V = TypeVar("V", bound=Value)
Mask = Value | None  # where a value is needed; elsewhere it must not touch memory or fault

# On bools, arithmetic is logic.
_LOGIC = {"add": "bit_or", "max": "bit_or", "mul": "bit_and", "min": "bit_and"}


def _may_find_none(node: graph.Reindex | graph.Scatter) -> bool:
    """Whether it may look into an empty dimension, where no position is in range."""
    return not all(nonnegative(lookup.axis.extent - 1) for lookup in node.lookups)


def _tests_in(mask: Mask) -> list[Test]:
    if isinstance(mask, Op) and mask.op == "bit_and":
        return [test for side in mask.args for test in _tests_in(side)]
    return [mask] if isinstance(mask, Test) else []


def _implies(strict: Value, loose: Value) -> bool:
    """As a concat's test for one part implies that of the padding around the whole."""
    if isinstance(loose, Op) and loose.op == "bit_and":
        return all(_implies(strict, side) for side in loose.args)
    slacks = (loose.index - x.index for x in _tests_in(strict)) if isinstance(loose, Test) else ()
    return any(slack.constant is not None and slack.constant >= 0 for slack in slacks)


def _start(offset: Expr) -> Expr:
    return offset.substitute(dict.fromkeys(offset.axes, ZERO))


class BodyBuilder:
    def __init__(self, homes: Mapping[Node, Home]) -> None:
        self.homes = homes
        self.values: dict[tuple[Any, ...], Any] = {}  # in order, each once (CSE)
        self.buffers: dict[Buffer, int] = {}
        self.arguments: dict[tuple[Buffer, DType], int] = {}
        self.computed: dict[Node, None] = {}
        self._inlined: dict[tuple[Node, Shape, Mask], Value] = {}
        self._binds: dict[Value, Bind] = {}
        self._bind_of: dict[Axis, Bind] = {}
        # Fusion has seen that reads are at the written place, however the two are spelled here.
        # The copies of an unrolled stage start at different places.
        self._forwarded: dict[Buffer, dict[Expr, Value]] = {}

    def add_stage(self, stage: Stage, level: Level, result_level: Level) -> Write:
        """Append a stage whose loop runs at `level`. Later stages get its result directly."""
        node, index, combine = stage.node, stage.index, None
        written = index
        if stage.role is Role.SCATTER:
            assert isinstance(node, graph.Scatter)
            value, combine = self._inline(node.inputs[1], index, None), node.combine
            mask = self._unless_empty(None, node.inputs[1].shape) if _may_find_none(node) else None
            found = self._look_up(node.lookups, node.inputs[2:], index, mask)
            written = tuple(at(entry, index, found) for entry in node.index)
            value = self._with_checks(value, found, stage.target.at(written))
        elif stage.role is not Role.DEFINE:
            value = self._inline(node, index, None)
        elif isinstance(node, graph.Reduce):
            value, level = self._reduction(node, index, result_level), result_level
            written = tuple(ZERO if dim in node.dims else i for dim, i in enumerate(index))
        elif isinstance(node, graph.Scan):
            source = self._inline(node.inputs[0], index, None)
            value = self._add(Prefix, op=node.op, args=(source,), dtype=source.dtype)
        else:
            value = self._compute(node, index, None)
        self.computed[node] = None
        buffer, offset = stage.target.buffer, stage.target.at(written)
        if stage.role in (Role.DEFINE, Role.COPY):
            self._forwarded.setdefault(buffer, {})[offset] = value
        if isinstance(value, Op) and value.narrow is buffer.dtype:
            value = value.args[0] if value.args[0].dtype is DType.F32 else value  # a store rounds
        return self._indexed(
            Write, offset, (value,), slot=self._slot(buffer), dtype=value.dtype, level=level,
            combine=combine,
        )  # fmt: skip

    def _reduction(self, node: graph.Reduce, index: Shape, level: Level) -> Value:
        (source,) = node.inputs
        args = [self._inline(source, index, None)]
        if node.op in ("argmax", "argmin"):
            args.append(self._index(node.place(index)))
        return self._add(
            Reduction, op=node.op, args=tuple(args), dtype=node.dtype, level=level,
            vector=node.vector, place=node.place(index) if node.vector > 1 else ZERO,
        )  # fmt: skip

    # Nodes

    def _inline(self, node: Node, index: Shape, mask: Mask) -> Value:
        key = (node, index, mask)
        if key not in self._inlined:
            build = self._load if node in self.homes else self._compute
            self._inlined[key] = build(node, index, mask)
        return self._inlined[key]

    def _load(self, node: Node, index: Shape, mask: Mask) -> Value:
        home = self.homes[node]
        offset = home.at(index)
        if written := self._forwarded.get(home.buffer):
            own = (
                x for at, x in written.items() if len(written) == 1 or _start(at) == _start(offset)
            )
            return next(own)
        if mask and self._bind_of.keys().isdisjoint(offset.axes):
            is_safe = all(map(within, index, node.shape))
            mask = None if is_safe else self._own_tests(mask, index, node.shape) or mask
        return self._indexed(
            Load, offset, (mask,) if mask else (), masked=mask is not None,
            slot=self._slot(home.buffer), dtype=node.dtype.compute,
        )  # fmt: skip

    def _own_tests(self, mask: Mask, index: Shape, shape: Shape) -> Mask:
        """Without the tests along other axes, which would keep a vector from sharing the load."""
        axes = frozenset().union(*(entry.axes for entry in index))
        tests = _tests_in(mask)
        own = [x for x in tests if not axes.isdisjoint(x.index.axes)]
        bounds = (*index, *(size - 1 - entry for entry, size in zip(index, shape, strict=True)))
        slacks = [ZERO, *(x.index for x in own)]
        is_enough = all(any(nonnegative(bound - x) for x in slacks) for bound in bounds)
        return functools.reduce(self._both, own, None) if is_enough and own != tests else None

    def _compute(self, node: Node, index: Shape, mask: Mask) -> Value:
        if isinstance(node, graph.Constant):
            return self._literal(node.value, node.dtype)
        if isinstance(node, graph.Iota):
            return self._index(at(node.value, index))
        if isinstance(node, graph.Scalar):
            key = (self.homes[node.inputs[0]].buffer, node.dtype)
            slot = self.arguments.setdefault(key, len(self.arguments))
            return self._add(Argument, slot=slot, dtype=node.dtype)
        if isinstance(node, graph.Reindex):
            return self._reindex(node, index, mask)
        self.computed[node] = None
        if isinstance(node, graph.Search):
            return self._search(node, index)
        if isinstance(node, graph.Concat):
            return self._concat(node, index, mask)
        assert isinstance(node, graph.Map), f"{type(node).__name__} has no home"
        return self._map(node, [self._inline(x, index, mask) for x in node.inputs], mask)

    def _map(self, node: graph.Map, args: list[Value], mask: Mask) -> Value:
        if node.op == "cast":
            return self._cast(args[0], node.dtype)
        if node.op == "bitcast":
            narrow = next((x.dtype for x in (node, *node.inputs) if x.dtype.is_narrow), None)
            return self._add(
                Op, op=node.op, args=tuple(args), dtype=node.dtype.compute, narrow=narrow
            )
        if node.op == "random":
            seed, element = args
            is_fixed = isinstance(element, Literal)
            index = as_expr(int(element.value)) if is_fixed else element.index  # type: ignore[attr-defined]
            return self._indexed(Random, index, (seed,), dtype=node.dtype)
        if node.op == "probability":
            low, high = (self._literal(end, node.dtype) for end in (0, 1))
            tests = (self._op("le", DType.BOOL, *pair) for pair in ((low, *args), (*args, high)))
            holds = self._op("bit_and", DType.BOOL, *tests)
            mask = self._unless_empty(mask, node.shape)
            return self._guard(args[0], holds, mask, Fault.PROBABILITY)
        if node.op in INTEGER_DIVISIONS and node.dtype.is_integer and node.device == "cpu":
            divisor = args[1]
            if not (isinstance(divisor, Literal) and divisor.value):
                nonzero = self._op("ne", DType.BOOL, divisor, self._literal(0, node.dtype))
                mask = self._unless_empty(mask, node.shape)
                args[1] = self._guard(divisor, nonzero, mask, Fault.DIVISION)
        op = _LOGIC.get(node.op, node.op) if node.dtype is DType.BOOL else node.op
        return self._op(op, node.dtype.compute, *args)

    def _cast(self, x: Value, dtype: DType) -> Value:
        is_exact = x.dtype.size == 1 and dtype.size == 2  # a byte fits either kind of half
        if x.dtype is not dtype.compute:
            x = self._op("cast", dtype.compute, x)
        if not dtype.is_narrow or is_exact or (isinstance(x, Op) and x.narrow is dtype):
            return x
        if isinstance(x, Load) and list(self.buffers)[x.slot].dtype is dtype:
            return x
        return self._add(Op, op="cast", args=(x,), dtype=DType.F32, narrow=dtype)

    def _reindex(self, node: graph.Reindex, index: Shape, mask: Mask) -> Value:
        mask = self._unless_empty(mask, node.shape) if _may_find_none(node) else mask
        found = self._look_up(node.lookups, node.inputs[1:], index, mask)
        tests = [at(test, index, found) for test in node.mask]
        if any(nonnegative(-1 - test) for test in tests):
            return self._literal(node.fill, node.dtype)
        if node.lookups:
            self.computed[node] = None
        source = tuple(at(entry, index, found) for entry in node.index)
        inside = self._all(tests)
        value = self._inline(node.inputs[0], source, self._both(mask, inside))
        value = self._with_checks(value, found)
        if inside is None:
            return value
        return self._op("where", value.dtype, inside, value, self._literal(node.fill, node.dtype))

    def _concat(self, node: graph.Concat, index: Shape, mask: Mask) -> Value:
        dim, start = node.dim, ZERO
        cases: list[tuple[Mask, Value]] = []
        for part in node.inputs:
            position, length = index[dim] - start, part.shape[dim]
            start += length
            tests = [position, length - 1 - position]
            if any(nonnegative(-1 - test) for test in tests):
                continue
            inside = self._all(tests)
            own = (*index[:dim], ZERO if length == 1 else position, *index[dim + 1 :])
            cases.append((inside, self._inline(part, own, self._both(mask, inside))))
        if not cases:
            return self._literal(0, node.dtype)
        result = cases.pop()[1]
        for inside, value in reversed(cases):
            result = self._op("where", value.dtype, inside, value, result) if inside else value
        return result

    def _search(self, node: graph.Search, index: Shape) -> Value:
        wanted, rows = node.inputs
        *batch, length = rows.shape
        home, axis, zero = self.homes[rows], DataAxis(length), self._literal(0, DType.I64)
        self._bind_of[axis] = self._add(Bind, axis=axis, args=(zero,), dtype=DType.I64)
        args = self._inline(wanted, index, None), self._index(length)
        return self._indexed(
            Bisect, home.at((*index[: len(batch)], ZERO)) + axis.expr, args, right=node.right,
            slot=self._slot(home.buffer), dtype=DType.I64,
        )  # fmt: skip

    def _look_up(
        self, lookups: Sequence[graph.Lookup], sources: Sequence[Node], index: Shape, mask: Mask
    ) -> dict[Axis, Expr]:
        found: dict[Axis, Expr] = {}
        for lookup, source in zip(lookups, sources, strict=True):
            checked = self._checked(self._inline(source, index, mask), lookup, mask)
            if checked not in self._binds:
                axis = DataAxis(lookup.axis.extent)
                bind = self._add(Bind, axis=axis, args=(checked,), dtype=checked.dtype)
                self._binds[checked] = self._bind_of[axis] = bind
            found[lookup.axis] = self._binds[checked].axis.expr
        return found

    def _with_checks(self, value: Value, found: dict[Axis, Expr], offset: Expr = ZERO) -> Value:
        """A position must be in range even if nothing depends on it, as along a broadcast."""
        axes = (axis for place in found.values() for axis in place.axes - offset.axes)
        unused = dict.fromkeys(self._bind_of[axis] for axis in axes)
        pending, seen = [value], {value}
        while pending and unused:
            for arg in set(pending.pop().args) - seen:
                unused.pop(arg, None)  # type: ignore[call-overload]
                seen.add(arg)
                pending.append(arg)
        for bind in unused:
            value = self._guard(value, bind.args[0].args[1], None, Fault.INDEX)
        return value

    def _checked(self, position: Value, lookup: graph.Lookup, mask: Mask) -> Value:
        dtype, size = position.dtype, lookup.axis.extent
        extent, zero = self._cast(self._index(size), dtype), self._literal(0, dtype)
        if lookup.wraps:
            negative = self._op("lt", DType.BOOL, position, zero)
            wrapped = self._op("add", dtype, position, extent)
            position = self._op("where", dtype, negative, wrapped, position)
        low = self._op("le", DType.BOOL, zero, position)
        if dtype is DType.I64:
            high = self._op("lt", DType.BOOL, position, extent)
        else:  # the extent may not fit
            last = self._index(minimum(size - 1, as_expr(int(dtype.highest))))
            high = self._op("le", DType.BOOL, position, self._cast(last, dtype))
        return self._guard(position, self._op("bit_and", DType.BOOL, low, high), mask, Fault.INDEX)

    # Values

    def _add(self, kind: type[V], **fields: Any) -> V:
        key = (kind, *(v.hex() if isinstance(v, float) else v for _, v in sorted(fields.items())))
        if key not in self.values:
            self.values[key] = kind(**fields)
        return self.values[key]

    def _indexed(
        self, kind: type[Indexed], index: Expr, args: tuple[Value, ...], **more: Any
    ) -> Any:
        data = sorted(self._bind_of.keys() & index.axes, key=lambda axis: axis.serial)
        return self._add(kind, index=index, args=(*args, *map(self._bind_of.get, data)), **more)

    def _index(self, expr: Expr) -> Value:
        if expr.constant is not None:
            return self._literal(expr.constant, DType.I64)
        return self._indexed(Index, expr, (), dtype=DType.I64)

    def _literal(self, value: float, dtype: DType) -> Value:
        return self._add(Literal, value=dtype.convert(value), dtype=dtype.compute)

    def _op(self, op: str, dtype: DType, *args: Value) -> Value:
        return self._add(Op, op=op, args=args, dtype=dtype)

    def _guard(self, value: Value, holds: Value, mask: Mask, fault: Fault) -> Value:
        if mask is not None:
            holds = self._op("bit_or", DType.BOOL, holds, self._op("bit_not", DType.BOOL, mask))
        return self._add(Guard, args=(value, holds), fault=fault, dtype=value.dtype)

    def _unless_empty(self, mask: Mask, shape: Shape) -> Mask:
        """A guard that never varies runs before the loop, even before an empty one."""
        return self._both(mask, self._all([size - 1 for size in shape]))

    def _both(self, a: Mask, b: Mask) -> Mask:
        if a is None or b is None:
            return a or b
        return b if _implies(b, a) else a if _implies(a, b) else self._op("bit_and", a.dtype, a, b)

    def _all(self, tests: Sequence[Expr]) -> Mask:
        open_tests = [test for test in tests if not nonnegative(test)]
        values = (self._indexed(Test, test, (), dtype=DType.BOOL) for test in open_tests)
        return functools.reduce(self._both, values, None)

    def _slot(self, buffer: Buffer) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers))
