"""The three schedulers: from a kernel's real sizes to a Schedule."""

from __future__ import annotations

from dataclasses import dataclass, replace

from spotweld.ir.kernel import Level, Load, Random
from spotweld.options import FusionOptions
from spotweld.targets.cuda.form import Gpu, Method, Schedule
from spotweld.targets.cuda.problem import SINGLE_ELEMENT_UNROLLS, Problem
from spotweld.targets.cuda.row import is_bulk, reread_loads
from spotweld.targets.cuda.space import (
    ceil_div,
    completed,
    fitted,
    power_of_two_above,
    power_of_two_below,
    resident_threads,
    team_size,
    tensor_schedules,
    vectors_in_row,
)

_THREADS = 256
_RESIDENT_THREADS = 1024  # on one multiprocessor, at 64 registers each
_SYMBOLIC_UNROLLS = (
    SINGLE_ELEMENT_UNROLLS,
    (1, 2, 4, 8, 16),
)  # for single elements, and for vectors


def _bytes_per_column(problem: Problem) -> int:
    kernel = problem.kernel
    slots = {v.slot for v in kernel.body if isinstance(v, Load) and is_bulk(kernel, v)}
    return max(sum(kernel.buffers[slot].dtype.size for slot in slots), 1)


def _shared_by_rows(problem: Problem) -> list[Load]:
    kernel, loads = problem.kernel, (a for a in problem.traffic if isinstance(a, Load))
    return [load for load in loads if kernel.varies_with[load].isdisjoint(kernel.rows)]


def _unroll_for(problem: Problem, vector: int, bytes_in_flight: int) -> int:
    return min(
        power_of_two_above(ceil_div(bytes_in_flight, vector * _bytes_per_column(problem))), 8
    )


