"""Tensors from nothing: constants, ramps and random numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from spotweld.frontend.lowering import creation
from spotweld.fusion.datatypes import BOOLEAN, COMPLEX, FLOATING, INTEGER, DataType, category
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.recording import recorded
from spotweld.fusion.rng import OFFSET_FACTOR, SEED_FACTOR
from spotweld.ir.graph import Constant, Shape, positions
from spotweld.ir.terms import Term


def _shape(c: Lowering, shape: Any) -> Shape:
    return tuple(c.size(size, "shape") for size in c.integers(shape, "shape"))


@recorded
def full(c: Lowering, shape: Any, fill_value: Any, dtype: Any) -> Value:
    dtype = c.dtype(dtype)
    return c.converted(c.scalar(fill_value, "fill_value"), dtype, _shape(c, shape))


@recorded
def iota(
    c: Lowering, length: Any, start: Any = None, step: Any = None, dtype: Any = DataType.Int
) -> Value:
    shape, dtype = (c.size(c.integer(length, "length"), "length"),), c.dtype(dtype)
    first = c.scalar(0 if start is None else start, "start")
    stride = c.scalar(1 if step is None else step, "step")
    kind = max(category(first.dtype), category(stride.dtype), INTEGER)
    if category(dtype) == BOOLEAN or kind > category(dtype):
        c.fail(f"dtype must hold start and step, {first!r} and {stride!r}, not be {dtype.name}")
    for name, x in (("start", first), ("step", stride)):
        if c.is_draft and isinstance(x.node, Constant) and category(x.dtype) != COMPLEX:
            if not math.isfinite(x.node.value):
                c.fail(f"{name} must be finite, not {x.node.value}")
            if name == "step" and not x.node.value:
                c.fail("step must not be zero")
    wide = DataType.Int if kind == INTEGER else DataType.Double
    count = Value(c.builder.iota(positions(shape)[0], c.device, shape), DataType.Int)
    a, i, b = (c.term(x, wide, shape) for x in (first, count, stride))
    ramp = i if start is None and step is None else a + i * b
    return c.converted(Value(ramp.node, wide), dtype)


def _whole(c: Lowering, given: Any, name: str) -> Term:
    if category((x := c.scalar(given, name)).dtype) != INTEGER:
        c.fail(f"{name} must be an integer, not {x!r}")
    return c.term(x, DataType.Int)


def _random(
    c: Lowering,
    draw: Callable[..., Any],
    shape: Shape,
    dtype: DataType,
    parameters: dict[str, Any],
    seed: Any = None,
    offset: Any = None,
) -> Value:
    if category(dtype) != FLOATING:
        c.fail(f"the type must be floating-point, not {dtype.name}")
    if (seed is None) != (offset is None):
        c.fail("rng_seed and rng_offset must be given together, not one alone")
    args = [None, *(c.real(x, name).node for name, x in parameters.items())]
    if seed is None:
        first, offset = c.next_draw()
        start = c.term(first, DataType.Int)
    else:
        start = _whole(c, seed, "rng_seed") * SEED_FACTOR
    key = start + _whole(c, offset, "rng_offset") * OFFSET_FACTOR
    others, c.draws = c.draws, {c.device: (key.node, 0)}
    try:
        return c.lowered(draw, shape, dtype, *args)
    finally:
        c.draws = others


@recorded
def uniform(
    c: Lowering,
    minval: Any,
    maxval: Any,
    shape: Any,
    *,
    rng_seed: Any = None,
    rng_offset: Any = None,
    dtype: Any = DataType.Float,
) -> Value:
    bounds, sizes = {"minval": minval, "maxval": maxval}, _shape(c, shape)
    return _random(c, creation.uniform, sizes, c.dtype(dtype), bounds, rng_seed, rng_offset)


@recorded
def normal(
    c: Lowering,
    mean: Any,
    std: Any,
    shape: Any,
    *,
    rng_seed: Any = None,
    rng_offset: Any = None,
    dtype: Any = DataType.Float,
) -> Value:
    moments, sizes = {"mean": mean, "std": std}, _shape(c, shape)
    return _random(c, creation.normal, sizes, c.dtype(dtype), moments, rng_seed, rng_offset)


@recorded
def rand_like(c: Lowering, arg: Any) -> Value:
    x = c.tensor(arg, "arg")
    return _random(c, creation.rand, x.shape, x.dtype, {})


@recorded
def randn_like(c: Lowering, arg: Any) -> Value:
    x = c.tensor(arg, "arg")
    return _random(c, creation.randn, x.shape, x.dtype, {})
