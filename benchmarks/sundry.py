"""A fifth dozen of graphs at awkward sizes, from graphics, recommenders, finance and control."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def splat_covariances(b: Bench) -> Workload:
    """Turns the quaternions and scales of Gaussian splats into their covariance matrices."""

    def fn(quaternions, scales):
        w, x, y, z = F.normalize(quaternions, dim=-1).unbind(-1)
        entries = (
            1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y),
            2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x),
            2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y),
        )  # fmt: skip
        axes = torch.stack(entries, -1).unflatten(-1, (3, 3)) * scales[:, None]
        return (axes[:, :, None] * axes[:, None]).sum(-1)

    count = b.pick(3_000_017, 100_003)
    return Workload(fn, (b.randn(count, 4, dtype=F32), b.randn(count, 3, dtype=F32)))


def moving_zscore(b: Bench) -> Workload:
    """Compares each price's change with those of the last 21 days."""

    def fn(prices):
        windows = prices.diff(dim=1).unfold(1, 21, 1)
        return (windows[..., -1] - windows.mean(-1)) / (windows.std(-1) + 1e-3)

    return Workload(fn, (b.randn(b.pick(3_011, 101), 2_519, dtype=F32),))


def tile_blending(b: Bench) -> Workload:
    """Fades two decoded tiles of a video into each other, and makes pixels of them."""

    def fn(left, right):
        ramp = torch.arange(29, device=left.device) / 29
        seam = left[..., -29:] * (1 - ramp) + right[..., :29] * ramp
        frames = torch.cat([left[..., :-29].float(), seam, right[..., 29:].float()], -1)
        return ((frames / 8 + 0.5).clamp(0, 1) * 255).permute(1, 2, 3, 0).contiguous()

    shape = 3, b.pick(49, 3), 270, 253
    return Workload(fn, (b.randn(*shape), b.randn(*shape)))


def late_interaction(b: Bench) -> Workload:
    """Scores documents from the similarities of their tokens with those of a query."""

    def fn(similarities, is_token, weights):
        best = similarities.masked_fill(~is_token[:, None], -1e4).amax(-1)
        return (best * weights).sum(-1).log_softmax(0)

    count = b.pick(15_013, 401)
    is_token = b.randint(5, count, 181) > 0
    return Workload(fn, (b.randn(count, 33, 181), is_token, b.randn(33, std=0.1)))


def scaled_transpose(b: Bench) -> Workload:
    """Scales a matrix by the largest magnitude of each block of 48 by 48, in both layouts."""

    def fn(x):
        blocks = x.float().unflatten(1, (-1, 48)).unflatten(0, (-1, 48))
        largest = blocks.abs().amax((1, 3), keepdim=True)
        scaled = (blocks / largest).flatten(2).flatten(0, 1).to(x.dtype)
        return scaled, scaled.t().contiguous(), largest

    return Workload(fn, (b.randn(48 * b.pick(173, 23), 48 * b.pick(107, 31)),))


def policy_targets(b: Bench) -> Workload:
    """The expected value of 51 atoms for each of 18 actions, and the softened best action's."""

    def fn(logits, atoms, is_legal):
        shares = logits.float().softmax(-1)
        policy = (shares * atoms).sum(-1).masked_fill(~is_legal, -1e4).softmax(-1)
        return (policy[..., None] * shares).sum(1)

    rows = b.pick(50_021, 1_501)
    return Workload(fn, (b.randn(rows, 18, 51), b.randn(51, dtype=F32), b.randint(4, rows, 18) > 0))


def history_pooling(b: Bench) -> Workload:
    """Weighs the embeddings of a user's last 43 items by their likeness to a candidate."""

    def fn(table, history, candidates):
        items = F.embedding(history, table)
        weights = ((items * candidates[:, None]).sum(-1) / 60).softmax(-1)
        return (weights[..., None] * items).sum(1)

    items, users = b.pick((300_007, 20_011), (10_007, 701))
    table, candidates = b.randn(items, 56, dtype=F32), b.randn(users, 56, dtype=F32)
    return Workload(fn, (table, b.randint(items, users, 43), candidates))


def weight_standardisation(b: Bench) -> Workload:
    """Modulates a convolution's filters by each image's style, and then normalises them."""

    def fn(filters, styles):
        own = filters * styles[:, None, :, None, None]
        return own * (own.square().sum((2, 3, 4), keepdim=True) + 1e-4).rsqrt()

    outputs, inputs = b.pick((488, 424), (88, 124))
    styles = b.randn(b.pick(13, 7), inputs, dtype=F32)
    return Workload(fn, (b.randn(outputs, inputs, 3, 3, dtype=F32), styles))


def soft_argmax(b: Bench) -> Workload:
    """The expected place of each of 17 joints, from heatmaps."""

    def fn(logits):
        shares = logits.float().flatten(2).softmax(-1).view(logits.shape)
        down, across = (torch.arange(n, device=logits.device) for n in logits.shape[2:])
        return torch.stack([(shares.sum(3) * down).sum(2), (shares.sum(2) * across).sum(2)], -1)

    return Workload(fn, (b.randn(b.pick(301, 11), 17, 95, 71),))


def local_response(b: Bench) -> Workload:
    """Divides each channel by the energy of its five neighbours."""

    def fn(x):
        energy = F.pad(x.square(), (0, 0, 0, 0, 2, 2)).unfold(1, 5, 1).mean(-1)
        return x * (2 + energy / 10).rsqrt()

    return Workload(fn, (b.randn(b.pick(99, 5), 96, 55, 55),))


def packed_lengths(b: Bench) -> Workload:
    """Gates a packed batch's tokens by their sequence's condition, with a residual."""

    def fn(x, update, conditions, sequences):
        shift, scale, gate = conditions[sequences].chunk(3, -1)
        return x + gate * (F.layer_norm(update, update.shape[-1:]) * (1 + scale) + shift)

    tokens, width = b.pick((23_117, 1_176), (1_117, 588))
    sequences = b.randint(37, tokens).sort().values
    x, update = b.randn(tokens, width), b.randn(tokens, width)
    return Workload(fn, (x, update, b.randn(37, 3 * width, dtype=F32), sequences))


def time_mixing(b: Bench) -> Workload:
    """Splits a series into a trend, by a moving mean of 25 steps, and what is left of it."""

    def fn(x, gain):
        x = (x - x.mean(1, keepdim=True)) * gain
        trend = F.avg_pool1d(F.pad(x.mT, (12, 12), "replicate"), 25, 1).mT
        return x - trend, trend

    x = b.randn(b.pick(61, 3), 719, 321, dtype=F32)
    return Workload(fn, (x, b.randn(321, dtype=F32)))


_INFERENCE = (
    splat_covariances, moving_zscore, tile_blending, late_interaction, scaled_transpose,
    policy_targets,
)  # fmt: skip
_TRAINING = (
    history_pooling, weight_standardisation, soft_argmax, local_response, packed_lengths,
    time_mixing,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
