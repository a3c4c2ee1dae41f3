"""Compares spotweld with eager on PyTorch's operators, on random programs, or on real models.

    python tests/helpers/sweep.py operators --jobs 8
    python tests/helpers/sweep.py programs --platform shim --count 2000
    python tests/helpers/sweep.py rewrites --count 500
    python tests/helpers/sweep.py attention --platform shim --count 500
    python tests/helpers/sweep.py gemms --platform shim --count 500
    python tests/helpers/sweep.py exports --count 500
    python tests/helpers/sweep.py models --only llama

Each case's result is appended to a log, and a second run continues where the first one stopped.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import haste

_SECONDS_PER_CASE = 300
_CASES_PER_PROCESS = 400  # loaded kernels are never unloaded
_AGAIN = 3  # the exit status of a worker that wants a successor
_DIED = ["the process died or hung"]


def read_log(path):
    """The last record of each case. A line that a kill cut short is skipped."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = (json.loads(line) for line in lines if line.endswith("}"))
    return {record["case"]: record for record in records}


def _append(path, record):
    with path.open("a") as log:
        log.write(json.dumps(record) + "\n")


def _cases_and_check(settings, platform):
    if settings.suite == "operators":
        from sweeps import operators

        def check(case):
            return operators.check(case, platform, settings.samples, settings.seed)

        return operators.cases(platform.device.type)[: settings.count], check
    if settings.suite == "models":
        from sweeps import models

        return models.cases()[: settings.count], lambda c: models.check(c, platform)
    from sweeps import attention, exports, fuzz, gemms, rewrites

    seeds = range(settings.seed, settings.seed + (settings.count or 20_000))
    suites = {"programs": fuzz, "rewrites": rewrites, "attention": attention, "exports": exports}
    suite = (suites | {"gemms": gemms})[settings.suite]
    return list(map(str, seeds)), lambda case: suite.check(int(case), platform)


def _work(settings, job, deadline):
    import torch
    from support import PLATFORMS

    warnings.simplefilter("ignore")
    torch.set_num_threads(settings.threads)
    torch.backends.cudnn.allow_tf32 = False  # or eager itself is right to three digits only
    platform = PLATFORMS[settings.platform]()
    cases, check = _cases_and_check(settings, platform)
    haste.hurry()
    shard, shards = map(int, settings.shard.split("/"))
    cases = [case for case in cases if re.search(settings.only, case)]
    logged = read_log(settings.log)
    done = {case for case, record in logged.items() if record["run"] == settings.run}
    done |= {case for case, record in logged.items() if not record["failures"]}
    cases = [case for case in cases[shard::shards][job :: settings.jobs] if case not in done]
    for number, case in enumerate(cases):
        if time.time() > deadline:
            return
        if number == _CASES_PER_PROCESS:
            sys.exit(_AGAIN)
        head, start = {"case": case, "run": settings.run, "torch": torch.__version__}, time.time()
        _append(settings.log, head | {"failures": _DIED})
        faulthandler.dump_traceback_later(_SECONDS_PER_CASE, exit=True)
        record, is_lost = check(case), False
        if platform.name == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as fault:  # it fails `aot_eager` too, which excuses nothing
                is_lost, cause = True, str(fault).splitlines()[0]
                record = record if record.get("eager_faults") else {"failures": [cause]}
        _append(settings.log, head | record | {"seconds": round(time.time() - start, 2)})
        for failure in record["failures"]:
            print(f"{case}: {failure}", flush=True)
        if is_lost:
            sys.exit(_AGAIN)


def _supervise(settings, job, deadline):
    """Starts a worker anew for as long as each one gets further before it dies."""
    while True:
        before = settings.log.stat().st_size
        worker = multiprocessing.get_context("spawn").Process(
            target=_work, args=(settings, job, deadline)
        )
        worker.start()
        worker.join()
        if not worker.exitcode or settings.log.stat().st_size == before:
            return worker.exitcode


def _summarize(records):
    totals = Counter()
    for record in records.values():
        totals.update({key: record.get(key, 0) for key in ("agree", "random")})
        totals.update({key: len(record.get(key, ())) for key in ("excluded", "failures")})
        if record["failures"] == _DIED:
            print(f"{record['case']}: {_DIED[0]}")
    print(f"{len(records)} cases:", ", ".join(f"{count} {key}" for key, count in totals.items()))
    return totals["failures"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "suite",
        choices=["operators", "programs", "rewrites", "attention", "gemms", "exports", "models"],
    )
    add("--platform", choices=["cpu", "shim", "cuda"], default="cpu")
    add("--log", type=Path, help="default: build/SUITE-PLATFORM.jsonl")
    add("--jobs", type=int, default=1, help="processes")
    add("--threads", type=int, default=2, help="of each process")
    add("--shard", default="0/1", help="I/N takes every Nth case, from the Ith")
    add("--only", default="", help="a regular expression for the names of cases")
    add("--count", type=int, help="cases; by default all, or 20,000 programs")
    add("--samples", type=int, help="at most so many of an operator's samples in each variant")
    add("--seed", type=int, default=0, help="the first program, or the choice of samples")
    add("--seconds", type=float, default=float("inf"), help="start no case after this long")
    add("--page", type=Path, help="write the table of operators here")
    settings = parser.parse_args()
    settings.log = settings.log or Path("build", f"{settings.suite}-{settings.platform}.jsonl")
    settings.log.parent.mkdir(parents=True, exist_ok=True)
    settings.log.touch()
    settings.run, deadline = os.urandom(4).hex(), time.time() + settings.seconds
    with ThreadPoolExecutor(settings.jobs) as pool:
        ends = list(pool.map(lambda job: _supervise(settings, job, deadline), range(settings.jobs)))
    if settings.page:
        from sweeps.page import page

        settings.page.write_text(page(read_log(settings.log), settings.samples))
    return int(bool(_summarize(read_log(settings.log)) or any(ends)))


if __name__ == "__main__":
    sys.exit(main())
