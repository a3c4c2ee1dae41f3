"""One device function under construction: its text, its coordinates and its scratch memory."""

from __future__ import annotations

import re

from spotweld.ir.index import ONE, ZERO, Expr, as_expr
from spotweld.ir.kernel import Kernel
from spotweld.targets.cuda.codegen.kernel_config import KernelConfig, Pass
from spotweld.targets.cuda.vectorization import Digits
from spotweld.targets.printer import Code, Printer

UNROLLED = "SW_UNROLL for (int {0} = 0; {0} < {1}; ++{0})"
_NEGATIVE_FACTOR = re.compile(r"( \* (?:i64\()?)-(?=\d+\)?$)")


def ceil_div(value: Expr, divisor: Expr | int) -> Expr:
    return (value + divisor - 1) // divisor


def _is_power_of_two(size: Expr) -> bool:
    return (size.constant or 0).bit_count() == 1


class _Printer(Printer):
    """NVRTC 13.0 and 13.5 can turn `(x >> 1 >> 3) * -8` into `-(x >> 1)`.

    So coordinates shift once, and multiples of further quotients are subtracted.
    """

    def _total(self, terms: list[str]) -> str:
        text = "0"
        for term in terms:
            positive = _NEGATIVE_FACTOR.sub(r"\1", term) if "quotient" in term else term
            text += f" + {term}" if positive == term else f" - {positive}"
        return text.removeprefix("0 + ")


class Arena:
    """Hands out 16-byte aligned offsets."""

    def __init__(self) -> None:
        self.size = ZERO

    def take(self, size: Expr | int) -> Expr:
        start, self.size = self.size, self.size + ceil_div(as_expr(size), 16) * 16
        return start


class Function:
    """Its parameters are `p` and `s` (see Printer), `workspace`, and `block`, counted from zero."""

    def __init__(self, kernel: Kernel, config: KernelConfig) -> None:
        self.config = config
        self.printer, self.code, self.shared = _Printer(kernel, config.wide), Code(), Arena()
        self.size = self.printer.size

    def split(self, value: str, divisor: Expr, quotient: str, rest: str, kind: str = "int") -> None:
        self.code(
            f"const {kind} {quotient} = {self.printer.divide(value, divisor)};",
            f"const {kind} {rest} = {value} - {quotient} * {self.size(divisor)};",
        )

    def from_the_end(self, value: str, count: Expr) -> str:
        """Reductions and libraries walk memory upwards, so L2 holds the end of their tensors."""
        return f"({self.size(count - 1)} - {value})"

    def coordinates(self, digits: Digits, flat: str, levels: int | None = None) -> None:
        """Name the positions that follow from `flat`. `levels` limits the divisions redone."""
        atoms = self.printer.atoms
        atoms |= {count: count.name for count in digits.counts}
        count = len(digits.axes)
        lowest = 0 if levels is None else max(count - 1 - levels, 0)
        dividend, divisor = "", ZERO
        for k in reversed(range(lowest, count)):
            value = flat
            if k + 1 < count:
                extent = digits.axes[k + 1].extent
                if not _is_power_of_two(divisor * extent):  # see _Printer
                    dividend, divisor = digits.counts[k + 1].name, ONE
                divisor *= extent
                value = self.printer.divide(dividend, divisor)
            self.code(f"const I {digits.counts[k].name} = {value};")
        for k in range(lowest, count):
            atoms[digits.axes[k]] = self.printer.index(digits.axis_value(k))

    def shared_array(self, name: str, kind: str, size: Expr | int) -> None:
        start = self.size(self.shared.take(size))
        self.code(f"auto* const {name} = ({kind}*)(sw::shared_memory() + {start});")

    def workspace_array(self, name: str, kind: str, start: Expr) -> None:
        offset = self.printer.index(start, exact=True)
        self.code(f"auto* const {name} = ({kind}*)(workspace + {offset});")

    def finish(self, blocks: Expr, threads: int | None = None) -> Pass:
        """With `threads`, the launch has nothing in common with the config's."""
        config, recipe = self.config, self.printer.recipe
        body = "\n".join([*self.printer.declarations(), *self.code.lines])
        if threads:
            return Pass(body, recipe, blocks, as_expr(threads), self.shared.size, threads)
        limits = config.max_threads, config.max_registers, config.cluster
        return Pass(
            body, recipe, blocks, config.threads_x * config.threads_y, self.shared.size, *limits
        )
