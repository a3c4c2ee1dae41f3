"""Vertical and sibling fusion: merges stages into kernels, by the memory traffic that they save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from spotweld.ir.graph import Node
from spotweld.ir.plan import Buffer
from spotweld.options import FusionOptions
from spotweld.passes.fuse.domain import Refusal, arrange
from spotweld.passes.fuse.domain_mapping import align
from spotweld.passes.fuse.stage import Home, Role, Stage, StageGraph, bytes_touched
from spotweld.passes.fuse.units import Unit, make_units
from spotweld.passes.fuse.unrolling import unrollings

_SIBLINGS = 8  # how many later readers of a buffer each reader is tried with
_LEAST_SHARE = 0.1  # of the smaller stage's traffic, for merging stages that only share a read
_UNROLLING_ROUNDS = 2
_WORTH_UNROLLING = 0.15  # the share of their traffic that two groups must save


# Gets two groups and what they would become, and says whether that is quicker.
Judge = Callable[[Sequence[Stage], Sequence[Stage], Sequence[Stage]], bool]


def fuse_stages(
    staged: StageGraph, options: FusionOptions, judge: Judge | None = None
) -> list[Unit]:
    units = make_units(staged)
    merger = _Merger(units, options, judge)
    pairs = _candidates(units, options)
    nodes = {unit: unit.stages[0].node for unit in units if unit.stages}
    # One merge can make another legal, by taking in what stood between the two.
    while any([merger.merge(first, second) for first, second in pairs]):  # noqa: C419
        pairs = [pair for pair in pairs if merger.find(pair[0]) is not merger.find(pair[1])]
    for first, second in pairs * _UNROLLING_ROUNDS if options.unroll_reductions else ():
        merger.merge_unrolled(first, second, staged.homes)
    for first, second in pairs:
        a, b = merger.find(first), merger.find(second)
        if reason := merger.refused.get((merger.members[a], merger.members[b])):
            b.refusals.append((nodes[first], nodes[second], reason))
    return merger.result()


def _candidates(units: list[Unit], options: FusionOptions) -> list[tuple[Unit, Unit]]:
    savings: dict[tuple[Unit, Unit], int] = defaultdict(int)
    producers: dict[Buffer, Unit] = {}
    readers: dict[Buffer, dict[Unit, int]] = defaultdict(dict)
    for unit in (unit for unit in units if unit.stages):
        (stage,) = unit.stages
        for buffer, offset in stage.reads:
            readers[buffer][unit] = size = bytes_touched(buffer, offset)
            if buffer in producers:
                savings[producers[buffer], unit] += 2 * size
        if stage.role in (Role.DEFINE, Role.COPY):
            producers[stage.target.buffer] = unit
    shared: dict[tuple[Unit, Unit], int] = defaultdict(int)
    for sizes in readers.values() if options.horizontal else ():
        siblings = list(sizes)
        for i, first in enumerate(siblings):
            for second in siblings[i + 1 : i + 1 + _SIBLINGS]:
                shared[first, second] += min(sizes[first], sizes[second])
    traffic = {unit: unit.traffic for unit in units}
    for pair, size in shared.items():
        if pair in savings or size >= _LEAST_SHARE * min(map(traffic.__getitem__, pair)):
            savings[pair] += size
    return sorted(savings, key=lambda pair: (-savings[pair], pair[1].order - pair[0].order))


def _shared_bytes(a: Unit, b: Unit) -> int:
    ours, theirs = a.touched, b.touched
    return sum(min(size, theirs[buffer]) for buffer, size in ours.items() if buffer in theirs)


class _Merger:
    """Union-find over units. Sets of units are bitsets of their first orders."""

    def __init__(self, units: list[Unit], options: FusionOptions, judge: Judge | None) -> None:
        self.options, self.judge = options, judge
        self.parent = {unit: unit for unit in units}
        self.members = {unit: 1 << unit.order for unit in units}
        self.ancestors = dict.fromkeys(units, 0)
        self.descendants = dict.fromkeys(units, 0)
        self.refused: dict[tuple[int, int], str] = {}
        for unit in units:
            for earlier in unit.after:
                self.ancestors[unit] |= self.ancestors[earlier] | self.members[earlier]
        for unit in reversed(units):
            for earlier in unit.after:
                self.descendants[earlier] |= self.descendants[unit] | self.members[unit]

    def find(self, unit: Unit) -> Unit:
        while self.parent[unit] is not unit:
            self.parent[unit] = self.parent[self.parent[unit]]
            unit = self.parent[unit]
        return unit

    def merge(self, first: Unit, second: Unit) -> bool:
        a, b = self.find(first), self.find(second)
        key = (self.members[a], self.members[b])
        if a is b or key in self.refused:
            return False
        try:
            self._absorb(a, b, self._joined(a, b, a.stages, b.stages))
        except Refusal as reason:
            self.refused[key] = str(reason)
            return False
        return True

    def merge_unrolled(self, first: Unit, second: Unit, homes: Mapping[Node, Home]) -> None:
        self.merge(first, second)  # if one of them has been unrolled already
        a, b = self.find(first), self.find(second)
        if a is b or self._has_between(a, b):
            return
        if _shared_bytes(a, b) < _WORTH_UNROLLING * (a.traffic + b.traffic):
            return
        for ours, theirs in unrollings(a.stages, b.stages, homes):
            if sum(len(x.computed) for x in (*ours, *theirs)) <= self.options.max_size:
                with suppress(Refusal):
                    return self._absorb(a, b, self._joined(a, b, ours, theirs))

    def _has_between(self, a: Unit, b: Unit) -> bool:
        between = self.descendants[a] & self.ancestors[b] | self.descendants[b] & self.ancestors[a]
        return bool(between & ~(self.members[a] | self.members[b]))

    def _joined(self, a: Unit, b: Unit, ours: list[Stage], theirs: list[Stage]) -> list[Stage]:
        if self._has_between(a, b):
            raise Refusal("something else must run between them")
        if a.stages[0].target.buffer.device != b.stages[0].target.buffer.device:
            raise Refusal("they run on different devices")
        if Unit(0, a.stages + b.stages).operations > self.options.max_size:
            raise Refusal("the kernel would exceed fusion.max_size")
        stages = align(ours, theirs)
        if stages is None:
            raise Refusal("their shapes differ")
        # Stages may compute the same nodes, each at other positions, as in slices of one sum.
        if 2 * len({read for stage in stages for read in stage.reads}) > self.options.max_size:
            raise Refusal("the kernel would exceed fusion.max_size")
        arrange(stages)
        if self.judge and not self.judge(a.stages, b.stages, stages):
            raise Refusal("they were timed, and are quicker apart")
        return stages

    def _absorb(self, a: Unit, b: Unit, stages: list[Stage]) -> None:
        members = self.members[a] | self.members.pop(b)
        before = (self.ancestors[a] | self.ancestors.pop(b)) & ~members
        after = (self.descendants[a] | self.descendants.pop(b)) & ~members
        for unit, own in self.members.items():
            if own & after:
                self.ancestors[unit] |= before | members
            elif own & before:
                self.descendants[unit] |= after | members
        self.members[a], self.ancestors[a], self.descendants[a] = members, before, after
        self.parent[b] = a
        a.stages, a.order = stages, max(a.order, b.order)
        a.after |= b.after

    def result(self) -> list[Unit]:
        for unit in self.members:
            unit.after = set(map(self.find, unit.after)) - {unit}
        return list(self.members)
