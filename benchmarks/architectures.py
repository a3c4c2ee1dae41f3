"""The survey's models, at their full depth and width. A library is imported when a model needs it.

A transformers model has its configuration class's default sizes, which are a released model's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn
from workload import Bench

Inputs = Callable[[Bench, Any], dict[str, Any]]  # of a model's forward method


@dataclass(frozen=True)
class Architecture:
    make: Callable[[], nn.Module]
    inputs: Inputs
    is_convolutional: bool = False  # and so runs channels-last


def _transformers(head: str, name: str, **settings: Any) -> nn.Module:
    hf = import_module("transformers")
    hf.logging.set_verbosity_error()
    config = hf.AutoConfig.for_model(name, **settings)
    config.use_cache = False
    return getattr(hf, f"AutoModel{head}").from_config(config)


def _diffusers(name: str, **settings: Any) -> nn.Module:
    return getattr(import_module("diffusers"), name)(**settings)


def _timm(name: str) -> nn.Module:
    return import_module("timm").create_model(name)


def _lora() -> nn.Module:
    peft = import_module("peft")
    adapters = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(_transformers("ForCausalLM", "mistral"), adapters)


def _text(length: int, b: Bench, model: nn.Module) -> dict[str, Any]:
    ids = b.randint(1000, *b.pick((8192 // length, length), (1, min(length, 512))))
    return {"input_ids": ids} | ({"labels": ids} if model.training else {})


def _translation(b: Bench, model: nn.Module) -> dict[str, Any]:
    batch = b.pick(16, 1)
    target = "labels" if model.training else "decoder_input_ids"
    return {"input_ids": b.randint(1000, batch, 512), target: b.randint(1000, batch, 128)}


def _images(name: str, side: int, b: Bench, model: nn.Module) -> dict[str, Any]:
    return {name: b.randn(b.pick(64 if side < 300 else 16, 4), 3, side, side)}


def _shaped(b: Bench, model: nn.Module, batch: int = 2, **shapes: Any) -> dict[str, Any]:
    """A tuple is one example's shape, a list is a whole shape, and a range stands for integers."""
    batch = b.pick(batch, 1)

    def value(shape: Any) -> Any:
        if isinstance(shape, range):
            return b.randint(shape.stop, batch)
        return b.randn(*shape) if isinstance(shape, list) else b.randn(batch, *shape)

    return {name: value(shape) for name, shape in shapes.items()}


_DECODERS: dict[str, dict[str, Any]] = {
    "llama": {}, "mistral": {}, "qwen2": {}, "qwen3": {}, "gemma": {}, "gemma2": {},
    "gemma3_text": {}, "phi": {}, "phi3": {}, "olmo2": {}, "cohere": {}, "granite": {},
    "stablelm": {}, "starcoder2": {}, "gpt_neox": {}, "gptj": {}, "falcon": {}, "glm4": {},
    "nemotron": {"num_key_value_heads": 8},
    "bloom": {"hidden_size": 2048, "n_head": 16, "n_layer": 24},
    "mpt": {}, "gpt2": {}, "gpt_bigcode": {}, "mixtral": {}, "qwen3_moe": {}, "olmoe": {},
}  # fmt: skip
_ENCODERS = (
    "bert",
    "roberta",
    "distilbert",
    "albert",
    "electra",
    "mobilebert",
    "mpnet",
    "convbert",
)
_T5 = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12, "decoder_start_token_id": 0}
_TRANSLATORS: dict[str, dict[str, Any]] = {"t5": _T5, "umt5": _T5}
_VISION = {
    "vit": 224, "dinov2": 224, "beit": 224, "swin": 224, "swinv2": 224, "clip_vision_model": 224,
    "siglip_vision_model": 224, "segformer": 512,
}  # fmt: skip
_CONVNETS = (
    "resnet",
    "convnext",
    "convnextv2",
    "regnet",
    "mobilenet_v2",
    "poolformer",
    "bit",
    "mobilevit",
    "focalnet",
)
_TIMM = (
    "efficientnet_b0", "mobilenetv3_large_100", "densenet121", "seresnext50_32x4d", "nfnet_l0",
    "mixer_b16_224", "eva02_base_patch14_224", "coatnet_0_rw_224", "ghostnet_100", "vgg16",
)  # fmt: skip
_STEP = range(1000)
_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512), "layers_per_block": 2,
}  # fmt: skip

ARCHITECTURES: dict[str, Architecture] = {
    **{
        name: Architecture(
            partial(_transformers, "ForCausalLM", name, **settings),
            partial(_text, 1024 if name in ("gpt2", "gpt_bigcode") else 2048),
        )
        for name, settings in _DECODERS.items()
    },
    **{
        name: Architecture(partial(_transformers, "ForMaskedLM", name), partial(_text, 512))
        for name in _ENCODERS
    },
    **{
        name: Architecture(partial(_transformers, "ForSeq2SeqLM", name, **settings), _translation)
        for name, settings in _TRANSLATORS.items()
    },
    **{
        name: Architecture(
            partial(_transformers, "", name),
            partial(_images, "pixel_values", _VISION.get(name, 224)),
            name in _CONVNETS,
        )
        for name in (*_VISION, *_CONVNETS)
    },
    **{
        name: Architecture(partial(_timm, name), partial(_images, "x", 224), True) for name in _TIMM
    },
    "mistral_lora": Architecture(_lora, partial(_text, 2048)),
    "ast": Architecture(
        partial(_transformers, "", "audio-spectrogram-transformer"),
        partial(_shaped, batch=8, input_values=(1024, 128)),
    ),
    "unet": Architecture(
        partial(_diffusers, "UNet2DConditionModel", cross_attention_dim=768),
        partial(
            _shaped, batch=8, sample=(4, 64, 64), timestep=_STEP, encoder_hidden_states=(77, 768)
        ),
    ),
    "vae": Architecture(
        partial(_diffusers, "AutoencoderKL", **_VAE), partial(_shaped, sample=(3, 256, 256))
    ),
    "dit": Architecture(
        partial(_diffusers, "DiTTransformer2DModel"),
        partial(_shaped, batch=32, hidden_states=(4, 32, 32), timestep=_STEP, class_labels=_STEP),
    ),
    "sd3": Architecture(
        partial(_diffusers, "SD3Transformer2DModel"),
        partial(
            _shaped, hidden_states=(16, 128, 128), encoder_hidden_states=(333, 4096),
            pooled_projections=(2048,), timestep=_STEP,
        ),
    ),
    "flux": Architecture(
        partial(_diffusers, "FluxTransformer2DModel"),
        partial(
            _shaped, batch=1, hidden_states=(4096, 64), encoder_hidden_states=(512, 4096),
            pooled_projections=(768,), timestep=(), img_ids=[4096, 3], txt_ids=[512, 3],
        ),
    ),
    "wan": Architecture(
        partial(
            _diffusers, "WanTransformer3DModel", num_attention_heads=12, ffn_dim=8960, num_layers=30
        ),
        partial(
            _shaped, batch=1, hidden_states=(16, 9, 60, 104), timestep=_STEP,
            encoder_hidden_states=(512, 4096),
        ),
    ),
}  # fmt: skip
