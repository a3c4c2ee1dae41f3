"""What holds a definition, and the guard that says which one is being written."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

from spotweld.fusion.errors import FusionError
from spotweld.fusion.lowering import Lowering
from spotweld.fusion.parameters import HeuristicParams
from spotweld.fusion.values import Equality, Operation, TensorView, Val


class IrContainer:
    """All of a `Fusion` but its printing, which needs the compiler."""

    def __init__(self) -> None:
        self._draft = Lowering(is_draft=True)
        self._vals: list[Val] = []
        self._operations: list[Operation] = []
        self._inputs: list[Val] = []
        self._outputs: list[tuple[Val, Val | None]] = []  # each with the input that it overwrites
        self._schedule: HeuristicParams | None = None

    def inputs(self) -> list[Val]:
        return list(self._inputs)

    def outputs(self) -> list[Val]:
        return [output for output, _ in self._outputs]

    def vals(self) -> list[Val]:
        return list(self._vals)

    def add_input(self, input: Val) -> None:
        self._check_owned(input, "add_input: input")
        if input._definition is not None:
            raise FusionError(f"add_input: input must not be computed or constant, as {input} is")
        if input in self._inputs:
            raise FusionError(f"add_input: {input} is already an input")
        self._inputs.append(input)

    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """With `alias_input`, the output overwrites that input and is not returned."""
        output = output.recorded() if isinstance(output, Equality) else output
        self._check_owned(output, "add_output: output")
        if not isinstance(output, TensorView):
            raise FusionError(f"add_output: output must be a tensor, not the scalar {output}")
        if alias_input is not None:
            self._check_owned(alias_input, "add_output: alias_input")
            if not isinstance(alias_input, TensorView) or alias_input not in self._inputs:
                raise FusionError(
                    f"add_output: alias_input must be an input tensor, not {alias_input}"
                )
            if any(alias is alias_input for _, alias in self._outputs):
                raise FusionError(f"add_output: another output overwrites {alias_input} already")
            if output.ndim != alias_input.ndim:
                raise FusionError(
                    f"add_output: output must have the rank of alias_input, {alias_input.ndim},"
                    f" not {output.ndim}"
                )
        self._outputs.append((output, alias_input))

    def _check_owned(self, value: Any, name: str) -> None:
        if not isinstance(value, Val):
            raise FusionError(
                f"{name} must be a value of this fusion, not a {type(value).__name__}"
            )
        if value._fusion is not self:
            raise FusionError(f"{name} must be a value of this fusion; {value} is from another")

    def _needed_for(self, values: Iterable[Val]) -> list[Operation]:
        live, needed = set(values), []
        for operation in reversed(self._operations):
            if not live.isdisjoint(operation.outputs()):
                needed.append(operation)
                live.update(operation.inputs())
        return needed[::-1]


def checked_fusion(fusion: Any, name: str = "fusion") -> IrContainer:
    if not isinstance(fusion, IrContainer):
        raise FusionError(f"{name} must be a Fusion, not a {type(fusion).__name__}")
    return fusion


class _Guards(threading.local):
    def __init__(self) -> None:
        self.stack: list[weakref.ref[FusionGuard]] = []

    def living(self) -> list[FusionGuard]:
        return [guard for ref in self.stack if (guard := ref()) is not None and guard._holds]


_guards = _Guards()


class FusionGuard:
    """Makes a fusion the one that this thread's operations add to, for as long as it lives."""

    def __init__(self, fusion: IrContainer) -> None:
        self._fusion, self._holds = checked_fusion(fusion, "FusionGuard: fusion"), True
        _guards.stack = [weakref.ref(guard) for guard in (*_guards.living(), self)]


def active_fusion(user: str) -> IrContainer:
    if guards := _guards.living():
        return guards[-1]._fusion
    raise FusionError(
        f"{user} needs an active fusion: use `with FusionDefinition()`, or keep a FusionGuard"
    )
