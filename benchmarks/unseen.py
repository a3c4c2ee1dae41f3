"""Twelve more graphs at awkward sizes, for which no scheduler's rules were written."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def preference_loss(b: Bench) -> Workload:
    """Direct preference optimisation, from the logits of chosen and rejected answers."""

    def fn(logits, labels, is_answer):
        chosen = logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        good, bad = (chosen * is_answer).mean(1).chunk(2)
        return -F.logsigmoid(0.1 * (good - bad))

    shape, words = b.pick((6, 347), (2, 23)), 49_153
    return Workload(fn, (b.randn(*shape, words), b.randint(words, *shape), b.randint(2, *shape)))


def dice_loss(b: Bench) -> Workload:
    """Segments a scan into 14 organs."""

    def fn(logits, labels):
        shares = logits.float().softmax(1)
        truth = labels[:, None] == torch.arange(14, device=labels.device).view(14, 1, 1, 1)
        common, total = (x.sum((0, 2, 3, 4)) for x in (shares * truth, shares + truth))
        return 1 - 2 * common / total

    volume = b.pick((97, 113, 121), (23, 29, 31))
    return Workload(fn, (b.randn(2, 14, *volume), b.randint(14, 2, *volume)))


def response_norm(b: Bench) -> Workload:
    """ConvNeXt V2's global response normalisation, behind its activation."""

    def fn(x, gain, bias):
        x = F.gelu(x)
        norms = x.float().square().sum((1, 2), keepdim=True).sqrt()
        return gain * (x * (norms / (norms.mean(-1, keepdim=True) + 1e-6)).to(x.dtype)) + bias + x

    return Workload(fn, (b.randn(b.pick(50, 3), 37, 37, 704), b.randn(704), b.randn(704)))


def conformer_gate(b: Bench) -> Workload:
    """A gated linear unit over channels, with padded frames zeroed and a batch norm behind."""

    def fn(x, is_valid, weight, bias):
        gated = F.glu(x, 1) * is_valid[:, None]
        return F.silu(F.batch_norm(gated, None, None, weight, bias, training=True))

    clips = b.pick(70, 4)
    args = b.randn(clips, 2 * 360, 811), b.randint(8, clips, 811) > 0, b.randn(360), b.randn(360)
    return Workload(fn, args)


def feature_interaction(b: Bench) -> Workload:
    """A factorisation machine over 39 fields."""

    def fn(fields, weights):
        weighted = fields * weights[..., None]
        return (weighted.sum(1).square() - weighted.square().sum(1)).sum(1), weighted.flatten(1)

    rows = b.pick(100_003, 3_001)
    return Workload(fn, (b.randn(rows, 39, 10), b.randn(rows, 39, std=0.3)))


def fake_quantize(b: Bench) -> Workload:
    """Four bits in groups of 32 with a learned clip, and a straight-through gradient."""

    def fn(weight, clip):
        groups = weight.float().unflatten(1, (-1, 32))
        step = groups.detach().abs().amax(-1, keepdim=True) * clip.float().sigmoid() / 7
        scaled = (groups / step).clamp(-8, 7)
        return ((scaled + (scaled.round() - scaled).detach()) * step).flatten(1).to(weight.dtype)

    rows = b.pick(13_696, 301)
    return Workload(fn, (b.randn(rows, 3360), b.randn(rows, 105, 1, std=0.3)), slack=2e-2)


def image_preprocessing(b: Bench) -> Workload:
    """Crops, mirrors and normalises decoded images, and puts their channels first."""

    def fn(images, mean, spread):
        cropped = images[:, 5:-8, 11:-3].flip(2).permute(0, 3, 1, 2)
        return ((cropped / 255 - mean) / spread).contiguous()

    images = b.randint(256, b.pick(100, 6), 312, 413, 3).to(torch.uint8)
    mean, spread = (b.randn(3, 1, 1, dtype=F32, mean=0.4, std=0.05) for _ in range(2))
    return Workload(fn, (images, mean, spread))


def decode_boxes(b: Bench) -> Workload:
    """A detector's head: each side is the mean of 16 bins, and each anchor takes its best class."""

    def fn(head, anchors):
        bins, scores = head.split([64, 80], 1)
        sides = bins.unflatten(1, (4, 16)).float().softmax(2)
        sides = (sides * torch.arange(16, device=head.device)[:, None]).sum(2)
        boxes = torch.cat([anchors - sides[:, :2], anchors + sides[:, 2:]], 1)
        return boxes, scores.amax(1).sigmoid()

    return Workload(fn, (b.randn(b.pick(60, 3), 144, 5_733), b.randn(2, 5_733, dtype=F32)))


def wave_step(b: Bench) -> Workload:
    """A step of the wave equation on a grid, by a seven-point stencil."""

    def fn(now, before, speed):
        wide, inner = F.pad(now, (1,) * 6), slice(1, -1)
        around = wide[2:, inner, inner] + wide[:-2, inner, inner] + wide[inner, 2:, inner]
        around = around + wide[inner, :-2, inner] + wide[inner, inner, 2:] + wide[inner, inner, :-2]
        return 2 * now - before + speed * (around - 6 * now)

    grid = b.pick((201, 301, 401), (51, 101, 151))
    return Workload(fn, tuple(b.randn(*grid, dtype=F32) for _ in range(3)))


def advantages(b: Bench) -> Workload:
    """Returns to go over the tokens of each rollout, whitened over the batch."""

    def fn(rewards, values, is_live):
        returns = (rewards * is_live).flip(1).cumsum(1).flip(1)
        gains = (returns - values) * is_live
        return (gains - gains.mean()) / (gains.std() + 1e-8), returns

    shape = b.pick((5_003, 2_711), (301, 2_711))
    rewards, values = (b.randn(*shape, dtype=F32, mean=0) for _ in range(2))
    return Workload(fn, (rewards, values, b.randint(10, *shape) > 0))


def fourier_features(b: Bench) -> Workload:
    def fn(points, frequencies):
        angles = (points[..., None] * frequencies).flatten(1)
        return torch.cat([points, angles.sin(), angles.cos()], 1)

    return Workload(fn, (b.randn(b.pick(600_011, 20_011), 3, dtype=F32), b.randn(10, dtype=F32)))


def merge_tokens(b: Bench) -> Workload:
    """Keeps some of a vision model's tokens, each averaged with a partner, and normalises them."""

    def fn(x, kept, partners, weight):
        first, second = (x.take_along_dim(index[..., None], 1) for index in (kept, partners))
        return F.rms_norm((first + second) / 2, (1_408,), weight)

    images = b.pick(45, 2)
    picks = (b.randint(1_371, images, 677) for _ in range(2))
    return Workload(fn, (b.randn(images, 1_371, 1_408), *picks, b.randn(1_408)))


_INFERENCE = (
    image_preprocessing, decode_boxes, wave_step, advantages, fourier_features, merge_tokens,
)  # fmt: skip
_TRAINING = (
    preference_loss, dice_loss, response_norm, conformer_gate, feature_interaction, fake_quantize,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
