"""Emits column reductions, in one launch or in two deterministic stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from spotweld.ir.index import Expr, as_expr
from spotweld.ir.kernel import Level, Value
from spotweld.targets.cuda.form import Emitted, Form, Pass
from spotweld.targets.cuda.function import UNROLLED, Arena, Function, ceil_div
from spotweld.targets.cuda.lanes import FlatKernel, LaneFacts, Spread
from spotweld.targets.cuda.sites import Batch, Known, Sites
from spotweld.targets.printer import reducer, reducer_size

_FINISH_X, _FINISH_Y = 8, 32


class ColumnTotals:
    """The accumulators of a kernel's column reductions, and their way to the results."""

    def __init__(self, flat: FlatKernel, form: Form, workspace: Arena) -> None:
        self.flat, self.kernel, self.form = flat, flat.kernel, form
        self.values = self.kernel.reductions(Level.COLUMN)
        self.writes = [write for write in self.kernel.writes if write.level is Level.COLUMN]
        self.vector = form.lanes.vector
        self.vectors = ceil_div(self.kernel.extents[2], self.vector)
        self.in_two_stages = form.split or self.kernel.schedule == "row"
        count = form.row_parts * self.kernel.extents[0] * self.vectors * self.vector
        self.starts = {
            value: workspace.take(count * reducer_size(value) * self.in_two_stages)
            for value in self.values
        }

    def declare(self, sites: Sites, count: int) -> None:
        for value in self.values:
            name, kind = sites.names[value], f"sw::Totals<{reducer(value)}, {sites.vector}>"
            sites.code(f"{kind} down_{name}[{count}];")
            sites.code(f"{UNROLLED.format('u', count)} down_{name}[u] = {kind}::empty();")

    def merge_block(self, sites: Sites, count: int, width: Expr, height: Expr) -> None:
        function, size = sites.function, sites.function.size
        largest = max(map(reducer_size, self.values))
        function.shared_array("scratch", "char", height // 2 * width * sites.vector * largest)
        for value in self.values:
            arguments = (
                f"down_{sites.names[value]}[u], x, y, {size(width)}, {size(height)}, scratch"
            )
            sites.code(f"{UNROLLED.format('u', count)} sw::down_block({arguments});")

    def save(self, sites: Sites, count: int, place: Callable[[], None], line: str) -> None:
        """Leave this block's totals as line `line` of the partial results."""
        slots = self.slots(sites, line)
        with sites.code.block(UNROLLED.format("u", count)):
            place()
            sites.code(*(f"if (ok) {slots[v]} = down_{sites.names[v]}[u];" for v in self.values))

    def slots(self, sites: Sites, line: str) -> dict[Value, str]:
        """Where the partial results of the vector at column `first` lie."""
        function = sites.function
        for value, start in self.starts.items():
            kind = f"sw::Totals<{reducer(value)}, {self.vector}>"
            function.workspace_array(f"parts_{sites.names[value]}", kind, start)
        slot = f"i64({line}) * {function.size(self.vectors)} + first / {self.vector}"
        return {value: f"parts_{sites.names[value]}[{slot}]" for value in self.values}

    def write_results(self, sites: Sites, place: Callable[[], None], ragged: bool) -> None:
        lane = "l" if sites.vector > 1 else "0"
        known: Known = {v: f"down_{sites.names[v]}[0].lane[{lane}].result()" for v in self.values}
        with sites.code.block():
            sites.run(Batch(1, place, ragged, self.writes), known)

    def second_stage(self) -> Pass:
        """Merges the lines of partial results, and computes what follows from them."""
        batch, _, columns = self.kernel.extents
        merged = replace(self.kernel, batch=(), columns=self.kernel.batch + self.kernel.columns)
        function = Function(merged, self.form)
        facts = LaneFacts(
            1, (Spread.UNIFORM,) * len(merged.body), 0, frozenset(), frozenset(), ragged=False
        )
        sites, code, size = Sites(function, FlatKernel(merged), facts), function.code, function.size
        pitch = self.vectors * self.vector
        function.split("sw::thread_index()", as_expr(_FINISH_X), "y", "x")
        code(f"const I column = I(block) * {_FINISH_X} + x;")
        plane = function.printer.divide("column", columns)
        code(f"const I slot = column + {plane} * {size(pitch - columns)};")
        self.declare(sites, 1)
        for value, start in self.starts.items():
            function.workspace_array(
                f"parts_{sites.names[value]}", f"const {reducer(value)}", start
            )
        parts = size(self.form.row_parts)
        with code.block(f"if (column < {size(batch * columns)})"):
            code('_Pragma("unroll 8")')
            with code.block(f"for (int part = y; part < {parts}; part += {_FINISH_Y})"):
                for name in map(sites.names.get, self.values):
                    part = f"parts_{name}[i64(part) * {size(batch * pitch)} + slot]"
                    code(f"down_{name}[0].lane[0].merge({part});")
        self.merge_block(sites, 1, as_expr(_FINISH_X), as_expr(_FINISH_Y))

        def place() -> None:
            code(
                "const I first = column;",
                f"const bool ok = y == 0 && first < {size(batch * columns)};",
            )

        self.write_results(sites, place, ragged=False)
        return function.finish(ceil_div(batch * columns, _FINISH_X), _FINISH_X * _FINISH_Y)


def emit_column(flat: FlatKernel, form: Form) -> Emitted:
    kernel, function, workspace = flat.kernel, Function(flat.kernel, form), Arena()
    sites, code, size = Sites(function, flat, form.lanes), function.code, function.size
    totals = ColumnTotals(flat, form, workspace)
    _, rows, columns = kernel.extents
    tiles, ragged = ceil_div(totals.vectors, form.threads_x), form.lanes.ragged
    band = form.threads_y * form.unroll
    function.split("sw::thread_index()", form.threads_x, "y", "x")
    function.split("block", tiles, "part", "tile")
    code(f"const I column = (I(tile) * {size(form.threads_x)} + x) * {sites.vector};")

    def place(condition: str) -> None:
        code("const I first = column;", f"const bool ok = first < {size(columns)} && {condition};")

    def place_in_row() -> None:
        code(f"const I row = top + u * {size(form.threads_y)};")
        place(f"row < {size(rows)}")
        function.coordinates(flat.rows, "row")

    sums: dict[Value, str] = {v: f"down_{sites.names[v]}[0].lane[l]" for v in totals.values}
    writes = [write for write in kernel.writes if write.level is Level.ELEMENT]
    batch = Batch(form.unroll, place_in_row, ragged, writes, sums)
    known: Known = {}
    sites.scalars(sites.needs(batch, known), known, kernel.axes, "true")
    todo = sites.needs(batch, known)
    steady = {value for value in todo if kernel.varies_with[value].isdisjoint(kernel.rows)}
    used = {
        x for value in [*todo, *sums] if value not in steady or value in sums for x in value.args
    }
    if kept := [value for value in todo if value in steady and value in used]:
        sites.run(Batch(1, lambda: place(f"0 < {size(rows)}"), ragged, kept, keep=kept), known)
        known |= {value: known[value].replace("[u]", "[0]") for value in kept}
    totals.declare(sites, 1)
    part = "(part)" if totals.values else function.from_the_end("part", form.row_parts)
    top, step = f"I{part} * {size(band)} + y", size(band * form.row_parts)
    code('_Pragma("unroll 1")')
    with code.block(f"for (I top = {top}; top < {size(rows)}; top += {step})"):
        sites.run_loads_first(batch, known)
    if totals.values:
        totals.merge_block(sites, 1, form.threads_x, form.threads_y)
        if form.split:
            totals.save(sites, 1, lambda: place("y == 0"), "part")
        else:
            totals.write_results(sites, lambda: place("y == 0"), ragged)
    passes = [function.finish(tiles * form.row_parts)]
    if totals.values and form.split:
        passes.append(totals.second_stage())
    return Emitted(tuple(passes), workspace.size)
