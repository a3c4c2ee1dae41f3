"""No option does nothing. `pytest -m option` runs the tests that show it, here and elsewhere."""

import re

import pytest
import torch
import torch.nn.functional as F
from rewriting import seeing
from shim import Shim, queues
from support import ROOT

from spotweld.options.record import DEFINITIONS
from spotweld.targets.cpu import target


def test_every_option_has_a_test():
    texts = (path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    marks = " ".join(names for text in texts for names in re.findall(r"\.option\(([^)]*)", text))
    marked = set(re.findall(r'"(\w+\.\w+)"', marks)) | REWRITES.keys()
    marked |= {name for name in DEFINITIONS if name.startswith("aot.")}
    assert marked == DEFINITIONS.keys(), "mark a test for each with pytest.mark.option(name)"


def normalized(x, w, mean):
    return F.batch_norm(F.conv2d(x, w), mean, torch.ones_like(mean))


# A function, its arguments' shapes, and the rewrite that the option allows.
IMAGE = (2, 3, 8, 8)
REWRITES = {
    "rewrite.attention": (
        lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(2, 3, 16, 16)] * 3, "spelled-out attention"
    ),
    "rewrite.fold_batch_norm": (normalized, [IMAGE, (8, 3, 3, 3), (8,)], "batch norm folded"),
    "rewrite.epilogues": (
        lambda x, w, b: F.linear(x, w, b).relu(), [(12, 16), (24, 16), (24,)], "matmul epilogue"
    ),
    "rewrite.batch_ops": (lambda x, a, b: (x @ a) * (x @ b), [(16, 16)] * 3, "sibling matmuls"),
    "rewrite.conv_as_matmul": (F.conv2d, [IMAGE, (8, 3, 1, 1)], "convolution as matmul"),
    "rewrite.conv_patches": (F.conv2d, [IMAGE, (8, 3, 3, 3)], "convolution over patches"),
    "rewrite.depthwise": (
        lambda x, w: F.conv2d(x, w, groups=3), [IMAGE, (3, 1, 3, 3)],
        "depthwise convolution generated",
    ),
    "rewrite.pad_matmul": (torch.mm, [(9, 13), (13, 10)], "matmul padded"),
    "rewrite.layout": (F.conv2d, [IMAGE, (8, 3, 3, 3)], "channels last"),
}  # fmt: skip


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.option(n)) for n in REWRITES])
def test_a_rewrite_can_be_forced_and_forbidden(cpu, name):
    fn, shapes, rewrite = REWRITES[name]
    for is_on in (True, False):
        with seeing() as seen:
            cpu.check(fn, *(cpu.randn(*shape) for shape in shapes), options={name: is_on})
        assert (rewrite in seen.rewrites) == is_on


@torch.no_grad()
@pytest.mark.option("rewrite.freeze", "rewrite.pack_weights")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_frozen_weights_are_packed_on_request(cpu):
    model = torch.nn.Conv2d(3, 8, 3, bias=False)
    for freezes, packs in ((True, True), (True, False), (False, True)):
        options = {"rewrite.freeze": freezes, "rewrite.pack_weights": packs, "rewrite.layout": True}
        with seeing() as seen:
            cpu.check(model, cpu.randn(*IMAGE), options=options)
        assert ("weights packed" in seen.rewrites) == (freezes and packs)


@pytest.mark.option("fusion.matmul")
def test_a_gemm_with_one_row_is_generated_on_request(cpu):
    for is_on in (True, False):
        with seeing() as seen:
            cpu.check(
                torch.mm, cpu.randn(1, 32), cpu.randn(32, 48), options={"fusion.matmul": is_on}
            )
        assert (seen.launches, seen.calls.total()) == (is_on, not is_on)


@pytest.mark.option("numerics.wide_indices")
def test_positions_are_wide_on_request():
    for is_on in (True, False):
        shim, options = Shim(), {"numerics.wide_indices": is_on}
        compiled = torch.compile(lambda x: x + 1, backend=shim.backend, options=options)
        assert compiled(torch.ones(8)).sum() == 16
        assert ("using I = i64" in shim.launched[0].source) == is_on


@pytest.mark.option("cpu.threads", "cpu.grain")
def test_threads_and_grain_bound_the_workers(cpu, monkeypatch):
    workers, schedule = [], target.Schedule
    monkeypatch.setattr(
        target, "Schedule", lambda *args: workers.append(args[0][0].workers) or schedule(*args)
    )
    for threads, grain in ((3, 1), (2, 1), (3, 10**6)):
        options = {"cpu.threads": threads, "cpu.grain": grain}
        cpu.check(lambda x: x + 1, cpu.randn(1000), options=options)
    assert workers == [3, 2, 1]


@pytest.mark.option("streams.extra", "streams.max_parallel_ops")
def test_branches_fork_onto_as_many_streams_as_allowed(cpu, monkeypatch):
    queues.install(monkeypatch)
    forks, weights = [], [cpu.randn(8, 8) for _ in range(4)]
    monkeypatch.setattr(queues.Lanes, "fork", lambda _, count: forks.append(count))
    for extra, most, widest in ((0, 64, 0), (3, 64, 4), (3, 2, 2)):
        forks.clear()
        options = {"streams.extra": extra, "streams.max_parallel_ops": most}
        cpu.check(lambda weights: [w @ w for w in weights], weights, options=options)
        assert max(forks, default=0) == widest


@pytest.mark.option("cpu.simd")
def test_simd_bounds_the_vectors(cpu, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor has one width")
    lanes, emit = [], target.emit
    monkeypatch.setattr(target, "emit", lambda *args: lanes.append(args[0].lanes) or emit(*args))
    for bits in (128, 256):
        cpu.check(lambda x: x + 1, cpu.randn(1000), options={"cpu.simd": bits})
    assert lanes == [4, 8]
