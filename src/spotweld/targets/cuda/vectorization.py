"""Vectorization: finds from the real sizes and pointers how values vary across a thread's vector.

A thread takes `vector` neighbouring columns. The generated code is right for all sizes that give
the same answers here, so it needs to prove nothing about divisibility itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, TypeGuard

from spotweld.ir.dtypes import DType
from spotweld.ir.index import ZERO, Apply, Atom, Axis, Expr, Monomial, nonnegative, product
from spotweld.ir.kernel import (
    Access,
    Bind,
    Bisect,
    Indexed,
    Kernel,
    Level,
    Load,
    Prefix,
    Random,
    Reduction,
    Test,
    Value,
    Write,
    stride_along,
)
from spotweld.targets.cuda.known_sizes import KnownSizes
from spotweld.targets.interface import Sizes

_LONGEST_STEP = 3  # from lane to lane in a window, which registers must hold
_MOST_RECORD_BYTES = 96  # that a thread passes through shared memory


class Spread(Enum):
    UNIFORM = "uniform"  # the same in every lane
    PACKED = "packed"  # neighbouring, aligned elements: one wide access
    LANES = "lanes"  # anything else


@dataclass(frozen=True)
class Digits:
    """Some axes counted as one: `counts[k]` is the flat position over `axes[: k + 1]`."""

    axes: tuple[Axis, ...]
    counts: tuple[Axis, ...]

    @staticmethod
    def of(axes: tuple[Axis, ...], name: str) -> Digits:
        counts = (
            Axis(product(a.extent for a in axes[: k + 1]), f"{name}{len(axes) - 1 - k or ''}")
            for k in range(len(axes))
        )
        return Digits(axes, tuple(counts))

    def axis_value(self, k: int) -> Expr:
        return self.counts[k].expr - (self.counts[k - 1].expr * self.axes[k].extent if k else 0)


class FlatKernel:
    """A kernel whose indices are written in flat positions, so that contiguous axes cancel."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.batch, self.rows, self.columns = parts = (
            Digits.of(kernel.batch, "b"),
            Digits.of(kernel.rows, "r"),
            Digits.of(kernel.columns, "c"),
        )
        values = {axis: part.axis_value(k) for part in parts for k, axis in enumerate(part.axes)}
        self.index: dict[Value, Expr] = {}
        for value in kernel.body:
            if isinstance(value, Indexed):
                plain = {a: s for a, s in value.index.strides().items() if a in values}
                moves = (stride * (values[axis] - axis.expr) for axis, stride in plain.items())
                self.index[value] = sum(moves, start=value.index)
        self.terms = {value: index.by_axes() for value, index in self.index.items()}


class Window(NamedTuple):
    """Neighbouring aligned chunks, of whose elements lane l takes number `picks[l]`."""

    chunk: int
    picks: tuple[int, ...]


class Bundled(NamedTuple):
    """An access to element `lane` of an aligned chunk, which it shares with other accesses."""

    first: int  # the place of the first of them in the body
    width: int
    lane: int


@dataclass(frozen=True)
class VectorFacts:
    vector: int
    spreads: tuple[Spread, ...]  # of each value in the body
    moving_levels: int  # how many of the flat column's quotients differ between lanes
    unaligned: frozenset[int]  # places in the body of accesses that are LANES, but neighbouring
    windows: frozenset[tuple[int, Window]]  # of the PACKED loads that are not simply in order
    ragged: bool  # a vector may lie partly outside its row
    anchor: int | None = None  # the access, by its place in the body, that peeling aligns
    sure_lanes: frozenset[tuple[int, int]] = frozenset()  # a test's place, and where it must hold
    shifted: frozenset[int] = frozenset()  # PACKED loads whose alignment shows only at run time
    bundles: frozenset[tuple[int, Bundled]] = frozenset()  # of accesses that are not PACKED
    records: tuple[tuple[int, ...], ...] = ()  # writes that interleave, by their numbers

    @staticmethod
    def scalar(kernel: Kernel) -> VectorFacts:
        spreads = (Spread.UNIFORM,) * len(kernel.body)
        return VectorFacts(1, spreads, 0, frozenset(), frozenset(), ragged=False)


