"""What eager refuses is refused when compiled, and its valid neighbours give eager's values."""

import pytest
import torch
import torch.nn.functional as F
from shim import DeviceFault
from support import NAN, PLATFORMS

import spotweld

# Each with good data, and then bad data of the same shape.
DATA = {
    "index_add": (lambda x, i: x.index_add(1, i, x[:, :2], alpha=2), [3, 3], [0, -1], [4, 0]),
    "index_add_": (lambda x, i: x.index_add_(1, i, x[:, :2] * 2), [3, 0], [0, -1]),
    "index_copy": (lambda x, i: x.index_copy(1, i, x[:, :2]), [3, 0], [0, -1]),
    "scatter": (lambda x, i: x.scatter(1, i[None], 1.0), [3, 0], [0, -1]),
    "scatter into one": (lambda x, i: x[:, :1].scatter_add(1, i[:, None], x), [0, 0], [0, 1]),
    "gather": (lambda x, i: x.gather(1, i[None]), [3, 0], [0, -1]),
    "select from one": (lambda x, i: x[:1].index_select(0, i), [0, 0], [0, 1], [-1, 0]),
    "select from a broadcast": (lambda x, i: x[:1].expand(3, 4)[i], [2, -3], [0, 3]),
    "select from a constant": (lambda x, i: x.new_ones(3)[i], [2, -3], [0, 3]),
    "embedding": (lambda x, i: F.embedding(i, x), [1, 0], [0, -1]),
    "one_hot": (lambda x, i: F.one_hot(i, 4) * x, [3, 0], [0, -1], [4, 0]),
    "classes": (lambda x, i: F.cross_entropy(x, i), [3, -100], [0, -1], [4, 0]),
    "one class": (lambda x, i: F.cross_entropy(x[:, :1], i), [0, 0], [0, 1]),
    "multi_margin": (lambda x, i: F.multi_margin_loss(x, i, weight=x[0]), [3, 0], [0, -1]),
    "multilabel": (F.multilabel_margin_loss, [[3, 0, -1, 1]] * 2, [[0, -1, 7, 0]] * 2),
    "unpool": (lambda x, i: F.max_unpool1d(x[:, :2], i, 2), [[0, 3], [1, 2]], [[0, 4], [1, 2]]),
    "binary labels": (
        lambda x, y: F.binary_cross_entropy(x[0, :2], y), [0.0, 1], [0, 1.1], [-1.0, 1], [NAN, 0],
    ),
    "probabilities": (
        lambda x, p: F.binary_cross_entropy(p, x[0, :2], x[1, :2], reduction="none"),
        [0.0, 1], [0, 1.1], [NAN, 0],
    ),
    "bernoulli": (lambda x, p: torch.bernoulli(p), [0.0, 1], [0, 1.1], [-0.1, 0]),
}  # fmt: skip


@pytest.mark.parametrize("name", DATA)
def test_good_data_gives_eagers_values(device_platform, name):
    fn, good, *_ = DATA[name]
    device_platform.check(fn, device_platform.randn(2, 4).sigmoid(), device_platform.tensor(good))


@pytest.mark.parametrize("where", ["cpu", "shim"])
@pytest.mark.parametrize("name", DATA)
def test_bad_data_is_an_error(where, name):
    fn, _, *bad = DATA[name]
    compiled = PLATFORMS[where]().compile(fn)
    for data in map(torch.tensor, bad):
        with pytest.raises((IndexError, RuntimeError)):
            fn(torch.rand(2, 4), data)
        with pytest.raises((spotweld.SpotweldError, DeviceFault), match=r"out of|between 0 and 1"):
            compiled(torch.rand(2, 4), data)


def test_a_package_checks_binary_labels(tmp_path):
    def loss(p, labels):
        return F.binary_cross_entropy(p, labels)

    p, labels = torch.rand(2, 40)
    package = spotweld.load(spotweld.export(loss, (p, labels), tmp_path / "package"))
    torch.testing.assert_close(package(p, labels), loss(p, labels))
    with pytest.raises(spotweld.SpotweldError, match="between 0 and 1"):
        package(p, labels + 1)


ARGUMENTS = {
    "a filling too large": lambda x, i: x.half().masked_fill(x > 0, -1e9),
    "a constant too large": lambda x, i: x + torch.full((4,), 300, dtype=torch.int8),
    "a padding too large": lambda x, i: F.pad(x.half(), (1, 1), value=1e9),
    "a bound too large": lambda x, i: x.half().clamp(max=1e9),
    "draws too large": lambda x, i: x + torch.randint(0, 300, (4,), dtype=torch.uint8),
    "a negative power": lambda x, i: i**-1,
    "fractional indices": lambda x, i: x.index_select(1, i.float()),
    "too few labels": lambda x, i: F.nll_loss(x.view(1, 2, 2, 2), i.view(1, 1, 2)),
    "a source of another type": lambda x, i: x.index_add(1, i, x[:, :2].double()),
    "a softmax of integers": lambda x, i: i.softmax(0),
    "the largest of none": lambda x, i: x[:0].max(),
    "a resize of integers": lambda x, i: F.interpolate(i[None, None], 3, mode="linear"),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_bad_arguments_raise_eagers_own_error(name):
    fn, args = ARGUMENTS[name], (torch.rand(2, 4), torch.tensor([0, 1]))
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*args)
    with pytest.raises(eager.type) as ours:
        torch.compile(fn, backend="spotweld")(*args)
    assert str(eager.value) in str(ours.value)


def test_numbers_at_the_limits_and_outputs_that_fit(device_platform):
    def fn(x, i, low, high, taken):
        torch.aminmax(x, dim=0, out=(low, high))
        torch.take(x, i, out=taken)
        torch.take(low[:2], i, out=low[2:])
        return x.half().masked_fill(x > 0, -65504), i.byte().masked_fill(i > 0, -1)

    on = device_platform
    on.check(fn, on.randn(2, 4), on.tensor([0, 1]), on.randn(4), on.randn(4), on.randn(2))
