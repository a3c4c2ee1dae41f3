"""Spelled-out attention, and masks that are constants."""

import math

import pytest
import torch
import torch.nn.functional as F
from rewriting import checked, seeing
from support import WITH_FALLBACK
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from spotweld.ir.plan import buffers_written
from spotweld.ir.printing import format_plan

LOWEST = torch.finfo(torch.float32).min


def heads(make, length=12):
    return [make(2, 3, length, 8) for _ in range(3)]


def ragged(p):
    """True where a key is allowed. One row allows none."""
    mask = torch.rand(2, 1, 12, 12) > 0.4
    mask[0, 0, 5] = False
    return mask.to(p.device)


def fused_calls(seen):
    return sum(count for name, count in seen.calls.items() if "attention" in name)


def in_place(scores, mask):
    scores *= 0.3
    scores += torch.where(mask, 0.0, torch.finfo(torch.bfloat16).min).to(scores.dtype)
    return scores


SCORES = {
    "plain": lambda scores, mask: scores / math.sqrt(8),
    "minus infinity": lambda scores, mask: (0.3 * scores).masked_fill(~mask[:, :, 5:6], -math.inf),
    "where": lambda scores, mask: torch.where(mask[:, :, :1], scores, -math.inf),
    "added": lambda scores, mask: (
        scores + torch.where(mask, mask.cumsum(-1) / 9, -math.inf).to(scores.dtype)
    ),
    "in place": in_place,
}


@pytest.mark.parametrize("form", SCORES)
def test_spelled_out_attention_is_one_call(device_platform, form):
    def fn(q, k, v, mask):
        weights = F.softmax(SCORES[form](q @ k.transpose(-1, -2), mask), -1, dtype=torch.float32)
        return torch.matmul(F.dropout(weights.to(q.dtype), 0.5, training=False), v)

    p, is_half = device_platform, device_platform.name == "cuda"
    args = [x.bfloat16() if is_half else x for x in heads(p.randn)]
    seen = checked(p, fn, *args, ragged(p), on="attention", tolerance=is_half and (0.03, 0.03))
    assert fused_calls(seen) == 1 and not seen.calls["mm"]


def test_spelled_out_attention_gradients(cpu):
    def fn(q, k, v):
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        return torch.bmm(q, k.mT).mul(0.3).softmax(dim=-1).bmm(v)

    assert fused_calls(checked(cpu, fn, *heads(cpu.leaf), on="attention")) == 2


def merged(q, k, v, bias, mask, beta=0.5):
    """As BLOOM and Megatron write it."""
    scores = bias.baddbmm(batch1=q, batch2=k.mT, beta=beta, alpha=0.3)
    scores = scores.view(2, 3, -1, k.size(1)).masked_fill(mask, -torch.inf)
    return torch.bmm(scores.softmax(-1, dtype=torch.float32).to(q.dtype).view(6, -1, k.size(1)), v)


def viewed_and_back(q, k, v, bias, mask):
    """The scores stay small, since eager rounds them to bfloat16 and a fused kernel does not."""
    scores = (q.bmm(k.mT).view(2, 3, 70, 70) - mask * 1).view(6, 70, 70)
    return torch.bmm((scores * bias.tanh()).softmax(dim=2), v)


MERGED = {
    "bias and mask": (merged, True),
    "ignored bias": (lambda q, k, v, bias, mask: merged(q, k, v, bias * torch.nan, mask, 0), True),
    "no view": (lambda q, k, v, bias, _: torch.baddbmm(bias, q, k.mT).softmax(2) @ v, True),
    "viewed and back": (viewed_and_back, True),
    "softmax down": (lambda q, k, v, bias, _: torch.baddbmm(bias, q, k.mT).softmax(1) @ v, False),
    "over heads": (
        lambda q, k, v, *_: (q @ k.mT).view(2, 3, 70, 70).softmax(1).flatten(0, 1) @ v,
        False,
    ),
    "scores kept": (
        lambda q, k, v, bias, _: ((s := torch.baddbmm(bias, q, k.mT)).softmax(-1) @ v, s),
        False,
    ),
}


