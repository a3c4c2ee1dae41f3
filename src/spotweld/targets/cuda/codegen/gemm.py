"""Emits GEMMs on tensor cores.

A block computes one tile of the result. Its operands pass through a ring of stages in shared
memory, by cp.async where they are plain loads. The accumulators then pass through shared memory
too, so that the epilogue runs in wide vectors, as any pointwise kernel does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from spotweld.ir.index import ZERO
from spotweld.ir.kernel import Kernel, Load
from spotweld.targets.cuda.codegen.function import UNROLLED, Function, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig
from spotweld.targets.cuda.codegen.vector_codegen import Batch, Known, VectorCodegen
from spotweld.targets.cuda.gemm_match import Gemm, Operand
from spotweld.targets.cuda.vectorization import Spread, VectorFacts

OPERAND_VECTOR = 8
_PAD = 8  # elements that spread a tile's lines over the banks
_RESULT_SITES = 4
_STEPS_AHEAD = 4


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warpgroups: bool

    def warps(self, count: int) -> tuple[int, int, int]:
        """How a block's warps share its rows, its columns and its depth."""
        if self.warpgroups:
            return count, 1, 1
        # A warp with less than 32 by 32 sums would mostly wait for shared memory.
        deep = min(max(count * 1024 // (self.rows * self.columns), 1), self.depth // 16, count)
        down = across = 1
        while down * across * deep < count:
            if self.rows // down > self.columns // across:
                down *= 2
            else:
                across *= 2
        return down, across, deep


def emit_gemm(
    kernel: Kernel, gemm: Gemm, config: KernelConfig, tiling: Tiling, *operand_lanes: VectorFacts
) -> Emitted:
    return _GemmWriter(kernel, gemm, config, tiling, operand_lanes).write()


def _lines_and_width(operand: Operand, tiling: Tiling) -> tuple[int, int]:
    side = tiling.rows if operand.is_left else tiling.columns
    return (tiling.depth, side) if operand.is_across else (side, tiling.depth)


class _GemmWriter:
    def __init__(
        self,
        kernel: Kernel,
        gemm: Gemm,
        config: KernelConfig,
        tiling: Tiling,
        operand_lanes: Sequence[VectorFacts],
    ) -> None:
        self.gemm, self.config, self.tiling = gemm, config, tiling
        self.function, self.operand_lanes = Function(kernel, config), operand_lanes
        self.code, self.size = self.function.code, self.function.size
        self.threads, self.stages = config.threads_x.hint, config.unroll
        self.steps = ceil_div(gemm.depth, tiling.depth)
        self.codegens = [
            VectorCodegen(self.function, operand.flat, facts)
            for operand, facts in zip(gemm.operands, operand_lanes, strict=True)
        ]

    def write(self) -> Emitted:
        function, code, tiling = self.function, self.code, self.tiling
        batch, rows, columns = self.gemm.result.kernel.extents
        down, across = ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns)
        # Blocks that run together should share the larger operand, and keep the other in L2.
        sides = [(across, "tile_x"), (down, "tile_y")][:: 1 if rows.hint >= columns.hint else -1]
        function.split("block", sides[0][0], "band", sides[0][1])
        function.split("band", sides[1][0], "plane", sides[1][1])
        function.coordinates(self.gemm.result.batch, "plane")
        for operand in self.gemm.operands:
            function.printer.atoms |= {count: count.name for count in operand.flat.batch.counts}
        code(f"const I top = I(tile_y) * {tiling.rows}, left = I(tile_x) * {tiling.columns};")
        ring_bytes = self._declare_stages()
        self._mainloop()
        function.shared.take(max(ring_bytes, self._epilogue()))
        return Emitted((function.finish(batch * down * across),), ZERO)

    def _declare_stages(self) -> int:
        tiling, start = self.tiling, 0
        for n, operand in enumerate(self.gemm.operands):
            lines, width = _lines_and_width(operand, tiling)
            is_swizzled = width >= 64
            flags = ", ".join(str(flag).lower() for flag in (operand.is_across, is_swizzled))
            kind = f"sw::Stages<{self.gemm.half}, {lines}, {width}, {flags}>"
            self.code(f"const {kind} factor{n}{{sw::shared_memory() + {start}}};")
            start += 2 * self.stages * lines * (width + _PAD * (not is_swizzled))
        return start

    def _placer(
        self, codegen: VectorCodegen, operand: Operand, step: str = "step"
    ) -> tuple[int, Callable[[], None]]:
        """How many vectors of a step each thread moves, and how it finds one."""
        lines, width = _lines_and_width(operand, self.tiling)
        per_line, threads = width // OPERAND_VECTOR, self.threads
        starts = ["top" if operand.is_left else "left", f"{step} * {self.tiling.depth}"]
        slow, fast = reversed(starts) if operand.is_across else starts
        _, height, length = map(self.size, codegen.kernel.extents)

        def place() -> None:
            self.code(
                f"const int site = u * {threads} + sw::thread_index() % {threads};",
                f"const int y = site / {per_line}, x = site % {per_line} * {OPERAND_VECTOR};",
                f"const I line = {slow} + y, first = {fast} + x;",
                f"const bool ok = y < {lines} && line < {height} && first < {length};",
            )
            self.function.coordinates(codegen.flat.rows, "line")

        return -(-lines * per_line // threads), place

    def _fill(self, n: int) -> None:
        """Bring an operand's part of `step` into stage `free`. Outside the matrix it is zero."""
        code, codegen, operand = self.code, self.codegens[n], self.gemm.operands[n]
        count, place = self._placer(codegen, operand)
        value, ragged = operand.value, self.operand_lanes[n].ragged
        inside = f"if (y < {_lines_and_width(operand, self.tiling)[0]})"
        target = f"factor{n}.at(free, y, x)"
        is_whole = codegen.spread[value] is Spread.PACKED and value not in codegen.windows
        if isinstance(value, Load) and not value.args and is_whole and not ragged:
            with code.block(UNROLLED.format("u", count)):
                place()
                self.function.coordinates(codegen.flat.columns, "first")
                code(f"{inside} sw::copy_or_zero({target}, {codegen.address(value, {})}, ok);")
            return

        def put(known: Known) -> None:
            code(f"computed[u][l] = {'lanes & 1 << l' if ragged else 'ok'} ? {known[value]} : 0;")

        self._prefetch(codegen, operand)
        code(f"f32 computed[{count}][{OPERAND_VECTOR}];")
        codegen.run_loads_first(Batch(count, place, ragged, [value], each_lane=put), {})
        with code.block(UNROLLED.format("u", count)):
            place()
            code(f"{inside} *{target} = sw::pack<{self.gemm.half}>(computed[u]);")

    def _prefetch(self, codegen: VectorCodegen, operand: Operand) -> None:
        """A thread waits for the loads of a computed operand, so they had better be in L2."""
        kernel, code = codegen.kernel, self.code
        count, place = self._placer(codegen, operand, step=f"(step + {_STEPS_AHEAD})")
        loads = [v for v in kernel.body if isinstance(v, Load) and not v.args]
        for load in (v for v in loads if codegen.spread[v] is Spread.PACKED):
            per_sector = 32 // kernel.buffers[load.slot].dtype.size
            with code.block(UNROLLED.format("u", count)):
                place()
                self.function.coordinates(codegen.flat.columns, "first")
                code(f"if (ok && x % {per_sector} == 0) sw::prefetch({codegen.address(load, {})});")

    def _mainloop(self) -> None:
        code, tiling, stages = self.code, self.tiling, self.stages
        steps, warps = self.size(self.steps), self.threads // 32
        down, across, deep = tiling.warps(warps)
        height, width = tiling.rows // down, tiling.columns // across
        code(
            f"const int warp = sw::thread_index() / 32 % {warps}, layer = warp / {down * across};",
            f"const int own_y = warp % {down} * {height};",
            f"const int own_x = warp / {down} % {across} * {width};",
            *(f"sw::Sums<{height}, {width}> sums{n}{{}};" for n in range(len(self.gemm.sums))),
        )
        with code.block("const auto fill = [&](I step, int free)"):
            with code.block(f"if (step < {steps})"):
                for n in range(len(self.codegens)):
                    with code.block():
                        self._fill(n)
            code("sw::end_copy_group();")
        code(";", f"{UNROLLED.format('step', stages - 1)} fill(step, step);")
        code(f"int stage = 0, free = {stages - 1};", '_Pragma("unroll 1")')
        with code.block(f"for (I step = 0; step < {steps}; ++step)"):
            code(f"sw::wait_for_copy_groups<{stages - 2}>();")
            mmas = [
                (f"sums{n}", f"factor{a}, factor{b}, stage, own_y")
                for n, (a, b) in enumerate(self.gemm.sums.values())
            ]
            refill = f"fill(step + {stages - 1}, free);"
            if tiling.warpgroups:
                code("sw::show_to_warpgroups();", "sw::sync_block();")
                code(*(f"{name}.start({inputs});" for name, inputs in mmas), refill)
                code(*(f"{name}.finish();" for name, _ in mmas))
            else:
                code("sw::sync_block();", refill)
                with code.block(UNROLLED.format("k", tiling.depth // 16 // deep)):
                    where = f"own_x, (k * {deep} + layer) * 16"
                    code(*(f"{name}.add({inputs}, {where});" for name, inputs in mmas))
            code(f"free = stage, stage = stage == {stages - 1} ? 0 : stage + 1;")

    def _epilogue(self) -> int:
        """Returns the bytes of shared memory that this takes. They are the stages' until now."""
        code, tiling, flat = self.code, self.tiling, self.gemm.result
        codegen = VectorCodegen(self.function, flat, self.config.lanes)
        pitch = tiling.columns + _PAD
        layers, layer_size = tiling.warps(self.threads // 32)[2], tiling.rows * pitch
        lane = " + l" if codegen.vector > 1 else ""
        known: Known = {}
        code("f32* const totals = (f32*)sw::shared_memory();", "sw::sync_block();")
        for n, total in enumerate(self.gemm.sums):
            start = f"totals + {n * layers * layer_size}"
            own = f"{start} + layer * {layer_size} + own_y * {pitch} + own_x"
            code(f"sums{n}.save({own}, {pitch});")
            known[total] = f"sw::layered<{layers}, {layer_size}>({start} + y * {pitch} + x{lane})"
        code("sw::sync_block();")
        per_line, threads = tiling.columns // codegen.vector, self.threads
        _, rows, columns = map(self.size, flat.kernel.extents)
        count = -(-tiling.rows * per_line // threads)
        together = min(count, _RESULT_SITES)

        def place() -> None:
            code(
                f"const int site = (done + u) * {threads} + sw::thread_index() % {threads};",
                f"const int y = site / {per_line} % {tiling.rows};",
                f"const int x = site % {per_line} * {codegen.vector};",
                "const I line = top + y, first = left + x;",
                f"const bool ok = site < {tiling.rows * per_line}"
                f" && line < {rows} && first < {columns};",
            )
            self.function.coordinates(flat.rows, "line")

        batch = Batch(together, place, self.config.lanes.ragged)
        code('_Pragma("unroll 1")')
        with code.block(f"for (int done = 0; done < {count}; done += {together})"):
            codegen.run_loads_first(replace(batch, goals=flat.kernel.writes), known)
        return 4 * len(self.gemm.sums) * layers * layer_size
