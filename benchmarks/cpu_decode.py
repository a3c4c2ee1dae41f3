"""A Llama MLP with few rows on a CPU, in each format of weights, compiled and exported.

    python cpu_decode.py [--symbolic] [--only int8_by_row] [--rows 1,16]

The contestants take turns, one call at a time, and each one's best time counts. The floor is the
weights' bytes over the best bandwidth that a sum of a large tensor reaches in the same turns.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spotweld

GROUP = 128


def plain(x: Tensor, w: Tensor) -> Tensor:
    return F.linear(x, w)


def by_row(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, w.to(x.dtype)) * scales


def by_group(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return x @ (w.unflatten(1, (-1, GROUP)) * scales[..., None]).flatten(1).T


# The type of the activations, the linear layer, and the shape of the scales of an int8 row.
FORMATS: dict[str, tuple[torch.dtype, Callable[..., Tensor], Callable[[int], tuple] | None]] = {
    "float32": (torch.float32, plain, None),
    "bfloat16": (torch.bfloat16, plain, None),
    "int8_float32": (torch.float32, by_row, lambda k: ()),
    "int8_by_row": (torch.bfloat16, by_row, lambda k: ()),
    "int8_by_group": (torch.bfloat16, by_group, lambda k: (k // GROUP,)),
    "int8pack_mm": (torch.bfloat16, torch.ops.aten._weight_int8pack_mm, lambda k: ()),
}


class Linear(nn.Module):
    def __init__(self, name: str, k: int, n: int) -> None:
        super().__init__()
        dtype, self.multiply, groups = FORMATS[name]
        if groups:
            scales = (torch.rand(n, *groups(k)) + 0.5) * k**-0.5 / 73
            tensors = [torch.randint(-127, 128, (n, k), dtype=torch.int8), scales.to(dtype)]
        else:
            tensors = [torch.empty(n, k).uniform_(-(k**-0.5), k**-0.5).to(dtype)]
        self.tensors = nn.ParameterList(nn.Parameter(t, requires_grad=False) for t in tensors)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, *self.tensors)


class Mlp(nn.Module):
    def __init__(self, linear: Callable[[int, int], nn.Module], width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = linear(width, inner), linear(width, inner)
        self.down = linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        h = F.rms_norm(x, x.shape[-1:])
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def best_times(calls: dict[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """One thread is timed by its CPU time, which leaves out what other processes take from it."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(turns):
        for name, call in calls.items():
            began = clock()
            call()
            best[name] = min(best[name], clock() - began)
    return best


def contestants(model: Mlp, x: Tensor, options: argparse.Namespace, folder: str) -> dict:
    """With symbolic rows, both compilers and the package are given the same example."""
    torch.compiler.reset()
    shapes = ({0: torch.export.Dim("rows", min=1)},) if options.symbolic else None
    path = spotweld.export(model, (x,), Path(folder, "mlp.spotweld"), dynamic_shapes=shapes)
    made = {"eager": model, "exported": spotweld.load(path, threads=options.threads)}
    if options.symbolic:
        torch._dynamo.mark_dynamic(x, 0)
    for backend in options.backends.split(","):
        made[backend] = torch.compile(model, backend=backend)
        made[backend](x)
    return made


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(FORMATS), help="comma-separated formats")
    parser.add_argument("--rows", default="1,2,4,8,16")
    parser.add_argument("--backends", default="inductor,spotweld")
    parser.add_argument("--symbolic", action="store_true", help="compile once, for the last rows")
    parser.add_argument("--width", type=int, default=3072)
    parser.add_argument("--inner", type=int, default=8192)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    counts, large = list(map(int, options.rows.split(","))), torch.ones(1 << 26)
    names = ["eager", *options.backends.split(","), "exported"]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads; times in ms")
    for name in options.only.split(","):
        model = Mlp(partial(Linear, name), options.width, options.inner)
        size = sum(t.nbytes for t in model.parameters())
        inputs = [torch.randn(rows, options.width).to(FORMATS[name][0]) for rows in counts]
        for group in [inputs] if options.symbolic else [[x] for x in inputs]:
            with tempfile.TemporaryDirectory() as folder:
                made = contestants(model, group[-1], options, folder)
                for x in group:
                    calls = {each: partial(made[each], x) for each in names}
                    expected = model(x)
                    for call in calls.values():
                        torch.testing.assert_close(call(), expected, rtol=0.02, atol=0.04)
                    best = best_times({"floor": large.sum, **calls}, options.turns)
                    bandwidth = large.nbytes / best["floor"]
                    best["floor"] = size / bandwidth
                    times = " | ".join(f"{each} {best[each] * 1e3:6.1f}" for each in best)
                    state = f"{bandwidth / 1e9:.0f} GB/s, load {os.getloadavg()[0]:.1f}"
                    print(f"{name:14} {len(x):3} | {times} | {state}", flush=True)


if __name__ == "__main__":
    main()
