"""Options for running a plan, and for keeping what was built."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from spotweld.options.definition import Group, option


@dataclass(frozen=True)
class MemoryOptions(Group):
    reuse: bool = option(
        True, "A kernel or a GEMM writes its result over a temporary that it reads last"
    )
    reorder: bool = option(True, "Move steps that free memory forward, where that lowers the peak")
    chunk_mb: int = option(
        512,
        "A GEMM's result of four times this size, if it is reduced at once, is computed in"
        " [chunks](rewrites.md#chunking) of this size. 0 never does",
        low=0,
    )
    pool: Literal["none", "small", "all"] = option(
        "small",
        "Which temporaries share one allocation, packed by liveness. Small is up to 1 MiB;"
        " larger ones go back to the allocator as soon as they are dead",
    )


@dataclass(frozen=True)
class CudaGraphsOptions(Group):
    enabled: bool = option(False, "Capture a call's GPU work once, and [replay](runtime.md) it")
    shared_pool: bool = option(True, "All CUDA graphs on a stream share their temporaries' memory")
    max_graphs: int = option(64, "The most CUDA graphs that a section of GPU work keeps", low=1)
    custom_ops: tuple[str, ...] = option(
        ("flash_attn", "flash_attn_3"),
        "[Custom operators](compile.md#custom-operators) that are safe to capture, or namespaces",
    )


@dataclass(frozen=True)
class StreamsOptions(Group):
    extra: int = option(0, "Further CUDA streams for independent branches", low=0)
    max_parallel_ops: int = option(
        64, "The most steps between a fork and its join, which all keep their memory", low=2
    )


@dataclass(frozen=True)
class CacheOptions(Group):
    affects_code = False

    enabled: bool = option(True, "Keep built kernels, plans and tuning records on disk")
    dir: str | None = option(None, "Where. `None` is `spotweld` in the user's cache folder")
    max_mb: int = option(2048, "Beyond this, the least recently used kernels and graphs go", low=1)
    tuning: Literal["keep", "read", "require", "retime", "off"] = option(
        "keep", "How [tuning records](tuning.md#records) are used", affects_code=True
    )
