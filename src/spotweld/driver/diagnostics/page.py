"""A Report as one HTML page. Jinja escapes every value, so users' names stay text."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

import jinja2

from spotweld.driver.diagnostics import wording
from spotweld.driver.diagnostics.describing import GraphReport, StepReport

_ROW, _LANE, _LANES = 34, 9, 9  # the diagram's pixels for a step and for a lane, and its lanes
_CONTEXT = 2  # lines shown around one that a step comes from


@dataclass(frozen=True)
class _Listing:
    path: str
    lines: list[tuple[int, str, bool]]  # a number, or 0 for a gap; its text; whether it is ours


def _listings(step: StepReport) -> Iterator[_Listing]:
    files: dict[str, set[int]] = defaultdict(set)
    for path, number in (wording.split_line(op.line) for op in step.ops if op.line):
        files[path].add(number)
    for path, numbers in files.items():
        near = {n + offset for n in numbers for offset in range(-_CONTEXT, _CONTEXT + 1)}
        lines: list[tuple[int, str, bool]] = []
        for number in sorted(n for n in near if n in numbers or linecache.getline(path, n)):
            if lines and lines[-1][0] != number - 1:
                lines.append((0, "", False))
            lines.append((number, linecache.getline(path, number).rstrip(), number in numbers))
        yield _Listing(path, lines)


def _edges(graph: GraphReport) -> Iterator[tuple[str, str]]:
    """A kind and an SVG path for each edge. All uses of one result share a lane."""
    users: dict[int, list[int]] = defaultdict(list)
    for at, step in enumerate(graph.steps):
        for earlier in step.after:
            users[earlier].append(at)
    right, busy_until = _LANE * (_LANES + 1), [0] * _LANES
    for source, targets in sorted(users.items()):
        kind, top = graph.steps[source].kind, (source + 0.5) * _ROW
        if source + 1 in targets:
            yield kind, f"M{right} {top}v{_ROW}"
        if far := [target for target in targets if target > source + 1]:
            lane = min(range(_LANES), key=lambda lane: max(busy_until[lane], source))
            busy_until[lane], reach = far[-1], _LANE * (lane + 1) - 7
            for target in far:
                height = (target - source) * _ROW - 14
                yield kind, f"M{right} {top}h{-reach}q-7 0-7 7v{height}q0 7 7 7h{reach}"


def as_html(report: object, graphs: list[GraphReport]) -> str:
    # Layers repeat, and so do their panels.
    panels: dict[object, tuple[int, StepReport]] = {}

    def panel(step: StepReport) -> str:
        key = step.kind, step.ops, step.results, step.kernel
        return f"step{panels.setdefault(key, (len(panels), step))[0]}"

    steps = [step for graph in graphs for step in graph.steps]
    for step in steps:
        panel(step)
    kernels = [step for step in steps if step.kernel]
    first = max(
        kernels, key=lambda s: (s.seconds or 0, len(s.ops)), default=next(iter(steps), None)
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        report=report,
        wording=wording,
        panel=panel,
        panels=[step for _, step in panels.values()],
        first=first and panel(first),
        listings=_listings,
        edges=_edges,
        row=_ROW,
        gutter=_LANE * (_LANES + 1),
    )
    return wording.printable(page)
