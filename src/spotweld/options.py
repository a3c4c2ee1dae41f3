"""Every setting, in one frozen record."""

from __future__ import annotations

import difflib
import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from spotweld.errors import OptionError


def _at_least(low: int, default: int | None) -> Any:
    return field(default=default, metadata={"low": low})


class _Group:
    """Checks the values of a dataclass of options."""

    def __post_init__(self) -> None:
        group = type(self).__name__.removesuffix("Options").lower()
        types = typing.get_type_hints(type(self))
        for option in fields(self):  # type: ignore[arg-type]
            name, value, kind = option.name, getattr(self, option.name), types[option.name]
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
                object.__setattr__(self, name, value)
            choices = typing.get_args(kind) or (kind,)
            if typing.get_origin(kind) is Literal:
                valid = any(value == c and type(value) is type(c) for c in choices)
                expected = " or ".join(map(repr, choices))
            else:
                valid = type(value) in choices
                expected = " or ".join(c.__name__.removesuffix("Type") for c in choices)
            if valid and value is not None and value < option.metadata.get("low", value):
                valid, expected = False, f"at least {option.metadata['low']}"
            if not valid:
                raise OptionError(f"option {group}.{name} must be {expected}, not {value!r}")


@dataclass(frozen=True)
class CompileOptions(_Group):
    fallback: bool = True


@dataclass(frozen=True)
class CacheOptions(_Group):
    enabled: bool = True
    dir: str | None = None
    tuning: Literal["keep", "read", "require", "retime", "off"] = "keep"


@dataclass(frozen=True)
class TuneOptions(_Group):
    kernels: bool = False
    descent: bool = False
    radius: int = _at_least(1, 1)
    joint_moves: bool = False
    max_spills: int = _at_least(0, 16)


@dataclass(frozen=True)
class NumericsOptions(_Group):
    fast_math: bool = False
    tanh_sigmoid: bool = False


@dataclass(frozen=True)
class FusionOptions(_Group):
    max_size: int = _at_least(1, 256)
    horizontal: bool = True
    recompute_limit: int = _at_least(0, 48)
    max_cat_inputs: int = _at_least(0, 8)
    unroll_reductions: int = _at_least(0, 9)
    split_reductions: bool = True
    persistent: bool = True


@dataclass(frozen=True)
class BuildOptions(_Group):
    jobs: int | None = _at_least(1, None)
    cxx: str | None = None


@dataclass(frozen=True)
class CpuOptions(_Group):
    threads: int | None = _at_least(1, None)
    grain: int = _at_least(1, 16384)
    simd: Literal[128, 256, 512] = 512
    pool_mb: int = _at_least(0, 256)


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

    def updated(self, settings: Mapping[str, Any]) -> Options:
        """A copy with settings such as `{"compile.fallback": False}` applied."""
        known, result = self.as_dict(), self
        for name, value in settings.items():
            if name not in known:
                nearest = difflib.get_close_matches(str(name), known, n=1)
                advice = f"; did you mean {nearest[0]!r}?" if nearest else ""
                raise OptionError(f"unknown option {name!r}{advice}")
            group, _, option = name.partition(".")
            result = replace(result, **{group: replace(getattr(result, group), **{option: value})})
        return result

    def as_dict(self) -> dict[str, Any]:
        """Every option under its dotted name."""
        return {
            f"{group}.{name}": value
            for group, options in vars(self).items()
            for name, value in vars(options).items()
        }


MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "max-autotune-no-cudagraphs": {"tune.kernels": True, "tune.descent": True},
}


def resolve(mode: str | None, options: Options | Mapping[str, Any] | None) -> Options:
    """The options that the `mode` and `options` arguments of a call ask for."""
    if mode is not None and mode not in MODES:
        raise OptionError(f"mode {mode!r} is not supported; the modes are {', '.join(MODES)}")
    if options is not None and not isinstance(options, Options | Mapping):
        raise OptionError(f"options must be a dict or spotweld.Options, not {options!r}")
    preset = MODES[mode or "default"]
    if isinstance(options, Options):
        return options.updated(preset)
    return Options().updated({**preset, **(options or {})})
