"""The `spotweld` command. Each command imports what it needs, so that the quick ones stay quick."""

from __future__ import annotations

import io
import json
import os
import re
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from spotweld import platforms, saving
from spotweld.cache import disk
from spotweld.driver.diagnostics import wording
from spotweld.driver.diagnostics.wording import print_table
from spotweld.errors import OptionError, SpotweldError
from spotweld.options import resolve, sources
from spotweld.options.record import DEFINITIONS, GROUPS, advice

app = typer.Typer(
    help="A tensor fusion compiler for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def doctor() -> None:
    """Check that this machine can compile and run kernels."""
    from spotweld.tools.doctor import findings

    found, colours = list(findings()), {"ok": "green", "absent": "yellow", "broken": "red"}
    print_table([""] * 3, [[f.subject, Text(f.state, colours[f.state]), f.detail] for f in found])
    raise typer.Exit(any(finding.state == "broken" for finding in found))


@app.command()
def config(
    name: Annotated[str, typer.Argument(help="An option or a group. All, if there is none.")] = "",
    changed: Annotated[bool, typer.Option("--changed", help="Leave out the defaults.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each option's value, and where it comes from."""
    names = [known for known in DEFINITIONS if name in ("", known, known.partition(".")[0])]
    if not names:
        raise OptionError(f"unknown option {name!r}{advice(name, [*DEFINITIONS, *GROUPS])}")
    settings, values = sources.settings_for(), resolve(None, None).as_dict()
    rows = {
        known: {
            "value": values[known],
            "source": settings[known].where if known in settings else "default",
        }
        for known in names
        if known in settings or not changed
    }
    if as_json:
        print(json.dumps(rows, indent=2, default=repr))
    else:
        cells = ([known, repr(row["value"]), row["source"]] for known, row in rows.items())
        print_table(["Option", "Value", "Source"], cells)


@app.command(context_settings={"ignore_unknown_options": True})
def explain(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python script.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(help="The script's own. Put -- before any that are ours too."),
    ] = None,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Save the page here.")] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each kernel, and eager.")
    ] = False,
) -> None:
    """Run a script, and report on all that spotweld compiled for it."""
    from spotweld.tools.explain import explaining

    if html:
        named = (Path(part) for word in arguments or [] for part in (word, word.partition("=")[2]))
        saving.check_is_none_of(html, [script, *named])
    with explaining(script.name, profile) as report:
        status = _run(script, arguments or [])
    if report.graphs:
        Console(soft_wrap=True).print(report)
    elif not status:
        raise SpotweldError(
            f'{script} compiled nothing: use spotweld.compile or torch.compile(backend="spotweld")'
        )
    if html:
        print(wording.printable(f"saved {report.save(html)}"))
    raise typer.Exit(status)


def _run(script: Path, arguments: list[str]) -> int:
    """As `python script` would, and with its exit status."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as end:
        if end.code is None or isinstance(end.code, int):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    return 0


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def launch(
    program: Annotated[
        list[str], typer.Argument(help="SCRIPT.py or -m MODULE, and then its own arguments.")
    ],
) -> None:
    """Run a Python program and its children with spotweld in place of Inductor."""
    if program[0].startswith("-") and program[0] != "-m":
        raise SpotweldError(f"launch takes a script or -m MODULE, not {program[0]}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise SpotweldError("launch works through sitecustomize, which -E, -I and -S switch off")
    resolve(None, None)  # a bad setting should stop the program now, and not at its first graph
    # Python's own flags, as torchrun's -u, without the -m that started us.
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and re.fullmatch(r"-[^WX]*m", flags[-1]):
        flags[-1:] = [flags[-1][:-1]] * (flags[-1] != "-m")
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.execv(sys.executable, [sys.executable, *flags, *program])


cache_app = typer.Typer(help="Look at the cache on disk, or empty it.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")


@cache_app.command()
def info() -> None:
    """Show where the cache is, and what it holds."""
    options = resolve(None, None).cache
    folder = disk.cache_folder(options)
    state = f"at most {options.max_mb} MiB" if options.enabled else "not in use"
    print(wording.printable(f"{folder} ({state})"))
    rows = []
    for kind in (*disk.REBUILDABLE, "tuning"):
        sizes = [size for _, size, _ in disk.entries(folder, [kind])]
        rows.append([kind, str(len(sizes)), wording.memory(sum(sizes))])
    print_table(["Kind", "Files", "Size"], rows)


@cache_app.command()
def prune(
    max_mb: Annotated[int | None, typer.Option(min=0, help="In place of cache.max_mb.")] = None,
) -> None:
    """Remove the least recently used kernels and graphs, down to the limit."""
    options = resolve(None, None).cache
    limit = options.max_mb if max_mb is None else max_mb
    print(f"freed {wording.memory(disk.prune(disk.cache_folder(options), limit << 20))}")


@cache_app.command()
def clear(
    tuning: Annotated[bool, typer.Option("--tuning", help="Remove tuning records too.")] = False,
) -> None:
    """Remove all kernels and graphs."""
    folder = disk.cache_folder(resolve(None, None).cache)
    doomed = disk.entries(folder, [*disk.REBUILDABLE, *["tuning"] * tuning])
    for _, _, path in doomed:
        path.unlink(missing_ok=True)
    kept = len(disk.entries(folder, ["tuning"]))
    hint = (
        f"; kept {wording.counted(kept, 'tuning record')}, which --tuning removes" if kept else ""
    )
    print(f"freed {wording.memory(sum(size for _, size, _ in doomed))}{hint}")


if sys.platform != "win32":  # where this import fails, and `doctor` must still run
    from spotweld.tools import package_commands

    for command in (package_commands.export, package_commands.run, package_commands.inspect):
        app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of a user's names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if sys.argv[1:2] != ["doctor"]:
            platforms.check_system()
        app(prog_name="spotweld")
    except (SpotweldError, OSError) as error:
        sys.exit(wording.printable(f"spotweld: {error}"))
