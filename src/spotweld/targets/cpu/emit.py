"""Writes the C++ for a Kernel: loops over rows, and over vectors of columns.

Columns are counted in vectors, each run of the last axis having its own tail. A kernel is a few
functions that run one after the other, each as a number of independent tasks.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ONE, ZERO, Axis, Expr, Symbol, product
from spotweld.ir.kernel import Kernel, Level, Op, Prefix, Random, Reduction, Value, Write
from spotweld.ir.ops import PRIMITIVES
from spotweld.targets.cpu.values import ValueWriter
from spotweld.targets.printer import Code, Printer, Recipe, reducer, reducer_size

# Chosen at launch: into how many parts the rows and the columns are cut.
ROW_PARTS, COLUMN_PARTS, THREADS = Symbol("row_parts"), Symbol("column_parts"), Symbol("threads")
_BLOCK = 256  # vectors that a float32 sum takes before it moves to float64
_WORTH_KEEPING = 10  # the cost from which a value is stored for a later pass


@dataclass(frozen=True)
class Program:
    source: str
    recipe: Recipe


def lanes_for(kernel: Kernel, vector_bytes: int) -> int:
    """As many lanes as fit the widest type that varies along them."""
    last = set(kernel.columns[-1:])
    sizes = [v.dtype.size for v in kernel.body if last & kernel.varies_with[v]]
    sizes += [8 for v in kernel.body if isinstance(v, Reduction) and v.op.startswith("arg")]
    return vector_bytes // max([4, *sizes])


def vector_count(kernel: Kernel, lanes: int) -> tuple[Expr, Expr]:
    """The vectors in one run of the last axis, and in all columns."""
    run = (kernel.columns[-1].extent + lanes - 1) // lanes if kernel.columns else ONE
    return run, run * product(axis.extent for axis in kernel.columns[:-1])


def emit(kernel: Kernel, lanes: int, splits_rows: bool) -> Program:
    """With `splits_rows`, tasks share each row, and every pass over it is a function of its own."""
    return _Emitter(kernel, lanes, splits_rows).program()


class _Emitter:
    def __init__(self, kernel: Kernel, lanes: int, splits_rows: bool) -> None:
        self.kernel, self.lanes, self.splits_rows = kernel, lanes, splits_rows
        self.printer, self.code = Printer(kernel, wide=True), Code()
        self.values = ValueWriter(kernel, self.printer, self.code)
        self.names, self.size = self.values.names, self.printer.size
        self.run_vectors, self.vectors = vector_count(kernel, lanes)
        self.along, self.down = kernel.reductions(Level.ROW), kernel.reductions(Level.COLUMN)
        self.workspace = ZERO
        self.arrays: dict[Value, str] = {}
        self.kept: list[Value] = []

    def program(self) -> Program:
        batch, rows, _ = self.kernel.extents
        passes = range(max(self.kernel.phases.values()) + 1)
        tasks = batch * ROW_PARTS.expr * COLUMN_PARTS.expr
        for value in self.down:
            kind = reducer(value, f"sw::Vec<{value.args[0].dtype}>")
            count = ROW_PARTS.expr * batch * self.vectors
            self._reserve(value, kind, count, reducer_size(value) * self.lanes)
        functions: list[tuple[Callable[[], None], Expr]] = []
        if self.splits_rows:
            for value in self.along:
                self._reserve(value, self._total(value), rows * COLUMN_PARTS.expr, 16)
            functions += [(lambda n=n: self._rows([n]), tasks) for n in passes]  # type: ignore[misc]
        else:
            self.kept = self._worth_keeping()
            for value in self.kept:
                size = max(value.dtype.size, 4) * self.lanes
                self._reserve(value, f"sw::Vec<{value.dtype}>", tasks * self.vectors, size)
            functions.append((lambda: self._rows(passes), tasks))
        if self.down:
            functions.append((self._finish_columns, THREADS.expr))

        bodies, calls = [], []
        for n, (write, count) in enumerate(functions):
            self.code.lines = []
            write()
            bodies.append(self.code.lines)
            arguments = f"pass{n}, p, s, workspace, {self.size(count)}, {self.size(THREADS.expr)}"
            calls.append(f"  if (!fault) fault = sw::run({arguments});")
        needed = self.size(self.workspace)
        head = self.printer.declarations()
        lines = []
        for n, body in enumerate(bodies):
            lines.append(f"static int pass{n}({_WORDS}, char* workspace, i64 task, i64 tasks) {{")
            lines += [*head, *self.arrays.values(), *body, "  return 0;", "}"]
        lines += [f'extern "C" int kernel({_WORDS}) {{', *head]
        lines.append(
            f"  char* const memory = {needed} ? (char*)__builtin_malloc({needed} + 64) : 0;"
        )
        lines.append("  char* const workspace = (char*)((u64(memory) + 63) / 64 * 64);")
        lines += [f"  int fault = {needed} && !memory ? -1 : 0;", *calls]
        lines += ["  __builtin_free(memory);", "  return fault;", "}", ""]
        return Program("\n".join(lines), self.printer.recipe)

    def _reserve(self, value: Value, kind: str, count: Expr, size: int) -> None:
        place = f"workspace + {self.size(self.workspace)}"
        self.arrays[value] = f"  auto* const all_{self.names[value]} = ({kind}*)({place});"
        self.workspace += (count * size + 63) // 64 * 64

    def _total(self, value: Reduction | Prefix) -> str:
        widens = value.op == "sum" and value.dtype is DType.F32
        return reducer(value, "f64" if widens else None)

    def _roots(self, phase: int) -> list[Value]:
        """What the loop over the columns makes in one pass."""
        phases = self.kernel.phases
        looped = (Level.ELEMENT, Level.SEGMENT)
        roots: list[Value] = [w for w in self.kernel.writes if w.level in looped] + self.down  # type: ignore[operator]
        return [v for v in roots if phases[v] == phase] + [
            v for v in self.along if phases[v] == phase + 1
        ]

    def _worth_keeping(self) -> list[Value]:
        kernel, seen, kept = self.kernel, set[Value](), []
        for phase in range(max(kernel.phases.values()) + 1):
            inputs = [arg for root in self._roots(phase) for arg in root.args]
            for value in reversed(kernel.needed(inputs, {*self.along, *kept})):
                cost = PRIMITIVES[value.op].cost if isinstance(value, Op) else 0
                costly = cost >= _WORTH_KEEPING or isinstance(value, Random)
                if value in seen and costly and self.values.is_vector(value):
                    kept.append(value)
            seen.update(kernel.needed(inputs, self.along))
        return kept

    # Loops

    def _coordinates(self, axes: Sequence[Axis], flat: str) -> None:
        for position, axis in enumerate(axes):
            faster = product(later.extent for later in axes[position + 1 :])
            digit = self.printer.divide(flat, faster)
            digit += f" % {self.size(axis.extent)}" if position else ""
            self.code(f"const I {self.printer.atoms[axis]} = {digit};")

    def _rows(self, passes: Sequence[int]) -> None:
        kernel, code, size = self.kernel, self.code, self.size
        batch, rows, _ = kernel.extents
        row_parts, column_parts = size(ROW_PARTS.expr), size(COLUMN_PARTS.expr)
        code(
            f"const I column_part = task % {column_parts}, group = task / {column_parts};",
            f"const I row_part = group % {row_parts}, batch = group / {row_parts};",
            f"const I begin = sw::share({size(self.vectors)}, column_part, {column_parts});",
            f"const I end = sw::share({size(self.vectors)}, column_part + 1, {column_parts});",
            f"const I last_row = sw::share({size(rows)}, row_part + 1, {row_parts});",
        )
        self._coordinates(kernel.batch, "batch")
        for value in self.down:
            name, first = (
                self.names[value],
                f"(row_part * {size(batch)} + batch) * {size(self.vectors)}",
            )
            code(f"auto* const own_{name} = all_{name} + {first};")
            code(f"for (I k = begin; k < end; ++k) own_{name}[k] = own_{name}->empty();")
        for name in map(self.names.get, self.kept):
            code(f"auto* const own_{name} = all_{name} + task * {size(self.vectors)};")
        first_row = f"sw::share({size(rows)}, row_part, {row_parts})"
        with code.block(f"for (I row = {first_row}; row < last_row; ++row)"):
            self._coordinates(kernel.rows, "row")
            known: set[Value] = set()
            stored: set[Value] = set()
            for value in self.along if self.splits_rows else ():
                if kernel.phases[value] <= passes[0]:
                    self._gather_parts(value)
                    known.add(value)
            for phase in passes:
                self._pass(phase, known, stored)

    def _gather_parts(self, value: Reduction) -> None:
        name, parts = self.names[value], self.size(COLUMN_PARTS.expr)
        self.code(
            f"auto total_{name} = {self._total(value)}::empty();",
            f"for (I k = 0; k < {parts}; ++k) total_{name}.merge(all_{name}[row * {parts} + k]);",
            f"const {value.dtype} {name} = total_{name}.result();",
        )

    def _pass(self, phase: int, known: set[Value], stored: set[Value]) -> None:
        kernel, code, roots = self.kernel, self.code, self._roots(phase)
        writes = [w for w in kernel.writes if w.level is Level.ROW and kernel.phases[w] == phase]
        for value in kernel.needed([*roots, *writes], known | stored):
            if value in writes:
                with code.block("if (column_part == 0)"):
                    self.values.emit(value)
            elif value not in roots and kernel.varies_with[value].isdisjoint(kernel.columns):
                self.values.emit(value)
                known.add(value)
        if not roots:
            return
        totals = [value for value in self.along if value in roots]
        scans = [v for v in kernel.needed(roots, known) if isinstance(v, Prefix)]
        code(*(f"auto total_{self.names[v]} = {self._total(v)}::empty();" for v in totals))
        with code.block():
            code(*(f"auto carry_{self.names[v]} = {self._total(v)}::empty();" for v in scans))
            self._columns(roots, known, stored)
        for value in totals:
            name = self.names[value]
            if self.splits_rows:
                code(
                    f"all_{name}[row * {self.size(COLUMN_PARTS.expr)} + column_part] = total_{name};"
                )
            else:
                code(f"const {value.dtype} {name} = total_{name}.result();")
                known.add(value)

    def _columns(self, roots: list[Value], known: Collection[Value], stored: set[Value]) -> None:
        """Loop over the vectors from `begin` to `end`, a run of the last axis at a time."""
        kernel, code, known = self.kernel, self.code, set(known)
        if not kernel.columns:
            with code.block("if (begin < end)"):
                for value in kernel.needed(roots, known):
                    self.values.emit(value)
            return
        totals = [value for value in self.along if value in roots]
        with code.block("for (I start = begin, stop; start < end; start = stop)"):
            run = self.size(self.run_vectors)
            outer = self.printer.divide("start", self.run_vectors) if kernel.columns[1:] else "0"
            code(f"const I outer = {outer}, origin = outer * {run};")
            code(f"stop = sw::min(end, origin + {run});")
            if totals and not kernel.segment:
                code(f"stop = sw::min(stop, start + {_BLOCK});")
            self._coordinates(kernel.columns[:-1], "outer")
            todo = kernel.needed(roots, known | stored)
            segments = [value for value in kernel.reductions(Level.SEGMENT) if value in todo]
            for goals in [*([segment] for segment in segments), roots]:
                self._run(goals, known, stored)

    def _run(self, goals: list[Value], known: set[Value], stored: set[Value]) -> None:
        kernel, code = self.kernel, self.code
        reducing = [v for v in goals if isinstance(v, Reduction)]
        local = [v for v in reducing if v.level is not Level.COLUMN]
        todo = kernel.needed(goals, known | stored)
        for value in [v for v in todo if v not in reducing and not self.values.is_vector(v)]:
            self.values.emit(value)
            known.add(value)
        todo = [value for value in todo if value not in known]
        recalled = dict.fromkeys(arg for value in todo for arg in value.args if arg in stored)
        for value in local:
            kind = reducer(value, f"sw::Vec<{value.args[0].dtype}>")
            code(f"auto lanes_{self.names[value]} = {kind}::empty();")

        def step() -> None:
            for value in recalled:
                if value in self.down:
                    self._gather_column(value)
                else:
                    code(f"const auto {self.names[value]} = own_{self.names[value]}[k];")
            for value in todo:
                name = self.names[value]
                if value in reducing:
                    total = f"lanes_{name}" if value in local else f"own_{name}[k]"
                    operands = ", ".join(map(self.values.vector, value.args))
                    code(f"sw::accumulate({total}, count, {operands});")
                else:
                    self.values.emit(value)
                    if value in self.kept:
                        code(f"own_{name}[k] = {name};")

        if todo:
            self._vectors(step)
        stored.update(value for value in todo if value in self.kept)
        for value in local:
            name = self.names[value]
            if value.level is Level.ROW:
                code(f"sw::gather_block(total_{name}, sw::across_lanes(lanes_{name}));")
            else:
                code(f"const {value.dtype} {name} = sw::across_lanes(lanes_{name}).result();")
                known.add(value)

    def _vectors(self, step: Callable[[], None]) -> None:
        last = self.kernel.columns[-1]
        extent, position = self.size(last.extent), self.printer.atoms[last]
        place = f"const I {position} = (k - origin) * {self.lanes};"
        with self.code.block():
            self.code(f"I k = start, whole = sw::min(stop, origin + {extent} / {self.lanes});")
            with self.code.block("for (; k < whole; ++k)"):
                self.code(place, "const sw::Full count;")
                step()
            if last.extent % self.lanes != 0:
                with self.code.block("if (k < stop)"):
                    self.code(place, f"const int count = {extent} - {position};")
                    step()

    def _gather_column(self, value: Value) -> None:
        name, batch = self.names[value], self.size(self.kernel.extents[0])
        part = f"all_{name}[(part * {batch} + batch) * {self.size(self.vectors)} + k]"
        self.code(
            f"auto total_{name} = all_{name}->empty();",
            f"for (I part = 0; part < {self.size(ROW_PARTS.expr)}; ++part) total_{name}.merge({part});",
            f"const auto {name} = total_{name}.result();",
        )

    def _finish_columns(self) -> None:
        writes: list[Write] = [w for w in self.kernel.writes if w.level is Level.COLUMN]
        vectors = self.size(self.vectors)
        self.code(f"const I begin = sw::share({vectors}, task, tasks);")
        self.code(f"const I end = sw::share({vectors}, task + 1, tasks);")
        with self.code.block(
            f"for (I batch = 0; batch < {self.size(self.kernel.extents[0])}; ++batch)"
        ):
            self._coordinates(self.kernel.batch, "batch")
            self.kept = []
            self._columns(list(writes), (), set(self.down))


_WORDS = "const sw::Word* p, const sw::Word* s"
