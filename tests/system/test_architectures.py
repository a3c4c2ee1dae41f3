"""Small models of well-known architectures, with random weights: one graph, and no fallback."""

import pytest
import torch
import transformers as hf
from rewriting import seeing
from torch.utils._pytree import tree_map_only

LAYERS = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}


def flux():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6), guidance_embeds=True,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(2, 16, 16),
        "encoder_hidden_states": torch.randn(2, 10, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2) / 100,
        "guidance": torch.rand(2) / 100,
        "img_ids": torch.randint(4, (16, 3)).float(),
        "txt_ids": torch.zeros(10, 3),
    }


def dit():
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=1, sample_size=8
    )
    labels = {"timestep": torch.tensor([3, 17]), "class_labels": torch.tensor([1, 900])}
    return model, {"hidden_states": torch.randn(2, 4, 8, 8), **labels}


def vit():
    config = hf.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64,
        image_size=32, patch_size=8, attn_implementation="eager",
    )  # fmt: skip
    return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(8, 3, 32, 32)}


def t5():
    config = hf.T5Config(
        vocab_size=99, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, use_cache=False,
        feed_forward_proj="gated-gelu",
    )  # fmt: skip
    return hf.T5ForConditionalGeneration(config), {
        "input_ids": torch.randint(99, (2, 40)),
        "attention_mask": (torch.arange(40) < torch.tensor([[40], [25]])).long(),
        "decoder_input_ids": torch.randint(99, (2, 32)),
    }


def whisper():
    config = hf.WhisperConfig(
        vocab_size=99, d_model=32, encoder_attention_heads=2, decoder_attention_heads=2,
        num_mel_bins=16, max_source_positions=20, pad_token_id=0, bos_token_id=1, eos_token_id=2,
        decoder_start_token_id=1, use_cache=False, **LAYERS,
    )  # fmt: skip
    inputs = {
        "input_features": torch.randn(2, 16, 40),
        "decoder_input_ids": torch.randint(99, (2, 9)),
    }
    return hf.WhisperForConditionalGeneration(config), inputs


def compare(p, make, training):
    model, inputs = make()
    model = model.to(p.device).eval()
    inputs = tree_map_only(torch.Tensor, lambda x: x.to(p.device), inputs)
    weights = [x for x in model.parameters() if x.requires_grad]

    def step(fn):
        result = fn(**inputs)[0]
        if not training:
            return result
        return result, torch.autograd.grad(result.square().mean(), weights, allow_unused=True)

    with torch.set_grad_enabled(training), torch.backends.cudnn.flags(True, allow_tf32=False):
        with seeing() as seen:
            got = step(p.compile(model))
        torch.testing.assert_close(got, step(model), rtol=1e-3, atol=1e-4)
    assert len(seen.modules) == 1 + training


@pytest.mark.parametrize("make", [flux, dit, vit, t5, whisper])
@pytest.mark.sampled
def test_inference_matches_eager(device_platform, make):
    compare(device_platform, make, training=False)


@pytest.mark.parametrize("make", [flux, dit, vit, t5, whisper])
def test_gradients_match_eager(cuda, make):
    compare(cuda, make, training=True)
