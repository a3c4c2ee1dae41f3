"""Puts a tile kernel's producer and consumers into one function, and says how it is launched."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from spotweld.ir.index import ONE, ZERO, Expr, as_expr, minimum
from spotweld.ir.kernel import Guard
from spotweld.ir.tiles import Matrix
from spotweld.options import NumericsOptions
from spotweld.targets.cuda import stream_counters
from spotweld.targets.cuda.codegen.kernel_config import Emitted, Pass
from spotweld.targets.cuda.horizontal_fusion import Piece
from spotweld.targets.cuda.tiles.config import (
    GROUP_ROWS,
    PIPELINE_BYTES,
    TileConfig,
    TileProblem,
    choose_config,
    depth_of,
    passes_of,
)
from spotweld.targets.cuda.tiles.consumer import Consumer
from spotweld.targets.cuda.tiles.producer import (
    BLOCKS,
    MAP_WORDS,
    SECTION,
    emit_producer,
    streamed_of,
)
from spotweld.targets.cuda.tiles.scalars import Levels, Scalars, staged_type
from spotweld.targets.printer import Printer, read_header

_SECTION_BYTES = 24 << 20  # of streamed matrices, which L2 then holds
_FAULT_WORD = 3  # of the workspace. Those before it count each pass's blocks of rows.
_ZEROED_BY_A_BLOCK = 4096
_PRODUCER_REGISTERS = 40


@cache
def tile_headers() -> str:
    names = "intrinsics.h", "math.h", "pipeline.h"
    return "".join(read_header("spotweld.targets.cuda.tiles", name) for name in names)


def tile_piece(problem: TileProblem, numerics: NumericsOptions) -> Piece:
    """A first launch zeroes the counters, and a last one reports any index out of range."""
    parts = [replace(problem, kernel=kernel) for kernel in passes_of(problem)]
    passes = [_pass(part, numerics, turn) for turn, part in enumerate(parts)]
    has_guards = bool(problem.kernel.each(Guard))
    most = problem.gpu.multiprocessors
    counts = any(own.blocks.evaluate({**problem.sizes, BLOCKS: most + 1}) > most for own in passes)
    if has_guards or any(write.combine for write in problem.kernel.writes):
        passes.insert(0, _zeroing(problem))
    elif counts or problem.is_open:
        kept = stream_counters.declaration(_FAULT_WORD + 1)
        passes.insert(0, replace(_zeroing(problem), header=kept))
    if has_guards:
        check = f"  if (((int*)workspace)[{_FAULT_WORD}]) sw::fail_on_index();"
        passes.append(Pass(check, [], ONE, as_expr(32), ZERO, 32))
    values = {BLOCKS: most, SECTION: _section(problem)}
    return Piece(
        Emitted(tuple(passes), as_expr(4 * (_FAULT_WORD + 1))), {**problem.sizes, **values}, 0
    )


def _section(problem: TileProblem) -> int:
    """As many heads as L2 holds, but enough that the longest rows of the last end with the rest."""
    heads, rows, columns = (size.evaluate(problem.sizes) for size in problem.kernel.extents)
    streamed = sum(problem.tile_bytes(x, columns) for x in problem.matrices if x.is_streamed)
    fewest = 2 * problem.gpu.multiprocessors * 2 * GROUP_ROWS // max(rows, 1)
    sections = min(-(-heads * streamed // _SECTION_BYTES), heads // max(fewest, 1))
    return max(-(-heads // max(sections, 1)), 1)


def _zeroing(problem: TileProblem) -> Pass:
    kernel, printer = problem.kernel, Printer(problem.kernel, problem.is_wide)
    lines = [
        "const int thread = sw::thread_index();",
        f"if (block == 0 && thread <= {_FAULT_WORD}) ((int*)workspace)[thread] = 0;",
    ]
    blocks = ONE
    for slot in sorted({write.slot for write in kernel.writes if write.combine}):
        span = kernel.buffers[slot].span
        blocks += span // _ZEROED_BY_A_BLOCK
        lines += [
            f"SW_UNROLL for (int n = 0; n < {_ZEROED_BY_A_BLOCK}; n += 256) {{",
            f"  const i64 at = i64(block) * {_ZEROED_BY_A_BLOCK} + n + thread;",
            f"  sw::store_one(p{slot} + at, 0.0f, at < {printer.size(span)});",
            "}",
        ]
    body = "\n".join([*printer.declarations(), *(f"  {line}" for line in lines)])
    return Pass(body, printer.recipe, blocks, as_expr(256), ZERO, 256)


def _pass(problem: TileProblem, numerics: NumericsOptions, turn: int) -> Pass:
    levels = Levels(problem)
    config, s = choose_config(problem, levels.staged_bytes), Scalars(problem, levels, numerics)
    has_tma = problem.engine == "WGMMA"
    s.code(
        f"using T = {problem.dtype};",
        "const int warp = sw::shuffle(sw::thread_index() / 32, 0), lane = sw::thread_index() % 32;",
        f"int* const counter = (int*)workspace + {turn};",
        "bool faults = false;",
    )
    shared_bytes = _lay_out_shared_memory(s, levels, config)
    s.code("pipeline.start();", *["sw::show_to_warpgroups();"] * has_tma, "sw::sync_block();")
    # Three warpgroups start with 168 registers for each thread, and may then trade them.
    trades, each = has_tma and config.groups == 2, 168 if config.groups == 2 else 255
    report = [f"if (faults) ((int*)workspace)[{_FAULT_WORD}] = 1;"] * bool(
        problem.kernel.each(Guard)
    )
    with s.scope("if (warp < 4)"):
        s.code(
            *[f"sw::shrink_registers<{_PRODUCER_REGISTERS}>();"] * trades,
            f"if (warp >= {config.stages}) return;",
        )
        emit_producer(s, levels, config)
        s.code(*report)
    with s.scope("else"):
        s.code(*[f"sw::grow_registers<{(3 * each - _PRODUCER_REGISTERS) // 2}>();"] * trades)
        Consumer(s, levels, config).emit()
        s.code(*report)
    heads, rows, _ = problem.kernel.extents
    blocks = minimum(heads * ((rows + config.rows - 1) // config.rows), BLOCKS.expr)
    maps = [_tensor_map(problem, config, x) for x in problem.matrices if has_tma]
    body = "\n".join([*s.printer.declarations(), *s.code.lines])
    return Pass(
        body, s.printer.recipe, blocks, as_expr(config.threads), as_expr(shared_bytes),
        config.threads, each, header=tile_headers(), tensor_maps=tuple(maps),
    )  # fmt: skip


def _lay_out_shared_memory(s: Scalars, levels: Levels, config: TileConfig) -> int:
    size = 0
    for matrix in s.problem.matrices:
        lines, count = (config.columns, config.stages) if matrix.is_streamed else (config.rows, 1)
        tile = f"sw::Tile<T, {lines}, {depth_of(matrix)}>"
        s.code(f"const {tile} {s.names[matrix]}{{sw::shared_memory() + {size}}};")
        size += count * s.problem.tile_bytes(matrix, lines)
    for value in levels.staged:
        kind = staged_type(value)
        s.code(f"auto* const staged_{s.names[value]} = ({kind}*)(sw::shared_memory() + {size});")
        size += config.stages * config.columns * kind.size
    s.code(
        f"using Pipeline = sw::Pipeline<{config.stages}, {len(streamed_of(s))}, {config.groups}>;",
        f"Pipeline& pipeline = *(Pipeline*)(sw::shared_memory() + {size});",
        f"static_assert(sizeof(Pipeline) <= {PIPELINE_BYTES});",
    )
    return size + PIPELINE_BYTES


def _tensor_map(problem: TileProblem, config: TileConfig, matrix: Matrix) -> tuple[Expr, ...]:
    """As native/launches.h reads it."""
    size = problem.dtype.size
    # Even a dimension of size one needs a stride that is aligned.
    steps = (
        as_expr(16) if n == 1 else step * size
        for n, step in zip(matrix.extents, matrix.strides, strict=True)
    )
    lines = config.box_lines(matrix)
    words: list[Expr | int] = [
        matrix.slot,
        matrix.index * size,
        matrix.width,
        *matrix.extents[::-1],
        *[*steps][::-1],
        lines,
    ]
    return *map(as_expr, words), *[ZERO] * (MAP_WORDS - len(words))
