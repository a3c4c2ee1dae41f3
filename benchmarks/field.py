"""Whole jobs as users run them: real widths and batches, fewer layers, random weights.

Written against transformers 5.17 and diffusers. Run with race.py.
CPU sizes are only for trying a row out.
"""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from workload import Bench, Suite, Workload

hf.logging.set_verbosity_error()


def built(b: Bench, make, *args, **kwargs) -> nn.Module:
    with b.device:
        return make(*args, **kwargs).to(b.device, b.dtype).to(b.widened(b.dtype)).eval()


def training(model: nn.Module, loss, *args) -> Workload:
    parameters = tuple(p for p in model.train().parameters() if p.requires_grad)
    return Workload(loss, args, backward=True, parameters=parameters)


def classifying(b: Bench, model: nn.Module, batch: int, layout=torch.contiguous_format) -> Workload:
    """Mixed precision: float32 weights under autocast."""
    model = model.to(
        b.device, b.widened(torch.float32) if b.device.type == "cpu" else torch.float32
    )
    model = model.to(memory_format=layout)
    size = b.pick(batch, 2)
    images = b.randn(size, 3, 224, 224, mean=0, std=1).to(next(model.parameters()).dtype)

    def loss(images, labels):
        with torch.autocast("cuda", torch.bfloat16, enabled=b.pick(not b.wide, False)):
            logits = model(images)
            return F.cross_entropy(getattr(logits, "logits", logits), labels)

    return training(model, loss, images.contiguous(memory_format=layout), b.randint(1000, size))


def decoding(b: Bench, model: nn.Module, batch: int, length: int) -> Workload:
    """One token for each sequence, at the end of a full static cache."""
    cache = hf.StaticCache(config=model.config, max_cache_len=length)
    with torch.no_grad():
        model(b.randint(1000, batch, 1), past_key_values=cache)
    held = [t for layer in cache.layers for t in (layer.keys, layer.values)]
    for t in held:
        t.copy_(b.randn(*t.shape, mean=0, std=1))

    def fn(token):
        for layer in cache.layers:
            layer.cumulative_length.fill_(length - 1)
        return model(token, past_key_values=cache).logits

    read = [p for name, p in model.named_parameters() if "embed" not in name] + held
    return Workload(
        fn, (b.randint(1000, batch, 1),), floor_bytes=sum(t.nbytes for t in read), graphs=True
    )


def llama(b: Bench, width: int, inner: int, layers: int, vocab: int) -> nn.Module:
    width, inner, layers, vocab = b.pick((width, inner, layers, vocab), (256, 512, 1, 1000))
    config = hf.LlamaConfig(
        hidden_size=width, intermediate_size=inner, num_attention_heads=32,
        num_key_value_heads=8, num_hidden_layers=layers, vocab_size=vocab,
        max_position_embeddings=32768,
    )  # fmt: skip
    return built(b, hf.LlamaForCausalLM, config)


def mixture(b: Bench, experts: str) -> nn.Module:
    config = hf.Qwen3MoeConfig(
        hidden_size=b.pick(2048, 128), moe_intermediate_size=b.pick(768, 64),
        num_experts=b.pick(64, 16), num_experts_per_tok=8, num_hidden_layers=b.pick(2, 1),
        vocab_size=b.pick(8192, 1000), head_dim=b.pick(128, 8), experts_implementation=experts,
    )  # fmt: skip
    return built(b, hf.Qwen3MoeForCausalLM, config)


def llama_train(b: Bench) -> Workload:
    model = llama(b, 2048, 8192, 6, 128256)
    ids = b.randint(1000, *b.pick((2, 2048), (2, 32)))
    return training(model, lambda ids: model(ids, labels=ids, use_cache=False).loss, ids)


def llama_prefill(b: Bench) -> Workload:
    model = llama(b, 4096, 14336, 3, 32000)
    ids = b.randint(1000, 1, b.pick(4096, 32))
    return Workload(lambda ids: model(ids, logits_to_keep=1, use_cache=False).logits, (ids,))


def llama_decode_batch32(b: Bench) -> Workload:
    return decoding(b, llama(b, 4096, 14336, 3, 32000), 32, b.pick(2048, 32))


def llama_decode_long(b: Bench) -> Workload:
    return decoding(b, llama(b, 2048, 8192, 8, 32000), 1, b.pick(16384, 32))


def moe_train(b: Bench) -> Workload:
    model = mixture(b, "grouped_mm")
    ids = b.randint(1000, *b.pick((4, 2048), (2, 32)))
    return training(model, lambda ids: model(ids, labels=ids, use_cache=False).loss, ids)


def moe_decode(b: Bench) -> Workload:
    work = decoding(b, mixture(b, "batched_mm"), 2, b.pick(1024, 32))
    work.floor_bytes = None  # only the chosen experts are read
    return work


def packed_attention_train(b: Bench) -> Workload:
    """Causal attention within documents that are packed into one sequence."""
    length = b.pick(4096, 256)
    document = (torch.rand(length, device=b.device) < 4 / length).cumsum(0)

    def visible(batch, head, q, k):
        return (q >= k) & (document[q] == document[k])

    mask = create_block_mask(visible, None, None, length, length, device=b.device)
    shapes = [(1, heads, length, b.pick(128, 16)) for heads in (16, 4, 4)]
    learn = b.pick(True, False)  # torch has no gradient for it on a CPU
    args = tuple(b.randn(*shape, mean=0, std=1).requires_grad_(learn) for shape in shapes)
    return Workload(
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask, enable_gqa=True), args, learn
    )


