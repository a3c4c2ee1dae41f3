"""Online softmax: the sum need not await the maximum, which saves a streamed row one pass."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.dtypes import DType
from spotweld.ir.kernel import Kernel, Level, Op, Reduction, Value


def with_online_softmax(kernel: Kernel) -> Kernel:
    """Turn each row's `sum(exp(x - max(x)))` into one reduction of `x`."""

    def rule(value: Value) -> Value:
        if not (_is_reduction(value, "sum") and value.dtype is DType.F32):
            return value
        (term,) = value.args
        if _is_op(term, "exp") and _is_op(term.args[0], "sub"):
            x, top = term.args[0].args
            if _is_reduction(top, "max") and top.args == (x,):
                assert isinstance(value, Reduction)
                return replace(value, op="sum_below_max", args=(x,))
        return value

    return kernel.rewritten(rule)


def _is_reduction(value: Value, op: str) -> bool:
    return isinstance(value, Reduction) and value.op == op and value.level is Level.ROW


def _is_op(value: Value, op: str) -> bool:
    return isinstance(value, Op) and value.op == op
