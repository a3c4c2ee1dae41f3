"""Runs float32 linear layers on the CPU with targets/cpu/gemm.h, where that beats MKL."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spotweld.cache.building import CachingBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.plan import Invoke
from spotweld.native import toolchain
from spotweld.ops.gemm import Gemm
from spotweld.options import Options
from spotweld.platforms import cpu_vendor
from spotweld.runtime import pool
from spotweld.targets.cpu import prelude
from spotweld.targets.cpu.launch import openmp_functions
from spotweld.targets.cpu.target import CpuTarget

_LEAST_DEPTH, _LEAST_WIDTH, _LEAST_WEIGHTS = 128, 16, 1 << 16
_LONGEST_SHORT_SIDE = 768  # with more, MKL's packing of both operands pays off
_GEMM = struct.Struct("15q")


def own_gemm(step: Invoke, options: Options) -> Callable[..., Tensor] | None:
    """What to call in place of this step's GEMM, if anything."""
    if step.call.target != Gemm():
        return _multiplier(step, options)
    # A plain product needs none of the step's own Python.
    plain = torch.mm if len(step.operands[0].shape) == 2 else torch.bmm
    return _multiplier(step, options) or plain


def _multiplier(step: Invoke, options: Options) -> Callable[..., Tensor] | None:
    if step.call.target not in (Gemm(), Gemm(has_bias=True)) or not (choice := options.cpu.matmul):
        return None
    (a, b, *_), result = step.operands, step.results[0].buffer
    if result.device != "cpu" or result.dtype is not DType.F32 or len(a.shape) != 2:
        return None
    if not (a.strides and b.strides and a.strides[1] == b.strides[0] == 1):
        return None
    m, k, n = (size.hint for size in (*a.shape, b.shape[1]))
    is_large = k >= _LEAST_DEPTH and n >= _LEAST_WIDTH and k * n >= _LEAST_WEIGHTS
    if choice == "auto" and not (is_large and min(m, n) <= _LONGEST_SHORT_SIDE and mkl_is_slow()):
        return None
    return _Multiplier(options, pool.allocator_for(result, options))


@functools.cache
def mkl_is_slow() -> bool:
    """On AMD's processors it stays further from the peak than ours does."""
    has_avx = "AVX" in torch.backends.cpu.get_cpu_capability()
    return torch.backends.mkl.is_available() and has_avx and cpu_vendor() == "AuthenticAMD"


class _Multiplier:
    def __init__(self, options: Options, allocate: Callable[..., Tensor] | None) -> None:
        capability = torch.backends.cpu.get_cpu_capability()
        target = CpuTarget(capability, torch.get_num_threads, CachingBuilder(options), options)
        flags = [*toolchain.flags_for(target.isa), "-ffp-contract=fast"]
        self.binary = target.compile(prelude.for_gemm(target.isa.vector_bytes), flags)
        self.thread_count, self.openmp = target.thread_count, openmp_functions() or [0, 0, 0]
        self.allocate = allocate or (
            lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device="cpu")
        )

    @functools.cached_property
    def multiply(self) -> Any:
        return toolchain.load_library(self.binary.result()).multiply

    def __call__(self, a: Tensor, b: Tensor, *bias: Tensor) -> Tensor:
        (m, k), n, a_steps, b_steps = a.shape, b.shape[1], a.stride(), b.stride()
        suits = m and k and n > 1 and a_steps[1] == b_steps[0] == 1
        if not suits or (bias and bias[0].stride() != (1,)):
            return torch.addmm(*bias, a, b) if bias else torch.mm(a, b)
        result = self.allocate((m, n), (n, 1), torch.float32)
        record = _GEMM.pack(
            *self.openmp,
            *(a.data_ptr(), m, a_steps[0], n),
            *(b.data_ptr(), n, b_steps[1], 1),
            *(k, self.thread_count(), result.data_ptr(), bias[0].data_ptr() if bias else 0),
        )
        if self.multiply(record):
            raise MemoryError("no memory for the workspace of a GEMM")
        return result
