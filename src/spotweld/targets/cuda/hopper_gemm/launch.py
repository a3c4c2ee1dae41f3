"""Puts the three roles of a Hopper GEMM into one function, and says how it is launched."""

from __future__ import annotations

from functools import cache
from itertools import accumulate

from spotweld.ir.dtypes import DType
from spotweld.ir.gemm_kernel import Segment
from spotweld.ir.index import ONE, ZERO, Expr, as_expr
from spotweld.ops.gemm_cost import STAGE_BYTES, TILE_ROWS
from spotweld.options import NumericsOptions
from spotweld.targets.cuda.codegen.function import UNROLLED, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, Pass
from spotweld.targets.cuda.hopper_gemm import stream_k
from spotweld.targets.cuda.hopper_gemm.epilogue import Epilogue
from spotweld.targets.cuda.hopper_gemm.problem import (
    BOX_LINES,
    PIPELINE_BYTES,
    GemmProblem,
    Matrix,
    stage_bytes,
)
from spotweld.targets.cuda.horizontal_fusion import Piece
from spotweld.targets.cuda.tiles.launches import tile_headers
from spotweld.targets.cuda.tiles.producer import BLOCKS, MAP_WORDS
from spotweld.targets.printer import Printer, dynamic_format, literal, read_header

_PTX_TYPES = {DType.I8: "s8", DType.I32: "s32"}
_COPYING_THREADS = 256


@cache
def _headers() -> str:
    package, names = "spotweld.targets.cuda.hopper_gemm", ("pipeline.h", "stream_k.h")
    return tile_headers() + "".join(read_header(package, name) for name in names)


def gemm_piece(problem: GemmProblem, numerics: NumericsOptions) -> Piece:
    config = problem.config()
    e = Epilogue(problem, config, numerics)
    part = config.columns // (1 + (problem.is_promoted and config.columns > 128))
    each = problem.gpu.registers // config.threads // 8 * 8
    # Promoted sums take more registers than the consumers start with.
    own, others = (208, 88) if problem.is_promoted and config.columns > 128 else (each, each)
    zeroing, reserved = stream_k.prepare(e)
    shared_bytes = _lay_out_shared_memory(e)
    e.code("const int warp = sw::shuffle(sw::thread_index() / 32, 0);", "pipeline.start();")
    with e.code.block(f"if (warp <= {config.epilogue_warps})"):
        e.code(*[f"sw::shrink_registers<{others}>();"] * (others != each))
        with e.code.block("if (warp)"):
            e.emit(others)
        with e.code.block("else if (sw::thread_index() == 0)"):
            _producer(e)
    with e.code.block("else"):
        e.code(*[f"sw::grow_registers<{own}>();"] * (own != each))
        _consumers(e, part, own)
    body = "\n".join([*e.printer.declarations(), *e.code.lines])
    threads, cluster = as_expr(config.threads), config.cluster
    copies, maps, workspace = _operands(problem, reserved)
    function = Pass(
        body, e.printer.recipe, BLOCKS.expr, threads, as_expr(shared_bytes), config.threads, each,
        as_expr(cluster), _headers() + _wgmmas(e, part), maps,
    )  # fmt: skip
    most = problem.gpu.multiprocessors // cluster
    tiles = problem.size.tiles(config.columns, cluster)
    if (split := config.split) and tiles < most:
        tiles = split.tiles * split.parts + split.helpers
    values = {**problem.sizes, BLOCKS: min(tiles, most) * cluster, **stream_k.launch_values(split)}
    return Piece(Emitted((*zeroing, *copies, function), workspace), values, 0)


def _operands(
    problem: GemmProblem, workspace: Expr
) -> tuple[list[Pass], tuple[tuple[Expr, ...], ...], Expr]:
    """Passes that copy misaligned ones, a tensor map for each, and the workspace's new size."""
    copies, maps = [], []
    for x in problem.matrices:
        if x in problem.misaligned:
            copies.append(_copy(problem, x, workspace))
            maps.append(_tensor_map(x, len(dynamic_format(problem.kernel)), workspace))
            workspace += (x.span * x.dtype.size + 255) // 256 * 256
        else:
            maps.append(_tensor_map(x, x.load.slot, x.start * x.dtype.size))
    return copies, tuple(maps), workspace


