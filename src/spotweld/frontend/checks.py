"""Checks that eager's kernels make, and that torch's fake tensors and decompositions leave out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from spotweld import torch_shim
from spotweld.torch_shim.graphs import size_hint

aten = torch.ops.aten
BAGS = aten._embedding_bag.default, aten._embedding_bag_forward_only.default
_INDEX_TYPES = (torch.int32, torch.int64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, *_INDEX_TYPES)


def checked_indices(indices: Tensor, count: Any) -> Tensor:
    """The same indices, through a lookup that fails unless they are in `range(count)`."""
    ramp = torch.arange(count, device=indices.device)
    return ramp.index_select(0, indices.flatten()).view(indices.shape)


def is_refused(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether eager refuses these fake arguments. It then gets the call, and raises its error."""
    test = REFUSALS.get(op)
    return test is not None and test(*torch_shim.all_arguments(op, args, kwargs))


def _overflows(value: Any, dtype: torch.dtype) -> bool:
    if not isinstance(value, int | float) or dtype is torch.bool or dtype.is_complex:
        return False
    if dtype.is_floating_point:
        return math.isfinite(value) and abs(value) > torch.finfo(dtype).max
    limits = torch.iinfo(dtype)  # negative numbers may wrap into an unsigned type
    return not (limits.min or -limits.max) <= value <= limits.max


