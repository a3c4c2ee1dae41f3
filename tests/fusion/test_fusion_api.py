"""Definitions, executors, scheduling by hand and the manual of spotweld.fusion."""

import re
import unittest

import fusion_sweep
import numpy
import pytest
import torch
from fusion_cases import define, replayed
from shim import Shim
from support import ROOT

import spotweld
import spotweld.fusion as nv
from spotweld import OptionError
from spotweld.fusion import (
    CompileParams,
    DataType,
    FusionDefinition,
    FusionError,
    KernelExecutor,
    LaunchParams,
    SchedulerType,
    ops,
    programs,
    schedule,
)
from spotweld.ir.printing import format_plan

assert_close = torch.testing.assert_close
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def shim(monkeypatch):
    shim = Shim()
    monkeypatch.setattr(programs, "target_for", shim.choose_target)
    return shim


def softmax(x):
    weights = ops.exp(x - ops.max(x, -1, True))
    return weights / ops.sum(weights, -1, True)


def adder(x=None):
    x = torch.ones(2, 3) if x is None else x
    return define(ops.add, [x, x])


def plans(fd):
    return len(fd.fec._programs.all)


def test_the_manual_runs():
    text = (ROOT / "docs" / "fusion.md").read_text()
    examples, scope = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    assert len(examples) >= 5
    for example in examples:
        exec(example, scope)
    assert [name for name in ops.__all__ if not re.search(rf"\b{name}\b", text)] == []


# Definitions


def test_guards_nest_and_restore():
    outer, inner = nv.Fusion(), nv.Fusion()
    guard = nv.FusionGuard(outer)
    x = nv.define_tensor([-1])
    second = nv.FusionGuard(inner)
    with pytest.raises(FusionError, match=r"ops.neg: arg .* is from another"):
        ops.neg(x)
    del second
    y = ops.neg(x)
    del guard
    with pytest.raises(FusionError, match="needs an active fusion"):
        ops.neg(x)
    assert (outer.vals(), inner.vals()) == ([x, y], [])
    assert x.uses() == [y.definition()] and y.definition().inputs() == [x]
    outer.add_output(y)
    with pytest.raises(FusionError, match="never passed to add_input"):
        nv.FusionExecutorCache(outer)
    outer.add_input(x)
    for value, message in ((x, "already an input"), (y, "must not be computed")):
        with pytest.raises(FusionError, match=message):
            outer.add_input(value)
    assert (outer.inputs(), outer.outputs()) == ([x], [y])
    assert "T1: Float[-1] = ops.neg(T0)" in outer.print_math()


def test_equal_definitions():
    def scaled(factor):
        return define(lambda x: x * factor, [torch.ones(2)]).fusion

    assert scaled(2.0) == scaled(numpy.float64(2))
    assert scaled(float("nan")) == scaled(float("nan"))
    assert scaled(2.0) != scaled(2) and scaled(0.0) != scaled(-0.0)


def test_a_number_cannot_bring_code_into_a_script():
    class Sly(float):
        def __repr__(self):
            return "print('run')"

    assert "rhs=2.0" in repr(define(lambda x: x * Sly(2), [torch.ones(2)]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fd: fd.define_tensor([-2]), "shape must be a list of integers of at least -1"),
        (lambda fd: fd.define_tensor([2], [True, True]), "contiguity must be"),
        (lambda fd: fd.define_tensor([2, 2], stride_order=[0, 0]), "must be a permutation"),
        (lambda fd: fd.define_tensor([2], dtype=torch.float32), "dtype must be a DataType"),
        (lambda fd: fd.define_tensor([2], [1, 1]), "strides must have 1 entries, not 2"),
        (lambda fd: fd.define_scalar("1"), "not a str"),
        (lambda fd: fd.define_scalar(1j, DataType.Float), "must be real"),
        (lambda fd: fd.define_vector(-1), "at least 0"),
        (lambda fd: fd.define_vector([2, -2]), "integers of at least -1"),
        (lambda fd: fd.from_pytorch(torch.ones(2, dtype=torch.int8)), "not torch.int8"),
        (lambda fd: fd.add_output(fd.define_scalar()), "must be a tensor"),
        (lambda fd: fd.add_output(x := -fd.define_tensor([2]), x), "must be an input tensor"),
        (lambda fd: fd.define_tensor([2]).split(0, 2), "parameter record"),
        (lambda fd: fd.define_tensor([2]).set_memory_type(nv.MemoryType.shared), "loop transforms"),
        (lambda fd: fd.sched.inline_most(), "parameter record"),
    ],
)
def test_errors_in_a_definition(call, message):
    with pytest.raises(FusionError, match=message), FusionDefinition() as fd:
        call(fd)
    with pytest.raises(NotImplementedError, match="empty"):
        fd.execute([])
    with pytest.raises(FusionError, match="needs an active fusion"):
        fd.define_tensor([2])


