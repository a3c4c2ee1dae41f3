"""im2col: turns the taps of a convolution's filter into channels, by viewing each window."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Node, positions
from spotweld.ir.index import ONE, product
from spotweld.ir.structured import Conv, Placed, Window
from spotweld.ir.terms import Term
from spotweld.ops import gemm, operands


def windows(builder: GraphBuilder, conv: Conv, x: Node, dims: Sequence[int]) -> Node:
    """(batch, *area, *taps, channels), with the taps of these spatial dimensions."""
    window, rank = conv.window, len(conv.shape) - 2
    area = [(conv if dim in dims else x).shape[2 + dim] for dim in range(rank)]
    shape = (x.shape[0], *area, *(conv.inputs[1].shape[2 + dim] for dim in dims), x.shape[1])
    batch, *places, channel = positions(shape)
    for dim, tap in zip(dims, places[rank:], strict=True):
        places[dim] = places[dim] * window.stride[dim] + tap * window.dilation[dim]
        places[dim] -= window.padding[dim]
    padded = (dim for dim in dims if window.padding[dim])
    mask = [test for d in padded for test in (places[d], x.shape[2 + d] - 1 - places[d])]
    return builder.reindex(x, shape, (batch, channel, *places[:rank]), mask)


def _channels_at_end(builder: GraphBuilder, x: Node) -> Node:
    return builder.permute(x, [0, *range(2, len(x.shape)), 1])


def _channels_second(builder: GraphBuilder, x: Node) -> Node:
    return builder.permute(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def over_patches(builder: GraphBuilder, conv: Conv, dims: Sequence[int], unit: int) -> Conv:
    """The same with one tap along the last spatial `dims`, and channels in multiples of `unit`.

    The zeros that fill those up meet only zeros, so no NaN spreads further.
    """
    (x, weight, *bias), window, rank = conv.inputs, conv.window, len(conv.shape) - 2
    kept = rank - len(dims)

    def with_taps_as_channels(value: Node, outer: int) -> Placed:
        channels = product(value.shape[1 + outer :])
        value = builder.reshape(
            value, (*value.shape[: 1 + outer], *[ONE] * (rank - outer), channels)
        )
        value = operands.padded(builder, value, [0] * (rank + 1) + [-channels.hint % unit])
        value = _channels_second(builder, value)
        return operands.laid_out(builder, value, operands.channels_last(value.shape))

    inputs = (
        with_taps_as_channels(windows(builder, conv, x.value, dims), rank),
        with_taps_as_channels(_channels_at_end(builder, weight.value), kept),
        *bias,
    )
    ones, zeros = (1,) * len(dims), (0,) * len(dims)
    window = Window(window.stride[:kept] + ones, window.padding[:kept] + zeros, (1,) * rank)
    strides = operands.channels_last(conv.shape)
    return builder.add(replace(conv, inputs=inputs, window=window, strides=strides))


def as_gemm(builder: GraphBuilder, conv: Conv) -> Node:
    """Each window, in a row, times the filters. A depthwise one is a sum, with no copy."""
    (x, weight, *bias), groups = conv.inputs, ONE * conv.window.groups
    (filters, channels, *taps), (batch, _, *area) = weight.shape, conv.shape
    view = partial(windows, builder, conv, dims=range(len(taps)))
    pixels, count, each = batch * product(area), product(taps), filters // groups
    if channels == each == 1 and groups != 1:
        patches = Term(builder, view(x.value))
        factors = builder.permute(weight.value, [*range(1, len(weight.shape)), 0])
        terms = patches * Term(builder, builder.broadcast(factors, patches.node.shape))
        total = builder.reduce("sum", terms.node, range(1 + len(taps), 1 + 2 * len(taps)))
        made = builder.reshape(total, (batch, *area, filters))
    else:
        outer = () if groups == 1 else (groups,)

        def rows(image: Node) -> Node:
            grouped = builder.reshape(view(image), (pixels, count, groups, channels))
            flat = (*outer, pixels, count * channels)
            return builder.reshape(builder.permute(grouped, (2, 0, 1, 3)), flat)

        def columns(filters: Node) -> Node:
            flat = (*outer, each, count * channels)
            return builder.transpose(builder.reshape(_channels_at_end(builder, filters), flat))

        x, weight = (
            operands.laid_out(builder, t.value, operands.channels_last(t.shape))
            for t in (x, weight)
        )
        a, b = operands.viewed(builder, x, rows), operands.viewed(builder, weight, columns)
        made = gemm.matmul(
            builder, a, b, bias.pop() if bias and not outer else None, name=conv.name
        )
        made = builder.reshape(
            builder.permute(made, (1, 0, 2)) if outer else made, (batch, *area, filters)
        )
    for vector in bias:
        made = (Term(builder, made) + Term(builder, builder.broadcast(vector, made.shape))).node
    return _channels_second(builder, builder.cast(made, conv.dtype))
