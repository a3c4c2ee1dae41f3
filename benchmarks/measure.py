"""Times a suite under several torch.compile backends, interleaved in one process.

    python measure.py fusions.py --device cuda --backends inductor,spotweld
    python measure.py models.py --wall --backends inductor:reduce-overhead,spotweld:reduce-overhead

A backend is NAME or NAME:MODE. Caches start empty, but two modes of one backend share theirs.
Ratios are against the first backend.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from workload import Bench, Workload

Step = Callable[[], list[torch.Tensor]]
ROUNDS = 5
ROUND_SECONDS = 0.05


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def make_step(work: Workload, backend: str, bench: Bench, dynamic: bool = False) -> Step:
    """One call of the workload, returning its outputs and then its gradients."""
    name, _, mode = backend.partition(":")
    fn = work.fn
    if work.compiles_itself:
        fn = fn(name)
    elif name != "none":
        strict = {"compile.fallback": False} if name == "spotweld" and not mode else None
        options = None if work.may_fall_back else strict
        fn = torch.compile(fn, backend=name, mode=mode or None, dynamic=dynamic, options=options)
    seeds: list[torch.Tensor] = []

    def step() -> list[torch.Tensor]:
        with torch.set_grad_enabled(work.backward):
            outputs = tensors(fn(*work.args))
        if not work.backward:
            return outputs
        if not seeds:
            torch.manual_seed(1)
            for out in outputs:
                seeds.append(torch.empty_like(out).copy_(bench.randn(*out.shape)))
        leaves = [t for t in tensors((work.args, work.parameters)) if t.requires_grad]
        return outputs + list(torch.autograd.grad(outputs, leaves, seeds))

    return step


def seconds_per_call(step: Step, calls: int, device: torch.device, wall: bool) -> float:
    if device.type == "cuda" and not wall:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(3_000_000 * calls)  # the host queues every launch while the GPU waits
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - began) / calls


def interleaved(steps: dict[str, Step], device: torch.device, wall: bool) -> dict[str, float]:
    """Each step's median time over rounds in which the steps take turns."""
    most = 10 if device.type == "cuda" and not wall else 2000
    calls = {}
    for name, step in steps.items():
        seconds_per_call(step, 3, device, wall=True)
        once = seconds_per_call(step, 2, device, wall=True)
        calls[name] = max(2, min(most, int(ROUND_SECONDS / once)))
    rounds = [
        {name: seconds_per_call(step, calls[name], device, wall) for name, step in steps.items()}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(r[name] for r in rounds) for name in steps}


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second by a large copy."""
    source = torch.rand(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    seconds = interleaved({"copy": lambda: [target.copy_(source)]}, device, wall=False)["copy"]
    return 2 * source.nbytes / seconds


def floor_bytes(work: Workload, results: list[torch.Tensor]) -> int:
    """Each input and output once per pass; a backward pass reads one input's worth again."""
    inputs = [t.nbytes for t in tensors(work.args)]
    outputs = sum(t.nbytes for t in results)
    if not work.backward:
        return work.floor_bytes or sum(inputs) + outputs
    gradients = sum(t.nbytes for t in tensors(work.args) if t.requires_grad)
    return sum(inputs) + outputs + (outputs - gradients) + max(inputs)


def prepared(make: Callable[[Bench], Workload], bench: Bench, dynamic: str | None) -> Workload:
    torch.manual_seed(0)
    work = make(bench)
    if dynamic == "outer":
        for t in tensors(work.args):
            torch._dynamo.mark_static(t, min(range(t.dim()), key=t.stride))
    return work


def later_state(work: Workload, step: Step) -> list[torch.Tensor]:
    """The results and arguments of a fourth call, made with other values at other addresses."""

    def moved(t: torch.Tensor) -> torch.Tensor:
        fresh = torch.empty_like(t).copy_(t.detach().roll(1, -1))
        vars(fresh).update(vars(t))  # Dynamo's marks
        return fresh.requires_grad_(t.requires_grad)

    step()
    step()
    work.args = tree_map_only(torch.Tensor, moved, work.args)
    return [t.detach().clone() for t in step() + tensors(work.args)]


def excess_error(
    work: Workload, got: list[torch.Tensor], eager: list[torch.Tensor], exact: list[torch.Tensor]
) -> float:
    """The worst tensor's error as a share of what is allowed: above 1 is a wrong result."""
    if [(t.shape, t.dtype) for t in got] != [(t.shape, t.dtype) for t in eager]:
        return float("inf")
    shares = []
    for ours, theirs, truth in zip(got, eager, exact, strict=True):
        slack = max(work.slack, 4e-3 if ours.dtype == torch.bfloat16 else 0)
        ours, theirs, truth = ours.double(), theirs.double(), truth.double()
        if work.random:
            error, allowed = (ours.norm() - truth.norm()).abs(), 0.25 * truth.norm()
        else:
            error = (ours - truth).norm()
            allowed = 3 * (theirs - truth).norm() + slack * truth.norm()
        shares.append(error / allowed.clamp(min=1e-300))
    return torch.stack(shares).nan_to_num(nan=float("inf")).max().item()


