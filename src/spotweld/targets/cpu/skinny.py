"""Writes a SkinnyKernel: its two operands as functions, and the call of skinny.h."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ONE, Axis, Expr, as_expr, minimum, recombine
from spotweld.ir.kernel import Indexed, Load, Op, Value
from spotweld.ir.skinny import SkinnyKernel
from spotweld.targets.cpu.emit import Source, source_of
from spotweld.targets.cpu.kernel_config import WORKERS
from spotweld.targets.cpu.values import SizePrinter, ValueWriter
from spotweld.targets.cpu.vectorization import Vectorization
from spotweld.targets.printer import Code

BLOCK_ROWS = 64  # that meet the weights together
# A worker's two arrays. The larger stays in the second cache.
SMALL_BYTES, LARGE_BYTES = 68 << 10, 512 << 10
_PADDING = 4, 64  # the most by which tiles round up the rows and their length
_SMALL_CONSTANT = 16


def skinny_work(kernel: SkinnyKernel) -> Expr:
    """In points of a cheap kernel."""
    m, n, k = (axis.extent for axis in kernel.axes)
    return (m + 7) // 8 * n * k


class SkinnyWriter:
    """Each operand gets axes of its own, for its line, a vector of that, and a lane of that."""

    def __init__(self, kernel: SkinnyKernel, vector_bytes: int) -> None:
        self.given, self.lanes = kernel, vector_bytes // 4
        self.lane, self.code = Axis(as_expr(self.lanes)), Code()
        m, n, k = kernel.axes
        ways = (m, k), ((n, k) if kernel.is_along_k else (k, n))
        self.places = [
            (Axis(line.extent), Axis((along.extent + self.lanes - 1) // self.lanes))
            for line, along in ways
        ]
        parts = [
            self._moved(factor, {line: own.expr, along: vector.expr * self.lanes + self.lane.expr})
            for factor, (line, along), (own, vector) in zip(
                kernel.factors, ways, self.places, strict=True
            )
        ]
        self.factors = [part[-1] for part in parts]
        self.kernel = replace(
            kernel, rows=sum(self.places, ()), columns=(self.lane,), body=sum(parts, ())
        )
        self.nest = Vectorization(self.kernel, self.lane, vector_bytes)
        self.vectors = list(filter(self.nest.is_vector, self.kernel.body))

    def _moved(self, factor: Value, places: dict[Axis, Expr]) -> tuple[Value, ...]:
        def rule(value: Value) -> Value:
            if isinstance(value, Indexed):
                return replace(value, index=recombine(value.index.substitute(places)))
            return replace(value)

        return replace(self.given, body=tuple(self.given.needed([factor]))).rewritten(rule).body

    def emit(self) -> Source:
        printer, (write,) = SizePrinter(self.given, _SMALL_CONSTANT), self.given.writes
        printer.atoms = {self.lane: "0"}
        for line, vector in self.places:
            printer.atoms |= {line: "line", vector: "vector"}
        values, (m, n, k) = ValueWriter(self.nest, printer, self.code), self.given.axes
        for name, factor in zip(("x", "weights"), self.factors, strict=True):
            self._operand(name, factor, values)
        length = k if self.given.is_along_k else n
        needed = (m.extent + _PADDING[0]) * ((length.extent + _PADDING[1] + 15) // 16 * 64)
        room = SMALL_BYTES + minimum(needed, as_expr(LARGE_BYTES))
        are_bfloats = all(map(self._is_bfloat, self.factors))
        # Sizes are passed at launch, so one build serves them all.
        sizes = ", ".join(printer.word(axis.extent) for axis in (m, n, k))
        self.code(
            f"sw::multiply<{self.given.is_along_k:d}, {are_bfloats:d}, {m.extent == 1:d}>(",
            f"    x, weights, p{write.slot}, {sizes},",
            f"    workspace + task * {printer.word(room)}, task, {printer.word(WORKERS.expr)});",
        )
        return source_of([(self.code.lines, WORKERS.expr)], printer, [], WORKERS.expr * room)

    def _operand(self, name: str, factor: Value, values: ValueWriter) -> None:
        code, rounds = self.code, isinstance(factor, Op) and factor.narrow is DType.BF16
        result = factor.args[0] if rounds else factor
        body = self.kernel.needed([result])
        loads = (x for x in body if isinstance(x, Load))
        main = max(loads, key=lambda x: (self.nest.step(x) != 0, self.kernel.footprint(x)))
        with code.block(f"const auto {name}_value = [=](I line, I vector, auto count) SW_INLINE"):
            for value in body:
                values.emit(value)
            code(f"return {values.vector(result)};")
        code.lines[-1] += ";"
        is_load = factor is main and self.nest.step(main) == ONE
        address = f"[=](I line, I vector) SW_INLINE {{ return {values.address(main)}; }}"
        code(f"const auto {name} = sw::operand<{is_load:d}, {rounds:d}>({name}_value, {address});")

    def _is_bfloat(self, value: Value) -> bool:
        """Whether bfloat16 holds it exactly."""
        if isinstance(value, Load):
            return self.kernel.buffers[value.slot].dtype is DType.BF16
        if not (isinstance(value, Op) and value.op == "cast"):
            return False
        return value.narrow is DType.BF16 or value.args[0].dtype.size == 1
