"""cache-dit's `set_compile_configs`."""

from __future__ import annotations

import warnings
from typing import Any

from spotweld.compat.variables import as_options, read
from spotweld.errors import OptionError
from spotweld.options import Options, sources
from spotweld.options.foreign import Counterpart, Foreign, same, switch, translated
from spotweld.options.inductor import INDUCTOR
from spotweld.options.record import advice
from spotweld.options.text import truth

_OVERLAP = "CACHE_DIT_ENABLE_COMPILE_COMPUTE_COMM_OVERLAP"
_NO_PRESET = "CACHE_DIT_FORCE_DISABLE_CUSTOM_COMPILE_CONFIG"
_EPILOGUES = "CACHE_DIT_EPILOGUE_PROLOGUE_FUSION"
# Each variable, and the argument that it bears on.
VARIABLES = {
    _OVERLAP: "compute_comm_overlap",
    _NO_PRESET: "descent_tuning",
    _EPILOGUES: "epilogue_prologue_fusion",
}
_PRESET = {
    "tune.descent": True, "tune.joint_moves": True, "fusion.max_size": 64,
    "fusion.max_cat_inputs": 8, "rewrite.conv_as_matmul": True, "rewrite.simplify": True,
}  # fmt: skip

CACHE_DIT: dict[str, Counterpart | str] = {
    "descent_tuning": switch(_PRESET),
    "cuda_graphs": same("cudagraphs.enabled"),
    "force_disable_compile_caches": INDUCTOR["force_disable_caches"],
    "fx_graph_cache": INDUCTOR["fx_graph_cache"],
    "fx_graph_remote_cache": INDUCTOR["fx_graph_remote_cache"],
    "autotune_local_cache": INDUCTOR["autotune_local_cache"],
    "use_fast_math": same("numerics.fast_math"),
    "compute_comm_overlap": same("comm.overlap"),
    "capture_scalar_outputs": same("compile.data_dependent"),
    "capture_dynamic_output_shape_ops": same("compile.data_dependent"),
    "epilogue_prologue_fusion": switch(
        {"rewrite.epilogues": True, "fusion.matmul": None},
        {"rewrite.epilogues": False, "fusion.matmul": False},
    ),
    "recompile_limit": same("compile.recompile_limit", int),
    "accumulated_recompile_limit": "it is eight times compile.recompile_limit",
    "ulysses_anything": "it concerns cache-dit's own attention",
    "cutedsl_enable_autotuning": INDUCTOR["cutedsl_enable_autotuning"],
}


def set_compile_configs(
    descent_tuning: bool = False,
    cuda_graphs: bool = False,
    force_disable_compile_caches: bool = False,
    fx_graph_cache: bool = True,
    fx_graph_remote_cache: bool = False,
    autotune_local_cache: bool = False,
    use_fast_math: bool = False,
    compute_comm_overlap: bool = True,
    capture_scalar_outputs: bool | None = False,
    capture_dynamic_output_shape_ops: bool | None = False,
    **kwargs: Any,
) -> Options:
    """Install these settings as the process's defaults, in place of earlier ones, and return them.

    Dynamo's recompile limits and capture flags are set too, so that they reach `torch.compile`.
    """
    values = {name: value for name, value in locals().items() if name != "kwargs"}
    values |= {"recompile_limit": 1024, **_known(kwargs)}
    _apply_variables(values)
    # One option stands for both flags.
    captures = [values.pop(name) for name in list(values) if name.startswith("capture_")]
    if captures != [None, None]:
        values["capture_scalar_outputs"] = captures[0] or captures[1] or False
    given = [
        Foreign(name, value, "set_compile_configs")
        for name, value in values.items()
        if value or not isinstance(CACHE_DIT[name], str)
    ]
    options = as_options(translated(CACHE_DIT, given))
    if options.comm.overlap and _is_l20():
        options = options.updated({"comm.bandwidth": 64})

    from spotweld.torch_shim import dynamo

    dynamo.install(dynamo.settings_for(options.compile))
    sources.set_process_defaults(options, "set_compile_configs")
    return options


def _known(keywords: dict[str, Any]) -> dict[str, Any]:
    """cache-dit ignores the others."""
    for name in sorted(keywords.keys() - CACHE_DIT.keys()):
        warnings.warn(
            f"set_compile_configs ignores {name!r}{advice(name, CACHE_DIT)}", stacklevel=3
        )
    return {name: value for name, value in keywords.items() if name in CACHE_DIT}


def _apply_variables(values: dict[str, Any]) -> None:
    flags = {}
    for name, text in read(None, VARIABLES).items():
        try:
            flags[name] = truth(text)
        except ValueError as error:
            raise OptionError(f"{name} is {text!r}: {error}") from None
    if not flags.get(_OVERLAP, True):
        values["compute_comm_overlap"] = False
    if flags.get(_NO_PRESET):
        values["descent_tuning"] = False
    if flags.get(_EPILOGUES):
        values["epilogue_prologue_fusion"] = True
    elif values["descent_tuning"]:
        values.setdefault("epilogue_prologue_fusion", False)


def _is_l20() -> bool:
    """That card has no NVLink. The name is asked for only where there are ranks."""
    import torch

    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_ranks and torch.cuda.is_available() and "L20" in torch.cuda.get_device_name()
