"""Plans a model on fake tensors, and collects its launches. Nothing is built or run."""

import gc
import hashlib
import itertools
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import measure
import torch
from architectures import Architecture
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._pytree import tree_map
from workload import Bench

from spotweld.driver.backend import Backend
from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics.describing import traffic_of
from spotweld.driver.watching import Watcher, watching
from spotweld.ir.gemm_kernel import GemmKernel
from spotweld.ir.index import Expr
from spotweld.ir.plan import (
    Allocate,
    Buffer,
    Invoke,
    Launch,
    Plan,
    Release,
    View,
    Work,
    buffers_written,
)
from spotweld.ir.printing import format_kernel
from spotweld.options import Options
from spotweld.passes.comm.cost_model import arithmetic_of, bytes_of
from spotweld.passes.fuse.stage import Stage
from spotweld.passes.memory.donated import alias_saved, claim_saved
from spotweld.runtime.accumulating import accumulate_in_place
from spotweld.runtime.devices import gpu_at
from spotweld.runtime.launcher import Launcher
from spotweld.runtime.stored_plans import dump_plan
from spotweld.targets.cuda.target import CudaTarget
from spotweld.torch_shim.dtypes import TORCH_DTYPES

_KEPT = 2  # of a run of equal layers: the first, and one that follows its like
_PAIRED = ("resnets", "attentions")  # a U-Net's skip connections need each of these


@dataclass
class Harvest:
    """Launches go by a digest of their kernels. Counts are those of the full depth."""

    launches: dict[str, bytes] = field(default_factory=dict)  # each as a stored Plan
    counts: Counter[str] = field(default_factory=Counter)
    calls: list[tuple[float, int, int]] = field(default_factory=list)  # count, bytes, arithmetic
    attention_launches: float = 0
    graphs: int = 0
    peak_bytes: int = 0  # at the depth that was traced


def thin_out(model: nn.Module) -> dict[int, int]:
    """Shortens each run of equal layers. By the id of its last, says how many that stands for."""

    def structure(layer: tuple[str, nn.Module]) -> Any:
        return type(layer[1]), [(name, p.shape) for name, p in layer[1].named_parameters()]

    repeats = {}
    for name, stack in list(model.named_modules()):
        if isinstance(stack, nn.ModuleList | nn.Sequential) and not name.endswith(_PAIRED):
            for _, run in itertools.groupby(list(stack.named_children()), structure):
                names, layers = zip(*run, strict=True)
                if len(layers) > _KEPT:
                    repeats[id(layers[_KEPT - 1])] = len(layers) - _KEPT + 1
                    for surplus in names[_KEPT:]:
                        delattr(stack, surplus)
            if isinstance(stack, nn.ModuleList):
                del stack[:0]  # numbers the layers anew
    return repeats


def _counts(compilation: Compilation, repeats: dict[int, int]) -> Iterator[float]:
    """How often the full model takes each step. A kernel across two layers is the later one's."""
    traced = {node.name: (at, node) for at, node in enumerate(compilation.module.graph.nodes)}
    placed = {}
    for name, value in compilation.made["simplifying"].names.items():
        at, node = traced[name]
        if stack := node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack"):
            count = 1
            for module in stack:
                count *= repeats.get(int(key) if (key := module.split("@")[0]).isdigit() else 0, 1)
            placed.setdefault(value, (node.meta.get("seq_nr", 0), at, count))
    staged, places = compilation.made["staging"], {}
    computed = {s.target.buffer: s.computed for s in staged.work if isinstance(s, Stage)}
    for value, home in staged.homes.items():
        found = [placed[x] for x in (value, *computed.get(home.buffer, ())) if x in placed]
        places.setdefault(home.buffer, []).extend(found)
    count = 1  # a step that no module claims, such as a copy, goes with the one before
    for step in compilation.work:
        parts: list[Any] = [step]
        if isinstance(step, Launch):
            parts = [replace(step, parts=(part,)) for part in step.parts]
        total = size = 0
        for part in parts:
            own = [place for buffer in buffers_written(part) for place in places.get(buffer, ())]
            *_, count = max(own, default=(count,))
            share = 1 + (traffic_of(part) if isinstance(part, Launch) else 0)
            total, size = total + count * share, size + share
        yield total / size


def _digest(launch: Launch) -> str:
    """Equal for equal kernels of two models, whose axes have other serial numbers."""
    text = str([(format_kernel(part.kernel), part.kernel.buffers) for part in launch.parts])
    numbers: dict[str, str] = {}
    text = re.sub(r"\bi\d+\b", lambda x: numbers.setdefault(x[0], f"#{len(numbers)}"), text)
    return hashlib.sha256(f"{launch.device}{text}".encode()).hexdigest()[:12]


def _workspace_bytes(launch: Launch) -> int:
    if (device := torch.device(launch.device)).type != "cuda":
        return 0
    options = Options()
    target = CudaTarget.text_only(gpu_at(device), options)
    return Launcher(launch, target, options).likely.workspace_bytes


