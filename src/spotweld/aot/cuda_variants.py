"""CUDA kernels for a range of sizes: the JIT's own at the example's, and one for each class."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from spotweld.aot.formulas import Ranges, grows, remainder, with_values
from spotweld.aot.records import Numbering, Record
from spotweld.aot.size_classes import SizeClass, Units, limit_ladders
from spotweld.autotune.kernels import recorded_choice, wants_tuning
from spotweld.ir.index import Symbol, as_expr
from spotweld.ir.kernel import Kernel
from spotweld.ir.plan import Launch
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.horizontal_fusion import Piece, fuse_launches
from spotweld.targets.cuda.known_sizes import ExactSizes
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers.base import launch_values
from spotweld.targets.cuda.schedulers.registry import Schedule, default_schedules
from spotweld.targets.cuda.target import CudaTarget, CudaVariant, Launches
from spotweld.targets.debugging import kernel_name
from spotweld.targets.interface import Sizes
from spotweld.targets.printer import dynamic_format

_UNIT = 8  # elements in the widest vector


@dataclass(frozen=True)
class _Place:
    """Where a kernel's words lie among those of its launch."""

    first: int
    count: int


@dataclass(frozen=True)
class CudaTabulator:
    target: CudaTarget

    def __call__(self, launch: Launch, ranges: Ranges, numbers: Numbering) -> list[list[Record]]:
        """The first table has all kernels, fused, for the example. Each other has one kernel."""
        kernels = [part.kernel for part in launch.parts]
        symbols = dict.fromkeys(symbol for kernel in kernels for symbol in kernel.symbols)
        is_example = [numbers.size(n * (s.expr - s.hint)) for s in symbols for n in (1, -1)]
        nothing = {"workspace": numbers.size(0), "grids": []}
        tables = [[{"when": is_example, **self._fused(kernels, numbers)}, {"when": [], **nothing}]]
        counts = [len(dynamic_format(kernel)) for kernel in kernels]
        for at, kernel in enumerate(kernels if symbols else ()):
            place = _Place(sum(counts[:at]), sum(counts))
            variants = self._variants(kernel, place, ranges, numbers)
            tables.append([{"when": is_example, **nothing}, *variants])
        return tables

    def _fused(self, kernels: Sequence[Kernel], numbers: Numbering) -> Record:
        sizes = {symbol: symbol.hint for kernel in kernels for symbol in kernel.symbols}
        aligned = [[0] * len(kernel.buffers) for kernel in kernels]
        problem = self.target.problem(kernels[0], ExactSizes(sizes, aligned[0]))
        variant: Launches
        if len(kernels) == 1 and (tuned := self._recorded(kernels[0], problem, sizes)):
            variant = CudaVariant(self.target, dynamic_format(kernels[0]), [(tuned, 0)])
        else:
            variant = self.target.specialize(kernels, sizes, aligned)
        record = self._at_the_example(variant, numbers)
        if any(grid.cluster > 1 for grid in variant.grids):
            record["without_clusters"] = self._at_the_example(variant.without_clusters(), numbers)
        return record

    def _recorded(self, kernel: Kernel, problem: Problem, sizes: Sizes) -> Schedule | None:
        """The tuning record for these sizes, if it fits all those that the problem stands for."""
        options = self.target.options
        if problem.known.is_open or not wants_tuning(options):
            return None
        space = self.target.space_of(problem)
        choice = space and recorded_choice(space, kernel, sizes, problem.known.residues, options)
        return space.schedule(choice) if space and choice else None

    def _at_the_example(self, variant: Launches, numbers: Numbering) -> Record:
        grids = []
        for grid, binary in zip(variant.grids, variant.binaries, strict=True):
            constants = [word for (word,) in struct.iter_unpack("q", grid.constants)]
            shape = {name: numbers.size(getattr(grid, name)) for name in _LAUNCH_SHAPE}
            words = list(map(numbers.size, constants))
            grids.append({"binary": numbers.binary(binary), **shape, "constants": words})
        return {"workspace": numbers.size(variant.workspace_bytes), "grids": grids}

    def _variants(
        self, kernel: Kernel, place: _Place, ranges: Ranges, numbers: Numbering
    ) -> Iterator[Record]:
        own = {symbol: ranges[symbol] for symbol in kernel.symbols}
        made: dict[object, Record] = {}

        def record(pieces: list[tuple[Emitted, Sizes]], limits: Sizes) -> Record:
            key = tuple((id(emitted), *values.values()) for emitted, values in pieces)
            if key not in made:
                made[key] = self._record(kernel, pieces, limits, place, numbers)
            return made[key]

        def scheduled(problem: Problem, sizes: Sizes) -> list[tuple[Emitted, Sizes]]:
            tuned = self._recorded(kernel, problem, sizes)
            return _pieces([tuned] if tuned else default_schedules(problem))

        def variant(limits: Sizes, units: Units, is_open: bool) -> Record:
            problem = self._problem(kernel, limits, units, is_open)
            # A size that need not be a multiple of the unit has another record than the limit.
            typical = {s: n - (units[s] == 1 and n > 2) for s, n in limits.items()}
            pieces = scheduled(problem, typical)
            if all(own.cluster == 1 for emitted, _ in pieces for own in emitted.passes):
                return record(pieces, limits)
            gpu = replace(problem.gpu, allows_clusters=False)
            plain = scheduled(replace(problem, gpu=gpu), typical)
            return record(pieces, limits) | {"without_clusters": record(plain, limits)}

        ladders, extents = limit_ladders(own), self.target.template(kernel).kernel.extents
        points = sorted(itertools.product(*ladders.values()), key=math.prod)
        for units in self._units(kernel, ladders):
            divides = [-remainder(s.expr, unit) for s, unit in units.items() if unit > 1]
            for limits in (dict(zip(ladders, point, strict=True)) for point in points):
                # A row may grow as a symbol shrinks.
                fits = [n.evaluate(limits) - n for n in extents if not grows(n)]
                when = [*divides, *(limit - s.expr for s, limit in limits.items()), *fits]
                yield {"when": list(map(numbers.size, when)), **variant(limits, units, False)}
            is_covered = all(r.high is not None for r in own.values())
            if not (is_covered and all(map(grows, extents))):
                beyond = variant({s: ladder[-1] for s, ladder in ladders.items()}, units, True)
                yield {"when": list(map(numbers.size, divides)), **beyond}

    def _units(self, kernel: Kernel, ladders: dict[Symbol, list[int]]) -> list[Units]:
        """From the most demanding to the least, without those that allow no wider accesses."""
        top = {symbol: ladder[-1] for symbol, ladder in ladders.items()}
        found: dict[object, Units] = {}
        choices = [(1, _UNIT) if limit >= _UNIT else (1,) for limit in top.values()]
        for chosen in sorted(itertools.product(*choices), key=math.prod):
            units = dict(zip(top, chosen, strict=True))
            pieces = _pieces(default_schedules(self._problem(kernel, top, units, False)))
            found.setdefault(tuple(id(emitted) for emitted, _ in pieces), units)
        return list(reversed(found.values()))

    def _problem(self, kernel: Kernel, limits: Sizes, units: Units, is_open: bool) -> Problem:
        known = SizeClass(limits, [0] * len(kernel.buffers), units, is_open)
        problem = self.target.problem(kernel, known)
        if is_open and problem.kernel.extents[2].constant is None:
            # No chip holds a row of any length.
            return replace(problem, options=replace(problem.options, persistent=False))
        return problem

    def _record(
        self,
        kernel: Kernel,
        pieces: list[tuple[Emitted, Sizes]],
        limits: Sizes,
        place: _Place,
        numbers: Numbering,
    ) -> Record:
        """Each pass is a grid, whose constants are its place in the workspace and its recipe."""
        grids, workspace = [], as_expr(0)
        for emitted, values in pieces:
            scheduled = partial(with_values, values={s: as_expr(n) for s, n in values.items()})
            for function in emitted.passes:
                alone = Emitted((replace(function, blocks=as_expr(1)),), as_expr(0))
                piece = Piece(alone, {**limits, **values}, place.first)
                (grid,), _ = fuse_launches([piece], place.count)
                build = self.target.compile(grid.source, kernel_name([kernel]))
                shape = {n: numbers.size(scheduled(getattr(function, n))) for n in _LAUNCH_SHAPE}
                recipe = [(workspace, False), *((scheduled(e), d) for e, d in function.recipe)]
                constants = numbers.recipe(recipe)
                grids.append({"binary": numbers.binary(build), **shape, "constants": constants})
            workspace += scheduled(emitted.workspace_bytes)
        return {"workspace": numbers.size(workspace), "grids": grids}


_LAUNCH_SHAPE = "blocks", "threads", "shared_bytes", "cluster"


def _pieces(schedules: list[Schedule]) -> list[tuple[Emitted, Sizes]]:
    """Each text, with the values of the symbols in its launches' shapes."""
    return [(schedule.lower(), launch_values(schedule.config)) for schedule in schedules]
