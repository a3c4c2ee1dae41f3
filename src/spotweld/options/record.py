"""Every setting, in one frozen record."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from spotweld.errors import OptionError
from spotweld.options.aot import AotOptions
from spotweld.options.comm import CommOptions
from spotweld.options.compiling import BuildOptions, CompileOptions, DebugOptions, TraceOptions
from spotweld.options.definition import Definition, definitions_of
from spotweld.options.kernels import CpuOptions, FusionOptions, NumericsOptions, TuneOptions
from spotweld.options.rewriting import ROUNDING_REWRITES, RewriteOptions
from spotweld.options.running import CacheOptions, CudaGraphsOptions, MemoryOptions, StreamsOptions


@dataclass(frozen=True)
class Options:
    """spotweld's settings, by group. docs/options.md describes each."""

    compile: CompileOptions = CompileOptions()
    cache: CacheOptions = CacheOptions()
    tune: TuneOptions = TuneOptions()
    fusion: FusionOptions = FusionOptions()
    numerics: NumericsOptions = NumericsOptions()
    build: BuildOptions = BuildOptions()
    cpu: CpuOptions = CpuOptions()
    rewrite: RewriteOptions = RewriteOptions()
    memory: MemoryOptions = MemoryOptions()
    cudagraphs: CudaGraphsOptions = CudaGraphsOptions()
    streams: StreamsOptions = StreamsOptions()
    comm: CommOptions = CommOptions()
    aot: AotOptions = AotOptions()
    trace: TraceOptions = TraceOptions()
    debug: DebugOptions = DebugOptions()

    _named: ClassVar[frozenset[str]] = frozenset()  # `updated` sets it on its result

    def __post_init__(self) -> None:
        for name, kind in GROUPS.items():
            if not isinstance(group := getattr(self, name), kind):
                raise OptionError(
                    f"{name} must be a {kind.__name__}, not {group!r}; `updated` takes dotted names"
                )

    def updated(self, settings: Mapping[str, Any]) -> Options:
        """A copy with settings such as `{"compile.fallback": False}` applied."""
        changes: dict[str, dict[str, Any]] = {}
        for name, value in settings.items():
            if name not in DEFINITIONS:
                raise OptionError(f"unknown option {name!r}{advice(name, DEFINITIONS)}")
            group, _, option = name.partition(".")
            changes.setdefault(group, {})[option] = value
        copy = replace(self, **{g: replace(getattr(self, g), **new) for g, new in changes.items()})
        object.__setattr__(copy, "_named", frozenset({*self._named, *settings}))
        return copy

    def wants_rewrite(self, name: str, gains: bool = True) -> bool:
        """Whether to apply `rewrite.<name>` at a place where it is right."""
        switch = getattr(self.rewrite, name)
        if switch != "auto":
            return bool(switch)
        return gains and not (self.numerics.round_every_op and name in ROUNDING_REWRITES)

    def chosen(self) -> dict[str, Any]:
        """The options that were given a value. The others yield to files and variables."""
        values = self.as_dict().items()
        return {k: v for k, v in values if k in self._named or v != DEFINITIONS[k].default}

    def as_dict(self) -> dict[str, Any]:
        """Every option under its dotted name."""
        return {
            f"{group.name}.{name}": value
            for group in fields(self)
            for name, value in vars(getattr(self, group.name)).items()
        }

    def affecting_code(self) -> dict[str, Any]:
        """The options that belong in the key of anything compiled."""
        return {name: v for name, v in self.as_dict().items() if DEFINITIONS[name].affects_code}


GROUPS: dict[str, Any] = {group.name: type(group.default) for group in fields(Options)}
DEFINITIONS: dict[str, Definition] = {
    definition.name: definition
    for group in GROUPS.values()
    for definition in definitions_of(group).values()
}


def advice(name: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(str(name), list(known), 1, cutoff)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
