"""Attention with few queries: split keys, shared heads, and what masks hide."""

import pytest
import torch
import torch.nn.functional as F
from shim import DeviceFault
from support import INF, NAN, agree

from spotweld.ir.kernel import Guard
from spotweld.ir.plan import Allocate, Launch
from spotweld.ir.tiles import Matrix, TileKernel
from spotweld.ops import attention, flash_decoding, gemm_cost

BF16 = torch.bfloat16
ON = {"fusion.matmul": True}


@pytest.fixture
def p(gpu_platform, monkeypatch):
    monkeypatch.setattr(attention, "_tiles_are_quicker", lambda *_: True)
    if gpu_platform.name == "shim":
        monkeypatch.setattr(gemm_cost, "hopper_multiprocessors", lambda _: 24)
    elif not gemm_cost.hopper_multiprocessors("cuda"):
        pytest.skip("needs a Hopper GPU")
    return gpu_platform


def operands(p, keys, batch=1, heads=6, shared=2, queries=1, width=16, dtype=BF16):
    shapes = [(batch, heads, queries, width), *[(batch, shared, keys, width)] * 2]
    q, k, v = (p.randn(*shape, dtype=dtype) for shape in shapes)
    return 3 * q, k, v  # so that a few keys decide the result


def attend(q, k, v, mask=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask)


def up_to(q, k, v, last):
    places = last[:, None, None, None] + torch.arange(q.shape[2], device=q.device)[:, None]
    return attend(q, k, v, torch.arange(k.shape[2], device=q.device) <= places)


def launches(plan):
    return [[x.kernel for x in step.parts] for step in plan.steps if isinstance(step, Launch)]


def tile_kernels(plan):
    return [x for own in launches(plan) for x in own if isinstance(x, TileKernel)]


@pytest.mark.parametrize(("batch", "keys", "count"), [(1, 1700, 2), (1, 200, 1), (7, 650, 1)])
def test_keys_are_split_only_to_fill_the_gpu(p, batch, keys, count):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, scale=0.2)

    plans, batch = p.plans(), batch * (19 if p.name == "cuda" and batch > 1 else 1)
    p.check(fn, *operands(p, keys, batch))
    assert len(launches(plans[0])) == count
    assert tile_kernels(plans[0])[0].rows[0].extent == 3


@pytest.mark.parametrize(("queries", "dtype"), [(1, BF16), (5, torch.float16)])
def test_any_batch_and_length_with_any_filling(p, queries, dtype):
    plans, compiled = p.plans(), p.compile(up_to)
    for keys, lasts in ((700, [699, 130]), (37, [3, -9, 36]), (1300, [-9, 0, 127, 128, 1200])):
        q, k, v = operands(p, keys, len(lasts), queries=queries, width=24, dtype=dtype)
        for x, dim in ((q, 0), (k, 2), (v, 2)):
            torch._dynamo.maybe_mark_dynamic(x, dim)
        agree(compiled, up_to, q, k, v, p.tensor(lasts), tolerance=(2e-2, 2e-2))
    assert len(plans) <= 2 and all(map(tile_kernels, plans))


@pytest.mark.parametrize("is_boolean", [True, False])
def test_hidden_blocks_are_not_read(p, is_boolean):
    q, k, v = operands(p, 1100)
    mask = (torch.rand(1, 1, 1, 1100) > 0.3).to(p.device)
    mask[..., 128:384] = mask[..., 896:] = False
    mask = mask if is_boolean else p.randn(1, 1, 1, 1100, dtype=BF16).masked_fill(~mask, -INF)
    wanted = attend(q, k, v, mask)
    v[:, :, 128:384] = v[:, :, 896:] = NAN
    torch.testing.assert_close(p.compile(attend)(q, k, v, mask), wanted, rtol=2e-2, atol=2e-2)


def test_a_bias_for_each_head_and_query(p):
    bias = p.randn(2, 6, 3, 600, dtype=BF16)
    bias[0, 1], bias[1, 2, 0, :500] = -INF, -INF
    p.check(attend, *operands(p, 600, 2, queries=3), bias)


def test_a_finite_bias_hides_nothing(p):
    q, k, v = operands(p, 700, 2)
    bias = torch.full((2, 1, 1, 700), -1e30, dtype=BF16, device=p.device)
    bias[0, ..., :10], v[:, :, 640:] = 0, 9
    wanted = attend(q.float(), k.float(), v.float(), bias.float()).to(BF16)
    torch.testing.assert_close(p.compile(attend)(q, k, v, bias), wanted, rtol=2e-2, atol=2e-2)


def test_layers_read_one_cache_in_place_and_share_the_work_on_the_mask(p):
    def step(x, last, mask, cache):
        for layer in cache:
            layer.index_copy_(2, last, x.view(3, 1, 1, 2, 16)[:2])
            x = attend(x, *layer.transpose(2, 3), mask)
        return x

    plans, x = p.plans(), p.randn(1, 6, 1, 16, dtype=BF16)
    mask, cache = p.randn(1, 1, 1, 1500) > 0, p.randn(3, 2, 1, 1500, 2, 16, dtype=BF16)
    p.check(step, x, p.tensor([300]), mask, cache)
    assert len(tile_kernels(plans[0])) == 3 and len(launches(plans[0])) <= 1 + 3 * 3
    assert max(x.buffer.span.hint for x in plans[0].steps if isinstance(x, Allocate)) < 1500 * 16


