"""A CPU's layer and group norms give 0 or NaN for huge values, each just where eager does."""

import platform

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, short_name

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="eager's vectors differ")
F32, F64, BF16 = torch.float32, torch.float64, torch.bfloat16


def layer(x):
    return F.layer_norm(x, x.shape[-1:])


def group(x):
    return F.group_norm(x, 4)


def channels_last(x):
    return group(x.permute(0, 3, 1, 2))


def between_convolutions(x):
    """Eager's are contiguous, and ours channels-last."""
    same = torch.eye(x.shape[1], dtype=x.dtype)[..., None, None]
    y = group(F.conv2d(x, same))
    return y, F.conv2d(y, same)


def heads(x):
    return layer((x - x.amax(-1, keepdim=True) / 64).unflatten(-1, (8, 64)))


CASES = {
    "one element": (layer, (32, 1)),
    "less than a vector": (layer, (32, 5)),
    "whole vectors": (layer, (32, 64)),
    "whole vectors but of halves": (layer, (32, 24)),
    "a tail": (layer, (32, 77)),
    "one long row": (layer, (1, 80000)),
    "columns": (lambda x: layer(x.mT), (2, 64, 40)),
    "columns with a tail": (lambda x: layer(x.mT), (2, 35, 40)),
    "permuted": (lambda x: F.layer_norm(x.mT, (4, 12)), (32, 12, 4)),
    "in two steps": (lambda x: F.layer_norm(x.permute(0, 2, 3, 1), (8, 600)), (4, 600, 4, 8)),
    "segments": (heads, (8, 512)),
    "groups": (group, (8, 8, 6, 4)),
    "groups with a tail": (group, (8, 12, 5, 3)),
    "channels last": (channels_last, (8, 5, 3, 16)),
    "channels last in two steps": (channels_last, (4, 40, 40, 32)),
}


def huge_inputs(shape, dtype):
    noise = torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(0))
    root = torch.finfo(dtype).max ** 0.5
    inputs = [noise * root * scale for scale in (1e-3, 0.5, 2, 6, 50, 1e6, root / 40)]
    inputs += [torch.full_like(noise, root * 6), (noise / 9 + 1) * root * (root / 40)]
    for place, value in ((0, root * 40), (1, root * 40), (1, INF), (0, NAN)):
        inputs.append(noise.flatten().index_fill(0, torch.tensor(place), value).view(shape))
    return [x.to(dtype) for x in inputs]


def check(compiled, fn, shape, dtype):
    for x in huge_inputs(shape, dtype):
        got, wanted = compiled(x), fn(x)
        assert torch.equal(got.isfinite(), wanted.isfinite())
        # Eager's formula for halves gives equal values its rounding error.
        kept = wanted.isfinite() & (wanted.abs() < 1e3)
        torch.testing.assert_close(got[kept], wanted[kept], rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("dtype", [F32, BF16, F64], ids=short_name)
@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_row(cpu, name, dtype):
    fn, shape = CASES[name]
    check(cpu.compile(fn), fn, shape, dtype)


@pytest.mark.parametrize("fn", [layer, group])
def test_symbolic_lengths(cpu, fn):
    compiled = cpu.compile(fn, True)
    for length in (40, 77, 3, 16):
        check(compiled, fn, (6, 8, length), F32)


@pytest.mark.parametrize(("side", "dynamic"), [(6, False), (40, False), (41, False), (42, True)])
def test_eagers_layout_decides(cpu, side, dynamic):
    compiled = cpu.compile(between_convolutions, dynamic, {"rewrite.layout": True})
    noise = cpu.randn(4, 32, side, side)
    for x in (noise, noise * 1e20, noise * 1e21, noise * 1e37):
        torch.testing.assert_close(
            compiled(x), between_convolutions(x), rtol=1e-4, atol=1e-4, equal_nan=True
        )


def test_statistics_and_gradients(cpu):
    def fn(x):
        return *torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-5), x.sum(-1).isinf()

    cpu.check(fn, (cpu.randn(16, 77) / 9 + 1) * 1e37)
    for length in (64, 77):
        cpu.check(layer, (cpu.randn(16, length) * 1e20).requires_grad_())
