"""`trace.dir` and `trace.log`: what the compiler writes down about each graph."""

from __future__ import annotations

import itertools
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics import repro, wording
from spotweld.driver.diagnostics.describing import describe
from spotweld.driver.diagnostics.excerpt import cut, operations
from spotweld.driver.diagnostics.report import Report
from spotweld.driver.watching import Watcher
from spotweld.errors import SpotweldError
from spotweld.ir.printing import format_graph, format_plan
from spotweld.options.compiling import ARTIFACTS


def say(text: str) -> None:
    sys.stderr.write(wording.printable(f"spotweld: {text}\n"))


class Tracer(Watcher):
    def compiled(self, compilation: Compilation, run: Callable[..., Any]) -> Callable[..., Any]:
        trace = compilation.options.trace
        report = Report(title=compilation.name, compile_seconds=compilation.seconds)
        report.add(describe(compilation))
        if trace.log in ("info", "debug"):
            counts = wording.counted(len(report.kernels), "kernel")
            counts += f", {wording.counted(len(report.fallbacks), 'fallback')}"
            say(f"compiled {compilation.name}: {counts}; {wording.phases(compilation.seconds)}")
        if trace.log == "debug":
            say(str(report))
        if trace.dir:
            try:
                _dump(compilation, report)
            except (OSError, SpotweldError) as error:
                warnings.warn(f"spotweld's dump of {report.title} failed: {error}", stacklevel=1)
        return run


def _fresh_folder(parent: Path, name: str) -> Path:
    """Numbered on from what is there, so that runs and ranks may share `trace.dir`."""
    parent.mkdir(parents=True, exist_ok=True)
    taken = (re.match(r"\d+", entry.name) for entry in parent.iterdir())
    words = "-".join(re.findall(r"\w+", name, re.ASCII))[:80]
    for number in itertools.count(max((int(found[0]) + 1 for found in taken if found), default=0)):
        try:
            (folder := parent / f"{number:03}-{words}").mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _files(artifact: str, compilation: Compilation, report: Report) -> Iterator[tuple[str, str]]:
    if artifact == "fx":
        yield "aten.txt", compilation.module.print_readable(print_output=False)
    elif artifact == "graph":
        yield "graph.txt", format_graph(compilation.made["lowering"])
        yield "graph-simplified.txt", format_graph(compilation.made["simplifying"])
    elif artifact == "fusion":
        yield "fusion.txt", str(report)
    elif artifact == "plan":
        yield "plan.txt", format_plan(compilation.executable.plan)
    elif artifact == "page":
        yield "report.html", report.html()
    elif artifact == "code":
        for number, kernel in enumerate(report.kernels):
            suffix = "cpp" if kernel.device == "cpu" else "cu"
            origins = "".join(f"// {line!a}\n" for line in kernel.lines)
            yield f"kernel{number}-{kernel.name}.{suffix}", origins + kernel.source


def _dump(compilation: Compilation, report: Report) -> None:
    trace = compilation.options.trace
    folder = _fresh_folder(trace.folder, compilation.name)
    artifacts = trace.artifacts or ARTIFACTS
    for artifact in artifacts:
        for name, text in _files(artifact, compilation, report):
            (folder / name).write_text(text.rstrip() + "\n", "utf-8", "replace")
    if "script" in artifacts and (nodes := operations(compilation.module.graph)):
        repro.write_script(folder, cut(nodes), compilation.options)