def _differ(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Data-dependent sizes have no hint, and pass."""
    pairs = ((size_hint(m), size_hint(n)) for m, n in zip(a, b, strict=False))
    return len(a) != len(b) or any(m and n and m != n for m, n in pairs)


def _is_negative(value: Any) -> bool:
    return isinstance(value, int | float) and value < 0


def _are_no_floats(x: Tensor, *_: Any) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _is_empty(x: Tensor) -> bool:
    return any(isinstance(size, int) and not size for size in x.shape)


def _bad_index_add(x: Tensor, dim: int, picks: Tensor, source: Tensor, _: Any) -> bool:
    wanted = list(x.shape or [1])
    wanted[dim] = picks.numel()
    is_typed = source.dtype is x.dtype and picks.dtype in _INDEX_TYPES
    return not is_typed or _differ(wanted, source.shape or [1])


def _bad_labels(x: Tensor, labels: Tensor, *_: Any) -> bool:
    indices = x.dim() > 2 and _differ([x.shape[0], *x.shape[2:]], labels.shape)
    return indices or labels.dtype not in (torch.int64, torch.uint8)


def _bad_norm_types(x: Tensor, _: Any, weight: Any, bias: Any, eps: float) -> bool:
    allowed = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    return any(given is not None and given.dtype not in allowed for given in (weight, bias))


def _bad_draw(low: Any, high: Any, _: Any, dtype: Any, *rest: Any) -> bool:
    is_typed = isinstance(dtype, torch.dtype)  # the schema's default is a mere number
    return is_typed and any(_overflows(end, dtype) for end in (low, high - 1))


def _bad_sampling(weights: Tensor, count: Any, replacement: bool, _: Any) -> bool:
    if weights.dim() not in (1, 2) or not weights.is_floating_point():
        return True
    length = weights.shape[-1]
    wrong = count <= 0, length == 0, length > 2**24, not replacement and count > length
    return any(map(statically_known_true, wrong))


def _bad_bags(table: Tensor, *others: Any) -> bool:
    weights = others[5]
    return table.dim() != 2 or (weights is not None and weights.dtype is not table.dtype)


REFUSALS: dict[Any, Callable[..., bool]] = {
    # Numbers that do not fit
    aten.full.default: lambda shape, value, dtype, *_: bool(dtype) and _overflows(value, dtype),
    aten.full_like.default: lambda x, value, dtype, *_: _overflows(value, dtype or x.dtype),
    aten.new_full.default: lambda x, shape, value, dtype, *_: _overflows(value, dtype or x.dtype),
    aten.fill.Scalar: lambda x, value: _overflows(value, x.dtype),
    aten.masked_fill.Scalar: lambda x, mask, value: _overflows(value, x.dtype),
    aten.scatter.value: lambda x, dim, picks, value: _overflows(value, x.dtype),
    aten.constant_pad_nd.default: lambda x, padding, value: _overflows(value, x.dtype),
    aten.clamp.default: lambda x, *ends: (
        x.is_cpu and x.is_floating_point() and any(_overflows(end, x.dtype) for end in ends)
    ),
    aten.randint.default: lambda *args: _bad_draw(0, *args),
    aten.randint.low: _bad_draw,
    # Numbers out of range
    aten.uniform.default: lambda x, low, high, _: _is_negative(high - low),
    aten.pow.Tensor_Scalar: lambda x, n: _are_no_floats(x) and isinstance(n, int) and n < 0,
    aten.smooth_l1_loss.default: lambda x, y, reduction, beta: _is_negative(beta),
    aten.multinomial.default: _bad_sampling,
    aten.histc.default: lambda x, bins, *ends: (
        x.dtype is torch.bool or not all(map(math.isfinite, ends))
    ),
    aten.bincount.default: lambda x, weights, least: (
        x.dim() != 1 or x.dtype not in _INTEGERS or _is_negative(least)
        or (weights is not None and _differ(x.shape, weights.shape))
    ),
    aten.repeat_interleave.Tensor: lambda x, _: x.dim() != 1 or x.dtype not in _INDEX_TYPES,
    **dict.fromkeys(BAGS, _bad_bags),
    # Indices and labels
    aten.index_add.default: _bad_index_add,
    aten.index_select.default: lambda x, dim, picks: picks.dtype not in _INDEX_TYPES,
    aten.index_copy.default: lambda x, dim, picks, _: picks.dtype is not torch.int64,
    aten.index_fill.int_Scalar: lambda x, dim, picks, value: (
        picks.dtype is not torch.int64 or _overflows(value, x.dtype)
    ),
    aten.index_put.default: lambda x, indices, values, _: (
        values.dtype is not x.dtype and values.numel() != 1
    ),
    aten.max_unpool2d.default: lambda x, indices, *_: indices.dtype is not torch.int64,
    aten.max_unpool3d.default: lambda x, indices, *_: indices.dtype is not torch.int64,
    aten.nll_loss_forward.default: _bad_labels,
    aten.nll_loss2d_forward.default: _bad_labels,
    aten.binary_cross_entropy.default: lambda x, labels, *_: (
        _are_no_floats(x) or x.dtype is not labels.dtype or _differ([x.numel()], [labels.numel()])
    ),
    # Other types and shapes
    aten.bucketize.Tensor: lambda values, bounds, *_: bounds.dim() != 1,
    aten.native_layer_norm.default: _bad_norm_types,
    aten.max.default: _is_empty,
    aten.min.default: _is_empty,
    **dict.fromkeys(
        (aten._softmax.default, aten._log_softmax.default, aten.var.correction,
         aten.std.correction, aten.var_mean.correction, aten.std_mean.correction,
         aten.logcumsumexp.default),
        _are_no_floats,
    ),
}  # fmt: skip


def _refuse(op: Any, reason: str) -> NoReturn:
    raise RuntimeError(f"{torch_shim.family(op).__name__}: {reason}")


def _overlap(a: Any, b: Any) -> bool:
    """As eager sees it, which passes over tensors with gaps."""
    if not all(isinstance(x, Tensor) and torch_shim.has_a_format(x) for x in (a, b)):
        return False
    starts = [size_hint(x.storage_offset()) for x in (a, b)]
    ends = [start + size_hint(x.numel()) for start, x in zip(starts, (a, b), strict=True)]
    return max(starts) < min(ends) and StorageWeakRef(a.untyped_storage()) == StorageWeakRef(
        b.untyped_storage()
    )


def _with_distinct_outputs(op: Any) -> Callable[..., Any]:
    def check(*args: Any, **outputs: Any) -> Any:
        if any(_overlap(out, x) for out in outputs.values() for x in args):
            _refuse(op, "unsupported operation: `out` overlaps an input")
        return NotImplemented

    return check


def _with_outputs_of(op: Any, wanted: Callable[[torch.dtype], torch.dtype]) -> Callable[..., Any]:
    def check(x: Tensor, *_: Any, **kwargs: Any) -> Any:
        for out in kwargs.values():
            if isinstance(out, Tensor) and out.dtype is not wanted(x.dtype):
                _refuse(op, f"expected `out` to have dtype {wanted(x.dtype)}, but got {out.dtype}")
        return NotImplemented

    return check


# Tracing turns `out` into a copy, so these must raise before it does.
OUT_CHECKS: dict[Any, Callable[..., Any]] = {
    aten.take.out: _with_distinct_outputs(aten.take.out),
    aten.kthvalue.values: _with_distinct_outputs(aten.kthvalue.values),
    aten.aminmax.out: _with_outputs_of(aten.aminmax.out, lambda dtype: dtype),
    aten.multinomial.out: _with_outputs_of(aten.multinomial.out, lambda _: torch.int64),
    aten.complex.out: _with_outputs_of(aten.complex.out, torch.dtype.to_complex),
}
