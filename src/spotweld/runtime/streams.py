"""Runs a plan's independent branches on extra CUDA streams."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from spotweld.ir.graph import Call, CallKind, Operand
from spotweld.ir.plan import Buffer, Invoke, Plan, Work, buffers_used, buffers_written
from spotweld.options import StreamsOptions
from spotweld.passes.branches import parallel_regions
from spotweld.passes.memory.liveness import with_lifetimes
from spotweld.runtime.layout_guards import as_planned


def new_stream(device: torch.device) -> torch.cuda.Stream:
    from spotweld.targets.cuda import driver

    return torch.cuda.ExternalStream(driver.new_stream(device.index), device)


@cache
def _side_stream(device: torch.device, main: int, lane: int) -> torch.cuda.Stream:
    return new_stream(device)


class Lanes(threading.local):
    """Lane 0 is the caller's stream. Each such stream has side streams of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams: list[torch.cuda.Stream] = []

    def fork(self, count: int) -> None:
        main = torch.cuda.current_stream(self.device)
        sides = [_side_stream(self.device, main.cuda_stream, n) for n in range(1, count)]
        self.streams, start = [main, *sides], main.record_event()
        for side in sides:
            side.wait_event(start)

    def switch(self, lane: int) -> None:
        torch.cuda.set_stream(self.streams[lane])

    def join(self) -> None:
        if self.streams:
            (main, *sides), self.streams = self.streams, []
            torch.cuda.set_stream(main)
            for side in sides:
                main.wait_stream(side)

    def hand_over(self, *made: Any) -> None:
        """Keeps a side stream from reusing its results' memory while the caller's still reads it.

        Another thread may have forked before they are freed. A capture has streams of its own.
        """
        if not torch.cuda.is_current_stream_capturing():
            main = torch.cuda.current_stream(self.device)
            for tensor in made:
                if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                    tensor.record_stream(main)

    def around(self, run: Callable[..., Any], *args: Any) -> Any:
        try:
            return run(*args)
        except BaseException:
            if self.streams:  # the failed call's memory is free again, so its work must end first
                self.join()
                torch.cuda.current_stream(self.device).synchronize()
            raise


def _host_step(function: Callable[..., None], *args: int) -> Invoke:
    return Invoke(Call(target=partial(function, *args), kind=CallKind.HOST), (), ())


def _is_check(step: Work) -> bool:
    return isinstance(step, Invoke) and step.call.target is as_planned


def on_lanes(plan: Plan, lanes: Lanes, options: StreamsOptions) -> Plan:
    """Nothing is released between a fork and its join, so no lane gets memory that another uses."""
    work: list[Work] = []
    holding: list[int] = []
    regions = parallel_regions(plan.work, options, _is_check)
    last_use = {b: at for at, region in enumerate(regions) for b in _buffers(region, buffers_used)}
    last_use |= dict.fromkeys(plan.returned, len(regions))
    given = {received.buffer for received in plan.inputs}
    for at, region in enumerate(regions):
        if len(region) == 1:
            work += region[0]
            continue
        first = len(work)
        work.append(_host_step(lanes.fork, len(region)))
        for n, lane in enumerate(region):
            work += itertools.chain([_host_step(lanes.switch, n)] if n else [], lane)
        holding += range(first, len(work))
        work.append(_host_step(lanes.join))
        made = (b for b in _buffers(region[1:], buffers_written) if b not in given)
        if lasting := tuple(b for b in made if last_use[b] > at):
            args = tuple(map(Operand, range(len(lasting))))
            call = Call(target=lanes.hand_over, args=args, kind=CallKind.HOST)
            work.append(Invoke(call, lasting, ()))
    return with_lifetimes(plan, work, set(holding))


def _buffers(lanes: list[list[Work]], of: Callable[[Work], list[Buffer]]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for lane in lanes for step in lane for buffer in of(step)))
