"""What a package is compiled for. A GPU need not be present."""

from __future__ import annotations

import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from spotweld.aot.records import Record, Tabulator
from spotweld.cache.building import CachingBuilder
from spotweld.errors import OptionError
from spotweld.options import Options
from spotweld.targets.cuda.arch import TYPICAL_GPUS, Gpu


@dataclass(frozen=True)
class Machine:
    device: torch.device
    record: Record  # the manifest's "target"
    tabulate: Tabulator


def machine_for(tensors_device: torch.device, options: Options) -> Machine:
    name, arch, present = options.aot.target, options.build.arch, None
    if tensors_device.type == "cuda" and name != "cpu":
        from spotweld.targets.cuda.driver import gpu_at

        present = gpu_at(tensors_device.index)
        arch = arch or present.arch
    name = name or (f"sm_{arch}" if arch else "cpu")
    if name == "cpu":
        return _processor(options)
    if name not in TYPICAL_GPUS:
        raise OptionError(
            f"aot.target must be cpu or one of {', '.join(TYPICAL_GPUS)}, not {name!r}"
        )
    typical = TYPICAL_GPUS[name]
    return _gpu(present if present and present.arch == typical.arch else typical, options)


def _processor(options: Options) -> Machine:
    from spotweld.aot.cpu_variants import CpuTabulator
    from spotweld.targets.cpu.target import CpuTarget

    capability = torch.backends.cpu.get_cpu_capability()
    target = CpuTarget(capability, torch.get_num_threads, CachingBuilder(options), options)
    instructions = [flag.removeprefix("-m") for flag in target.isa.flags]
    record = {"device": "cpu", "host": platform.machine(), "instructions": instructions}
    return Machine(torch.device("cpu"), record, CpuTabulator(target))


class _AbsentGpu:
    """A Device that compiles, and runs nothing."""

    def __init__(self, gpu: Gpu, options: Options) -> None:
        from spotweld.targets.cuda.compiler import Compiler

        compiler = Compiler(gpu.arch, options.updated({"build.arch": gpu.arch}))
        self.gpu, self.build_key, self.compile = gpu, compiler.build_key, compiler.compile

    def load(self, variant: Any) -> Callable[..., None]:
        raise AssertionError("export runs no kernel")

    def spilled_bytes(self, binary: bytes) -> int:
        raise AssertionError("export runs no kernel")


def _gpu(gpu: Gpu, options: Options) -> Machine:
    from spotweld.aot.cuda_variants import CudaTabulator
    from spotweld.targets.cuda.target import CudaTarget

    target = CudaTarget(_AbsentGpu(gpu, options), CachingBuilder(options), options)
    record: Record = {"device": "cuda", "host": platform.machine()}
    record |= {"arch": gpu.arch, "shared_bytes": gpu.shared_bytes}
    return Machine(torch.device("cuda", 0), record, CudaTabulator(target))
