"""TorchInductor's variables and global settings."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from spotweld.compat.variables import as_options, read
from spotweld.options import Options
from spotweld.options.foreign import Counterpart, Foreign
from spotweld.options.inductor import INDUCTOR, from_inductor
from spotweld.options.setting import Setting
from spotweld.options.text import truth

_NAMED_ALIKE = """
    fx_graph_cache fx_graph_remote_cache force_disable_caches search_autotune_cache max_autotune
    max_autotune_pointwise max_autotune_gemm max_autotune_gemm_backends coordinate_descent_tuning
    coordinate_descent_check_all_directions benchmark_fusion memory_planning memory_pool
    triton.persistent_reductions triton.cudagraphs permute_fusion shape_padding layout_optimization
    keep_output_stride freezing compile_threads size_asserts nan_asserts save_args benchmark_kernel
    debug_fusion enabled_metric_tables warn_mix_layout dynamic_scale_rblock prologue_fusion
    triton.unique_kernel_names autotune_in_subproc autotune_multi_device cuda.cutlass_dir
    emulate_precision_casts use_fast_math cpp_wrapper
"""
VARIABLES = {
    **{f"TORCHINDUCTOR_{name.rpartition('.')[2].upper()}": name for name in _NAMED_ALIKE.split()},
    "TORCHINDUCTOR_COORDINATE_DESCENT_RADIUS": "coordinate_descent_search_radius",
    "TORCHINDUCTOR_FORCE_LAYOUT_OPT": "force_layout_optimization",
    "TORCHINDUCTOR_PROFILE": "profile_bandwidth",
    "TORCHINDUCTOR_PROFILE_OUTPUT": "profile_bandwidth_output",
    "AOT_INDUCTOR_DEBUG_COMPILE": "aot_inductor.debug_compile",
    "TORCH_COMPILE_DEBUG": "trace.enabled",
    "INDUCTOR_POST_FUSION_SVG": "trace.graph_diagram",
    "INDUCTOR_ORIG_FX_SVG": "trace.draw_orig_fx_graph",
    "INDUCTOR_DOT_GRAPH_SHAPE_SVG": "trace.dot_graph_shape",
}
# torch itself reads these, whatever the backend.
_FOR_TORCH = ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_AUTOGRAD_CACHE")
_reported: set[str] = set()


def from_inductor_env(environ: Mapping[str, str] | None = None) -> Options:
    """What the `TORCHINDUCTOR_*` variables and their kin ask for, at the time of this call."""
    return as_options(from_inductor(_from_variables(environ)))


def from_inductor_globals(changed: Mapping[str, Any]) -> list[Setting]:
    """What the variables ask for, and over them the `changed` part of `torch._inductor.config`."""
    environ = {
        name: text for name, text in os.environ.items() if _counts(VARIABLES.get(name, name))
    }
    given = [foreign for foreign in _from_variables(environ) if foreign.name not in changed]
    for name, value in changed.items():
        if _counts(name, is_on=bool(value)):
            given.append(Foreign(name, value, "torch._inductor.config"))
    return from_inductor(given)


def _counts(name: str, is_on: bool = True) -> bool:
    """One without a counterpart counts only for its warning, which each graph must not repeat."""
    if isinstance(INDUCTOR.get(name), Counterpart):
        return True
    if is_new := is_on and name not in _reported:
        _reported.add(name)
    return is_new


def _from_variables(environ: Mapping[str, str] | None) -> list[Foreign]:
    given = []
    for variable, text in read(environ, [*VARIABLES, *_FOR_TORCH], "TORCHINDUCTOR_").items():
        if variable == "TORCHINDUCTOR_PROFILE" and not _is_truth(text):
            given.append(
                Foreign("profile_bandwidth_regex", text, variable, f"a filter in {variable}")
            )
            text = "1"
        if variable in VARIABLES:
            given.append(Foreign(VARIABLES[variable], text, variable, variable, is_text=True))
    return given


def _is_truth(text: str) -> bool:
    try:
        truth(text)
    except ValueError:
        return False
    return True
