"""A decoding step with 1,024 tokens in a full static cache, and in one that is mostly empty."""

from functools import partial

import torch
import transformers as hf
from field import llama
from workload import Bench, Suite, Workload


def decoding(capacity: int, b: Bench) -> Workload:
    model, filled = llama(b, 2048, 8192, 8, 32000), b.pick(1024, 16)
    cache = hf.StaticCache(config=model.config, max_cache_len=capacity * filled)
    with torch.no_grad():
        model(b.randint(1000, 1, filled), past_key_values=cache)
    last = torch.tensor(filled - 1, device=b.device)

    def fn(token):
        for layer in cache.layers:
            layer.cumulative_length.fill_(last)
        return model(token, past_key_values=cache).logits

    return Workload(fn, (b.randint(1000, 1, 1),), graphs=True)


WALL = True
SUITE: Suite = {f"1k_of_{capacity}k": partial(decoding, capacity) for capacity in (1, 32)}
