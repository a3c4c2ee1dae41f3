"""Emits kernels without reductions, flat over all axes."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.index import ZERO, Expr
from spotweld.targets.cuda.codegen.function import Function, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig
from spotweld.targets.cuda.codegen.vector_codegen import Batch, Known, VectorCodegen
from spotweld.targets.cuda.vectorization import FlatKernel, VectorFacts


class FlatSites:
    """A block takes `span` columns from `start` on. Those from `whole` on fill no vector."""

    def __init__(self, function: Function, columns: Expr) -> None:
        self.function, self.columns, config = function, columns, function.config
        self.vector = vector = config.lanes.vector
        self.whole = columns // vector * vector if config.lanes.ragged else columns
        self.span = config.threads_x * config.unroll * vector

    def place(self) -> None:
        code, size = self.function.code, self.function.size
        site = f"u * {size(self.function.config.threads_x)} + sw::thread_index()"
        code(f"const I first = start + ({site}) * {self.vector};")
        code(f"const bool ok = first < {size(self.whole)};")

    def place_after_vectors(self) -> None:
        code, size = self.function.code, self.function.size
        code(f"const I first = {size(self.whole)} + sw::thread_index();")
        code(f"const bool ok = first < {size(self.columns)};")


def emit_tile(flat: FlatKernel, config: KernelConfig) -> Emitted:
    kernel, function = flat.kernel, Function(flat.kernel, config)
    codegen, code, size = VectorCodegen(function, flat, config.lanes), function.code, function.size
    sites = FlatSites(function, kernel.extents[2])
    known: Known = {}
    codegen.scalars(kernel.writes, known, kernel.columns, "true")
    blocks = ceil_div(sites.whole, sites.span) + config.lanes.ragged
    if config.lanes.ragged:
        with code.block("if (block == 0)"):
            singly = VectorCodegen(function, flat, VectorFacts.scalar(kernel))
            singly.run(Batch(1, sites.place_after_vectors, goals=kernel.writes), dict(known))
            code("return;")
    code(f"const I start = I{function.from_the_end('block', blocks)} * {size(sites.span)};")
    batch = Batch(config.unroll, sites.place, goals=kernel.writes)
    codegen.run_loads_first(_with_records(codegen, batch, size(sites.whole)), known)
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
