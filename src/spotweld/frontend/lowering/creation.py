"""Tensors from nothing: constants, ramps and random numbers."""

from __future__ import annotations

import math
from typing import Any

import torch

from spotweld.frontend.lowering.context import Context, Size, Unsupported, aten, lowers, prims
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, dense_strides, positions
from spotweld.ir.index import ONE, Expr, dot, maximum
from spotweld.ir.terms import Term, where


def _filled(c: Context, value: Any, options: dict[str, Any]) -> Node:
    if options.get("pin_memory"):
        raise Unsupported("pinned memory")
    return c.tensor(value)


@lowers(aten.full, aten.full_like, aten.fill)
def full(c: Context, shape: Any, value: Any, **options: Any) -> Node:
    return _filled(c, value, options)


@lowers(aten.new_full)
def new_full(c: Context, x: Node, shape: Any, value: Any, **options: Any) -> Node:
    return _filled(c, value, options)


@lowers(aten.scalar_tensor)
def scalar_tensor(c: Context, value: Any, **options: Any) -> Node:
    return _filled(c, value, options)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten.empty, aten.empty_like)
@lowers(aten.new_empty, aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
def zeros(c: Context, *_: Any, **options: Any) -> Node:
    return _filled(c, 0, options)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(c: Context, *_: Any, **options: Any) -> Node:
    return _filled(c, 1, options)


@lowers(aten.arange)
def arange(c: Context, *bounds: Any, **_: Any) -> Node | Term:
    start = bounds[0] if len(bounds) > 1 else 0
    return _ramp(c, start, bounds[2] if len(bounds) > 2 else 1)


@lowers(prims.iota)
def iota(c: Context, length: Size, start: Size, step: Size, **_: Any) -> Node | Term:
    return _ramp(c, start, step)


def _ramp(c: Context, start: Any, step: Any) -> Node | Term:
    (position,) = positions(c.shape)
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return c.builder.iota(position * step + start, c.device, c.shape)
    if not c.dtype.is_float:
        raise Unsupported("fractional steps with an integer type")
    wide = DType.F64 if c.device == "cpu" or c.dtype is DType.F64 else DType.F32
    count = c.term(c.builder.iota(position, c.device, c.shape), wide)
    return (c.term(start, wide) + count * c.term(step, wide)).to(c.dtype)


@lowers(aten.linspace.default)
def linspace(c: Context, start: Any, end: Any, steps: Size, **_: Any) -> Term:
    """Each half counts from its own end, so that both ends are exact."""
    if not c.dtype.is_float:
        raise Unsupported("whole numbers, which depend on how eager's own kernel rounds")
    (position,), last = positions(c.shape), c.shape[0] - 1

    def number(value: Expr) -> Term:
        return c.term(c.builder.iota(value, c.device, c.shape), c.dtype.compute)

    low, high = (Term(c.builder, c.tensor(bound)) for bound in (start, end))
    step = (high - low) / number(maximum(last, ONE))
    is_low = c.term(c.builder.iota(2 * position - last, c.device, c.shape), DType.I64) <= 0
    return where(is_low, low + step * number(position), high - step * number(last - position))


def random_bits(c: Context, seed: Node) -> Term:
    """32 random bits for each logical element, whatever the layout or the schedule."""
    element = c.builder.iota(dot(positions(c.shape), dense_strides(c.shape)), c.device, c.shape)
    seeds = c.builder.broadcast(seed, c.shape)
    return Term(c.builder, c.builder.map("random", seeds, element, dtype=DType.I32))


def is_kept(bits: Term, p: float) -> Term:
    """False with probability `p`."""
    return bits >= min(round(p * 2**32), 2**32 - 1) - 2**31


def _bits(c: Context, generator: torch.Generator | None = None) -> Term:
    if generator is not None:
        raise Unsupported("an explicit generator")
    return random_bits(c, c.translator.next_seed(c.device))


def _wide_bits(c: Context, generator: torch.Generator | None) -> Term:
    high, low = (_bits(c, generator).to(DType.I64) for _ in range(2))
    return high.apply("shift_left", 32) | (low & 0xFFFFFFFF)


def _uniform(c: Context, dtype: DType, generator: torch.Generator | None) -> Term:
    """In [0, 1), on a grid that `dtype` holds exactly."""
    digits = {DType.F64: 53, DType.F32: 24, DType.F16: 11, DType.BF16: 8}.get(dtype)
    if digits is None:
        raise Unsupported(f"random {dtype.torch_name}")
    bits = _wide_bits(c, generator) if digits > 32 else _bits(c, generator)
    return (bits & (2**digits - 1)).to(dtype.compute) * 2.0**-digits


@lowers(aten.rand, aten.rand_like)
def rand(c: Context, *_: Any, generator: torch.Generator | None = None, **__: Any) -> Term:
    return _uniform(c, c.dtype, generator)


@lowers(aten.uniform)
def uniform(c: Context, x: Node, low: Any = 0, high: Any = 1, generator: Any = None) -> Term:
    start, end = c.terms(low, high)
    value = (start + _uniform(c, c.dtype, generator) * (end - start)).to(c.dtype)
    return where(value < end, value, start)  # rounding may reach the open end


@lowers(aten.randn, aten.randn_like)
def randn(c: Context, *_: Any, generator: torch.Generator | None = None, **__: Any) -> Term:
    radius, angle = (_uniform(c, c.dtype.compute, generator) for _ in range(2))
    return ((1 - radius).apply("log") * -2).apply("sqrt") * (angle * math.tau).apply("cos")


@lowers(aten.normal_functional)
def normal(c: Context, x: Node, mean: Any = 0, std: Any = 1, generator: Any = None) -> Term:
    return randn(c, generator=generator) * c.term(std) + c.term(mean)


@lowers(aten.randint.default, aten.randint.low)
def randint(c: Context, *bounds_and_shape: Any, **_: Any) -> Term:
    *low, high, _shape = bounds_and_shape
    if not isinstance(high, int) or not all(isinstance(bound, int) for bound in low):
        raise Unsupported("symbolic bounds")
    count = high - sum(low)
    if not 0 < count <= (2**62 if count.bit_count() == 1 else 2**32):
        raise Unsupported("an empty range, or one too wide to draw evenly from 64 bits")
    return _wide_bits(c, None).apply("remainder", count) + sum(low)


@lowers(aten.geometric)
def geometric(c: Context, x: Node, p: Any, generator: Any = None) -> Term:
    if not isinstance(p, float) or not 0 < p < 1:
        raise Unsupported("a probability that is symbolic or out of range")
    draw = _uniform(c, DType.F64 if c.dtype is DType.F64 else DType.F32, generator)
    return ((-draw).apply("log1p") / math.log1p(-p)).apply("floor") + 1


@lowers(aten.bernoulli)
def bernoulli(c: Context, x: Node, p: Any = None, generator: Any = None) -> Term:
    chance = c.term(x if p is None else p, DType.F32)
    if not (isinstance(p, int | float) and 0 <= p <= 1):
        chance = chance.apply("probability")
    return _uniform(c, DType.F32, generator) < chance


@lowers(aten.native_dropout)
def dropout(c: Context, x: Node, p: float, train: bool | None) -> tuple[Node | Term, Node | Term]:
    if not isinstance(p, int | float):
        raise Unsupported("a symbolic probability")
    if train is False or p in (0, 1):
        keeps = train is False or p == 0
        return x if keeps else c.term(x) * 0, c.tensor(keeps, DType.BOOL)
    kept = is_kept(_bits(c), p)
    return c.term(x) * where(kept, c.term(1 / (1 - p)), 0), kept
