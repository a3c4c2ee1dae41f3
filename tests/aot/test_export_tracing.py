"""What torch's export leaves out of its trace: sizes of 0 and 1, and autocast."""

import json

import pytest
import torch
import torch.nn.functional as F
from shim import packages as stand_in
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld import ExportError, InputError
from spotweld.torch_shim import exporting

BF16, F16 = torch.bfloat16, torch.float16
ROWS, COLUMNS = Dim("rows", min=1, max=8), Dim("columns", min=1, max=8)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def package_of(model, args, path, shapes=None):
    return spotweld.load(spotweld.export(model, args, path, dynamic_shapes=shapes))


def test_an_in_place_foreach_runs_entry_by_entry(tmp_path):
    def fn(a, b):
        torch._foreach_add_([a, b], [b, a])
        return b * 1

    package = package_of(fn, (torch.ones(4), torch.ones(4)), tmp_path / "p")
    assert package(torch.ones(4), torch.ones(4)).tolist() == [3] * 4


WRONG_AT_ONE = {
    "equal": lambda x: x + 0 if x.shape[0] == 1 else x - x.mean(0),
    "greater": lambda x: x * 1.001 if x.shape[1] > 1 else x * 1,
    "both": lambda x: -x if x.numel() == 1 else x + 1,
    "hidden_by_zeros": lambda x: x * (2 if x.shape[0] < 2 else 3),
    "integers": lambda x: x.argmax(1) + (1 if x.shape[0] == 1 else 2),
    "argument": lambda x: (x.add_(1) if x.shape[0] == 1 else x.add_(2)).new_ones(1),
    "and_long": lambda x: -x if x.shape[0] == 1 and x.shape[1] > 6 else x + 1,
    "and_between": lambda x: (
        -x if x.shape[0] == 1 and 4 < x.shape[1] < 7 and x.shape[1] != 5 else x + 1
    ),
    "and_odd": lambda x: -x if x.shape[1] == 1 and x.shape[0] % 2 and x.shape[0] > 1 else x + 1,
    "squeeze": lambda x: x.sum(1, keepdim=True).squeeze(),
    "squeeze_dim": lambda x: x.squeeze(0) + 1,
    "squeeze_inside": lambda x: x.squeeze(0).sum(0, keepdim=True).sum(-1),
    "slice": lambda x: x[:2].sum(0),
}


@pytest.mark.parametrize("name", WRONG_AT_ONE)
def test_a_trace_that_is_wrong_at_size_one_is_refused(tmp_path, name):
    example, shapes = torch.zeros(1 if name == "equal" else 4, 3), ({0: ROWS, 1: COLUMNS},)
    with pytest.raises(ExportError, match=r"wrong where x.shape\[[01]\] is 1.*min=2"):
        spotweld.export(Calling(WRONG_AT_ONE[name]), (example,), tmp_path, dynamic_shapes=shapes)


def test_a_branch_at_size_one_counts_only_within_the_declared_range(tmp_path):
    def package(**bounds):
        return package_of(model, (x,), tmp_path, ({0: ROWS, 1: Dim("length", **bounds)},))

    model = Calling(lambda x: -x if x.shape[0] == 1 and x.shape[1] > 100 else x + 1)
    x = torch.randn(4, 9)
    with pytest.raises(ExportError, match=r"x.shape\[1\] is 101"):
        package()
    assert_close(package(max=100)(x[:1]), model(x[:1]))


def test_a_saved_program_that_squeezes_is_refused_until_it_starts_at_two(tmp_path):
    def program(least):
        shapes = ({0: Dim("rows", min=least, max=8)},)
        return torch.export.export(model, (x,), dynamic_shapes=shapes)

    model, x = Calling(WRONG_AT_ONE["squeeze"]), torch.randn(4, 3)
    with pytest.raises(ExportError, match=r"squeeze.* gives the shape \(\), not \(1,\)"):
        spotweld.export(program(1), tmp_path)
    assert_close(spotweld.load(spotweld.export(program(2), tmp_path))(x), model(x))


