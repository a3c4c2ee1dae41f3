"""Guesses the memory order in which each value is cheapest to visit."""

from dataclasses import dataclass

from spotweld.ir.graph import (
    Concat,
    Donated,
    External,
    Graph,
    Map,
    Node,
    Reindex,
    Store,
    Strided,
    dense_strides,
    positions,
    slowest_first,
)
from spotweld.ir.index import ZERO


@dataclass(frozen=True)
class Grain:
    """How the largest tensor behind a value lies in memory, along the value's dimensions."""

    elements: int
    strides: tuple[float, ...]

    def order(self, node: Node) -> list[int]:
        """The node's dimensions from slowest to fastest."""
        if any(not step and size != 1 for step, size in zip(self.strides, node.shape, strict=True)):
            return list(range(len(node.shape)))
        return slowest_first(self.strides)


def grains(graph: Graph) -> dict[Node, Grain]:
    found: dict[Node, Grain] = {}
    for node in graph.nodes:
        source = found[node.inputs[0]] if node.inputs else None
        if isinstance(node, External | Store | Strided | Donated):
            found[node] = Grain(node.numel.hint, tuple(s.hint for s in node.strides or ()))
        elif isinstance(node, Reindex) and source:
            found[node] = Grain(min(source.elements, node.numel.hint), _through(node, source))
        elif isinstance(node, Map | Concat):
            found[node] = max((found[x] for x in node.inputs), key=lambda grain: grain.elements)
        elif source and len(source.strides) == len(node.shape):
            strides = dense_strides(node.shape, source.order(node.inputs[0]))
            found[node] = Grain(node.numel.hint, tuple(step.hint for step in strides))
        else:
            found[node] = Grain(0, (0,) * len(node.shape))
    return found


def _through(view: Reindex, source: Grain) -> tuple[float, ...]:
    """The mean stride between the ends of each dimension."""
    point: dict[object, int] = {s: s.hint for entry in view.index for s in entry.symbols}
    point |= {axis: 0 for entry in view.index for axis in entry.axes}
    strides = []
    for position, size in zip(positions(view.shape), view.shape, strict=True):
        steps = max(size.hint - 1, 1)
        end = {**point, position.atom: steps}
        distance = sum(
            (entry.evaluate(end) - entry.evaluate(point)) * stride
            for entry, stride in zip(view.index, source.strides, strict=True)
            if position != ZERO and position.atom in entry.axes
        )
        strides.append(abs(distance) / steps)
    return tuple(strides)
