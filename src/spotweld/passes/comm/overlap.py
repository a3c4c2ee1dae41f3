"""Orders units so that computing hides communication.

Collectives are ordered calls, so each depends on the one before it, and nothing here can change
their order. Sizes, which may differ between ranks, only decide what runs between them.
"""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from graphlib import TopologicalSorter

from spotweld.ir.graph import CallKind, Collective, reachable
from spotweld.ir.plan import Buffer
from spotweld.options import CommOptions, FusionOptions
from spotweld.passes.comm.cost_model import bytes_of, compute_seconds, transfer_seconds
from spotweld.passes.fuse.stage import Role, StageGraph
from spotweld.passes.fuse.units import Unit, order_units

_MARGIN = 1.5  # a transfer starts this many of its durations ahead, since estimates are rough


def _is(unit: Unit, kind: CallKind) -> bool:
    return unit.invoke is not None and unit.invoke.call.kind is kind


def overlap_collectives(staged: StageGraph, units: list[Unit], options: CommOptions) -> list[Unit]:
    """The same work, with the orders and dependencies that keep it where this pass puts it."""
    if not any(_is(unit, CallKind.COLLECTIVE) for unit in units):
        return units
    alone = order_units(units, FusionOptions(horizontal=False))
    sequence = _blocking([unit for pack in alone for unit in pack])
    if options.overlap:
        sequence = _Scheduler(staged, sequence, options).run()
    new: dict[Unit, Unit] = {}
    fence: list[Unit] = []  # the latest start or wait: packing must not move a kernel across it
    for order, unit in enumerate(sequence):
        new[unit] = replace(unit, order=order, after={*map(new.__getitem__, unit.after), *fence})
        if _is(unit, CallKind.COLLECTIVE) or _is(unit, CallKind.WAIT):
            fence = [new[unit]]
    return list(new.values())


def wait_of_each(sequence: Sequence[Unit]) -> dict[Unit, Unit]:
    """For each start, its wait."""
    starts = {unit.written[0]: unit for unit in sequence if _is(unit, CallKind.COLLECTIVE)}
    return {starts[unit.read[0]]: unit for unit in sequence if _is(unit, CallKind.WAIT)}


def _blocking(sequence: list[Unit]) -> list[Unit]:
    waits = wait_of_each(sequence)
    return [
        member
        for unit in sequence
        if not _is(unit, CallKind.WAIT)
        for member in ((unit, waits[unit]) if unit in waits else (unit,))
    ]


def seconds_between(start: Unit, wait: Unit, options: CommOptions) -> float:
    assert start.invoke and isinstance(start.invoke.call, Collective)
    call = start.invoke.call
    size = max(sum(map(bytes_of, start.invoke.operands)), sum(map(bytes_of, wait.written)))
    return transfer_seconds(call.pattern, size, call.ranks, start.read[0].device, options)


