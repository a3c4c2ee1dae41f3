"""Twelve parts of real models at odd sizes."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of


def triangle_gate(b: Bench) -> Workload:
    """A protein model's pair features: normalised, gated, masked, and channels moved in front."""

    def fn(pair, gate, mask, weight, bias):
        normed = F.layer_norm(pair, (128,), weight, bias)
        return (normed * gate.sigmoid() * mask[..., None]).permute(2, 0, 1).contiguous()

    n = b.pick(573, 121)
    mask = (b.randn(n, n) > -2).to(b.widened(b.dtype))
    return Workload(fn, (b.randn(n, n, 128), b.randn(n, n, 128), mask, b.randn(128), b.randn(128)))


def snake(b: Bench) -> Workload:
    """An audio codec's activation, on a clip of no round length."""

    def fn(x, alpha):
        return x + (alpha * x).sin().square() / (alpha + 1e-9)

    return Workload(fn, (b.randn(b.pick(12, 1), 96, 44_101), b.randn(96, 1, std=0.1)))


def distillation_loss(b: Bench) -> Workload:
    teacher = b.randn(b.pick(1531, 47), 32_003)

    def fn(student):
        targets = (teacher.float() / 2).log_softmax(-1)
        guesses = (student.float() / 2).log_softmax(-1)
        return F.kl_div(guesses, targets, log_target=True, reduction="batchmean")

    return Workload(fn, (b.randn(*teacher.shape),), floor_bytes=5 * teacher.nbytes)


def focal_loss(b: Bench) -> Workload:
    """A detector's loss over 91 classes at each anchor."""

    def fn(logits, labels):
        hits = (labels[..., None] == torch.arange(91, device=labels.device)).float()
        losses = F.binary_cross_entropy_with_logits(logits.float(), hits, reduction="none")
        misses = (hits - logits.float().sigmoid()).abs()
        return (losses * misses.square() * (0.75 - 0.5 * hits)).sum((1, 2))

    shape = b.pick((5, 120_087), (2, 9_011))
    return Workload(fn, (b.randn(*shape, 91), b.randint(91, *shape)))


def box_overlaps(b: Bench) -> Workload:
    """The best match by intersection over union for each anchor."""

    def fn(anchors, boxes):
        low = torch.maximum(anchors[:, None, :2], boxes[:, :2])
        high = torch.minimum(anchors[:, None, 2:], boxes[:, 2:])
        common = (high - low).clamp(min=0).prod(-1)
        areas = [(x[:, 2:] - x[:, :2]).prod(-1) for x in (anchors, boxes)]
        return (common / (areas[0][:, None] + areas[1] - common)).amax(1)

    def corners(count: int) -> torch.Tensor:
        start, size = (b.randn(count, 2, dtype=torch.float32) for _ in range(2))
        return torch.cat([start, start + size.abs() + 1], 1)

    return Workload(fn, (corners(b.pick(242_991, 20_011)), corners(173)))


def pixel_shuffle_prelu(b: Bench) -> Workload:
    args = b.randn(b.pick(6, 1), 9 * 28, b.pick(181, 61), 319), b.randn(28, std=0.1)
    return Workload(lambda x, slope: F.prelu(F.pixel_shuffle(x, 3), slope), args)


def instance_norm_padded(b: Bench) -> Workload:
    """Between two convolutions of a style-transfer network."""

    def fn(x, weight, bias):
        return F.pad(F.instance_norm(x, weight=weight, bias=bias).relu(), (1, 1, 1, 1), "reflect")

    return Workload(fn, (b.randn(b.pick(14, 1), 88, 135, 241), b.randn(88), b.randn(88)))


def squeeze_excite(b: Bench) -> Workload:
    """The gate has no layers of its own here, so that memory bounds the row."""

    def fn(x, skip, weight):
        x = F.hardswish(x)
        return x * (x.mean((2, 3), keepdim=True) * weight).sigmoid() + skip

    shape = b.pick(96, 6), 232, 38, 38
    images = (b.randn(*shape).contiguous(memory_format=torch.channels_last) for _ in range(2))
    return Workload(fn, (*images, b.randn(232, 1, 1, std=0.3)))


def volume_rendering(b: Bench) -> Workload:
    """Composites 193 samples along each ray."""

    def fn(density, steps, colours):
        depth = F.softplus(density) * steps.abs() / 100
        weights = (1 - (-depth).exp()) * (depth - depth.cumsum(-1)).exp()
        return (weights[..., None] * colours.sigmoid()).sum(1), weights.sum(1)

    rays = b.pick(70_001, 4_001)
    shapes = (rays, 193), (rays, 193), (rays, 193, 3)
    return Workload(fn, tuple(b.randn(*shape, dtype=torch.float32) for shape in shapes))


def lstm_cell(b: Bench) -> Workload:
    def fn(from_input, from_hidden, bias, cell):
        write, forget, new, read = (from_input + from_hidden + bias).chunk(4, -1)
        cell = forget.sigmoid() * cell + write.sigmoid() * new.tanh()
        return read.sigmoid() * cell.tanh(), cell

    rows, width = b.pick(9_001, 301), 1150
    gates = (b.randn(rows, 4 * width, mean=0, std=1) for _ in range(2))
    return Workload(fn, (*gates, b.randn(4 * width, std=0.1), b.randn(rows, width)))


def patch_merging(b: Bench) -> Workload:
    """A hierarchical transformer pads an odd image, and joins each two by two patches."""

    def fn(x, weight, bias):
        x = F.pad(x, (0, 0, 0, 1, 0, 1))
        joined = torch.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)
        return F.layer_norm(joined, (4 * 112,), weight, bias)

    return Workload(fn, (b.randn(b.pick(24, 1), 101, 167, 112), b.randn(448), b.randn(448)))


def log_mel(b: Bench) -> Workload:
    """Takes out each band's mean and spread over the valid frames, and puts time first."""

    def fn(power, lengths):
        valid = torch.arange(power.shape[-1], device=power.device) < lengths[:, None, None]
        logs = (power.abs() + 1e-5).log() * valid
        centred = (logs - logs.sum(-1, keepdim=True) / lengths[:, None, None]) * valid
        spread = (centred.square().sum(-1, keepdim=True) / (lengths[:, None, None] - 1)).sqrt()
        return (centred / (spread + 1e-5)).transpose(1, 2).contiguous()

    clips = b.pick(110, 8)
    power = b.randn(clips, 80, 3001, dtype=torch.float32)
    return Workload(fn, (power, b.randint(2000, clips) + 1000))


_INFERENCE = (
    triangle_gate, box_overlaps, pixel_shuffle_prelu, instance_norm_padded, volume_rendering,
    log_mel,
)  # fmt: skip
_TRAINING = snake, distillation_loss, focal_loss, squeeze_excite, lstm_cell, patch_merging
SUITE = suite_of(_INFERENCE, _TRAINING)
