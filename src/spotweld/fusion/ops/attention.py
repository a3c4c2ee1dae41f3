"""Scaled dot-product attention.

It is generated where that is quicker. Otherwise the output is an `Attention` node, and torch runs
the rest: dropout, settings that are arguments of the fusion, the log-sum-exp and the gradients.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spotweld.frontend.lowering import pointwise
from spotweld.fusion.datatypes import FLOATING, DataType, category, widened
from spotweld.fusion.errors import FusionError
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.ops.generated_attention import backward, flat, forward, generated
from spotweld.fusion.ops.pointwise import apply
from spotweld.fusion.recording import recorded
from spotweld.ir.graph import Constant, Node, dense_strides
from spotweld.ir.structured import Attention
from spotweld.ops import gemm


def _offsets(bias: Tensor | None, mask: Tensor | None, is_causal: bool) -> Tensor | None:
    if is_causal and not (bias is None and mask is None):
        raise FusionError("attention: with bias or mask, is_causal must be False, not True")
    if bias is None or mask is None:
        return mask if bias is None else bias
    return bias.where(mask, -math.inf)


def _scores(q: Tensor, k: Tensor, bias: Any, mask: Any, is_causal: Any, scale: Any) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scale = max(q.size(-1), 1) ** -0.5 if scale is None else float(scale)
    scores, offsets = q.to(wide) @ k.to(wide).mT * scale, _offsets(bias, mask, bool(is_causal))
    if is_causal:
        offsets = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if offsets is None:
        return scores
    return scores.where(offsets, -math.inf) if offsets.dtype is torch.bool else scores + offsets


def _dropped_out(scores: Tensor, p: float, seed: Any) -> Tensor:
    """The weights. The seed alone decides which stay, so the backward pass can draw them again."""
    if not 0 <= p <= 1:
        raise FusionError(f"attention: dropout_p must be from 0 to 1, not {p}")
    if seed is None:
        raise FusionError("attention: with dropout, philox_seed must be sdpfa_fwd's, not None")
    generator = torch.Generator(scores.device).manual_seed(int(seed))
    stays = torch.rand(scores.shape, generator=generator, device=scores.device) >= p
    sees_any = (scores != -math.inf).any(-1, keepdim=True)
    weights = scores.where(sees_any, 0).softmax(-1).where(stays & sees_any, 0)
    return weights / (1 - p) if p < 1 else weights


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, mask: Any, dropout_p: Any, is_causal: Any,
    scale: Any, seed: Any = None,
) -> Tensor:  # fmt: skip
    if dropout_p is not None and float(dropout_p):
        weights = _dropped_out(_scores(q, k, bias, mask, is_causal, scale), float(dropout_p), seed)
        return (weights @ v.to(weights.dtype)).to(v.dtype)
    offsets = _offsets(bias, mask, bool(is_causal))
    if offsets is not None:
        offsets = offsets.expand(*q.shape[:-1], k.size(-2))
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, offsets, is_causal=bool(is_causal), scale=None if scale is None else float(scale)
    )


def log_normalizer(q: Tensor, k: Tensor, v: Tensor, bias: Any, mask: Any, *settings: Any) -> Tensor:
    return _scores(q, k, bias, mask, *settings[1:]).logsumexp(-1)


def gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    with torch.inference_mode(False), torch.enable_grad():
        own = [(x.clone() if x.is_inference() else x).detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(attend(own[0], own[1], own[2], None, None, *settings), own, grad)


def _operands(c: Lowering, **arguments: Any) -> list[Value]:
    """Query, key and value, then any others of their type."""
    q, k, v, *_ = tensors = [c.tensor(x, name) for name, x in arguments.items()]
    if category(q.dtype) != FLOATING or len(q.shape) < 3:
        c.fail(f"query must be floating-point, with a rank of at least 3, not {q!r}")
    for name, x in zip(arguments, tensors, strict=True):
        if (x.dtype, x.rank) != (q.dtype, q.rank):
            c.fail(f"{name} must be {q!r}, as query is, not {x!r}")
    c.require_shape("key", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]))
    c.require_shape("value", v, (*k.shape[:-1], v.shape[-1]))
    return tensors


def _numbers(c: Lowering, **arguments: Any) -> list[Any]:
    return [None if x is None else c.on_host(c.real(x, name)) for name, x in arguments.items()]


def _are_fixed(*numbers: Any) -> bool:
    return all(isinstance(number, int | float | None) for number in numbers)


def _may_drop(c: Lowering, dropout_p: Any) -> bool:
    node = c.scalar(0 if dropout_p is None else dropout_p, "dropout_p").node
    return not isinstance(node, Constant) or node.value != 0


def _added(c: Lowering, bias: Value | None, mask: Value | None, like: Value) -> Value | None:
    if mask is None:
        return bias
    shape = c.broadcast_shape([x.shape for x in (bias, mask) if x])
    kept = bias.node if bias else 0
    return c.lowered(pointwise.select, shape, like.dtype, mask.node, kept, -math.inf)


def _order(query: Value) -> tuple[int, ...]:
    """The output's, in memory: that of the query, with whole rows."""
    last = len(query.shape) - 1
    return (*(dim for dim in query.order or range(last) if dim != last), last)


