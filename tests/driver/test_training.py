"""What the backward pass saves and recomputes, mixed precision, and compiled optimisers."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import EXACT, short_name
from torch import nn
from torch.utils.checkpoint import checkpoint

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
def test_decisions_on_halves_are_eagers(platform, dtype):
    def fn(x, y):
        product = x * y + x
        return product > 0.5, product.argmax(1), (product * 9).floor(), (product * 9).int()

    x, y = (platform.randn(64, 200, dtype=dtype).clamp(-1, 1) for _ in range(2))
    platform.check(fn, x, y, tolerance=EXACT)


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
def test_a_recomputed_half_equals_the_maximum_that_was_saved(platform, dtype):
    """If the two rounded differently, no element would equal it and the gradient would be NaN."""

    def fn(x, y):
        return (x * y + x).amax(1), (x * y).relu().max()

    platform.check(fn, *(platform.leaf(32, 50, dtype=dtype) for _ in range(2)))


@pytest.mark.parametrize("dtype", HALVES, ids=short_name)
def test_a_written_out_cast_rounds_in_both_passes(platform, dtype):
    def fn(x, weight):
        return ((x * 3).to(dtype).float() - x * 3) * weight

    x, weight = platform.randn(200) * 100, platform.leaf(200)
    platform.check(fn, x, weight, tolerance=(1e-6, 0))


def test_a_buffer_that_forward_overwrites_is_not_recomputed_from(platform):
    def fn(x, average):
        scaled = x * (average + 1).exp()
        average.mul_(0.5).add_(x.detach(), alpha=0.5)
        return scaled

    platform.check(fn, platform.leaf(4, 9), platform.randn(4, 9))


def test_saved_tensors_die_during_the_backward_pass(cpu):
    saved, alive = [], []

    @torch.library.custom_op("spotweld_tests::count_saved", mutates_args=())
    def count_saved(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(reference() is not None for reference in saved))
        return x.clone()

    count_saved.register_fake(torch.empty_like)
    count_saved.register_autograd(lambda _, grad: count_saved(grad))

    def fn(x, weight):
        return ((count_saved(x) @ weight).sin() @ weight).sin()

    def unpack(tensor):
        twin = tensor.clone()
        saved.append(weakref.ref(twin))
        return twin

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
        y = cpu.compile(fn, options={"compile.fallback": True})(cpu.leaf(8, 8), cpu.randn(8, 8))
    y.sum().backward()
    assert len(saved) >= 2 and alive[-1] == 0


def test_backward_twice_and_with_an_expanded_gradient(platform):
    def fn(x):
        return x.tanh().t() * x.sum(1), x.exp()

    x = platform.leaf(5, 8)
    used, _ = platform.compile(fn)(x)
    (want,) = torch.autograd.grad(fn(x)[0].sum(), x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(used.sum(), x, retain_graph=True)[0], want)


def test_a_gradient_of_zeros_that_has_no_memory(platform):
    x = platform.leaf(50)
    platform.compile(lambda x: x.sin())(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled
def test_autocast(platform, dynamic):
    block = Block().to(platform.device)

    def fn(x, parameters):
        with torch.autocast(platform.device.type, torch.bfloat16):
            return torch.func.functional_call(block, parameters, x), x @ x.mT

    # Eager rounds to 8 bits after every step, and gradients sum those errors over 18 tokens.
    x, parameters = platform.leaf(2, 9, 32), dict(block.named_parameters())
    platform.check(fn, x, parameters, dynamic=dynamic, tolerance=(3e-2, 1e-1))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.layer_norm(x, w.shape, w, w),
        lambda x, w: F.batch_norm(x, None, None, w, w, training=True),
        lambda x, w: F.batch_norm(x, w.detach() + 0, w.detach().abs(), w, w, training=True),
        lambda x, w: F.instance_norm(x, weight=w, bias=w),
        lambda x, w: F.group_norm(x, 2, w, w),
    ],
    ids=["layer", "batch", "running", "instance", "group"],
)
def test_a_norm_of_halves_with_float32_parameters_saves_float32_statistics(cpu, norm):
    """With a mean of 100, one that is rounded to bfloat16 would be off by a quarter."""
    x, weight = (cpu.randn(3, 8, 8) + 100).bfloat16(), cpu.leaf(8)
    cpu.check(norm, x.requires_grad_(), weight, tolerance=(2e-2, 3e-2))


def test_checkpointed_attention(platform):
    block = Block().to(platform.device)
    platform.check(lambda x: checkpoint(block, x, use_reentrant=False), platform.leaf(2, 9, 32))


def test_float64_timestep_embedding(platform):
    def fn(steps):
        rates = torch.arange(16, dtype=torch.float64, device=steps.device).div(-16).exp()
        angles = steps[:, None] * rates * 1000.0001
        return torch.cat([angles.sin(), angles.cos()], 1), angles.sum(1).sqrt()

    platform.check(fn, platform.randint(0, 10, 5))


@pytest.mark.parametrize("foreach", [False, True])
def test_compiled_adamw_follows_eager(platform, foreach):
    def train(parameters, wrap):
        optimiser = torch.optim.AdamW(parameters, lr=0.01, foreach=foreach)
        step = wrap(lambda: optimiser.step())
        for count in range(4):
            for parameter in parameters:
                parameter.grad = (parameter.detach() + count).sin()
            step()
        return parameters

    def compiled(step):
        return torch.compile(step, backend=platform.backend, options={"compile.fallback": False})

    plans = platform.plans()
    parameters = [nn.Parameter(platform.randn(*shape)) for shape in ((7, 9), (33,))]
    torch.testing.assert_close(
        train(copy.deepcopy(parameters), compiled), train(parameters, lambda f: f)
    )
    assert len(plans) == 1


def _transposing(x, w):
    return ((x.t() @ w).t().tanh() * x).t().sin()


@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_tensors_may_come_back_in_another_layout(platform, dynamic):
    x, w = platform.randn(20, 23)[:, 3:].t().requires_grad_(), platform.leaf(20, 20)
    compiled, want = platform.compile(_transposing, dynamic), _transposing(x, w).sum()
    want = torch.autograd.grad(want, (x, w))
    for pack in (lambda saved: saved, torch.Tensor.contiguous):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            loss = compiled(x, w).sum()
        torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), want, rtol=1e-3, atol=1e-3)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda saved: saved):
        loss = compiled(x, w).sum()
    with pytest.raises(RuntimeError, match=r"got torch\.float16 .* saved-tensor hook"):
        loss.backward()


def test_a_saved_tensor_of_a_size_that_the_host_computes(cpu):
    def fn(x):
        scaled = F.interpolate(x, scale_factor=1.7)
        return (scaled @ scaled.mT @ scaled).sin(), F.pad(scaled, (1, 0)).cumsum(-1).sin()

    cpu.check_calls(fn, [(cpu.leaf(2, 3, n),) for n in (7, 10)], tolerance=(1e-3, 1e-3))


def test_autocast_around_only_the_backward_pass_changes_nothing(platform):
    x, w = platform.leaf(20, 20), platform.leaf(20, 20)
    loss = platform.compile(_transposing)(x, w).sum()
    plain = torch.autograd.grad(loss, (x, w), retain_graph=True)
    with torch.autocast(platform.device.type, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), plain, rtol=0, atol=0)
