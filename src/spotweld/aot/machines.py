"""What a package is compiled for. A GPU need not be present."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from spotweld.aot.records import Record, Tabulator
from spotweld.cache.building import CachingBuilder
from spotweld.errors import OptionError
from spotweld.options import Options

# By architecture: the multiprocessors of a typical GPU, and the KiB that a block may share.
_GPUS = {
    80: (108, 163), 86: (84, 99), 87: (16, 163), 89: (128, 99), 90: (132, 227), 100: (148, 227),
    103: (148, 227), 110: (20, 227), 120: (170, 99), 121: (48, 99),
}  # fmt: skip


@dataclass(frozen=True)
class Machine:
    device: torch.device
    record: Record  # the manifest's "target"
    tabulate: Tabulator


def machine_for(tensors_device: torch.device, options: Options) -> Machine:
    name, arch = options.aot.target, options.build.arch
    if name is None and arch is None and tensors_device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(tensors_device)
        arch = 10 * major + minor
    name = name or (f"sm_{arch}" if arch else "cpu")
    if name == "cpu":
        return _processor(options)
    found = re.fullmatch(r"sm_(\d+)", name)
    if not found or int(found[1]) not in _GPUS:
        known = ", ".join(f"sm_{number}" for number in _GPUS)
        raise OptionError(f"aot.target must be cpu or one of {known}, not {name!r}")
    return _gpu(int(found[1]), tensors_device, options)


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

    def __init__(self, gpu: Any, options: Options) -> None:
        from spotweld.targets.cuda.compiler import Compiler

        compiler = Compiler(gpu.arch, options.updated({"build.arch": gpu.arch}))
        self.gpu, self.build_key, self.compile = gpu, compiler.build_key, compiler.compile

    def load(self, variant: Any) -> Callable[..., None]:
        raise AssertionError("export runs no kernel")

    def spilled_bytes(self, binary: bytes) -> int:
        raise AssertionError("export runs no kernel")


def _gpu(arch: int, tensors_device: torch.device, options: Options) -> Machine:
    from spotweld.aot.cuda_variants import CudaTabulator
    from spotweld.targets.cuda.form import Gpu
    from spotweld.targets.cuda.target import CudaTarget

    multiprocessors, shared_kib = _GPUS[arch]
    if tensors_device.type == "cuda":
        present = torch.cuda.get_device_properties(tensors_device)
        if 10 * present.major + present.minor == arch:
            multiprocessors = present.multi_processor_count
    gpu = Gpu(f"sm_{arch}", arch, multiprocessors, shared_kib << 10)
    target = CudaTarget(_AbsentGpu(gpu, options), CachingBuilder(options), options)
    record: Record = {"device": "cuda", "host": platform.machine()}
    record |= {"arch": arch, "shared_bytes": gpu.shared_bytes}
    return Machine(torch.device("cuda", 0), record, CudaTabulator(target))
