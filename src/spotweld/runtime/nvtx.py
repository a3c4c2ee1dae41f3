"""Names each step in torch's profiler and in NVTX."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from spotweld.ir.plan import Launch, Run, Work
from spotweld.runtime.observing import Moment, Observer
from spotweld.targets.debugging import kernel_name
from spotweld.torch_shim import running


def name_of(step: Work) -> str:
    if isinstance(step, Launch):
        return kernel_name(part.kernel for part in step.parts)
    return step.call.origin.op or getattr(step.call.target, "__name__", "call")


def open_ranges(step: Work, with_nvtx: bool) -> ExitStack:
    ranges, name = ExitStack(), name_of(step)
    ranges.enter_context(torch.profiler.record_function(name))
    if with_nvtx:
        torch.cuda.nvtx.range_push(name)
        ranges.callback(torch.cuda.nvtx.range_pop)
    return ranges


class _CpuKernelMarker(Observer, threading.local):
    ranges = ExitStack()

    def before(self, moment: Moment) -> None:
        if isinstance(moment.step, Launch) and moment.step.device == "cpu":
            self.ranges = open_ranges(moment.step, with_nvtx=False)

    def after(self, moment: Moment) -> None:
        self.ranges.close()


def marked_while_profiling(run: Run, observed: Callable[[Observer], Run]) -> Run:
    """torch's profiler sees GPU kernels and ATen's calls by itself, but not our CPU kernels."""
    marker, state = _CpuKernelMarker(), running.profiler_state()
    marked = cache(lambda: observed(marker))

    def choose(args: list[Any]) -> Any:
        if not state["_is_profiler_enabled"]:
            return run(args)
        try:
            return marked()(args)
        finally:
            marker.ranges.close()

    return choose
