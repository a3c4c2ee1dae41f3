"""Rewrites a kernel's `m2` reductions, the sums of squared deviations from a mean."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.dtypes import DType
from spotweld.ir.kernel import Index, Kernel, Level, Op, Reduction, Value


def with_two_pass_moments(kernel: Kernel) -> Kernel:
    """Turn each row's `m2` into a mean and a second pass, which suits a row that stays near."""
    sums = {r.args: r for r in kernel.reductions(Level.ROW) if r.op == "sum"}

    def rule(value: Value) -> Value:
        if not isinstance(value, Reduction) or value.level is not Level.ROW:
            return value
        if value.op not in ("sum", "m2"):
            return value
        total = sums.setdefault(value.args, replace(value, op="sum"))
        if value.op == "sum":
            return total
        points = Index(index=kernel.count(Level.ROW), dtype=DType.I64)
        count = Op(op="cast", args=(points,), dtype=value.dtype)
        mean = Op(op="div", args=(total, count), dtype=value.dtype)
        deviation = Op(op="sub", args=(value.args[0], mean), dtype=value.dtype)
        square = Op(op="mul", args=(deviation, deviation), dtype=value.dtype)
        return replace(value, op="sum", args=(square,))

    return kernel.rewritten(rule)
