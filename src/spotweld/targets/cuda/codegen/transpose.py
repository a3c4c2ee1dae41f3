"""Emits kernels without reductions in tiles, where some input lies transposed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from spotweld.ir.index import ZERO, Axis, product
from spotweld.ir.kernel import Access, Bind, Guard, Kernel, Load, Value, Write, stride_along
from spotweld.targets.cuda.codegen.function import Function, ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig
from spotweld.targets.cuda.codegen.vector_codegen import Batch, Known, VectorCodegen
from spotweld.targets.cuda.vectorization import FlatKernel, VectorFacts

Axes = tuple[Axis, ...]
TILE_SIDE = 64
_MOST_IN_FLIGHT = 12  # loads, of which a thread can hold all its sites'
_TILE_BUDGET = 12  # bytes of shared memory for each element of a tile


def _transposed_loads(kernel: Kernel, axis: Axis) -> list[Load]:
    """Those that are contiguous along `axis`, but not along the last. The largest come first."""
    loads = [
        load
        for load in kernel.body
        if isinstance(load, Load)
        and load.slot not in kernel.overwritten
        and stride_along(load.index, axis) == 1
        and _leaps(load, kernel.columns[-1])
        and not any(isinstance(x, Load | Bind) for x in kernel.needed(load.args))
    ]
    return sorted(loads, key=lambda load: -kernel.footprint(load))


def _leaps(load: Load, axis: Axis) -> bool:
    """Whether it moves by more than one element, also where its index is clamped or wraps."""
    steps = (
        step for atoms, step in load.index.by_axes().items() if any(axis in x.axes for x in atoms)
    )
    step = stride_along(load.index, axis)
    return all(abs(x.hint) >= TILE_SIDE for x in steps) if step is None else step not in (0, 1)


def _is_large(kernel: Kernel, load: Load) -> bool:
    return 8 * kernel.footprint(load) >= product(kernel.extents).hint


def _reads_memory(kernel: Kernel, value: Value) -> bool:
    return any(isinstance(x, Load) for x in kernel.needed([value]))


def _fit_tiles(values: Iterable[Value]) -> bool:
    return sum(max(value.dtype.size, 4) for value in values) <= _TILE_BUDGET


def _results_of(kernel: Kernel, loads: Sequence[Load]) -> list[Value]:
    """The last values that follow from `loads` with no large access in another layout."""
    carried, later = set[Value](loads), set[Value]()
    for value in (value for value in kernel.body if value not in loads):
        is_bulk = isinstance(value, Load) and (
            value.slot in kernel.overwritten or _is_large(kernel, value)
        )
        if is_bulk or isinstance(value, Write | Bind | Guard) or not later.isdisjoint(value.args):
            later.add(value)
        elif not carried.isdisjoint(value.args):
            carried.add(value)
    used_later = {arg for value in later for arg in value.args}
    return [value for value in kernel.body if value in carried and value in used_later]


def _stored_values(kernel: Kernel) -> list[Value]:
    return list(dict.fromkeys(write.args[0] for write in kernel.writes))


def _can_compute_first(kernel: Kernel) -> bool:
    """Whether all but the stores may run in the layout of the transposed loads."""
    large = (x for x in kernel.body if isinstance(x, Load) and _is_large(kernel, x))
    is_turned = all(stride_along(load.index, kernel.columns[-1]) != 1 for load in large)
    is_plain = not kernel.overwritten and all(len(write.args) == 1 for write in kernel.writes)
    return is_turned and is_plain and _fit_tiles(_stored_values(kernel))


def _passed_across(kernel: Kernel) -> Sequence[Value]:
    """What goes through shared memory: the transposed loads, or fewer values made from them."""
    if len(kernel.rows) + len(kernel.columns) > 2 and _can_compute_first(kernel):
        return _stored_values(kernel)
    loads = _transposed_loads(kernel, kernel.rows[-1])
    results = _results_of(kernel, loads)
    if len(results) < len(loads) and _fit_tiles(results):
        return results
    chosen: list[Value] = []
    for load in loads:
        chosen += [load] if _fit_tiles((*chosen, load)) else []
    return chosen


def as_tiles(kernel: Kernel) -> tuple[Kernel, Kernel] | None:
    """The kernel as batches of 2-d tiles, and the same with the tiles' axes swapped."""
    options = [(_transposed_loads(kernel, axis), axis) for axis in kernel.columns[:-1]]
    loads, axis = max(options, key=lambda o: sum(map(kernel.footprint, o[0])), default=([], None))
    if not loads or axis is None or not _is_large(kernel, loads[0]):
        return None
    rows = _side(kernel, loads[0], (axis,), kernel.columns[-1:])
    columns = _side(kernel, max(kernel.writes, key=kernel.footprint), kernel.columns[-1:], rows)
    rows = _filled(kernel, loads[0], rows, columns)
    batch = tuple(other for other in kernel.columns if other not in rows + columns)
    tiled = replace(kernel, batch=batch, rows=rows, columns=columns)
    return tiled, replace(tiled, rows=columns, columns=rows)


def _side(kernel: Kernel, access: Access, side: Axes, taken: Axes) -> Axes:
    """A side that is too short for a tile, with the axes that continue it in memory."""
    length = product(axis.extent for axis in side)
    others = (axis for axis in kernel.columns if axis not in side + taken)
    outer = next((axis for axis in others if stride_along(access.index, axis) == length), None)
    is_short = 2 * (length.constant or TILE_SIDE) < TILE_SIDE
    return _side(kernel, access, (outer, *side), taken) if outer and is_short else side


