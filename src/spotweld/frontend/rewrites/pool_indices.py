"""Lets the forward pass save a max pool's positions in a narrower type than int64."""

from __future__ import annotations

import math

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor

_RANKS = {
    getattr(aten, name.format(rank)).default: rank
    for name in ("max_pool{}d_with_indices_backward", "adaptive_max_pool{}d_backward")
    for rank in (2, 3)
}


def narrow_pool_indices(edit: Editor) -> None:
    """The partitioner then cuts between the two casts."""
    for node in edit.each(*_RANKS):
        x, indices = node.args[1], node.args[-1]
        if node.kwargs or not nodes.is_tensor(x) or indices.op == "placeholder":
            continue
        area = math.prod(example(x).shape[-_RANKS[node.target] :])
        for dtype in (torch.uint8, torch.int16, torch.int32):
            if statically_known_true(area <= torch.iinfo(dtype).max):
                with edit.before(indices.next, like=indices):
                    narrow = edit.cast(indices, dtype)
                with edit.before(node):
                    node.update_arg(len(node.args) - 1, edit.cast(narrow, torch.int64))
                break
