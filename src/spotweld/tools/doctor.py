"""Checks that this machine can compile and run kernels."""

from __future__ import annotations

import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Literal

from spotweld import platforms
from spotweld.errors import BuildError, SpotweldError
from spotweld.options import resolve, sources

_TORCH_RANGE = (2, 11), (2, 14)


@dataclass(frozen=True)
class Finding:
    subject: str
    state: Literal["ok", "absent", "broken"]
    detail: str


class _Absent(Exception):
    """Something optional is not there."""


def version() -> str:
    try:
        return metadata.version("spotweld")
    except metadata.PackageNotFoundError:
        return "not installed"


def _system() -> str:
    platforms.check_system()
    return f"{platform.system()} on {platform.machine()}"


def _torch() -> str:
    import torch

    low, high = _TORCH_RANGE
    if not low <= tuple(map(int, torch.__version__.split(".")[:2])) <= high:
        raise SpotweldError(
            f"{torch.__version__}, outside {low[0]}.{low[1]} to {high[0]}.{high[1]}"
        )
    if "spotweld" not in torch.compiler.list_backends():
        raise SpotweldError("torch.compile does not know the backend: install spotweld with pip")
    return str(torch.__version__)


def _settings() -> str:
    places = dict.fromkeys(setting.where for setting in sources.settings_for().values())
    return ", ".join(places) or "the defaults"


def _cache() -> str:
    from spotweld.cache.disk import cache_folder

    options = resolve(None, None).cache
    if not options.enabled:
        raise _Absent("cache.enabled is False")
    folder = cache_folder(options)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    return str(folder)


def _compiler() -> str:
    from spotweld.native.toolchain import find_compiler

    return " ".join(find_compiler(resolve(None, None).build.cxx))


def _nvrtc() -> str:
    import torch

    from spotweld.targets.cuda import nvrtc

    try:
        return nvrtc.version()
    except BuildError as error:
        if torch.cuda.is_available() and not torch.version.hip:
            raise
        raise _Absent(str(error)) from None


def _kernel(device: str) -> str:
    import torch

    from spotweld.driver.regions import compile

    if device == "cuda":
        platforms.check_gpu()
    if device == "cuda" and not torch.cuda.is_available():
        raise _Absent(
            "torch sees no GPU" if torch.version.cuda else "this torch is built without CUDA"
        )
    start, x = time.perf_counter(), torch.randn(64, 300, device=device)
    fresh = {"cache.enabled": False, "cache.tuning": "off", "compile.region": "model"}
    compiled = compile(lambda x: x.sin().softmax(1), enabled=True, fullgraph=True, options=fresh)
    with sources.separate_scope():
        torch.testing.assert_close(compiled(x), x.sin().softmax(1))
    name = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    return f"{name}: compiled in {time.perf_counter() - start:.1f} s, and agrees with eager"


def findings() -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "spotweld": version,
        "Python": platform.python_version,
        "system": _system,
        "torch": _torch,
        "settings": _settings,
        "cache": _cache,
        "C++ compiler": _compiler,
        "NVRTC": _nvrtc,
        "CPU kernel": partial(_kernel, "cpu"),
        "GPU kernel": partial(_kernel, "cuda"),
    }
    for subject, check in checks.items():
        try:
            yield Finding(subject, "ok", check())
        except _Absent as reason:
            yield Finding(subject, "absent", str(reason))
        except Exception as error:  # one broken thing must not hide the others
            cause = getattr(error, "inner_exception", error)
            yield Finding(subject, "broken", str(cause).strip() or type(cause).__name__)
            if check is _system:  # the others would only repeat it
                return
