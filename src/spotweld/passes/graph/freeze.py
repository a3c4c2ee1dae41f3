"""Takes what follows from weights alone out of a graph, to compute it once for each set of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import (
    Call,
    CallKind,
    External,
    Graph,
    Input,
    Node,
    Origin,
    Shape,
    Store,
    Strided,
    dense_strides,
    leaves,
)
from spotweld.ir.rewriter import rewrite
from spotweld.ops.context import Setting
from spotweld.ops.frozen import ancestors, frozen_nodes, is_worth_keeping
from spotweld.ops.operands import base_of
from spotweld.passes.layouts import grains


@dataclass(frozen=True)
class Folding:
    """`graph` maps the inputs at `positions` to the inputs that the other graph has gained."""

    graph: Graph
    positions: list[int]


def freeze(graph: Graph, setting: Setting) -> tuple[Graph, Folding | None]:
    cut = _cut(graph, frozen_nodes(graph, setting.weights))
    if not cut:
        return graph, None
    found, exposed = grains(graph), _exposed(graph)
    layouts = {
        x: x.strides
        if isinstance(x, External | Store)
        else dense_strides(x.shape, found[x].order(x))
        for x in cut
    }
    setting.applied.extend(Origin("frozen", node.origin.line) for node in cut)
    numbers = {node: at for at, node in enumerate(cut, graph.arity)}

    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in layouts:
            return None
        kept = builder.derive(Input, node, position=numbers[node], strides=layouts[node])
        return _in_fresh_memory(builder, kept, layouts[node]) if node in exposed else kept

    rest = replace(rewrite(graph, rule), arity=graph.arity + len(cut))
    return rest, _folding(graph, layouts)


def _cut(graph: Graph, frozen: set[Node]) -> list[Node]:
    """The last frozen values, or earlier ones where those are not worth their memory."""
    wanted = {x for x in leaves(graph.outputs) if isinstance(x, Node)}
    cut = []
    for node in reversed(graph.nodes if frozen else ()):
        if node in frozen and node in wanted and is_worth_keeping(node):
            cut.append(node)
        elif node in wanted or node not in frozen:
            wanted.update(node.inputs)
    return cut[::-1]


def _exposed(graph: Graph) -> set[Node]:
    """The memory that the caller gets, or a call that may keep it."""
    calls = (x for x in graph.nodes if isinstance(x, Call) and x.kind is not CallKind.LIBRARY)
    given = (*leaves(graph.outputs), *(x for call in calls for x in call.inputs))
    return {base_of(x) for x in given if isinstance(x, External | Strided)}


def _in_fresh_memory(builder: GraphBuilder, node: Node, strides: Shape | None) -> Node:
    if strides is None:
        return node
    return builder.derive(Store, node, inputs=(node,), strides=strides, fresh=True)


def _folding(graph: Graph, layouts: dict[Node, Shape | None]) -> Folding:
    needed, builder, new = ancestors(layouts), GraphBuilder(), dict[Node, Node]()
    positions: list[int] = []
    for node in filter(needed.__contains__, graph.nodes):
        if isinstance(node, Input):
            new[node] = builder.add(replace(node, position=len(positions)))
            positions.append(node.position)
        else:
            new[node] = builder.rebuild(node, tuple(map(new.__getitem__, node.inputs)))
    # A call may return a view of a weight, which would keep that alive.
    values = (new[x].inputs[0] if isinstance(x, Store) else new[x] for x in layouts)
    outputs = list(map(_in_fresh_memory, [builder] * len(layouts), values, layouts.values()))
    return Folding(builder.finish(outputs, len(positions)), positions)
