"""Composite operations as simpler ones.

They are taken apart before the forward and backward passes are separated, so that the partitioner
can choose which of the pieces to save and which to recompute.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from spotweld import torch_shim
from spotweld.frontend import checks, dropout, margin_losses, operators, resizing, sorting
from spotweld.frontend.grid_sample import grid_sample
from spotweld.frontend.lowering import LOWERINGS
from spotweld.ir.graph import CallKind
from spotweld.ops import library
from spotweld.torch_shim import composites
from spotweld.torch_shim.graphs import size_hint

aten = torch.ops.aten

# These return their statistics too.
_NORMS = (
    "native_layer_norm", "native_batch_norm", "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training",
    "_batch_norm_with_update", "_batch_norm_with_update_functional", "_batch_norm_no_update",
)  # fmt: skip
# Besides torch's core set.
_FROM_TORCH = (
    *_NORMS, "batch_norm_backward", "elu", "hardtanh", "linalg_vector_norm", "dist",
    "narrow_copy", "permute_copy", "view_copy", "unbind_copy",
    "as_strided_copy", "exponential", "ldexp", "log_normal", "cauchy",
    "_fused_rms_norm", "_fused_rms_norm_backward",
)  # fmt: skip
_SIXTH = 0.1666666716337204  # in float32

_OURS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: dropout.native_dropout,
    aten.grid_sampler_2d.default: grid_sample,
}


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


@functools.cache
def decompositions(for_export: bool = False) -> dict[Any, Callable[..., Any]]:
    extra = [getattr(aten, name) for name in _FROM_TORCH]
    theirs = torch_shim.torch_decompositions(extra, for_export)
    for op in theirs:
        if torch_shim.family(op) is aten.linspace:
            theirs[op] = functools.partial(_unless_integers, theirs[op])
        elif (name := torch_shim.family(op).__name__) in _NORMS:
            theirs[op] = functools.partial(_with_wide_statistics, theirs[op])
            if "batch_norm" in name:
                theirs[op] = functools.partial(_in_any_layout, "with_update" in name, theirs[op])
        elif op in _WRAPPERS:
            theirs[op] = functools.partial(_WRAPPERS[op], theirs[op])
    theirs = {
        op: function
        for op, function in theirs.items()
        if op not in LOWERINGS and library.classify(op) is not CallKind.LIBRARY
    }
    table = _foreach_decompositions() | theirs | _OURS | _WHOLE | margin_losses.DEFINITIONS
    table |= sorting.definitions(for_export) | {torch_shim.OUT_DTYPE: _with_out_dtype}
    if for_export:  # these forms leave nothing to ATen
        table[aten.view.dtype] = aten.view_copy.dtype
        table |= dict.fromkeys(checks.BAGS, operators.bags)
    for op in table.keys() & checks.REFUSALS.keys():
        table[op] = functools.partial(_unless_refused, op, table[op])
    return table


def early_definitions(for_export: bool = False) -> AbstractContextManager[None]:
    """The context to trace in. Without it, torch takes these apart in its own way first."""
    parts = margin_losses.DEFINITIONS | {op: decompositions(for_export)[op] for op in _SHRINKS}
    on_cpu = {aten._pad_circular.default: _pad_circular}
    return composites.defined_as(parts, _WHOLE | checks.OUT_CHECKS, on_cpu, for_export)


def _with_out_dtype(op: Any, dtype: torch.dtype, *args: Any) -> Any:
    """torchao writes its int8 GEMMs so."""
    is_int8 = all(getattr(x, "dtype", None) is torch.int8 and x.is_cuda for x in args)
    is_gemm = op is aten.mm.default and dtype is torch.int32
    return aten._int_mm(*args) if is_gemm and is_int8 else NotImplemented


def _pad_circular(x: Tensor, padding: list[int]) -> Tensor:
    """One index that wraps around. torch's own copies into slices, and a CPU tests for each."""
    if not all(statically_known_true(n >= 0) for n in padding):
        return aten._pad_circular.default.decompose(x, padding)
    for dim, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        size, repeats = x.shape[-dim], [1] * x.dim()
        repeats[-dim] = 3
        x = x.repeat(repeats).narrow(-dim, size - before, before + size + after)
    return x.clone(memory_format=torch.contiguous_format)


