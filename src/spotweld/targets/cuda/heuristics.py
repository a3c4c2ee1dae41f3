"""The three schedulers: from a kernel's real sizes to a Schedule."""

from __future__ import annotations

import math
from dataclasses import replace

from spotweld.ir.kernel import Level, Load
from spotweld.options import FusionOptions
from spotweld.targets.cuda.form import Gpu, Method, Schedule
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.row import is_bulk, reread_loads

_THREADS = 256
_RESIDENT_THREADS = 1024  # on one multiprocessor, at about 64 registers each


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two_above(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def _power_of_two_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def team_size(threads: int) -> int:
    """The smallest team of at least this many threads: a power of two, or whole warps."""
    return _power_of_two_above(threads) if threads <= 32 else _ceil_div(threads, 32) * 32


def _bytes_per_column(problem: Problem) -> int:
    kernel = problem.kernel
    slots = {v.slot for v in kernel.body if isinstance(v, Load) and is_bulk(kernel, v)}
    return max(sum(kernel.buffers[slot].dtype.size for slot in slots), 1)


def schedule_tile(problem: Problem, gpu: Gpu) -> Schedule:
    if problem.transposes:
        return Schedule(Method.TRANSPOSE, problem.widest_vector, 1, _THREADS)
    vector, _ = problem.best_vector(may_peel=False)
    vectors = _ceil_div(problem.columns, vector)
    wave = gpu.multiprocessors * 2 * _RESIDENT_THREADS
    if vectors <= wave:
        return Schedule(Method.TILE, vector, 1, _THREADS // 2)
    in_flight = _power_of_two_above(_ceil_div(32, vector * _bytes_per_column(problem)))
    return Schedule(Method.TILE, vector, min(in_flight, 8), _THREADS)


def schedule_column(problem: Problem, gpu: Gpu, options: FusionOptions) -> Schedule:
    vector, _ = problem.best_vector(may_peel=False)
    vectors = max(_ceil_div(problem.columns, vector), 1)
    width = min(
        _power_of_two_above(vectors), max(32, _THREADS // _power_of_two_above(problem.rows))
    )
    height = _THREADS // width
    unroll = min(_power_of_two_above(_ceil_div(64, vector * _bytes_per_column(problem))), 8)
    blocks = gpu.multiprocessors * _RESIDENT_THREADS // _THREADS
    parts = min(blocks // _ceil_div(vectors, width), problem.rows // (2 * height * unroll))
    parts = parts if parts > 2 and options.split_reductions else 1
    return Schedule(Method.COLUMN, vector, unroll, width, height, row_parts=parts)


def schedule_row(problem: Problem, gpu: Gpu, options: FusionOptions) -> Schedule:
    kernel, rows = problem.kernel, problem.rows
    vector, peel = problem.best_vector(may_peel=not kernel.segment)
    vectors = max(_ceil_div(problem.columns + peel * (vector - 1), vector), 1)
    fewest = max(kernel.segment // vector, 1)
    machine = gpu.multiprocessors * _RESIDENT_THREADS
    # A thread holds about 64 bytes of its row, or less if the rows are too few to fill the chip.
    most = max(min(64 // (vector * _bytes_per_column(problem)), 32 // vector, 16), 1)
    held = reread_loads(kernel)
    may_hold = options.persistent or not held

    def in_registers(unroll: int, blocks: int = 1) -> Schedule:
        width = team_size(max(_ceil_div(vectors, unroll * blocks), fewest))
        height = max(_THREADS // 2 // width, 1) if width <= 32 else 1
        return Schedule(Method.REGISTERS, vector, unroll, width, height, blocks, peel=peel)

    if may_hold and vectors <= 512 * most:
        least = _ceil_div(vectors, 512)
        most = max(min(most, rows * vectors // machine), least)
        unrolls = [n for n in problem.unrolls if least <= n <= most] or [_power_of_two_above(least)]
        choices = [in_registers(unroll) for unroll in unrolls]
        # Idle lanes cost instructions, and teams of a few threads waste memory transactions.
        return min(
            choices,
            key=lambda s: (
                (s.threads_x * s.unroll + 24 * s.threads_x / most**2)
                * (1 + (s.threads_x * vector < 64))
            ),
        )

    unroll = _power_of_two_below(most)
    row_bytes = vectors * sum(max(vector * kernel.buffers[v.slot].dtype.size, 4) for v in held)
    if held and options.persistent:
        blocks = _power_of_two_above(_ceil_div(row_bytes, 64 << 10))
        blocks = max(
            blocks, _power_of_two_below(min(gpu.multiprocessors // max(rows, 1), vectors // 512))
        )
        blocks = min(blocks, gpu.max_cluster)
        fits = row_bytes / blocks <= 0.8 * gpu.shared_bytes
        if fits and (rows * blocks >= gpu.multiprocessors // 4 or row_bytes / blocks <= 96 << 10):
            width = 512 if row_bytes / blocks > 40 << 10 else _THREADS
            return Schedule(Method.SHARED, vector, min(unroll, 2), width, 1, blocks, peel=peel)

    parts = min(machine // _THREADS // max(rows, 1), vectors // (_THREADS * unroll))
    if parts > 1 and options.split_reductions:
        return Schedule(Method.STREAMED, vector, unroll, _THREADS, 1, parts, peel=peel)
    width = _THREADS if rows * _THREADS >= machine else 2 * _THREADS
    width = max(min(width, team_size(vectors)), fewest)
    height = max(32 // width, 1)
    return Schedule(Method.STREAMED, vector, unroll, width, height, peel=peel)


def schedule_rows_with_columns(
    problem: Problem, gpu: Gpu, options: FusionOptions
) -> Schedule | None:
    """None where the row and the column reductions are better off as two kernels."""
    kernel = problem.kernel
    vector, _ = problem.best_vector(may_peel=False)
    vectors = max(_ceil_div(problem.columns, vector), 1)
    separable = not any(kernel.phases[value] for value in kernel.reductions(Level.COLUMN))
    unroll = max(8 // vector, 1)
    blocks = min(_power_of_two_above(_ceil_div(vectors, 1024 * unroll)), gpu.max_cluster)
    if separable and (vectors > 1024 * unroll * blocks or not options.persistent):
        return None
    unroll = min(
        max(unroll, _ceil_div(vectors, 512 * blocks)), 2 * unroll, _power_of_two_above(vectors)
    )
    width = team_size(_ceil_div(vectors, unroll * blocks))
    height = max(_THREADS // width, 1) if blocks == 1 else 1
    resident = max(_RESIDENT_THREADS // (width * height * math.ceil(unroll * vector / 8)), 1)
    parts = gpu.multiprocessors * resident // (blocks * max(problem.batch, 1))
    parts = max(min(parts, _ceil_div(problem.rows, height)), 1)
    return replace(
        Schedule(Method.REGISTERS, vector, unroll, width, height, blocks), row_parts=parts
    )
