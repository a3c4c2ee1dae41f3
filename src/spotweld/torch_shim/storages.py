"""Marks storages, so that any write to one shows, also those that no version counter records.

A mark is torch's copy-on-write state. With no second owner it copies nothing: the first request for
a writable pointer ends the state, and the memory stays where it is.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

is_marked = torch._C._is_cow_tensor
# Where its storage starts. Unlike `data_ptr`, this leaves a mark in place.
storage_address = torch._C._data_address


def places(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Numbers that change when any of them starts at another address. This leaves marks too."""
    if hasattr(torch.Tensor, "const_data_ptr"):
        return list(map(torch.Tensor.const_data_ptr, tensors))
    return [*map(storage_address, tensors), *map(torch.Tensor.storage_offset, tensors)]


def mark(tensor: torch.Tensor) -> bool:
    """False if its allocator does not allow it."""
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    storage = tensor.untyped_storage()
    vars(storage)["resize_"] = partial(_resize, weakref.ref(storage))
    return True


def _resize(storage: weakref.ref[torch.UntypedStorage], size: int) -> torch.UntypedStorage:
    """torch 2.13 leaves a marked storage unusable when it resizes it."""
    resized: Any = storage()
    if resized.nbytes():
        resized.data_ptr()
    return type(resized).resize_(resized, size)
