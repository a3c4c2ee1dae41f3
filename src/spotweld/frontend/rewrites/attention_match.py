"""Finds written-out attention in Dynamo's graph: `softmax(f(q @ k.T)) @ v`, with a pointwise `f`.

It works before autograd, so that whatever replaces the steps brings its own gradient.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx

from spotweld.frontend import nodes
from spotweld.frontend.rewrites import calls
from spotweld.frontend.rewrites.calls import name_of
from spotweld.frontend.rewrites.splicing import arguments, traced
from spotweld.ir.graph import reachable
from spotweld.torch_shim import graphs


class Operand(NamedTuple):
    node: fx.Node
    order: list[int]  # the permutation that makes it (..., length, width)

    @property
    def example(self) -> Tensor:
        return traced(self.node).permute(self.order)


@dataclass
class Match:
    """`softmax(function(scale * query @ key.T)) @ value`, where the masks allow."""

    steps: list[fx.Node]  # all that it replaces, in order
    query: Operand
    key: Operand
    value: Operand
    order: list[int]  # the permutation that gives the user's result
    scale: float = 1.0
    function: list[fx.Node] = field(default_factory=list)
    # Steps that the rest accounts for, each with the step whose value it passes on.
    skipped: dict[fx.Node, fx.Node] = field(default_factory=dict)
    masks: list[tuple[fx.Node, bool]] = field(default_factory=list)  # and the value that keeps
    dropout: float = 0.0
    sinks: fx.Node | None = None  # a further column of scores, which has no value

    @property
    def scores(self) -> Tensor:
        return traced(self.steps[0])

    @property
    def result(self) -> Tensor:
        return traced(self.steps[-1])

    @property
    def outside(self) -> list[fx.Node]:
        """What the steps read besides each other."""
        read = (x for step in self.steps for x in step.all_input_nodes)
        return [x for x in dict.fromkeys(read) if x not in self.steps]


def match_at(last: fx.Node) -> Match | None:
    match = None if graphs.is_erased(last) else _match(last)
    return match if match and _is_sound(match) else None


def _gemm(node: Any) -> tuple[Operand, Operand, list[int]] | None:
    """As `a @ b.T`: the two operands, and the permutation that gives the node's own result."""
    if name_of(node) == "matmul" and len(node.args) == 2 and not node.kwargs:
        ranks = [traced(x).dim() for x in node.args]
        own = list(range(ranks[0]))
        if ranks[0] != ranks[1] or ranks[0] < 2:
            return None
        return Operand(node.args[0], own), Operand(node.args[1], [*own[:-2], *own[:-3:-1]]), own
    if name_of(node) != "einsum" or len(node.args) != 3 or not isinstance(node.args[0], str):
        return None
    rank, formula = traced(node).dim(), node.args[0].replace(" ", "")
    if "->" not in formula:
        return None
    terms = formula.replace("->", ",").split(",")
    a, b, out = (x.replace("...", "0123"[: max(rank + 3 - len(x), 0)]) for x in terms)
    summed, rows, columns = (set(x) - set(y) for x, y in ((a, out), (a, b), (b, a)))
    if any(len(set(x)) != rank or len(x) != rank for x in (a, b, out)):
        return None
    if any(len(x) != 1 for x in (summed, rows, columns)) or not summed <= set(b):
        return None
    batch = [x for x in (a if a[-1] in summed and a[-2] in rows else out) if x in a and x in b]
    batch = [x for x in batch if x not in summed]
    left, right = ([*batch, *own, *summed] for own in (rows, columns))
    result = [*batch, *rows, *columns]
    operands = (Operand(x, [own.index(c) for c in order]) for x, own, order in
                ((node.args[1], a, left), (node.args[2], b, right)))  # fmt: skip
    return next(operands), next(operands), [result.index(c) for c in out]


def _is_natural(order: list[int]) -> bool:
    return order == sorted(order)


