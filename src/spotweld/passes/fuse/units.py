"""Units, the things that run: what each must wait for, and the order that they run in."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from spotweld.ir.graph import CallKind, Node
from spotweld.ir.index import Symbol
from spotweld.ir.plan import Buffer, Invoke, buffer_of, buffers_written, symbols_in
from spotweld.options import FusionOptions
from spotweld.passes.fuse.stage import Role, Stage, StageGraph, bytes_touched

_PACK_PARTS = 64
_PACK_OPERATIONS = 2048
_PACK_TRAFFIC = 128 << 20  # bytes of one kernel, beyond which a launch more hardly shows
_PACK_PEAK_GROWTH = 1 << 20  # bytes
_PACK_KERNEL_ROOM = 4 << 20  # bytes that it may allocate beside any kernel
_PACK_EARLY_MEMORY = 32 << 20  # bytes that packing may allocate sooner than need be
_PACK_LATE_MEMORY = 4 << 20  # bytes that it may free later than need be

_Kind = tuple[str, bool]  # a device, and whether the kernels reduce


@dataclass(eq=False)
class Unit:
    """A call, or the aligned stages of one kernel."""

    order: int
    stages: list[Stage] = field(default_factory=list)
    invoke: Invoke | None = None
    after: set[Unit] = field(default_factory=set)
    # A node of another unit, one of this unit, and why the two were not fused.
    refusals: list[tuple[Node, Node, str]] = field(default_factory=list)

    @property
    def read(self) -> list[Buffer]:
        if self.invoke:
            return list(map(buffer_of, self.invoke.operands))
        return [buffer for stage in self.stages for buffer, _ in stage.reads]

    @property
    def written(self) -> list[Buffer]:
        if self.invoke:
            return buffers_written(self.invoke)
        return [stage.target.buffer for stage in self.stages]

    @property
    def touched(self) -> dict[Buffer, int]:
        """Roughly the bytes of each buffer that it reads or writes."""
        accesses = {read for stage in self.stages for read in stage.reads}
        accesses |= {(stage.target.buffer, stage.offset) for stage in self.stages}
        found = Counter[Buffer]()
        for buffer, offset in accesses:
            found[buffer] += bytes_touched(buffer, offset)
        return {x: min(size, x.span.hint * x.dtype.size) for x, size in found.items()}

    @property
    def traffic(self) -> int:
        return sum(self.touched.values())

    @property
    def new_bytes(self) -> int:
        """Roughly what running it allocates: the results that it does not use up itself."""
        used = set(self.read)
        return sum(
            bytes_touched(stage.target.buffer, stage.offset)
            for stage in self.stages
            if not stage.overwrites and stage.target.buffer not in used
        )

    @property
    def operations(self) -> int:
        return len(frozenset().union(*(stage.computed for stage in self.stages)))


def users_by_buffer(staged: StageGraph, units: list[Unit]) -> dict[Buffer, set[int]]:
    """The orders of the units that touch each buffer, and -1 if it must be written in any case."""
    overwritten = (s.target.buffer for unit in units for s in unit.stages if s.overwrites)
    users = defaultdict(set, {buffer: {-1} for buffer in (*staged.returned, *overwritten)})
    for unit in units:
        for buffer in (*unit.read, *unit.written):
            users[buffer].add(unit.order)
    return users


def make_units(staged: StageGraph) -> list[Unit]:
    """One unit for each stage and each call, with its direct dependencies."""
    writers: dict[Buffer, list[Unit]] = defaultdict(list)
    readers: dict[Buffer, list[Unit]] = defaultdict(list)
    binders: dict[Symbol, Unit] = {}
    ordered: list[Unit] = []
    checks: list[Unit] = []  # after whose failure the caller's tensors should be as they were
    units = []
    for order, work in enumerate(staged.work):
        if isinstance(work, Stage):
            unit, symbols = Unit(order, [work]), set(work.symbols)
            if work.overwrites:
                unit.after.update(writers[work.target.buffer], readers[work.target.buffer])
                unit.after.update(checks[-1:])
        else:
            unit = Unit(order, invoke=work)
            unit.after.update(*(readers[buffer] for buffer in work.overwrites))
            symbols = symbols_in((work.call.args, work.call.kwargs, work.operands, unit.written))
        unit.after.update(*(writers[buffer] for buffer in unit.read))
        # A size that depends on data may be used only after the asserts about it.
        if late := [binders[symbol] for symbol in symbols if symbol in binders]:
            unit.after.update(late, ordered[-1:])
        if isinstance(work, Invoke):
            binders |= {binding.symbol: unit for r in work.results for binding in r.bindings}
            if getattr(work.call.target, "checks_data", False):
                checks.append(unit)
            if work.call.ordered:
                unit.after.update(ordered[-1:])
                if work.call.kind is not CallKind.WAIT:  # only what needs its result follows it
                    ordered.append(unit)
        for buffer in unit.read:
            readers[buffer].append(unit)
        for buffer in unit.written:
            writers[buffer].append(unit)
        units.append(unit)
    return units


def order_units(
    units: list[Unit], options: FusionOptions, donated: Iterable[Buffer] = ()
) -> list[list[Unit]]:
    """The user's order as far as possible, with small independent kernels fused horizontally."""
    kinds = {unit: _pack_kind(unit) if options.horizontal else None for unit in units}
    places = {unit: at for at, unit in enumerate(_on_demand(units))}
    sorter = TopologicalSorter({unit: unit.after for unit in units})
    sorter.prepare()
    packs, ready, headroom = [], list[Unit](), _Headroom(places, donated)
    while sorter.is_active():
        first, *ready = sorted([*ready, *sorter.get_ready()], key=places.__getitem__)
        packs.append(pack := [first])
        if kinds[first]:
            _fill_pack(pack, [unit for unit in ready if kinds[unit] == kinds[first]], headroom)
            ready = [unit for unit in ready if unit not in pack]
        sorter.done(*pack)
    needed = set[Unit]().union(*(unit.after for unit in units))
    return list(_with_last_steps_together(packs, {x: kinds[x] for x in units if x not in needed}))


