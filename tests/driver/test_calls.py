"""Library calls, custom operators and fallbacks, and the memory that they share with kernels."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from support import WITH_FALLBACK
from torch.fx.experimental.proxy_tensor import make_fx

from spotweld import Options
from spotweld.driver.compilation import Compilation
from spotweld.runtime.devices import target_for


@torch.library.custom_op("spotweld_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).t().contiguous().t()  # not the layout that its fake promises


@torch.library.custom_op("spotweld_tests::shorten", mutates_args=())
def shorten(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()  # not the shape that its fake promises


@torch.library.custom_op("spotweld_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor, step: float) -> None:
    x.add_(step)


@torch.library.custom_op("spotweld_tests::round_up", mutates_args=())
def round_up(x: torch.Tensor) -> torch.Tensor:
    return F.pad(x, (0, -x.shape[1] % 8))


# The size goes through a float, as that of attention's logsumexp does on a GPU.
round_up.register_fake(lambda x: x.new_empty(x.shape[0], math.ceil(x.shape[1] / 8) * 8))
double.register_fake(torch.empty_like)
double.register_autograd(lambda _, grad: double(grad))
shorten.register_fake(torch.empty_like)


def test_gemms(platform):
    def fn(x, weight, bias):
        hidden = F.linear(x.relu(), weight, bias)
        return (hidden[:, 1:].mT @ x[:, :-1]).tanh(), weight @ x[0, 0], weight[0] @ weight[1]

    x, weight, bias = platform.leaf(3, 5, 8), platform.leaf(7, 8), platform.leaf(7)
    platform.check(fn, x, weight, bias, dynamic=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolution(platform, layout):
    def fn(image, weight, bias):
        return F.max_pool2d(F.conv2d(image * 2, weight, bias, padding=1).relu(), 2)

    image = platform.randn(2, 4, 6, 6, dtype=torch.float64).contiguous(memory_format=layout)
    weight, bias = (platform.leaf(*s, dtype=torch.float64) for s in ((5, 4, 3, 3), (5,)))
    platform.check(fn, image.requires_grad_(), weight, bias)


def test_attention_with_a_mask_of_odd_length(platform):
    def fn(q, k, bias):
        return F.scaled_dot_product_attention(q * 2, k, k.sin(), bias.tril()).transpose(1, 2) + 1

    calls = [
        (platform.leaf(2, 3, n, 16), platform.leaf(2, 3, n, 16), platform.randn(n, n))
        for n in (9, 13)
    ]
    platform.check_calls(fn, calls)


def test_sort_and_topk(platform):
    def fn(x):
        values, places = x.sigmoid().topk(3)
        return values.softmax(1), x.gather(1, places), x.t().sort(0).values.cumsum(0)

    platform.check(fn, platform.leaf(5, 11))


def test_custom_operators(platform):
    def fn(x, counter):
        before = counter * 1
        increment(counter[1:], 2.0)
        own = x.detach().exp()
        increment(own, 1.0)
        return double(x.sin()).sum(1), before + counter, own + x.detach().exp()

    platform.check(fn, platform.leaf(5, 7), platform.randn(9), options=WITH_FALLBACK)


def test_a_result_whose_size_the_host_must_compute(platform):
    calls = [(platform.randn(3, n),) for n in (9, 21)]
    platform.check_calls(lambda x: round_up(x).exp().sum(0), calls, options=WITH_FALLBACK)


def test_a_fake_that_lies_about_the_shape_is_named(cpu):
    compiled = cpu.compile(lambda x: shorten(x) + 1, options=WITH_FALLBACK)
    with pytest.raises(RuntimeError, match=r"spotweld_tests.shorten.*\(4,\).*promised.*\(5,\)"):
        compiled(cpu.randn(5))


def test_types_that_only_aten_has(platform):
    def fn(x):
        rotated = torch.view_as_complex(x.exp().view(4, 3, 2)) * 1j
        return torch.view_as_real(rotated.conj() + 1).sum(1), rotated.imag + 1, x.i0() + 1

    platform.check(fn, platform.randn(4, 6).tanh(), options=WITH_FALLBACK)


def test_a_view_made_by_aten_is_read_before_its_base_is_overwritten(platform):
    def fn(x, y):
        other = y + 1
        squares = torch.view_as_real(torch.view_as_complex(x).square())
        bits = x.view(torch.int16)[:, :2].cumsum(0)
        x.add_(1)
        return other, squares, bits

    platform.check(fn, platform.randn(20, 2), platform.randn(5), options=WITH_FALLBACK)


def test_overwriting_an_argument_that_only_aten_can_read(platform):
    def fn(z, x):
        parts = torch.view_as_real(z) * 2
        x.add_(parts.sum())
        product = z * x
        z.mul_(2)
        return parts, product, z[1:]

    z = torch.view_as_complex(platform.randn(5, 2))
    platform.check(fn, z, platform.randn(5), options=WITH_FALLBACK)


def test_control_flow_operators(platform):
    def fn(x):
        branches = (lambda y: torch.native_dropout(y, 0.5, True)[0], lambda y: y.cos())
        return torch.cond(x.sum() > 0, *branches, (x * 2,)) + 1

    compiled, x = platform.compile(fn, options=WITH_FALLBACK), platform.tensor([1.0] * 100)
    assert compiled(x).unique().tolist() == [1, 5]
    torch.testing.assert_close(compiled(-x), fn(-x))


def test_constants_and_transfers(platform):
    def fn(x, scale):
        table = torch.tensor([[1.0, 2.0, 3.0]], device=x.device)
        table[0, 1] += x[0, 0]
        return table, (x * scale + table).cpu() * 2, scale.exp().to(x.device) + x

    calls = [(platform.randn(4, 3), torch.tensor(scale)) for scale in (1.5, -2.0)]
    platform.check_calls(fn, calls, dynamic=False)


def _overlapping(platform, first, second):
    pool = torch.arange(40.0, device=platform.device)
    return pool, pool[first : first + 12], pool[second : second + 12]


def _scale_and_read(head, tail):
    head.mul_(3)
    return tail + 1


@pytest.mark.parametrize("starts", [[20, 5, 20], [5, 7, 20, 5], [0, 20]], ids=str)
@pytest.mark.filterwarnings("ignore:spotweld.*overlap")
def test_arguments_that_overlap_differently_in_each_call(platform, starts):
    compiled = platform.compile(_scale_and_read, options=WITH_FALLBACK)
    for start in starts:
        ours, theirs = (_overlapping(platform, 0, start) for _ in range(2))
        torch.testing.assert_close(compiled(*ours[1:]), _scale_and_read(*theirs[1:]))
        torch.testing.assert_close(ours[0], theirs[0])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("distance", [1, 5, 30], ids=["interleaved", "overlapping", "apart"])
@pytest.mark.filterwarnings("ignore:spotweld.*overlap")
def test_arguments_that_move_together_through_one_storage(cpu, distance, dynamic):
    compiled = cpu.compile(_scale_and_read, dynamic, WITH_FALLBACK)
    for start in (2, 9, 2):
        results = []
        for run in (compiled, _scale_and_read):
            pool = torch.arange(80.0)
            head, tail = (pool[at : at + 24 : 2] for at in (start, start + distance))
            results.append((run(head, tail), pool))
        torch.testing.assert_close(*results)


def test_a_new_overlap_is_never_silent(cpu):
    for options, complaint in (
        (WITH_FALLBACK, pytest.warns(UserWarning, match="inputs 0 and 1 overlap")),
        (None, pytest.raises(RuntimeError, match="inputs 0 and 1 overlap")),
    ):
        compiled = cpu.compile(_scale_and_read, options=options)
        compiled(cpu.randn(12), cpu.randn(12))
        with complaint:
            compiled(*_overlapping(cpu, 0, 5)[1:])


@pytest.mark.filterwarnings("ignore:spotweld.*overlap")
def test_overlap_through_separate_storages(cpu):
    compiled = cpu.compile(_scale_and_read, options=WITH_FALLBACK)
    compiled(cpu.randn(12), cpu.randn(12))
    pool = torch.ones(20).numpy()
    result = compiled(torch.from_numpy(pool[:12]), torch.from_numpy(pool[5:17]))
    assert result.tolist() == [4.0] * 7 + [2.0] * 5


def test_a_call_that_takes_and_returns_dicts(platform):
    def kernel(*, kwargs, grid):
        return {"sum": kwargs["a"] + kwargs["inner"]["b"], "scaled": kwargs["a"] * grid[0][0]}

    def traced(x):
        return x.sin(), x.t()

    x = platform.randn(5, 5)
    module = make_fx(traced, tracing_mode="fake")(x)
    graph, (a, b) = module.graph, module.graph.output_node().args[0]
    with graph.inserting_before(graph.output_node()):
        named = {"kwargs": {"a": a, "inner": {"b": b}}, "grid": [(3, 1)]}
        call = graph.call_function(kernel, (), named)
        call.meta["val"] = {"scaled": a.meta["val"], "sum": a.meta["val"]}
        items = [graph.call_function(operator.getitem, (call, key)) for key in ("sum", "scaled")]
    for item in items:
        item.meta["val"] = a.meta["val"]
    graph.output_node().args = (items,)
    choose_target = getattr(platform.backend, "choose_target", target_for)
    run = Compilation(module, Options(), choose_target).build().run
    torch.testing.assert_close(run([x]), [x.sin() + x.t(), x.sin() * 3])


def test_arguments_that_grow_into_each_other_are_noticed(cpu):
    def fn(a, b):
        a += 1
        return b * 2

    compiled, x = cpu.compile(fn, dynamic=True), torch.zeros(12)
    compiled(torch.zeros(4), torch.zeros(5))
    assert compiled(x[:6], x[6:11]).tolist() == [0] * 5
    with pytest.raises(RuntimeError, match="overlap"):
        compiled(x[:7], x[6:11])
