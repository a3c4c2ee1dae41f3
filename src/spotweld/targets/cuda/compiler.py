"""Builds a kernel's text for a GPU, as the `build.*` options ask."""

from __future__ import annotations

import re
import sys
import uuid
from collections.abc import Sequence

from spotweld.errors import BuildError
from spotweld.options import Options
from spotweld.targets.cuda import nvrtc
from spotweld.targets.cuda.arch import nearest_arch, needs_ptx
from spotweld.targets.debugging import keep, located

_DEBUG_FLAGS = {"off": [], "lines": ["--generate-line-info"], "full": ["--device-debug"]}
_THIS_PROCESS = uuid.uuid4().hex


def entry_name(binary: bytes) -> bytes:
    """The name of the kernel in a cubin, or in PTX."""
    found = re.search(rb"(?:\.text\.|\.entry )(spotweld_\w+)", binary)
    return found[1] if found else b"spotweld_kernel"


class Compiler:
    def __init__(self, gpu_arch: int, options: Options) -> None:
        self.build, self.trace = options.build, options.trace
        wanted, known = self.build.arch or gpu_arch, nvrtc.known_archs()
        if wanted > gpu_arch:
            raise BuildError(f"build.arch is {wanted}, which this sm_{gpu_arch} GPU cannot run")
        if wanted not in (gpu_arch, *known):
            raise BuildError(f"build.arch is {wanted}, which {nvrtc.version()} does not know")
        self.arch = nearest_arch(wanted, known)
        self.flags = nvrtc.flags_for(self.arch) + _DEBUG_FLAGS[self.build.debug_info]
        self.is_virtual = needs_ptx(self.arch, gpu_arch)

    def _text(self, source: str) -> str:
        text = nvrtc.prelude() + source
        return text if self.build.debug_info == "off" else located(text, ".cu", self.trace)

    def build_key(self, source: str) -> Sequence[str]:
        key = [nvrtc.version(), *self.flags, "ptx" if self.is_virtual else "", self._text(source)]
        # Only a real build has a report.
        return [*key, _THIS_PROCESS] if self.build.ptxas_info else key

    def compile(self, source: str) -> bytes:
        flags = [*self.flags, "--ptxas-options=-v"] if self.build.ptxas_info else self.flags
        binary, ptx, log = nvrtc.compile_program(self._text(source), flags)
        if self.build.ptxas_info:
            path = keep(ptx.decode().rstrip("\0"), ".ptx", self.trace)
            usage = "; ".join(re.findall(r"\d+ bytes stack frame.*|Used \d+ registers.*", log))
            sys.stderr.write(f"spotweld: {entry_name(binary).decode()}: {usage}; PTX in {path}\n")
        return ptx if self.is_virtual else binary
