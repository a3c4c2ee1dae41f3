"""Operations that only move elements, and those that tell sizes. They keep the element type."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from spotweld.frontend.lowering import views
from spotweld.fusion.datatypes import COMPLEX, INTEGER, category, common_type
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.ops.pointwise import apply
from spotweld.fusion.recording import recorded
from spotweld.ir.graph import Shape, positions, slowest_first
from spotweld.ir.index import ONE, ZERO, Expr, Symbol, exact_quotient, product


@recorded
def size(c: Lowering, arg: Any, dim: Any) -> Value:
    x = c.tensor(arg, "arg")
    return c.index(x.shape[c.dim(dim, len(x.shape))])


@recorded
def shape(c: Lowering, arg: Any) -> list[Value]:
    return list(map(c.index, c.tensor(arg, "arg").shape))


@recorded
def broadcast(c: Lowering, arg: Any, is_broadcast_dim: Any) -> Value:
    x = c.tensor(arg, "arg")
    flags = [
        c.flag(f, "each of is_broadcast_dim") for f in c.items(is_broadcast_dim, "is_broadcast_dim")
    ]
    if flags.count(False) != len(x.shape):
        c.fail(f"is_broadcast_dim must have {len(x.shape)} False entries, not {flags.count(False)}")
    sizes = iter(x.shape)
    return Value(
        c.builder.reshape(x.node, tuple(ONE if f else next(sizes) for f in flags)), x.dtype
    )


def _expanded(c: Lowering, x: Value, wanted: list[Expr], dims: list[int]) -> Value:
    def problem() -> str:
        return f"arg must have a shape that expands to {c.show(wanted)}, not {c.show(x.shape)}"

    own, sizes = dict(zip(dims, x.shape, strict=True)), []
    for dim, size in enumerate(wanted):
        size = own[dim] if size == -1 and dim in own else c.size(size, "shape")
        sizes.append(size if own.get(dim, ONE) == 1 else c.equal(own[dim], size, problem))
    return Value(c.builder.spread(x.node, tuple(sizes), dims), x.dtype)


@recorded
def broadcast_in_dim(c: Lowering, arg: Any, shape: Any, broadcast_dims: Any) -> Value:
    x, wanted = c.tensor(arg, "arg"), c.integers(shape, "shape")
    dims = c.dims(broadcast_dims, len(wanted), "broadcast_dims", len(x.shape))
    if dims != sorted(dims):
        c.fail(f"broadcast_dims must ascend, not be {broadcast_dims}")
    return _expanded(c, x, wanted, dims)


@recorded
def expand(c: Lowering, arg: Any, shape: Any) -> Value:
    x = c.tensor(arg, "arg")
    return _expanded(c, x, c.integers(shape, "shape", len(x.shape)), list(range(len(x.shape))))


def _quotient(c: Lowering, total: Expr, known: Expr) -> Expr:
    if (exact := exact_quotient(total, known)) is not None:
        return exact
    if len(known.terms) == 1 and len(total.terms) == 1:
        # Naming a size's quotient keeps positions free of divisions.
        (factor,) = known.terms.values()
        rest = exact_quotient(total * factor, known) or ZERO
        fitting = [a for a in rest.atoms() if isinstance(a, Symbol) and a.hint % factor == 0]
        if fitting and factor > 1:
            c.multiples[fitting[-1]] = factor
    return total // known


@recorded
def reshape(c: Lowering, arg: Any, new_shape: Any) -> Value:
    x, wanted = c.tensor(arg, "arg"), c.integers(new_shape, "new_shape")

    def problem() -> str:
        return f"new_shape must hold the elements of {c.show(x.shape)}, not be {c.show(wanted)}"

    if wanted.count(-ONE) > 1:
        c.fail(f"new_shape may have one -1, not {wanted.count(-ONE)}")
    given = [size if size == -1 else c.size(size, "new_shape") for size in wanted]
    if -ONE in given:
        known = product(size for size in given if size != -1)
        c.require(known - 1, problem)
        given[given.index(-ONE)] = c.size(_quotient(c, x.node.numel, known), "new_shape")
    c.equal(x.node.numel, product(given), problem)
    if c.is_draft:  # the sizes may not fit yet, and only the shape matters
        return Value(c.builder.reindex(x.node, tuple(given), [ZERO] * len(x.shape)), x.dtype)
    return Value(c.builder.reshape(x.node, tuple(given)), x.dtype)


@recorded
def permute(c: Lowering, arg: Any, dims: Any) -> Value:
    x = c.tensor(arg, "arg")
    dims = c.dims(dims, len(x.shape), "dims", len(x.shape))
    order = tuple(map(dims.index, x.order or range(len(dims))))
    return Value(c.builder.permute(x.node, dims), x.dtype, order=order)


@recorded
def stride_order(c: Lowering, arg: Any, stride_order: Any) -> Value:
    """As an output, the tensor has this order in memory, where 0 is innermost."""
    x = c.tensor(arg, "arg")
    if stride_order == []:
        return x
    places = c.dims(stride_order, len(x.shape), "stride_order", len(x.shape))
    return replace(x, order=tuple(slowest_first(places)))


def _without(c: Lowering, x: Value, fixed: dict[int, Expr]) -> Value:
    kept: Shape = tuple(size for dim, size in enumerate(x.shape) if dim not in fixed)
    own = iter(positions(kept))
    index = [fixed[dim] if dim in fixed else next(own) for dim in range(len(x.shape))]
    return Value(c.builder.reindex(x.node, kept, index), x.dtype)


@recorded
def squeeze(c: Lowering, arg: Any, dims: Any, squeeze_expanded: Any = False) -> Value:
    """With `squeeze_expanded`, a longer dimension is taken to repeat its first element."""
    x, may_repeat = c.tensor(arg, "arg"), c.flag(squeeze_expanded, "squeeze_expanded")
    dims = c.dims(dims, len(x.shape), "dims")

    def problem() -> str:
        return f"arg must have size 1 along {dims}, not the shape {c.show(x.shape)}"

    for dim in dims:
        c.require(x.shape[dim] - 1, problem)
        if not may_repeat:
            c.require(1 - x.shape[dim], problem)
    return _without(c, x, dict.fromkeys(dims, ZERO))


@recorded
def select(c: Lowering, arg: Any, index: Any, dim: Any) -> Value:
    x, place = c.tensor(arg, "arg"), c.integer(index, "index")
    dim = c.dim(dim, len(x.shape))
    length = x.shape[dim]
    for room in (length - 1 - place, length + place):
        c.require(room, lambda: f"index must lie within size {c.show(length)}, not be {place.hint}")
    return _without(c, x, {dim: place + length if c.is_negative(place) else place})


@recorded
def slice(
    c: Lowering,
    arg: Any,
    start_indices: Any,
    end_indices: Any,
    strides: Any = None,
    manual_normalization: Any = False,
) -> Value:
    """Bounds are clamped, and negative ones, which must not be constants, count from the end."""
    x = c.tensor(arg, "arg")
    rank, node = len(x.shape), x.node
    c.flag(manual_normalization, "manual_normalization")
    starts = c.integers(start_indices, "start_indices", rank)
    ends = c.integers(end_indices, "end_indices", rank)
    steps = [ONE] * rank if strides is None else c.integers(strides, "strides", rank)
    for first, last in zip(starts, ends, strict=True) if c.is_draft else ():
        if first.constant is not None:
            if first.constant < 0:
                c.fail(f"start_indices must not be negative constants, as {first} is")
            if last.constant is not None and last.constant < first.constant:
                c.fail(f"end_indices must be at least start_indices, not {last} for {first}")
    for dim, (length, step) in enumerate(zip(x.shape, steps, strict=True)):
        c.require(step - 1, lambda: f"strides must be positive, not {c.show(steps)}")
        start, end = (
            c.larger(bound + length, ZERO) if c.is_negative(bound) else c.smaller(length, bound)
            for bound in (starts[dim], ends[dim])
        )
        count = c.size((c.larger(end - start, ZERO) + step - 1) // step, "the slice")
        node = c.builder.slice(node, dim, start, count, step)
    return Value(node, x.dtype)


@recorded
def pad(c: Lowering, arg: Any, pad_widths: Any, value: Any = None) -> Value:
    """`pad_widths` has the widths before and after each dimension, from the last one back."""
    x, widths = c.tensor(arg, "arg"), c.integers(pad_widths, "pad_widths")
    if len(widths) % 2 or len(widths) > 2 * len(x.shape):
        c.fail(f"pad_widths must have at most {len(x.shape)} pairs, not {len(widths)} entries")
    sizes = list(x.shape)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), start=1):
        sizes[-back] = c.size(sizes[-back] + before + after, "pad_widths")
    fill, kind = c.scalar(0 if value is None else value, "value"), category(x.dtype)
    own = category(fill.dtype)
    if value is not None and own != kind and (own > INTEGER or kind == COMPLEX):
        c.fail(f"value must be of the same kind as arg, {x.dtype.name}, not {fill!r}")
    return c.lowered(views.constant_pad, tuple(sizes), x.dtype, x.node, widths, fill.node)


@recorded
def cat(c: Lowering, tensors: Any, dim: Any = 0, manual_padding: Any = False) -> Value:
    """With `manual_padding`, each tensor is padded with zeros to the whole size already."""
    parts = [c.tensor(x, "each of tensors") for x in c.items(tensors, "tensors")]
    if not parts:
        c.fail("tensors must have at least one entry, not 0")

    def problem() -> str:
        shapes = " and ".join(str(c.show(x.shape)) for x in parts)
        return f"tensors must have shapes that differ only along dimension {dim}, not {shapes}"

    sizes, dtype = list(parts[0].shape), common_type((x.dtype, x.rank) for x in parts)
    dim, is_padded = c.dim(dim, len(sizes)), c.flag(manual_padding, "manual_padding")
    for x in parts[1:]:
        if len(x.shape) != len(sizes):
            c.fail(problem())
        for d, size in enumerate(x.shape):
            joins = d == dim and not is_padded
            sizes[d] = sizes[d] + size if joins else c.equal(sizes[d], size, problem)
    if is_padded:
        total = functools.reduce(lambda a, b: apply(c, "add", lhs=a, rhs=b), parts)
        return c.converted(total, dtype)
    return c.lowered(views.cat, tuple(sizes), dtype, [x.node for x in parts], dim)


@recorded
def triu(c: Lowering, arg: Any, diagonal: Any = 0) -> Value:
    x = c.tensor(arg, "arg")
    if len(x.shape) < 2:
        c.fail(f"arg must have a rank of at least 2, not {len(x.shape)}")
    return c.lowered(views.triu, x.shape, x.dtype, x.node, c.integer(diagonal, "diagonal"))
