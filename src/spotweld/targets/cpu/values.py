"""Prints a Kernel's values for the CPU: as scalars, or as vectors along the last column axis."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from spotweld.ir.index import ZERO, Expr, as_expr
from spotweld.ir.kernel import (
    Access,
    Bind,
    Bisect,
    Guard,
    Index,
    Indexed,
    Kernel,
    Load,
    Op,
    Prefix,
    Random,
    Test,
    Value,
    Write,
    stride_along,
)
from spotweld.ir.ops import FOLDS
from spotweld.targets.cpu.index_set_splitting import Stretch
from spotweld.targets.cpu.vectorization import Vectorization, if_small
from spotweld.targets.printer import Code, Printer

_MOST_WINDOWS = 4  # loads for one vector


class SizePrinter(Printer):
    """Passes large constants at launch, so that kernels that differ only in them are built once."""

    def __init__(self, kernel: Kernel, largest_constant: int) -> None:
        super().__init__(kernel, wide=True)
        self.largest_constant = largest_constant

    def size(self, expr: Expr) -> str:
        if expr.constant is not None and abs(expr.constant) <= self.largest_constant:
            return str(expr.constant)
        return self.word(expr)

    def divide(self, value: str, divisor: Expr) -> str:
        if divisor == 1:
            return value
        return f"sw::quotient(I({value}), I({divisor.constant or self.size(divisor)}))"


class ValueWriter:
    """In a vector step, the last axis is the position of lane 0, and `count` the lanes in use."""

    def __init__(self, nest: Vectorization, printer: SizePrinter, code: Code) -> None:
        self.nest, self.kernel, self.printer, self.code = nest, nest.kernel, printer, code
        self.names = {value: f"v{i}" for i, value in enumerate(self.kernel.body)}
        self.places = range(0)  # in an unrolled loop, each lane's position along the last axis
        self.stretch: Stretch | None = None  # in which the whole vector lies
        printer.atoms |= {v.axis: self.names[v] for v in self.kernel.body if isinstance(v, Bind)}

    def vector(self, value: Value) -> str:
        name = self.names[value]
        return name if self.nest.is_vector(value) else f"sw::splat<sw::Vec<{value.dtype}>>({name})"

    def address(self, access: Access) -> str:
        # Kernels that fill the parts of a stack differ only in such a fixed place.
        offset = self.printer.index if access.index.axes else self.printer.word
        return f"p{access.slot} + {offset(access.index)}"

    def has_stream(self, value: Value) -> bool:
        """Whether these random numbers come from a `stream_` variable."""
        if not isinstance(value, Random) or self.nest.is_vector(value.args[0]):
            return False
        return self.nest.step(value) == 1

    def emit(self, value: Value) -> None:
        if isinstance(value, Write):
            self._write(value)
            return
        is_vector = self.nest.is_vector
        if isinstance(value, Guard):
            holds = self.names[value.args[1]]
            holds = f"sw::all_of({holds}, count)" if is_vector(value.args[1]) else holds
            self.code(f"if (!{holds}) return {value.fault.value};")
        if is_vector(value) and value not in self.nest.only_compared:
            self.code(f"const sw::Vec<{value.dtype}> {self.names[value]} = {self._vector(value)};")
        else:
            self.code(f"const {value.dtype} {self.names[value]} = {self._scalar(value)};")

    def _scalar(self, value: Value) -> str:
        """The value itself or, inside `_one_lane`, a lane of it."""
        operands = [self._lane(arg) for arg in value.args]
        if isinstance(value, Guard | Bind):
            return operands[0]
        if isinstance(value, Random):
            return f"sw::random({operands[0]}, I({self.printer.index(value.index)}))"
        if isinstance(value, Bisect):
            return f"sw::bisect<{value.right:d}>({self.address(value)}, {', '.join(operands[:2])})"
        if isinstance(value, Load):
            loaded = f"sw::widen(*({self.address(value)}))"
            return f"{operands[0]} ? {loaded} : {value.dtype}(0)" if value.masked else loaded
        return self.printer.scalar(value, operands)

    def _vector(self, value: Value) -> str:
        name = self.names[value]
        if isinstance(value, Guard | Bind):
            return self.vector(value.args[0])
        if self.stretch and (simpler := self._in_stretch(value, self.stretch.settled)):
            return simpler
        if isinstance(value, Prefix):
            return f"scan_{name}({self.vector(value.args[0])}, sw::first_lanes(count))"
        if isinstance(value, Op) and not self.nest.only_compared.isdisjoint(value.args):
            left, right = (self.nest.small_step(arg) or 0 for arg in value.args)
            first_lanes = ", ".join(self.names[arg] for arg in value.args)
            return f"sw::{value.op}(sw::gap({first_lanes}, {left - right}), sw::Vec<i32>{{}})"
        if not isinstance(value, Indexed):
            return self.printer.scalar(value, [self.vector(arg) for arg in value.args])
        step, index = self.nest.step(value), self.printer.index
        if isinstance(value, Bisect):
            with self._one_lane(value):
                row = f"[&](int lane) SW_INLINE {{ return {self.address(value)}; }}"
            wanted, length = self.vector(value.args[0]), self.names[value.args[1]]
            return f"sw::bisect<{value.right:d}>({row}, {wanted}, {length}, count)"
        if value in self.nest.transposed:
            return f"line_{name}[k]"
        if self.has_stream(value):
            return f"stream_{name}.at({self.names[value.args[0]]}, {index(value.index)})"
        if step is not None and (even := self._even(value, step)):
            return even
        if isinstance(value, Load) and (picked := self._picked(value)):
            return picked
        if isinstance(value, Load) and (found := self._places(value)):
            return f"sw::gather({', '.join(found)}, {self._wanted(value)})"
        with self._one_lane(value):
            lane = f"{value.dtype}({self._scalar(value)})"
        each = f"sw::lanewise(count, [&](int lane) SW_INLINE {{ return {lane}; }})"
        affine = self.nest.affine_range(value)
        if not affine or not (even := self._even(value, affine.step)):
            return each
        if isinstance(value, Load) and affine.step == 1 and affine.lengths:
            with self._one_lane(value):
                length = functools.reduce("sw::min<I>({}, {})".format, map(index, affine.lengths))
                parts = (self.address(value), length)
            runs = ", ".join(f"[&](int lane) SW_INLINE {{ return {x}; }}" for x in parts)
            return f"sw::load_runs({runs}, count, {self._wanted(value)})"
        with self._one_lane(value):
            ends = [f"[&](int lane) SW_INLINE {{ return {index(x)}; }}" for x in affine.steady]
        holds = " && ".join(f"sw::is_steady(count, {end})" for end in ends)
        return f"{holds} ? {even} : {each}" if ends else even

    def _in_stretch(self, value: Value, settled: dict[Value, bool]) -> str | None:
        if value in settled:
            return f"sw::splat<sw::Mask>({settled[value]:d})"
        if type(value) is not Load or value in self.nest.transposed:
            return None
        is_read = settled.get(value.args[0]) if value.masked else True
        if is_read is False:
            return f"sw::Vec<{value.dtype}>{{}}"
        moved, step = self._moved(value)
        wanted = "count" if is_read else self._wanted(value)
        return None if step is None else f"sw::load({self._place(moved, step)}, {wanted})"

    def _moved(self, access: Access) -> tuple[Access, Expr | None]:
        """With the index and the step that it has in this stretch."""
        if self.stretch and self.nest.last and access in self.stretch.indices:
            index = self.stretch.indices[access]
            return replace(access, index=index), stride_along(index, self.nest.last)
        return access, self.nest.step(access)

    def _even(self, value: Indexed, step: Expr) -> str | None:
        """The vector, if its index moves by `step` from lane to lane."""
        index = self.printer.index
        if isinstance(value, Load):
            return f"sw::load({self._place(value, step)}, {self._wanted(value)})"
        if isinstance(value, Index):
            first = index(value.index, exact=True)
            return f"sw::ramp<{value.dtype}>({first}, {self.printer.size(step)})"
        if isinstance(value, Test) and (small := if_small(step)) is not None:
            return f"sw::le(sw::Vec<i32>{{}}, sw::gap({index(value.index)}, 0, {small}))"
        return None

    def _picked(self, load: Load) -> str | None:
        """If each lane's offset is a known number, a few loads and shuffles make the vector."""
        last, lanes = self.nest.last, self.nest.lanes
        if load.args or not (self.places and last):
            return None
        indices = [load.index.substitute({last: as_expr(at)}) for at in self.places]
        offsets = [x for index in indices if (x := (index - indices[0]).constant) is not None]
        if len(offsets) < len(indices):
            return None
        text, left = f"sw::Vec<{load.dtype}>{{}}", set(offsets)
        while left:
            window = range(min(left), max(x for x in left if x < min(left) + lanes) + 1)
            left -= set(window)
            order = [lanes + x - window[0] if x in window else at for at, x in enumerate(offsets)]
            order += range(len(order), lanes)
            start = f"p{load.slot} + {self.printer.index(indices[0] + window[0])}"
            loaded = f"sw::load({start}, {'sw::Full()' if len(window) == lanes else len(window)})"
            text = f"sw::pick<{', '.join(map(str, order))}>({text}, {loaded})"
        return text if text.count("sw::pick") <= _MOST_WINDOWS else None

    def _wanted(self, load: Load) -> str:
        return f"sw::among({self.vector(load.args[0])}, count)" if load.masked else "count"

    def _places(self, access: Access) -> tuple[str, str, str] | None:
        """An address, a vector and a stride, if the lanes lie at a sum of multiples of vectors."""
        assert self.nest.last is not None
        index, size = access.index, self.printer.size
        binds = [x for x in access.args if isinstance(x, Bind) and self.nest.is_vector(x)]
        step, terms = stride_along(index, self.nest.last), []
        for bind in binds:
            if (stride := stride_along(index, bind.axis)) is None:
                return None
            terms.append((f"{self.names[bind]}.v", size(stride)))
        if step is None:
            return None
        first = self.printer.index(index.substitute({bind.axis: ZERO for bind in binds}))
        if len(terms) == 1 and step == 0:
            return f"p{access.slot} + {first}", *terms[0]
        moves = "".join(f" + sw::convert<i64>({picks}) * i64({by})" for picks, by in terms)
        return f"p{access.slot}", f"sw::ramp<i64>({first}, {size(step)}).v{moves}", "1"

    def _place(self, access: Access, step: Expr) -> str:
        return self.address(access) + ("" if step == 1 else f", {self.printer.size(step)}")

    def _write(self, write: Write) -> None:
        source, is_vector = write.args[0], self.nest.is_vector(write)
        if group := self.nest.woven.get(write):
            if write is max(group, key=self.kernel.writes.index):
                parts = ", ".join(self.vector(each.args[0]) for each in group)
                self.code(f"sw::store_woven({self.address(group[0])}, count, {parts});")
            return
        moved, step = self._moved(write) if is_vector else (write, None)
        if step == 1 or (step is not None and not write.combine):
            self.code(self._store(write, self._place(moved, step)))
            return
        if is_vector and step is None and (found := self._places(write)) and found[2] == "1":
            store = self._store(write, f"{found[0]} + places[0]")
            self.code(f"if (const auto places = {found[1]}; sw::are_in_a_row(places)) {store} else")
        with self._one_lane(write):
            place, value = f"*({self.address(write)})", self._lane(source)
        if write.combine:
            value = f"sw::{FOLDS[write.combine]}(sw::widen({place}), {value})"
        loop = "SW_ROLLED for (int lane = 0; lane < count; ++lane) " if is_vector else ""
        self.code(f"{loop}{place} = sw::narrow<{self.kernel.buffers[write.slot].dtype}>({value});")

    def _store(self, write: Write, place: str) -> str:
        value = self.vector(write.args[0])
        if write.combine:
            value = f"sw::{FOLDS[write.combine]}(sw::load({place}, count), {value})"
        return f"sw::store({place}, {value}, count);"

    def _lane(self, value: Value) -> str:
        return self.names[value] + ("[lane]" if self.nest.is_vector(value) else "")

    @contextmanager
    def _one_lane(self, value: Value) -> Iterator[None]:
        """Indices printed in here are those of lane number `lane`."""
        outer, last = self.printer.atoms, self.nest.last
        self.printer.atoms = outer | {
            arg.axis: self._lane(arg) for arg in value.args if isinstance(arg, Bind)
        }
        if last is not None and self.nest.is_vector(value):
            self.printer.atoms[last] = f"({outer[last]} + lane)"
        yield
        self.printer.atoms = outer
