"""An eighth dozen graphs at awkward sizes."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def edge_strength(b: Bench) -> Workload:
    """Sobel gradients of grey images, as a strength relative to the image's greatest."""

    def fn(image):
        down = image[:, :-2] + 2 * image[:, 1:-1] + image[:, 2:]
        across = image[..., :-2] + 2 * image[..., 1:-1] + image[..., 2:]
        strength = torch.hypot(down[..., 2:] - down[..., :-2], across[:, 2:] - across[:, :-2])
        return strength / strength.amax((1, 2), keepdim=True)

    return Workload(fn, (b.randn(b.pick(53, 3), 601, 803, dtype=F32),))


def option_prices(b: Bench) -> Workload:
    """The Black-Scholes prices of calls, for each stock, strike and maturity."""

    def fn(spots, volatilities, strikes, years):
        spots, strikes, years = spots.exp()[:, None, None], strikes.exp()[:, None], years.abs() + 1
        spread = (volatilities.abs() + 0.1) * years.sqrt()
        upper = (spots / strikes).log() / spread + spread / 2
        return spots * torch.special.ndtr(upper) - strikes * torch.special.ndtr(upper - spread)

    stocks = b.pick(30_011, 1_009)
    shapes = (stocks,), (stocks, 41, 19), (41,), (19,)
    return Workload(fn, tuple(b.randn(*shape, dtype=F32) for shape in shapes))


def code_distances(b: Bench) -> Workload:
    """Looks up each query's distance to product-quantised vectors, and keeps the least."""

    def fn(tables, codes):
        parts = torch.arange(codes.shape[1], device=codes.device)
        distances = tables[:, parts, codes.long()].sum(-1)
        return distances, distances.amin(1)

    codes = b.randint(256, b.pick(500_009, 20_011), 12).to(torch.uint8)
    return Workload(fn, (b.randn(7, 12, 256, dtype=F32), codes))


def mixed_batch(b: Bench) -> Workload:
    """Mixes each image with another, erases a square, and lays the result out channels last."""

    def fn(images, partners, shares, corners):
        mixed = torch.lerp(images, images[partners], shares.sigmoid()[:, None, None, None])
        offsets = torch.arange(images.shape[-1], device=images.device) - corners[..., None]
        rows, columns = ((offsets >= 0) & (offsets < 57)).unbind(1)
        erased = mixed.masked_fill((rows[:, :, None] & columns[:, None])[:, None], 0)
        return erased.contiguous(memory_format=torch.channels_last)

    n = b.pick(191, 7)
    return Workload(
        fn, (b.randn(n, 3, 299, 299), b.randint(n, n), b.randn(n), b.randint(240, n, 2))
    )


def drawdowns(b: Bench) -> Workload:
    """The deepest fall from a peak, and the ratio of return to risk, of simulated portfolios."""

    def fn(returns):
        value = (returns / 100).cumsum(1)
        return (value.cummax(1).values - value).amax(1), returns.mean(1) / returns.std(1)

    return Workload(fn, (b.randn(b.pick(100_003, 4_001), 253, dtype=F32),))


def particle_weights(b: Bench) -> Workload:
    """Weighs each filter's particles by an observation, and estimates its state."""

    def fn(particles, log_weights, seen):
        weights = (log_weights - (particles - seen[:, None]).square().sum(-1) / 2).softmax(1)
        return weights, (weights[..., None] * particles).sum(1), 1 / weights.square().sum(1)

    n = b.pick(3_001, 101)
    shapes = (n, 1_500, 5), (n, 1_500), (n, 5)
    return Workload(fn, tuple(b.randn(*shape, dtype=F32) for shape in shapes))


def coordinate_gate(b: Bench) -> Workload:
    """Gates a map by its means along each of its two sides."""

    def fn(x, by_row, by_column):
        rows = (x.mean(3, keepdim=True) * by_row[:, None, None]).sigmoid()
        return x * rows * (x.mean(2, keepdim=True) * by_column[:, None, None]).sigmoid()

    return Workload(fn, (b.randn(b.pick(61, 2), 144, 45, 78), b.randn(144), b.randn(144)))


def quantile_loss(b: Bench) -> Workload:
    """The Huber loss between each predicted quantile of a return and each target."""

    def fn(predicted, targets):
        count = predicted.shape[1]
        levels = (torch.arange(count, device=predicted.device)[:, None] + 0.5) / count
        errors = targets[:, None] - predicted[:, :, None]
        huber = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        return ((levels - (errors.detach() < 0).float()).abs() * huber).mean(2).sum(1)

    n = b.pick(20_011, 503)
    return Workload(fn, (b.randn(n, 51, dtype=F32), b.randn(n, 51, dtype=F32)))


def affine_coupling(b: Bench) -> Workload:
    """A flow's layer that scales and shifts half of the features, with its log-determinant."""

    def fn(x, conditions, gains):
        kept, moved = x.chunk(2, -1)
        log_scales, shifts = conditions[..., 0::2].tanh() * gains, conditions[..., 1::2]
        joined = torch.cat([moved * log_scales.exp() + shifts, kept], -1)
        return joined, log_scales.float().sum((1, 2))

    shape = b.pick(257, 9), 733, 162
    return Workload(fn, (b.randn(*shape), b.randn(*shape), b.randn(81)))


def generalised_mean(b: Bench) -> Workload:
    """Pools each channel with a learned power, and normalises the descriptor."""

    def fn(x, power):
        power = 3 + power.tanh()
        pooled = x.float().clamp(min=1e-3).pow(power).mean((2, 3)).pow(1 / power)
        return F.normalize(pooled, dim=1)

    return Workload(fn, (b.randn(b.pick(97, 3), 1_536, 13, 17), b.randn(1, dtype=F32)))


def frequency_norm(b: Bench) -> Workload:
    """Normalises spectrograms over channels and time, and adds a share of the input."""

    def fn(x, weight, bias):
        variance, mean = torch.var_mean(x.float(), (1, 3), correction=0, keepdim=True)
        normed = ((x - mean) * (variance + 1e-5).rsqrt()).to(x.dtype)
        return F.hardswish(normed * weight[:, None] + bias[:, None]) + x / 10

    return Workload(fn, (b.randn(b.pick(101, 3), 24, 40, 301), b.randn(40), b.randn(40)))


def rotation_scores(b: Bench) -> Workload:
    """Scores a knowledge graph's triples, whose relations turn entities in the complex plane."""

    def fn(entities, phases, heads, relations, tails):
        (real, imaginary), angle = entities[heads].chunk(2, -1), phases[relations]
        turned = (
            real * angle.cos() - imaginary * angle.sin(),
            real * angle.sin() + imaginary * angle.cos(),
        )
        gaps = torch.stack(turned, 1) - entities[tails].unflatten(1, (2, -1))
        return F.logsigmoid(6 - (gaps.square().sum(1) + 1e-6).sqrt().mean(1))

    n = b.pick(60_013, 2_003)
    tables = b.randn(14_541, 500, dtype=F32), b.randn(237, 250, dtype=F32)
    return Workload(fn, (*tables, b.randint(14_541, n), b.randint(237, n), b.randint(14_541, n)))


_INFERENCE = edge_strength, option_prices, code_distances, mixed_batch, drawdowns, particle_weights
_TRAINING = (
    coordinate_gate, quantile_loss, affine_coupling, generalised_mean, frequency_norm,
    rotation_scores,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
