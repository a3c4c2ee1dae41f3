"""Options for rewriting a graph before it is fused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from spotweld.options.definition import Group, option

# "auto" rewrites where that is a gain, and True wherever it is right.
Switch = Literal["auto"] | bool
Passes = tuple[Callable[..., Any], ...]
# These round in other places than eager.
ROUNDING_REWRITES = ("attention", "fold_batch_norm", "epilogues", "depthwise")


@dataclass(frozen=True)
class RewriteOptions(Group):
    simplify: bool = option(
        True, "Fold constants, eliminate common subexpressions (CSE), and drop needless copies."
    )
    patterns: bool = option(
        True,
        "Cancel `split` against `cat`, absorb transposes into GEMMs, expand"
        " complex arithmetic, make nearest upsampling a broadcast,"
        " and save a max pool's positions in a narrow type.",
    )
    attention: Switch = option(
        "auto",
        "Turn written-out attention into one [fused kernel](attention.md), and a constant causal"
        " mask into the library's flag.",
    )
    fold_batch_norm: Switch = option(
        "auto", "Fold a batch norm in eval mode into the convolution before it."
    )
    epilogues: Switch = option(
        "auto", "Let a GEMM or a convolution apply its bias, residual and activation."
    )
    batch_ops: Switch = option("auto", "Run GEMMs of one input as one.")
    conv_as_matmul: Switch = option("auto", "Run a 1x1 convolution as a GEMM.")
    conv_patches: Switch = option(
        "auto", "Run a convolution with few channels or pixels through im2col."
    )
    depthwise: Switch = option(
        "auto", "Generate [depthwise convolutions](rewrites.md#switches) with a stride of 1."
    )
    pad_matmul: Switch = option("auto", "Pad a GEMM's sizes to multiples of 16 bytes.")
    layout: Switch = option("auto", "Run convolutions channels-last. Outputs keep eager's strides.")
    freeze: Literal["discard"] | bool = option(
        False,
        "In inference, [keep](rewrites.md#freezing) what depends only on weights until they change."
        ' `"discard"` also frees the GPU weights that are then no longer read.',
    )
    pack_weights: Switch = option(
        "auto", "With `rewrite.freeze` on the CPU, keep weights in oneDNN's or MKL's own layout."
    )
    pre_grad_passes: Passes = option(
        (), "Your functions that edit Dynamo's `fx.Graph`, before autograd."
    )
    passes: Passes = option(
        (), "Your functions that edit each ATen `fx.Graph`, after autograd and before our rewrites."
    )
    late_passes: Passes = option((), "The same, after our FX rewrites and before lowering.")
