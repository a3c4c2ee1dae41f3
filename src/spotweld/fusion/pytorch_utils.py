"""Helpers between torch and the explicit API."""

from __future__ import annotations

import functools
import gc
import unittest
from collections.abc import Callable
from typing import Any

import torch

from spotweld.fusion.datatypes import FROM_TORCH, DataType, number_type
from spotweld.fusion.errors import FusionError
from spotweld.fusion.recording import plain_number

__all__ = [
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]


def torch_dtype_to_nvfuser_dtype(dtype: Any) -> DataType:
    """Also takes the Python types bool, int, float and complex."""
    if dtype in (bool, int, float, complex):
        return number_type(dtype())
    if not isinstance(dtype, torch.dtype) or dtype not in FROM_TORCH:
        raise FusionError(f"dtype must be one of {', '.join(map(str, FROM_TORCH))}; not {dtype!r}")
    return FROM_TORCH[dtype]


def python_scalar_to_nvfuser_dtype(a: Any) -> DataType:
    if (number := plain_number(a)) is None:
        raise FusionError(f"a must be a number, not a {type(a).__name__}")
    return number_type(number)


def retry_on_oom_or_skip_test(func: Callable[..., Any]) -> Callable[..., Any]:
    """A test that runs out of GPU memory gets one more try with empty caches, and then skips."""

    @functools.wraps(func)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        for _ in range(2):
            try:
                return func(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            gc.collect()
            torch.cuda.empty_cache()
        raise unittest.SkipTest(f"out of memory: {reason}")

    return retrying
