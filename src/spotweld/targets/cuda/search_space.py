"""The schedulers' configs, as the flat records that the tuner and `spotweld.fusion` work with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from spotweld.targets.cuda.schedulers.base import LADDERS, BaseConfig, Moves, can_launch
from spotweld.targets.cuda.schedulers.registry import SCHEDULERS, Schedule
from spotweld.targets.interface import Choice, TunableVariant

V = TypeVar("V", bound=TunableVariant)


class CudaSearchSpace(Generic[V]):
    """A choice names its scheduler as `method`. It has every scheduler's fields.

    So a record has the same keys whichever scheduler won, and only that one's fields count.
    """

    def __init__(self, usual: Schedule, build: Callable[[Schedule], V]) -> None:
        self.problem, self.build, gpu = usual.problem, build, usual.problem.gpu
        self.machine = f"{gpu.name} sm_{gpu.arch} x{gpu.multiprocessors}"
        self._unset = {k: v for own in SCHEDULERS for k, v in vars(own.Config()).items()}
        self._schedulers = {own.NAME: own for own in SCHEDULERS if own.accepts(self.problem)}
        self.default = self._choice(usual.scheduler.NAME, usual.config)
        self.others = [
            self._choice(name, config)
            for name, scheduler in self._schedulers.items()
            for config in scheduler.starting_points(self.problem, usual.config)
        ]

    def _choice(self, method: str, config: BaseConfig) -> Choice:
        return {"method": method, **self._unset, **vars(config)}

    def schedule(self, choice: Choice) -> Schedule:
        scheduler = self._schedulers[str(choice["method"])]
        own: dict[str, Any] = {k: choice.get(k, v) for k, v in vars(scheduler.Config()).items()}
        return Schedule(self.problem, scheduler, scheduler.Config(**own))

    def moves(self, choice: Choice, radius: int) -> Moves:
        _, scheduler, config = self.schedule(choice)
        return scheduler.neighbours(config, radius)

    def fit(self, choice: Choice) -> Choice | None:
        if choice["method"] not in self._schedulers:
            return None
        problem, scheduler, config = self.schedule(choice)
        fitted = scheduler.fit(problem, config) if self._is_in_range(config) else None
        if fitted is None or not can_launch(problem, fitted, scheduler.lower):
            return None
        return self._choice(scheduler.NAME, fitted)

    def _is_in_range(self, config: BaseConfig) -> bool:
        counts = (
            name for name, unset in vars(type(config)()).items() if unset and type(unset) is int
        )
        segment = self.problem.kernel.segment
        return (
            all(getattr(config, name) >= 1 for name in counts)
            and config.vector in LADDERS["vector"]
            and config.max_registers in LADDERS["max_registers"]
            and (not segment or segment // 32 <= config.vector <= segment)
        )

    def variant(self, choice: Choice) -> V:
        return self.build(self.schedule(choice))