class Harvester(Watcher):
    """Stands in for each compiled graph with one that only allocates and frees."""

    def __init__(self, repeats: dict[int, int], mode: FakeTensorMode) -> None:
        self.repeats, self.mode, self.found, self.held = repeats, mode, Harvest(), 0

    def compiled(self, compilation: Compilation, run: Callable[..., Any]) -> Callable[..., Any]:
        plan = compilation.executable.plan
        counted = list(zip(plan.work, _counts(compilation, self.repeats), strict=True))
        return partial(self._run, accumulate_in_place(plan), counted)

    def _note(self, step: Work, count: float) -> None:
        found = self.found
        if isinstance(step, Invoke):
            if step.call.target not in (alias_saved, claim_saved):  # these move no data
                size = sum(map(bytes_of, (*step.operands, *buffers_written(step))))
                found.calls.append((count, size, arithmetic_of(step)))
        elif isinstance(gemm := step.parts[0].kernel, GemmKernel):  # tensor cores set its floor
            axes = (*gemm.batch, *gemm.rows)[bool(gemm.group_end) :]
            terms = sum(len(x.rights) * x.k.extent.hint for x in gemm.segments)
            arithmetic = 2 * terms * math.prod(axis.extent.hint for axis in axes)
            found.calls.append((count, traffic_of(step), arithmetic))
        elif step.parts[0].kernel.schedule == "attention":
            found.attention_launches += count
        else:
            found.counts[key := _digest(step)] += count
            if key not in found.launches:
                found.launches[key] = dump_plan(Plan(0, (), (step,), ()))

    def _allocate(self, buffer: Buffer) -> torch.Tensor | None:
        if buffer.strides is None:
            return None
        layout = ([size.hint for size in sizes] for sizes in (buffer.shape, buffer.strides))
        tensor = torch.empty_strided(
            *layout, dtype=TORCH_DTYPES[buffer.dtype], device=buffer.device
        )
        self._hold(buffer.likely_bytes)
        weakref.finalize(tensor.untyped_storage(), self._hold, -buffer.likely_bytes)
        return tensor

    def _hold(self, size: int) -> None:
        self.held += size
        self.found.peak_bytes = max(self.found.peak_bytes, self.held)

    def _run(self, plan: Plan, counted: list[tuple[Work, float]], args: list[Any]) -> Any:
        self.found.graphs += 1
        for step, count in counted:
            self._note(step, count)
        values = {received.buffer: args[received.path[0]] for received in plan.inputs}
        args.clear()

        def result(out: Any) -> Any:
            if isinstance(out, View):
                layout = ([size.hint for size in sizes] for sizes in (out.shape, out.strides))
                base = values[out.buffer]
                return base.detach().as_strided(*layout, base.storage_offset() + out.offset.hint)
            return out.hint if isinstance(out, Expr) else values.get(out, out)

        with self.mode:
            for step in plan.steps:
                if isinstance(step, Allocate):
                    values[step.buffer] = self._allocate(step.buffer)
                elif isinstance(step, Invoke):
                    values |= {r.buffer: self._allocate(r.buffer) for r in step.results}
                elif isinstance(step, Launch):
                    self._hold(size := _workspace_bytes(step))
                    self._hold(-size)
                elif isinstance(step, Release):
                    values |= dict.fromkeys(step.buffers)
            return tree_map(result, list(plan.outputs))


def run_fake(step: Callable[[Backend], Any], harvester: Harvester) -> Harvest:
    """`step` compiles something with the backend that it gets, and calls it on fake tensors."""
    unbuilt: Any = SimpleNamespace(specialize=lambda *_: None)
    torch.compiler.reset()
    gc.disable()  # so that the peak does not depend on when cycles are collected
    try:
        with watching(harvester), harvester.mode:
            step(Backend(lambda *_: unbuilt))
    finally:
        gc.enable()
    return harvester.found


def harvest(architecture: Architecture, is_training: bool, b: Bench) -> Harvest:
    step, repeats, mode = faked(architecture, is_training, b)
    return run_fake(step, Harvester(repeats, mode))


def faked(
    architecture: Architecture, is_training: bool, b: Bench
) -> tuple[Callable[[Any], None], dict[int, int], FakeTensorMode]:
    """A function of a backend that runs the thinned model, its `repeats`, and its tensors' mode."""
    with torch.device("meta"):
        model = architecture.make().train(is_training)
    repeats = thin_out(model)
    for name, weight in model.named_parameters():
        if "lora_" not in name:  # peft keeps its adapters in float32
            weight.data = weight.data.to(b.dtype)
    for name, table in model.named_buffers():
        if table.is_floating_point() and "inv_freq" not in name:  # RoPE's stay in float32
            table.data = table.data.to(b.dtype)
    layout = torch.channels_last if architecture.is_convolutional else torch.contiguous_format
    mode, fakes = FakeTensorMode(allow_non_fake_inputs=True), {}

    def fake(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and id(x) not in fakes:
            with mode:
                own = layout if x.dim() == 4 else torch.contiguous_format
                made = torch.empty(x.shape, dtype=x.dtype, device=b.device, memory_format=own)
                is_weight = isinstance(x, nn.Parameter)
                fakes[id(x)] = x, nn.Parameter(made, x.requires_grad) if is_weight else made
        return fakes[id(x)][1] if id(x) in fakes else x

    for module in model.modules():
        for table in (module._parameters, module._buffers, vars(module)):
            table.update({name: fake(x) for name, x in table.items()})
    with mode:
        inputs = tree_map(fake, architecture.inputs(b, model))

    def forward(inputs: dict[str, Any]) -> torch.Tensor:
        return measure.tensors(model(**inputs))[0]  # the loss, if there is one

    def step(backend: Backend) -> None:
        with torch.set_grad_enabled(is_training):
            result = torch.compile(forward, backend=backend, dynamic=False)(inputs)
        if is_training:
            weights = [p for p in model.parameters() if p.requires_grad]
            with unset_fake_temporarily():  # torch copies the backward graph, with its constants
                torch.autograd.grad(result, weights, torch.empty_like(result), allow_unused=True)

    return step, repeats, mode
