"""A kernel at given sizes and pointers: what the schedulers ask of it, and the text for a choice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from spotweld.ir.index import Expr, Symbol, as_expr
from spotweld.ir.kernel import Access, Kernel, Level, with_two_pass_moments
from spotweld.targets.cuda.column import emit_column
from spotweld.targets.cuda.form import Emitted, Form, Method, Schedule
from spotweld.targets.cuda.lanes import FlatKernel, LaneAnalysis, Spread, needs_wide_indices
from spotweld.targets.cuda.row import emit_row
from spotweld.targets.cuda.tile import TILE_SIDE, as_tiles, emit_tile, emit_transpose
from spotweld.targets.interface import Sizes

_LAUNCH_SYMBOLS = {
    name: Symbol(name, low=1) for name in ("threads_x", "threads_y", "column_parts", "row_parts")
}


class Template:
    """All about a kernel that holds for every size. It remembers the text of each form."""

    def __init__(self, kernel: Kernel) -> None:
        if kernel.schedule == "tile":
            kernel = replace(kernel, batch=(), rows=(), columns=kernel.axes)
        elif kernel.schedule == "column":
            kernel = replace(kernel, batch=(), columns=kernel.batch + kernel.columns)
        elif not kernel.reductions(Level.COLUMN):
            kernel = replace(kernel, batch=(), rows=kernel.batch + kernel.rows)
        self.kernel, self.flat = kernel, FlatKernel(kernel)
        self.emitted: dict[Form, Emitted] = {}

    @cached_property
    def two_pass(self) -> FlatKernel:
        return FlatKernel(with_two_pass_moments(self.kernel))

    @cached_property
    def tiles(self) -> tuple[FlatKernel, FlatKernel] | None:
        pair = as_tiles(self.kernel) if self.kernel.schedule == "tile" else None
        return pair and (FlatKernel(pair[0]), FlatKernel(pair[1]))

    @cached_property
    def halves(self) -> tuple[Template, ...]:
        """A kernel with row and column reductions, as one for each."""
        kernel = self.kernel
        down = [write for write in kernel.writes if write.level is Level.COLUMN]
        along = [write for write in kernel.writes if write not in down]
        return tuple(Template(kernel.only(writes)) for writes in (along, down) if writes)


class Problem:
    def __init__(self, template: Template, sizes: Sizes, residues: Sequence[int]) -> None:
        self.template, self.kernel = template, template.kernel
        self.sizes, self.residues = sizes, residues
        self.batch, self.rows, self.columns = (n.evaluate(sizes) for n in self.kernel.extents)
        self.is_fixed = not self.kernel.symbols
        # With symbolic sizes, fewer choices mean fewer builds.
        self.unrolls = tuple(range(1, 17)) if self.is_fixed else (1, 2, 4, 8, 16)

    @cached_property
    def traffic(self) -> dict[Access, int]:
        """The bytes of each access that moves with the columns."""
        kernel, found = self.kernel, {}
        for access in kernel.accesses:
            if not (axes := kernel.varies_with[access]).isdisjoint(kernel.columns):
                found[access] = kernel.buffers[access.slot].dtype.size
                for axis in axes:
                    found[access] *= max(axis.extent.evaluate(self.sizes), 1)
        return found

    @cached_property
    def widest_vector(self) -> int:
        """As many lanes as fill 16 bytes of the largest elements that matter."""
        most = max(self.traffic.values(), default=0)
        buffers = self.kernel.buffers
        sizes = [buffers[a.slot].dtype.size for a, size in self.traffic.items() if 4 * size > most]
        vector = min(16 // max(sizes, default=4), 8)
        segment = self.kernel.segment
        return min(max(vector, segment // 32), segment or vector)

    @property
    def transposes(self) -> bool:
        tiles = self.template.tiles
        if tiles is None:
            return False
        return all(
            4 * extent.evaluate(self.sizes) >= TILE_SIDE for extent in tiles[0].kernel.extents[1:]
        )

    def best_vector(self, may_peel: bool) -> tuple[int, bool]:
        """The widest vector with which most bytes move in wide accesses, and whether to peel."""
        widest = self.widest_vector
        choices = [(widest, False)]
        if self.kernel.segment:
            return choices[0]
        choices += [(widest, True)] * (may_peel and self.columns >= 16 * widest)
        choices += [(vector, False) for vector in (4, 2) if vector < widest]
        for vector, peel in choices:
            analysis = self._analysis(self.template.flat, vector, peel)
            if peel and not analysis.anchor:
                continue
            slow = sum(n for a, n in self.traffic.items() if analysis.spreads[a] is Spread.LANES)
            if vector <= max(self.columns, 1) and 3 * slow <= sum(self.traffic.values()):
                return vector, peel
        return 1, False

    def _analysis(self, flat: FlatKernel, vector: int, peel: bool = False) -> LaneAnalysis:
        plain = LaneAnalysis(flat, self.sizes, self.residues, vector)
        anchors = [
            a for a in flat.kernel.accesses if peel and vector > 1 and plain.is_contiguous(a)
        ]
        if not anchors:
            return plain
        anchor = max(anchors, key=flat.kernel.footprint)
        return LaneAnalysis(flat, self.sizes, self.residues, vector, anchor)

    def _tile_analysis(self, flat: FlatKernel, vector: int) -> LaneAnalysis:
        """One side of a transpose: wide if anything large can be, else element by element."""
        wide = self._analysis(flat, vector)
        packed = any(wide.spreads[access] is Spread.PACKED for access in flat.kernel.accesses)
        return wide if packed else self._analysis(flat, 1)

    def emit(self, schedule: Schedule) -> tuple[Emitted, Sizes]:
        """The text for a schedule, and the values of the symbols in its launches."""
        template, method = self.template, schedule.method
        flat, crosswise = template.flat, None
        if method is Method.TRANSPOSE:
            assert template.tiles is not None
            flat, swapped = template.tiles
            crosswise = self._tile_analysis(swapped, schedule.vector).facts()
            lanes = self._tile_analysis(flat, schedule.vector)
        else:
            flat = template.two_pass if method in (Method.REGISTERS, Method.SHARED) else flat
            lanes = self._analysis(flat, schedule.vector, schedule.peel)
        is_row = self.kernel.schedule == "row"
        split = schedule.row_parts > 1 if method is Method.COLUMN else False
        split |= method is Method.STREAMED and schedule.column_parts > 1
        cluster = 1 if split else schedule.column_parts
        threads = schedule.threads_x * schedule.threads_y

        def launch_value(name: str) -> Expr:
            is_known = self.is_fixed or self.kernel.schedule == "tile"
            is_known |= name == "column_parts" and not (split and is_row)
            return as_expr(getattr(schedule, name)) if is_known else _LAUNCH_SYMBOLS[name].expr

        form = Form(
            method=method,
            unroll=schedule.unroll,
            lanes=lanes.facts(),
            crosswise=crosswise,
            wide=needs_wide_indices(self.kernel, self.sizes),
            within_warp=is_row and schedule.threads_x * schedule.column_parts <= 32,
            cluster=cluster,
            split=split,
            max_threads=threads if self.is_fixed else 512 if threads <= 512 else 1024,
            **{name: launch_value(name) for name in _LAUNCH_SYMBOLS},
        )
        if form not in template.emitted:
            if method is Method.TRANSPOSE:
                template.emitted[form] = emit_transpose(flat, swapped, form)
            else:
                emit = {Method.TILE: emit_tile, Method.COLUMN: emit_column}.get(method, emit_row)
                template.emitted[form] = emit(flat, form)
        values = {symbol: getattr(schedule, name) for name, symbol in _LAUNCH_SYMBOLS.items()}
        return template.emitted[form], {**self.sizes, **values}
