"""Rewrites of the joint forward and backward graph, before the partitioner cuts it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.frontend import collectives, redraws

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default)
_CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def rewrite_joint(optional: Callable[[fx.GraphModule], None], module: fx.GraphModule) -> None:
    redraws.refuse_redrawing_bodies(module)
    _recompute_relu_masks(module)
    optional(module)
    collectives.pin_to_their_passes(module)


def _recompute_relu_masks(module: fx.GraphModule) -> None:
    """Let a ReLU's gradient test its input, where that follows from a tensor that is read anyway.

    After a norm, the backward pass then reads two tensors instead of three.
    """
    for node in module.graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        result = node.args[1]
        while result.target in _ALIASES:
            result = result.args[0]
        if result.target is aten.relu.default and node.args[2] == 0:
            sources = _sources(result.args[0])
            if len(sources) == 1 and _is_read_in_backward(*sources):
                node.update_arg(1, result.args[0])
    module.recompile()


def _sources(value: fx.Node) -> set[fx.Node]:
    """The tensors of its own size that a value is a pointwise function of."""
    size = value.meta["val"].numel()
    found, seen, pending = set(), {value}, [value]
    while pending:
        node = pending.pop()
        if node.target not in _CASTS and torch.Tag.pointwise not in getattr(
            node.target, "tags", ()
        ):
            found.add(node)
            continue
        for source in set(node.all_input_nodes) - seen:
            example = source.meta.get("val")
            if isinstance(example, torch.Tensor) and statically_known_true(example.numel() == size):
                seen.add(source)
                pending.append(source)
    return found


def _is_read_in_backward(node: fx.Node) -> bool:
    return any(user.meta.get("partitioner_tag") == "is_backward" for user in node.users)
