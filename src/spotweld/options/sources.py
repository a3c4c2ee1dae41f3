"""Where settings come from, and which source wins."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, runtime_checkable

from spotweld.errors import OptionError
from spotweld.options.contradictions import CONTRADICTIONS
from spotweld.options.environment import from_environment
from spotweld.options.files import from_files
from spotweld.options.foreign import Foreign
from spotweld.options.inductor import INDUCTOR, from_inductor
from spotweld.options.modes import MODES
from spotweld.options.record import DEFINITIONS, Options, advice
from spotweld.options.setting import Setting, agreeing, checked, flattened


@runtime_checkable
class Convertible(Protocol):
    def to_options(self) -> Options: ...


Given = Options | Convertible | Mapping[str, Any] | None

_process_defaults: list[Setting] = []
_defaults: ContextVar[tuple[Setting, ...]] = ContextVar("spotweld_defaults", default=())
_overrides: ContextVar[tuple[Setting, ...]] = ContextVar("spotweld_overrides", default=())
_scope_key: ContextVar[str] = ContextVar("spotweld_scope", default="")


class _Scope:
    """Dynamo guards on `scope.key`, so that what was compiled in one scope stays in it."""

    @property
    def key(self) -> str:
        return _scope_key.get()


scope = _Scope()


def settings_in(given: Given, where: str) -> list[Setting]:
    if isinstance(given, Convertible):
        given = given.to_options()
    if isinstance(given, Options):
        return [Setting(name, value, where) for name, value in given.chosen().items()]
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(f"options must be a dict or spotweld.Options, not {given!r}")
    ours, theirs = [], []
    for name, value in flattened(given or {}, _is_inductors):
        if name in DEFINITIONS:
            ours.append(checked(name, value, where))
        elif _is_inductors(name):
            theirs.append(Foreign(name, value, where))
        else:
            nearest = advice(name, [*DEFINITIONS, *INDUCTOR])
            raise OptionError(f"unknown option {name!r}{nearest} (set in {where})")
    return agreeing([*ours, *from_inductor(theirs)])


def _is_inductors(name: object) -> bool:
    """Whether our table has the name, or the installed torch, which may be later."""
    if name in INDUCTOR or "torch" not in sys.modules or not isinstance(name, str):
        return name in INDUCTOR
    from spotweld.torch_shim import dynamo

    return dynamo.is_inductor_setting(name)


def set_process_defaults(options: Options, where: str) -> None:
    _process_defaults[:] = settings_in(options, where)


@contextmanager
def defaults(settings: list[Setting]) -> Iterator[None]:
    """For what is compiled within the block, these settings yield to every other source."""
    token = _defaults.set(tuple(settings))
    try:
        yield
    finally:
        _defaults.reset(token)


@contextmanager
def override(options: Given) -> Iterator[None]:
    """Within the block, and in this thread or task, these settings yield only to a call's own.

    A function from `torch.compile` that is called in the block is compiled for them.
    """
    settings = (*_overrides.get(), *settings_in(options, "spotweld.override"))
    token = _overrides.set(settings)
    try:
        with separate_scope(repr(sorted({s.name: s.value for s in settings}.items()))):
            yield
    finally:
        _overrides.reset(token)


@contextmanager
def separate_scope(name: str = "") -> Iterator[None]:
    """Nothing that was compiled under another name is used. Without one, nothing at all is."""
    token = _scope_key.set(_scope_key.get() + (name or uuid.uuid4().hex))
    try:
        yield
    finally:
        _scope_key.reset(token)


def overrides() -> dict[str, Any]:
    return {setting.name: setting.value for setting in _overrides.get()}


def of_call(mode: str | None, options: Given) -> list[Setting]:
    if mode is not None and mode not in MODES:
        raise OptionError(
            f"mode {mode!r} is not supported; the modes are {', '.join(MODES)}{advice(mode, MODES)}"
        )
    preset = settings_in(MODES[mode or "default"], f"mode {mode!r}")
    own = settings_in(options, "the call")
    return preset + own if isinstance(options, Mapping) else own + preset


def settings_for(mode: str | None = None, options: Given = None) -> dict[str, Setting]:
    """For each option that any source sets, the setting that wins."""
    sources = (
        _defaults.get(), _process_defaults, from_files(), from_environment(), _overrides.get(),
        of_call(mode, options),
    )  # fmt: skip
    ranks = {s.name: rank for rank, source in enumerate(sources) for s in source}
    winners = {s.name: s for source in sources for s in source}
    for rule in CONTRADICTIONS:
        wish = winners.get(rule.wish)
        # An obstacle from a higher source was put there on purpose, and simply wins.
        if wish is None or ranks.get(rule.obstacle, -1) > ranks[rule.wish]:
            continue
        default = Setting(rule.obstacle, DEFINITIONS[rule.obstacle].default, "the defaults")
        obstacle = winners.get(rule.obstacle, default)
        if rule.holds(wish.value, obstacle.value):
            raise OptionError(f"{wish} contradicts {obstacle}: {rule.why}")
    return winners


def resolve(mode: str | None, options: Given) -> Options:
    """The options of a call with these `mode` and `options` arguments, from all sources."""
    return Options().updated({name: s.value for name, s in settings_for(mode, options).items()})
