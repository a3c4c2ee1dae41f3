"""Writes a tile kernel's steps: zeroing its tables, running its tiles, and merging the tables."""

from __future__ import annotations

from spotweld.ir.index import ONE, ZERO, Axis, Expr, product
from spotweld.targets.cpu.emit import Source, source_of
from spotweld.targets.cpu.kernel_config import WORKERS
from spotweld.targets.cpu.tiles.plan import TilePlan
from spotweld.targets.cpu.tiles.tile import TileWriter
from spotweld.targets.cpu.values import SizePrinter
from spotweld.targets.printer import Code

_SMALL_CONSTANT = 16
_COUNTER_BYTES = 64


def emit_tiles(plan: TilePlan) -> Source:
    return _Steps(plan).emit()


class _Steps:
    """A step has one task for each worker. The workspace begins with the count of tiles taken."""

    def __init__(self, plan: TilePlan) -> None:
        self.plan, self.kernel, self.code = plan, plan.kernel, Code()
        self.printer = SizePrinter(plan.kernel, _SMALL_CONSTANT)
        self.size, self.workers = self.printer.size, self.printer.size(WORKERS.expr)
        self.spans = {slot: plan.kernel.buffers[slot].span for slot in plan.tables}
        self.tile = TileWriter(plan, self.printer, self.code)

    def emit(self) -> Source:
        plan, arrays, workspace = self.plan, [], ZERO + _COUNTER_BYTES
        for slot in plan.copied:  # the first worker has the table itself
            arrays.append(
                f"  f32* const copies{slot} = (f32*)(workspace + {self.size(workspace)});"
            )
            workspace += (WORKERS.expr - 1) * self._apart(slot) * 4
        writers = [(self._zero, WORKERS.expr if plan.tables else ONE), (self._run, WORKERS.expr)]
        writers += [(self._merge, WORKERS.expr)] if plan.copied else []
        steps = []
        for write, tasks in writers:
            self.code.lines = []
            write()
            steps.append((self.code.lines, tasks))
        own = f"workspace + {self.size(workspace)} + task * {self.tile.room_bytes}"
        arrays += [f"  char* const room = {own};", *self.tile.arrays]
        workspace += WORKERS.expr * self.tile.room_bytes
        return source_of(steps, self.printer, arrays, workspace)

    def _apart(self, slot: int) -> Expr:
        return (self.spans[slot] + 15) // 16 * 16

    def _share(self, slot: int) -> None:
        for name, part in (("begin", "task"), ("end", "task + 1")):
            total = self.size(self.spans[slot])
            self.code(f"const I {name} = SW_SHARE({total}, {part}, {self.workers});")

    def _zero(self) -> None:
        self.code("if (task == 0) *(i64*)workspace = 0;")
        for slot in self.plan.tables:
            with self.code.block():
                self._share(slot)
                self.code(f"__builtin_memset(p{slot} + begin, 0, 4 * (end - begin));")

    def _merge(self) -> None:
        for slot in self.plan.copied:
            with self.code.block():
                self._share(slot)
                copies = f"copies{slot}, {self.size(self._apart(slot))}, {self.workers} - 1"
                self.code(f"sw::add_copies(p{slot}, {copies}, begin, end);")

    def _run(self) -> None:
        plan, code, size = self.plan, self.code, self.size
        if plan.lanes * 4 < plan.vector_bytes:  # the GEMMs read lanes that nothing else sets
            code(f"__builtin_memset(room, 0, {self.tile.room_bytes});")
        for slot in plan.copied:
            apart = size(self._apart(slot))
            code(
                f"f32* const own{slot} = task ? copies{slot} + (task - 1) * {apart} : p{slot};",
                f"if (task) __builtin_memset(own{slot}, 0, 4 * {apart});",
            )
        tiles = (plan.row.extent + plan.rows - 1) // plan.rows
        parallel = [axis for axis in self.kernel.batch if axis not in plan.serial]
        total = size(product(axis.extent for axis in parallel) * tiles)
        # Tiles differ in cost, so workers take them as they go, unless that would reorder a sum.
        take = "__atomic_fetch_add((i64*)workspace, 1, __ATOMIC_RELAXED)"
        first, step = ("task", f"+= {self.workers}") if plan.copied else (take, f"= {take}")
        with code.block(f"for (I taken = {first}; taken < {total}; taken {step})"):
            code(*(f"f32* const p{slot} = own{slot};" for slot in plan.copied))
            tile = f"taken % {size(tiles)}"
            tile = f"{size(tiles)} - 1 - {tile}" if self.kernel.is_heavy_last else tile
            code(
                f"const I top = ({tile}) * {plan.rows};",
                f"const int rows = sw::min<I>({size(plan.row.extent)} - top, {plan.rows});",
            )
            self._place(parallel, f"taken / {size(tiles)}")
            repeats = size(product(axis.extent for axis in plan.serial))
            with code.block(f"for (I turn = 0; turn < {repeats}; ++turn)"):
                self._place(plan.serial, "turn")
                self.tile.emit()

    def _place(self, axes: list[Axis], flat: str) -> None:
        for axis in reversed(axes):
            self.code(f"const I {self.printer.atoms[axis]} = {flat} % {self.size(axis.extent)};")
            flat += f" / {self.size(axis.extent)}"
