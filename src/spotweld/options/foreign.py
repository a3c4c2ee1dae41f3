"""How another compiler's setting becomes ours."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from spotweld.errors import OptionError
from spotweld.options.compiling import ARTIFACTS
from spotweld.options.definition import Definition
from spotweld.options.record import DEFINITIONS
from spotweld.options.setting import Setting, checked
from spotweld.options.text import from_text


@dataclass(frozen=True)
class Counterpart:
    kind: Any  # of the foreign value
    convert: Callable[[Any], Mapping[str, Any]]
    targets: tuple[str, ...]


# For each foreign name, its counterpart, or the reason why it has none.
Table = Mapping[str, Counterpart | str]


def same(target: str, kind: Any = bool, convert: Callable[[Any], Any] = lambda x: x) -> Counterpart:
    return Counterpart(kind, lambda value: {target: convert(value)}, (target,))


def switch(on: Mapping[str, Any], off: Mapping[str, Any] | None = None) -> Counterpart:
    off = off or {}
    return Counterpart(bool, lambda value: on if value else off, tuple({**on, **off}))


def unmatched(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


@dataclass(frozen=True)
class Foreign:
    """A value for one of a table's names. `label` is the name as the user wrote it."""

    name: str
    value: Any
    where: str
    label: str = ""
    is_text: bool = False


def translated(table: Table, given: Iterable[Foreign]) -> list[Setting]:
    """Several names may share an option. Then one that asks for more than our default wins, and of
    those the last in the table."""
    order, found = list(table), dict[str, Setting]()
    for foreign in sorted(given, key=lambda foreign: order.index(foreign.name)):
        for setting in _converted(table[foreign.name], foreign):
            earlier, value = found.get(setting.name), setting.value
            if earlier and setting.name == "trace.artifacts":
                value = tuple(name for name in ARTIFACTS if name in value and name in earlier.value)
            elif earlier and isinstance(value, tuple):
                value = earlier.value + value
            if not earlier or value != DEFINITIONS[setting.name].default:
                found[setting.name] = Setting(setting.name, value, setting.where)
    if "trace.dir" not in found:
        found.pop("trace.artifacts", None)
    return list(found.values())


def _converted(entry: Counterpart | str, foreign: Foreign) -> list[Setting]:
    label, value = foreign.label or foreign.name, foreign.value
    if isinstance(entry, str):
        warnings.warn(f"spotweld has no counterpart of {label}: {entry}", stacklevel=1)
        return []
    if value is None:
        return []
    where = foreign.where if foreign.where == label else f"{foreign.where}, as {label}"
    definition = Definition(label, entry.kind, None, "")
    try:
        if foreign.is_text or (entry.kind is bool and type(value) is int):
            value = from_text(definition, str(value))
        value = value if entry.kind is Any else definition.checked(value)
        converted = entry.convert(value)
    except ValueError as error:
        problem = error if isinstance(error, OptionError) else f"{label} cannot be {value!r}"
        raise OptionError(f"{problem} (set in {foreign.where})") from None
    return [checked(name, value, where) for name, value in converted.items()]


def opt_level(flag: str) -> int:
    """The number in "-O2"."""
    level = flag.removeprefix("-O")
    return {"s": 2, "g": 1, "fast": 3, "": 1}.get(level) or int(level)
