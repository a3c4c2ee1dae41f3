"""Horizontal fusion: joins the passes of independent kernels into launches with one entry point.

A launch's only parameter is an array of 8-byte words: first those that change with every call
(pointers and arguments, then the workspace), then those that depend on sizes alone. Last come any
tensor maps, as descriptions that the engine encodes at each launch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from spotweld.targets.cuda.codegen.kernel_config import Emitted, Pass
from spotweld.targets.interface import Sizes
from spotweld.targets.printer import evaluate_recipe, pack_words

_PARAMETERS = "const sw::Word* p, const sw::Word* s, char* workspace, int block"
_ROW = 5  # words for each part in a fused launch's table
_MAP_ALIGNMENT = 8  # words
_SHORT_BLOCK = 16 << 10  # bytes that it moves


@dataclass(frozen=True)
class Piece:
    emitted: Emitted
    values: Sizes
    first_word: int  # of its pointers
    traffic: int = 0  # bytes


@dataclass(frozen=True)
class Grid:
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    constants: bytes
    cluster: int = 1  # blocks
    tensor_maps: int = 0


@dataclass(frozen=True)
class _Part:
    function: Pass
    piece: Piece
    workspace: int
    blocks: int
    block_bytes: int


def fuse_launches(pieces: Sequence[Piece], changing_words: int) -> tuple[list[Grid], int]:
    """The launches, in order, and the bytes of workspace that they share."""
    workspace = 0
    launches: dict[tuple[int, int, int], list[_Part]] = defaultdict(list)
    for piece in pieces:
        for turn, function in enumerate(piece.emitted.passes):
            if blocks := function.blocks.evaluate(piece.values):
                shape = function.threads, function.cluster
                threads, cluster = (size.evaluate(piece.values) for size in shape)
                each = 0 if turn else piece.traffic // blocks
                part = _Part(function, piece, workspace, blocks, each)
                launches[turn, threads, cluster].append(part)
        workspace += piece.emitted.workspace_bytes.evaluate(piece.values)
    # Kernels of one pass may as well wait for the second passes of others, and save a launch.
    for second in [key for key in launches if key[0] == 1]:
        first = (0, *second[1:])
        if all(len(part.piece.emitted.passes) == 1 for part in launches.get(first, ())):
            launches[second] += launches.pop(first, [])
    # The largest cluster goes first: if the driver refuses it, nothing has run yet.
    order = sorted(launches, key=lambda key: (key[0], -key[2], key[1]))
    return [_grid(launches[key], *key[1:], changing_words) for key in order], workspace


def _grid(parts: list[_Part], threads: int, cluster: int, changing: int) -> Grid:
    bodies = list(dict.fromkeys(part.function.body for part in parts))
    # Long blocks go first, while they still spread evenly over the multiprocessors.
    parts = sorted(parts, key=lambda part: -(part.block_bytes // _SHORT_BLOCK))
    maps = parts[0].function.tensor_maps
    parameters = _PARAMETERS + ", const sw::Word* maps" * bool(maps)
    lines = [*dict.fromkeys(part.function.header for part in parts if part.function.header)]
    lines += [f"SW_FN void body{n}({parameters}) {{\n{body}\n}}\n" for n, body in enumerate(bodies)]
    sizes = [evaluate_recipe(part.function.recipe, part.piece.values) for part in parts]
    workspace, table = f"(char*)w[{changing}].pointer", changing + 1
    if len(parts) == 1:
        words = [parts[0].workspace, *sizes[0]]
        arguments = f"w + {parts[0].piece.first_word}, w + {table + 1}"
        arguments += f", {workspace} + w[{table}].integer, sw::block_index()"
        if maps:
            words += [0] * (-(table + len(words)) % _MAP_ALIGNMENT)
            arguments += f", w + {table + len(words)}"
            words += [word.evaluate(parts[0].piece.values) for own in maps for word in own]
        dispatch = [f"body0({arguments});"]
    else:
        words, first_block, first_size = [], 0, table + _ROW * len(parts)
        for part, own in zip(parts, sizes, strict=True):
            body = bodies.index(part.function.body)
            words += [first_block, body, part.piece.first_word, first_size, part.workspace]
            first_block, first_size = first_block + part.blocks, first_size + len(own)
        words += [word for own in sizes for word in own]
        arguments = f"w + row[2].integer, w + row[3].integer, {workspace} + row[4].integer, block"
        dispatch = [
            "int part = 0;",
            f"SW_UNROLL for (int step = {1 << (len(parts) - 1).bit_length() - 1}; step; step /= 2)",
            f"  if (const int next = part + step; next < {len(parts)})",
            f"    if (int(w[{table} + {_ROW} * next].integer) <= sw::block_index()) part = next;",
            f"const sw::Word* const row = w + {table} + {_ROW} * part;",
            "const int block = sw::block_index() - int(row[0].integer);",
            "switch (int(row[1].integer)) {",
            *(f"  case {n}: return body{n}({arguments});" for n in range(len(bodies))),
            "}",
        ]
    alignment = f"alignas({8 * _MAP_ALIGNMENT}) " * bool(maps)
    limits = f"SW_MAX_THREADS({max(part.function.max_threads for part in parts)})"
    # A limit is part of a schedule, and what a much smaller part may then spill costs little.
    unlimited = [part.piece.traffic for part in parts if not part.function.max_registers]
    if not unlimited or 4 * sum(unlimited) < sum(part.piece.traffic for part in parts):
        limits = f"SW_MAX_REGISTERS({max(part.function.max_registers for part in parts)})"
    if not all(part.function.starts_early for part in parts):
        dispatch.insert(0, "sw::await_previous_launch();")
    lines += [
        f"struct {alignment}Parameters {{ sw::Word words[{table + len(words)}]; }};",
        f"SW_ENTRY void {limits} spotweld_kernel(const SW_PARAMETER Parameters parameters) {{",
        "  const sw::Word* const w = parameters.words;",
        *(f"  {line}" for line in dispatch),
        "}\n",
    ]
    shared = max(part.function.shared_bytes.evaluate(part.piece.values) for part in parts)
    blocks = sum(part.blocks for part in parts)
    return Grid("\n".join(lines), blocks, threads, shared, pack_words(words), cluster, len(maps))