def _filled(kernel: Kernel, load: Load, side: Axes, taken: Axes) -> Axes:
    """A side of whole sectors that is still too short, with the axis that is nearest in memory."""
    length = product(axis.extent for axis in side).constant or TILE_SIDE
    steps = {x: stride_along(load.index, x) for x in kernel.columns if x not in side + taken}
    near = {axis: abs(step.hint) for axis, step in steps.items() if step is not None}
    if not near or length not in (16, 32) or len(side) + len(taken) == 2:
        return side
    return _filled(kernel, load, (min(near, key=near.__getitem__), *side), taken)


def emit_transpose(
    flat: FlatKernel, swapped: FlatKernel, config: KernelConfig, swapped_lanes: VectorFacts
) -> Emitted:
    """The vectors of `swapped` run along the tiles' other axis."""
    kernel, function = flat.kernel, Function(flat.kernel, config)
    code, size = function.code, function.size
    batch, rows, columns = kernel.extents
    down, across = ceil_div(rows, TILE_SIDE), ceil_div(columns, TILE_SIDE)
    threads = config.threads_x.hint
    function.split("block", across, "band", "tile_x")
    function.split("band", down, "plane", "tile_y")
    function.coordinates(flat.batch, "plane")
    passed = _passed_across(kernel)
    reading = VectorCodegen(function, swapped, swapped_lanes)
    writing = VectorCodegen(function, flat, config.lanes)
    tiles: dict[Value, str] = {value: f"tile_{reading.names[value]}" for value in passed}
    for value, name in tiles.items():
        # The odd pitch spreads a column of the tile over the banks.
        nbytes = TILE_SIDE * (TILE_SIDE + 1) * value.dtype.size
        function.shared_array(name, str(value.dtype), nbytes)

    def batch_of(codegen: VectorCodegen, slow: str, fast: str, ragged: bool) -> Batch:
        _, height, width = codegen.kernel.extents
        per_line, codegen.wide_row = TILE_SIDE // codegen.vector, "wide_line"

        def place() -> None:
            top, lower = f"sw::thread_index() / {per_line}", f"u * {threads // per_line}"
            code(
                f"const int y = {top} + {lower};",
                f"const int x = sw::thread_index() % {per_line} * {codegen.vector};",
                f"const i64 wide_line = i64(I({slow}) * {TILE_SIDE} + {top}) + {lower};",
                f"const I line = I({slow}) * {TILE_SIDE} + y, first = I({fast}) * {TILE_SIDE} + x;",
                f"const bool ok = line < {size(height)} && first < {size(width)};",
            )
            function.coordinates(codegen.flat.rows, "line")

        return Batch(TILE_SIDE * per_line // threads, place, ragged)

    def hoist(codegen: VectorCodegen, batch: Batch, fast: str, known: Known) -> None:
        """A thread's sites lie below each other, and so share what follows from the column."""
        own, per_line = codegen.kernel, TILE_SIDE // codegen.vector
        todo = codegen.needs(batch, known)
        steady = {x for x in todo if own.varies_with[x].isdisjoint(own.rows)}
        used = {x for value in todo if value not in steady for x in value.args}
        kept = [x for x in todo if x in steady and x in used and _reads_memory(own, x)]

        def place() -> None:
            x = f"sw::thread_index() % {per_line} * {codegen.vector}"
            code(f"const I first = I({fast}) * {TILE_SIDE} + {x};")
            code(f"const bool ok = first < {size(own.extents[2])};")

        if kept and batch.count > 1 and not any(isinstance(x, Bind | Write) for x in steady):
            codegen.run(Batch(1, place, batch.ragged, kept, keep=kept), known)
            known |= {value: known[value].replace("[u]", "[0]") for value in kept}

    def put(known: Known) -> None:
        code(*(f"{name}[y * {TILE_SIDE + 1} + x + l] = {known[v]};" for v, name in tiles.items()))

    known: Known = {}
    writing.scalars(kernel.writes, known, kernel.rows + kernel.columns, "true")
    main = replace(batch_of(writing, "tile_y", "tile_x", config.lanes.ragged), goals=kernel.writes)
    known |= {v: f"{name}[(x + l) * {TILE_SIDE + 1} + y]" for v, name in tiles.items()}
    hoist(writing, main, "tile_x", known)
    # What serves a whole line comes from the cache, and would only take registers until then.
    direct = [v for v in writing.needs(main, known) if isinstance(v, Load) and not v.args]
    direct = [v for v in direct if not kernel.varies_with[v].isdisjoint(kernel.columns)]
    if direct:
        writing.run(replace(main, goals=direct, keep=direct), known)
    staging = batch_of(reading, "tile_x", "tile_y", swapped_lanes.ragged)
    with code.block():
        function.coordinates(swapped.batch, "plane")
        loads = sum(isinstance(value, Load) for value in kernel.needed(passed))
        run = reading.run_loads_first if loads <= _MOST_IN_FLIGHT else reading.run
        staging, shared = replace(staging, goals=passed, each_lane=put), Known()
        hoist(reading, staging, "tile_y", shared)
        run(staging, shared)
    code("sw::sync_block();")
    if writing.vector == 1:
        known |= {value: known[value].replace("(x + l)", "x") for value in tiles}
    writing.run(main, known)
    return Emitted((function.finish(batch * down * across),), ZERO)
