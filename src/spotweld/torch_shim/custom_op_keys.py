"""Describes what custom operators do when traced, which torch leaves out of its cache's key.

Fake implementations, decompositions and gradient formulas are any Python code. So each call is
traced alone, and the trace stands for that code.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch._guards import tracing
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from spotweld.torch_shim import graphs

_CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device, torch.memory_format


def custom_op_keys(module: fx.GraphModule) -> list[Any] | None:
    """For Dynamo's graph. None if some call cannot be described."""
    traces: dict[str, Any] = {}
    for node in graphs.all_nodes(module):
        is_operator = isinstance(node.target, OpOverload | OpOverloadPacket)
        if not is_operator or str(node.target).startswith(("aten.", "prims.", "spotweld.")):
            continue
        given = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("example_value", x))
        try:
            leaves, spec = tree_flatten(given)
            results = _layouts(node.meta.get("example_value"))
            call = repr((node.target, list(map(_concrete, leaves)), spec, results))
            if call not in traces:
                traces[call] = _trace(node.target, leaves, spec)
        except Exception:  # if the fault is the operator's, tracing the graph reports it
            return None
    return list(traces.items())


def _concrete(x: Any) -> Any:
    if type(x) is FakeTensor:
        return _hints(x.shape), _hints(x.stride()), x.dtype, x.device, x.requires_grad
    (x,) = _hints([x])
    if not isinstance(x, _CONSTANTS):
        raise TypeError(f"{x!r} belongs to this process")
    return x


def _hints(sizes: Any) -> list[Any]:
    return [graphs.size_hint(n) if isinstance(n, torch.SymInt) else n for n in sizes]


def _layouts(value: Any) -> list[Any]:
    tensors = (x for x in tree_leaves(value) if isinstance(x, torch.Tensor))
    return [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in tensors]


def _trace(op: Any, leaves: list[Any], spec: Any) -> Any:
    def with_gradients(*_: Any) -> Any:
        args, kwargs = tree_unflatten(values, spec)
        results = [y for y in tree_leaves(op(*args, **kwargs)) if isinstance(y, torch.Tensor)]
        if ends := [y for y in results if y.requires_grad]:
            starts, seeds = [x for x in tensors if x.requires_grad], map(torch.empty_like, ends)
            results += torch.autograd.grad(ends, starts, list(seeds), allow_unused=True)
        return results

    with (
        tracing(None),
        FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True),
        torch.enable_grad(),
    ):
        values = [_fresh(*_concrete(x)) if torch.is_tensor(x) else _concrete(x) for x in leaves]
        tensors = list(filter(torch.is_tensor, values))
        traced = make_fx(with_gradients)(*tensors)
    if traced.graph.find_nodes(op="get_attr"):
        raise TypeError("its trace holds a tensor")
    details = [
        (
            str(getattr(x.target, "_schema", "")),
            getattr(x.target, "tags", ()),
            _layouts(x.meta.get("val")),
        )
        for x in traced.graph.nodes
    ]
    return traced.code, details


def _fresh(shape: Any, strides: Any, dtype: Any, device: Any, requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(
        shape, strides, dtype=dtype, device=device, requires_grad=requires_grad
    )
