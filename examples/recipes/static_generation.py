"""Generates with transformers' static cache: `spotweld launch static_generation.py`."""

import torch
import transformers as hf


def main() -> dict[str, torch.Tensor]:
    hf.set_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = hf.LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, eos_token_id=None,
    )  # fmt: skip
    model = hf.LlamaForCausalLM(config).to(device).eval()
    prompts = torch.tensor([[0, 0, 5, 9, 77], [3, 14, 15, 92, 65]], device=device)
    # On a GPU, `generate` compiles its decoding step without being asked.
    compiling = hf.CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True
    result = model.generate(
        prompts, attention_mask=prompts != 0, max_new_tokens=12, cache_implementation="static",
        compile_config=compiling, return_dict_in_generate=True, output_logits=True,
    )  # fmt: skip
    return {"tokens": result.sequences, "logits": torch.stack(result.logits)}


if __name__ == "__main__":
    print(main()["tokens"])
