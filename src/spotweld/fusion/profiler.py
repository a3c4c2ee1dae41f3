"""Times the kernels and library calls of the calls that run inside `with PythonProfiler()`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from spotweld.autotune.timing import Stopwatch, give_head_start
from spotweld.driver.diagnostics.profiling import device_of
from spotweld.fusion.errors import FusionError
from spotweld.fusion.parameters import SchedulerType
from spotweld.fusion.steering import scheduler_of
from spotweld.ir.graph import CallKind
from spotweld.ir.kernel import Load, Slot, Write
from spotweld.ir.plan import Buffer, Invoke, Launch, View, as_view, buffers_used, buffers_written
from spotweld.runtime.nvtx import name_of
from spotweld.runtime.observing import Moment, Observer
from spotweld.targets.interface import Sizes
from spotweld.torch_shim.running import span


@dataclass(frozen=True)
class KernelProfile:
    """One launch or library call. Bytes count each tensor once, from first element to last."""

    name: str
    segment_id: int
    scheduler: str
    device: str
    input_bytes: int
    output_bytes: int
    time_ms: float

    @property
    def effective_bandwidth_gbs(self) -> float:
        return (self.input_bytes + self.output_bytes) / self.time_ms / 1e6 if self.time_ms else 0.0


@dataclass(frozen=True)
class FusionProfile:
    fusion_id: int = -1  # before any call
    kernel_profiles: list[KernelProfile] = field(default_factory=list)

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)


class _Thread(threading.local):
    profiler: PythonProfiler | None = None


current = _Thread()


class PythonProfiler:
    """`profile` describes this thread's latest call."""

    def __init__(self, auto_scheduled: bool = True) -> None:
        self._auto_scheduled, self.profile = auto_scheduled, FusionProfile()

    def __enter__(self) -> PythonProfiler:
        if current.profiler is not None:
            raise FusionError("a PythonProfiler is active already")
        current.profiler, self.profile = self, FusionProfile()
        return self

    def __exit__(self, *exception: object) -> None:
        current.profiler = None

    def reset(self) -> None:
        self.profile = FusionProfile()


def _record(
    name: str, scheduler: str, device: str, moved: Iterable[int], stopped: Stopwatch
) -> None:
    assert current.profiler
    segments = current.profiler.profile.kernel_profiles
    scheduler = scheduler if current.profiler._auto_scheduled else "user"
    read, written = moved
    time_ms = stopped.seconds() * 1e3
    segments.append(KernelProfile(name, len(segments), scheduler, device, read, written, time_ms))


def timed_as_a_whole(run: Callable[[list[Any]], Any], device: str, args: list[Any]) -> Any:
    """For a fusion that torch runs."""
    stopwatch = Stopwatch(torch.device(device))
    outputs = run(args)
    stopwatch.stop()
    moved = (sum(span(x) * x.itemsize for x in xs if torch.is_tensor(x)) for xs in (args, outputs))
    _record("torch", SchedulerType.expr_eval.name, device, moved, stopwatch)
    return outputs


def _slots(launch: Launch, kind: type[Load | Write]) -> list[Slot]:
    return [
        part.kernel.buffers[slot]
        for part in launch.parts
        for slot in {value.slot for value in part.kernel.body if isinstance(value, kind)}
    ]


def _tensors(operands: Iterable[Buffer | View]) -> list[Buffer]:
    views = {view for view in map(as_view, operands) if view.buffer.strides is not None}
    return [replace(view.buffer, shape=view.shape, strides=view.strides) for view in views]


def _bytes(tensors: Iterable[Slot | Buffer], sizes: Sizes) -> int:
    return sum(max(x.span.evaluate(sizes), 0) * x.dtype.size for x in tensors)


class StepTimer(Observer, threading.local):
    stopwatch: Stopwatch | None = None

    def before(self, moment: Moment) -> None:
        step, self.stopwatch = moment.step, None
        if isinstance(step, Invoke) and step.call.kind is CallKind.HOST:
            return
        if launcher := moment.launcher:  # builds the kernel, which must not be timed
            used = (moment.values[buffer] for buffer in buffers_used(step))
            words = [x.data_ptr() if torch.is_tensor(x) else x for x in used]
            launcher.choose([moment.sizes[symbol] for symbol in launcher.symbols], words)
        give_head_start(device := device_of(step))
        self.stopwatch = Stopwatch(device)

    def after(self, moment: Moment) -> None:
        if self.stopwatch is None:
            return
        step, sizes, stopped = moment.step, moment.sizes, self.stopwatch.stop()
        if isinstance(step, Launch):
            scheduler = "+".join(dict.fromkeys(scheduler_of(p.kernel).name for p in step.parts))
            moved = [_bytes(_slots(step, kind), sizes) for kind in (Load, Write)]
        else:
            scheduler = SchedulerType.expr_eval.name
            moved = [_bytes(_tensors(xs), sizes) for xs in (step.operands, buffers_written(step))]
        _record(name_of(step), scheduler, str(device_of(step)), moved, stopped)
