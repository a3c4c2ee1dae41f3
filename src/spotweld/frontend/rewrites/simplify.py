"""Dead code elimination (DCE), common subexpression elimination (CSE), and copy elision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld.frontend import attention_op, nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor

_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)


def dce(edit: Editor) -> None:
    for node in edit.each():
        if not node.users and nodes.is_pure(node):
            if nodes.is_library_call(node):
                edit.note("dead code", node)
            edit.erase(node)


def _is_as_good(source: fx.Node, copy: fx.Node) -> bool:
    """It must start with its storage: some libraries refuse the addresses that a slice can have."""
    now, was = example(source), example(copy)
    is_same = nodes.are_alike(was, now) and nodes.has_strides(now, was.stride())
    return is_same and nodes.equal([now.storage_offset()], [0])


def drop_copies(edit: Editor) -> None:
    """A library then reads the original, and later rewrites see through fewer nodes."""
    for node in edit.each(*nodes.COPIES, *nodes.CASTS, *_SCALINGS):
        source = node.args[0]
        if not (nodes.is_tensor(node) and nodes.is_tensor(source)) or nodes.escapes(node):
            continue
        is_scaling = node.target in _SCALINGS
        if is_scaling and not (type(node.args[1]) in (int, float) and node.args[1] == 1):
            continue
        if _is_as_good(source, node) and nodes.base_of(source) not in edit.overwritten:
            if not nodes.is_fused_onward(node) and not nodes.is_generated(nodes.base_of(source)):
                edit.note("needless copy", node)
            edit.replace(node, source)


def drop_round_trips(edit: Editor) -> None:
    """Copies into another layout and back again, such as those around a library's attention."""
    _drop_round_trips(edit, lambda base: not nodes.is_generated(base))


def drop_attention_round_trips(edit: Editor) -> None:
    """Before the partitioner, which would save both our attention's result and its copy."""
    calls = set(edit.each(attention_op.forward))
    if calls:
        _drop_round_trips(edit, lambda base: not calls.isdisjoint(base.all_input_nodes))


def _drop_round_trips(edit: Editor, is_wanted: Callable[[fx.Node], bool]) -> None:
    for node in edit.each(*nodes.COPIES):
        source = first = nodes.before_views(node.args[0])
        while source.target in nodes.COPIES:
            source = nodes.before_views(source.args[0])
        base = nodes.base_of(source)
        if source is first or not is_wanted(base) or base in edit.overwritten:
            continue
        if not (nodes.is_tensor(node) and nodes.is_tensor(source)) or nodes.escapes(node):
            continue
        with edit.before(node):
            direct = edit.viewed_alike(node, source)
        if direct and _is_as_good(direct, node):
            edit.note("needless copy", node)
            edit.replace(node, direct)
        elif direct:
            edit.erase(direct)


def cse(edit: Editor) -> None:
    seen: dict[Any, fx.Node] = {}
    for node in edit.each():
        if not nodes.is_pure(node):
            continue
        # A rewrite may have given one of two equal values another layout.
        strides = example(node).stride() if nodes.is_tensor(node) else None
        first = seen.setdefault((node.target, *map(_key, (node.args, node.kwargs, strides))), node)
        if first is node or not first.users or _may_escape(node):
            continue
        if nodes.is_library_call(node):
            edit.note("common subexpression", node)
        node.replace_all_uses_with(first)
        edit.erase(node)


def _may_escape(node: fx.Node) -> bool:
    if isinstance(example(node), list | tuple):
        return any(map(nodes.escapes, node.users))
    return nodes.escapes(node)


def _key(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple((name, _key(item)) for name, item in sorted(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, fx.Node | torch.Tensor):
        return id(value)
    return repr(value)  # which tells 1 from 1.0 and True, and 0.0 from -0.0
