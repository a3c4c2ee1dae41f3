"""The indices that a call can check before it changes any state, such as positions in a cache."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from spotweld.aot.records import without_folders
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Concat,
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Reduce,
    Reindex,
    Scan,
    Scatter,
    Store,
    Strided,
    positions,
)
from spotweld.ir.index import ONE, Expr, Symbol, as_expr, nonnegative
from spotweld.ir.plan import symbols_in
from spotweld.ir.terms import Term, where

# What is cheap to compute twice, unlike a GEMM or attention.
_CHEAP = Input, Constant, Iota, Map, Reindex, Concat, Reduce, Scan, Scatter, Store, Strided


@dataclass(frozen=True)
class IndexCheck:
    size: Expr
    wraps: bool
    text: str


def index_checks(
    graph: Graph, names: Mapping[int, str], unknown: Set[Symbol]
) -> tuple[Graph, list[IndexCheck]]:
    """A graph of the same inputs that gives each check's least and greatest index, in one vector.

    `names` are those of some inputs, by position. Only the call itself finds the `unknown` sizes.
    """
    builder, new = GraphBuilder(), dict[Node, Node]()
    checks: dict[tuple[Node, Expr, bool], IndexCheck] = {}
    for node in graph.nodes:
        builder.origin = node.origin
        if unknown and not unknown.isdisjoint(_symbols_of(node)):
            continue
        inputs, lookups = [new.get(x) for x in node.inputs], getattr(node, "lookups", ())
        for at, lookup in enumerate(lookups, len(inputs) - len(lookups)):
            if (picks := inputs[at]) is None:
                continue
            size = lookup.axis.extent
            if not getattr(node, "mask", ()):  # where it hides an index, that may be anything
                check = IndexCheck(size, lookup.wraps, _title(node, names))
                checks.setdefault((_distinct(builder, picks), size, lookup.wraps), check)
            # This graph must not fail where a later index depends on a bad one.
            inputs[at] = _made_valid(builder, picks, size, lookup.wraps)
        if isinstance(node, _CHEAP) and None not in inputs:
            new[node] = builder.rebuild(node, tuple(filter(None, inputs)))
    ends = [
        builder.reshape(builder.reduce(op, picks, range(len(picks.shape))), (ONE,))
        for picks, _, _ in checks
        for op in ("min", "max")
    ]
    outputs = []
    if ends:
        vector = builder.concat(ends, 0, (as_expr(len(ends)),))
        outputs.append(builder.derive(Store, vector, inputs=(vector,), strides=(ONE,), fresh=True))
    whole = builder.finish(outputs, graph.arity)
    return replace(whole, names={}), list(checks.values())


def _symbols_of(node: Node) -> set[Symbol]:
    return symbols_in([*vars(node).values(), *(x.shape for x in node.inputs)])


def _distinct(builder: GraphBuilder, picks: Node) -> Node:
    """As int64, and without the dimensions along which it is only broadcast."""
    if isinstance(picks, Reindex) and not picks.lookups:
        moving = {axis for entry in (*picks.index, *picks.mask) for axis in entry.axes}
        pairs = zip(picks.shape, positions(picks.shape), strict=True)
        shape = tuple(ONE if at.atom not in moving and nonnegative(n - 1) else n for n, at in pairs)
        picks = builder.reindex(picks, shape, positions(shape))
    return builder.cast(picks, DType.I64)


def _made_valid(builder: GraphBuilder, picks: Node, size: Expr, wraps: bool) -> Node:
    index = Term(builder, builder.cast(picks, DType.I64))
    end = Term(builder, builder.iota(size, picks.device, picks.shape))
    zero = Term(builder, builder.full_like(index.node, 0))
    low = zero - end if wraps else zero
    return where(index < end, where(index >= low, index, zero), zero).node


def _title(node: Node, names: Mapping[int, str]) -> str:
    source = node
    while isinstance(source, Reindex | Scatter):
        source = source.inputs[0]
    name = names.get(source.position) if isinstance(source, Input) else None
    line = without_folders(node.origin.line)
    return node.origin.op + (f" on '{name}'" if name else "") + (f" at {line}" if line else "")
