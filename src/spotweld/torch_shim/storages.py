"""Marks storages, so that any write to one shows, also those that no version counter records.

A mark is torch's copy-on-write state. With no second owner it copies nothing: the first request for
a writable pointer ends the state, and the memory stays where it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

_KEY = torch._C.DispatchKey.BackendSelect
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
        if not is_marked(tensor):
            tensor.untyped_storage().data_ptr()  # ends what resizing has left of an earlier mark
        torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    if tensor.is_cuda:
        expose_hidden_writes()
    return True


@cache
def expose_hidden_writes() -> torch.library.Library:
    """On a GPU, the multi-tensor kernels and cuDNN's batch norm write through constant pointers.

    From here on they take marks off too. Every call passes the key that this hooks, in any mode.
    """
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        family, _, overload = name.removeprefix("aten::").partition(".")
        is_multi_tensor = family.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        if family == "cudnn_batch_norm" or (is_multi_tensor and family.endswith("_")):
            op = getattr(getattr(torch.ops.aten, family), overload or "default")
            written = [
                at
                for at, argument in enumerate(op._schema.arguments)
                if argument.is_write or argument.name.startswith("running_")
            ]
            library.impl(op, partial(_unmarking, op, written), _KEY.name, with_keyset=True)
    return library


def _unmarking(op: Any, written: list[int], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_reading = op is torch.ops.aten.cudnn_batch_norm.default and not args[5]  # not `training`
    if not (is_reading or keys.has(torch._C.DispatchKey.Meta)):
        for argument in (args[at] for at in written if at < len(args)):
            for tensor in argument if isinstance(argument, list) else [argument]:
                if tensor is not None and torch._C._has_storage(tensor) and is_marked(tensor):
                    tensor.data_ptr()
    return op.redispatch(keys.remove(_KEY), *args, **kwargs)
