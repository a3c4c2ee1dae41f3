"""The loop that every Graph-to-Graph pass shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import Graph, Node, Reindex

# Gets the builder, an old node and its new inputs. None keeps the node.
Rule = Callable[[GraphBuilder, Node, tuple[Node, ...]], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    return Rewriter(graph).run(rule)


class Rewriter:
    """Builds a graph anew. `rewriter[old]` is the node that stands for an old one."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.builder = graph, GraphBuilder()
        self.planned: dict[Node, Callable[[], Node]] = {}  # what to build in a node's place
        self._new: dict[Node, Node] = {}
        self._rule: Rule = lambda *_: None

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        return self.graph.users()

    def __getitem__(self, old: Node) -> Node:
        """A node that is asked for before its turn moves up, with what it is computed from."""
        pending, origin = [old], self.builder.origin
        while old not in self._new:
            if missing := [x for x in pending[-1].inputs if x not in self._new]:
                pending += reversed(missing)
            elif (node := pending.pop()) not in self._new:
                self._build(node)
        self.builder.origin = origin
        return self._new[old]

    def _build(self, node: Node) -> None:
        builder, inputs = self.builder, tuple(self._new[source] for source in node.inputs)
        builder.origin = node.origin
        made = self.planned[node]() if node in self.planned else self._rule(builder, node, inputs)
        self._new[node] = made or self.rebuilt(node, inputs)

    def rebuilt(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        """A node that no rule has changed."""
        return self.builder.rebuild(node, inputs)

    def run(self, rule: Rule | None = None) -> Graph:
        graph, new, self._rule = self.graph, self._new, rule or self._rule
        for node in graph.nodes:
            if node not in new:
                self._build(node)
        outputs = [new[out] if isinstance(out, Node) else out for out in graph.outputs]
        made = self.builder.finish(outputs, graph.arity)
        # A view may be all that names a library's result, though no kernel reads it.
        views = (x for x in graph.names.values() if isinstance(x, Reindex) and x not in new)
        for view in [x for x in views if all(source in new for source in x.inputs)]:
            new[view] = replace(view, inputs=tuple(new[source] for source in view.inputs))
        return replace(made, names={name: new[x] for name, x in graph.names.items() if x in new})
