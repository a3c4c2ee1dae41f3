"""What `explain` found."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from spotweld import saving


@dataclass(frozen=True)
class KernelReport:
    """A generated kernel. Small independent ones that share a launch count as one."""

    device: str
    schedule: str  # "tile", "row" or "column"
    ops: tuple[str, ...]
    lines: tuple[str, ...]  # of the user's program, as "path:number"
    source: str = field(repr=False)
    name: str = field(default="", compare=False)  # as profilers show it
    bytes: int = field(default=0, compare=False)  # the least that it must read and write
    # With profiling: its time, and the time of a copy of as many bytes as a share of that.
    seconds: float | None = field(default=None, compare=False)
    share_of_floor: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class CallReport:
    op: str
    line: str


@dataclass(frozen=True)
class Unfused:
    """Two operations that share memory traffic, and run in different kernels."""

    first: CallReport
    second: CallReport
    reason: str


@dataclass(frozen=True)
class Event:
    """A graph break or a recompile."""

    line: str
    cause: str


@dataclass(frozen=True)
class StepReport:
    kind: str  # "kernel", or the kind of a call: "library", "fallback", "collective", ...
    ops: tuple[CallReport, ...]
    after: tuple[int, ...]  # the steps whose results it reads
    results: tuple[str, ...]  # types and shapes
    live_bytes: int  # of the graph's own tensors while it runs
    seconds: float | None = None
    kernel: KernelReport | None = None
    number: int | None = None  # the kernel's place in `Report.kernels`


@dataclass
class GraphReport:
    name: str
    steps: list[StepReport]
    unfused: list[Unfused]
    rewrites: list[CallReport]
    notes: list[str]
    calls: int = 0


@dataclass
class LineReport:
    """What one line of the user's program became."""

    kernels: dict[int, list[str]] = field(default_factory=dict)  # operations, by kernel number
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind and operation
    unfused: list[Unfused] = field(default_factory=list)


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
        for step in (step for graph in self.graphs for step in graph.steps):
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
        return dict(sorted(found.items(), key=lambda item: (not item[0], split_line(item[0]))))

    def add(self, graph: GraphReport) -> None:
        self.graphs.append(graph)
        lists = {
            "library": self.library_calls,
            "fallback": self.fallbacks,
            "collective": self.collectives,
        }
        for step in graph.steps:
            if step.kernel:
                self.kernels.append(step.kernel)
            elif step.kind in lists:
                lists[step.kind] += step.ops

    def __str__(self) -> str:
        from spotweld.tools.terminal import as_text

        return as_text(self).plain

    def __rich__(self) -> object:
        from spotweld.tools.terminal import as_text

        return as_text(self)

    def html(self) -> str:
        """One page, which loads nothing and runs no script."""
        from spotweld.tools.page import as_html

        return as_html(self)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page."""
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        saving.save(target, self.html().encode("utf-8", "replace"))
        return target


def split_line(line: str) -> tuple[str, int]:
    path, _, number = line.rpartition(":")
    return (path, int(number)) if number.isdecimal() else (line, 0)
