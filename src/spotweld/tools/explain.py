"""A report of what a function compiles to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from spotweld.frontend import torch_private
from spotweld.frontend.backend import Backend
from spotweld.ir.graph import CallKind, Graph
from spotweld.ir.plan import Invoke
from spotweld.options import Options, resolve
from spotweld.runtime.executor import Executable


@dataclass(frozen=True)
class KernelReport:
    """A generated kernel. Small independent ones that share a launch count as one."""

    device: str
    schedule: str  # "tile", "row" or "column"
    ops: tuple[str, ...]
    lines: tuple[str, ...]  # of the user's program, as "path:number"
    source: str = field(repr=False)


@dataclass(frozen=True)
class CallReport:
    op: str
    line: str


@dataclass
class Report:
    kernels: list[KernelReport] = field(default_factory=list)
    library_calls: list[CallReport] = field(default_factory=list)
    fallbacks: list[CallReport] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"kernels: {len(self.kernels)}"]
        for n, kernel in enumerate(self.kernels):
            ops = ", ".join(op.removeprefix("aten.") for op in kernel.ops) or "copy"
            lines.append(f"  {n}. {kernel.device} {kernel.schedule}: {ops}")
        for title, calls in (("library calls", self.library_calls), ("fallbacks", self.fallbacks)):
            lines.append(f"{title}: {len(calls)}")
            lines += [
                f"  {n} x {call.op} at {call.line or '?'}" for call, n in Counter(calls).items()
            ]
        return "\n".join(lines)

    def _add(self, _: Graph, executable: Executable) -> None:
        for launcher in executable.launchers:
            origins = [origin for kernel in launcher.kernels for origin in kernel.origins]
            report = KernelReport(
                device=launcher.device,
                schedule="+".join(_distinct(kernel.schedule for kernel in launcher.kernels)),
                ops=_distinct(origin.op for origin in origins),
                lines=_distinct(origin.line for origin in origins),
                source="\n".join(launcher.likely.sources),
            )
            self.kernels.append(report)
        lists = {CallKind.LIBRARY: self.library_calls, CallKind.FALLBACK: self.fallbacks}
        for step in executable.plan.steps:
            if isinstance(step, Invoke) and step.call.kind in lists:
                lists[step.call.kind].append(CallReport(step.call.origin.op, step.call.origin.line))


def _distinct(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item for item in items if item))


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
    """
    report = Report()
    settings = {"options": resolve(mode, options), "dynamic": dynamic}
    torch_private.compile_and_call(fn, Backend(observe=report._add), settings, args, kwargs)
    return report
