"""The schedulers, and the choice among them."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers.base import BaseConfig, Scheduler

# The first that accepts a kernel and has a default for it gets it.
_MODULES = (
    "skinny", "gemm", "histogram", "transpose", "tile", "registers", "shared", "streamed", "column",
)  # fmt: skip
SCHEDULERS: list[Scheduler] = [import_module(f".{name}", __package__) for name in _MODULES]


class Schedule(NamedTuple):
    problem: Problem
    scheduler: Scheduler
    config: BaseConfig

    def lower(self) -> Emitted:
        return self.scheduler.lower(self.problem, self.config)


def default_schedules(problem: Problem) -> list[Schedule]:
    """One or, where row and column reductions are better off apart, one for each."""
    for scheduler in SCHEDULERS:
        if scheduler.accepts(problem) and (config := scheduler.default(problem)):
            return [Schedule(problem, scheduler, config)]
    return [own for half in problem.template.halves for own in default_schedules(problem.on(half))]


def leaner(schedule: Schedule) -> Schedule | None:
    """One that holds fewer values at once."""
    problem, scheduler, config = schedule
    if scheduler.NAME == "registers":
        streamed = next(x for x in SCHEDULERS if x.NAME == "streamed")
        return Schedule(problem, streamed, own) if (own := streamed.default(problem)) else None
    unroll = getattr(config, "unroll", 1) // 2
    return Schedule(problem, scheduler, replace(config, unroll=unroll)) if unroll else None  # type: ignore[call-arg]
