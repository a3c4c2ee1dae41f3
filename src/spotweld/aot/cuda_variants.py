"""CUDA kernels for a range of sizes: the JIT's own at the example's, and one for each class."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from spotweld.aot.formulas import Range, Ranges, remainder, with_values
from spotweld.aot.records import Numbering, Record
from spotweld.aot.size_classes import SizeClass, Units
from spotweld.ir.index import Apply, Expr, Symbol, as_expr
from spotweld.ir.kernel import Kernel
from spotweld.ir.plan import Launch
from spotweld.targets.cuda.codegen.kernel_config import Emitted
from spotweld.targets.cuda.horizontal_fusion import Piece, fuse_launches
from spotweld.targets.cuda.problem import Problem
from spotweld.targets.cuda.schedulers.base import launch_values
from spotweld.targets.cuda.schedulers.registry import default_schedules
from spotweld.targets.cuda.target import CudaTarget, CudaVariant
from spotweld.targets.debugging import kernel_name
from spotweld.targets.interface import Sizes
from spotweld.targets.printer import dynamic_format

_UNIT = 8  # elements in the widest vector
_MOST_LIMITS = 32  # sets of limits, for each set of units
_FARTHEST = 256  # times the example, up to which an unbounded size has variants of its own


@dataclass(frozen=True)
class _Place:
    """Where a kernel's words lie among those of its launch."""

    first: int
    count: int


@dataclass(frozen=True)
class CudaTabulator:
    target: CudaTarget

    def __call__(self, launch: Launch, ranges: Ranges, numbers: Numbering) -> list[list[Record]]:
        """The first table has all kernels, packed, for the example. Each other has one kernel."""
        kernels = [part.kernel for part in launch.parts]
        symbols = dict.fromkeys(symbol for kernel in kernels for symbol in kernel.symbols)
        is_example = [numbers.size(n * (s.expr - s.hint)) for s in symbols for n in (1, -1)]
        nothing = {"workspace": numbers.size(0), "grids": []}
        tables = [[{"when": is_example, **self._packed(kernels, numbers)}, {"when": [], **nothing}]]
        counts = [len(dynamic_format(kernel)) for kernel in kernels]
        for at, kernel in enumerate(kernels if symbols else ()):
            place = _Place(sum(counts[:at]), sum(counts))
            variants = self._variants(kernel, place, ranges, numbers)
            tables.append([{"when": is_example, **nothing}, *variants])
        return tables

    def _packed(self, kernels: Sequence[Kernel], numbers: Numbering) -> Record:
        sizes = {symbol: symbol.hint for kernel in kernels for symbol in kernel.symbols}
        variant = self.target.specialize(kernels, sizes, [[0] * len(k.buffers) for k in kernels])
        record = self._at_the_example(variant, numbers)
        if any(grid.cluster > 1 for grid in variant.grids):
            record["without_clusters"] = self._at_the_example(variant.without_clusters(), numbers)
        return record

    def _at_the_example(self, variant: CudaVariant, numbers: Numbering) -> Record:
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

        def variant(limits: Sizes, units: Units, is_open: bool) -> Record:
            problem = self._problem(kernel, limits, units, is_open)
            pieces = self._pieces(problem)
            if all(own.cluster == 1 for emitted, _ in pieces for own in emitted.passes):
                return record(pieces, limits)
            plain = self._pieces(replace(problem, gpu=replace(problem.gpu, allows_clusters=False)))
            return record(pieces, limits) | {"without_clusters": record(plain, limits)}

        ladders, extents = _ladders(own), self.target.template(kernel).kernel.extents
        points = sorted(itertools.product(*ladders.values()), key=math.prod)
        for units in self._units(kernel, ladders):
            divides = [-remainder(s.expr, unit) for s, unit in units.items() if unit > 1]
            for limits in (dict(zip(ladders, point, strict=True)) for point in points):
                # A row may grow as a symbol shrinks.
                fits = [n.evaluate(limits) - n for n in extents if not _grows(n)]
                when = [*divides, *(limit - s.expr for s, limit in limits.items()), *fits]
                yield {"when": list(map(numbers.size, when)), **variant(limits, units, False)}
            is_covered = all(r.high is not None for r in own.values())
            if not (is_covered and all(map(_grows, extents))):
                beyond = variant({s: ladder[-1] for s, ladder in ladders.items()}, units, True)
                yield {"when": list(map(numbers.size, divides)), **beyond}

    def _units(self, kernel: Kernel, ladders: dict[Symbol, list[int]]) -> list[Units]:
        """From the most demanding to the least, without those that allow no wider accesses."""
        top = {symbol: ladder[-1] for symbol, ladder in ladders.items()}
        found: dict[object, Units] = {}
        choices = [(1, _UNIT) if limit >= _UNIT else (1,) for limit in top.values()]
        for chosen in sorted(itertools.product(*choices), key=math.prod):
            units = dict(zip(top, chosen, strict=True))
            pieces = self._pieces(self._problem(kernel, top, units, False))
            found.setdefault(tuple(id(emitted) for emitted, _ in pieces), units)
        return list(reversed(found.values()))

    def _problem(self, kernel: Kernel, limits: Sizes, units: Units, is_open: bool) -> Problem:
        known = SizeClass(limits, [0] * len(kernel.buffers), units, is_open)
        problem = self.target.problem(kernel, known)
        if is_open and problem.kernel.extents[2].constant is None:
            # No chip holds a row of any length.
            return replace(problem, options=replace(problem.options, persistent=False))
        return problem

    def _pieces(self, problem: Problem) -> list[tuple[Emitted, Sizes]]:
        """Each with its schedule's values of the symbols in the launch's shape."""
        return [(own.lower(), launch_values(own.config)) for own in default_schedules(problem)]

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


def _grows(size: Expr) -> bool:
    """Whether it is sure not to shrink as any symbol grows."""
    return all(
        (factor > 0 or not atoms)
        and all(not isinstance(a, Apply) or _keeps_order(a) for a in atoms)
        for atoms, factor in size.terms.items()
    )


def _keeps_order(atom: Apply) -> bool:
    right = atom.right.constant is not None if atom.op == "floordiv" else _grows(atom.right)
    return atom.op != "mod" and right and _grows(atom.left)


def _ladders(ranges: dict[Symbol, Range]) -> dict[Symbol, list[int]]:
    """Each symbol's limits: powers of two, thinned until their combinations are few."""
    ladders = {}
    for symbol, own in ranges.items():
        top = own.high or max(symbol.hint, 16) * _FARTHEST
        powers = (1 << n for n in range(top.bit_length()))
        ladders[symbol] = [*(n for n in powers if own.low <= n < top), top]
    while math.prod(map(len, ladders.values())) > _MOST_LIMITS:
        longest = max(ladders, key=lambda symbol: len(ladders[symbol]))
        ladders[longest] = ladders[longest][::-2][::-1]
    return ladders
