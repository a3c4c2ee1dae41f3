"""Lowers each operation for one rank, from the placements of its operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from spotweld.fusion.datatypes import TORCH
from spotweld.fusion.lowering import Lowering, Value
from spotweld.fusion.mesh import Placement
from spotweld.fusion.ops.pointwise import apply
from spotweld.fusion.recording import substituted
from spotweld.fusion.sharding.layout import Layout
from spotweld.fusion.sharding.rules import RULES, Labels, are_equal, is_pointwise
from spotweld.fusion.sharding.transfers import Transfers, share
from spotweld.fusion.values import Operation, Val
from spotweld.ir.graph import Shape, leaves
from spotweld.ir.index import ZERO

_READ_ONLY_SIZES = ("rand_like", "randn_like", "shape", "size")
_SHAPE_ARGUMENTS = {"broadcast_in_dim": "shape", "expand": "shape", "reshape": "new_shape"}
_GEMMS = ("linear", "matmul")


class Propagation:
    """`values` has this rank's part of each value, and gets the results too."""

    def __init__(
        self, c: Lowering, layout: Layout, operations: Sequence[Operation], values: dict[Val, Value]
    ) -> None:
        self.c, self.asked, self.values = c, layout.placements, values
        self.axes = [Transfers(c, line) for line in layout.mesh._lines()]
        self.whole: Placement = (None,) * len(self.axes)
        self.placements = {x: self.asked.get(x, self.whole) for x in values}
        self.wished = _wishes(operations, self.asked)
        self._moved: dict[tuple[Val, Placement], Value] = {}

    def lower(self, operation: Operation) -> None:
        c, tensors = self.c, [x for x in operation.inputs() if x.is_tensor()]
        # On stand-ins for the whole tensors, the operation makes its checks and gives its sizes.
        arguments = substituted(operation, self._stand_in)
        results, placement = _values(operation.lower(c, **arguments)), self.whole
        if operation.name in ("rand_like", "randn_like"):
            placement = self.placements[tensors[0]]
            results = [self._move(results[0], self.whole, placement)]
        elif operation.name not in _READ_ONLY_SIZES and any(map(self._is_sharded, tensors)):
            results, placement = self._lower_a_part(operation, tensors, arguments, results[0].shape)
        for output, result in zip(operation.outputs(), results, strict=True):
            own = placement if result.shape else self.whole
            self.placements[output] = self.asked.get(output, own)
            self.values[output] = self._move(result, own, self.placements[output])

    def placed(self, x: Val, placement: Placement) -> Value:
        if (x, placement) not in self._moved:
            self._moved[x, placement] = self._move(self.values[x], self.placements[x], placement)
        return self._moved[x, placement]

    def _is_sharded(self, x: Val) -> bool:
        return self.placements[x] != self.whole

    def _stand_in(self, x: Val) -> Value:
        value = self.values[x]
        if not self._is_sharded(x):
            return value
        shape = list(value.shape)
        for dim, axis in zip(self.placements[x], self.axes, strict=True):
            if dim is not None:
                shape[dim] *= axis.count
        node = self.c.builder.reindex(value.node, tuple(shape), [ZERO] * len(shape))
        return replace(value, node=node)

    def _lower_a_part(
        self, operation: Operation, tensors: list[Val], whole: dict[str, Any], shape: Shape
    ) -> tuple[list[Value], Placement]:
        c, name = self.c, operation.name
        unlabelled: list[Labels] = [[None] * len(self.values[x].shape) for x in tensors]
        labels = RULES[name](c, whole, shape) if name in RULES else unlabelled
        chosen = self._choose(operation, tensors, labels, shape)
        placement = tuple(None if label is None or label < 0 else label for label in chosen)
        is_partial = placement != chosen
        bias = operation.arguments.get("bias") if is_partial else None  # to be added only once

        own = iter(labels)

        def part(x: Val) -> Value:
            if not x.is_tensor():
                return self.values[x]
            dims = next(own)
            found = (dims.index(n) if n is not None and n in dims else None for n in chosen)
            return self.placed(x, tuple(found))

        given = operation.arguments if bias is None else operation.arguments | {"bias": None}
        arguments = substituted(replace(operation, arguments=given), part)
        if name in _SHAPE_ARGUMENTS:
            sizes = list(shape)
            for dim, axis in zip(placement, self.axes, strict=True):
                if dim is not None:
                    sizes[dim] = share(c, sizes[dim], axis.line.size, dim)
            arguments[_SHAPE_ARGUMENTS[name]] = list(map(c.index, sizes))
        results = _values(operation.lower(c, **arguments))
        if not is_partial:
            return results, placement
        total, placement = self._combined(operation, results[0], chosen, placement)
        if bias is not None:
            features = tuple(0 if dim == len(shape) - 1 else None for dim in placement)
            summed = apply(c, "add", lhs=total, rhs=self.placed(bias, features))
            total = replace(total, node=c.converted(summed, total.dtype).node)
        return [total], placement

    def _choose(
        self, operation: Operation, tensors: list[Val], labels: list[Labels], shape: Shape
    ) -> Placement:
        """For each axis of the mesh, the label to divide by: one that an operand has already."""
        pairs = sorted(zip(tensors, labels, strict=True), key=lambda pair: -len(pair[1]))
        if operation.name in _GEMMS:  # as in tensor parallelism, the weights stay put
            pairs = [(tensors[1], labels[1]), (tensors[0], labels[0])]
        wished = self.wished.get(operation.outputs()[0], self.whole)
        chosen: list[int | None] = []
        for at, axis in enumerate(self.axes):
            own = (dims[dim] for x, dims in pairs if (dim := self.placements[x][at]) is not None)
            usable = [
                label
                for label in own
                if label is not None and label not in chosen
                if label < 0 or self._divides(shape, label, axis)
            ]
            chosen.append(wished[at] if wished[at] in usable else next(iter(usable), None))
        return tuple(chosen)

    def _divides(self, shape: Shape, dim: int, axis: Transfers) -> bool:
        return are_equal(self.c, shape[dim] % axis.line.size, ZERO)

    def _combined(
        self, operation: Operation, x: Value, chosen: Placement, placement: Placement
    ) -> tuple[Value, Placement]:
        """The ranks' partial results, as one."""
        wished, now = self.wished.get(operation.outputs()[0], self.whole), list(placement)
        # The backends' other reductions lose NaNs, and they cannot add one-byte types.
        adds = operation.name in _GEMMS or (operation.name == "sum" and TORCH[x.dtype].itemsize > 1)
        for at, axis in enumerate(self.axes):
            dim = wished[at]
            if chosen[at] == placement[at]:
                continue
            if not adds:
                x = operation.lower(self.c, axis.stacked(x), 0, False, x.dtype)
            elif dim is not None and dim not in now and self._divides(x.shape, dim, axis):
                x, now[at] = axis.reduce_scatter(x, dim), dim
            else:
                x = axis.all_reduce(x)
        return x, tuple(now)

    def _move(self, x: Value, old: Placement, new: Placement) -> Value:
        now = list(old)
        for at, axis in enumerate(self.axes):
            if (dim := now[at]) is None or dim == new[at]:
                continue
            if (wanted := new[at]) is not None and wanted not in now:
                x, now[at] = axis.all_to_all(x, dim, wanted), wanted
            else:
                x, now[at] = axis.all_gather(x, dim), None
        for axis, dim, wanted in zip(self.axes, now, new, strict=True):
            if dim is None and wanted is not None:
                x = axis.own_part(x, wanted)
        return x


def _values(results: Any) -> list[Value]:
    return [result for result in leaves(results) if result is not None]


def _wishes(
    operations: Sequence[Operation], asked: Mapping[Val, Placement]
) -> dict[Val, Placement]:
    """A placement that is asked for also suits what only leads to it, element by element."""
    users: dict[Val, set[Operation]] = defaultdict(set)
    for operation in operations:
        for x in operation.inputs():
            users[x].add(operation)
    wished = dict(asked)
    for operation in reversed(operations):
        result = operation.outputs()[0] if is_pointwise(operation.name) else None
        for x in operation.inputs() if result in wished else ():
            if result is not None and len(users[x]) == 1 and x._draft.rank == result._draft.rank:
                wished.setdefault(x, wished[result])
    return wished