def _unless_refused(op: Any, decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if checks.is_refused(op, args, kwargs) else decompose(*args, **kwargs)


def _unless_integers(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Whole numbers between two ends depend on how eager's own kernel rounds."""
    dtype = kwargs.get("dtype") or torch.float32
    return decompose(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _with_wide_statistics(norm: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Beside float32 parameters, eager on the CPU keeps a half's mean and deviation in float32."""
    is_mixed = any(isinstance(arg, Tensor) and arg.dtype is torch.float32 for arg in args)
    if not (is_mixed and x.is_cpu and x.element_size() < 4):
        return norm(x, *args, **kwargs)
    result, *statistics = norm(x.float(), *args, **kwargs)
    return result.to(x.dtype), *statistics


def _in_any_layout(trains: bool, norm: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """Eager on the CPU has its own kernel for layouts that are not contiguous or channels-last.

    It takes the statistics in float64, and gives one of those two, which torch does not predict.
    """
    if not x.is_cpu or torch_shim.has_a_format(x):
        return norm(x, *args)
    if x.dtype is torch.float32 and (trains or any(arg is True for arg in args)):
        statistics = [
            y.float() if y.is_floating_point() else y for y in norm(x.double(), *args)[1:]
        ]
        mean, scale, weight, bias = (
            None if y is None else y.view(-1, *[1] * (x.dim() - 2))
            for y in (*statistics[:2], *args[:2])
        )
        result = (x - mean) * (scale if weight is None else scale * weight)
        result = result if bias is None else result + bias
    else:
        result, *statistics = norm(x, *args)
    return result.contiguous(memory_format=torch_shim.nearest_format(x)), *statistics


def _one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    if labels.dtype is not torch.int64:
        raise RuntimeError(f"one_hot takes labels of type int64, not {labels.dtype}")
    count = labels.max().item() + 1 if num_classes == -1 else num_classes
    classes = torch.arange(count, device=labels.device)
    return (checks.checked_indices(labels, count).unsqueeze(-1) == classes).long()


_WHOLE = resizing.definitions() | {aten.one_hot.default: _one_hot}


def _unpool(
    unpool: Callable[..., Any], x: Tensor, indices: Tensor, sizes: list[int], *rest: Any
) -> Tensor:
    """torch's own lets an index stray into another channel."""
    return unpool(x, checks.checked_indices(indices, math.prod(sizes)), sizes, *rest)


def _ldexp(by_power: Callable[..., Any], x: Tensor, n: Tensor) -> Tensor:
    """In three steps, for a power of two may overflow where the result does not."""
    if n.is_floating_point() or n.is_complex() or not x.is_floating_point():
        return by_power(x, n)
    wide = _upcast(x)
    limit = 3 * (1022 if x.dtype is torch.float64 else 126)
    whole = n.long().clamp(-limit, limit)
    for step in range(3):
        wide = wide * ((whole + step) // 3).to(wide.dtype).exp2()
    return wide.to(x.dtype)


def _addr(addr: Callable[..., Any], x: Tensor, u: Tensor, v: Tensor, **factors: Any) -> Tensor:
    """Eager scales the first vector, so a small `alpha` keeps the product from overflowing."""
    if u.is_floating_point() and u.dtype is v.dtype and type(factors.get("alpha")) in (int, float):
        u = u * factors.pop("alpha")
    return addr(x, u, v, **factors)


def _at_nan(at: int, simd: float, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    grad, x = backward(*args, **kwargs), args[at]
    return torch.where(x.isnan(), simd, grad) if _takes_simd(x) else grad


def _logit_backward(backward: Callable[..., Any], grad: Tensor, x: Tensor, eps: Any = None) -> Any:
    result = backward(grad, x, eps)
    return result if _takes_simd(x) else torch.where(x.isnan(), x, result)


def _shrink(shrink: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Autograd sees these parts, so they choose the gradient at NaN."""
    return torch.where(x.isnan(), math.nan if _takes_simd(x) else x, shrink(x, *args, **kwargs))


def _takes_simd(x: Tensor) -> bool:
    """Eager's SIMD loops on the CPU have other gradients at NaN than its scalar ones and CUDA's."""
    return x.is_cpu and size_hint(x.numel()) * x.element_size() >= 64


_SHRINKS = aten.hardshrink.default, aten.softshrink.default
_WRAPPERS: dict[Any, Callable[..., Any]] = {
    aten.max_unpool2d.default: _unpool,
    aten.max_unpool3d.default: _unpool,
    aten.ldexp.Tensor: _ldexp,
    aten.addr.default: _addr,
    aten.elu_backward.default: functools.partial(_at_nan, 5, math.nan),
    aten.hardswish_backward.default: functools.partial(_at_nan, 1, math.nan),
    aten.hardtanh_backward.default: functools.partial(_at_nan, 1, 0),
    aten.logit_backward.default: _logit_backward,
    **dict.fromkeys(_SHRINKS, _shrink),
}


def _upcast(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x


def _shifted(x: Tensor, dim: int) -> Tensor:
    wide = _upcast(x.contiguous())
    return wide if guard_or_false(x.numel() == 0) else wide - wide.amax(dim, keepdim=True)


@_decomposes(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = _shifted(x, dim).exp()
    result = weights * weights.sum(dim, keepdim=True).reciprocal()
    return result if half_to_float else result.to(x.dtype)


@_decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = _shifted(x, dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Tensor, scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int,
    ignore_index: int, total_weight: Tensor,
) -> Tensor:  # fmt: skip
    """A comparison with each class, where a scatter would need the whole gradient in memory."""
    dim = min(scores.dim() - 1, 1)
    counted = labels != ignore_index
    if reduction == 1:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * aten.index(weight, [torch.where(counted, labels.long(), 0)])
    grad, labels = torch.where(counted, -grad, 0), labels.long()
    if dim:
        grad, labels = grad.unsqueeze(dim), labels.unsqueeze(dim)
    classes = torch.arange(scores.shape[dim], device=scores.device)
    classes = classes.view([-1] + [1] * (scores.dim() - dim - 1))
    return torch.where(classes == labels, grad, 0).contiguous()


@_decomposes(aten.hardsigmoid_backward.default)
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    """Eager's slope is a float32, in float64 too."""
    return torch.where((x > -3) & (x < 3), grad * _SIXTH, 0)


def _per_element(grad: Tensor, x: Tensor, reduction: int) -> Tensor:
    return _upcast(grad) / x.numel() if reduction == 1 else _upcast(grad)


@_decomposes(aten.smooth_l1_loss_backward.default)
def smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    """torch's own hides a NaN."""
    gap = _upcast(x) - _upcast(target)
    slope = torch.where(gap.abs() >= beta, gap.sign(), gap / beta)
    return (_per_element(grad, gap, reduction) * slope).to(torch.result_type(x, target))


@_decomposes(aten.soft_margin_loss_backward.default)
def soft_margin_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """torch's own overflows where the sigmoid vanishes."""
    wide = _upcast(target)
    slope = -wide * (-wide * _upcast(x)).sigmoid()
    return (slope * _per_element(grad, x, reduction)).to(x.dtype)


@_decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int,
    groups: int, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """One multiply-add for each element, whose operands follow the channels of any layout."""
    layout = torch_shim.nearest_format(x) if x.is_cpu else torch.contiguous_format
    wide, members = _upcast(x.contiguous(memory_format=layout)), channels // groups
    grouped = wide.reshape(batch, groups, members, area)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0)
    inverse_std = (variance + eps).rsqrt()
    scale = inverse_std[..., None].expand(batch, groups, members)
    if weight is not None:
        scale = scale * _upcast(weight).view(groups, members)
    shift = -mean[..., None] * scale
    if bias is not None:
        shift = shift + _upcast(bias).view(groups, members)
    per_channel = [batch, channels] + [1] * (x.dim() - 2)
    result = wide * scale.reshape(per_channel) + shift.reshape(per_channel)
    parameter = weight if weight is not None else bias
    kept = x.dtype if parameter is None or x.is_cuda else parameter.dtype
    return result.to(x.dtype), mean.to(kept), inverse_std.to(kept)


@_decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> Any:
    others = [other for other in range(direction.dim()) if other != dim]
    if not others:
        return NotImplemented
    unit = _upcast(direction) / norms
    along = (_upcast(grad) * unit).sum(others, keepdim=True)
    across = (grad - unit * along) * (_upcast(length) / norms)
    return across.to(direction.dtype), along.to(length.dtype)


@_decomposes(aten.index.Tensor, aten.index_put.default)
def with_indices_at_hand(x: Tensor, indices: list[Tensor | None], *rest: Any) -> Any:
    """Eager lets indices on the CPU, such as a Python list, index a tensor on a GPU."""
    if not x.is_cuda or all(picks is None or picks.is_cuda for picks in indices):
        return NotImplemented
    if any(picks is not None and picks.dtype in (torch.bool, torch.uint8) for picks in indices):
        return NotImplemented
    moved = [None if picks is None else picks.to(x.device) for picks in indices]
    return aten.index_put(x, moved, *rest) if rest else aten.index(x, moved)


def _pad_in_channels_last(op: Any, layout: Any, x: Tensor, padding: list[int]) -> Any:
    """Eager on the CPU keeps this layout, which torch 2.11 does not predict."""
    batched = x.dim() == len(padding) // 2 + 2
    if x.is_cuda or not batched or torch_shim.nearest_format(x) != layout:
        return NotImplemented
    # `contiguous()` would keep the strides of an image that is in both layouts at once.
    plain = x.clone(memory_format=torch.contiguous_format)
    return op(plain, padding).contiguous(memory_format=layout)


for _rank, _layout in ((2, torch.channels_last), (3, torch.channels_last_3d)):
    for _mode in ("replication", "reflection"):
        _op = getattr(aten, f"{_mode}_pad{_rank}d").default
        _OURS[_op] = functools.partial(_pad_in_channels_last, _op, _layout)


@_decomposes(*(getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)))
def replication_pad_backward(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    total = _upcast(grad)
    for from_last, before in enumerate(padding[::2], start=1):
        dim, shape = x.dim() - from_last, list(total.shape)
        sources = torch.arange(shape[dim], device=x.device) - before
        shape[dim] = x.shape[dim]
        total = total.new_zeros(shape).index_add(dim, sources.clamp(0, shape[dim] - 1), total)
    return total.to(grad.dtype)


@_decomposes(*(getattr(aten, f"reflection_pad{rank}d_backward").default for rank in (1, 2, 3)))
def reflection_pad_backward(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
    """The margins are mirrored and added, which takes neither lookups nor atomics."""
    total = aten.constant_pad_nd(_upcast(grad), [max(-amount, 0) for amount in padding])
    for nth in range(len(padding) // 2):
        dim, size = -1 - nth, x.shape[-1 - nth]
        before, after = (max(amount, 0) for amount in padding[2 * nth : 2 * nth + 2])
        padded, total = total, total.narrow(dim, before, size)
        for start, width, place in ((0, before, 1), (before + size, after, size - 1 - after)):
            if width:
                margin = padded.narrow(dim, start, width).flip(dim)
                total = total + aten.constant_pad_nd(
                    margin, [0, 0] * nth + [place, size - place - width]
                )
    return total.to(grad.dtype, copy=True)


def _indices_among_chosen(mask: Tensor, otherwise: Any) -> Tensor:
    chosen = mask.flatten()
    return torch.where(chosen, chosen.cumsum(0) - 1, otherwise)


@_decomposes(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if not statically_known_true(source.numel() > 0):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    taken = source.flatten().index_select(0, _indices_among_chosen(mask, 0))
    return torch.where(mask, taken.view(x.shape), x).contiguous()


@_decomposes(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: list[int]) -> Tensor:
    count = math.prod(shape)
    indices = _indices_among_chosen(mask.expand_as(grad), count)  # the rest go to a spare place
    return grad.new_zeros(count + 1).scatter(0, indices, grad.flatten())[:count].view(shape).clone()


@_decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, picks: Tensor, value: Any) -> Tensor:
    """torch's own refuses negative positions, and in 2.11 is not functional for every layout."""
    filling = value.to(x.device, x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    target = x if x.dim() else x.unsqueeze(0)
    filled = aten.index_put(target, [None] * (dim % target.dim()) + [picks.flatten()], filling)
    return aten.copy(torch.empty_like(x), filled if x.dim() else filled.squeeze(0))


@_decomposes(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """Before torch 2.13, its fake result is of integers even where it has weights."""
    if weights is None or torch.__version__ >= "2.13":
        return NotImplemented
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    zeros = torch.zeros_like(aten.bincount.default(x, None, minlength), dtype=dtype)
    return zeros.index_add(0, x.long(), weights.to(dtype))


@_decomposes(aten.view_copy.default)
def view_copy(x: Tensor, shape: list[int]) -> Tensor:
    """torch's own refuses strides that no view fits."""
    return x.reshape(shape).clone(memory_format=torch.contiguous_format)


@_decomposes(aten._conj.default)
def conjugate(x: Tensor | complex) -> Any:
    """The gradient of `x * 1j` asks for a view of a number, which has no memory."""
    if isinstance(x, Tensor):
        return NotImplemented
    return torch.scalar_tensor(x.conjugate(), dtype=torch.complex128, device="cpu")


@_decomposes(aten.eye.default, aten.eye.m)
def eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    """torch's own counts in uint16 for booleans, which its `arange` does not have."""
    if rest.get("pin_memory") or rest.get("layout") not in (None, torch.strided):
        return NotImplemented
    rows, columns = (torch.arange(size, device=device) for size in (n, n if m is None else m))
    return (rows[:, None] == columns).to(dtype or torch.get_default_dtype())


@_decomposes(aten.zero.default)
def zero(x: Tensor) -> Tensor:
    """torch 2.11 predicts a contiguous result."""
    return torch.zeros_like(x)


@_decomposes(aten._unique.default)
def unique(x: Tensor, is_sorted: bool = True, return_inverse: bool = False) -> Any:
    """For the gradient of `index_fill`. torch 2.11 predicts that this one finds a single value."""
    return aten._unique2(x, is_sorted, return_inverse)[:2]


@_decomposes(aten.linalg_cross.default)
def cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Any:
    """With rotations, where torch's own looks its components up."""
    if a.dim() != b.dim() or a.dtype != b.dtype or not a.shape[dim] == b.shape[dim] == 3:
        return NotImplemented
    return (a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)).contiguous()


@_decomposes(aten.put.default)
def put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = aten.index_put(x.flatten(), [indices.flatten()], source.flatten(), accumulate)
    return aten.copy(torch.empty_like(x), flat.view(x.shape))


@_decomposes(aten.normal.float_float)
def normal(mean: float, std: float, size: list[int], generator: Any = None, **options: Any) -> Any:
    if generator is not None or std < 0:
        return NotImplemented
    return aten.normal_functional(torch.empty(size, **options), mean, std)


@_decomposes(aten._efficientzerotensor.default)
def zeros_without_memory(size: list[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


@_decomposes(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(x: Tensor, *bounds: int, **options: Any) -> Tensor:
    result = torch.empty_like(x, **options)
    return aten.copy(result, torch.randint(*bounds, x.shape, device=result.device))


@_decomposes(torch.ops.prims.xor_sum.default)
def xor_sum(x: Tensor, dims: list[int] | None, output_dtype: torch.dtype | None = None) -> Tensor:
    """Eager cannot run it, and torch compiles it to hash storages. Each bit is a sum's parity."""
    x = x.to(output_dtype or x.dtype)
    bits = [((x >> n).sum(dims, dtype=x.dtype) & 1) << n for n in range(8 * x.dtype.itemsize)]
    return functools.reduce(torch.bitwise_or, bits)


_FOREACH_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}
_FOREACH = (
    "abs", "acos", "add", "addcdiv", "addcmul", "asin", "atan", "ceil", "clamp_max", "clamp_min",
    "copy", "cos", "cosh", "div", "erf", "erfc", "exp", "expm1", "floor", "frac", "lerp", "lgamma",
    "log", "log10", "log1p", "log2", "max", "mul", "neg", "pow", "reciprocal", "round", "rsqrt",
    "sigmoid", "sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh", "trunc", "zero",
    *_FOREACH_RENAMED,
)  # fmt: skip


def _for_each(name: str, *args: Any, **kwargs: Any) -> Any:
    op = getattr(aten, _FOREACH_RENAMED.get(name, name))
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    if name not in ("addcmul", "addcdiv") or len(args) == 3:
        if name == "norm" and len(args) == 3:
            kwargs, columns = {"dtype": args[2]}, columns[:2]
        return [op(*row, **kwargs) for row in zip(*columns, strict=True)]
    if isinstance(args[3], Tensor):
        return NotImplemented
    return [op(*row[:3], value=row[3]) for row in zip(*columns, strict=True)]


def _foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name in _FOREACH:
        family = getattr(aten, f"_foreach_{name}")
        for overload in (getattr(family, kind) for kind in family.overloads()):
            if not torch_shim.writes_arguments(overload):
                table[overload] = functools.partial(_for_each, name)
    return table
