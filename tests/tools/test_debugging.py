"""`debug.*`, and profiling."""

import re
import subprocess
import sys

import pytest
import torch

import spotweld


@pytest.fixture(autouse=True)
def gemms_stay_calls():
    with spotweld.override({"fusion.matmul": False}):
        yield


def fn(x):
    y = (x + 1) @ x.T
    return y.log()


@pytest.mark.option("debug.nan")
def test_the_first_nan_is_named(platform):
    x = platform.tensor([[-0.5] * 9, [0.0] * 9])
    assert platform.compile(fn)(x).isnan().any()
    checked = platform.compile(fn, options={"debug.nan": True})
    message = r"2 of 4 values from spotweld_log, in fn \(.*test_debugging\.py:\d+\) are NaN; its in"
    with pytest.raises(spotweld.CheckError, match=message):
        checked(x)
    with pytest.raises(spotweld.CheckError, match="an input of the graph has some too"):
        checked(x * torch.nan)
    assert checked(x * 0).isinf().all()
    with pytest.raises(spotweld.CheckError, match="NaN or infinite"):
        platform.compile(fn, options={"debug.nan": "inf"})(x * 0)


@pytest.mark.option("debug.checks")
def test_checks_stop_a_kernel_from_reading_what_is_not_there(cpu):
    compiled, x = cpu.compile(lambda x: x + 1, options={"debug.checks": True}), cpu.randn(8)
    assert torch.equal(compiled(x), x + 1)
    x.untyped_storage().resize_(8)
    with pytest.raises(spotweld.CheckError, match="reads 32 bytes of a storage of 8"):
        compiled(x)


@pytest.mark.option("debug.sync")
def test_sync_names_the_step_that_fails(cpu):
    compiled = cpu.compile(lambda x, at: x[at], options={"debug.sync": True})
    with pytest.raises(IndexError, match="raised by spotweld_index"):
        compiled(cpu.randn(8), cpu.tensor([1, 8]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sync_names_the_kernel_that_stops_a_gpu():
    program = """import torch, spotweld
fn = spotweld.compile(lambda x, at: x[at], options={"debug.sync": True})
fn(torch.ones(8).cuda(), torch.tensor([1, 8]).cuda())"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "the GPU failed in spotweld_index" in done.stderr


@pytest.mark.parametrize("level", ["off", "marks"])
@pytest.mark.option("trace.profile")
def test_the_profiler_sees_cpu_kernels_and_with_marks_each_step(platform, level):
    compiled, x = platform.compile(fn, options={"trace.profile": level}), platform.randn(2, 9)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x)
    names = [event.name for event in profile.events()]
    assert names.count("spotweld_log") == (level == "marks" or x.is_cpu)
    assert ("aten.mm.default" in names) == (level == "marks")


def test_each_call_can_print_its_kernels_speeds(platform, capsys):
    platform.compile(fn, options={"trace.profile": "kernels"})(platform.randn(2, 9))
    assert re.search(r"a call of fn\n.*s +\S+ GB/s  spotweld_\w*log", capsys.readouterr().err, re.S)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_profiling_adds_times_and_has_no_side_effects(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def step(x, count):
        count += 1
        return x.tanh()

    x, count = torch.randn(64, 20, device=device).requires_grad_(), torch.zeros(8, device=device)
    report = spotweld.explain(step, x, count, profile=True)
    assert count.sum() == 8 and x.grad is None and len(report.graphs) == 2
    assert report.kernels[-1].bytes == 3 * x.nbytes and report.speedup > 0
    assert all(kernel.seconds > 0 and kernel.share_of_floor > 0 for kernel in report.kernels)
    assert all("of the floor" in text and "eager" in text for text in (str(report), report.html()))
