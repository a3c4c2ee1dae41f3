"""Keeps the backward pass from drawing new random numbers where it recomputes the forward pass."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import fx

from spotweld.errors import SpotweldError
from spotweld.torch_shim import graphs

# The gradient of each of these runs its bodies again.
_CONTROL_FLOW = ("cond", "switch", "while_loop", "while_loop_stack_output", "scan", "map_impl")


class RedrawsInControlFlow(SpotweldError):
    """The joint graph would give a gradient for other random numbers than the result's."""


def is_control_flow(node: fx.Node) -> bool:
    is_higher_order = getattr(node.target, "namespace", "") == "higher_order"
    return is_higher_order and node.target.__name__ in _CONTROL_FLOW


def _draws(node: fx.Node, module: fx.GraphModule) -> bool:
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        arguments = graphs.named_arguments(node)
        # Attention and recurrent layers have the tag even without dropout.
        return arguments.get("dropout_p", arguments.get("dropout")) != 0
    return any(_draws(inner, body) for body in _bodies(node, module) for inner in body.graph.nodes)


def _bodies(node: fx.Node, module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    for source in node.all_input_nodes if node.op == "call_function" else ():
        if source.op == "get_attr":
            attribute = operator.attrgetter(source.target)(module)
            if isinstance(attribute, fx.GraphModule):
                yield attribute


def refuse_redrawing_bodies(joint: fx.GraphModule) -> None:
    for node in filter(is_control_flow, joint.graph.nodes):
        if node.meta.get("partitioner_tag") == "is_backward" and _draws(node, joint):
            raise RedrawsInControlFlow(
                f"the gradient of {node.target.__name__} would draw its random numbers again"
            )


def with_draws_saved(
    joint: fx.GraphModule,
    saved: list[fx.Node],
    backward: Iterable[fx.Node],
    is_forward: Callable[[fx.Node], bool],
    is_replayed: Callable[[fx.Node], bool],
) -> list[fx.Node]:
    """Adds the draws that the backward pass would repeat, as it may under a memory budget.

    A dropout's draw is one seed. Those of a checkpoint are replayed from the generator's state.
    """
    added: list[fx.Node] = []
    seen = set(saved)
    pending = [node for node in backward if node.op != "output"]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        maker = node.args[0] if node.target is operator.getitem else node
        is_one_value = not isinstance(node.meta.get("val"), list | tuple)
        if is_one_value and is_forward(maker) and _draws(maker, joint) and not is_replayed(maker):
            added.append(node)
        else:
            pending += node.all_input_nodes
    return saved + added
