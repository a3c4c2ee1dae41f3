"""Has the backward pass recompute a huge GEMM's result that the forward pass reduces at once.

Each pass can then make it in chunks, and neither holds all of it.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ir.graph import reachable
from spotweld.passes.graph.chunking import is_huge


def _in_forward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") != "is_backward"


def recompute_huge_results(edit: Editor) -> None:
    for root in filter(_in_forward, edit.each(aten.mm.default, aten.addmm.default)):
        result, k = example(root), example(root.args[-1]).shape[0]
        sizes = map(nodes.hint, (*result.shape, k))
        if is_huge(sizes, result.element_size(), edit.options.memory):
            _recompute(root, nodes.hint(*result.shape) // 2)


def _recompute(root: fx.Node, least: int) -> None:
    def is_large(node: fx.Node) -> bool:
        value = example(node)
        return isinstance(value, torch.Tensor) and nodes.hint(*value.shape) >= least

    large = reachable([root], lambda x: filter(is_large, filter(_in_forward, x.users)))
    users = {user for node in large for user in node.users if _in_forward(user)}
    users = {user for user in users if not isinstance(example(user), torch.SymInt)}
    is_random = any(
        torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in users
    )
    if all(map(nodes.is_generated, users)) and not is_random:
        for node in large:
            if "recompute" not in node.meta:
                node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
