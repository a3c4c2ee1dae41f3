"""Greedy generation from a package of a model with Llama-3.2-1B's sizes and random weights.

    python benchmarks/generation.py [--device cuda] [--dtype bfloat16] [--layers 4] [--time ...]

Each contestant fills a static cache a token at a time, from Python, and they take turns. `aoti` is
AOTInductor on the same module, `frozen` is that with Inductor's freezing, and `generate` is
transformers' own loop under Inductor. `start` is the time until examples/generate.c prints its
first token, with the package's files in the page cache and without the CUDA driver's cache.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hf
from packages import CALLER, build_caller, c_environment

import spotweld

SIZES = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
PROMPT = 32  # tokens, for `start`
ROUNDS = 5
Writer = Callable[[], torch.Tensor]  # gives the first token and all that follow it


class Greedy(torch.nn.Module):
    """Takes tokens and the position of the first, and gives the likeliest one after them."""

    def __init__(self, model: hf.PreTrainedModel, length: int) -> None:
        super().__init__()
        config, self.model, self.length = model.config, model, length
        self.cache = hf.StaticCache(config, max_cache_len=length)
        sizes = config.num_key_value_heads, config.head_dim
        self.cache.early_initialization(1, *sizes, model.dtype, model.device)
        for at, layer in enumerate(self.cache.layers):
            self.register_buffer(f"keys_{at}", layer.keys)
            self.register_buffer(f"values_{at}", layer.values)

    def forward(self, tokens: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        for at, layer in enumerate(self.cache.layers):  # or AOTInductor takes them for constants
            layer.keys, layer.values = getattr(self, f"keys_{at}"), getattr(self, f"values_{at}")
            layer.cumulative_length = start.clone()
        return self.model(tokens, None, None, self.cache, logits_to_keep=1).logits.argmax(-1)


class Counting(torch.nn.Module):
    """Keeps the position, as generate.c expects. With that, AOTInductor gives other tokens."""

    def __init__(self, greedy: Greedy) -> None:
        super().__init__()
        self.greedy = greedy
        self.register_buffer("start", torch.tensor(0, device=greedy.model.device))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        token = self.greedy(tokens, self.start)
        self.start.add_(tokens.shape[1]).remainder_(self.greedy.length)  # for the next round
        return token


def stepping(step: Callable[..., torch.Tensor], first: torch.Tensor, length: int) -> Writer:
    token = first.clone()  # one buffer, so that a CUDA graph can be replayed
    starts = [torch.tensor(at, device=first.device) for at in range(length)]

    def write() -> torch.Tensor:
        text = [token.copy_(first).item()]
        text += [token.copy_(step(token, start)).item() for start in starts]
        return torch.tensor([text])

    return write


def export_package(greedy: Greedy, first: torch.Tensor, path: Path) -> None:
    module, prompt = Counting(greedy), torch.export.Dim("prompt", min=2, max=greedy.length - 1)
    prefill = spotweld.EntryPoint(module, (first.repeat(1, PROMPT),), dynamic_shapes=({1: prompt},))
    spotweld.export({"decode": spotweld.EntryPoint(module, (first,)), "prefill": prefill}, path)


def with_aoti(greedy: Greedy, first: torch.Tensor, file: Path, freezes: bool) -> Writer:
    program = torch.export.export(greedy, (first, first.new_zeros(())))
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(file), inductor_configs={"freezing": freezes}
    )
    return stepping(torch._inductor.aoti_load_package(str(file)), first, greedy.length)


def with_generate(model: hf.PreTrainedModel, first: torch.Tensor, length: int) -> Writer:
    compiled = hf.CompileConfig()
    compiled._compile_all_devices = True
    settings = {"cache_implementation": "static", "compile_config": compiled, "do_sample": False}
    return lambda: model.generate(first, max_new_tokens=length, **settings).cpu()


def seconds_to_first_token(program: Path, path: Path) -> float:
    words = [program, path, "1", *map(str, range(PROMPT))]
    variables, start = c_environment() | {"CUDA_CACHE_DISABLE": "1"}, time.perf_counter()
    with subprocess.Popen(words, env=variables, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(f"{program} ended with status {process.returncode}")
    return seconds


def is_greedy(model: hf.PreTrainedModel, text: torch.Tensor) -> bool:
    """Rounding may decide between two tokens, after which texts differ, so eager rates each one."""
    text = text.to(model.device)
    logits = model(text[:, :-1], use_cache=False).logits.float()
    best, chosen = logits.amax(-1), logits.gather(-1, text[:, 1:, None])[..., 0]
    return bool((best - chosen <= max(8 * torch.finfo(model.dtype).eps, 1e-4) * best.abs()).all())


def report(model: hf.PreTrainedModel, writers: dict[str, Writer]) -> None:
    rates, texts = {label: [] for label in writers}, {}
    for label, write in (*writers.items(),) * (2 + ROUNDS):
        start, texts[label] = time.perf_counter(), write()
        rates[label].append((texts[label].shape[1] - 1) / (time.perf_counter() - start))
    for label, every in rates.items():
        own = every[-ROUNDS:]
        spread = f"from {min(own):.1f} to {max(own):.1f}"
        print(f"{label}: {statistics.median(own):.1f} tokens/s, {spread}")
    if wrong := [label for label, text in texts.items() if not is_greedy(model, text)]:
        raise SystemExit(f"wrong results: {', '.join(wrong)}")


def measure(model: hf.PreTrainedModel, length: int, timed: list[str], folder: Path) -> None:
    first, path = torch.ones(1, 1, dtype=torch.int64, device=model.device), folder / "package"
    writers: dict[str, Writer] = {}
    if {"package", "start"} & {*timed}:
        export_package(Greedy(model, length), first, path)
    if "start" in timed:
        program = build_caller(path, CALLER.with_name("generate.c"))
        seconds = statistics.median(seconds_to_first_token(program, path) for _ in range(3))
        print(f"start: the first token after {seconds:.2f} s")
    if "package" in timed:
        session = spotweld.load(path, cuda_graphs=True, threads=torch.get_num_threads()).session()
        writers["package"] = stepping(lambda token, _: session(token), first, length)
    for label in (label for label in ("aoti", "frozen") if label in timed):
        file = folder / f"{label}.pt2"
        writers[label] = with_aoti(Greedy(model, length), first, file, label == "frozen")
    if "generate" in timed:
        writers["generate"] = with_generate(model, first, length)
    report(model, writers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help=f"more than {PROMPT + 1}")
    parser.add_argument(
        "--time", default="package,start,aoti", help="of package, start, aoti, frozen and generate"
    )
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SIZES, num_hidden_layers=given.layers, eos_token_id=None)
    with torch.device(given.device):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, given.dtype))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {given}")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        timed = given.time.split(",")
        measure(model.eval().requires_grad_(False), given.tokens, timed, Path(folder))


if __name__ == "__main__":
    main()
