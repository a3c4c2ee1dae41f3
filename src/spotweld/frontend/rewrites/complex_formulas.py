"""Complex operations on real and imaginary parts, with eager's infinities and NaNs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import fx

from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor


@dataclass(frozen=True)
class Real:
    """A node in arithmetic, whose operators add to the graph."""

    edit: Editor
    node: fx.Node

    def op(self, name: str, *others: Real | float) -> Real:
        family = getattr(aten, name)
        operands = (self.like(other).node for other in others)
        overload = family.Tensor if others and "Tensor" in family.overloads() else family.default
        return Real(self.edit, self.edit.call(overload, self.node, *operands))

    def like(self, value: Real | float) -> Real:
        if isinstance(value, Real):
            return value
        return Real(self.edit, self.edit.call(aten.full_like.default, self.node, value))

    __add__, __sub__ = partialmethod(op, "add"), partialmethod(op, "sub")
    __mul__, __truediv__ = partialmethod(op, "mul"), partialmethod(op, "div")
    __and__, __or__ = partialmethod(op, "logical_and"), partialmethod(op, "logical_or")
    __neg__ = partialmethod(op, "neg")


Parts = tuple[Real, Real]


def _where(test: Any, yes: Real | float, no: Real) -> Real:
    test = test.node if isinstance(test, Real) else test
    return Real(no.edit, no.edit.call(aten.where.self, test, no.like(yes).node, no.node))


def _choose(test: fx.Node, x: Parts, y: Parts) -> Parts:
    return _where(test, x[0], y[0]), _where(test, x[1], y[1])


def is_on_gpu(x: Real) -> bool:
    return bool(example(x.node).is_cuda)


def _multiply_add(a: Real, b: Real, c: Real) -> Real:
    """Eager's GPU kernels round it once, so a product that overflows may not show."""
    return c.op("addcmul", a, b) if is_on_gpu(a) else a * b + c


def _multiply(x: Parts, y: Parts) -> Parts:
    (a, b), (c, d) = x, y
    return _multiply_add(a, c, -(b * d)), _multiply_add(a, d, b * c)


def _add(x: Parts, y: Parts, alpha: Parts) -> Parts:
    scaled = _multiply(y, alpha)
    return x[0] + scaled[0], x[1] + scaled[1]


def _subtract(x: Parts, y: Parts, alpha: Parts) -> Parts:
    return _add(x, y, (-alpha[0], -alpha[1]))


def _divide(x: Parts, y: Parts) -> Parts:
    """Smith's method, which overflows no sooner than the quotient."""
    (a, b), (c, d) = x, y
    is_flat = c.op("abs").op("ge", d.op("abs"))
    large, small = _where(is_flat, c, d), _where(is_flat, d, c)
    is_zero = is_flat & large.op("eq", 0)
    ratio = small / large
    scale = _multiply_add(small, ratio, large).op("reciprocal")
    real = _where(is_flat, _multiply_add(b, ratio, a), _multiply_add(a, ratio, b)) * scale
    imaginary = _where(is_flat, _multiply_add(-a, ratio, b), _multiply_add(b, ratio, -a)) * scale
    return _where(is_zero, a * math.inf, real), _where(is_zero, b * math.inf, imaginary)


def _reciprocal(z: Parts) -> Parts:
    return _divide((z[0].like(1), z[0].like(0)), z)


def _size(z: Parts) -> Real:
    return z[0].op("hypot", z[1])


def _angle(z: Parts) -> Real:
    return z[1].op("atan2", z[0])


def _direction(z: Parts) -> Parts:
    size = _size(z)
    return _where(size.op("eq", 0), 0, z[0] / size), _where(size.op("eq", 0), 0, z[1] / size)


def _exponential(z: Parts) -> Parts:
    a, b = z
    vanishes = a.op("eq", -math.inf)
    if is_on_gpu(a):
        real, imaginary = a.op("exp") * b.op("cos"), a.op("exp") * b.op("sin")
    else:  # from the root of its size, which may overflow where the parts do not
        root = (a * 0.5).op("exp")
        real, imaginary = root * b.op("cos") * root, root * b.op("sin") * root
    real = _where(vanishes, 0, _where(a.op("isinf") & real.op("isnan"), a, real))
    return real, _where(vanishes | b.op("eq", 0), b.like(0).op("copysign", b), imaginary)


def _logarithm(z: Parts) -> Parts:
    """Near the unit circle, the size would round away the result."""
    a, b = z[0].op("abs"), z[1].op("abs")
    large, small, size = a.op("maximum", b), a.op("minimum", b), _size(z)
    near = ((large - 1) * (large + 1) + small * small).op("log1p") * 0.5
    is_huge = size.op("isinf")
    far = _where(is_huge, _size((a * 0.5, b * 0.5)).op("log") + math.log(2), size.op("log"))
    return _where((size - 1).op("abs").op("lt", 0.5), near, far), _angle(z)


def _root(z: Parts) -> Parts:
    (a, b), tiny = z, torch.finfo(example(z[0].node).dtype).tiny
    # Scaled by a square, so that the sum neither overflows nor loses digits.
    scale = _where(_size(z).op("lt", 4 * tiny), 2.0**32, a.like(0.5))
    x, y = a.op("abs") * scale * scale, b.op("abs") * scale * scale
    large = ((x + _size((x, y))) * 0.5).op("sqrt") / scale
    small = _where(large.op("eq", 0), 0, b.op("abs") / (large + large))
    small, large = (_where(b.op("isinf"), math.inf, part) for part in (small, large))
    is_left = a.op("lt", 0)
    return _where(is_left, small, large), _where(is_left, large, small).op("copysign", b)


POWERS: dict[float, Callable[[Parts], Parts]] = {
    1: lambda z: z,
    2: lambda z: _multiply(z, z),
    3: lambda z: _multiply(_multiply(z, z), z),
    -1: _reciprocal,
    -2: lambda z: _reciprocal(_multiply(z, z)),
    0.5: _root,
    -0.5: lambda z: _reciprocal(_root(z)),
}
FORMULAS: dict[Any, Callable[..., Parts | Real]] = {
    aten.complex: lambda x, y: (x[0], y[0]),
    aten.polar: lambda size, angle: (size[0] * angle[0].op("cos"), size[0] * angle[0].op("sin")),
    **dict.fromkeys((aten._conj, aten._conj_physical), lambda z: (z[0], -z[1])),
    aten.neg: lambda z: (-z[0], -z[1]),
    aten.add: _add,
    aten.sub: _subtract,
    aten.rsub: lambda x, y, alpha: _subtract(y, x, alpha),
    aten.mul: _multiply,
    aten.div: _divide,
    aten.reciprocal: _reciprocal,
    aten.abs: _size,
    aten.angle: _angle,
    aten.sgn: _direction,
    aten.exp: _exponential,
    aten.log: _logarithm,
    aten.sqrt: _root,
    aten.rsqrt: POWERS[-0.5],
    aten.pow: lambda z, exponent: POWERS[exponent](z),
    aten.where: _choose,
    aten.masked_fill: lambda x, mask, value: _choose(mask, value, x),
    aten.eq: lambda x, y: x[0].op("eq", y[0]) & x[1].op("eq", y[1]),
    aten.ne: lambda x, y: x[0].op("ne", y[0]) | x[1].op("ne", y[1]),
    aten.isnan: lambda z: z[0].op("isnan") | z[1].op("isnan"),
}
