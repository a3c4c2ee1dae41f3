"""Runs the GEMMs of one input as one: a QKV projection, or an MLP's gate and up."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from typing import Any

from spotweld.ir.graph import Graph, Node, Store, dense_strides, positions
from spotweld.ir.index import ZERO, as_expr
from spotweld.ir.structured import Dot
from spotweld.ops import gemm, operands
from spotweld.ops.context import Context

_MOST_ELEMENTS = 1 << 24  # of the results together, which are then all alive at once


def batch_sibling_gemms(c: Context) -> Graph:
    families: dict[Any, list[Dot]] = defaultdict(list)
    for dot in filter(partial(gemm.is_linear, c), c.each(Dot)):
        # Results that the caller gets must not share a storage.
        escapes = any(isinstance(user, Store) and user.fresh for user in c.readers(dot))
        if c.wants("batch_ops", dot.device != "cpu") and not (escapes or gemm.epilogue_of(c, dot)):
            a, b, *bias = dot.inputs
            # Frozen weights are joined once, so their widths may differ.
            layout = c.is_frozen(b, *bias) or (b.shape, b.memory.strides)
            families[a.value, len(bias), layout].append(dot)
    for (*_, layout), members in families.items():
        batches: list[list[Dot]] = [[]]
        for member in (x for x in members if c.can_move(x.inputs[1:], members[0])):
            if sum(x.numel.hint for x in (*batches[-1], member)) > _MOST_ELEMENTS:
                batches.append([])
            batches[-1].append(member)
        for batch in (batch for batch in batches if len(batch) > 1):
            c.note("sibling matmuls", batch[0])
            results = cache(partial(_side_by_side if layout is True else _stacked, c, batch))
            for at, dot in enumerate(batch):
                c.plan(dot, partial(lambda results, at: results()[at], results, at))
    return c.finish()


def _biases(c: Context, batch: list[Dot]) -> list[Node]:
    return list(filter(None, (gemm.bias_of(c, dot) for dot in batch)))


def _stacked(c: Context, batch: list[Dot]) -> list[Node]:
    (a, *_), shape = c.inputs(batch[0]), batch[0].shape
    stack = gemm.multiply(c, batch[0], a, [c.inputs(x)[1] for x in batch], _biases(c, batch))
    places = ((as_expr(at), *positions(shape)) for at in range(len(batch)))
    return [c.builder.reindex(stack, shape, place) for place in places]


def _side_by_side(c: Context, batch: list[Dot]) -> list[Node]:
    builder, (m, _, k), widths = c.builder, batch[0].sizes, [dot.shape[1] for dot in batch]
    *starts, n = itertools.accumulate(widths, initial=ZERO)
    rows = builder.concat([builder.transpose(c.inputs(x)[1].value) for x in batch], 0, (n, k))
    weights = operands.viewed(builder, operands.placed(builder, rows), builder.transpose)
    inputs = [c.inputs(batch[0])[0], weights]
    if biases := _biases(c, batch):
        inputs.append(builder.broadcast(builder.concat(biases, 0, (n,)), (m, n)))
    wide = replace(batch[0], inputs=tuple(inputs), shape=(m, n), strides=dense_strides((m, n)))
    wide = builder.add(wide)
    return [builder.slice(wide, 1, *span) for span in zip(starts, widths, strict=True)]
