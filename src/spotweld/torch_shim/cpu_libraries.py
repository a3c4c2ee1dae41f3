"""torch's operators for packed weights. Each pair packs them, and computes with them."""

from __future__ import annotations

import platform
from typing import Any

import torch


def has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype is torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype is torch.float32


def may_use_matrix_units(dtype: torch.dtype) -> bool:
    """Intel's AMX takes only halves. Arm's processors have several kinds."""
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    return is_arm or (dtype.itemsize == 2 and torch.cpu._is_amx_tile_supported())


def has_mkl() -> bool:
    return torch.backends.mkl.is_available() and has_onednn(torch.float32)


def onednn_convolution() -> tuple[Any, Any]:
    ops = torch.ops.mkldnn
    return ops._reorder_convolution_weight.default, ops._convolution_pointwise.default


def onednn_linear() -> tuple[Any, Any]:
    ops = torch.ops.mkldnn
    return ops._reorder_linear_weight.default, ops._linear_pointwise.default


def mkl_linear() -> tuple[Any, Any]:
    return torch.ops.mkl._mkl_reorder_linear_weight.default, torch.ops.mkl._mkl_linear.default