def measure(
    make: Callable[[Bench], Workload],
    backends: list[str],
    bench: Bench,
    options: argparse.Namespace,
) -> dict[str, Any]:
    """One row. `none` is eager PyTorch; `aot_eager` gives the front end's share of a first call."""
    torch.compiler.reset()
    work = prepared(make, Bench(bench.device, wide=True), None)
    step = make_step(work, "none", bench)
    step()
    exact = later_state(work, step)
    steps, first_call, error = {}, {}, {}
    for backend in ("none", "aot_eager", *backends):
        work = prepared(make, bench, options.dynamic)
        step = make_step(work, backend, bench, bool(options.dynamic))
        began = time.perf_counter()
        floor = floor_bytes(work, step())
        first_call[backend] = time.perf_counter() - began
        if backend == "aot_eager":
            continue
        steps[backend], state = step, later_state(work, step)
        if backend == "none":
            eager = state
        error[backend] = excess_error(work, state, eager, exact)
    seconds = interleaved(steps, bench.device, options.wall)
    return {"seconds": seconds, "first_call": first_call, "error": error, "floor_bytes": floor}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", help="a file that defines SUITE")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--backends", default="inductor,spotweld")
    parser.add_argument("--only", help="comma-separated row names")
    parser.add_argument("--wall", action="store_true", help="count the host's time too")
    parser.add_argument(
        "--dynamic", nargs="?", const="outer", choices=("outer", "all"),
        help="symbolic sizes: all but the innermost, which a model's weights would fix; or all",
    )  # fmt: skip
    parser.add_argument("--freeze", action="store_true", help="take weights as constants")
    parser.add_argument("--json", type=Path, help="write every figure here")
    options = parser.parse_args()

    scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "SPOTWELD_CACHE_DIR"):
        os.environ[variable] = f"{scratch.name}/{variable}"
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC and the driver keep a cache of their own
    if options.freeze:
        os.environ["SPOTWELD_REWRITE_FREEZE"] = "1"
        importlib.import_module("torch._inductor.config").freezing = True
    # As a module, since Dynamo imports the one that a mask function comes from.
    path = Path(options.suite).resolve()
    sys.path.insert(0, str(path.parent))
    suite = importlib.import_module(path.stem).SUITE
    backends, bench = options.backends.split(","), Bench(options.device)
    bandwidth = copy_bandwidth(bench.device)
    for backend in ("aot_eager", *backends):  # one-time start-up stays out of the rows
        make_step(Workload(lambda x: x.sin().sum(), (bench.randn(512),)), backend, bench)()

    print(f"torch {torch.__version__}, copy bandwidth {bandwidth / 1e9:.0f} GB/s; times in us")
    rows, wrong = {}, []
    for name in options.only.split(",") if options.only else suite:
        row = rows[name] = measure(suite[name], backends, bench, options)
        row["floor"] = row["floor_bytes"] / bandwidth
        line = f"{name:28}" + ("" if options.wall else f" floor {row['floor'] * 1e6:7.1f}")
        line += (
            f" eager {row['seconds']['none'] * 1e6:8.1f} ({row['first_call']['aot_eager']:.1f} s)"
        )
        for backend in backends:
            line += f" | {backend} {row['seconds'][backend] * 1e6:8.1f}"
            line += f" ({row['first_call'][backend]:.1f} s)"
            if not row["error"][backend] <= 1:
                line += f" WRONG ({row['error'][backend]:.1f}x the allowed error)"
                wrong.append(name)
        print(line, flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))

    def geomean(ratio: Callable[[dict], float]) -> float:
        return statistics.geometric_mean(ratio(row) for row in rows.values())

    def compiling(backend: str) -> float:
        return sum(r["first_call"][backend] for r in rows.values())

    for backend in backends:
        speeds = [r["seconds"][backends[0]] / r["seconds"][backend] for r in rows.values()]
        summary = f"{backend}: {statistics.geometric_mean(speeds):.2f}x {backends[0]}"
        summary += f" (worst row {min(speeds):.2f}x),"
        gain = geomean(lambda r, b=backend: r["seconds"]["none"] / r["seconds"][b])
        summary += f" {gain:.2f}x eager,"
        if not options.wall:
            share = geomean(lambda r, b=backend: r["floor"] / r["seconds"][b])
            summary += f" {share:.1%} of the floor's speed,"
        summary += f" first calls {compiling(backend):.1f} s"
        print(f"{summary} (front end {compiling('aot_eager'):.1f} s)")
    if wrong:
        print("wrong results:", ", ".join(wrong))
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
