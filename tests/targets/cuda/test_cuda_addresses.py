"""Index arithmetic that NVRTC's optimiser has got wrong, checked in its PTX and by value."""

import pytest
import torch
import torch.nn.functional as F
from shim.addresses import AddressChecker

OPTIONS = {"fusion.matmul": True}


def weighted_pixels(weights, image):
    pixels = F.interpolate(image, scale_factor=2.0).flatten(2).mT
    return weights.softmax(-2) @ pixels[..., :2]


def arguments(platform):
    """The image is misaligned, so each lane works out an address of its own."""
    return platform.randn(4, 544, 544), platform.randn(4 * 4352 + 3)[3:].view(4, 32, 17, 8)


def test_a_repeated_quotient_gives_the_right_values(gpu_platform):
    gpu_platform.check(weighted_pixels, *arguments(gpu_platform), options=OPTIONS)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_repeated_quotient_survives_the_optimiser(cpu, dynamic):
    checker = AddressChecker()
    settings = {"backend": checker.backend, "options": OPTIONS, "dynamic": dynamic}
    torch.compile(weighted_pixels, **settings)(*arguments(cpu))
    assert checker.followed >= 16
