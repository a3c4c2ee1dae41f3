"""Watches a compile, and reports what the program became."""

from __future__ import annotations

import inspect
import re
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from spotweld.driver import regions
from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics.describing import describe
from spotweld.driver.diagnostics.profiling import GraphProfiler
from spotweld.driver.diagnostics.report import Event, Report
from spotweld.driver.watching import Watcher, watching
from spotweld.options import Options
from spotweld.torch_shim import dynamo


class _GraphRecord(Watcher):
    """One of Dynamo's graphs."""

    def __init__(self, module: fx.GraphModule, profile: bool) -> None:
        self.profiler = GraphProfiler(module) if profile else None
        self.start = time.perf_counter()
        self.compilations: list[Compilation] = []
        self.seconds: dict[str, float] = {}
        self.is_finished, self.calls = False, 0

    def compiled(self, compilation: Compilation, run: Callable[..., Any]) -> Callable[..., Any]:
        self.compilations.append(compilation)
        start = time.perf_counter()
        for launcher in compilation.executable.launchers:
            launcher.likely.load()
        own = {**compilation.seconds, "building": time.perf_counter() - start}
        self.seconds |= {phase: self.seconds.get(phase, 0) + own[phase] for phase in own}
        return self.profiler.compiled(compilation, run) if self.profiler else run

    def traced(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        rest = time.perf_counter() - self.start - sum(self.seconds.values())
        self.seconds, self.is_finished = {"AOTAutograd": rest, **self.seconds}, True

        def call(*args: Any) -> Any:
            self.calls += 1
            if self.profiler and self.calls == 1:
                self.profiler.measure(compiled, args)
            return compiled(*args)

        return call

    def add_to(self, report: Report) -> None:
        for compilation in self.compilations:
            times = self.profiler.timers[compilation].medians() if self.profiler else None
            report.add(graph := describe(compilation, len(report.kernels), times))
            graph.calls = self.calls
        if self.profiler:
            report.seconds = (report.seconds or 0) + self.calls * self.profiler.seconds
            eager = self.calls * self.profiler.eager_seconds
            report.eager_seconds = (report.eager_seconds or 0) + eager


class _Recorder(Watcher):
    def __init__(self, report: Report, profile: bool) -> None:
        self.report, self.profile = report, profile
        self.records: list[_GraphRecord] = []
        self.total_seconds = 0.0

    def begin(self, module: fx.GraphModule, options: Options) -> Watcher:
        self.records.append(_GraphRecord(module, self.profile))
        return self.records[-1]

    def graph_break(self, message: str, stack: list[traceback.FrameSummary]) -> None:
        own = [
            frame for frame in stack if not frame.filename.startswith(torch.__path__[0])
        ] or stack
        title, *_ = message.strip().splitlines() or [""]
        why = re.search(r"Explanation: (.*?(?:\.(?= [A-Z])|$))", message, re.M)
        line = f"{own[-1].filename}:{own[-1].lineno}" if own else ""
        # A break inside a call is met again for each frame that leads to it.
        if all(event.line != line for event in self.report.graph_breaks):
            self.report.graph_breaks.append(Event(line, f"{title}: {why[1]}" if why else title))

    def recompile(self, code: Any, failures: list[str]) -> None:
        cause = re.sub(r"\s+#.*", "", failures[0].strip().splitlines()[0])
        line = f"{code.co_filename}:{code.co_firstlineno}"
        self.report.recompiles.append(
            Event(line, f"{dynamo.name_of(code)}: a guard failed: {cause}")
        )

    def compile_time(self, seconds: float) -> None:
        self.total_seconds += seconds

    def finish(self) -> None:
        report, phases = self.report, Counter[str]()
        # Dynamo may break off a compile, and start it again.
        for record in (record for record in self.records if record.is_finished):
            phases.update(record.seconds)
            record.add_to(report)
        report.compile_seconds = {"Dynamo": max(self.total_seconds - phases.total(), 0), **phases}


@contextmanager
def explaining(title: str, profile: bool = False) -> Iterator[Report]:
    """When the block ends, the report has everything that spotweld compiled for it."""
    recorder = _Recorder(Report(title=title), profile)
    events = recorder.graph_break, recorder.recompile, recorder.compile_time
    try:
        with watching(recorder), dynamo.watched(*events):
            yield recorder.report
    finally:
        recorder.finish()


def own_keyword(fn: Any, kwargs: dict[str, Any], name: str, default: Any) -> Any:
    """Takes a keyword out of `kwargs`, unless `fn` has a parameter of that name."""
    try:
        parameters = inspect.signature(
            fn.forward if isinstance(fn, torch.nn.Module) else fn
        ).parameters
    except (TypeError, ValueError):
        return kwargs.pop(name, default)
    return default if name in parameters else kwargs.pop(name, default)


def explain(
    fn: Callable[..., Any],
    *args: Any,
    mode: str | None = None,
    options: Options | Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    **kwargs: Any,
) -> Report:
    """Compile `fn`, call it once with these arguments, and report what it became.

    If its results need gradients, the report covers the backward pass too, without running it.
    With `profile=True`, each graph is also timed, compiled and eager, on copies of its inputs.
    """
    profile = own_keyword(fn, kwargs, "profile", False)
    settings = regions.call_settings(mode, options, {} if dynamic is None else {"dynamic": dynamic})
    with (
        explaining(getattr(fn, "__name__", type(fn).__name__), profile) as report,
        dynamo.fixed_sizes(),
        regions.compiled_for_now(fn, settings) as compiled,
    ):
        compiled(*args, **kwargs)
    return report