class _Lanes(NamedTuple):
    """Lane l holds `offsets[l]` plus a multiple of `period` that is the same for all lanes."""

    offsets: tuple[int, ...]
    period: int

    @property
    def is_uniform(self) -> bool:
        return len(set(self.offsets)) == 1

    @property
    def is_consecutive(self) -> bool:
        return all(offset == self.offsets[0] + lane for lane, offset in enumerate(self.offsets))

    def starts_at_multiple_of(self, n: int, shift: int = 0) -> bool:
        return self.period % n == 0 and (self.offsets[0] + shift) % n == 0

    def share_a_block_of(self, n: int) -> bool:
        """Whether no multiple of `n` ever lies between two lanes."""
        unit = math.gcd(self.period, n)
        return len({offset // unit if unit else offset < 0 for offset in self.offsets}) == 1

    def divided(self, op: str, n: int) -> _Lanes | None:
        if n > 0 and self.period % n == 0:
            if op == "mod":
                return _Lanes(tuple(offset % n for offset in self.offsets), 0)
            return _Lanes(tuple(offset // n for offset in self.offsets), self.period // n)
        if not self.share_a_block_of(n):
            return None
        if op == "mod":
            return _Lanes(self.offsets, math.gcd(self.period, n))
        return _Lanes((0,) * len(self.offsets), 1)


def _is_plain_access(value: Value) -> TypeGuard[Access]:
    if isinstance(value, Write):
        return value.level is Level.ELEMENT and len(value.args) == 1 and not value.combine
    return type(value) is Load


class VectorAnalysis:
    """With `anchor`, each row's vectors start where that access is aligned, not at column zero."""

    def __init__(
        self, flat: FlatKernel, known: KnownSizes, vector: int, anchor: Access | None = None,
        may_shift: bool = False,
    ) -> None:  # fmt: skip
        self.flat, self.known, self.residues = flat, known, known.residues
        self.vector, self.anchor, self.may_shift = vector, anchor, may_shift
        self.ragged = bool(anchor or self.known.stand_in(flat.kernel.extents[2]) % vector)
        kernel = flat.kernel
        self.is_flat = kernel.schedule == "tile" and kernel.axes == kernel.columns != ()
        # A flat kernel takes the elements after its last whole vector one by one.
        self.has_partial_vectors = self.ragged and not self.is_flat
        self.uniform = _Lanes((0,) * vector, 1)
        self.atoms: dict[Atom, _Lanes | None] = {}
        columns, inner = flat.columns, 1
        column = _Lanes(tuple(range(vector)), 1 if anchor else vector)
        for axis, count in zip(reversed(columns.axes), reversed(columns.counts), strict=True):
            self.atoms[count] = column.divided("floordiv", inner)
            inner *= self.known.stand_in(axis.extent)
        for k, axis in enumerate(columns.axes):
            self.atoms[axis] = self._of(columns.axis_value(k).by_axes())
        self.spreads: dict[Value, Spread] = {}
        self.unaligned: set[Value] = set()
        self.shifted: set[Value] = set()
        self.windows: dict[Value, Window] = {}
        for value in flat.kernel.body:
            self.spreads[value] = spread = self._spread(value)
            if isinstance(value, Bind) and spread is not Spread.UNIFORM:
                self.atoms[value.axis] = None

    def facts(self) -> VectorFacts:
        places = {value: place for place, value in enumerate(self.flat.kernel.body)}
        quotients = map(self.atoms.get, self.flat.columns.counts[:-1])
        tests = (v for v, s in self.spreads.items() if isinstance(v, Test) and s is Spread.LANES)
        return VectorFacts(
            vector=self.vector,
            spreads=tuple(self.spreads.values()),
            moving_levels=sum(lanes is None or not lanes.is_uniform for lanes in quotients),
            unaligned=frozenset(places[value] for value in self.unaligned),
            windows=frozenset((places[value], window) for value, window in self.windows.items()),
            ragged=self.ragged,
            anchor=places[self.anchor] if self.anchor else None,
            sure_lanes=frozenset((places[t], sure) for t in tests if (sure := self._sure_lanes(t))),
            shifted=frozenset(places[value] for value in self.shifted),
            bundles=frozenset(self._bundles(places)),
            records=tuple(tuple(map(self.flat.kernel.writes.index, own)) for own in self.records),
        )

    def _field(self, access: Access) -> tuple[int, int] | None:
        """In a flat kernel with a record for each point: its length, and where this starts."""
        if not self.is_flat:
            return None
        index, column = self.flat.index[access], self.flat.columns.counts[-1]
        count = (stride_along(index, column) or ZERO).constant or 0
        start = (index - count * column.expr).constant
        return (count, start) if count > 1 and start is not None else None

    @cached_property
    def records(self) -> list[list[Write]]:
        """Writes that together fill an array of structures, such as pixels."""
        kernel, found = self.flat.kernel, dict[tuple[int, int], list[tuple[int, Write]]]()
        for write in (x for x in kernel.writes if _is_plain_access(x)):
            if (field := self._field(write)) and write.slot not in kernel.overwritten:
                found.setdefault((write.slot, field[0]), []).append((field[1], write))
        records = []
        for (slot, count), fields in found.items():
            starts, writes = zip(*sorted(fields, key=lambda field: field[0]), strict=True)
            size = kernel.buffers[slot].dtype.size
            is_whole = starts == tuple(range(starts[0], starts[0] + count))
            is_aligned = (starts[0] * size + self.residues[slot]) % (self.vector * size) == 0
            is_bundle = self.vector == 1 and 16 % (count * size) == 0
            fits = self.vector * size <= 16 and count * self.vector * size <= _MOST_RECORD_BYTES
            records += [list(writes)] * (is_whole and is_aligned and fits and not is_bundle)
        return records

    def _bundles(self, places: dict[Value, int]) -> Iterator[tuple[int, Bundled]]:
        """Superword-level parallelism, for the fields of a point or for a short gathered row."""
        kernel, chunks = self.flat.kernel, dict[tuple[Any, ...], list[tuple[int, int, int]]]()
        for access, place in places.items():
            if not _is_plain_access(access) or self.spreads[access] is Spread.PACKED:
                continue
            is_write = isinstance(access, Write)
            index, buffer = self.flat.index[access], kernel.buffers[access.slot]
            offset = index.terms.get((), 0)
            steps = self.known.coefficients((index - offset).by_axes()).values()
            width = math.gcd(16 // buffer.dtype.size, 8, self.known.stand_in(buffer.span), *steps)
            if width > 1 and not self.residues[access.slot]:
                key = is_write, access.slot, access.args[is_write:], index - offset % width
                chunks.setdefault(key, []).append((place, width, offset % width))
        for (is_write, *_), members in chunks.items():
            first, width, _ = members[0]
            lanes = sorted(lane for *_, lane in members)
            if lanes == [*range(width)] if is_write else len(lanes) >= max(width // 2, 2):
                yield from ((place, Bundled(first, width, lane)) for place, _, lane in members)

    def _sure_lanes(self, test: Test) -> int:
        """A bit for each lane that never meets the few negative values of a margin's test."""
        lanes = None if self.has_partial_vectors else self._of(self.flat.terms[test])
        margin = next((n for n in range(self.vector) if nonnegative(test.index + n)), None)
        if lanes is None or margin is None or not lanes.period:
            return 0
        highest = (offset % lanes.period - lanes.period for offset in lanes.offsets)
        return sum(1 << lane for lane, negative in enumerate(highest) if negative < -margin)

    def _spread(self, value: Value) -> Spread:
        if self.vector == 1:
            return Spread.UNIFORM
        if isinstance(value, Reduction):
            return Spread.LANES if value.level is Level.COLUMN else Spread.UNIFORM
        if isinstance(value, Bisect):
            kernel = self.flat.kernel
            is_shared = kernel.varies_with[value].isdisjoint(kernel.columns)
            return Spread.UNIFORM if is_shared else Spread.LANES
        operands = (self.spreads[x] for x in value.args[isinstance(value, Write) :])
        if isinstance(value, Prefix) or any(spread is not Spread.UNIFORM for spread in operands):
            return self._in_chunks(value) if isinstance(value, Load) else Spread.LANES
        if not isinstance(value, Indexed):
            return Spread.UNIFORM
        lanes = self._of(self.flat.terms[value])
        if lanes is None:
            return Spread.LANES
        if isinstance(value, Write) and value.combine:
            adds_floats = value.combine == "sum" and value.dtype is DType.F32
            is_wide = adds_floats and lanes.is_consecutive and self._is_aligned(value, lanes)
            return Spread.PACKED if is_wide else Spread.LANES
        if lanes.is_uniform or (isinstance(value, Test) and lanes.share_a_block_of(0)):
            return Spread.UNIFORM
        if isinstance(value, Load) and not lanes.is_consecutive:
            return self._through_window(value)
        if not lanes.is_consecutive:
            return Spread.LANES
        if isinstance(value, Random):
            aligned = self.vector % 4 == 0 and lanes.starts_at_multiple_of(4)
        else:
            aligned = isinstance(value, Access) and self._is_aligned(value, lanes)
        if not aligned and isinstance(value, Load) and self._in_chunks(value) is Spread.PACKED:
            return Spread.PACKED
        if not aligned and isinstance(value, Access):
            self.unaligned.add(value)
        return Spread.PACKED if aligned else Spread.LANES

    def _in_chunks(self, load: Load) -> Spread:
        """For a load that is not one aligned vector, or whose mask differs between lanes."""
        if self._through_window(load) is Spread.PACKED:
            return Spread.PACKED
        lanes, buffer = self._of(self.flat.terms[load]), self.flat.kernel.buffers[load.slot]
        is_whole = not (self.residues[load.slot] or self.known.stand_in(buffer.span) % self.vector)
        is_wide = self.vector >= 4 and self.vector * buffer.dtype.size in (8, 16)
        if not (self.may_shift and lanes and lanes.is_consecutive and is_whole and is_wide):
            return Spread.LANES
        self.shifted.add(load)
        return Spread.PACKED

    def _through_window(self, load: Load) -> Spread:
        """Finds the load a window, if its lanes lie within a few aligned chunks."""
        lanes, buffer = self._of(self.flat.terms[load]), self.flat.kernel.buffers[load.slot]
        if lanes is None or self.has_partial_vectors or self.residues[load.slot]:
            return Spread.LANES
        reach = max(lanes.offsets) - min(lanes.offsets)
        widest = min(1 << reach.bit_length(), 16 // buffer.dtype.size)
        chunk = math.gcd(widest, lanes.period)
        count, start = self._field(load) or (0, -1)
        if not (
            0 <= start < count and nonnegative(buffer.span - count * self.flat.kernel.extents[2])
        ):
            # Unless whole records hold the chunks, the buffer must end on one.
            chunk = math.gcd(chunk, self.known.stand_in(buffer.span))
        count = len({offset // chunk for offset in lanes.offsets})
        is_narrow = lanes.is_consecutive and chunk < widest  # a shorter vector does better
        saves_none = count >= len(set(lanes.offsets)) > 1
        if is_narrow or saves_none or reach >= _LONGEST_STEP * self.vector:
            return Spread.LANES
        start = min(lanes.offsets) // chunk * chunk
        self.windows[load] = Window(chunk, tuple(offset - start for offset in lanes.offsets))
        return Spread.PACKED

    def _is_aligned(self, access: Access, lanes: _Lanes) -> bool:
        buffers = self.flat.kernel.buffers
        size = buffers[access.slot].dtype.size
        shift = self.residues[access.slot] // size
        if self.anchor:
            gap = self._of((self.flat.index[access] - self.flat.index[self.anchor]).by_axes())
            if gap is None:
                return False
            lanes = gap
            shift -= self.residues[self.anchor.slot] // buffers[self.anchor.slot].dtype.size
        return lanes.starts_at_multiple_of(min(self.vector, 16 // size), shift)

    def is_contiguous(self, access: Access) -> bool:
        """Whether an access steps through memory with the flat column, in any row."""
        columns = self.flat.columns
        moving = {*columns.axes, *columns.counts[:-1]}
        terms = self.known.coefficients(self.flat.terms[access])
        return (
            terms.get(columns.counts[-1:]) == 1
            and not access.args[isinstance(access, Write) :]
            and all(moving.isdisjoint(atom.axes) for atoms in terms for atom in atoms)
        )

    def _of(self, terms: dict[Monomial, Expr]) -> _Lanes | None:
        offsets, period = (0,) * self.vector, 0
        for atoms, factor in self.known.coefficients(terms).items():
            lanes = self._of_product(atoms)
            if lanes is None:
                return None
            offsets = tuple(a + factor * b for a, b in zip(offsets, lanes.offsets, strict=True))
            period = math.gcd(period, factor * lanes.period)
        return _Lanes(offsets, period)

    def _of_product(self, atoms: Monomial) -> _Lanes | None:
        parts = [self._of_atom(atom) for atom in atoms]
        if len(parts) < 2:
            return parts[0] if parts else _Lanes((1,) * self.vector, 0)
        return self.uniform if all(part and part.is_uniform for part in parts) else None

    def _of_atom(self, atom: Atom) -> _Lanes | None:
        if not isinstance(atom, Apply):
            return self.atoms.get(atom, self.uniform)
        left, right = self._of(atom.left.by_axes()), self._of(atom.right.by_axes())
        if left is None or right is None or not right.is_uniform:
            return None
        if atom.op in ("floordiv", "mod") and not right.period:
            return left.divided(atom.op, right.offsets[0])
        return self.uniform if left.is_uniform else None


def needs_wide_indices(kernel: Kernel, sizes: Sizes) -> bool:
    """Whether a position, or a step on the way to one, may not fit in 31 bits."""

    def bound(expr: Expr) -> int:
        return sum(
            abs(size.evaluate(sizes)) * math.prod(map(atom_bound, atoms))
            for atoms, size in expr.by_axes().items()
        )

    def atom_bound(atom: Atom) -> int:
        if isinstance(atom, Apply):
            if atom.op == "floordiv" and not atom.right.axes:
                return bound(atom.left) // max(atom.right.evaluate(sizes), 1) + 1
            return (
                bound(atom.right) if atom.op == "mod" else max(bound(atom.left), bound(atom.right))
            )
        assert isinstance(atom, Axis)
        return max(atom.extent.evaluate(sizes) - 1, 0)

    exprs = list(kernel.extents)
    for value in kernel.body:
        if isinstance(value, Indexed):
            exprs.append(value.index if isinstance(value, Access | Test | Random) else ZERO)
            exprs += [axis.extent for axis in value.index.axes]  # a lookup's may be any size
            exprs += [side for a in value.index.applications() for side in (a.left, a.right)]
    # Threads past the end still compute a position, up to a whole grid's step further on.
    return max(map(bound, exprs)) >= 2**31 - 2**26
