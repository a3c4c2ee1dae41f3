"""Ranks the generated kernels of many architectures by the time that they lose against a floor.

    python survey.py --device cuda --out results/
    python survey.py --only llama,swin,unet --out results/

It writes survey.json and survey.png. Models that fail, or whose library is missing, are listed.
Tracing takes most of the time, so after a change to a scheduler, `--retime` reuses the last traces.
"""

import argparse
import json
import math
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import floors
import torch
from architectures import ARCHITECTURES
from harvest import Harvest, faked, harvest
from inductor_peak import inductor_peak
from workload import Bench

from spotweld.autotune.kernels import title_of
from spotweld.driver.diagnostics.describing import operations_of, traffic_of
from spotweld.ir.plan import Launch
from spotweld.options import Options
from spotweld.runtime.stored_plans import load_plan

MODES = ("inference", "training")
_HARVEST_SHARE = 0.6  # of the time that is allowed
_SPAWN = multiprocessing.get_context("spawn")


def reason(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:600]


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The result, or as a string why there is none."""
    try:
        return function(*args)
    except Exception as error:
        return reason(error)


def in_processes(tasks: Sequence[tuple[Any, ...]], jobs: int, deadline: float) -> list[Any]:
    """What `attempt` gives for each task."""
    with _SPAWN.Pool(min(jobs, len(tasks)) or 1) as pool:
        pending = [pool.apply_async(attempt, task) for task in tasks]
        for result in pending:
            result.wait(max(deadline - time.time(), 0))
        if all(result.ready() for result in pending):
            pool.close()
            pool.join()
        return [result.get() if result.ready() else "out of time" for result in pending]


def harvest_case(case: str, device: torch.device) -> Harvest:
    (name, mode), began = case.split(":"), time.time()
    found = harvest(ARCHITECTURES[name], mode == "training", Bench(device))
    print(f"{case}: {len(found.launches)} kernels in {time.time() - began:.0f} s", flush=True)
    return found


def inductor_case(case: str, device: torch.device) -> int:
    name, mode = case.split(":")
    step, _, fakes = faked(ARCHITECTURES[name], mode == "training", Bench(device))
    return inductor_peak(step, fakes)


def time_share(
    stored: dict[str, bytes], builders: int, all_built: Any, turn: Any, deadline: float
) -> dict[str, float | str]:
    """Builds some launches, and times them in its turn, once no process builds any more."""
    options = Options().updated(
        {"build.jobs": builders, "cache.dir": os.environ["SPOTWELD_CACHE_DIR"]}
    )
    launches = {key: load_plan(plan).steps[0] for key, plan in stored.items()}
    variants = {key: attempt(floors.start_building, x, options) for key, x in launches.items()}
    loaded = {key: x if isinstance(x, str) else attempt(x.load) for key, x in variants.items()}
    all_built.wait()
    with turn:
        found = {key: x for key, x in loaded.items() if isinstance(x, str)}
        for key in (key for key in loaded if key not in found and time.time() < deadline):
            grids = len(variants[key].sources)
            found[key] = attempt(floors.seconds_of, launches[key], loaded[key], grids)
        torch.cuda.empty_cache()
    return found


def time_all(stored: dict[str, bytes], jobs: int, deadline: float) -> dict[str, float | str]:
    shares = [dict(list(stored.items())[at::jobs]) for at in range(min(jobs, len(stored)))]
    builders = max(len(os.sched_getaffinity(0)) // jobs, 1)
    with _SPAWN.Manager() as manager:
        shared = builders, manager.Barrier(len(shares) or 1), manager.Lock(), deadline
        results = in_processes([(time_share, x, *shared) for x in shares], jobs, deadline + 10)
    return {
        key: result if isinstance(result, str) else result.get(key, "out of time")
        for share, result in zip(shares, results, strict=True)
        for key in share
    }


def kernel_row(launch: Launch, seconds: float, rates: floors.Rates) -> dict[str, Any]:
    kernels, size = [part.kernel for part in launch.parts], traffic_of(launch)
    operations = sum(map(floors.operations_of, kernels))
    bounds = {"bytes": size / rates.bytes, "arithmetic": operations / rates.operations}
    largest = max(kernels, key=lambda kernel: sum(map(kernel.footprint, kernel.accesses)))
    parts = largest.batch, largest.rows, largest.columns
    return {
        "ops": title_of(largest).replace("aten.", ""),
        "schedule": largest.schedule,
        "domain": [[axis.extent.hint for axis in axes] for axes in parts],
        "packed": len(kernels),
        "lines": list(dict.fromkeys(op.line for op in operations_of(launch) if op.line))[:4],
        "bytes": size,
        "operations": operations,
        "bound": max(bounds, key=bounds.__getitem__),
        "seconds": seconds,
        "floor": min(max(bounds.values()), seconds),  # no kernel makes up for another
    }


def model_row(found: Harvest, kernels: dict[str, Any], rates: floors.Rates) -> dict[str, Any]:
    def total(column: str) -> float:
        return sum(n * kernels[key][column] for key, n in found.counts.items() if key in kernels)

    return {
        "graphs": found.graphs,
        "peak_bytes": found.peak_bytes,
        "seconds": total("seconds"),
        "floor": total("floor"),
        "library_floor": sum(
            count * max(size / rates.bytes, flops / rates.gemm_flops)
            for count, size, flops in found.calls
        ),
        "attention_launches": found.attention_launches,
    }


def survey(cases: list[str], options: argparse.Namespace) -> dict[str, Any]:
    began = time.time()
    rates = floors.Rates.measured(Bench(options.device))
    saved = options.out / "harvest.pickle"
    if not options.retime:
        tasks = [(harvest_case, case, options.device) for case in cases]
        results = in_processes(tasks, options.jobs, began + _HARVEST_SHARE * options.seconds)
        saved.write_bytes(pickle.dumps(dict(zip(cases, results, strict=True))))
    traced = {case: x for case, x in pickle.loads(saved.read_bytes()).items() if case in cases}
    failed = {case: x for case, x in traced.items() if isinstance(x, str)}
    harvests = {case: x for case, x in traced.items() if case not in failed}
    stored = {key: plan for x in harvests.values() for key, plan in x.launches.items()}
    # Some models build their masks on the host, whose kernels these floors do not bound.
    devices = {key: torch.device(load_plan(x).steps[0].device) for key, x in stored.items()}
    stored = {key: x for key, x in stored.items() if devices[key].type == options.device.type}
    print(
        f"{len(stored)} kernels in {len(harvests)} cases after {time.time() - began:.0f} s",
        flush=True,
    )

    kernels = {}
    timed = {} if options.plan_only else time_all(stored, options.jobs, began + options.seconds)
    for key, seconds in timed.items():
        if isinstance(seconds, str):
            failed[f"kernel {key}"] = seconds
        else:
            kernels[key] = kernel_row(load_plan(stored[key]).steps[0], seconds, rates)
    models = {case: model_row(found, kernels, rates) for case, found in harvests.items()}
    if options.inductor:
        tasks = [(inductor_case, case, options.device) for case in models]
        peaks = in_processes(tasks, options.jobs, time.time() + options.seconds)
        for case, peak in zip(models, peaks, strict=True):
            if isinstance(peak, str):
                failed[f"Inductor on {case}"] = peak
            else:
                models[case]["inductor_peak_bytes"] = peak
    for key, row in kernels.items():
        row["counts"] = {case: x.counts[key] for case, x in harvests.items() if key in x.counts}
        row["lost"] = (row["seconds"] - row["floor"]) * sum(row["counts"].values())
        row["share_of_model"], row["model"] = max(
            (n * row["seconds"] / (models[case]["seconds"] + models[case]["library_floor"]), case)
            for case, n in row["counts"].items()
        )
    ranked = dict(sorted(kernels.items(), key=lambda item: -item[1]["lost"]))
    return {"rates": asdict(rates), "models": models, "kernels": ranked, "failed": failed}


def report(found: dict[str, Any], rows: int) -> None:
    def speed(*of: dict[str, Any]) -> str:
        seconds = sum(row["seconds"] for row in of)
        return f"{sum(row['floor'] for row in of) / seconds:5.0%}" if seconds else "    -"

    print(f"{'model':36} graphs  peak MiB  kernels ms  of floor")
    for case, row in found["models"].items():
        figures = f"{row['graphs']:6} {row['peak_bytes'] / 2**20:9.1f} {row['seconds'] * 1e3:11.2f}"
        print(f"{case:36} {figures}     {speed(row)}")
    print("\nlost ms   each us  of floor  largest share of a model")
    for row in list(found["kernels"].values())[:rows]:
        line = f"{row['lost'] * 1e3:7.2f} {row['seconds'] * 1e6:9.0f}     {speed(row)}"
        line += (
            f"  {row['share_of_model']:5.1%} of {row['model']}: {row['schedule']} {row['domain']}"
        )
        print(f"{line}, bound by {row['bound']}, {row['ops'][:100]}")
    cliffs = sum(
        row["share_of_model"] > 0.02 and row["floor"] < 0.4 * row["seconds"]
        for row in found["kernels"].values()
    )
    print("\nShare of the floor's speed, weighted by time:", speed(*found["models"].values()))
    print(f"Kernels under 40% of it that take over 2% of a model: {cliffs}")
    for case, row in found["models"].items():
        if (more := row["peak_bytes"] - row.get("inductor_peak_bytes", math.inf)) > 16 << 20:
            print(f"{case} peaks {more / 2**20:.0f} MiB above Inductor")
    for name, why in found["failed"].items():
        print(f"FAILED {name}: {why.splitlines()[0][:160]}")


def plot(found: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt  # the figures are saved by now, even if it is missing

    figure, panel = plt.subplots(figsize=(10, 6), layout="constrained")
    rows = list(found["kernels"].values())

    def place(row: dict[str, Any]) -> tuple[float, float]:
        return 100 * row["share_of_model"], 100 * row["floor"] / row["seconds"]

    for bound, colour in (("bytes", "#1f6fc5"), ("arithmetic", "#d9822b")):
        points = [place(row) for row in rows if row["bound"] == bound]
        xs, ys = [x for x, _ in points], [y for _, y in points]
        panel.scatter(xs, ys, 14, colour, alpha=0.6, linewidths=0, label=f"Bound by {bound}")
    for rank, row in enumerate(rows[:10], 1):
        panel.annotate(str(rank), place(row), (3, 3), textcoords="offset points")
    panel.fill_between([2, 100], 0, 40, color="black", alpha=0.07, linewidth=0)
    panel.set(xscale="log", xlim=(0.01, 100), ylim=(0, 104))
    panel.set(xlabel="Largest share of a model's time, %", ylabel="Share of the floor's speed, %")
    panel.set_title("Generated kernels, with the ten that lose the most time")
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--only", help="comma-separated architectures, each NAME or NAME:MODE")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=540, help="report what is done by then")
    parser.add_argument("--rows", type=int, default=30, help="how many kernels to print")
    parser.add_argument("--plan-only", action="store_true", help="give peak memory, and no times")
    parser.add_argument("--inductor", action="store_true", help="compare peaks with Inductor's")
    parser.add_argument("--retime", action="store_true", help="time the last run's kernels anew")
    parser.add_argument("--again", action="store_true", help="report and plot the last results")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    cases = [f"{name}:{mode}" for mode in MODES[::-1] for name in ARCHITECTURES]  # long ones first
    if options.only:
        wanted = set(options.only.split(","))
        if unknown := wanted.difference(ARCHITECTURES, cases):
            parser.error(f"there is no {', '.join(unknown)} among {', '.join(ARCHITECTURES)}")
        cases = [case for case in cases if wanted & {case, case.partition(":")[0]}]
    path = options.out / "survey.json"
    if not options.again:
        options.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            os.environ.setdefault("SPOTWELD_CACHE_DIR", scratch)
            path.write_text(json.dumps(survey(cases, options), indent=1))
    found = json.loads(path.read_text())
    report(found, options.rows)
    if found["kernels"]:
        plot(found, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
