"""What each value of an FX graph stands for in a Graph, and where it lies in memory."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.errors import FallbackError
from spotweld.frontend.lowering import Layout
from spotweld.frontend.lowering.context import Emitter
from spotweld.frontend.sizes import Sizes
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import (
    Binding,
    Call,
    CallKind,
    ControlFlow,
    External,
    Graph,
    Input,
    Node,
    Result,
    Store,
    Strided,
    Update,
    as_template,
    dense_strides,
    leaves,
)
from spotweld.ir.index import Expr
from spotweld.ops.operands import order_of
from spotweld.options import Options
from spotweld.torch_shim.dtypes import dtype_of, is_plain

aten = torch.ops.aten


def example_of(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, fx.Node) else value


class Values(Emitter):
    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        super().__init__()
        self.module, self.options = module, options
        self.sizes = Sizes(self._evaluate_size)
        self.values: dict[fx.Node, Any] = {}
        # What exists at run time without our kernels: inputs, and the results of calls.
        self.externals: dict[fx.Node, Any] = {}
        self.stores: dict[fx.Node, Node] = {}
        self.data_dependent: set[fx.Node] = set()
        updates = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        self.overwritten = {update.args[0] for update in updates}
        self.updates: dict[fx.Node, Node] = {}
        self.latest_control_flow: Any = None

    def translate(self, nodes: list[fx.Node]) -> None:
        """Gives these nodes their values. The placeholders have theirs already."""
        raise NotImplementedError

    def allow_fallback(self, op: Any, reason: str = "") -> None:
        if not self.options.compile.fallback:
            where = self.builder.origin.line or "an unknown line"
            raise FallbackError(
                f"{op}, from {where}, would run through ATen"
                f"{f' ({reason})' if reason else ''}, and compile.fallback is False"
            )

    # Values that come from outside

    def receive(self) -> list[fx.Node]:
        """Makes an Input of each placeholder, and returns those."""
        placeholders = self.module.graph.find_nodes(op="placeholder")
        # Integers first: they name the symbols that sizes such as 2*s0 + 1 are made of.
        order = sorted(placeholders, key=lambda n: isinstance(example_of(n), torch.Tensor))
        bindings = {node: self.sizes.bind(example_of(node)) for node in order}
        for position, node in enumerate(placeholders):
            self.externals[node] = self.external(
                Input, example_of(node), position=position, bindings=bindings[node],
                is_donated=torch_shim.is_donated(node),
            )  # fmt: skip
            self.values[node] = self.as_value(self.externals[node], example_of(node))
        return placeholders

    def external(self, kind: type[External], example: Any, **fields: Any) -> Node:
        if isinstance(example, torch.Tensor) and is_plain(example):
            layout = self.layout(example)
            fields |= {"shape": layout.shape, "dtype": layout.dtype, "device": layout.device}
            fields["strides"] = tuple(map(self.sizes, example.stride()))
        return self.builder.add(kind(**fields, origin=self.builder.origin))

    def as_value(self, external: Any, example: Any) -> Any:
        """Integers are sizes; everything else stands for itself."""
        if isinstance(example, torch.SymInt):
            return self.sizes(example)
        return example if isinstance(example, int | float) else external

    def layout(self, example: torch.Tensor) -> Layout:
        shape = tuple(map(self.sizes, example.shape))
        return Layout(shape, dtype_of(example.dtype), str(example.device))

    def prepare_sizes(self, example: Any) -> None:
        """A size that the host computes must be ready when a call's results are checked."""
        for result in leaves(example):
            if isinstance(result, torch.Tensor) and is_plain(result):
                self.sizes.prepare((*result.shape, *result.stride()))

    def results(self, call: Call, example: Any, path: tuple[int, ...] = ()) -> Any:
        if isinstance(example, list | tuple):
            return [self.results(call, item, (*path, i)) for i, item in enumerate(example)]
        bindings = self.sizes.bind(example)
        return self.external(Result, example, inputs=(call,), path=path, bindings=bindings)

    def _evaluate_size(self, function: Callable[..., int], args: list[Expr], to: Binding) -> None:
        call = self.call(function, CallKind.HOST, tuple(args))
        self.builder.add(Result(inputs=(call,), bindings=(to,)))

    def control_flow(
        self, kind: type[ControlFlow], target: Any, bodies: list[Graph], args: Any, example: Any
    ) -> Call:
        self.prepare_sizes(example)
        args, _, inputs = as_template(args, {})
        call = kind(
            target=target, kind=CallKind.CONTROL_FLOW, args=args, inputs=inputs,
            bodies=tuple(bodies), ordered=True, origin=self.builder.origin,
        )  # fmt: skip
        self.latest_control_flow = self.builder.add(call)
        return call

    # Memory

    def update(self, target: Any, value: Node) -> Update:
        strides = dense_strides(target.shape, order_of(target.strides))
        ready = self.builder.derive(Store, value, inputs=(value,), strides=strides, fresh=False)
        return self.builder.derive(Update, target, inputs=(target, ready))

    def output(self, value: Any, viewed: fx.Node | None = None, new: Any = None) -> Any:
        """`viewed` is the input, if any, that `new` overwrites and of which this is a view."""
        if viewed is not None and (example := self._same_view_of(viewed, new, value)) is not None:
            # AOTAutograd rebuilds it from the input, with our result's strides and offset.
            return self.view(self.updates.get(viewed, self.externals[viewed]), viewed, example)
        if isinstance(example_of(value), torch.Tensor) and self.base_of(value) in self.overwritten:
            # The partitioner saves an input for backward even if forward then overwrites it.
            return self.from_a_copy(value)
        return self.operand(value, fresh=True)

    def from_a_copy(self, node: fx.Node) -> Node:
        """An input, or a view of one, in memory that the update of the input does not touch."""
        base = self.base_of(node)
        original = self.externals[base]
        if not is_plain(example_of(base)):
            # Unlike `clone`, this keeps the strides and the offset.
            call = self.call(aten.copy.default, CallKind.HOST, (original, original), ordered=True)
            return self.results(call, example_of(base))
        layout = {"strides": original.strides, "fresh": True}
        copy = self.builder.derive(Store, original, inputs=(original,), **layout)
        return self.view(copy, base, example_of(node))

    def _same_view_of(self, other: fx.Node, new: Any, node: fx.Node) -> torch.Tensor | None:
        """The fake tensor that `node` would be, if its views of `new` had been of `other`."""
        chain, base = [], self.base_of(node)
        while node is not base and node is not new:  # which may itself be a view
            chain.append(node)
            node = node.args[0]
        example = example_of(other)
        if not (is_plain(example) and is_plain(example_of(node))):
            return None
        # The new value has the input's sizes, though reshapes may have spelled them otherwise.
        if node is not new and self.layout(example) != self.layout(example_of(node)):
            return None
        for view in reversed(chain):
            args, kwargs = fx.node.map_arg((view.args[1:], view.kwargs), example_of)
            try:
                example = torch_shim.fake_result(view.target, (example, *args), kwargs)
            except (RuntimeError, ValueError):
                return None  # the new value's strides allowed a `view` that the input's do not
        return example

    def operand(self, value: Any, fresh: bool) -> Any:
        """What a call or the caller gets for an FX value: tensors are laid out as in eager."""
        if not isinstance(value, fx.Node):
            return value
        if value in self.data_dependent:
            return self.externals[value]
        if not isinstance(example_of(value), torch.Tensor):
            return self.values[value]
        if self.base_of(value) is value:
            return self._memory(value, fresh)
        return self.view_in_memory(value, fresh)

    def base_of(self, node: fx.Node) -> fx.Node:
        """The tensor that this one is a view of, or itself."""
        while node not in self.externals:
            producer = node.args[0] if node.target is operator.getitem else node
            is_view = getattr(producer.target, "is_view", False)
            if not (is_view or producer.target is aten._unsafe_view.default):
                break
            if example_of(producer.args[0]).dtype != example_of(node).dtype:
                break
            node = producer.args[0]
        return node

    def _memory(self, base: fx.Node, fresh: bool) -> Node:
        if base in self.externals:
            return self.externals[base]
        if base not in self.stores:
            value, strides = self.values[base], tuple(map(self.sizes, example_of(base).stride()))
            store = self.builder.derive(Store, value, inputs=(value,), strides=strides, fresh=fresh)
            if not fresh:
                return store
            self.stores[base] = store
        return self.stores[base]

    # What lowerings may ask for

    def view_in_memory(self, node: fx.Node, fresh: bool = False) -> Node:
        """A view, by its strides, of the memory of the tensor that it is a view of."""
        base = self.base_of(node)
        return self.view(self._memory(base, fresh), base, example_of(node))

    def view(self, memory: Node, base: fx.Node, example: torch.Tensor) -> Node:
        return self.builder.derive(
            Strided,
            memory,
            shape=self.layout(example).shape,
            inputs=(memory,),
            strides=tuple(map(self.sizes, example.stride())),
            offset=self.sizes(example.storage_offset() - example_of(base).storage_offset()),
        )


class Body:
    """A sub-graph of control flow, translated up to its results."""

    def __init__(self, outer: Values, attribute: fx.Node) -> None:
        module = outer.values[attribute]
        self.values = type(outer)(module, outer.options)
        self.placeholders = self.values.receive()
        self.values.translate(list(module.graph.nodes))
        self.results = list(leaves(module.graph.output_node().args))

    def inline(self, module: fx.GraphModule, arguments: list[fx.Node]) -> list[Any]:
        """The results of another graph, for some of this one's values."""
        own = self.values
        other = type(own)(module, own.options)
        other.builder, other.sizes, other.draws = own.builder, own.sizes, own.draws
        for placeholder, x in zip(
            module.graph.find_nodes(op="placeholder"), arguments, strict=True
        ):
            other.values[placeholder] = own.values[x]
            if getattr(own.values[x], "dtype", None) is DType.OPAQUE:
                other.externals[placeholder] = own.externals[x]
        other.translate(list(module.graph.nodes))
        return [other.operand(x, fresh=True) for x in leaves(module.graph.output_node().args)]

    def finish(self, outputs: list[Any], more_inputs: int = 0) -> Graph:
        return self.values.builder.finish(outputs, len(self.placeholders) + more_inputs)
