"""What `verify` found."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from spotweld.driver.diagnostics import wording
from spotweld.tools.verification.comparing import SEVERITY, Verdict


@dataclass(frozen=True)
class Check:
    """Of one kernel or GEMM, or of a whole graph. The worst of all calls counts."""

    graph: str
    name: str
    number: int | None  # a kernel's, as in `explain`
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    verdict: Verdict
    detail: str
    # Root mean squares of the distance from float64, relative to the values' size. With no
    # wider reference, the first is the distance from eager, and the second is NaN.
    error: float
    eager_error: float

    @property
    def title(self) -> str:
        return self.name if self.number is None else f"kernel {self.number}, {self.name}"

    def __str__(self) -> str:
        text = f"{self.title}, in {self.graph}: {self.verdict}"
        if math.isnan(self.eager_error):
            text += f" (off eager by {self.error:.1e}, with no wider reference)"
        elif self.error:
            text += f" (off float64 by {self.error:.1e}, eager by {self.eager_error:.1e})"
        return f"{text}: {self.detail}" if self.detail else text


@dataclass
class Verification:
    """True if nothing is wrong."""

    steps: list[Check] = field(default_factory=list)  # in the order in which they ran
    graphs: list[Check] = field(default_factory=list)
    first_wrong: Check | None = None
    script: Path | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def kernels(self) -> list[Check]:
        return [check for check in self.steps if check.number is not None]

    @property
    def ok(self) -> bool:
        return self.first_wrong is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        checks = self.steps + self.graphs
        counts = Counter(check.verdict for check in checks)
        tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in SEVERITY if counts[verdict])
        if wrong := self.first_wrong:
            lines = [f"wrong: {wrong.title}, in {wrong.graph}", f"  {wrong.detail}"]
            lines += [
                f"  {line}  {wording.source_of(line)}".rstrip()
                for line in sorted(wrong.lines, key=wording.split_line)
            ]
        else:
            lines = [
                "ok: " + ("differences are rounding" if counts["rounding"] else "no difference")
            ]
        lines += [f"{self.script} reproduces it"] if self.script else []
        lines += [*self.notes, f"{wording.counted(len(checks), 'check')}: {tally}"]
        lines += [f"  {check}" for check in checks if check.verdict != "equal"]
        return wording.printable("\n".join(lines))
