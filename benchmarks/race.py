"""Measures suites in minutes: rows compile side by side, and each is timed with the others paused.

    python race.py field.py --device cuda --out results/
    python race.py fusions.py fusions.py:outer fusions.py:all models.py --device cuda --out results/

A suite's suffix is measure.py's `--dynamic`. Each suite gives one JSON file. First-call seconds
leave the pauses out but share the processors, so take those from measure.py. Linux only.
"""

import argparse
import contextlib
import fcntl
import gc
import importlib.util
import json
import multiprocessing
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import measure
import torch
from workload import Bench

KINDS = {  # by kernel name, first match; the rest is generated code
    "attention": r"flash|fmha|sdpa|flex_attention|cudnn::fusion",
    "convolution": r"cudnn|fprop|dgrad|wgrad|conv2d|convolve|conv_depthwise",
    "matmul": r"nvjet|cutlass|cublas|xmma|gemm|gemv|splitK",
    "aten": r"at::|at_cuda|Memcpy|Memset",
}


class Turns:
    """Lets one worker have the machine. Each leads a process group, with its compilers in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        os.setpgid(0, 0)
        (folder / f"{os.getpid()}.worker").touch()

    def clock(self) -> float:
        return time.perf_counter() - sum(map(float, (self.folder / "pauses").read_text().split()))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with open(self.folder / "pauses", "a") as pauses:
            fcntl.flock(pauses, fcntl.LOCK_EX)
            began = time.perf_counter()
            signal_workers(self.folder, signal.SIGSTOP)
            try:
                time.sleep(0.2)  # their queued kernels drain
                yield
            finally:
                release_memory()
                print(time.perf_counter() - began, file=pauses, flush=True)
                signal_workers(self.folder, signal.SIGCONT)


def signal_workers(folder: Path, number: int) -> None:
    for worker in folder.glob("*.worker"):
        if int(worker.stem) != os.getpid():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(worker.stem), number)


def load(path: str) -> Any:
    """As a real module, since Dynamo imports the one that a traced function comes from."""
    name = re.sub(r"\W", "_", path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return vars(sys.modules[name])


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def profiled(step: measure.Step) -> dict[str, Any]:
    """A call's peak memory and device time. Kernels overlap, so their sum can be too long."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels, kinds = Counter[str](), Counter[str]()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            ours = re.match(r"spotweld|triton_(poi|red|per)", event.name)
            kind = next(
                (k for k, names in KINDS.items() if not ours and re.search(names, event.name)),
                "generated",
            )
            kernels[event.name[:100]] += round(event.device_time)
            kinds[kind] += round(event.device_time)
    return {
        "peak": torch.cuda.max_memory_allocated() - before,
        "kinds": kinds,
        "kernels": kernels.most_common(14),
    }


def measure_row(
    make: Any, dynamic: str | None, options: argparse.Namespace, turns: Turns, wall: bool
) -> dict[str, Any]:
    torch.compiler.reset()
    torch.use_deterministic_algorithms(options.deterministic, warn_only=True)
    bench = Bench(options.device)
    row: dict[str, Any] = {"first_call": {}, "error": {}, "failed": {}, "profile": {}}
    work = measure.prepared(make, bench, dynamic)
    work.may_fall_back = True
    steps = {"none": measure.make_step(work, "none", bench)}
    for backend in options.backends.split(","):
        mode = ":reduce-overhead" if work.graphs and ":" not in backend else ""
        step, began = measure.make_step(work, backend + mode, bench, bool(dynamic)), turns.clock()
        try:
            row["floor_bytes"] = measure.floor_bytes(work, step())
            row["first_call"][backend] = turns.clock() - began
            steps[backend] = step
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            row["failed"][backend] = f"{type(error).__name__}: {error}"[:1500]
        release_memory()

    def results(step: measure.Step, of: Any) -> list[torch.Tensor]:
        """From the same arguments each time, since some rows overwrite theirs."""
        with torch.no_grad():
            for arg, value in zip(measure.tensors(of.args), values, strict=True):
                arg.copy_(value)
        return [t.detach().clone() for t in step() + measure.tensors(of.args)]

    with turns.alone():
        row["seconds"] = measure.interleaved(steps, bench.device, wall)
        if options.profile:
            row["profile"] = {
                backend: profiled(step) for backend, step in steps.items() if backend != "none"
            }
        values = [t.detach().roll(1, -1) for t in measure.tensors(work.args)]
        try:
            wide = measure.prepared(make, Bench(bench.device, wide=True), None)
            exact, eager = (
                results(measure.make_step(wide, "none", bench), wide),
                results(steps["none"], work),
            )
            for backend, step in steps.items():
                row["error"][backend] = measure.excess_error(
                    work, results(step, work), eager, exact
                )
        except RuntimeError as error:
            row["unchecked"] = str(error)[:300]
        wide = exact = eager = None
    return row