def test_a_misspelt_keyword_is_named():
    with (
        pytest.raises(TypeError, match=r"^define_tensor\(shape, .*'dtyp'"),
        FusionDefinition() as fd,
    ):
        fd.define_tensor([2], dtyp=DataType.Half)


def test_repro_scripts():
    inputs = [torch.randn(6, 5)[1:, ::2].T, torch.tensor([2, 1]), float("-inf")]
    fd = define(lambda x, i, s: ops.maximum(ops.index_select(x, i, 0), s), inputs)
    with pytest.raises(FusionError, match="save_repro_inputs"):
        fd.last_repro_script()
    (output,) = fd.execute(inputs, save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for(inputs)
    exec(fd.last_repro_script(), scope := {})
    assert scope["fd"].fusion == fd.fusion and scope["inputs"][0].stride() == inputs[0].stride()
    assert scope["outputs"][0].shape == output.shape


def test_validate_notices_a_difference():
    x = torch.ones(2, 3)
    assert_close(adder().validate([x, x], [x * 2]), [x * 2])
    with pytest.raises(FusionError, match="output 0 differs"):
        adder().validate([x, x], [x * 2.001])
    with pytest.raises(FusionError, match="1 entries, not 0"):
        adder().validate([x, x], [])


def test_tolerances_are_those_of_validate():
    x = torch.full((2, 3), 100.0)
    fd = define(lambda x: [x, ops.cast(x, DataType.Half), x > 0], [x])
    (atol, rtol), half, exact = nv.get_val_tolerances(fd.fusion, [x])
    assert 0 < rtol < half[1] < 0.01 and atol == 100 * rtol and exact == (0, 0)
    fd.validate([x], [x + atol, x.half(), x > 0])
    with pytest.raises(FusionError, match="output 0 differs"):
        fd.validate([x], [x + 3 * atol, x.half(), x > 0])


# Calls


def test_one_plan_serves_many_shapes(device):
    fd = define(lambda x, bias: softmax(x + bias), [torch.ones(2, 3), torch.ones(3)])
    for rows, columns in ((8, 8), (5, 40), (3, 7)):
        inputs = [torch.randn(rows, columns, device=device), torch.randn(columns, device=device)]
        assert_close(fd.execute(inputs), [(inputs[0] + inputs[1]).softmax(-1)])
    assert plans(fd) == 1 and fd.fec.is_compiled(inputs)
    assert fd.fec.get_most_recent_scheduled_ir().count("launch") == 1
    assert fd.fec.get_scheduled_ir(inputs, tensor_transforms=True).startswith("n0:")


def test_any_layout_is_right_whatever_was_declared():
    fd, base = adder(), torch.randn(8, 8)
    layouts = [base[:4, :4], base[1:5, 1:5].T, base[0, :4].expand(4, 4), base[:1, ::2]]
    for x in [*layouts, base.as_strided((4, 4), (1, 1))]:
        (output,) = fd.execute([x, layouts[0]])
        assert_close(output, x + layouts[0])
        assert output.stride() == ((1, 4) if x is layouts[1] else (4, 1))
    assert fd.execute([base[:0], base[:0]])[0].shape == (0, 8)


def test_a_slice_of_the_sweep():
    fusion_sweep.check(torch.bfloat16, "gaps", "cpu")
    fusion_sweep.check(torch.bool, "expanded", "cpu", fusion_sweep.pointwise)


def test_calls_that_differ_only_in_strides_or_mode():
    square, fd = torch.randn(4, 4), adder()
    for x in (square, square.T, square, torch.nn.Parameter(square.T), square.T):
        assert_close(fd.execute([x, square]), [x + square])
        with torch.inference_mode():
            assert_close(fd.execute((x.clone(), square)), [x + square])
    assert plans(fd) == 2


def test_torch_compile_runs_a_fusion_between_its_graphs(recwarn):
    fd, x = adder(), torch.ones(2, 3)
    compiled = torch.compile(lambda x: fd.execute([x + 1, x])[0] * 2, backend="eager")
    assert_close(compiled(x), x * 6)
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]


