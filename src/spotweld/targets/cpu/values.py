"""Prints a Kernel's values for the CPU: as scalars, or as vectors along the last column axis."""

from __future__ import annotations

from spotweld.ir.index import Axis, Expr
from spotweld.ir.kernel import (
    Bind,
    Guard,
    Index,
    Indexed,
    Kernel,
    Load,
    Prefix,
    Random,
    Value,
    Write,
    stride_along,
)
from spotweld.ir.ops import FOLDS
from spotweld.targets.printer import Code, Printer


class ValueWriter:
    """Inside a vector step, `first` is the position of lane 0 and `count` the lanes in use."""

    def __init__(self, kernel: Kernel, printer: Printer, code: Code) -> None:
        self.kernel, self.printer, self.code = kernel, printer, code
        self.names = {value: f"v{i}" for i, value in enumerate(kernel.body)}
        self.last: Axis | None = kernel.columns[-1] if kernel.columns else None
        printer.atoms |= {v.axis: self.names[v] for v in kernel.body if isinstance(v, Bind)}

    def is_vector(self, value: Value) -> bool:
        return self.last in self.kernel.varies_with[value]

    def vector(self, value: Value) -> str:
        name = self.names[value]
        return name if self.is_vector(value) else f"sw::splat<sw::Vec<{value.dtype}>>({name})"

    def lane(self, value: Value) -> str:
        return self.names[value] + ("[lane]" if self.is_vector(value) else "")

    def emit(self, value: Value) -> None:
        if isinstance(value, Write):
            self._write(value)
            return
        if isinstance(value, Guard):
            holds = self.names[value.args[1]]
            holds = f"sw::all_of({holds}, count)" if self.is_vector(value.args[1]) else holds
            self.code(f"if (!{holds}) return {value.fault.value};")
        if self.is_vector(value):
            self.code(f"const sw::Vec<{value.dtype}> {self.names[value]} = {self._vector(value)};")
        else:
            self.code(f"const {value.dtype} {self.names[value]} = {self._scalar(value)};")

    def _scalar(self, value: Value) -> str:
        """The value itself or, inside `_lanewise`, one lane of it."""
        operands = [self.lane(arg) for arg in value.args]
        if isinstance(value, Guard | Bind):
            return operands[0]
        if isinstance(value, Random):
            return f"sw::random({operands[0]}, I({self._position(value)}))"
        if isinstance(value, Load):
            loaded = f"sw::widen(p{value.slot}[{self._position(value)}])"
            return f"{operands[0]} ? {loaded} : {value.dtype}(0)" if value.masked else loaded
        return self.printer.scalar(value, operands)

    def _vector(self, value: Value) -> str:
        if isinstance(value, Guard | Bind):
            return self.vector(value.args[0])
        if isinstance(value, Prefix):
            return f"sw::scan(carry_{self.names[value]}, {self.vector(value.args[0])}, count)"
        if not isinstance(value, Indexed):
            return self.printer.scalar(value, [self.vector(arg) for arg in value.args])
        step = self._step(value)
        if isinstance(value, Index) and step is not None:
            start = self.printer.index(value.index, exact=True)
            return f"sw::ramp<i64>({start}, {self.printer.size(step)})"
        lanes = f"sw::lanewise(count, [&](int lane) {{ {self._at_lane(value)} }})"
        if not (isinstance(value, Load) and step == 1):
            return lanes
        whole = f"sw::load(p{value.slot} + {self._position(value)}, count)"
        if not value.masked:
            return whole
        return f"sw::all_of({self.vector(value.args[0])}, count) ? {whole} : {lanes}"

    def _write(self, write: Write) -> None:
        dtype, source = self.kernel.buffers[write.slot].dtype, write.args[0]
        if self.is_vector(write) and self._step(write) == 1 and not write.combine:
            address = f"p{write.slot} + {self._position(write)}"
            self.code(f"sw::store({address}, {self.vector(source)}, count);")
            return
        outer, value = dict(self.printer.atoms), self.lane(source)
        self._enter_lane(write)
        place = f"p{write.slot}[{self._position(write)}]"
        self.printer.atoms = outer
        if write.combine:
            value = f"sw::{FOLDS[write.combine]}({place}, {value})"
        loop = "for (int lane = 0; lane < count; ++lane) " if self.is_vector(write) else ""
        self.code(f"{loop}{place} = sw::narrow<{dtype}>({value});")

    def _step(self, value: Indexed) -> Expr | None:
        """How far the index moves from lane to lane, if evenly."""
        if self.last is None or any(isinstance(x, Bind) and self.is_vector(x) for x in value.args):
            return None
        return stride_along(value.index, self.last)

    def _position(self, value: Indexed) -> str:
        return self.printer.index(value.index)

    def _enter_lane(self, value: Value) -> None:
        if self.last is not None and self.is_vector(value):
            self.printer.atoms[self.last] = f"({self.printer.atoms[self.last]} + lane)"
        self.printer.atoms |= {x.axis: self.lane(x) for x in value.args if isinstance(x, Bind)}

    def _at_lane(self, value: Value) -> str:
        outer = dict(self.printer.atoms)
        self._enter_lane(value)
        text = f"return {value.dtype}({self._scalar(value)});"
        self.printer.atoms = outer
        return text