@pytest.mark.parametrize("form", MERGED)
def test_attention_whose_heads_are_merged_with_the_batch(device_platform, form):
    p, (fn, is_fused) = device_platform, MERGED[form]
    is_half = p.name == "cuda"
    args = [p.randn(6, 70, 16) / 2 for _ in range(3)] + [p.randn(6, 1, 70)]
    args = [(x.bfloat16() if is_half else x).requires_grad_(n < 3) for n, x in enumerate(args)]
    plans, mask = p.plans(), p.randn(2, 1, 70, 70) > 1
    options, tolerance = {"fusion.attention": True}, (0.05, 0.05) if is_half else (1e-4, 1e-4)
    p.check(fn, *args, mask, options=options, tolerance=tolerance)
    assert ("attention kernel" in format_plan(plans[0])) == is_fused


def test_spelled_out_attention_holds_back(cpu):
    def squared(scores):
        weights = scores.softmax(-1)
        return weights @ weights

    def fn(q, k, v, bias, learnt):
        kept = (q @ k.mT).softmax(-1)
        changed, spare = q.clone(), bias.expand(2, 3, 12, 12).clone()
        changed_bias, spare = spare.add_(k @ v.mT), spare[..., :8]
        before = changed @ k.mT
        changed.mul_(2)
        return (
            before.softmax(-1) @ v + changed,
            (kept @ v, kept),
            squared(q @ q.mT),
            changed_bias.softmax(-1) @ v + spare,
            (q @ v.mT).softmax(-2) @ v,
            ((q @ v.mT + bias) * 0.5).softmax(-1) @ v,
            (q @ v.mT).masked_fill(bias > 0, -5.0).softmax(-1) @ v,
            (q @ v.mT).masked_fill(bias[0] > 0, -1e9).softmax(-1) @ v,
            (q @ v.mT).masked_fill(bias > 0, -math.inf).softmax(-1) @ v,
            (q @ v.mT).softmax(-1) @ v[:1],
            (learnt @ v.mT + bias).softmax(-1) @ v,
        )

    args = (*heads(cpu.randn), cpu.randn(12, 12), cpu.leaf(2, 3, 12, 8))
    assert not fused_calls(checked(cpu, fn, *args, on="attention"))