def _match(last: fx.Node) -> Match | None:
    if not (second := _gemm(last)) or not _is_natural(second[0].order):
        return None
    tail, node, dropout, is_sliced = [last], second[0].node, 0.0, False
    while (name := name_of(node)) != "softmax":
        if name == "dropout" and not dropout:
            named = arguments(node, "input", "p", "training")
            dropout = named.get("p", 0.5) if named.get("training", named.get("train", True)) else 0
        elif name == "getitem" and not is_sliced and _drops_last_column(node):
            is_sliced = True
        elif name != "to":
            return None
        if not node.args:
            return None
        tail.append(node)
        node = node.args[0]
    if not node.args or not _is_last_dim(node, "input", "dim"):
        return None
    tail.append(node)
    top, sinks = node.args[0], None
    if is_sliced:
        if not (joined := _with_sinks(top, tail)):
            return None
        top, sinks = joined
    region = _from_scores(top)
    first = region and _gemm(region[0])
    if not first or not _is_natural(first[2]):
        return None
    _lend_type(region, first[0].node)
    transposed = second[1]
    value = Operand(transposed.node, [*transposed.order[:-2], *transposed.order[:-3:-1]])
    steps = sorted([*region, *tail])
    match = Match(steps, first[0], first[1], value, second[2], dropout=dropout, sinks=sinks)
    _sort_steps(match, region)
    return match


def _lend_type(region: list[fx.Node], query: fx.Node) -> None:
    """`scores.new_ones(...)` reads only a type and a device, which the queries have too."""
    for step in region:
        is_alike = (traced(step).dtype, traced(step).device) == (
            traced(query).dtype,
            traced(query).device,
        )
        for user in list(step.users) if is_alike else ():
            if user.op == "call_method" and user.target in ("new_ones", "new_zeros", "new_full"):
                user.replace_input_with(step, query)


def _is_last_dim(node: fx.Node, *names: str) -> bool:
    rank = traced(node.all_input_nodes[0]).dim()
    return arguments(node, *names).get("dim") in (-1, rank - 1)


def _drops_last_column(node: fx.Node) -> bool:
    *others, last = node.args[1] if isinstance(node.args[1], tuple) else (None, None)
    is_whole = others == [Ellipsis] or others == [slice(None)] * (traced(node).dim() - 1)
    return is_whole and last in (slice(None, -1), slice(0, -1))


def _with_sinks(node: fx.Node, steps: list[fx.Node]) -> tuple[fx.Node, fx.Node] | None:
    """The scores and the sinks of `cat((scores, sinks), -1)`, perhaps less its maximum."""
    while name_of(node) == "to" and node.args:
        steps.append(node)
        node = node.args[0]
    if name_of(node) == "sub" and len(node.args) == 2 and not node.kwargs:
        whole, top = node.args
        steps.append(node)
        while isinstance(top, fx.Node) and top.args[1:] in ((0,), ("values",)):
            steps.append(top)  # picks the values of `max`
            top = top.args[0]
        if not isinstance(top, fx.Node) or top.args[:1] != (whole,) or not calls.owner_of(top):
            return None
        is_kept = arguments(top, "input", "dim", "keepdim").get("keepdim") is True
        if calls.out_of_place(top) not in ("max", "amax") or not is_kept:
            return None
        if not _is_last_dim(top, "input", "dim"):
            return None
        steps += [top, *(x for x in top.users if not x.users)]
        node = whole
    if name_of(node) != "cat" or not node.args or not _is_last_dim(node, "tensors", "dim"):
        return None
    steps.append(node)
    parts = node.args[0]
    return (
        tuple(parts) if len(parts) == 2 and nodes.equal(traced(parts[1]).shape[-1:], [1]) else None
    )


