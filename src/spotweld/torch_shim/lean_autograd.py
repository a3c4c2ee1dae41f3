"""Short ways through AOTAutograd's wrappers, for graphs that need none of their cases.

A step that the host bounds feels each of them. Releases after 2.11 generate the wrappers of
training and of subclasses for each graph, which leaves only that of inference to shorten.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd.runtime_wrappers import (
    AOTDispatchSubclassWrapper,
    RuntimeWrapper,
)


@contextmanager
def shortening_wrappers() -> Iterator[None]:
    decides_in_each_call = torch.__version__.startswith("2.11.")
    wrap, wrap_subclasses = RuntimeWrapper.post_compile, AOTDispatchSubclassWrapper.post_compile

    def post_compile(wrapper: Any, run: Any, config: Any, *, runtime_metadata: Any) -> Any:
        if decides_in_each_call and wrapper.trace_joint and _is_plain(run.__self__):
            _shorten(run.__self__)
        usual = wrap(wrapper, run, config, runtime_metadata=runtime_metadata)
        if wrapper.trace_joint or wrapper.disable_amp or not _needs_no_epilogue(runtime_metadata):
            return usual
        return _for_inference(usual, run, runtime_metadata)

    def unwrapping(wrapper: Any, run: Any, config: Any, *, runtime_metadata: Any) -> Any:
        usual = wrap_subclasses(wrapper, run, config, runtime_metadata=runtime_metadata)
        if usual is run or not decides_in_each_call:
            return usual
        return _with_inner_tensors(usual, runtime_metadata)

    with (
        mock.patch.object(RuntimeWrapper, "post_compile", post_compile),
        mock.patch.object(AOTDispatchSubclassWrapper, "post_compile", unwrapping),
    ):
        yield


def _needs_no_epilogue(m: Any) -> bool:
    return m.grad_enabled_mutation is None and not (
        m.num_mutated_inp_runtime_indices or m.num_outputs_aliased or m.num_intermediate_bases
        or m.dynamic_outputs
    )  # fmt: skip


def _for_inference(usual: Any, compiled: Any, metadata: Any) -> Any:
    overwritten, is_checked = metadata.mutated_graph_handled_indices_seen_by_autograd, False
    has_grad, set_grad = torch.is_grad_enabled, torch._C._set_grad_enabled

    @wraps(usual)
    def run(args: list[Any]) -> Any:
        nonlocal is_checked
        if not is_checked:  # torch looks at what custom operators alias in the first call
            is_checked = True
            return usual(args)
        if overwritten:
            torch.autograd.graph.increment_version([args[at] for at in overwritten])
        if not has_grad():
            return compiled(args)
        try:
            set_grad(False)
            return compiled(args)
        finally:
            set_grad(True)

    return run


def _paths(meta: Any, path: str = "") -> Iterator[str | None]:
    """The attributes that lead to each plain tensor in a subclass, and None for a symbolic size."""
    if not hasattr(meta, "attrs"):
        yield path[1:]
        return
    for name, inner in meta.attrs.items():
        yield from _paths(inner, f"{path}.{name}")
    yield from (None for n in (*meta.outer_size, *meta.outer_stride) if type(n) is not int)


def _with_inner_tensors(usual: Any, metadata: Any) -> Any:
    """Dynamo's guards fix which tensors a subclass holds, so it need not be asked in each call."""
    paths = [(at, x) for at, meta in enumerate(metadata.subclass_inp_meta) for x in _paths(meta)]
    if any(path is None for _, path in paths):
        return usual
    getters = [(at, attrgetter(path) if path else None) for at, path in paths]

    def run(args: list[Any]) -> Any:
        plain = [get(args[at]) if get else args[at] for at, get in getters]
        args.clear()
        return usual(plain)

    vars(run).update(vars(usual))
    return run


def _is_plain(function: Any) -> bool:
    m = function.metadata
    return not (
        function.maybe_subclass_metadata or m.tokens or m.num_backward_tokens
        or m.is_rng_op_functionalized or m.num_graphsafe_rng_states
        or m.num_mutated_inp_runtime_indices or m.num_outputs_aliased or m.num_intermediate_bases
        or m.indices_of_inputs_that_requires_grad_with_mutations_in_bw
        or m.num_tensors_saved_with_no_vc_check or m.num_opaque_objects_saved_for_bw
        or m.dynamic_saved_tensors_idxs or function.num_symints_saved_for_bw
        or _has_backward_state(function)
    )  # fmt: skip


def _has_backward_state(function: Any) -> bool:
    """Compiled autograd passes hooks so."""
    return bool(inspect.getclosurevars(function.forward).nonlocals["backward_state_indices"])


def _layout_test(wanted: Any) -> Callable[[Any], bool]:
    if wanted.memory_format is not None:
        return lambda x: x.is_contiguous(memory_format=wanted.memory_format)
    return lambda x: x.stride() == wanted.stride


def _shorten(function: Any) -> None:
    m, usual_forward, usual_backward = function.metadata, function.forward, function.backward
    count, saved = m.num_forward_returns, m.tensors_saved_for_backwards_with_vc_check_slice
    tensors = [at for at, x in enumerate(m.output_info) if issubclass(x.raw_type, torch.Tensor)]
    trained = [at for at in tensors if m.output_info[at].requires_grad]
    constant = [at for at in tensors if at not in trained]
    tests = [_layout_test(x.memory_format) for x in m.subclass_tangent_meta]
    is_autocast = torch._C._is_any_autocast_enabled
    transform = torch._C._functorch.peek_interpreter_stack

    def forward(ctx: Any, *args: Any) -> Any:
        if is_autocast():
            return usual_forward(ctx, *args)
        made = function.compiled_fw(list(args))
        ctx.save_for_backward(*[x.detach() if x._is_view() else x for x in made[saved]])
        ctx._tensors_no_vc_check, ctx.symints, ctx.opaque_objects = [], [], []
        results = list(made[:count])
        for at in m.unsafe_view_out_indices:
            results[at] = torch.ops.aten._unsafe_view(results[at], results[at].shape)
        ctx.mark_non_differentiable(*[results[at] for at in constant])
        ctx._materialize_non_diff_grads = False
        return tuple(results)

    def backward(ctx: Any, *given: Any) -> Any:
        gradients, run = [given[at] for at in trained], function.compiled_bw
        is_usual = run and not (m.bw_donated_idxs or torch.is_grad_enabled() or is_autocast())
        is_refused = m.deterministic is False and torch.are_deterministic_algorithms_enabled()
        fit = (
            type(x) is torch.Tensor and test(x) for x, test in zip(gradients, tests, strict=True)
        )
        if is_refused or transform() or not (is_usual and all(fit)):
            return usual_backward(ctx, *given)
        args = [*ctx.saved_tensors, *gradients]
        ctx.maybe_clear_saved_tensors()
        return tuple(run(args))

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
