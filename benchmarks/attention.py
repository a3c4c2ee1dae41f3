"""Attention that no library kernel covers well.

Run with race.py. Eager stores all scores, so lengths are modest.
"""

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workload import Bench, Workload, suite_of


def operands(
    b: Bench, batch: int, heads: int, shared: int, length: int, width: int
) -> tuple[torch.Tensor, ...]:
    return tuple(b.randn(batch, h, length, width, mean=0, std=1) for h in (heads, shared, shared))


def flex(b: Bench, args: tuple[torch.Tensor, ...], visible, score=None) -> Workload:
    mask = create_block_mask(
        visible, None, None, args[0].shape[2], args[1].shape[2], device=b.device
    )
    return Workload(lambda q, k, v: flex_attention(q, k, v, score, mask, enable_gqa=True), args)


def causal(b: Bench) -> Workload:
    return flex(b, operands(b, 2, 16, 16, b.pick(4096, 512), 128), lambda _, h, q, k: q >= k)


def capped_window(b: Bench) -> Workload:
    length = b.pick(8192, 1024)
    return flex(
        b, operands(b, 1, 8, 4, length, b.pick(256, 64)),
        lambda _, h, q, k: (q >= k) & (q - k < length // 4),
        lambda s, _, h, q, k: 50 * torch.tanh(s / 50),
    )  # fmt: skip


def neighbourhood(b: Bench) -> Workload:
    """Each pixel of an image attends to a square around it."""
    side = b.pick(64, 24)

    def near(_, h, q, k):
        return ((q // side - k // side).abs() <= 6) & ((q % side - k % side).abs() <= 6)

    return flex(b, operands(b, 4, 8, 8, side * side, 64), near)


def learned_bias(b: Bench) -> Workload:
    """T5's kind: a table that is looked up by distance, and trained."""
    length = b.pick(1024, 256)
    places = torch.arange(length, device=b.device)
    bucket = ((places[:, None] - places).abs().float() + 1).log2().mul(3).long()

    def fn(q, k, v, table):
        return F.scaled_dot_product_attention(
            q, k, v, F.embedding(bucket, table).permute(2, 0, 1)[None]
        )

    return Workload(fn, (*operands(b, b.pick(16, 2), 12, 12, length, 64), b.randn(32, 12, std=1)))


def padded(b: Bench) -> Workload:
    batch, length = b.pick((64, 512), (4, 256))
    keep = torch.arange(length, device=b.device) < length // 8 + b.randint(
        7 * length // 8, batch, 1, 1, 1
    )
    return Workload(F.scaled_dot_product_attention, (*operands(b, batch, 12, 12, length, 64), keep))


def spelled_with_sinks(b: Bench) -> Workload:
    """Written out, since each head has a logit that takes weight and has no value."""
    length = b.pick(2048, 256)
    hidden = torch.ones(length, length, dtype=torch.bool, device=b.device).triu(1)

    def fn(q, k, v, sinks):
        scores = (q @ k.mT / 8).masked_fill(hidden, float("-inf"))
        weights = torch.cat((scores, sinks.expand(*scores.shape[:-1], 1)), -1).softmax(-1)
        return weights[..., :-1] @ v

    return Workload(fn, (*operands(b, 2, 16, 16, length, 64), b.randn(16, 1, 1, std=1)))


ROWS = (causal, capped_window, neighbourhood, learned_bias, padded, spelled_with_sinks)
SUITE = suite_of(ROWS, ROWS)
