"""Keeps the NaNs of attention whose mask becomes the causal flag.

An added mask lets a hidden NaN or infinity reach every row, as `NaN - inf` and `0 * inf` do. With
the flag a library skips it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import partial, reduce

from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.nonfinite import key_bounds, poison_along, poison_of_scores

Finder = Callable[[fx.Node], list[fx.Node]]  # the poisons for a result of the library


def keep_nans(edit: Editor, forward: fx.Node, backward: list[fx.Node]) -> None:
    call, (queries, keys, values) = edit.call, forward.args[:3]
    if example(queries).is_cuda:
        _poison(edit, forward, 0, partial(_from_last_row, edit, queries, keys, values))
    else:
        with edit.before(forward):
            bounds = key_bounds(call, keys, example(keys).dtype)
            rows = poison_of_scores(call, queries, [_by_heads(edit, x, queries) for x in bounds])
            columns = poison_along(call, values, -2)
        _poison(edit, forward, 0, lambda _: [rows, columns])
        for node in backward:
            _poison(edit, node, 0, lambda _: [call(aten.sub.Tensor, x, x) for x in bounds])
            _poison(edit, node, 2, lambda _: [poison_along(call, rows, -2)])
    for node, position in itertools.product(backward, (1, 2)):
        # Every query sees the first key, so its gradients show what the others' should.
        _poison(edit, node, position, lambda gradient: [_row_poison(edit, gradient, 0)])


def _from_last_row(edit: Editor, *tensors: fx.Node) -> list[fx.Node]:
    """The last query sees every key and value, so its result spares a GPU a pass over them.

    Unless it is itself NaN. Then the key and the value of its own position tell.
    """
    call = edit.call
    query, key, value, result = (
        _by_heads(edit, _row_poison(edit, x, -1), tensors[0]) for x in tensors
    )
    own = call(aten.add.Tensor, poison_along(call, key, -1), value)
    is_sound = call(aten.eq.Scalar, poison_along(call, query, -1), 0)
    return [call(aten.where.self, is_sound, result, own)]


def _row_poison(edit: Editor, x: fx.Node, row: int) -> fx.Node:
    line = edit.call(aten.unsqueeze.default, edit.call(aten.select.int, x, -2, row), -2)
    return edit.call(aten.sub.Tensor, line, line)


def _poison(edit: Editor, call: fx.Node, position: int, find: Finder) -> None:
    for item in list(call.users):
        if item.target is operator.getitem and item.args[1] == position and item.users:
            users = set(item.users)
            with edit.before(item.next, like=call):
                terms = [
                    edit.cast(_by_heads(edit, x, item), example(item).dtype) for x in find(item)
                ]
                total = reduce(partial(edit.call, aten.add.Tensor), terms, item)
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