def test_a_fusion_without_tensors():
    fd = define(lambda n: ops.iota(n), [3])
    assert [fd.execute([n])[0].tolist() for n in (3, 3, 2, 0)] == [[0, 1, 2], [0, 1, 2], [0, 1], []]


def test_outputs_take_no_gradients():
    x = torch.randn(3, 3, requires_grad=True)
    outputs = define(lambda x: [x, ops.stride_order(x, [0, 1]), x @ x], [x]).execute([x])
    assert_close(outputs, [x, x, x @ x])
    assert [y.stride() for y in outputs] == [(3, 1), (1, 3), (3, 1)]
    assert not any(y.requires_grad for y in outputs)


def test_integer_arguments_as_sizes():
    with FusionDefinition() as fd:
        x, shape = fd.define_tensor([-1]), fd.define_vector(2)
        fd.add_output(ops.reshape(x, shape) * fd.define_scalar(2, DataType.Int32))
    x = torch.randn(24)
    for shape in ((2, 12), (4, 6), (-1, 8)):
        assert_close(replayed(fd).execute([x, *shape]), fd.execute([x, *shape]))
        assert_close(fd.execute([x, *shape]), [x.view(shape) * 2])
    assert plans(fd) == 2
    with pytest.raises(
        FusionError, match=r"elements of \[24\], not be \[5, 5\] \(defined at .*api"
    ):
        fd.execute([x, 5, 5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: [x], "must have 3 entries, not 1"),
        (lambda x: x.new_ones(3), "inputs must be a list, not a Tensor"),
        (lambda x: [x, 1.0, 1], "input 1 must be a tensor, not a float"),
        (lambda x: [x, x.double(), 1], "input 1 must be of dtype torch.float32, not torch.float64"),
        (lambda x: [x[0], x, 1], "input 0 must be of rank 2, not 1"),
        (lambda x: [x, x[:, :2], 1], r"input 1 must be of shape \[-1, 3\], not \[2, 2\]"),
        (lambda x: [x, x.new_ones(4, 3), 1], r"broadcast, not \[2, 3\] and \[4, 3\]"),
        (lambda x: [x, x.to("meta"), 1], "input 1 must be on a CPU or a GPU, not on meta"),
        (lambda x: [x, x.to_sparse(), 1], "input 1 must be a strided tensor"),
        (lambda x: [x, (x * 1j).conj().imag, 1], "resolve_neg"),
        (lambda x: [x, x, 1.5], "input 2 must be an int, not a float"),
        (lambda x: [x, x, x], "input 2 must be an int, not a Tensor"),
        (lambda x: [x, x, 2**31], "input 2 must be within the range of Int32"),
    ],
)
def test_bad_arguments_after_good_ones(change, message):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, 3])
        fd.add_output(a + b + fd.define_scalar(DataType.Int32))
    x = torch.ones(2, 3)
    assert_close(fd.execute([x, x, numpy.int64(1)]), fd.execute([x, x, 1]))
    with pytest.raises(FusionError, match=message):
        fd.execute(change(x))


