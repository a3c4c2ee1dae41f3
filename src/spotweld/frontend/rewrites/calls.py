"""What the calls of Dynamo's graph are, whichever way the user spelled them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend.rewrites.splicing import traced

# The modules whose functions we know, each with its name in `score_programs.OWNERS`.
_MODULES = {
    "torch": "torch", "torch.functional": "torch", "torch.nn.functional": "functional",
    "torch._C._nn": "functional", "_operator": "operator", "operator": "operator",
}  # fmt: skip
_SYNONYMS = {
    "bmm": "matmul", "truediv": "div", "concat": "cat", "float": "to", "type_as": "to",
    "type": "to", "half": "to", "bfloat16": "to", "contiguous": "to", "clone": "to",
}  # fmt: skip
# Pointwise, though torch has no such tag on an operator of that name.
_POINTWISE = frozenset({
    "and_", "or_", "xor", "invert", "mod", "floordiv", "masked_fill", "where", "square", "clip",
    "gelu", "elu", "leaky_relu", "relu6", "hardtanh", "softplus", "softsign", "multiply", "divide",
})  # fmt: skip


def owner_of(node: fx.Node) -> str | None:
    if node.op == "call_method":
        return "method"
    return (
        _MODULES.get(getattr(node.target, "__module__", "")) if node.op == "call_function" else None
    )


def _spelling(node: fx.Node) -> str:
    return getattr(node.target, "__name__", node.target)


def out_of_place(node: fx.Node) -> str:
    """The name of its function, or of the twin that returns a new tensor."""
    name = _spelling(node)
    if owner_of(node) == "operator":
        return name[1:] if name.startswith("i") and hasattr(operator, f"__{name[1:]}__") else name
    return name if name.endswith("__") else name.removesuffix("_")


def name_of(node: Any) -> str:
    """One name for all spellings. It is empty unless the call is torch's, and gives a tensor."""
    if not (isinstance(node, fx.Node) and isinstance(traced(node), Tensor) and owner_of(node)):
        return ""
    return _SYNONYMS.get(name := out_of_place(node), name)


def writes(node: fx.Node) -> bool:
    return out_of_place(node) != _spelling(node) or _spelling(node) == "setitem" or is_flagged(node)


def is_flagged(node: fx.Node) -> bool:
    """Whether it may have been asked to work in place, by an argument."""
    is_positional = owner_of(node) == "functional" and any(x is True for x in node.args[-1:])
    return bool(node.kwargs.get("inplace") or "out" in node.kwargs or is_positional)


def is_pointwise(node: Any) -> bool:
    if not (name := name_of(node)) or name == "to" or is_flagged(node):
        return False
    family = getattr(torch.ops.aten, name, None)
    overloads = [getattr(family, own) for own in family.overloads()] if family else []
    arguments = *node.args, *node.kwargs.values()
    is_simple = all(isinstance(x, fx.Node | int | float | str | None) for x in arguments)
    is_tagged = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return is_simple and (is_tagged or name in _POINTWISE)


def is_undisturbed(tensors: Iterable[fx.Node], first: fx.Node, last: fx.Node) -> bool:
    """Whether nothing between two nodes can change these, so that they may be read later."""
    examples = [x for x in map(traced, tensors) if isinstance(x, Tensor)]
    storages, node = [x.untyped_storage() for x in examples], first
    while (node := node.next) is not last:
        if node.op in ("placeholder", "get_attr"):
            continue
        if not (owner_of(node) or getattr(node.target, "__module__", "") == "math"):
            return False
        if writes(node):
            written = traced(node.kwargs.get("out", node.args[0] if node.args else None))
            if not isinstance(written, Tensor) or written.untyped_storage() in storages:
                return False
    return True
