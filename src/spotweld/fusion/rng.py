"""Seeds and offsets from torch's generators, for the draws that are given none."""

from __future__ import annotations

import functools
import threading

import numpy
import torch

from spotweld.frontend.lowering.context import SEED_RANGE

# Odd and large, so that nearby seeds and offsets give keys that are far apart.
SEED_FACTOR, OFFSET_FACTOR = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D
_WORDS = 4  # by which a draw advances the offset of a GPU's generator
_NUMBERED_ON_CPU = 1 << 16
_lock = threading.Lock()


class Draws:
    """Those of one plan. A call takes an offset for each, and returns the first one's key."""

    def __init__(self, device: str) -> None:
        self.device, self.count = torch.device(device), 0

    def __call__(self) -> torch.Tensor:
        if self.device.type == "cpu":
            seed, offset = _from_cpu(self.count)
        elif torch.cuda.is_current_stream_capturing():  # the state is on the GPU, for each replay
            return torch.randint(*SEED_RANGE, (), device=self.device)
        else:
            seed, offset = _from_gpu(self.device.index, self.count)
        key = (seed * SEED_FACTOR + offset * OFFSET_FACTOR + 2**63) % 2**64 - 2**63
        return torch.full((), key, device=self.device)

    def __repr__(self) -> str:
        return f"draws[{self.count}]"


def _from_gpu(index: int, count: int) -> tuple[int, int]:
    torch.cuda.init()
    generator = torch.cuda.default_generators[index]
    with _lock:
        offset = generator.get_offset()
        generator.set_offset(offset + _WORDS * count)
    return generator.initial_seed(), offset // _WORDS


def _from_cpu(count: int) -> tuple[int, int]:
    """This generator has no offset, so a number's place among the seed's first ones stands for it.

    Any other number is its own offset. Either way, the generator's state alone decides.
    """
    seed, number = torch.initial_seed(), int(_numbers(count, None)[0])
    (places,) = (_first_numbers(seed) == number).nonzero()
    return seed, int(places[0]) if len(places) else number


def _numbers(count: int, generator: torch.Generator | None) -> torch.Tensor:
    return torch.randint(*SEED_RANGE, (count,), generator=generator, device="cpu")


@functools.lru_cache(maxsize=1)
def _first_numbers(seed: int) -> numpy.ndarray:
    return _numbers(_NUMBERED_ON_CPU, torch.Generator().manual_seed(seed)).numpy()
