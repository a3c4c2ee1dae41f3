"""Gives an exported graph's attention the one ATen form that becomes an `Attention` node."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.torch_shim import graphs

ATTENTION = aten.scaled_dot_product_attention.default
_PLAIN_FORM = aten._scaled_dot_product_flash_attention_for_cpu.default


def use_one_form_of_attention(edit: Editor) -> None:
    """One that the rewrites know. torch would choose among kernels that a package does not have."""
    for node in edit.each(ATTENTION):
        with edit.before(node):
            edit.replace(node, _in_plain_form(edit, node))


def _in_plain_form(edit: Editor, node: fx.Node) -> fx.Node:
    named, result = graphs.named_arguments(node), example(node)
    *outer, heads, queries, width = [1] * (4 - result.dim()) + list(result.shape)

    def with_one_batch_dimension(x: fx.Node, own_heads: Any = None) -> fx.Node:
        last = [1, 1, 1, *example(x).shape][-3:]
        whole = [*outer, last[0] if own_heads is None else own_heads, *last[1:]]
        if not nodes.equal(example(x).shape, whole):
            x = edit.call(aten.expand.default, x, whole)
        return edit.reshaped(x, [math.prod(outer), *whole[-3:]])

    query = with_one_batch_dimension(named["query"], heads)
    key, value = (with_one_batch_dimension(named[name]) for name in ("key", "value"))
    if mask := named["attn_mask"]:
        mask = _additive(edit, mask, result)
        mask = with_one_batch_dimension(mask) if result.dim() > 4 else mask
    shape = [math.prod(outer), heads, queries, width]
    by_position = nodes.hint(example(query).stride(2)) > nodes.hint(example(query).stride(1))
    strides = nodes.dense_strides(shape, [0, 2, 1, 3] if by_position else [0, 1, 2, 3])
    with edit.faking():
        out = result.new_empty_strided(shape, strides)
        sums = result.new_empty(shape[:3], dtype=torch.promote_types(result.dtype, torch.float32))
    args = query, key, value, named["dropout_p"], named["is_causal"]
    call = edit.call_giving((out, sums), _PLAIN_FORM, *args, attn_mask=mask, scale=named["scale"])
    return edit.reshaped(edit.call_giving(out, operator.getitem, call, 0), result.shape)


def _additive(edit: Editor, mask: fx.Node, like: torch.Tensor) -> fx.Node:
    """Before it was broadcast, a mask may be a constant even if the batch varies."""
    while mask.target is aten.expand.default:
        mask = mask.args[0]
    if example(mask).dtype is not torch.bool:
        return mask
    kind = {"dtype": like.dtype, "device": like.device}
    seen, hidden = (edit.call(aten.full.default, [], n, **kind) for n in (0, -math.inf))
    return edit.call(aten.where.self, mask, seen, hidden)
