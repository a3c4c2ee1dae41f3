"""A ninth dozen graphs at awkward sizes."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of

F32 = torch.float32


def depth_to_points(b: Bench) -> Workload:
    """Lifts each pixel of a depth map into space, and moves it by its camera's pose."""

    def fn(depth, lens, poses):
        down, across = (torch.arange(n, device=depth.device) for n in depth.shape[1:])
        x, y = (across - lens[0]) * depth * lens[1], (down[:, None] - lens[2]) * depth * lens[3]
        points, poses = torch.stack([x, y, depth], -1), poses[:, None, None]
        return (points[..., None, :] * poses[..., :3]).sum(-1) + poses[..., 3]

    n = b.pick(37, 3)
    shapes = (n, 479, 641), (4,), (n, 3, 4)
    return Workload(fn, tuple(b.randn(*shape, dtype=F32) for shape in shapes))


def spectral_gate(b: Bench) -> Workload:
    """Mutes what lies under each frequency's noise level, with a mask smoothed over time."""

    def fn(power):
        level = (power.square() + 1e-6).log()
        deviation, mean = torch.std_mean(level, -1, keepdim=True)
        mask = torch.sigmoid(4 * (level - mean - deviation))
        return power * F.avg_pool1d(mask, 5, 1, 2)

    return Workload(fn, (b.randn(b.pick(43, 3), 401, 1503, dtype=F32),))


def moving_average_step(b: Bench) -> Workload:
    """Updates a codebook from the vectors that each of its entries won."""

    def fn(sums, counts, vectors, winners):
        wins = torch.zeros_like(counts).index_add(0, winners, torch.ones_like(vectors[:, 0]))
        counts = 0.99 * counts.abs() + 0.01 * wins
        sums = 0.99 * sums + 0.01 * torch.zeros_like(sums).index_add(0, winners, vectors)
        return sums / (counts[:, None] + 1e-5), sums, counts

    codes, n = 8191, b.pick(400_009, 9_001)
    tensors = (b.randn(*shape, dtype=F32) for shape in ((codes, 72), (codes,), (n, 72)))
    return Workload(fn, (*tensors, b.randint(codes, n)))


def ensemble_spread(b: Bench) -> Workload:
    """The mean prediction of five classifiers, and how much they disagree."""

    def fn(logits):
        logs = logits.float().log_softmax(-1)
        mean = logs.exp().mean(0)
        own = (logs.exp() * logs).sum(-1).mean(0)
        return mean.to(logits.dtype), own - torch.xlogy(mean, mean).sum(-1)

    return Workload(fn, (b.randn(5, b.pick(12_007, 301), 1001),))


def trimap(b: Bench) -> Workload:
    """Marks a mask's border, as the difference of its dilation and its erosion."""

    def fn(logits):
        mask = logits.sigmoid()
        grown, shrunk = F.max_pool2d(mask, 3, 1, 1), -F.max_pool2d(-mask, 3, 1, 1)
        return torch.lerp(shrunk, torch.full_like(mask, 0.5), grown - shrunk)

    return Workload(fn, (b.randn(b.pick(59, 3), 1, 719, 961),))


def time_shift(b: Bench) -> Workload:
    """Moves an eighth of a clip's channels a frame forward and an eighth back, beside a skip."""

    def fn(clip, skip):
        fold = clip.shape[2] // 8
        ahead = F.pad(clip[:, 1:, :fold], (0, 0, 0, 0, 0, 0, 0, 1))
        behind = F.pad(clip[:, :-1, fold : 2 * fold], (0, 0, 0, 0, 0, 0, 1, 0))
        return F.relu(torch.cat([ahead, behind, clip[:, :, 2 * fold :]], 2) + skip)

    shape = b.pick(7, 1), 13, 136, 55, 57
    return Workload(fn, (b.randn(*shape), b.randn(*shape)))


def angular_margin(b: Bench) -> Workload:
    """A face recogniser's loss, which widens the angle to the true class."""

    def fn(scores, labels):
        cosines = torch.tanh(scores.float() / 8)
        widened = cosines * 0.8776 - (1 - cosines.square() + 1e-6).sqrt() * 0.4794
        is_true = labels[:, None] == torch.arange(scores.shape[1], device=scores.device)
        return F.cross_entropy(30 * torch.where(is_true, widened, cosines), labels)

    rows, classes = b.pick((769, 85_742), (67, 10_575))
    return Workload(fn, (b.randn(rows, classes), b.randint(classes, rows)))


def style_transfer(b: Bench) -> Workload:
    """Gives each channel of one image the mean and deviation that it has in another."""

    def fn(content, style):
        (own_spread, own), (spread, mean) = (
            torch.std_mean(x.float(), (2, 3), keepdim=True) for x in (content, style)
        )
        return ((content - own) / (own_spread + 1e-5) * spread + mean).to(content.dtype)

    n = b.pick(11, 1)
    return Workload(fn, (b.randn(n, 250, 93, 125), b.randn(n, 250, 61, 83)))


def equivariant_gate(b: Bench) -> Workload:
    """Scales each vector feature of an atom by a function of its length and of a scalar."""

    def fn(vectors, scalars, weight):
        length = (vectors.float().square().sum(1) + 1e-4).sqrt()
        gate = torch.sigmoid(length * weight + scalars).to(vectors.dtype)
        return vectors * gate[:, None], F.silu(scalars) + length.to(scalars.dtype)

    atoms = b.pick(70_001, 2_003)
    return Workload(fn, (b.randn(atoms, 3, 150), b.randn(atoms, 150), b.randn(150)))


def highway_pooling(b: Bench) -> Workload:
    """Mixes characters' features through a gate, and pools each word by a soft maximum."""

    def fn(x, both, bias):
        new, gate = (both + bias).chunk(2, -1)
        mixed = torch.lerp(x, new.tanh(), gate.sigmoid())
        return (mixed * mixed.softmax(1)).sum(1)

    words = b.pick(6_007, 211)
    return Workload(fn, (b.randn(words, 19, 210), b.randn(words, 19, 420), b.randn(420)))


def flow_error(b: Bench) -> Workload:
    """The robust end-point error of optical flow after each of six refinements."""

    def fn(flows, truth, known):
        errors = ((flows - truth).square().sum(2) + 1e-3).pow(0.45) * known
        decay = 0.8 ** torch.arange(5, -1, -1, device=flows.device)
        return (errors.mean((1, 2, 3)) * decay).sum()

    n, sides = b.pick(9, 1), (371, 763)
    flows, truth = (b.randn(*front, n, 2, *sides, dtype=F32) for front in ((6,), ()))
    return Workload(fn, (flows, truth, b.randint(5, n, *sides) > 0))


def series_decomposition(b: Bench) -> Workload:
    """Splits normalised series into a trend, by a moving average, and what is left."""

    def fn(series, gain):
        x = (series - series.mean(1, keepdim=True)) * gain
        trend = F.avg_pool1d(F.pad(x.mT, (6, 6), "replicate"), 13, 1).mT
        return x - trend, trend

    return Workload(fn, (b.randn(b.pick(67, 3), 719, 321, dtype=F32), b.randn(321, dtype=F32)))


_INFERENCE = (
    depth_to_points, spectral_gate, moving_average_step, ensemble_spread, trimap, time_shift,
)  # fmt: skip
_TRAINING = (
    angular_margin, style_transfer, equivariant_gate, highway_pooling, flow_error,
    series_decomposition,
)  # fmt: skip
SUITE = suite_of(_INFERENCE, _TRAINING)
