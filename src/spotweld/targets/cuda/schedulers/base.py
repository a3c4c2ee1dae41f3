"""What a scheduler is, and what all of them build on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from spotweld.ir.index import ONE, Symbol, as_expr
from spotweld.ir.kernel import Level
from spotweld.targets.cuda.arch import MAX_BLOCK_THREADS
from spotweld.targets.cuda.codegen.kernel_config import Emitted, KernelConfig
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.vectorization import VectorFacts, needs_wide_indices

Moves = dict[str, list[dict[str, int]]]  # for each field, the changes to try

THREADS = 256  # of a usual block
MOST_ELEMENTS = 64  # that a thread has in flight
# The values that the tuner steps through.
LADDERS: Mapping[str, Sequence[int]] = {
    "vector": (1, 2, 4, 8),
    "unroll": (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24),
    "max_registers": (32, 40, 48, 56, 64, 0, 80, 96, 128),
}
# Fields with these names may be launch parameters. A config without one has the value 1.
LAUNCH_SYMBOLS = {
    name: Symbol(name, low=1) for name in ("threads_x", "threads_y", "column_parts", "row_parts")
}


@dataclass(frozen=True, kw_only=True)
class BaseConfig:
    """Tuning records and `spotweld.fusion` know the fields by name. Each needs a default."""

    vector: int = 1  # neighbouring columns that a thread takes
    threads_x: int = THREADS  # along the columns
    max_registers: int = 0  # for each thread; with zero, the compiler chooses


class Scheduler(Protocol):
    """One way to run kernels. Each is a module with these members."""

    NAME: str  # the `method` of its tuning records
    Config: type[BaseConfig]

    def accepts(self, problem: Problem) -> bool:
        """Whether it can run the kernel at all."""

    def default(self, problem: Problem) -> BaseConfig | None:
        """The config to use without tuning. None leaves the kernel to the schedulers after it."""

    def starting_points(self, problem: Problem, usual: BaseConfig) -> Iterable[BaseConfig]:
        """For the tuner, beside `usual`, which is the default of this or another scheduler."""

    def neighbours(self, config: Any, radius: int) -> Moves: ...

    def fit(self, problem: Problem, config: Any) -> BaseConfig | None:
        """The config with its dependent fields set, or None if it cannot run this problem."""

    def lower(self, problem: Problem, config: Any) -> Emitted: ...


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def power_of_two_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def unroll_for(problem: Problem, vector: int, bytes_in_flight: int) -> int:
    each = vector * problem.bytes_per_column * problem.template.points
    return min(power_of_two_above(ceil_div(bytes_in_flight, each)), 8)


def pointwise_unroll(problem: Problem, vector: int) -> int:
    """Fewer for many stores, and for a stencil, whose loads of one tensor each take registers."""
    loaded, points = problem.loaded_words(vector).items(), problem.rows * problem.columns
    words = sum(n for load, n in loaded if problem.traffic.get(load, 0) >= points)
    most = min(64 // max(words, 1), 16 // max(len(problem.kernel.writes), 1))
    return min(unroll_for(problem, vector, 32), power_of_two_below(most))


def moves(config: BaseConfig, radius: int, ladders: Mapping[str, Sequence[int]] = LADDERS) -> Moves:
    """Up to `radius` steps along each ladder, and as many doublings or halvings of the launch."""
    found: Moves = {}
    steps, values = [step for step in range(-radius, radius + 1) if step], vars(config)
    for name in filter(values.__contains__, ladders):
        value, ladder = values[name], ladders[name]
        at = ladder.index(value) if value in ladder else sum(rung < value for rung in ladder)
        found[name] = [{name: ladder[at + step]} for step in steps if 0 <= at + step < len(ladder)]
    for name in filter(values.__contains__, LAUNCH_SYMBOLS):
        found[name] = [{name: int(values[name] * 2.0**step)} for step in steps]
    return found


def launch_shape(config: BaseConfig) -> dict[str, int]:
    return {name: getattr(config, name, 1) for name in LAUNCH_SYMBOLS}


def launch_values(config: BaseConfig) -> dict[Symbol, int]:
    return {LAUNCH_SYMBOLS[name]: value for name, value in launch_shape(config).items()}


def can_launch(problem: Problem, config: Any, lower: Callable[[Problem, Any], Emitted]) -> bool:
    """Whether the block is of whole warps, and within the GPU's limits."""
    gpu, shape = problem.gpu, launch_shape(config)
    threads = shape["threads_x"] * shape["threads_y"]
    if threads % 32 or threads > min(MAX_BLOCK_THREADS, gpu.occupancy(config.max_registers)):
        return False
    values, passes = {**problem.sizes, **launch_values(config)}, lower(problem, config).passes
    return all(own.shared_bytes.evaluate(values) <= gpu.shared_bytes for own in passes)


def kernel_config(
    problem: Problem,
    config: BaseConfig,
    lanes: VectorFacts,
    at_launch: Collection[str] = (),
    split: bool = False,
) -> KernelConfig:
    """The fields in `at_launch` stay out of the text, so that one binary serves all values."""
    shape, numerics = launch_shape(config), problem.template.numerics
    threads = shape["threads_x"] * shape["threads_y"]
    # With few columns, the choice hardly matters, and one text should serve all sizes.
    parts = shape["row_parts"] if problem.batch * problem.columns >= 1 << 14 else 1 << 10
    parts = parts if problem.kernel.reductions(Level.COLUMN) else 1
    is_wide = numerics.wide_indices or problem.known.is_open
    launch = {n: LAUNCH_SYMBOLS[n].expr if n in at_launch else as_expr(shape[n]) for n in shape}
    sharing = "column_parts" if problem.kernel.schedule == "row" else "row_parts"
    return KernelConfig(
        lanes=lanes,
        unroll=getattr(config, "unroll", 1),
        wide=is_wide or needs_wide_indices(problem.kernel, problem.sizes),
        cluster=ONE if split or shape[sharing] == 1 else launch[sharing],
        split=split,
        merging_threads=next(n for n in (1, 8, 32) if parts <= 2 * n or n == 32),
        max_threads=threads if "threads_y" not in at_launch else 512 if threads <= 512 else 1024,
        max_registers=config.max_registers,
        numerics=numerics,
        **launch,
    )
