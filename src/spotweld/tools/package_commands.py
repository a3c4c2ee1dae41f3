"""`spotweld export`, `spotweld run` and `spotweld inspect`. Only the first needs torch."""

from __future__ import annotations

import importlib
import json
import math
import re
import timeit
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from spotweld import saving
from spotweld.aot import caches
from spotweld.aot.arrays import Array
from spotweld.aot.folders import CHECKSUMS, MANIFEST, Folder
from spotweld.aot.interface import DTYPES
from spotweld.aot.loading import entry_records, load
from spotweld.aot.tensor_files import read_tensors, write_tensors
from spotweld.driver.diagnostics import wording
from spotweld.errors import ExportError

_WARM_UP_CALLS = 3
_Package = Annotated[Path, typer.Argument(help="The package's folder.")]


def export(
    models: Annotated[
        list[Path],
        typer.Argument(
            exists=True,
            dir_okay=False,
            metavar="MODEL...",
            help="A file from torch.export.save. Several become entry points, named after them.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The package. By default, MODEL.spotweld.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(help="cpu, or a GPU architecture such as sm_90.")
    ] = None,
    standalone: Annotated[
        bool, typer.Option("--standalone", help="Add a program that runs the package.")
    ] = False,
    imports: Annotated[
        list[str] | None,
        typer.Option("--import", help="A module that defines a class or an operator in MODEL."),
    ] = None,
) -> None:
    """Compile saved programs into a package that runs without Python."""
    from spotweld.aot import exporting

    names = [model.stem for model in models] if models[1:] else ["forward"]
    if len(set(names)) < len(names):
        raise ExportError("entry points are named after their files, so those names must differ")
    for name in imports or ():
        try:
            importlib.import_module(name)
        except (ImportError, ValueError, TypeError) as error:
            raise ExportError(f"cannot import {name!r} from Python's path: {error}") from None
    programs = dict(zip(names, map(_saved_program, models), strict=True))
    options = {"aot.target": target, "aot.standalone": standalone}
    path = output or models[0].with_suffix(".spotweld")
    exporting.export(programs, path=path, options={k: v for k, v in options.items() if v})
    print(wording.printable(f"wrote {path}"))


def _saved_program(model: Path) -> Any:
    from spotweld.torch_shim.exporting import load_program

    caches.register()
    try:
        return load_program(model)
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            if found := re.search(r"Deserializing ((\S+)\.\w+) in pytree is not", str(cause)):
                raise ExportError(
                    f"{model} has the class {found[1]}, which torch does not know yet: name the"
                    f" module that registers it, as in --import {found[2]}"
                ) from None
            if found := re.search(r"failed to resolve (\S+) to an operator", str(cause)):
                raise ExportError(
                    f"{model} calls {found[1]}, which torch does not know yet: name the module"
                    " that defines it, with --import"
                ) from None
            cause = cause.__cause__ or cause.__context__
        reason = str(error).partition("\n")[0]
        raise ExportError(f"{model} is not a program from torch.export.save: {reason}") from None


def run(
    package: _Package,
    inputs: Annotated[Path, typer.Argument(help="A safetensors file with each input by name.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the outputs here.")
    ] = None,
    expect: Annotated[Path | None, typer.Option(help="Compare the outputs with these.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error that --expect allows.")
    ] = None,
    benchmark: Annotated[int, typer.Option(min=0, help="Time this many calls.")] = 0,
    entry: Annotated[
        str | None, typer.Option(help="The entry point. By default, the first.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="For its random numbers.")] = None,
    weights: Annotated[Path | None, typer.Option(help="Use these weights instead.")] = None,
    cuda_graphs: Annotated[bool, typer.Option("--cuda-graphs", help="Replay CUDA graphs.")] = False,
    gpu: Annotated[int, typer.Option(min=0, max=1 << 16, help="The index of the GPU.")] = 0,
    threads: Annotated[int | None, typer.Option(min=1, max=1 << 16, help="On the CPU.")] = None,
) -> None:
    """Run a package on the tensors of a file."""
    if output:
        own = (package / name for name in (*Folder(package).files, CHECKSUMS))
        saving.check_is_none_of(output, [*filter(None, (inputs, expect, weights)), *own])
    loaded = load(package, gpu=gpu, cuda_graphs=cuda_graphs, threads=threads)
    if weights:
        loaded.replace_weights(weights)
    name = loaded.entries[0] if entry is None else entry
    model = loaded.session(seed)[name] if loaded[name].needs_session else loaded[name]
    given = read_tensors(model, inputs, model.inputs, laid_out=True)
    wanted = read_tensors(model, expect, model.outputs, laid_out=False) if expect else []
    results = dict(zip((record["name"] for record in model.outputs), model.run(given), strict=True))
    all_match = True
    for at, (name, result) in enumerate(results.items()):
        print(wording.printable(f"{name}: {result.dtype} {result.shape}"))
        if wanted:
            error = _relative_error(result, wanted[at])
            usual = 3e-2 if DTYPES[result.dtype][0] < 4 else 1e-3
            allowed = usual if tolerance is None else tolerance
            print(f"  relative error {error:.3g}: {'matches' if error <= allowed else 'DIFFERS'}")
            all_match &= error <= allowed
    if output:
        write_tensors(output, results)
    if benchmark:
        timer = timeit.Timer(lambda: model.run(given))
        timer.timeit(_WARM_UP_CALLS)
        seconds = timer.timeit(benchmark) / benchmark
        print(f"{seconds * 1e6:.1f} us a call, over {benchmark} calls")
    raise typer.Exit(not all_match)


def inspect(
    package: _Package,
    weights: Annotated[
        bool, typer.Option("--weights", help="List the weights and the state.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
) -> None:
    """Check a package's files and describe it, without running any of its code."""
    folder = Folder(package)
    for name in folder.files:
        folder.check(name)
    if as_json:
        print(json.dumps(folder.manifest, indent=2))
        return
    size = wording.memory(sum(size for _, size in folder.files.values()))
    with folder.reading(MANIFEST):
        summary = [*_summary(folder), ("size", size)]
        entries = entry_records(folder.manifest)
        groups = [
            (f"{role} of {name}" if len(entries) > 1 else role, entry[f"{role}s"])
            for name, entry in entries.items()
            for role in ("input", "output")
        ]
        if weights:
            groups += [("state", _state_of(folder)), ("weight", folder.manifest["weights"])]
        tensors = [
            [role, str(record["name"]), str(record["dtype"]), _shape_text(record)]
            for role, records in groups
            for record in records
        ]
    wording.print_table(["", ""], summary)
    print()
    wording.print_table(["", "Name", "Type", "Shape"], tensors)


def _relative_error(got: Array, wanted: Array) -> float:
    """The norm of the difference over that of `wanted`. Integers and bytes must be equal."""
    import numpy as np

    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return math.inf
    if "float" not in got.dtype or "float8" in got.dtype:
        return 0 if got.tobytes() == wanted.tobytes() else math.inf
    x, y = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
    with np.errstate(all="ignore"):
        error = np.linalg.norm(x[differs] - y[differs]) / np.linalg.norm(y[np.isfinite(y)])
    return float(error) if differs.any() else 0


def _summary(folder: Folder) -> Iterator[tuple[str, str]]:
    manifest, target = folder.manifest, folder.manifest["target"]
    device = (
        f"sm_{target['arch']}" if "arch" in target else " ".join(["cpu", *target["instructions"]])
    )
    libraries = [manifest["blas"] or name for name in manifest["libraries"]]
    yield "format", str(manifest["format"])
    yield "target", f"{device}, on {target['host']} Linux"
    yield "libraries", ", ".join(libraries) or "none"
    yield "kernels", str(sum(name.startswith("kernels/") for name in folder.files))
    yield "weights", str(len(manifest["weights"]))
    if state := _state_of(folder):
        size = sum(math.prod(record["shape"]) * DTYPES[record["dtype"]][0] for record in state)
        yield "state", f"{len(state)} tensors, {wording.memory(size)} in each session"
    yield "files", f"{len(folder.files)}, all intact"


def _state_of(folder: Folder) -> list[Any]:
    return folder.manifest.get("state", [])


def _shape_text(record: Mapping[str, Any]) -> str:
    """Such as `(1..8, 128)`."""
    ends = zip(record["smallest"], record["largest"], strict=True)
    sizes = (
        str(low) if low == high else f"{low}..{'' if high < 0 else high}" for low, high in ends
    )
    order = "" if record["order"] == sorted(record["order"]) else f" in the order {record['order']}"
    return f"({', '.join(sizes)}){order}"
