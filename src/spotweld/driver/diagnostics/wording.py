"""How quantities, operations and source lines are put to people."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


def memory(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} GiB"


def speed(size: int, seconds: float) -> str:
    rate = size / seconds / 1e9
    return f"{rate:,.{0 if rate >= 100 else 1}f} GB/s"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def short_op(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")


def short_ops(ops: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(map(short_op, ops))) or "copy"


def short_line(line: str) -> str:
    return os.path.basename(line) or "?"


def split_line(line: str) -> tuple[str, int]:
    path, _, number = line.rpartition(":")
    return (path, int(number)) if number.isdecimal() else (line, 0)


def source_of(line: str) -> str:
    return linecache.getline(*split_line(line)).strip()


def printable(text: str) -> str:
    """Control characters in a user's names would otherwise steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda c: ascii(c[0])[1:-1], text)


def phases(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {duration(time)}" for name, time in seconds.items())


def print_table(titles: list[str], rows: Iterable[Iterable[str | Text]]) -> None:
    """Cells are text, never markup."""
    table = Table(box=None, pad_edge=False, show_header=any(titles))
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(c)) if isinstance(c, str) else c for c in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
