"""Times work on a CPU or a GPU, for the tuners and the profiler."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from spotweld import torch_shim

Rival = TypeVar("Rival")
# A fixed count, so that all ranks run their collectives equally often.
REPEATS = 7
_COLD_CALLS = 5
_CYCLES_PER_LAUNCH = 60_000  # of the GPU, in which the host can queue one


class Stopwatch:
    """Starts when it is made. On a GPU it times the current stream, and only `seconds` waits."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.start = self.end = self._now()

    def _now(self) -> Any:
        if self.stream is None:
            return time.perf_counter()
        return self.stream.record_event(torch.cuda.Event(enable_timing=True))

    def stop(self) -> Stopwatch:
        self.end = self._now()
        return self

    def seconds(self) -> float:
        if self.stream is None:
            return self.end - self.start
        self.end.synchronize()
        return self.start.elapsed_time(self.end) / 1e3


def give_head_start(device: torch.device, launches: int = 7) -> None:
    """Keeps a GPU busy while the host queues work, so that the host is never what is timed."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch_shim.keep_gpu_busy(_CYCLES_PER_LAUNCH * launches)


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """For real work in the middle of a compile, where tensors would be fake."""
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch_shim.real_tensors(), torch.no_grad(), on_device:
        yield


def repeated_seconds(
    call: Callable[[], object], calls: int, device: torch.device, launches: int = 1
) -> float:
    """The mean of several calls in a row."""
    if device.type == "cuda":
        give_head_start(device, launches * (calls + 2))
        call()
    stopwatch = Stopwatch(device)
    for _ in range(calls):
        call()
    return stopwatch.stop().seconds() / calls


def cold_seconds(call: Callable[[], object], device: torch.device, launches: int = 1) -> float:
    """One call on a GPU, when its L2 is full of what another kernel wrote."""
    size = torch.cuda.get_device_properties(device).L2_cache_size
    other, stopped = torch.empty(size, dtype=torch.uint8, device=device), []
    give_head_start(device, (launches + 2) * _COLD_CALLS)
    for _ in range(_COLD_CALLS):
        other.zero_()
        stopwatch = Stopwatch(device)
        call()
        stopped.append(stopwatch.stop())
    return statistics.median(map(Stopwatch.seconds, stopped))


def alternating(
    seconds: Callable[[Rival], float], rivals: Sequence[Rival], turns: int = 3
) -> list[float]:
    """Each rival's median time. They take turns, so that a drifting clock rate favours none."""
    times = [[seconds(rival) for rival in rivals] for _ in range(turns)]
    return list(map(statistics.median, zip(*times, strict=True)))


def wall_seconds(
    function: Callable[[Any], Any], make_input: Callable[[], Any], gpus: Sequence[int]
) -> float:
    """The median time of a call, with what it leaves to the GPUs, after calls that warm it up."""

    def now() -> float:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    times = []
    for _ in range(3 + REPEATS):
        argument, start = make_input(), now()
        function(argument)
        times.append(now() - start)
    return statistics.median(times[-REPEATS:])


@functools.cache
def copy_bandwidth(device: str) -> float:
    """Bytes read and written per second, by a copy that fits no cache."""
    size = (64 if device == "cpu" else 256) << 20
    source, target = (torch.zeros(size // 4, dtype=torch.float32, device=device) for _ in range(2))
    copy = functools.partial(target.copy_, source)
    return 2 * size / min(repeated_seconds(copy, 1, source.device) for _ in range(REPEATS))
