"""Compares a fusion's outputs with a reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld.fusion.arguments import device_of
from spotweld.fusion.container import IrContainer
from spotweld.fusion.errors import FailedAssertion, FusionError, NotSupported
from spotweld.fusion.reference import evaluate
from spotweld.fusion.specialization import Definition, specialize


def _compare(name: str, actual: torch.Tensor, expected: Any) -> None:
    if not isinstance(expected, torch.Tensor):
        raise FusionError(f"the reference for {name} must be a tensor, not {expected!r}")
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    atol, rtol = _tolerances(actual.dtype, expected)
    if actual.is_floating_point() or actual.is_complex():
        wide = torch.complex128 if actual.is_complex() or expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), expected.to(wide)
    try:
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False
        )
    except AssertionError as error:
        raise FailedAssertion(f"{name} differs from its reference: {error}") from None


def _tolerances(dtype: torch.dtype, expected: torch.Tensor) -> tuple[float, float]:
    """Absolute and relative, for a result of this type."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0, 0.0
    own = max(_tolerance(dtype), _tolerance(expected.dtype))
    # A sum's error follows the size of its terms, not that of a result which is near zero.
    sizes = expected.to(torch.complex128 if expected.is_complex() else torch.float64).abs()
    finite = sizes[sizes.isfinite()]
    return own * (finite.median().item() if finite.numel() else 0), own


def _tolerance(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    step = torch.finfo(dtype).eps
    return step * (2 if step > 1e-4 else 512)


def _derived(definition: Definition, inputs: Sequence[Any], place: Any) -> list[torch.Tensor]:
    if definition.layout:
        raise NotSupported("a sharded fusion needs reference_outputs: this rank's parts")
    specialize(definition, inputs, str(place))  # for its errors, which are clearer than torch's
    return [x.clone() for x in evaluate(definition, inputs, place)]


def get_val_tolerances(fusion: IrContainer, args: Sequence[Any]) -> list[tuple[float, float]]:
    """For each of the fusion's outputs, the `(atol, rtol)` that `validate` allows it."""
    definition = Definition(fusion)
    args = definition.checked(args)
    return [_tolerances(x.dtype, x) for x in _derived(definition, args, device_of(args, None))]


def validated(
    fusion: IrContainer,
    run: Callable[[], list[torch.Tensor]],
    inputs: Sequence[Any],
    reference_outputs: Sequence[torch.Tensor] | None,
    device: Any = None,
) -> list[torch.Tensor]:
    definition = Definition(fusion)
    inputs = definition.checked(inputs)
    place = device_of(inputs, device)
    aliases = [alias for _, alias in definition.outputs]
    if reference_outputs is None:
        reference_outputs = _derived(definition, inputs, place)
    elif len(reference_outputs) != aliases.count(None):
        raise FailedAssertion(
            f"reference_outputs must have {aliases.count(None)} entries,"
            f" not {len(reference_outputs)}"
        )
    else:
        aliases = [None] * len(reference_outputs)
    outputs = run()
    returned = iter(enumerate(outputs))
    for alias, expected in zip(aliases, reference_outputs, strict=True):
        if alias is None:
            number, actual = next(returned)
            _compare(f"output {number}", actual, expected)
        else:
            number = definition.inputs.index(alias)
            _compare(f"overwritten input {number}", inputs[number], expected)
    return outputs
