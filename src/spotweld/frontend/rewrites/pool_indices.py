"""Lets the forward pass save a max pool's positions in a narrower type than int64."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor

# For each axis: its step in the plane, and the windows' length, stride, padding and dilation.
Geometry = list[tuple[int, ...]]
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
        plane = example(x).shape[-_RANKS[node.target] :]
        if not (whole := _narrowest(math.prod(plane))):
            continue
        geometry = _geometry(node, plane)
        reach = sum((length - 1) * gap * step for step, length, _, _, gap in geometry)
        dtype = _narrowest(reach) if geometry else whole
        geometry = geometry if dtype and dtype.itemsize < whole.itemsize else []
        with edit.before(indices.next, like=indices):
            narrow = edit.cast(_moved(edit, indices, geometry, -1), dtype if geometry else whole)
        with edit.before(node):
            wide = edit.cast(_moved(edit, narrow, geometry, 1), torch.int64)
            node.update_arg(len(node.args) - 1, wide)


def _narrowest(largest: Any) -> torch.dtype | None:
    dtypes = torch.uint8, torch.int16, torch.int32
    return next((x for x in dtypes if statically_known_true(largest <= torch.iinfo(x).max)), None)


def _geometry(backward: fx.Node, plane: torch.Size) -> Geometry:
    """It is empty for adaptive windows, and for symbolic sizes."""
    rank, given = len(plane), list(backward.args[2:6])
    if len(given) < 4:
        return []
    given[1] = given[1] or given[0]
    settings = [list(own) * (rank // len(own)) for own in given]
    sizes = *plane, *example(backward.args[0]).shape[-rank:], *itertools.chain(*settings)
    is_static = all(type(size) is int for size in sizes)
    return list(zip(nodes.dense_strides(plane), *settings, strict=True)) if is_static else []


def _moved(edit: Editor, positions: fx.Node, geometry: Geometry, sign: int) -> fx.Node:
    """By where each window starts in its plane. Counted from there, they are smaller."""
    like = example(positions)
    for dim, (step, _, stride, padding, _) in enumerate(geometry, start=-len(geometry)):
        first, pitch, count = -padding * step * sign, stride * step * sign, like.shape[dim]
        starts = edit.call(
            aten.arange.start_step, first, first + count * pitch, pitch, dtype=torch.int32,
            device=like.device,
        )  # fmt: skip
        starts = edit.call(aten.view.default, starts, [count, *[1] * (-1 - dim)])
        positions = edit.call(aten.add.Tensor, edit.cast(positions, torch.int32), starts)
    return positions
