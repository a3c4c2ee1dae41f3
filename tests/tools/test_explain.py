"""What `explain` tells beyond its lists, and its page."""

import html.parser
import runpy

import pytest
import torch
from stacked import Model

import spotweld
from spotweld.driver import regions
from spotweld.tools.explain import explaining

MARKUP = "<img src=x onerror=alert(1)></style>[red]"


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.ids, self.text = set(), set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("href", "src")}
        self.ids |= {f"#{value}" for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a program with markup in its path, its name and its source."""
    path = tmp_path_factory.mktemp("program") / "<img src=x>\"'\x1b[2J.py"
    path.write_text(
        f"""def fn(x):
    y = x.softmax(1)  # {MARKUP}
    z = y - y.sum(0)
    if z.sum() < 1e9:
        return z + 1
"""
    )
    fn = runpy.run_path(str(path))["fn"]
    fn.__name__ = MARKUP
    fn.__code__ = fn.__code__.replace(co_qualname=MARKUP)
    return spotweld.explain(fn, torch.randn(64, 20))


def test_lines_say_what_fused_and_why_the_rest_did_not(report):
    lines = {int(place.rpartition(":")[2]): line for place, line in report.by_line().items()}
    assert lines[2].kernels[0] == ["aten._softmax"] and list(lines) == [2, 3, 4, 5]
    assert any(pair.first.op == "aten.sum" and pair.reason for pair in lines[3].unfused)
    (graph_break,) = report.graph_breaks
    assert graph_break.line.endswith(":4") and "branching" in graph_break.cause
    assert {"Dynamo", "AOTAutograd", "grouping", "building"} < report.compile_seconds.keys()
    assert all(seconds > 0 for seconds in report.compile_seconds.values())
    text = str(report)
    assert "is not fused with sum" in text and MARKUP in text and "\x1b" not in text


def test_the_page_stands_alone_and_markup_stays_text(report, tmp_path):
    page = Page(report.save(tmp_path / "new" / "report.html").read_text())
    assert page.tags.isdisjoint({"img", "script", "link"}) and {"svg", "rect", "path"} < page.tags
    assert page.links <= page.ids and page.text.count(MARKUP) >= 4
    assert all(kernel.source in page.text for kernel in report.kernels)
    assert "Nothing was compiled" in spotweld.explain(lambda: 1).html()


def test_the_memory_timeline_follows_lifetimes():
    def chain(x, w):
        return x @ w @ w @ w

    (graph,) = spotweld.explain(chain, torch.randn(32, 16), torch.randn(16, 16)).graphs
    assert [step.live_bytes for step in graph.steps] == [2048, 4096, 4096]
    assert [step.after for step in graph.steps] == [(), (0,), (1,)]


def test_recompiles_come_with_their_cause():
    compiled = spotweld.compile(lambda x: x + 1)
    compiled(torch.randn(8))  # what was compiled before is no cause
    with explaining("a loop") as report:
        for dtype in (torch.float32, torch.float32, torch.int32):
            compiled(torch.ones(8, dtype=dtype))
    (recompile,) = report.recompiles
    assert "dtype mismatch" in recompile.cause and recompile.line.startswith(__file__)
    assert [graph.calls for graph in report.graphs] == [2, 1]


@torch.no_grad()
def test_regions_are_explained_as_they_run():
    model, x = Model(), torch.randn(4, 8)
    (graph,) = spotweld.explain(model, x, options={"compile.region": "blocks"}).graphs
    assert (graph.name, graph.calls) == ("Block.forward", 3) and not regions.is_compiled(model)
    spotweld.compile(model, region="blocks")(x)
    assert [graph.calls for graph in spotweld.explain(model, x).graphs] == [3]


@torch.no_grad()
def test_what_torch_compile_returned_is_explained_with_its_options():
    x = torch.randn(4, 8)
    for target in (lambda x: (x + 1).tanh(), torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Tanh())):
        compiled = torch.compile(target, backend="spotweld", options={"fusion.max_size": 1})
        assert len(spotweld.explain(compiled, x).kernels) == 2
        assert len(spotweld.explain(compiled, x, options={"fusion.max_size": 9}).kernels) == 1


def test_a_functions_own_profile_keyword_reaches_it():
    report = spotweld.explain(lambda x, profile: x + profile, torch.randn(8), profile=1)
    assert len(report.kernels) == 1 and report.speedup is None


def test_calls_show_their_tensors_and_times():
    def fn(x, w):
        for _ in range(2):
            x = x @ w
        return torch.fft.rfft(x[:, 1:])

    report = spotweld.explain(fn, torch.randn(40, 20), torch.randn(20, 20), profile=True)
    gemms, fft = (line for line in str(report).splitlines() if " x aten." in line)
    assert gemms.startswith("  2 x aten.mm.default at ") and gemms.endswith("s in all]")
    assert ": float32[40, 20], float32[20, 20] -> float32[40, 20]  [" in gemms
    assert ": float32[40, 19] -> complex64[40, 10]  [" in fft
    assert report.fallbacks[0].seconds > 0
