"""The steps that only a package's library runs. host/call.h has the other side of each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spotweld.ir.index import Expr
from spotweld.ir.plan import Plan
from spotweld.ir.structured import LibraryOp

SLICE_ALIGNMENT = 16  # bytes, which a body assumes of all its tensors


@dataclass(frozen=True, eq=False)
class Read(LibraryOp):
    """Waits for an int64, which must equal the size that follows it, and lie between two more.

    The call's result may bind a symbol of that size.
    """

    text: str = ""  # of the error
    checks_data = True


@dataclass(frozen=True, eq=False)
class Check(LibraryOp):
    """Fails if its one argument, a size, is negative."""

    text: str
    checks_data = True


@dataclass(frozen=True, eq=False)
class Branch(LibraryOp):
    """Runs the first body if the first argument is not negative, and else the second.

    That argument is a size, or an int64 in memory. The others are the bodies' inputs.
    """

    bodies: tuple[Plan, ...]


@dataclass(frozen=True, eq=False)
class Loop(LibraryOp):
    """Its bodies are a test, which gives an int64, and a step. The first operands are carried."""

    bodies: tuple[Plan, ...]


@dataclass(frozen=True, eq=False)
class Scan(LibraryOp):
    """Runs its body on each slice. The first operands and results are carried, and the rest stack.

    Its sizes are the number of slices, the number of carried values, and then the bytes from one
    slice to the next for each operand. A stack's slices are padded to SLICE_ALIGNMENT.
    """

    bodies: tuple[Plan, ...]


@dataclass(frozen=True)
class GroupedGemm(LibraryOp):
    """`a[start:end] @ b[group]` for each group's rows. The third operand has the ends, as int64."""

    library = "blas"

    def terms(self, operands: Sequence[Any]) -> int:
        return operands[0].shape[-1].hint


@dataclass(frozen=True)
class Fourier(LibraryOp):
    """The FFT of each dense row of complex numbers, which are pairs along the last dimension."""

    is_forward: bool
    library: str = ""

    def terms(self, operands: Sequence[Any]) -> int:
        return 2 * operands[0].shape[-2].hint.bit_length()


@dataclass(frozen=True)
class Limits:
    """Of a symbol that is read from data. None is no limit."""

    low: int | None
    high: Expr | None
