"""torch's private interfaces that rewrites of FX graphs need."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.utils._pytree import tree_leaves

_STEERING = re.compile(
    r"_increment_nesting$|dual|^torch\.autograd\.(grad|backward)$|^torch\.nn\.attention\._|_sdp$"
)


def faking(graph: fx.Graph) -> Callable[[], Any]:
    """Makes contexts in which operators work on this graph's fake tensors."""
    examples = (
        leaf
        for node in graph.nodes
        for leaf in tree_leaves(node.meta.get("val", node.meta.get("example_value")))
    )
    mode = next((x.fake_mode for x in examples if isinstance(x, FakeTensor)), None)
    mode = mode or FakeTensorMode()

    @contextmanager
    def context() -> Iterator[None]:
        with mode, enable_python_dispatcher():
            yield

    return context


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument of an operator's call by its name, defaults included."""
    parameters = node.target._schema.arguments
    defaults = {p.name: p.default_value for p in parameters if p.has_default_value()}
    given = dict(zip((p.name for p in parameters), node.args, strict=False))
    return {p.name: None for p in parameters} | defaults | given | dict(node.kwargs)


def arranged(op: Any, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments that `op` takes, picked by name."""
    parameters = op._schema.arguments
    args = tuple(values[p.name] for p in parameters if not p.kwarg_only)
    return args, {p.name: values[p.name] for p in parameters if p.kwarg_only}


def retarget(node: fx.Node, target: Any) -> None:
    """Assigning alone would leave the node under its old target in the graph's index."""
    index = node.graph._find_nodes_lookup_table
    index.remove(node)
    node.target = target
    index.insert(node)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def is_unbacked(example: Any) -> bool:
    """Whether a size of a fake tensor depends on data."""
    return example._has_symbolic_sizes_strides and bool(
        symbolic_shapes.free_unbacked_symbols(example)
    )


def is_ordinary(example: Any) -> bool:
    """Whether it stands for a strided tensor of no subclass."""
    return type(example) is FakeTensor and example.layout is torch.strided


def storage_key(example: torch.Tensor) -> int:
    return example.untyped_storage()._cdata


def all_graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Itself and its subgraphs, such as a block under autocast or a branch."""
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of the graphs alone: tensors and other attributes are shared."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    for name, part in list(copy.named_children()):
        if isinstance(part, fx.GraphModule):
            setattr(copy, name, copied(part))
    return copy


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for part in all_graphs(module) for node in part.graph.nodes]


def switches_autograd(graph: fx.Graph) -> bool:
    """Whether one of Dynamo's graphs may end with autograd off."""
    names = (getattr(node.target, "__name__", "") for node in graph.nodes)
    return any("grad_enabled" in name or "inference_mode" in name for name in names)


def steers_attention(module: fx.GraphModule) -> bool:
    """Whether one of Dynamo's graphs takes derivatives itself, or holds an `sdpa_kernel` block."""
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    calls = (node.target for node in all_nodes(module) if node.op == "call_function")
    names = (f"{getattr(f, '__module__', '')}.{getattr(f, '__name__', '')}" for f in calls)
    return any(map(_STEERING.search, names))


def size_hint(size: Any) -> int:
    """A size's value in the call that was traced. It adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def is_weight(placeholder: fx.Node, example: Any) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a module's buffer."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", "")
    name = name() if callable(name) else name
    is_buffer = isinstance(example, torch.Tensor) and "._buffers[" in name
    return is_buffer or isinstance(example, torch.nn.Parameter)


def dynamo_position(placeholder: fx.Node) -> int | None:
    """Which input of Dynamo's graph an input of the ATen graph is, or is a part of."""
    described = placeholder.meta.get("desc")
    while type(described).__name__ == "SubclassGetAttrAOTInput":
        described = described.base
    return described.idx if type(described).__name__ == "PlainAOTInput" else None


version_of = operator.attrgetter("_version")  # counts the writes to a tensor


def free_storage(storage: torch.UntypedStorage, message: str) -> None:
    """Releases the memory. Whatever then asks for its address gets an error with this message."""
    storage.resize_(0)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
