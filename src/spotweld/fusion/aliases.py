"""Outputs that only view an input or another output. They are made after the plan has run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.recording import substituted
from spotweld.fusion.values import Operation, Val
from spotweld.ir.graph import Node, dense_strides
from spotweld.ops import operands

# Its place among the outputs, its source's among the arguments and then the plan's outputs, and
# its shape, strides and offset from that source.
Alias = tuple[int, int, Any, Any, Any]
_VIEWS = (
    "broadcast", "broadcast_in_dim", "expand", "permute", "reshape", "set", "slice", "squeeze",
    "stride_order",
)  # fmt: skip


def view_in_memory(
    c: Lowering, operation: Operation, values: Mapping[Val, Value], memory: Mapping[Val, Node]
) -> Node | None:
    """The operation's result, if its operand is in `memory` and strides can express it."""
    if operation.name not in _VIEWS or (source := operation.arguments["arg"]) not in memory:
        return None
    arguments = substituted(operation, values.__getitem__)
    result = operation.lower(c, **arguments | {"arg": replace(values[source], node=memory[source])})
    view = operands.in_place(c.builder, result.node)
    if not (view and operation.arguments.get("stride_order")):
        return view
    wanted = dense_strides(view.shape, list(result.order))
    fits = operands.same_strides(view.shape, view.strides, wanted)
    return operands.strided(c.builder, view, view.shape, wanted) if fits else None


def with_aliases(
    run: Callable[[list[Any]], list[torch.Tensor]], aliases: Sequence[Alias], args: list[Any]
) -> list[torch.Tensor]:
    outputs = run([*args])
    sources = [*args, *outputs]
    for place, source, shape, strides, offset in aliases:
        base = sources[source].detach()  # which shares its version, so autograd notices a write
        outputs.insert(place, base.as_strided(shape, strides, base.storage_offset() + offset))
    return outputs