def test_devices_and_switches(monkeypatch):
    fd, x = adder(), torch.ones(2, 3)
    assert_close(fd.execute([x, x], device="cpu", _enable_options=["kernel_profile"]), [x * 2])
    with pytest.raises(FusionError, match="input 0 must be on cuda:0, as `device` asks, not cpu"):
        fd.execute([x, x], device="cuda:0")
    with pytest.raises(FusionError, match="device must be"):
        fd.execute([x, x], device="abacus")
    with pytest.raises(OptionError, match=r"_disable_options may name .* not 'fmaa'"):
        fd.execute([x, x], _disable_options=["fmaa"])
    for y in (x, torch.ones(4, 3)):
        assert_close(fd.execute([y, y], _disable_options=["kernel_reuse"]), [y * 2])
    assert plans(fd) == 3
    exact = define(ops.exp, [x]).fusion.print_kernel()
    monkeypatch.setenv("NVFUSER_ENABLE", "fast_math,something_else")
    assert define(ops.exp, [x]).fusion.print_kernel() != exact


def test_an_override_reaches_a_fusion_that_has_run():
    fd, x = adder(), torch.ones(2, 3)
    fd.execute([x, x])
    with spotweld.override({"cpu.simd": 128, "cudagraphs.enabled": True}):
        assert_close(fd.execute([x, x]), [x * 2])
        options = fd.fec._programs.latest.executable.options
    fd.execute([x, x])
    assert options.cpu.simd == 128 and not options.cudagraphs.enabled
    assert plans(fd) == 2 and fd.fec._programs.latest is fd.fec._programs.all[0]


def test_overwriting_inputs(device):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(total := x + ops.permute(y, [1, 0]), x)
        fd.add_output(total)
        fd.add_output(y * x)
    for pick in (lambda m: (m[0], m[1]), lambda m: (m[0], m[0])):
        x, y = pick(torch.randn(2, 9, 9, device=device))
        expected, version = [x + y.T, y * x], x._version
        assert_close(fd.validate([x, y]), expected)
        assert_close(x, expected[0])
        assert x._version > version
    with pytest.raises(FusionError, match="input 0 is overwritten, so its elements must not share"):
        fd.execute([x[0].expand(9, 9), y])
    with pytest.raises(FusionError, match=r"must have its shape, \[1, 9\], not \[9, 9\]"):
        fd.execute([x[:1], y])


def test_swapping_inputs():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        fd.add_output(a, b)
        fd.add_output(b, a)
    pairs, apart = torch.arange(8.0).view(4, 2), torch.arange(8.0).view(2, 4)
    assert fd.execute([*pairs.T]) == [] == replayed(fd).execute([*apart])
    assert_close(pairs, torch.arange(8.0).view(4, 2).flip(1))
    assert_close(apart, torch.arange(8.0).view(2, 4).flip(0))


def test_segment_set_and_the_profiler(device):
    x = torch.randn(4, 8, device=device)
    fd = define(lambda x: ops.sum(ops.segment_set(x * 2), 1), [x])
    with nv.PythonProfiler() as profiler:
        fd.execute([x])
        assert_close(fd.execute([x]), [(x * 2).sum(1)])
    fd.execute([x])
    profile = profiler.profile
    facts = [(k.scheduler, k.input_bytes, k.output_bytes) for k in profile.kernel_profiles]
    assert facts == [("pointwise", 128, 128), ("reduction", 128, 16)]
    assert profile.segments == 2 and profile.kernel_time_ms > 0


def test_cuda_text_without_a_gpu():
    inputs = [torch.empty(64, 512, device="meta"), torch.tensor(2.0)]
    cache = nv.FusionExecutorCache(define(lambda x, s: softmax(x * s), inputs).fusion)
    text = cache.get_cuda_kernel(inputs)
    assert text.count("spotweld_kernel") == 1 and cache.get_most_recent_scheduled_ir() is None
    whole = cache.get_cuda_kernel(inputs, intrinsic_code=True)
    assert whole.endswith(text) and "namespace sw" in whole


def test_a_cpu_scalar_reaches_a_gpu_kernel_as_a_number():
    inputs = [torch.empty(8, device="meta"), torch.tensor(2.0)]
    definition = programs.Definition(define(ops.mul, inputs).fusion)
    made = programs.specialize(definition, inputs, "cuda:0")
    plan = format_plan(programs.plan_for(definition, made, programs.switches.resolve()))
    assert "item" in plan and plan.count("load(") == 1


