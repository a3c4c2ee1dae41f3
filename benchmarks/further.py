"""Ten more subgraphs of real models. The schedulers' rules were written for other ones."""

import torch
import torch.nn.functional as F
from workload import Bench, Workload, suite_of


def gemma_norms(b: Bench) -> Workload:
    """A norm on each side of the residual, with weights that are stored less one."""

    def norm(x, weight):
        wide = x.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (wide * scale * (1 + weight.float())).to(x.dtype)

    def fn(x, update, after, before):
        x = x + norm(update, after)
        return norm(x, before), x

    rows, width = b.pick((12288, 2304), (512, 2304))
    return Workload(
        fn, (b.randn(rows, width), b.randn(rows, width), b.randn(width), b.randn(width))
    )


def t5_geglu(b: Bench) -> Workload:
    def fn(gate, up):
        inner = 0.7978845608028654 * (gate + 0.044715 * gate.pow(3))
        return 0.5 * gate * (1 + inner.tanh()) * up

    shape = b.pick((8192, 10240), (512, 2816))
    return Workload(fn, (b.randn(*shape), b.randn(*shape)))


def swin_attention_bias(b: Bench) -> Workload:
    def fn(scores, table, positions, mask):
        bias = table[positions].permute(2, 0, 1)
        return ((scores + bias).unflatten(0, (-1, 16)) + mask[:, None]).softmax(-1)

    windows = b.pick(4096, 128)
    args = b.randn(windows, 8, 49, 49), b.randn(169, 8), b.randint(169, 49, 49), b.randn(16, 49, 49)
    return Workload(fn, args)


def moe_router_losses(b: Bench) -> Workload:
    def fn(logits):
        wide = logits.float()
        weights = wide.softmax(-1)
        return weights.to(logits.dtype), weights.mean(0), wide.logsumexp(-1).square().mean()

    return Workload(fn, (b.randn(b.pick(524288, 16384), 128),))


def mamba_gated_group_norm(b: Bench) -> Workload:
    def fn(x, gate, weight):
        groups = (x.float() * F.silu(gate.float())).unflatten(-1, (8, -1))
        groups = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + 1e-5)
        return weight * groups.flatten(-2).to(x.dtype)

    rows, width = b.pick((8192, 8192), (512, 4096))
    return Workload(fn, (b.randn(rows, width), b.randn(rows, width), b.randn(width)))


def token_log_probabilities(b: Bench) -> Workload:
    """As policy-gradient training needs them, with the entropy of each position."""

    def fn(logits, tokens):
        scores = logits.float().log_softmax(-1)
        return scores.gather(-1, tokens).squeeze(-1), -(scores.exp() * scores).sum(-1)

    rows, vocab = b.pick((2048, 151936), (64, 49152))
    return Workload(fn, (b.randn(rows, vocab), b.randint(vocab, rows, 1)))


def sentence_pooling(b: Bench) -> Workload:
    def fn(states, mask):
        weights = mask[..., None].to(states.dtype)
        return F.normalize((states * weights).sum(1) / weights.sum(1).clamp(min=1), dim=-1)

    batch, length, width = b.pick((512, 384, 768), (32, 128, 384))
    return Workload(fn, (b.randn(batch, length, width), b.randint(4, batch, length) > 0))


def rwkv_token_shift(b: Bench) -> Workload:
    def fn(x, *mixes):
        step = F.pad(x, (0, 0, 1, -1)) - x
        return [x + step * mix for mix in mixes]

    batch, length, width = b.pick((8, 2048, 2560), (2, 512, 1024))
    return Workload(fn, (b.randn(batch, length, width), *(b.randn(width) for _ in range(3))))


def vae_channel_norm(b: Bench) -> Workload:
    """A video autoencoder's RMS norm, over channels that lie far apart."""

    def fn(x, gain):
        return F.silu(F.normalize(x, dim=1) * x.shape[1] ** 0.5 * gain)

    frames, side = b.pick((8, 256), (2, 96))
    return Workload(fn, (b.randn(1, 96, frames, side, side), b.randn(96, 1, 1, 1)))


def guided_diffusion_step(b: Bench) -> Workload:
    """Classifier-free guidance, rescaled to the conditional spread, then an Euler step."""

    def fn(noise, sample):
        plain, conditional = noise.float().chunk(2)
        guided = plain + 7.5 * (conditional - plain)
        spread, wanted = (t.std((1, 2, 3), keepdim=True) for t in (guided, conditional))
        return (sample - 0.05 * guided * (0.3 + 0.7 * wanted / spread)).to(sample.dtype)

    batch, side = b.pick((64, 128), (4, 128))
    return Workload(fn, (b.randn(2 * batch, 16, side, side), b.randn(batch, 16, side, side)))


_INFERENCE = (
    swin_attention_bias, moe_router_losses, token_log_probabilities, sentence_pooling,
    vae_channel_norm, guided_diffusion_step,
)  # fmt: skip
_TRAINING = (gemma_norms, t5_geglu, mamba_gated_group_norm, rwkv_token_shift)

SUITE = suite_of(_INFERENCE, _TRAINING)
