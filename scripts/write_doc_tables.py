"""Writes the manual's tables from the definitions: `python scripts/write_doc_tables.py`."""

from __future__ import annotations

import json
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from spotweld.compat import aitemplate, cache_dit, cosmos, inductor
from spotweld.options import MODES
from spotweld.options.definition import Definition, alternatives
from spotweld.options.foreign import Table
from spotweld.options.inductor import INDUCTOR
from spotweld.options.record import DEFINITIONS

_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)


def _code(value: Any) -> str:
    return f"`{json.dumps(value) if isinstance(value, str | tuple) else value}`"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |\n" for row in (titles, *rows)]
    return "".join([lines[0], "|---" * len(titles) + "|\n", *lines[1:]])


def _effect(definition: Definition) -> str:
    doc, kinds = definition.doc.rstrip("."), alternatives(definition.kind)
    if typing.get_origin(definition.kind) is tuple:
        kinds = alternatives(typing.get_args(definition.kind)[0])
    choices = [v for k in kinds if typing.get_origin(k) is Literal for v in typing.get_args(k)]
    if all(_code(value) in doc for value in choices):
        return doc
    choices = [*choices, True, False] if bool in kinds else choices
    return f"{doc}. Values: {', '.join(map(_code, choices))}"


def _options() -> str:
    groups: dict[str, list[Sequence[str]]] = {}
    for name, definition in DEFINITIONS.items():
        row = (f"`{name}`", _code(definition.default), _effect(definition))
        groups.setdefault(name.partition(".")[0], []).append(row)
    titles = ("Option", "Default", "Effect")
    return "\n".join(f"### {group}\n\n{_table(titles, rows)}" for group, rows in groups.items())


def _modes() -> str:
    def sets(preset: dict[str, Any]) -> str:
        words = [f"`{k}`" if v is True else f"`{k}` = {_code(v)}" for k, v in preset.items()]
        return ", ".join(words) or "Nothing"

    return _table(("`mode=`", "Sets"), [(_code(m), sets(preset)) for m, preset in MODES.items()])


def _foreign(table: Table, variables: Mapping[str, str] | None = None) -> str:
    """Names with one fate share a row."""
    rows: dict[tuple[bool, str], list[str]] = {}
    for name, entry in table.items():
        also = "".join(f" (`{v}`)" for v, meant in (variables or {}).items() if meant == name)
        if isinstance(entry, str):
            key = True, f"None: {entry}"
        else:
            key = False, ", ".join(f"`{target}`" for target in entry.targets)
        rows.setdefault(key, []).append(f"`{name}`{also}")
    ordered = sorted(rows.items(), key=lambda row: row[0][0])
    return _table(("Theirs", "Ours"), [(", ".join(names), ours) for (_, ours), names in ordered])


_TABLES: dict[str, Callable[[], str]] = {
    "options": _options,
    "modes": _modes,
    "inductor": lambda: _foreign(INDUCTOR, inductor.VARIABLES),
    "aitemplate": lambda: _foreign(aitemplate.AITEMPLATE),
    "cosmos": lambda: _foreign(cosmos.COSMOS),
    "cache_dit": lambda: _foreign(cache_dit.CACHE_DIT, cache_dit.VARIABLES),
}


def refreshed(page: str) -> str:
    return _GENERATED.sub(lambda found: f"{found[1]}{_TABLES[found[2]]()}{found[3]}", page)


if __name__ == "__main__":
    for path in Path("docs").glob("*.md"):
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
