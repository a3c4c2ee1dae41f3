"""`replace_inductor`, and torch's default backend."""

import copy
import functools
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import compile as imported_earlier
from torch._dynamo.backends.registry import lookup_backend
from torch._inductor import config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils._content_store import hash_storage

import spotweld
from spotweld.compat import replace_inductor
from spotweld.driver.backend import Backend


@pytest.fixture
def ours(monkeypatch):
    """Gets the options of each graph that spotweld compiles."""
    seen, compile_graph = [], Backend._compile

    def noted(self, module, inputs, options):
        seen.append(options)
        return compile_graph(self, module, inputs, options)

    monkeypatch.setattr(Backend, "_compile", noted)
    return seen


@pytest.fixture
def inductors(monkeypatch):
    """Gets each graph that reaches Inductor, which would take long over it."""
    seen = []
    stand_in = lambda module, *_, **__: seen.append(module) or module.forward  # noqa: E731
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", stand_in)
    return seen


class Model(torch.nn.Module):
    def forward(self, x):
        return x.sin() + 1


def fn(x):
    return x.sin() + 1


def in_place(**arguments):
    model = Model()
    model.compile(**arguments)
    return model


def check(compiled):
    x = torch.randn(8)
    assert_close(compiled(x), fn(x))


@pytest.mark.parametrize(
    "compile_",
    [
        lambda: torch.compile(fn),
        lambda: torch.compile(backend="inductor", fullgraph=True)(fn),
        lambda: imported_earlier(fn),
        lambda: torch.compiler.compile(fn),
        lambda: in_place(backend="inductor"),
        lambda: torch._dynamo.optimize()(fn),
        lambda: torch.compile(fn, backend=lookup_backend("inductor")),
        lambda: torch.compile(fn, backend=lambda *args: lookup_backend("inductor")(*args)),
        lambda: copy.deepcopy(torch.compile(Model())),
        lambda: pickle.loads(pickle.dumps(torch.compile(Model()))),
    ],
)
def test_each_way_to_inductor_leads_to_spotweld(compile_, ours):
    with replace_inductor():
        check(compile_())
        assert "inductor" in torch.compiler.list_backends()
    assert len(ours) == 1


def test_other_backends_are_left_alone(ours, inductors):
    with replace_inductor():
        check(torch.compile(fn, backend="aot_eager"))
        ahead_of_time = torch._TorchCompileAOTInductorWrapper(None, None, None)
        ahead_of_time(torch.fx.symbolic_trace(fn), [])
    assert not ours and len(inductors) == 1


def test_a_function_that_was_made_meanwhile_stays_ours(ours, inductors):
    check(torch.compile(fn))
    with replace_inductor():
        compiled = torch.compile(fn)
    check(compiled), check(torch.compile(fn))
    assert len(ours) == len(inductors) == 1


def test_a_function_that_was_made_earlier_follows_the_switch(ours, inductors):
    compiled = torch.compile(fn, mode="reduce-overhead")
    with replace_inductor():
        check(compiled), check(compiled)
    assert [options.cudagraphs.enabled for options in ours] == [True] and not inductors
    check(compiled)
    assert len(ours) == len(inductors) == 1


def test_it_holds_in_every_thread_until_the_last_is_undone(ours, inductors):
    def state():
        return dict(vars(torch._TorchCompileInductorWrapper)), lookup_backend("inductor")

    before = state()
    with ThreadPoolExecutor(4) as threads:
        first, second = threads.map(lambda _: replace_inductor(), range(2))
        list(threads.map(lambda _: replace_inductor().undo(), range(50)))
        first.undo(), first.undo()
        threads.submit(lambda: check(torch.compile(fn))).result()
    with pytest.raises(ZeroDivisionError), second:
        raise ZeroDivisionError
    check(torch.compile(fn))
    assert len(ours) == len(inductors) == 1 and state() == before


