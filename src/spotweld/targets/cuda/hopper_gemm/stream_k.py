"""The workspace and the launch parameters of a GEMM whose last wave is split along k."""

from __future__ import annotations

from spotweld.ir.index import ONE, ZERO, Expr, Symbol, as_expr
from spotweld.ops.gemm_cost import TILE_ROWS, StreamK
from spotweld.targets.cuda import stream_counters
from spotweld.targets.cuda.codegen.kernel_config import Pass
from spotweld.targets.cuda.hopper_gemm.epilogue import Epilogue
from spotweld.targets.interface import Sizes

_FIELDS = {name: Symbol(f"split_{name}") for name in ("tiles", "parts", "others", "first", "each")}


def launch_values(split: StreamK | None) -> Sizes:
    return {symbol: getattr(split, name) if split else 0 for name, symbol in _FIELDS.items()}


def prepare(e: Epilogue) -> tuple[list[Pass], Expr]:
    """Defines `split` and `partial_sums`. Gives a pass to run first, and the workspace's bytes."""
    if not e.can_split:
        return [], ZERO
    assert not e.printer.recipe, "the engine puts a stream's counters into the first word"
    e.printer.word(ZERO)
    count = -(-e.problem.gpu.multiprocessors // 64) * 64  # what follows them stays aligned
    fields = ", ".join(f"int({e.printer.word(x.expr)})" for x in _FIELDS.values())
    kind = f"sw::hopper::PartialSums<{e.kernel.sums[0].dtype}, {e.config.columns // 2}>"
    counters = "(int*)(s[0].integer ? s[0].pointer : workspace)"
    e.code(
        f"const sw::hopper::Split split{{{fields}}};",
        f"const {kind} partial_sums{{workspace + {4 * count}, {counters}, split.others}};",
    )
    if not e.config.split:
        return [], ZERO
    body, kept = "  ((int*)workspace)[sw::thread_index()] = 0;", stream_counters.declaration(count)
    zeroing = Pass(body, [], ONE, as_expr(count), ZERO, count, header=kept)
    parts = _FIELDS["tiles"].expr * _FIELDS["others"].expr * e.config.cluster
    return [zeroing], 4 * (count + parts * TILE_ROWS * e.config.columns)
