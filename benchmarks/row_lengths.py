"""One compiled function over a hundred row lengths, beside eager and the floor.

    python row_lengths.py --device cuda --json lengths.json
    python row_lengths.py --plot lengths.json row-lengths.png

It counts Dynamo's compilations, and the distinct binaries that each kernel needed.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import copy_bandwidth, seconds_per_call
from workload import Bench

from spotweld.driver.backend import Backend
from spotweld.runtime.devices import target_for


def layer_norm_backward(x, weight, grad, mean, rstd):
    wanted = [True, True, True]
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(grad, x, x.shape[-1:], mean, rstd, weight, weight, wanted)


# Each function, and how many tensors of the full size it reads or writes.
FUNCTIONS = {
    "softmax": (lambda x, *_: x.softmax(-1), 2),
    "rms_norm": (lambda x, weight, *_: F.rms_norm(x, x.shape[-1:], weight, 1e-6), 2),
    "layer_norm_backward": (layer_norm_backward, 3),
}


def lengths() -> list[int]:
    """Powers of two, their odd neighbours, and primes and round sizes between them."""

    def prime_from(n: int) -> int:
        return n if all(n % k for k in range(2, int(n**0.5) + 1)) else prime_from(n + 1)

    found = {2**18 - 1, 2**18}
    for power in (2**k for k in range(4, 18)):
        found |= {power, power + 1, 2 * power - 1, 5 * power // 4, 3 * power // 2}
        found |= {prime_from(11 * power // 8), prime_from(7 * power // 4)}
    return sorted(found | {50257})


class CountingTarget:
    """Notes the distinct texts that each launch of a plan is given."""

    def __init__(self) -> None:
        self.sources: dict[object, set[str]] = defaultdict(set)
        self.graphs = 0
        self.backend = Backend(self.choose, self.observe)

    def observe(self, *_: object) -> None:
        self.graphs += 1

    def choose(self, device, options):
        self.target = target_for(device, options)
        return self

    def specialize(self, kernels, sizes, residues):
        variant = self.target.specialize(kernels, sizes, residues)
        self.sources[kernels[0]].update(variant.sources)
        return variant


def sweep(name: str, bench: Bench, bandwidth: float) -> dict:
    fn, tensors = FUNCTIONS[name]
    counter = CountingTarget()
    compiled = torch.compile(fn, backend=counter.backend, dynamic=True, fullgraph=True)
    points = []
    for length in lengths():
        rows = bench.pick(2**26, 2**21) // length + 2
        rows += rows == length  # Dynamo would take two equal sizes for one
        x, weight, grad = bench.randn(rows, length), bench.randn(length), bench.randn(rows, length)
        variance, mean = torch.var_mean(x.float(), -1, keepdim=True, correction=0)
        args = x, weight, grad, mean, (variance + 1e-5).rsqrt()
        results = (torch.utils._pytree.tree_leaves(f(*args)) for f in (compiled, fn))
        errors = [
            (a.float() - b.float()).norm() / b.float().norm() for a, b in zip(*results, strict=True)
        ]
        point = {"length": length, "floor": tensors * x.nbytes / bandwidth}
        for label, f in (("spotweld", compiled), ("eager", fn)):
            step = lambda f=f, args=args: f(*args)  # noqa: E731
            point[label] = min(seconds_per_call(step, 3, bench.device, False) for _ in range(2))
        points.append(point | {"error": torch.stack(errors).max().item()})
    builds = max(map(len, counter.sources.values()))
    return {"graphs": counter.graphs, "builds": builds, "points": points}


def plot(results: dict, path: Path) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(FUNCTIONS), figsize=(12, 3.4), sharey=True)
    for panel, name in zip(panels, FUNCTIONS, strict=True):
        points = results[name]["points"]
        for label in ("spotweld", "eager"):
            shares = [100 * point["floor"] / point[label] for point in points]
            panel.plot([point["length"] for point in points], shares, ".-", label=label, lw=0.8)
        panel.set(title=name, xlabel="row length", ylim=(0, 105))
        panel.set_xscale("log", base=2)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel(f"% of the floor's speed\n{results['device']}")
    panels[0].legend()
    figure.savefig(path, dpi=100, bbox_inches="tight")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--json", type=Path, help="write every figure here")
    parser.add_argument("--plot", type=Path, nargs=2, metavar=("JSON", "PNG"))
    options = parser.parse_args()
    if options.plot:
        plot(json.loads(options.plot[0].read_text()), options.plot[1])
        return 0

    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["SPOTWELD_CACHE_DIR"] = scratch.name
    bench, bandwidth = Bench(options.device), copy_bandwidth(options.device)
    is_gpu = options.device.type == "cuda"
    results = {"device": torch.cuda.get_device_name() if is_gpu else "CPU"}
    worst_error = 0.0
    for name in FUNCTIONS:
        result = results[name] = sweep(name, bench, bandwidth)
        points = result["points"]
        closest = min(points, key=lambda point: point["eager"] / point["spotweld"])
        share = statistics.geometric_mean(point["floor"] / point["spotweld"] for point in points)
        worst_error = max(worst_error, *(point["error"] for point in points))
        print(
            f"{name}: {len(points)} lengths, {result['graphs']} graph, {result['builds']} builds,"
            f" {share:.0%} of the floor's speed; at worst"
            f" {closest['eager'] / closest['spotweld']:.2f}x eager, at {closest['length']}"
        )
    print(f"largest relative error: {worst_error:.1e}")
    if options.json:
        options.json.write_text(json.dumps(results))
    return 0 if worst_error < 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
