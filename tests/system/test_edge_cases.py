"""The programs in cases/edge_cases.py, on every platform."""

import subprocess
import sys

import pytest
from cases import edge_cases, run_cases


@pytest.mark.parametrize("name", edge_cases.CASES)
def test_edge_case(platform, name):
    case = edge_cases.CASES[name]
    if name == "integer_division_by_zero" and platform.name == "shim":
        pytest.skip("only the CPU target reports a division by zero")
    if name == "out_of_range_read_raises" and platform.name == "cuda":
        # A failed assert spoils the GPU's context for the whole process.
        arguments = ["--backend", "spotweld", "--device", "cuda", "--only", name]
        command = [sys.executable, run_cases.__file__, edge_cases.__file__, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert "1 passed, 0 failed" in done.stdout, done.stdout + done.stderr
    else:
        assert run_cases.check(case, platform.backend, platform.device) == []
