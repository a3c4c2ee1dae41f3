"""A kernel at given sizes on a given GPU, and what the schedulers ask of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

from spotweld.ir.folding import with_narrow_comparisons
from spotweld.ir.index import Axis
from spotweld.ir.kernel import Access, Bind, Kernel, Level, Load, Test, Write, stride_along
from spotweld.ir.moments import with_two_pass_moments
from spotweld.options import FusionOptions, NumericsOptions
from spotweld.targets.cuda.arch import Gpu
from spotweld.targets.cuda.codegen.column import scatters_down
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.codegen.row import is_bulk
from spotweld.targets.cuda.codegen.transpose import TILE_SIDE, as_tiles
from spotweld.targets.cuda.gemm_match import Gemm, match_gemm
from spotweld.targets.cuda.known_sizes import KnownSizes
from spotweld.targets.cuda.online_softmax import with_online_softmax
from spotweld.targets.cuda.skinny_match import SkinnyGemm, match_skinny
from spotweld.targets.cuda.unroll_and_jam import (
    GemvAxes,
    gemv_axes,
    unroll_and_jam,
    without_short_axes,
)
from spotweld.targets.cuda.vectorization import FlatKernel, Spread, VectorAnalysis, VectorFacts

_GATHERING_VECTOR = 4
_UNCACHED = 8 << 20  # bytes, which a stream of other data pushes out of L2 before they come again
_LONG_ROW = 1024  # elements, from which the order of rows means nothing to DRAM
_PEELED_ROW = 1024  # elements, from which the partial vectors at a row's ends hardly count


def _sharers_together(kernel: Kernel) -> tuple[Axis, ...]:
    """Orders long rows so that those that share a large operand, such as a mask, are close."""
    rows, spans = kernel.batch + kernel.rows, kernel.varies_with
    loads = [x for x in kernel.accesses if isinstance(x, Load) and kernel.footprint(x) >= _UNCACHED]
    shared = [spans[x] for x in loads if spans[x] >= set(kernel.columns)]
    if kernel.extents[2].hint < _LONG_ROW or frozenset(kernel.axes) not in shared:
        return rows
    return tuple(sorted(rows, key=lambda axis: any(axis not in span for span in shared)))


class Template:
    """All about a kernel that holds for every size."""

    def __init__(self, kernel: Kernel, numerics: NumericsOptions, points: int = 1) -> None:
        self.kernel, self.flat, self.numerics = kernel, FlatKernel(kernel), numerics
        self.points = points  # of its short axes, which are no longer in its domain
        self._emitted: dict[Hashable, Emitted] = {}
        self._jammed: dict[tuple[int, int], Template] = {(1, 1): self}

    @staticmethod
    def of(kernel: Kernel, numerics: NumericsOptions) -> Template:
        """Only a kernel with both kinds of reduction has a use for batch axes."""
        if kernel.schedule == "tile":
            kernel = replace(kernel, batch=(), rows=(), columns=kernel.axes)
        elif kernel.schedule == "column":
            kernel = replace(kernel, batch=(), columns=kernel.batch + kernel.columns)
        elif not kernel.reductions(Level.COLUMN):
            kernel = replace(kernel, batch=(), rows=_sharers_together(kernel))
        kernel = with_narrow_comparisons(kernel)
        tiles = as_tiles(kernel) if kernel.schedule == "tile" else None
        if tiles and min(extent.hint for extent in tiles[0].extents[1:]) >= TILE_SIDE:
            return Template(kernel, numerics)  # a tile has room for few values
        jammed = without_short_axes(kernel)
        gone = (axis.extent.hint for axis in kernel.axes if axis not in jammed.axes)
        return Template(jammed, numerics, math.prod(gone))

    def emit(self, emitter: Callable[..., Emitted], *arguments: Hashable) -> Emitted:
        """Calls the emitter, unless it has had these arguments before."""
        key = emitter, arguments
        if key not in self._emitted:
            self._emitted[key] = emitter(*arguments)
        return self._emitted[key]

    @cached_property
    def two_pass(self) -> FlatKernel:
        return FlatKernel(with_two_pass_moments(self.kernel))

    @cached_property
    def online(self) -> FlatKernel:
        return FlatKernel(with_online_softmax(self.kernel))

    @cached_property
    def halves(self) -> tuple[Template, ...]:
        """A kernel with row and column reductions, as one for each."""
        kernel = self.kernel
        down = [write for write in kernel.writes if write.level is Level.COLUMN]
        along = [write for write in kernel.writes if write not in down]
        return tuple(
            Template.of(kernel.only(part), self.numerics) for part in (along, down) if part
        )

    @cached_property
    def gemm(self) -> Gemm | None:
        return match_gemm(self.kernel)

    @cached_property
    def skinny(self) -> SkinnyGemm | None:
        return match_skinny(self.gemm) if self.gemm else None

    @cached_property
    def gemv(self) -> GemvAxes | None:
        return gemv_axes(self.kernel) if self.kernel.schedule == "row" else None

    def jammed(self, matrix_rows: int, vector_rows: int) -> Template:
        key = matrix_rows, vector_rows
        if key not in self._jammed:
            assert self.gemv is not None
            axes = {a: n for a, n in zip(self.gemv, key, strict=True) if a and n > 1}
            self._jammed[key] = Template(unroll_and_jam(self.kernel, axes), self.numerics)
        return self._jammed[key]

    @cached_property
    def paired(self) -> Template:
        """With two neighbouring rows at each point."""
        return Template(unroll_and_jam(self.kernel, {self.kernel.rows[-1]: 2}), self.numerics)

    # A kernel without reductions is free to walk its axes in other ways than flat.

    @cached_property
    def tiles(self) -> tuple[FlatKernel, FlatKernel] | None:
        pair = as_tiles(self.kernel) if self.kernel.schedule == "tile" else None
        return pair and (FlatKernel(pair[0]), FlatKernel(pair[1]))

    @cached_property
    def by_rows(self) -> Template | None:
        """A row at a time, so that each row can be aligned, and its own values are found once."""
        axes = self.kernel.columns
        if len(axes) < 2:
            return None
        return Template(replace(self.kernel, rows=axes[:-1], columns=axes[-1:]), self.numerics)

    @cached_property
    def splits_last_axis(self) -> bool:
        """Whether loads divide the position along it, as to find a tap of an image's patch."""
        last = frozenset(self.kernel.columns[-1:])
        loads = (value for value in self.kernel.body if isinstance(value, Load) and value.masked)
        return any(x.axes == last for load in loads for x in load.index.applications())

    @cached_property
    def by_lookups(self) -> Template | None:
        """Down the axes along which scatter-adds may meet at one place again and again."""
        kernel = self.kernel
        columns = tuple(a for a in kernel.columns if any(a in x.index.axes for x in kernel.writes))
        rows = tuple(axis for axis in kernel.columns if axis not in columns)
        down = replace(kernel, rows=rows, columns=columns)
        is_run = rows and columns[-1:] == kernel.columns[-1:] and scatters_down(down) == down.writes
        return Template(down, self.numerics, self.points) if is_run else None

    @cached_property
    def by_columns(self) -> Template | None:
        """Down the columns, so that a thread loads what they share once for many rows."""
        kernel = self.kernel
        if self.by_lookups:
            return self.by_lookups
        spans = (kernel.varies_with[v] for v in kernel.body if isinstance(v, Load))
        shared = [
            s for s in spans if s.issuperset(kernel.columns[-1:]) and len(s) < len(kernel.axes)
        ]
        shared += [frozenset(kernel.columns[-1:])] * self.splits_last_axis
        rows = tuple(axis for axis in kernel.columns if not any(axis in span for span in shared))
        if not shared or not rows:
            return None
        columns = tuple(axis for axis in kernel.columns if axis not in rows)
        return Template(replace(kernel, rows=rows, columns=columns), self.numerics, self.points)