@needs_gpu
def test_cpu_scalars_mix_with_gpu_tensors():
    x, scale = torch.randn(8, device="cuda"), torch.tensor(2.0)
    assert_close(define(ops.mul, [x, scale]).execute([x, scale], device=0), [x * 2])
    with pytest.raises(FusionError, match="input 1 must be on cuda:0, as input 0 is, not cpu"):
        adder(x).execute([x, x.cpu()])


def test_lru_caches():
    cache, fusions = nv.LRUCache(2), [adder(torch.ones([2] * n)).fusion for n in (1, 2, 1, 3, 2)]
    found = list(map(cache.cache_compile, fusions))
    assert found[0] is found[2] and found[1] is not found[4]
    assert cache.stats() == "2 of at most 2 fusions, 5 lookups, 1 hits"
    cached = nv.LruFusionCache(max_fusions=4)(adder)
    assert cached().fec is cached().fec and cached.num_fusions() == 1
    assert_close(cached().execute([torch.ones(2, 3)] * 2), [torch.full((2, 3), 2.0)])


def test_pytorch_utils():
    utils, tries = nv.pytorch_utils, []
    assert utils.torch_dtype_to_nvfuser_dtype(torch.bfloat16) is DataType.BFloat16
    assert utils.torch_dtype_to_nvfuser_dtype(int) is DataType.Int
    assert utils.python_scalar_to_nvfuser_dtype(True) is DataType.Bool

    @utils.retry_on_oom_or_skip_test
    def greedy():
        tries.append(1)
        raise torch.OutOfMemoryError

    with pytest.raises(unittest.SkipTest):
        greedy()
    assert len(tries) == 2


# Scheduling by hand


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: x + 1, ["pointwise"]),
        (lambda x: x + ops.permute(x, [1, 0]), ["pointwise", "transpose"]),
        (lambda x: ops.pad(x, [1, 1]), ["pointwise", "resize"]),
        (lambda x: ops.sum(x, 0), ["reduction"]),
        (softmax, ["inner_persistent"]),
        (lambda x: [softmax(x), ops.sum(x, 0)], ["inner_outer_persistent"]),
        (lambda x: x @ x, ["expr_eval"]),
        (lambda x: x @ x + 1, []),
    ],
)
def test_compatible_schedulers(build, expected, shim):
    x = torch.empty(256, 256)
    fusion = define(build, [x]).fusion
    assert [kind.name for kind in schedule.find_compatible_schedulers(fusion, [x])] == expected
    fits, reason = schedule.can_schedule(fusion, SchedulerType.matmul, [x])
    assert not fits and "must be" in reason


def test_edited_parameters_reach_the_launch(shim):
    x = torch.randn(64, 64)
    fd = adder(x)
    params = schedule.compute_heuristics(fd.fusion, SchedulerType.pointwise, [x, x])
    params.vectorization_factor, params.unroll, params.lparams.bdimx = 2, 4, 64
    assert_close(fd.manual_execute([x, x], params), [x * 2])
    assert (shim.launched[-1].threads, shim.launched[-1].blocks) == (64, 64 * 64 // (2 * 4 * 64))
    schedule.schedule(fd.fusion, SchedulerType.pointwise, params)
    params.vector = 3
    with pytest.raises(FusionError, match=r"no schedule .*'vector': 3"):
        fd.manual_execute([x, x], params)
    fd.manual_validate([x, x])
    nv.FusionExecutorCache(fd.fusion, auto_schedule=False).execute([x, x])
    nv.FusionExecutorCache(fd.fusion).execute([x, x])
    assert [grid.threads == 64 for grid in shim.launched] == [True, True, True, False]
    with pytest.raises(AttributeError, match=r"no parameter 'speed'; .* unroll"):
        params.speed = 1
    with pytest.raises(FusionError, match="cannot follow manual_execute"):
        fd.execute([x, x])


def test_kernel_executor_keeps_to_its_constraints(shim):
    x = torch.randn(6, 1024)
    fusion, executor = define(softmax, [x]).fusion, KernelExecutor()
    assert not executor.is_compiled()
    launch, build = LaunchParams(-1, -1, -1, 128, 1, 1), CompileParams(maxrregcount=70)
    executor.compile(fusion, [x], launch, build, SchedulerType.inner_persistent)
    assert_close(executor.run([x]), [x.softmax(-1)])
    assert shim.launched[-1].threads == 128 and "SW_MAX_REGISTERS(64)" in shim.launched[-1].source
    assert_close(executor.run([x], LaunchParams(gdimx=2, bdimy=3)), [x.softmax(-1)])
    assert (shim.launched[-1].blocks, shim.launched[-1].threads) == (2, 384)
    assert executor.is_compiled() and not executor.is_programmatic_dependent_launch_enabled()
    assert "SW_MAX_REGISTERS(64)" in fusion.print_kernel(build)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"launch_constraints": LaunchParams(bdimx=4096)}, "no schedule .*'threads_x': 4096"),
        ({"launch_constraints": LaunchParams(gdimx=999)}, "no schedule .*'gdimx': 999"),
        ({"launch_constraints": LaunchParams(bdimz=2)}, "bdimz must be -1 or 1"),
        ({"compile_params": CompileParams(maxrregcount=8)}, "from 32 to 255, not 8"),
        ({"compile_params": CompileParams(device="cuda:0")}, "must be on cuda:0"),
        ({"scheduler_type": SchedulerType.reduction}, "must be pointwise .* not reduction"),
    ],
)
def test_impossible_constraints(settings, message, shim):
    with pytest.raises(FusionError, match=message):
        KernelExecutor().compile(adder().fusion, [torch.ones(2, 3)] * 2, **settings)


