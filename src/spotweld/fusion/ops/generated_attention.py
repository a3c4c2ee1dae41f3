"""A fusion's attention as our own kernels, which give the log-sum-exp and store no scores."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from spotweld.fusion.lowering import Lowering, Value
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Node, dense_strides, positions
from spotweld.ir.index import ONE, Expr, as_expr, product
from spotweld.ir.structured import Placed
from spotweld.ir.terms import Term
from spotweld.ops import flash, operands
from spotweld.ops.block_masks import visits_for
from spotweld.ops.flash import Flash
from spotweld.runtime.devices import gpu_at


def flat(c: Lowering, x: Value, outer: Sequence[Expr], *lengths: Expr) -> Placed:
    """In four dimensions, whatever the operands have before their heads."""
    builder, whole, shape = (
        c.builder,
        (*outer, *lengths),
        (product(outer[:-1]), outer[-1], *lengths),
    )
    return operands.viewed(
        builder, c.placed(x), lambda node: builder.reshape(builder.broadcast(node, whole), shape)
    )


def generated(
    c: Lowering,
    tensors: Sequence[Value],
    bias: Value | None,
    mask: Value | None,
    is_causal: bool,
    scale: float | None,
) -> Flash | None:
    """None where a library should run it."""
    (q, k, v), builder = tensors, c.builder
    dtype, widths = q.node.dtype, [x.shape[-1].hint for x in (q, v)]
    if (
        c.is_draft
        or flash.obstacle(dtype, widths, c.device)
        or not all(x.node.numel.hint for x in tensors)
    ):
        return None
    is_long = min(q.shape[-2].hint, k.shape[-2].hint) >= flash.SMALLEST_BLOCK
    has_gpu = c.device != "cpu" and torch.cuda.is_available()
    gains = is_long and dtype in HALVES and has_gpu and gpu_at(torch.device(c.device)).has_wgmma
    if not flash.is_wanted(c.options, gains):
        return None
    for x, width in zip((q, v), widths, strict=True):
        c.equal(x.shape[-1], as_expr(width), str)  # another head size takes another kernel
    query, key, value = (flat(c, x, q.shape[:-2], *x.shape[-2:]) for x in tensors)
    shape = (*query.shape[:3], key.shape[2])
    added, allowed = (x and flat(c, x, q.shape[:-2], *shape[2:]) for x in (bias, mask))
    masks = [allowed.value] if allowed else []
    if is_causal:
        rows, columns = positions(shape)[2:]
        masks.append((Term(builder, builder.iota(rows - columns, c.device, shape)) >= 0).node)

    def biased(scores: Node) -> Node:
        assert added
        return (Term(builder, scores) + Term(builder, operands.readable(added)).to(DType.F32)).node

    return Flash(
        builder, query, key, value, widths[0] ** -0.5 if scale is None else scale,
        function=biased if added else None,
        mask=reduce(lambda a, b: builder.map("bit_and", a, b), masks) if masks else None,
    )  # fmt: skip


def forward(attend: Flash, order: list[int] | None) -> list[Node]:
    """The result, with this order in memory, and the log-sum-exp."""
    result, top, total = attend.forward(empty_rows=0)
    values = [result.to(attend.query.dtype).node, (top * attend.rate + total.apply("log")).node]
    layouts = [dense_strides(values[0].shape, order), dense_strides(values[1].shape)]
    return attend.results(values, layouts, visits_for(attend)[0])


def backward(c: Lowering, attend: Flash, grad: Value, output: Value, lse: Value) -> list[Node]:
    builder, outer = c.builder, grad.shape[:-2]
    upstream, result = (flat(c, x, outer, *x.shape[-2:]) for x in (grad, output))
    rows = builder.reshape(builder.cast(lse.node, DType.F32), (*attend.shape[:3], ONE))
    layouts = [dense_strides(x.shape) for x in (attend.query, attend.key, attend.value)]
    delta = flash.delta_of(builder, result.value, upstream.value, None)
    log2_total = (Term(builder, rows) * flash.LOG2_E).node
    return attend.backward(upstream, delta, None, log2_total, None, visits_for(attend), layouts)
