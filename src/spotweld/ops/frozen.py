"""Finds the values that follow from weights alone, and which of them are worth their memory."""

from __future__ import annotations

from collections.abc import Container, Iterable

from spotweld.ir.graph import (
    Call,
    CallKind,
    Constant,
    Donated,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Reindex,
    Result,
    Store,
    Strided,
    Update,
    reachable,
)
from spotweld.ir.plan import symbols_in
from spotweld.ops.library import is_view

_MOST_GROWTH = 1.5  # of the weights' bytes: dequantised or broadcast ones are slower to read
_SMALL = 1 << 20  # bytes
_UNPACKING = frozenset({"bit_and", "shift_left", "shift_right", "floordiv", "remainder"})


def frozen_nodes(graph: Graph, weights: Container[int]) -> set[Node]:
    """Those of fixed size that depend only on constants and on the inputs at these positions."""
    found: set[Node] = set()
    for node in graph.nodes if weights else ():
        if isinstance(node, Input):
            is_steady = node.position in weights
        else:
            is_steady = found.issuperset(node.inputs) and not _has_effects(node)
        if is_steady and not symbols_in(list(vars(node).values())):
            found.add(node)
    return found


def _has_effects(node: Node) -> bool:
    if not isinstance(node, Call):
        return isinstance(node, Update | Donated) or bool(getattr(node, "bindings", ()))
    is_constant = node.kind is CallKind.HOST and (not node.inputs or is_view(node.target))
    return node.ordered or not (is_constant or node.kind in (CallKind.LIBRARY, CallKind.FALLBACK))


def ancestors(roots: Iterable[Node]) -> set[Node]:
    """With the roots themselves."""
    return reachable(roots, lambda node: node.inputs)


def is_worth_keeping(node: Node) -> bool:
    """Of a frozen node. A kernel takes a view or widens a type for nothing."""
    if isinstance(node, Call | Input | Strided) or (isinstance(node, Store) and node.fresh):
        return False
    if isinstance(node, Reindex) and not node.lookups:
        return False
    if isinstance(node, Map) and node.op == "cast" and node.dtype.size > node.inputs[0].dtype.size:
        return False
    if isinstance(node, Result) and node.strides is None:  # weights in a library's own layout
        return node.call.kind is CallKind.LIBRARY
    sources = ancestors([node])
    if node.dtype.is_integer and _is_unpacked(sources):
        return False
    weights = sum(x.likely_bytes for x in sources if isinstance(x, Input))
    return bool(weights) and node.likely_bytes <= _MOST_GROWTH * weights + _SMALL


def _is_unpacked(sources: set[Node]) -> bool:
    """Each field of packed codes is as large as they are, so all together would be larger."""
    is_pointwise = all(isinstance(x, Map | Reindex | Constant | Iota | Input) for x in sources)
    return is_pointwise and any(isinstance(x, Map) and x.op in _UNPACKING for x in sources)
