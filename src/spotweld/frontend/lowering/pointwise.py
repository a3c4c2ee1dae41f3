"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.frontend.lowering.context import (
    LOWERINGS,
    Context,
    Transfer,
    Unsupported,
    aten,
    is_tensor,
    lowers,
    prims,
)
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Constant, Node
from spotweld.ir.terms import Term, where

_SAME_NAME = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "sigmoid",
    "sqrt", "rsqrt", "neg", "abs", "atan2", "hypot", "copysign", "mul",
)  # fmt: skip
_PRIMITIVES = {name: name for name in _SAME_NAME} | {
    "maximum": "max", "minimum": "min", "clamp_min": "max", "clamp_max": "min",
    "floor_divide": "floordiv", "bitwise_and": "bit_and", "bitwise_or": "bit_or",
    "bitwise_xor": "bit_xor", "bitwise_not": "bit_not", "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right", "__lshift__": "shift_left", "__rshift__": "shift_right",
}  # fmt: skip


def _primitive(op: str, c: Context, *operands: Any) -> Term:
    first, *others = c.terms(*operands)
    return first.apply(op, *others)


def _remainder(op: str, c: Context, a: Any, b: Any) -> Term:
    """Here eager rounds a number to the tensor's type, and each multiple of it shows that."""
    return Term(c.builder, c.tensor(a)).apply(op, Term(c.builder, c.tensor(b)))


def _to_whole_number(op: str, c: Context, x: Node) -> Node | Term:
    return c.term(x).apply(op) if x.dtype.is_float else x


def _compare(op: str, swap: bool, c: Context, *operands: Any) -> Node:
    dtype = c.promoted(operands)
    a, b = (c.tensor(operand, dtype) for operand in operands)
    return c.builder.map(op, *((b, a) if swap else (a, b)))


def _logical(op: str, c: Context, *operands: Node) -> Node:
    return c.builder.map(op, *(c.tensor(operand, DType.BOOL) for operand in operands))


for _name, _op in _PRIMITIVES.items():
    lowers(getattr(aten, _name))(functools.partial(_primitive, _op))
