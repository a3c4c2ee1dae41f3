"""The default schedules of heavy reductions keep their values in registers."""

import re

import pytest
import torch
import torch.nn.functional as F
from offline import sources

from spotweld.targets.cuda import nvrtc, target


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def moments_of_pooled(x):
    return torch.var_mean(F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).float(), (0, 2, 3))


def gated_norm_gradients(grad, x, gate, residual, weight):
    normed = x.float() * torch.rsqrt(x.float().square().mean(1, keepdim=True))
    scaled = grad.float() * weight
    result = scaled - normed * (scaled * normed).mean(1, keepdim=True) + residual
    sums = (grad * normed, grad.float(), result, result * gate)
    return result.bfloat16(), *(each.sum(0) for each in sums)


def peaks(x):
    kept = torch.where(F.max_pool2d(x, 3, 1, 1) == x, x, 0)
    return kept, kept.amax((2, 3))


HEAVY = {
    peaks: [halves(19, 91, 101, 153)],
    moments_of_pooled: [halves(16, 112, 112, 64)],
    gated_norm_gradients: [*(halves(2048, 3072) for _ in range(4)), halves(3072)],
}


@pytest.mark.parametrize("fn", HEAVY)
def test_heavy_reductions_hardly_spill(fn):
    for text in sources(fn, HEAVY[fn]):
        log = nvrtc.compile_cubin(nvrtc.prelude() + text, [*nvrtc.flags_for(90), "-Xptxas=-v"])[1]
        assert int(re.findall(r"(\d+) bytes spill stores", log)[0]) <= 64, log


def test_a_default_that_spills_gives_way(gpu_platform, monkeypatch):
    loaded = []

    def spilled_bytes(variant):
        (((_, scheduler, config), _),) = variant.parts
        loaded.append((scheduler.NAME, config.unroll))
        return 4096 if scheduler.NAME == "registers" else 200 * config.unroll

    monkeypatch.setattr(target.Launches, "spilled_bytes", spilled_bytes)
    gpu_platform.check(lambda x: x.softmax(1), gpu_platform.randn(40, 3000))
    assert loaded[0][0] == "registers" and loaded[-1] == ("streamed", 1)
