"""Describes a library step as a graph of cuDNN's backend, for a package's host/cudnn.h."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Shape, dense_strides
from spotweld.ir.index import ONE, Expr
from spotweld.ir.plan import View
from spotweld.ir.structured import LibraryOp, Window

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
_REDUCTIONS = {"sum": 0, "max": 3}
_CROSS_CORRELATION, _PROPAGATE_NAN = 1, 1
_TENSOR_CORES, _NARROWED_INPUTS = 0, 1
_FIRST_VIRTUAL_ID = 100


@dataclass(frozen=True)
class _Tensor:
    descriptor: int
    shape: Shape


def _bits(value: float) -> int:
    return struct.unpack("I", struct.pack("f", value))[0]


class CudnnOp(LibraryOp):
    library = "cudnn"

    def describe(self, graph: CudnnGraph, result: View, given: Sequence[View]) -> None:
        raise NotImplementedError


class CudnnGraph:
    """Its operands are numbered from 1: `views` in turn, the result first, and then the scalars."""

    def __init__(self, size: Callable[[Expr | int], int]) -> None:
        self.size = size
        self.views: Sequence[View] = ()
        self.descriptors: list[list[Any]] = []
        self.operations: list[int] = []
        self.scalars: list[int] = []
        self.sizes: dict[int, None] = {}

    def record(self) -> dict[str, Any]:
        refused = [_NARROWED_INPUTS]
        if self.views[0].buffer.dtype is DType.F32 and not torch.backends.cudnn.allow_tf32:
            refused.append(_TENSOR_CORES)
        fields = "descriptors", "operations", "scalars", "sizes"
        return {n: list(getattr(self, n)) for n in fields} | {"refused_notes": refused}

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

    def operands(self, views: Sequence[View]) -> list[_Tensor]:
        self.views = views
        return [self._tensor(n, x.buffer.dtype, x.shape, x.strides) for n, x in enumerate(views, 1)]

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

    def reduce_rows(self, op: str, x: _Tensor) -> _Tensor:
        out = self.virtual((*x.shape[:-1], ONE))
        how = self.describe(
            _REDUCTION, (1600, _REDUCTION_MODE, _REDUCTIONS[op]), (1601, _DATA_TYPE, 0)
        )
        self._link(_REDUCE, (1610, x.descriptor), (1611, out.descriptor), (1612, how))
        return out

    def multiply(self, a: _Tensor, b: _Tensor, out: _Tensor) -> _Tensor:
        how = self.describe(_MATMUL, (1500, _DATA_TYPE, 0))
        operands = (1520, a.descriptor), (1521, b.descriptor), (1522, out.descriptor)
        self._link(_MULTIPLY, *operands, (1523, how))
        return out

    def convolve(self, x: _Tensor, weight: _Tensor, out: _Tensor, window: Window) -> _Tensor:
        steps = enumerate((window.dilation, window.stride, window.padding, window.padding), 102)
        how = self.describe(
            _CONVOLUTION, (100, _DATA_TYPE, 0), (101, _CONVOLUTION_MODE, _CROSS_CORRELATION),
            (106, _INT64, len(window.stride)), *((name, _INT64, *each) for name, each in steps),
        )  # fmt: skip
        links = (702, how), (703, weight.descriptor), (704, x.descriptor), (705, out.descriptor)
        self._link(_CONVOLVE, *links, more=[(700, _FLOAT, _bits(1)), (701, _FLOAT, _bits(0))])
        return out

    def _link(self, kind: int, *links: tuple[int, int], more: Sequence[Any] = ()) -> None:
        attributes = ((name, _DESCRIPTOR, descriptor) for name, descriptor in links)
        self.operations.append(self.describe(kind, *attributes, *more))
