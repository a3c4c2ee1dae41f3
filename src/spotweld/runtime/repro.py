"""Writes the script that reproduces a fault in one kernel. Scripts for graphs share its parts."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from spotweld.errors import BuildError, InternalError, SpotweldError
from spotweld.ir.plan import Launch, Plan
from spotweld.options import Options
from spotweld.runtime.stored_plans import dump_plan

_KERNEL = '''"""Generates and builds one kernel, with the version of spotweld that wrote this."""

from pathlib import Path

import torch

from spotweld.options import resolve
from spotweld.runtime.devices import target_for
from spotweld.runtime.launcher import Launcher
from spotweld.runtime.stored_plans import load_plan

(launch,) = load_plan(Path(__file__).with_name("kernel.pickle").read_bytes()).steps
options = resolve(None, {options!r})
launcher = Launcher(launch, target_for(torch.device(launch.device), options), options)
sizes = dict(zip(launcher.symbols, {sizes!r}))
launcher.target.specialize(launcher.kernels, sizes, {residues!r}).load()
'''
# A script repeats the compile and nothing else. Functions have already done their work.
_LEFT_OUT = ("compile.", "trace.", "debug.", "cache.dir", "rewrite.passes", "rewrite.freeze")


def script_options(options: Options) -> dict[str, Any]:
    chosen = options.chosen().items()
    return {k: v for k, v in chosen if not k.startswith(_LEFT_OUT) and not k.endswith("passes")}


def new_folder(options: Options) -> Path:
    parent = options.trace.folder if options.trace.dir else None
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="spotweld-repro-", dir=parent))


def kernel_error(
    launch: Launch,
    sizes: Sequence[int],
    residues: Sequence[Sequence[int]],
    options: Options,
    error: Exception,
) -> SpotweldError:
    """What to raise for a fault of ours in a variant, which is made when a call first needs it."""

    def write() -> Path:
        folder = new_folder(options)
        (folder / "kernel.pickle").write_bytes(dump_plan(Plan(0, (), (launch,), ())) or b"")
        text = _KERNEL.format(options=script_options(options), sizes=list(sizes), residues=residues)
        (folder / "repro.py").write_text(text, "utf-8")
        return folder / "repro.py"

    message, script = account(error, write)
    return BuildError(message) if isinstance(error, BuildError) else InternalError(message, script)


def account(error: Exception, write: Callable[[], Path]) -> tuple[str, Path | None]:
    try:
        script = write()
        advice = f"{script} reproduces it"
    except Exception as obstacle:  # the first error is the one that matters
        script, advice = None, f"no script could be written for it: {obstacle}"
    problem = f"{type(error).__name__}: {error}"
    return f"a fault in spotweld stopped the compile; {advice}\n{problem}", script
