"""A seventh dozen graphs at awkward sizes."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def tone_mapping(b: Bench) -> Workload:
    """Compresses an image's luminance around its geometric mean, and keeps its colours."""

    def fn(image, weights):
        image = image.abs()
        luminance = (image * weights.abs()[:, None, None]).sum(1, keepdim=True) + 1e-2
        scaled = 0.18 * luminance / luminance.log().mean((2, 3), keepdim=True).exp()
        return (image / luminance * scaled / (1 + scaled)).sqrt()

    return Workload(fn, (b.randn(b.pick(13, 1), 3, 719, 1_279, dtype=F32), b.randn(3, dtype=F32)))


def trimmed_mean(b: Bench) -> Workload:
    """Averages the updates of 45 clients, without the five highest and lowest of each weight."""

    def fn(updates, weights):
        return weights + updates.sort(-1).values[:, 5:-5].mean(-1)

    count = b.pick(400_009, 9_001)
    return Workload(fn, (b.randn(count, 45, dtype=F32), b.randn(count, dtype=F32)))


def box_drawing(b: Bench) -> Workload:
    """Makes masks from prototypes' logits, cuts each to its box, and rates it."""

    def fn(logits, boxes):
        y, x = (torch.arange(n, device=logits.device) for n in logits.shape[1:])
        top, left, height, width = (edge[:, None, None] for edge in boxes.unbind(1))
        inside = (y[:, None] >= top) & (y[:, None] < top + height) & (x >= left)
        masks = (logits > 0) & inside & (x < left + width)
        return masks, (logits.float().sigmoid() * masks).sum((1, 2)) / (masks.sum((1, 2)) + 1)

    count = b.pick(1_501, 61)
    return Workload(fn, (b.randn(count, 153, 211), b.randint(120, count, 4)))


def kalman_update(b: Bench) -> Workload:
    """Corrects many tracks' positions and speeds by one measurement of each position."""

    def fn(states, covariances, seen):
        gains = covariances[:, :, 0] / (covariances[:, :1, 0].abs() + 1)
        corrected = states + gains * (seen - states[:, 0])[:, None]
        return corrected, covariances - gains[:, :, None] * covariances[:, None, 0]

    count = b.pick(2_000_003, 100_003)
    shapes = (count, 3), (count, 3, 3), (count,)
    return Workload(fn, tuple(b.randn(*shape, dtype=F32) for shape in shapes))


def energy_gate(b: Bench) -> Workload:
    """Divides a spectrogram by its bands' running energy, and compresses it."""

    def fn(power, bias):
        power = power.square()
        smooth = F.avg_pool1d(power, 9, 1, 4, count_include_pad=False)
        return (power * (smooth + 1e-3).rsqrt() + bias.abs()[:, None]).sqrt()

    return Workload(fn, (b.randn(b.pick(97, 5), 129, 1_877, dtype=F32), b.randn(129, dtype=F32)))


def beam_scores(b: Bench) -> Workload:
    """Extends five beams by a token, and keeps each sentence's best."""

    def fn(logits, scores, is_done):
        totals = logits.float().log_softmax(-1).masked_fill(is_done[..., None], -1e4)
        return (totals + scores[..., None]).flatten(1).max(-1)

    shape = b.pick(131, 5), 5
    args = b.randn(*shape, 58_101), b.randn(*shape, dtype=F32), b.randint(4, *shape) == 0
    return Workload(fn, args)


def selective_kernel(b: Bench) -> Workload:
    """Blends two branches of a network, channel by channel, by how strongly each responds."""

    def fn(small, large, gains):
        both = torch.stack([F.silu(small), F.silu(large)], 1)
        weights = (both.mean((3, 4)) * gains).softmax(1)
        return (both * weights[..., None, None]).sum(1)

    shape = b.pick(67, 3), 232, 37, 43
    return Workload(fn, (b.randn(*shape), b.randn(*shape), b.randn(2, 232, std=0.3)))


def ordinal_depth(b: Bench) -> Workload:
    """Reads a depth from 27 bins of each pixel, and rates it by its logarithm's spread."""

    def fn(logits, centres, truth):
        depth = (logits.float().softmax(1) * centres.abs()[:, None, None]).sum(1)
        gaps = (depth + 0.1).log() - (truth.abs() + 0.1).log()
        return gaps.square().mean((1, 2)) - 0.85 * gaps.mean((1, 2)).square()

    batch, sides = b.pick(19, 1), (213, 283)
    args = b.randn(batch, 27, *sides), b.randn(27, dtype=F32), b.randn(batch, *sides, dtype=F32)
    return Workload(fn, args)


def cross_network(b: Bench) -> Workload:
    """Three layers of a recommender that cross its features with themselves."""

    def fn(first, weights, biases):
        x = first
        for weight, bias in zip(weights, biases, strict=True):
            x = first * (x * weight).mean(-1, keepdim=True) + bias + x
        return x

    shapes = (b.pick(50_021, 2_003), 429), (3, 429), (3, 429)
    return Workload(fn, tuple(b.randn(*shape, dtype=F32, std=1) for shape in shapes))


def survival_loss(b: Bench) -> Workload:
    """The likelihood of an event in one of 73 intervals, or of none so far."""

    def fn(logits, intervals, is_seen):
        survived = F.logsigmoid(-logits).cumsum(-1).gather(-1, intervals)
        return -(survived + is_seen * logits.gather(-1, intervals)).mean()

    count = b.pick(300_007, 10_007)
    args = b.randn(count, 73, dtype=F32), b.randint(73, count, 1), b.randint(2, count, 1) > 0
    return Workload(fn, args)


def pyramid_fusion(b: Bench) -> Workload:
    """Joins a level of a feature pyramid with the one above and the one below."""

    def fn(fine, own, coarse, weights):
        a, c, d = weights.relu() / (weights.relu().sum() + 1e-2)
        return F.silu(a * F.max_pool2d(fine, 2) + c * own + d * F.interpolate(coarse, None, 2.0))

    levels = (b.randn(b.pick(21, 1), 88, 23 * n, 31 * n) for n in (4, 2, 1))
    return Workload(fn, (*levels, b.randn(3, std=0.2)))


def capsule_routing(b: Bench) -> Workload:
    """One round of routing by agreement, from 289 capsules to 11."""

    def fn(votes, priors):
        totals = (priors.softmax(-1)[..., None] * votes).mean(1)
        length = totals.square().sum(-1, keepdim=True)
        squashed = totals * length.sqrt() / (1 + length)
        return squashed, priors + (votes * squashed[:, None]).sum(-1)

    shape = b.pick(503, 19), 289, 11
    return Workload(fn, (b.randn(*shape, 18, dtype=F32), b.randn(*shape, dtype=F32)))


_INFERENCE = tone_mapping, trimmed_mean, box_drawing, kalman_update, energy_gate, beam_scores
_TRAINING = (
    selective_kernel, ordinal_depth, cross_network, survival_loss, pyramid_fusion, capsule_routing,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