for _name in ("fmod", "remainder"):
    lowers(getattr(aten, _name))(functools.partial(_remainder, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    lowers(getattr(aten, _name).default)(functools.partial(_to_whole_number, _name))
for _name, _op in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    lowers(getattr(aten, _name))(functools.partial(_compare, _op, _name != _op))
for _name in ("and", "or", "xor", "not"):
    lowers(getattr(aten, f"logical_{_name}"))(functools.partial(_logical, f"bit_{_name}"))


def _scaled(c: Context, x: Any, factor: Any) -> Term:
    return c.term(x) if factor == 1 else c.term(x) * c.term(factor)


def _fuses(c: Context) -> bool:
    """Whether to spell out eager's multiply-add, which rounds once. NVRTC finds it by itself."""
    return c.device == "cpu" and c.dtype.is_float


@lowers(aten.add)
def add(c: Context, a: Any, b: Any, alpha: Any = 1) -> Term:
    if _fuses(c) and alpha != 1:
        return fma(c, b, alpha, a)
    return c.term(a) + _scaled(c, b, alpha)


@lowers(aten.sub)
def sub(c: Context, a: Any, b: Any, alpha: Any = 1) -> Term:
    if _fuses(c) and alpha != 1:
        return c.term(b).apply("fma", -c.term(alpha), c.term(a))
    return c.term(a) - _scaled(c, b, alpha)


@lowers(aten.rsub)
def rsub(c: Context, a: Any, b: Any, alpha: Any = 1) -> Term:
    return sub(c, b, a, alpha)


@lowers(aten.div, aten.true_divide, prims.div)
def div(c: Context, a: Any, b: Any, rounding_mode: str | None = None) -> Term:
    x, y = c.terms(a, b)
    if rounding_mode == "floor":
        return x.apply("floordiv", y)
    if c.dtype.is_integer:
        return x.apply("truncdiv", y)
    if rounding_mode:
        return (x / y).to(c.dtype).apply("trunc")
    if c.device != "cpu" and isinstance(b, int | float) and b != 0:
        return x * (1 / b)  # as eager does on a GPU
    return x / y


@lowers(aten.reciprocal)
def reciprocal(c: Context, x: Node) -> Term:
    return 1 / c.term(x)


@lowers(aten.addcmul)
def addcmul(c: Context, x: Node, a: Node, b: Node, value: Any = 1) -> Term:
    if _fuses(c) or (c.dtype.is_float and isinstance(value, int | float) and value == 1):
        return _scaled(c, a, value).apply("fma", c.term(b), c.term(x))
    return c.term(x) + _scaled(c, a, value) * c.term(b)


@lowers(aten.addcdiv)
def addcdiv(c: Context, x: Node, a: Node, b: Node, value: Any = 1) -> Term:
    if c.device == "cpu":
        return c.term(x) + _scaled(c, a, value) / c.term(b)
    quotient = c.term(a) / c.term(b)  # first, as in eager, since either step may overflow
    return c.term(x) + (quotient if value == 1 else quotient * c.term(value))


def fma(c: Context, a: Any, b: Any, addend: Any) -> Term:
    x, y, z = c.terms(a, b, addend)
    return x.apply("fma", y, z) if c.dtype.is_float else x * y + z


def register_late_operators() -> None:
    """Dynamo defines `prims.fma` only when it first needs it."""
    if hasattr(prims, "fma"):
        LOWERINGS[prims.fma.default] = fma


@lowers(aten.lerp)
def lerp(c: Context, start: Node, end: Node, weight: Any) -> Term:
    a, b, w = c.terms(start, end, weight)
    if _fuses(c):
        is_near = w.apply("abs") < 0.5
        return where(is_near, w, w - 1).apply("fma", b - a, where(is_near, a, b))
    if isinstance(weight, int | float):
        return a + w * (b - a) if abs(weight) < 0.5 else b - (b - a) * (1 - weight)
    return where(w.apply("abs") < 0.5, a + w * (b - a), b - (b - a) * (1 - w))


@lowers(aten.pow)
def power(c: Context, base: Any, exponent: Any) -> Term:
    x = c.term(base)
    if isinstance(exponent, int | float):
        if exponent == 0:
            return x.like(1)
        if exponent in (1, 2, 3):
            return functools.reduce(Term.__mul__, [x] * int(exponent))
        if exponent in (4, 5, 6) and c.dtype.compute is DType.F32:  # within 3 ulps
            even = functools.reduce(Term.__mul__, [x * x] * (int(exponent) // 2))
            return even * x if exponent == 5 else even
        if c.dtype.is_float and exponent in (-1, -2):
            return 1 / (x if exponent == -1 else x * x)
        if exponent in (0.5, -0.5):
            return x.apply("sqrt" if exponent > 0 else "rsqrt")
    if c.dtype is DType.BOOL:
        raise Unsupported("a power of booleans")
    return x.apply("pow", c.term(exponent))


@lowers(aten.round.decimals)
def round_to_decimals(c: Context, x: Node, decimals: int) -> Term:
    if not x.dtype.is_float:
        raise Unsupported("decimals of integers")
    value, scale = c.term(x), 10.0 ** abs(decimals)
    if decimals < 0:
        return (value / scale).apply("round") * scale
    return (value * scale).apply("round") / scale


@lowers(aten.sign, aten.sgn)
def sign(c: Context, x: Node) -> Node | Term:
    value, dtype = c.term(x), c.dtype.compute
    return x if dtype is DType.BOOL else (value > 0).to(dtype) - (value < 0).to(dtype)


@lowers(aten.signbit)
def signbit(c: Context, x: Node) -> Term:
    value = c.term(x, x.dtype)
    return value.apply("signbit") if x.dtype.is_float else value < 0


@lowers(aten.isnan)
def isnan(c: Context, x: Node) -> Term:
    return c.term(x, x.dtype).is_nan()


@lowers(aten.isinf)
def isinf(c: Context, x: Node) -> Term:
    return c.term(x, x.dtype).apply("abs").apply("eq", math.inf) if x.dtype.is_float else c.term(0)


@lowers(aten.clamp)
def clamp(c: Context, x: Node, min: Any = None, max: Any = None) -> Node:
    result = c.tensor(x)
    for op, bound in (("max", min), ("min", max)):
        if bound is not None:
            if c.dtype.is_integer and isinstance(bound, int) and c.dtype.convert(bound) != bound:
                raise Unsupported(f"a bound that does not fit {c.dtype.torch_name}")
            result = c.builder.map(op, result, c.tensor(bound))
    return result


@lowers(aten.fmax)
def fmax(c: Context, a: Node, b: Node) -> Term:
    x, y = c.terms(a, b)
    return where(y.is_nan() | (x > y), x, y)


@lowers(aten.fmin)
def fmin(c: Context, a: Node, b: Node) -> Term:
    x, y = c.terms(a, b)
    return where(y.is_nan() | (x < y), x, y)


@lowers(aten.where.self)
def select(c: Context, condition: Node, a: Any, b: Any) -> Node:
    return c.builder.map("where", c.tensor(condition, DType.BOOL), c.tensor(a), c.tensor(b))


@lowers(aten.masked_fill)
def masked_fill(c: Context, x: Node, mask: Node, value: Any) -> Node:
    return select(c, mask, value, x)


@functools.cache
def _e4m3_saturates() -> bool:
    """torch releases differ in what a value too large for float8_e4m3fn becomes."""
    with torch_shim.real_tensors():
        return not torch.tensor(1e4).to(torch.float8_e4m3fn).float().isnan().item()


@lowers(aten._to_copy, prims.convert_element_type, aten.clone, aten.lift_fresh_copy)
def convert(c: Context, x: Any, *_: Any, pin_memory: bool | None = None, **__: Any) -> Node:
    moves = is_tensor(x) and x.device != c.device and not isinstance(x, Constant)
    if moves or pin_memory:
        raise Transfer
    if c.dtype is DType.E4M3 and is_tensor(x) and x.dtype is not c.dtype and _e4m3_saturates():
        most = c.dtype.largest
        x = Term(c.builder, c.tensor(x, DType.F32)).apply("max", -most).apply("min", most).node
    return c.tensor(x)


@lowers(aten.copy.default)
def copy(c: Context, target: Node, source: Any, non_blocking: bool = False) -> Node:
    return convert(c, source)
