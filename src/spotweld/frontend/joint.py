"""Rewrites of the joint forward and backward graph, before the partitioner cuts it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld import torch_shim
from spotweld.frontend import attention_op, collectives, redraws
from spotweld.frontend.nodes import CASTS, aten, escapes, example, has_strides, never_save
from spotweld.ir.graph import reachable

_ALIASES = (aten.alias.default, aten.detach.default)
_POSITIONS = (aten.arange, torch.ops.prims.iota, aten.full, aten.ones, aten.triu, aten.tril)


def rewrite_joint(optional: Callable[[fx.GraphModule], None], module: fx.GraphModule) -> None:
    redraws.refuse_redrawing_bodies(module)
    _recompute_relu_masks(module)
    optional(module)
    _recompute_attention_masks(module)
    _skip_clones(module)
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


def _skip_clones(module: fx.GraphModule) -> None:
    """A dropout that is off leaves a clone, and the partitioner may save both it and its source."""
    for node in module.graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.args[0]
        is_alike = _is_pointwise(source) and has_strides(example(source), example(node).stride())
        is_alike &= source.meta.get("recompute") == node.meta.get("recompute")
        if is_alike and not (escapes(source) or escapes(node)):
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)
    module.recompile()


def _recompute_attention_masks(module: fx.GraphModule) -> None:
    """Kernels compute a mask from positions and vectors, so it must not be saved for backward."""

    def sources(node: fx.Node) -> list[fx.Node]:
        return node.all_input_nodes if _is_part_of_a_mask(node) else []

    calls = module.graph.find_nodes(op="call_function", target=attention_op.forward)
    for node in reachable((call.args[4] for call in calls if call.args[4]), sources):
        if _is_part_of_a_mask(node):
            never_save(node)


def _is_part_of_a_mask(node: fx.Node) -> bool:
    tags, values = getattr(node.target, "tags", ()), map(example, (node, *node.all_input_nodes))
    if any(x.is_floating_point() for x in values if isinstance(x, torch.Tensor)):
        return False
    is_free = torch_shim.family(node.target) in _POSITIONS or getattr(node.target, "is_view", False)
    return is_free or (
        torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    )


def _is_pointwise(node: fx.Node) -> bool:
    return node.target in CASTS or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _sources(value: fx.Node) -> set[fx.Node]:
    """The tensors of its own size that a value is a pointwise function of."""

    def is_as_large(node: fx.Node) -> bool:
        is_tensor = isinstance(example(node), torch.Tensor)
        return is_tensor and statically_known_true(example(node).numel() == example(value).numel())

    steps = reachable(
        [value], lambda x: filter(is_as_large, x.all_input_nodes) if _is_pointwise(x) else ()
    )
    return {node for node in steps if not _is_pointwise(node)}


def _is_read_in_backward(node: fx.Node) -> bool:
    return any(user.meta.get("partitioner_tag") == "is_backward" for user in node.users)
