"""The operator with which FX rewrites state a layout. It runs after autograd, so has none."""

from __future__ import annotations

import torch
from torch import Tensor

_library = torch.library.Library("spotweld", "FRAGMENT")
# The tag lets the partitioner recompute it.
_library.define("laid_out(Tensor x, SymInt[] strides) -> Tensor", tags=[torch.Tag.pointwise])
laid_out = torch.ops.spotweld.laid_out.default


@torch.library.impl("spotweld::laid_out", "default", lib=_library)
def _laid_out(x: Tensor, strides: list[int]) -> Tensor:
    """A copy with these strides."""
    return x.new_empty_strided(x.shape, strides).copy_(x)


@torch.library.register_fake(laid_out, lib=_library)
def _fake_laid_out(x: Tensor, strides: list[int]) -> Tensor:
    return x.new_empty_strided(x.shape, strides)
