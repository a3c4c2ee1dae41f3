"""Lets a copy-on-write storage grow.

torch 2.13 gives such a storage a function to call before its first write. Resizing replaces the
memory but keeps the function, which then fails an assert. Any operator with `out=` may resize, so
we guard that function instead of each of them.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache

import torch

_MATERIALIZE = "_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"
_IS_COPY_ON_WRITE = "_ZN3c104impl3cow15is_cow_data_ptrERKNS_7DataPtrE"
_WORD = ctypes.sizeof(ctypes.c_void_p)
_WORDS = 10  # a storage has at least so many


@dataclass(frozen=True)
class Materializer:
    """The addresses of two of torch's functions, and the offsets of two fields of a storage."""

    function: int
    is_copy_on_write: int
    function_offset: int
    memory_offset: int

    def replace(self, storage: torch.UntypedStorage, other: int) -> None:
        field = ctypes.c_void_p.from_address(storage._cdata + self.function_offset)
        if field.value == self.function:
            field.value = other


@cache
def materializer() -> Materializer | None:
    """Found in a sample storage, so that no layout is assumed. Earlier releases have none."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in (_MATERIALIZE, _IS_COPY_ON_WRITE)):
        return None
    function, test = (
        ctypes.cast(library[name], ctypes.c_void_p).value or 0
        for name in (_MATERIALIZE, _IS_COPY_ON_WRITE)
    )
    sample = torch.empty(1, device="cpu")
    memory = sample.data_ptr()
    torch._lazy_clone(sample)
    words = list((ctypes.c_void_p * _WORDS).from_address(sample.untyped_storage()._cdata))
    if function not in words or memory not in words:
        return None
    return Materializer(function, test, words.index(function) * _WORD, words.index(memory) * _WORD)
