"""Makes the values that no operation computes: inputs and constants."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from spotweld.fusion.container import active_fusion
from spotweld.fusion.datatypes import (
    COMPLEX,
    INTEGER,
    DataType,
    category,
    checked_dtype,
    kernel_type,
)
from spotweld.fusion.errors import FusionError, WrongType
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.recording import plain_number, recorded
from spotweld.fusion.values import Declaration, TensorView, Val
from spotweld.ir.graph import Input, dense_strides, slowest_first
from spotweld.ir.index import Symbol, as_expr


def integers(values: Any, name: str, low: int, length: int | None = None) -> tuple[int, ...]:
    numbers: list[Any] = list(map(plain_number, values)) if isinstance(values, Sequence) else [None]
    problem = f"{name} must be a list of integers of at least {low}, not {values!r}"
    if any(type(number) is not int or number >= 2**63 for number in numbers):
        raise WrongType(problem)
    if any(number < low for number in numbers):
        raise FusionError(problem)
    if length is not None and len(numbers) != length:
        raise FusionError(f"{name} must have {length} entries, not {len(numbers)}")
    return tuple(numbers)


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The contiguity, from the outermost dimension in memory inwards, and the stride order."""
    sizes = integers(sizes, "sizes", 0)
    strides = integers(strides, "strides", 0, len(sizes))
    order = memory_order(strides)
    contiguity: list[bool | None] = []
    dense = 1
    for dim in reversed(order):
        if sizes[dim] == 1 or strides[dim] == 0:
            contiguity.append(None)
        else:
            contiguity.append(strides[dim] == dense)
            dense = strides[dim] * sizes[dim]
    return contiguity[::-1], [len(order) - 1 - order.index(dim) for dim in range(len(order))]


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Dimensions from slowest to fastest. Those with a stride of zero stay put."""
    moving = [dim for dim in slowest_first(strides) if strides[dim]]
    rest = iter(moving)
    return tuple(next(rest) if dim in moving else dim for dim in range(len(strides)))


def _by_shape(
    shape: Any,
    contiguity: Any = False,
    dtype: Any = DataType.Float,
    is_cpu: bool = False,
    stride_order: Any = (),
) -> TensorView:
    fusion = active_fusion("define_tensor")
    shape = integers(shape, "define_tensor: shape", -1)
    dtype, rank = checked_dtype(dtype, "define_tensor: dtype"), len(shape)
    stride_order = integers(stride_order, "define_tensor: stride_order", -rank)
    stride_order = tuple(place + rank * (place < 0) for place in stride_order)
    if stride_order and sorted(stride_order) != list(range(rank)):
        raise FusionError(
            f"define_tensor: stride_order must be a permutation of {list(range(rank))},"
            f" not {list(stride_order)}"
        )
    if isinstance(contiguity, bool):
        order = slowest_first(stride_order) or range(rank)
        contiguity = [None if shape[dim] == 1 else contiguity for dim in order]
    if not (
        isinstance(contiguity, list | tuple)
        and len(contiguity) == rank
        and all(isinstance(flag, bool | None) for flag in contiguity)
    ):
        raise FusionError(
            f"define_tensor: contiguity must be a bool, or {rank} of True, False and None,"
            f" not {contiguity!r}"
        )
    sizes = tuple(Symbol("size").expr if size < 0 else as_expr(size) for size in shape)
    node = Input(position=0, shape=sizes, strides=dense_strides(sizes), dtype=kernel_type(dtype))
    tensor = TensorView(fusion, Value(node, dtype))
    tensor._declaration = Declaration(shape, tuple(contiguity), bool(is_cpu), stride_order)
    return tensor


def _by_strides(
    sizes: Any,
    strides: Any,
    dtype: Any = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> TensorView:
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = [size if static_sizes or size == 1 else -1 for size in sizes]
    if stride_order == sorted(stride_order, reverse=True):
        stride_order = []
    return _by_shape(shape, contiguity, dtype, is_cpu, stride_order)


def define_tensor(*args: Any, **kwargs: Any) -> TensorView:
    """A tensor of the active fusion, ready for `add_input`.

    Takes `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`, where a size of
    -1 is symbolic, or `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`.
    """
    second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
    has_strides = any(type(plain_number(item)) is int for item in second)
    has_strides |= not kwargs.keys().isdisjoint(("sizes", "strides", "static_sizes"))
    define: Callable[..., TensorView] = _by_strides if has_strides else _by_shape
    signature = inspect.signature(define)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"define_tensor({', '.join(signature.parameters)}): {error}") from None
    return define(*args, **kwargs)


def _constant(c: Lowering, value: Any, dtype: Any) -> Value:
    if isinstance(value, Value):
        c.fail(f"value must be a number, not {value!r}")
    number = c.operand(value, "value")
    dtype = number.dtype if dtype in (None, DataType.Null) else c.dtype(dtype)
    if category(number.dtype) == COMPLEX != category(dtype):
        c.fail(f"value must be real for {dtype}, not {value}")
    return Value(c.converted(number, dtype).node, dtype, False)


_define_constant = recorded(_constant, "define_scalar")


def define_scalar(value: Any = None, dtype: DataType | None = None) -> Val:
    """A constant or, with no value, a scalar that is ready for `add_input`."""
    if isinstance(value, DataType) and dtype is None:
        value, dtype = None, value
    if value is not None:
        return _define_constant(value, dtype)
    fusion = active_fusion("define_scalar")
    dtype = checked_dtype(DataType.Double if dtype is None else dtype, "define_scalar: dtype")
    if category(dtype) == INTEGER:
        builder = fusion._draft.builder
        node = builder.cast(builder.iota(Symbol("scalar", None).expr, "cpu"), kernel_type(dtype))
    else:
        node = Input(position=0, dtype=kernel_type(dtype))
    return Val(fusion, Value(node, dtype, False))
