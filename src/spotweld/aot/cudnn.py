"""Describes convolution and attention as graphs of cuDNN's backend, for host/cudnn.h."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from spotweld.aot.records import Record
from spotweld.frontend import library
from spotweld.frontend.torch_private import running
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Operand, Shape, dense_strides, map_leaves
from spotweld.ir.index import ONE, ZERO, Expr
from spotweld.ir.plan import Buffer, Invoke, View

aten = torch.ops.aten
CONVOLUTIONS = (
    aten.convolution.default,
    aten.cudnn_convolution_relu.default,
    aten.cudnn_convolution_add_relu.default,
)

# The values of cudnn_graph.h: data types, attribute types, descriptors, and modes.
_TYPES = {DType.F32: 0, DType.F16: 2, DType.I32: 4, DType.BF16: 9, DType.BOOL: 11}
_DATA_TYPE, _BOOLEAN, _INT64, _FLOAT, _CONVOLUTION_MODE = 1, 2, 3, 4, 7
_NAN_PROPAGATION, _POINTWISE_MODE, _DESCRIPTOR, _REDUCTION_MODE = 10, 14, 15, 18
_POINTWISE, _CONVOLUTION, _TENSOR, _MATMUL, _REDUCTION = 0, 1, 17, 18, 21
_CONVOLVE, _APPLY, _MULTIPLY, _REDUCE = 10, 13, 19, 22
_MODES = {
    "add": 0, "mul": 1, "div": 6, "sub": 9, "exp": 13, "log": 15, "relu": 100, "ge": 303,
    "index": 501, "select": 601,
}  # fmt: skip
_SUM, _MAX, _CROSS_CORRELATION, _PROPAGATE_NAN = 0, 3, 1, 1
_TENSOR_CORES, _NARROWED_INPUTS = 0, 1
_FIRST_VIRTUAL_ID = 100


@dataclass(frozen=True)
class _Tensor:
    descriptor: int
    shape: Shape


def _bits(value: float) -> int:
    return struct.unpack("I", struct.pack("f", value))[0]


class _Graph:
    """Its operands are numbered from 1: `views` in turn, and then the scalars."""

    def __init__(self, views: Sequence[View], size: Callable[[Expr | int], int]) -> None:
        self.views, self.size = views, size
        self.descriptors: list[list[Any]] = []
        self.operations: list[int] = []
        self.scalars: list[int] = []
        self.sizes: dict[int, None] = {}

    def record(self, refused_notes: list[int]) -> Record:
        fields = "descriptors", "operations", "scalars", "sizes"
        return {n: list(getattr(self, n)) for n in fields} | {"refused_notes": refused_notes}

    def describe(self, kind: int, *attributes: Sequence[Any]) -> int:
        """An attribute is its name, its type and its values."""
        written = []
        for name, of_type, *values in attributes:
            if of_type == _INT64:
                values = list(map(self.size, values))
                self.sizes.update(dict.fromkeys(values))
            written.append([name, of_type, *values])
        self.descriptors.append([kind, *written])
        return len(self.descriptors) - 1

    def _tensor(self, number: int, dtype: DType, shape: Shape, strides: Shape, *more: Any) -> Any:
        descriptor = self.describe(
            _TENSOR, (900, _INT64, 16), (901, _DATA_TYPE, _TYPES[dtype]), (902, _INT64, *shape),
            (903, _INT64, *strides), (906, _INT64, number), *more,
        )  # fmt: skip
        return _Tensor(descriptor, shape)

    def operand(self, at: int) -> _Tensor:
        view = self.views[at]
        return self._tensor(at + 1, view.buffer.dtype, view.shape, view.strides)

    def scalar(self, value: float) -> _Tensor:
        self.scalars.append(_bits(value))
        number, ones = len(self.views) + len(self.scalars), (ONE,) * 4
        return self._tensor(number, DType.F32, ones, ones, (908, _BOOLEAN, 1))

    def virtual(self, shape: Shape, dtype: DType = DType.F32, strides: Shape = ()) -> _Tensor:
        number, strides = _FIRST_VIRTUAL_ID + len(self.descriptors), strides or dense_strides(shape)
        return self._tensor(number, dtype, shape, strides, (907, _BOOLEAN, 1))

    def apply(
        self, mode: str, *args: _Tensor, out: _Tensor | None = None, axis: int | None = None
    ) -> _Tensor:
        out = out or self.virtual(args[0].shape)
        attributes: list[Any] = [(0, _POINTWISE_MODE, _MODES[mode]), (1, _DATA_TYPE, 0)]
        if mode == "ge":
            attributes[1] = 1, _DATA_TYPE, _TYPES[DType.BOOL]
        if mode == "relu":
            attributes.append((2, _NAN_PROPAGATION, _PROPAGATE_NAN))
        if axis is not None:
            attributes.append((9, _INT64, axis))
        names = zip((751, 752, 758), args, strict=False)
        links = [(750, self.describe(_POINTWISE, *attributes)), (753, out.descriptor)]
        self._link(_APPLY, *links, *((name, arg.descriptor) for name, arg in names))
        return out

    def reduce_rows(self, mode: int, x: _Tensor) -> _Tensor:
        out = self.virtual((*x.shape[:-1], ONE))
        how = self.describe(_REDUCTION, (1600, _REDUCTION_MODE, mode), (1601, _DATA_TYPE, 0))
        self._link(_REDUCE, (1610, x.descriptor), (1611, out.descriptor), (1612, how))
        return out

    def multiply(self, a: _Tensor, b: _Tensor, out: _Tensor) -> _Tensor:
        how = self.describe(_MATMUL, (1500, _DATA_TYPE, 0))
        operands = (1520, a.descriptor), (1521, b.descriptor), (1522, out.descriptor)
        self._link(_MULTIPLY, *operands, (1523, how))
        return out

    def convolve(self, x: _Tensor, weight: _Tensor, out: _Tensor, named: dict[str, Any]) -> _Tensor:
        rank = len(x.shape) - 2
        steps = zip((102, 103, 104, 105), ("dilation", "stride", "padding", "padding"), strict=True)
        how = self.describe(
            _CONVOLUTION, (100, _DATA_TYPE, 0), (101, _CONVOLUTION_MODE, _CROSS_CORRELATION),
            (106, _INT64, rank), *((n, _INT64, *(list(named[s]) * rank)[:rank]) for n, s in steps),
        )  # fmt: skip
        links = (702, how), (703, weight.descriptor), (704, x.descriptor), (705, out.descriptor)
        self._link(_CONVOLVE, *links, more=[(700, _FLOAT, _bits(1)), (701, _FLOAT, _bits(0))])
        return out

    def _link(self, kind: int, *links: tuple[int, int], more: Sequence[Any] = ()) -> None:
        attributes = ((name, _DESCRIPTOR, descriptor) for name, descriptor in links)
        self.operations.append(self.describe(kind, *attributes, *more))


def is_for_cudnn(step: Invoke) -> bool:
    return step.call.target in CONVOLUTIONS or library.is_attention(step.call.target)


def cudnn_call(step: Invoke, size: Callable[[Expr | int], int]) -> tuple[Record, Sequence[View]]:
    """The graph of a step that aot/library_calls.py has left to cuDNN, and its operands."""
    views = list(map(_as_view, step.operands))
    given = dict(zip(running.argument_names(step.call.target), step.call.args, strict=False))
    named = {
        name: map_leaves(lambda x: views[x.position] if isinstance(x, Operand) else x, value)
        for name, value in (given | dict(step.call.kwargs)).items()
    }
    result = _as_view(result_of(step))
    graph = (_convolution if step.call.target in CONVOLUTIONS else _attention)(
        named, result, size, step.call.target
    )
    refused = [_NARROWED_INPUTS]
    if result.buffer.dtype is DType.F32 and not torch.backends.cudnn.allow_tf32:
        refused.append(_TENSOR_CORES)
    return graph.record(refused), graph.views


def result_of(step: Invoke) -> Buffer:
    return next(result.buffer for result in step.results if result.path in ((), (0,)))


def _as_view(x: Buffer | View) -> View:
    return x if isinstance(x, View) else View(x, x.shape, x.strides or (), ZERO)


def _channels_last(view: View) -> View:
    """cuDNN tells the layout by the strides, those of dimensions of size 1 too."""
    order = [0, *range(2, len(view.shape)), 1]
    return replace(view, strides=dense_strides(view.shape, order))


def _convolution(named: dict[str, Any], result: View, size: Any, op: Any) -> _Graph:
    added = [named["z"]] if named.get("z") else []
    if bias := named.get("bias"):
        added.append(replace(bias, shape=(ONE, *bias.shape, *[ONE] * (len(result.shape) - 2))))
    views = [result, named.get("input") or named["self"], named["weight"], *added]
    graph = _Graph(list(map(_channels_last, views)), size)
    out, x, weight, *terms = map(graph.operand, range(len(views)))
    if op is aten.convolution.default:
        graph.convolve(x, weight, out, named)
        return graph

    def partial_result() -> _Tensor:
        return graph.virtual(result.shape, strides=graph.views[0].strides)

    total = graph.convolve(x, weight, partial_result(), named)
    for term in terms:
        total = graph.apply("add", total, term, out=partial_result())
    graph.apply("relu", total, out=out)
    return graph


def _attention(named: dict[str, Any], result: View, size: Any, op: Any) -> _Graph:
    """cuDNN runs these very steps, in this order, as one kernel."""
    query, key, value = named["query"], named["key"], named["value"]
    key = View(key.buffer, _last_swapped(key.shape), _last_swapped(key.strides), key.offset)
    bias = named.get("attn_bias") or named.get("attn_mask")
    graph = _Graph([result, query, key, value, *([bias] if bias else [])], size)
    out, q, k, v, *masks = map(graph.operand, range(len(graph.views)))
    shape = (*query.shape[:3], key.shape[3])
    scale = query.shape[3].hint ** -0.5 if named.get("scale") is None else named["scale"]
    scores = graph.apply("mul", graph.multiply(q, k, graph.virtual(shape)), graph.scalar(scale))
    for mask in masks:
        scores = graph.apply("add", scores, mask)
    if named.get("is_causal"):
        rows, columns = (
            graph.apply("index", scores, out=graph.virtual(shape, DType.I32), axis=axis)
            for axis in (2, 3)
        )
        is_seen = graph.apply("ge", rows, columns, out=graph.virtual(shape, DType.BOOL))
        scores = graph.apply("select", scores, graph.scalar(float("-inf")), is_seen)
    top = graph.reduce_rows(_MAX, scores)
    terms = graph.apply("exp", graph.apply("sub", scores, top))
    total = graph.reduce_rows(_SUM, terms)
    graph.apply("add", top, graph.apply("log", total))
    weights = graph.apply("div", terms, total, out=graph.virtual(shape, result.buffer.dtype))
    graph.multiply(weights, v, out)
    return graph


def _last_swapped(sizes: Shape) -> Shape:
    return *sizes[:-2], sizes[-1], sizes[-2]
