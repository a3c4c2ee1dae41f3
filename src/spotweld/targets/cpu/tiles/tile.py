"""Writes the work of one tile of rows: its visits, and then its epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ZERO, dot
from spotweld.ir.kernel import Access, Value, Write, stride_along
from spotweld.ir.tiles import Block, Matrix, Visible, Visit
from spotweld.targets.cpu.tiles.plan import COLUMNS, Pass, TilePlan, pitch_of
from spotweld.targets.cpu.values import SizePrinter, ValueWriter
from spotweld.targets.printer import Code, literal

_IDENTITY = {"sum": 0.0, "max": -math.inf}


class TileWriter:
    """The tile has `rows` rows from `top`, and a visit has `columns` columns from `left`.

    In a pass, `c` counts the columns and `k` the vectors of rows.
    """

    def __init__(self, plan: TilePlan, printer: SizePrinter, code: Code) -> None:
        self.plan, self.kernel, self.printer, self.code = plan, plan.kernel, printer, code
        self.scalars = ValueWriter(plan.scalars, printer, code)
        self.vectors = ValueWriter(plan.along_rows, printer, code)
        self.name, self.size = self.scalars.names, printer.size
        self.row, self.column = printer.atoms[plan.row], printer.atoms[plan.column]
        self.pitch = plan.rows // plan.lanes  # of a tile, in vectors
        self.rate = literal(plan.terms.scale / math.log(2), DType.F32) if plan.terms else ""
        self.arrays: list[str] = []  # declarations of the parts of a worker's `room`
        self.room_bytes = 0
        self.tiles: dict[Value, str] = {}

    def emit(self) -> None:
        plan, code, name = self.plan, self.code, self.name
        self._reserve_room()
        for matrix in self.kernel.each(Matrix):
            if not matrix.is_streamed:
                lines = self._lines(matrix, "top")
                code(f"sw::load_resident<{matrix.width}>(room_{name[matrix]}, {lines}, rows);")
        for sums in plan.accumulates:
            code(f"sw::clear_sums<{sums.axis.extent}>(room_{name[sums]}, rows);")
        for total in plan.reductions:
            code(f"sw::PerRow<f32> total_{name[total]}, part_{name[total]};")
            code(f"total_{name[total]}.fill({literal(_IDENTITY[total.op], DType.F32)});")
        code("sw::PerRow<f32> factors;", "factors.fill(1);")
        code(*(["sw::OnlineSoftmax softmax;"] if plan.terms else []))
        code(f"const int vectors = (rows + {plan.lanes - 1}) / {plan.lanes};")
        group = self.printer.atoms[plan.group]
        with code.block(
            f"for (I {group} = 0; {group} < {self.size(plan.group.extent)}; ++{group})"
        ):
            self._row_values()
            self._visits()
        self._epilogue()

    # Memory

    def _reserve(self, name: str, kind: str, size: int) -> str:
        self.arrays.append(f"  auto* const {name} = ({kind}*)(room + {self.room_bytes});")
        self.room_bytes += size
        return name

    def _reserve_tile(self, name: str, dtype: DType = DType.F32) -> str:
        size = COLUMNS * self.plan.rows * max(dtype.size, 4)
        return self._reserve(name, f"sw::Vec<{dtype}>", size)

    def _reserve_room(self) -> None:
        plan, name = self.plan, self.name
        for matrix in self.kernel.each(Matrix):
            lines = COLUMNS if matrix.is_streamed else plan.rows
            self._reserve(f"room_{name[matrix]}", "f32", 4 * lines * pitch_of(matrix.width))
        for sums in plan.accumulates:
            for use in ("room", "by_row"):
                size = 4 * plan.rows * pitch_of(sums.axis.extent.hint)
                self._reserve(f"{use}_{name[sums]}", "f32", size)
        for value in (*plan.products, *plan.masks, *plan.along_rows.transposed):
            self.tiles[value] = self._reserve_tile(f"tile_{name[value]}", value.dtype)
        # A pass may overwrite the tiles that no later one reads.
        free = [self.tiles[x] for x in plan.products]
        if terms := plan.terms:
            unread = (self.tiles[x] for x in plan.products if x not in plan.weighting.given)
            self.tiles[terms] = next(unread, None) or self._reserve_tile(f"tile_{name[terms]}")
        for value in (*plan.accumulates, *filter(plan.is_transposed, plan.additions)):
            self.tiles[value] = free.pop(0) if free else self._reserve_tile(f"tile_{name[value]}")

    def _lines(self, matrix: Matrix, first: str) -> str:
        start = self.printer.index(matrix.index + dot(matrix.places, matrix.strides[:2]))
        step = self.size(matrix.strides[2])
        return f"p{matrix.slot} + {start} + {first} * {step}, {step}"

    def _corner(self, access: Access) -> str:
        """The address of a transposed access at the visit's first score, and its rows' stride."""
        step = stride_along(access.index, self.plan.row) or ZERO
        return f"{self.scalars.address(access)}, {self.size(step)}"

    # Visits

    def _compute(self, roots: Iterable[Value]) -> None:
        for value in self.kernel.needed(roots):
            self.scalars.emit(value)

    def _row_values(self) -> None:
        """Computes once what does not vary with the column. The last row fills the last vector."""
        code, name, plan = self.code, self.name, self.plan
        if not plan.by_row:
            return
        code(*(f"sw::PerRow<{x.dtype}> row_{name[x]};" for x in plan.by_row))
        with code.block(f"for (int r = 0; r < vectors * {plan.lanes}; ++r)"):
            code(f"const I {self.row} = top + sw::min(r, rows - 1);")
            self._compute(plan.by_row)
            code(*(f"row_{name[x]}.lanes()[r] = sw::to_lane({name[x]});" for x in plan.by_row))

    def _visits(self) -> None:
        code, visits, side = self.code, self.kernel.each(Visit), self.kernel.block[1]
        entry, length = self.printer.atoms[self.kernel.entry], self.size(self.plan.column.extent)
        code(f"const I {self.row} = top;")
        lists = f"for (int list = 0; list < {len(visits)}; ++list)"
        with code.block(f"{lists} for (I {entry} = 0;; ++{entry})"):
            code("I block = 0, kind = 0;")
            for at, visit in enumerate(visits):
                with code.block(f"if (list == {at})"):
                    with code.block():
                        self._compute(visit.args[:1])
                        code(f"if ({entry} >= {self.name[visit.args[0]]}) break;")
                    self._compute(visit.args[1:])
                    code("block = {}, kind = {};".format(*map(self.name.get, visit.args[1:])))
            code(
                f"if (kind == {Block.HIDDEN} || block < 0) continue;",
                f"const bool is_full = kind == {Block.FULL};",
                f"const I end = sw::min<I>((block + 1) * {side}, {length});",
            )
            with code.block(f"for (I start = block * {side}; start < end; start += {COLUMNS})"):
                code("I left = start;", f"int columns = sw::min<I>(end - start, {COLUMNS});")
                self._visit()

    def _visit(self) -> None:
        plan, code, name, tiles = self.plan, self.code, self.name, self.tiles
        if plan.masks:
            with code.block("if (!is_full)"):
                self._mask()
        streamed = {x for x in self.kernel.each(Matrix) if x.is_streamed}

        def load(matrix: Value) -> str:
            if isinstance(matrix, Matrix) and matrix in streamed:
                streamed.remove(matrix)
                given = f"room_{name[matrix]}, {self._lines(matrix, 'left')}, rows, columns"
                code(f"const auto {name[matrix]} = sw::load_streamed<{matrix.width}>({given});")
            return f"{name[matrix]}, rows, columns"

        for own in plan.products:
            code(f"sw::product((f32*){tiles[own]}, room_{name[own.args[0]]}, {load(own.args[1])});")
        if terms := plan.terms:
            scores = self.vectors.vector(terms.args[0])
            self._pass(plan.topping, lambda: code(f"softmax.see(k, {self._at(terms)} = {scores});"))
            code(f"for (int k = 0; k < vectors; ++k) factors[k] = softmax.advance(k, {self.rate});")
        for total in plan.reductions:
            code(f"part_{name[total]}.fill({literal(_IDENTITY[total.op], DType.F32)});")
        self._pass(plan.weighting, self._keep_weights)
        for total in plan.reductions:
            whole, part = f"total_{name[total]}[k]", f"part_{name[total]}[k]"
            merge = f"multiply_add({whole}, factors[k]" if total.op == "sum" else f"max({whole}"
            code(f"for (int k = 0; k < vectors; ++k) {whole} = sw::{merge}, {part});")
        for sums in plan.accumulates:
            given = f"room_{name[sums]}, (f32*){tiles[sums]}, {load(sums.args[1])}"
            code(f"sw::accumulate({given}, factors.lanes());")
        for write in filter(plan.is_transposed, plan.additions):
            with code.block():
                code(f"const I {self.column} = left;")
                self._compute(write.args[1:])
                code(f"sw::add_tile({self._corner(write)}, (f32*){tiles[write]}, rows, columns);")

    def _mask(self) -> None:
        """Also drops the columns at either end that no row sees."""
        plan, code = self.plan, self.code

        def keep() -> None:
            for mask in plan.masks:
                code(f"{self._at(mask)} = {self.vectors.vector(mask.args[0])};")
                if plan.trims:
                    code(f"seen |= sw::lane_bits({self._at(mask)}) & sw::lane_bits(count);")

        if not plan.trims:
            self._pass(plan.masking, keep)
            return
        code("int first = columns, last = -1;", "u32 seen = 0;")
        self._pass(plan.masking, keep, "if (seen) first = sw::min(first, c), last = c, seen = 0;")
        code("if (last < 0) continue;", "left += first, columns = last + 1 - first;")

    def _keep_weights(self) -> None:
        plan, code, vector = self.plan, self.code, self.vectors.vector
        for value in (*plan.accumulates, *filter(plan.is_transposed, plan.additions)):
            code(f"{self._at(value)} = {vector(value.args[0])};")
        for total in plan.reductions:
            part, op = f"part_{self.name[total]}[k]", "add" if total.op == "sum" else total.op
            code(f"{part} = sw::{op}({vector(total.args[0])}, {part});")

    def _at(self, value: Value) -> str:
        column = "(c + left - start)" if isinstance(value, Visible) else "c"
        return f"{self.tiles[value]}[{column} * {self.pitch} + k]"

    def _given(self, value: Value) -> str:
        if isinstance(value, Visible):
            everything = "sw::splat<sw::Mask>(true)"
            return f"is_full ? {everything} : {self._at(value)}" if value.args else everything
        is_term = value is self.plan.terms
        return f"softmax.term(k, {self._at(value)}, {self.rate})" if is_term else self._at(value)

    def _pass(self, own: Pass, keep: Callable[[], None], after_column: str = "") -> None:
        plan, code, name, nest = self.plan, self.code, self.name, self.plan.along_rows
        inner = [x for x in own.values if nest.is_vector(x) or isinstance(x, Write)]
        outer = [x for x in own.values if x not in inner]
        by_column = [x for x in outer if plan.column in self.kernel.varies_with[x]]
        transposed = [x for x in nest.transposed if x in inner]
        with code.block():
            for value in (x for x in outer if x not in by_column):
                self.scalars.emit(value)
            code(
                *(
                    f"sw::RandomStream stream_{name[x]};"
                    for x in inner
                    if self.vectors.has_stream(x)
                )
            )
            for load in transposed:
                with code.block():
                    code(f"const I {self.column} = left;")
                    given = f"{self.tiles[load]}, {self.pitch}, {self._corner(load)}"
                    code(f"sw::stage_transposed({given}, columns, rows);")
            with code.block("for (int c = 0; c < columns; ++c)"):
                code(f"const I {self.column} = left + c;")
                code(
                    *(
                        f"auto* line_{name[x]} = {self.tiles[x]} + c * {self.pitch};"
                        for x in transposed
                    )
                )
                for value in by_column:
                    self.scalars.emit(value)
                with code.block("for (int k = 0; k < vectors; ++k)"):
                    code(f"const I {self.row} = top + k * {plan.lanes};")
                    code(f"const int count = sw::min(rows - k * {plan.lanes}, {plan.lanes});")
                    code(*(f"const auto {name[x]} = {self._given(x)};" for x in own.given))
                    for value in inner:
                        if value in plan.by_row:
                            code(f"const auto {name[value]} = row_{name[value]}[k];")
                        elif value not in plan.additions or value not in self.tiles:
                            self.vectors.emit(value)
                    keep()
                code(*filter(None, [after_column]))

    # After the last visit

    def _epilogue(self) -> None:
        plan, code, name = self.plan, self.code, self.name
        for sums in plan.accumulates:
            given = f"by_row_{name[sums]}, room_{name[sums]}, rows"
            code(f"const f32* sums_{name[sums]} = sw::sums_by_row<{sums.axis.extent}>({given});")
        with code.block("for (int r = 0; r < rows; ++r)"):
            code(f"const I {self.row} = top + r;")
            code(*(f"const f32 {name[x]} = softmax.top.lanes()[r];" for x in plan.tops))
            code(*(f"const f32 {name[x]} = total_{name[x]}.lanes()[r];" for x in plan.reductions))
            for value in plan.ending:
                if not plan.depth_of(value):
                    self.scalars.emit(value)
            for axis, nest in plan.along_depth.items():
                if values := [x for x in plan.ending if plan.depth_of(x) is axis]:
                    self._line(ValueWriter(nest, self.printer, code), values)

    def _line(self, writer: ValueWriter, values: list[Value]) -> None:
        code, name, lanes, axis = self.code, self.name, self.plan.lanes, writer.nest.last
        assert axis is not None
        at, width = self.printer.atoms[axis], axis.extent.hint
        code(*(f"sw::RandomStream stream_{name[x]};" for x in values if writer.has_stream(x)))
        whole = width // lanes * lanes
        loops = [(0, whole, "sw::Full count"), (whole, width, f"int count = {width - whole}")]
        for start, stop, count in (loop for loop in loops if loop[0] < loop[1]):
            with code.block(f"for (I {at} = {start}; {at} < {stop}; {at} += {lanes})"):
                code(f"const {count};")
                for sums in (x for x in self.plan.accumulates if x.axis is axis):
                    place = f"sums_{name[sums]} + r * {pitch_of(width)} + {at}"
                    code(f"const auto {name[sums]} = sw::load({place}, sw::Full());")
                for value in values:
                    if isinstance(value, Write) and axis not in value.index.axes:  # a width of one
                        place = writer.address(value)
                        code(f"sw::store({place}, {writer.vector(value.args[0])}, count);")
                    else:
                        writer.emit(value)
