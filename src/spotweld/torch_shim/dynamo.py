"""torch's private interfaces for steering and watching Dynamo."""

from __future__ import annotations

import inspect
import math
import re
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo import config, convert_frame, eval_frame, external_utils, symbolic_convert
from torch._dynamo.exc import SkipFrame, TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, FloatTensorSource, GlobalStateSource, LocalSource
from torch._functorch import config as functorch_config


def keeping_every_draw() -> AbstractContextManager[None]:
    """Tracing otherwise drops random operations whose results are unused."""
    from torch._inductor import config

    return config.patch(fallback_random=True)


def is_inductor_setting(name: str) -> bool:
    from torch._inductor import config

    return name in config._config


def _tracer() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def traced_function() -> str:
    """The name of the function whose graph the backend was given, if Dynamo called it."""
    if _tracer() is None:
        return "graph"
    code = _tracer().f_code
    if code.co_filename == external_utils.__file__:  # the wrapper around one of torch's modules
        wrapped = _tracer().f_locals.get("fn")
        return getattr(wrapped, "__qualname__", type(wrapped).__name__)
    owner = _tracer().f_locals.get(code.co_varnames[0]) if code.co_varnames else None
    owner = owner[0] if type(owner) is tuple and owner else owner
    if isinstance(owner, torch.nn.Module) and "<locals>" in code.co_qualname:  # a decorator's
        return type(owner).__name__
    return name_of(code)


def name_of(code: Any) -> str:
    resumed = re.fullmatch(r"torch_dynamo_resume_in_(.*)_at_(\d+)", code.co_name)
    return (
        f"{resumed[1]} after line {resumed[2]}"
        if resumed
        else code.co_qualname.rpartition("<locals>.")[2]
    )


def arguments_of(function: Any, backend: str) -> dict[str, Any]:
    """`mode`, `options` and `dynamic`, if `torch.compile` made `function` with this backend."""
    holders = [getattr(function, "dynamo_ctx", None)]
    if hasattr(function, "_torchdynamo_orig_callable") and inspect.isfunction(function):
        holders += inspect.getclosurevars(function).nonlocals.values()
    for holder in (holder for holder in holders if isinstance(holder, eval_frame.OptimizeContext)):
        found = holder.callback
        while hasattr(found, "_torchdynamo_orig_backend"):
            found = found._torchdynamo_orig_backend
        if getattr(found, "compiler_name", None) == backend:
            return {**found.kwargs, "dynamic": found.dynamic}
    return {}


def is_busy() -> bool:
    """Whether Dynamo is compiling in another thread."""
    is_free = convert_frame.compile_lock.acquire(blocking=False)
    if is_free:
        convert_frame.compile_lock.release()
    return not is_free


def example_of(value: Any) -> Any:
    """The number that a symbolic one was when it was traced. This adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    return value.node.pytype(2 if value.node.hint is None else value.node.hint)


def make_symbolic(tensor: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def fixed_sizes() -> AbstractContextManager[None]:
    """Sizes do not become symbolic for having differed in an earlier call."""
    return config.patch(automatic_dynamic_shapes=False)


def guard_on(module: str, *attributes: str) -> None:
    """Make the graph that is being compiled depend on the string `module.attribute...`."""
    if _tracer() is not None:
        source = _tracer().import_source(module)
        for attribute in attributes:
            source = AttrSource(source, attribute)
        install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def guard_on_dual_level() -> bool:
    """Whether the function was called under forward-mode AD. Its graph serves only such calls."""
    if _tracer() is None:
        return torch.autograd.forward_ad._current_level >= 0
    install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return _tracer().output.dual_level >= 0


def guard_on_signs_of_zeros() -> bool:
    """Dynamo's guards take -0.0 for 0.0. True if a symbolic float is -0.0: sympy drops its sign."""
    if _tracer() is None:
        return False
    output = _tracer().output
    sources = {guard.originating_source for guard in output.guards}
    values = {x: output.local_scope.get(x.local_name) for x in sources if type(x) is LocalSource}
    symbolic = {
        x.source.base: x.raw_value
        for x in output.unspec_variable_map.values()
        if type(x.source) is FloatTensorSource
    }
    for source, value in (values | symbolic).items():
        if type(value) is float and value == 0:
            install_guard(source.make_guard(_same_zero))
    is_lost = any(map(_is_negative_zero, symbolic.values()))
    if is_lost and not symbolic_convert.TensorifyState.empty():  # it is a constant already
        symbolic_convert.TensorifyState.clear()
        raise TensorifyScalarRestartAnalysis
    return is_lost


