"""host/spotweld.h for ctypes, and the loading of a package's library."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import platform
import sys
import tempfile
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from spotweld.aot import folders
from spotweld.errors import InputError, PackageError, SpotweldError

MAX_RANK = 12
# In the order of spotweld_dtype: each type's bytes, and its code in DLPack.
DTYPES = {
    "bool": (1, 6), "uint8": (1, 1), "int8": (1, 0), "int16": (2, 0), "int32": (4, 0),
    "int64": (8, 0), "float8_e4m3fn": (1, 10), "float8_e5m2": (1, 12), "float16": (2, 2),
    "bfloat16": (2, 4), "float32": (4, 2), "float64": (8, 2),
}  # fmt: skip
DTYPE_NUMBERS = {name: number for number, name in enumerate(DTYPES)}
_ERRORS = {1: PackageError, 2: PackageError, 3: InputError}
# Where NVIDIA's wheels keep them, under a folder of `sys.path`.
_WHEELS = {
    "cublasLt": ("nvidia/*/lib/libcublasLt.so.1[23]",),
    "cufft": ("nvidia/*/lib/libcufft.so.1[12]",),
    "cudnn": ("nvidia/*/lib/libnvrtc.so.1[23]", "nvidia/*/lib/libcudnn.so.9"),
}


class Settings(ctypes.Structure):
    _fields_ = (
        ("gpu", c_int32),
        ("cuda_graphs", c_int32),
        ("threads", c_int32),
        ("blas", c_char_p),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("bytes", c_size_t), ("dtype", c_int32), ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
    )  # fmt: skip


_TENSORS, _RESULT = POINTER(Tensor), POINTER(c_void_p)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "create": (c_char_p, POINTER(Settings), _RESULT),
    "output_shapes": (c_void_p, _TENSORS, c_int32, _TENSORS, c_int32),
    "run": (c_void_p, _TENSORS, c_int32, _TENSORS, c_int32, c_void_p),
    "replace_weights": (c_void_p, POINTER(c_char_p), _TENSORS, c_int32),
    "load_weights": (c_void_p, c_char_p),
    "allocate": (c_void_p, c_size_t, _RESULT),
    "free": (c_void_p, c_void_p),
    "copy": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
    "synchronize": (c_void_p, c_void_p),
    "to_dlpack": (c_void_p, _TENSORS, POINTER(c_int64), _RESULT),
}
_SINCE_FORMAT_2: dict[str, tuple[Any, ...]] = {
    "entry": (c_void_p, c_char_p, _RESULT),
    "create_session": (c_void_p, _RESULT),
    "run_session": (c_void_p, *_FUNCTIONS["run"]),
    "reset_session": (c_void_p,),
    "seed_session": (c_void_p, c_uint64),
    "copy_session": (c_void_p, c_void_p),
    "read_state": (c_void_p, c_char_p, c_void_p, c_size_t),
}
_libraries: dict[bytes, ctypes.CDLL] = {}


def library_of(folder: folders.Folder) -> ctypes.CDLL:
    """Its functions raise our errors."""
    if (host := folder.manifest["target"]["host"]) != platform.machine():
        raise PackageError(f"the package is for {host}, but this machine is {platform.machine()}")
    binary = folder.check(folders.LIBRARY).read_bytes()
    for name in folder.manifest["libraries"]:
        _load_from_wheels(_WHEELS.get(name, ()))
    digest = hashlib.sha256(binary).digest()
    if digest not in _libraries:
        # From a copy: the loader would mistake a later package at this path for this one.
        with tempfile.NamedTemporaryFile(prefix=f"spotweld-{digest.hex()[:16]}-") as file:
            file.write(binary)
            file.flush()
            try:
                _libraries[digest] = _declared(ctypes.CDLL(file.name))
            except OSError as error:
                raise PackageError(f"this system cannot load {folders.LIBRARY}: {error}") from None
    return _libraries[digest]


def _load_from_wheels(patterns: tuple[str, ...]) -> None:
    for pattern in patterns:
        found = (
            max(Path(place).glob(pattern), key=lambda p: p.name, default=None) for place in sys.path
        )
        if path := next(filter(None, found), None):
            with contextlib.suppress(OSError):  # the package then says what it lacks
                ctypes.CDLL(str(path))


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    def check(status: int, *_: Any) -> int:
        if status:
            text = library.spotweld_error().decode(errors="replace")
            raise _ERRORS.get(status, SpotweldError)(text)
        return status

    library.spotweld_error.restype = c_char_p
    has_sessions = hasattr(library, "spotweld_create_session")
    for name in ("spotweld_destroy", *["spotweld_destroy_session"] * has_sessions):
        getattr(library, name).argtypes, getattr(library, name).restype = (c_void_p,), None
    for name, parameters in (_FUNCTIONS | (_SINCE_FORMAT_2 if has_sessions else {})).items():
        function = getattr(library, f"spotweld_{name}")
        function.argtypes, function.errcheck = parameters, check
    return library
