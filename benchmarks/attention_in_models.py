"""Kinds of attention from real models, each written as its model writes it. Run with race.py."""

import torch
import torch.nn.functional as F
from attention import flex, operands
from torch.nn.attention.varlen import varlen_attn
from workload import Bench, Workload, suite_of


def alibi(b: Bench) -> Workload:
    """MPT and BLOOM: each head's scores fall with the distance, at a slope of its own."""
    heads = b.pick(32, 4)
    slopes = 2 ** -torch.linspace(0.25, 8, heads, device=b.device)
    args = operands(b, 3, heads, heads, b.pick(2048, 256), 128)
    return flex(b, args, lambda _, h, q, k: q >= k, lambda s, _, h, q, k: s + slopes[h] * (k - q))


def prefix(b: Bench) -> Workload:
    """PaliGemma: an image and a prompt see each other whole, and the answer is causal."""
    length = b.pick(1400, 200)
    args = operands(b, 6, 8, 1, length, 256)
    return flex(b, args, lambda _, h, q, k: (k < 3 * length // 4) | (q >= k))


def gemma_written_out(b: Bench) -> Workload:
    """Gemma 2's eager form: repeated heads, a cap, and an added mask for its sliding window."""
    length = b.pick(3000, 200)
    behind = torch.arange(length, device=b.device)[:, None] - torch.arange(length, device=b.device)
    q, k, v = operands(b, 1, 16, 8, length, 128)
    mask = q.new_zeros(length, length).masked_fill((behind < 0) | (behind >= 1024), -3e38)

    def fn(q, k, v):
        k, v = (x[:, :, None].expand(1, 8, 2, length, 128).reshape(q.shape) for x in (k, v))
        scores = torch.tanh(q @ k.transpose(2, 3) * 144**-0.5 / 50) * 50 + mask
        weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
        return (weights @ v).transpose(1, 2).contiguous()

    return Workload(fn, (q, k, v))


def latent(b: Bench) -> Workload:
    """DeepSeek's: the values are narrower than the keys. The batch is padded on the left."""
    batch, length = b.pick((4, 2500), (2, 200))
    q, k, _ = operands(b, batch, 16, 16, length, 192)
    places = torch.arange(length, device=b.device)

    def fn(q, k, v, starts):
        allowed = (places[:, None] >= places) & ((places >= starts) | (places[:, None] == places))
        return F.scaled_dot_product_attention(q, k, v, allowed)

    v = b.randn(batch, 16, length, 128, mean=0, std=1)
    return Workload(fn, (q, k, v, b.randint(length // 2, batch, 1, 1, 1)))


def swin(b: Bench) -> Workload:
    """Windows of 12 by 12 pixels, with a trained bias for each offset."""
    pixels = torch.cartesian_prod(*[torch.arange(12, device=b.device)] * 2)
    offsets = pixels[:, None] - pixels + 11
    index = offsets[..., 0] * 23 + offsets[..., 1]

    def fn(q, k, v, table):
        scores = (q * 32**-0.5) @ k.transpose(-2, -1)
        scores = scores + table[index.view(-1)].view(144, 144, -1).permute(2, 0, 1).contiguous()
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)

    return Workload(fn, (*operands(b, b.pick(512, 4), 8, 8, 144, 32), b.randn(23 * 23, 8, std=1)))


def packed(b: Bench) -> Workload:
    """Documents of many lengths, end to end, as torchtitan hands them to `varlen_attn`."""
    lengths = [3100, 250, 1900, 4096, 77, 800, 2600, 1500, 2061]
    ends = torch.tensor([0, *lengths], device=b.device).cumsum(0).int()

    def fn(q, k, v):
        if b.wide:  # the library takes only halves
            parts = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
            results = [F.scaled_dot_product_attention(*own, is_causal=True) for own in parts]
            return torch.cat(results, 1).transpose(0, 1)
        return varlen_attn(q, k, v, ends, ends, 4096, 4096, window_size=(-1, 0))

    return Workload(fn, tuple(b.randn(sum(lengths), 16, 128, mean=0, std=1) for _ in range(3)))


ROWS = (alibi, prefix, gemma_written_out, latent, swin, packed)
SUITE = suite_of(ROWS, ROWS)
