"""Any architecture of the transformers library at a tiny size, with random weights and inputs."""

import inspect
import re

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

_VOCABULARY = 128
_MOST_WEIGHTS = 30_000_000
# The largest value of each setting whose name ends so. The first that matches counts.
_LIMITS = {
    "(hidden|coder|num|n)_layers?|^depths?": 2, "first_k_dense_replace|n_group|topk_group": 1,
    "qk_(rope|nope)_head_dim": 8, "head_dim|d_kv|d_head|dim_head|lora_rank|state_size|d_state": 16,
    "rotary_dim|chunk_size|sliding_window|_experts|num_queries|index_topk": 8,
    "key_value_heads|kv_heads|experts_per_tok": 2, "heads?": 4, "vocab_size": _VOCABULARY,
    "intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim|d_ff|d_inner": 96,
    "hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_size|conv_dim|^dim": 64,
    "position_embeddings|n_positions": 1024, "image_size": 224, "max_source_positions": 20,
    "num_frames": 4,
}  # fmt: skip
_WITH_HEADS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
ARCHITECTURES = sorted({*modeling_auto.MODEL_MAPPING_NAMES, *_WITH_HEADS})


def _smaller(name, value):
    if isinstance(value, hf.PreTrainedConfig):
        return _shrunk(value)
    if isinstance(value, list | tuple):
        return type(value)(_smaller(name, entry) for entry in value)
    if type(value) is float and re.search("drop|jitter|mask_time_prob", name):
        return 0.0
    if type(value) is not int:
        return value
    if re.search("token_(id|index)$", name):
        return value if value < _VOCABULARY else _VOCABULARY - 1 - value % 16
    if name.endswith("heads") and value == 3:
        return 2
    limits = (limit for ending, limit in _LIMITS.items() if re.search(f"({ending})$", name))
    return min(value, next(limits, value))


def _shrunk(config):
    names = inspect.signature(type(config)).parameters
    given = {name: value for name, value in vars(config).items() if name in names}
    small = {name: _smaller(name, value) for name, value in given.items()}
    layers = given.get("num_hidden_layers")
    for name, value in given.items():
        if isinstance(value, list) and "layer" in name and len(value) == layers:
            # The first layer, and one of another kind if there is one.
            small[name] = [value[0], next((x for x in value if x != value[0]), value[0])][:layers]
    small.pop("out_features", None)  # a backbone names its outputs twice
    if given.get("num_key_value_heads", 0) == given.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    return type(config)(**small)


def model_of(architecture, attention=None):
    config = _shrunk(hf.AutoConfig.for_model(architecture))
    family = hf.AutoModelForCausalLM if architecture in _WITH_HEADS else hf.AutoModel
    with torch.device("meta"):
        if (count := family.from_config(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    model = family.from_config(config, attn_implementation=attention, dtype=torch.float32)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data += 0.05 * torch.randn_like(weight)  # or zeros would hide whole branches
    return model


def _images(config, batch):
    config = getattr(config, "vision_config", None) or config
    side = getattr(config, "image_size", None) or 64
    sides = side if isinstance(side, list | tuple) else (side, side)
    return torch.randn(batch, getattr(config, "num_channels", 3), *sides)


def possible_inputs(model, batch, length):
    """Keyword arguments that a model may accept, the fullest first."""
    names, config = inspect.signature(model.forward).parameters, model.config
    tokens, images = torch.randint(3, 99, (batch, length)), _images(config, batch)
    mask = (torch.arange(length) < length - 2 * torch.arange(batch)[:, None]).long()
    text = {"input_ids": tokens, "attention_mask": mask}
    bins = getattr(config, "num_mel_bins", 80)
    frames = getattr(config, "num_frames", 4)
    sound = torch.randn(batch, bins, 40)
    rest = {"decoder_input_ids": tokens[:, :7].clone()} if config.is_encoder_decoder else {}
    for inputs in (
        text | {"pixel_values": images},
        text | {"labels": tokens.clone()} if not rest else text,
        text,
        {"pixel_values": images},
        {"pixel_values": torch.randn(batch, frames, *images.shape[1:])},
        {"input_values": torch.randn(batch, 300 * length)},
        {"input_values": torch.randn(batch, 1, 300 * length)},
        {"input_features": sound},
        {"input_features": sound.mT.contiguous()},
    ):
        if inputs.keys() <= names.keys():
            yield inputs | {name: value for name, value in rest.items() if name in names}