@dataclass(frozen=True)
class Scheduler:
    gpu: Gpu
    options: FusionOptions
    packed: bool  # the kernel shares a launch, and so a block size, with others

    @property
    def machine(self) -> int:
        """The threads that fill the GPU."""
        return self.gpu.multiprocessors * _RESIDENT_THREADS

    def __call__(self, problem: Problem) -> list[tuple[Problem, Schedule]]:
        kernel = problem.kernel
        if kernel.schedule == "tile":
            return [(problem, self.tile(problem))]
        if tiled := self.matmul(problem):
            return [(problem, tiled)]
        if kernel.schedule == "column":
            return [(problem, self.column(problem))]
        if not kernel.reductions(Level.COLUMN):
            return [(problem, self.row(problem))]
        if together := self.rows_with_columns(problem):
            return [(problem, together)]
        return [choice for half in problem.template.halves for choice in self(problem.on(half))]

    def tile(self, problem: Problem) -> Schedule:
        if problem.transposes:
            return Schedule(Method.TRANSPOSE, problem.widest_vector, 1, _THREADS)
        vector, _ = problem.best_vector(may_peel=False)
        if problem.is_fixed and 16 * problem.columns <= self.machine:
            vector = 1  # its time is that of one thread
        if self.gpu.arch < 90 and any(write.combine for write in problem.kernel.writes):
            # Atomics come singly there, and are quickest if a warp's lie side by side.
            return Schedule(Method.TILE, 1, _unroll_for(problem, 1, 32), _THREADS)
        if ceil_div(problem.columns, vector) <= 2 * self.machine:
            return Schedule(Method.TILE, vector, 1, _THREADS if self.packed else _THREADS // 2)
        narrow = problem.narrow_accesses(problem.widest_vector)
        if narrow and (by_rows := problem.seen_by(Method.STREAMED)) and by_rows.columns >= 1024:
            wide, peel = by_rows.best_vector(may_peel=True)
            if wide >= vector and len(by_rows.narrow_accesses(wide, peel)) < len(narrow):
                return self._pointwise_by_rows(by_rows, wide, peel)
        if (by_columns := problem.seen_by(Method.COLUMN)) and by_columns.rows >= 64:
            buffers = by_columns.kernel.buffers
            shared_bytes = sum(
                buffers[load.slot].dtype.size for load in _shared_by_rows(by_columns)
            )
            if shared_bytes >= 2 * _bytes_per_column(by_columns):
                return self._pointwise_by_columns(by_columns)
        return Schedule(Method.TILE, vector, _unroll_for(problem, vector, 32), _THREADS)

    def _pointwise_by_rows(self, problem: Problem, vector: int, peel: bool) -> Schedule:
        vectors, unroll = vectors_in_row(problem, vector, peel), _unroll_for(problem, vector, 32)
        parts = ceil_div(vectors, _THREADS * unroll)
        width = team_size(ceil_div(vectors, parts * unroll))
        height = max(_THREADS // width, 1)
        return completed(
            problem, Schedule(Method.STREAMED, vector, unroll, width, height, parts, peel=peel)
        )

    def _column_block(self, problem: Problem) -> tuple[int, int, int]:
        """The vector, and the block's width and height."""
        vector, _ = problem.best_vector(may_peel=False)
        # Each lane holds its sums and its shared operands in registers throughout.
        held = len(_shared_by_rows(problem)) + len(problem.kernel.reductions(Level.COLUMN))
        vector = 4 if held * vector > 40 and vector == 8 else vector
        vectors = vectors_in_row(problem, vector, peel=False)
        widest = max(32, _THREADS // power_of_two_above(problem.rows))
        width = min(power_of_two_above(vectors), widest)
        return vector, width, _THREADS // width

    def _pointwise_by_columns(self, problem: Problem) -> Schedule:
        vector, width, height = self._column_block(problem)
        unroll = _unroll_for(problem, vector, 64)
        rows_each = max(unroll, 4)
        if gathered := set(problem.narrow_accesses(vector)).difference(_shared_by_rows(problem)):
            # Each such element takes a register, and finding its place is worth more rows.
            unroll = min(unroll, power_of_two_below(32 // (len(gathered) * vector)))
            spare = problem.rows * problem.columns // (4 * vector * self.machine)
            rows_each = max(min(power_of_two_below(spare), 16), unroll)
        parts = ceil_div(problem.rows, rows_each * height)
        return Schedule(Method.COLUMN, vector, unroll, width, height, row_parts=parts)

    def column(self, problem: Problem) -> Schedule:
        vector, width, height = self._column_block(problem)
        unroll = _unroll_for(problem, vector, 64)
        tiles = ceil_div(vectors_in_row(problem, vector, peel=False), width)
        parts = min(self.machine // _THREADS // tiles, problem.rows // (2 * height * unroll))
        parts = parts if parts > 2 and self.options.split_reductions else 1
        if parts > 1 and problem.rows <= 512 and problem.rows * problem.columns <= 8 * self.machine:
            # Narrow blocks spread so little work well enough, and need no second launch.
            return Schedule(Method.COLUMN, min(vector, 2), 8, 8, _THREADS // 8)
        return Schedule(Method.COLUMN, vector, unroll, width, height, 1, parts, max_registers=64)

    def row(self, problem: Problem) -> Schedule:
        kernel = problem.kernel
        if problem.has_rows_abreast:
            return self._rows_abreast(problem)
        if problem.template.sides and (schedule := self.product(problem)):
            return schedule
        vector, peel = problem.best_vector(may_peel=not kernel.segment)
        vectors = vectors_in_row(problem, vector, peel)
        # A thread holds about 64 bytes of its row.
        most = max(min(64 // (vector * _bytes_per_column(problem)), 32 // vector), 1)
        held = reread_loads(kernel)
        widest = _THREADS if self.packed else 2 * _THREADS
        if (self.options.persistent or not held) and vectors <= widest * most:
            return self._row_in_registers(problem, vector, peel, most)
        if held and self.options.persistent:
            size = sum(max(vector * kernel.buffers[load.slot].dtype.size, 4) for load in held)
            if schedule := self._long_row_on_chip(problem, vector, peel, vectors * size):
                return schedule
        unroll = min(power_of_two_below(most), 8)
        parts = min(
            self.machine // _THREADS // max(problem.rows, 1), vectors // (_THREADS * unroll)
        )
        if parts > 1 and vectors > 8 * widest and self.options.split_reductions:
            return Schedule(Method.STREAMED, vector, unroll, _THREADS, 1, parts, peel=peel)
        width = min(_THREADS if problem.rows * _THREADS >= self.machine else widest, vectors)
        return completed(problem, Schedule(Method.STREAMED, vector, unroll, width, peel=peel))

    def matmul(self, problem: Problem) -> Schedule | None:
        """The tiles with which the busiest multiprocessor has the least to fetch."""
        if not (matmul := problem.template.matmul):
            return None
        result = matmul.result.kernel
        batch, rows, columns = (n.evaluate(problem.sizes) for n in result.extents)
        # A factor that must be computed stalls the tiles' pipeline, so rows keep up for longer.
        is_copied = all(isinstance(factor.value, Load) for factor in matmul.factors)
        if min(rows, columns) <= (2 if is_copied else 8):
            return None
        vector = min(16 // max(result.buffers[w.slot].dtype.size for w in result.writes), 8)
        lefts = sum(factor.is_left for factor in matmul.factors)

        def cost(s: Schedule) -> float:
            tiles = batch * ceil_div(rows, s.tile_rows) * ceil_div(columns, s.tile_columns)
            lines = lefts * s.tile_rows + (len(matmul.factors) - lefts) * s.tile_columns
            # Warpgroups leave the threads free to copy. A block that has a multiprocessor to itself
            # leaves it idle while it writes its results.
            pace = 1 if not s.warpgroups else 0.85 if s.tile_columns > 128 else 0.6
            return ceil_div(tiles, self.gpu.multiprocessors) * lines * pace

        by_cost = sorted(tensor_schedules(vector), key=cost)
        if min(rows, columns) <= 16:  # memory bounds it, and many small blocks keep memory busy
            by_cost.sort(key=lambda s: s.tile_rows * s.tile_columns)
        return next(
            filter(None, (fitted(problem, s, self.gpu, self.options) for s in by_cost)), None
        )

    def product(self, problem: Problem) -> Schedule | None:
        """For a matrix and a few vectors, if there are rows enough to fill the GPU."""
        matrix, count = problem.sides
        vector, _ = problem.best_vector(may_peel=False)
        vectors = vectors_in_row(problem, vector, peel=False)
        if vector < 4 or vectors < 32 or problem.rows < 2 * self.gpu.multiprocessors * count:
            return None
        together = max(n for n in range(1, 9) if count % n == 0)
        # Each team redoes a norm in front, so it then takes more rows, and is done with it sooner.
        has_norm = max(problem.kernel.phases.values()) > 1
        is_wide = vectors <= 2 * _THREADS if has_norm else count == 1 and vectors <= _THREADS
        is_held = self.options.persistent and vectors <= (4 if count == 1 else 2) * _THREADS
        matrices = max(_bytes_per_column(problem) * vector // 16, 1)
        most = 4 if is_wide or has_norm or not is_held else min(2 * matrices, 4)
        rows = next(n for n in (4, 2, 1) if n == 1 or (matrix % n == 0 and n * matrices <= most))
        unroll = 2 if is_wide or not is_held else 4
        width = team_size(ceil_div(vectors, unroll)) if is_held else _THREADS // 2
        width = power_of_two_above(width) if self.packed else width
        height = max((_THREADS if self.packed else _THREADS // 2) // width, 1)
        return Schedule(
            Method.REGISTERS if is_held else Method.STREAMED, vector, unroll, width, height,
            prefetch=is_held and count == 1, matrix_rows=rows, vector_rows=together,
        )  # fmt: skip

    def _rows_abreast(self, problem: Problem) -> Schedule:
        columns, most = max(problem.columns, 1), max(64 // _bytes_per_column(problem), 4)
        width = power_of_two_above(ceil_div(columns, min(most, 32)))
        method, unroll = Method.REGISTERS, ceil_div(columns, width)
        if width > 16 or not self.options.persistent:
            method, unroll = Method.STREAMED, 8
            width = min(power_of_two_below(self.machine // problem.rows), 32)
        unroll = unroll if problem.is_fixed else power_of_two_above(unroll)
        schedule = Schedule(method, 1, unroll, width, max(_THREADS // width, 32), abreast=True)
        # Two large blocks share a multiprocessor, if all that a thread loads fits the registers.
        words = sum(ceil_div(a.dtype.size, 4) for a in problem.traffic if isinstance(a, Load))
        is_tight = method is Method.REGISTERS and width == 16 and words * unroll <= 48
        return replace(schedule, max_registers=64) if is_tight else schedule

    def _row_in_registers(self, problem: Problem, vector: int, peel: bool, most: int) -> Schedule:
        vectors = vectors_in_row(problem, vector, peel)
        least = ceil_div(vectors, _THREADS if self.packed else 2 * _THREADS)
        most = max(min(most, problem.rows * vectors // self.machine), least)
        # With symbolic sizes, fewer choices mean fewer builds.
        ladder = range(33) if problem.is_fixed else _SYMBOLIC_UNROLLS[vector > 1]
        unrolls = [n for n in ladder if least <= n <= most]

        # A narrower team would waste memory transactions.
        narrowest = 16 if vector > 1 else 8 if vectors <= 48 else 16 if vectors <= 128 else 32
        narrowest = min(vectors, narrowest)
        narrowest = max(narrowest, problem.kernel.segment // vector)

        def schedule(unroll: int) -> Schedule:
            width = team_size(max(ceil_div(vectors, unroll), narrowest))
            width = power_of_two_above(width) if self.packed else width
            # Blocks start at a limited rate, so each must have enough to do.
            is_light = width < 32 or (width == 32 and vector == 1 and unroll <= 8)
            height = max((_THREADS if self.packed or is_light else _THREADS // 2) // width, 1)
            return Schedule(Method.REGISTERS, vector, unroll, width, height, peel=peel)

        def cost(s: Schedule) -> float:
            """In vectors: each thread has its overhead, and more if it waits for other warps."""
            return s.threads_x * (
                s.unroll + (1.5 if vector > 1 else 4) * (1 + (s.threads_x > 32) / 2)
            )

        return min(map(schedule, unrolls or [power_of_two_above(least)]), key=cost)

    def _long_row_on_chip(
        self, problem: Problem, vector: int, peel: bool, row_bytes: int
    ) -> Schedule | None:
        gpu, rows = self.gpu, max(problem.rows, 1)
        to_fill = min(gpu.multiprocessors // rows, vectors_in_row(problem, vector, peel) // 512)
        # Blocks hide each other's loads and stores: three for both, two if there are only loads.
        stores = any(write.level is Level.ELEMENT for write in problem.kernel.writes)
        blocks = power_of_two_above(ceil_div(row_bytes, (64 if stores else 104) << 10))
        blocks = max(blocks, power_of_two_below(to_fill))
        blocks = min(blocks, gpu.max_cluster)
        share = row_bytes // blocks
        if share > 0.8 * gpu.shared_bytes or (
            4 * rows * blocks < gpu.multiprocessors and share > 96 << 10
        ):
            return None
        if rows * blocks <= gpu.multiprocessors and blocks > 1:
            # With a multiprocessor to itself, a block has registers enough.
            held = completed(
                problem, Schedule(Method.REGISTERS, vector, 32 // vector, 1, 1, blocks, peel=peel)
            )
            if held.threads_x <= 768 and vector > 1 and _bytes_per_column(problem) <= 4:
                return held
        width = 2 * _THREADS if share > 56 << 10 else _THREADS
        return Schedule(Method.SHARED, vector, 2, width, 1, blocks, peel=peel)

    def rows_with_columns(self, problem: Problem) -> Schedule | None:
        """None where the row and the column reductions are better off as two kernels."""
        kernel, gpu = problem.kernel, self.gpu
        vector, _ = problem.best_vector(may_peel=False)
        vectors = vectors_in_row(problem, vector, peel=False)
        separable = not any(kernel.phases[value] for value in kernel.reductions(Level.COLUMN))
        unroll = min(max(8 // vector, 1), power_of_two_above(vectors))
        blocks = min(power_of_two_above(ceil_div(vectors, 1024 * unroll)), gpu.max_cluster)
        if vectors > 1024 * unroll * blocks or not self.options.persistent:
            parts = max(min(2 * gpu.multiprocessors // max(problem.batch, 1), problem.rows), 1)
            return None if separable else Schedule(Method.STREAMED, vector, 2, 512, row_parts=parts)
        if separable and blocks > 1:
            return None  # a cluster's barrier for each row costs more than reading twice
        unroll *= 2 if vectors > 512 * unroll * blocks else 1
        width = team_size(ceil_div(vectors, unroll * blocks))
        height = max(_THREADS // width, 1) if blocks == 1 else 1
        # Accumulators and the row's own values need about this many registers.
        registers = 32 + unroll * vector * (len(kernel.reductions(Level.COLUMN)) + 2)
        registers += 16 * any(isinstance(value, Random) for value in kernel.body)
        registers = next((n for n in (64, 80, 96) if registers <= n), 128)
        resident = resident_threads(registers) // (width * height)
        parts = gpu.multiprocessors * max(resident, 1) // (blocks * max(problem.batch, 1))
        return Schedule(
            Method.REGISTERS, vector, unroll, width, height, blocks,
            row_parts=max(min(parts, ceil_div(problem.rows, height)), 1),
            max_registers=registers if resident else 0,
            prefetch=True,
        )  # fmt: skip
