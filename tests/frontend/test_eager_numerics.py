"""The options that give eager's very numbers."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@pytest.mark.option("numerics.eager_rng")
def test_eager_rng_gives_eagers_numbers(platform):
    def fn(x):
        torch.rand(5, device=x.device)  # unused, but it moves the generator
        noise = torch.randn_like(x) + torch.empty_like(x).exponential_()
        inner = checkpoint(lambda x: functional.dropout(x.sin(), 0.5), x, use_reentrant=False)
        return functional.dropout(x + noise, 0.3) + inner + torch.randint_like(x, 9)

    def outcome(function):
        torch.manual_seed(1)
        y = function(x)
        return y, torch.autograd.grad(y.sum(), x)[0], torch.rand(3, device=x.device)

    x = platform.leaf(6, 40)
    ours = outcome(platform.compile(fn, options={"numerics.eager_rng": True}))
    torch.testing.assert_close(ours, outcome(fn))


@pytest.mark.option("numerics.round_every_op")
def test_rounding_after_every_op_gives_eagers_bits(platform):
    def fn(x, y):
        z = (x * y + x) * 0.3 - y
        return z * z.sum(1, keepdim=True) + z.cumsum(1) * x

    x, y = (platform.randn(200, 2, dtype=torch.bfloat16) for _ in range(2))
    assert not torch.equal(platform.compile(fn)(x, y), fn(x, y))
    rounding = platform.compile(fn, options={"numerics.round_every_op": True})
    assert torch.equal(rounding(x, y), fn(x, y))
