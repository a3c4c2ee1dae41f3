"""An MLP of Llama-8B's size with few rows on a GPU, in each format of weights.

    python gpu_decode.py [--only int4_by_group] [--rows 1,16]

Each contestant is captured as a CUDA graph of several layers, whose weights together are far
larger than L2. The floor is one layer's bytes over the bandwidth of a large copy.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import measure
import torch
import torch.nn.functional as F
from cpu_decode import Mlp
from torch import Tensor, nn

GROUP = 128
Tensors = list[Tensor]


def grouped(codes: Tensor, scales: Tensor, zeros: Tensor | int = 0) -> Tensor:
    groups = codes.unflatten(1, (-1, GROUP)).to(scales.dtype)
    if isinstance(zeros, Tensor) or zeros:
        groups = groups - (zeros[..., None] if isinstance(zeros, Tensor) else zeros)
    return (groups * scales[..., None]).flatten(1)


def nibbles(w: Tensor) -> Tensor:
    return torch.stack([w & 15, w >> 4], -1).flatten(1)


def nibbles_of_words(w: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=w.dtype, device=w.device)
    return (w[..., None] >> shifts & 15).flatten(1)


def integers(dtype: torch.dtype, n: int, k: int) -> Tensor:
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (n, k), dtype=dtype)


def factors(size: float, *shape: int) -> Tensor:
    return ((torch.rand(shape) + 0.5) * size).bfloat16()


class Format(NamedTuple):
    bits: int
    tensors: Callable[[int, int], Tensors]  # for n by k weights
    linear: Callable[..., Tensor]


FORMATS = {
    "bfloat16": Format(16, lambda n, k: [(torch.randn(n, k) * k**-0.5).bfloat16()], F.linear),
    "int8_by_row": Format(
        8,
        lambda n, k: [integers(torch.int8, n, k), factors(k**-0.5 / 73, n)],
        lambda x, w, scales: F.linear(x, w.to(x.dtype)) * scales,
    ),
    "int8_by_group": Format(
        8,
        lambda n, k: [integers(torch.int8, n, k), factors(k**-0.5 / 73, n, k // GROUP)],
        lambda x, w, scales: F.linear(x, grouped(w, scales)),
    ),
    "float8_by_row": Format(
        8,
        lambda n, k: [torch.randn(n, k).to(torch.float8_e4m3fn), factors(k**-0.5, n, 1).float()],
        lambda x, w, scales: F.linear(x, (w.float() * scales).to(x.dtype)),
    ),
    "int4_by_group": Format(
        4,
        lambda n, k: [integers(torch.int32, n, k // 8), factors(k**-0.5 / 5, n, k // GROUP)],
        lambda x, w, scales: F.linear(x, grouped(nibbles_of_words(w), scales, 8)),
    ),
    "int4_with_zeros": Format(
        4,
        lambda n, k: [
            integers(torch.uint8, n, k // 2),
            factors(k**-0.5 / 5, n, k // GROUP),
            factors(7.5, n, k // GROUP),
        ],
        lambda x, w, scales, zeros: F.linear(x, grouped(nibbles(w), scales, zeros)),
    ),
}


class Linear(nn.Module):
    def __init__(self, name: str, k: int, n: int) -> None:
        super().__init__()
        _, tensors, self.multiply = FORMATS[name]
        self.tensors = tensors(n, k)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, *self.tensors)


def captured(layers: list[Callable[[Tensor], Tensor]], x: Tensor) -> measure.Step:
    """Each layer takes the result of the one before."""

    def run() -> Tensor:
        y = x
        for layer in layers:
            y = layer(y)
        return y

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return lambda: graph.replay() or [result]


def seconds(layers: list[Mlp], x: Tensor, backends: list[str]) -> dict[str, float]:
    """Of one layer, by each backend, once its result has been checked."""
    steps = {}
    for backend in backends:
        own = [torch.compile(layer, backend=backend, dynamic=False) for layer in layers]
        expected = layers[0](x).float()
        assert (own[0](x) - expected).norm() < 0.01 * expected.norm(), f"{backend} is wrong"
        steps[backend] = captured(own, x)
    times = measure.interleaved(steps, x.device, wall=False)
    return {backend: total / len(layers) for backend, total in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(FORMATS), help="comma-separated formats")
    parser.add_argument("--rows", default="1,8,16,32")
    parser.add_argument("--backends", default="inductor,spotweld")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--inner", type=int, default=14336)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    device, backends = torch.device("cuda"), options.backends.split(",")
    bandwidth = measure.copy_bandwidth(device)
    print(f"{torch.cuda.get_device_name()}, copy bandwidth {bandwidth / 1e9:.0f} GB/s; times in us")
    shares: dict[tuple[int, str], list[float]] = {}
    for name in options.only.split(","):
        with device:
            layers = [
                Mlp(partial(Linear, name), options.width, options.inner)
                for _ in range(options.layers)
            ]
        floor = sum(t.nbytes for own in layers[0].children() for t in own.tensors) / bandwidth
        for rows in map(int, options.rows.split(",")):
            torch.compiler.reset()
            x = torch.randn(rows, options.width, dtype=torch.bfloat16, device=device)
            times = {"floor": floor, **seconds(layers, x, backends)}
            line = " | ".join(f"{each} {time * 1e6:6.1f}" for each, time in times.items())
            print(f"{name:16} {rows:3} | {line}", flush=True)
            for backend in backends:
                shares.setdefault((FORMATS[name].bits, backend), []).append(floor / times[backend])
    for (bits, backend), own in shares.items():
        print(f"{bits} bits, {backend}: {statistics.geometric_mean(own):.0%} of the floor's speed")


if __name__ == "__main__":
    main()
