"""A sixth dozen of graphs at awkward sizes, from speech, simulation, chemistry and serving."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def lattice_collision(b: Bench) -> Workload:
    """Relaxes the nine populations of a lattice Boltzmann fluid towards their equilibrium."""

    def fn(populations, directions, weights):
        populations = populations.abs() + 1
        density = populations.sum(0)
        velocity = (populations[:, None] * directions).sum(0) / density
        along, speed = (directions * velocity).sum(1), velocity.square().sum(0)
        balance = weights * density * (1 + 3 * along + 4.5 * along.square() - 1.5 * speed)
        return populations.lerp(balance, 0.6)

    populations = b.randn(9, *b.pick((1_501, 2_203), (301, 403)), dtype=F32)
    return Workload(fn, (populations, b.randn(9, 2, 1, 1, dtype=F32), b.randn(9, 1, 1, dtype=F32)))


def draft_acceptance(b: Bench) -> Workload:
    """For speculative decoding: each draft token's odds, and what to sample if it is rejected."""

    def fn(target, draft, tokens):
        p, q = target.float().softmax(-1), draft.float().softmax(-1)
        rest = (p - q).clamp(min=0)
        odds = p.gather(-1, tokens).log() - q.gather(-1, tokens).log()
        return odds, rest / rest.sum(-1, keepdim=True)

    shape, words = b.pick((61, 5), (3, 5)), 100_277
    return Workload(
        fn, (b.randn(*shape, words), b.randn(*shape, words), b.randint(words, *shape, 1))
    )


def radial_basis(b: Bench) -> Workload:
    """Expands the length of each bond in 50 Gaussians, which fade towards a cutoff."""

    def fn(places, first, second, centres):
        lengths = (places[first] - places[second]).norm(dim=-1, keepdim=True)
        return (-(lengths - centres).square() / 4).exp() * ((lengths / 9).cos() + 1)

    atoms, bonds = b.pick((41_011, 900_001), (2_011, 30_011))
    ends = b.randint(atoms, bonds), b.randint(atoms, bonds)
    return Workload(fn, (b.randn(atoms, 3, dtype=F32), *ends, b.randn(50, dtype=F32)))


def demosaic(b: Bench) -> Workload:
    """Gives each 2 by 2 cell of a raw photograph one colour, corrected and with a gamma."""

    def fn(raw, correction):
        red, blue = raw[:, ::2, ::2], raw[:, 1::2, 1::2]
        green = (raw[:, ::2, 1::2] + raw[:, 1::2, ::2]) / 2
        colours = torch.stack([red, green, blue], -1) / 4096
        return (colours[..., None, :] * correction).sum(-1).clamp(1e-3, 1) ** 0.45

    raw = b.randint(4096, *b.pick((5, 3_006, 4_014), (1, 1_006, 1_014))).short()
    return Workload(fn, (raw, b.randn(3, 3, dtype=F32, mean=0.3, std=0.1)))


def unpatchify(b: Bench) -> Workload:
    """Guides a video transformer's prediction, lays it out as frames, and takes a step."""
    frames, high, wide = b.pick(21, 3), 45, 79

    def fn(patches, latents):
        plain, guided = patches.chunk(2)
        flow = (plain + 5 * (guided - plain)).view(-1, frames, high, wide, 2, 2, 16)
        return latents - 0.02 * flow.permute(0, 6, 1, 2, 4, 3, 5).reshape(latents.shape)

    clips = b.pick(5, 2)
    latents = b.randn(clips, 16, frames, 2 * high, 2 * wide, dtype=F32)
    return Workload(fn, (b.randn(2 * clips, frames * high * wide, 64), latents))


def confusion_counts(b: Bench) -> Workload:
    """For each of 19 classes, how many pixels a segmentation gets right, predicts and should."""

    def fn(logits, labels):
        classes = torch.arange(19, device=labels.device)
        predicted, wanted = (x.flatten()[:, None] == classes for x in (logits.argmax(1), labels))
        return (predicted & wanted).sum(0), predicted.sum(0), wanted.sum(0)

    batch, size = b.pick(7, 1), b.pick((513, 1_025), (257, 513))
    return Workload(fn, (b.randn(batch, 19, *size), b.randint(19, batch, *size)))


def transducer_joint(b: Bench) -> Workload:
    """Meets each frame of speech with each token of its transcript."""

    def fn(frames, tokens):
        return (frames[:, :, None] + tokens[:, None]).tanh()

    batch, width = b.pick(11, 1), 328
    return Workload(fn, (b.randn(batch, 237, width, std=1), b.randn(batch, 59, width, std=1)))


def attentive_statistics(b: Bench) -> Workload:
    """A speaker's embedding: the weighted mean and spread of each channel over time."""

    def fn(x, scores, lengths):
        is_late = torch.arange(x.shape[-1], device=x.device) > lengths[:, None, None] + 100
        weights = scores.masked_fill(is_late, -torch.inf).softmax(-1)
        mean = (weights * x).sum(-1, keepdim=True)
        spread = ((weights * (x - mean).square()).sum(-1, keepdim=True) + 0.1).sqrt()
        return torch.cat([mean, spread], 1)

    shape = b.pick(67, 3), 1_536, 301
    return Workload(fn, (b.randn(*shape), b.randn(*shape, std=1), b.randint(200, shape[0])))


def contrastive_loss(b: Bench) -> Workload:
    """Matches images with captions both ways, from their similarities."""

    def fn(similarities, temperature):
        logits = similarities.float() * temperature.sigmoid()
        labels = torch.arange(len(logits), device=logits.device)
        return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)

    count = b.pick(6_151, 1_031)
    return Workload(fn, (b.randn(count, count), b.randn(1, dtype=F32, std=0.1)))


def spatial_modulation(b: Bench) -> Workload:
    """Scales and shifts normalised features by maps of half their resolution."""

    def fn(x, maps):
        scale, shift = F.interpolate(maps, scale_factor=2).chunk(2, 1)
        return F.leaky_relu(F.instance_norm(x) * (1 + scale) + shift, 0.2)

    batch = b.pick(9, 1)
    return Workload(fn, (b.randn(batch, 88, 150, 198), b.randn(batch, 176, 75, 99)))


def spline_basis(b: Bench) -> Workload:
    """A learned function of each feature, as a sum of 13 bumps."""

    def fn(x, knots, heights):
        return ((1 - (x[..., None] - knots).tanh().square()) * heights).sum(-1) + F.silu(x)

    x = b.randn(b.pick(20_011, 601), 197, dtype=F32)
    return Workload(fn, (x, b.randn(13, dtype=F32), b.randn(197, 13, dtype=F32)))


def channel_shuffle(b: Bench) -> Workload:
    """Joins an untouched branch with a normalised one, and interleaves their channels."""

    def fn(kept, x, weight, bias):
        changed = F.batch_norm(x, None, None, weight, bias, training=True)
        both = torch.cat([kept, F.silu(changed)], 1)
        return both.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)

    shape = b.pick(201, 11), 116, 29, 29
    return Workload(fn, (b.randn(*shape), b.randn(*shape), b.randn(116), b.randn(116)))


_INFERENCE = (
    lattice_collision, draft_acceptance, radial_basis, demosaic, unpatchify, confusion_counts,
)  # fmt: skip
_TRAINING = (
    transducer_joint, attentive_statistics, contrastive_loss, spatial_modulation, spline_basis,
    channel_shuffle,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
