"""Other systems' names."""

import warnings

import pytest
import torch
from stacked import Model, is_symbolic

import spotweld
from spotweld import compat
from spotweld.compat import aitemplate, cache_dit, cosmos, inductor
from spotweld.options import resolve, sources
from spotweld.options.inductor import INDUCTOR
from spotweld.options.record import DEFINITIONS

# Every setting of Inductor 2.2, and those that cache-dit writes. A group's name starts its lines.
INDUCTOR_NAMES = """
: implicit_fallbacks fx_graph_cache fx_graph_remote_cache force_disable_caches autotune_local_cache
: search_autotune_cache max_autotune max_autotune_pointwise max_autotune_gemm benchmark_fusion
: max_autotune_gemm_backends coordinate_descent_tuning coordinate_descent_search_radius
: coordinate_descent_check_all_directions inplace_buffers allow_buffer_reuse reorder_for_locality
: memory_planning memory_pool max_fusion_size aggressive_fusion realize_reads_threshold
: realize_acc_reads_threshold realize_bytes_threshold max_pointwise_cat_inputs split_reductions
: unroll_reductions_threshold epilogue_fusion epilogue_fusion_first prologue_fusion use_mixed_mm
: force_mixed_mm force_fuse_int_mm_with_mul dce constant_and_index_propagation pattern_matcher
: joint_graph_constant_folding always_keep_tensor_constants split_cat_fx_passes permute_fusion
: efficient_conv_bn_eval_fx_passes pre_grad_fusion_options post_grad_fusion_options conv_1x1_as_mm
: shape_padding layout_optimization force_layout_optimization keep_output_stride freezing
: freezing_discard_parameters pre_grad_custom_pass post_grad_custom_pre_pass fallback_random
: post_grad_custom_post_pass compile_threads size_asserts assert_indirect_indexing nan_asserts
: debug_index_asserts debug_check_inf_and_nan save_args benchmark_harness benchmark_kernel debug
: debug_fusion comment_origin enabled_metric_tables verbose_progress disable_progress cpp_wrapper
: developer_warnings warn_mix_layout profile_bandwidth profile_bandwidth_regex intra_node_bw
: profile_bandwidth_output profiler_mark_wrapper_call reorder_for_compute_comm_overlap
: reorder_for_compute_comm_overlap_passes inter_node_bw estimate_op_runtime dynamic_scale_rblock
: pick_loop_orders unbacked_symint_fallback disable_cpp_codegen generate_intermediate_hooks
: debug_ir_traceback worker_start_method autotune_in_subproc autotune_multi_device _profile_var
: is_nightly_or_source _save_config_ignore global_cache_dir group_fusion batch_fusion
: static_weight_shapes kernel_name_max_ops _raise_error_for_testing
triton.: autotune_pointwise spill_threshold cudagraphs cudagraph_trees persistent_reductions
triton.: slow_path_cudagraph_asserts fast_path_cudagraph_asserts debug_sync_graph debug_sync_kernel
triton.: store_cubin dense_indexing max_tiles max_block divisible_by_16 use_block_ptr
triton.: tiling_prevents_pointwise_fusion tiling_prevents_reduction_fusion codegen_upcast_to_fp32
triton.: unique_kernel_names descriptive_names skip_cudagraph_warmup autotune_cublasLt
triton.: cudagraph_trees_history_recording inject_relu_bug_TESTING_ONLY
cpp.: max_horizontal_fusion_size weight_prepack enable_unsafe_math_opt_flag cxx threads simdlen
cpp.: enable_kernel_profile dynamic_threads vec_isa_ok min_chunk_size descriptive_names
cpp.: no_redundant_loops fallback_scatter_reduce_sum inject_relu_bug_TESTING_ONLY
cpp.: inject_log1p_bug_TESTING_ONLY
cuda.: use_fast_math compile_opt_level arch enable_debug_info enable_ptxas_info cutlass_dir version
cuda.: cutlass_max_profiling_configs cutlass_only_evt_capable_ops cuda_cxx enable_cuda_lto
trace.: enabled debug_dir fx_graph fx_graph_transformed ir_pre_fusion ir_post_fusion output_code
trace.: graph_diagram draw_orig_fx_graph debug_log info_log compile_profile upload_tar
trace.: dot_graph_shape
aot_inductor.: debug_compile output_path serialized_in_spec serialized_out_spec abi_compatible
"""
AITEMPLATE_NAMES = """
AIT_: BUILD_CACHE_DIR BUILD_CACHE_MAX_MB FORCE_PROFILER_CACHE MULTISTREAM_MODE USE_FAST_MATH
AIT_: MULTISTREAM_EXTRA_STREAMS MULTISTREAM_MAX_MEM_PARALLEL_OPS USE_TANH_FOR_SIGMOID COMPILER_OPT
AIT_: NVCC_CCBIN CUDA_DEBUG_LEVEL ENABLE_PTXAS_INFO TIME_COMPILATION ENABLE_STANDALONE
AIT_: ALLOW_CUTLASS_SM90_KERNELS FORCE_CUTLASS_SM90_KERNELS ENABLE_CUDA_LTO USE_CMAKE_COMPILATION
AIT_: BUILD_CACHE_SKIP_PROFILER ENABLE_INCLUDE_FROM_SOURCETREE ENABLE_CUDA_SOURCE_NAVIGATION_FIX
AIT_: PLOT_SHORTEN_TENSOR_NAMES BUILD_CACHE_SKIP_PERCENTAGE
: FORCE_PROFILE CUTLASS_DEBUG_TRACE_LEVEL
"""
# Two values for each name that is no switch or count.
SAMPLES = {
    "max_autotune_gemm_backends": ["ATEN", "ATEN,TRITON"],
    "memory_pool": ["none", "intermediates"],
    "cpp.simdlen": [256, 512],
    "cpp.cxx": [(None, "absent", "g++"), "clang++"],
    "cuda.arch": ["sm_80", 90],
    "trace.debug_dir": ["a", "b"],
    "enabled_metric_tables": ["slow_fusion", ""],
    "pre_grad_fusion_options": [{"batch_linear": {}}, {}],
    "post_grad_fusion_options": [{"batch_linear": {}}, {}],
    "reorder_for_compute_comm_overlap_passes": [["sink_waits"], []],
    "pre_grad_custom_pass": [print, None],
    "post_grad_custom_pre_pass": [print, None],
    "post_grad_custom_post_pass": [print, None],
    "cuda.compile_opt_level": ["-O1", "-O3"],
    "AIT_COMPILER_OPT": ["-O1", "-O3"],
    "AIT_MULTISTREAM_MODE": [0, 1],
    "AIT_CUDA_DEBUG_LEVEL": [1, "-G"],
    "compiled_region": ["language", "all"],
}


