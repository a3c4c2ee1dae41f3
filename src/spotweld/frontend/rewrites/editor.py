"""Edits an ATen graph, and keeps its fake tensors true."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend import nodes, operators
from spotweld.frontend.lowering.context import Context, lowers
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.size_nodes import size_node
from spotweld.frontend.translate import origin_of
from spotweld.ir.graph import Node, Origin
from spotweld.options import Options
from spotweld.torch_shim import graphs

# The user's line, and what the partitioner goes by.
_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id")


@lowers(operators.laid_out)
def _lower_laid_out(c: Context, x: Node, strides: Any) -> Node:
    return x


def _layout_of(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device


class Editor:
    """One graph under edit."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.module, self.graph, self.options = module, module.graph, options
        self.faking = graphs.faking(self.graph)
        self.applied: list[Origin] = []
        self._anchor: fx.Node | None = None
        self._results: dict[Any, Any] = {}
        writes = (node for node in self.graph.nodes if torch_shim.writes_arguments(node.target))
        self.overwritten = {
            nodes.base_of(written)
            for node in writes
            for written in node.all_input_nodes[: 1 if node.target is aten.copy_.default else None]
        }

    def each(self, *targets: Any) -> Iterator[fx.Node]:
        """The calls of these operators, or of any, that are still in the graph."""
        for node in list(self.graph.nodes):
            matches = node.op == "call_function" and (not targets or node.target in targets)
            if matches and not graphs.is_erased(node):
                yield node

    def note(self, rewrite: str, node: fx.Node) -> None:
        self.applied.append(Origin(rewrite, origin_of(node).line))

    # Adding nodes

    @contextmanager
    def before(self, anchor: fx.Node, like: fx.Node | None = None) -> Iterator[None]:
        """New nodes go before `anchor`, and count as coming from the same line as it or `like`."""
        outer, self._anchor = self._anchor, like or anchor
        try:
            with self.graph.inserting_before(anchor):
                yield
        finally:
            self._anchor = outer

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), example)
        return self.call_giving(self._faked(op, *fake_args, **fake_kwargs), op, *args, **kwargs)

    def _faked(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A fake call takes a millisecond, and the layers of a model repeat theirs."""
        key = function, repr(fx.node.map_aggregate((args, kwargs), _layout_of))
        if key not in self._results:
            with self.faking():
                self._results[key] = function(*args, **kwargs)
        return self._results[key]

    def call_giving(self, result: Any, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A call whose fake result is known."""
        assert self._anchor is not None
        args = fx.node.map_aggregate(args, self._as_argument)
        node = self.graph.call_function(op, args, kwargs)
        node.meta = {key: self._anchor.meta[key] for key in _INHERITED if key in self._anchor.meta}
        node.meta["val"] = result
        return node

    def _as_argument(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return size_node(value, self.graph, self.call_giving)
        return value

    def fake(self, like: torch.Tensor, strides: Sequence[Any]) -> torch.Tensor:
        return self._faked(torch.Tensor.new_empty_strided, like, like.shape, strides)

    def restride(self, node: fx.Node, strides: Sequence[Any]) -> None:
        """Declares that a value has these strides. Views of it are the caller's to mend."""
        node.meta["val"] = self.fake(example(node), strides)
        if node.target is operator.getitem:  # a call's results are planned from its own fakes
            call, position = node.args
            results = list(example(call))
            results[position] = example(node)
            call.meta["val"] = tuple(results)

    def copy(self, node: fx.Node, strides: Sequence[Any]) -> fx.Node:
        """The same values with these strides. Kernels read through it, so it is mostly free."""
        result = self.fake(example(node), strides)
        return self.call_giving(result, operators.laid_out, node, list(strides))

    def laid_out(self, node: fx.Node, strides: Sequence[Any]) -> fx.Node:
        """The same values with these strides, for reading only."""
        source = node
        while not nodes.has_strides(example(source), strides):
            is_copy = source.target in nodes.COPIES
            if not is_copy or nodes.base_of(source.args[0]) in self.overwritten:
                return self.copy(source, strides)
            source = source.args[0]
        return source

    def reshaped(self, node: fx.Node, shape: Sequence[Any]) -> fx.Node:
        if nodes.equal(example(node).shape, shape):
            return node
        node = self.laid_out(node, nodes.dense_strides(example(node).shape))
        # `view` itself would guard on sizes that are equal but spelled apart.
        result = self._faked(torch.as_strided, example(node), shape, nodes.dense_strides(shape))
        return self.call_giving(result, aten.view.default, node, list(shape))

    def viewed_alike(self, view: fx.Node, end: fx.Node) -> fx.Node | None:
        """The views that lead from `end` to `view` made anew, without the copies between them."""
        steps, result = [], end
        while view is not end:
            steps.append(view)
            view = view.args[0]
        for step in reversed(steps):
            try:
                if step.target not in nodes.COPIES:
                    result = self.call(step.target, result, *step.args[1:], **step.kwargs)
            except (RuntimeError, ValueError):  # a `view` that these strides do not allow
                self.erase(result)
                return None
        return result

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if example(node).dtype == dtype:
            return node
        return self.call(aten._to_copy.default, node, dtype=dtype)

    # Replacing nodes

    def replace(self, old: fx.Node, new: fx.Node, shared: bool = False) -> None:
        """Gives the users of `old` the values of `new`, in the layout that they had.

        `shared` says that `new` is in memory that others read, which therefore must not escape.
        """
        was, now = example(old), example(new)
        assert nodes.are_alike(was, now), f"{new.format_node()} cannot stand for {old}"
        if not nodes.can_stand_in(now, was, old.users) or (shared and nodes.escapes(old)):
            with self.before(old):
                new = self.copy(new, was.stride())
        users = old.replace_all_uses_with(new)
        if not nodes.equal([was.storage_offset()], [example(new).storage_offset()]):
            self._shift_views(users, example(new).storage_offset() - was.storage_offset())
        self.erase(old)

    def _shift_views(self, users: Sequence[fx.Node], distance: Any) -> None:
        def shifted(x: torch.Tensor) -> torch.Tensor:
            offset = x.storage_offset() + distance
            reach = sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
            with self.faking():
                return x.new_empty(offset + 1 + reach).as_strided(x.shape, x.stride(), offset)

        for view in filter(nodes.is_view, users):
            view.meta["val"] = fx.node.map_aggregate(example(view), shifted)
            self._shift_views(list(view.users), distance)

    def erase(self, node: fx.Node) -> None:
        """Removes an unused node, and the pure ones that only it used."""
        pending = [node]
        while pending:
            top = pending.pop()
            if not top.users and not graphs.is_erased(top) and (top is node or nodes.is_pure(top)):
                pending += top.all_input_nodes
                self.graph.erase_node(top)