def _from_scores(top: Any) -> list[fx.Node]:
    """The pointwise steps that lead from a GEMM to this node, after that GEMM."""

    def sources(node: fx.Node) -> list[fx.Node]:
        inputs = node.args[:1] if name_of(node) == "to" else node.all_input_nodes
        if name_of(node) != "to" and not calls.is_pointwise(node):
            return []
        return [x for x in inputs if name_of(x) and nodes.equal(traced(x).shape, traced(top).shape)]

    above = sorted(reachable([top], sources)) if name_of(top) else []
    region = [x for x in above if _gemm(x)][:1]
    for node in above:
        if any(x in region for x in sources(node)):
            region.append(node)
    return region if region and region[-1] is top else []


def _sort_steps(match: Match, region: list[fx.Node]) -> None:
    """Casts do nothing, a last mask hides, and a first factor is the scale. The rest is `f`."""
    skipped = match.skipped
    skipped |= {x: x.args[0] for x in region if name_of(x) == "to"}
    node = region[-1]
    while node is not region[0] and len(node.users) <= 1 + (node is region[-1]):
        if hiding := _hiding(node, region):
            skipped[node] = hiding[0]
            match.masks.append(hiding[1:])
        if not (source := skipped.get(node) or (_scaling(node) or [None])[0]):
            break
        node = source
    node = region[0]
    while len(node.users) == 1 and (user := next(iter(node.users))) in region:
        if scaling := _scaling(user):
            skipped[user] = node
            match.scale *= scaling[1]
        if skipped.get(user) is not node:
            break
        node = user
    match.function = [x for x in region[1:] if x not in skipped]


def _scaling(node: fx.Node) -> tuple[fx.Node, float] | None:
    if (name := name_of(node)) not in ("mul", "div") or node.kwargs or len(node.args) != 2:
        return None
    scores, factor = node.args if name == "div" or name_of(node.args[0]) else node.args[::-1]
    if type(factor) not in (int, float) or not 0 < factor < math.inf:
        return None
    return scores, factor if name == "mul" else 1 / factor


def _hiding(node: fx.Node, region: list[fx.Node]) -> tuple[fx.Node, fx.Node, bool] | None:
    """The scores, the mask and its value that keeps them, if the rest become minus infinity."""
    if (
        node.kwargs
        or len(node.args) != 3
        or (name := name_of(node)) not in ("masked_fill", "where")
    ):
        return None
    scores, mask, fill = node.args
    keeps = name == "where"
    if keeps and node.op == "call_function":
        mask, scores, fill = node.args
        if type(scores) is float:
            scores, fill, keeps = fill, scores, False
    is_hiding = type(fill) is float and fill == -math.inf and scores in region
    return (scores, mask, keeps) if is_hiding and mask not in region else None


def _is_sound(match: Match) -> bool:
    steps, scores = match.steps, match.scores
    if any(user not in steps for step in steps[:-1] for user in step.users):
        return False
    changing = [step for step in steps if calls.writes(step)]
    if changing and any(len(step.users) > 1 for step in steps[:-1]):
        return False
    if any(step.args[0] not in steps for step in changing):
        return False
    operands = match.query, match.key, match.value
    if any(x.node in steps for x in operands) or match.sinks in steps:
        return False
    tensors = [x for x in map(traced, match.outside) if isinstance(x, Tensor)]
    if not all(
        graphs.is_ordinary(x) and not x.is_nested and x.device == scores.device for x in tensors
    ):
        return False
    if not 2 <= scores.dim() <= 4 or not scores.is_floating_point():
        return False
    for step in (x for x in map(traced, steps) if isinstance(x, Tensor)):
        is_as_wide = step.dtype == scores.dtype or step.element_size() > scores.element_size()
        if step.device != scores.device or (step.is_floating_point() and not is_as_wide):
            return False
    casts = (traced(x) for step in steps if name_of(step) == "to" for x in (step, step.args[0]))
    if not all(x.is_floating_point() for x in casts) or match.result.dtype != scores.dtype:
        return False
    if not isinstance(match.dropout, int | float) or not 0 <= match.dropout < 1:
        return False
    return calls.is_undisturbed(match.outside, steps[0], steps[-1])
