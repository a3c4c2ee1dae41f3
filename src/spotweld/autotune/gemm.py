"""`tune.gemm`: times a generated GEMM with its epilogue against the library's, on made-up data."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch

from spotweld.autotune import timing
from spotweld.ir.plan import Run

log = logging.getLogger("spotweld.tuning")

_LEAST_GAIN = 0.02
_LAUNCHES = 8  # that the host may have to make for one call


def generated_wins(
    library: Run, generated: Run, examples: Sequence[torch.Tensor], title: str
) -> bool:
    """Both take tensors that are laid out like `examples`, which may be fake."""
    device = examples[0].device
    with timing.running_on(device):
        generator = torch.Generator(device)  # the user's random state is not ours to advance
        inputs = [_made_up(example, generator) for example in examples]
        calls = [lambda run=run: run(list(inputs)) for run in (library, generated)]
        if not all(map(_are_close, *(call() for call in calls))):
            log.warning("%s: left to the library, since the results differ", title)
            return False
        before, after = timing.alternating(partial(_seconds, device), calls)
    log.info("%s: %.1f us by the library, %.1f us generated", title, 1e6 * before, 1e6 * after)
    return after < (1 - _LEAST_GAIN) * before


def _made_up(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Tensor cores run faster on zeros than on real data. As an index, only zero is safe."""
    span = 1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
    memory = torch.zeros(span, device=like.device)
    if like.is_floating_point():
        memory.normal_(std=0.1, generator=generator)
    return memory.to(like.dtype).as_strided(like.shape, like.stride())


def _are_close(expected: torch.Tensor, got: torch.Tensor) -> bool:
    if not expected.is_floating_point():
        return True  # a comparison may go either way with the order of a sum
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (expected, got))
    return bool((a - b).norm() <= 0.05 * a.norm())


def _seconds(device: torch.device, call: Callable[[], object]) -> float:
    """With L2 both warm and cold, as a program has some operands in it."""
    warm = timing.repeated_seconds(call, 4, device, _LAUNCHES)
    return (warm + timing.cold_seconds(call, device, _LAUNCHES)) / 2
