"""Version counters, autocast, custom functions, forward-mode AD and tensors without memory."""

import pytest
import torch
import torch.autograd.forward_ad as ad
import torch.nn.functional as F
from support import WITH_FALLBACK, agree
from torch.testing import assert_close

from spotweld.errors import SpotweldError
from spotweld.fusion import DataType, FusionDefinition

OVERWRITTEN = "modified by an inplace operation"


def with_breaks(platform, fn):
    return torch.compile(fn, backend=platform.backend)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize(
    "fn", [torch.mm, lambda x, w: F.linear(x[None, 1:], w), lambda x, w: x.t()[1:] * w[0]]
)
def test_an_input_overwritten_between_the_passes_is_an_error(cpu, fn, written, dynamic):
    args = cpu.leaf(4, 4), cpu.leaf(4, 4)
    compiled = cpu.compile(fn, dynamic)
    agree(compiled, fn, *args)
    result = compiled(*args)
    args[written].detach().mul_(5)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        result.sum().backward()


def test_an_overwritten_input_is_noticed_with_cuda_graphs(queued):
    x, w = queued.randn(4, 4), queued.leaf(4, 4)
    compiled = queued.compile(lambda x, w: ((x @ w).sin() @ w).cos(), mode="reduce-overhead")
    for _ in range(4):
        compiled(x, w).sum().backward()
    result = compiled(x, w)
    x.mul_(5)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        result.sum().backward()


def product_and_its_square(x, w):
    y = x @ w
    return y, y @ y


@pytest.mark.parametrize(
    "fn",
    [
        product_and_its_square,
        lambda x, w: ((y := x @ w).view(-1), y @ y),
        lambda x, w: ((y := x @ w)[1:], y.t(), y.sin()),
    ],
)
def test_an_output_overwritten_between_the_passes_is_an_error(platform, fn):
    args = platform.leaf(4, 4), platform.leaf(4, 4)
    compiled = platform.compile(fn)
    agree(compiled, fn, *args)
    first, *_, last = compiled(*args)
    first.mul_(5)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        last.sum().backward()


def test_a_stored_plan_notices_overwritten_tensors(cpu, tmp_path):
    def fn(x, w):
        y = x @ w
        return y.view(-1), y @ y

    for written in (0, 0, 1):
        torch.compiler.reset()
        x, w = cpu.randn(4, 4), cpu.leaf(4, 4)
        with torch._functorch.config.patch(enable_autograd_cache=True):
            flat, square = cpu.compile(fn, options={"cache.dir": str(tmp_path)})(x, w)
        (x, flat)[written].mul_(5)
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            square.sum().backward()


def in_float32(x, w):
    hidden = (x @ w).float()
    with torch.autocast(x.device.type, enabled=False):
        return hidden, x @ w


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x)
        return x @ w

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return None, x.t() @ gradient.float()


