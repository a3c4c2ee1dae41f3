"""Emits kernels without reductions, flat over all axes."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.index import ZERO
from spotweld.targets.cuda.codegen.function import Function, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig
from spotweld.targets.cuda.codegen.vector_codegen import Batch, Known, VectorCodegen
from spotweld.targets.cuda.vectorization import FlatKernel, VectorFacts


def emit_tile(flat: FlatKernel, config: KernelConfig) -> Emitted:
    kernel, function = flat.kernel, Function(flat.kernel, config)
    codegen, code, size = VectorCodegen(function, flat, config.lanes), function.code, function.size
    columns, vector = kernel.extents[2], config.lanes.vector
    whole = columns // vector * vector if config.lanes.ragged else columns
    span = config.threads_x * config.unroll * vector
    known: Known = {}
    codegen.scalars(kernel.writes, known, kernel.columns, "true")
    blocks = ceil_div(whole, span) + config.lanes.ragged

    def place_after_vectors() -> None:
        code(f"const I first = {size(whole)} + sw::thread_index();")
        code(f"const bool ok = first < {size(columns)};")

    if config.lanes.ragged:
        with code.block("if (block == 0)"):
            singly = VectorCodegen(function, flat, VectorFacts.scalar(kernel))
            singly.run(Batch(1, place_after_vectors, goals=kernel.writes), dict(known))
            code("return;")
    code(f"const I start = I{function.from_the_end('block', blocks)} * {size(span)};")

    def place() -> None:
        site = f"u * {size(config.threads_x)} + sw::thread_index()"
        code(f"const I first = start + ({site}) * {vector};")
        code(f"const bool ok = first < {size(whole)};")

    batch = Batch(config.unroll, place, goals=kernel.writes)
    codegen.run_loads_first(_with_records(codegen, batch, size(whole)), known)
    return Emitted((function.finish(blocks),), ZERO)


def _with_records(codegen: VectorCodegen, batch: Batch, end: str) -> Batch:
    """Interleaved writes are collected, and each warp stores its run of them in order."""
    kernel, function, code, vector = codegen.kernel, codegen.function, codegen.code, codegen.vector
    records = [[kernel.writes[at] for at in own] for own in function.config.lanes.records]
    if not records:
        return batch
    types = [kernel.buffers[own[0].slot].dtype for own in records]
    each = 32 * max(
        len(own) * max(vector * x.size, 4) for own, x in zip(records, types, strict=True)
    )
    function.shared_array("scratch", "char", function.config.threads_x // 32 * each)
    for n, (own, dtype) in enumerate(zip(records, types, strict=True)):
        code(f"{dtype.compute} record{n}[{len(own)}][{vector}];")

    def collect(known: Known) -> None:
        for n, own in enumerate(records):
            code(*(f"record{n}[{at}][l] = {known[x.args[0]]};" for at, x in enumerate(own)))

    def store(known: Known) -> None:
        left = f"({end} - first) / {vector}"
        scratch = f"scratch + sw::thread_index() / 32 * {each}"
        for n, own in enumerate(records):
            address = codegen.address(own[0], known)
            code(f"sw::store_records({address}, record{n}, {left}, {scratch});")

    fields = [write for own in records for write in own]
    goals = [write.args[0] if write in fields else write for write in batch.goals]
    return replace(batch, goals=goals, each_lane=collect, each_site=store)
