"""Runs diffusers' Flux pipeline with cache-dit: `spotweld launch cached_diffusion.py`."""

import cache_dit
import diffusers
import torch


def main() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=2, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, transformer=transformer.eval(), **absent).to(device)

    skipping = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.3
    )
    cache_dit.enable_cache(pipe, cache_config=skipping)
    cache_dit.set_compile_configs(descent_tuning=False)
    pipe.transformer = torch.compile(pipe.transformer)

    latents = pipe(
        prompt_embeds=torch.randn(1, 10, 32).to(device),
        pooled_prompt_embeds=torch.randn(1, 32).to(device),
        height=64, width=64, num_inference_steps=8, output_type="latent",
    ).images  # fmt: skip
    skipped = cache_dit.summary(transformer, logging=False)[0].cached_steps
    return {"latents": latents, "skipped steps": torch.tensor(skipped)}


if __name__ == "__main__":
    print(main())
