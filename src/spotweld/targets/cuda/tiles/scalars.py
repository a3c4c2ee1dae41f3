"""Prints a tile kernel's scalar values, each at the level where it is computed least often."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import replace

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ZERO, Axis
from spotweld.ir.kernel import (
    Access,
    Argument,
    Bind,
    Guard,
    Index,
    Level,
    Literal,
    Load,
    Op,
    Random,
    Reduction,
    Value,
    stride_along,
)
from spotweld.ir.tiles import Accumulate, Exponential, Matrix, Visible
from spotweld.options import NumericsOptions
from spotweld.targets.cuda.codegen.precision import namespaces
from spotweld.targets.cuda.tiles.config import TileProblem
from spotweld.targets.printer import Code, Printer, literal

_FREE = ("cast", "add", "sub", "mul", "neg")  # on positions, these fold into the unrolled loop


class Levels:
    """Sorts the values that the loop over columns needs."""

    def __init__(self, problem: TileProblem) -> None:
        kernel = self.kernel = problem.kernel
        self.terms = next(iter(kernel.each(Exponential)), None)
        self.accumulates = kernel.each(Accumulate)
        # Online softmax has the maximum of its own operand anyway.
        self.tops = [
            x
            for x in kernel.each(Reduction)
            if self.terms and (x.op, x.args) == ("max", self.terms.args)
        ]
        self.reductions = [x for x in kernel.each(Reduction) if x not in self.tops]
        self.additions = [write for write in kernel.writes if write.level is Level.ELEMENT]
        self.roots = [x.args[0] for x in (*self.accumulates, *self.reductions)]
        self.roots += [arg for write in self.additions for arg in write.args]
        columns, rows = frozenset(kernel.columns), frozenset(kernel.rows)
        varies = kernel.varies_with
        looped = [x for x in kernel.needed(self.roots) if not isinstance(x, Matrix)]
        by_score = [x for x in looped if varies[x] & rows and varies[x] & columns]
        read = dict.fromkeys([*self.roots, *(arg for x in by_score for arg in x.args)])
        # What varies with the column alone, the producer computes once and puts into the stage.
        self.staged = [
            x
            for x in looped
            if x in read and varies[x] & columns and not varies[x] & rows and not self._is_free(x)
        ]
        inside = set(kernel.needed(self.roots, self.staged))
        outer = {x for x in looped if x in inside and not varies[x] & columns}
        read = dict.fromkeys([*self.roots, *(a for x in inside - outer for a in x.args)])
        self.by_row = [x for x in looped if x in outer and x in read and not isinstance(x, Literal)]

    def _is_free(self, value: Value) -> bool:
        return all(
            isinstance(x, Literal | Index | Argument) or (isinstance(x, Op) and x.op in _FREE)
            for x in self.kernel.needed([value])
        )

    @property
    def staged_bytes(self) -> int:
        return sum(staged_type(x).size for x in self.staged)


def staged_type(value: Value) -> DType:
    return value.dtype if value.dtype.size >= 4 else DType.I32


class Scalars:
    """Knows the text of each value that the current scope has."""

    def __init__(self, problem: TileProblem, levels: Levels, numerics: NumericsOptions) -> None:
        self.problem, self.kernel = problem, problem.kernel
        self.printer, self.code = Printer(problem.kernel, problem.is_wide), Code()
        self.known: MutableMapping[Value, str] = {}
        self.names = {value: f"v{n}" for n, value in enumerate(self.kernel.body)}
        # Weights end up in halves, whatever their maximum and their sums are kept in.
        self.is_relaxed = problem.dtype is not DType.F32
        looped = replace(self.kernel, body=tuple(self.kernel.needed(levels.roots)))
        self.namespaces = namespaces(looped, numerics) if self.is_relaxed else {}

    @contextmanager
    def scope(self, head: str = "") -> Iterator[None]:
        outer, atoms = self.known, dict(self.printer.atoms)
        self.known = ChainMap({}, outer)
        with self.code.block(head):
            yield
        self.known, self.printer.atoms = outer, atoms

    def place(self, axis: Axis, text: str, is_clamped: bool = False) -> None:
        """A position past the end repeats the last one, so that its loads stay in range."""
        if is_clamped:
            text = f"sw::min(I({text}), I({self.printer.size(axis.extent - 1)}))"
        self.printer.atoms[axis] = f"i{self.kernel.axes.index(axis)}"
        self.code(f"const I {self.printer.atoms[axis]} = {text};")

    def bind(self, value: Value, text: str) -> None:
        self.known[value] = text
        if isinstance(value, Bind):
            self.printer.atoms[value.axis] = f"I({text})"

    def compute(self, roots: Iterable[Value]) -> list[str]:
        for value in self.kernel.needed(roots := list(roots), self.known):
            text = self._text(value, [self.known[arg] for arg in value.args])
            if not isinstance(value, Literal):
                self.code(f"const {value.dtype} {self.names[value]} = {text};")
                text = self.names[value]
            self.bind(value, text)
        return [self.known[root] for root in roots]

    def address(self, access: Access) -> str:
        return f"p{access.slot} + {self.printer.index(access.index)}"

    def is_dense_along(self, access: Access, axis: Axis, count: int) -> bool:
        """Whether runs of `count` elements along the axis are aligned vectors."""
        start = access.index.substitute({axis: ZERO})
        is_plain = not any(
            axis in self.kernel.varies_with[x] for x in access.args if isinstance(x, Bind)
        )
        is_dense = is_plain and stride_along(access.index, axis) == 1
        return (
            is_dense
            and self.problem.is_aligned(access, start, count)
            and self.problem.divides(count, axis.extent)
        )

    def _text(self, value: Value, operands: list[str]) -> str:
        if isinstance(value, Load):
            return f"sw::load<1>({self.address(value)}, {operands[0] if value.masked else 1})[0]"
        if isinstance(value, Guard):
            # A call here would keep wgmma from running in the background, so the fault waits.
            self.code(f"faults |= !{operands[1]};")
            return f"{operands[1]} ? {operands[0]} : {value.dtype}(0)"
        if isinstance(value, Bind):
            return operands[0]
        if isinstance(value, Visible):
            return " && ".join(["is_inside", *operands])
        if isinstance(value, Random):
            return f"sw::random({operands[0]}, {self.printer.index(value.index, exact=True)})"
        space = self.namespaces.get(value, "sw")
        if (
            isinstance(value, Op)
            and value.op == "exp2"
            and self.is_relaxed
            and value.dtype is DType.F32
        ):
            return f"sw::approximate_exp2({operands[0]})"
        if space == "sw::relaxed" and getattr(value, "op", "") == "div":
            divisor = value.args[1]
            if isinstance(divisor, Literal) and 1e-30 < abs(divisor.value) < 1e30:
                return f"{operands[0]} * {literal(1 / divisor.value, DType.F32)}"
        return self.printer.scalar(value, operands, space)
