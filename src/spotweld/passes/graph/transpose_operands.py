"""Where a reduction meets large tensors in two layouts, copies those of one into the other.

A reduction walks along one layout, and its reads of the other would use a single element of each
sector or cache line. A kernel without reductions transposes at the speed of memory, except that on
a CPU it cannot transpose what it pads.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    External,
    Graph,
    Map,
    Node,
    Reduce,
    Reindex,
    Store,
    Strided,
    Transposed,
    dense_strides,
    positions,
)
from spotweld.ir.rewriter import rewrite

_LARGE_ON_GPU, _LARGE_ON_CPU = 1 << 20, 1 << 16  # elements, from which a copy pays for its launch
_FAR = 16  # elements between neighbours, from which they share no sector
_MOST_READS = 32  # that are followed for one value


class _Read(NamedTuple):
    """A tensor in memory, and which of its dimensions move with each of a value's."""

    tensor: External | Store | Strided
    moving: tuple[frozenset[int], ...]
    is_padded: bool = False

    def step(self, dim: int) -> float:
        strides = self.tensor.strides or ()
        return min((strides[own].hint for own in self.moving[dim]), default=float("inf"))

    @property
    def fastest(self) -> int:
        return min(reversed(range(len(self.moving))), key=self.step)

    @property
    def layout(self) -> tuple[int, int]:
        """Equal for tensors that lie alike, whatever views have made of their shapes."""
        sizes = zip(self.tensor.strides or (), self.tensor.shape, strict=True)
        _, fastest = min(((step.hint, n.hint) for step, n in sizes if n != 1), default=(1, 1))
        return self.tensor.numel.hint, fastest

    def crosses(self, other: _Read) -> bool:
        steps = self.step(other.fastest), other.step(self.fastest)
        return all(_FAR <= step < float("inf") for step in steps)

    def order_like(self, other: _Read) -> list[int]:
        """The tensor's dimensions, slowest first, so that it would lie as the other does."""

        def rank(own: int) -> tuple[float, int, int]:
            dims = (dim for dim, moved in enumerate(self.moving) if own in moved)
            return *max(((-other.step(d), d) for d in dims), default=(float("-inf"), -1)), own

        return sorted(range(len(self.tensor.shape)), key=rank)


def transpose_operands(graph: Graph) -> Graph:
    orders: dict[Node, list[int]] = {}
    readers: set[Node] = set()  # that take the copies
    guides: set[Node] = set()  # whose layouts the copies have
    reads: dict[Node, list[_Read]] = {}
    for node in graph.nodes:
        reads[node] = _reads_of(node, reads)
    in_memory = (node for node in graph.nodes if isinstance(node, External | Store))
    layouts = Counter(read.layout for node in in_memory for read in reads[node])
    users = graph.users()
    for node in graph.nodes:
        if not isinstance(node, Reduce | Store) or isinstance(node, Transposed):
            continue
        points = node.inputs[0].numel.hint
        met = [r for r in reads[node.inputs[0]] if points / 4 <= r.tensor.numel.hint < 2 * points]
        if isinstance(node, Reduce):
            uncopied = [read for read in met if read.tensor not in orders]
            guide = _guide(node, uncopied, guides, layouts)
            if guide and _reads_both_in_place(node, guide, met, users):
                continue
        else:
            guide = next(iter(reads[node]), None)
            met = [read for read in met if read.is_padded and node.device == "cpu"]
        for read in met:
            if guide and read.tensor not in guides | _alike(guide, met):
                orders.setdefault(read.tensor, read.order_like(guide))
                guides.add(guide.tensor)
                readers.add(node)
    if not orders:
        return graph
    for node in reversed(graph.nodes):
        if node in readers:
            readers.update(x for x in node.inputs if isinstance(x, Map | Reindex))
    copies: dict[Node, Node] = {}

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in readers:
            return None
        for old, new in zip(node.inputs, inputs, strict=True):
            if old in orders and old not in copies:
                strides = dense_strides(new.shape, orders[old])
                copies[old] = builder.derive(
                    Transposed, new, inputs=(new,), strides=strides, fresh=True
                )
        return builder.rebuild(node, tuple(map(copies.get, node.inputs, inputs)))

    return rewrite(graph, rule)


def _reads_both_in_place(
    reduction: Reduce, guide: _Read, met: list[_Read], users: dict[Node, list[Node]]
) -> bool:
    """Whether a kernel can reduce the rows of two matrices, one of them transposed, as they lie."""
    source = reduction.inputs[0]
    if len(met) != 2 or tuple(reduction.dims) != (guide.fastest,):
        return False
    length = source.shape[guide.fastest].constant or 1
    if reduction.device == "cpu":  # which transposes a few rows at a time
        is_plain = len(source.shape) == 2 and all(read.step(read.fastest) == 1 for read in met)
        return is_plain and 32 <= length <= 8192 and reduction.numel.hint >= 64
    is_alike = met[0].tensor.dtype.size == met[1].tensor.dtype.size
    is_filled = len(source.shape) == 2 and length % 8 == 0 and reduction.numel.hint >= 4096
    return is_alike and is_filled and _stands_alone(reduction, users)


def _stands_alone(reduction: Reduce, users: dict[Node, list[Node]]) -> bool:
    """Whether no other large value could join its kernel, to be written or read again."""
    before, after = [reduction.inputs[0]], {*users[reduction]}
    for node in before:
        if len(users[node]) > 1:
            return False
        if isinstance(node, Map | Reindex):
            before += filter(_is_large, dict.fromkeys(node.inputs))
    for node in users:
        if node in after and isinstance(node, Map | Reindex):
            after.update(users[node])
    return not any(map(_is_large, after))


def _is_large(node: Node) -> bool:
    return node.numel.hint >= (_LARGE_ON_CPU if node.device == "cpu" else _LARGE_ON_GPU)


def _reads_of(node: Node, known: dict[Node, list[_Read]]) -> list[_Read]:
    """The large tensors that a value is computed from, element by element."""
    if not _is_large(node):
        return []
    if isinstance(node, External | Store | Strided):
        moving = tuple(frozenset([dim] if n != 1 else []) for dim, n in enumerate(node.shape))
        read = _Read(node, moving)
        return [read] if node.strides and read.step(read.fastest) > 0 else []
    if isinstance(node, Map):
        return list(dict.fromkeys(read for x in node.inputs for read in known[x]))[:_MOST_READS]
    if not isinstance(node, Reindex) or node.lookups:
        return []
    sources = [
        [dim for dim, entry in enumerate(node.index) if position.atom in entry.axes]
        for position in positions(node.shape)
    ]
    return [
        _Read(
            tensor,
            tuple(frozenset().union(*(moving[d] for d in dims)) for dims in sources),
            is_padded or bool(node.mask),
        )
        for tensor, moving, is_padded in known[node.inputs[0]]
    ]


def _alike(read: _Read, reads: list[_Read]) -> set[Node]:
    return {other.tensor for other in reads if not other.crosses(read)}


def _guide(
    reduction: Reduce, reads: list[_Read], earlier: set[Node], layouts: Counter[tuple[int, int]]
) -> _Read | None:
    """The read whose layout stays: as earlier, as in most of the graph, or that of most bytes."""
    most = max((layouts[read.layout] for read in reads), default=0)

    def weight(read: _Read) -> tuple[bool, bool, int, bool]:
        size = sum(tensor.dtype.size for tensor in _alike(read, reads))
        is_usual = 2 * layouts[read.layout] >= most
        return read.tensor in earlier, is_usual, size, read.fastest in reduction.dims

    return max(reads, key=weight, default=None)