class _Scheduler:
    """Follows the blocking order, and leaves it for three reasons.

    A collective that is due starts, after what it needs. A wait is put off until something needs
    its result. And where that would stall, later work runs first. Memory is counted against the
    blocking order: what is made sooner, and what a transfer keeps alive for longer.
    """

    def __init__(self, staged: StageGraph, sequence: list[Unit], options: CommOptions) -> None:
        self.wait_of = wait_of_each(sequence)
        self.start_of = {wait: start for start, wait in self.wait_of.items()}
        self.work = [unit for unit in sequence if unit not in self.start_of]
        self.place = {unit: at for at, unit in enumerate(self.work)}
        self.place |= {wait: self.place[start] for start, wait in self.wait_of.items()}
        self.starts = [unit for unit in self.work if unit in self.wait_of]
        self.seconds = {unit: compute_seconds(unit) for unit in self.work}
        self.transfer = {s: seconds_between(s, wait, options) for s, wait in self.wait_of.items()}
        self.budget = options.memory_mb << 20

        # A unit is ready once all that it needs has started: its waits run just before it.
        self.needs = {unit: {self.start_of.get(x, x) for x in unit.after} for unit in self.work}
        self.sorter = TopologicalSorter(self.needs)
        self.sorter.prepare()
        self.ready = sorted(self.place[unit] for unit in self.sorter.get_ready())

        self.touched = {unit: {*unit.read, *unit.written} for unit in sequence}
        self.users = Counter(buffer for buffers in self.touched.values() for buffer in buffers)
        self.users.update(staged.returned)
        self.lasting = set(staged.returned)
        self.last_place = {b: self.place[unit] for unit in sequence for b in self.touched[unit]}
        self.makes = self._made_by_each(staged, sequence)
        self.early: dict[Buffer, int] = {}  # with the place at which it would have been made

        self.deadline = self._deadlines()
        self.result: dict[Unit, None] = {}
        self.flying: dict[Unit, float] = {}  # each wait that is still to come, and its end
        self.clock = self.link = self.computed = 0.0

    def _made_by_each(self, staged: StageGraph, sequence: list[Unit]) -> dict[Unit, set[Buffer]]:
        exists = {received.buffer for received in staged.inputs}
        makes: dict[Unit, set[Buffer]] = defaultdict(set)
        for unit in sequence:
            # What one kernel both computes and uses up is never in memory.
            own = {s.target.buffer for s in unit.stages if s.role is Role.DEFINE}
            fresh = self.touched[unit] - exists
            makes[self.start_of.get(unit, unit)] |= {
                buffer for buffer in fresh if buffer not in own or self.users[buffer] > 1
            }
            exists |= fresh
        return makes

    def _deadlines(self) -> dict[Unit, float]:
        """After how much computing each collective must start, for it and later ones to hide."""
        needed_at: dict[Unit, float] = {}
        elapsed = 0.0
        for unit in self.work:
            for wait in filter(self.start_of.__contains__, unit.after):
                needed_at.setdefault(self.start_of[wait], elapsed)
            elapsed += self.seconds[unit]
        deadlines = {}
        for start in reversed(self.starts):
            elapsed = min(elapsed, needed_at.get(start, elapsed)) - _MARGIN * self.transfer[start]
            deadlines[start] = elapsed
        return deadlines

    def run(self) -> list[Unit]:
        while self.ready:
            first = self.work[self.ready[0]]
            self._keep_to_the_budget()
            for unit in self._toward_a_collective(first) or [self._filler(first) or first]:
                self._run(unit)
        return [*self.result, *self.flying]

    def _toward_a_collective(self, first: Unit) -> list[Unit]:
        """The next start and what it still needs, if running `first` would make it late."""
        if not self.starts:
            return []
        start = self.starts[0]
        if self.computed + self.seconds[first] <= self.deadline[start]:
            return []
        path = reachable([start], lambda x: (y for y in self.needs[x] if y not in self.result))
        units = sorted(path, key=self.place.__getitem__)
        if units[0] is first or any(self._stall(unit) > 0 for unit in units):
            return []
        return units if self._fits(units) else []

    def _filler(self, first: Unit) -> Unit | None:
        if self._stall(first) <= 0:
            return None
        later = (self.work[place] for place in self.ready[1:])
        candidates = (unit for unit in later if unit not in self.wait_of)
        return next((u for u in candidates if self._stall(u) <= 0 and self._fits([u])), None)

    def _stall(self, unit: Unit) -> float:
        return max((self.flying.get(x, 0.0) for x in unit.after), default=0.0) - self.clock

    def _extra_bytes(self) -> int:
        frontier = self.ready[0]
        held = {
            buffer
            for wait in self.flying
            for buffer in self.touched[wait]
            if self.last_place[buffer] < frontier and buffer not in self.lasting
        }
        held.update(buffer for buffer, place in self.early.items() if place >= frontier)
        return sum(map(bytes_of, held))

    def _fits(self, units: list[Unit]) -> bool:
        made = sum(bytes_of(buffer) for unit in units for buffer in self.makes[unit])
        return self._extra_bytes() + made <= self.budget

    def _keep_to_the_budget(self) -> None:
        self.early = {b: place for b, place in self.early.items() if place >= self.ready[0]}
        while self.flying and self._extra_bytes() > self.budget:
            self._finish(next(iter(self.flying)))

    def _finish(self, wait: Unit) -> None:
        self.clock = max(self.clock, self.flying.pop(wait))
        self._emit(wait)

    def _run(self, unit: Unit) -> None:
        for wait in [wait for wait in self.flying if wait in unit.after]:
            self._finish(wait)
        if self.place[unit] > self.ready[0]:
            self.early |= dict.fromkeys(self.makes[unit], self.place[unit])
        self.ready.remove(self.place[unit])
        self._emit(unit)
        self.clock += self.seconds[unit]
        self.computed += self.seconds[unit]
        if unit in self.wait_of:
            self.starts.remove(unit)
            self.link = max(self.link, self.clock) + self.transfer[unit]
            self.flying[self.wait_of[unit]] = self.link
        self.sorter.done(unit)
        for follower in self.sorter.get_ready():
            bisect.insort(self.ready, self.place[follower])

    def _emit(self, unit: Unit) -> None:
        self.result[unit] = None
        for buffer in self.touched[unit]:
            self.users[buffer] -= 1
            if not self.users[buffer]:
                self.early.pop(buffer, None)
