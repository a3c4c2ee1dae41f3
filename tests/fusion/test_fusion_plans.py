"""Random definitions, at random sizes and layouts: a reused plan must be right, or not reused."""

import random

import pytest
import torch

from spotweld.fusion import DataType, FusionDefinition, FusionError, ops
from spotweld.fusion.reference import evaluate
from spotweld.fusion.specialization import Definition


def step(rng, x, y, n):
    if not x.ndim:
        return ops.broadcast(x, [True])
    dim, dims = rng.randrange(x.ndim), range(x.ndim)
    starts, ends = [0, 1, n - 3], [9, -n, n]
    steps = [
        lambda: ops.permute(x, rng.sample(dims, x.ndim)),
        lambda: ops.reshape(x, [-1, rng.choice([1, 2, n])]),
        lambda: ops.slice(x, *(rng.choices(c, k=x.ndim) for c in (starts, ends, [1, 2]))),
        lambda: ops.pad(x, [rng.choice([0, 1, -1, n]), rng.choice([0, 2])], 1.5),
        lambda: ops.cat([x, x * 2], dim),
        lambda: x + y,
        lambda: x - ops.sum(x, dim, True) / x.size(dim),
        lambda: ops.cumsum(x, dim),
        lambda: ops.broadcast_in_dim(x, [n, *x.shape()], [d + 1 for d in dims]),
        lambda: ops.select(x, rng.choice([0, -1, n - 2]), dim),
    ]
    return rng.choice(steps)()


def laid_out(rng, *shape):
    transposed = torch.randn(shape[::-1]).transpose(0, -1)
    gapped = torch.randn([2 * n + 1 for n in shape])[(slice(1, None, 2),) * len(shape)]
    return rng.choice([torch.randn(shape), torch.randn(shape), transposed, gapped])


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled
def test_random_definitions(seed):
    rng = random.Random(seed)
    with FusionDefinition() as fd:
        x, y, n = fd.define_tensor([-1, -1]), fd.define_tensor([-1]), fd.define_scalar(DataType.Int)
        for _ in range(3):
            if rng.random() < 0.3:  # so that later outputs may be its aliases
                fd.add_output(x)
            x = step(rng, x, y, n)
        fd.add_output(x)
    for _ in range(5):
        rows, columns = rng.choice([0, 1, 2, 3, 4, 6]), rng.choice([1, 2, 3, 4, 6, 8])
        other = rng.choice([columns, columns, 1, 2])
        inputs = [laid_out(rng, rows, columns), laid_out(rng, other), rng.randint(1, 4)]
        try:
            expected = evaluate(Definition(fd.fusion), inputs, "cpu")
        except (RuntimeError, IndexError):
            with pytest.raises(FusionError):
                fd.execute(inputs)
        else:
            torch.testing.assert_close(fd.execute(inputs), expected, equal_nan=True)
