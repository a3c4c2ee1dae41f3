"""Kernel: what one launch computes, before a target decides how.

The body is SSA over scalars, at one point of a domain of `batch` x `rows` x `columns` axes.
Reductions say which axes they span. Loops, vectors and threads are the schedulers' business.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Origin
from spotweld.ir.index import ZERO, Axis, DataAxis, Expr, Symbol, product


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Value:
    dtype: DType  # never a narrow float: those live in float32
    args: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Literal(Value):
    value: float


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Argument(Value):
    """A Python number passed at launch."""

    slot: int


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Op(Value):
    """A primitive. `narrow` is the float type that a cast rounds to, or a bitcast goes through."""

    op: str
    narrow: DType | None = None


class Fault(Enum):
    INDEX = 1
    DIVISION = 2
    PROBABILITY = 3


# What these operations ask of their data. Their kernels report a breach as one of the faults.
NEEDS = {
    "bincount": "values that are not negative",
    "histc": "a finite range",
    "repeat_interleave": "repeats that are not negative, and that add up to `output_size`",
    **dict.fromkeys(
        ("_embedding_bag", "_embedding_bag_forward_only"),
        "indices inside its table, and offsets that rise from zero to at most their number",
    ),
    "multinomial": "weights that are finite and not negative, with a sum above zero",
}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Guard(Value):
    """`args[0]`, or a fault unless `args[1]` holds."""

    fault: Fault


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Bind(Value):
    """Makes `args[0]` available to index expressions as `axis`."""

    axis: DataAxis


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Indexed(Value):
    """A value with an index expression. The `Bind`s that it needs come last in `args`."""

    index: Expr


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Index(Indexed):
    """The expression, as an int64 unless a target narrows it."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Test(Indexed):
    """Whether the expression is >= 0."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Random(Indexed):
    """32 bits of the Philox stream that `args[0]` seeds."""


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Access(Indexed):
    """Touches an element of `Kernel.buffers[slot]`."""

    slot: int


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Load(Access):
    """If `masked`, gives zero and reads nothing unless `args[0]` holds."""

    masked: bool = False


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Bisect(Load):
    """Where a binary search puts `args[0]` among the `args[1]` elements from its index on.

    The index has a data axis over them, which is bound to zero. It tells passes what may be read.
    """

    right: bool


class Level(Enum):
    """How often something happens."""

    ELEMENT = "element"
    ROW = "row"  # once for all columns
    COLUMN = "column"  # once for all rows of a batch
    SEGMENT = "segment"  # once for each run of `Kernel.segment` columns


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Write(Access):
    """Stores `args[0]`. With `combine` or a data axis, points may meet at one element."""

    level: Level = Level.ELEMENT
    combine: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Reduction(Value):
    """Reduces `args[0]` to one result per `level`. Argmax and argmin report `args[1]`."""

    op: str
    level: Level
    vector: int = 0  # as in a Graph's Reduce
    place: Expr = ZERO  # with a vector above one, the position among the reduced elements


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Prefix(Value):
    """An inclusive scan of `args[0]` along the columns."""

    op: str


@dataclass(frozen=True)
class Slot:
    """A buffer that a kernel takes."""

    dtype: DType
    span: Expr  # elements from the first to past the last


@dataclass(frozen=True, eq=False)
class Kernel:
    batch: tuple[Axis, ...]  # each of the three lists its axes from slowest to fastest
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    body: tuple[Value, ...]  # arguments before their users
    buffers: tuple[Slot, ...]
    arguments: tuple[DType, ...] = ()
    segment: int = 0  # the extent of the last column axis, if reductions span just that
    origins: tuple[Origin, ...] = ()

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.batch + self.rows + self.columns

    @cached_property
    def extents(self) -> tuple[Expr, Expr, Expr]:
        """How many batches, rows and columns there are."""
        batch, rows, columns = (
            product(axis.extent for axis in part) for part in (self.batch, self.rows, self.columns)
        )
        return batch, rows, columns

    @cached_property
    def writes(self) -> list[Write]:
        return [value for value in self.body if isinstance(value, Write)]

    @cached_property
    def accesses(self) -> list[Access]:
        return [value for value in self.body if isinstance(value, Access)]

    @cached_property
    def overwritten(self) -> frozenset[int]:
        """The slots that are both read and written."""
        read = {value.slot for value in self.body if isinstance(value, Load)}
        return frozenset(write.slot for write in self.writes) & read

    def reductions(self, level: Level) -> list[Reduction]:
        return [v for v in self.body if isinstance(v, Reduction) and v.level is level]

    def count(self, level: Level) -> Expr:
        """How many elements a reduction at this level takes in."""
        spanned = {Level.ROW: self.columns, Level.COLUMN: self.rows}
        return product(axis.extent for axis in spanned.get(level, self.columns[-1:]))

    @cached_property
    def schedule(self) -> str:
        """Which scheduler takes this kernel: "row", "column" or "tile"."""
        if self.reductions(Level.ROW) or any(isinstance(v, Prefix) for v in self.body):
            return "row"
        return "column" if self.reductions(Level.COLUMN) else "tile"

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        exprs = [axis.extent for axis in self.axes] + [slot.span for slot in self.buffers]
        exprs += [value.index for value in self.body if isinstance(value, Indexed)]
        return tuple(sorted({s for expr in exprs for s in expr.symbols}, key=lambda s: s.serial))

    @cached_property
    def varies_with(self) -> dict[Value, frozenset[Axis]]:
        """The domain's axes on which each value depends."""
        domain, columns = frozenset(self.axes), frozenset(self.columns)
        result_axes = {
            Level.ELEMENT: domain,
            Level.ROW: domain - columns,
            Level.COLUMN: domain - frozenset(self.rows),
            Level.SEGMENT: domain - frozenset(self.columns[-1:]),
        }
        found: dict[Value, frozenset[Axis]] = {}
        for value in self.body:
            if isinstance(value, Reduction | Write):
                found[value] = result_axes[value.level]
            elif isinstance(value, Prefix):
                found[value] = domain
            else:
                own = value.index.axes & domain if isinstance(value, Indexed) else frozenset()
                found[value] = own.union(*(found[arg] for arg in value.args))
        return found

    @cached_property
    def phases(self) -> dict[Value, int]:
        """How many passes over a row must be complete before each value can be had."""
        found: dict[Value, int] = {}
        for value in self.body:
            waits = isinstance(value, Prefix) or (
                isinstance(value, Reduction) and value.level is Level.ROW
            )
            found[value] = max((found[arg] for arg in value.args), default=0) + waits
        # A later pass may read a buffer again, so overwriting it comes last.
        passes = [found[w] for w in self.writes if w.level is not Level.ROW]
        passes += [found[r] - 1 for r in self.reductions(Level.ROW)]
        for write in self.writes:
            if write.slot in self.overwritten:
                found[write] = max(found[write], *passes)
        return found

    def needed(self, roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
        """The roots and all that they depend on, in order, stopping at what is `known`."""
        wanted = set(roots)
        for value in reversed(self.body):
            if value in wanted and value not in known:
                wanted.update(value.args)
        return [value for value in self.body if value in wanted and value not in known]

    def only(self, writes: Iterable[Write]) -> Kernel:
        """The part of this kernel that makes these writes."""
        return replace(self, body=tuple(self.needed(writes)))

    def rewritten(self, rule: Callable[[Value], Value]) -> Kernel:
        """Apply `rule` to each value, after its arguments. It may return a new expression."""
        new: dict[Value, Value] = {}
        body: dict[Value, None] = {}

        def append(value: Value) -> None:
            if value not in body:
                for arg in value.args:
                    append(arg)
                body[value] = None

        for value in self.body:
            args = tuple(new[arg] for arg in value.args)
            new[value] = rule(value if args == value.args else replace(value, args=args))
            append(new[value])
        return replace(self, body=tuple(body))

    def footprint(self, access: Access) -> int:
        """Roughly how many distinct bytes an access touches."""
        slot = self.buffers[access.slot]
        points = product(axis.extent for axis in self.varies_with[access]).hint
        return min(points, slot.span.hint) * slot.dtype.size


def stride_along(index: Expr, axis: Axis) -> Expr | None:
    """How far an index moves with each step of an axis, if that is the same everywhere."""
    return index.strides().get(axis) if axis in index.axes else ZERO


def at_points(
    kernel: Kernel,
    points: Sequence[dict[Axis, Expr]],
    join: Callable[[Reduction, list[Value]], list[Value]] | None = None,
) -> tuple[Value, ...]:
    """A body that does the work of several points, and only once what they share.

    If they differ along a reduced axis, `join` gives the values that take in all of their terms.
    """
    copies: dict[Value, list[Value]] = {}
    body: dict[tuple[Value, tuple[Value, ...], Expr | None], Value] = {}
    for value in kernel.body:
        copies[value] = []
        if join and isinstance(value, Reduction):
            joined = join(value, copies[value.args[0]])
            body |= {(x, (), None): x for x in joined}
            copies[value] = joined[-1:] * len(points)
            continue
        for n, point in enumerate(points):
            args = tuple(copies[arg][n] for arg in value.args)
            copy, index = replace(value, args=args), None
            if isinstance(copy, Bind):  # each copy of a lookup finds a position of its own
                copy = replace(copy, axis=DataAxis(copy.axis.extent))
            elif isinstance(copy, Indexed):
                pairs = zip(value.args, args, strict=True)
                found: dict[Axis, Expr] = {
                    x.axis: y.axis.expr
                    for x, y in pairs
                    if isinstance(x, Bind) and isinstance(y, Bind)
                }
                index = copy.index.substitute(point | found)
                copy = replace(copy, index=index)
            copies[value].append(body.setdefault((value, args, index), copy))
    return tuple(body.values())
