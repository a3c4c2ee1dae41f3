"""Options, errors, `explain`, and what importing the package costs."""

import inspect
import subprocess
import sys

import pytest
import torch

import spotweld
from spotweld.options import resolve


def model(x, weight):
    hidden = (x @ weight).softmax(1)
    return hidden.digamma()


def line_of(text):
    lines, first = inspect.getsourcelines(model)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def test_importing_does_not_import_torch():
    program = "import sys, spotweld; spotweld.Options(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_explain_lists_kernels_calls_and_fallbacks():
    report = spotweld.explain(model, torch.randn(4, 20), torch.randn(20, 20))
    (kernel,) = report.kernels
    assert kernel.ops == ("aten._softmax",) and kernel.lines == (line_of("softmax"),)
    assert kernel.schedule == "row" and "exp" in kernel.source
    assert [(c.op, c.line) for c in report.library_calls] == [("aten.mm.default", line_of("@"))]
    assert [(c.op, c.line) for c in report.fallbacks] == [
        ("aten.digamma.default", line_of("digamma"))
    ]
    assert all(word in str(report) for word in ("kernels: 1", "aten.mm", line_of("digamma")))


def test_explain_covers_backward_and_can_be_repeated():
    linear, x = torch.nn.Linear(5, 5), torch.randn(4, 5, requires_grad=True)
    for _ in range(10):  # more often than Dynamo's limit on recompiling
        assert len(spotweld.explain(linear, x).library_calls) == 3
    assert x.grad is None


def test_explain_passes_keywords_and_options_on():
    def fn(x, *, scale):
        return x.sin() * scale, x.cos()

    x = torch.randn(8)
    assert len(spotweld.explain(fn, x, scale=2, dynamic=True).kernels) == 1
    assert len(spotweld.explain(fn, x, scale=2, options={"fusion.horizontal": False}).kernels) == 2


@pytest.mark.option("compile.fallback")
def test_a_forbidden_fallback_names_the_operator_and_the_line():
    compiled = torch.compile(model, backend="spotweld", options={"compile.fallback": False})
    with pytest.raises(RuntimeError, match="FallbackError") as raised:
        compiled(torch.randn(4, 20), torch.randn(20, 20))
    assert f"aten.digamma.default, from {line_of('digamma')}" in str(raised.value)


@pytest.mark.parametrize(
    ("mode", "options", "message"),
    [
        (None, {"compile.fallbak": False}, "did you mean 'compile.fallback'"),
        (None, {3: 4}, "unknown option 3"),
        (None, {"compile.fallback": 0}, "compile.fallback must be bool, not 0"),
        (None, {"fusion.max_size": True}, "fusion.max_size must be int"),
        (None, {"fusion.max_size": 0}, "fusion.max_size must be at least 1"),
        (None, ["compile.fallback"], "must be a dict"),
        ("fastest", None, "mode 'fastest' is not supported"),
    ],
)
def test_bad_options_are_named(mode, options, message):
    with pytest.raises(spotweld.OptionError, match=message):
        resolve(mode, options)


def test_a_bad_option_stops_torch_compile():
    compiled = torch.compile(lambda x: x + 1, backend="spotweld", options={"cache.dirr": "."})
    with pytest.raises(RuntimeError, match=r"did you mean 'cache\.dir'"):
        compiled(torch.randn(3))


def test_options_are_frozen_values(monkeypatch):
    monkeypatch.delenv("SPOTWELD_CACHE_DIR", raising=False)
    options = spotweld.Options().updated({"fusion.max_size": 9})
    assert options.fusion.max_size == 9 != spotweld.Options().fusion.max_size
    assert resolve(None, options) == resolve("default", {"fusion.max_size": 9}) == options
    with pytest.raises(AttributeError):
        options.fusion.max_size = 10


@pytest.mark.parametrize(
    "options",
    [
        {"fusion.max_size": 1},
        {"fusion.horizontal": False, "fusion.recompute_limit": 0, "fusion.max_cat_inputs": 0},
        {
            "fusion.unroll_reductions": 0,
            "fusion.split_reductions": False,
            "fusion.persistent": False,
        },
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_do_not_change_results(platform, options):
    def fn(x):
        both = torch.cat([x.exp(), x], 1)
        return both.softmax(1), both.sum(0)

    platform.check(fn, platform.randn(3, 50), options=options)
