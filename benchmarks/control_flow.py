"""Branches, loops and scans. Run them with race.py, or with measure.py and --wall."""

import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from workload import Bench, Suite, Workload, trained

torch._dynamo.config.capture_scalar_outputs = True  # Inductor needs it for `scan` and `map`


def early_exit(b: Bench) -> Workload:
    def fn(x, w):
        def refine(x):
            return F.gelu(F.layer_norm(x, x.shape[-1:]) @ w) + x

        return torch.cond(x.softmax(-1).amax() < 0.999, refine, lambda x: x * 0.5, (x,))

    return Workload(fn, (b.randn(64, 256, std=1), b.randn(256, 256, mean=0, std=0.06)))


def newton(b: Bench) -> Workload:
    """Square roots, until the worst has converged."""

    def fn(a):
        def is_far(x):
            return ((x * x - a).abs() / a).amax() > 1e-5

        return torch.while_loop(is_far, lambda x: ((x + a / x) / 2,), (a + 1,))[0]

    return Workload(fn, (b.randn(b.pick(1 << 20, 1 << 15), dtype=torch.float32).exp(),))


def counted_loop(b: Bench) -> Workload:
    def fn(x, w):
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(
            lambda n, x: n < 50, lambda n, x: (n + 1, (x @ w).tanh() * 0.5 + 0.1), (start, x)
        )[1]

    return Workload(fn, (b.randn(16, 128), b.randn(128, 128, mean=0, std=0.08)))


def gru_scan(b: Bench) -> Workload:
    def fn(xs, h, w):
        def step(h, x):
            (r, z, n), (xr, xz, xn) = (h @ w).chunk(3, -1), x.chunk(3, -1)
            keep = (xz + z).sigmoid()
            h = keep * h + (1 - keep) * (xn + (xr + r).sigmoid() * n).tanh()
            return h, h.clone()

        return scan(step, h, xs)[1]

    sizes = (100, 16, 384), (16, 128), (128, 384)
    return Workload(fn, tuple(b.randn(*size, mean=0, std=0.1) for size in sizes))


def mapped_rows(b: Bench) -> Workload:
    def fn(xs, w):
        return map_rows(lambda x, w: (x @ w).softmax(-1), xs, w)

    return Workload(fn, (b.randn(64, 32, 128), b.randn(128, 128, mean=0, std=0.03)))


def linear_recurrence(b: Bench) -> Workload:
    """As in a state-space model. torch takes the pointwise mode only on a GPU."""
    mode = b.pick("pointwise", "generic")

    def fn(decay, x):
        def combine(left, right):
            return left[0] * right[0], left[1] * right[0] + right[1]

        return associative_scan(combine, (decay.sigmoid(), x), 1, combine_mode=mode)[1]

    shape = b.pick((8, 4096, 1024), (4, 256, 256))
    return Workload(fn, tuple(b.randn(*shape, dtype=torch.float32) for _ in range(2)))


WALL = True  # the host takes part
SUITE: Suite = {
    fn.__name__: fn
    for fn in (early_exit, newton, counted_loop, gru_scan, mapped_rows, linear_recurrence)
}
SUITE["gru_scan_train"] = trained(gru_scan)
