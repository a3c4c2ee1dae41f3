"""Emits column reductions, in one block, in a cluster, or in two deterministic stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from spotweld.ir.dtypes import DType
from spotweld.ir.index import Expr, as_expr
from spotweld.ir.kernel import Kernel, Level, Load, Value, Write
from spotweld.targets.cuda.codegen.function import UNROLLED, Arena, Function, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig, Pass
from spotweld.targets.cuda.codegen.vector_codegen import Batch, Known, VectorCodegen
from spotweld.targets.cuda.vectorization import FlatKernel, Spread, VectorFacts
from spotweld.targets.printer import reducer, reducer_size

_FINISH_THREADS, _MOST_PART_WORDS = 256, 68


def _each_total(vector: int) -> str:
    return f"{UNROLLED.format('n', vector)} if (down.has(n))"


class ColumnTotals:
    """The accumulators of a kernel's column reductions, and their way to the results."""

    def __init__(
        self, flat: FlatKernel, config: KernelConfig, workspace: Arena, in_two_stages: bool
    ) -> None:
        self.flat, self.kernel, self.config = flat, flat.kernel, config
        self.values = self.kernel.reductions(Level.COLUMN)
        self.writes = [write for write in self.kernel.writes if write.level is Level.COLUMN]
        self.vector = config.lanes.vector
        self.vectors = ceil_div(self.kernel.extents[2], self.vector)
        self.in_two_stages = in_two_stages
        count = config.row_parts * self.kernel.extents[0] * self.vectors * self.vector
        self.starts = {
            value: workspace.take(count * reducer_size(value) * self.in_two_stages)
            for value in self.values
        }

    def declare(self, codegen: VectorCodegen, count: int) -> None:
        for value in self.values:
            name, kind = codegen.names[value], f"sw::Totals<{reducer(value)}, {codegen.vector}>"
            codegen.code(f"{kind} down_{name}[{count}];")
            codegen.code(f"{UNROLLED.format('u', count)} down_{name}[u] = {kind}::empty();")

    def merge_block(self, codegen: VectorCodegen, count: int, width: Expr, height: Expr) -> None:
        """Defines `down`, which says where the totals then are."""
        function, size = codegen.function, codegen.function.size
        largest = max(map(reducer_size, self.values))
        function.shared_array("scratch", "char", height * (width + 1) * codegen.vector * largest)
        codegen.code(f"const sw::Down<{codegen.vector}> down{{{size(width)}, {size(height)}}};")
        for value in self.values:
            arguments = f"down_{codegen.names[value]}[u], x, y, scratch"
            codegen.code(f"{UNROLLED.format('u', count)} down.merge({arguments});")

    def merge_cluster(self, codegen: VectorCodegen) -> None:
        """Follows `merge_block`. Only the first block goes on."""
        code, size, config = codegen.code, codegen.function.size, self.config
        columns, names = config.threads_x * self.vector, [codegen.names[v] for v in self.values]
        code("sw::cluster_wait();")
        for value, name in zip(self.values, names, strict=True):
            room = config.cluster * columns * reducer_size(value)
            codegen.function.shared_array(f"sent_{name}", reducer(value), room)
            code(f"down.send(down_{name}[0], sent_{name}, part);")
        code("sw::cluster_arrive(), sw::cluster_wait();", "if (part) return;")
        shape = f"{size(config.cluster)}, {size(columns)}"
        code(*(f"down.collect(down_{name}[0], sent_{name}, {shape});" for name in names))

    def save(
        self, codegen: VectorCodegen, count: int, place: Callable[[], None], line: str
    ) -> None:
        """Leave this block's totals as line `line` of the partial results."""
        code, slots, vector = codegen.code, self.slots(codegen, line), self.vector
        if self.config.threads_y == 1:
            with code.block(UNROLLED.format("u", count)):
                place()
                code(*(f"if (ok) {slots[v]} = down_{codegen.names[v]}[u];" for v in self.values))
            return
        self.merge_block(codegen, count, self.config.threads_x, self.config.threads_y)
        with code.block(f"{UNROLLED.format('u', count)} {_each_total(vector)}"):
            code(f"const int x = down.column(n) / {vector}, l = down.column(n) % {vector};")
            place()
            for value, slot in slots.items():
                own = f"down_{codegen.names[value]}[u].lane[n]"
                code(f"if (ok && down.owns(n)) {slot}.lane[l] = {own};")

    def slots(self, codegen: VectorCodegen, line: str) -> dict[Value, str]:
        """Where the partial results of the vector at column `first` lie."""
        function = codegen.function
        for value, start in self.starts.items():
            kind = f"sw::Totals<{reducer(value)}, {self.vector}>"
            function.workspace_array(f"parts_{codegen.names[value]}", kind, start)
        slot = f"i64({line}) * {function.size(self.vectors)} + first / {self.vector}"
        return {value: f"parts_{codegen.names[value]}[{slot}]" for value in self.values}

    def write_results(
        self, codegen: VectorCodegen, place: Callable[[], None], lane: str, ragged: bool = False,
        site: int = 0, loaded: Known | None = None,
    ) -> None:  # fmt: skip
        own = f"[{site}].lane[{lane}].result()"
        known: Known = {v: f"down_{codegen.names[v]}{own}" for v in self.values} | (loaded or {})
        with codegen.code.block():
            codegen.run(Batch(1, place, ragged, self.writes), known)

    def write_merged_results(self, codegen: VectorCodegen, start: str, site: int = 0) -> None:
        """Follows a merge of the columns from `start` on."""
        code, end = codegen.code, codegen.function.size(codegen.kernel.extents[2])
        singly = VectorCodegen(codegen.function, codegen.flat, VectorFacts.scalar(codegen.kernel))

        def place() -> None:
            code(f"const I first = {start} + down.column(n);")
            code(f"const bool ok = down.owns(n) && first < {end};")

        with code.block(_each_total(codegen.vector)):
            self.write_results(singly, place, "n", site=site)

    def second_stage(self) -> Pass:
        """Merges the lines of partial results, and computes what follows from them."""
        batch, _, columns = self.kernel.extents
        merged = replace(self.kernel, batch=(), columns=self.kernel.batch + self.kernel.columns)
        function = Function(merged, self.config)
        codegen = VectorCodegen(function, FlatKernel(merged), VectorFacts.scalar(merged))
        code, size = function.code, function.size
        pitch, height = self.vectors * self.vector, self.config.merging_threads
        width = _FINISH_THREADS // height
        function.split("sw::thread_index()", as_expr(width), "y", "x")
        code(f"const I column = I(block) * {width} + x;")
        plane = function.printer.divide("column", columns)
        code(f"const I slot = column + {plane} * {size(pitch - columns)};")
        self.declare(codegen, 1)

        def place() -> None:
            """Of the thread that will have a column's total."""
            code(f"const sw::Down<1> owner{{{width}, {height}}};")
            code(f"const I first = I(block) * {width} + owner.column(0);")
            code(f"const bool ok = owner.owns(0) && first < {size(batch * columns)};")

        # Other operands, such as running statistics, come from far, so their loads start first.
        needed, loaded = merged.needed(self.writes, self.values), Known()
        if loads := [x for x in needed if isinstance(x, Load) and not x.args]:
            codegen.run(Batch(1, place, goals=loads, keep=loads), loaded)
        for value, start in self.starts.items():
            function.workspace_array(
                f"parts_{codegen.names[value]}", f"const {reducer(value)}", start
            )
        # The parts come from L2, so a thread asks for as many at once as its registers hold.
        parts, words = self.config.row_parts, sum(map(reducer_size, self.values)) // 4
        count = max(min(_MOST_PART_WORDS // words, 17 if height == 32 else 2), 1)
        count = min(count, ceil_div(parts, height).constant or count)
        inside = f"part + n * {height} < {size(parts)} && column < {size(batch * columns)}"
        each, names = UNROLLED.format("n", count), [codegen.names[v] for v in self.values]
        code('_Pragma("unroll 1")')
        with code.block(f"for (int part = y; part < {size(parts)}; part += {count * height})"):
            at = f"i64(part + n * {height}) * {size(batch * pitch)} + slot"
            for value, name in zip(self.values, names, strict=True):
                code(f"{reducer(value)} some_{name}[{count}];")
                own = f"{inside} ? parts_{name}[{at}] : {reducer(value)}::empty()"
                code(f"{each} some_{name}[n] = {own};")
            code(*(f"down_{name}[0].lane[0].merge(sw::merged(some_{name}));" for name in names))
        if height > 1:
            self.merge_block(codegen, 1, as_expr(width), as_expr(height))
        self.write_results(codegen, place, "0", loaded=loaded)
        return function.finish(ceil_div(batch * columns, width), _FINISH_THREADS)


def scatters_down(kernel: Kernel) -> list[Write]:
    """The scatter-adds that rows reach through lookups alone, so that sorted rows make runs."""
    if kernel.schedule != "tile" or kernel.segment:
        return []
    adds = (x for x in kernel.writes if x.combine == "sum" and x.dtype is DType.F32)
    return [x for x in adds if len(x.args) > 1 and x.index.axes.isdisjoint(kernel.rows)]


def emit_column(flat: FlatKernel, config: KernelConfig) -> Emitted:
    kernel, function, workspace = flat.kernel, Function(flat.kernel, config), Arena()
    codegen, code, size = VectorCodegen(function, flat, config.lanes), function.code, function.size
    totals = ColumnTotals(flat, config, workspace, config.split)
    _, rows, columns = kernel.extents
    tiles, ragged = ceil_div(totals.vectors, config.threads_x), config.lanes.ragged
    band = config.threads_y * config.unroll
    function.split("sw::thread_index()", config.threads_x, "y", "x")
    if config.clustered:
        function.split("block", config.cluster, "tile", "part")
        code("sw::cluster_started();")
    else:
        function.split("block", tiles, "part", "tile")
    code(f"const I start = I(tile) * {size(config.threads_x * codegen.vector)};")

    runs = {write: f"run_{codegen.names[write]}" for write in scatters_down(kernel)}

    def place(condition: str = "true") -> None:
        code(f"const I first = start + x * {codegen.vector};")
        code(f"const bool ok = first < {size(columns)} && {condition};")

    def place_in_row() -> None:
        code(f"const I row = top + u * {1 if runs else size(config.threads_y)};")
        place(f"row < {'end' if runs else size(rows)}")
        function.coordinates(flat.rows, "row")

    sums: dict[Value, str] = {v: f"down_{codegen.names[v]}[0].lane[l]" for v in totals.values}
    writes = [write for write in kernel.writes if write.level is Level.ELEMENT]
    batch = Batch(config.unroll, place_in_row, ragged, writes, sums, runs=runs)
    known: Known = {}
    codegen.scalars(codegen.needs(batch, known), known, kernel.axes, "true")
    todo = codegen.needs(batch, known)
    steady = {value for value in todo if kernel.varies_with[value].isdisjoint(kernel.rows)}
    used = {
        x for value in [*todo, *sums] if value not in steady or value in sums for x in value.args
    }
    if kept := [value for value in todo if value in steady and value in used]:
        codegen.run(Batch(1, lambda: place(f"0 < {size(rows)}"), ragged, kept, keep=kept), known)
        known |= {value: known[value].replace("[u]", "[0]") for value in kept}
    totals.declare(codegen, 1)
    part = "(part)" if totals.values else function.from_the_end("part", config.row_parts)
    top, step = f"I{part} * {size(band)} + y", size(band * config.row_parts)
    end = size(rows)
    if runs:  # a thread takes neighbouring rows, since they are the likeliest to meet
        each = size(ceil_div(rows, config.row_parts * config.threads_y))
        code(f"const I begin = (I{part} * {size(config.threads_y)} + y) * {each};")
        code(f"const I end = sw::min(I(begin + {each}), I({end}));")
        top, end, step = "begin", "end", str(config.unroll)
    for write, name in runs.items():
        lanes = codegen.vector if codegen.spread[write] is Spread.PACKED else 1
        code(f"sw::Run<{lanes}> {name}[{codegen.vector // lanes}] = {{}};")
    code('_Pragma("unroll 1")')
    with code.block(f"for (I top = {top}; top < {end}; top += {step})"):
        # Whole vectors have one count. Once the compiler sees that, they share its reciprocal too.
        for name in (codegen.names[x] for x in totals.values if x.op == "m2" and not ragged):
            own = f"down_{name}[0].lane"
            code(f"{UNROLLED.format('l', codegen.vector)} {own}[l].count = {own}[0].count;")
        codegen.run_loads_first(batch, known)
    code(*(f"SW_UNROLL for (const auto& run : {name}) run.deposit();" for name in runs.values()))
    if totals.values and config.split:
        totals.save(codegen, 1, place, "part")
    elif totals.values and (config.threads_y != 1 or config.clustered):
        totals.merge_block(codegen, 1, config.threads_x, config.threads_y)
        if config.clustered:
            totals.merge_cluster(codegen)
        totals.write_merged_results(codegen, "start")
    elif totals.values:
        totals.write_results(codegen, place, "l" if codegen.vector > 1 else "0", ragged)
    passes = [function.finish(tiles * config.row_parts)]
    if totals.values and config.split:
        passes.append(totals.second_stage())
    return Emitted(tuple(passes), workspace.size)
