"""The survey in benchmarks/: how it counts kernels, plans memory and makes up data."""

import floors
import pytest
import survey
import torch
from architectures import Architecture
from harvest import harvest
from torch import nn
from workload import Bench

from spotweld.options import Options
from spotweld.runtime.stored_plans import load_plan

ROWS, WIDTH = 512, 64


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, WIDTH)
        stages = ((nn.Tanh, 5, WIDTH), (nn.Sigmoid, 7, WIDTH))
        self.stages = nn.ModuleList(
            nn.Sequential(*(nn.Sequential(nn.Linear(n, n, False), kind()) for _ in range(depth)))
            for kind, depth, n in stages
        )

    def forward(self, ids):
        x = self.table(ids - 5)  # made-up indices will be out of range
        for stage in self.stages:
            x = stage(x)
        return x


def harvested(is_training):
    model = Architecture(Stack, lambda b, _: {"ids": b.randint(10, ROWS)})
    found = harvest(model, is_training, Bench(torch.device("cpu")))
    return found, {key: load_plan(plan).steps[0] for key, plan in found.launches.items()}


def count_of(op, found, launches):
    return sum(
        found.counts[key]
        for key, launch in launches.items()
        if any(op in origin.op for origin in launch.parts[0].kernel.origins)
    )


def test_kernels_count_as_often_as_the_full_depth_runs_them():
    found, launches = harvested(is_training=True)
    assert found.graphs == 2
    counts = [count_of(f"{op}_backward", found, launches) for op in ("tanh", "sigmoid")]
    assert counts == pytest.approx([5, 7], abs=0.1)  # one shares its launch with another kernel
    assert sum(count for count, *_ in found.calls) == 3 * 12


def test_a_kernel_is_timed_against_its_floor():
    found, launches = harvested(is_training=False)
    size = 4 * ROWS * WIDTH
    assert found.peak_bytes == 2 * size
    rates, rows = floors.Rates(bytes=1e9, operations=1e9, gemm_flops=1e9), []
    for launch in list(launches.values())[:2]:
        function = floors.start_building(launch, Options()).load()
        assert floors.seconds_of(launch, function, 1) > 0
        rows.append(survey.kernel_row(launch, 1.0, rates))
    assert [row["bound"] for row in rows] == ["bytes", "arithmetic"]
    assert rows[0]["bytes"] == size + 8 * ROWS + 4 * 10 * WIDTH
    assert rows[1]["floor"] == pytest.approx(10 * ROWS * WIDTH / 1e9)


def test_a_missing_library_is_a_reason():
    assert "No module named 'absent'" in survey.attempt(__import__, "absent")
