"""Each simplification of Graphs and Kernels on non-finite, huge and tied values, against eager."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, short_name

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Graph
from spotweld.ir.kernel import Kernel
from spotweld.ir.plan import Launch
from spotweld.ops import attention, gemm
from spotweld.passes.graph import concats, reductions, rounding
from spotweld.passes.graph import gemv_prologue as norms
from spotweld.targets.cuda import online_softmax
from spotweld.targets.cuda.codegen import precision

ROUNDS = 4  # for each kind of value


def _sprinkled(x, values, choose):
    for _ in range(choose.randint(1, 3)):
        x.view(-1)[choose.randrange(x.numel())] = choose.choice(values)
    return x


KINDS = {
    "non-finite": lambda x, choose: _sprinkled(x, (INF, -INF, NAN), choose),
    "masked": lambda x, choose: x.masked_fill(x < choose.choice((0, 1, 9)), -INF),
    "huge": lambda x, choose: _sprinkled(x, (1e30, -1e30, 1e17), choose),
    "large": lambda x, choose: x * choose.choice((1e4, 1e12)),
    "tied": lambda x, choose: x.round().clamp(-1, choose.choice((-1, 0, 1))),
}


def assert_as_eager(actual, expected, label):
    """A NaN may stand for an infinity, or the reverse, and nothing else for either."""
    tolerance = 2e-2 if expected.itemsize == 2 else 1e-4
    actual, expected = actual.double(), expected.double()
    excused = (actual.isnan() & expected.isinf()) | (actual.isinf() & expected.isnan())
    # Sums are taken in another order, so errors are relative to a typical element.
    sizes = expected[expected.isfinite()].abs()
    typical = max(sizes.median().item(), 1) if sizes.numel() else 1
    torch.testing.assert_close(
        torch.where(excused, expected, actual), expected, rtol=tolerance, atol=tolerance * typical,
        equal_nan=True, msg=lambda text: f"{label}: {text}",
    )  # fmt: skip


@dataclass
class Case:
    site: tuple | None  # a module and its function, which returns something new when it fires
    fn: Callable
    shapes: list
    options: dict | None = None
    is_for_gpus: bool = False
    kinds: tuple = tuple(KINDS)


def _one_hot_sum(value, shift):
    labels = torch.arange(len(value), device=value.device)[:, None] * 9 - 9
    is_hit = torch.arange(40, device=value.device) == labels
    hot = torch.where(is_hit, value, 0)
    return hot.sum(1), (hot + shift.expand(-1, 40)).sum(1)


def _broadcast_sums(a, b):
    wide, other = a.expand(-1, 1000), b.expand(-1, 1000)
    return wide.sum(1), (wide + (b - a).expand(-1, 1000)).sum(1), (wide + -wide + other).sum(1)


def _group_statistics(x):
    grouped = x.permute(0, 2, 3, 1)
    return *torch.var_mean(grouped, (2, 3)), grouped.amax((2, 3))


def _rounded(x, y):
    product = x.bfloat16() * y.bfloat16() + x.bfloat16()
    return product > y.bfloat16(), product.floor(), product.argmax(1)


def _half_activations(x, y):
    x, y = x.bfloat16(), y.bfloat16()
    return x.sigmoid(), x.tanh(), F.silu(x), x / y, x.exp(), x.softmax(1)


def _decoding(query, keys, values):
    return [F.scaled_dot_product_attention(query.tanh(), keys.tanh(), values)]


GENERATED = {"fusion.matmul": True}
CASES = {
    "unrolled": Case(
        (reductions, "_unrolled"), lambda x: (x.sum(1), x.amax(1), x.amin(1), x[:, :2].prod(1)),
        [(9, 3)],
    ),
    "one-hot sum": Case((reductions, "_sum_of_one_hot"), _one_hot_sum, [(7, 1), (7, 1)]),
    "broadcast sum": Case((reductions, "_closed_sum"), _broadcast_sums, [(5, 1), (5, 1)]),
    "rows first": Case(
        (reductions, "sum_rows_first"),
        lambda x: [(x - x.amax(1, keepdim=True)).sum()],
        [(128, 256)],
    ),
    "interleaved": Case(
        (reductions, "split_interleaved_reductions"), _group_statistics, [(2, 512, 8, 4)]
    ),
    "concat as a view": Case(
        (concats, "_rule"), lambda x: [torch.cat([-x[:, 5:], x[:, :5]], 1) * x], [(6, 12)]
    ),
    "rounding": Case((rounding, "round_where_observed"), _rounded, [(9, 33), (9, 33)]),
    "GEMV": Case(
        (gemm, "sum_of_products"),
        lambda bias, x, w: [torch.addmm(bias, x, w.T, beta=beta) for beta in (0, 2)],
        [(24,), (1, 32), (24, 32)],
        GENERATED,
    ),
    "norm in a GEMV": Case(
        (norms, "fuse_gemv_prologues"),
        lambda x, w: [F.linear(F.rms_norm(x, (64,)), w)],
        [(1, 64), (24, 64)],
        GENERATED,
    ),
    "attention of one query": Case(
        (attention, "scores"), _decoding, [(1, 2, 1, 8), (1, 2, 9, 8), (1, 2, 9, 8)], GENERATED,
        kinds=("huge", "large", "tied", "masked"),
    ),
    "online softmax": Case(
        (online_softmax, "with_online_softmax"), lambda x: (x.softmax(1), x.log_softmax(1)),
        [(3, 1203)],
        {"fusion.persistent": False}, is_for_gpus=True,
    ),
    "relaxed functions": Case(
        (precision, "_relaxed"), _half_activations, [(4, 64), (4, 64)], is_for_gpus=True
    ),
    "moments": Case(
        None, lambda x: (x.std(), x.var(0), *torch.std_mean(x, 1), x.norm(dim=1)), [(20, 70)]
    ),
    "losses": Case(
        None,
        lambda x, y: (
            F.smooth_l1_loss(x, y, reduction="none"), x.logsumexp(1),
            F.multi_margin_loss(x, y.argmax(1), reduction="none"),
        ),
        [(9, 6), (9, 6)],
    ),
}  # fmt: skip


def _outline(program):
    if isinstance(program, Graph):
        return [(type(node), node.shape) for node in program.nodes]
    return [getattr(value, "op", "") for value in program.body]


def _firings(monkeypatch, module, name):
    """Also where other modules of ours have imported the function."""
    fired, original = [], getattr(module, name)

    def noting(*args, **kwargs):
        result = original(*args, **kwargs)
        is_pass = isinstance(result, Graph | Kernel)
        fired.append(_outline(result) != _outline(args[0]) if is_pass else bool(result))
        return result

    for title, user in list(sys.modules.items()):
        if title.startswith("spotweld") and vars(user).get(name) is original:
            monkeypatch.setattr(user, name, noting)
    return fired


@pytest.mark.parametrize("name", CASES)
def test_a_simplification_keeps_eagers_values(platform, monkeypatch, name):
    case, choose = CASES[name], random.Random(name)
    if case.is_for_gpus and platform.name == "cpu":
        pytest.skip("only the CUDA target has it")
    fired = _firings(monkeypatch, *case.site) if case.site else [True]
    compiled = platform.compile(case.fn, options=case.options)
    for kind in case.kinds * ROUNDS:
        args = [torch.randn(shape) for shape in case.shapes]
        for at in choose.sample(range(len(args)), choose.randint(1, len(args))):
            args[at] = KINDS[kind](args[at], choose)
        args = [x.to(platform.device) for x in args]
        for number, pair in enumerate(zip(compiled(*args), case.fn(*args), strict=True)):
            assert_as_eager(*pair, f"{kind} values, result {number}")
    assert any(fired)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_squares_of_a_deviation_may_leave_float32s_range(cpu, dynamic):
    def fn(x):
        grouped = x.view(-1, 40, 8)
        return x.std(), x.std(0), *torch.std_mean(x, 1), grouped.std((0, 2)), (x / 10).var()

    calls = [(cpu.randn(400, 320) * scale + 3 * scale,) for scale in (1e19, 1e-24, 1e30)]
    cpu.check_calls(fn, calls, dynamic, tolerance=(1e-5, 0))


@pytest.mark.parametrize("scale", [1e-24, 1, 1e25])
def test_so_may_those_of_bfloat16_and_of_a_transposed_batch_norm(cpu, scale):
    def fn(x, mean, variance):
        normed = F.batch_norm(x.mT, mean, variance, x[0, 0] / scale, x[0, 1] / scale, training=True)
        return x.bfloat16().std(1).float() / scale, normed

    cpu.check(fn, cpu.randn(4, 50, 6) * scale, cpu.randn(6), torch.ones(6), tolerance=(1e-2, 1e-5))


def test_equal_values_have_no_variance(cpu):
    calls = [(torch.full((3, 1001), value),) for value in (0.1, 1e6 + 0.3, 3e38)]
    cpu.check_calls(lambda x: torch.var_mean(x, 1), calls, False, tolerance=(0, 0))


def test_equal_values_normalise_to_zero(platform):
    def fn(x):
        variance, mean = torch.var_mean(x, -1, keepdim=True)
        across = F.layer_norm(x.mT, (12,))
        return F.layer_norm(x, (1000,)), across, (x - mean) / (variance + 1e-5).sqrt()

    values = platform.tensor([0.1, 1000.1, 12345.678, 1e10, -3e17, -0.0])
    # On a GPU, eager's own mean of equal values can be a last digit off.
    assert not any(x.any() for x in platform.compile(fn)(values[:, None, None].repeat(1, 12, 1000)))


def test_equal_values_have_eagers_gradient_in_a_layer_norm(cpu):
    x, weight = torch.full((3, 1000), 123.456).requires_grad_(), cpu.randn(1000)
    found = torch.compile(F.layer_norm, backend="spotweld")(x, (1000,))
    expected = (weight - weight.mean()).expand(3, -1) / 1e-5**0.5
    torch.testing.assert_close(torch.autograd.grad(found, x, weight.expand(3, -1))[0], expected)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, (16,)),
        lambda x: F.group_norm(x, 2),
        lambda x: F.instance_norm(x),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
    ids=["layer", "group", "instance", "batch"],
)
def test_norms_stay_in_float32(cpu, norm):
    plans = cpu.plans()
    cpu.check(norm, cpu.leaf(3, 4, 16))
    launches = (step for plan in plans for step in plan.steps if isinstance(step, Launch))
    types = {value.dtype for step in launches for part in step.parts for value in part.kernel.body}
    assert DType.F32 in types and DType.F64 not in types


def test_broadcasts_that_cancel(platform):
    def fn(a, b):
        return (a.expand(2, 1000) + b.expand(2, 1000)).sum(1)

    a, b = platform.tensor([[1e6 + 0.25], [1e36]]), platform.tensor([[-1e6], [-1e36]])
    platform.check(fn, a, b, tolerance=(0, 0))


def test_gradients_at_kinks_and_nans(device_platform):
    def fn(x, y, z, labels):
        return (
            F.multi_margin_loss(x, labels[:, 0]),
            F.multilabel_margin_loss(y, labels, reduction="none"),
            F.smooth_l1_loss(z * z.new_tensor([1, NAN, 1]), x.detach(), reduction="none"),
        )

    on = device_platform
    scores = [on.tensor([[1.0, 0, 2], [3, 3, 2]]).requires_grad_() for _ in range(3)]
    on.check(fn, *scores, on.tensor([[0, -1, 1], [0, 1, -1]]))


def test_the_slope_of_hardsigmoid_in_float64(device_platform):
    x = device_platform.leaf(40, dtype=torch.float64)
    ours, eager = (
        torch.autograd.grad(fn(3 * x).sum(), x)
        for fn in (device_platform.compile(F.hardsigmoid), F.hardsigmoid)
    )
    torch.testing.assert_close(ours, eager, rtol=1e-14, atol=0)


def test_a_power_of_two_that_overflows_alone(cpu):
    x, powers = cpu.tensor([1e-30, 0, 1e30, 1, 3]), cpu.tensor([200, 9999, -200, 200, -1])
    cpu.check(lambda x, n: torch.ldexp(x, n), x, powers, tolerance=(0, 0))


def test_a_gemm_times_zero_hides_a_nan_where_eager_does(device_platform):
    on, options = device_platform, GENERATED | {"compile.fallback": True}
    args = on.randn(8), on.randn(1, 32) * NAN, on.randn(32, 8)
    on.check(lambda bias, x, w: torch.addmm(bias, x, w, alpha=0), *args, options=options)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)
def test_nor_have_they_without_a_wider_type(platform, narrow_moments, dtype, dynamic):
    def fn(x):
        return *torch.var_mean(x, 2), x.std(), x.var(1), x.mT.var(1), x.var((0, 2))

    compiled = platform.compile(fn, dynamic)
    for value in (1e6 + 0.3, 1.1e27, torch.finfo(dtype).max / 1.3):
        x = torch.full((2, 20, 101), value, dtype=dtype, device=platform.device)
        variance, mean, *others = compiled(x)
        assert not any(spread.any() for spread in (variance, *others))
        torch.testing.assert_close(mean, x[..., 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
def test_a_norm_whose_variance_overflows_is_nan_where_eagers_is(cpu, dtype):
    def fn(x):
        return F.layer_norm(x, (64,)), F.group_norm(x, 2)

    inputs = [cpu.randn(3, 4, 64, dtype=dtype) * scale for scale in (1, 1e17, 5e18, 1e25, 1e37)]
    inputs += [inputs[0].index_fill(2, torch.tensor(0), outlier) for outlier in (3e19, 1e30)]
    cpu.check_calls(fn, [(x.requires_grad_(),) for x in inputs], False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_mean_of_a_batch_norm_does_not_overflow(cpu, layout):
    def fn(x):
        return F.batch_norm(x, None, None, training=True), F.instance_norm(x)

    compiled, noise = cpu.compile(fn), cpu.randn(3, 4, 5, 8).contiguous(memory_format=layout)
    for x in (noise * 1e35 + 3e38, noise * 1e34 - 1e37):
        results = compiled(x.requires_grad_())
        grads = torch.autograd.grad(results, x, (noise, noise))
        assert not any(
            y.any() for y in (*results, *grads)
        )  # as eager's, whose variance is infinite


@pytest.mark.parametrize(("count", "dynamic"), [(3, False), (192, False), (192, True)])
def test_the_gradients_of_activations_at_nan(device_platform, count, dynamic):
    activations = (
        F.elu, F.celu, F.selu, F.hardtanh, F.relu6, F.hardswish, F.hardshrink, F.softshrink,
        F.hardsigmoid, F.leaky_relu, F.softplus, lambda x: x.logit(0.1),
    )  # fmt: skip
    x = device_platform.tensor([NAN, 0.3, -2] * (count // 3))
    args = [x.clone().requires_grad_() for _ in activations]
    device_platform.check(
        lambda *xs: [f(x) for f, x in zip(activations, xs, strict=True)], *args, dynamic=dynamic
    )


def test_where_eagers_formula_overflows_the_result_is_the_true_one(platform):
    def fn(x, y, z):
        return x.fmod(y), x % y, F.soft_margin_loss(z, -torch.ones_like(z), reduction="sum")

    x, y = platform.tensor([1e38, -3e38, 1e30] * 16), platform.tensor([1e-3, 0.3, -1e-20] * 16)
    z = platform.tensor([100, 1e30, -200.0]).requires_grad_()
    *rests, loss = platform.compile(fn)(x, y, z)
    wanted = [rest.float() for rest in fn(x.double(), y.double(), z)[:2]]
    torch.testing.assert_close(rests, wanted, rtol=1e-6, atol=0)
    torch.testing.assert_close(torch.autograd.grad(loss, z)[0], z.new_tensor([1, 1, 0]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_factors_of_zero_hide_what_they_hide_in_eager(device_platform, dynamic):
    def fn(x, u, v):
        pairs = (0, 1), (0, 0), (1, 0), (1e-30, 2)
        results = [torch.addr(x, u, v, alpha=alpha, beta=beta) for alpha, beta in pairs]
        return *results, torch.add(x, u, alpha=0), torch.addcmul(x, u, v, value=0)

    on = device_platform
    x, u = on.randn(4, 4), on.tensor([1e30, NAN, INF, 2])
    on.check_calls(fn, [(x, u, u.flip(0)), (x * NAN, u, u)], dynamic)