def work_through(rows: list[tuple[str, str]], options: argparse.Namespace, folder: Path) -> None:
    turns = Turns(folder)
    for number, (suite, name) in enumerate(rows):
        try:
            (folder / f"{number}.taken").touch(exist_ok=False)
        except FileExistsError:
            continue
        path, _, dynamic = suite.partition(":")
        module = load(path)
        for _ in range(3):  # other rows may hold the memory for a while
            try:
                row = measure_row(
                    module["SUITE"][name],
                    dynamic or None,
                    options,
                    turns,
                    module.get("WALL", False),
                )
                break
            except Exception as error:
                row = {"broken": f"{type(error).__name__}: {error}"[:1500]}
                if not isinstance(error, torch.OutOfMemoryError):
                    break
            torch.compiler.reset()
            release_memory()
            time.sleep(10)
        (folder / f"{number}.json").write_text(json.dumps(row))
        if "CUDA error" in str(row):
            return  # the context is lost, so another worker takes over
        torch.compiler.reset()
        release_memory()


def report(suite: str, rows: dict[str, Any], backends: list[str]) -> None:
    print(f"{suite}: times in us, (first call in s)")
    for name, row in rows.items():
        line = f"  {name:28}" + (
            row["broken"][:150] if "broken" in row else f"eager {row['seconds']['none'] * 1e6:9.0f}"
        )
        for backend in backends if "broken" not in row else ():
            if backend in row["failed"]:
                line += f" | {backend} FAILED {row['failed'][backend][:100]!r}"
                continue
            line += f" | {backend} {row['seconds'][backend] * 1e6:9.0f}"
            line += f" ({row['first_call'][backend]:.0f})"
            error = row["error"].get(backend)
            line += " UNCHECKED" if error is None else "" if error <= 1 else f" WRONG {error:.1f}x"
        print(line)
    timed = [row["seconds"] for row in rows.values() if "broken" not in row and not row["failed"]]
    for backend in backends[1:] if timed else ():
        speeds = [seconds[backends[0]] / seconds[backend] for seconds in timed]
        print(f"  {backend}: {statistics.geometric_mean(speeds):.2f}x {backends[0]}", end=" ")
        print(f"on {len(speeds)} of {len(rows)} rows, worst {min(speeds):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="+", help="FILE, FILE:outer or FILE:all")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--backends", default="inductor,spotweld")
    parser.add_argument("--only", help="comma-separated row names")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=540, help="report what is done by then")
    parser.add_argument(
        "--profile", action="store_true", help="add peak memory and time by kernel (CUDA)"
    )
    parser.add_argument("--deterministic", action="store_true", help="in torch's mode of that name")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    deadline = time.monotonic() + options.seconds
    rows = [
        (suite, name)
        for suite in options.suites
        for name in load(suite.partition(":")[0])["SUITE"]
        if not options.only or name in options.only.split(",")
    ]
    bandwidth = measure.copy_bandwidth(options.device)
    release_memory()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        (folder / "pauses").touch()
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "SPOTWELD_CACHE_DIR"):
            os.environ.setdefault(variable, f"{scratch}/{variable}")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        workers: list[Any] = []
        while time.monotonic() < deadline and len(list(folder.glob("*.json"))) < len(rows):
            for worker in [w for w in workers if not w.is_alive()]:
                workers.remove(worker)
                (folder / f"{worker.pid}.worker").unlink(missing_ok=True)
                if worker.exitcode:
                    signal_workers(folder, signal.SIGCONT)  # it may have died in its turn
            if len(workers) < options.jobs and len(list(folder.glob("*.taken"))) < len(rows):
                workers.append(
                    multiprocessing.get_context("spawn").Process(
                        target=work_through, args=(rows, options, folder)
                    )
                )
                workers[-1].start()
            elif not workers:
                break
            time.sleep(0.2)
        signal_workers(folder, signal.SIGKILL)
        suites: dict[str, dict[str, Any]] = {suite: {} for suite in options.suites}
        for number, (suite, name) in enumerate(rows):
            done = folder / f"{number}.json"
            row = suites[suite][name] = (
                json.loads(done.read_text()) if done.exists() else {"broken": "no result"}
            )
            row["floor"] = row.get("floor_bytes", 0) / bandwidth
    options.out.mkdir(parents=True, exist_ok=True)
    for suite, measured in suites.items():
        name = re.sub(r"\W+", "-", "/".join(suite.split("/")[-2:]).replace(".py", ""))
        (options.out / f"{name}.json").write_text(json.dumps(measured, indent=1))
        report(suite, measured, options.backends.split(","))


if __name__ == "__main__":
    main()
