"""Collectives, as two calls each: one starts the transfer, and one waits for it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    Call,
    CallKind,
    Collective,
    Operand,
    Pattern,
    Result,
    as_template,
    leaves,
    map_leaves,
)
from spotweld.torch_shim import distributed

_PATTERNS = {
    "all_reduce": Pattern.ALL_REDUCE,
    "all_gather_into_tensor": Pattern.ALL_GATHER,
    "reduce_scatter_tensor": Pattern.REDUCE_SCATTER,
    "all_to_all_single": Pattern.ALL_TO_ALL,
    "broadcast": Pattern.BROADCAST,
}
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def pattern_of(op: Any) -> Pattern | None:
    return _PATTERNS.get(distributed.name_of(op).removesuffix("_coalesced"))


def is_wait(op: Any) -> bool:
    return distributed.name_of(op) == "wait_tensor"


def communicates(op: Any) -> bool:
    return bool(pattern_of(op)) or is_wait(op) or distributed.is_blocking(op)


def finish(pending: Any, *held: Any) -> Any:
    """Waits. As operands, the collective's inputs stay alive and unchanged until here."""
    return map_leaves(distributed.wait, pending)


def finish_into_a_copy(tensor: torch.Tensor) -> torch.Tensor:
    return distributed.wait(tensor).clone()


def _all_reduce_in_place(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return distributed.operator("all_reduce_")(tensor.contiguous(), *args, **kwargs)


def start_and_wait(
    builder: GraphBuilder, op: Any, args: Sequence[Any], kwargs: dict[str, Any], group: Any
) -> Call:
    """The wait, whose results are the collective's. Nothing else can touch them any sooner."""
    pattern, shared = pattern_of(op), {"ordered": True, "origin": builder.origin}
    assert pattern is not None
    arguments, named, given = as_template(tuple(args), kwargs)
    start = Collective(
        target=op, kind=CallKind.COLLECTIVE, args=arguments, kwargs=named, inputs=given,
        pattern=pattern, ranks=distributed.ranks_of(group),
        in_place=_all_reduce_in_place if distributed.name_of(op) == "all_reduce" else None,
        **shared,  # type: ignore[arg-type]
    )  # fmt: skip
    pending = builder.add(Result(inputs=(builder.add(start),), origin=builder.origin))
    inputs = (pending, *given)
    wait = Call(
        target=finish, kind=CallKind.WAIT, args=tuple(map(Operand, range(len(inputs)))),
        inputs=inputs, **shared,  # type: ignore[arg-type]
    )  # fmt: skip
    return builder.add(wait)


def is_collective_result(node: fx.Node) -> bool:
    sources = (node, *node.all_input_nodes) if node.target is operator.getitem else (node,)
    return any(pattern_of(source.target) for source in sources)


def pin_to_their_passes(joint: fx.GraphModule) -> None:
    """Keeps the partitioner, which goes by one rank's sizes, from choosing where collectives run.

    Those of the backward pass stay in it. Those of a checkpointed region run again only if backward
    reads them through that region or a view, and never so that something else need not be saved.
    """
    repeating: set[fx.Node] = set()  # to recompute one of these takes a collective
    for node in joint.graph.nodes:
        if node.op != "call_function":
            continue
        follows = not repeating.isdisjoint(node.all_input_nodes)
        if node.meta.get("partitioner_tag") == "is_backward":
            if communicates(node.target):
                node.meta["partitioner_tag"] = "must_be_in_backward"
        elif node.meta.get("recompute") in _RECOMPUTED:
            if follows or communicates(node.target):
                repeating.add(node)
        elif follows and "recompute" not in node.meta:
            is_view = getattr(node.target, "is_view", False) or node.target is operator.getitem
            if is_view or node.target is torch.ops.aten._unsafe_view.default:
                node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
                repeating.add(node)
            elif any(isinstance(x, torch.Tensor) for x in leaves(node.meta.get("val"))):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
