"""Which of the operations that we do not generate are library calls, and which mere bookkeeping."""

from typing import Any

import torch

from spotweld import torch_shim
from spotweld.ir.graph import CallKind

_LIBRARY = frozenset({
    "mm", "addmm", "bmm", "baddbmm", "addbmm", "addmv", "mv", "_int_mm", "_scaled_mm",
    "_grouped_mm", "_scaled_grouped_mm", "_addmm_activation",
    "convolution", "_convolution", "convolution_backward",
    "sort", "topk", "cudnn_convolution_relu", "cudnn_convolution_add_relu", "_embedding_bag",
    "_embedding_bag_forward_only",
})  # fmt: skip
_BUILT_IN = ("aten", "prims", "spotweld")
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_", "_efficient_attention_")
_HOST = frozenset({
    "_local_scalar_dense", "_assert_scalar", "_assert_async", "sym_constrain_range",
    "sym_constrain_range_for_size", "sym_size", "sym_stride", "sym_numel", "sym_storage_offset",
    "_make_dep_token", "_sink_tokens",
})  # fmt: skip


def classify(op: Any) -> CallKind:
    if not isinstance(op, torch_shim.Operator):
        return CallKind.FALLBACK
    name = torch_shim.family(op).__name__
    if op.namespace == "spotweld":
        return CallKind.LIBRARY
    if op.namespace == "aten" and (name in _LIBRARY or name.startswith(_ATTENTION)):
        return CallKind.LIBRARY
    return (
        CallKind.HOST if op.namespace in ("aten", "prims") and name in _HOST else CallKind.FALLBACK
    )


def is_custom(op: Any) -> bool:
    """Whether it is a user's or a library's operator, whose results never alias its arguments."""
    is_foreign = isinstance(op, torch_shim.Operator) and not op.is_view
    return is_foreign and op.namespace not in _BUILT_IN and "c10d" not in op.namespace


def is_view(op: Any) -> bool:
    """Whether it is one of ATen's views, which do no work on a device."""
    return isinstance(op, torch_shim.Operator) and op.namespace == "aten" and op.is_view


def is_attention(op: Any) -> bool:
    """Whether it is a kernel behind `scaled_dot_product_attention`, forward or backward."""
    return classify(op) is CallKind.LIBRARY and op.__name__.startswith(_ATTENTION[0])


def is_ordered(op: Any) -> bool:
    """Whether a call must stay even if unused, and in its order among such calls."""
    if not isinstance(op, torch_shim.Operator):
        return True
    return (
        op.namespace not in _BUILT_IN
        or torch_shim.writes_arguments(op)
        or torch_shim.returns_nothing(op)
        or torch.Tag.nondeterministic_seeded in op.tags
    )
