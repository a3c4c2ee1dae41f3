"""Which target serves which of torch's devices."""

from collections.abc import Callable
from functools import partial

import torch

from spotweld import torch_shim
from spotweld.cache.building import CachingBuilder
from spotweld.native import Memory
from spotweld.options import Options
from spotweld.targets.cuda.arch import Gpu
from spotweld.targets.interface import Target

TargetChooser = Callable[[torch.device, Options], Target]


def memory_of(device: torch.device, allocate: Callable[..., torch.Tensor] | None = None) -> Memory:
    stream = partial(torch_shim.current_stream, device.index) if device.type == "cuda" else None
    allocate = allocate or torch_shim.allocator(device)
    return Memory(stream, allocate, torch.uint8, torch.Tensor.data_ptr)


def gpu_at(device: torch.device) -> Gpu:
    from spotweld.targets.cuda import driver  # a CPU machine may have no CUDA bindings

    return driver.gpu_at(device.index)


def target_for(device: torch.device, options: Options) -> Target:
    # Each target is imported only if needed: a CPU machine may have no CUDA bindings.
    if device.type == "cuda":
        from spotweld.targets.cuda.driver import Driver
        from spotweld.targets.cuda.target import CudaTarget

        driver = Driver(device.index, memory_of(device), options)
        return CudaTarget(driver, CachingBuilder(options), options)

    from spotweld.targets.cpu.target import CpuTarget

    capability = torch.backends.cpu.get_cpu_capability()
    return CpuTarget(capability, torch.get_num_threads, CachingBuilder(options), options)