def float8_mlp(b: Bench) -> Workload:
    """A SwiGLU block with float8 weights, and activations scaled row by row on the fly."""

    def quantized(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 448
        return (x.float() / scale).to(torch.float8_e4m3fn), scale

    def linear(x, weight):
        (x, x_scale), (w, w_scale) = quantized(x), weight
        if b.wide or b.device.type == "cpu":
            return ((x.float() * x_scale) @ (w.float() * w_scale).T).to(b.widened(b.dtype))
        return torch._scaled_mm(x, w.T, x_scale, w_scale.T, out_dtype=b.dtype)

    rows, width, inner = b.pick((8192, 4096, 14336), (32, 64, 128))
    shapes = (inner, width), (inner, width), (width, inner)
    gate, up, down = (quantized(b.randn(*shape, mean=0, std=0.02)) for shape in shapes)

    def fn(x, norm):
        h = F.rms_norm(x, (width,), norm)
        return x + linear(F.silu(linear(h, gate)) * linear(h, up), down)

    return Workload(fn, (b.randn(rows, width), b.randn(width, std=0.1)))


def flux(b: Bench) -> Workload:
    from diffusers import FluxTransformer2DModel

    side, words = b.pick((64, 512), (4, 8))
    model = built(
        b,
        FluxTransformer2DModel,
        num_layers=1,
        num_single_layers=2,
        num_attention_heads=b.pick(24, 1),
    )
    places = torch.cartesian_prod(
        *(torch.arange(n, device=b.device) for n in (1, side, side))
    ).float()
    origin, time = torch.zeros(words, 3, device=b.device), b.randn(1, mean=0.5, std=0)
    shapes = (1, side * side, 64), (1, words, 4096), (1, 768)
    args = tuple(b.randn(*shape, mean=0, std=1) for shape in shapes)
    return Workload(
        lambda x, text, pooled: model(x, text, pooled, time, places, origin).sample, args
    )


def wan_video(b: Bench) -> Workload:
    from diffusers import WanTransformer3DModel

    model = built(
        b,
        WanTransformer3DModel,
        num_attention_heads=b.pick(12, 1),
        ffn_dim=b.pick(8960, 256),
        num_layers=3,
    )
    time = torch.full((1,), 500, device=b.device)
    shapes = (1, 16, *b.pick((9, 60, 104), (2, 8, 8))), (1, b.pick(512, 8), 4096)
    return Workload(
        lambda x, text: model(x, time, text).sample,
        tuple(b.randn(*s, mean=0, std=1) for s in shapes),
    )


def vae_decode(b: Bench) -> Workload:
    from diffusers import AutoencoderKL

    model = built(
        b, AutoencoderKL, down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=b.pick((128, 256, 512, 512), (32,) * 4), layers_per_block=2,
    )  # fmt: skip
    return Workload(
        lambda z: model.decode(z).sample, (b.randn(2, 4, *b.pick((64, 64), (4, 4)), mean=0, std=1),)
    )


def vit_train(b: Bench) -> Workload:
    config = hf.ViTConfig(num_hidden_layers=b.pick(4, 1), num_labels=1000)
    return classifying(b, hf.ViTForImageClassification(config), 128)


def convnext_train(b: Bench) -> Workload:
    config = hf.ConvNextConfig(
        depths=b.pick([2, 2, 3, 2], [1] * 4), num_labels=1000, layer_scale_init_value=0.1
    )
    return classifying(b, hf.ConvNextForImageClassification(config), 64, torch.channels_last)


def resnet_train(b: Bench) -> Workload:
    config = hf.ResNetConfig(depths=b.pick([2, 2, 2, 2], [1] * 4), num_labels=1000)
    return classifying(b, hf.ResNetForImageClassification(config), 64, torch.channels_last)


def bert_padded_batch(b: Bench) -> Workload:
    model = built(b, hf.BertModel, hf.BertConfig(num_hidden_layers=b.pick(6, 1)))
    batch, length = b.pick((64, 384), (2, 32))
    mask = (
        torch.arange(length, device=b.device) < length // 4 + b.randint(3 * length // 4, batch, 1)
    ).long()
    return Workload(
        lambda ids, mask: model(ids, mask).pooler_output, (b.randint(30000, batch, length), mask)
    )


def t5_train(b: Bench) -> Workload:
    config = hf.T5Config(
        d_model=768, d_ff=2048, num_heads=12, num_layers=b.pick(2, 1),
        feed_forward_proj="gated-gelu", dropout_rate=0, decoder_start_token_id=0, use_cache=False,
        vocab_size=b.pick(32128, 1000),
    )  # fmt: skip
    model = built(b, hf.T5ForConditionalGeneration, config)
    source, target = (
        b.randint(1000, *shape) for shape in b.pick(((16, 1024), (16, 256)), ((2, 16), (2, 8)))
    )
    return training(model, lambda source, target: model(source, labels=target).loss, source, target)


WALL = True  # the host's time counts
SUITE: Suite = {
    make.__name__: make
    for make in (
        llama_train, llama_prefill, llama_decode_batch32, llama_decode_long, moe_train, moe_decode,
        packed_attention_train, float8_mlp, flux, wan_video, vae_decode, vit_train, convnext_train,
        resnet_train, bert_padded_batch, t5_train,
    )
}  # fmt: skip
