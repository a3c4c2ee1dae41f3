"""What the parts of an export write a routine's records with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spotweld.ir.index import Expr
from spotweld.targets.interface import Build
from spotweld.targets.printer import Recipe

Record = dict[str, Any]  # as JSON holds it


def without_folders(line: str) -> str:
    """A package is handed on, and should not tell where the user keeps their files."""
    return line.rpartition("/")[2]


@dataclass(frozen=True)
class Numbering:
    """Gives sizes and binaries the numbers by which records refer to them."""

    size: Callable[[Expr | int], int]
    binary: Callable[[Build], int]

    def recipe(self, recipe: Recipe) -> list[int]:
        return [~self.size(expr) if is_divisor else self.size(expr) for expr, is_divisor in recipe]
