"""What `explain` found."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rich.text import Text

from spotweld import saving
from spotweld.driver.diagnostics import wording
from spotweld.driver.diagnostics.describing import CallReport, GraphReport, KernelReport, Unfused
from spotweld.driver.diagnostics.page import as_html

_KINDS = {"library": "library call", "fallback": "fallback to ATen"}
_STYLES = {"kernel": "green", "library": "blue", "fallback": "red", "unfused": "yellow"}


@dataclass(frozen=True)
class Event:
    """A graph break or a recompile."""

    line: str
    cause: str


@dataclass
class LineReport:
    """What one line of the user's program became."""

    kernels: dict[int, list[str]] = field(default_factory=dict)  # operations, by kernel number
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind and operation
    unfused: list[Unfused] = field(default_factory=list)

    def outcomes(self) -> list[tuple[str, str]]:
        """A kind and a sentence for each thing that happened to it."""
        numbers: dict[str, list[int]] = {}
        for number, ops in self.kernels.items():
            numbers.setdefault(wording.short_ops(ops), []).append(number)
        found = []
        for names, kernels in numbers.items():
            more = f" and {len(kernels) - 4} more" if len(kernels) > 4 else ""
            listed = ", ".join(map(str, kernels[:4]))
            found.append(("kernel", f"{names}: in kernel{'s' * (len(kernels) > 1)} {listed}{more}"))
        for (kind, op), count in self.calls.items():
            times = f", {count} times" if count > 1 else ""
            found.append((kind, f"{wording.short_op(op)}: {_KINDS.get(kind, kind)}{times}"))
        return found + [("unfused", _refusal(pair)) for pair in self.unfused]


