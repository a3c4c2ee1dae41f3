"""Awkward surroundings, failures that must leave nothing broken, and graphs of unusual size."""

import runpy
import shlex
import shutil
import signal
import tempfile
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support import WITH_FALLBACK, agree

from spotweld import Options
from spotweld.cache.building import CachingBuilder
from spotweld.errors import BuildError


def two_kernels(x):
    return x.softmax(0).sum(1) + 1


def test_paths_with_spaces_accents_and_punctuation(platform, tmp_path, monkeypatch):
    folder = tmp_path / 'données de l\'été */ "2" $HOME 模型\\'
    folder.mkdir(parents=True)
    source = folder / "modèle ??/.py"
    source.parent.mkdir()
    source.write_text("def fn(é):\n    return é.softmax(0).sum(1) + 1  # */ \\\n", encoding="utf-8")
    (folder / "c++ à").symlink_to(shutil.which("g++") or shutil.which("c++"))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    options = {"cache.dir": folder / "cache é", "build.cxx": str(folder / "c++ à")}
    platform.check(runpy.run_path(str(source))["fn"], platform.randn(9, 33), options=options)
    assert any(path.is_file() for path in (folder / "cache é").rglob("*"))


def _failing_while_flagged(folder, failure):
    """Options with a compiler that runs `failure` for as long as the returned file exists."""
    compiler, flag = folder / "compiler", folder / "broken"
    real = shutil.which("g++") or shutil.which("c++")
    compiler.write_text(
        f'#!/bin/sh\nif [ -e {shlex.quote(str(flag))} ]; then {failure}; fi\nexec {real} "$@"\n'
    )
    compiler.chmod(0o755)
    flag.touch()
    return {"cache.dir": folder / "cache", "build.cxx": str(compiler), "build.jobs": 1}, flag


_LEAVE_A_STUMP = 'for last; do :; done; printf "\\177ELF" > "$last"'


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (f"{_LEAVE_A_STUMP}; kill -KILL $$", "stopped by a signal"),
        ("echo no space left >&2; exit 1", "no space left"),
    ],
    ids=["killed", "fails"],
)
def test_a_good_call_follows_a_compiler_that_dies(cpu, tmp_path, failure, message):
    options, flag = _failing_while_flagged(tmp_path, failure)
    compiled, x = cpu.compile(two_kernels, options=options), cpu.randn(9, 33)
    with pytest.raises(BuildError, match=message):
        compiled(x)
    flag.unlink()
    agree(compiled, two_kernels, x)


@pytest.fixture
def ctrl_c():
    """A background job ignores the signal, and a loaded library may have waits resume after it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_a_good_call_follows_ctrl_c_during_a_build(cpu, tmp_path, ctrl_c):
    # As from a terminal, both Python and the compiler get the signal.
    interrupt = f"mkdir {shlex.quote(str(tmp_path / 'once'))} && sleep 1 && kill -INT $PPID"
    options, flag = _failing_while_flagged(tmp_path, f"{interrupt}; kill -INT $$")
    compiled, x = cpu.compile(two_kernels, options=options), cpu.randn(9, 33)
    with pytest.raises(KeyboardInterrupt):
        compiled(x)
    flag.unlink()
    agree(compiled, two_kernels, x)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, BuildError])
def test_a_reported_failure_does_not_return_through_a_slower_build(failure):
    build = CachingBuilder(Options().updated({"build.jobs": 2, "cache.enabled": False}))
    started, released = threading.Event(), threading.Event()

    def quick():
        started.wait()
        raise failure("stopped")

    def slow():
        if started.is_set():
            return b"built"
        started.set()
        released.wait()
        raise BuildError("stopped too")

    slower = build(["slow", failure.__name__], slow)
    with pytest.raises(failure):
        build(["quick", failure.__name__], quick).result()
    threading.Timer(0.2, released.set).start()
    assert slower.result() == b"built"


def test_ctrl_c_drops_the_builds_that_wait_until_they_are_asked_for(ctrl_c):
    build = CachingBuilder(Options().updated({"build.jobs": 1, "cache.enabled": False}))
    released, started = threading.Event(), []

    def interrupted():
        time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(60)
        return b"first"

    first = build([__name__, "first"], interrupted)
    second = build([__name__, "second"], lambda: started.append(True) or b"second")
    with pytest.raises(KeyboardInterrupt):
        first.result()
    released.set()
    assert build([__name__, "third"], lambda: b"third").result() == b"third" and not started
    assert (first.result(), second.result()) == (b"first", b"second")


def test_a_good_call_follows_one_that_is_out_of_memory(platform):
    def fn(x):
        return (x[:, None] * x).cumsum(0).cumsum(1).flip(0, 1).diagonal() + 1

    compiled = platform.compile(fn, dynamic=True)
    small, huge = platform.randn(33), platform.randn(1 << 22)  # 64 TiB in between
    agree(compiled, fn, small)
    expected = torch.OutOfMemoryError if platform.name == "cuda" else RuntimeError
    with pytest.raises(expected, match=r"(?i)memory"):
        compiled(huge)
    agree(compiled, fn, small)


def test_deterministic_mode_repeats_every_bit(platform):
    def fn(table, tokens, x):
        rows = F.embedding(tokens, table) * x
        return rows.sum(0), rows.cumsum(0), torch.zeros_like(table).index_add(0, tokens, rows)

    def bits():
        outputs = compiled(table, tokens, x)
        return outputs, torch.autograd.grad(outputs[0].sum() + outputs[2].square().sum(), table)

    rows = 300 if platform.name == "shim" else 30_000
    table, tokens, x = platform.leaf(5, 8), platform.randint(0, 5, rows), platform.randn(rows, 8)
    compiled = platform.compile(fn, options=WITH_FALLBACK)
    bits()  # what was compiled before the mode was set must not serve it
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first = bits()
        for _ in range(3):
            torch.testing.assert_close(bits(), first, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_thousand_inputs_in_one_cat(platform):
    if platform.name == "shim":
        pytest.skip("takes too long on the host")
    parts = [platform.randn(1 + at % 3, 4) for at in range(1000)]
    platform.check(lambda parts: torch.cat(parts) + 1, parts)
