"""Times a harvested launch on made-up data, and gives the least time that it could take."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from workload import Bench

from spotweld.autotune import timing
from spotweld.ir.depthwise import DepthwiseKernel
from spotweld.ir.index import product
from spotweld.ir.kernel import (
    Bind,
    Fault,
    Guard,
    Kernel,
    Literal,
    Load,
    Op,
    Prefix,
    Reduction,
    Value,
)
from spotweld.ir.ops import PRIMITIVES
from spotweld.ir.plan import Launch
from spotweld.options import Options
from spotweld.runtime.devices import target_for
from spotweld.targets.interface import Variant
from spotweld.torch_shim.dtypes import TORCH_DTYPES

_UNCACHED_BYTES = 128 << 20  # calls take turns among sets of buffers that come to this much
_MOST_SETS = 16
_TIMINGS, _SECONDS_PER_TIMING = 4, 3e-4
_PATTERN = 1 << 16  # distinct random floats in a buffer


@dataclass(frozen=True)
class Rates:
    """What a device does in a second."""

    bytes: float  # read and written by a copy
    operations: float  # multiply-adds of a float32 GEMM, without tensor cores
    gemm_flops: float  # in the models' dtype

    @staticmethod
    def measured(b: Bench) -> "Rates":
        def multiply_adds(dtype: torch.dtype) -> float:
            x = b.randn(*[b.pick(8192, 1536)] * 2, dtype=dtype)
            gemm = partial(torch.mm, x, x, out=torch.empty_like(x))
            return len(x) ** 3 / min(timing.repeated_seconds(gemm, 2, b.device) for _ in range(5))

        copying = timing.copy_bandwidth(str(b.device))
        return Rates(copying, multiply_adds(torch.float32), 2 * multiply_adds(b.dtype))


def operations_of(kernel: Kernel) -> int:
    """Each value once at each place where it differs. Casts, indices and fused adds are free."""
    if isinstance(kernel, DepthwiseKernel):  # whose body has only its accesses
        return product(kernel.extents).hint

    def cost(value: Value) -> int:
        is_sum = getattr(value, "op", "") in ("add", "sub", "sum")
        if is_sum and any(getattr(arg, "op", "") == "mul" for arg in value.args):
            return 0
        if isinstance(value, Op):
            return 0 if value.op in ("cast", "bitcast") else PRIMITIVES[value.op].cost
        return int(isinstance(value, Reduction | Prefix))

    def places(value: Value) -> int:
        axes = kernel.varies_with[value.args[0] if isinstance(value, Reduction) else value]
        return product(axis.extent for axis in axes).hint

    return sum(cost(value) * places(value) for value in kernel.body)


def _without_faults(kernel: Kernel) -> Kernel:
    """Made-up data may fail a check, which would end a CUDA context. It gets a safe value."""

    def rule(value: Value) -> Value:
        if not isinstance(value, Guard):
            return value
        safe = Literal(value=value.dtype.convert(value.fault is Fault.DIVISION), dtype=value.dtype)
        return Op(op="where", args=(value.args[1], value.args[0], safe), dtype=value.dtype)

    return kernel.rewritten(rule)


def start_building(launch: Launch, options: Options) -> Variant:
    kernels = [_without_faults(part.kernel) for part in launch.parts]
    sizes = {symbol: symbol.hint for kernel in kernels for symbol in kernel.symbols}
    target = target_for(torch.device(launch.device), options)
    return target.specialize(kernels, sizes, [[0] * len(kernel.buffers) for kernel in kernels])


def _made_up(kernel: Kernel, device: str) -> list[torch.Tensor]:
    """Indices are spread evenly over what they index, and floats lie around 1."""
    bounds: dict[int, int] = {}
    for bind in (value for value in kernel.body if isinstance(value, Bind)):
        for load in (value for value in kernel.needed([bind]) if isinstance(value, Load)):
            bounds[load.slot] = min(bind.axis.extent.hint, bounds.get(load.slot, 2**31))
    tensors = []
    for number, slot in enumerate(kernel.buffers):
        length = max(slot.span.hint, 1)
        if slot.dtype.is_float:
            values = torch.rand(min(length, _PATTERN), device=device) + 0.5
        else:
            values = torch.randint(max(bounds.get(number, 2), 1), (length,), device=device)
        values = values.to(TORCH_DTYPES[slot.dtype]).view(torch.uint8)  # float8 has few operators
        tensors.append(values.repeat(math.ceil(length * slot.dtype.size / len(values))))
    return tensors


def seconds_of(launch: Launch, function: Callable[..., None], launches: int) -> float:
    device, kernels = torch.device(launch.device), [part.kernel for part in launch.parts]

    def words(memory: Sequence[Sequence[torch.Tensor]]) -> list[float]:
        return [
            word
            for kernel, own in zip(kernels, memory, strict=True)
            for word in (*(x.data_ptr() for x in own), *(x.convert(1) for x in kernel.arguments))
        ]

    with timing.running_on(device):
        first = [_made_up(kernel, launch.device) for kernel in kernels]
        count = min(
            math.ceil(_UNCACHED_BYTES / sum(x.nbytes for own in first for x in own)), _MOST_SETS
        )
        sets = [first, *([[x.clone() for x in own] for own in first] for _ in range(count - 1))]
        turns = itertools.cycle(map(words, sets))
        clock = partial(
            timing.repeated_seconds,
            lambda: function(*next(turns)),
            device=device,
            launches=launches,
        )
        calls = math.ceil(min(_SECONDS_PER_TIMING / clock(count), _MOST_SETS))
        return min(clock(calls) for _ in range(_TIMINGS))