def _flat_order(query: Value) -> list[int] | None:
    return list(_order(query)) if query.rank == 4 else None


def _attention(c: Lowering, tensors: list[Value], bias: Value | None, **settings: Any) -> Node:
    (q, k, v), builder, outer = tensors, c.builder, tensors[0].shape[:-2]
    inputs = [flat(c, x, outer, *x.shape[-2:]) for x in tensors]
    inputs += [flat(c, bias, outer, q.shape[-2], k.shape[-2])] if bias else []
    shape = (*inputs[0].shape[:3], v.shape[-1])
    settings |= {"shape": shape, "strides": dense_strides(shape, _flat_order(q))}
    return builder.derive(Attention, q.node, inputs=tuple(inputs), **settings)


@recorded
def sdpfa_fwd(
    c: Lowering,
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    dropout_p: Any = None,
    is_causal: Any = None,
    scale: Any = None,
) -> tuple[Value, ...]:
    """The output, its log-sum-exp, the seed of dropout or else zero, and an offset of zero."""
    q, k, v = _operands(c, query=query, key=key, value=value)
    scores = (*q.shape[:-1], k.shape[-2])
    for name, given, dtype in (("bias", bias, q.dtype), ("mask", mask, DataType.Bool)):
        if given is not None:
            if (x := c.tensor(given, name)).dtype is not dtype or len(x.shape) > len(scores):
                c.fail(f"{name} must be {dtype.name}, of rank {len(scores)} at most, not {x!r}")
            ends = zip(x.shape, scores[len(scores) - len(x.shape) :], strict=True)
            c.require_shape(name, x, tuple(own if own == 1 else full for own, full in ends))
    numbers = _numbers(c, dropout_p=dropout_p, is_causal=is_causal, scale=scale)
    args = [q, k, v, bias, mask, *numbers]
    zero = seed = Value(c.operand(0, "").node, DataType.Int)
    if drops := _may_drop(c, dropout_p):
        drawn = Value(c.next_seed(c.device), DataType.Int)
        seed = apply(c, "mul", seed=drawn, used=apply(c, "ne", dropout_p=dropout_p, zero=0))
    shape, (_, causal, factor) = (*q.shape[:-1], v.shape[-1]), numbers
    is_plain = _are_fixed(causal, factor) and not drops and not (causal and (bias or mask))
    if is_plain and (own := generated(c, [q, k, v], bias, mask, bool(causal), factor)):
        node, lse = map(c.builder.reshape, forward(own, _flat_order(q)), (shape, shape[:-1]))
        return Value(node, q.dtype, order=_order(q)), Value(lse, widened(q.dtype)), seed, zero
    if is_plain and q.node.dtype in gemm.TYPES:
        node = _attention(
            c, [q, k, v], _added(c, bias, mask, q), scale=factor, is_causal=bool(causal)
        )
        output = Value(c.builder.reshape(node, shape), q.dtype)
    else:
        (output,) = c.library(attend, [*args, seed if drops else None], [(shape, q.dtype)])
    # A call of its own, so that it costs nothing where it is not used.
    (normalizer,) = c.library(log_normalizer, args, [(q.shape[:-1], widened(q.dtype))])
    return replace(output, order=_order(q)), normalizer, seed, zero


@recorded
def sdpfa_bwd(
    c: Lowering,
    grad_output: Any,
    query: Any,
    key: Any,
    value: Any,
    output: Any,
    logsumexp: Any,
    dropout_p: Any = None,
    is_causal: Any = None,
    philox_seed: Any = None,
    philox_offset: Any = None,
    scale: Any = None,
) -> tuple[Value, ...]:
    """The gradients of query, key and value. Unless generated, it repeats the forward pass."""
    q, k, v, grad = _operands(c, query=query, key=key, value=value, grad_output=grad_output)
    c.require_shape("grad_output", grad, (*q.shape[:-1], v.shape[-1]))
    _, causal, factor = numbers = _numbers(c, dropout_p=dropout_p, is_causal=is_causal, scale=scale)
    drops, has_results = _may_drop(c, dropout_p), output is not None and logsumexp is not None
    is_plain = has_results and not drops and _are_fixed(causal, factor)
    if is_plain and (own := generated(c, [q, k, v], None, None, bool(causal), factor)):
        result, lse = c.tensor(output, "output"), c.tensor(logsumexp, "logsumexp")
        c.require_shape("output", result, grad.shape)
        c.require_shape("logsumexp", lse, grad.shape[:-1])
        found = zip(backward(c, own, grad, result, lse), (q, k, v), strict=True)
        return tuple(Value(c.builder.reshape(node, x.shape), x.dtype) for node, x in found)
    args = [grad, q, k, v, *numbers, *_numbers(c, philox_seed=philox_seed if drops else None)]
    return tuple(c.library(gradients, args, [(x.shape, x.dtype) for x in (q, k, v)]))
