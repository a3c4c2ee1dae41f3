"""Prints scalar values and index expressions as C++, in the terms of scalar.h."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import resources

from spotweld.ir.dtypes import DType
from spotweld.ir.index import Apply, Atom, Expr, Symbol, nonnegative
from spotweld.ir.kernel import (
    Argument,
    Index,
    Kernel,
    Literal,
    Op,
    Prefix,
    Reduction,
    Test,
    Value,
)

# The launch-time integers that a function reads: a size, or the constants for dividing by one.
Recipe = list[tuple[Expr, bool]]

_REDUCERS = {
    "sum": "Sum", "prod": "Product", "max": "Max", "min": "Min", "argmax": "ArgMax",
    "argmin": "ArgMin", "m2": "Moments", "sum_below_max": "SumBelowMax", "logsumexp": "LogSumExp",
}  # fmt: skip


@cache
def read_header(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text(encoding="utf-8")


class Code:
    """Indented lines."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1

    def __call__(self, *lines: str) -> None:
        self.lines += ["  " * self.depth + line for line in lines]

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self("}")


def literal(value: float, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.is_integer:
        return f"{dtype}({int(value) % 2**64}ull)" if abs(value) >= 2**31 else f"{dtype}({value})"
    if math.isfinite(value) and (dtype is DType.F64 or abs(value) < 3.4028235677973366e38):
        return f"{dtype}({value!r})"
    special = "nan" if math.isnan(value) else "highest" if value > 0 else "lowest"
    return f"sw::Limits<{dtype}>::{special}()"


def fold_type(op: str, element: DType | str) -> str:
    return f"sw::{_REDUCERS[op]}<{element}>"


def reducer(value: Reduction | Prefix, element: str | None = None) -> str:
    """The C++ type that accumulates a reduction."""
    return fold_type(value.op, element or value.args[0].dtype)


def reducer_size(value: Reduction | Prefix) -> int:
    """The bytes of a scalar accumulator."""
    size = value.args[0].dtype.size
    larger = {"argmax": 16, "argmin": 16, "m2": 3 * size, "sum_below_max": 3 * size}
    return larger.get(value.op, max(size, 4))


def evaluate_recipe(recipe: Recipe, values: Mapping[Symbol, int]) -> list[int]:
    words = []
    for expr, is_divisor in recipe:
        number = expr.evaluate(values)
        if is_divisor:
            # n // d is (mulhi(n, multiplier) + n) >> shift, for n < 2^31.
            divisor = min(max(number, 1), 2**31)
            shift = (divisor - 1).bit_length()
            number = shift << 32 | (2**32 * (2**shift - divisor)) // divisor + 1
        words.append(number)
    return words


def pack_words(words: list[int]) -> bytes:
    return struct.pack(f"{len(words)}Q", *(word % 2**64 for word in words))


def dynamic_format(kernel: Kernel) -> str:
    """The `struct` format of what changes with each call: pointers, then arguments."""
    return "Q" * len(kernel.buffers) + "".join("d" if t.is_float else "q" for t in kernel.arguments)


class Printer:
    """Prints one function. It reads pointers and arguments from `p`, and sizes from `s`."""

    def __init__(self, kernel: Kernel, wide: bool) -> None:
        self.kernel, self.wide = kernel, wide
        self.atoms: dict[Atom, str] = {axis: f"i{n}" for n, axis in enumerate(kernel.axes)}
        self._words: dict[tuple[Expr, bool], str] = {}

    @property
    def recipe(self) -> Recipe:
        return list(self._words)

    def declarations(self) -> list[str]:
        """The function's first lines. Ask for them last, when all sizes are known."""
        kernel, written = self.kernel, {write.slot for write in self.kernel.writes}
        lines = [f"using I = {'i64' if self.wide else 'i32'};"]
        for slot in sorted({access.slot for access in kernel.accesses}):
            kind = f"{'' if slot in written else 'const '}{kernel.buffers[slot].dtype}*"
            lines.append(f"{kind} const p{slot} = ({kind})p[{slot}].pointer;")
        for n, ((_, is_divisor), name) in enumerate(self._words.items()):
            kind = "sw::Divisor" if is_divisor else "I"
            lines.append(f"const {kind} {name} = {kind}(s[{n}].integer);")
        return [f"  {line}" for line in lines]

    def size(self, expr: Expr) -> str:
        return self.word(expr) if expr.constant is None else str(expr.constant)

    def word(self, expr: Expr) -> str:
        """The name of a size that is passed at launch."""
        return self._words.setdefault((expr, False), f"n{len(self._words)}")

    def divide(self, value: str, divisor: Expr) -> str:
        """The quotient of a value in [0, 2^31), or in a wide function of any that is >= 0."""
        if divisor == 1:
            return value
        if self.wide or divisor.constant is not None:
            return f"sw::quotient(I({value}), I({self.size(divisor)}))"
        return f"{self._words.setdefault((divisor, True), f'by{len(self._words)}')}({value})"

    def index(self, expr: Expr, exact: bool = False) -> str:
        """With 32 bits, terms wrap around and only the sum must fit, unless `exact` is set."""
        if not expr.axes and not exact:
            return self.size(expr)
        if expr.atom and not exact:
            return self._atom(expr.atom)
        kind = "i64" if exact or self.wide else "u32"
        terms = []
        for moving, size in expr.by_axes().items():
            factors = sorted(map(self._atom, moving))
            if size != 1 or not factors:
                factors.append(self._exact_size(size) if exact else self.size(size))
            terms.append(" * ".join([f"{kind}({factors[0]})", *factors[1:]]))
        total = self._total(sorted(terms))
        return f"i64({total})" if exact else f"I({total})"

    def _total(self, terms: list[str]) -> str:
        return " + ".join(terms) or "0"

    def _exact_size(self, size: Expr) -> str:
        if size.constant is not None:
            return literal(size.constant, DType.I64)
        self.size(size)
        return f"s[{list(self._words).index((size, False))}].integer"

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, Apply):
            return self.atoms[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.op in ("min", "max"):
            return f"sw::{atom.op}(I({left}), I({right}))"
        if atom.right.axes or not nonnegative(atom.left):
            function = "floordiv" if atom.op == "floordiv" else "remainder"
            return f"sw::{function}(I({left}), I({right}))"
        quotient = self.divide(left, atom.right)
        return quotient if atom.op == "floordiv" else f"I({left} - {quotient} * {right})"

    def scalar(self, value: Value, operands: list[str], namespace: str = "sw") -> str:
        """A value that touches no memory, given its operands' text."""
        if isinstance(value, Literal):
            return literal(value.value, value.dtype)
        if isinstance(value, Argument):
            word = len(self.kernel.buffers) + value.slot
            return f"p[{word}].{'real' if value.dtype.is_float else 'integer'}"
        if isinstance(value, Index):
            return self.index(value.index, exact=True)
        if isinstance(value, Test):
            return f"{self.index(value.index)} >= 0"
        assert isinstance(value, Op), value
        function = value.op
        if value.op == "bitcast" and value.narrow:
            function = f"{'from' if value.dtype.is_float else 'to'}_bits<{value.narrow}>"
        elif value.op in ("cast", "bitcast"):
            function = f"round_to<{value.narrow}>" if value.narrow else f"{value.op}<{value.dtype}>"
        return f"{namespace}::{function}({', '.join(operands)})"
