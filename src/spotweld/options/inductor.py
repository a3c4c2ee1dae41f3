"""TorchInductor's names, which `options=` accepts beside ours."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

from spotweld.options.compiling import ARTIFACTS, TRACE_FOLDER
from spotweld.options.foreign import (
    Counterpart,
    Foreign,
    opt_level,
    same,
    switch,
    translated,
    unmatched,
)
from spotweld.options.setting import Setting
from spotweld.options.text import truth

_DUMP = {"trace.dir": TRACE_FOLDER}
_Passes = tuple[Callable[..., Any], ...]


def _where_it_gains(target: str) -> Counterpart:
    return switch({target: "auto"}, {target: False})


def _artifact(name: str, on: Mapping[str, Any] = _DUMP) -> Counterpart:
    return switch(on, {"trace.artifacts": tuple(other for other in ARTIFACTS if other != name)})


def _compiler(choices: tuple[str | None, ...]) -> str | None:
    named = [choice for choice in choices if choice]
    return next((choice for choice in named if shutil.which(choice)), named[0] if named else None)


def _architecture(name: int | str) -> int:
    return int(str(name).removeprefix("sm_").replace(".", "").rstrip("af"))


def _gemm_backends(names: str) -> dict[str, Any]:
    backends = {name.strip().upper() for name in names.split(",")}
    return {"fusion.matmul": False} if backends == {"ATEN"} else {}


_CACHES: dict[str, Counterpart | str] = {
    "fx_graph_cache": same("cache.enabled"),
    "force_disable_caches": switch({"cache.enabled": False}),
    "fx_graph_remote_cache": "put cache.dir on a shared file system",
    "search_autotune_cache": switch({"cache.tuning": "read"}),
    "autotune_local_cache": switch({"cache.tuning": "keep"}, {"cache.tuning": "off"}),
}
_TUNING: dict[str, Counterpart | str] = {
    "max_autotune": switch(
        {"tune.kernels": True, "tune.gemm": True}, {"tune.kernels": False, "tune.gemm": False}
    ),
    "max_autotune_pointwise": same("tune.kernels"),
    "triton.autotune_pointwise": same("tune.kernels"),
    "max_autotune_gemm": same("tune.gemm"),
    "max_autotune_gemm_backends": Counterpart(str, _gemm_backends, ("fusion.matmul",)),
    "coordinate_descent_tuning": same("tune.descent"),
    "coordinate_descent_search_radius": same("tune.radius", int),
    "coordinate_descent_check_all_directions": same("tune.joint_moves"),
    "benchmark_fusion": same("tune.fusion"),
    "triton.spill_threshold": same("tune.max_spills", int),
}
_RUNNING: dict[str, Counterpart | str] = {
    "implicit_fallbacks": same("compile.fallback"),
    "triton.cudagraphs": same("cudagraphs.enabled"),
    "triton.cudagraph_trees": same("cudagraphs.shared_pool"),
    "inplace_buffers": same("memory.reuse"),
    "allow_buffer_reuse": same("memory.reuse"),
    "reorder_for_locality": same("memory.reorder"),
    "reorder_for_peak_memory": same("memory.reorder"),
    "memory_planning": switch({"memory.pool": "all"}, {"memory.pool": "small"}),
    "memory_pool": same(
        "memory.pool",
        Literal["none", "intermediates", "outputs", "combined"],
        lambda pool: "none" if pool == "none" else "all",
    ),
    "reorder_for_compute_comm_overlap": same("comm.overlap"),
    "reorder_for_compute_comm_overlap_passes": same("comm.overlap", Any, bool),
    "intra_node_bw": same("comm.bandwidth", float),
    "inter_node_bw": same("comm.network_bandwidth", float),
    "estimate_op_runtime": "the cost model is fixed, but for comm.bandwidth and its neighbours",
    "cpp.threads": same("cpu.threads", int, lambda count: count if count > 0 else None),
    "cpp.dynamic_threads": switch({"cpu.threads": None}),
    "cpp.simdlen": same("cpu.simd", int, lambda bits: 128 if bits in (0, 1) else bits),
    "cpp.vec_isa_ok": switch({}, {"cpu.simd": 128}),
    "cpp.min_chunk_size": same("cpu.grain", int),
}
_FUSION: dict[str, Counterpart | str] = {
    "max_fusion_size": same("fusion.max_size", int),
    "aggressive_fusion": switch({"fusion.horizontal": True}),
    "cpp.max_horizontal_fusion_size": same("fusion.horizontal", int, lambda size: size > 1),
    # Each is scaled so that Inductor's default becomes ours.
    "realize_bytes_threshold": same("fusion.recompute_limit", int, lambda n: n * 48 // 2000),
    "realize_acc_reads_threshold": same("fusion.recompute_limit", int, lambda n: n * 6),
    "realize_reads_threshold": same("fusion.recompute_limit", int, lambda n: n * 12),
    "realize_opcount_threshold": same("fusion.recompute_limit", int, lambda n: n * 48 // 30),
    "max_pointwise_cat_inputs": same("fusion.max_cat_inputs", int),
    "unroll_reductions_threshold": same("fusion.unroll_reductions", int, lambda n: max(n - 1, 0)),
    "split_reductions": same("fusion.split_reductions"),
    "triton.persistent_reductions": same("fusion.persistent"),
    "epilogue_fusion": switch(
        {"rewrite.epilogues": "auto", "fusion.matmul": None},
        {"rewrite.epilogues": False, "fusion.matmul": False},
    ),
    "epilogue_fusion_first": switch({"rewrite.epilogues": True}),
    "prologue_fusion": switch({"fusion.matmul": None}, {"fusion.matmul": False}),
    "use_mixed_mm": switch({"fusion.matmul": None}),
    "force_mixed_mm": switch({"fusion.matmul": True}),
    # torchao sets this for every model. Forcing would reach the GEMMs of floats too.
    "force_fuse_int_mm_with_mul": switch({"fusion.matmul": None}),
}
_REWRITES: dict[str, Counterpart | str] = {
    "dce": switch({"rewrite.simplify": True}),
    "constant_and_index_propagation": same("rewrite.simplify"),
    "joint_graph_constant_folding": same("rewrite.simplify"),
    "always_keep_tensor_constants": switch({"rewrite.simplify": False}),
    "pattern_matcher": switch(
        {"rewrite.patterns": True, "rewrite.attention": "auto"},
        {"rewrite.patterns": False, "rewrite.attention": False},
    ),
    "split_cat_fx_passes": same("rewrite.patterns"),
    "permute_fusion": switch({"rewrite.patterns": True}),
    "efficient_conv_bn_eval_fx_passes": same("rewrite.fold_batch_norm"),
    "pre_grad_fusion_options": same("rewrite.batch_ops", Any, lambda named: bool(named) or "auto"),
    "post_grad_fusion_options": same("rewrite.batch_ops", Any, lambda named: bool(named) or "auto"),
    "conv_1x1_as_mm": same("rewrite.conv_as_matmul"),
    "shape_padding": _where_it_gains("rewrite.pad_matmul"),
    "layout_optimization": _where_it_gains("rewrite.layout"),
    "force_layout_optimization": switch({"rewrite.layout": True}),
    "keep_output_stride": "outputs always keep eager's strides",
    "freezing": same("rewrite.freeze"),
    "freezing_discard_parameters": switch({"rewrite.freeze": "discard"}),
    "cpp.weight_prepack": _where_it_gains("rewrite.pack_weights"),
    "pre_grad_custom_pass": same("rewrite.pre_grad_passes", _Passes),
    "post_grad_custom_pre_pass": same("rewrite.passes", _Passes),
    "post_grad_custom_post_pass": same("rewrite.late_passes", _Passes),
}
_BUILDING: dict[str, Counterpart | str] = {
    "cuda.use_fast_math": same("numerics.fast_math"),
    "use_fast_math": same("numerics.fast_math"),
    "cpp.enable_unsafe_math_opt_flag": same("numerics.fast_math"),
    "fallback_random": same("numerics.eager_rng"),
    "emulate_precision_casts": same("numerics.round_every_op"),
    "compile_threads": same("build.jobs", int),
    "cuda.compile_opt_level": same("build.opt_level", str, opt_level),
    "cpp.cxx": same("build.cxx", tuple[str | None, ...], _compiler),
    "cuda.arch": same("build.arch", int | str, _architecture),
    "cuda.enable_debug_info": switch({"build.debug_info": "lines"}, {"build.debug_info": "off"}),
    "aot_inductor.debug_compile": switch({"build.debug_info": "full"}, {"build.debug_info": "off"}),
    "cuda.enable_ptxas_info": same("build.ptxas_info"),
}
_DEBUGGING: dict[str, Counterpart | str] = {
    **dict.fromkeys(
        (
            "size_asserts", "debug_index_asserts", "triton.slow_path_cudagraph_asserts",
            "triton.fast_path_cudagraph_asserts",
        ),
        same("debug.checks"),
    ),
    "assert_indirect_indexing": "indices are always checked",
    "nan_asserts": switch({"debug.nan": "inf"}, {"debug.nan": False}),
    "debug_check_inf_and_nan": switch({"debug.nan": "inf"}, {"debug.nan": False}),
    "triton.debug_sync_graph": same("debug.sync"),
    "triton.debug_sync_kernel": same("debug.sync"),
    "trace.enabled": switch(_DUMP),
    "trace.fx_graph": _artifact("fx"),
    "trace.fx_graph_transformed": _artifact("fx"),
    "trace.ir_pre_fusion": _artifact("graph"),
    "trace.ir_post_fusion": _artifact("plan"),
    "trace.output_code": _artifact("code"),
    "benchmark_harness": _artifact("script", on={}),
    **dict.fromkeys(
        (
            "trace.graph_diagram", "trace.draw_orig_fx_graph", "save_args", "benchmark_kernel",
            "debug_fusion", "comment_origin",
        ),
        switch(_DUMP),
    ),
    "enabled_metric_tables": Counterpart(str, lambda names: _DUMP if names else {}, (*_DUMP,)),
    "trace.debug_dir": same("trace.dir", str),
    "disable_progress": switch({"trace.log": "quiet"}, {"trace.log": "progress"}),
    **dict.fromkeys(
        ("verbose_progress", "developer_warnings", "trace.info_log", "trace.compile_profile"),
        switch({"trace.log": "info"}),
    ),
    **dict.fromkeys(("debug", "trace.debug_log"), switch({"trace.log": "debug"})),
    "warn_mix_layout": "kernels take mixed layouts as they are, and explain shows their speed",
    "profiler_mark_wrapper_call": switch({"trace.profile": "marks"}),
    "cpp.enable_kernel_profile": switch({"trace.profile": "marks"}),
    "profile_bandwidth": switch({"trace.profile": "kernels"}),
    **unmatched(
        'trace.profile = "kernels" prints every kernel to stderr, which you can filter or redirect',
        "profile_bandwidth_regex profile_bandwidth_output",
    ),
}  # fmt: skip
_NO_COUNTERPART = {
    **unmatched(
        "spotweld.export takes the path, and always stores binaries for a native launcher",
        "aot_inductor.output_path cpp_wrapper triton.store_cubin",
    ),
    **unmatched(
        "it steers Triton's tiling",
        """triton.dense_indexing triton.max_tiles triton.max_block triton.divisible_by_16
        triton.tiling_prevents_pointwise_fusion triton.tiling_prevents_reduction_fusion
        triton.use_block_ptr dynamic_scale_rblock""",
    ),
    **unmatched(
        "it is always on",
        """triton.codegen_upcast_to_fp32 triton.unique_kernel_names triton.descriptive_names
        cpp.descriptive_names pick_loop_orders cpp.no_redundant_loops""",
    ),
    **unmatched(
        "it concerns Inductor's internals",
        """triton.skip_cudagraph_warmup triton.cudagraph_trees_history_recording
        triton.autotune_cublasLt unbacked_symint_fallback cpp.fallback_scatter_reduce_sum
        disable_cpp_codegen generate_intermediate_hooks debug_ir_traceback""",
    ),
    **unmatched(
        "we build in threads, and tune in the process, on the tensors' device",
        "worker_start_method autotune_in_subproc autotune_multi_device",
    ),
    **unmatched(
        "we do not use CUTLASS",
        """cuda.cutlass_dir cuda.cutlass_max_profiling_configs cuda.cutlass_only_evt_capable_ops
        cutedsl_enable_autotuning""",
    ),
    **unmatched("we build with NVRTC, not nvcc", "cuda.version cuda.cuda_cxx cuda.enable_cuda_lto"),
    **unmatched(
        "it is state, not a setting",
        """aot_inductor.serialized_in_spec aot_inductor.serialized_out_spec is_nightly_or_source
        _profile_var _save_config_ignore""",
    ),
    **unmatched(
        "it serves Meta's own builds",
        "global_cache_dir trace.upload_tar aot_inductor.abi_compatible",
    ),
    **unmatched("the page is not drawn by Graphviz", "trace.dot_graph_shape"),
    **unmatched(
        "Inductor has deprecated it, or does not read it",
        "group_fusion batch_fusion static_weight_shapes kernel_name_max_ops",
    ),
    **unmatched(
        "it serves Inductor's own tests",
        """cpp.inject_relu_bug_TESTING_ONLY triton.inject_relu_bug_TESTING_ONLY
        cpp.inject_log1p_bug_TESTING_ONLY _raise_error_for_testing""",
    ),
}
INDUCTOR = (
    _CACHES | _TUNING | _RUNNING | _FUSION | _REWRITES | _BUILDING | _DEBUGGING | _NO_COUNTERPART
)


# A switch that is off, and the options whose other names then count for nothing.
_MASTER_SWITCHES = {
    "trace.enabled": ("trace.dir", "trace.artifacts"),
    "freezing": ("rewrite.freeze",),
    "memory_planning": ("memory.pool",),
}


def from_inductor(given: list[Foreign]) -> list[Setting]:
    for name in (foreign.name for foreign in given if foreign.name not in INDUCTOR):
        warnings.warn(f"spotweld has no counterpart of Inductor's {name}", stacklevel=1)
    found = translated(INDUCTOR, [foreign for foreign in given if foreign.name in INDUCTOR])
    for master in given:
        if (targets := _MASTER_SWITCHES.get(master.name)) and _is_off(master):
            found = [s for s in found if s.name not in targets] + translated(INDUCTOR, [master])
    return found


def _is_off(given: Foreign) -> bool:
    return not truth(given.value) if given.is_text else given.value in (0, False)
