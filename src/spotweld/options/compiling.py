"""Options for what is compiled, with which tools, and what the compiler tells."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from spotweld.options.definition import Group, option

Artifact = Literal["fx", "graph", "fusion", "plan", "code", "page", "script"]
ARTIFACTS: tuple[Artifact, ...] = get_args(Artifact)
TRACE_FOLDER = "spotweld_trace"


@dataclass(frozen=True)
class CompileOptions(Group):
    affects_code = False

    fallback: bool = option(
        True,
        "Operations that we do not generate run through ATen. If `False`, they raise "
        "`spotweld.FallbackError`, with the operation and your line",
        affects_code=True,
    )
    enabled: bool = option(True, "If `False`, everything runs eagerly")
    region: Literal["model", "blocks"] = option(
        "model",
        'What [`spotweld.compile`](compile.md) compiles: the whole `"model"`, or its repeated '
        '`"blocks"`',
    )
    blocks: tuple[str, ...] = option(
        (), "The blocks' class names. If there are none, they are found"
    )
    methods: tuple[str, ...] = option(
        (), "Further methods or submodules to compile, by dotted name"
    )
    dynamic_methods: bool = option(
        False, "Give those symbolic sizes, whatever `compile.dynamic` says"
    )
    fullgraph: bool = option(False, "A graph break is an error")
    dynamic: bool | None = option(
        None, "Symbolic sizes: always, never or, with `None`, once a size has changed"
    )
    recompile_limit: int | None = option(
        None,
        "How often one function may be traced before it runs eagerly. `None` is torch's limit, "
        "for each block",
        low=1,
    )
    data_dependent: bool | None = option(
        None,
        "Trace through `.item()`, `nonzero` and the like, with no graph break. `None` leaves it "
        "to torch's settings",
    )


@dataclass(frozen=True)
class BuildOptions(Group):
    jobs: int | None = option(
        None, "Parallel builds. `None` is the number of cores, up to 32", low=1, affects_code=False
    )
    cxx: str | None = option(None, "The [C++ compiler](cpu.md#compilers) of CPU kernels")
    opt_level: Literal[0, 1, 2, 3] = option(2, "Its level of optimization")
    arch: int | None = option(
        None,
        "The GPU architecture to build for, such as `80`. `None` is the GPU's own, or the "
        "nearest that NVRTC knows. One of an earlier generation runs through PTX",
        low=80,
    )
    debug_info: Literal["off", "lines", "full"] = option(
        "off",
        '`"lines"` adds line tables for profilers, and `"full"` builds unoptimized code for '
        'debuggers. Unless `"off"`, the text is kept in `sources` under `trace.dir`, or else '
        "under `spotweld_trace`",
    )
    ptxas_info: bool = option(
        False, "Print each GPU kernel's registers and spills, and keep its PTX in the same place"
    )


@dataclass(frozen=True)
class TraceOptions(Group):
    affects_code = False

    dir: str | None = option(
        None, "Write [each graph's stages](debugging.md#dumps) under this folder"
    )
    artifacts: tuple[Artifact, ...] = option((), "Which of them. If there are none, all")
    log: Literal["quiet", "progress", "info", "debug"] = option(
        "progress",
        '`"quiet"`; `"progress"` of long compiles, in a terminal; `"info"` adds a line for each '
        'graph, with its time by phase; `"debug"` adds its kernels and refusals to fuse',
    )

    profile: Literal["off", "marks", "kernels"] = option(
        "off",
        '`"off"`; `"marks"` names each step in torch\'s profiler and in NVTX; `"kernels"` prints '
        "each step's time and GB/s, on every call",
    )

    @property
    def folder(self) -> Path:
        return Path(self.dir or TRACE_FOLDER).expanduser().absolute()


@dataclass(frozen=True)
class DebugOptions(Group):
    affects_code = False

    nan: Literal["inf"] | bool = option(
        False,
        '[Stop](debugging.md#checks) at the first step that makes a NaN or, with `"inf"`, an '
        "infinity too",
    )
    sync: bool = option(False, "Wait for the GPU around each step, and name the step that fails")
    checks: bool = option(
        False, "Before each kernel, check the types, sizes, strides and storages of what it reads"
    )
