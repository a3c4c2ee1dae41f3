"""Calls that write to their arguments, which torch has wrapped to write copies instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld.frontend import control_flow
from spotweld.frontend.lowering import Unsupported
from spotweld.frontend.values import Values, example_of
from spotweld.ir.graph import (
    Call,
    CallKind,
    Donated,
    Node,
    Origin,
    Overwritten,
    Result,
    map_leaves,
)
from spotweld.ops import library
from spotweld.ops.triton_launch import TritonLaunch
from spotweld.torch_shim import user_code
from spotweld.torch_shim.dtypes import is_plain


def _donated(t: Values, source: fx.Node | None) -> Any:
    if source is None:
        return None
    example, base = example_of(source), t.base_of(source)
    if not is_plain(example):
        raise Unsupported(f"it writes to a {example.dtype} {example.layout} tensor")
    # Eager too overwrites the very tensor that a custom operator returned.
    memory = t.externals.get(base)
    is_custom = isinstance(memory, Result) and library.is_custom(memory.call.target)
    is_filled = torch.are_deterministic_algorithms_enabled()
    is_empty = "empty" in getattr(base.target, "__name__", "") and not (memory or is_filled)
    value, strides = t.values[source], tuple(map(t.sizes, example.stride()))
    inputs = () if is_empty else (value,)
    return t.builder.derive(
        Donated, value, inputs=inputs, strides=strides, may_be_foreign=is_custom
    )


def _after(t: Values, call: Call, memory: Any) -> Node | None:
    if memory is None:
        return None
    return t.builder.derive(Overwritten, memory, inputs=(call, memory), strides=memory.strides)


def _triton_kernel(
    t: Values, example: Any, *, kernel_idx: int, constant_args_idx: int, grid: Any,
    tma_descriptor_metadata: Any, kwargs: dict[str, Any], tensors_to_clone: list[str],
    launch_kwargs: tuple[str, ...] = (),  # which go by name, as we pass them all
) -> dict[str, Any]:  # fmt: skip
    if tma_descriptor_metadata:
        raise Unsupported("it takes TMA descriptors from the host")
    kernel, constants = user_code.triton_kernel(kernel_idx, constant_args_idx)
    examples = {name: example_of(x) for name, x in kwargs.items()}
    tensors = [name for name, x in examples.items() if isinstance(x, torch.Tensor)]
    if not tensors:
        raise Unsupported("it takes no tensor")
    numbers = [name for name in kwargs if name not in tensors]
    written = {name: _donated(t, kwargs[name]) for name in tensors if name in tensors_to_clone}
    device = examples[tensors[0]].device
    launch = TritonLaunch(kernel, constants, tensors, numbers, list(written), device)
    t.builder.origin = Origin(launch.__name__, t.builder.origin.line)
    args = (
        tuple(written.get(name) or t.operand(kwargs[name], fresh=False) for name in tensors),
        tuple(t.operand(kwargs[name], fresh=False) for name in numbers),
        tuple(tuple(t.operand(size, fresh=False) for size in sizes) for sizes in grid),
    )
    call = t.call(launch, CallKind.USER_KERNEL, args, ordered=True)
    return {name: _after(t, call, memory) for name, memory in written.items()}


def _by_arguments(t: Values, example: Any, op: Any, **kwargs: Any) -> list[Any]:
    """Each written argument has a result."""
    schema = user_code.schema_of(op, None)
    names = user_code.written_names(schema)
    written = {name: map_leaves(lambda x: _donated(t, x), kwargs.get(name)) for name in names}
    return _call(t, example, op, schema, kwargs | written, list(written.values()))


def _by_bases(t: Values, example: Any, op: Any, **kwargs: Any) -> list[Any]:
    """The written arguments are views of some bases, each of which has a result."""
    if user_code.is_out_variant(op):
        raise Unsupported("an operator with out arguments")
    holder = t.values[kwargs["_op_schema"]] if "_op_schema" in kwargs else None
    schema, bases = user_code.schema_of(op, holder), kwargs["_all_bases"]
    memory, fakes = [_donated(t, base) for base in bases], list(map(example_of, bases))

    def view(at: int, fake: torch.Tensor) -> Node:
        return memory[at] if fake is fakes[at] else t.view(memory[at], bases[at], fake)

    written = user_code.written_views(schema, fx.node.map_arg(kwargs, example_of), fakes, view)
    return _call(t, example, op, schema, kwargs | written, memory)


def _call(
    t: Values, example: Any, op: Any, schema: Any, named: dict[str, Any], memory: list[Any]
) -> list[Any]:
    """The operator's own results, or one None if it has none, and then what it has written."""
    args, kwargs = user_code.call_of(schema, named)
    own = example[: len(example) - len(memory)]
    if getattr(op, "namespace", "") == "higher_order":
        if op.__name__ not in control_flow.BUILDERS:
            raise Unsupported(f"{op.__name__} writes to its operands")
        results = control_flow.BUILDERS[op.__name__](t, own, *args, **kwargs)
        call = t.latest_control_flow
    else:
        t.allow_fallback(op)
        t.builder.origin = Origin(str(op), t.builder.origin.line)
        args, kwargs = fx.node.map_arg((args, kwargs), lambda x: t.operand(x, fresh=True))
        t.prepare_sizes(own)
        call = t.call(op, CallKind.FALLBACK, args, dict(kwargs), ordered=True)
        results = t.results(call, own) if len(own) > 1 else [t.results(call, own[0])]
    return [*results, *map_leaves(lambda x: _after(t, call, x), memory)]


# As in control_flow.BUILDERS.
BUILDERS: dict[str, Callable[..., Any]] = {
    "triton_kernel_wrapper_functional": _triton_kernel,
    "auto_functionalized": _by_arguments,
    "auto_functionalized_v2": _by_bases,
}
