"""A third dozen of graphs at awkward sizes, from vision, audio, geometry and optimisers."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def cost_volume(b: Bench) -> Workload:
    """Correlates a stereo pair's features at nine disparities."""

    def fn(left, right):
        shifted = (F.pad(right, (d, -d)) for d in range(9))
        return F.leaky_relu(torch.stack([(left * x).mean(1) for x in shifted], 1), 0.1)

    shape = b.pick((14, 48, 135, 241), (1, 48, 67, 121))
    return Workload(fn, (b.randn(*shape), b.randn(*shape)))


def delta_features(b: Bench) -> Workload:
    """Joins a filter bank with its slope over time, and normalises each utterance."""

    def fn(x):
        wide = torch.cat([x[:, :1], x[:, :1], x, x[:, -1:], x[:, -1:]], 1)
        slope = (wide[:, 3:-1] - wide[:, 1:-3] + 2 * (wide[:, 4:] - wide[:, :-4])) / 10
        both = torch.cat([x, slope], 2)
        return (both - both.mean(1, keepdim=True)) / (both.std(1, keepdim=True) + 1e-5)

    return Workload(fn, (b.randn(b.pick(110, 7), 1_499, 83, dtype=F32),))


def overlap_add(b: Bench) -> Workload:
    """Weighs overlapping patches with a window, and puts the image back together."""
    size = b.pick((268, 412), (124, 156))

    def fn(patches, window):
        return F.fold(patches * window, size, 8, stride=4).clamp(-20, 20)

    count = (size[0] // 4 - 1) * (size[1] // 4 - 1)
    patches = b.randn(b.pick(21, 5), 3 * 64, count, dtype=F32)
    return Workload(fn, (patches, b.randn(3 * 64, 1, dtype=F32, std=0.2)))


def adafactor_step(b: Bench) -> Workload:
    def fn(weight, gradient, by_row, by_column):
        squares = gradient.float().square() + 1e-30
        by_row = 0.9 * by_row.abs() + 0.1 * squares.mean(1, keepdim=True)
        by_column = 0.9 * by_column.abs() + 0.1 * squares.mean(0)
        update = gradient * (by_row / by_row.mean()).rsqrt() * by_column.rsqrt()
        update = update / update.square().mean().sqrt().clamp(min=1)
        return weight - 0.01 * update, by_row, by_column

    rows, columns = b.pick((9_011, 3_420), (1_011, 1_420))
    moments = b.randn(rows, 1, dtype=F32), b.randn(columns, dtype=F32)
    return Workload(fn, (b.randn(rows, columns, dtype=F32), b.randn(rows, columns), *moments))


def penalised_logits(b: Bench) -> Workload:
    """A server's logits processors: penalties, a temperature, and a cut relative to the best."""

    def fn(logits, counts, temperature):
        x = logits.float()
        x = torch.where(counts > 0, torch.where(x > 0, x / 1.2, x * 1.2), x) - 0.1 * counts
        x = x / (temperature.abs() + 0.5)
        return (x - x.amax(-1, keepdim=True)).clamp(min=-12).softmax(-1)

    shape = b.pick(173, 9), 151_669
    counts = (b.randint(40, *shape) - 36).clamp(min=0).int()
    return Workload(fn, (b.randn(*shape), counts, b.randn(shape[0], 1, dtype=F32)))


def skinning(b: Bench) -> Workload:
    """Moves each vertex of some meshes by a blend of four joints' transforms."""

    def fn(points, joints, weights, transforms):
        blended = (transforms[:, joints] * weights.softmax(-1)[..., None, None]).sum(2)
        return (blended[..., :3] * points[:, :, None]).sum(-1) + blended[..., 3]

    meshes, count = b.pick(301, 19), 10_475
    points, weights = b.randn(meshes, count, 3, dtype=F32), b.randn(count, 4, dtype=F32)
    transforms = b.randn(meshes, 55, 3, 4, dtype=F32)
    return Workload(fn, (points, b.randint(55, count, 4), weights, transforms))


def partial_rotary(b: Bench) -> Workload:
    """Rotates neighbouring pairs in the first 36 of each head's 88 channels, as GPT-J does."""

    def fn(x, angles):
        turned, rest = x[..., :36].unflatten(-1, (18, 2)), x[..., 36:]
        (even, odd), cos, sin = turned.unbind(-1), angles.detach().cos(), angles.detach().sin()
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
        return torch.cat([turned.to(x.dtype), rest], -1).transpose(1, 2).contiguous()

    length = b.pick(1_777, 377)
    angles = b.randn(length, 1, 18, dtype=F32)
    return Workload(lambda x: fn(x, angles), (b.randn(b.pick(11, 3), length, 22, 88),))


def message_passing(b: Bench) -> Workload:
    """A gated sum over each node's incoming edges, with a residual."""

    def fn(x, gates, sources, targets):
        messages = x[sources] * gates.sigmoid()[:, None]
        return x + F.silu(torch.zeros_like(x).index_add(0, targets, messages))

    nodes, edges = b.pick((70_001, 500_009), (3_001, 20_011))
    ends = b.randint(nodes, edges), b.randint(nodes, edges)
    return Workload(fn, (b.randn(nodes, 100, dtype=F32), b.randn(edges, dtype=F32), *ends))


def structural_similarity(b: Bench) -> Workload:
    """The loss of self-supervised depth estimation, over windows of 3 by 3."""

    def fn(x, y):
        x, y = (F.pad(image, (1,) * 4, "reflect") for image in (x, y))
        mx, my, xx, yy, xy = (F.avg_pool2d(t, 3, 1) for t in (x, y, x * x, y * y, x * y))
        above = (2 * mx * my + 1) * (2 * (xy - mx * my) + 1)
        below = (mx * mx + my * my + 1) * (xx - mx * mx + yy - my * my + 1)
        return ((1 - above / below) / 2).mean(1)

    shape = b.pick(13, 2), 3, *b.pick((375, 621), (187, 311))
    return Workload(fn, (b.randn(*shape, dtype=F32), b.randn(*shape, dtype=F32)))


def mixture_density(b: Bench) -> Workload:
    """The log-likelihood of a robot's 7 joint angles under a mixture of 11 Gaussians."""

    def fn(head, actions):
        logits, means, spreads = head.float().split([11, 77, 77], -1)
        means, spreads = (
            means.unflatten(-1, (11, 7)),
            F.softplus(spreads).unflatten(-1, (11, 7)) + 1,
        )
        each = -0.5 * ((actions[:, None] - means) / spreads).square() - spreads.log()
        return (logits.log_softmax(-1) + each.sum(-1)).logsumexp(-1)

    rows = b.pick(200_003, 7_001)
    return Workload(fn, (b.randn(rows, 165), b.randn(rows, 7, dtype=F32)))


def block_attention(b: Bench) -> Workload:
    """Gates channels by their statistics over the image, and pixels by theirs over channels."""

    def fn(x, gain):
        x = x * (gain * (x.mean((2, 3), keepdim=True) + x.std((2, 3), keepdim=True))).sigmoid()
        return x * (x.mean(1, keepdim=True) + x.square().mean(1, keepdim=True) / 8).sigmoid()

    return Workload(fn, (b.randn(b.pick(52, 3), 232, 45, 61), b.randn(232, 1, 1, std=0.1)))


def pooled_stem(b: Bench) -> Workload:
    """Scales and shifts each channel, and pools over overlapping windows."""

    def fn(x, scale, shift):
        # With padding of its own, the gradient of eager's pooling is wrong in this layout.
        return F.avg_pool2d(F.pad(F.hardswish(x * scale + shift), (1,) * 4), 3, 2)

    x = b.randn(b.pick(37, 2), 150, 190, 40).permute(0, 3, 1, 2)
    return Workload(fn, (x, b.randn(40, 1, 1, std=0.2), b.randn(40, 1, 1)))


_INFERENCE = cost_volume, delta_features, overlap_add, adafactor_step, penalised_logits, skinning
_TRAINING = (
    partial_rotary, message_passing, structural_similarity, mixture_density, block_attention,
    pooled_stem,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