@dataclass
class Report:
    kernels: list[KernelReport] = field(default_factory=list)
    library_calls: list[CallReport] = field(default_factory=list)
    fallbacks: list[CallReport] = field(default_factory=list)
    collectives: list[CallReport] = field(default_factory=list)
    graphs: list[GraphReport] = field(default_factory=list, compare=False, repr=False)
    graph_breaks: list[Event] = field(default_factory=list)
    recompiles: list[Event] = field(default_factory=list)
    compile_seconds: dict[str, float] = field(default_factory=dict, compare=False)  # by phase
    # With profiling: all calls of all graphs, compiled and eager.
    seconds: float | None = field(default=None, compare=False)
    eager_seconds: float | None = field(default=None, compare=False)
    title: str = field(default="", compare=False)

    @property
    def speedup(self) -> float | None:
        return self.eager_seconds / self.seconds if self.seconds and self.eager_seconds else None

    @property
    def unfused(self) -> list[Unfused]:
        return list(dict.fromkeys(pair for graph in self.graphs for pair in graph.unfused))

    def by_line(self) -> dict[str, LineReport]:
        """In the order of the program's files and lines."""
        found: dict[str, LineReport] = {}
        for step in (step for graph in self.graphs for step in graph.steps + graph.body_steps):
            for op in step.ops if step.kind not in ("host", "wait") else ():
                line = found.setdefault(op.line, LineReport())
                if step.number is None:
                    line.calls[step.kind, op.op] += 1
                else:
                    line.kernels.setdefault(step.number, []).append(op.op)
        for rewrite in (rewrite for graph in self.graphs for rewrite in graph.rewrites):
            found.setdefault(rewrite.line, LineReport()).calls["rewrite", rewrite.op] += 1
        for pair in self.unfused:
            found.setdefault(pair.second.line, LineReport()).unfused.append(pair)
        return dict(
            sorted(found.items(), key=lambda item: (not item[0], wording.split_line(item[0])))
        )

    def add(self, graph: GraphReport) -> None:
        self.graphs.append(graph)
        lists = {
            "library": self.library_calls,
            "fallback": self.fallbacks,
            "collective": self.collectives,
        }
        for step in graph.steps + graph.body_steps:
            if step.kernel:
                self.kernels.append(step.kernel)
            elif step.kind in lists:
                lists[step.kind] += step.ops

    def __str__(self) -> str:
        return _as_text(self).plain

    def __rich__(self) -> object:
        return _as_text(self)

    def html(self) -> str:
        """One page, which loads nothing and runs no script."""
        return as_html(self, self.graphs)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page."""
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        saving.save(target, self.html().encode("utf-8", "replace"))
        return target


def _refusal(pair: Unfused) -> str:
    first, second = (
        wording.short_op(pair.first.op) or "a copy",
        wording.short_op(pair.second.op) or "a copy",
    )
    elsewhere = pair.first.line and pair.first.line != pair.second.line
    where = f" ({wording.short_line(pair.first.line)})" if elsewhere else ""
    return f"{second} is not fused with {first}{where}: {pair.reason}"


def _kernel_line(kernel: KernelReport) -> str:
    text = f"{kernel.device} {kernel.schedule}: {wording.short_ops(kernel.ops)}"
    if kernel.seconds is None:
        return text
    speed = (
        f"{wording.speed(kernel.bytes, kernel.seconds)}, {kernel.share_of_floor:.0%} of the floor"
    )
    return f"{text}  [{wording.duration(kernel.seconds)}, {speed}]"


def _call_lines(calls: list[CallReport]) -> Iterator[str]:
    """Calls from one line, on tensors of the same types and shapes, are counted together."""
    times: dict[tuple[CallReport, str], list[float | None]] = {}
    for call in calls:
        tensors = " -> ".join(", ".join(side) or "()" for side in (call.operands, call.results))
        times.setdefault((call, tensors), []).append(call.seconds)
    for (call, tensors), each in times.items():
        total = sum(filter(None, each))
        time = f"  [{wording.duration(total)}{' in all' * (len(each) > 1)}]" if total else ""
        yield f"  {len(each)} x {call.op} at {call.line or '?'}: {tensors}{time}"


def _as_text(report: Report) -> Text:
    lines: list[tuple[str, str]] = [(f"kernels: {len(report.kernels)}", "bold")]
    lines += [(f"  {n}. {_kernel_line(kernel)}", "") for n, kernel in enumerate(report.kernels)]
    calls = {"library calls": report.library_calls, "fallbacks": report.fallbacks}
    for title, listed in (calls | {"collectives": report.collectives}).items():
        if listed or title in calls:
            lines.append((f"{title}: {len(listed)}", "bold"))
        lines += [(line, "") for line in _call_lines(listed)]
    for title, events in (("graph breaks", report.graph_breaks), ("recompiles", report.recompiles)):
        lines.append((f"{title}: {len(events)}", "bold"))
        lines += [(f"  {event.line or '?'}: {event.cause}", "yellow") for event in events]
    if by_line := report.by_line():
        lines.append(("by line:", "bold"))
    for place, line in by_line.items():
        title = f"{wording.short_line(place)}  {wording.source_of(place)}" if place else "no line"
        lines.append((f"  {title}".rstrip(), ""))
        lines += [(f"    {text}", _STYLES.get(kind, "")) for kind, text in line.outcomes()]
    if notes := [f"  {graph.name}: {note}" for graph in report.graphs for note in graph.notes]:
        lines += [("notes:", "bold"), *((note, "") for note in dict.fromkeys(notes))]
    if seconds := report.compile_seconds:
        lines.append((f"compile time: {wording.duration(sum(seconds.values()))}", "bold"))
        lines.append((f"  {wording.phases(seconds)}", ""))
    if report.seconds and report.eager_seconds:
        ours, eager = map(wording.duration, (report.seconds, report.eager_seconds))
        lines.append((f"run time: {ours}, eager {eager} ({report.speedup:.2f}x)", "bold"))
    return Text("\n").join(Text(wording.printable(text), style) for text, style in lines)