def spelled(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def with_a_dual(q, k, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(spelled(forward_ad.make_dual(q, k), k, v)).tangent


def in_a_block(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return spelled(q, k, v)


def second_derivative(q, k, v):
    first = torch.func.grad(lambda q: spelled(q, k, v).square().sum())
    return torch.func.grad(lambda q: first(q).square().sum())(q)


STEERED = {
    "jvp": lambda q, k, v: torch.func.jvp(spelled, (q, k, v), (k, v, q))[1],
    "dual": with_a_dual,
    "second derivative": second_derivative,
    "sdpa_kernel": in_a_block,
}


@pytest.mark.parametrize("kind", STEERED)
def test_attention_stays_spelled_out_where_a_fused_kernel_would_not_do(cpu, kind):
    args = [x / 2 for x in heads(cpu.randn)]
    seen = checked(cpu, STEERED[kind], *args, on="attention", options=WITH_FALLBACK)
    assert not fused_calls(seen)


def test_attention_stays_spelled_out_inside_the_callers_sdpa_kernel(cpu):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert not fused_calls(checked(cpu, spelled, *heads(cpu.randn), on="attention"))


def test_a_finite_mask_gives_way_to_larger_scores(device_platform):
    def fn(q, k, v):
        mask = torch.full((12, 12), -65504.0, dtype=q.dtype, device=q.device).triu(1)
        return F.scaled_dot_product_attention(q * 512, k * 512, v, mask)

    p = device_platform
    dtype = torch.float32 if p.name == "cpu" else torch.bfloat16
    seen = checked(p, fn, *(x.to(dtype) for x in heads(p.randn)))
    assert "causal attention mask" not in seen.rewrites


def test_a_causal_mask_over_grouped_heads_lets_hidden_nans_through(device_platform):
    def fn(q, k, v):
        mask = MASKS["causal"](torch.arange(12, device=q.device))
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    p = device_platform
    q, k, v = (p.randn(2, count, 12, 8) for count in (4, 2, 2))
    k[0, 1, 11, 3], v[1, 0, 11, 2] = math.nan, math.nan
    checked(p, fn, *(x.requires_grad_() for x in (q, k, v)))


def test_spelled_out_dropout_still_drops(device_platform):
    def fn(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.5) @ v

    p = device_platform
    zeros = torch.zeros(2, 3, 16, 16, device=p.device)
    zeros = zeros.half() if p.name == "cuda" else zeros
    with seeing() as seen:
        weights = p.compile(fn, options={"rewrite.attention": True})(
            zeros, zeros, zeros + torch.eye(16).to(zeros)
        )
    assert seen.rewrites["spelled-out attention"] == 1
    assert weights.unique().tolist() == [0, 1 / 8] and 0.4 < (weights == 0).float().mean() < 0.6


MASKS = {
    "causal": lambda at: at[:, None] >= at,
    "empty": lambda at: at[:, None] + at >= 0,
    "shifted": lambda at: at[:, None] + 1 >= at,
    "causal with minus infinity": lambda at: torch.where(at[:, None] >= at, 0.0, -math.inf),
    "lowest": lambda at: torch.where(at[:, None] >= at, 0.0, LOWEST),
    "finite": lambda at: torch.where(at[:, None] >= at, 0.0, -3.0),
}


@pytest.mark.parametrize("kind", MASKS)
def test_constant_masks(device_platform, kind):
    def fn(q, k, v):
        mask = MASKS[kind](torch.arange(12, device=q.device))
        return F.scaled_dot_product_attention(q, k, v, mask)

    seen = checked(device_platform, fn, *heads(device_platform.leaf))
    found = [name for name in seen.rewrites if name.endswith("attention mask")]
    stays = kind in ("shifted", "lowest", "finite")
    assert found == ([] if stays else [f"{kind.split()[0]} attention mask"])


def test_cudnn_takes_the_causal_flag(cuda):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, MASKS["causal"](torch.arange(128).to(q.device))
        )

    args = [cuda.leaf(2, 3, 128, 64, dtype=torch.bfloat16) for _ in range(3)]
    seen = checked(cuda, fn, *args, tolerance=(0.05, 0.05))
    assert seen.rewrites["causal attention mask"] == 1


def test_a_broadcast_mask_keeps_the_fused_kernel(device_platform):
    def fn(q, k, v, rows):
        return F.scaled_dot_product_attention(q, k, v, rows.expand(2, 1, 12, 12))

    p = device_platform
    seen = checked(p, fn, *heads(p.leaf), ragged(p)[..., :1], on="attention")
    assert seen.rewrites["attention mask laid out"] == 1 and fused_calls(seen) == 2

    def unmasked(x, w):
        q = x.transpose(1, 2)
        rows = torch.arange(12, device=x.device)[:, None] >= 0
        result = F.scaled_dot_product_attention(q, q, q, rows.expand(12, 12))
        return result.transpose(1, 2).reshape(24, 24) @ w

    seen = checked(
        p, unmasked, p.randn(2, 3, 12, 8).transpose(1, 2), p.randn(24, 9), on="attention"
    )
    assert seen.rewrites["attention mask laid out"] and seen.rewrites["empty attention mask"]
    assert not checked(p, unmasked, p.randn(2, 12, 3, 8), p.randn(24, 9), on="attention").launches


def test_repeated_heads_are_shared(device_platform):
    def fn(q, cache, k, v, tiled=False):
        cache.index_copy_(2, torch.arange(4, device=q.device), k)
        k, v = (x[:, :, None].expand(2, 2, 3, 16, 64).flatten(1, 2) for x in (cache, v))
        return F.scaled_dot_product_attention(q, k, v[:, :2].repeat(1, 3, 1, 1) if tiled else v)

    p, close = device_platform, (0.02, 0.02)
    dtype = torch.float32 if p.name == "cpu" else torch.bfloat16
    q, *rest = (
        p.randn(2, *shape, 64, dtype=dtype) for shape in ((6, 16), (2, 16), (2, 4), (2, 16))
    )
    assert checked(p, fn, q, *rest, tolerance=close).rewrites["repeated heads shared"] == 1
    for args in ((q, *rest, True), (q.clone().requires_grad_(), *rest)):
        assert "repeated heads shared" not in checked(p, fn, *args, tolerance=close).rewrites


def test_a_mask_that_is_an_input_stays(cpu):
    causal = torch.ones(12, 12, dtype=torch.bool).tril()
    calls = [(*heads(cpu.randn), mask) for mask in (causal, causal.mT.contiguous())]
    cpu.check_calls(lambda *xs: F.scaled_dot_product_attention(*xs), calls, dynamic=False)


def test_operands_whose_rows_start_anywhere(device_platform):
    def fn(x):
        q, k, v = x[..., :8], x[..., 1:9], x.flatten()[1 : 1 + x[..., :8].numel()].view(2, 3, 12, 8)
        return (q @ k.mT * 0.3).softmax(-1) @ v

    x = device_platform.randn(2, 3, 12, 10, dtype=torch.float16)
    seen = checked(device_platform, fn, x, on="attention", tolerance=(2e-2, 2e-2))
    assert seen.rewrites["spelled-out attention"] == 1


@pytest.mark.parametrize("is_spelled", [False, True])
def test_a_later_call_may_bring_misaligned_operands(cuda, is_spelled):
    def fn(q, k, v):
        if is_spelled:
            return (q @ k.mT * 0.3).softmax(-1) @ v
        return F.scaled_dot_product_attention(q, k, v)

    compiled, memory = cuda.compile(fn), cuda.randn(3, 2 * 3 * 16 * 8 + 8, dtype=torch.float16)
    for start in (0, 2, 1):
        operands = [x[start:][: 2 * 3 * 16 * 8].view(2, 3, 16, 8) for x in memory]
        expected = fn(*(x.clone() for x in operands))
        torch.testing.assert_close(compiled(*operands), expected, rtol=2e-2, atol=2e-2)


def capped(q, k, v):
    return (q @ k.mT).tanh().softmax(-1) @ v


READERS = {
    "contiguous": lambda x: x.transpose(1, 2).contiguous().view(2, 70, 48),
    "reshape": lambda x: x.permute(0, 2, 1, 3).reshape(2, 70, 48),
    "in place": lambda x: x.transpose(1, 2).flatten(2).mul_(2),
}


@pytest.mark.parametrize("attend", [capped, F.scaled_dot_product_attention])
@pytest.mark.parametrize("reader", READERS)
def test_attention_writes_its_heads_where_the_next_layer_reads_them(cpu, attend, reader):
    def fn(q, k, v, w):
        return F.linear(READERS[reader](attend(q, k, v)), w)

    args, plans = [*(cpu.leaf(2, 3, 70, 16) for _ in range(3)), cpu.leaf(8, 48)], cpu.plans()
    checked(cpu, fn, *args, options={"fusion.attention": True}, tolerance=(1e-3, 1e-3))
    made = {x for step in plans[0].work for x in buffers_written(step)}
    assert sum(x.span == 2 * 70 * 48 for x in made) == 1 + (reader == "in place")


def test_a_returned_copy_of_attention_can_be_changed(cpu):
    def fn(q):
        return READERS["reshape"](capped(q, q, q))

    q = cpu.leaf(2, 3, 70, 16)
    compiled = torch.compile(fn, backend="spotweld", options={"fusion.attention": True})
    got, expected = (torch.autograd.grad(f(q).mul_(2).sum(), q) for f in (compiled, fn))
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)
