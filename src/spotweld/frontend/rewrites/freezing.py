"""Takes what follows from weights alone out of a graph, to compute it once for each set of them.

Dynamo runs one graph for every module of a class, so the results cannot be constants of the graph.
They are extra inputs, kept for as long as the weights that they came from.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spotweld.frontend.rewrites import nodes
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.nodes import example
from spotweld.frontend.torch_private import graphs
from spotweld.runtime import weight_writes
from spotweld.runtime.weight_writes import WeightWatch

_MOST_GROWTH = 1.5  # of the weights' bytes: dequantised or broadcast ones are slower to read
_SMALL = 1 << 20  # bytes
_FREED = (
    'this weight\'s memory was freed by spotweld, because rewrite.freeze is "discard"; build the'
    " model again to run the model in any other way"
)


@dataclass
class _Prepared:
    watch: WeightWatch
    results: Sequence[torch.Tensor] | None = None


@dataclass(frozen=True)
class Preparation:
    """`module` maps the inputs at `positions` to the extra inputs of the graph."""

    module: fx.GraphModule
    positions: list[int]
    layouts: list[Any]  # the strides of each result, or None for a library's own layout
    unread: list[int]  # the positions of weights that may be freed afterwards

    def around(self, run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        known: dict[tuple[int, ...], _Prepared] = {}
        pick = operator.itemgetter(*self.positions, self.positions[0])

        def frozen(args: list[Any]) -> Any:
            key = tuple(map(id, weights := pick(args)))
            if key not in known:
                known[key] = _Prepared(WeightWatch(args, self.positions))
                for weight in weights:
                    weakref.finalize(weight, known.pop, key, None).atexit = False
            prepared = known[key]
            if not prepared.watch.is_untouched(args) or (results := prepared.results) is None:
                results = self._refreshed(prepared, args)
            args += results
            return run(args)

        return frozen

    def _refreshed(self, prepared: _Prepared, args: list[Any]) -> Sequence[torch.Tensor]:
        with weight_writes.lock:
            # Other threads must wait for the new results, and a failure must not leave old ones.
            results, prepared.results = prepared.results, None
            if prepared.watch.has_changed(args) or results is None:
                results = self._prepare([args[at] for at in self.positions])
                if freed := self._free(args):
                    prepared.watch.after_freeing(args, freed)
            prepared.results = results
            return results

    def _prepare(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.inference_mode(False), torch.no_grad(), weight_writes.only_reading(weights):
            made = fx.Interpreter(self.module).run(*weights)
            return [
                x if strides is None else _as_weight(x, strides)
                for x, strides in zip(made, self.layouts, strict=True)
            ]

    def _free(self, args: list[Any]) -> list[int]:
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.layout is torch.strided]
        freed = []
        for at in self.unread:
            storage = args[at].untyped_storage()
            is_alone = sum(x.untyped_storage() is storage for x in tensors) == 1
            if is_alone and storage.nbytes() == args[at].nbytes and storage.resizable():
                graphs.free_storage(storage, _FREED)
                freed.append(at)
        return freed


def _as_weight(x: torch.Tensor, strides: Any) -> torch.Tensor:
    """A parameter, so that CUDA graphs read it where it is."""
    return torch.nn.Parameter(x.new_empty_strided(x.shape, strides).copy_(x), requires_grad=False)


def freeze(edit: Editor) -> Preparation | None:
    inputs = edit.graph.find_nodes(op="placeholder")
    cut = _cut(edit)
    steps = _steps(cut)
    used = [x for x in inputs if x in steps]
    if not used:
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in (*used, *sorted(steps - set(used))):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output([copies[node] for node in cut])
    module = fx.GraphModule(edit.module, graph)
    layouts = [example(x).stride() if nodes.is_tensor(x) else None for x in cut]
    last = inputs[-1]
    for node in cut:
        edit.note("frozen", node)
        with edit.graph.inserting_after(last):
            last = edit.graph.placeholder(f"frozen_{node.name}")
        last.meta = {"val": example(node), "is_prepared": True}
        if nodes.is_tensor(node):
            edit.replace(node, last, shared=True)
        else:
            node.replace_all_uses_with(last)
            edit.erase(node)
    # On the CPU, torch would crash on a freed weight instead of raising an error.
    frees = edit.options.rewrite.freeze == "discard"
    unread = [inputs.index(x) for x in used if frees and not x.users and example(x).is_cuda]
    return Preparation(module, [inputs.index(x) for x in used], layouts, unread)


def _steps(results: list[fx.Node]) -> set[fx.Node]:
    found, pending = set(results), list(results)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found


def _cut(edit: Editor) -> list[fx.Node]:
    """The last frozen values, or earlier ones where those are not worth their memory."""
    live = [node for node in edit.graph.nodes if not edit.is_frozen(node)]
    pending = [x for node in live for x in node.all_input_nodes if edit.is_frozen(x)]
    seen: set[fx.Node] = set()
    cut = []
    while pending:
        if (node := pending.pop()) in seen or node.op != "call_function":
            continue
        seen.add(node)
        if is_worth_keeping(node):
            cut.append(node)
        else:
            pending += node.all_input_nodes
    return sorted(cut)


def is_worth_keeping(node: fx.Node) -> bool:
    if node.meta.get("is_packed"):
        return True
    if not nodes.is_tensor(node) or nodes.is_view(node):
        return False
    steps = _steps([node])
    tensors = [example(step) for step in steps if isinstance(example(step), torch.Tensor)]
    if not all(nodes.are_fixed((*x.shape, *x.stride())) for x in tensors):
        return False
    if any(isinstance(example(step), torch.SymInt) for step in steps):
        return False
    weights = sum(_bytes(step) for step in steps if step.op == "placeholder")
    return bool(weights) and _bytes(node) <= _MOST_GROWTH * weights + _SMALL


def _bytes(node: fx.Node) -> int:
    return example(node).numel() * example(node).element_size()
