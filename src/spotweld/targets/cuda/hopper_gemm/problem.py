"""A GemmKernel at given sizes and pointers, and the tiles that suit it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.gemm_kernel import GemmKernel, Segment
from spotweld.ir.index import ONE, ZERO, Axis, Expr, dot
from spotweld.ir.kernel import Access, Literal, Load, Op, Value, stride_along
from spotweld.ops.gemm_cost import TILE_ROWS, GemmSize, StreamK, instructions_of, joined_bytes
from spotweld.targets.cuda.arch import Gpu
from spotweld.targets.interface import Sizes

BOX_LINES, BOX_BYTES = 64, 8192
PIPELINE_BYTES = 384  # barriers, and the tiles that are under way
_MOST_STAGES, _MOST_BY_ROW = 8, 4
_PARTIAL_INSTRUCTIONS = 3  # for each element


@dataclass(frozen=True)
class Matrix:
    """An operand as TMA sees it, in elements."""

    load: Load
    dtype: DType
    is_turned: bool  # its lines run along m or n, and not along k
    extents: tuple[Expr, Expr, Expr]  # along a line, of lines, and of batches
    strides: tuple[Expr, Expr]  # of the last two
    start: Expr

    @property
    def span(self) -> Expr:
        along, *outer = self.extents
        return along + dot((size - 1 for size in outer), self.strides)


@dataclass(frozen=True)
class GemmConfig:
    columns: int  # of a tile, for all sums together
    stages: int
    cluster: int
    epilogue_warps: int
    split: StreamK | None

    @property
    def threads(self) -> int:
        return 32 * (1 + self.epilogue_warps) + 256


@dataclass(frozen=True)
class GemmProblem:
    kernel: GemmKernel
    sizes: Sizes
    residues: Sequence[int]
    gpu: Gpu

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [x for segment in self.kernel.segments for x in self.operands(segment)]

    def operands(self, segment: Segment) -> list[Matrix]:
        """The left one comes first."""
        m, n = self.kernel.rows
        rights = (self._matrix(load, n, segment.k) for load in segment.rights.values())
        return [self._matrix(segment.left, m, segment.k), *rights]

    def _matrix(self, load: Load, side: Axis, k: Axis) -> Matrix:
        (batch,) = self.kernel.batch
        steps = {axis: stride_along(load.index, axis) or ZERO for axis in (batch, side, k)}
        along, lines = (k, side) if steps[k] == 1 else (side, k)
        extents = along.extent, lines.extent, ONE if steps[batch] == 0 else batch.extent
        start = load.index.substitute(dict.fromkeys(steps, ZERO))
        dtype = self.kernel.buffers[load.slot].dtype
        return Matrix(load, dtype, along is side, extents, (steps[lines], steps[batch]), start)

    @cached_property
    def misaligned(self) -> list[Matrix]:
        """Those that TMA cannot load where they lie, so that they are copied first."""
        return [x for x in self.matrices if self.residues[x.load.slot] % 16]

    @property
    def is_promoted(self) -> bool:
        is_float8 = self.matrices[0].dtype in (DType.E4M3, DType.E5M2)
        return is_float8 and not self.kernel.is_fast_accum

    @cached_property
    def is_wide(self) -> bool:
        return any(slot.span.evaluate(self.sizes) >= 2**31 for slot in self.kernel.buffers)

    def is_aligned(self, access: Access, steps: Sequence[Expr], count: int) -> bool:
        """Whether `count` elements are one vector, at any sum of these steps."""
        size = min(count * self.kernel.buffers[access.slot].dtype.size, 16)
        is_whole = all(step.evaluate(self.sizes) % count == 0 for step in steps)
        return is_whole and self.residues[access.slot] % size == 0

    @cached_property
    def handed_over(self) -> tuple[list[Value], DType]:
        """What the consumers leave for the epilogue, for each sum, and in which type."""
        found = [self._first_rounding(total) for total in self.kernel.sums]
        types = {getattr(value, "narrow", None) for value in found}
        if len(types) == 1 and (narrow := types.pop()):
            return found, narrow
        return list(self.kernel.sums), self.kernel.sums[0].dtype

    def _first_rounding(self, total: Value) -> Value:
        """To 16 bits, if nothing else reads the sum or a step on the way there."""
        kernel, value = self.kernel, total
        while not (isinstance(value, Op) and value.op == "cast" and value.narrow in HALVES):
            value, *others = (x for x in kernel.body if value in x.args)
            sums = set(kernel.sums).intersection(kernel.needed([value]))
            if others or not isinstance(value, Op) or len(sums) > 1:
                return total
        return value

    @cached_property
    def staged(self) -> list[Value]:
        """The consumers' operands that follow from the row or the column alone, such as a bias."""
        kernel, sides = self.kernel, frozenset(self.kernel.rows)
        own = kernel.needed(self.handed_over[0], kernel.sums)
        read = (arg for value in own if kernel.varies_with[value] >= sides for arg in value.args)
        found = (x for x in read if not kernel.varies_with[x] >= sides)
        return list(dict.fromkeys(x for x in found if not isinstance(x, Literal)))

    @cached_property
    def staged_by_row(self) -> list[Value]:
        """The epilogue's operands that take work but are the same along a row, such as a scale."""
        kernel, (m, n) = self.kernel, self.kernel.rows
        own = kernel.needed(kernel.writes, self.handed_over[0])
        read = dict.fromkeys(arg for x in own if n in kernel.varies_with[x] for arg in x.args)
        found = (x for x in read if {m, n} & kernel.varies_with[x] == {m})
        return list[Value](x for x in found if isinstance(x, Op))[:_MOST_BY_ROW]

    def staged_count(self, value: Value, columns: int) -> int:
        is_by_column = self.kernel.rows[1] in self.kernel.varies_with[value]
        return columns // len(self.kernel.sums) if is_by_column else TILE_ROWS

    @cached_property
    def size(self) -> GemmSize:
        kernel, end = self.kernel, self.kernel.group_end
        batches, m, n, k, *added = (axis.extent.evaluate(self.sizes) for axis in kernel.axes)
        if end:  # a group has about its share, and its last tile is half empty
            m, k = (
                (m // batches + TILE_ROWS // 2, k) if end.axis in kernel.rows else (m, k // batches)
            )
        k_bytes = joined_bytes(x * self.matrices[0].dtype.size for x in (k, *added))
        own = kernel.needed(kernel.writes, kernel.sums)
        by_element = (x for x in own if kernel.varies_with[x].issuperset(kernel.rows))
        instructions = instructions_of(x.op for x in by_element if isinstance(x, Op))
        instructions += _PARTIAL_INSTRUCTIONS * len(kernel.partials)
        return GemmSize(
            batches, m, n, k_bytes, len(kernel.sums), self.gpu.multiprocessors,
            instructions, self.is_promoted, may_split=not (end or added),
        )  # fmt: skip

    def config(self) -> GemmConfig:
        size, end = self.size, self.kernel.group_end
        columns = size.best_columns(512 // self.handed_over[1].size)
        # Pairs of tiles would double what the end of each group wastes.
        may_pair = self.gpu.max_cluster > 1 and not (end and end.axis in self.kernel.rows)
        is_paired = may_pair and size.m > TILE_ROWS
        is_paired &= size.seconds(columns, 2) <= size.seconds(columns)
        # A cluster starts later, and one whole wave is too brief to make up for that.
        is_paired &= size.waves(columns) > 1 or size.stream_k(columns, 2) is not None
        return self.configured(columns, 1 + is_paired)

    def configured(self, columns: int, cluster: int) -> GemmConfig:
        fixed = self.results_bytes(columns) + PIPELINE_BYTES
        fixed += sum(self.staged_count(x, columns) * x.dtype.size for x in self.staged)
        fixed += sum(2 * TILE_ROWS * x.dtype.size for x in self.staged_by_row)
        stages = min((self.gpu.shared_bytes - fixed) // stage_bytes(columns), _MOST_STAGES)
        warps, split = self.size.epilogue_warps(columns), self.size.stream_k(columns, cluster)
        return GemmConfig(columns, stages, cluster, warps, split)

    def results_bytes(self, columns: int) -> int:
        return TILE_ROWS * (columns + 8) * self.handed_over[1].size


def stage_bytes(columns: int) -> int:
    return (TILE_ROWS + columns) // BOX_LINES * BOX_BYTES
