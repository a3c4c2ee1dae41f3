"""GEMMs with the work around them. Those with few rows have more weights than L2."""

from functools import partial

import torch
import torch.nn.functional as F
from workload import Bench, Suite, Workload


def weight(b: Bench, rows: int, columns: int) -> torch.Tensor:
    return b.randn(rows, columns, mean=0, std=columns**-0.5)


def swiglu_mlp(rows: int, b: Bench) -> Workload:
    def fn(x, norm, gate, up, down):
        h = F.rms_norm(x, x.shape[-1:], norm, 1e-6)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    width, inner = b.pick((4096, 14336), (512, 1536))
    weights = weight(b, inner, width), weight(b, inner, width), weight(b, width, inner)
    return Workload(fn, (b.randn(rows, width), b.randn(width, std=0.1), *weights))


def int8_mlp(rows: int, b: Bench) -> Workload:
    def fn(x, up, up_scales, down, down_scales):
        h = F.gelu(F.linear(x, up.to(x.dtype)) * up_scales)
        return x + F.linear(h, down.to(x.dtype)) * down_scales

    def quantized(rows, columns):
        values = (b.randint(255, rows, columns) - 127).to(torch.int8)
        return values, b.randn(rows, mean=2e-4, std=1e-5)

    width, inner = b.pick((4096, 14336), (512, 1536))
    return Workload(fn, (b.randn(rows, width), *quantized(inner, width), *quantized(width, inner)))


def linear_gelu(b: Bench) -> Workload:
    rows, width = b.pick((16384, 768), (256, 256))
    args = b.randn(rows, width), weight(b, 4 * width, width), b.randn(4 * width)
    return Workload(lambda x, w, bias: F.gelu(F.linear(x, w, bias)), args)


def gated_residual(b: Bench) -> Workload:
    rows, width = b.pick((2048, 1024), (256, 256))
    args = b.randn(rows, width), weight(b, width, width), b.randn(width), b.randn(rows, width)
    return Workload(lambda x, w, gate, residual: residual + gate * F.linear(x, w), args)


def lora_mlp_train(b: Bench) -> Workload:
    """Frozen weights with adapters of rank 16."""
    rows, width, inner = b.pick((4100, 4096, 11008), (130, 128, 352))
    frozen = weight(b, inner, width), weight(b, inner, width), weight(b, width, inner)

    def fn(x, *adapters):
        def linear(x, n):
            a, b = adapters[2 * n : 2 * n + 2]
            return F.linear(x, frozen[n]) + F.linear(F.linear(x, a), b) * 2.0

        return x + linear(F.silu(linear(x, 0)) * linear(x, 1), 2)

    shapes = (shape for w in frozen for shape in ((16, w.size(1)), (w.size(0), 16)))
    args = b.randn(rows, width, mean=0, std=1), *(weight(b, *shape) for shape in shapes)
    return Workload(fn, tuple(x.requires_grad_() for x in args), backward=True)


SUITE: Suite = {
    **{f"swiglu_mlp_{rows}": partial(swiglu_mlp, rows) for rows in (1, 2, 8, 16)},
    **{f"int8_mlp_{rows}": partial(int8_mlp, rows) for rows in (1, 4, 16)},
    "linear_gelu": linear_gelu,
    "gated_residual": gated_residual,
    "lora_mlp_train": lora_mlp_train,
}