def test_one_result_is_the_next_query(p):
    def fn(q, k, v):
        once = attend(q.transpose(1, 2), k, v).transpose(1, 2)
        return attend(once.transpose(1, 2), k, v).transpose(1, 2)

    q, k, v = operands(p, 100, 2)
    p.check(fn, q.view(2, 1, 6, 16), k, v, tolerance=(3e-2, 3e-2))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_cudnns_false_hides_blocks_unless_it_hides_all(p, monkeypatch, dtype):
    def fn(q, k, v, mask):
        return attend(q, k, v, torch.where(mask, q.new_zeros(()), flash_decoding.CUDNN_FALSE))

    monkeypatch.setattr(flash_decoding, "_is_for_cudnn", lambda _: True)
    q, k, v = operands(p, 700, 2, dtype=dtype)
    mask = torch.arange(700, device=p.device) < p.tensor([200, 0]).view(2, 1, 1, 1)
    wanted = fn(q, k, v, mask)
    v[0, :, 256:] = NAN
    torch.testing.assert_close(p.compile(fn)(q, k, v, mask), wanted, rtol=2e-2, atol=2e-2)


def paged(q, pool, table, last):
    k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in pool)
    return up_to(q, k, v, last)


@pytest.mark.parametrize(
    ("page", "pages", "offset"), [(16, 45, 0), (256, 3, 0), (24, 11, 1), (200, 1, 0)]
)
def test_a_paged_cache_is_read_through_its_table(p, page, pages, offset):
    plans, q = p.plans(), operands(p, 1, 2, queries=2)[0]
    # With an offset, its lines are not aligned.
    pool = p.randn(offset + 2 * 50 * page * 32, dtype=BF16)[offset:].view(2, 50, page, 2, 16)
    args = (
        q,
        pool,
        p.randint(-50, 50, 2, pages, dtype=torch.int32),
        p.tensor([page * pages - 2, 140]),
    )
    if page == 16:  # then a CPU widens the table too
        torch._dynamo.mark_dynamic(pool, 1)
    torch.testing.assert_close(p.compile(paged)(*args), paged(*args), rtol=2e-2, atol=2e-2)
    values = [value for own in launches(plans[0]) for x in own for value in x.body]
    assert sum(isinstance(x, Guard) for x in values) == 1  # for both the keys and the values
    assert all(
        x.buffer.span.hint < page * pages * 32 for x in plans[0].steps if type(x) is Allocate
    )


def test_a_paged_cache_is_updated_and_its_table_grows(p):
    def step(q, k, v, table, last):
        page = table.gather(1, last[:, None] // 32)[:, 0]
        k[page, :, last % 32], v[page, :, last % 32] = q[:, :2, 0], q[:, 2:4, 0]
        k, v = (x[table].transpose(1, 2).flatten(2, 3) for x in (k, v))
        mask = torch.arange(k.shape[2], device=q.device) <= last.view(-1, 1, 1, 1)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    plans, compiled = p.plans(), p.compile(step)
    for batch, pages in ((2, 9), (3, 2)):
        (q, *_), (_, k, v) = operands(p, 1, batch), operands(p, 32, 20)
        table = torch.randperm(20)[: batch * pages].view(batch, pages).to(p.device)
        agree(compiled, step, q, k, v, table, p.randint(0, 32 * pages, batch))
    for plan in plans:
        assert all(x.page_size == 32 for x in tile_kernels(plan)[0].each(Matrix) if x.is_streamed)


def test_a_page_outside_the_pool_is_an_error(p):
    if p.name == "cuda":
        pytest.skip("the assert would end the context")
    args = (
        operands(p, 1)[0],
        p.randn(2, 5, 16, 2, 16, dtype=BF16),
        p.tensor([[0, 5]]),
        p.tensor([3]),
    )
    with pytest.raises(DeviceFault, match="out of bounds"):
        p.compile(paged)(*args)


@pytest.mark.parametrize(
    ("keys", "is_masked", "is_tiled"), [(600, True, True), (600, False, False), (300, True, False)]
)
def test_tiles_take_only_what_they_are_quicker_at(cpu, monkeypatch, keys, is_masked, is_tiled):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask if is_masked else None, enable_gqa=True)

    monkeypatch.setattr(gemm_cost, "hopper_multiprocessors", lambda _: 4)
    plans, args = cpu.plans(), operands(cpu, keys, heads=64, width=128)
    cpu.check(fn, *args, cpu.randn(1, 1, 1, keys) > 0, tolerance=(3e-2, 3e-2))
    assert bool(tile_kernels(plans[0])) == is_tiled


def test_keys_that_are_computed_are_not_stored(p):
    def fn(q, k, v):
        return attend(q, k.to(BF16) / 64, v.to(BF16) / 64)

    plans, (k, v) = p.plans(), p.randint(-99, 99, 2, 1, 2, 600, 16, dtype=torch.int8)
    p.check(fn, operands(p, 1)[0], k, v, options=ON)
    assert not tile_kernels(plans[0])
