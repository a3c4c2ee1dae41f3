"""Arrays that come and go through DLPack, in a process that need not have torch."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from spotweld.aot.interface import DTYPE_NUMBERS, DTYPES, MAX_RANK, Tensor
from spotweld.errors import InputError

CPU, CUDA = 1, 2
_SAME_AS = {3: CPU, 13: CUDA}  # pinned memory, and managed memory
_NAMES = {(code, 8 * size): name for name, (size, code) in DTYPES.items()}
_LEGACY_STREAM = 1
_VERSIONED_HEADER = 32  # bytes before the tensor, of which the last eight are flags
_READ_ONLY, _IS_COPIED = 1, 2
_MOST_WORK: Any = 1 << 20  # candidate solutions, in the search for a shared element

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_UNUSED = b"dltensor"  # a capsule keeps the pointer to its name
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_UNUSED))


class _Described(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_void_p), ("device_type", c_int32), ("device", c_int32), ("rank", c_int32),
        ("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16), ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)), ("offset", c_uint64),
    )  # fmt: skip


def strides_in(order: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


@dataclass(slots=True)
class Borrowed:
    """Somebody's tensor. `owner` keeps its memory alive."""

    owner: Any
    data: int
    device: tuple[int, int]
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    is_writable: bool = True

    def overlaps(self, other: Borrowed) -> bool:
        """Whether they may share an element. Only addresses count, so any device will do."""
        import numpy as np

        if not (self.data and other.data):
            return False
        try:
            return np.shares_memory(self.on_the_host(), other.on_the_host(), max_work=_MOST_WORK)
        except np.exceptions.TooHardError:
            return True

    def overlaps_itself(self) -> bool:
        """It does not if each stride steps over all that the smaller ones reach."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += stride * (size - 1)
        return False

    def has_order(self, order: Sequence[int]) -> bool:
        wanted = strides_in(order, self.shape)
        steps = zip(self.shape, self.strides, wanted, strict=True)
        return (
            self.strides == wanted or 0 in self.shape or all(n == 1 or a == b for n, a, b in steps)
        )

    def fill(self, tensor: Tensor) -> None:
        tensor.data, tensor.dtype, tensor.rank = (
            self.data,
            DTYPE_NUMBERS[self.dtype],
            len(self.shape),
        )
        tensor.bytes = math.prod(self.shape) * DTYPES[self.dtype][0]
        tensor.shape[: min(len(self.shape), MAX_RANK)] = self.shape[:MAX_RANK]

    def on_the_host(self) -> Any:
        """As a NumPy array of unsigned integers, which has room for every type."""
        import numpy as np

        size = DTYPES[self.dtype][0]
        interface = {"data": (self.data, False), "typestr": f"<u{size}", "version": 3}
        interface |= {"shape": tuple(self.shape), "strides": tuple(size * n for n in self.strides)}
        return np.asarray(type("Memory", (), {"__array_interface__": interface})())

    def reordered(self, order: Sequence[int]) -> Borrowed:
        """A copy, on the CPU."""
        copy = self.on_the_host().transpose(order).copy()
        strides = strides_in(order, self.shape)
        return Borrowed(copy, copy.ctypes.data, self.device, self.dtype, self.shape, strides)


def borrow(value: Any, title: str) -> Borrowed:
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"{title} must be a tensor or a DLPack array, not {type(value).__name__}")
    kind, index = value.__dlpack_device__()
    kind = _SAME_AS.get(kind, kind)
    stream = {"stream": _LEGACY_STREAM} if kind == CUDA else {}
    try:
        try:
            capsule = value.__dlpack__(**stream, max_version=(1, 0))
        except TypeError:
            capsule = value.__dlpack__(**stream)
    except BufferError as error:
        raise InputError(f"{title} cannot be read through DLPack: {error}") from None
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name) + (_VERSIONED_HEADER if name != _UNUSED else 0)
    found = _Described.from_address(start)
    dtype = _NAMES.get((found.code, found.bits)) if found.lanes == 1 else None
    if dtype is None:
        raise InputError(
            f"{title} is {getattr(value, 'dtype', 'of a type')}, which no package takes"
        )
    shape = tuple(found.shape[: found.rank]) if found.rank else ()
    strides = strides_in(range(found.rank), shape)
    strides = tuple(found.strides[: found.rank]) if found.strides else strides
    device = int(kind), int(index) if kind == CUDA else 0
    flags = c_uint64.from_address(start - 8).value if name != _UNUSED else 0
    data, is_writable = (found.data or 0) + found.offset, not flags & (_READ_ONLY | _IS_COPIED)
    return Borrowed(capsule, data, device, dtype, shape, strides, is_writable)


class Array:
    """A result in a package's own memory. Give it to any library's `from_dlpack`."""

    def __init__(
        self, handle: Any, dtype: str, shape: tuple[int, ...], order: Sequence[int]
    ) -> None:
        self.dtype, self._order, self._handle, self._data = dtype, order, handle, c_void_p()
        size = math.prod(shape) * DTYPES[dtype][0]
        handle.library.spotweld_allocate(handle.pointer, size, self._data)
        weakref.finalize(self, handle.free, self._data).atexit = False
        self.set_shape(shape)

    def set_shape(self, shape: tuple[int, ...]) -> None:
        """It must fit the memory."""
        self.shape, self._tensor, device = shape, Tensor(), self._handle.device
        strides = strides_in(self._order, shape)
        self._memory = Borrowed(None, self._data.value or 0, device, self.dtype, shape, strides)
        self._memory.fill(self._tensor)

    def __repr__(self) -> str:
        return f"Array({self.dtype}, {self.shape})"

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.device

    def __dlpack__(self, *, stream: Any = None, copy: bool | None = None, **more: Any) -> Any:
        """The work on it has finished, so every stream may read it."""
        if copy or more.get("dl_device") not in (None, self._memory.device):
            raise BufferError("a package's array is handed over where it is, without a copy")
        managed, strides = c_void_p(), (c_int64 * MAX_RANK)(*self._memory.strides)
        self._handle.library.spotweld_to_dlpack(
            self._handle.pointer, self._tensor, strides, managed
        )
        # A package brings its own library, and the first ones lack this.
        destructor = getattr(self._handle.library, "spotweld_destroy_capsule", None)
        return _new_capsule(managed, _UNUSED, destructor)

    def fill_with(self, elements: bytes) -> None:
        """They are row-major."""
        start = ctypes.cast(ctypes.c_char_p(elements), c_void_p).value or 0
        plain = range(len(self.shape))
        given = Borrowed(
            elements, start, (CPU, 0), self.dtype, self.shape, strides_in(plain, self.shape)
        )
        copy, handle = given.reordered(self._order), self._handle
        handle.library.spotweld_copy(
            handle.pointer, self._tensor.data, copy.data, len(elements), None
        )

    def tobytes(self) -> bytes:
        """Its elements, row-major."""
        host = ctypes.create_string_buffer(self._tensor.bytes)
        self._handle.library.spotweld_copy(
            self._handle.pointer, host, self._tensor.data, len(host), None
        )
        own = self._memory
        copy = Borrowed(host, ctypes.addressof(host), (CPU, 0), own.dtype, own.shape, own.strides)
        return copy.on_the_host().tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """A copy on the host. NumPy has no bfloat16, which becomes float32."""
        import numpy as np

        if self.dtype == "bfloat16":
            values = (np.frombuffer(self.tobytes(), np.uint16).astype(np.uint32) << 16).view(
                np.float32
            )
        else:
            values = np.frombuffer(bytearray(self.tobytes()), self.dtype)
        return values.reshape(self.shape).astype(dtype or values.dtype, copy=False)

    def item(self) -> Any:
        return self.__array__().item()