@dataclass(eq=False)
class Problem:
    template: Template
    known: KnownSizes
    gpu: Gpu
    options: FusionOptions
    shares_launch: bool = False  # with other kernels, and so a block size too

    def __post_init__(self) -> None:
        self.kernel, self.sizes = self.template.kernel, self.known.sizes
        self.batch, self.rows, self.columns = (n.evaluate(self.sizes) for n in self.kernel.extents)
        self.is_fixed = not self.kernel.symbols

    def on(self, template: Template) -> Problem:
        return self if template is self.template else replace(self, template=template)

    @cached_property
    def bytes_per_column(self) -> int:
        kernel = self.kernel
        slots = {v.slot for v in kernel.body if isinstance(v, Load) and is_bulk(kernel, v)}
        return max(sum(kernel.buffers[slot].dtype.size for slot in slots), 1)

    def vectors_in_row(self, vector: int, peel: bool = False) -> int:
        return max(-(-(self.columns + peel * (vector - 1)) // vector), 1)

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

    def _share_along(self, axes: tuple[Axis, ...]) -> float:
        """Of the bytes, those that are contiguous along the last of these axes."""
        along = (
            n for x, n in self.traffic.items() if axes and stride_along(x.index, axes[-1]) == 1
        )
        return sum(along) / max(sum(self.traffic.values()), 1)

    @cached_property
    def has_rows_abreast(self) -> bool:
        """Whether most bytes are contiguous from row to row, and not along a row."""
        is_plain = self.rows >= 16 and not self.kernel.segment
        return is_plain and self._share_along(self.kernel.rows) > 0.5

    @cached_property
    def can_pair_rows(self) -> bool:
        """Whether rows of narrow elements lie abreast, so that one access can serve two."""
        kernel = self.kernel
        if not self.has_rows_abreast or self.known.stand_in(kernel.rows[-1].extent) % 2:
            return False
        if not self.traffic or any(isinstance(x, Bind) for x in kernel.body):
            return False
        largest = max(self.traffic, key=self.traffic.__getitem__)
        flat = self.template.paired.flat
        bundled = (flat.kernel.body[place] for place, _ in self.lanes(flat, 1).bundles)
        is_narrow = kernel.buffers[largest.slot].dtype.size <= 2
        return is_narrow and any(getattr(x, "slot", None) == largest.slot for x in bundled)

    @cached_property
    def only_sums_rows(self) -> bool:
        """Whether it reads each row once, and writes one result for it."""
        kernel = self.kernel
        is_one_pass = max(kernel.phases.values(), default=0) <= 1
        return is_one_pass and all(write.level is Level.ROW for write in kernel.writes)

    @cached_property
    def sums_two_layouts(self) -> bool:
        """Whether some large operands lie along the rows, and others across them."""
        if not self.only_sums_rows or self.rows < 1024 or self.kernel.segment:
            return False
        return min(map(self._share_along, (self.kernel.rows, self.kernel.columns))) > 0.3

    @cached_property
    def sums_pairs(self) -> bool:
        """Whether each of many rows meets one short or strided table, such as a few points."""
        if not self.only_sums_rows or 16 * self.rows < self.gpu.wave or self.kernel.segment:
            return False
        spans = (self.kernel.varies_with[access] for access in self.traffic)
        is_table = all(span.isdisjoint(self.kernel.rows) for span in spans)
        is_short = self.columns <= 64 and self.rows >= self.gpu.wave
        is_strided = self._share_along(self.kernel.columns) < 0.5
        return bool(self.traffic) and is_table and (is_short or is_strided)

    def narrow_accesses(self, vector: int, peel: bool = False, shift: bool = False) -> list[Access]:
        """Those that would go lane by lane, or without `shift`, be shifted into place."""
        analysis = self._analysis(self.template.flat, vector, peel, shift)
        fields = set[Access]().union(*analysis.records)
        return [x for x in self.traffic if analysis.spreads[x] is Spread.LANES and x not in fields]

    def best_vector(self, may_peel: bool) -> tuple[int, bool]:
        """The widest vector with which most bytes move in wide accesses, and whether to peel."""
        widest = self.widest_vector
        if self.kernel.segment:
            return widest, False
        # In a short row, the partial vectors at the ends cost more than wide accesses save.
        # With symbolic sizes the limit is lower, since one peeled form serves many lengths.
        long_row = _PEELED_ROW if self.is_fixed else 128 * widest
        may_peel &= self.known.is_exact and self.columns >= long_row
        peels = (False, True) if may_peel else (False,)
        choices = [(widest, peel, False) for peel in peels] + [(4, False, False)] * (widest > 4)
        least_shifted = long_row if self.kernel.schedule == "row" else 16 * widest
        shifted = [(widest, peel, True) for peel in peels if self.columns >= least_shifted]
        pairs = [(2, False, False)] * (widest > 2)
        # What all rows share would be shifted anew in each pass over each row.
        shares = any(isinstance(x, Load) and not is_bulk(self.kernel, x) for x in self.traffic)
        choices += pairs + shifted if shares and self.kernel.schedule == "row" else shifted + pairs
        for is_strict, (vector, peel, shift) in itertools.product((True, False), choices):
            if self._suits(vector, peel, shift, is_strict):
                return vector, peel
        return (_GATHERING_VECTOR if self._gains_by_gathering() else 1), False

    @cached_property
    def gathers(self) -> bool:
        """Whether a vector is chosen for the stores alone, and most loads go lane by lane."""
        vector, _ = self.best_vector(may_peel=False)
        loads = {x: size for x, size in self.traffic.items() if isinstance(x, Load)}
        slow = sum(loads[x] for x in self.narrow_accesses(vector, shift=True) if x in loads)
        return 2 * slow > sum(loads.values())

    def _suits(self, vector: int, peel: bool, shift: bool, is_strict: bool) -> bool:
        """Whether few bytes would go lane by lane. Strictly, each such store counts for all lanes,
        since it writes a part of many sectors."""
        slow, buffers = 0, self.kernel.buffers
        for access in self.narrow_accesses(vector, peel, shift):
            is_run = stride_along(access.index, self.kernel.columns[-1]) == 1
            is_costly = is_strict and is_run and isinstance(access, Write) and not access.combine
            size, slot = self.traffic[access] * (vector if is_costly else 1), buffers[access.slot]
            # A sliver of a concat is masked nearly everywhere.
            is_sliver = 16 * slot.span.evaluate(self.sizes) * slot.dtype.size <= size and not is_run
            slow += 0 if is_sliver and isinstance(access, Load) and access.masked else size
        return vector <= max(self.columns, 1) and 3 * slow <= sum(self.traffic.values())

    def _gains_by_gathering(self) -> bool:
        """Whether only loads would go lane by lane, which are no closer together without lanes."""
        widest = min(self.widest_vector, self.columns)
        if self.kernel.schedule != "tile" or widest < _GATHERING_VECTOR:
            return False
        last = self.kernel.columns[-1]
        return all(
            isinstance(access, Load) and stride_along(access.index, last) != 1
            for access in self.narrow_accesses(_GATHERING_VECTOR)
        )

    def lanes(
        self, flat: FlatKernel, vector: int, peel: bool = False, shift: bool = True
    ) -> VectorFacts:
        return self._analysis(flat, vector, peel, shift).facts()

    def loaded_words(self, vector: int) -> dict[Load, int]:
        """The registers that each load fills for a vector."""
        analysis, found = self._analysis(self.template.flat, vector, shift=True), {}
        for load in (value for value in self.kernel.body if isinstance(value, Load)):
            size, spread = self.kernel.buffers[load.slot].dtype.size, analysis.spreads[load]
            count = {Spread.UNIFORM: 1, Spread.LANES: vector}.get(spread)
            found[load] = count * -(-size // 4) if count else -(-vector * size // 4)
            found[load] *= 1 + (load in analysis.shifted)
        return found

    def divergent_tests(self, vector: int) -> int:
        """How many conditions on the position differ between the lanes of a vector."""
        spreads = self._analysis(self.template.flat, vector).spreads
        return sum(isinstance(x, Test) and spread is Spread.LANES for x, spread in spreads.items())

    def tile_lanes(self, flat: FlatKernel, vector: int) -> VectorFacts:
        """For a tile in shared memory: wide if a large access can be, else element by element."""
        kernel = flat.kernel
        most = max(map(kernel.footprint, kernel.accesses))
        large = [access for access in kernel.accesses if 8 * kernel.footprint(access) >= most]
        for wide in (self._analysis(flat, n) for n in (8, 4, 2) if n <= vector):
            if any(wide.spreads[access] is Spread.PACKED for access in large):
                return wide.facts()
        return self.lanes(flat, 1)

    def _analysis(
        self, flat: FlatKernel, vector: int, peel: bool = False, shift: bool = False
    ) -> VectorAnalysis:
        plain = VectorAnalysis(flat, self.known, vector, may_shift=shift)
        anchors = list(filter(plain.is_contiguous, flat.kernel.accesses)) if peel else []
        if not anchors or vector == 1:
            return plain
        # Loads can be shifted, and stores cannot.
        anchor = max(anchors, key=lambda x: (flat.kernel.footprint(x), isinstance(x, Write)))
        return VectorAnalysis(flat, self.known, vector, anchor, shift)
