"""The matrix products that we generate, as sums of products, and do not leave to a library."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from spotweld.frontend.lowering.context import Context, Layout
from spotweld.frontend.lowering.terms import Term, where
from spotweld.frontend.torch_private import graphs
from spotweld.frontend.torch_types import is_plain
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node, positions
from spotweld.ir.index import ONE, Expr
from spotweld.options import Options

if TYPE_CHECKING:
    from spotweld.frontend.translate import Translator

aten = torch.ops.aten
_PLAIN = (aten.mm.default, aten.bmm.default, aten.mv.default)
_WITH_BIAS = (aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
_ATTENTION = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_HALVES = (torch.float16, torch.bfloat16)
_TYPES = (*_HALVES, torch.float32)
_COPIES = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_FEW_ROWS = 2  # up to which a row kernel beats the library
_MOST_ROWS = 8  # that a team of threads takes at once
_ONE_TILE = 16  # rows, up to which our tensor cores' kernel does
_FEW_KEYS = 1 << 21  # elements, over all heads
_MARK = "spotweld_is_generated"


def is_generated(node: fx.Node, options: Options) -> bool:
    """Whether this operation becomes part of our kernels. Rewrites leave such a node alone."""
    choice = options.fusion.matmul
    if choice is False or node.target not in (*_PLAIN, *_WITH_BIAS, *_ATTENTION):
        return False
    if node.kwargs.get("alpha") == 0:  # libraries then ignore a NaN in the factors
        return False
    if node.meta.get(_MARK) or (choice and suits_tensor_cores(node)):
        return True
    tensors = [source.meta.get("val") for source in node.all_input_nodes]
    if not all(isinstance(t, torch.Tensor) and is_plain(t) and t.dtype in _TYPES for t in tensors):
        return False
    if choice is None and not all(map(_gains_on, tensors)):
        return False
    if node.target in _ATTENTION:
        return _has_one_query(node) and (choice or _spares_the_library(node))
    left, right = node.args[-2:]
    a, b = left.meta["val"], right.meta["val"]
    m, k = map(_fixed, a.shape[-2:])
    n = _fixed(b.shape[-1]) if b.dim() > 1 else 1
    if 1 in (m, k, n) or (choice and min(m, n) <= _MOST_ROWS):
        return True
    is_half = a.dtype in _HALVES
    if _is_dequantised(right if m < n else left):  # a library would need it in memory first
        return min(m, n) <= (_ONE_TILE if is_half else _MOST_ROWS)
    if _fixed(b.stride(-2) if m < n else a.stride(-1)) != 1:
        return False
    # Tiles need long aligned rows, and do not split a sum between blocks.
    suits_tiles = is_half and a.dim() == 2 and k % 8 == 0 and k >= 256
    suits_tiles &= max(m, n) >= min(k / 4, 2048)
    return min(m, n) <= (_ONE_TILE if suits_tiles else _FEW_ROWS)


def _gains_on(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def _is_dequantised(node: fx.Node, depth: int = 12) -> bool:
    """Whether a few pointwise steps and views make it out of bytes."""
    example = node.meta.get("val")
    if not isinstance(example, torch.Tensor) or not depth:
        return False
    if node.op != "call_function":
        return example.itemsize == 1 and example.dtype != torch.bool
    is_pointwise = node.target in _COPIES or torch.Tag.pointwise in getattr(node.target, "tags", ())
    sources = node.all_input_nodes if is_pointwise or _is_view(node) else []
    tensors = [x for x in sources if isinstance(x.meta.get("val"), torch.Tensor)]
    largest = max(tensors, key=lambda x: graphs.size_hint(x.meta["val"].numel()), default=None)
    return largest is not None and _is_dequantised(largest, depth - 1)


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _spares_the_library(node: fx.Node) -> bool:
    """Its attention is quicker over many keys, unless they would first be copied for each head."""
    query, keys = node.args[:2]
    sizes = (*query.meta["val"].shape[:2], *keys.meta["val"].shape[2:])
    while _is_view(keys):
        keys = keys.args[0]
    is_repeated = keys.target is aten.clone.default and keys.args[0].target is aten.expand.default
    return is_repeated or math.prod(map(_fixed, sizes)) <= _FEW_KEYS


def suits_tensor_cores(node: fx.Node) -> bool:
    if node.target not in (*_PLAIN, *_WITH_BIAS):
        return False
    tensors = [source.meta.get("val") for source in node.all_input_nodes]
    return node.meta["val"].dim() > 1 and all(
        isinstance(t, torch.Tensor) and is_plain(t) and t.dtype in _HALVES for t in tensors
    )


def mark_generated(node: fx.Node) -> None:
    node.meta[_MARK] = True


def _fixed(size: int | torch.SymInt) -> float:
    """A size that may grow counts as large, whatever it is now."""
    return size if isinstance(size, int) else math.inf


def _named_arguments(node: fx.Node) -> dict[str, Any]:
    names = (argument.name for argument in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _has_one_query(node: fx.Node) -> bool:
    """A step of decoding. Its two products are then matrix-vector ones."""
    named, query = _named_arguments(node), node.args[0].meta["val"]
    if named.get("dropout_p") or named.get("is_causal") or query.dim() != 4:
        return False
    is_for_backward = any(
        user.target is not operator.getitem or (user.args[1] and user.users) for user in node.users
    )
    return _fixed(query.shape[2]) == 1 and not is_for_backward


def lower(translator: Translator, node: fx.Node, result: Layout) -> Any:
    """The value of a node that `is_generated`, whose first result has the given layout."""
    context = Context(translator, node, [result])
    if node.target in _ATTENTION:
        named = fx.node.map_arg(_named_arguments(node), translator.values.__getitem__)
        unused = [None] * (len(node.meta["val"]) - 1)
        return [context.conformed(_attention(context, named)), *unused]
    *bias, a, b = (translator.values[source] for source in node.args)
    builder, sides = context.builder, (a.shape[-2], b.shape[-1])
    if len(b.shape) > 1 and a.shape[-1] != 1 and min(map(_bound, sides)) > _FEW_ROWS:
        a = _factor(translator, node.args[-2], uses=b.shape[-1])
        b = _factor(translator, node.args[-1], uses=a.shape[-2])
    b = b if len(b.shape) > 1 else builder.reshape(b, (*b.shape, ONE))
    total = Term(builder, builder.reshape(_product(builder, a, b), result.shape))
    total *= node.kwargs.get("alpha", 1)
    if bias and (beta := node.kwargs.get("beta", 1)):  # with zero, a NaN in the bias is ignored
        total += context.term(bias[0]) * beta
    return context.conformed(total)


def _bound(size: Expr) -> float:
    return math.inf if size.constant is None else size.constant


def _factor(translator: Translator, node: fx.Node, uses: Expr) -> Node:
    """An operand that many tiles of the result read is computed once, into memory."""
    return translator.values[node] if _bound(uses) <= _ONE_TILE else translator.view_in_memory(node)


def _product(builder: GraphBuilder, a: Node, b: Node) -> Node:
    """`a @ b` in float32. The casts round the operands, as their way through memory would."""
    shape = (*a.shape[:-1], b.shape[-1], a.shape[-1])
    *batch, m, n, k = positions(shape)
    left = builder.cast(builder.reindex(a, shape, (*batch, m, k)), DType.F32)
    right = builder.cast(builder.reindex(b, shape, (*batch, k, n)), DType.F32)
    total = builder.reduce("sum", builder.map("mul", left, right), [len(shape) - 1])
    return builder.reshape(total, shape[:-1])


def _attention(context: Context, named: dict[str, Any]) -> Node:
    builder, query = context.builder, named["query"]

    def for_each_head(x: Node) -> Node:
        shape = (*query.shape[:2], *x.shape[2:])
        batch, head, *rest = positions(shape)
        group = query.shape[1] // x.shape[1]
        return builder.reindex(x, shape, (batch % x.shape[0], head // group, *rest))

    keys, values = for_each_head(named["key"]), for_each_head(named["value"])
    scores = Term(builder, _product(builder, query, builder.permute(keys, (0, 1, 3, 2))))
    shape = scores.node.shape
    if named.get("scale") is None:
        scores *= Term(builder, builder.count(query, [3], scores.node)).apply("rsqrt")
    else:
        scores *= named["scale"]
    if bias := named.get("attn_bias") or named.get("attn_mask"):
        scores += Term(builder, builder.broadcast(bias, shape))

    def along_keys(op: str, x: Term) -> Term:
        return Term(builder, builder.broadcast(builder.reduce(op, x.node, [3]), shape))

    top = along_keys("max", scores)
    terms = (scores - top).apply("exp")
    # Where every key is masked, torch's attention gives zeros.
    weights = where(top <= -math.inf, 0.0, terms / along_keys("sum", terms))
    return _product(builder, weights.node, values)
