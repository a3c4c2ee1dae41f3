"""A skinny GEMM's operand as each thread sees it: a run of neighbouring steps of the sum.

The operand's prologue is written out for each element of a run, so that what depends on the
element alone, such as which nibble of a byte it takes, becomes a constant.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ONE, ZERO, Axis, Expr, as_expr, nonnegative, product
from spotweld.ir.kernel import Bisect, Index, Indexed, Kernel, Literal, Load, Op, Test, Value
from spotweld.targets.cuda.gemm_match import Axes, Operand
from spotweld.targets.cuda.known_sizes import KnownSizes
from spotweld.targets.cuda.vectorization import FlatKernel

_LEAST_COPY, _WIDEST_COPY = 4, 16  # bytes that cp.async takes
_FOLDS: dict[str, Callable[..., float]] = {
    "cast": lambda x: x, "add": operator.add, "sub": operator.sub, "mul": operator.mul,
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le,
    "bit_and": operator.and_, "bit_or": operator.or_,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Stream:
    """Loads that together take `span` neighbouring elements for each line in each stage."""

    loads: Mapping[Load, int]  # each one's place among those, in the first run
    start: Expr  # of a line's elements in a stage
    shift: Expr  # of the places, from the first run to any other
    span: int
    piece: int  # aligned elements that a thread reads at once

    @property
    def first(self) -> Load:
        return next(iter(self.loads))


@dataclass(frozen=True, eq=False)
class Runs:
    """Its kernel's rows are the operand's lines, and its columns count stages and runs."""

    flat: FlatKernel
    elements: tuple[Value, ...]
    streams: tuple[Stream, ...]

    def element_bytes(self, stream: Stream) -> int:
        return self.flat.kernel.buffers[stream.first.slot].dtype.size

    def line_bytes(self, stream: Stream) -> int:
        return stream.span * self.element_bytes(stream)

    def copy_bytes(self, stream: Stream, known: KnownSizes) -> int:
        """The widest aligned copies that make up a line, or zero if there are none."""
        slot, size = stream.first.slot, self.element_bytes(stream)
        steps = known.coefficients(stream.start.by_axes()).values()
        whole = known.stand_in(self.flat.kernel.buffers[slot].span)
        unit = math.gcd(size * math.gcd(stream.span, whole, *steps), known.residues[slot])
        return math.gcd(unit, _WIDEST_COPY) if unit % _LEAST_COPY == 0 else 0


@lru_cache(maxsize=256)
def runs_of(operand: Operand, summed: Axes, length: int, depth: int) -> Runs:
    """With `length` elements in a run, and `depth` in a stage."""
    kernel = operand.flat.kernel
    total = product(axis.extent for axis in summed)
    step, run = Axis((total + depth - 1) // depth), Axis(as_expr(depth // length))
    start = step.expr * depth + (run.expr * length if depth > length else ZERO)
    folder = _Folder()
    elements = tuple(folder.copy(kernel, _digits(start + n, summed)) for n in range(length))
    lines = kernel.columns if operand.is_across else kernel.rows
    unrolled = replace(kernel, rows=lines, columns=(step, run), body=tuple(folder.values.values()))
    unrolled = replace(unrolled, body=tuple(unrolled.needed(elements)))
    return Runs(FlatKernel(unrolled), elements, _streams(unrolled))


def _digits(position: Expr, axes: Axes) -> dict[Axis, Expr]:
    """Written without remainders, so that contiguous axes cancel in an index."""
    found, inner = {}, ONE
    for axis in reversed(axes):
        above = ZERO if axis is axes[0] else position // (inner * axis.extent)
        found[axis] = position // inner - above * axis.extent
        inner *= axis.extent
    return found


class _Folder:
    """Copies a body for one point after another, sharing equal values and folding constants."""

    def __init__(self) -> None:
        self.values: dict[tuple[Any, ...], Value] = {}

    def copy(self, kernel: Kernel, point: Mapping[Axis, Expr]) -> Value:
        new: dict[Value, Value] = {}
        for value in kernel.body:
            own = replace(value, args=tuple(new[arg] for arg in value.args))
            if isinstance(own, Indexed):
                own = replace(own, index=own.index.substitute(point))
            own = _folded(own)
            fields = (x.hex() if isinstance(x, float) else x for x in vars(own).values())
            new[value] = self.values.setdefault((type(own), *fields), own)
        return new[kernel.body[-1]]


def _folded(value: Value) -> Value:
    constants = [arg.value for arg in value.args if isinstance(arg, Literal)]
    if isinstance(value, Test) and (nonnegative(value.index) or nonnegative(-1 - value.index)):
        return Literal(value=nonnegative(value.index), dtype=DType.BOOL)
    if isinstance(value, Index) and value.index.constant is not None:
        return Literal(value=value.index.constant, dtype=value.dtype)
    if not isinstance(value, Op):
        return value
    if value.op == "where" and isinstance(value.args[0], Literal):
        return value.args[1 if constants[0] else 2]
    is_whole = not any(x.dtype.is_float for x in (value, *value.args))
    if value.op in _FOLDS and is_whole and len(constants) == len(value.args):
        return Literal(value=value.dtype.convert(_FOLDS[value.op](*constants)), dtype=value.dtype)
    return value


def _streams(kernel: Kernel) -> tuple[Stream, ...]:
    """The loads that move along the sum, and whose places no line's or step's data decides."""
    (_, run), moving = kernel.columns, {*kernel.rows, *kernel.columns}
    groups: dict[tuple[int, Expr], dict[Load, int]] = defaultdict(dict)
    for load in kernel.body:
        if not isinstance(load, Load) or isinstance(load, Bisect) or load.masked:
            continue
        is_direct = all(moving.isdisjoint(kernel.varies_with[arg]) for arg in load.args)
        if is_direct and run in load.index.axes and kernel.buffers[load.slot].dtype.size <= 4:
            offset = load.index.terms.get((), 0)
            groups[load.slot, load.index - offset][load] = offset
    found = (_stream(kernel, index, offsets) for (_, index), offsets in groups.items())
    return tuple(filter(None, found))


def _stream(kernel: Kernel, index: Expr, offsets: dict[Load, int]) -> Stream | None:
    run, size = kernel.columns[1], kernel.buffers[next(iter(offsets)).slot].dtype.size
    start = index.substitute({run: ZERO})
    shift = index - start
    if shift.axes != {run} or shift.symbols:
        return None
    shifts = [shift.evaluate({run: n}) for n in range(run.extent.hint)]
    low, high = min(offsets.values()), max(offsets.values())
    span = max(shifts) + high - low + 1
    if min(shifts) < 0 or span > 2 * len(offsets) * len(set(shifts)):
        return None
    piece = math.gcd(_WIDEST_COPY // size, 1 << (high - low).bit_length(), span, *shifts)
    places = {load: offset - low for load, offset in offsets.items()}
    return Stream(places, start + low, shift, span, piece)
