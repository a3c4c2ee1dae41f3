"""A Kernel that is one large GEMM, or two that share their left operand, and an epilogue."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from spotweld.ir.index import Axis, Expr, as_expr, recombine
from spotweld.ir.kernel import Kernel, Level, Load, Value, stride_along

LANES = 8  # the columns that an epilogue takes at once
ROW_RUN, COLUMN_RUN = 128, 64  # the rows or the columns that a Partial reduces


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GroupEnd(Value):
    """In a grouped GEMM, each batch covers `axis` from the last batch's `args[0]` up to its own.

    The sums are zero for rows that no batch covers.
    """

    axis: Axis


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Partial(Value):
    """The "sum", "max" or "min" of `args[0]` over a run of columns, or else of rows.

    One over columns may be read at each of them. One over rows can only be written.
    """

    op: str
    is_by_row: bool


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SharedSum(Value):
    """`scale * args[0] + args[1] + ...` in one accumulator. Each is a sum along its own k."""

    scale: float


@dataclass(frozen=True)
class Segment:
    """The GEMMs along one k. They share `left`, and go into the sums at these places."""

    k: Axis
    left: Load
    rights: dict[int, Load]
    scale: float = 1  # of those sums, once it is done


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmKernel(Kernel):
    """Its axes are (batch,), (m, n) and (k,). Each sum is of the product of two plain Loads.

    Each GEMM that a SharedSum adds has a further k, which its Reduction alone runs along. Without
    one, a GroupEnd or a Partial, it means what any Kernel with its body does.
    """

    is_fast_accum: bool = False  # float8 sums may stay in the tensor cores' narrower accumulators

    @cached_property
    def sums(self) -> list[Value]:
        shared = {term: x for x in self.body if isinstance(x, SharedSum) for term in x.args}
        return list(dict.fromkeys(shared.get(x, x) for x in self.reductions(Level.ROW)))

    @cached_property
    def segments(self) -> list[Segment]:
        """In the order in which they are summed, which is that of their axes backwards."""
        found: dict[Axis, Segment] = {}
        for at, total in enumerate(self.sums):
            for n, term in enumerate(total.args if isinstance(total, SharedSum) else [total]):
                left, right = (x.args[0] if x.args else x for x in term.args[0].args)  # past casts
                assert isinstance(left, Load) and isinstance(right, Load)
                (k,) = left.index.axes.intersection(self.columns)
                scale = total.scale if isinstance(total, SharedSum) and n == 0 else 1
                found.setdefault(k, Segment(k, left, {}, scale)).rights[at] = right
        return [found[k] for k in reversed(self.columns)]

    @cached_property
    def group_end(self) -> GroupEnd | None:
        return next((value for value in self.body if isinstance(value, GroupEnd)), None)

    @cached_property
    def partials(self) -> list[Partial]:
        return [value for value in self.body if isinstance(value, Partial)]


def vector_start(index: Expr, n: Axis) -> Expr | None:
    """The index of each vector of columns, if the elements of each are neighbours in memory."""
    vector, lane = Axis((n.extent + LANES - 1) // LANES), Axis(as_expr(LANES))
    split = recombine(index).substitute({n: vector.expr * LANES + lane.expr})
    return split - lane.expr if stride_along(split, lane) == 1 else None
