"""Emits reductions and scans along rows.

A *team* of threads works on a row: part of a warp, several warps, a cluster of blocks or, with a
launch for each pass, any number of blocks. Between passes the row stays in registers or in shared
memory, or is read again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from spotweld.ir.index import ONE, ZERO, Expr
from spotweld.ir.kernel import Access, Indexed, Kernel, Level, Load, Prefix, Reduction, Value
from spotweld.targets.cuda.codegen.column import ColumnTotals
from spotweld.targets.cuda.codegen.function import UNROLLED, Arena, Function, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig, Pass
from spotweld.targets.cuda.codegen.vector_codegen import Batch, Known, VectorCodegen
from spotweld.targets.cuda.vectorization import FlatKernel, Spread
from spotweld.targets.printer import reducer, reducer_size

Collective = Reduction | Prefix
_FEW_LOADS = _FEW_SCALARS = 4


@dataclass(frozen=True)
class RowLayout:
    """How a team lies on its row, and where it keeps the row between passes."""

    abreast: bool = False  # neighbouring threads take neighbouring rows
    within_warp: bool = False  # a row has at most 32 threads
    in_registers: bool = False
    in_shared_memory: bool = False
    whole_sites: int = 0  # how many of a thread's first sites are sure to lie inside the row
    prefetch: bool = False


def pass_roots(kernel: Kernel, phase: int) -> tuple[list[Value], list[Collective]]:
    """What one pass over a row writes, and what it accumulates."""
    looped = (Level.ELEMENT, Level.SEGMENT)
    goals: list[Value] = [
        w for w in kernel.writes if w.level in looped and kernel.phases[w] == phase
    ]
    sums = [v for v in kernel.reductions(Level.COLUMN) if kernel.phases[v] == phase]
    return goals, [*sums, *(v for v in _collectives(kernel) if kernel.phases[v] == phase + 1)]


def _collectives(kernel: Kernel) -> list[Collective]:
    return [*kernel.reductions(Level.ROW), *(v for v in kernel.body if isinstance(v, Prefix))]


def reread_loads(kernel: Kernel) -> list[Load]:
    """The loads of whole elements that more than one pass needs."""
    passes: dict[Value, int] = {}
    for phase in range(max(kernel.phases.values()) + 1):
        goals, sums = pass_roots(kernel, phase)
        roots = [*goals, *(arg for value in sums for arg in value.args)]
        for value in kernel.needed(roots, kernel.reductions(Level.ROW)):
            passes[value] = passes.get(value, 0) + 1
    return [
        v
        for v in kernel.body
        if isinstance(v, Load) and passes.get(v, 0) > 1 and is_bulk(kernel, v)
    ]


def is_bulk(kernel: Kernel, access: Access) -> bool:
    """Whether an access brings other data for each row and column, and so comes from far."""
    axes = kernel.varies_with[access]
    by_row = not kernel.rows or kernel.rows[-1] in axes
    return by_row and not axes.isdisjoint(kernel.columns[-1:])


def emit_row(flat: FlatKernel, config: KernelConfig, layout: RowLayout) -> Emitted:
    kernel, workspace = flat.kernel, Arena()
    has_whole_columns = config.row_parts == config.column_parts == 1 != config.threads_y
    scans = any(isinstance(value, Prefix) for value in flat.kernel.body)  # they spread a team anew
    in_one_stage = has_whole_columns and layout.in_registers and not scans
    totals = ColumnTotals(flat, config, workspace, not in_one_stage)
    phases = range(max(kernel.phases.values()) + 1)
    if not config.split:
        passes = [_RowWriter(flat, config, layout, totals, {}).write(phases)]
    else:
        # A scan needs the total before each warp, a reduction only each block's.
        warps = config.threads_x // 32
        partials = {}
        for value in _collectives(kernel):
            count = config.column_parts * (warps if isinstance(value, Prefix) else 1)
            partials[value] = workspace.take(kernel.extents[1] * count * reducer_size(value)), count
        passes = [
            _RowWriter(flat, config, layout, totals, partials).write([phase]) for phase in phases
        ]
    if totals.values and totals.in_two_stages:
        passes.append(totals.second_stage())
    return Emitted(tuple(passes), workspace.size)


class _RowWriter:
    def __init__(
        self,
        flat: FlatKernel,
        config: KernelConfig,
        layout: RowLayout,
        totals: ColumnTotals,
        partials: dict[Collective, tuple[Expr, Expr]],
    ) -> None:
        self.flat, self.kernel, self.config = flat, flat.kernel, config
        self.layout, self.totals, self.partials = layout, totals, partials
        self.function = Function(self.kernel, config)
        self.codegen = VectorCodegen(self.function, flat, config.lanes)
        self.code, self.size = self.function.code, self.function.size
        self.names = self.codegen.names
        self.vector, self.ragged = config.lanes.vector, config.lanes.ragged
        self.scans = any(isinstance(value, Prefix) for value in self.kernel.body)
        self.threads = config.threads_x * config.threads_y
        self.team = config.threads_x * config.column_parts
        slack = self.vector - 1 if config.lanes.anchor is not None else 0
        self.steps = ceil_div(ceil_div(self.kernel.extents[2] + slack, self.vector), self.team)
        self.known: Known = {}
        self.staged: dict[Value, str] = {}
        self.column_sums: dict[Value, str] = {}
        self.awaits_cluster = config.clustered

    def write(self, phases: Sequence[int]) -> Pass:
        kernel, config, code, size = self.kernel, self.config, self.code, self.size
        batch, rows, _ = kernel.extents
        # The launch after the last pass over a split row may only have results to write.
        parts = config.column_parts if any(any(pass_roots(kernel, n)) for n in phases) else ONE
        if self.layout.abreast:
            # The bound changes nothing, but tells the compiler which sites lie inside the row.
            thread = f"sw::min(u32(sw::thread_index()), u32({size(self.threads - 1)}))"
            self.function.split(f"int({thread})", config.threads_y, "x", "y")
        else:
            self.function.split("sw::thread_index()", config.threads_x, "y", "x")
        self.function.split("block", parts, "group", "part")
        self._spread_team()
        if self.awaits_cluster:
            code("sw::cluster_started();")
        if not self.totals.values:
            groups = ceil_div(rows, config.threads_y)
            group = self.function.from_the_end("group", groups)
            code(f"const I row = I{group} * {size(config.threads_y)} + y;", "const int turn = 0;")
            self._row(phases)
        else:
            self._rows_with_column_totals(phases)
            groups = batch * config.row_parts
        return self.function.finish(groups * parts)

    def _spread_team(self) -> None:
        """Define `own` and `pitch`: the thread's k-th vector is `own + k * pitch`."""
        config, code, size = self.config, self.code, self.size
        code(f"const int member = part * {size(config.threads_x)} + x;")
        width = 1 if self.layout.abreast else 32
        self.codegen.scan_width = size(config.threads_x) if self.layout.within_warp else str(width)
        if self.scans and not self.layout.within_warp:
            # Each warp takes one stretch of the row, so that a scan needs no barrier within it.
            steps = config.unroll if self.layout.in_registers else size(self.steps)
            own = f"I(member / {width}) * {width} * {steps} + member % {width}"
            code(f"const I own = {own}, pitch = {width};")
        else:
            code("int own = member;", f"const I pitch = {size(self.team)};")
            if self.layout.whole_sites:
                # Knowing its range, the compiler would work out each site's address on its own.
                code("SW_KEEP_WIDE(own);")

    def _rows_with_column_totals(self, phases: Sequence[int]) -> None:
        config, code, size = self.config, self.code, self.size
        batch, rows, columns = self.kernel.extents
        self.function.split("group", config.row_parts, "plane", "row_part")
        self.function.coordinates(self.flat.batch, "plane")
        line = f"row_part * {size(batch)} + plane"

        def place(step: str = "u") -> None:
            self._spread_team()  # for whichever `x` is in scope
            code(f"const I first = (own + {step} * pitch) * {self.vector};")
            code(f"const bool ok = first < {size(columns)};")

        if self.layout.in_registers:
            self.totals.declare(self.codegen, config.unroll)
            self.column_sums = {v: f"down_{self.names[v]}[u]" for v in self.totals.values}
        else:
            # No row is too long for this: each thread adds straight into its partial results.
            self.column_sums = self.totals.slots(self.codegen, line)
            with code.block(f"for (I k = 0; k < {size(self.steps)}; ++k)"):
                place("k")
                code(*(f"if (ok) {slot} = {slot}.empty();" for slot in self.column_sums.values()))
        self._await_cluster()
        # Rows take turns at two sets of slots, so a fast warp cannot overwrite a slow one's.
        code("int turn = 0;", '_Pragma("unroll 1")')
        start = f"I(row_part) * {size(config.threads_y)}"
        step = size(config.row_parts * config.threads_y)
        with code.block(f"for (I top = {start}; top < {size(rows)}; top += {step}, turn ^= 1)"):
            if self.layout.prefetch:
                self._prefetch(f"top + y + {step}")
            code("const I row = top + y;")
            self._row(phases)
        if not self.totals.in_two_stages:
            self.totals.merge_block(self.codegen, config.unroll, config.threads_x, config.threads_y)
            for site in range(config.unroll):
                first = size(config.threads_x * site * self.vector)
                self.totals.write_merged_results(self.codegen, f"I({first})", site)
        elif self.layout.in_registers:
            self.totals.save(self.codegen, config.unroll, place, line)

    def _prefetch(self, row: str) -> None:
        """The block's own loads wait for its barriers, so start the next row's towards L2."""
        kernel, code = self.kernel, self.code
        loads = [
            v for v in kernel.body if isinstance(v, Load) and not v.args and is_bulk(kernel, v)
        ]
        with code.block(UNROLLED.format("u", self.config.unroll)):
            code(f"const I row = {row}, shift = 0;")
            self._define_live()
            self.function.coordinates(self.flat.rows, "row")
            self._place()
            self.function.coordinates(self.flat.columns, "first")
            code(*(f"if (ok) sw::prefetch({self.codegen.address(load, {})});" for load in loads))

    def _row(self, phases: Sequence[int]) -> None:
        kernel = self.kernel
        self._define_live()
        self.function.coordinates(self.flat.rows, "row")
        self._define_shift()
        for value, (start, count) in self.partials.items():
            name = f"parts_{self.names[value]}"
            self.function.workspace_array(name, reducer(value), start)
            if kernel.phases[value] <= phases[0]:
                self._collect(value, f"{name} + i64(row) * {self.size(count)}", self.size(count))
        if self.layout.in_registers:
            self._load_into_registers()
        elif self.layout.in_shared_memory:
            self._load_into_shared_memory()
        for phase in phases:
            self._pass(phase)

    def _define_live(self) -> None:
        kernel, config, rows = self.kernel, self.config, self.kernel.extents[1]
        # Without a predicate, ptxas saves registers by starting many loads one after the other.
        loads = (v for v in kernel.body if isinstance(v, Load) and kernel.columns)
        wide = sum(kernel.columns[-1] in kernel.varies_with[load] for load in loads)
        has_few = wide <= _FEW_LOADS or not reread_loads(kernel)
        is_sure = has_few and not self.totals.values and rows % config.threads_y == 0
        self.code(f"const bool live = {'true' if is_sure else f'row < {self.size(rows)}'};")

    def _define_shift(self) -> None:
        if self.config.lanes.anchor is None:
            self.code("const I shift = 0;")
            return
        anchor = self.kernel.body[self.config.lanes.anchor]
        assert isinstance(anchor, Access)
        start = anchor.index.substitute(dict.fromkeys(self.kernel.columns, ZERO))
        elements = f"u64(p{anchor.slot}) % 16 / sizeof(*p{anchor.slot})"
        self.code(
            f"const I shift = ({elements} + {self.function.printer.index(start)}) % {self.vector};"
        )

    def _place(self, step: str = "u", bounded: bool = False) -> None:
        self.code(f"const I first = (own + ({step}) * pitch) * {self.vector} - shift;")
        inside = f"first < {self.size(self.kernel.extents[2])}"
        if self.layout.whole_sites:
            inside = f"({step} < {self.layout.whole_sites} || {inside})"
        inside += f" && {step} < {self.size(self.steps)}" if bounded else ""
        self.code(f"const bool ok = live && {inside};")

    def _load_into_registers(self) -> None:
        kernel = self.kernel
        needed = set(self._needed_from(0))
        early = (load for load in self.codegen.early_loads(kernel.body) if load in needed)
        loads = [load for load in early if isinstance(load, Load) and is_bulk(kernel, load)]
        if self.layout.prefetch and not self.totals.values:
            # A GEMV has too few waves of blocks to hide the wait for a later load.
            loads = [v for v in self.codegen.early_loads(kernel.body) if isinstance(v, Load)]
        self.codegen.scalars(loads, self.known, kernel.columns, "live")
        loads = [load for load in loads if load not in self.known]
        self.codegen.run(
            Batch(self.config.unroll, self._place, self.ragged, loads, keep=loads), self.known
        )
        # After a reduction, the whole team would wait for a load such as that of dropout's seed.
        plain = (x for x in kernel.body if isinstance(x, Load) and x in needed and not x.args)
        scalars = [x for x in plain if kernel.varies_with[x].isdisjoint(kernel.columns)]
        if len(scalars) <= _FEW_SCALARS:
            self.codegen.scalars(scalars, self.known, kernel.columns, "live")

    def _load_into_shared_memory(self) -> None:
        code, size = self.code, self.size
        whole = (Spread.PACKED,) if self.vector > 1 else (Spread.UNIFORM,)
        loads = [v for v in reread_loads(self.kernel) if self.codegen.spread[v] in whole]
        loads = [load for load in loads if not load.args and load not in self.codegen.windows]
        slot = f"{size(self.threads)} + sw::thread_index()"
        for load in loads:
            bytes_ = max(self.vector * self.kernel.buffers[load.slot].dtype.size, 4)
            name = f"held_{self.names[load]}"
            self.function.shared_array(
                name, self.codegen.pack_type(load), self.steps * self.threads * bytes_
            )
            self.staged[load] = f"{name}[sw::min(I(k + u), I({size(self.steps)} - 1)) * {slot}]"
        code('_Pragma("unroll 4")')
        with code.block(f"for (I k = 0; k < {size(self.steps)}; ++k)"):
            self._place("k")
            self.function.coordinates(self.flat.columns, "first")
            code(f"const u32 lanes = {self.codegen.lane_mask(self.ragged)};")
            for load in loads:
                held = f"held_{self.names[load]} + k * {slot}"
                if load in self.codegen.shifted:
                    code(f"*({held}) = {self.codegen.shifted_load(load, self.known)};")
                    continue
                source = f"{self.codegen.address(load, self.known)}, lanes, true"
                if self.ragged:
                    source = self.codegen.partial_access(load, self.known)
                code(f"sw::stage<{self.vector}>({held}, {source});")
        # Each thread reads back only its own cp.async copies, so there is no barrier.
        code("sw::wait_for_copies();")

    def _needed_from(self, phase: int, known: Sequence[Value] = ()) -> list[Value]:
        roots: list[Value] = []
        for later in range(phase, max(self.kernel.phases.values()) + 1):
            goals, sums = pass_roots(self.kernel, later)
            roots += [*goals, *(arg for value in sums for arg in value.args)]
        needed = self.kernel.needed(roots, {*known, *self.kernel.reductions(Level.ROW)})
        return [*needed, *roots, *(arg for value in needed for arg in value.args)]

    def _pass(self, phase: int) -> None:
        kernel, code, codegen = self.kernel, self.code, self.codegen
        goals, sums = pass_roots(kernel, phase)
        if self.layout.within_warp:
            sums = [value for value in sums if not isinstance(value, Prefix)]
        writes = [w for w in kernel.writes if w.level is Level.ROW and kernel.phases[w] == phase]
        inputs = [arg for value in sums for arg in value.args]
        codegen.scalars([*goals, *inputs, *writes], self.known, kernel.columns, "live")
        for write in writes:
            codegen.write_scalar(write, self.known, "live && member == 0")
        if not goals and not sums:
            return
        along = [value for value in sums if value not in self.totals.values]
        targets: dict[Value, str] = {
            v: f"{self.column_sums[v]}.lane[l]" for v in sums if v not in along
        }
        targets |= {value: f"along_{self.names[value]}" for value in along}
        code(*(f"auto {targets[value]} = {reducer(value)}::empty();" for value in along))
        batch = Batch(
            self.config.unroll, self._place, self.ragged, goals, targets, staged=self.staged
        )
        todo = codegen.needs(batch, self.known)
        carries = [
            f"auto carry_{self.names[v]} = "
            + (f"{reducer(v)}::empty();" if self.layout.within_warp else f"before_{self.names[v]};")
            for v in todo
            if isinstance(v, Prefix)
        ]
        if self.layout.in_registers:
            code(*carries)
            # Positions, and loads that the caches hold, are cheaper to redo than to keep.
            computed = [value for value in todo if value.args or not isinstance(value, Indexed)]
            keep = set(self._needed_from(phase + 1, [*self.known, *computed])).intersection(
                computed
            )
            run = codegen.run_loads_first if goals else codegen.run
            run(replace(batch, keep=keep), self.known)
        else:
            with code.block():
                code(*carries)
                self._loop(batch, any(isinstance(value, Collective) for value in todo))
        self._merge_team(along)

    def _loop(self, batch: Batch, in_step: bool) -> None:
        """With `in_step`, a warp's threads meet at each site, and so must take the same path."""
        code, size, unroll = self.code, self.size, self.config.unroll
        batch = replace(batch, place=lambda: self._place("k + u", bounded=self.scans))
        code('_Pragma("unroll 1")')
        with code.block(f"for (I k = 0; k < {size(self.steps)}; k += {unroll})"):
            if not self.ragged or in_step:
                self.codegen.run_loads_first(batch, self.known)
                return
            code("bool meets_end = false;")
            with code.block(f"SW_UNROLL for (int u = 0; u < {unroll}; ++u)"):
                batch.place()
                last = f"{size(self.kernel.extents[2])} - {self.vector}"
                code(f"meets_end |= ok && (first < 0 || first > {last});")
            with code.block("if (meets_end)"):
                self.codegen.run_loads_first(batch, self.known)
            with code.block("else"):
                self.codegen.run_loads_first(replace(batch, ragged=False), self.known)

    # Collectives

    def _await_cluster(self) -> None:
        """No block may write to another before that one has started."""
        if self.awaits_cluster:
            self.code("sw::cluster_wait();")
            self.awaits_cluster = False

    def _merge_team(self, values: list[Collective]) -> None:
        config, code, size = self.config, self.code, self.size
        if self.layout.within_warp:
            for value in values:
                total = f"sw::across_lanes(along_{self.names[value]}, {size(config.threads_x)})"
                self._define(value, total)
            return
        if self.layout.abreast:
            self._merge_abreast(values)
            return
        warps = config.threads_x // 32 * config.cluster
        own = "x / 32" if config.split else "member / 32"
        self._await_cluster()
        for value in values:
            name = self.names[value]
            if config.split and isinstance(value, Prefix):
                slot = f"parts_{name} + i64(row) * {size(self.partials[value][1])} + member / 32"
                code(f"sw::publish(along_{name}, {slot});")
                continue
            count = 2 * config.threads_y * warps
            self.function.shared_array(f"every_{name}", reducer(value), count * reducer_size(value))
            code(f"auto* const slots_{name} = every_{name} + (2 * y + turn) * {size(warps)};")
            if config.clustered:
                blocks = size(config.cluster)
                code(f"sw::publish_to_cluster(along_{name}, slots_{name} + {own}, {blocks});")
            else:
                code(f"sw::publish(along_{name}, slots_{name} + {own});")
        if values:
            code(
                "sw::cluster_arrive(), sw::cluster_wait();"
                if config.clustered
                else "sw::sync_block();"
            )
        for value in values:
            name = self.names[value]
            if not config.split:
                self._collect(value, f"slots_{name}", size(warps))
            elif isinstance(value, Reduction):
                code(f"const auto block_{name} = sw::collect(slots_{name}, {size(warps)});")
                slot = f"i64(row) * {size(config.column_parts)} + part"
                code(f"if (x == 0) parts_{name}[{slot}] = block_{name};")

    def _merge_abreast(self, values: list[Collective]) -> None:
        """Each member of a team is in another warp."""
        code, height = self.code, self.size(self.config.threads_y)
        for value in values:
            name = self.names[value]
            self.function.shared_array(
                f"slots_{name}", reducer(value), self.threads * reducer_size(value)
            )
            code(f"slots_{name}[sw::thread_index()] = along_{name};")
        code(*["sw::sync_block();"] * bool(values))
        for value in values:
            name, is_scan = self.names[value], isinstance(value, Prefix)
            count = "x" if is_scan else self.size(self.config.threads_x)
            total = f"sw::collect_alone(slots_{name} + y, {count}, {height})"
            if is_scan:
                code(f"const auto before_{name} = {total};")
            else:
                self._define(value, total)

    def _collect(self, value: Collective, slots: str, count: str) -> None:
        if isinstance(value, Prefix):
            self.code(f"const auto before_{self.names[value]} = sw::collect({slots}, member / 32);")
        else:
            self._define(value, f"sw::collect({slots}, {count})")

    def _define(self, value: Value, total: str) -> None:
        self.known[value] = self.names[value]
        self.code(f"const {value.dtype} {self.names[value]} = {total}.result();")
