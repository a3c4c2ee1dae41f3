"""Recomputes a gated activation, such as SwiGLU's product, instead of saving it.

Its factors are saved anyway. On Hopper, the GEMM that loads them for their gradients writes the
product too, so a third of the block's saved memory costs no pass of its own.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.ops import gemm_cost
from spotweld.options import Options

_GEMMS = aten.mm.default, aten.addmm.default, aten._grouped_mm.default
_LEAST_ELEMENTS, _MOST_STEPS = 1 << 23, 16


def without_gated_activations(saved: list[fx.Node], options: Options) -> list[fx.Node]:
    def follows_from_saved(node: Any, depth: int) -> bool:
        if node in saved and not _is_gated(nodes.base_of(node)):
            return True
        is_cheap = nodes.is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_cheap = is_cheap and depth < _MOST_STEPS and nodes.is_pure(node)
        return is_cheap and all(follows_from_saved(x, depth + 1) for x in node.all_input_nodes)

    if options.fusion.matmul is False:
        return saved
    return [x for x in saved if not (_is_gated(nodes.base_of(x)) and follows_from_saved(x, 0))]


def _is_gated(node: fx.Node) -> bool:
    if node.target is not aten.mul.Tensor or not all(map(nodes.is_tensor, node.args)):
        return False
    value = example(node)
    is_large = value.dtype in nodes.HALVES and nodes.hint(*value.shape) >= _LEAST_ELEMENTS
    is_between_gemms = all(x.target in _GEMMS for x in nodes.readers(node)) and all(
        nodes.are_alike(example(x), value) and _comes_from_gemm(x) for x in node.args
    )
    return (
        is_large and is_between_gemms and bool(gemm_cost.hopper_multiprocessors(str(value.device)))
    )


def _comes_from_gemm(node: Any) -> bool:
    for _ in range(_MOST_STEPS):
        if node.target in _GEMMS or not (node.all_input_nodes and nodes.is_generated(node)):
            break
        node = node.all_input_nodes[0]
    return node.target in _GEMMS
