"""Chooses the operations that use the cheaper functions of relaxed.h."""

from spotweld.ir.dtypes import DType
from spotweld.ir.gemm_kernel import Partial
from spotweld.ir.kernel import Kernel, Literal, Op, Prefix, Reduction, Value, Write
from spotweld.ir.ops import PRIMITIVES
from spotweld.options import NumericsOptions

_RELAXED_FORMS = frozenset(
    {"mul", "div", "sqrt", "exp", "expm1", "log", "log1p", "sigmoid", "tanh", "normal_cdf"}
)
# What a value's users need of it. Rounding to 16 bits ends PRECISE, but not EXACT.
_RELAXED, _PRECISE, _EXACT = range(3)


def namespaces(kernel: Kernel, options: NumericsOptions) -> dict[Value, str]:
    """Where each operation's function comes from, if that is not the precise one."""
    fast = {"log", "log2", "sqrt", "tanh"} if options.fast_math else set()
    fast |= {"sigmoid"} if options.tanh_sigmoid else set()
    found = dict.fromkeys(
        _relaxed(kernel, _PRECISE if options.fast_math else _RELAXED), "sw::relaxed"
    )
    operations = (v for v in kernel.body if isinstance(v, Op) and v.dtype is DType.F32)
    return found | {value: "sw::fast" for value in operations if value.op in fast}


def _relaxed(kernel: Kernel, limit: int) -> frozenset[Value]:
    need = dict.fromkeys(kernel.body, _RELAXED)
    only_summed = dict.fromkeys(kernel.body, True)
    for value in reversed(kernel.body):
        asks = need[value]
        if isinstance(value, Write):
            asks = _RELAXED if kernel.buffers[value.slot].dtype.size == 2 else _PRECISE
        if isinstance(value, Op) and value.narrow and value.narrow.size == 2 and asks == _PRECISE:
            asks = _RELAXED
        if (
            not value.dtype.is_float
            or (isinstance(value, Op) and PRIMITIVES[value.op].jumps)
            or (isinstance(value, Reduction | Prefix | Partial) and value.op in ("max", "min"))
        ):
            asks = _EXACT
        for arg in value.args:
            need[arg] = max(need[arg], asks)
            is_weighed = getattr(arg, "op", "") == "exp" and getattr(value, "op", "") == "mul"
            is_sum = isinstance(value, Reduction | Partial) and value.op == "sum"
            only_summed[arg] &= is_sum or (is_weighed and only_summed[value])
    return frozenset(
        value
        for value in kernel.body
        if isinstance(value, Op) and value.op in _RELAXED_FORMS and value.dtype is DType.F32
        if need[value] <= limit or (only_summed[value] and _is_harmless_in_a_sum(value))
    )


def _is_harmless_in_a_sum(value: Op) -> bool:
    """Whether the cheap form changes a sum by less than the order of summing does."""
    (operand, *_) = value.args
    if value.op == "exp" and isinstance(operand, Op) and operand.op == "sub":
        # Below a maximum, the terms whose relative error grows are those that vanish.
        x, top = operand.args
        if isinstance(x, Op) and x.op == "sub" and getattr(top, "op", "") == "log":
            x, top = x.args  # a log-softmax, as in an entropy
        while isinstance(top, Op) and top.op in ("min", "max") and _is_huge(top.args[1]):
            top = top.args[0]  # it is kept finite
        return isinstance(top, Reduction | Partial) and top.op == "max" and top.args == (x,)
    return value.op == "mul"


def _is_huge(value: Value) -> bool:
    return isinstance(value, Literal) and abs(value.value) > 3.4e38
