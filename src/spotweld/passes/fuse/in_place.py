"""Finds the scatters and the calls that can overwrite a tensor where it lies, with no copy."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from spotweld.ir.graph import (
    Call,
    CallKind,
    Concat,
    Donated,
    External,
    Graph,
    Input,
    Map,
    Node,
    Overwritten,
    Reindex,
    Result,
    Scatter,
    Shape,
    Store,
    Strided,
    Update,
    leaves,
    reachable,
)
from spotweld.ops import library, operands

# Their results are never views of their operands, and they have read those when they return.
_KEEP_NOTHING = (CallKind.LIBRARY, CallKind.USER_KERNEL, CallKind.CONTROL_FLOW)


def in_place_scatters(graph: Graph) -> tuple[dict[Node, Node], set[Node]]:
    """The scatters that can write straight into the input that they update.

    Also the operands that must be computed beforehand, because they read that input.
    """
    users, position = graph.users(), {node: i for i, node in enumerate(graph.nodes)}
    targets: dict[Node, Node] = {}
    early: set[Node] = set()
    for update in (node for node in graph.nodes if isinstance(node, Update)):
        target, link = update.inputs[0], update.inputs[1].inputs[0]
        chain: dict[Node, set[Node]] = {}  # each scatter's operands that read what it overwrites
        while isinstance(link, Scatter):
            old = _readers(link.inputs[0], users, {link, update})
            chain[link] = old.intersection(link.inputs[1:])
            in_memory = any(isinstance(x, External | Strided | Scatter) for x in chain[link])
            if in_memory or any(position[x] > position[link] for x in old):
                break
            link = link.inputs[0]
        if link is target:
            targets |= dict.fromkeys(chain, target)
            early.update(*chain.values())
    return targets, early


def _readers(source: Node, users: Mapping[Node, list[Node]], ignored: set[Node]) -> set[Node]:
    """`source`, and every node that may read its memory."""
    found, pending = {source}, [source]
    while pending:
        for user in set(users[pending.pop()]) - found - ignored:
            found.add(user)
            shares = isinstance(user, Store) and not user.fresh
            if shares or isinstance(user, Map | Reindex | Concat | Strided):
                pending.append(user)
    return found


@dataclass
class Donations:
    sources: dict[Node, Node] = field(default_factory=dict)  # whose memory each Donated takes
    early: set[Node] = field(default_factory=set)  # computed beforehand, since they read it
    done: set[Node] = field(default_factory=set)  # the Updates that the calls have made


def in_place_calls(graph: Graph) -> Donations:
    found, users = Donations(), graph.users()
    position = {node: i for i, node in enumerate(graph.nodes)}
    outputs = {x for x in leaves(graph.outputs) if isinstance(x, Node)}
    updates = {node.inputs[0]: node for node in graph.nodes if isinstance(node, Update)}
    roots: dict[Node, Node] = {}  # the first value that lay in the memory of each Overwritten

    def views_of(x: Node) -> set[Node]:
        return reachable([x], lambda view: filter(_shares_memory, users[view]))

    def is_exposed(x: Node) -> bool:
        calls = (user for view in views_of(x) for user in users[view] if isinstance(user, Call))
        return not (outputs.isdisjoint(views_of(x)) and all(map(_keeps_nothing, calls)))

    for donated in (x for x in graph.nodes if isinstance(x, Donated) and x.inputs):
        source = _whole_tensor(donated.inputs[0], donated.strides)
        if source is None or is_exposed(source):
            continue
        (call,) = {x for view in views_of(donated) for x in users[view] if isinstance(x, Call)}
        root = roots.get(source, source)
        after = [x for x in users[donated] if isinstance(x, Overwritten)]
        if isinstance(root, Input) and (root not in updates or any(map(is_exposed, after))):
            continue
        is_foreign = isinstance(source, Result) and source.call.kind is not CallKind.LIBRARY
        if is_foreign and not donated.may_be_foreign:
            continue
        readers = _readers(source, users, {donated, updates.get(source, donated)})
        late = {x for x in readers if position[x] >= position[call]}
        last = {x for reader in late for x in reader.inputs if x in readers - late}
        if all(isinstance(x, Map | Reindex | Concat) for x in last):
            found.sources[donated] = source
            found.early |= last
            roots |= dict.fromkeys(after, root)
    for target, update in updates.items():
        assert isinstance(target, Input) and target.strides is not None
        value = _whole_tensor(update.inputs[1].inputs[0], target.strides)
        if value and roots.get(value) is target:
            found.done.add(update)
    return found


def _shares_memory(node: Node) -> bool:
    return isinstance(node, Strided) or (isinstance(node, Store) and not node.fresh)


def _keeps_nothing(call: Call) -> bool:
    return call.kind in _KEEP_NOTHING or library.is_custom(call.target)


def _whole_tensor(value: Node, strides: Shape) -> External | None:
    """The tensor whose memory holds just this value, with these strides."""
    source = value.inputs[0] if operands.is_view(value) else value
    if not isinstance(source, External) or source.strides is None or source.numel != value.numel:
        return None
    layout = (source.strides, 0) if source is value else operands.through(value, source.strides)
    is_there = layout and layout[1] == 0 and operands.same_strides(value.shape, layout[0], strides)
    return source if is_there else None
