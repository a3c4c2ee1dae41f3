"""What Cond and While do, given their bodies as functions of a list of inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld.ir.graph import Cond, ControlFlow, While

Body = Callable[[list[Any]], Sequence[Any]]


def branch(bodies: Sequence[Body], predicate: Any, operands: Sequence[Any]) -> Sequence[Any]:
    return bodies[0 if predicate else 1](list(operands))


def loop(bodies: Sequence[Body], initial: Sequence[Any], fixed: Sequence[Any]) -> Sequence[Any]:
    goes_on, step = bodies
    carried = initial
    while goes_on([*carried, *fixed])[0]:
        carried = step([*carried, *fixed])
    if carried is initial:  # the results must not be the caller's tensors
        return [x.clone() if isinstance(x, torch.Tensor) else x for x in initial]
    return carried


# By the name of torch's higher-order operator, whose other arguments are those of the target.
FROM_TORCH: dict[str, tuple[type[ControlFlow], Callable[..., Any]]] = {
    "cond": (Cond, branch),
    "while_loop": (While, loop),
}
