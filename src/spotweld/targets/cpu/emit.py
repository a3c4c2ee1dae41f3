"""Writes the C++ for a Kernel: loops over rows, and over vectors of columns.

A kernel is a few steps that run one after the other. Each is a function that launch.h calls once
for each of its independent tasks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ONE, ZERO, Axis, Expr, as_expr, maximum, minimum, product
from spotweld.ir.kernel import Level, Load, Prefix, Reduction, Value, Write, stride_along
from spotweld.ir.overflow import RareSum
from spotweld.targets.cpu.index_set_splitting import Stretch, find_stretches
from spotweld.targets.cpu.kernel_config import (
    COLUMN_PARTS,
    FINISH_PARTS,
    PARTIALS,
    PITCH,
    ROW_PARTS,
    TILE_COLUMNS,
    WORKERS,
    LoopNest,
)
from spotweld.targets.cpu.loop_fission import Sweep, Sweeps
from spotweld.targets.cpu.loop_interchange import RunningTotal
from spotweld.targets.cpu.prefetch import looked_up_rows, prefetches
from spotweld.targets.cpu.values import SizePrinter, ValueWriter
from spotweld.targets.printer import Code, Recipe, fold_type, reducer, reducer_size

_PARAMETERS = "const sw::Word* p, const sw::Word* s, char* workspace, i64 task, i64 worker"
_BLOCK = 256  # additions that a float32 accumulator takes before its total moves on
_SHORT_ROW = 8  # vectors, up to which a row is worth code of its own length
_SMALL_CONSTANT = 16
_CACHE_LINE = 64


@dataclass(frozen=True)
class Source:
    source: str
    recipe: Recipe
    workspace: Expr  # in bytes
    tasks: list[Expr]  # of each step; step n is the function `step{n}`


def emit(nest: LoopNest, splits_rows: bool) -> Source:
    return _Emitter(nest, splits_rows).emit()


def source_of(
    steps: Sequence[tuple[list[str], Expr]],
    printer: SizePrinter,
    arrays: list[str],
    workspace: Expr,
) -> Source:
    """Each step is a body and its number of tasks. `arrays` declares the parts of the workspace."""
    head, lines = [*printer.declarations(), *arrays], []
    for n, (body, _) in reversed(list(enumerate(steps))):  # a step may call the next
        lines += [f'extern "C" SW_APART int step{n}({_PARAMETERS}) {{', *head, *body]
        lines += ["  return 0;", "}", ""]
    return Source("\n".join(lines), printer.recipe, workspace, [count for _, count in steps])


class _Emitter:
    def __init__(self, nest: LoopNest, splits_rows: bool) -> None:
        self.nest, self.kernel, self.splits_rows = nest, nest.kernel, splits_rows
        kernel = self.kernel
        self.whole_rows = kernel.schedule == "row" and not splits_rows
        # The number of vectors, if a row is a single run of known length.
        self.length = nest.vectors.constant if self.whole_rows and not kernel.columns[1:] else None
        self.is_short = self.length is not None and self.length <= _SHORT_ROW
        largest = _SHORT_ROW * nest.lanes if self.is_short else _SMALL_CONSTANT
        if nest.is_unrolled:  # with room for an offset, and for both sides of a reflection
            largest = 4 * nest.run_vectors.hint * nest.lanes
        self.printer, self.code = SizePrinter(kernel, largest), Code()
        self.values = ValueWriter(nest, self.printer, self.code)
        self.names, self.size = self.values.names, self.printer.size
        self.plan = Sweeps(nest, has_scratch=not splits_rows)
        self.stretches = find_stretches(nest)
        self.along, self.down = kernel.reductions(Level.ROW), kernel.reductions(Level.COLUMN)
        self.finishes_columns = bool(self.down) and not nest.scans_down
        # In memory, a lone vector of totals would wait for its own store in each row.
        self.holds_totals = nest.vectors == 1
        self.workspace, self.arrays = ZERO, list[str]()

    def emit(self) -> Source:
        self._reserve_workspace()
        batch, phases = self.kernel.extents[0], range(max(self.kernel.phases.values()) + 1)
        tasks = batch * ROW_PARTS.expr * COLUMN_PARTS.expr
        steps: list[tuple[list[str], Expr]] = []
        if self.nest.is_blocked:
            walk = self._blocked_rows if self.along else self._tiles
            steps.append((self._function(walk), tasks))
        elif self.splits_rows:
            steps += [(self._function(self._rows, [phase]), tasks) for phase in phases]
        else:
            steps.append((self._function(self._rows, phases), tasks))
        if self.finishes_columns:  # with one part, the first step has finished its columns itself
            merges = minimum(ROW_PARTS.expr - 1, ONE) * batch * FINISH_PARTS.expr
            steps.append((self._function(self._finish_columns), merges))
        return source_of(steps, self.printer, self.arrays, self.workspace)

    def _function(self, write: Callable[..., None], *args: object) -> list[str]:
        self.code.lines = []
        streams = filter(self.values.has_stream, self.kernel.body)
        self.code(*(f"sw::RandomStream stream_{self.names[value]};" for value in streams))
        write(*args)
        return self.code.lines

    # Workspace

    def _reserve_workspace(self) -> None:
        nest, vector = self.nest, self.nest.vector_bytes
        for value in self.down:
            size = PARTIALS.expr * reducer_size(value) * nest.lanes
            self._reserve(f"all_{self.names[value]}", self._lanes(value), size)
        for value in self.along if self.splits_rows else ():
            size = self.kernel.extents[1] * COLUMN_PARTS.expr * 16
            self._reserve(f"all_{self.names[value]}", self._total(value), size)
        for row in sorted({h.scratch for h in self.plan.homes.values() if h.output is None}):
            self._reserve(f"scratch{row}", "char", nest.vectors * vector, each_worker=True)
        for load in nest.transposed:
            rows = nest.tile_rows if nest.is_blocked else nest.band_rows
            name, size = f"tile_{self.names[load]}", as_expr(rows * self._tile_pitch * vector)
            self._reserve(name, f"sw::Vec<{load.dtype}>", size, each_worker=True)

    def _reserve(self, name: str, kind: str, size: Expr, each_worker: bool = False) -> None:
        size = (size + _CACHE_LINE - 1) // _CACHE_LINE * _CACHE_LINE
        place = f"workspace + {self.size(self.workspace)}"
        place += f" + worker * {self.size(size)}" if each_worker else ""
        self.arrays.append(f"  auto* const {name} = ({kind}*)({place});")
        self.workspace += size * WORKERS.expr if each_worker else size

    @property
    def _tile_pitch(self) -> int:
        """In vectors. It is odd, so that the rows of a tile fall in different sets of the cache."""
        nest = self.nest
        return (TILE_COLUMNS // nest.lanes if nest.is_blocked else nest.run_vectors.hint) | 1

    def _lanes(self, value: Reduction) -> str:
        return reducer(value, f"sw::Vec<{value.args[0].dtype}>")

    def _column(self, value: Reduction) -> str:
        """The accumulator of vector `k`."""
        name = self.names[value]
        return f"down_{name}" if self.holds_totals else f"all_{name}[own + k]"

    def _total(self, value: Reduction) -> str:
        return reducer(value, "f64" if self._sums_in_blocks(value) else None)

    def _sums_in_blocks(self, value: Reduction) -> bool:
        is_long = self.length is None or self.length > _BLOCK
        return is_long and value.op == "sum" and value.dtype is DType.F32

    # Coordinates

    def _coordinates(self, axes: Sequence[Axis], flat: str) -> None:
        """Declares the axes, at a position in their product."""
        for position, axis in enumerate(axes):
            faster = product(later.extent for later in axes[position + 1 :])
            digit = flat if faster == 1 else f"sw::quotient<I>({flat}, {self.size(faster)})"
            digit += f" % sw::max<I>({self.size(axis.extent)}, 1)" if position else ""
            self.code(f"I {self.printer.atoms[axis]} = {0 if flat == '0' else digit};")

    def _advance(self, axes: Sequence[Axis]) -> None:
        """Moves the axes to the next position, which is quicker than dividing again."""
        if axes:
            text = f"++{self.printer.atoms[axes[0]]};"
            for axis in axes[1:]:
                name = self.printer.atoms[axis]
                text = f"if (++{name} == {self.size(axis.extent)}) {{ {name} = 0; {text} }}"
            self.code(text)

    def _share(self, names: tuple[str, str], total: Expr, part: str, parts: Expr) -> None:
        for name, bound in zip(names, (part, f"{part} + 1"), strict=True):
            self.code(
                f"const I {name} = SW_SHARE({self.size(total)}, {bound}, {self.size(parts)});"
            )

    def _own_columns(self, parts: Expr) -> None:
        """Takes the fastest digit off `task`, for the vectors from `begin` to `end`."""
        self.code(f"const I part = task % {self.size(parts)}, group = task / {self.size(parts)};")
        if self.nest.slabs == 1:
            self._share(("begin", "end"), self.nest.vectors, "part", parts)
            return
        self._share(("first_slab", "end_slab"), self.nest.slabs, "part", parts)
        each = self.size(self.nest.vectors // maximum(self.nest.slabs, ONE))
        self.code(f"const I begin = first_slab * {each}, end = end_slab * {each};")

    def _own_partials(self, group: str) -> None:
        pitch, row_parts = self.size(PITCH.expr), self.size(ROW_PARTS.expr)
        reused = f"worker * {pitch} - begin"
        self.code(f"const I own = {row_parts} == 1 ? {reused} : {group} * {pitch};")

    # Steps

    def _rows(self, phases: Sequence[int]) -> None:
        kernel, code, row_parts = self.kernel, self.code, self.size(ROW_PARTS.expr)
        if self.whole_rows:
            code(f"const I group = task, begin = 0, end = {self.size(self.nest.vectors)};")
        else:
            self._own_columns(COLUMN_PARTS.expr)
        if kernel.schedule == "tile":
            self._phase(0, set())
            return
        self._share(("top", "bottom"), kernel.extents[1], f"group % {row_parts}", ROW_PARTS.expr)
        self._coordinates(kernel.batch, f"group / {row_parts}")
        self._coordinates(kernel.rows, "top")
        if self.down:
            self._own_partials("group")
        each = "for (I k = begin; k < end; ++k)"
        for value in self.down:
            start = "auto" if self.holds_totals else each
            code(f"{start} {self._column(value)} = {self._lanes(value)}::empty();")
        moments = [value for value in self.down if value.op == "m2"]
        code(*["I first_line = 0;"] * bool(self.nest.transposed))
        with code.block("for (I row = top; row < bottom; ++row)"):
            for load in self.nest.transposed:
                self._transpose_rows(load)
            for value in moments:
                code(f"const auto weight_{self.names[value]} = 1 / {value.dtype}(row - top + 1);")
            known: set[Value] = set()
            for value in self.along if self.splits_rows else ():
                if kernel.phases[value] <= phases[0]:
                    self._gather_parts(value)
                    known.add(value)
            for phase in phases:
                self._phase(phase, known)
            self._advance(kernel.rows)
        for value in moments:
            count = f"sw::splat<sw::Vec<{value.dtype}>>(bottom - top)"
            code(f"{each} {self._column(value)}.count = {count};")
        for value in self.down if self.holds_totals else ():
            code(f"{each} all_{self.names[value]}[own + k] = {self._column(value)};")
        if self.finishes_columns:
            code(f"if ({row_parts} == 1) return step1(p, s, workspace, task, worker);")

    def _transpose_rows(self, load: Load) -> None:
        """A strided load comes from a copy of the next few rows, or of its one row."""
        nest, code, size, name = self.nest, self.code, self.size, self.names[load]
        assert nest.across is not None and nest.last is not None
        across, is_due, line, count = self.printer.atoms[nest.across], "row == top", "0", "1"
        if moves := not nest.is_table(load):
            is_due += f" || {across} % {nest.band_rows} == 0"
            line = f"({across} - first_line)"
            left = f"{size(nest.across.extent)} - {across}"
            count = f"sw::min<I>({nest.band_rows} - {across} % {nest.band_rows}, {left})"
        with code.block(f"if ({is_due})"):
            code(
                f"const I {self.printer.atoms[nest.last]} = 0;",
                *[f"first_line = {across};"] * moves,
            )
            source = f"{self.values.address(load)}, {size(nest.step(load) or ZERO)}"
            tile = f"tile_{name}, {self._tile_pitch}"
            code(f"sw::stage_transposed({tile}, {source}, {count}, {size(nest.last.extent)});")
        code(f"auto* const line_{name} = tile_{name} + {line} * {self._tile_pitch};")

    def _gather_parts(self, value: Reduction) -> None:
        name, parts = self.names[value], self.size(COLUMN_PARTS.expr)
        self.code(
            f"auto total_{name} = {self._total(value)}::empty();",
            f"for (I k = 0; k < {parts}; ++k) total_{name}.merge(all_{name}[row * {parts} + k]);",
            f"const {value.dtype} {name} = total_{name}.result();",
        )

    def _tiles(self) -> None:
        """Walks blocks of a plane. Strided loads come from a transposed copy of the block."""
        nest, code, size = self.nest, self.code, self.size
        assert nest.across is not None
        (sweep,), (planes, downs, alongs) = self.plan.sweeps, nest.tiles
        height = size(nest.across.extent)
        self._share(("begin", "end"), planes * downs * alongs, "task", COLUMN_PARTS.expr)
        with code.block("for (I block = begin; block < end; ++block)"):
            others = [axis for axis in self.kernel.columns[:-1] if axis is not nest.across]
            self._coordinates(others, f"block / {size(downs * alongs)}")
            code(
                f"const I upper = block / {size(alongs)} % {size(downs)} * {nest.tile_rows};",
                f"const I lower = sw::min<I>(upper + {nest.tile_rows}, {height});",
                f"const I start = block % {size(alongs)} * {self._tile_pitch - 1};",
            )
            with self._rows_of_block():
                self._sweep(sweep, set())

    def _blocked_rows(self) -> None:
        """The same for reductions. Each row of a band keeps its totals from block to block."""
        nest, kernel, code, size = self.nest, self.kernel, self.code, self.size
        assert nest.across is not None
        (sweep,) = self.plan.sweeps
        kinds = {self.names[x]: f"sw::Relay<{self._lanes(x)}, 1>" for x in self.along}
        across, height = self.printer.atoms[nest.across], nest.tile_rows
        self._share(("top", "bottom"), kernel.extents[1], "task", ROW_PARTS.expr)
        with code.block("for (I row = top, taken; row < bottom; row += taken)"):
            self._coordinates(kernel.rows, "row")
            left = f"sw::min<I>(bottom - row, {size(nest.across.extent)} - {across})"
            code(f"taken = sw::min<I>({left}, {height});")
            code(f"const I upper = {across}, lower = upper + taken;")
            code(*(f"{kind} band_{name}[{height}];" for name, kind in kinds.items()))
            more = f"start < {size(nest.run_vectors)}; start += {self._tile_pitch - 1}"
            with code.block(f"for (I start = 0; {more})"), self._rows_of_block():
                code(*(f"{kind} lanes_{name};" for name, kind in kinds.items()))
                self._sweep(sweep, set())
                code(*(f"band_{x}[{across} - upper].next.merge(lanes_{x}.next);" for x in kinds))
            with code.block(f"for (; {across} < lower; ++{across})"):
                for name in kinds:
                    code(f"const auto {name} = band_{name}[{across} - upper].total().result();")
                writes = [write for write in kernel.writes if write.level is Level.ROW]
                for value in kernel.needed(writes, self.along):
                    self.values.emit(value)

    @contextmanager
    def _rows_of_block(self) -> Iterator[None]:
        """Transposes rows `upper` to `lower` from vector `start` on, and loops over them."""
        nest, code, size, pitch = self.nest, self.code, self.size, self._tile_pitch
        assert nest.across is not None and nest.last is not None
        across, last = self.printer.atoms[nest.across], self.printer.atoms[nest.last]
        code(
            f"const I origin = 0, stop = sw::min<I>(start + {pitch - 1}, {size(nest.run_vectors)});"
        )
        with code.block():
            code(f"const I {across} = upper, {last} = start * {nest.lanes};")
            width = f"sw::min<I>({size(nest.last.extent)} - {last}, {TILE_COLUMNS})"
            for load in nest.transposed:
                source = f"{self.values.address(load)}, {size(nest.step(load) or ZERO)}"
                tile = f"tile_{self.names[load]}, {pitch}"
                stage = f"sw::stage_transposed<{nest.prefetches_tiles:d}>"
                code(f"{stage}({tile}, {source}, lower - upper, {width});")
        with code.block(f"for (I {across} = upper; {across} < lower; ++{across})"):
            for name in map(self.names.get, nest.transposed):
                code(f"auto* line_{name} = tile_{name} + ({across} - upper) * {pitch} - start;")
            yield

    def _finish_columns(self) -> None:
        kernel, code, parts = self.kernel, self.code, self.size(ROW_PARTS.expr)
        self._own_columns(FINISH_PARTS.expr)
        self._coordinates(kernel.batch, "group")
        self._own_partials(f"group * {parts}")
        values = kernel.needed([w for w in kernel.writes if w.level is Level.COLUMN], self.down)

        def step() -> None:
            for name in map(self.names.get, self.down):
                merged = f"sw::merge_parts(all_{name} + own + k, {parts}, {pitch})"
                code(f"const auto {name} = {merged}.result();")
            for value in filter(self.nest.is_vector, values):
                self.values.emit(value)

        pitch = self.size(PITCH.expr)
        with self._runs(None):
            for value in values:
                if not self.nest.is_vector(value):
                    self.values.emit(value)
            self._vectors(step)

    # One row

    def _phase(self, phase: int, known: set[Value]) -> None:
        """One pass over the columns. `known` has the scalars in scope, and gains the new ones."""
        kernel, code = self.kernel, self.code
        sweeps = [sweep for sweep in self.plan.sweeps if sweep.phase == phase]
        values = [value for sweep in sweeps for value in sweep.values]
        totals = [value for value in self.along if value in values]
        writes = [w for w in kernel.writes if w.level is Level.ROW and kernel.phases[w] == phase]
        uniform = (v for v in values if kernel.varies_with[v].isdisjoint(kernel.columns))
        for value in kernel.needed({*uniform, *writes} - {*totals}, known):
            if self.splits_rows and value in writes:
                with code.block("if (part == 0)"):
                    self.values.emit(value)
            elif isinstance(value, Write) and not self.whole_rows:
                with code.block("if (begin < end)"):
                    self.values.emit(value)
            else:
                self.values.emit(value)
                known.add(value)
        if not sweeps or not kernel.columns:
            return
        for scan in (value for value in values if isinstance(value, Prefix)):
            code(f"sw::Scan<{fold_type(scan.op, scan.dtype)}> scan_{self.names[scan]};")
        self._reduce_row(sweeps, totals, set(known))
        for value in totals:
            name = self.names[value]
            if self.splits_rows:
                code(f"all_{name}[row * {self.size(COLUMN_PARTS.expr)} + part] = total_{name};")
            else:
                code(f"const {value.dtype} {name} = total_{name}.result();")
                known.add(value)

    def _reduce_row(self, sweeps: list[Sweep], totals: list[Reduction], known: set[Value]) -> None:
        code, ways = self.code, 1 if self.is_short else self._ways(sweeps[-1], len(totals))
        blocked = [value for value in totals if self._sums_in_blocks(value)]
        for value in totals:
            code(f"sw::Relay<{self._lanes(value)}, {ways}> lanes_{self.names[value]};")
        code(*(f"auto total_{self.names[v]} = {self._total(v)}::empty();" for v in blocked))
        with code.block():
            code(*(["I gathered = begin;"] if blocked else []))
            with self._runs(_BLOCK if blocked and not self.kernel.segment else None):
                for sweep in sweeps:
                    self._sweep(sweep, known)
                if blocked:
                    with code.block(f"if (stop == end || stop - gathered >= {_BLOCK})"):
                        code("gathered = stop;")
                        for name in map(self.names.get, blocked):
                            code(f"total_{name}.add(lanes_{name}.total().result());")
                            code(f"lanes_{name}.clear();")
        for value in totals:
            if value not in blocked:
                code(f"const auto total_{self.names[value]} = lanes_{self.names[value]}.total();")

    def _ways(self, sweep: Sweep, totals: int) -> int:
        """How many accumulators each total needs for a loop not to wait on them."""
        cost = self.nest.total_cost(sweep.values) + totals
        return 4 if cost <= 4 else 2 if cost <= 12 else 1

    @contextmanager
    def _runs(self, longest: int | None) -> Iterator[None]:
        """Cuts `begin` to `end` into pieces from `start` to `stop`, each in the run at `origin`."""
        code, outer, run = self.code, self.kernel.columns[:-1], self.size(self.nest.run_vectors)
        if not outer and not longest:
            code("const I origin = 0, start = begin, stop = end;")
            yield
            return
        if outer and not self.whole_rows:
            code(f"const I first_run = sw::quotient<I>(begin, {run});")
            self._coordinates(outer, "first_run")
            code(f"I origin = first_run * {run};")
        else:
            self._coordinates(outer, "0")
            code("I origin = 0;")
        with code.block("for (I start = begin, stop; start < end; start = stop)"):
            code(f"stop = sw::min(end, origin + {run});" if outer else "stop = end;")
            code(*([f"stop = sw::min(stop, start + {longest});"] if longest else []))
            yield
            if outer:
                with code.block(f"if (stop == origin + {run})"):
                    code("origin = stop;")
                    self._advance(outer)

    def _sweep(self, sweep: Sweep, known: set[Value]) -> None:
        code, todo = self.code, []
        for value in sweep.values:
            if self.nest.is_vector(value) or isinstance(value, Reduction):
                todo.append(value)
            elif value not in known:
                self.values.emit(value)
                known.add(value)
        segments = [v for v in todo if isinstance(v, Reduction) and v.level is Level.SEGMENT]
        for value in segments:
            code(f"sw::Relay<{self._lanes(value)}, 1> lanes_{self.names[value]};")

        def step() -> None:
            self._prefetch(sweep)
            for value in sweep.recalled:
                output = self.plan.homes[value].output
                place = f"sw::load({self.values.address(output)}, count)" if output else None
                code(f"const auto {self.names[value]} = {place or self._scratch(value)};")
            for value in todo:
                if isinstance(value, Reduction):
                    self._accumulate(value)
                else:
                    self.values.emit(value)
                    self._keep(value, sweep)

        if sweep.is_rare:
            wanted = " || ".join(dict.fromkeys(self.names[goal.args[1]] for goal in sweep.goals))
            with code.block(f"if (__builtin_expect({wanted}, 0))"):
                self._vectors(step)
        elif todo:
            self._vectors(step, [x for x in self.stretches if any(map(x.simplifies, todo))])
        for value in segments:
            name = self.names[value]
            code(f"const {value.dtype} {name} = lanes_{name}.total().result();")

    def _scratch(self, value: Value) -> str:
        return f"sw::held<{value.dtype}>(scratch{self.plan.homes[value].scratch}, k)"

    def _keep(self, value: Value, sweep: Sweep) -> None:
        home, name = self.plan.homes.get(value), self.names[value]
        if home and home.output is None:
            self.code(f"{self._scratch(value)} = {name};")
        elif home and home.output and home.output not in sweep.goals:
            self.code(f"sw::store({self.values.address(home.output)}, {name}, count);")

    def _accumulate(self, value: Reduction) -> None:
        args = value.args[:1] if isinstance(value, RareSum) else value.args
        name, operands = self.names[value], ", ".join(map(self.values.vector, args))
        if value.level is not Level.COLUMN:
            self.code(f"lanes_{name}.add(count, {operands});")
        elif value.op == "m2":
            self.code(f"sw::add_row({self._column(value)}, {operands}, weight_{name});")
        else:  # nothing reads the lanes past a tail
            self.code(f"{self._column(value)}.add({operands});")
        if isinstance(value, RunningTotal):
            self.code(f"const auto {name} = {self._column(value)}.result();")

    def _prefetch(self, sweep: Sweep) -> None:
        for access, distance in prefetches(self.nest, self.plan.sweeps, sweep, self.splits_rows):
            # Into L1, since on a Xeon a prefetch into L2 slows down what is there already.
            self.code(f"sw::prefetch<1>({self.values.address(access)} + {self.size(distance)});")
        for access, bind, picks, distance in looked_up_rows(self.nest, sweep):
            place = f"{self.printer.index(picks.index)} + {self.size(distance)}"
            last = self.size(self.kernel.buffers[picks.slot].span - 1)
            later = f"I(p{picks.slot}[sw::min<I>({place}, {last})]) - {self.names[bind]}"
            pitch = self.size(stride_along(access.index, bind.axis) or ZERO)
            self.code(f"sw::prefetch({self.values.address(access)} + ({later}) * {pitch});")

    def _vectors(self, step: Callable[[], None], stretches: Sequence[Stretch] = ()) -> None:
        last, lanes, code = self.nest.last, self.nest.lanes, self.code
        assert last is not None
        position, whole = self.printer.atoms[last], self.size(last.extent // lanes)
        place = f"const I {position} = (k - origin) * {lanes};"
        has_tail = last.extent % lanes != 0
        if self.nest.is_unrolled:
            for k, first in enumerate(range(0, last.extent.hint, lanes)):
                places = self.values.places = range(first, last.extent.hint)[:lanes]
                count = "sw::Full count" if len(places) == lanes else f"int count = {len(places)}"
                with code.block(f"if (const I k = origin + {k}; start <= k && k < stop)"):
                    code(f"const I {position} = {first};", f"const {count};")
                    step()
            return
        with code.block():
            code("I k = start;")
            code(f"const I whole = {f'sw::min(stop, origin + {whole})' if has_tail else 'stop'};")
            if whole != "0":
                with code.block("for (; k < whole; ++k)"):
                    code(place, "const sw::Full count;")
                    for stretch in stretches:
                        ends = self.size(stretch.low), self.size(stretch.high - lanes)
                        with code.block(f"if ({ends[0]} <= {position} && {position} <= {ends[1]})"):
                            self.values.stretch = stretch
                            step()
                            self.values.stretch = None
                            code("continue;")
                    step()
            if has_tail:
                with code.block("if (k < stop)"):
                    code(place, f"const int count = {self.size(last.extent % lanes)};")
                    step()
