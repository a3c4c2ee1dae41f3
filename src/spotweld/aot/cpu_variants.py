"""CPU kernels for a range of sizes and any number of threads: each task count is a formula."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spotweld.aot.formulas import (
    THREADS,
    Ranges,
    bounds,
    ceiling,
    least,
    most,
    quotient,
    with_values,
)
from spotweld.aot.records import Numbering, Record, without_folders
from spotweld.aot.size_classes import limit_ladders
from spotweld.autotune.kernels import recorded_choice, wants_tuning
from spotweld.ir.index import ONE, ZERO, Expr, Symbol
from spotweld.ir.kernel import Kernel, Level
from spotweld.ir.plan import Launch
from spotweld.native import toolchain
from spotweld.targets.cpu import kernel_config as shares
from spotweld.targets.cpu import prelude
from spotweld.targets.cpu.emit import Source, emit
from spotweld.targets.cpu.kernel_config import LoopNest
from spotweld.targets.cpu.target import CpuTarget
from spotweld.targets.cpu.templates import Templated, instantiate
from spotweld.targets.interface import Sizes
from spotweld.targets.printer import dynamic_format

_SHORTEST_SPLIT = 1 << 16  # of a row that several threads share


@dataclass(frozen=True)
class _Sharing:
    when: list[Expr]
    values: dict[Symbol, Expr]
    splits_rows: bool = False


@dataclass(frozen=True)
class CpuTabulator:
    target: CpuTarget

    def __call__(self, launch: Launch, ranges: Ranges, numbers: Numbering) -> list[list[Record]]:
        tables, first_word = [], 0
        for kernel in (part.kernel for part in launch.parts):
            own = {"first_word": first_word, "faults": _fault_texts(kernel)}
            tuned = self._tuned(kernel, ranges, numbers) if len(launch.parts) == 1 else ()
            tables.append([own | v for v in (*tuned, *self._variants(kernel, [], ranges, numbers))])
            first_word += len(dynamic_format(kernel))
        return tables

    def _tuned(self, kernel: Kernel, ranges: Ranges, numbers: Numbering) -> Iterator[Record]:
        """Variants for the example and for each class of sizes, if it has a tuning record."""
        target, aligned = self.target, [0] * len(kernel.buffers)
        for when, examples in _classes(kernel, ranges) if wants_tuning(target.options) else ():
            for sizes in examples:
                space = target.search_space(kernel, sizes, aligned)
                if space and (
                    choice := recorded_choice(space, kernel, sizes, aligned, target.options)
                ):
                    tuned = CpuTabulator(target.under(space.options(choice)))
                    yield from tuned._variants(kernel, when, ranges, numbers)
                    break

    def _variants(
        self, kernel: Kernel, when: list[Expr], ranges: Ranges, numbers: Numbering
    ) -> Iterator[Record]:
        if isinstance(kernel, Templated):
            made = instantiate(kernel, self.target.isa.vector_bytes)
            sharing = _Sharing(when, {shares.WORKERS: self._workers(made.work)})
            yield self._record(made.head, made.source, sharing, numbers)
            return
        nest = LoopNest(kernel, self.target.isa.vector_bytes)
        for sharing in self._ways(nest, ranges):
            program = emit(nest, sharing.splits_rows)
            own = replace(sharing, when=[*when, *sharing.when])
            yield self._record(prelude.for_kernel(nest), program, own, numbers)

    def _workers(self, work: Expr) -> Expr:
        options = self.target.options.cpu
        threads = least(THREADS.expr, options.threads or THREADS.expr)
        return most(least(threads, quotient(work, options.grain)), 1)

    def _record(self, head: str, program: Source, sharing: _Sharing, numbers: Numbering) -> Record:
        text, values = head + program.source, sharing.values
        recipe = [(with_values(expr, values), is_divisor) for expr, is_divisor in program.recipe]
        return {
            "when": list(map(numbers.size, sharing.when)),
            "binary": numbers.binary(
                self.target.compile(text, toolchain.flags_for(self.target.isa))
            ),
            "constants": numbers.recipe(recipe),
            "workspace": numbers.size(with_values(program.workspace, values)),
            "tasks": [numbers.size(with_values(count, values)) for count in program.tasks],
            "workers": numbers.size(values[shares.WORKERS]),
        }

    def _ways(self, nest: LoopNest, ranges: Ranges) -> Iterator[_Sharing]:
        """`LoopNest.share`, without its searches."""
        kernel, options = nest.kernel, self.target.options
        batch, rows, columns = kernel.extents
        may_be_long = bounds(columns, ranges)[1] >= _SHORTEST_SPLIT
        workers = ONE if nest.is_serial else self._workers(batch * rows * columns * nest.weight)
        values = {
            shares.WORKERS: workers,
            shares.ROW_PARTS: most(least(workers, rows), 1),
            shares.COLUMN_PARTS: ONE,
            shares.FINISH_PARTS: ZERO,
            shares.PARTIALS: ZERO,
            shares.PITCH: ZERO,
        }
        if kernel.schedule == "tile":
            values[shares.COLUMN_PARTS] = workers
        elif kernel.reductions(Level.COLUMN):
            values |= _column_shares(nest, workers)
        elif options.fusion.split_reductions and nest.can_split_rows and may_be_long:
            split = {shares.ROW_PARTS: rows, shares.COLUMN_PARTS: quotient(workers, rows)}
            when = [rows - 1, workers - 2 * rows, columns - _SHORTEST_SPLIT]
            yield _Sharing(when, values | split, splits_rows=True)
        yield _Sharing([], values)


def _classes(kernel: Kernel, ranges: Ranges) -> Iterator[tuple[list[Expr], list[Sizes]]]:
    """The conditions for the example and for each class, and the sizes whose records may serve."""
    hints = {symbol: symbol.hint for symbol in kernel.symbols}
    yield [n * (s.expr - hint) for s, hint in hints.items() for n in (1, -1)], [hints]
    ladders = limit_ladders({symbol: ranges[symbol] for symbol in hints})
    steps = (itertools.pairwise([0, *ladder]) for ladder in ladders.values())
    for point in itertools.product(*steps) if hints else ():
        own = dict(zip(hints, point, strict=True))
        when = [n for s, (low, high) in own.items() for n in (s.expr - low - 1, high - s.expr)]
        # Multiples of 8 have records of their own.
        yield when, [{s: max(high - n, low + 1) for s, (low, high) in own.items()} for n in (0, 1)]


def _column_shares(nest: LoopNest, workers: Expr) -> dict[Symbol, Expr]:
    (batch, rows, _), vectors, column_parts = nest.kernel.extents, nest.vectors, ONE
    if nest.kernel.schedule == "column":
        column_parts = most(ceiling(vectors, shares.COLUMN_VECTORS), 1)
    to_fill = ceiling(workers, most(batch * column_parts, 1))
    row_parts = most(least(most(ceiling(rows, shares.ROWS_PER_SUM), to_fill), rows), 1)
    if nest.scans_down:
        row_parts, column_parts = ONE, most(column_parts, ceiling(workers, most(batch, 1)))
    merges = least(row_parts - 1, 1)  # 0 where each task finishes its own columns
    pitch = merges * vectors + (1 - merges) * ceiling(vectors, column_parts) + shares.GAP
    return {
        shares.ROW_PARTS: row_parts,
        shares.COLUMN_PARTS: column_parts,
        shares.FINISH_PARTS: merges * workers + (1 - merges) * column_parts,
        shares.PARTIALS: (merges * batch * row_parts + (1 - merges) * workers) * pitch,
        shares.PITCH: pitch,
    }


def _fault_texts(kernel: Kernel) -> list[str]:
    """By the values of `Fault`."""
    lines = ", ".join(dict.fromkeys(without_folders(x.line) for x in kernel.origins if x.line))
    where = f" (in the kernel for {lines})" if lines else ""
    return [
        f"index out of range{where}",
        f"integer division by zero{where}",
        f"a probability or a binary label is not between 0 and 1{where}",
    ]
