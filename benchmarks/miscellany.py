"""A fourth dozen of graphs at awkward sizes, from video, ranking, physics and point clouds."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def video_to_rgb(b: Bench) -> Workload:
    """Converts frames whose two colour planes have half the resolution."""

    def fn(luma, chroma):
        u, v = (chroma.float() - 128).repeat_interleave(2, 1).repeat_interleave(2, 2).unbind(-1)
        y = 1.164 * (luma.float() - 16)
        planes = y + 1.596 * v, y - 0.392 * u - 0.813 * v, y + 2.017 * u
        return torch.stack(planes, 1).clamp(0, 255) / 255

    frames = b.pick(27, 2)
    shapes = (frames, 482, 854), (frames, 241, 427, 2)
    return Workload(fn, tuple(b.randint(256, *shape).to(torch.uint8) for shape in shapes))


def heatmap_peaks(b: Bench) -> Workload:
    """Keeps the local maxima of a detector's heatmaps, and the best of each."""

    def fn(logits):
        peaks = torch.where(F.max_pool2d(logits, 3, 1, 1) == logits, logits.sigmoid(), 0)
        return peaks, peaks.amax((2, 3))

    return Workload(fn, (b.randn(b.pick(19, 1), 91, 101, 153),))


def gravity(b: Bench) -> Workload:
    def fn(places, masses):
        offsets = places[None] - places[:, None]
        pulls = masses * (offsets.square().sum(-1) + 0.5).pow(-1.5)
        return (offsets * pulls[..., None]).sum(1)

    count = b.pick(9_973, 1_201)
    return Workload(fn, (b.randn(count, 3, dtype=F32), b.randn(count, dtype=F32)))


def lion_step(b: Bench) -> Workload:
    """With a moving average of the weights, over tensors of many sizes."""
    shapes = [(rows, b.pick(1_237, 137)) for rows in (3, 411, 1_237, 2_050, 4_948, 7)] * 2

    def fn(weights, gradients, momenta, averages):
        results = []
        for w, g, m, average in zip(weights, gradients, momenta, averages, strict=True):
            new = 0.999 * w - 1e-3 * (8 * m + g).tanh()
            results += [new, m.lerp(g, 0.01), average.lerp(new, 0.001)]
        return results

    return Workload(fn, tuple([b.randn(*x, dtype=F32) for x in shapes] for _ in range(4)))


def forward_algorithm(b: Bench) -> Workload:
    """Three steps of a conditional random field with 37 tags."""

    def fn(scores, emissions, transitions):
        for step in emissions.unbind(1):
            scores = (scores[..., None] + transitions).logsumexp(1) + step
        return scores

    rows = b.pick(30_011, 1_003)
    shapes = (rows, 37), (rows, 3, 37), (37, 37)
    return Workload(fn, tuple(b.randn(*shape, dtype=F32) for shape in shapes))


def paged_dequantise(b: Bench) -> Workload:
    """Collects a cache's pages of int8, which have a scale for each token and head."""

    def fn(pages, scales, table):
        return (pages[table] * scales[table][..., None]).flatten(1, 2).transpose(1, 2).contiguous()

    count = b.pick(9_001, 301)
    pages = (b.randint(256, count, 16, 6, 80) - 128).to(torch.int8)
    return Workload(fn, (pages, b.randn(count, 16, 6), b.randint(count, b.pick(53, 3), 117)))


def pairwise_ranking(b: Bench) -> Workload:
    """A logistic loss over all pairs of a list, weighted by the difference in relevance."""

    def fn(scores, grades):
        gaps = (grades[:, :, None] - grades[:, None]).clamp(min=0)
        return (F.softplus(scores[:, None] - scores[:, :, None]) * gaps).sum((1, 2))

    lists = b.pick(5_003, 151)
    return Workload(fn, (b.randn(lists, 87, dtype=F32), b.randint(5, lists, 87).int()))


def edge_features(b: Bench) -> Workload:
    """Pools over the differences between each point and its 19 neighbours."""

    def fn(x, neighbours, weight):
        clouds = torch.arange(len(x), device=x.device)[:, None, None]
        edges = F.leaky_relu((x[clouds, neighbours] - x[:, :, None]) * weight, 0.2)
        return torch.cat([x, edges.mean(2)], -1)

    clouds, points = b.pick(23, 2), 2_047
    x, weight = b.randn(clouds, points, 72, dtype=F32), b.randn(72, dtype=F32)
    return Workload(fn, (x, b.randint(points, clouds, points, 19), weight))


def stream_mixing(b: Bench) -> Workload:
    """Hyper-connections: each token mixes four residual streams, and adds a layer's result."""

    def fn(streams, mixing, result, gates):
        mixed = (mixing.softmax(-1)[..., None] * streams[:, None]).sum(2)
        return mixed + gates.sigmoid()[..., None] * result[:, None]

    tokens, width = b.pick((5_501, 2_304), (301, 1_152))
    shapes = (tokens, 4, width), (tokens, 4, 4), (tokens, width), (tokens, 4)
    return Workload(fn, tuple(b.randn(*shape) for shape in shapes))


def gated_head_norm(b: Bench) -> Workload:
    """Behind linear attention: each head is normalised, gated, and laid beside the others."""

    def fn(heads, gate, weight):
        return F.rms_norm(heads, (112,), weight).transpose(1, 2).flatten(2) * F.silu(gate)

    batch, length = b.pick((7, 1_903), (2, 303))
    heads, gate = b.randn(batch, 18, length, 112), b.randn(batch, length, 18 * 112)
    return Workload(fn, (heads, gate, b.randn(112)))


def smoothness_loss(b: Bench) -> Workload:
    """Penalises the slopes of an optical flow, except at the edges of its image."""

    def fn(flow, image):
        def along(dim):
            edges = (-image.diff(dim=dim).square().mean(1, keepdim=True) / 8).exp()
            return ((flow.diff(dim=dim).square() + 0.01).sqrt() * edges).mean((1, 2, 3))

        return along(2) + along(3)

    batch, size = b.pick(17, 2), b.pick((436, 1_023), (218, 511))
    return Workload(fn, (b.randn(batch, 2, *size, dtype=F32), b.randn(batch, 3, *size, dtype=F32)))


def energy_norm(b: Bench) -> Workload:
    """Divides each band of a spectrogram by a learned power of its running mean."""

    def fn(x, power, offset):
        energy = x.square() + 0.1
        mean = energy.cumsum(-1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
        return (energy / mean.pow(power.sigmoid()) + offset.exp()).sqrt()

    bands = (b.randn(129, 1, dtype=F32, std=0.5) for _ in range(2))
    return Workload(fn, (b.randn(b.pick(67, 5), 129, 1_601, dtype=F32), *bands))


_INFERENCE = video_to_rgb, heatmap_peaks, gravity, lion_step, forward_algorithm, paged_dequantise
_TRAINING = (
    pairwise_ranking, edge_features, stream_mixing, gated_head_norm, smoothness_loss, energy_norm,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
