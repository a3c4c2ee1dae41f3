"""Which kernels a graph becomes, and the options that limit them."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import agree

import spotweld
from spotweld.driver.backend import Backend
from spotweld.ir.plan import Allocate, Launch


def planned(fn, *args, **options):
    """The plans of a function that also gives eager's answers."""
    plans = []
    backend = Backend(observe=lambda _, executable: plans.append(executable.plan))
    settings = {f"fusion.{name}": value for name, value in options.items()}
    agree(torch.compile(fn, backend=backend, options=settings), fn, *args, tolerance=(1e-3, 1e-3))
    return plans


def kernels(*args, **options):
    steps = [step for plan in planned(*args, **options) for step in plan.steps]
    return [part.kernel for step in steps if isinstance(step, Launch) for part in step.parts]


def schedules(*args, **options):
    return [kernel.schedule for kernel in kernels(*args, **options)]


def norm_and_rotate(x, cos, sin):
    x = F.rms_norm(x, x.shape[-1:]).transpose(0, 1)
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def divergence(a, b):
    return F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction="sum")


@pytest.mark.parametrize(
    ("fn", "shapes", "expected"),
    [
        (norm_and_rotate, [(9, 3, 16), (9, 16), (9, 16)], ["row"]),
        (lambda x: x.softmax(-1).cumsum(-1), [(5, 40)], ["row"]),
        (lambda x: x.softmax(1), [(3, 20, 50)], ["row"]),
        (lambda x: (x.exp(), x.exp().sum(0)), [(50, 40)], ["column"]),
        (lambda x: F.group_norm(x, 4), [(2, 16, 48, 48)], ["row"]),
        (divergence, [(64, 600), (64, 600)], ["row", "row"]),
        (lambda x: torch.cat((x.sin(), x.cos()), 1), [(8, 32)], ["tile"]),
    ],
)
def test_what_fuses(fn, shapes, expected):
    assert schedules(fn, *map(torch.randn, shapes)) == expected


def test_group_norm_with_channels_last_reduces_columns_first():
    x = torch.randn(2, 16, 48, 48).contiguous(memory_format=torch.channels_last)
    assert schedules(lambda x: F.group_norm(x, 4), x) == ["column", "row", "tile"]


@pytest.mark.parametrize(
    "fn",
    [lambda x, labels: F.cross_entropy(x, labels), lambda x, _: F.dropout(x, 1e-9).sum()],
    ids=["cross entropy", "dropout"],
)
def test_training_saves_nothing_of_the_full_size(fn):
    x = torch.randn(32, 500, requires_grad=True)
    forward, _ = planned(fn, x, torch.randint(500, (32,)))
    allocated = [step.buffer.span.hint for step in forward.steps if isinstance(step, Allocate)]
    assert max(allocated) <= 32


def test_a_smoothed_loss_has_a_gradient_that_sums_no_rows():
    x, labels = torch.randn(32, 500, requires_grad=True), torch.randint(-1, 500, (32,))
    _, backward = planned(
        lambda x: F.cross_entropy(x, labels, ignore_index=-1, label_smoothing=0.1), x
    )
    made = [part.kernel for step in backward.work for part in step.parts]
    assert {k.schedule for k in made if k.extents[1] * k.extents[2] == x.numel()} == {"tile"}


@pytest.mark.parametrize(("side", "nbytes"), [(15, 1), (126, 1), (127, 2), (400, 2)])
def test_a_max_pool_saves_narrow_positions(side, nbytes):
    x = torch.arange(side * side * 2.0).view(1, 2, side, side).requires_grad_()
    _, backward = planned(lambda x: F.max_pool2d(x, 3, 2, 1), x)
    types = [given.buffer.dtype for given in backward.inputs]
    assert [dtype.size for dtype in types if not dtype.is_float] == [nbytes]
    assert len(backward.work) == 1


def test_a_stencil_computes_a_costly_input_once():
    def stencil(x):
        return x[:-2] + x[1:-1] + x[2:]

    x = torch.randn(1 << 17)
    assert len(kernels(lambda x: stencil(x.sin().exp()), x)) == 2
    assert len(kernels(lambda x: stencil(x * 2), x)) == 1


