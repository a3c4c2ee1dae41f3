"""Operators that rewrites and decompositions write. They come after autograd, so have none."""

from __future__ import annotations

import torch
from torch import Tensor

_library = torch.library.Library("spotweld", "FRAGMENT")
# The tag lets the partitioner recompute it.
_library.define("laid_out(Tensor x, SymInt[] strides) -> Tensor", tags=[torch.Tag.pointwise])
laid_out = torch.ops.spotweld.laid_out.default
_library.define("ranked(Tensor x, SymInt count, int dim, bool descending) -> Tensor")
ranked = torch.ops.spotweld.ranked.default
# `_embedding_bag` for a package, where it is generated at every size.
_library.define(
    "bags(Tensor table, Tensor picks, Tensor offsets, bool scales=False, int mode=0,"
    " bool sparse=False, Tensor? weights=None, bool include_last_offset=False, int padding_idx=-1)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
bags = torch.ops.spotweld.bags.default
_library.impl("bags", torch.ops.aten._embedding_bag.default, "CompositeExplicitAutograd")


@torch.library.impl("spotweld::laid_out", "default", lib=_library)
def _laid_out(x: Tensor, strides: list[int]) -> Tensor:
    """A copy with these strides."""
    return x.new_empty_strided(x.shape, strides).copy_(x)


@torch.library.register_fake(laid_out, lib=_library)
def _fake_laid_out(x: Tensor, strides: list[int]) -> Tensor:
    return x.new_empty_strided(x.shape, strides)


@torch.library.impl("spotweld::ranked", "default", lib=_library)
def _ranked(x: Tensor, count: int, dim: int, descending: bool) -> Tensor:
    """The first positions of a stable sort."""
    order = x.argsort(dim=dim, descending=descending, stable=True)
    return order.narrow(dim, 0, count).clone(memory_format=torch.contiguous_format)


@torch.library.register_fake(ranked, lib=_library)
def _fake_ranked(x: Tensor, count: int, dim: int, descending: bool) -> Tensor:
    return x.new_empty((*x.shape[:dim], count, *x.shape[dim + 1 :]), dtype=torch.int64)
