"""A user's own Triton kernels run as fallbacks inside a compiled graph."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) * 2, mask=at < count)


def between_kernels(x):
    shifted, result, grid = x + 1, torch.empty_like(x), (triton.cdiv(x.numel(), 128),)
    double[grid](shifted, result, x.numel(), BLOCK=128)
    double[grid](x, x, x.numel(), BLOCK=128)
    return result.sin() + x


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_triton_kernels(mode, dynamic):
    compiled = torch.compile(between_kernels, backend="spotweld", dynamic=dynamic, mode=mode)
    for size in (1000, 1000, 1000, 777):
        ours = torch.randn(size, device="cuda")
        theirs = ours.clone()
        torch.testing.assert_close((compiled(ours), ours), (between_kernels(theirs), theirs))
