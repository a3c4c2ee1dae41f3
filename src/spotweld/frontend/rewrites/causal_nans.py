"""Keeps the NaNs of attention whose mask becomes the causal flag.

An added mask lets a hidden NaN or infinity reach every row, as `NaN - inf` and `0 * inf` do. With
the flag a library skips it.
"""

from __future__ import annotations

import functools
import operator

from torch import fx

from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.attention_operands import before_repeating
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.nodes import aten, example
from spotweld.frontend.rewrites.nonfinite import key_bounds, poison_along, poison_of_scores


def keep_nans(edit: Editor, forward: fx.Node, backward: list[fx.Node]) -> None:
    call, queries = edit.call, forward.args[0]
    keys, values = (before_repeating(x) or x for x in forward.args[1:3])
    with edit.before(forward):
        bounds = key_bounds(call, keys, example(keys).dtype)
        rows = poison_of_scores(call, queries, [_by_heads(edit, x, queries) for x in bounds])
        columns = _by_heads(edit, poison_along(call, values, -2), queries)
    _poison(edit, forward, 0, rows, columns)
    for node in backward:
        with edit.before(node):
            incoming = poison_along(call, node.args[0], -2)
            weights = poison_along(call, rows, -2)
            outputs = poison_along(call, call(aten.add.Tensor, incoming, columns), -1)
            features = [call(aten.sub.Tensor, bound, bound) for bound in bounds]
        _poison(edit, node, 0, *features)
        _poison(edit, node, 1, weights, outputs)
        _poison(edit, node, 2, weights, incoming)


def _poison(edit: Editor, call: fx.Node, position: int, *poisons: fx.Node) -> None:
    for item in list(call.users):
        if item.target is operator.getitem and item.args[1] == position and item.users:
            users = set(item.users)
            with edit.before(item.next, like=call):
                terms = [edit.cast(_by_heads(edit, x, item), example(item).dtype) for x in poisons]
                total = functools.reduce(functools.partial(edit.call, aten.add.Tensor), terms, item)
                total = edit.laid_out(total, example(item).stride())
            item.replace_all_uses_with(total, users.__contains__)


def _by_heads(edit: Editor, x: fx.Node, like: fx.Node) -> fx.Node:
    """Repeats `x` for each head of a group, or sums each group, to have the heads of `like`."""
    (batch, heads, *rest), wanted = example(x).shape, example(like).shape[1]
    if nodes.equal([heads], [wanted]):
        return x
    if nodes.hint(heads) > nodes.hint(wanted):
        groups = edit.reshaped(x, [batch, wanted, heads // wanted, *rest])
        return edit.call(aten.sum.dim_IntList, groups, [2])
    grouped = edit.call(aten.unsqueeze.default, x, 2)
    repeated = edit.call(aten.expand.default, grouped, [batch, heads, wanted // heads, *rest])
    return edit.reshaped(repeated, [batch, wanted, *rest])