def _is_negative_zero(value: Any) -> bool:
    return type(value) is float and value == 0 and math.copysign(1, value) < 0


def _same_zero(builder: Any, guard: Any) -> None:
    is_negative = _is_negative_zero(builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda value: _is_negative_zero(value) == is_negative,
        [f"{guard.name} is {'' if is_negative else 'not '}-0.0"],
        guard.user_stack,
    )


def traced_code() -> list[Any]:
    """The code objects of the function that is being compiled and of all that it inlines."""
    return torch._guards.TracingContext.get_traced_code() or []


def skip_frame(reason: str) -> NoReturn:
    """From now on Python runs the function itself. What it calls is still compiled."""
    raise SkipFrame(f"spotweld leaves this function to Python: {reason}")


def settings_for(options: Any, sharers: int = 1) -> dict[str, Any]:
    """Dynamo's settings, from the `compile` options, for a function that `sharers` share."""
    found: dict[str, Any] = {}
    if options.recompile_limit or sharers > 1:
        limit = found["recompile_limit"] = (
            options.recompile_limit or sharers * config.recompile_limit
        )
        found["accumulated_recompile_limit"] = max(8 * limit, config.accumulated_recompile_limit)
    if options.data_dependent is not None:
        found["capture_scalar_outputs"] = options.data_dependent
        found["capture_dynamic_output_shape_ops"] = options.data_dependent
    return found


# Otherwise a checkpointed function that sets any Python attribute, as transformers' layers do, runs
# eagerly as a whole. With this, the backward pass recomputes its tensors and sets nothing again.
TRACING_CHECKPOINTS = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}


def setting(name: str) -> Any:
    return getattr(config, name)


def install(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        setattr(config, name, value)


def quick_patch(settings: Mapping[str, Any]) -> Callable[[], Callable[[], None]]:
    """A function that applies the settings, and returns one that takes them back."""
    return config._make_closure_patcher(**settings)


@contextmanager
def watched(
    on_break: Callable[[str, list[traceback.FrameSummary]], None] = lambda *_: None,
    on_recompile: Callable[[Any, list[str]], None] = lambda *_: None,
    on_compile: Callable[[float], None] = lambda _: None,
) -> Iterator[None]:
    """Reports breaks with the user's stack, recompiles with the failed guards, and compile times.

    Backward graphs are compiled at once. What is compiled here does not use up torch's limits.
    """
    find_reasons = convert_frame.get_and_maybe_log_recompilation_reasons
    log_break = symbolic_convert.InstructionTranslatorBase.log_graph_break
    compile_frame = convert_frame._compile
    seen: dict[Any, set[str]] = {}  # for each function, the ids of its compiles

    def compiling(code: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return compile_frame(code, *args, **kwargs)
        finally:
            on_compile(time.perf_counter() - start)
            seen.setdefault(code, set()).add(str(kwargs.get("compile_id")))

    def recompiling(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
        reasons = find_reasons(entries, frame, *args, **kwargs)
        ours = seen.get(frame.f_code, set())
        parts = (reason.partition(": ") for reason in reasons)
        if since := [text for compile_id, _, text in parts if compile_id in ours]:
            on_recompile(frame.f_code, since)
        return reasons

    def breaking(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        error = kwargs.get("exc", args[-1] if args else None)
        stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
        on_break(getattr(error, "msg", str(error)), list(stack))
        return log_break(tracer, *args, **kwargs)

    with (
        config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20),
        functorch_config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(convert_frame, "_compile", compiling),
        mock.patch.object(convert_frame, "get_and_maybe_log_recompilation_reasons", recompiling),
        mock.patch.object(symbolic_convert.InstructionTranslatorBase, "log_graph_break", breaking),
    ):
        try:
            yield
        finally:
            for code in seen:
                torch._C._dynamo.eval_frame.reset_code(code)