def test_wide_indices_on_demand(device):
    x, executor = torch.randn(6, 1024, device=device), KernelExecutor()
    fusion, wide = define(softmax, [x]).fusion, CompileParams(index_type=DataType.Int)
    assert "using I = i64" in fusion.print_kernel(wide) and "I = i64" not in fusion.print_kernel()
    executor.compile(fusion, [x], None, wide)
    assert_close(executor.run([x]), [x.softmax(-1)])
    (launcher,) = executor._compiled.latest.executable.launchers
    assert "using I = i64" in launcher.likely.sources[0]


def test_records_by_nvfusers_names(shim):
    x = torch.randn(64, 64)
    fd, params = adder(x), nv.PointwiseParams()
    params.vectorization_factor, params.unroll_factor_inner, params.unroll_factor_outer = 2, 2, 2
    params.lparams.bdimx = 64
    assert_close(fd.manual_execute([x, x], params), [x * 2])
    assert shim.launched[-1].blocks == 64 * 64 // (2 * 4 * 64)
    rows = define(softmax, [x]).fusion
    found = schedule.compute_heuristics(rows, SchedulerType.inner_persistent, [x])
    assert isinstance(found, nv.ReductionParams)
    with pytest.raises(FusionError, match="must be pointwise for this fusion, not matmul"):
        fd.manual_execute([x, x], nv.MatmulParams())


def test_dumps_and_line_tables(shim, monkeypatch, tmp_path, capsys):
    pytest.importorskip("cuda.bindings")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(
        "NVFUSER_DUMP", "cuda_kernel,cuda_to_file,launch_param,fusion_ir,ptx,host_ir"
    )
    adder().execute([torch.ones(2, 3)] * 2)
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("op=add", "launch (", "2 blocks of", "spotweld_kernel"))
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".cu", ".ptx"]
    assert programs.switches.resolve(["kernel_lineinfo"]).options.build.debug_info == "lines"


def test_constraints_on_a_cpu():
    x, executor = torch.ones(1, 1).expand(2**16, 2**16), KernelExecutor()
    with pytest.raises(FusionError, match="needs a call of compile first"):
        executor.run([x, x])
    with pytest.raises(FusionError, match="index_type must be Int for 4294967296 elements"):
        executor.compile(adder().fusion, [x, x], None, CompileParams(index_type=DataType.Int32))
    with pytest.raises(FusionError, match=r"parameters are \['simd', 'workers'\]"):
        executor.compile(adder().fusion, [x, x], LaunchParams(bdimx=128))


def test_verbose_builds_report_registers(shim, capsys):
    pytest.importorskip("cuda.bindings")
    adder().fusion.print_kernel(CompileParams(enable_ptxas_verbose=True))
    assert "registers" in capsys.readouterr().out
