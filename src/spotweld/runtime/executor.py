"""Makes a Plan runnable on torch tensors: as one program of the engine, or a chain of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from spotweld.ir.index import Expr
from spotweld.ir.plan import Invoke, Launch, Plan, Run, Work
from spotweld.options import Options
from spotweld.passes.sections import Section, binds_sizes, split_plan
from spotweld.runtime import nvtx, observing, streams
from spotweld.runtime.accumulating import accumulate_in_place
from spotweld.runtime.control_flow import with_bodies_bound
from spotweld.runtime.cuda_graphs import capture_safety, capturing
from spotweld.runtime.cuda_graphs.replaying import Replayer
from spotweld.runtime.devices import TargetChooser
from spotweld.runtime.launcher import Launcher
from spotweld.runtime.layout_guards import as_planned, with_conforming
from spotweld.runtime.program import gpu_of, native_program, reader_of
from spotweld.targets.interface import Target

_FEWEST_RECORDED = 3  # steps; fewer launch as quickly as a graph does
_REMEMBERED_SIZES = 512


class _Kind(NamedTuple):
    gpu: str | None
    only_queues: bool  # set only where CUDA graphs or streams have a use for it


class Executable:
    """`run` takes a list of the inputs, and clears it. `notes` say how the plan is run."""

    def __init__(self, plan: Plan, options: Options, choose_target: TargetChooser) -> None:
        self.bodies: list[Executable] = []  # of its control flow

        def build(body: Plan, own: Options) -> Run:
            self.bodies.append(Executable(body, own, choose_target))
            return self.bodies[-1].run

        alternative = plan.alternative
        plan = with_bodies_bound(replace(plan, alternative=None), options, build)
        self.plan, self.options = plan, options
        self.notes: list[str] = []
        self.replayers: list[Replayer] = []
        self._launchers: dict[int, Launcher] = {}
        targets: dict[str, Target] = {}
        shared: dict[tuple[Any, ...], Launcher] = {}
        self._lean = accumulate_in_place(plan) if options.memory.reuse else plan
        for step in (*plan.steps, *self._lean.steps):
            if isinstance(step, Launch):
                if step.device not in targets:
                    targets[step.device] = choose_target(torch.device(step.device), options)
                key = step.device, *(part.kernel for part in step.parts)
                if key not in shared:
                    shared[key] = Launcher(step, targets[step.device], options)
                self._launchers[id(step)] = shared[key]
        self.launchers = [self._launchers[id(s)] for s in plan.steps if isinstance(s, Launch)]
        sets_apart = options.cudagraphs.enabled or options.streams.extra > 0
        self.run: Run = partial(self._assemble(with_conforming(self._lean), sets_apart))
        if targets.keys() == {"cpu"}:
            self.run = nvtx.marked_while_profiling(self.run, self.observed)
        if alternative:
            other = cache(partial(Executable, alternative.plan, options, choose_target))
            self.run = partial(_by_size(plan, alternative.tests, self.run, lambda: other().run))
            self.notes.append("if its GEMMs get far more or fewer rows, another plan runs")

    def observed(self, observer: observing.Observer) -> Run:
        """Like `run`, on one stream and without CUDA graphs, with `observer` around each step."""
        plan = observing.with_observer(with_conforming(self.plan), self._launchers, observer)
        return partial(self._assemble(plan, sets_apart=False))

    def _assemble(self, plan: Plan, sets_apart: bool) -> Run:
        kinds = self._kinds(plan.work, sets_apart)
        sections = []
        if len(set(kinds.values())) > 1 or any(kind.only_queues for kind in kinds.values()):
            sections = split_plan(plan, lambda step: kinds[id(step)])
        elif any(map(binds_sizes, plan.work)):
            sections = split_plan(plan, lambda _: None)
        else:
            return native_program(plan, self._launchers, self.options)
        return _Chain(plan, sections, list(map(self._section, sections)))

    def _kinds(self, work: Sequence[Work], sets_apart: bool) -> dict[int, _Kind]:
        gpus, custom_ops = list(map(gpu_of, work)), self.options.cudagraphs.custom_ops
        gpu = next(filter(None, gpus), None)
        kinds, kind, reasons = {}, _Kind(gpu, False), Counter[str]()
        for step, own in zip(work, gpus, strict=True):
            if not (isinstance(step, Invoke) and step.call.target is as_planned):
                reason = capture_safety.obstacle(step, custom_ops) if sets_apart else ""
                if reason is None:
                    (own,) = capture_safety.devices_of(step)
                elif reason:
                    reasons[f"{_title(step)} runs apart, since {reason}"] += 1
                kind = _Kind(own or kind.gpu, reason is None)
            kinds[id(step)] = kind
        queued = sum(kind.only_queues for kind in kinds.values())
        if queued:
            self.notes += [f"{n} x {reason}" for reason, n in reasons.items()]
        if sets_apart and queued < _FEWEST_RECORDED and not self.options.streams.extra:
            self.notes.append("no CUDA graph: there is too little work for a GPU to gain from one")
            return self._kinds(work, sets_apart=False)
        return kinds

    def _section(self, section: Section) -> Callable[..., Any]:
        plan, kind, options = section.plan, section.kind, self.options
        if not (isinstance(kind, _Kind) and kind.only_queues):
            return native_program(plan, self._launchers, options)
        device, steps = torch.device(kind.gpu), len(plan.work)
        if options.streams.extra:
            lanes = streams.Lanes(device)
            plan = streams.on_lanes(plan, lanes, options.streams)
            run: Any = partial(lanes.around, native_program(plan, self._launchers, options))
        else:
            run = native_program(plan, self._launchers, options)
        if not options.cudagraphs.enabled or steps < _FEWEST_RECORDED:
            return run
        self.notes.append(f"a CUDA graph of {steps} steps")
        recorder = capturing.Recorder(device, options.cudagraphs.shared_pool)
        self.replayers.append(Replayer(section, run, recorder, options.cudagraphs))
        return partial(recorder.on_device, self.replayers[-1])


def _by_size(plan: Plan, tests: Sequence[Expr], usual: Run, other: Callable[[], Run]) -> Run:
    """Runs `usual` unless a test is negative. The other is built when it is first needed."""
    symbols = frozenset().union(*(test.symbols for test in tests))
    bound = {b: x.path[0] for x in plan.inputs for b in x.bindings if b.symbol in symbols}
    readers = [(reader_of(binding), at) for binding, at in bound.items()]

    @lru_cache(maxsize=_REMEMBERED_SIZES)
    def choose(*values: int) -> Run:
        sizes = {binding.symbol: value for binding, value in zip(bound, values, strict=True)}
        return usual if all(test.evaluate(sizes) >= 0 for test in tests) else other()

    return lambda args: choose(*[read(args[at]) for read, at in readers])(args)


def _title(step: Work) -> str:
    if isinstance(step, Launch):
        return "a kernel"
    origin = step.call.origin
    return f"{origin.op or 'a call'} at {origin.line}" if origin.line else origin.op or "a call"


class _Chain:
    """Runs sections in turn, and keeps each value for just as long as a later one needs it."""

    def __init__(self, plan: Plan, sections: list[Section], runs: list[Callable[..., Any]]) -> None:
        places: dict[Any, int] = {received.buffer: received.path[0] for received in plan.inputs}
        made = dict.fromkeys(name for s in sections for name in s.gives if name not in places)
        places |= {name: plan.arity + n for n, name in enumerate(made)}
        last = {name: section for section in sections for name in section.takes}
        self.room = [None] * len(made)
        self.links = [
            (
                [places[name] for name in section.takes],
                [places[name] for name in section.takes if last[name] is section],
                run,
                [places[name] for name in section.gives],
            )
            for section, run in zip(sections, runs, strict=True)
        ]

    def __call__(self, args: list[Any]) -> Any:
        values = args + self.room
        args.clear()
        for takes, dying, run, gives in self.links:
            taken, results = [values[at] for at in takes], None
            for at in dying:
                values[at] = None
            results = run(taken)
            for n, at in enumerate(gives):
                values[at] = results[n]
        return results
