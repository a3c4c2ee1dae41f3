"""For each operation, the dimensions along which ranks can each do a part of it.

A rule sees whole tensors. It gives each dimension of each tensor operand a label: the dimension of
the results that it becomes, a negative number if it is reduced away, or None if a rank needs all
of it. An operation with no rule needs all of everything.

Rules learn about sizes only through guards, so every rank comes to the same answers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from spotweld.fusion.domains import reduced_dims
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.ops.pointwise import POINTWISE
from spotweld.ir.graph import Shape, leaves
from spotweld.ir.index import Expr, product

Labels = list[int | None]
Arguments = dict[str, Any]
Rule = Callable[[Lowering, Arguments, Shape], list[Labels]]  # the shape is the first result's


def are_equal(c: Lowering, a: Expr, b: Expr) -> bool:
    return not (c.is_negative(a - b) or c.is_negative(b - a))


def _tensors(args: Arguments) -> list[Value]:
    return [x for x in leaves(list(args.values())) if isinstance(x, Value) and x.is_tensor]


def _aligned(shape: Shape, end: int, but: Collection[int] = ()) -> Labels:
    """As in broadcasting, with the last dimension just before `end`."""
    dims = enumerate(shape, start=end - len(shape))
    return [None if size == 1 or dim < 0 or dim in but else dim for dim, size in dims]


def _pointwise(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    return [_aligned(x.shape, len(shape)) for x in _tensors(args)]


def _along_a_dim(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    dim = args["dim"] % max(len(shape), 1)
    return [_aligned(x.shape, len(shape), [dim]) for x in _tensors(args)]


def _batched(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    rank, matrix = len(shape), (len(shape) - 2, len(shape) - 1)
    return [
        _aligned(x.shape, rank - (name == "logsumexp"), matrix)
        for name, x in args.items()
        if isinstance(x, Value) and x.is_tensor
    ]


def _without(rank: int, gone: Collection[int], is_reduced: bool = False) -> Labels:
    kept = iter(range(rank))
    return [
        (-1 - dim if is_reduced else None) if dim in gone else next(kept) for dim in range(rank)
    ]


def _reduction(can_combine: bool) -> Rule:
    def rule(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
        rank = args["arg"].rank
        gone = reduced_dims(args, rank)
        labels = _without(rank, gone, can_combine)
        if len(shape) == rank:
            labels = [labels[dim] if dim in gone else dim for dim in range(rank)]
        return [labels]

    return rule


def _dropping(name: str) -> Rule:
    def rule(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
        rank = args["arg"].rank
        return [_without(rank, {dim % rank for dim in leaves(args[name])})]

    return rule


def _permute(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    dims = [dim % len(shape) for dim in args["dims"]]
    return [[dims.index(dim) for dim in range(len(shape))]]


def _broadcast(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    return [[dim for dim, flag in enumerate(args["is_broadcast_dim"]) if not c.flag(flag, "")]]


def _broadcast_in_dim(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    pairs = zip(args["arg"].shape, args["broadcast_dims"], strict=True)
    return [[None if size == 1 else dim % len(shape) for size, dim in pairs]]


def _reshape(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    """A dimension's parts are those of another if the same count of elements precedes both."""
    own = args["arg"].shape

    def partner(dim: int) -> int | None:
        before = product(own[:dim])
        candidates = (d for d, size in enumerate(shape) if size != 1 and own[dim] != 1)
        return next((d for d in candidates if are_equal(c, product(shape[:d]), before)), None)

    return [list(map(partner, range(len(own))))]


def _of_equal_sizes(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    """A slice, a gather or a scatter can share out what it takes whole and does not index."""
    tensors, rank = [x for x in _tensors(args) if x.shape], len(shape)
    changed = [
        d for d in range(rank) if not all(are_equal(c, x.shape[d], shape[d]) for x in tensors)
    ]
    changed += [args["dim"] % rank] if "dim" in args else []
    return [_aligned(x.shape, rank, changed) for x in _tensors(args)]


def _pad(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    widths = enumerate(c.integers(args["pad_widths"], "pad_widths"))
    padded = [len(shape) - 1 - at // 2 for at, width in widths if width != 0]
    return [_aligned(x.shape, len(shape), padded) for x in _tensors(args)]


def _index_select(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    dim = args["dim"] % len(shape)
    picks: Labels = [None if size == 1 else dim for size in args["index"].shape]
    return [_aligned(args["arg"].shape, len(shape), [dim]), picks]


def _embedding(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    last = len(shape) - 1
    table: Labels = [None, last if args["max_norm"] is None else None]
    return [list(range(last)), table, *([] for _ in _tensors(args)[2:])]


def _matmul(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    a, b = args["arg1"].shape, args["arg2"].shape
    batch = len(shape) - (len(a) > 1) - (len(b) > 1)
    rows: Labels = [batch] * (len(a) > 1)
    columns: Labels = [len(shape) - 1] * (len(b) > 1)
    return [[*_aligned(a[:-2], batch), *rows, -1], [*_aligned(b[:-2], batch), -1, *columns]]


def _linear(c: Lowering, args: Arguments, shape: Shape) -> list[Labels]:
    features: Labels = [len(shape) - 1] * (args["arg2"].rank - 1)
    bias = [] if args["bias"] is None else [features]
    return [[*range(args["arg1"].rank - 1), -1], [*features, -1], *bias]


RULES: dict[str, Rule] = {
    **dict.fromkeys(POINTWISE, _pointwise),
    **dict.fromkeys(
        ["cast", "clamp", "expand", "segment_set", "set", "stride_order", "where"], _pointwise
    ),
    **dict.fromkeys(
        ["argsort", "cat", "cummax", "cummin", "cumprod", "cumsum", "take_along_axis", "topk"],
        _along_a_dim,
    ),
    **dict.fromkeys(["max", "min", "prod", "sum"], _reduction(can_combine=True)),
    **dict.fromkeys(["var", "var_mean", "welford"], _reduction(can_combine=False)),
    **dict.fromkeys(["gather", "scatter", "slice"], _of_equal_sizes),
    **dict.fromkeys(["sdpfa_bwd", "sdpfa_fwd", "triu"], _batched),
    "broadcast": _broadcast,
    "broadcast_in_dim": _broadcast_in_dim,
    "embedding_fwd": _embedding,
    "index_select": _index_select,
    "linear": _linear,
    "matmul": _matmul,
    "pad": _pad,
    "permute": _permute,
    "reshape": _reshape,
    "select": _dropping("dim"),
    "squeeze": _dropping("dims"),
}


def is_pointwise(name: str) -> bool:
    return RULES.get(name) is _pointwise and name != "expand"
