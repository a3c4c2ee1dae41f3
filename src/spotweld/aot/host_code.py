"""What a package holds besides its model: the library, its header, a program, and a BLAS."""

from __future__ import annotations

import platform
import shutil
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

from spotweld.aot import folders
from spotweld.cache.building import CachingBuilder
from spotweld.errors import ExportError
from spotweld.native.toolchain import compile_library
from spotweld.options import Options
from spotweld.targets.interface import Build

_HOST = Path(__file__).parent / "host"
_ROOT = _HOST.parents[1]
_INCLUDED = ("aot/host", "native", "targets", "targets/cpu")
_FLAGS = ["-std=c++17", "-O1", "-g0", "-s", "-w", "-pthread", "-fvisibility=hidden"]
_LINKED = ["-Wl,--no-as-needed", "-lstdc++", "-lm", "-ldl"]


def _build(name: str, flags: list[str], options: Options, places: list[str]) -> Build:
    source = (_HOST / name).read_text(encoding="utf-8")
    headers = [
        p.read_text(encoding="utf-8") for d in _INCLUDED for p in sorted((_ROOT / d).glob("*.h"))
    ]
    flags, compiler = [*_FLAGS, *flags, *_LINKED], options.build.cxx
    key = [platform.machine(), *platform.libc_ver(), compiler or "", *flags, source, *headers]
    places = [f"-I{_HOST}", f"-I{_ROOT / 'native'}", f"-I{_ROOT}", *places]
    return CachingBuilder(options)(key, partial(compile_library, source, places + flags, compiler))


def start_building(options: Options) -> Build:
    """The library is the same for every model, so it is built once and then cached."""
    if sys.platform != "linux":
        raise ExportError("packages are for Linux, and must be exported there")
    return _build(
        "interface.cpp", ["-shared", "-fPIC", f"-Wl,-soname,{folders.LIBRARY}"], options, []
    )


def write(folder: Path, library: Build, options: Options) -> None:
    (folder / folders.LIBRARY).write_bytes(library.result())
    shutil.copyfile(_HOST / folders.HEADER, folder / folders.HEADER)
    if options.aot.standalone:
        flags = ["-Wl,--no-as-needed", "-lspotweld_model", "-Wl,-rpath,$ORIGIN"]
        program = _build("standalone.cpp", flags, options, [f"-L{folder}"])
        (folder / folders.PROGRAM).write_bytes(program.result())
        (folder / folders.PROGRAM).chmod(0o755)


def bundle_blas(folder: Path) -> str:
    """Copies the OpenBLAS of NumPy's wheel, with what it needs. Gives its name, or none."""
    files = [Path(str(file.locate())) for file in metadata.files("numpy") or ()]
    libraries = [file for file in files if file.parent.name == "numpy.libs"]
    blas = next((file for file in libraries if "openblas" in file.name), None)
    if blas is None:  # this NumPy uses the system's, and so will the package
        return ""
    licences = [f for f in files if f.name == "LICENSE.txt" and ".dist-info" in str(f.parent)]
    (folder / "blas").mkdir()
    for file in (*libraries, *sorted(licences, key=lambda f: len(f.parts))[:1]):
        shutil.copyfile(file, folder / "blas" / file.name)
    return f"blas/{blas.name}"