class MixedProduct(Product):
    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.saved_tensors[0].t() @ gradient


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: in_float32(x, w)[1],
        lambda x, w: Product.apply(x, w),
        lambda x, w: torch.utils.checkpoint.checkpoint(in_float32, x, w, use_reentrant=False)[1],
    ],
)
def test_autocast_around_only_the_forward_pass_leaves_the_backward_pass(device_platform, fn):
    p = device_platform
    x, w, seed, gradients = p.randn(8, 32), p.leaf(32, 8), p.randn(8, 8), []
    for run in (fn, p.compile(fn)):
        with torch.autocast(p.device.type, torch.bfloat16):
            y = run(x, w)
        gradients += torch.autograd.grad(y, w, seed.to(y.dtype))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_float32_region_in_a_branch_under_autocast(cpu):
    def fn(x, w):
        return torch.cond(
            x.sum() < 1e9, lambda *a: in_float32(*a)[1], lambda x, w: w[:8] * 2, (x, w)
        )

    x, w, seed = cpu.randn(8, 32), cpu.leaf(32, 8), cpu.randn(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        y = cpu.compile(fn, options=WITH_FALLBACK)(x, w)
    assert_close(y, x @ w)
    assert_close(torch.autograd.grad(y, w, seed)[0], x.t() @ seed)


def test_a_custom_backward_that_needs_autocast_still_gets_it(cpu):
    with torch.autocast("cpu", torch.bfloat16):
        cpu.check(lambda x, w: MixedProduct.apply(x, w), cpu.randn(8, 32), cpu.leaf(32, 8))


class Doubled(torch.autograd.Function):
    """In place, with a gradient that is not its derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


class Tripled(Doubled):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)


def dirty_result_of_a_method(x):
    Tripled.apply(y := x.sin())
    return y + 1


def test_a_dirty_input_that_dynamo_cannot_follow(cpu):
    agree(with_breaks(cpu, dirty_result_of_a_method), dirty_result_of_a_method, cpu.leaf(5))


def dirty_intermediate(x):
    y = x.sin()
    Doubled.apply(y)
    return y + 1


def dirty_view(x):
    y = x.sin()
    part = Doubled.apply(y[1:])
    return y + 1, part * 3


@pytest.mark.parametrize("fn", [dirty_intermediate, dirty_view, lambda x: Doubled.apply(x + 1)])
def test_a_function_that_marks_its_input_dirty_keeps_its_backward(cpu, fn):
    cpu.check(fn, cpu.leaf(5))


def test_a_function_that_marks_an_argument_dirty_keeps_its_backward(cpu):
    x = cpu.leaf(5)
    y = x + 1
    cpu.compile(lambda y: Doubled.apply(y) + 1)(y)
    assert_close(y, (x + 1) * 2)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full((5,), 7.0))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 3


def attention(x):
    x = x[None, None]
    return (x @ x.mT / 2).softmax(-1) @ x


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sin() * 2.5,
        attention,
        lambda x: Rounded.apply(x * 2) + 1,
        lambda x: x * (2 if ad.unpack_dual(x).tangent is None else 3),
    ],
)
def test_a_dual_argument_keeps_its_tangent(device_platform, fn, needs_gradient):
    p = device_platform
    x, tangent = p.randn(8, 8).requires_grad_(needs_gradient), p.randn(8, 8)
    compiled = with_breaks(p, fn)
    assert_close(compiled(x), fn(x))
    with ad.dual_level():
        for arg in (x, ad.make_dual(x, tangent), x):
            assert_close(tuple(ad.unpack_dual(compiled(arg))), tuple(ad.unpack_dual(fn(arg))))
    assert_close(compiled(x), fn(x))


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Dynamo then skips it for every backend")
def test_only_calls_with_a_tangent_run_eagerly(cpu):
    compiled, x = cpu.compile(lambda x: x.sin() * 2), cpu.leaf(4)
    with ad.dual_level():
        assert compiled(ad.make_dual(x, x.cos())).grad_fn.name() == "MulBackward0"
        assert compiled(x).grad_fn.name() == "CompiledFunctionBackward"


@pytest.mark.parametrize(
    "op", [lambda x: x * 2.5, lambda x: 1 / (x + 3), F.softsign, lambda x: x * torch.ones(4)]
)
def test_duals_made_in_the_function(cpu, op):
    def in_a_level(x):
        with ad.dual_level():
            return tuple(ad.unpack_dual(op(ad.make_dual(x, x.cos()))))

    cpu.check(in_a_level, cpu.randn(4))
    cpu.check(lambda x: torch.func.jvp(op, (x,), (x.cos(),)), cpu.randn(4))


def test_duals_that_leave_a_graph(cpu):
    def across_a_break(x):
        with ad.dual_level():
            y = ad.make_dual(x, x.cos()).sin()
            torch._dynamo.graph_break()
            return ad.unpack_dual(y.sin()).tangent

    x = cpu.randn(4)
    assert_close(with_breaks(cpu, across_a_break)(x), across_a_break(x))
    with ad.dual_level():
        dual = cpu.compile(lambda x: ad.make_dual(x, x.cos()).exp())(x)
        assert_close(ad.unpack_dual(dual).tangent, x.exp() * x.cos())


def test_jvp_of_a_compiled_function(cpu):
    x = cpu.randn(4)
    compiled = with_breaks(cpu, lambda x: x.sin() * 2)
    compiled(x)
    assert_close(torch.func.jvp(compiled, (x,), (x,))[1], x.cos() * 2 * x)


def test_a_gradient_with_a_tangent_is_refused(cpu):
    x = cpu.leaf(4)
    y = cpu.compile(lambda x: x.sin())(x)
    with ad.dual_level(), pytest.raises(SpotweldError, match="tangent"):
        torch.autograd.grad(y, x, ad.make_dual(torch.ones(4), torch.ones(4)))


def zeros_without_memory(platform, size=64):
    x = platform.leaf(size)
    return torch.autograd.grad(x.sgn().sum(), x)[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_arguments_with_lazy_values(device_platform, dynamic):
    p = device_platform

    def fn(x, y):
        return x + 1, (x[1:] * y[1:]).sum()

    compiled, y = p.compile(fn, dynamic, WITH_FALLBACK), p.randn(64)
    for x in (p.randn(64), zeros_without_memory(p), torch._neg_view(y * 2), p.randn(64)):
        assert_close(compiled(x, y), fn(x, y))
    z = torch.complex(y, y * 2)
    for x in (z, z.conj(), z.imag, z.conj().imag):
        assert_close(compiled(x, y), fn(x, y))


def test_zeros_without_memory_made_in_the_graph(platform):
    platform.check(
        lambda x: torch.func.grad(lambda x: x.sgn().sum())(x) + x.cos(), platform.randn(64)
    )


def test_a_gradient_that_is_a_negated_view(platform):
    x, gradient = platform.leaf(64), platform.randn(64)
    y = platform.compile(lambda x: x.sin())(x)
    assert_close(torch.autograd.grad(y, x, torch._neg_view(gradient))[0], -gradient * x.cos())


@torch.library.custom_op("corners::lazy", mutates_args=())
def lazy(x: torch.Tensor, is_zero: bool) -> torch.Tensor:
    return torch._efficientzerotensor(x.shape) if is_zero else torch._neg_view(x.clone())


lazy.register_fake(lambda x, is_zero: torch.empty_like(x))


@pytest.mark.parametrize("is_zero", [False, True])
def test_an_operator_that_returns_a_lazy_value(cpu, is_zero):
    cpu.check(lambda x: lazy(x, is_zero) + 1, cpu.randn(64), options=WITH_FALLBACK)


@pytest.mark.parametrize("start", [0, 8])
def test_an_argument_whose_storage_was_freed_is_an_error(platform, start):
    compiled, x = platform.compile(lambda x: x + 1), platform.randn(64)[start:]
    compiled(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(SpotweldError, match="has no memory"):
        compiled(x)


def test_a_fusion_takes_zeros_without_memory(device_platform):
    p = device_platform
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.exp(fd.define_tensor(shape=[-1], dtype=DataType.Float)))
    for x in (zeros_without_memory(p), p.randn(64), zeros_without_memory(p)):
        assert_close(fd.execute([x])[0], x.exp())
    (x := p.randn(64)).untyped_storage().resize_(0)
    with pytest.raises(SpotweldError, match="has no memory"):
        fd.execute([x])


def test_a_plain_step_and_each_case_that_leaves_its_short_way(cpu):
    def fn(x, w):
        y = (x @ w).sin()
        return y, y.detach() > 0, y.sum(0)

    compiled, args = cpu.compile(fn), (cpu.leaf(3, 4, 5), cpu.leaf(5, 6))
    seeds = cpu.randn(3, 4, 6), cpu.randn(6, 4, 3).permute(2, 1, 0), cpu.randn(1).expand(3, 4, 6)
    for seed in seeds:
        for keeps in (False, True):
            got, wanted = (
                torch.autograd.grad(f(*args)[0], args, seed, create_graph=keeps)
                for f in (compiled, fn)
            )
            torch.testing.assert_close(got, wanted)
    assert [x.requires_grad for x in compiled(*args)] == [True, False, True]
