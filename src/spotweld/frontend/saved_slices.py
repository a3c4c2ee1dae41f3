"""Saves copies of the slices that the backward pass reads, if they are a small part of a tensor.

The partitioner prices a view by its own size, but a view keeps all of its base alive.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ir.graph import reachable, slowest_first
from spotweld.options import Options

_MOST_SHARE, _LEAST_FREED = 0.6, 4 << 20  # of the base's elements, and bytes


def with_slices_copied(
    joint: fx.GraphModule, saved: list[fx.Node], backward: Iterable[fx.Node], options: Options
) -> list[fx.Node]:
    kept, groups = set(saved), defaultdict[fx.Node, list[fx.Node]](list)
    roots = (node for node in backward if node.op != "output")
    computed = reachable(roots, lambda x: () if x in kept else x.all_input_nodes) - kept
    for node in filter(nodes.is_tensor, saved):
        groups[nodes.base_of(node)].append(node)
    gone, copies, edit = set[fx.Node](), list[fx.Node](), Editor(joint, options)
    for base, views in groups.items():
        readers = _readers_of_views(views, computed)
        if not _gains(base, readers):
            continue
        gone.update(views)
        for view in sorted(readers):
            order = slowest_first([nodes.hint(step) for step in example(view).stride()])
            with edit.before(view.next, like=view):
                copies.append(edit.copy(view, nodes.dense_strides(example(view).shape, order)))
            for reader in readers[view]:
                reader.replace_input_with(view, copies[-1])
    return [node for node in saved if node not in gone] + copies


def _readers_of_views(views: list[fx.Node], computed: set[fx.Node]) -> dict[fx.Node, set[fx.Node]]:
    """What the backward pass computes from these views, and from views or copies of them."""
    further = reachable(views, lambda x: filter(nodes.only_moves, computed.intersection(x.users)))
    readers = {view: computed.intersection(view.users) - further for view in further}
    return {view: own for view, own in readers.items() if own}


def _gains(base: fx.Node, readers: dict[fx.Node, set[fx.Node]]) -> bool:
    if not (readers and nodes.is_pure(base) and all(map(nodes.is_tensor, (base, *readers)))):
        return False
    whole, read = (
        nodes.hint(*example(base).shape),
        sum(nodes.hint(*example(x).shape) for x in readers),
    )
    if read > _MOST_SHARE * whole or (whole - read) * example(base).element_size() < _LEAST_FREED:
        return False
    is_ours = all(nodes.is_generated(x) for own in readers.values() for x in own)
    return is_ours and all(map(nodes.is_in_forward, readers)) and not nodes.escapes(base)
