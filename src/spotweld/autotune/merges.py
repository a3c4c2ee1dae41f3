"""`tune.fusion`: times a doubtful merge of two kernels against its parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from spotweld.autotune import records, timing
from spotweld.autotune.choosing import Candidates, Key, always_reads, choose
from spotweld.autotune.kernels import title_of
from spotweld.ir.kernel import Guard
from spotweld.ir.plan import BoundKernel
from spotweld.options import Options
from spotweld.passes.fuse.kernels import make_kernel
from spotweld.passes.fuse.stage import Stage, StageGraph
from spotweld.passes.fuse.units import Unit, make_units, users_by_buffer
from spotweld.targets.interface import Choice, Target
from spotweld.torch_shim.dtypes import TORCH_DTYPES

ChooseTarget = Callable[[torch.device, Options], Target]
_LEAST_TRAFFIC = 1 << 20  # bytes, below which saving a launch settles the matter
_MANY_OPERATIONS = 64  # that may spill registers
_LEAST_GAIN = 0.05


def _is_doubtful(first: Sequence[Stage], second: Sequence[Stage], merged: Sequence[Stage]) -> bool:
    """Handing a result straight to pointwise work always pays."""
    whole = Unit(0, list(merged))
    are_siblings = set(whole.written).isdisjoint(whole.read)
    both_reduce = all(any(stage.reduced for stage in part) for part in (first, second))
    is_large = whole.operations > _MANY_OPERATIONS
    return whole.traffic >= _LEAST_TRAFFIC and (are_siblings or both_reduce or is_large)


def judge_for(
    options: Options, choose_target: ChooseTarget | None, staged: StageGraph
) -> MergeJudge | None:
    """With no way to a target, nothing is timed and only records count."""
    choose_target = choose_target if options.tune.fusion else None
    is_wanted = choose_target or always_reads(options)
    return MergeJudge(options, choose_target, staged) if is_wanted else None


class MergeJudge:
    """Says whether to merge two groups of one graph's stages."""

    def __init__(
        self, options: Options, choose_target: ChooseTarget | None, staged: StageGraph
    ) -> None:
        self.options, self.choose_target, self.homes = options, choose_target, staged.homes
        self.symbols = {b.symbol for received in staged.inputs for b in received.bindings}
        # Stages go by their order, since aligning them makes copies.
        self.users = users_by_buffer(staged, make_units(staged))
        self.decided: dict[str, bool] = {}

    def __call__(
        self, first: Sequence[Stage], second: Sequence[Stage], merged: Sequence[Stage]
    ) -> bool:
        # Made-up inputs can stand in neither for sizes that depend on data, nor for indices.
        if not _is_doubtful(first, second, merged) or any(s.symbols - self.symbols for s in merged):
            return True
        parts = [self._kernel(stages) for stages in (merged, first, second)]
        if not all(part.kernel.body for part in parts):
            return True
        if any(isinstance(value, Guard) for value in parts[0].kernel.body):
            return True
        device = torch.device(merged[0].target.buffer.device)
        machine = records.machine_of(device)
        names = [
            records.record_name(p.kernel, {s: s.hint for s in p.kernel.symbols}, (), machine)
            for p in parts
        ]
        name = records.hashed_name("".join(names))
        if name not in self.decided:
            key = Key(name, machine, f"the fusion of {title_of(parts[0].kernel)}")
            search = self.choose_target and partial(
                self._benchmark, self.choose_target, parts, device
            )
            choice = choose(key, Candidates({"merged": True}, device, search), self.options)
            self.decided[name] = bool(choice["merged"])
        return self.decided[name]

    def _kernel(self, stages: Sequence[Stage]) -> BoundKernel:
        own = {stage.order for stage in stages}
        written = (stage.target.buffer for stage in stages)
        return make_kernel(stages, self.homes, {b for b in written if self.users[b] - own})

    def _benchmark(
        self, choose_target: ChooseTarget, parts: list[BoundKernel], device: torch.device
    ) -> Choice:
        together, apart = _seconds(parts, choose_target(device, self.options), device)
        return {"merged": apart > (1 - _LEAST_GAIN) * together}


def _seconds(parts: list[BoundKernel], target: Target, device: torch.device) -> list[float]:
    """Of the first kernel, and of the other two in a row."""
    variants = [
        target.specialize([k], {s: s.hint for s in k.symbols}, [[0] * len(k.buffers)])
        for k in (part.kernel for part in parts)
    ]
    with timing.running_on(device):
        memory = {
            buffer: torch.ones(buffer.span.hint, device=device).to(TORCH_DTYPES[buffer.dtype])
            for buffer in {buffer for part in parts for buffer in part.buffers}
        }

        def launch(at: int) -> Callable[[], None]:
            words = [memory[buffer].data_ptr() for buffer in parts[at].buffers]
            words += [kind.convert(1) for kind in parts[at].kernel.arguments]
            return partial(variants[at].load(), *words)

        merged, first, second = map(launch, range(3))
        clock = partial(timing.repeated_seconds, calls=4, device=device, launches=4)
        return timing.alternating(clock, [merged, lambda: (first(), second())], turns=5)
