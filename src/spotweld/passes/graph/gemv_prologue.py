"""Moves a norm that only feeds GEMVs into their prologue, which saves its launch."""

from __future__ import annotations

from collections.abc import Mapping

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES
from spotweld.ir.graph import Constant, Graph, Map, Node, Reduce, Reindex, Shape, at, positions
from spotweld.ir.rewriter import rewrite
from spotweld.ops.skinny import codes_of
from spotweld.passes.layouts import Grain, grains

_MOST_VECTORS = 2  # more go to tensor cores
_MOST_ELEMENTS = 1 << 14  # of a vector, since each team of threads normalises all of it again


def fuse_gemv_prologues(graph: Graph) -> Graph:
    """The norm is written over the GEMV's whole domain, so the two group like any others."""
    found = grains(graph)
    vectors = {view for node in graph.nodes if (view := _vector_of(node, found))}
    users, private = graph.users(), set(vectors)  # what has no other use than in such vectors
    for node in reversed(graph.nodes):
        if _is_transparent(node) and users[node] and private.issuperset(users[node]):
            private.add(node)
    new: dict[Node, Node] = {}

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        new.update(zip(node.inputs, inputs, strict=True))
        return _Spreader(builder, node, private, new).run() if node in vectors else None

    return rewrite(graph, rule) if vectors else graph


def _is_transparent(node: Node) -> bool:
    if isinstance(node, Reindex):
        return not node.mask and not node.lookups
    return isinstance(node, Reduce) or (isinstance(node, Map) and node.op != "random")


def _vector_of(node: Node, found: Mapping[Node, Grain]) -> Node | None:
    """The broadcast vector, if a node sums its products with the contiguous rows of a matrix."""
    if not isinstance(node, Reduce) or node.op != "sum" or node.dims != (len(node.shape) - 1,):
        return None
    (terms,) = node.inputs
    if not isinstance(terms, Map) or terms.op != "mul" or found[terms].strides[-1] != 1:
        return None
    steps = zip(terms.shape, found[terms].strides, strict=True)
    if any(size.constant is None and not step for size, step in steps):  # the vectors may multiply
        return None
    if any(map(_is_decoded_for_tensor_cores, terms.inputs)):
        return None
    for factor in terms.inputs:
        view = factor.inputs[0] if isinstance(factor, Map) and factor.op == "cast" else factor
        if isinstance(view, Reindex) and _is_transparent(view):
            size = view.inputs[0].numel.hint
            matrix = found[terms].elements
            is_thin = terms.numel.hint <= _MOST_VECTORS * matrix
            if is_thin and size <= _MOST_ELEMENTS and 8 * size <= matrix:
                return view
    return None


def _is_decoded_for_tensor_cores(factor: Node) -> bool:
    is_half = isinstance(factor, Map) and factor.op == "cast" and factor.inputs[0].dtype in HALVES
    return is_half and codes_of(factor.inputs[0]) is not None


class _Spreader:
    """Rebuilds values at each point of a GEMV's domain, whose last dimension is summed."""

    def __init__(
        self, builder: GraphBuilder, view: Node, private: set[Node], new: Mapping[Node, Node]
    ) -> None:
        self.builder, self.view, self.private, self.new = builder, view, private, new
        self.shape, self.column = view.shape, positions(view.shape)[-1]
        self.done: dict[tuple[Node, Shape], Node | None] = {}

    def run(self) -> Node | None:
        return self._after_reduction(self.view, positions(self.shape), depth=0)

    def _after_reduction(self, node: Node, index: Shape, depth: int) -> Node | None:
        """The value at `index`, if it follows from a reduction along the vector."""
        if node not in self.private or depth > 32:
            return None
        if (node, index) not in self.done:
            self.done[node, index] = self._spread(node, index, depth + 1)
        return self.done[node, index]

    def _spread(self, node: Node, index: Shape, depth: int) -> Node | None:
        if isinstance(node, Reindex):
            source = tuple(at(entry, index) for entry in node.index)
            return self._after_reduction(node.inputs[0], source, depth)
        if isinstance(node, Map):
            if not any(self._after_reduction(x, index, depth) for x in node.inputs):
                return None
            return self._map(node, index, depth)
        assert isinstance(node, Reduce)
        (x,), dim = node.inputs, node.dims[0]
        if (
            node.dims != (dim,)
            or x.shape[dim] != self.shape[-1]
            or x.numel != self.view.inputs[0].numel
            or any(self.column.atom in entry.axes for entry in index)
        ):
            return None
        terms = self._value(x, (*index[:dim], self.column, *index[dim + 1 :]), depth)
        self.builder.origin = node.origin
        total = self.builder.reduce(node.op, terms, [len(self.shape) - 1])
        return self.builder.broadcast(total, self.shape)

    def _value(self, node: Node, index: Shape, depth: int) -> Node:
        if spread := self._after_reduction(node, index, depth):
            return spread
        # A function of one tensor is cheaper to redo than to store.
        sources = {x for x in node.inputs if not isinstance(x, Constant)}
        if isinstance(node, Map) and node in self.private and len(sources) == 1 and depth <= 32:
            return self._map(node, index, depth + 1)
        return self.builder.reindex(self.new[node], self.shape, index)

    def _map(self, node: Map, index: Shape, depth: int) -> Node:
        inputs = [self._value(x, index, depth) for x in node.inputs]
        self.builder.origin = node.origin
        return self.builder.map(node.op, *inputs, dtype=node.dtype)
