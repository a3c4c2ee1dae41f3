"""Finds the GEMMs that are added to another, and so can share its accumulator.

A low-rank update (LoRA) is one, and so are the gradients of layers that read the same input.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from spotweld.ir.graph import Call, Constant, Map, Node, dense_strides, positions, reachable
from spotweld.ir.index import dot, recombine
from spotweld.ir.structured import Dot, Structured
from spotweld.ops import hopper_gemm, operands
from spotweld.ops.context import Context

_MOST_SUMMANDS = 7  # whose tensor maps, for a pair of GEMMs, still fit a launch's parameters
_MOST_RANK = 256
_SCALES = 2.0**-20, 2.0**20  # between which the order of scaling and adding does not matter


@dataclass(frozen=True)
class Summand:
    dot: Dot
    scale: float
    into: Node  # the GEMM whose accumulator it shares
    waits_for: set[Node]  # the narrow GEMMs that its operands come from


def summands_of(c: Context, first: Node, start: Node) -> dict[Node, Summand]:
    """By the addition that takes each in. At most one has a scale.

    `start` is the first GEMM of the kernel.
    """
    found: dict[Node, Summand] = {}
    if not (isinstance(first, Dot) and first.alpha == 1):
        return found
    total: Node = first
    while (user := c.sole_user(total)) and user not in c.claimed and len(found) < _MOST_SUMMANDS:
        if isinstance(user, Map) and user.op == "add" and len(set(user.inputs)) == 2:
            own = _summand(c, first, start, user.inputs[user.inputs[0] is total])
            if own and (own.scale == 1 or all(x.scale == 1 for x in found.values())):
                found[user] = own
        elif not _is_reshape(user):
            break
        total = user
    return found


def _summand(c: Context, first: Dot, start: Node, term: Node, scale: float = 1) -> Summand | None:
    if term in c.claimed or not c.sole_user(term):
        return None
    if _is_reshape(term):
        return _summand(c, first, start, term.inputs[0], scale)
    if isinstance(term, Map) and term.op == "mul":
        x, factor = sorted(term.inputs, key=lambda x: isinstance(x, Constant))
        if isinstance(factor, Constant):
            return _summand(c, first, start, x, scale * factor.value)
    if not (isinstance(term, Dot) and (term.shape, term.dtype) == (first.shape, first.dtype)):
        return None
    scale *= term.alpha
    if term.added or not (_SCALES[0] <= abs(scale) <= _SCALES[1] and hopper_gemm.accepts(c, term)):
        return None
    # Waiting for any larger work would keep the first GEMM's operands alive throughout.
    is_later = partial(_is_later, c, start)
    needed = reachable(term.inputs, lambda x: x.inputs if is_later(x) else ())
    calls = set[Node](x for x in needed if isinstance(x, Call | Structured) and is_later(x))
    are_narrow = all(
        isinstance(x, Dot) and x.shape[-1].hint <= _MOST_RANK and x.shape != first.shape
        for x in calls
    )
    return Summand(term, scale, first, calls) if are_narrow else None


def _is_later(c: Context, start: Node, node: Node) -> bool:
    return c.order[node] >= c.order[start]


def _is_reshape(node: Any) -> bool:
    if not operands.is_view(node) or node.numel != node.inputs[0].numel:
        return False
    place = recombine(dot(node.index, dense_strides(node.inputs[0].shape)))
    return place == dot(positions(node.shape), dense_strides(node.shape))
