"""Logits that are reduced at once are never held whole, and the results stay eager's."""

import pytest
import torch
import torch.nn.functional as F

from spotweld.ir.graph import For
from spotweld.ir.plan import buffers_used

CHUNKED = {"memory.chunk_mb": 1}
VOCABULARY = 4099


def cross_entropy(h, w, b, labels):
    return F.cross_entropy(F.linear(h, w, b).flatten(0, 1), labels.flatten(), ignore_index=3)


def capped(h, w, b, labels):
    logits = (F.linear(h, w) / 5).tanh().float() * 5
    loss = F.cross_entropy(logits.mT, labels, label_smoothing=0.1, reduction="none")
    return loss, logits.logsumexp(-1).square().mean() + b.sum()


def shifted_log_probabilities(h, w, b, labels):
    logits = F.linear(h, w, b)[:, :-1] / 0.7
    picked = logits.log_softmax(-1).gather(-1, labels[:, 1:, None])
    return picked.squeeze(-1), logits.argmax(-1)


def distillation(h, w, b, labels):
    teacher = F.linear(h.detach().flip(-1), w.detach()).softmax(-1)
    return F.kl_div(F.linear(h, w, b).log_softmax(-1), teacher, reduction="batchmean")


def arguments(p, length, dtype=torch.float32):
    h, w, b = (p.leaf(*s, dtype=dtype) for s in ((3, length, 16), (VOCABULARY, 16), (VOCABULARY,)))
    return h, w, b, p.randint(0, 8, 3, length)


def largest_buffer(plans):
    return max(x.likely_bytes for plan in plans for step in plan.work for x in buffers_used(step))


@pytest.mark.option("memory.chunk_mb")
@pytest.mark.parametrize("fn", [cross_entropy, capped, shifted_log_probabilities, distillation])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled
def test_neither_pass_holds_the_logits(device_platform, fn, dynamic):
    p = device_platform
    plans, calls = p.plans(), [arguments(p, length) for length in (101, 5)[: 1 + dynamic]]
    p.check_calls(fn, calls, dynamic, CHUNKED, tolerance=(1e-3, 1e-3))
    assert len(plans) == 2 and largest_buffer(plans) < 1 << 20


def test_halves_are_summed_over_chunks_in_float32(platform):
    plans, args = platform.plans(), arguments(platform, 200, torch.bfloat16)
    platform.check(capped, *args, options=CHUNKED, tolerance=(5e-2, 5e-2))
    assert largest_buffer(plans) < 1 << 20


def returned(h, w):
    logits = F.linear(h, w)
    return logits, logits.amax(-1)


@pytest.mark.parametrize(
    "fn",
    [
        returned,
        lambda h, w: F.linear(h, w).softmax(0).amax(-1),
        lambda h, w: (y := F.linear(h, w)).sub(y.mean()).abs().sum(-1),
        lambda h, w: (y := F.linear(h, w)).mul(y.roll(1, 0)).sum(-1),
        lambda h, w: F.linear(h, w).flatten()[::7].sum(),
    ],
)
def test_what_mixes_rows_stays_whole(cpu, fn):
    plans = cpu.plans()
    cpu.check(
        fn, cpu.randn(300, 16), cpu.randn(VOCABULARY, 16), options=CHUNKED, tolerance=(1e-3, 1e-2)
    )
    assert not any(isinstance(getattr(step, "call", None), For) for step in plans[0].work)


@pytest.mark.parametrize("is_trained", [False, True])
def test_logits_are_saved_if_the_weights_gradient_would_outweigh_them(cpu, is_trained):
    h, w, b = cpu.leaf(3, 100, 128), cpu.randn(VOCABULARY, 128), cpu.randn(VOCABULARY)
    plans, args = cpu.plans(), (h, w.requires_grad_(is_trained), b, cpu.randint(0, 8, 3, 100))
    cpu.check(cross_entropy, *args, options=CHUNKED, tolerance=(1e-3, 1e-3))
    saves = any(x.buffer.span == 300 * VOCABULARY for x in plans[1].inputs)
    assert saves == is_trained
