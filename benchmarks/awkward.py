"""Graphs whose memory is awkward to walk: stencils, resizing, and tensors in two layouts."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of


def channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def pooling_mixer(b: Bench) -> Workload:
    images = b.randn(b.pick(64, 4), 128, 56, 56)
    return Workload(lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x, (images,))


def upsample_add(b: Bench) -> Workload:
    args = tuple(b.randn(b.pick(16, 1), 256, side, side) for side in (64, 128))
    return Workload(lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear") + y, args)


def upsample_add_channels_last(b: Bench) -> Workload:
    work = upsample_add(b)
    return Workload(work.fn, tuple(map(channels_last, work.args)))


def upsample_logits(b: Bench) -> Workload:
    logits = b.randn(2, b.pick(150, 10), 128, 128)
    return Workload(lambda x: F.interpolate(x, scale_factor=4, mode="bilinear"), (logits,))


def bicubic_resize(b: Bench) -> Workload:
    images = b.randn(b.pick(128, 8), 3, 300, 400)
    return Workload(lambda x: F.interpolate(x, size=(448, 448), mode="bicubic"), (images,))


def convnext_arguments(b: Bench) -> tuple[torch.Tensor, ...]:
    return b.randn(b.pick(64, 4), 192, 56, 56), b.randn(192), b.randn(192)


def norm_over_channels(b: Bench) -> Workload:
    def fn(x, weight, bias):
        mean = x.mean(1, keepdim=True)
        normed = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
        return weight[:, None, None] * normed + bias[:, None, None]

    return Workload(fn, convnext_arguments(b))


def permuted_layernorm(b: Bench) -> Workload:
    def fn(x, weight, bias):
        return F.layer_norm(x.permute(0, 2, 3, 1), (192,), weight, bias)

    return Workload(fn, convnext_arguments(b))


def video_channel_norm(b: Bench) -> Workload:
    args = b.randn(1, 384, b.pick(4, 1), b.pick(240, 60), 208), b.randn(384, 1, 1, 1)
    return Workload(lambda x, gain: F.silu(F.normalize(x, dim=1) * gain * 19.6), args)


def groupnorm_channels_last(b: Bench) -> Workload:
    args = channels_last(b.randn(b.pick(32, 2), 320, 64, 64)), b.randn(320), b.randn(320)
    return Workload(lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias)), args)


def causal_convolution(b: Bench) -> Workload:
    length = b.pick(2048, 128)

    def fn(x, weight, bias):
        mixed = F.conv1d(x.transpose(1, 2), weight, bias, padding=3, groups=4096)
        return F.silu(mixed[..., :length]).transpose(1, 2)

    return Workload(fn, (b.randn(8, length, 4096), b.randn(4096, 1, 4), b.randn(4096)))


def transposed_add_rmsnorm(b: Bench) -> Workload:
    batch = b.pick(16, 1)
    args = b.randn(batch, 4096, 1024), b.randn(batch, 1024, 4096), b.randn(1024)
    return Workload(lambda x, y, weight: F.rms_norm(x + y.transpose(1, 2), (1024,), weight), args)


def diagonal_of_product(b: Bench) -> Workload:
    side = b.pick(8192, 2048)
    return Workload(lambda x, y: (x * y.t()).sum(1), (b.randn(side, side), b.randn(side, side)))


_INFERENCE = (
    pooling_mixer, upsample_add, upsample_logits, bicubic_resize, norm_over_channels,
    video_channel_norm, transposed_add_rmsnorm, diagonal_of_product,
)  # fmt: skip
_TRAINING = (
    upsample_add_channels_last, permuted_layernorm, groupnorm_channels_last, causal_convolution,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
