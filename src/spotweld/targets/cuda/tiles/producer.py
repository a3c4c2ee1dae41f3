"""Emits the hooks of a tile kernel's producer: finding the blocks to visit, and loading them."""

from __future__ import annotations

from spotweld.ir.index import Symbol, dot
from spotweld.ir.tiles import Accumulate, Block, Matrix, Product, Visit
from spotweld.targets.cuda.tiles.config import TileConfig
from spotweld.targets.cuda.tiles.scalars import Levels, Scalars, staged_type

BLOCKS, SECTION = Symbol("blocks"), Symbol("section")  # get their values at launch
MAP_WORDS = 16  # of a tensor map


def place_rows(s: Scalars) -> None:
    """Names the batch and the head of the current Note."""
    batch, head = s.kernel.batch
    s.place(batch, s.printer.divide("note.head", head.extent))
    s.place(head, f"note.head - {s.printer.atoms[batch]} * {s.printer.size(head.extent)}")


def streamed_of(s: Scalars) -> list[Matrix]:
    """In the order in which a visit first needs them."""
    gemms = [*s.kernel.each(Product), *s.kernel.each(Accumulate)]
    return list(dict.fromkeys(x for gemm in gemms for x in gemm.args[1:] if isinstance(x, Matrix)))


def emit_producer(s: Scalars, levels: Levels, config: TileConfig) -> None:
    kernel, size = s.kernel, s.printer.size
    heads, rows, _ = kernel.extents
    order = map(size, (heads, (rows + config.rows - 1) // config.rows, SECTION.expr, BLOCKS.expr))
    s.code(
        f"const sw::Tiles tiles{{{', '.join(f'int({x})' for x in order)},"
        f" {str(kernel.is_heavy_last).lower()}, counter}};"
    )
    with s.scope("const auto scan = [&](const sw::Note& note, int list, int n) -> sw::Candidate"):
        _scan(s, config)
    s.code(";")
    with s.scope(
        "const auto load = [&](const sw::Note& note, int stage, u64* barrier, int operand)"
    ):
        _load(s, levels, config)
    lists = size(kernel.columns[0].extent * len(kernel.each(Visit)))
    s.code(";", f"pipeline.produce<{config.rows}>(tiles, warp, {lists}, scan, load);")


def _scan(s: Scalars, config: TileConfig) -> None:
    kernel, visits = s.kernel, s.kernel.each(Visit)
    (group, column), parts = kernel.columns, kernel.block[1] // config.columns
    length = s.printer.size(column.extent)
    place_rows(s)
    s.place(kernel.rows[0], "note.row")
    s.place(group, f"list / {len(visits)}")
    s.code("int count = 0, block = 0, kind = 0;")
    for at, visit in enumerate(visits):
        with s.scope(f"if (list % {len(visits)} == {at})"):
            s.code(f"count = {s.compute(visit.args[:1])[0]};")
            with s.scope(f"if (n / {parts} < count)"):
                s.place(kernel.entry, f"n / {parts}")
                s.code("block = {}, kind = {};".format(*s.compute(visit.args[1:])))
    s.code(
        f"const i64 column = i64(block) * {kernel.block[1]} + n % {parts} * {config.columns};",
        f"const bool is_hidden = kind == {Block.HIDDEN} || column < 0 || column >= {length};",
        f"const bool is_full = kind == {Block.FULL} && column + {config.columns} <= {length};",
        "const int flags = is_hidden ? sw::HIDDEN : is_full ? 0 : sw::PARTIAL;",
        f"const int group = int({s.printer.atoms[group]}) << sw::FLAG_BITS;",
        f"return {{count * {parts}, int(column), flags | group}};",
    )


def _load(s: Scalars, levels: Levels, config: TileConfig) -> None:
    group, column = s.kernel.columns
    place_rows(s)
    s.place(group, "note.group()")
    for matrix in s.problem.matrices:
        operand = streamed_of(s).index(matrix) if matrix.is_streamed else -1
        if matrix.page_size:
            with s.scope(f"if (operand == {operand})"):
                _copy_pages(s, matrix, config)
        else:
            s.code(f"if (operand == {operand}) {_copy(s, matrix)}")
    if levels.staged:
        each = f"for (int at = lane; at < {config.columns}; at += 32)"
        with s.scope(f"if (operand == 0) SW_UNROLL {each}"):
            s.place(column, "note.column + at", is_clamped=True)
            for value, text in zip(levels.staged, s.compute(levels.staged), strict=True):
                place = f"staged_{s.names[value]}[stage * {config.columns} + at]"
                s.code(f"{place} = {staged_type(value)}({text});")
    if s.problem.engine != "WGMMA":
        s.code("sw::wait_for_copies();")


def _copy(s: Scalars, matrix: Matrix) -> str:
    index, size = s.printer.index, s.printer.size
    tile, line = f"{s.names[matrix]}[stage]", "note.column" if matrix.is_streamed else "note.row"
    if s.problem.engine == "WGMMA":
        batch, head = map(index, matrix.places)
        own = f"maps + {MAP_WORDS * s.problem.matrices.index(matrix)}"
        return f"if (lane == 0) sw::fetch({tile}, {own}, barrier, {line}, {head}, {batch});"
    start = index(matrix.index + dot(matrix.places, matrix.strides[:2]), exact=True)
    step = index(matrix.strides[2], exact=True)
    source = f"p{matrix.slot} + {start} + {line} * {step}, {step}"
    is_aligned = str(s.problem.has_aligned_lines(matrix)).lower()
    return (
        f"{tile}.copy<{is_aligned}>({source}, {size(matrix.extents[2])} - {line}, {matrix.width});"
    )


def _copy_pages(s: Scalars, matrix: Matrix, config: TileConfig) -> None:
    """With TMA, each box has a lane. Past the last column, the last page is read again."""
    lines, has_tma = config.box_lines(matrix), s.problem.engine == "WGMMA"
    boxes = f"(const int at = lane * {lines}; at < {config.columns})"
    every = f"(int at = 0; at < {config.columns}; at += {lines})"
    with s.scope(f"if {boxes}" if has_tma else f"for {every}"):
        s.place(s.kernel.columns[1], "note.column + at", is_clamped=True)
        (page,), head = s.compute(matrix.args), s.printer.index(matrix.places[1])
        tile, line = f"{s.names[matrix]}[stage]", f"(note.column + at) % {matrix.page_size}"
        if has_tma:
            own = f"maps + {MAP_WORDS * s.problem.matrices.index(matrix)}"
            s.code(f"sw::fetch({tile}, {own}, barrier, {line}, {head}, {page}, at, {lines});")
            return
        start = s.printer.index(matrix.index + matrix.places[1] * matrix.strides[1], exact=True)
        page_step, step = (s.printer.index(x, exact=True) for x in matrix.strides[::2])
        source = f"p{matrix.slot} + {start} + {page} * {page_step} + {line} * {step}, {step}"
        is_aligned = str(s.problem.has_aligned_lines(matrix)).lower()
        s.code(f"{tile}.copy<{is_aligned}>({source}, {lines}, {matrix.width}, at, {lines});")