@pytest.mark.parametrize(
    "fn", [lambda x: x.transpose(0, 1) * 2, lambda x: (x * 2).expand(3, -1, -1, -1)]
)
def test_gradients_may_come_in_any_layout(fn):
    x = torch.randn(4, 5, 6, requires_grad=True)
    compiled, shape = torch.compile(fn, backend="spotweld"), fn(x).shape
    for seed in (torch.randn(shape), torch.randn_like(fn(x)), torch.randn(6).expand(shape)):
        grads = [torch.autograd.grad(f(x), x, seed) for f in (compiled, fn)]
        torch.testing.assert_close(*grads)


def test_a_gradient_in_the_layout_of_its_output_is_not_copied():
    x = torch.randn(4, 5, 6, requires_grad=True)
    compiled = torch.compile(lambda x: x.transpose(0, 1).sin(), backend="spotweld")
    result = compiled(x)
    seed = torch.randn_like(result)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(result, x, seed)
    assert "aten::copy_" not in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("fn", "reads"),
    [
        (lambda x, w: F.batch_norm(x, None, None, training=True).relu(), 2),
        (lambda x, w: (F.batch_norm(x, None, None, training=True) + w).relu(), 3),
    ],
    ids=["recomputed", "saved"],
)
def test_a_relu_mask_is_recomputed_only_from_what_is_read_anyway(fn, reads):
    x, w = torch.randn(8, 6, 40, requires_grad=True), torch.randn(8, 6, 40)
    _, backward = planned(fn, x, w)
    assert sum(given.buffer.span == x.numel() for given in backward.inputs) == reads


@pytest.mark.parametrize("reads_late", [False, True])
def test_a_cache_of_all_layers_is_updated_in_place(reads_late):
    def fn(cache, position, x):
        before = []
        for layer in range(2):
            cache[layer, position] = x
            before.append(cache[1] * 2)
            x = x @ cache[layer].t() @ cache[layer]
        return x + before[0] if reads_late else x

    (plan,) = planned(fn, torch.randn(2, 50, 8) / 8, torch.tensor([3]), torch.randn(1, 8))
    allocated = [step.buffer.span.hint for step in plan.steps if isinstance(step, Allocate)]
    assert any(size >= 400 for size in allocated) is reads_late


@pytest.mark.option("fusion.max_size")
def test_max_size():
    def fn(x):
        for _ in range(20):
            x = x.sin() + 1
        return x

    x = torch.randn(50)
    assert len(kernels(fn, x)) == 1
    assert len(kernels(fn, x, max_size=10)) >= 4


def test_slices_of_one_long_sum_count_each_for_itself():
    def fn(x, y):
        total = x + y
        return [total[at : at + 2] * x[:2] for at in range(0, 16, 2)]

    args = torch.randn(16, 50), torch.randn(16, 50)
    assert len(kernels(fn, *args)) == 1
    assert len(kernels(fn, *args, max_size=20)) > 1


@pytest.mark.option("fusion.horizontal")
def test_horizontal():
    def fn(x):
        return x.sin(), x.cos()

    assert len(kernels(fn, torch.randn(50))) == 1
    assert len(kernels(fn, torch.randn(50), horizontal=False)) == 2


@pytest.mark.option("fusion.recompute_limit")
def test_recompute_limit():
    def fn(x):
        y = x.exp()
        return y[1:] + y[:-1]

    assert len(kernels(fn, torch.randn(50))) == 1
    assert len(kernels(fn, torch.randn(50), recompute_limit=5)) == 2


@pytest.mark.option("fusion.max_cat_inputs")
def test_max_cat_inputs():
    def fn(*parts):
        return torch.cat(parts).sin()

    parts = [torch.randn(n) for n in (5, 6, 7)]
    assert len(kernels(fn, *parts)) == 1
    assert len(kernels(fn, *parts, max_cat_inputs=2)) == 4


@pytest.mark.option("fusion.unroll_reductions")
def test_unroll_reductions():
    x = torch.randn(50, 4)
    assert schedules(lambda x: x.sum(1), x) == ["tile"]
    assert schedules(lambda x: x.sum(1), x, unroll_reductions=3) == ["row"]


def test_an_optimiser_step_takes_few_launches():
    def fn(params, grads):
        clip = torch.stack([g.square().sum() for g in grads]).sum().rsqrt()
        for p, g in zip(params, grads, strict=True):
            p.sub_(g * clip)

    params, grads = ([torch.randn(n) for n in (64, 32) * 10] for _ in range(2))
    assert len(spotweld.explain(fn, params, grads).kernels) == 3


