"""Makes the statistics of a CPU's layer and group norms overflow where eager's do.

Eager keeps a running mean, which stays finite. It starts from the elements that fill no whole
vector, and merges each lane into those. If either side of the first merge is empty, it multiplies
the square of the other's mean by zero, so the variance is NaN where that square overflows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from spotweld.ir.dtypes import DType
from spotweld.ir.index import Expr
from spotweld.ir.kernel import Index, Kernel, Level, Literal, Op, Reduction, Test, Value

EAGER_VECTOR_BYTES = 32  # also with AVX-512
LARGEST = {DType.F32: (2 - 2.0**-23) * 2.0**127, DType.F64: (2 - 2.0**-52) * 2.0**1023}

_Statistics = tuple[Value, Value, Value]  # the sum, the mean and `m2`


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RareSum(Reduction):
    """Nothing uses it unless `args[1]` holds, so its loop may be skipped."""

    op: str = "sum"


def eager_lanes(vector: int, dtype: DType) -> int:
    """Halves are widened to two vectors, which share their lanes."""
    return min(vector, EAGER_VECTOR_BYTES // dtype.size)


def with_eager_overflow(kernel: Kernel) -> Kernel:
    rows: dict[tuple[Level, tuple[Value, ...], int], _Statistics] = {}
    means: dict[Value, Value] = {}

    def rule(value: Value) -> Value:
        if isinstance(value, Op) and value.op == "div":
            return means.get(value.args[0], value)
        if not (isinstance(value, Reduction) and value.vector):
            return value
        if (key := (value.level, value.args, value.vector)) not in rows:
            has_m2 = any(r.vector and r.op == "m2" for r in kernel.reductions(value.level))
            rows[key] = _statistics(value, kernel.count(value.level), has_m2)
        total, mean, m2 = rows[key]
        means[total] = mean
        return m2 if value.op == "m2" else total

    changed = kernel.rewritten(rule)
    return changed.only(changed.writes) if rows else kernel


def _statistics(like: Reduction, length: Expr, has_m2: bool) -> _Statistics:
    """A sum that does not fit is clamped, for a mean that another kernel takes from it."""
    (x,), dtype, lanes = like.args, like.dtype, eager_lanes(like.vector, like.dtype)

    def op(name: str, *args: Value | float) -> Value:
        values = (a if isinstance(a, Value) else Literal(value=a, dtype=dtype) for a in args)
        is_test = name in ("lt", "eq", "bit_not")
        return Op(op=name, args=tuple(values), dtype=DType.BOOL if is_test else dtype)

    def poisoned(m2: Value, mean: Value) -> Value:
        return op("add", m2, op("mul", op("mul", mean, mean), 0.0))

    total, m2 = (replace(like, op=name) for name in ("sum", "m2"))
    count = op("cast", Index(index=length, dtype=DType.I64))
    mean = op("div", total, count)
    if like.vector == 1:
        return total, mean, poisoned(m2, mean)

    # This bounds the sum of all squares, and so the square of any lane's mean.
    bound, largest = op("add", m2 if has_m2 else 0.0, op("mul", total, total)), LARGEST[dtype]
    is_rare = op("bit_not", op("lt", bound, largest / 2))
    passes_once = like.level is Level.COLUMN

    def summed(terms: Value) -> Value:
        if passes_once:
            return replace(total, args=(terms,))
        return RareSum(args=(terms, is_rare), dtype=dtype, level=like.level)

    scale = 0.5 ** (length.hint.bit_length() + 8)  # so that only an infinite term makes a sum so
    small, share = op("mul", x, scale), op("mul", count, scale)
    small_total = summed(small)
    first_lane = summed(op("where", _is_multiple(like.place, lanes), small, 0.0))
    true_mean, lane_mean = op("div", small_total, share), op("div", first_lane, share)
    is_short = Test(index=like.vector - 1 - length, dtype=DType.BOOL)
    merged = op("where", _is_multiple(length, like.vector), op("mul", lane_mean, lanes), 0.0)
    spread = op("add", op("where", op("eq", m2, m2), m2, math.inf), op("mul", small_total, 0.0))
    spread = poisoned(spread, op("where", is_short, true_mean, merged))
    clamped = op("max", op("min", op("div", small_total, scale), largest), -largest)
    if passes_once:
        return clamped, true_mean, spread
    return (
        op("where", is_rare, clamped, total),
        op("where", is_rare, true_mean, mean),
        op("where", is_rare, spread, m2),
    )


def _is_multiple(number: Expr, divisor: int) -> Value:
    return Test(index=-(number % divisor), dtype=DType.BOOL)
