"""`spotweld export`, `spotweld run` and `spotweld inspect`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from spotweld import saving
from spotweld.tools import wording

_Package = Annotated[Path, typer.Argument(help="The package's folder.")]


def export(
    model: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A file from torch.export.save.")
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
) -> None:
    """Compile a saved program into a package that runs without Python."""
    from spotweld.aot.commands import export_file

    options = {"aot.target": target, "aot.standalone": standalone}
    path = output or model.with_suffix(".spotweld")
    export_file(model, path, {name: value for name, value in options.items() if value})
    print(wording.printable(f"wrote {path}"))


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
    weights: Annotated[Path | None, typer.Option(help="Use these weights instead.")] = None,
    cuda_graphs: Annotated[bool, typer.Option("--cuda-graphs", help="Replay CUDA graphs.")] = False,
    gpu: Annotated[int, typer.Option(min=0, max=1 << 16, help="The index of the GPU.")] = 0,
    threads: Annotated[int | None, typer.Option(min=1, max=1 << 16, help="On the CPU.")] = None,
) -> None:
    """Run a package on the tensors of a file."""
    from spotweld.aot import commands
    from spotweld.aot.folders import CHECKSUMS, Folder
    from spotweld.aot.loading import load

    if output:
        own = (package / name for name in (*Folder(package).files, CHECKSUMS))
        saving.check_is_none_of(output, [*filter(None, (inputs, expect, weights)), *own])
    model = load(package, gpu=gpu, cuda_graphs=cuda_graphs, threads=threads)
    if weights:
        model.replace_weights(weights)
    given = commands.read_tensors(model, inputs, model.inputs, laid_out=True)
    wanted = commands.read_tensors(model, expect, model.outputs, laid_out=False) if expect else []
    results = dict(zip((record["name"] for record in model.outputs), model.run(given), strict=True))
    all_match = True
    for at, (name, result) in enumerate(results.items()):
        print(wording.printable(f"{name}: {result.dtype} {result.shape}"))
        if wanted:
            error = commands.relative_error(result, wanted[at])
            allowed = commands.usual_tolerance(result.dtype) if tolerance is None else tolerance
            print(f"  relative error {error:.3g}: {'matches' if error <= allowed else 'DIFFERS'}")
            all_match &= error <= allowed
    if output:
        commands.write_tensors(output, results)
    if benchmark:
        seconds = commands.seconds_a_call(model, given, benchmark)
        print(f"{seconds * 1e6:.1f} us a call, over {benchmark} calls")
    raise typer.Exit(not all_match)


def inspect(
    package: _Package,
    weights: Annotated[bool, typer.Option("--weights", help="List the weights too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
) -> None:
    """Check a package's files and describe it, without running any of its code."""
    from spotweld.aot import commands
    from spotweld.aot.folders import MANIFEST

    folder = commands.checked(package)
    if as_json:
        print(json.dumps(folder.manifest, indent=2))
        return
    size = wording.memory(sum(size for _, size in folder.files.values()))
    with folder.reading(MANIFEST):
        summary: list[Any] = [*map(list, commands.summary(folder)), ["size", size]]
        tensors: list[Any] = [
            [role, str(record["name"]), str(record["dtype"]), commands.shape_text(record)]
            for role in ("input", "output", *["weight"] * weights)
            for record in folder.manifest[f"{role}s"]
        ]
    wording.print_table(["", ""], summary)
    print()
    wording.print_table(["", "Name", "Type", "Shape"], tensors)
