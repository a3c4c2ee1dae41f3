"""Pads a linear layer with a large result of odd width, before autograd.

Its GEMMs would be padded anyway. This way the padded result is what is saved, with no copy, and its
gradient can overwrite it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.splicing import Proxy, arguments, splice, traced
from spotweld.ir.graph import Origin, reachable
from spotweld.ops.operands import ALIGNMENT
from spotweld.options import Options
from spotweld.passes.graph.chunking import is_huge
from spotweld.torch_shim import graphs

_LARGE, _LEAST_ROWS = 1 << 25, 4  # elements, and rows for each term, which outweigh the weights
_STEP = ALIGNMENT // 2


def _is_worth_padding(rows: int, width: int, terms: int, device: str) -> bool:
    return device == "cuda" and rows * width >= _LARGE and rows >= _LEAST_ROWS * terms


def pad_logits(module: fx.GraphModule, options: Options) -> Iterator[Origin]:
    for node in module.graph.find_nodes(op="call_function", target=F.linear):
        named, result = arguments(node, "input", "weight", "bias"), traced(node)
        weight, bias = traced(named["weight"]), traced(named.get("bias"))
        tensors = [x for x in (result, weight, bias) if x is not None]
        if not all(map(graphs.is_ordinary, tensors)) or weight.dim() != 2:
            continue
        width, is_trained = weight.shape[0], result.requires_grad and result.dtype in nodes.HALVES
        if not (is_trained and type(width) is int and width % _STEP) or _is_returned(node):
            continue
        sizes = nodes.hint(*result.shape[:-1]), width, nodes.hint(weight.shape[1])
        has_plain_bias = bias is None or nodes.equal(bias.shape, [width])
        is_chunked = is_huge(sizes, result.element_size(), options.memory)
        if has_plain_bias and _is_worth_padding(*sizes, result.device.type) and not is_chunked:
            yield splice("matmul padded", node, partial(_padded, named, width))


def _is_returned(node: fx.Node) -> bool:
    """Then the copy is needed in any case, and can be saved instead."""

    def is_alias(user: fx.Node) -> bool:
        own = traced(user)
        return graphs.is_ordinary(own) and graphs.storage_key(own) == graphs.storage_key(
            traced(node)
        )

    aliases = reachable([node], lambda x: filter(is_alias, x.users))
    return any(user.op == "output" for x in aliases for user in x.users)


def _padded(named: dict[str, Any], width: int, proxy: Proxy) -> Any:
    more, bias = -width % _STEP, named.get("bias")
    weight = F.pad(proxy(named["weight"]), (0, 0, 0, more))
    result = F.linear(proxy(named["input"]), weight, bias and F.pad(proxy(bias), (0, more)))
    return result[..., :width].contiguous()


def save_with_padding(edit: Editor) -> None:
    """Keeps the partitioner from saving the padded weights, or the result without its padding."""

    def is_moved(node: fx.Node) -> bool:
        return nodes.is_tensor(node) and nodes.only_moves(node)

    for gemm in edit.each(aten.mm.default, aten.addmm.default):
        weights = [gemm.args[-1]]
        while nodes.is_view(weights[-1]) or weights[-1].target in nodes.CASTS:
            weights.append(weights[-1].args[0])
        if weights[-1].target is not aten.constant_pad_nd.default:
            continue
        after = reachable([gemm], lambda x: filter(is_moved, x.users)) - {gemm}
        is_cut = any(x.target is aten.slice.Tensor for x in after)
        if is_cut and nodes.base_of(weights[-1].args[0]) not in edit.overwritten:
            for node in filter(nodes.is_in_forward, (*weights, *after)):
                nodes.never_save(node)
