"""The CUDA text of a fusion, which takes no GPU and builds nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from spotweld.fusion import switches
from spotweld.fusion.container import IrContainer
from spotweld.fusion.datatypes import BOOLEAN, TORCH, category
from spotweld.fusion.programs import plan_for
from spotweld.fusion.specialization import Definition, specialize
from spotweld.fusion.steering import Steering
from spotweld.fusion.switches import Switches
from spotweld.fusion.values import TensorView, Val
from spotweld.ir.graph import slowest_first
from spotweld.ir.plan import Launch
from spotweld.runtime.devices import target_for
from spotweld.targets.cuda import nvrtc
from spotweld.targets.cuda.arch import TYPICAL_GPUS
from spotweld.targets.cuda.target import CudaTarget

_SYMBOLIC_SIZE = 1024


def kernel_text(
    definition: Definition,
    args: Sequence[Any],
    device: torch.device,
    chosen: Switches,
    steering: Steering,
    with_prelude: bool = False,
) -> str:
    """For that GPU or, with any other device, for an H100."""
    place = str(device) if device.type == "cuda" else "cuda:0"
    plan = plan_for(
        definition, specialize(definition, args, place, chosen.static, chosen.options), chosen
    )
    steering.check(plan)
    options = steering.options(chosen.options)
    real: Any = target_for(device, options) if device.type == "cuda" else None
    gpu = real.device.gpu if real else TYPICAL_GPUS["sm_90"]
    target = steering.applied_to(CudaTarget.text_only(gpu, options))
    sources: list[str] = []
    for step in plan.steps:
        if isinstance(step, Launch):
            kernels = [part.kernel for part in step.parts]
            sizes = {symbol: symbol.hint for kernel in kernels for symbol in kernel.symbols}
            residues = [[0] * len(kernel.buffers) for kernel in kernels]
            sources += target.specialize(kernels, sizes, residues).sources
    return nvrtc.prelude() * with_prelude + "\n".join(sources)


def _example(value: Val, definition: Definition) -> Any:
    if not isinstance(value, TensorView):
        return True if category(value.dtype()) == BOOLEAN else _SYMBOLIC_SIZE
    own = value._declaration
    shape = [_SYMBOLIC_SIZE if size < 0 else size for size in definition.shapes[value]]
    order = slowest_first(own.stride_order) or list(range(len(shape)))
    device = "cpu" if own.is_cpu and not shape else "meta"
    return torch.empty_permuted(shape, order, dtype=TORCH[value.dtype()], device=device)


def declared_kernel_text(fusion: IrContainer, compile_params: Any) -> str:
    definition = Definition(fusion)
    args = [_example(value, definition) for value in definition.inputs]
    steering = Steering.of(fusion._schedule).constrained(None, compile_params)
    return kernel_text(definition, args, torch.device("cpu"), switches.resolve(), steering)
