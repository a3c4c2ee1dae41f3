"""torch's private interfaces that a compiled graph uses while it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

is_dense = is_non_overlapping_and_dense_or_false


def _allows(setting: bool | tuple[bool, bool]) -> tuple[bool, bool]:
    """Narrow partial sums, and splitting the sum at all."""
    return setting if isinstance(setting, tuple) else (setting, True)


def matmul_precision() -> int:
    """torch's settings for GEMMs on a GPU, as the bits of native/cublas.h and torch_run.h."""
    c = torch._C
    half, splits_half = _allows(c._get_cublas_allow_fp16_reduced_precision_reduction())
    brain, splits_brain = _allows(c._get_cublas_allow_bf16_reduced_precision_reduction())
    tf32 = c._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    left_to_torch = not (splits_half and splits_brain) or c._get_cublas_allow_fp16_accumulation()
    deterministic = c._get_deterministic_algorithms()
    return tf32 | half << 1 | brain << 2 | left_to_torch << 3 | deterministic << 4


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """In one launch, where they have one type."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    else:
        torch._foreach_copy_(targets, sources)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def profiler_state() -> dict[str, Any]:
    """Its "_is_profiler_enabled" is the quickest way to know."""
    return vars(torch.autograd.profiler)


def span(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last, with the gaps."""
    if tensor.is_contiguous():  # as an empty one always is
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def current_gpu() -> int:
    """For a process that has a tensor on one already."""
    return torch._C._cuda_getDevice()
