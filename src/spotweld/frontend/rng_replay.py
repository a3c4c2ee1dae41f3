"""Random operations inside a checkpoint, which both passes run from one state of the generator.

The partitioner wraps each of them in an operator that saves or restores that state.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from spotweld import torch_shim

_SAVES = "run_and_save_rng_state"  # (op, *args) gives (state, result)
_RESTORES = "run_with_rng_state"  # (state, op, *args)
_BY_GENERATOR = "graphsafe_run_with_rng_state"  # (op, *args, rng_state=generator)


@dataclass(frozen=True)
class Replay:
    """The parts of a wrapped operation."""

    saves_state: bool
    state_args: tuple[Any, ...]
    state_kwargs: dict[str, Any]
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def example(self) -> Any:
        """The operation's fake result, which the partitioner drops when it wraps it."""
        args, kwargs = fx.node.map_arg((self.args, self.kwargs), lambda node: node.meta["val"])
        return torch_shim.fake_result(self.op, args, kwargs)


def unwrap(node: fx.Node) -> Replay | None:
    name = getattr(node.target, "__name__", None)
    if name not in (_SAVES, _RESTORES, _BY_GENERATOR):
        return None
    at, kwargs = int(name == _RESTORES), dict(node.kwargs)
    state = {"rng_state": kwargs.pop("rng_state")} if name == _BY_GENERATOR else {}
    return Replay(name == _SAVES, node.args[:at], state, node.args[at], node.args[at + 1 :], kwargs)
