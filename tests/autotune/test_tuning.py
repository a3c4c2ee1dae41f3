import json
import logging
from functools import partial

import pytest
import torch
from shim import Shim
from support import agree

import spotweld
from spotweld.autotune import records
from spotweld.autotune.kernels import recorded_choice
from spotweld.autotune.trials import Trials
from spotweld.targets.cuda.search_space import CudaSearchSpace


def scale(x):
    return x * 3


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Runs on the shim, with a clock that prefers unroll 3 and 64 threads, two steps away each."""
    timed = []
    make_variant = CudaSearchSpace.variant

    def variant(space, choice):
        made = make_variant(space, choice)
        load = made.load

        def tagged():
            function = load()
            function.choice = choice
            return function

        made.load = tagged
        return made

    def seconds(trials, function, calls):
        timed.append(function.choice)
        return 1 + abs(function.choice["unroll"] - 3) + abs(function.choice["threads_x"] - 32) / 64

    monkeypatch.setattr(CudaSearchSpace, "variant", variant)
    monkeypatch.setattr(Trials, "seconds", seconds)
    # Binaries stay in the shared cache; records go to a folder of this test's own.
    monkeypatch.setattr("spotweld.autotune.records.cache_folder", lambda options: tmp_path)

    def run(options, size=4096):
        torch.compiler.reset()
        timed.clear()
        shim = Shim()
        compiled = torch.compile(scale, backend=shim.backend, options=options)
        agree(compiled, scale, torch.randn(size))
        return shim.launched[-1].threads, list(timed)

    run.records = lambda: list((tmp_path / "tuning").glob("*.json"))
    return run


@pytest.mark.option("tune.kernels", "tune.descent")
def test_candidates_take_one_step_and_descent_goes_on(tuned):
    off = {"cache.tuning": "off"}
    assert tuned(off) == (128, [])
    assert tuned({"tune.kernels": True, **off})[1]
    assert tuned({"tune.descent": True, **off})[0] == 32
    assert not tuned.records()


@pytest.mark.option("tune.radius", "tune.joint_moves")
def test_radius_and_joint_moves_widen_the_search(tuned):
    def tried(options):
        timed = tuned({"tune.descent": True, "cache.tuning": "off", **options})[1]
        return {tuple(choice.items()) for choice in timed}

    plain = tried({})
    assert tried({"tune.radius": 2}) - plain
    assert tried({"tune.joint_moves": True}) > plain


@pytest.mark.option("cache.tuning")
def test_records_are_kept_read_required_and_retimed(tuned):
    with pytest.raises(spotweld.TuningError, match=r"no record for aten\.mul"):
        tuned({"cache.tuning": "require"})
    assert tuned({"cache.tuning": "read"}) == (128, [])
    assert tuned({"tune.descent": True})[0] == 32
    assert tuned({"tune.descent": True}) == (32, [])
    assert tuned({"cache.tuning": "read"}, size=3000) == (32, [])
    assert tuned({"cache.tuning": "require"}) == (32, [])
    assert tuned({"cache.tuning": "read"}, size=9000) == (128, [])
    assert tuned({}) == (128, [])
    assert tuned({"cache.tuning": "retime", "tune.descent": True})[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: "{",
        lambda record: "[]",
        lambda record: json.dumps(record | {"format": 2}),
        lambda record: json.dumps(record | {"choice": {"unroll": "many"}}),
        lambda record: json.dumps(record | {"choice": {"warps": 4}}),
    ],
)
def test_a_damaged_record_is_a_warning_and_a_miss(tuned, damage):
    tuned({"tune.descent": True})
    (path,) = tuned.records()
    path.write_text(damage(json.loads(path.read_text())))
    with pytest.warns(UserWarning, match="ignores the tuning record"):
        assert tuned({"cache.tuning": "read"}) == (128, [])


@pytest.mark.parametrize("change", [{"threads_x": 33}, {"method": "magic"}, {"vector": 3}])
def test_an_impossible_record_is_a_miss(tuned, change):
    tuned({"tune.descent": True})
    (path,) = tuned.records()
    path.write_text(json.dumps({"format": 1, "choice": change}))
    assert tuned({"cache.tuning": "read"}) == (128, [])


def test_a_format_1_record_keeps_its_name_and_meaning(tuned, tmp_path):
    (tmp_path / "tuning").mkdir()
    choice = {"method": "tile", "vector": 2, "unroll": 2, "threads_x": 96, "threads_y": 1}
    (
        tmp_path
        / "tuning"
        / "2ebd0f64ef4c8661796c0e710707f0185d33852047064a2474852389417b594b.json"
    ).write_text(json.dumps({"format": 1, "choice": choice}))
    assert records.FORMAT == 1
    assert tuned({"cache.tuning": "require"}) == (96, [])


@pytest.mark.option("tune.max_spills")
def test_spilling_candidates_are_dropped(tuned, monkeypatch):
    from spotweld.targets.cuda.target import CudaVariant

    monkeypatch.setattr(CudaVariant, "spilled_bytes", lambda v: 80 * (v.grids[0].threads < 128))
    options = {"tune.descent": True, "cache.tuning": "off"}
    assert tuned(options)[0] == 128
    assert tuned(options | {"tune.max_spills": 20})[0] == 32


def test_a_candidate_with_another_result_is_dropped(tuned, monkeypatch, caplog):
    compile_ = Shim.compile
    monkeypatch.setattr(Shim, "build_key", lambda shim, source: ["faulty", shim.prelude, source])
    monkeypatch.setattr(
        Shim,
        "compile",
        lambda shim, s: compile_(shim, s if "THREADS(128)" in s else s.replace("3.0", "4.0")),
    )
    with caplog.at_level(logging.WARNING, "spotweld.tuning"):
        assert tuned({"tune.descent": True})[0] == 128
    assert "result differs" in caplog.text


def test_tuning_leaves_tensors_and_random_state_alone(gpu_platform, tmp_path, monkeypatch):
    monkeypatch.setattr("spotweld.autotune.records.cache_folder", lambda options: tmp_path)

    def step(total, x):
        total.add_(x)
        return x + torch.rand_like(x)

    results = []
    for mode in ("max-autotune-no-cudagraphs", None):
        torch.compiler.reset()
        torch.manual_seed(1)
        total, x = gpu_platform.randn(64), gpu_platform.randn(64)
        noisy = gpu_platform.compile(step, mode=mode)(total, x)
        results.append((total, noisy, torch.rand(3, device=x.device)))
    assert list(tmp_path.glob("tuning/*.json"))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_recorded_choice_is_read_without_timing(tuned, monkeypatch):
    asked = []

    def tuned_choice(space, kernel, sizes, words, device, options):
        asked.append(partial(recorded_choice, space, kernel, sizes, [0, 0]))
        return space.default

    def threads(size, policy):
        with monkeypatch.context() as patch:
            patch.setattr("spotweld.runtime.launcher.tuned_choice", tuned_choice)
            tuned({"cache.tuning": "read"}, size)
        choice = asked[-1](spotweld.Options().updated({"cache.tuning": policy}))
        return choice and choice["threads_x"]

    tuned({"tune.descent": True})
    assert threads(4096, "read") == threads(3000, "require") == 32
    assert threads(4096, "keep") is threads(4096, "retime") is threads(9000, "require") is None
