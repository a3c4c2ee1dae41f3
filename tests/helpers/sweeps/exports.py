"""Exports a random program for the CPU, and compares the package's calls with eager's."""

import contextlib
import tempfile
from pathlib import Path

from programs import generate
from torch.export import Dim

import spotweld
from spotweld import ExportError, InputError
from sweeps import fuzz


def _arguments(program):
    args = tuple(program.calls[0].values())
    shapes = [
        [Dim.AUTO if size > 1 and name in "abcw" else Dim.STATIC for size in x.shape]
        for name, x in program.calls[0].items()
    ]
    return args, {"dynamic_shapes": shapes} if program.dynamic else {}


def _through_package(program):
    args, settings = _arguments(program)
    with tempfile.TemporaryDirectory() as folder:
        path = spotweld.export(program.function(), args, Path(folder, "package"), **settings)
        package, example = spotweld.load(path), [x.shape for x in args]

        def call(*given):
            try:
                return package(*given)
            except InputError:
                if [x.shape for x in given] == example:
                    raise
                # Tracing may have fixed a size, and then another one is rightly refused.
                return program.function()(*given)

        return program.differences(call)


def problems(program):
    """An ExportError is passed on, for it is an answer that the manual allows."""
    try:
        return _through_package(program)
    except ExportError:
        raise
    except Exception as error:
        return [f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"]


def check(seed, platform):
    assert platform.name == "cpu", "packages are fuzzed on the CPU only"
    # A package's inputs have no gaps, and whether `contiguous` copies depends on that.
    program = fuzz.with_arguments(
        generate(seed, "cpu", seed % 2 == 0), lambda x: x.detach().clone()
    )
    try:
        if not (found := problems(program)):
            return {"agree": 1, "failures": []}
    except ExportError as refusal:
        return {"agree": 0, "failures": [], "excluded": [str(refusal)[:200]]}
    if theirs := fuzz.problems(program, "aot_eager"):
        return {"agree": 0, "failures": [], "excluded": [theirs[0][:200]]}

    def fails(candidate):
        with contextlib.suppress(ExportError):
            return problems(candidate)
        return []

    program = fuzz.shrink(program, fails)
    return {"agree": 0, "failures": ["\n".join([*(fails(program) or found)[:3], str(program)])]}
