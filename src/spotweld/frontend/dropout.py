"""Dropout as a function of one seed, so that the backward pass redraws the mask and saves none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from spotweld.frontend.lowering.context import Context, lowers
from spotweld.frontend.lowering.creation import is_kept, random_bits
from spotweld.ir.graph import Node
from spotweld.ir.terms import Term
from spotweld.torch_shim.dtypes import is_plain

# The tag lets the partitioner recompute it.
_library = torch.library.Library("spotweld", "FRAGMENT")
_library.define("kept(Tensor seed, SymInt[] size, float p) -> Tensor", tags=[torch.Tag.pointwise])
_kept = torch.ops.spotweld.kept.default


@torch.library.register_fake(_kept, lib=_library)
def _fake_kept(seed: Tensor, size: Sequence[int], p: float) -> Tensor:
    return seed.new_empty(size, dtype=torch.bool)


@torch.library.impl("spotweld::kept", "default", lib=_library)
def _eager_kept(seed: Tensor, size: Sequence[int], p: float) -> Tensor:
    """For the graphs that are not lowered, such as the branches of `torch.cond`."""
    generator = torch.Generator(seed.device).manual_seed(int(seed))
    return torch.rand(size, generator=generator, device=seed.device) >= p


@lowers(_kept)
def _lower_kept(c: Context, seed: Node, size: Any, p: float) -> Term:
    return is_kept(random_bits(c, seed), p)


def native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not isinstance(p, float) or not 0 < p < 1 or not is_plain(x):
        return NotImplemented
    kept = _kept(torch.randint(2**62, (), device=x.device), x.shape, p)
    # The same product as the gradient's: x where it is kept, scaled, with one rounding.
    result, like_x = (
        torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - p)),
        torch.empty_like(x),
    )
    is_like_x = statically_known_true(sym_eq(result.stride(), like_x.stride()))
    return result if is_like_x else torch.ops.aten.copy(like_x, result), kept
