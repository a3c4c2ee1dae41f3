"""Rewrites of a kernel's `m2` reductions, the sums of squared deviations from a mean."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from spotweld.ir.dtypes import DType
from spotweld.ir.index import product
from spotweld.ir.kernel import Index, Kernel, Level, Literal, Op, Reduction, Value


def with_two_pass_moments(kernel: Kernel) -> Kernel:
    """Turn each row's `m2` into a mean and a second pass, which suits a row that stays near."""

    def second_pass(m2: Reduction, mean: Value) -> Value:
        deviation = Op(op="sub", args=(m2.args[0], mean), dtype=m2.dtype)
        square = Op(op="mul", args=(deviation, deviation), dtype=m2.dtype)
        return replace(m2, op="sum", args=(square,))

    return _rewrite_moments(kernel, [Level.ROW], second_pass)


def with_overflow_as_nan(kernel: Kernel) -> Kernel:
    """On a CPU, eager's layer and group norms give NaN where the square of a mean overflows.

    Where only the variance does, they give 0, as the plain formula does.
    """

    def guarded(m2: Reduction, mean: Value) -> Value:
        square = Op(op="mul", args=(mean, mean), dtype=m2.dtype)
        zero = Literal(value=0.0, dtype=m2.dtype)
        zero_or_nan = Op(op="mul", args=(square, zero), dtype=m2.dtype)
        return Op(op="add", args=(m2, zero_or_nan), dtype=m2.dtype)

    is_norm = any("layer_norm" in x.op or "group_norm" in x.op for x in kernel.origins)
    return _rewrite_moments(kernel, list(Level), guarded) if is_norm else kernel


def _rewrite_moments(
    kernel: Kernel, levels: Collection[Level], rewrite: Callable[[Reduction, Value], Value]
) -> Kernel:
    """`rewrite` gets each `m2` at these levels with its mean, which reuses the kernel's own sum."""
    sums = {(at, r.args): r for at in levels for r in kernel.reductions(at) if r.op == "sum"}
    summed = {
        Level.ROW: kernel.columns,
        Level.COLUMN: kernel.rows,
        Level.SEGMENT: kernel.columns[-1:],
    }

    def rule(value: Value) -> Value:
        if not isinstance(value, Reduction) or value.level not in levels:
            return value
        if value.op not in ("sum", "m2"):
            return value
        total = sums.setdefault((value.level, value.args), replace(value, op="sum"))
        if value.op == "sum":
            return total
        points = Index(index=product(axis.extent for axis in summed[value.level]), dtype=DType.I64)
        count = Op(op="cast", args=(points,), dtype=value.dtype)
        return rewrite(value, Op(op="div", args=(total, count), dtype=value.dtype))

    return kernel.rewritten(rule)
