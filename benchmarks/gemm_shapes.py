"""Our Hopper GEMM alone against the library's, on the shapes of real models' linear layers.

    python gemm_shapes.py --out results/

Each layer gives its forward GEMM and both gradients', in bfloat16 and in float8 with scales by
row. Processes compile side by side, and then take turns to measure.
"""

import argparse
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Tokens, and the features in and out.
LAYERS = {
    "llama_8b_qkv": (4096, 4096, 6144),
    "llama_8b_up": (4099, 4096, 14336),
    "llama_8b_down": (8192, 14336, 4096),
    "llama_1b_up": (3001, 2048, 8192),
    "llama_1b_head": (2048, 2048, 128256),
    "qwen_7b_down": (1777, 18944, 3584),
    "bert_out": (24576, 768, 768),
    "vit_up": (25216, 768, 3072),
    "gpt2_down": (8192, 3072, 768),
    "flux_qkv": (4608, 3072, 9216),
    "wan_up": (14040, 1536, 8960),
    "whisper_up": (6000, 1280, 5120),
}
Case = tuple[str, tuple[int, int, int], tuple[bool, bool], torch.dtype]


def cases() -> Iterator[Case]:
    """With m, n and k, and whether each operand is a transposed view."""
    for name, (tokens, narrow, wide) in LAYERS.items():
        for part, sizes, turns in (
            ("forward", (tokens, wide, narrow), (False, True)),
            ("input gradient", (tokens, narrow, wide), (False, False)),
            ("weight gradient", (wide, narrow, tokens), (True, False)),
        ):
            yield f"{name} {part}", sizes, turns, torch.bfloat16
            m, n, k = sizes  # float8 has one layout, and a k that is a multiple of 16
            yield f"{name} {part}", (m, n, -(-k // 16) * 16), (False, True), torch.float8_e4m3fn


def matrix(rows: int, columns: int, is_turned: bool, dtype: torch.dtype) -> Tensor:
    if is_turned:
        return matrix(columns, rows, False, dtype).T
    return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16).to(dtype)


def gemm(a: Tensor, b: Tensor, *scales: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16) if scales else a @ b


def prepared(case: Case) -> list[Callable[[], Tensor]]:
    _, (m, n, k), turns, dtype = case
    args = [matrix(m, k, turns[0], dtype), matrix(k, n, turns[1], dtype)]
    args += [torch.rand(own, device="cuda") for own in ((m, 1), (1, n)) if dtype.itemsize == 1]
    ours = torch.compile(gemm, backend="spotweld", dynamic=False, options={"fusion.matmul": True})
    wanted = gemm(*args).float()
    assert (ours(*args) - wanted).norm() < 4e-3 * wanted.norm(), case
    return [partial(gemm, *args), partial(ours, *args)]


def seconds(call: Callable[[], Tensor], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(count * 300_000)  # so that the host is ahead
    call(), start.record()
    for _ in range(count):
        call()
    end.record(), end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


def work(own: list[Case], ready: Any, turn: Any) -> list[dict[str, Any]]:
    torch._dynamo.config.recompile_limit = len(own)
    try:
        calls = list(map(prepared, own))
        torch.cuda.synchronize()
    finally:
        ready.wait()
    rows = []
    with turn:
        for (name, (m, n, k), _, dtype), both in zip(own, calls, strict=True):
            count = min(max(10**12 // (m * n * k), 3), 20)
            rounds = [[seconds(call, count) for call in both] for _ in range(5)]
            library, ours = map(statistics.median, zip(*rounds, strict=True))
            rows.append(
                {
                    "name": name,
                    "sizes": (m, n, k),
                    "dtype": str(dtype),
                    "library": library,
                    "ours": ours,
                }
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--out", type=Path, required=True)
    options, context, every = parser.parse_args(), multiprocessing.get_context("spawn"), [*cases()]
    with context.Manager() as manager, context.Pool(options.jobs) as pool:
        shared = manager.Barrier(options.jobs), manager.Lock()
        parts = [(every[job :: options.jobs], *shared) for job in range(options.jobs)]
        rows = [row for part in pool.starmap(work, parts, chunksize=1) for row in part]
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "gemm_shapes.json").write_text(json.dumps(rows, indent=1))
    for dtype in sorted({row["dtype"] for row in rows}):
        speeds = sorted((x["library"] / x["ours"], x["name"]) for x in rows if x["dtype"] == dtype)
        mean = statistics.geometric_mean(speed for speed, _ in speeds)
        worst = ", ".join(f"{name} {speed:.2f}" for speed, name in speeds[:4])
        print(f"{dtype}: {mean:.3f} of the library's speed on {len(speeds)} shapes; {worst}")


if __name__ == "__main__":
    main()