def _copy(problem: GemmProblem, x: Matrix, to: Expr) -> Pass:
    printer, each = Printer(problem.kernel, wide=True), _COPYING_THREADS * 8
    start, count, kind = printer.word(x.start), printer.word(x.span), f"u{8 * x.dtype.size}"
    lines = [
        f"const {kind}* const from = (const {kind}*)p{x.load.slot} + {start};",
        f"{kind}* const to = ({kind}*)(workspace + {printer.word(to)});",
        f"const I first = I(block) * {each} + sw::thread_index();",
        f"SW_UNROLL for (int step = 0; step < {each}; step += {_COPYING_THREADS})",
        f"  if (first + step < {count}) to[first + step] = from[first + step];",
    ]
    body, threads = "\n  ".join([*printer.declarations(), *lines]), as_expr(_COPYING_THREADS)
    return Pass(body, printer.recipe, (x.span + each - 1) // each, threads, ZERO, _COPYING_THREADS)


def _lay_out_shared_memory(e: Epilogue) -> int:
    problem, config = e.problem, e.config
    size = config.stages * stage_bytes(config.columns)
    results = f"sw::hopper::Results<{problem.handed_over[1]}, {config.columns}>"
    e.code(f"const {results} results{{sw::shared_memory() + {size}}};")
    size += problem.results_bytes(config.columns)
    arrays = [("staged", x, problem.staged_count(x, config.columns)) for x in problem.staged]
    arrays += [("by_row", x, 2 * TILE_ROWS) for x in problem.staged_by_row]
    for kind, value, count in arrays:
        start = f"({value.dtype}*)(sw::shared_memory() + {size})"
        e.code(f"auto* const {kind}_{e.names[value]} = {start};")
        size += count * value.dtype.size
    boxes = (TILE_ROWS + config.columns) // BOX_LINES
    shape = f"{config.stages}, {boxes}, {config.cluster}, {config.epilogue_warps}"
    e.code(
        f"using Pipeline = sw::hopper::Pipeline<{shape}>;",
        "using sw::hopper::Work;",
        f"Pipeline& pipeline = *(Pipeline*)(sw::shared_memory() + {size});",
        f"static_assert(sizeof(Pipeline) <= {PIPELINE_BYTES});",
    )
    return size + PIPELINE_BYTES


def _producer(e: Epilogue) -> None:
    problem, end = e.problem, e.kernel.group_end
    depth, segments = STAGE_BYTES // problem.matrices[0].dtype.size, e.kernel.segments
    # The producer counts terms through all segments, each of which starts a stage.
    starts = [ZERO, *accumulate(ceil_div(x.k.extent, depth) * depth for x in segments[:-1])]
    extents = *(axis.extent for axis in e.kernel.axes[:3]), starts[-1] + segments[-1].k.extent
    batches, m, n, k = (f"int({e.printer.size(extent)})" for extent in extents)
    with e.code.block("const auto bounds = [&](int batch, const Work& last) -> Work"):
        if end is None:
            e.code(f"return {{batch, 0, {m}, 0, 0, {k}}};")
        elif end.axis in e.kernel.rows:
            # A last batch has the rows that are left over. Its terms lie past the end, so are zero.
            e.code(f"if (batch == {batches}) return {{batch - 1, last.row_end, {m}, 0, {k}, 0}};")
            own = f"sw::min(sw::max(int({e.group_end()}), last.row_end), {m})"
            e.code(f"return {{batch, last.row_end, {own}, 0, 0, {k}}};")
        else:
            e.code("const int first = last.first_term + last.terms;")
            own = f"sw::min(sw::max(int({e.group_end()}), first), {k})"
            e.code(f"return {{batch, 0, {m}, 0, first, {own} - first}};")
    e.code(";")
    head = "const auto load = [&](int box, char* to, u64* barrier, const Work& work, int term)"
    with e.code.block(head):
        for segment, start in reversed(list(zip(segments, starts, strict=True))):
            first = f"int({e.printer.size(start)})"
            with e.code.block(f"if (term >= {first})" if start != 0 else ""):
                e.code(f"term -= {first};")
                _load_box(e, segment)
                e.code("return;")
    batches += " + 1" * bool(end and end.axis in e.kernel.rows)
    blocks = f"int({e.printer.size(BLOCKS.expr)})"
    given = f"{batches}, {n}, {blocks}, bounds, load{', split' * e.can_split}"
    e.code(";", f"pipeline.produce<{e.width}, {depth}>({given});")


def _load_box(e: Epilogue, segment: Segment) -> None:
    left, *rights = e.problem.operands(segment)
    # Every stage has the same bytes, so a segment for one sum of two loads its operand twice.
    box, rights = 0, rights * (len(e.kernel.sums) // len(rights))
    for at, matrix in enumerate((left, *rights)):
        start, lines = ("work.column", e.width) if at else ("work.row", TILE_ROWS)
        copy = "multicast_box" if at and e.config.cluster > 1 else "load_box"
        batch = "0" if matrix.extents[2] == 1 else "work.batch"
        own = f"maps + {MAP_WORDS * e.problem.matrices.index(matrix)}"
        for line in range(0, lines, BOX_LINES):
            place = ["term" if matrix.dtype.size == 2 else "term / 2", f"{start} + {line}"]
            inner, outer = place[::-1] if matrix.is_turned else place
            given = f"to, {own}, barrier, {inner}, {outer}, {batch}, 0"
            e.code(f"if (box == {box}) sw::{copy}({given});")
            box += 1


def _sum_segment(e: Epilogue, segment: Segment, part: int) -> None:
    (a, b, *_), end, segments = e.problem.operands(segment), e.kernel.group_end, e.kernel.segments
    forms = f"{a.dtype}, {b.dtype}, {_flag(a.is_turned)}, {_flag(b.is_turned)}"
    first, count = min(segment.rights) * e.width, len(segment.rights) * e.width
    is_shared = len(segments) > 1
    clears = _flag(bool(end and end.axis in e.kernel.columns))
    loop = f"sum_tile<O, {clears}, {first}, {count}, {_flag(is_shared)}>"
    if e.problem.is_promoted:
        # Rounding to bfloat16 hides what twice as many terms lose in the tensor cores.
        loop = f"sum_tile_promoted<O, {part}, {_flag(e.problem.handed_over[1] is DType.BF16)}>"
    terms = f"int({e.printer.size(segment.k.extent)})" if is_shared else "work.terms"
    with e.code.block():
        e.code(f"using O = sw::hopper::Operands<{forms}>;")
        e.code(f"sw::hopper::{loop}(sums, pipeline, at, group, {terms});")
    if segment.scale != 1:
        each = UNROLLED.format("n", count // 2)
        e.code(f"{each} sums[{first // 2} + n] *= {literal(segment.scale, DType.F32)};")


def _consumers(e: Epilogue, part: int, registers: int) -> None:
    e.code("Pipeline::At at;", f"const int group = (warp - {e.config.epilogue_warps + 1}) / 4;")
    with e.each_tile():
        zeros = " = {}" * (len(e.kernel.segments) > 1)
        e.code(f"{e.kernel.sums[0].dtype} sums[{e.config.columns // 2}]{zeros};")
        for segment in e.kernel.segments:
            _sum_segment(e, segment, part)
        if e.can_split:
            with e.code.block("if (work.part)"):
                e.code("partial_sums.send(work, sums);", "continue;")
            e.code("if (work.split_tile) partial_sums.collect(work, sums);")
        e.code("sw::await_phase(&pipeline.sums_empty, done % 2);")
        e.hand_over(registers)
        e.code("sw::arrive(&pipeline.sums_full);")


def _flag(value: bool) -> str:
    return str(value).lower()


def _wgmmas(e: Epilogue, part: int) -> str:
    texts = (_wgmma(e.problem, x, min(part, len(x.rights) * e.width)) for x in e.kernel.segments)
    return "".join(dict.fromkeys(texts))


def _wgmma(problem: GemmProblem, segment: Segment, n: int) -> str:
    """The instruction names each of its sums, so no template can say it."""
    (a, b, *_), kind, count = problem.operands(segment), problem.kernel.sums[0].dtype, n // 2
    types = ".".join(_PTX_TYPES.get(x, str(x)) for x in (kind, a.dtype, b.dtype))
    flags = ", 1, 1" * kind.is_float + f", {a.is_turned:d}, {b.is_turned:d}" * (a.dtype.size == 2)
    sums = ",".join(f"%{at}" for at in range(count))
    owned = ", ".join(f'"+{"f" if kind.is_float else "r"}"(sums[{at}])' for at in range(count))
    forms = f"{a.dtype}, {b.dtype}, {n}, {_flag(a.is_turned)}, {_flag(b.is_turned)}"
    return f"""#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <> SW_FN void sw::wgmma_tiles<{forms}>({kind}* sums, u64 a, u64 b, u32 adds) {{
  asm volatile("{{ .reg .pred p; setp.ne.u32 p, %{count + 2}, 0;"
               " wgmma.mma_async.sync.aligned.m64n{n}k{32 // a.dtype.size}.{types}"
               " {{{sums}}}, %{count}, %{count + 1}, p{flags}; }}"
               : {owned} : "l"(a), "l"(b), "r"(adds));
}}
#endif
"""


def _tensor_map(x: Matrix, word: int, offset: Expr) -> tuple[Expr, ...]:
    """As native/launches.h reads it. Bytes go as pairs."""
    size, (along, lines, batches) = x.dtype.size, x.extents
    # Even a dimension of size one needs a stride that is aligned.
    steps = x.strides[0] * size, 16 if batches == 1 else x.strides[1] * size, 16
    words = [word, offset, along * size // 2, lines, batches, ONE, *steps, BOX_LINES]
    return *map(as_expr, words), *[ZERO] * (MAP_WORDS - len(words))
