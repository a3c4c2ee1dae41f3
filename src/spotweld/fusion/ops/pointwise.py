"""Operations on each element. Halves and 8-bit floats are promoted to Float, and stay so."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from spotweld.frontend.lowering import Context, pointwise
from spotweld.frontend.lowering.context import LOWERINGS, aten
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
    formula: (
        Callable[..., Any] | None
    )  # a lowering, of a Context and nodes; with none, torch is called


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
    value = c.lowered(entry.formula, shape, result, *(x.node for x in values))
    return replace(value, is_tensor=is_tensor, order=memory_order(operands, shape))


def _define(
    parameters: str, name: str, rule: Rule, formula: Any = "", eager: Any = None
) -> Callable[..., Any]:
    """`formula` may name an ATen operator. By default it is the one that is called `name`."""
    if isinstance(formula, str):
        like = formula or name
        overloads = getattr(aten, like)
        formula = LOWERINGS[getattr(overloads, "Tensor", None) or overloads.default]
        eager = eager or getattr(torch, like)
    POINTWISE[name] = Pointwise(rule, eager or getattr(torch, name), formula)
    return recorded(lambda c, **arguments: apply(c, name, **arguments), name, parameters.split())


_unary, _binary = partial(_define, "arg"), partial(_define, "lhs rhs")


def _of_terms(formula: Callable[..., Term]) -> Callable[..., Term]:
    """Its operands keep their type, whatever the result's is."""
    return lambda c, *nodes: formula(*(Term(c.builder, node) for node in nodes))


def _equals(value: float) -> Callable[..., Term]:
    return lambda c, x: c.term(x, x.dtype).apply("eq", value) if x.dtype.is_float else c.term(False)


def _finite(c: Context, x: Node) -> Term:
    return c.term(x, x.dtype).apply("abs") < math.inf if x.dtype.is_float else c.term(True)


def _power(c: Context, base: Node, exponent: Node) -> Term:
    return pointwise.power(c, base, exponent.value if isinstance(exponent, Constant) else exponent)


def _shift_in_zeros(x: Any, by: Any, bits: int, where: Callable[..., Any], shift: Any) -> Any:
    """One step clears the sign, after which the arithmetic shift is a logical one."""
    return where(by > 0, shift(shift(x, 1) & (2 ** (bits - 1) - 1), by - 1), x)


def _logical_shift(x: Term, by: Term) -> Term:
    return _shift_in_zeros(
        x, by, 8 * x.node.dtype.size, choose, lambda a, b: a.apply("shift_right", b)
    )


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


acos = _unary("acos", FLOAT)
acosh = _unary("acosh", FLOAT)
asin = _unary("asin", FLOAT)
asinh = _unary("asinh", FLOAT)
atan = _unary("atan", FLOAT)
atanh = _unary("atanh", FLOAT)
cos = _unary("cos", FLOAT)
cosh = _unary("cosh", FLOAT)
exp = _unary("exp", FLOAT)
exp2 = _unary("exp2", FLOAT)
expm1 = _unary("expm1", FLOAT)
log = _unary("log", FLOAT)
log10 = _unary("log10", FLOAT)
log1p = _unary("log1p", FLOAT)
log2 = _unary("log2", FLOAT)
rsqrt = _unary("rsqrt", FLOAT)
sigmoid = _unary("sigmoid", FLOAT)
sin = _unary("sin", FLOAT)
sinh = _unary("sinh", FLOAT)
sqrt = _unary("sqrt", FLOAT)
tan = _unary("tan", FLOAT)
tanh = _unary("tanh", FLOAT)
reciprocal = _unary("reciprocal", FLOAT)
erf = _unary("erf", REAL_FLOAT)
erfc = _unary("erfc", REAL_FLOAT)
erfinv = _unary("erfinv", REAL_FLOAT, None)
erfcinv = _unary("erfcinv", REAL_FLOAT, None, _eager_erfcinv)
lgamma = _unary("lgamma", REAL_FLOAT)
frac = _unary("frac", REAL_FLOAT, _of_terms(lambda x: x - x.apply("trunc")))
silu = _unary("silu", REAL_FLOAT, eager=torch.nn.functional.silu)
relu = _unary("relu", REAL_NUMBER)
ceil = _unary("ceil", REAL_NUMBER)
floor = _unary("floor", REAL_NUMBER)
round = _unary("round", REAL_NUMBER)
trunc = _unary("trunc", REAL_NUMBER)
abs = _unary("abs", replace(NUMBER, gives=real_type))
neg = _unary("neg", NUMBER)
sign = _unary("sign", REAL)
signbit = _unary("signbit", replace(TEST, takes=REAL.takes))
bitwise_not = _unary("bitwise_not", BITS)
logical_not = _unary("logical_not", TEST)
isfinite = _unary("isfinite", TEST, _finite)
isinf = _unary("isinf", TEST)
isnan = _unary("isnan", TEST)
isneginf = _unary("isneginf", replace(TEST, takes=REAL.takes), _equals(-math.inf))
isposinf = _unary("isposinf", replace(TEST, takes=REAL.takes), _equals(math.inf))
isreal = _unary("isreal", TEST, lambda c, x: c.term(True))
real = _unary("real", PART, lambda c, x: x)
imag = _unary("imag", replace(PART, takes=(COMPLEX,)), lambda c, x: c.term(0))

add = _binary("add", ANY)
sub = _binary("sub", NUMBER)
mul = _binary("mul", ANY)
div = _binary("div", NUMBER, eager=_eager_div)
truediv = _binary("truediv", FLOAT, "true_divide")
floor_divide = _binary("floor_divide", REAL_NUMBER)
fmod = _binary("fmod", REAL_NUMBER)
mod = _binary("mod", REAL_NUMBER, "fmod")
remainder = _binary("remainder", REAL_NUMBER)
pow = _binary("pow", NUMBER, _power)
atan2 = _binary("atan2", REAL_FLOAT)
nextafter = _binary("nextafter", REAL_FLOAT, None)
minimum = _binary("minimum", REAL)
maximum = _binary("maximum", REAL)
eq = _binary("eq", EQUALITY, _of_terms(lambda a, b: a.apply("eq", b)))
ne = _binary("ne", EQUALITY, _of_terms(lambda a, b: a.apply("ne", b)))
lt = _binary("lt", ORDER, _of_terms(operator.lt))
le = _binary("le", ORDER, _of_terms(operator.le))
gt = _binary("gt", ORDER, _of_terms(operator.gt))
ge = _binary("ge", ORDER, _of_terms(operator.ge))
logical_and = _binary("logical_and", TEST)
logical_or = _binary("logical_or", TEST)
bitwise_and = _binary("bitwise_and", BITS)
bitwise_or = _binary("bitwise_or", BITS)
bitwise_xor = _binary("bitwise_xor", BITS)
bitwise_left_shift = _binary("bitwise_left_shift", WHOLE)
bitwise_right_shift = _binary("bitwise_right_shift", WHOLE)
logical_right_shift = _binary(
    "logical_right_shift", WHOLE, _of_terms(_logical_shift), _eager_logical_shift
)
gcd = _binary("gcd", WHOLE, None)
complex = _binary("complex", replace(REAL_FLOAT, gives=complex_type), None)

lerp = _define("start end weight", "lerp", FLOAT, pointwise.lerp)
addcmul = _define("arg1 arg2 arg3 arg4", "addcmul", NUMBER, _of_terms(_addcmul), _addcmul)
threshold = _define(
    "arg threshold value",
    "threshold",
    REAL,
    _of_terms(lambda x, limit, value: choose(x <= limit, value, x)),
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
