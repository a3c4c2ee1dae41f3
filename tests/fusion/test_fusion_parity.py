"""The corners of nvFuser's behaviour that its programs rely on."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import define, replayed

import spotweld
import spotweld.fusion as nv
from spotweld.fusion import DataType, FusionDefinition, FusionError, ops, rng, schedule
from spotweld.fusion.nvfuser_direct_version import Version

assert_close = torch.testing.assert_close


def plans(fd):
    return len(fd.fec._programs.all)


# Types and errors


def test_where_and_scans_keep_narrow_floats(device):
    def build(test, x, y, tiny):
        chosen = [ops.where(test, *pair) for pair in ((x, x), (x, 0.1), (x, y), (tiny, 2))]
        return [*chosen, ops.cumsum(y, 0), ops.cummax(x, 0)]

    x, y = torch.randn(600, device=device).half(), torch.ones(600, device=device).bfloat16()
    inputs = [test := x > 0, x, y, tiny := x.to(torch.float8_e5m2)]
    expected = [x, x.where(test, 0.1), x.where(test, y), tiny.float().where(test, 2).to(tiny)]
    expected += [y.float().cumsum(0).bfloat16(), x.cummax(0).values]  # sums do not stall at 256
    assert_close(define(build, inputs).validate(inputs), expected, rtol=0, atol=0)


def test_sorting_a_0d_tensor():
    x = torch.tensor(2.5)
    fd = define(lambda x: [ops.argsort(x, 0), ops.argsort(x, -1, True), *ops.topk(x, 1)], [x])
    assert_close(fd.validate([x]), [x.argsort(0), x.argsort(0), *x.topk(1)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.slice(x, [-1, 0], [2, 2]), "start_indices must not be negative"),
        (lambda x: ops.slice(x, [0, 0], [2, -1]), "at least start_indices, not -1 for 0"),
        (lambda x: ops.slice(x, [2, 0], [1, 2]), "at least start_indices, not 1 for 2"),
        (lambda x: ops.pad(x, [1, 1], 1j), "same kind as arg, Float"),
        (lambda x: ops.pad(x * 1j, [1, 1], 1.0), "same kind as arg, ComplexFloat"),
        (lambda x: ops.pad(x > 0, [1, 1], 0.5), "same kind as arg, Bool"),
        (lambda x: ops.iota(nv.define_scalar(2.0)), "length must be an integer"),
        (lambda x: ops.iota(3, 1j, 1, DataType.Double), "dtype must hold start and step"),
        (lambda x: ops.iota(3, math.inf, 1.0, DataType.Double), "start must be finite"),
        (lambda x: ops.iota(3, 0.0, nv.define_scalar(math.nan), DataType.Float), "step .* finite"),
        (lambda x: ops.iota(3, 1, nv.define_scalar(0)), "step must not be zero"),
        (lambda x: ops.topk(ops.sum(x), 0), "k must be 1"),
        (lambda x: ops.reshape(x, [ops.gcd(x.size(0), 2), -1]), "that torch runs"),
    ],
)
def test_errors_as_a_fusion_is_defined(build, message):
    with pytest.raises(FusionError, match=message):
        define(build, [torch.ones(2, 3)])


@pytest.mark.parametrize(
    "build",
    [
        lambda x: ops.permute(x, [1.0, 0.0]),
        lambda x: ops.var_mean(x, 1.0),
        lambda x: ops.sum(x, "rows"),
        lambda x: ops.cumsum(x, None),
        lambda x: x.size(0.0),
        lambda x: ops.reshape(x, [6.0]),
        lambda x: ops.cast(x, torch.half),
        lambda x: ops.sum(1.0),
        lambda x: nv.define_tensor([2.0]),
        lambda x: nv.define_tensor([2**63]),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_type_error(build):
    with pytest.raises(TypeError) as caught:
        define(build, [torch.ones(2, 3)])
    assert isinstance(caught.value, FusionError)


def test_what_nvfuser_asserts():
    x, methods = torch.ones(3), [FusionDefinition.execute, FusionDefinition.manual_execute]
    for first, second in (methods, methods[::-1]):
        assert_close(first(fd := define(ops.neg, [x]), [x]), [-x])
        with pytest.raises(AssertionError, match=f"^{second.__name__} cannot follow"):
            second(fd, [x])
        assert_close(first(fd, [x]), [-x])
    with pytest.raises(AssertionError, match="save_repro_inputs"):
        fd.last_repro_script()
    with pytest.raises(AssertionError, match="differs"):
        fd.manual_validate([x], [x])


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "order"),
    [
        ([3, 1, 2], [2, 6, 1], [None, True, True], [1, 2, 0]),  # size 1 is sorted by its stride
        ([3, 1, 2], [4, 1, 2], [True, False, None], [2, 0, 1]),
        ([5, 4, 3], [1, 0, 5], [True, None, True], [0, 1, 2]),  # stride 0 stays put
        ([2, 1, 4], [8, 8, 1], [False, None, True], [2, 1, 0]),
        ([2, 3, 4], [12, 1, 3], [True] * 3, [2, 0, 1]),
        ([1, 1], [1, 1], [None, None], [1, 0]),
    ],
)
def test_tensor_descriptors(sizes, strides, contiguity, order):
    assert nv.compute_tensor_descriptor(sizes, strides) == (contiguity, order)


def test_versions_compare_as_versions(monkeypatch):
    assert nv.version() > Version("0.0.0") and nv.__version__ == nv.version()
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.10.0")
    assert "0.9.0" < nv.version() < Version("0.11") and f"{nv.version()}" == "0.10.0"


# Sizes


def test_a_list_as_the_argument_for_a_vector():
    with FusionDefinition() as fd:
        x, shape, scale = fd.define_tensor([-1]), fd.define_vector(2), fd.define_scalar()
        fd.add_output(
            ops.reshape(x, [*shape, *fd.define_vector([1, x.size(0) // 12], DataType.Int)]) * scale
        )
    x = torch.randn(12)
    for shape in ([3, 4], (3, 4), torch.Size([2, 6]), [3, 4]):
        inputs, expected = [x, shape, 2.0], [x.view(*shape, 1, 1) * 2]
        assert_close(fd.validate(inputs, save_repro_inputs=True), expected)
    assert fd.fec.is_compiled(inputs) and "spotweld_kernel" in fd.fec.get_cuda_kernel(inputs)
    assert schedule.find_compatible_schedulers(fd.fusion, inputs) == [nv.SchedulerType.pointwise]
    assert_close(replayed(fd).manual_execute(inputs), expected)
    exec(fd.last_repro_script(), scope := {})
    assert scope["inputs"][1:] == [3, 4, 2.0]
    with pytest.raises(FusionError, match="must have 4 entries, not 5"):
        fd.execute([x, [3, 4, 1], 2.0])


def test_any_arithmetic_on_scalars_gives_a_size():
    def build(x, share, rows, wide):
        width = ops.cast(share * x.size(0), DataType.Int)
        fixed = ops.cast(ops.mul(1.5, 3), DataType.Int)
        columns = x.size(0) * ops.reciprocal(rows) - ops.cast(ops.signbit(rows), DataType.Int)
        padded = ops.pad(x, [width, ops.where(wide, fixed, 0)])
        return [padded, ops.reshape(-x, [rows, columns])]

    fd, x = define(build, [torch.ones(8), 0.5, 2, True]), torch.randn(8)
    for share, rows, wide, count in (
        (0.3, 2, True, 1),
        (0.35, 2, True, 1),  # the same width
        (0.5, 2, True, 2),
        (0.5, 4, False, 3),
        (0.3, 2, True, 3),
    ):
        expected = [F.pad(x, [int(share * 8), 4 * wide]), -x.view(rows, -1)]
        assert_close(fd.validate([x, share, rows, wide]), expected)
        assert plans(fd) == count
    with pytest.raises(FusionError, match="each of pad_widths must be finite"):
        fd.execute([x, math.nan, 2, True])


# Aliases


def test_views_of_an_input_are_aliases():
    def build(x):
        flat, rows = ops.reshape(x, [-1]), ops.slice(x, [1, 2], x.shape(), [1, 2])
        wide = ops.expand(ops.broadcast(rows, [True, False, False]), [3, -1, -1])
        turned = ops.stride_order(ops.permute(x, [1, 0]), [0, 1])
        return [x, ops.set(x), flat, wide, turned, ops.squeeze(ops.slice(x, [1, 0], [2, 99]), [0])]

    fd = define(build, [torch.ones(4, 6)])
    for shape in ((5, 6), (6, 8)):
        x = torch.randn(shape, requires_grad=True).clone()[1:]
        views = [x, x, x.view(-1), x[1:, 2::2].expand(3, -1, -1), x.T, x[1]]
        outputs = fd.validate([x])
        assert_close(outputs, views, check_stride=True)
        assert [y.data_ptr() for y in outputs] == [y.data_ptr() for y in views]
        assert not any(y.requires_grad for y in outputs)
    assert plans(fd) == 1 and "launch" not in fd.fec.get_most_recent_scheduled_ir()
    loss = (x * x).sum()
    outputs[2].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_views_of_an_output_are_aliases(dtype, device):
    def build(x):
        doubled, product = x * 2, x @ x
        flat = ops.reshape(ops.permute(x, [1, 0]), [-1])  # no strides express it
        views = [ops.permute(doubled, [1, 0]), ops.slice(flat, [2], [7]), ops.set(product)]
        return [*views, doubled, flat, product, x * 2, ops.stride_order(doubled, [0, 1]), x]

    x = torch.randn(3, 3, dtype=dtype, device=device)
    outputs = define(build, [x]).validate([x])
    storages = [y.untyped_storage().data_ptr() for y in (*outputs, x)]
    assert [storages.index(at) for at in storages] == [0, 1, 2, 0, 1, 2, 6, 7, 8, 8]
    assert outputs[7].stride() == (1, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_returning_what_overwrites_an_input(dtype):
    with FusionDefinition() as fd:
        x, y = (fd.from_pytorch(torch.ones(4, dtype=dtype)) for _ in range(2))
        fd.add_output(new := x + y)
        fd.add_output(new, x)
        for output in (x, ops.reshape(new, [2, 2]), ops.set(x), y):
            fd.add_output(output)
    x, y = torch.randn(4, dtype=dtype), torch.randn(4, dtype=dtype)
    for other in (y, x):
        old, total, before = x.clone(), x + other, other.clone()
        outputs = fd.validate([x, other])
        assert_close([x, *outputs], [total, total, total, total.view(2, 2), old, before])
        if other is y:
            assert [z.data_ptr() == x.data_ptr() for z in outputs] == [True] * 3 + [False] * 2


def test_a_kernel_that_is_scheduled_by_hand_copies():
    x = torch.randn(8)
    (output,) = define(ops.set, [x]).manual_validate([x])
    assert output.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("is_generated", [False, True])
def test_attention_follows_the_layout_of_its_query(is_generated):
    q = torch.randn(2, 5, 3, 16).transpose(1, 2)
    k = torch.randn(2, 3, 4, 16)
    fd = define(lambda q, k: ops.sdpfa_fwd(q, k, k)[0], [q, k])
    with spotweld.override({"fusion.attention": is_generated}), nv.PythonProfiler() as profiler:
        (output,) = fd.execute([q, k])
    assert_close(output, F.scaled_dot_product_attention(q, k, k))
    assert output.stride() == q.stride() and profiler.profile.segments == 1


def test_attention_that_torch_runs_follows_it_too():
    q = torch.randn(5, 3, 4).transpose(0, 1)
    fd = define(lambda q, p: ops.sdpfa_fwd(q, q, q, dropout_p=p)[0], [q, 0.0])
    assert fd.validate([q, 0.0])[0].stride() == q.stride()


# Random numbers


def test_a_seed_and_an_offset_repeat_the_stateful_draws(device):
    def draws(x, seed=None, offset=None):
        first, second = ({"rng_seed": seed, "rng_offset": seed and offset + n} for n in (0, 1))
        return [x * ops.uniform(1, 2, x.shape(), **first), ops.normal(0, 1, [7], **second)]

    x = torch.ones(5, 3, device=device)
    stateful, stateless = define(draws, [x]), define(draws, [x, 0, 0])
    for seed in (5, 2**63 - 9):
        torch.manual_seed(seed)
        found = [stateful.execute([x]) for _ in range(3)]
        expected = [stateless.execute([x, seed, offset]) for offset in (0, 2, 4)]
        assert_close(found, expected, rtol=0, atol=0)
    torch.rand(3, device=device)
    with torch.random.fork_rng():
        later = stateful.execute([x])
    assert_close(stateful.execute([x]), later, rtol=0, atol=0)
    assert not any(torch.equal(later[0], own[0]) for own in (*found, stateful.execute([x])))


def test_draws_advance_the_offset_of_a_gpus_generator(monkeypatch):
    generator = mock.Mock(initial_seed=lambda: 7, get_offset=lambda: 40)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, generator))
    assert rng._from_gpu(1, 3) == (7, 10)
    generator.set_offset.assert_called_once_with(52)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_each_replay_of_a_cuda_graph_draws_anew():
    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    (fd := define(ops.rand_like, [x])).execute([x])
    with torch.cuda.graph(graph):
        (output,) = fd.execute([x])
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not output.equal(first)


# The profile


def test_the_profile_has_library_calls_and_the_fusions_id(device):
    x = torch.randn(8, 4, device=device)
    fusion = define(lambda x: ops.argsort(-x, 0), [x]).fusion
    with nv.PythonProfiler() as profiler:
        nv.FusionExecutorCache(fusion, 7).execute([x])
    profile = profiler.profile
    assert [
        (k.segment_id, k.name, k.scheduler, k.input_bytes, k.output_bytes, k.time_ms > 0)
        for k in profile.kernel_profiles
    ] == [
        (0, "spotweld_neg", "pointwise", 128, 128, True),
        (1, "ops.argsort", "expr_eval", 128, 256, True),
    ]
    assert (profile.fusion_id, profile.segments) == (7, 2)
    profiler.reset()
    assert profiler.profile.segments == 0


def test_the_profiles_of_manual_runs_and_of_torchs():
    x = torch.randn(8)
    with nv.PythonProfiler(auto_scheduled=False) as profiler:
        define(ops.neg, [x]).manual_execute([x])
    assert (profiler.profile.fusion_id, profiler.profile.kernel_profiles[0].scheduler) == (
        0,
        "user",
    )
    with nv.PythonProfiler() as profiler:
        define(lambda x: x * 1j, [x]).execute([x])
    (segment,) = profiler.profile.kernel_profiles
    assert (segment.scheduler, segment.input_bytes, segment.output_bytes) == ("expr_eval", 32, 64)
