"""Times each step of a graph, and the whole of it against eager."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.autotune.timing import REPEATS, Stopwatch, give_head_start, wall_seconds
from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics.replaying import Replay, stand_ins
from spotweld.driver.diagnostics.stepping import Follower, followed
from spotweld.ir.plan import Buffer, Launch, Work, buffers_used
from spotweld.targets.interface import Sizes
from spotweld.torch_shim import graphs


def device_of(step: Work) -> torch.device:
    if isinstance(step, Launch):
        return torch.device(step.device)
    buffers = buffers_used(step)
    return torch.device(next((b.device for b in buffers if b.device != "cpu"), "cpu"))


class StepTimer(Follower):
    def __init__(self) -> None:
        self.times: dict[int, list[float]] = defaultdict(list)

    def before(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        give_head_start(device := device_of(step))
        self.stopwatch = Stopwatch(device)

    def after(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        self.times[at].append(self.stopwatch.stop().seconds())

    def medians(self) -> dict[int, float]:
        return {at: statistics.median(times) for at, times in self.times.items()}


class GraphProfiler:
    """Of one of Dynamo's graphs, with its backward pass."""

    def __init__(self, module: fx.GraphModule) -> None:
        # Our rewrites must not reach the eager reference.
        self.eager, self.mutates = graphs.copied(module), False
        self.timers: dict[Compilation, StepTimer] = {}
        self.seconds = self.eager_seconds = 0.0

    def compiled(self, compilation: Compilation, run: Callable[..., Any]) -> Callable[..., Any]:
        self.mutates |= any(torch_shim.mutated_inputs())
        timer = self.timers[compilation] = StepTimer()
        timer.is_active = False
        return followed(compilation, run, timer)

    def measure(self, compiled: Callable[..., Any], args: Sequence[Any]) -> None:
        replay = Replay(args)
        # Each call gets the same inputs: a graph may count up a position in a cache, say.
        fixed = None if self.mutates else stand_ins(args, None)

        def inputs() -> list[Any]:
            return stand_ins(args, torch.clone) if fixed is None else fixed

        with replay.leaving_no_trace():
            self.eager_seconds = wall_seconds(partial(replay.run, self.eager), inputs, replay.gpus)
            self.seconds = wall_seconds(partial(replay.run, compiled), inputs, replay.gpus)
            for timer in self.timers.values():
                timer.is_active = True
            for _ in range(REPEATS):
                replay.run(compiled, inputs())
            for timer in self.timers.values():
                timer.is_active = False
