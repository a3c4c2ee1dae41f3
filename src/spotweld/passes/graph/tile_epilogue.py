"""Moves pointwise work on attention's results, and a change of their layout, into its kernel."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    Call,
    CallKind,
    Graph,
    Map,
    Node,
    Scatter,
    Shape,
    Store,
    Update,
    at,
    dense_strides,
    positions,
    reachable,
)
from spotweld.ir.index import ZERO
from spotweld.ir.structured import Placed
from spotweld.ir.tiled import Part, Tiled
from spotweld.ops import operands
from spotweld.ops.context import Context

Order = tuple[int, ...]  # of a result's dimensions, slowest first
_ORDERS = [(*order, 3) for order in itertools.permutations(range(3))]
_KEPT_APART = ("random", "probability")  # a draw, and a check with an error of its own


@dataclass(frozen=True)
class _Epilogue:
    part: Part
    # Each step, with the order in which its value is a plain reshape of the result's dimensions.
    steps: list[tuple[Node, Order]]
    strides: Shape


def absorb_tile_epilogues(c: Context) -> Graph:
    for node in c.each(Tiled) if c.wants("epilogues", True) else ():
        parts = (x for x in c.users[node] if isinstance(x, Part) and x.shape[3:] != (1,))
        lines = (x for x in parts if not isinstance(node.results[x.position], Scatter))
        if found := list(filter(None, map(partial(_match, c), lines))):
            c.plan(node, partial(_with_epilogues, c, node, found))
            for position, epilogue in enumerate(found, len(node.layouts)):
                c.note("attention epilogue", node)
                c.plan(epilogue.steps[-1][0], partial(_from_kernel, c, epilogue, position))
    return c.finish()


def _reshaped(builder: GraphBuilder, x: Node, order: Order, shape: Shape) -> Node:
    return builder.reshape(builder.permute(x, order), shape)


def _pulled_back(builder: GraphBuilder, x: Node, order: Order, shape: Shape) -> Node:
    permuted = builder.reshape(x, tuple(shape[dim] for dim in order))
    return builder.permute(permuted, [order.index(dim) for dim in range(4)])


def _match(c: Context, part: Part) -> _Epilogue | None:
    if any(isinstance(x, Placed) for x in c.users[part]):
        return None  # that would read just one of the two results, and both would be written
    scratch, steps = GraphBuilder(), list[tuple[Node, Order]]()
    node: Node = part
    view, order = node, _ORDERS[0]  # the views so far, of the part itself
    while node is part or len(c.users[node]) == 1:
        users: list[Any] = [x for x in c.users[node] if isinstance(x, Map) or operands.is_view(x)]
        if len(users) != 1 or users[0] in c.planned or users[0] in c.claimed:
            break
        (user,) = users
        if isinstance(user, Map):
            others = [x for x in user.inputs if x is not node]
            pulled = (_pulled_back(scratch, x, order, part.shape) for x in others)
            if user.op in _KEPT_APART or not all(_is_at_hand(c, part, x) for x in pulled):
                break
        else:
            view = scratch.reindex(view, user.shape, user.index)
            orders = _ORDERS if view.numel == part.numel else []
            fits = (x for x in orders if _reshaped(scratch, part, x, view.shape) is view)
            if not (order := next(fits, ())):
                break
        steps.append((node := user, order))

    def saves_traffic(end: Node) -> bool:
        return bool(_stores(c, end)) or (isinstance(end, Map) and end.dtype.size <= part.dtype.size)

    while steps and not saves_traffic(steps[-1][0]):
        steps.pop()
    if not steps:
        return None
    c.claimed.update(step for step, _ in steps)
    end, order = steps[-1]
    view = _reshaped(scratch, part, order, end.shape)

    def is_wanted(strides: Shape) -> bool:
        found = (strides, ZERO) if view is part else operands.through(view, strides)
        return any(
            found and operands.same_strides(end.shape, found[0], x.strides) for x in _stores(c, end)
        )

    layouts = [dense_strides(part.shape, list(x)) for x in (order, *_ORDERS)]
    return _Epilogue(part, steps, next(filter(is_wanted, layouts), layouts[0]))


def _stores(c: Context, node: Node) -> list[Store]:
    return [x for x in c.users[node] if isinstance(x, Store)]


def _later_sources(c: Context, tiled: Node, x: Node) -> set[Node]:
    def is_later(node: Node) -> bool:
        return c.order.get(node, len(c.order)) > c.order[tiled]

    return reachable([x], lambda node: node.inputs if is_later(node) else ())


def _is_at_hand(c: Context, part: Part, x: Node) -> bool:
    """Whether it can be had before the kernel, but for what the kernel knows of the same row."""
    (tiled,) = part.inputs
    for source in _later_sources(c, tiled, x):
        is_fixed = isinstance(source, Tiled | Update) or (
            isinstance(source, Call) and (source.ordered or source.kind is not CallKind.LIBRARY)
        )
        if is_fixed and c.order[source] > c.order[tiled]:
            return False
    row = (*positions(part.shape)[:3], ZERO)

    def is_in_row(node: Any, index: Shape) -> bool:
        if tiled not in _later_sources(c, tiled, node):
            return True
        if operands.is_view(node):
            return is_in_row(node.inputs[0], tuple(at(entry, index) for entry in node.index))
        if isinstance(node, Map):
            return all(is_in_row(source, index) for source in node.inputs)
        return (
            isinstance(node, Part)
            and node.inputs[0] is tiled
            and index == row
            and node.shape[3] == 1
        )

    return is_in_row(x, positions(x.shape))


def _with_epilogues(c: Context, tiled: Tiled, epilogues: list[_Epilogue]) -> Node:
    builder = c.builder

    def inside(node: Node) -> Node:
        if isinstance(node, Part) and node.inputs[0] is tiled:
            return c[tiled.results[node.position]]
        if tiled in _later_sources(c, tiled, node):
            return c.rebuilt(node, tuple(map(inside, node.inputs)))
        if operands.is_view(node):
            return c.rebuilt(node, (inside(node.inputs[0]),))
        return c[node] if operands.is_cheap(node) else operands.stored(builder, c[node])

    results = []
    for epilogue in epilogues:
        before: Node = epilogue.part
        value = inside(before)
        for step, order in epilogue.steps:
            if isinstance(step, Map):
                args = [
                    value if x is before else _pulled_back(builder, inside(x), order, value.shape)
                    for x in step.inputs
                ]
                value = builder.map(step.op, *args, dtype=step.dtype)
            before = step
        results.append(value)
    old, count = c.inputs(tiled), len(tiled.layouts)
    layouts = (*tiled.layouts, *(x.strides for x in epilogues))
    return builder.add(
        replace(tiled, inputs=(*old[:count], *results, *old[count:]), layouts=layouts)
    )


def _from_kernel(c: Context, epilogue: _Epilogue, position: int) -> Node:
    (end, order), (tiled,) = epilogue.steps[-1], epilogue.part.inputs
    part = c.builder.derive(
        Part, epilogue.part, inputs=(c[tiled],), position=position, dtype=end.dtype
    )
    return _reshaped(c.builder, part, order, end.shape)
