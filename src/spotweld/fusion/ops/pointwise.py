"""Operations on each element. Halves and 8-bit floats are promoted to Float, and stay so."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from spotweld.frontend.lowering import Context, activations, pointwise
from spotweld.fusion.datatypes import (
    BOOLEAN,
    COMPLEX,
    FLOATING,
    INTEGER,
    DataType,
    category,
    common_type,
    complex_type,
    real_type,
    widened,
)
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.recording import recorded
from spotweld.ir.graph import CallKind, Constant, Node, Shape
from spotweld.ir.terms import Term
from spotweld.ir.terms import where as choose

_CATEGORY_NAMES = ("boolean", "integer", "floating-point", "complex")


@dataclass(frozen=True)
class Rule:
    """The types that an operation takes, computes in, and gives."""

    takes: tuple[int, ...] = (BOOLEAN, INTEGER, FLOATING, COMPLEX)
    in_floats: bool = False  # integers become floats
    widens: bool = True
    gives: Callable[[DataType], DataType] = lambda dtype: dtype

    def operand_type(self, operands: Sequence[Value]) -> DataType:
        dtype = common_type((x.dtype, x.rank) for x in operands)
        if self.in_floats and category(dtype) < FLOATING:
            return DataType.Float if any(x.is_tensor for x in operands) else DataType.Double
        return widened(dtype) if self.widens else dtype


ANY, FLOAT = Rule(), Rule(in_floats=True)
NUMBER = Rule((INTEGER, FLOATING, COMPLEX))
REAL, REAL_NUMBER = Rule((BOOLEAN, INTEGER, FLOATING)), Rule((INTEGER, FLOATING))
REAL_FLOAT = Rule((FLOATING,), in_floats=True)
BITS, WHOLE = Rule((BOOLEAN, INTEGER)), Rule((INTEGER,))
TEST = Rule(gives=lambda _: DataType.Bool)
EQUALITY = replace(TEST, widens=False)
ORDER = replace(EQUALITY, takes=REAL.takes)
PART = Rule(gives=real_type)


@dataclass(frozen=True)
class Pointwise:
    rule: Rule
    eager: Callable[..., torch.Tensor]
    formula: Callable[..., Any] | None  # of a Context and terms; with none, torch is called


POINTWISE: dict[str, Pointwise] = {}


def memory_order(operands: Sequence[Value], shape: Shape) -> tuple[int, ...] | None:
    """That of the first operand which is not broadcast."""
    ones = [size == 1 for size in shape]
    return next((x.order for x in operands if x.order and [s == 1 for s in x.shape] == ones), None)


def apply(c: Lowering, name: str, **arguments: Any) -> Value:
    entry, operands = POINTWISE[name], [c.operand(x, key) for key, x in arguments.items()]
    dtype = entry.rule.operand_type(operands)
    if category(dtype) not in entry.rule.takes:
        kinds = " or ".join(_CATEGORY_NAMES[kind] for kind in entry.rule.takes)
        came = " and ".join(x.dtype.name for x in operands)
        c.fail(f"{' and '.join(arguments)} must be {kinds}, not {came}")
    shape, result = c.broadcast_shape([x.shape for x in operands]), entry.rule.gives(dtype)
    is_tensor = any(x.is_tensor for x in operands)
    values = [c.converted(x, dtype, shape) for x in operands]
    if entry.formula is None:
        (value,) = c.library(entry.eager, values, [(shape, result)])
        return replace(value, is_tensor=is_tensor)
    value = c.lowered(entry.formula, shape, result, *(Term(c.builder, x.node) for x in values))
    return replace(value, is_tensor=is_tensor, order=memory_order(operands, shape))


def _define(
    parameters: str, name: str, rule: Rule, formula: Any, eager: Any = None
) -> Callable[..., Any]:
    POINTWISE[name] = Pointwise(rule, eager or getattr(torch, name), formula)
    return recorded(lambda c, **arguments: apply(c, name, **arguments), name, parameters.split())


_unary, _binary = partial(_define, "arg"), partial(_define, "lhs rhs")


def _primitive(op: str) -> Callable[..., Term]:
    return lambda c, first, *others: first.apply(op, *others)


def _aten(lowering: Callable[..., Any]) -> Callable[..., Any]:
    return lambda c, *terms: lowering(c, *(term.node for term in terms))


def _rounding(op: str) -> Callable[..., Term]:
    return lambda c, x: x.apply(op) if x.node.dtype.is_float else x


def _logical(op: str) -> Callable[..., Term]:
    return lambda c, x, *others: x.to(c.dtype).apply(op, *(y.to(c.dtype) for y in others))


def _equals(value: float) -> Callable[..., Term]:
    return lambda c, x: x.apply("eq", value) if x.node.dtype.is_float else c.term(False)


def _finite(c: Context, x: Term) -> Term:
    return x.apply("abs") < math.inf if x.node.dtype.is_float else c.term(True)


def _power(c: Context, base: Term, exponent: Term) -> Term:
    node: Node = exponent.node
    return pointwise.power(c, base.node, node.value if isinstance(node, Constant) else node)


def _shift_in_zeros(x: Any, by: Any, bits: int, where: Callable[..., Any], shift: Any) -> Any:
    """One step clears the sign, after which the arithmetic shift is a logical one."""
    return where(by > 0, shift(shift(x, 1) & (2 ** (bits - 1) - 1), by - 1), x)


def _logical_shift(c: Context, x: Term, by: Term) -> Term:
    return _shift_in_zeros(x, by, 8 * c.dtype.size, choose, lambda a, b: a.apply("shift_right", b))


def _eager_logical_shift(x: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
    return _shift_in_zeros(x, by, 8 * x.itemsize, torch.where, torch.bitwise_right_shift)


def _eager_div(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    is_whole = not (a.is_floating_point() or a.is_complex())
    return torch.div(a, b, rounding_mode="trunc" if is_whole else None)


def _eager_erfcinv(x: torch.Tensor) -> torch.Tensor:
    return torch.special.ndtri(x / 2) * -math.sqrt(0.5)


def _addcmul(x: Any, a: Any, b: Any, alpha: Any) -> Any:
    return x + alpha * a * b


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


acos = _unary("acos", FLOAT, _primitive("acos"))
acosh = _unary("acosh", FLOAT, _primitive("acosh"))
asin = _unary("asin", FLOAT, _primitive("asin"))
asinh = _unary("asinh", FLOAT, _primitive("asinh"))
atan = _unary("atan", FLOAT, _primitive("atan"))
atanh = _unary("atanh", FLOAT, _primitive("atanh"))
cos = _unary("cos", FLOAT, _primitive("cos"))
cosh = _unary("cosh", FLOAT, _primitive("cosh"))
exp = _unary("exp", FLOAT, _primitive("exp"))
exp2 = _unary("exp2", FLOAT, _primitive("exp2"))
expm1 = _unary("expm1", FLOAT, _primitive("expm1"))
log = _unary("log", FLOAT, _primitive("log"))
log10 = _unary("log10", FLOAT, _primitive("log10"))
log1p = _unary("log1p", FLOAT, _primitive("log1p"))
log2 = _unary("log2", FLOAT, _primitive("log2"))
rsqrt = _unary("rsqrt", FLOAT, _primitive("rsqrt"))
sigmoid = _unary("sigmoid", FLOAT, _primitive("sigmoid"))
sin = _unary("sin", FLOAT, _primitive("sin"))
sinh = _unary("sinh", FLOAT, _primitive("sinh"))
sqrt = _unary("sqrt", FLOAT, _primitive("sqrt"))
tan = _unary("tan", FLOAT, _primitive("tan"))
tanh = _unary("tanh", FLOAT, _primitive("tanh"))
reciprocal = _unary("reciprocal", FLOAT, lambda c, x: 1 / x)
erf = _unary("erf", REAL_FLOAT, _primitive("erf"))
erfc = _unary("erfc", REAL_FLOAT, _primitive("erfc"))
erfinv = _unary("erfinv", REAL_FLOAT, None)
erfcinv = _unary("erfcinv", REAL_FLOAT, None, _eager_erfcinv)
lgamma = _unary("lgamma", REAL_FLOAT, _primitive("lgamma"))
frac = _unary("frac", REAL_FLOAT, lambda c, x: x - x.apply("trunc"))
silu = _unary("silu", REAL_FLOAT, _aten(activations.silu), torch.nn.functional.silu)
relu = _unary("relu", REAL_NUMBER, _aten(activations.relu))
ceil = _unary("ceil", REAL_NUMBER, _rounding("ceil"))
floor = _unary("floor", REAL_NUMBER, _rounding("floor"))
round = _unary("round", REAL_NUMBER, _rounding("round"))
trunc = _unary("trunc", REAL_NUMBER, _rounding("trunc"))
abs = _unary("abs", replace(NUMBER, gives=real_type), _primitive("abs"))
neg = _unary("neg", NUMBER, _primitive("neg"))
sign = _unary("sign", REAL, _aten(pointwise.sign))
signbit = _unary("signbit", replace(TEST, takes=REAL.takes), _aten(pointwise.signbit))
bitwise_not = _unary("bitwise_not", BITS, _primitive("bit_not"))
logical_not = _unary("logical_not", TEST, _logical("bit_not"))
isfinite = _unary("isfinite", TEST, _finite)
isinf = _unary("isinf", TEST, _aten(pointwise.isinf))
isnan = _unary("isnan", TEST, lambda c, x: x.is_nan())
isneginf = _unary("isneginf", replace(TEST, takes=REAL.takes), _equals(-math.inf))
isposinf = _unary("isposinf", replace(TEST, takes=REAL.takes), _equals(math.inf))
isreal = _unary("isreal", TEST, lambda c, x: c.term(True))
real = _unary("real", PART, lambda c, x: x)
imag = _unary("imag", replace(PART, takes=(COMPLEX,)), lambda c, x: x.like(0))

add = _binary("add", ANY, _primitive("add"))
sub = _binary("sub", NUMBER, _primitive("sub"))
mul = _binary("mul", ANY, _primitive("mul"))
div = _binary("div", NUMBER, _aten(pointwise.div), _eager_div)
truediv = _binary("truediv", FLOAT, _primitive("div"), torch.true_divide)
floor_divide = _binary("floor_divide", REAL_NUMBER, _primitive("floordiv"))
fmod = _binary("fmod", REAL_NUMBER, _primitive("fmod"))
mod = _binary("mod", REAL_NUMBER, _primitive("fmod"), torch.fmod)
remainder = _binary("remainder", REAL_NUMBER, _primitive("remainder"))
pow = _binary("pow", NUMBER, _power)
atan2 = _binary("atan2", REAL_FLOAT, _primitive("atan2"))
nextafter = _binary("nextafter", REAL_FLOAT, None)
minimum = _binary("minimum", REAL, _primitive("min"))
maximum = _binary("maximum", REAL, _primitive("max"))
eq = _binary("eq", EQUALITY, _primitive("eq"))
ne = _binary("ne", EQUALITY, _primitive("ne"))
lt = _binary("lt", ORDER, _primitive("lt"))
le = _binary("le", ORDER, _primitive("le"))
gt = _binary("gt", ORDER, lambda c, a, b: a > b)
ge = _binary("ge", ORDER, lambda c, a, b: a >= b)
logical_and = _binary("logical_and", TEST, _logical("bit_and"))
logical_or = _binary("logical_or", TEST, _logical("bit_or"))
bitwise_and = _binary("bitwise_and", BITS, _primitive("bit_and"))
bitwise_or = _binary("bitwise_or", BITS, _primitive("bit_or"))
bitwise_xor = _binary("bitwise_xor", BITS, _primitive("bit_xor"))
bitwise_left_shift = _binary("bitwise_left_shift", WHOLE, _primitive("shift_left"))
bitwise_right_shift = _binary("bitwise_right_shift", WHOLE, _primitive("shift_right"))
logical_right_shift = _binary("logical_right_shift", WHOLE, _logical_shift, _eager_logical_shift)
gcd = _binary("gcd", WHOLE, None)
complex = _binary("complex", replace(REAL_FLOAT, gives=complex_type), None)

lerp = _define("start end weight", "lerp", FLOAT, _aten(pointwise.lerp))
addcmul = _define("arg1 arg2 arg3 arg4", "addcmul", NUMBER, lambda c, *xs: _addcmul(*xs), _addcmul)
threshold = _define(
    "arg threshold value",
    "threshold",
    REAL,
    lambda c, x, limit, value: choose(x <= limit, value, x),
    lambda x, limit, value: torch.where(x <= limit, value, x),
)


@recorded
def clamp(c: Lowering, arg: Any, min_val: Any = None, max_val: Any = None) -> Value:
    result = c.operand(arg, "arg")
    if min_val is not None:
        result = apply(c, "maximum", arg=result, min_val=min_val)
    return result if max_val is None else apply(c, "minimum", arg=result, max_val=max_val)


@recorded
def where(c: Lowering, condition: Any, x: Any, y: Any) -> Value:
    operands = [c.operand(condition, "condition"), c.operand(x, "x"), c.operand(y, "y")]
    test, *choices = operands
    if test.dtype is not DataType.Bool:
        c.fail(f"condition must be Bool, not {test.dtype.name}")
    dtype = common_type((v.dtype, v.rank) for v in choices)
    shape = c.broadcast_shape([v.shape for v in operands])
    node = c.lowered(pointwise.select, shape, dtype, *(v.node for v in operands)).node
    return Value(node, dtype, any(v.is_tensor for v in operands), memory_order(operands, shape))


@recorded
def cast(c: Lowering, arg: Any, dtype: Any) -> Value:
    x, dtype = c.operand(arg, "arg"), c.dtype(dtype)
    return replace(x, node=c.lowered(pointwise.convert, x.shape, dtype, x.node).node, dtype=dtype)


@recorded
def set(c: Lowering, arg: Any) -> Value:
    return c.operand(arg, "arg")


@recorded
def segment_set(c: Lowering, arg: Any) -> Value:
    """The same tensor, which no kernel both writes and reads."""
    x = c.tensor(arg, "arg")
    call = c.call(_same, CallKind.HOST, (c.stored(x, fresh=True),))
    return c.result(call, x.shape, x.dtype, order=x.order)