def _with_last_steps_together(
    packs: list[list[Unit]], last_steps: dict[Unit, _Kind | None]
) -> Iterator[list[Unit]]:
    """Small kernels that nothing follows, such as the casts of gradients, wait for each other."""
    waiting: dict[_Kind, list[Unit]] = {}
    for pack in packs:
        kind = last_steps.get(pack[0])
        if kind is None or not (all(map(last_steps.get, pack)) and _may_wait(pack)):
            yield pack
            continue
        if not _may_wait([*waiting.get(kind, ()), *pack]):
            yield waiting.pop(kind)
        waiting.setdefault(kind, []).extend(pack)
    yield from waiting.values()


def _may_wait(pack: list[Unit]) -> bool:
    held = {buffer for unit in pack for buffer in unit.read}
    is_small = len(pack) <= _PACK_PARTS and sum(x.operations for x in pack) <= _PACK_OPERATIONS
    is_small = is_small and sum(unit.traffic for unit in pack) <= _PACK_TRAFFIC
    return is_small and sum(buffer.likely_bytes for buffer in held) <= _PACK_LATE_MEMORY


def _on_demand(units: list[Unit]) -> list[Unit]:
    """The user's order, in which a unit brings forward what it needs.

    A merged unit has the order of its last stage. If the readers of its first had to wait for
    that, all that is independent of them would run first, and keep its results alive.
    """
    needs, due = {unit: unit.after for unit in units}, {unit: unit.order for unit in units}
    for unit in reversed(list(TopologicalSorter(needs).static_order())):
        due |= {earlier: due[unit] for earlier in unit.after if due[unit] < due[earlier]}
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    sequence, ready = [], list[Unit]()
    while sorter.is_active():
        for unit in sorter.get_ready():
            bisect.insort(ready, unit, key=lambda unit: (-due[unit], -unit.order))
        sequence.append(ready.pop())
        sorter.done(sequence[-1])
    return sequence


def _pack_kind(unit: Unit) -> _Kind | None:
    """Kernels of one kind have similar launch shapes and needs for registers."""
    if unit.invoke or unit.traffic > _PACK_TRAFFIC:
        return None
    return unit.stages[0].target.buffer.device, any(stage.reduced for stage in unit.stages)


class _Headroom:
    """How far each unit stays under the peak of memory, with all in their places."""

    def __init__(self, places: dict[Unit, int], donated: Iterable[Buffer]) -> None:
        self.places, units = places, list(places)
        first = dict.fromkeys(donated, 0)
        last: dict[Buffer, int] = {}
        for at, unit in enumerate(units):
            first |= {b: at for b in unit.written if b not in first and b.strides is not None}
            last |= dict.fromkeys(unit.read, at)
        changes, dying = [0] * (len(units) + 1), Counter[int]()
        for buffer, start in first.items():
            size = buffer.span.hint * buffer.dtype.size
            changes[start] += size
            changes[max(start, last.get(buffer, len(units) - 1)) + 1] -= size
            dying[last.get(buffer, -1)] += size
        held = list(itertools.accumulate(changes))
        # A kernel will likely write over what it reads last.
        reused = (0 if x.invoke else min(x.new_bytes, dying[at]) for at, x in enumerate(units))
        limit = max(map(operator.sub, held, reused), default=0) + _PACK_PEAK_GROWTH
        # That is not sure, so a kernel near the peak has room for small results alone.
        least = (0 if unit.invoke else _PACK_KERNEL_ROOM for unit in units)
        self.room = [max(limit - own, small) for own, small in zip(held, least, strict=False)]
        self.first_writes = first

    def needed(self, unit: Unit, sooner: Unit) -> int:
        """To run `unit` that early. The first part of a concat to run allocates all of it."""
        parts = {stage.target.buffer for stage in unit.stages if stage.role is Role.PART}
        later = (x for x in parts if self.first_writes[x] > self.places[sooner])
        whole = sum(buffer.likely_bytes for buffer in later)
        return whole if parts.issuperset(unit.written) else max(unit.new_bytes, whole)

    def take(self, unit: Unit, sooner: Unit) -> bool:
        """Whether the results of `unit` fit beside the units that it would join or overtake."""
        start, end = self.places[sooner], self.places[unit]
        needed = self.needed(unit, sooner)
        left = [room - needed for room in self.room[start:end]]
        if min(left, default=0) < 0:
            return False
        self.room[start:end] = left
        return True


def _fill_pack(pack: list[Unit], candidates: list[Unit], headroom: _Headroom) -> None:
    operations, early = pack[0].operations, 0
    for unit in candidates[: _PACK_PARTS - 1]:
        operations += unit.operations
        early += headroom.needed(unit, pack[0])
        if operations > _PACK_OPERATIONS or early > _PACK_EARLY_MEMORY:
            return
        if not headroom.take(unit, pack[0]):
            return
        pack.append(unit)