def test_inductors_settings_are_translated_below_ours(ours, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "1")
    monkeypatch.setenv("TORCHINDUCTOR_PERMUTE_FUSION", "1")
    monkeypatch.setenv("TORCHINDUCTOR_COORDINATE_DESCENT_RADIUS", "3")
    monkeypatch.setenv("SPOTWELD_FUSION_MAX_CAT_INPUTS", "5")
    settings = {"max_fusion_size": 7, "max_pointwise_cat_inputs": 2, "cpp.min_chunk_size": 99}
    settings |= {"coordinate_descent_search_radius": 4, "fallback_random": True}
    with replace_inductor(), config.patch(settings):
        check(torch.compile(fn, options={"max-fusion-size": 9, "memory.reuse": False}))
        check(torch.compile(fn, backend="spotweld"))
    translated, plain = (options.as_dict() for options in ours)
    assert {name: value for name, value in translated.items() if value != plain[name]} == {
        "fusion.max_size": 9, "memory.reuse": False, "cpu.grain": 99, "tune.radius": 4,
        "numerics.eager_rng": True, "numerics.round_every_op": True,
    }  # fmt: skip
    assert translated["fusion.max_cat_inputs"] == 5


@pytest.mark.filterwarnings("ignore:spotweld has no counterpart")
def test_only_what_the_program_set_can_warn(ours):
    with replace_inductor():
        with (
            warnings.catch_warnings(),
            config.patch(deterministic=True, fx_graph_remote_cache=False),
        ):
            warnings.filterwarnings("error", "spotweld")
            check(torch.compile(fn))
        with config.patch(combo_kernels=True), pytest.warns(UserWarning) as caught:
            check(torch.compile(fn, dynamic=False)), check(in_place())
        assert sum("combo_kernels" in str(warning.message) for warning in caught) == 1
        with pytest.warns(UserWarning, match="fallback_by_default"):
            check(torch.compile(fn, mode="lite"))
        with pytest.raises(RuntimeError, match="mode 'fastest' is not supported"):
            check(torch.compile(fn, mode="fastest"))
    assert ours[0] == spotweld.options.resolve(None, None) and not ours[-1].memory.reuse


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_uses_of_compile_work(ours):
    def causal(batch, head, query, key):
        return query >= key

    x, storages = torch.randn(1, 1, 8, 16), [torch.arange(n, n + 9.0) for n in (0, 0, 1)]
    with replace_inductor():
        assert_close(torch.cond(x.sum() < 99, torch.sin, torch.cos, (x,)), x.sin())
        assert_close(flex_attention(x, x, x), torch._C._nn.scaled_dot_product_attention(x, x, x))
        assert not ours  # torch asks for its eager backend there
        masks = [create_block_mask(causal, 1, 1, 256, 256, "cpu", _compile=c) for c in (1, 0)]
        first, same, other = (hash_storage(each.untyped_storage()) for each in storages)
    assert_close(masks[0].to_dense(), masks[1].to_dense())
    assert first == same != other and len(ours) >= 2


@pytest.mark.skipif(
    not hasattr(torch.compiler, "set_default_backend"), reason="needs a later torch"
)
def test_torchs_default_backend(ours, inductors):
    torch.compiler.set_default_backend("spotweld")
    try:
        check(torch.compile(fn, mode="reduce-overhead")), check(in_place())
        check(torch.compile(fn, backend="inductor"))
    finally:
        torch.compiler.set_default_backend(None)
    assert [options.cudagraphs.enabled for options in ours] == [True, False] and len(inductors) == 1


def test_the_reduction_that_only_compilers_have(cpu):
    x = torch.randint(-(2**31), 2**31, (3, 37), dtype=torch.int32)
    found = cpu.compile(lambda x: torch.ops.prims.xor_sum(x, [1]))(x)
    assert_close(found, functools.reduce(torch.bitwise_xor, x.unbind(1)))
