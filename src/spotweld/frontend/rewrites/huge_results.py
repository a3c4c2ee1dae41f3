"""Has the backward pass recompute a huge GEMM's result that the forward pass reduces at once.

Each pass can then make it in chunks, and neither holds all of it. With few rows, the sums for
the weight's gradient would outweigh it, so it is saved as usual.
"""

from __future__ import annotations

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ir.graph import reachable
from spotweld.passes.graph.chunking import can_keep_total, is_huge


def recompute_huge_results(edit: Editor) -> None:
    for root in filter(nodes.is_in_forward, edit.each(aten.mm.default, aten.addmm.default)):
        result, k = example(root), example(root.args[-1]).shape[0]
        m, n, k = map(nodes.hint, (*result.shape, k))
        if is_huge((m, n, k), result.element_size(), edit.options.memory) and (
            can_keep_total(m, k) or not _has_weight_gradient(root, {n, k})
        ):
            _recompute(root, m * n // 2)


def _has_weight_gradient(root: fx.Node, sizes: set[int]) -> bool:
    later = reachable(
        [root], lambda x: x.users if x is root or x.target is not aten.mm.default else ()
    )
    gemms = (x for x in later if x.target is aten.mm.default and not nodes.is_in_forward(x))
    return any(set(map(nodes.hint, example(x).shape)) == sizes for x in gemms)


def _recompute(root: fx.Node, least: int) -> None:
    def is_large(node: fx.Node) -> bool:
        value = example(node)
        return isinstance(value, torch.Tensor) and nodes.hint(*value.shape) >= least

    large = reachable([root], lambda x: filter(is_large, filter(nodes.is_in_forward, x.users)))
    users = {user for node in large for user in node.users if nodes.is_in_forward(user)}
    users = {user for user in users if not isinstance(example(user), torch.SymInt)}
    is_random = any(
        torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in users
    )
    if all(map(nodes.is_generated, users)) and not is_random:
        for node in large:
            nodes.never_save(node)
