"""Shifted and padded reads of aligned rows, which a GPU makes in shared, wide pieces."""

import random

import pytest
import torch
import torch.nn.functional as F
from forcing import Forcing, Gambling
from offline import schedules
from shim import Shim
from support import EXACT, agree

BF16 = torch.bfloat16
TYPES = (BF16, BF16, torch.float32, torch.float32, torch.uint8, torch.int64, torch.bool)


def random_tap(rng):
    """The text of a view of `x` with its shape."""
    by, down, fill = rng.randint(-9, 9), rng.randint(-1, 1), rng.randint(0, 1)
    part, step = rng.randint(1, 7), rng.choice((2, 3))
    return rng.choice([
        f"F.pad(x, ({by // 4}, {-(by // 4)}, {down}, {-down}), value={fill})",
        f"F.pad(F.pad(x, (9, 9), value={fill}), ({by - 9}, {-by - 9}))",
        f"F.pad(x.flip(-1), ({part}, -{part}))",
        f"torch.cat([x[..., {part}:], y[..., :{part}]], -1)",
        f"torch.full_like(x, {fill}).slice_scatter(x[..., {part}:], -1, 0, -{part})",
        f"F.pad(x.repeat(1, 1, {step}), ({part}, -{part}))[..., ::{step}]",
        f"F.pad(wide, ({part}, -{part}))[..., ::3]",
        "F.pad(x, (1, -1)).repeat_interleave(2, -1)[..., :x.shape[-1]]",
        f"F.pad(x[:, rows], ({part}, -{part}))",
        f"F.pad(x[..., columns], ({part}, -{part}))",
        "x",
    ])  # fmt: skip


def check_random_stencil(platform, seed):
    rng = random.Random(seed)
    total = " + ".join(f"{2**n} * {random_tap(rng)}.float()" for n in range(rng.randint(1, 4)))
    ending = rng.choice(("t", "t", "t.sum(-1)", "t.sum((0, 1))", "t - t.amax(-1, keepdim=True)"))
    text = f"lambda x, y, wide, rows, columns: (lambda t: {ending})({total})"
    dtype, is_dynamic = rng.choice(TYPES), rng.random() < 0.3

    def arguments():
        height, width = rng.choice((2, 3, 5)), rng.choice((8, 12, 16, 24, 40, 64))
        images = (
            platform.randint(0, 2 if dtype is torch.bool else 9, 4, height, n * width, dtype=dtype)
            for n in (1, 1, 3)
        )
        return *images, *(platform.randint(0, n, n) for n in (height, width))

    scheduled = Gambling(platform, seed).platform if seed % 2 else platform
    calls = [arguments() for _ in range(1 + is_dynamic)]
    try:
        scheduled.check_calls(eval(text), calls, dynamic=is_dynamic, tolerance=EXACT)
    except Exception as error:
        error.add_note(text)
        raise


@pytest.mark.parametrize("seed", range(10))
def test_random_stencils(gpu_platform, seed):
    check_random_stencil(gpu_platform, seed)


def blur(x):
    return F.avg_pool2d(x, 3, 1, 1)


@pytest.mark.parametrize(("dtype", "vector"), [(BF16, 8), (torch.float32, 4)])
def test_pooling_in_vectors(gpu_platform, dtype, vector):
    def fn(x):
        return blur(x), F.max_pool2d(x, 3, 2, 1)

    x = torch.randperm(2 * 5 * 16).view(1, 2, 5, 16).to(gpu_platform.device, dtype)
    forcing = Forcing(gpu_platform, "tile", vector=vector)
    forcing.platform.check(fn, x.requires_grad_(), options={"fusion.horizontal": False})
    assert forcing.taken


def test_the_taps_of_a_row_share_their_loads():
    shim, x = Shim(count_sectors=True), torch.randn(2, 8, 32, 64, dtype=BF16)
    agree(torch.compile(blur, backend=shim.backend), blur, x)
    # A store, and for each of three rows a vector and an element on either side.
    assert shim.counts[0] <= (1 + 3 * 10 / 8) * x.nbytes


def test_a_causal_convolution_trains_in_vectors():
    def weight_gradient(grad, x, weight):
        whole = grad.new_zeros(4, 256, 1027).slice_scatter(grad, 2, 0, 1024)
        settings = None, [1], [3], [1], False, [0], 256, [True, True, False]
        return torch.ops.aten.convolution_backward(whole, x, weight, *settings)[:2]

    args = (torch.empty(s, dtype=BF16) for s in ((4, 256, 1024), (4, 256, 1024), (256, 1, 4)))
    found = schedules(weight_gradient, tuple(args))
    assert {config.vector for problem, _, config in found if problem.rows > 1} == {8}
