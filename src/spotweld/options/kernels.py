"""Options for how kernels are formed, tuned and run on a CPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from spotweld.options.definition import Group, option


@dataclass(frozen=True)
class FusionOptions(Group):
    max_size: int = option(256, "The most operations in a kernel", low=1)
    horizontal: bool = option(
        True,
        "Merge kernels that only share a read, and fuse small independent ones into one launch",
    )
    recompute_limit: int = option(
        48,
        "A value with several uses is stored if it costs more than about this many instructions",
        low=0,
    )
    max_cat_inputs: int = option(
        8, "A `cat` of more tensors is written to memory, not inlined", low=0
    )
    unroll_reductions: int = option(
        9,
        "A reduction over at most this many elements becomes pointwise, or over twice as many"
        " planes if a CPU would read them again. Unless it is 0, so do sliding windows of up to"
        " 32, and short axes are unrolled where that lets kernels merge",
        low=0,
    )
    split_reductions: bool = option(
        True, "Spread a long reduction over blocks or threads, in two stages"
    )
    persistent: bool = option(True, "On a GPU, hold a row on the chip between passes")
    matmul: bool | None = option(
        None,
        "Generate [GEMVs and GEMMs](gemm.md), and fuse their neighbours into them."
        " `None` does so where it is known to be quicker",
    )
    attention: Literal["auto"] | bool = option(
        "auto",
        "[Generate the kernels](attention.md) of written-out attention and of"
        " `scaled_dot_product_attention`: where that is quicker, or always, or never",
    )


@dataclass(frozen=True)
class TuneOptions(Group):
    kernels: bool = option(False, "[Time](tuning.md) a few schedules of each kernel")
    descent: bool = option(False, "Go on by coordinate descent")
    gemm: bool = option(
        False,
        "On a GPU, [time](tuning.md#gemms) the library against our own GEMM"
        " with its epilogue fused",
    )
    radius: int = option(1, "The most steps by which a move changes a parameter", low=1)
    joint_moves: bool = option(False, "When stuck, change two parameters at once")
    max_spills: int = option(
        16, "Drop candidates that spill this many more registers than the default", low=0
    )
    fusion: bool = option(False, "[Time](tuning.md#merges) each doubtful merge against its parts")


@dataclass(frozen=True)
class NumericsOptions(Group):
    fast_math: bool = option(
        False, "On a GPU, use [approximate functions](cuda.md#numerics) for float32 results too"
    )
    tanh_sigmoid: bool = option(
        False, "On a GPU, compute sigmoid through the hardware's `tanh`, to about 1e-3"
    )
    eager_rng: bool = option(
        False, "Draw random numbers with ATen's kernels, so that a seed gives eager's numbers"
    )
    round_every_op: bool = option(
        False, "Round halves after every operation, as eager does, and not only where it shows"
    )
    wide_indices: bool = option(
        False, "On a GPU, compute positions in 64 bits always, and not only in huge tensors"
    )


@dataclass(frozen=True)
class CpuOptions(Group):
    threads: int | None = option(
        None, "The number of threads. `None` reads `torch.get_num_threads()` at each call", low=1
    )
    grain: int = option(
        4096,
        "The least work for a thread, in elements of a cheap kernel. Costly kernels count for more",
        low=1,
    )
    simd: Literal[128, 256, 512] = option(512, "The widest vectors to use, in bits")
    matmul: Literal["auto"] | bool = option(
        "auto",
        "Use [our own](cpu.md#gemms) GEMMs, for few rows and for float32 linear layers: where"
        " they beat the library, or always, or never",
    )
    pool_mb: int = option(
        256,
        "The most memory, in MiB, that the [pool](cpu.md#memory) tracks. 0 turns it off",
        low=0,
        affects_code=False,
    )
