"""Loop fission: what each loop over a row computes, and what it leaves for the later ones."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from spotweld.ir.kernel import Guard, Level, Load, Prefix, Reduction, Value, Write
from spotweld.ir.overflow import RareSum
from spotweld.targets.cpu.kernel_config import LoopNest

_WORTH_KEEPING = 10  # the cost from which storing a value beats computing it again


@dataclass(frozen=True, eq=False)
class Sweep:
    """One loop over vectors. A phase has one for each segment reduction, and then its main one."""

    phase: int
    goals: list[Value]
    recalled: list[Value]  # vectors that an earlier sweep left
    values: list[Value]  # all else that the goals need, scalars included, and the goals

    @property
    def is_rare(self) -> bool:
        return all(isinstance(goal, RareSum) for goal in self.goals)


@dataclass(frozen=True)
class Home:
    """Where a value waits: in the elements that `output` writes, or else in a row of scratch."""

    output: Write | None
    scratch: int = 0


class Sweeps:
    def __init__(self, nest: LoopNest, has_scratch: bool) -> None:
        self.nest, self.kernel = nest, nest.kernel
        self._results = {value for value in self.kernel.body if isinstance(value, Reduction)}
        self._goals = self._list_goals()
        self.sweeps = self._plan(self._worth_keeping())
        self.homes = self._find_homes()
        while not has_scratch and any(home.output is None for home in self.homes.values()):
            self.sweeps = self._plan({value for value, home in self.homes.items() if home.output})
            self.homes = self._find_homes()

    def _list_goals(self) -> list[tuple[int, list[Value]]]:
        kernel, phases = self.kernel, self.kernel.phases
        along, found = kernel.reductions(Level.ROW), []
        made: list[Value] = [w for w in kernel.writes if w.level in (Level.ELEMENT, Level.SEGMENT)]
        made += kernel.reductions(Level.COLUMN)
        for phase in range(max(phases.values()) + 1):
            roots = [value for value in made if phases[value] == phase]
            roots += [value for value in along if phases[value] == phase + 1]
            needed = kernel.needed(roots, {*along} - {*roots})
            segments: list[Value] = [v for v in kernel.reductions(Level.SEGMENT) if v in needed]
            found += [(phase, goals) for goals in [*([s] for s in segments), roots] if goals]
        return found

    def _needed(self, goals: list[Value], stored: Collection[Value]) -> list[Value]:
        return self.kernel.needed(goals, self._results.difference(goals).union(stored))

    def _worth_keeping(self) -> set[Value]:
        nest, seen, kept = self.nest, set[Value](), set[Value]()
        for _, goals in self._goals:
            needed = self._needed(goals, kept)
            again = {arg for value in needed if value not in seen for arg in value.args} & seen
            for value in (value for value in needed if value in again):
                if nest.total_cost(self._needed([value], kept)) >= _WORTH_KEEPING:
                    kept.add(value)
            seen.update(filter(nest.is_vector, needed))
            seen -= self._results | nest.only_compared
            # A scan cannot run twice, and what is written out anyway is kept at no cost.
            kept.update(value for value in needed if isinstance(value, Prefix))
            written = (goal.args[0] for goal in goals if self._can_hold(goal, goal.args[0]))
            kept.update(v for v in written if v in seen and not isinstance(v, Load))
        return kept

    def _plan(self, kept: set[Value]) -> list[Sweep]:
        stored, sweeps = set[Value](), []
        for phase, goals in self._goals:
            values = self._needed(goals, stored)
            recalled = dict.fromkeys(arg for v in values for arg in v.args if arg in stored)
            sweeps.append(Sweep(phase, goals, list(recalled), values))
            stored |= kept.intersection(values)
        return sweeps

    def _can_hold(self, write: Value, value: Value) -> bool:
        """Whether the elements of a write can carry a value, without loss or harm."""
        return (
            isinstance(write, Write)
            and write.level is Level.ELEMENT
            and len(write.args) == 1
            and not write.combine
            and write.slot not in self.kernel.overwritten
            and self.kernel.buffers[write.slot].dtype is value.dtype
            and self.nest.step(write) == 1
        )

    def _find_homes(self) -> dict[Value, Home]:
        """An output that is yet to be written makes the best home: it needs its cache anyway."""
        sweeps = list(enumerate(self.sweeps))
        last_read = {value: n for n, sweep in sweeps for value in sweep.recalled}
        outputs = {w: n for n, sweep in sweeps for w in sweep.goals if isinstance(w, Write)}
        # A fault must not leave a half-made value in a tensor of the caller's.
        may_borrow = not any(isinstance(value, Guard) for value in self.kernel.body)
        homes: dict[Value, Home] = {}
        free_from: dict[Home, int] = {}
        for n, sweep in sweeps:
            for value in filter(last_read.__contains__, sweep.values):
                fitting = [write for write in outputs if self._can_hold(write, value)]
                choices = [Home(w) for w in fitting if w.args[0] is value and outputs[w] == n]
                if not choices:
                    end = last_read[value]
                    choices = [Home(w) for w in fitting if may_borrow and outputs[w] >= end]
                    choices += [Home(None, row) for row in range(len(last_read))]
                    choices = [home for home in choices if free_from.get(home, 0) <= n]
                homes[value] = choices[0]
                free_from[choices[0]] = last_read[value]
        return homes
