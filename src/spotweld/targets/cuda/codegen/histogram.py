"""Emits pointwise kernels whose scatter-adds first meet in shared memory (privatization)."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.index import ZERO
from spotweld.ir.kernel import Write, stride_along
from spotweld.targets.cuda.codegen.function import UNROLLED, Function, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig
from spotweld.targets.cuda.codegen.tile import FlatSites
from spotweld.targets.cuda.codegen.vector_codegen import Batch, Known, VectorCodegen
from spotweld.targets.cuda.vectorization import FlatKernel, VectorFacts
from spotweld.targets.printer import read_header


def emit_histogram(
    flat: FlatKernel, config: KernelConfig, tables: tuple[int, ...], replicas: int
) -> Emitted:
    """`tables` are the slots that each block has copies of. Blocks take equal runs of columns."""
    kernel, function = flat.kernel, Function(flat.kernel, config)
    codegen, code, size = VectorCodegen(function, flat, config.lanes), function.code, function.size
    sites, vector = FlatSites(function, kernel.extents[2]), config.lanes.vector
    steps, threads = ceil_div(sites.whole, sites.span), size(config.threads_x)
    each = ceil_div(steps, config.column_parts)
    adds = [write for write in kernel.writes if write.slot in tables]
    rows = [write for write in adds if stride_along(write.index, kernel.columns[-1]) != 0]
    pending = {write: vector if write in rows else 1 for write in adds}  # sums in registers
    for slot in tables:
        apart = vector if any(write.slot == slot for write in rows) else 0
        dtype, count = kernel.buffers[slot].dtype, kernel.buffers[slot].span
        padded = ceil_div(count, 32) * 32
        function.shared_array(f"bins{slot}", str(dtype), padded * replicas * dtype.size)
        form = f"sw::Histogram<{dtype}, {replicas}, {apart}, {threads}>"
        code(f"const {form} table{slot}{{bins{slot}, int({size(count)})}};")
        code(f"table{slot}.clear();")
    for write, lanes in pending.items():
        code(f"decltype(table{write.slot})::Pending pending_{codegen.names[write]}[{lanes}];")
    known: Known = {}
    codegen.scalars(kernel.writes, known, kernel.columns, "true")
    code("sw::sync_block();")
    if config.lanes.ragged:
        with code.block("if (block == 0)"):
            singly = VectorCodegen(function, flat, VectorFacts.scalar(kernel))
            singly.run(_adding(singly, Batch(1, sites.place_after_vectors), pending), dict(known))
    code(f"const I end = sw::min(I(block + 1) * {size(each)}, I({size(steps)}));")
    with code.block(f"for (I step = I(block) * {size(each)}; step < end; ++step)"):
        code(f"const I start = step * {size(sites.span)};")
        batch = Batch(config.unroll, sites.place)
        codegen.run_loads_first(_adding(codegen, batch, pending), known)
    for write, lanes in pending.items():
        own = f"table{write.slot}.deposit(pending_{codegen.names[write]}[l]);"
        code(f"{UNROLLED.format('l', lanes)} {own}")
    code("sw::sync_block();", *(f"table{slot}.flush(p{slot});" for slot in tables))
    header = read_header("spotweld.targets.cuda", "histogram.h")
    return Emitted((replace(function.finish(config.column_parts), header=header),), ZERO)


def _adding(codegen: VectorCodegen, batch: Batch, pending: dict[Write, int]) -> Batch:
    def add(known: Known) -> None:
        with codegen.code.block():
            codegen.function.coordinates(codegen.flat.columns, "first + l", codegen.moving_levels)
            for write, count in pending.items():
                own = f"pending_{codegen.names[write]}[l % {count}]"
                given = f"{own}, int({codegen.position(write, known)}), {known[write.args[0]]}"
                codegen.code(f"table{write.slot}.add({given}, ok);")

    goals = [
        x for write in codegen.kernel.writes for x in (write.args if write in pending else [write])
    ]
    return replace(batch, goals=goals, each_lane=add)
