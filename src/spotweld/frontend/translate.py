"""Turns an FX graph of ATen operations into a Graph."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.errors import FallbackError
from spotweld.frontend import attention, checks, collectives, dictionaries, eager_rng, rng_replay
from spotweld.frontend.lowering import LOWERINGS, Context, Layout, Transfer, Unsupported
from spotweld.frontend.lowering.context import SEED_RANGE, Emitter
from spotweld.frontend.redraws import is_control_flow
from spotweld.frontend.sizes import Sizes
from spotweld.ir.graph import (
    Binding,
    Call,
    CallKind,
    ControlFlow,
    External,
    Graph,
    Input,
    Node,
    Origin,
    Result,
    Store,
    Strided,
    Update,
    as_template,
    dense_strides,
    leaves,
    reachable,
    slowest_first,
)
from spotweld.ir.index import Expr
from spotweld.ops import FROM_ATEN, library, operands
from spotweld.ops.context import AtenCall
from spotweld.ops.control_flow import FROM_TORCH
from spotweld.options import Options
from spotweld.torch_shim.dtypes import dtype_of, is_plain

aten = torch.ops.aten
_NOT_THE_USERS = torch.__path__[0], "<eval_with_key>"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
GENERATED = "spotweld_is_generated"  # in the `meta` of a GEMM that tuning gives to our kernels


def translate(module: fx.GraphModule, options: Options) -> Graph:
    return Translator(module, options).run()


def _example(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, fx.Node) else value


def origin_of(node: fx.Node) -> Origin:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    outside_torch = [frame for frame in frames if not frame[0].startswith(_NOT_THE_USERS)]
    line = ":".join((outside_torch or frames)[-1]) if frames else ""
    wrapped = rng_replay.unwrap(node)
    op = node.meta.get("original_aten") or (wrapped.op if wrapped else node.target)
    name = torch_shim.family(op)
    return Origin(str(name) if name is not op else getattr(op, "__name__", str(op)), line)


def _constant(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class Translator(Emitter):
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

    def run(self, is_body: bool = False) -> Graph:
        nodes = list(self.module.graph.nodes)
        placeholders = self._translate(nodes)
        viewed = {} if is_body else torch_shim.views_of_mutated_inputs(self.module.graph)
        results = enumerate(leaves(nodes[-1].args) if is_body else nodes[-1].args[0])
        outputs = [self._output(out, *viewed.get(at, ())) for at, out in results]
        names = {node.name: value for node, value in self.values.items() if isinstance(value, Node)}
        return replace(self.builder.finish(outputs, len(placeholders)), names=names)

    def _translate(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """Returns the placeholders."""
        placeholders = self.module.graph.find_nodes(op="placeholder")
        self._receive(placeholders)
        for node in nodes:
            self.builder.origin = origin_of(node)
            if node.op == "get_attr":
                self.values[node] = self._attribute(node)
            elif node.op == "call_function":
                self.values[node] = self._operation(node)
        self.builder.origin = Origin()
        return placeholders

    def _function(self, module: fx.GraphModule, wanted: Any) -> tuple[list[Any], Any]:
        """The inputs of a score function, and the values of some of its nodes, in our sizes."""
        inner = Translator(module, self.options)
        inner.sizes = self.sizes
        roots = (x for x in leaves(wanted) if isinstance(x, fx.Node))
        needed = reachable(roots, lambda node: node.all_input_nodes)
        placeholders = inner._translate([node for node in module.graph.nodes if node in needed])
        inputs = [inner.externals[node] for node in placeholders]
        return inputs, fx.node.map_arg(wanted, inner.values.__getitem__)

    # Values that come from outside

    def _receive(self, placeholders: list[fx.Node]) -> None:
        # Integers first: they name the symbols that sizes such as 2*s0 + 1 are made of.
        order = sorted(placeholders, key=lambda n: isinstance(_example(n), torch.Tensor))
        bindings = {node: self.sizes.bind(_example(node)) for node in order}
        for position, node in enumerate(placeholders):
            self.externals[node] = self._external(
                Input, _example(node), position=position, bindings=bindings[node]
            )
            self.values[node] = self._as_value(self.externals[node], _example(node))

    def _external(self, kind: type[External], example: Any, **fields: Any) -> Node:
        if isinstance(example, torch.Tensor) and is_plain(example):
            layout = self._layout(example)
            fields |= {"shape": layout.shape, "dtype": layout.dtype, "device": layout.device}
            fields["strides"] = tuple(map(self.sizes, example.stride()))
        return self.builder.add(kind(**fields, origin=self.builder.origin))

    def _as_value(self, external: Any, example: Any) -> Any:
        """Integers are sizes; everything else stands for itself."""
        if isinstance(example, torch.SymInt):
            return self.sizes(example)
        return example if isinstance(example, int | float) else external

    def _layout(self, example: torch.Tensor) -> Layout:
        shape = tuple(map(self.sizes, example.shape))
        return Layout(shape, dtype_of(example.dtype), str(example.device))

    def _attribute(self, node: fx.Node) -> Any:
        value = operator.attrgetter(node.target)(self.module)
        if not isinstance(value, torch.Tensor):
            return value
        node.meta.setdefault("val", value)
        if value.numel() == 1 and is_plain(value):
            layout = self._layout(value)
            return self.builder.constant(value.item(), layout.dtype, layout.device, layout.shape)
        call = self.call(_constant, CallKind.HOST, (value,))
        self.externals[node] = self._results(call, value)
        return self.externals[node]

    # Operations

    def _operation(self, node: fx.Node) -> Any:
        example = _example(node)
        if node.target is operator.getitem:
            source, key = node.args
            if source in self.externals:
                self.externals[node] = self.externals[source][key]
                if isinstance(example, _SYMBOLIC):
                    self.data_dependent.add(node)
                return self._as_value(self.externals[node], example)
            return self.values[source][key]
        if node.target is aten.copy_.default and self._is_plain_update(node):
            return self._update(node)
        if collectives.communicates(node.target):
            return self._communication(node)
        if is_control_flow(node) and node.target.__name__ in FROM_TORCH and not node.kwargs:
            return self._control_flow(node, *FROM_TORCH[node.target.__name__])
        if build := attention.builder_for(node):
            return self._attention(node, build)
        if wrapped := rng_replay.unwrap(node):
            return self._replay(node, wrapped)
        if isinstance(example, (*_SYMBOLIC, int, float)):
            return self._scalar(node, example)
        if eager_rng.draws(node.target, self.options):
            return self._call_node(node, CallKind.LIBRARY)
        if node.target in FROM_ATEN and (structured := self._structured(node)):
            return structured
        lowering = LOWERINGS.get(node.target)
        reason = ""
        if lowering is not None:
            try:
                return self._lower(node, lowering, node.args, node.kwargs, example)
            except Transfer:
                return self._call_node(node, CallKind.HOST)
            except Unsupported as refusal:
                reason = str(refusal)
        return self._call_node(node, library.classify(node.target), reason)

    def _structured(self, node: fx.Node) -> Any:
        """A structured op stands for the first result. None if it cannot, or others are read."""
        example = _example(node)
        first, *others = leaves(example)
        tensors = (x for x in map(_example, node.all_input_nodes) if isinstance(x, torch.Tensor))
        is_more_read = others and any(
            user.target is not operator.getitem or (user.args[1] and user.users)
            for user in node.users
        )
        if is_more_read or not all(map(is_plain, (first, *tensors))):
            return None

        layout, strides = self._layout(first), tuple(map(self.sizes, first.stride()))
        like = AtenCall(node.target, layout.shape, layout.dtype, strides, GENERATED in node.meta)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._placed)
        made = FROM_ATEN[node.target](self.builder, like, *args, **kwargs)
        return [made, *[None] * len(others)] if made and others else made

    def _placed(self, source: fx.Node) -> Any:
        value = self.values[source]
        if not isinstance(_example(source), torch.Tensor):
            return value
        return operands.placed(self.builder, value, self._operand(source, fresh=False))

    def _attention(self, node: fx.Node, build: Callable[..., Any]) -> Any:
        results = [x for x in leaves(_example(node)) if isinstance(x, torch.Tensor)]
        tensors = (x for x in map(_example, node.all_input_nodes) if isinstance(x, torch.Tensor))
        try:
            if not all(map(is_plain, tensors)):
                raise Unsupported("it reads a tensor of a type or a layout that we do not generate")
            layouts = [tuple(map(self.sizes, x.stride())) for x in results]
            site = attention.Site(
                self.builder, layouts, self._function, attention.block_size_of(node)
            )
            return build(site, *fx.node.map_arg(node.args, self._placed))
        except Unsupported as refusal:
            made = self._call_node(node, CallKind.FALLBACK, str(refusal))
            if all(x.numel() for x in results[:1]):
                warnings.warn(
                    f"spotweld: the attention at {origin_of(node).line or 'an unknown line'} runs"
                    f" op by op and stores all of its scores, since {refusal}",
                    stacklevel=1,
                )
            return made

    def _scalar(self, node: fx.Node, example: Any) -> Any:
        # torch may have rewritten a data-dependent size by what an assert claims of it, so the
        # asserts get the real number.
        sources = node.all_input_nodes
        depends_on_data = any(source in self.data_dependent for source in sources)
        depends_on_data |= node.target is aten._local_scalar_dense.default
        if not depends_on_data:
            if isinstance(example, int | float):
                return example
            if isinstance(example, torch.SymInt) and self.sizes.knows(example):
                return self.sizes(example)
        self.data_dependent.add(node)
        takes_tensors = any(isinstance(_example(source), torch.Tensor) for source in sources)
        kind = library.classify(node.target) if takes_tensors else CallKind.HOST
        return self._as_value(self._call_node(node, kind), example)

    def _lower(
        self, node: fx.Node, lowering: Callable[..., Any], args: Any, kwargs: Any, example: Any
    ) -> Any:
        results = [t for t in leaves(example) if isinstance(t, torch.Tensor)]
        operands = [t for source in node.all_input_nodes for t in leaves(_example(source))]
        for tensor in results + operands:
            if isinstance(tensor, torch.Tensor) and not is_plain(tensor):
                raise Unsupported(f"a {tensor.dtype} {tensor.layout} tensor on {tensor.device}")
        if torch_shim.makes_sizes(node):
            raise Unsupported("its size depends on data")
        if checks.is_refused(node.target, *fx.node.map_arg((args, kwargs), _example)):
            raise Unsupported("arguments that eager refuses")
        args, kwargs = fx.node.map_arg((args, kwargs), self.values.__getitem__)
        context = Context(self, node, [self._layout(result) for result in results])
        return context.conformed(lowering(context, *args, **kwargs))

    def _replay(self, node: fx.Node, wrapped: rng_replay.Replay) -> Any:
        """Generate the operation as usual, and let the wrapper replay just the draw of its seed."""
        example = wrapped.example()
        node.meta["val"] = (None, example) if wrapped.saves_state else example
        if eager_rng.draws(wrapped.op, self.options):
            return self._call_node(node, CallKind.LIBRARY)
        if wrapped.op not in LOWERINGS:
            return self._call_node(node, library.classify(wrapped.op))
        device = next(leaves(example)).device
        state, kwargs = fx.node.map_arg(
            (wrapped.state_args, wrapped.state_kwargs), lambda n: self._operand(n, fresh=False)
        )
        args: Any = (*state, aten.randint.low, *SEED_RANGE, [])
        kwargs = {**kwargs, "dtype": torch.int64, "device": device}
        call = self.call(node.target, CallKind.HOST, args, kwargs, ordered=True)
        seed = self._seed(call, str(device), (1,) if wrapped.saves_state else ())
        others, self.draws = self.draws, {str(device): (seed, 0)}
        try:
            value = self._lower(node, LOWERINGS[wrapped.op], wrapped.args, wrapped.kwargs, example)
        except Unsupported as refusal:
            return self._call_node(node, CallKind.FALLBACK, str(refusal))
        finally:
            self.draws = others
        if not wrapped.saves_state:
            return value
        saved = self._results(call, None, (0,))
        self.externals |= {user: saved for user in node.users if user.args[1] == 0}
        return [saved, value]

    def _is_plain_update(self, node: fx.Node) -> bool:
        target, source = map(_example, node.args[:2])
        return (
            node.args[0].op == "placeholder"
            and is_plain(target)
            and is_plain(source)
            and target.device == source.device
        )

    def _update(self, node: fx.Node) -> Node:
        target, value = (self.values[arg] for arg in node.args[:2])
        value = self.builder.broadcast(self.builder.cast(value, target.dtype), target.shape)
        strides = dense_strides(target.shape, slowest_first([s.hint for s in target.strides]))
        ready = self.builder.derive(Store, value, inputs=(value,), strides=strides, fresh=False)
        self.updates[node.args[0]] = self.builder.derive(Update, target, inputs=(target, ready))
        self.externals[node] = target
        return value

    # Calls

    def _call_node(self, node: fx.Node, kind: CallKind, reason: str = "") -> Any:
        op = wrapped.op if (wrapped := rng_replay.unwrap(node)) else node.target
        if kind is CallKind.FALLBACK and not self.options.compile.fallback:
            where = self.builder.origin.line or "an unknown line"
            raise FallbackError(
                f"{op}, from {where}, would run through ATen"
                f"{f' ({reason})' if reason else ''}, and compile.fallback is False"
            )
        if kind is not CallKind.HOST:
            self.builder.origin = Origin(str(op), self.builder.origin.line)
        # A fallback may return a view of its argument, which must then belong to nobody else.
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda n: self._operand(n, fresh=kind is CallKind.FALLBACK)
        )
        if getattr(op, "is_view", False) and self._base_of(node.args[0]) in self.overwritten:
            # Later passes would not know that the result reads the input's memory.
            args = (self._from_a_copy(node.args[0]), *args[1:])
        target, example, keys = node.target, _example(node), None
        if isinstance(example, dict):
            keys, example = list(example), list(example.values())
        if keys is not None or dictionaries.holds_dicts((args, list(kwargs.values()))):
            target, args = dictionaries.ThroughLists(target, keys), dictionaries.as_lists(args)
            kwargs = {name: dictionaries.as_lists(value) for name, value in kwargs.items()}
        ordered = library.is_ordered(node.target) and not isinstance(example, _SYMBOLIC)
        # What ATen overwrites, it must have read first.
        ordered |= any(
            source in self.overwritten and not is_plain(_example(source))
            for source in node.all_input_nodes
        )
        self._prepare_sizes(example)
        results = self._results(self.call(target, kind, args, dict(kwargs), ordered), example)
        self.externals[node] = results if keys is None else dict(zip(keys, results, strict=True))
        return self.externals[node]

    def _communication(self, node: fx.Node) -> Any:
        target, is_wait = node.target, collectives.is_wait(node.target)
        if is_wait and collectives.is_collective_result(node.args[0]):
            self.externals[node] = self.externals[node.args[0]]
            return self.externals[node]
        # A wait returns its argument, which must then belong to nobody else.
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda n: self._operand(n, fresh=is_wait)
        )
        self._prepare_sizes(_example(node))
        if collectives.pattern_of(target):
            group = kwargs.get("group_name", args[-1])
            call = collectives.start_and_wait(self.builder, target, args, dict(kwargs), group)
        else:
            if is_wait and self._base_of(node.args[0]) in self.overwritten:
                target = collectives.finish_into_a_copy
            call = self.call(target, CallKind.HOST, args, dict(kwargs), ordered=True)
        self.externals[node] = self._results(call, _example(node))
        return self.externals[node]

    def _control_flow(self, node: fx.Node, kind: type[ControlFlow], target: Any) -> Any:
        modules = [x for x in node.args if isinstance(x, fx.Node) and x.op == "get_attr"]
        modules = [x for x in modules if isinstance(self.values[x], fx.GraphModule)]
        bodies = tuple(Translator(self.values[x], self.options).run(is_body=True) for x in modules)
        # A body may return its argument, which must then belong to nobody else.
        others = tuple(x for x in node.args if x not in modules)
        operands = fx.node.map_arg(others, lambda x: self._operand(x, fresh=True))
        args, _, inputs = as_template(operands, {})
        self._prepare_sizes(_example(node))
        call = kind(
            target=target, kind=CallKind.CONTROL_FLOW, args=args, inputs=inputs, bodies=bodies,
            ordered=True, origin=self.builder.origin,
        )  # fmt: skip
        self.externals[node] = self._results(self.builder.add(call), _example(node))
        return self.externals[node]

    def _prepare_sizes(self, example: Any) -> None:
        """A size that the host computes must be ready when a call's results are checked."""
        for result in leaves(example):
            if isinstance(result, torch.Tensor) and is_plain(result):
                self.sizes.prepare((*result.shape, *result.stride()))

    def _results(self, call: Call, example: Any, path: tuple[int, ...] = ()) -> Any:
        if isinstance(example, list | tuple):
            return [self._results(call, item, (*path, i)) for i, item in enumerate(example)]
        bindings = self.sizes.bind(example)
        return self._external(Result, example, inputs=(call,), path=path, bindings=bindings)

    def _evaluate_size(self, function: Callable[..., int], args: list[Expr], to: Binding) -> None:
        call = self.call(function, CallKind.HOST, tuple(args))
        self.builder.add(Result(inputs=(call,), bindings=(to,)))

    # Memory

    def _output(self, value: Any, viewed: fx.Node | None = None, new: Any = None) -> Any:
        """`viewed` is the input, if any, that `new` overwrites and of which this is a view."""
        if viewed is not None and (example := self._same_view_of(viewed, new, value)) is not None:
            # AOTAutograd rebuilds it from the input, with our result's strides and offset.
            return self._view(self.updates.get(viewed, self.externals[viewed]), viewed, example)
        if isinstance(_example(value), torch.Tensor) and self._base_of(value) in self.overwritten:
            # The partitioner saves an input for backward even if forward then overwrites it.
            return self._from_a_copy(value)
        return self._operand(value, fresh=True)

    def _from_a_copy(self, node: fx.Node) -> Node:
        """An input, or a view of one, in memory that the update of the input does not touch."""
        base = self._base_of(node)
        original = self.externals[base]
        if not is_plain(_example(base)):
            # Unlike `clone`, this keeps the strides and the offset.
            call = self.call(aten.copy.default, CallKind.HOST, (original, original), ordered=True)
            return self._results(call, _example(base))
        layout = {"strides": original.strides, "fresh": True}
        copy = self.builder.derive(Store, original, inputs=(original,), **layout)
        return self._view(copy, base, _example(node))

    def _same_view_of(self, other: fx.Node, new: Any, node: fx.Node) -> torch.Tensor | None:
        """The fake tensor that `node` would be, if its views of `new` had been of `other`."""
        chain, base = [], self._base_of(node)
        while node is not base and node is not new:  # which may itself be a view
            chain.append(node)
            node = node.args[0]
        example = _example(other)
        if not (is_plain(example) and is_plain(_example(node))):
            return None
        # The new value has the input's sizes, though reshapes may have spelled them otherwise.
        if node is not new and self._layout(example) != self._layout(_example(node)):
            return None
        for view in reversed(chain):
            args, kwargs = fx.node.map_arg((view.args[1:], view.kwargs), _example)
            try:
                example = torch_shim.fake_result(view.target, (example, *args), kwargs)
            except (RuntimeError, ValueError):
                return None  # the new value's strides allowed a `view` that the input's do not
        return example

    def _operand(self, value: Any, fresh: bool) -> Any:
        """What a call or the caller gets for an FX value: tensors are laid out as in eager."""
        if not isinstance(value, fx.Node):
            return value
        if value in self.data_dependent:
            return self.externals[value]
        if not isinstance(_example(value), torch.Tensor):
            return self.values[value]
        if self._base_of(value) is value:
            return self._memory(value, fresh)
        return self.view_in_memory(value, fresh)

    def _base_of(self, node: fx.Node) -> fx.Node:
        """The tensor that this one is a view of, or itself."""
        while node not in self.externals:
            producer = node.args[0] if node.target is operator.getitem else node
            is_view = getattr(producer.target, "is_view", False)
            if not (is_view or producer.target is aten._unsafe_view.default):
                break
            if _example(producer.args[0]).dtype != _example(node).dtype:
                break
            node = producer.args[0]
        return node

    def _memory(self, base: fx.Node, fresh: bool) -> Node:
        if base in self.externals:
            return self.externals[base]
        if base not in self.stores:
            value, strides = self.values[base], tuple(map(self.sizes, _example(base).stride()))
            store = self.builder.derive(Store, value, inputs=(value,), strides=strides, fresh=fresh)
            if not fresh:
                return store
            self.stores[base] = store
        return self.stores[base]

    # What lowerings may ask for

    def view_in_memory(self, node: fx.Node, fresh: bool = False) -> Node:
        """A view, by its strides, of the memory of the tensor that it is a view of."""
        base = self._base_of(node)
        return self._view(self._memory(base, fresh), base, _example(node))

    def _view(self, memory: Node, base: fx.Node, example: torch.Tensor) -> Node:
        return self.builder.derive(
            Strided,
            memory,
            shape=self._layout(example).shape,
            inputs=(memory,),
            strides=tuple(map(self.sizes, example.stride())),
            offset=self.sizes(example.storage_offset() - _example(base).storage_offset()),
        )