def names_in(text):
    lines = (line.split(":") for line in text.strip().splitlines())
    return {group + name for group, names in lines for name in names.split()}


@pytest.fixture(autouse=True)
def process_state(monkeypatch):
    monkeypatch.setattr(sources, "_process_defaults", [])
    monkeypatch.setattr(sources, "from_environment", list)
    names = ("recompile_limit", "accumulated_recompile_limit", "capture_scalar_outputs")
    config = torch._dynamo.config
    with config.patch(
        {k: getattr(config, k) for k in (*names, "capture_dynamic_output_shape_ops")}
    ):
        yield


def check(name, entry, options_for):
    """The name's value reaches the options that the manual gives, or the user hears why not."""
    if isinstance(entry, str):
        with pytest.warns(UserWarning, match="no counterpart") as said:
            options_for(True)
        assert entry in str(said[0].message), name
        return
    assert entry.targets and set(entry.targets) <= DEFINITIONS.keys(), name
    with warnings.catch_warnings(action="error"):
        values = SAMPLES.get(name, [True, False] if entry.kind is bool else [1, 200])
        first, second = (options_for(value).chosen() for value in values)
    changed = {key for key in first | second if first.get(key, ...) != second.get(key, ...)}
    assert changed and changed <= set(entry.targets), name


def test_every_foreign_name_maps_or_says_why_not(monkeypatch):
    assert names_in(INDUCTOR_NAMES) <= INDUCTOR.keys() and INDUCTOR.keys().isdisjoint(DEFINITIONS)
    assert names_in(AITEMPLATE_NAMES) == aitemplate.AITEMPLATE.keys()
    for name, entry in INDUCTOR.items():
        traces = (
            {"trace.enabled": True} if "trace.artifacts" in getattr(entry, "targets", ()) else {}
        )
        check(name, entry, lambda value, n=name, t=traces: resolve(None, {n: value, **t}))
    for variable, name in inductor.VARIABLES.items():
        check(name, INDUCTOR[name], lambda v, n=variable: compat.from_inductor_env({n: f"{v}\r"}))
    for name, entry in aitemplate.AITEMPLATE.items():
        check(name, entry, lambda value, n=name: compat.from_aitemplate_env({n: f" {value}"}))
    for name, entry in cosmos.COSMOS.items():
        check(name, entry, lambda value, n=name: compat.CompileConfig(**{n: value}).to_options())
    for name, entry in cache_dit.CACHE_DIT.items():
        fixed = {"epilogue_prologue_fusion": True} if name == "descent_tuning" else {}
        check(name, entry, lambda v, n=name, f=fixed: compat.set_compile_configs(**{n: v}, **f))
    for variable in cache_dit.VARIABLES:
        found = set()
        for text in ("0", "ON"):
            monkeypatch.setenv(variable, text)
            found.add(compat.set_compile_configs(descent_tuning=True))
        monkeypatch.delenv(variable)
        assert len(found) == 2, variable


