"""Rewrites of the joint forward and backward graph, before the partitioner cuts it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld.frontend import collectives, redraws
from spotweld.frontend.rewrites.nodes import CASTS, aten, example
from spotweld.ir.graph import reachable

_ALIASES = (aten.alias.default, aten.detach.default)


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

    def is_pointwise(node: fx.Node) -> bool:
        return node.target in CASTS or torch.Tag.pointwise in getattr(node.target, "tags", ())

    def is_as_large(node: fx.Node) -> bool:
        is_tensor = isinstance(example(node), torch.Tensor)
        return is_tensor and statically_known_true(example(node).numel() == example(value).numel())

    steps = reachable(
        [value], lambda x: filter(is_as_large, x.all_input_nodes) if is_pointwise(x) else ()
    )
    return {node for node in steps if not is_pointwise(node)}


def _is_read_in_backward(node: fx.Node) -> bool:
    return any(user.meta.get("partitioner_tag") == "is_backward" for user in node.users)
