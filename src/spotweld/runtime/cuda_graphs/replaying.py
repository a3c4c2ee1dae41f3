"""Replays a section of a plan as a CUDA graph.

A graph holds addresses. So the results are allocated first, as ordinary tensors, and a graph is
looked up by the addresses of all inputs and results: no later call can overwrite a result, and
weights that are replaced or changed in place are always seen. Addresses that come a second time
are recorded. A tensor whose address keeps changing is copied through one that the graph owns,
unless that would cost more than the graph saves.
"""

from __future__ import annotations

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.ir.index import Symbol
from spotweld.ir.plan import Invoke, buffers_used, buffers_written
from spotweld.options import CudaGraphsOptions
from spotweld.passes.sections import Section
from spotweld.runtime.cuda_graphs.capturing import GraphPool, Recorder
from spotweld.runtime.layout_guards import has_planned_layout
from spotweld.torch_shim import running
from spotweld.torch_shim.dtypes import TORCH_DTYPES

_SMALL_BYTES = 1 << 20  # copying this much costs no more than a launch
_FEW = 8  # so many small tensors are copied at once; more of them mostly settle by themselves
_PATIENCE = 6  # new addresses since a graph was last reused, before large tensors are copied too
_MOST_SIGHTINGS = 8
_IDLE_CALLS = 16  # times `max_graphs`: how long a graph goes unused before another may replace it

Addresses = tuple[int, ...]
_data_ptr = torch.Tensor.data_ptr


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """All memory from its first element to its last, which can be copied even where it repeats."""
    return torch_shim.viewer()(tensor, (running.span(tensor),), (1,), 0)


@dataclass(eq=False)
class _StandIns:
    """A graph's own tensors of one type, for the values at some positions."""

    own: list[torch.Tensor]
    positions: list[int]
    are_dense: bool

    def theirs(self, values: list[Any]) -> list[torch.Tensor]:
        return [values[at] if self.are_dense else _span(values[at]) for at in self.positions]


@dataclass(eq=False)
class _Graph:
    replay: Callable[[], None]
    pool: GraphPool
    copied_in: list[_StandIns]
    copied_out: list[_StandIns]
    loose: dict[int, Any]  # results whose layouts are not known before
    last_use: int


@dataclass(eq=False)
class _Shape:
    """What is known of the calls with one set of sizes. Positions run over inputs, then results."""

    layouts: list[Any]  # of each result, or None
    keyed: list[int] | None = None
    copied: list[int] = field(default_factory=list)
    seen: dict[Addresses, int] = field(default_factory=dict)  # how often
    graphs: dict[Addresses, _Graph] = field(default_factory=dict)
    latest: Addresses = ()
    misses: int = 0