def test_inductors_names_steer_torch_compile(cpu):
    plans, x = cpu.plans(), cpu.randn(8)
    for options in ({}, {"max_fusion_size": 1, "triton.cudagraphs": False}):
        cpu.check(lambda x: (x + 1).tanh() + 2, x, options=options)
    assert len(plans[0].work) == 1 < len(plans[1].work)


def test_inductors_names_together():
    def chosen(options):
        return resolve(None, options).chosen()

    assert chosen({"max-autotune": 1, "max_autotune_pointwise": False})["tune.kernels"]
    assert (
        chosen({"force_layout_optimization": True, "layout_optimization": True})["rewrite.layout"]
        is True
    )
    assert not chosen({"freezing": False, "freezing_discard_parameters": True})["rewrite.freeze"]
    assert not chosen({"trace.enabled": False, "trace.fx_graph": True, "trace.output_code": False})
    unplanned = {"TORCHINDUCTOR_MEMORY_PLANNING": "0", "TORCHINDUCTOR_MEMORY_POOL": "combined"}
    assert compat.from_inductor_env(unplanned).memory.pool == "small"
    dumps = chosen({"trace.enabled": True, "trace.debug_dir": "d", "trace.output_code": False})
    assert dumps["trace.dir"] == "d" and {"code", "plan"} - set(dumps["trace.artifacts"]) == {
        "code"
    }
    with pytest.warns(UserWarning, match="Inductor's combo_kernels"):
        assert not chosen({"combo_kernels": True})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: resolve(None, {"max_autotun": True}), "did you mean 'max_autotune'"),
        (lambda: resolve(None, {"max_fusion_size": "x"}), "max_fusion_size must be int"),
        (lambda: resolve(None, {"max_fusion_size": 0}), "at least 1.*as max_fusion_size"),
        (lambda: resolve(None, {"cuda.arch": "hopper"}), "cuda.arch cannot be 'hopper'"),
        (lambda: resolve(None, {"max_fusion_size": 3, "fusion.max_size": 4}), "contradicts"),
        (
            lambda: compat.from_inductor_env({"TORCHINDUCTOR_FREEZING": "2"}),
            "FREEZING must be bool",
        ),
        (
            lambda: compat.from_aitemplate_env(
                {"AIT_FORCE_PROFILER_CACHE": "1", "FORCE_PROFILE": "1"}
            ),
            "AIT_FORCE_PROFILER_CACHE.* contradicts .*FORCE_PROFILE",
        ),
        (lambda: compat.CompileConfig(compiled_region="vision"), "must be 'language' or 'all'"),
    ],
)
def test_mistakes_name_the_foreign_setting(action, message):
    with pytest.raises(spotweld.OptionError, match=message):
        action()


def test_aitemplates_traps_are_gone():
    assert compat.from_aitemplate_env({}) == spotweld.Options()
    for mode, count, extra in (("1", "", 4), ("1", "2", 2), ("0", "2", 0), ("", "2", 2)):
        environ = {"AIT_MULTISTREAM_MODE": mode, "AIT_MULTISTREAM_EXTRA_STREAMS": count}
        assert compat.from_aitemplate_env(environ).streams.extra == extra
    with pytest.warns(UserWarning, match="did you mean 'AIT_USE_FAST_MATH'"):
        compat.from_aitemplate_env({"AIT_USE_FASTMATH": "1"})


def test_cache_dits_settings_become_the_defaults_without_descent_tuning():
    options = compat.set_compile_configs(
        False, True, True, use_fast_math=True, capture_scalar_outputs=True
    )
    now = resolve(None, None)
    assert now == options and now.cudagraphs.enabled and now.numerics.fast_math
    assert not now.cache.enabled and not now.tune.descent
    config = torch._dynamo.config
    assert (config.recompile_limit, config.accumulated_recompile_limit) == (1024, 8192)
    assert config.capture_scalar_outputs
    compat.set_compile_configs()
    assert not resolve(None, None).numerics.fast_math and not config.capture_scalar_outputs


@torch.no_grad()
def test_cosmos_compiles_layers_and_heads(graphs):
    class Network(Model):
        _encode_text = _encode_vision = _encode_action = Model.encode
        _decode_vision = _decode_action = Model.encode

    model, x = Network(), torch.randn(4, 8)
    expected = model(x)
    spotweld.compile(model, options=compat.CompileConfig())(x)
    assert not graphs
    config = compat.CompileConfig(True, "all", compile_dynamic=False, use_cuda_graphs=True)
    torch.testing.assert_close(spotweld.compile(model, options=config)(x), expected)
    model._decode_action(x)
    assert list(map(is_symbolic, graphs)) == [False, True]
    config.max_autotune_pointwise = True
    assert config.to_options().tune.kernels and config.to_options().cudagraphs.enabled
