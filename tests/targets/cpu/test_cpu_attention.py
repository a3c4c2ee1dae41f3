"""Tile kernels on the CPU, against eager in float64."""

import math

import pytest
import torch
import torch.nn.attention.flex_attention as flex

import spotweld
from spotweld.frontend import attention_op
from spotweld.native import toolchain

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
WIDTHS = pytest.mark.parametrize("simd", [128, 256, 512])
THREE_THREADS = {"cpu.grain": 1, "cpu.threads": 3}
TOLERANCE = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def flex_has_gradients(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def operands(batch, heads, shared, queries, keys, width, value_width=None, dtype=torch.float32):
    """Heads lie inside positions in memory, as a projection leaves them."""
    sizes = (queries, heads, width), (keys, shared, width), (keys, shared, value_width or width)
    return [torch.randn(batch, *own).to(dtype).transpose(1, 2) for own in sizes]


def blocks(visible, queries, keys, **settings):
    return flex.create_block_mask(visible, None, None, queries, keys, "cpu", **settings)


def results(fn, args, trains):
    args = [x.detach().requires_grad_(trains and x.is_floating_point()) for x in args]
    out = fn(*args)
    upstream = torch.arange(out.numel()).mul(7).remainder(11).sub(5).view(out.shape).to(out.dtype)
    leaves = [x for x in args if x.requires_grad]
    return [out, *(torch.autograd.grad(out, leaves, upstream) if trains else ())]


def check(compiled, reference, args, trains=True):
    found = results(compiled, args, trains)
    wide = [x.double() if x.is_floating_point() else x for x in args]
    for got, want in zip(found, results(reference, wide, trains), strict=True):
        assert (got - want).norm() <= TOLERANCE[args[0].dtype] * want.norm()
    return found


def dense(query, key, value, function):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return function(query @ key.mT / math.sqrt(query.shape[3])).softmax(-1) @ value


def matched(query, key, value, allowed=None, seed=None, dropout=0.0, is_safe=True):
    hiding = "skip" if is_safe else "replace"
    settings = "", query.shape[3] ** -0.5, dropout, is_safe, hiding, [0, 1, 2, 3]
    return attention_op.forward(query, key, value, [], allowed, seed, *settings)[0]


@pytest.mark.parametrize(
    ("simd", "dtype", "widths"),
    [
        (128, torch.float16, (19, 1)),
        (256, torch.bfloat16, (256, 40)),
        (512, torch.float32, (20, 70)),
    ],
)
def test_a_capped_window_with_grouped_heads_and_ragged_tiles(cpu, simd, dtype, widths):
    mask = blocks(lambda b, h, q, k: (k - q < 150) & (q - k < 40), 129, 301)

    def fn(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, *_: 5 * (s / 5).tanh(), mask, enable_gqa=True)

    compiled = cpu.compile(fn, options={"cpu.simd": simd, **THREE_THREADS})
    check(compiled, fn, operands(2, 4, 2, 129, 301, *widths, dtype))


def test_new_lengths_and_batches_need_no_build(cpu, monkeypatch):
    def fn(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / (h + 8))

    compiled = cpu.compile(fn, dynamic=False)
    for n, (batch, queries, keys) in enumerate([(3, 70, 200), (2, 2, 131), (5, 67, 3), (2, 40, 9)]):
        args = operands(batch, 2, 2, queries, keys, 24)
        for x in args:
            torch._dynamo.mark_dynamic(x, (0, 2))
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            torch.testing.assert_close(compiled(*args), fn(*args))
        monkeypatch.setattr(toolchain, "compile_library", lambda *_: pytest.fail("a new build"))


@WIDTHS
def test_documents_with_wide_numbers_and_rows_that_see_nothing(cpu, simd):
    own, other = torch.arange(150) // 37, torch.arange(200) // 60
    mask = blocks(lambda b, h, q, k: own[q] == other[k], 150, 200, BLOCK_SIZE=64)

    def fn(q, k, v):
        return flex.flex_attention(q, k, v, block_mask=mask)

    compiled = cpu.compile(fn, options={"cpu.simd": simd})
    (out,) = check(compiled, fn, operands(1, 2, 2, 150, 200, 17), trains=False)
    assert not out[:, :, 148:].any()


def test_tables_get_the_same_gradient_each_time_from_several_threads(cpu):
    q, k = torch.arange(150)[:, None], torch.arange(90)

    def fn(query, key, value, bias, by_distance, slopes):
        def score(s, b, h, q, k):
            return s * slopes[h] + bias[h, q, k] + by_distance[(q - k).abs() // 4]

        return flex.flex_attention(query, key, value, score)

    def reference(query, key, value, bias, by_distance, slopes):
        near = by_distance[(q - k).abs() // 4]
        return dense(query, key, value, lambda s: s * slopes[:, None, None] + bias + near)

    args = [
        *operands(3, 2, 2, 150, 90, 16),
        torch.randn(2, 150, 90),
        torch.randn(38),
        torch.rand(2),
    ]
    compiled = cpu.compile(fn, options=THREE_THREADS)
    first = check(compiled, reference, args)
    for _ in range(5):
        assert all(map(torch.equal, first, results(compiled, args, True)))


def test_a_mask_in_memory_hides_blocks(cpu):
    allowed = (torch.rand(2, 1, 140, 270) < 0.7).tril(20)
    allowed[..., 0] = True
    compiled = cpu.compile(matched, options=THREE_THREADS)
    check(compiled, matched, [*operands(2, 2, 1, 140, 270, 32), allowed])


def test_written_out_attention_spreads_a_hidden_nan(cpu):
    def fn(q, k, v, allowed):
        return matched(q, k, v, allowed, is_safe=False)

    q, k, v = operands(1, 1, 1, 20, 50, 8)
    v[0, 0, 49, 3] = math.nan
    args = q, k, v, torch.ones(1, 1, 20, 50, dtype=torch.bool).tril()
    torch.testing.assert_close(cpu.compile(fn)(*args), fn(*args), equal_nan=True)


def test_dropout_drops_the_same_weights_in_each_kernel(cpu):
    seed, (q, k, v) = torch.tensor(5), operands(1, 2, 2, 70, 40, 40)
    compiled = cpu.compile(lambda q, k, v: matched(q, k, v, None, seed, 0.25))
    kept = results(compiled, [q, k, v.clone().copy_(torch.eye(40))], True)[0] != 0
    assert 0.72 < kept.float().mean() < 0.78

    def reference(q, k, v):
        return ((q @ k.mT / math.sqrt(40)).softmax(-1) * kept / 0.75) @ v

    check(compiled, reference, [q, k, v])


def test_an_index_out_of_range_raises(cpu):
    def fn(q, k, v, table, picks):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[picks[i] + picks[j]])

    compiled, picks = cpu.compile(fn, options=THREE_THREADS), torch.arange(70) % 5
    args = [*operands(1, 2, 2, 70, 70, 8), torch.randn(9), picks]
    check(compiled, fn, args, trains=False)
    picks[69] = 5
    with pytest.raises(IndexError):
        compiled(*args)


def test_an_exported_package_takes_any_batch(tmp_path):
    def fn(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / 8)

    shapes = [{0: torch.export.Dim("batch", min=2, max=9)}] * 3
    example = tuple(operands(3, 2, 2, 70, 140, 16))
    package = spotweld.load(spotweld.export(fn, example, tmp_path / "p", dynamic_shapes=shapes))
    check(package, fn, operands(5, 2, 2, 70, 140, 16), trains=False)
