"""How torch records calls that write to their arguments: custom operators and Triton kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.utils import _pytree as pytree


def triton_kernel(kernel_idx: int, constant_args_idx: int) -> tuple[Any, dict[str, Any]]:
    """The kernel, which may be an autotuner, and its arguments that are constants."""
    constants = kernel_side_table.get_constant_args(constant_args_idx)
    return kernel_side_table.get_kernel(kernel_idx), constants


def schema_of(op: Any, holder: Any) -> Any:
    """Of what `auto_functionalized` has wrapped. Control flow has its own, in `_op_schema`."""
    return op._schema if holder is None else pytree.tree_unflatten([], holder).schema


def written_names(schema: Any) -> list[str]:
    return auto_functionalize.get_mutable_args_from_schema(schema)[0]


def written_views(
    schema: Any, kwargs: dict[str, Any], bases: list[Any], view: Callable[[int, Any], Any]
) -> dict[str, Any]:
    """The written arguments of `auto_functionalized_v2`, whose other arguments here are fake.

    `view` makes each from the position of its base, and its own fake tensor.
    """

    def rebuilt(info: Any) -> Any:
        if isinstance(info, list):
            return list(map(rebuilt, info))
        if info is None:
            return None
        fake = bases[info.base_index].fake_mode
        with fake, fake.shape_env.suppress_guards():
            return view(info.base_index, info.regenerate_view(bases))

    names, types = auto_functionalize.get_mutable_args_from_schema(schema)
    found = auto_functionalize.read_view_information_from_args(names, types, dict(kwargs), bases)
    return {name: rebuilt(info) for name, info in found.items()}


def call_of(schema: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The positional and the keyword arguments for a schema, from all of them by name."""
    if getattr(schema, "tree_spec", None):
        return pytree.tree_unflatten([named[x.name] for x in schema.arguments], schema.tree_spec)
    args = [named.get(x.name, x.default_value) for x in schema.arguments if not x.kwarg_only]
    keywords = [x.name for x in schema.arguments if x.kwarg_only and x.name in named]
    return tuple(args), {name: named[name] for name in keywords}


def is_out_variant(op: Any) -> bool:
    """Such an operator's written arguments are recorded by their layouts alone."""
    return getattr(torch.Tag, "out", None) in getattr(op, "tags", ())
