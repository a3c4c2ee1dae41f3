"""Questions about the nodes of an ATen graph. None of them adds a guard."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from spotweld import torch_shim
from spotweld.frontend import operators
from spotweld.frontend.lowering import LOWERINGS
from spotweld.ir.graph import CallKind
from spotweld.ops import library
from spotweld.torch_shim import graphs
from spotweld.torch_shim.dtypes import is_plain

aten = torch.ops.aten
COPIES = (aten.clone.default, operators.laid_out)
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
HALVES = (torch.float16, torch.bfloat16)
_REGROUPINGS = (aten.view.dtype, aten.view_as_complex.default)
_RESHAPES = (
    aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach,
    aten.expand,
)  # fmt: skip


def example(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, fx.Node) else value


def is_tensor(value: Any) -> bool:
    """Whether it is a node of an ordinary tensor whose sizes do not depend on data."""
    found = example(value) if isinstance(value, fx.Node) else None
    return isinstance(found, torch.Tensor) and is_plain(found) and not graphs.is_unbacked(found)


def equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of sizes are the same in every call."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def are_fixed(sizes: Iterable[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def hint(*sizes: Any) -> int:
    """The product of sizes in the traced call. It may steer cost, but never legality."""
    return math.prod(map(graphs.size_hint, sizes))


def are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have one shape, type and device."""
    same_kind = first.dtype == second.dtype and first.device == second.device
    return same_kind and equal(first.shape, second.shape)


def has_strides(tensor: torch.Tensor, strides: Sequence[Any]) -> bool:
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in steps)


def can_stand_in(now: torch.Tensor, was: torch.Tensor, users: Iterable[fx.Node]) -> bool:
    """Whether its layout is the same to them. Views that regroup bytes check every stride."""
    if any(user.target in _REGROUPINGS for user in users):
        return equal(now.stride(), was.stride())
    return has_strides(now, was.stride())


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> list[Any]:
    """Strides without gaps. `order` lists the dimensions from slowest to fastest."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * shape[dim]
    return strides


def channels_last_strides(shape: Sequence[Any]) -> list[Any]:
    return dense_strides(shape, [0, *range(2, len(shape)), 1])


def is_channels_last(tensor: torch.Tensor) -> bool:
    return has_strides(tensor, channels_last_strides(tensor.shape))


def is_view(node: fx.Node) -> bool:
    """Whether it shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def only_moves(node: fx.Node) -> bool:
    return is_view(node) or node.target in COPIES


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.args[0]
    return node


def before_views(node: fx.Node) -> fx.Node:
    """Back through the views that are the same whatever their argument's strides and offset."""
    while is_view(node) and is_generated(node) and node.target is not operator.getitem:
        node = node.args[0]
    return node


def is_pure(node: fx.Node) -> bool:
    """Whether equal arguments give equal results, and nothing else happens."""
    if node.op != "call_function" or torch_shim.makes_sizes(node):
        return False
    if node.target is operator.getitem:
        return True
    if library.is_ordered(node.target) or "empty" in node.target.__name__:
        # Attention counts as random only where it drops out.
        return library.is_attention(node.target) and not graphs.named_arguments(node)["dropout_p"]
    return library.classify(node.target) is not CallKind.HOST


def is_generated(node: fx.Node) -> bool:
    """Whether it becomes part of a kernel of ours, where layouts do not matter."""
    if node.target is operator.getitem:
        return is_generated(node.args[0])
    if node.target not in LOWERINGS or "as_strided" in node.target.__name__:
        return False
    values = map(example, (node, *node.all_input_nodes))
    return all(is_plain(value) for value in values if isinstance(value, torch.Tensor))


def is_library_call(node: fx.Node) -> bool:
    return node.target not in LOWERINGS and library.classify(node.target) is CallKind.LIBRARY


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """The users of a node, seen through views."""
    for user in node.users:
        if is_view(user) and user.args[0] is node and is_generated(user):
            yield from readers(user)
        else:
            yield user


def escapes(node: fx.Node) -> bool:
    """Whether someone can tell which memory it has: the caller, or an operation unknown to us."""
    return not all(is_generated(user) or is_library_call(user) for user in readers(node))


def is_fused_onward(node: fx.Node) -> bool:
    """Whether only our kernels read it, so that more pointwise work on it costs no launch."""
    return all(map(is_generated, readers(node)))


def sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_reshape(node: fx.Node) -> bool:
    """Whether it holds its argument's elements, in the same logical order."""
    if node.target not in COPIES and torch_shim.family(node.target) not in _RESHAPES:
        return False
    new, old = example(node), example(node.args[0])
    if not (is_tensor(node) and is_tensor(node.args[0])):
        return False
    return new.dtype == old.dtype and statically_known_true(new.numel() == old.numel())


def before_reshapes(node: fx.Node) -> fx.Node:
    while is_reshape(node):
        node = node.args[0]
    return node


def is_in_forward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") != "is_backward"


def never_save(node: fx.Node) -> None:
    """Has the backward pass recompute it, unless the user's own checkpoint says otherwise."""
    if "recompute" not in node.meta:
        node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
