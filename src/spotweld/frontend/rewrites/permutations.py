"""Turns a scatter-add by a sort's order into a gather by its inverse, which needs no atomics.

A mixture of experts sorts its tokens, and takes them as `x[order // k]`. The sort and the scatter
are in different passes, so only the joint graph shows that each row is added to k times.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor

_PUTS = aten.index_put.default, aten._unsafe_index_put.default
_ADDS = aten.index_add.default, aten.scatter_add.default


def gather_by_inverse_permutation(edit: Editor) -> None:
    for node in edit.each(*_PUTS, *_ADDS):
        if not (rows := _rows_added_to(node)):
            continue
        base, values = node.args[0], node.args[2 if node.target in _PUTS else 3]
        order, repeats = _undivided(rows)
        if not _is_permutation(order) or not example(base).is_floating_point():
            continue
        (count, *rest), (length,) = example(base).shape, example(order).shape
        is_whole = nodes.equal([length, *rest], example(values).shape)
        is_alike = example(values).dtype == example(base).dtype
        is_alike &= example(order).device == example(base).device
        if is_whole and is_alike and nodes.equal([count * repeats], [length]):
            edit.note("scatter as a gather", node)
            with edit.before(node):
                taken = edit.call(aten.index.Tensor, values, [_inverse(edit, order)])
                groups = edit.reshaped(taken, [count, repeats, *rest])
                total = edit.call(aten.sum.dim_IntList, groups, [1])
                edit.replace(node, edit.call(aten.add.Tensor, base, total))


def _rows_added_to(node: Any) -> Any:
    """The vector of positions, if it adds whole rows."""
    if node.target in _PUTS:
        _, indices, _, *accumulates = node.args
        return indices[0] if len(indices) == 1 and any(accumulates) else None
    _, dim, index, values = node.args
    if dim != 0 or node.kwargs.get("alpha", 1) != 1:
        return None
    if node.target is aten.scatter_add.default:
        shown, index = example(index), nodes.base_of(index) if _is_column(index) else index
        is_by_row = shown.dim() and shown.stride() == (1, *[0] * (shown.dim() - 1))
        is_whole = nodes.equal(shown.shape, example(values).shape)
        return index if is_by_row and is_whole else None
    return index


def _is_column(view: fx.Node) -> bool:
    """Whether it shows all of a vector along its first dimension."""
    shown, base = example(view), example(nodes.base_of(view))
    is_vector = nodes.is_tensor(nodes.base_of(view)) and base.stride() == (1,)
    return is_vector and nodes.equal([*shown.shape[:1], shown.storage_offset()], [base.shape[0], 0])


def _undivided(index: Any) -> tuple[Any, int]:
    is_floor = index.target is aten.div.Tensor_mode and index.kwargs.get("rounding_mode")
    if index.target is aten.floor_divide.default or is_floor:
        dividend, divisor = index.args
        if type(divisor) is int and divisor > 0:
            return dividend, divisor
    return index, 1


def _is_permutation(node: Any) -> bool:
    if node.target is operator.getitem and node.args[1] == 1:
        is_sort = node.args[0].target in (aten.sort.default, aten.sort.stable)
        return is_sort and example(node).dim() == 1
    return _inverted(node) is not None


def _inverted(node: Any) -> Any:
    """`order`, if the node is what `inverse[order] = arange(n)` leaves."""
    if node.target not in _PUTS or any(node.args[3:]) or len(node.args[1]) != 1:
        return None
    _, (order,), places = node.args[:3]
    is_counting = places.target is aten.arange.default and _is_permutation(order)
    alike = (nodes.are_alike(example(x), example(order)) for x in (node, places))
    return order if is_counting and all(alike) else None


def _inverse(edit: Editor, order: fx.Node) -> fx.Node:
    if known := _inverted(order):
        return known
    like = example(order)
    places = edit.call(aten.arange.default, like.shape[0], dtype=like.dtype, device=like.device)
    return edit.call(aten.index_put.default, order, [order], places)
