"""Keeps a broadcast mask from sending attention to torch's unfused steps. Before autograd."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.rewrites.splicing import Proxy, arguments, splice, traced
from spotweld.ir.graph import Origin
from spotweld.options import Options
from spotweld.torch_shim import graphs

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def lay_out_masks(module: fx.GraphModule, options: Options) -> Iterator[Origin]:
    """On a GPU, torch's fused kernels take only masks whose last dimension lies along memory."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        named = arguments(node, *_PARAMETERS)
        if not isinstance(named.get("attn_mask"), fx.Node) or named.get("is_causal"):
            continue
        if named.get("dropout_p") and options.numerics.eager_rng:
            continue  # the fused kernels draw in another order
        mask, result = traced(named["attn_mask"]), traced(node)
        if not graphs.is_ordinary(mask) or mask.dtype is not torch.bool or mask.dim() < 2:
            continue
        is_plain = graphs.is_ordinary(result) and result.is_contiguous() and result.dim() == 4
        is_strided = not (nodes.equal(mask.stride()[-1:], [1]) or nodes.equal(mask.shape[-1:], [1]))
        if is_plain and is_strided and options.wants_rewrite("attention", mask.is_cuda):
            yield splice("attention mask laid out", node, partial(_with_dense_mask, named))


def _with_dense_mask(named: dict[str, Any], proxy: Proxy) -> Any:
    """Unlike cuDNN, the unfused steps add minus infinity, and zero a row that allows no key."""
    given = dict(fx.node.map_arg(named, proxy))
    has_keys = given["attn_mask"].any(-1, keepdim=True)
    allowed = torch.logical_or(given["attn_mask"], torch.logical_not(has_keys))
    # Nothing here comes from the queries, so that a constant mask stays a constant.
    added = torch.where(allowed, 0.0, -math.inf).to(traced(named["query"]).dtype)
    given["attn_mask"] = added.contiguous()
    result = F.scaled_dot_product_attention(**given)
    return torch.where(has_keys, result, result * 0).contiguous()
