"""Exports a language model with its KV cache, for generate.c:

python examples/export_llm.py smollm.spotweld "What is a spot weld?"
"""

import argparse

import torch
import transformers as hf

import spotweld


class Greedy(torch.nn.Module):
    """Takes the next tokens of a text, and gives the likeliest one after them."""

    def __init__(self, model, length):
        super().__init__()
        config, self.model = model.config, model
        self.cache = hf.StaticCache(config, max_cache_len=length)  # which also counts the tokens
        sizes = config.num_key_value_heads, config.head_dim
        self.cache.early_initialization(1, *sizes, model.dtype, model.device)
        for at, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{at}", getattr(layer, name))

    def forward(self, tokens):
        mask = positions = None  # the cache gives both
        return self.model(tokens, mask, positions, self.cache, logits_to_keep=1).logits.argmax(-1)


parser = argparse.ArgumentParser()
parser.add_argument("package")
parser.add_argument("question", help="its token ids are printed")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--length", type=int, default=256, help="of the cache, in tokens")
parser.add_argument("--device", default="cpu")
given = parser.parse_args()

model = hf.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
greedy = Greedy(model.to(given.device).eval(), given.length)
tokens = torch.zeros(1, 32, dtype=torch.int64, device=given.device)
prompt = torch.export.Dim("prompt", min=2, max=given.length - 1)
entry_points = {
    "prefill": spotweld.EntryPoint(greedy, (tokens,), dynamic_shapes=({1: prompt},)),
    "decode": spotweld.EntryPoint(greedy, (tokens[:, :1],)),
}
spotweld.export(entry_points, given.package)

tokenizer = hf.AutoTokenizer.from_pretrained(given.model)
chat = [{"role": "user", "content": given.question}]
print(*tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
