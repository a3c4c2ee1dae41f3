"""Cancels `split` against `cat`."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.torch_shim import graphs

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


@dataclass(frozen=True)
class _Piece:
    """`whole[start:end]` along `dim`."""

    whole: fx.Node
    dim: int
    start: Any
    end: Any


def _as_piece(node: fx.Node) -> _Piece | None:
    if not nodes.is_tensor(node):
        return None
    if node.target is operator.getitem and node.args[0].target in _SPLITS:
        split, position = node.args
        whole, dim = split.args[0], graphs.named_arguments(split)["dim"] % example(node).dim()
        start = sum(part.shape[dim] for part in example(split)[:position])
    elif node.target is aten.slice.Tensor:
        named = graphs.named_arguments(node)
        whole, dim, start = named["self"], named["dim"] % example(node).dim(), named["start"] or 0
        if named["step"] != 1 or not isinstance(start, int) or start < 0:
            return None
    else:
        return None
    return _Piece(whole, dim, start, start + example(node).shape[dim])


def _parts(cat: fx.Node) -> tuple[list[fx.Node], int] | None:
    """The parts and the dimension, unless the cat promotes a type or skips a part."""
    named, result = graphs.named_arguments(cat), example(cat)
    parts = list(named["tensors"])
    if not nodes.is_tensor(cat) or not all(map(nodes.is_tensor, parts)):
        return None
    if any(example(x).dtype != result.dtype or example(x).dim() != result.dim() for x in parts):
        return None
    return parts, named["dim"] % result.dim()


def _whole_of(parts: list[fx.Node], dim: int) -> fx.Node | None:
    """The tensor that these are all the pieces of, in order."""
    whole, reached = None, 0
    for piece in map(_as_piece, parts):
        if piece is None or piece.dim != dim or not nodes.equal([piece.start], [reached]):
            return None
        if piece.whole is not (whole := whole or piece.whole):
            return None
        reached = piece.end
    return whole if whole and nodes.equal([example(whole).shape[dim]], [reached]) else None


def _is_one_function(parts: list[fx.Node]) -> bool:
    """Whether each part is the same pointwise function of one tensor, and has no other use."""
    first = parts[0]
    return (
        torch.Tag.pointwise in getattr(first.target, "tags", ())
        and nodes.is_pure(first)
        and all(
            part.target is first.target
            and part.all_input_nodes == [part.args[0]]
            and repr((part.args[1:], part.kwargs)) == repr((first.args[1:], first.kwargs))
            and len(part.users) == 1
            for part in parts
        )
    )


def cancel_splits(edit: Editor) -> None:
    for cat in edit.each(aten.cat.default):
        if (found := _parts(cat)) is None:
            continue
        (parts, dim), functions = found, []
        while not (whole := _whole_of(parts, dim)) and _is_one_function(parts):
            functions.append(parts[0])
            parts = [part.args[0] for part in parts]
        if whole is None:
            _take_parts_back(edit, cat, *found)
            continue
        edit.note("split and cat", cat)
        with edit.before(cat):
            for function in reversed(functions):
                whole = edit.call(function.target, whole, *function.args[1:], **function.kwargs)
            edit.replace(cat, edit.copy(whole, example(cat).stride()))


def _take_parts_back(edit: Editor, cat: fx.Node, parts: list[fx.Node], dim: int) -> None:
    """A piece of a cat that is one of its parts is that part."""
    spans, start = [], 0
    for part in parts:
        spans.append((start, start := start + example(part).shape[dim]))
    users = [x for user in cat.users for x in (user.users if user.target in _SPLITS else [user])]
    for user in users:
        piece = _as_piece(user)
        # A view of the cat must stay one wherever its memory or its strides can be seen.
        if piece is None or piece.dim != dim or not nodes.is_fused_onward(user):
            continue
        if any(nodes.is_view(later) for later in user.users):
            continue
        for part, span in zip(parts, spans, strict=True):
            if nodes.equal(span, (piece.start, piece.end)):
                edit.note("split and cat", user)
                user.replace_all_uses_with(part)
                edit.erase(user)
                break
