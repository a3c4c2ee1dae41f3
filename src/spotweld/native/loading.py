"""Loads the engine. A wheel brings it built; a plain checkout builds it on first use."""

from __future__ import annotations

import importlib.util
import os
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from spotweld.errors import BuildError
from spotweld.native import recipe
from spotweld.native.toolchain import compile_library

_BUILT = recipe.FOLDER / "_engine.abi3.so"


def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("spotweld.native._engine", path)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def _compile() -> bytes:
    headers = sysconfig.get_path("include")
    if not Path(headers, "Python.h").exists():
        raise BuildError(
            f"spotweld's engine is not built, and {headers} has no Python.h to build it with:"
            " install a wheel of spotweld, or Python's headers (python3-dev)"
        )
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-lstdc++"]
    flags = [*recipe.flags(), "-shared", "-fPIC", f"-I{headers}", f"-I{recipe.FOLDER}", *linking]
    return compile_library(recipe.SOURCE.read_text(encoding="utf-8"), flags, None)


@cache
def engine() -> Any:
    if _BUILT.exists() and recipe.source_digest().encode() in _BUILT.read_bytes():
        return _import(_BUILT)
    binary, keeps = _compile(), os.access(recipe.FOLDER, os.W_OK)
    with tempfile.TemporaryDirectory(
        prefix=".build-", dir=recipe.FOLDER if keeps else None
    ) as place:
        path = Path(place, _BUILT.name)
        path.write_bytes(binary)
        module = _import(path)
        if keeps:
            path.replace(_BUILT)
        return module