class Replayer:
    def __init__(
        self, section: Section, run: Callable[..., list[Any]], recorder: Recorder,
        options: CudaGraphsOptions,
    ) -> None:  # fmt: skip
        self.section, self.run, self.recorder, self.limit = (
            section,
            run,
            recorder,
            options.max_graphs,
        )
        buffers, work = [received.buffer for received in section.plan.inputs], section.plan.work
        self.steps = len(work)
        self.untyped = [at for at, buffer in enumerate(buffers) if buffer.strides is None]
        written = {buffer for step in work for buffer in buffers_written(step)}
        self.mutated = {at for at, buffer in enumerate(buffers) if buffer in written}
        calls = [step for step in work if isinstance(step, Invoke)]
        self.loose = {
            buffer
            for step in calls
            for buffer in buffers_used(step)[len(step.operands) :]
            if not has_planned_layout(step, buffer)
        }
        self.allocate = torch_shim.allocator(recorder.device)
        self.shapes: dict[Any, _Shape] = {}
        self.calls = self.replays = 0
        self.has_failed = False
        self.lock = threading.RLock()

    def __call__(self, args: list[Any]) -> list[Any]:
        recorder = self.recorder
        if self.has_failed or recorder.is_inside_capture():
            return self.run(args)
        # By `repr`, a NaN equals itself and the two zeros differ.
        numbers = [torch.is_tensor(args[at]) or repr(args[at]) for at in self.untyped]
        key = recorder.stream(), running.matmul_precision(), *numbers
        with self.lock:
            self.calls += 1
            shape = self.shapes.get(key) or self._add_shape(key, args)
            results = [layout and self.allocate(*layout) for layout in shape.layouts]
            values = args + results
            if shape.keyed is None:
                shape.keyed = [at for at, value in enumerate(values) if torch.is_tensor(value)]
            addresses = tuple(map(_data_ptr, map(values.__getitem__, shape.keyed)))
            graph = shape.graphs.get(addresses)
            # Only a second use shows that addresses have settled: that of a result also repeats
            # while a library call leaves it unused, until the first replay hands it out.
            if graph:
                shape.misses = 0
            else:
                graph = self._on_miss(shape, addresses, values)
            if graph:
                graph.last_use = self.calls
                self.replays += 1
        if graph is None:
            del values
            return self.run(args, results)
        with graph.pool.lock:
            for group in graph.copied_in:
                running.copy_all(group.own, group.theirs(values))
            graph.replay()
            for group in graph.copied_out:
                running.copy_all(group.theirs(values), group.own)
            for at, value in graph.loose.items():
                results[at] = value.clone() if torch.is_tensor(value) else value
        args.clear()
        return results

    def _add_shape(self, key: Any, args: list[Any]) -> _Shape:
        if len(self.shapes) >= 8 * self.limit:
            self.shapes = {known: shape for known, shape in self.shapes.items() if shape.graphs}
        takes = zip(self.section.takes, args, strict=True)
        sizes = {name: value for name, value in takes if isinstance(name, Symbol)}
        layouts = [
            None if x in self.loose else (*x.layout_at(sizes), TORCH_DTYPES[x.dtype])
            for x in self.section.plan.outputs
        ]
        self.shapes[key] = _Shape(layouts)
        return self.shapes[key]

    def _on_miss(self, shape: _Shape, addresses: Addresses, values: list[Any]) -> _Graph | None:
        if addresses not in shape.seen and shape.latest:
            shape.misses += 1
            addresses = self._give_up_on_some(shape, addresses, values)
        shape.latest = addresses
        shape.seen[addresses] = shape.seen.pop(addresses, 0) + 1
        if len(shape.seen) > 2 * self.limit:
            del shape.seen[next(iter(shape.seen))]
        # Each further graph must have come more often, so that passing addresses cost nothing.
        wanted = min(2 + len(shape.graphs), _MOST_SIGHTINGS)
        if shape.seen[addresses] < wanted or not self._makes_room():
            return None
        try:
            graph = shape.graphs[addresses] = self._record(shape, values)
        except RuntimeError as error:
            self.has_failed = not isinstance(error, torch.OutOfMemoryError)
            warnings.warn(f"spotweld runs this without a CUDA graph: {error}", stacklevel=2)
            return None
        return graph

    def _give_up_on_some(self, shape: _Shape, addresses: Addresses, values: list[Any]) -> Addresses:
        """Decides which tensors to copy from now on, and returns the addresses of the others."""
        keyed = shape.keyed or []
        changed = [at for at, a, b in zip(keyed, addresses, shape.latest, strict=True) if a != b]
        chosen = [at for at in changed if self._can_copy(at, values[at])]
        if len(chosen) < len(changed):  # other weights or caches: a layer after this one, say
            shape.misses = 0
        if shape.misses < _PATIENCE:
            chosen = [at for at in chosen if values[at].nbytes <= _SMALL_BYTES]
        copied_bytes = sum(values[at].nbytes for at in (*shape.copied, *chosen))
        is_early = len(chosen) > _FEW and shape.misses < _PATIENCE
        if not chosen or is_early or copied_bytes > _SMALL_BYTES * self.steps:
            return addresses
        given_up = set(chosen)
        kept = [n for n, at in enumerate(keyed) if at not in given_up]
        shape.keyed, shape.copied = [keyed[n] for n in kept], shape.copied + chosen
        shape.seen = {tuple(seen[n] for n in kept): count for seen, count in shape.seen.items()}
        shape.graphs.clear()
        return tuple(addresses[n] for n in kept)

    def _can_copy(self, at: int, tensor: torch.Tensor) -> bool:
        is_weight = isinstance(tensor, torch.nn.Parameter)
        return at not in self.mutated and not is_weight

    def _makes_room(self) -> bool:
        """Replacing graphs that are still in use would record on every call."""
        every = [(g.last_use, s, key) for s in self.shapes.values() for key, g in s.graphs.items()]
        if len(every) < self.limit:
            return True
        last_use, shape, key = min(every, key=lambda entry: entry[0])
        if self.calls - last_use < _IDLE_CALLS * self.limit:
            return False
        del shape.graphs[key]
        return True

    def _record(self, shape: _Shape, values: list[Any]) -> _Graph:
        values, inputs = list(values), len(self.section.takes)
        with torch.inference_mode(False), torch.no_grad():
            for at in shape.copied:
                original = values[at]
                memory = _span(original).clone()
                values[at] = memory.as_strided(original.shape, original.stride())
        loose: dict[int, Any] = {}

        def body() -> None:
            wanted = values[inputs:]
            for at, got in enumerate(self.run(values[:inputs], wanted)):
                if wanted[at] is None or got is None:
                    loose[at] = got
                elif got is not wanted[at]:
                    wanted[at].copy_(got)

        pool = self.recorder.pool()
        with pool.lock:
            replay = pool.record(body)
        copied_in = _by_type(values, [at for at in shape.copied if at < inputs])
        copied_out = _by_type(values, [at for at in shape.copied if at >= inputs])
        return _Graph(replay, pool, copied_in, copied_out, loose, self.calls)


def _by_type(values: list[Any], positions: Sequence[int]) -> list[_StandIns]:
    groups: dict[Any, list[int]] = defaultdict(list)
    for at in positions:
        groups[values[at].dtype, values[at].device, running.is_dense(values[at])].append(at)
    found = [_StandIns([], group, key[-1]) for key, group in groups.items()]
    for stand_ins in found:
        stand_ins.own = stand_ins.theirs(values)
    return found