class Remembering(nn.Module):
    """Branches on a size of 1 to no effect, as language models do."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        if not torch.compiler.is_exporting():
            self.calls.append(x.shape)
        q = x[None, None]
        return F.scaled_dot_product_attention(q, q, q, is_causal=bool(x.shape[0] > 1))[0, 0]


def test_a_harmless_branch_is_exported_and_the_module_is_left_as_it_was(tmp_path):
    model = Remembering()
    package = package_of(model, (torch.randn(4, 8),), tmp_path, ({0: ROWS},))
    assert not model.calls
    for x in (torch.randn(1, 8), torch.randn(5, 8)):
        assert_close(package(x), model(x))


def test_a_size_at_which_the_model_fails_is_refused_in_the_call(tmp_path):
    package = package_of(lambda x: x[1] * 2, (torch.ones(4, 3),), tmp_path, ({0: ROWS},))
    assert_close(package(torch.ones(2, 3)), torch.full((3,), 2.0))
    with pytest.raises(InputError, match=r"x.shape\[0\] is 1, the model fails \(IndexError"):
        package(torch.ones(1, 3))


def test_the_rehearsal_of_a_gpus_checks_writes_nothing_twice():
    x, at = torch.zeros(3), torch.tensor([1])
    with exporting.CheckingOnTheCpu():
        assert x.index_add_(0, at, torch.ones(1)).tolist() == [0, 1, 0]
        with pytest.raises(IndexError):
            x[at + 2]


def summarised(x):
    return x.sum(0), x.mean(), x.t() @ x, x.softmax(0), F.pad(x, (0, 0, 1, 1)), x.cumsum(0)


@pytest.mark.parametrize("model", [nn.Linear(3, 2), summarised], ids=["empty", "filled"])
def test_a_dim_from_zero_takes_empty_inputs(tmp_path, model):
    package = package_of(model, (torch.ones(4, 3),), tmp_path, ({0: Dim("n", min=0, max=9)},))
    assert package.inputs[0]["smallest"] == [0, 3]
    for x in (torch.ones(0, 3), torch.randn(1, 3), torch.randn(9, 3)):
        assert_close(package(x), model(x), equal_nan=True)


@pytest.mark.parametrize(
    ("dim", "example", "least"),
    [(Dim.DYNAMIC, 1, 1), (Dim.DYNAMIC(min=1, max=9), 1, 1), (Dim.AUTO(min=0), 4, 0)],
    ids=["example", "one", "zero"],
)
def test_dims_without_a_name_reach_below_two(tmp_path, dim, example, least):
    def model(x):
        return x.sum(0)

    package = package_of(model, (torch.ones(example, 3),), tmp_path, ({0: dim},))
    assert package.inputs[0]["smallest"] == [least, 3]
    assert_close(package(torch.ones(least, 3)), torch.full((3,), float(least)))


def test_a_size_that_divides_by_another(tmp_path):
    def model(x, y):
        return x.new_ones(x.shape[0] // y.shape[0] + 2)

    args = torch.ones(12), torch.ones(3)
    package = package_of(model, args, tmp_path, [{0: Dim.AUTO(min=0)}] * 2)
    assert_close(package(torch.ones(5), torch.ones(1)), torch.ones(7))
    with pytest.raises(InputError, match=r"the model fails \(ZeroDivisionError"):
        package(torch.ones(5), torch.ones(0))


def test_an_empty_input_that_the_trace_does_not_serve_is_named(tmp_path):
    def model(x):
        return x.sum(0) + (5 if x.shape[0] == 0 else 1)

    package = package_of(model, (torch.ones(4, 3),), tmp_path, ({0: Dim("n", max=9)},))
    assert_close(package(torch.ones(1, 3)), torch.full((3,), 2.0))
    with pytest.raises(InputError, match=r"x.shape\[0\] is 0, its trace does not hold"):
        package(torch.ones(0, 3))


def test_gpu_kernels_serve_empty_inputs(tmp_path):
    def model(x):
        return x.sum(0), x.sum(), F.pad(x, (0, 0, 1, 1))

    path, xs = tmp_path / "package", [torch.ones(0, 3), torch.randn(2, 3)]
    stand_in.export(model, (xs[1],), path, ({0: Dim("n", max=4)},))
    got = stand_in.serve(path, *(("inputs", {"x": x}) for x in xs))
    assert_close(got, [list(model(x)) for x in xs])


def over_nothing(a, b, bias):
    return (
        torch.addmm(bias, a, b, beta=2), (a @ b).relu(), torch.baddbmm(bias, a[None], b[None]),
        torch.addmv(bias, b.t(), a[0]), F.linear(a, b.t(), bias).relu(),
        F.conv1d(a[:, :, None], b.t()[:, :, None], bias),
    )  # fmt: skip


def test_gemms_over_an_empty_inner_size_need_no_library(tmp_path):
    args = {"a": torch.ones(40, 0), "b": torch.ones(0, 5), "bias": torch.randn(5)}
    path = stand_in.export(over_nothing, tuple(args.values()), tmp_path / "package")
    assert json.loads((path / "manifest.json").read_text())["libraries"] == []
    assert_close(stand_in.serve(path, ("inputs", args)), [list(over_nothing(**args))])


def mixed(x):
    scores = torch.einsum("ab,cb->ac", x, x)
    with torch.autocast("cpu", enabled=False):
        exact = x @ x.t()
    q = x[None, None]
    attended = F.scaled_dot_product_attention(q, q, q, exact[None, None] / 64)
    padded = F.pad(scores[None], (1, 1), "reflect")
    return (
        (scores * 100).sin(),
        scores.float(),
        torch.tensordot(x, x, ([1], [1])),
        exact,
        attended,
        padded,
    )


class Mixed(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.layer, self.inside = nn.Linear(8, 8), inside
        self.layer.weight.data, self.layer.bias.data = torch.eye(8), torch.ones(8)

    def forward(self, x):
        if not self.inside:
            return self.layer(x), *mixed(x)
        with torch.autocast("cpu", self.inside):
            return self.layer(x), *mixed(x)


@pytest.mark.parametrize(
    ("inside", "around", "traced_under"),
    [(BF16, None, None), (None, F16, None), (None, None, BF16), (None, BF16, False)],
    ids=["inside", "around", "around_torchs_export", "around_a_saved_program"],
)
def test_autocast_gives_eagers_types_and_values(tmp_path, inside, around, traced_under):
    def autocast(dtype):
        return torch.autocast("cpu", dtype or BF16, bool(dtype))

    model, x, shapes = Mixed(inside), torch.randn(4, 8), ({0: ROWS},)
    if traced_under is None:
        with autocast(around):
            spotweld.export(model, (x,), tmp_path, dynamic_shapes=shapes)
    else:
        with autocast(traced_under):
            program = torch.export.export(model, (x,), dynamic_shapes=shapes)
        with autocast(around):
            spotweld.export(program, tmp_path)
    # Sums of these are exact in float32, so their order cannot change how they round.
    x = torch.randint(-40, 40, (7, 8)) / 32
    with autocast(around or traced_under), torch.no_grad():
        wanted = model(x)
    got = spotweld.load(tmp_path)(x)
    assert_close(got, wanted, rtol=2e-2, atol=2e-2)
    assert torch.equal(got[2], wanted[2]) and torch.equal(got[4], wanted[4])


def test_a_size_at_which_eager_would_crash_is_left_out(tmp_path):
    def fn(table, picks, offsets):
        return F.embedding_bag(picks, table, offsets, mode="max")

    args = torch.randn(9, 4), torch.arange(8), torch.tensor([0, 3, 5])
    package = package_of(fn, args, tmp_path / "p", (None, None, {0: Dim("bags", min=0, max=8)}))
    assert_close(package(*args), fn(*args))
    with pytest.raises(InputError, match="no bags"):
        package(*args[:2], args[2][:0])


def test_an_example_may_be_a_slice_of_one_row(tmp_path):
    model, args = Calling(lambda x: x.cumsum(1)[0]), (torch.randn(1, 8)[:, :3],)
    shapes, x = ({1: Dim.DYNAMIC(min=1, max=8)},), torch.randn(1, 5)
    assert_close(package_of(model, args, tmp_path / "p", shapes)(x), x.cumsum(1)[0])
    program = torch.export.export(model, args, dynamic_shapes=shapes)
    with pytest.raises(ExportError, match="in place of a slice"):
        package_of(program, args, tmp_path / "q")
