"""`debug.*` and `trace.profile`: what happens around each step of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics import wording
from spotweld.driver.diagnostics.describing import operations_of, read_by, traffic_of, written_by
from spotweld.driver.diagnostics.profiling import StepTimer, device_of
from spotweld.driver.diagnostics.replaying import is_strided
from spotweld.driver.diagnostics.stepping import Follower, followed
from spotweld.driver.diagnostics.tracing import say
from spotweld.driver.watching import Watcher
from spotweld.errors import CheckError
from spotweld.ir.graph import CallKind
from spotweld.ir.plan import Buffer, Invoke, Launch, Work
from spotweld.runtime.nvtx import name_of, open_ranges
from spotweld.targets.interface import Sizes
from spotweld.torch_shim.dtypes import TORCH_DTYPES
from spotweld.torch_shim.running import span


class _Named(Follower):
    def __init__(self, compilation: Compilation) -> None:
        self.graph, self.work = compilation.name, compilation.work

    def title(self, step: Work) -> str:
        lines = dict.fromkeys(op.line for op in operations_of(step) if op.line)
        return f"{name_of(step)}, in {self.graph}" + (f" ({', '.join(lines)})" if lines else "")


class _Synchronizer(_Named):
    def before(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        self._wait(step, "before")

    def after(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        self._wait(step, "in")

    def _wait(self, step: Work, when: str) -> None:
        if (device := device_of(step)).type == "cuda":
            try:
                torch.cuda.synchronize(device)
            except RuntimeError as error:
                raise CheckError(f"the GPU failed {when} {self.title(step)}: {error}") from error

    def failed(self, step: Work, error: Exception) -> None:
        error.add_note(f"raised by {self.title(step)}")


class _LayoutChecker(_Named):
    def before(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        for buffer in read_by(step) if isinstance(step, Launch) else ():
            if buffer.strides is None:
                continue
            tensor = values[buffer]
            shape, strides = map(list, buffer.layout_at(sizes))
            planned = TORCH_DTYPES[buffer.dtype], torch.device(buffer.device), shape
            is_right = planned == (tensor.dtype, tensor.device, list(tensor.shape))
            steps = zip(shape, strides, tensor.stride(), strict=False)
            if not is_right or (tensor.numel() and any(n > 1 and a != b for n, a, b in steps)):
                raise CheckError(
                    f"{self.title(step)} expects {planned[0]}{shape} by {strides} on {planned[1]},"
                    f" and gets {tensor.dtype}{list(tensor.shape)} by {list(tensor.stride())} on"
                    f" {tensor.device}"
                )
            needed = (tensor.storage_offset() + span(tensor)) * tensor.itemsize
            if tensor.numel() and (held := tensor.untyped_storage().nbytes()) < needed:
                raise CheckError(f"{self.title(step)} reads {needed} bytes of a storage of {held}")


class _NanChecker(_Named):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self.with_infinity = compilation.options.debug.nan == "inf"
        self.last_writer = {b: at for at, step in enumerate(self.work) for b in written_by(step)}

    def _count(self, value: Any) -> int:
        if not is_strided(value) or not (value.is_floating_point() or value.is_complex()):
            return 0
        value = value.detach().float() if value.itemsize == 1 else value.detach()
        return int((~value.isfinite() if self.with_infinity else value.isnan()).sum())

    def before(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        # The step may overwrite what it reads. What earlier steps wrote has been checked.
        inputs = (buffer for buffer in read_by(step) if self.last_writer.get(buffer, at) >= at)
        self.inherited = any(self._count(values[buffer]) for buffer in inputs)

    def after(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        results = [buffer for buffer in written_by(step) if self.last_writer[buffer] == at]
        is_library = isinstance(step, Invoke) and step.call.kind is CallKind.LIBRARY
        if is_library and "backward" not in name_of(step):
            results = results[:1]  # the rest is scratch
        for value in (values[buffer] for buffer in results):
            if count := self._count(value):
                kind = "NaN or infinite" if self.with_infinity else "NaN"
                origin = (
                    "an input of the graph has some too"
                    if self.inherited
                    else "its inputs have none"
                )
                share = f"{count} of {value.numel()} values"
                raise CheckError(f"{share} from {self.title(step)} are {kind}; {origin}")


class _Marker(_Named):
    """Ranges for torch's profiler, and for NVTX."""

    def before(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        self.ranges = open_ranges(step, with_nvtx=device_of(step).type == "cuda")

    def after(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        self.ranges.close()

    def failed(self, step: Work, error: Exception) -> None:
        self.ranges.close()


class _Speedometer(StepTimer):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__()
        self.graph, self.rows = compilation.name, list[str]()

    def after(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None:
        seconds = self.stopwatch.stop().seconds()
        speed = wording.speed(traffic_of(step, sizes), seconds) if isinstance(step, Launch) else ""
        self.rows.append(f"\n  {wording.duration(seconds):>9} {speed:>12}  {name_of(step)}")

    def end(self) -> None:
        rows, self.rows = self.rows, []
        say(f"a call of {self.graph}{''.join(rows)}")


class Debugger(Watcher):
    def compiled(self, compilation: Compilation, run: Callable[..., Any]) -> Callable[..., Any]:
        debug, profile = compilation.options.debug, compilation.options.trace.profile
        # From the outermost to the innermost.
        wanted = {
            _LayoutChecker: debug.checks,
            _NanChecker: debug.nan,
            _Synchronizer: debug.sync,
            _Marker: profile == "marks",
            _Speedometer: profile == "kernels",
        }
        for kind in (kind for kind, is_wanted in wanted.items() if is_wanted):
            run = followed(compilation, run, kind(compilation))
        return run
