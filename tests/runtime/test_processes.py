"""Threads and processes that share compiled code or a cache."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from spotweld import Options
from spotweld.cache import building, disk
from spotweld.native import toolchain

fork = multiprocessing.get_context("fork")
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork"),
]


def in_children(function, count=1):
    children = [fork.Process(target=function, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    deadline = time.monotonic() + 200
    for child in children:
        child.join(deadline - time.monotonic())
        child.kill()
    return [child.exitcode for child in children]


def normalised(x):
    return (x - x.mean(1, keepdim=True)).tanh()


def test_eight_processes_build_each_kernel_once(cpu, tmp_path, monkeypatch):
    log, compile_library = tmp_path / "builds", toolchain.compile_library
    start, options = fork.Barrier(8), {"cache.dir": tmp_path / "cache"}
    with torch._functorch.config.patch(enable_autograd_cache=True):
        cpu.check(torch.sin, cpu.randn(4))  # the children inherit the imports

    def logged(*args):
        with log.open("a") as file:
            file.write(".")
        return compile_library(*args)

    def work():
        start.wait()
        with torch._functorch.config.patch(enable_autograd_cache=True):
            cpu.check(normalised, cpu.randn(9, 33), options=options)

    monkeypatch.setattr(toolchain, "compile_library", logged)
    assert in_children(work, 8) == [0] * 8
    assert len(log.read_text()) == len(list(tmp_path.glob("cache/kernels/*"))) > 0
    assert len(list(tmp_path.glob("cache/graphs/*"))) == 1


def test_a_writer_that_is_killed_leaves_a_miss(cpu, tmp_path):
    options = {"cache.dir": tmp_path}

    def die_while_writing():
        def halfway(partial, _):
            os.truncate(partial, os.path.getsize(partial) // 2)
            os.kill(os.getpid(), signal.SIGKILL)

        os.replace = halfway
        cpu.check(normalised, cpu.randn(9, 33), options=options)

    cpu.check(torch.sin, cpu.randn(4))
    assert in_children(die_while_writing) == [-signal.SIGKILL]
    assert {path.suffix for path in tmp_path.glob("kernels/*")} == {".partial", ".lock"}
    cpu.check(normalised, cpu.randn(9, 33), options=options)
    for path in tmp_path.glob("kernels/*"):
        os.utime(path, (0, 0))
    disk.prune(tmp_path, 1 << 30)
    assert {path.suffix for path in tmp_path.glob("kernels/*")} == {""}


def test_a_forked_worker_runs_and_builds_on_several_threads(cpu):
    threads, x = torch.get_num_threads(), cpu.randn(600, 500)
    torch.set_num_threads(2)
    try:
        compiled, expected = cpu.compile(normalised), normalised(x)
        compiled(x)

        def work():
            assert_close(compiled(x), expected)
            cpu.check(lambda x: x.cos().sum(0), x, options={"cache.enabled": False})

        assert in_children(work, 2) == [0, 0]
        assert_close(compiled(x), expected)
    finally:
        torch.set_num_threads(threads)


def test_threads_meet_new_sizes_together(cpu):
    def fn(x, w):
        return normalised(normalised(x @ w) @ w).sum(0)

    # For `dynamic` and `fullgraph`, torch 2.11 sets globals in each call, which threads mix up.
    compiled, w = torch.compile(fn, backend=cpu.backend), cpu.randn(20, 20)
    inputs = [cpu.randn(21 + n % 600, 20) for n in range(900)]  # more sizes than are remembered
    torch._dynamo.mark_dynamic(inputs[0], 0)
    compiled(inputs[0], w)
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda x: compiled(x, w), inputs))
    assert_close(results, [fn(x, w) for x in inputs], rtol=1e-3, atol=1e-3)


def stored(folder, name, size=0, megabytes=1):
    """Whether the entry had to be built."""
    building._workshop.builds.clear()
    options, built = Options().updated({"cache.dir": folder, "cache.max_mb": megabytes}), []
    building.CachingBuilder(options)([name], lambda: built.append(name) or bytes(size)).result()
    return bool(built)


@pytest.mark.option("cache.max_mb")
def test_the_cache_keeps_to_its_size(tmp_path):
    record = tmp_path / "tuning" / "record.json"
    disk.write_atomically(record, bytes(2 << 20))
    for n in range(12):
        assert stored(tmp_path, str(n), 200 << 10)
        assert sum(path.stat().st_size for path in tmp_path.glob("kernels/*")) <= 1 << 20
        time.sleep(0.01)
    assert not stored(tmp_path, "11") and stored(tmp_path, "0") and record.exists()


def test_the_cache_is_private(tmp_path):
    stored(tmp_path / "cache", "entry")
    (entry,) = tmp_path.glob("cache/kernels/*")
    assert [path.stat().st_mode & 0o77 for path in (entry, *entry.parents[:2])] == [0, 0, 0]
    entry.chmod(0o666)
    with pytest.warns(UserWarning, match="another user can change"):
        assert stored(tmp_path / "cache", "entry")


def test_a_full_disk_is_one_warning(cpu, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk.os, "fdopen", full)
    with (
        pytest.warns(UserWarning, match="No space left") as caught,
        torch._functorch.config.patch(enable_autograd_cache=True),
    ):
        cpu.check(normalised, cpu.randn(9, 33), options={"cache.dir": tmp_path})
    assert sum("No space left" in str(warning.message) for warning in caught) == 1
    assert not list(tmp_path.glob("*/*"))
