"""CPU kernels for a range of sizes and any number of threads: each task count is a formula."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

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
from spotweld.ir.index import ONE, ZERO, Expr, Symbol
from spotweld.ir.kernel import Kernel, Level, Prefix
from spotweld.ir.plan import Launch
from spotweld.targets.cpu import form as shares
from spotweld.targets.cpu import prelude, toolchain
from spotweld.targets.cpu.emit import emit
from spotweld.targets.cpu.form import Form
from spotweld.targets.cpu.target import CpuTarget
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
            form = Form(kernel, self.target.isa.vector_bytes)
            own = {"first_word": first_word, "faults": _fault_texts(kernel)}
            tables.append([own | self._record(form, s, numbers) for s in self._ways(form, ranges)])
            first_word += len(dynamic_format(kernel))
        return tables

    def _record(self, form: Form, sharing: _Sharing, numbers: Numbering) -> Record:
        program, values = emit(form, sharing.splits_rows), sharing.values
        text = prelude.for_kernel(form) + program.source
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

    def _ways(self, form: Form, ranges: Ranges) -> Iterator[_Sharing]:
        """`Form.share`, without its searches."""
        kernel, options = form.kernel, self.target.options
        batch, rows, columns = kernel.extents
        workers = ONE
        if not form.is_serial:
            threads = least(THREADS.expr, options.cpu.threads or THREADS.expr)
            work = batch * rows * columns * form.weight
            workers = most(least(threads, quotient(work, options.cpu.grain)), 1)
        values = {
            shares.WORKERS: workers,
            shares.ROW_PARTS: most(least(workers, rows), 1),
            shares.COLUMN_PARTS: ONE,
            shares.FINISH_PARTS: ZERO,
            shares.PARTIALS: ZERO,
        }
        if kernel.schedule == "tile":
            values[shares.COLUMN_PARTS] = workers
        elif kernel.reductions(Level.COLUMN):
            values |= _column_shares(form, workers)
        elif options.fusion.split_reductions and _may_split(kernel, ranges):
            split = {shares.ROW_PARTS: rows, shares.COLUMN_PARTS: quotient(workers, rows)}
            when = [rows - 1, workers - 2 * rows, columns - _SHORTEST_SPLIT]
            yield _Sharing(when, values | split, splits_rows=True)
        yield _Sharing([], values)


def _may_split(kernel: Kernel, ranges: Ranges) -> bool:
    if kernel.segment or any(isinstance(value, Prefix) for value in kernel.body):
        return False
    return bounds(kernel.extents[2], ranges)[1] >= _SHORTEST_SPLIT


def _column_shares(form: Form, workers: Expr) -> dict[Symbol, Expr]:
    (batch, rows, _), vectors, column_parts = form.kernel.extents, form.vectors, ONE
    if form.kernel.schedule == "column":
        column_parts = most(ceiling(vectors, shares.COLUMN_VECTORS), 1)
    to_fill = ceiling(workers, most(batch * column_parts, 1))
    row_parts = most(least(most(ceiling(rows, shares.ROWS_PER_SUM), to_fill), rows), 1)
    if form.scans_down:
        row_parts, column_parts = ONE, most(column_parts, ceiling(workers, most(batch, 1)))
    merges = least(row_parts - 1, 1)  # 0 where each task finishes its own columns
    own, all_parts = workers * ceiling(vectors, column_parts), batch * row_parts * vectors
    return {
        shares.ROW_PARTS: row_parts,
        shares.COLUMN_PARTS: column_parts,
        shares.FINISH_PARTS: merges * workers + (1 - merges) * column_parts,
        shares.PARTIALS: merges * all_parts + (1 - merges) * own,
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
