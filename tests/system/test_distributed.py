"""Real ranks under torchrun, over loopback. ranks.py has what they do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="no distributed")


def torchrun(count, folder, *flags):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(count)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    with subprocess.Popen(
        [*command, ranks.__file__, folder, *flags],
        env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    ) as job:  # fmt: skip
        try:
            log, _ = job.communicate(timeout=600)  # half of the ranks' own patience
        finally:
            job.terminate()  # which, unlike a kill, lets torchrun end its ranks
    return job.returncode, log


def problems(folder, count, names, log):
    reports = [Path(folder, f"{name}.{rank}") for name in names for rank in range(count)]
    return "".join(r.read_text() if r.exists() else f"{r.name} never ran:\n{log}" for r in reports)


def test_two_gloo_ranks_match_one_process_and_a_failed_build_ends_the_job(tmp_path):
    """One job for all of it, since starting ranks takes longer than any scenario."""
    status, log = torchrun(2, tmp_path, "--then-fail")
    found = problems(tmp_path, 2, ranks.SCENARIOS, log)
    assert not found, found
    assert status != 0 and "BuildError" in log and "/bin/false" in log, log


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flags", [(), ("--mode", "reduce-overhead")], ids=["plain", "graphs"])
def test_nccl(tmp_path, flags):
    count = min(torch.cuda.device_count(), 2)
    status, log = torchrun(count, tmp_path, "--device", "cuda", *flags)
    found = problems(tmp_path, count, ranks.SCENARIOS, log)
    assert not found, found
    assert status == 0, log