def relaxed(x, directions):
    density = x.abs().sum(0)
    velocity = (x[:, None] * directions).sum(0) / density
    return x - density * (directions * velocity).sum(1), velocity


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x: x.softmax(1), [(3, 5, 7001)]),
        (lambda x: (x / x.norm(dim=0), x.std(0)), [(3, 20011)]),
        (relaxed, [(9, 20011), (9, 2, 1)]),
    ],
)
def test_short_axes_are_unrolled_so_that_planes_are_read_once(fn, shapes):
    (kernel,) = kernels(fn, *map(torch.randn, shapes))
    assert kernel.schedule == "tile"
    assert sum(map(kernel.footprint, kernel.accesses)) <= 2.4 * 4 * math.prod(shapes[0])


def test_a_batch_that_shares_little_is_not_unrolled():
    fn = lambda x, a: x * a.sin().exp().tanh().cos().erf()  # noqa: E731
    assert len(kernels(fn, torch.randn(8, 20011), torch.randn(20011))) == 2


def test_the_variance_of_a_window_is_unrolled_and_exact_for_equal_values():
    x = torch.randn(3, 500) + 1e3
    x[1] = 0.1
    fn = lambda x: x.unfold(1, 21, 1).var(-1)  # noqa: E731
    assert schedules(fn, x) == ["tile"]
    assert not torch.compile(fn, backend="spotweld")(x)[1].any()


def test_the_fields_of_points_are_unrolled_too():
    def fn(q, v):
        q = F.normalize(q, dim=-1)
        return v + torch.cross(q[:, 1:], torch.cross(q[:, 1:], v, dim=-1) + q[:, :1] * v, dim=-1)

    assert schedules(fn, torch.randn(20011, 4), torch.randn(20011, 3)) == ["tile"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_the_place_of_a_few_elements_extreme_is_unrolled(dtype):
    x = torch.randint(-2, 2, (5, 300)).to(dtype)
    if dtype.is_floating_point:
        x[1, :9] = x[3, 5:20] = torch.nan
    assert schedules(lambda x: (*x.max(0), x.argmin(0)), x) == ["tile"]


def test_what_repeats_along_a_short_run_is_written_out_first():
    x, scales = torch.randn(2, 500, 32, 10), torch.randn(2, 1, 32, 1)
    *_, last = kernels(lambda x, scales: x * scales, x, scales)
    assert last.columns[-1].extent == 320


def test_the_parts_of_a_scaled_concat_share_their_loads():
    def fn(x):
        a, b = x[:, ::2], x[:, 1::2]
        return torch.cat([a + b, a - b, a * b]) / 2

    (kernel,) = kernels(fn, torch.randn(40, 66))
    assert (len(kernel.accesses), len(kernel.writes)) == (5, 3)


@pytest.mark.parametrize(("taps", "count"), [(3, 1), (7, 2)])
def test_a_wide_separable_filter_takes_two_passes(taps, count):
    def fn(x):
        return x.unfold(0, taps, 1).sum(-1).unfold(1, taps, 1).sum(-1)

    assert len(kernels(fn, torch.randn(400, 300))) == count


def test_a_load_ignores_padding_along_other_axes():
    def fn(x, by_row):
        return F.pad(x * F.pad(by_row, (1, 0))[:, None], (0, 3))

    (kernel,) = kernels(fn, torch.randn(40, 61), torch.randn(39))
    assert sorted(len(kernel.varies_with[x]) for x in kernel.accesses) == [1, 2, 2]


def test_a_part_of_a_padded_concat_is_masked_by_its_own_bounds_alone():
    (kernel,) = kernels(
        lambda a, b: F.pad(torch.cat([a, b], 1), (0, 5)), torch.randn(9, 96), torch.randn(9, 3)
    )
    wide = next(x for x in kernel.accesses if kernel.buffers[x.slot].span == 9 * 96)
    assert wide.args[0].index == 95 - kernel.columns[-1].expr


def test_small_last_kernels_wait_for_each_other():
    def fn(x, w):
        casts = []
        for _ in range(6):
            x = x @ w
            casts.append(x.double())
        return casts

    def packs(rows):
        (plan,) = planned(fn, torch.randn(rows, 8), torch.eye(8) * 1.5)
        return [len(step.parts) for step in plan.steps if isinstance(step, Launch)]

    assert packs(1000) == [6]
    torch.compiler.reset()
    assert packs(65536) == [2, 2, 2]  # no more than 4 MiB waits
