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
from spotweld.frontend import (
    attention,
    checks,
    collectives,
    control_flow,
    dictionaries,
    eager_rng,
    in_place,
    rng_replay,
)
from spotweld.frontend.lowering import LOWERINGS, Context, Transfer, Unsupported
from spotweld.frontend.lowering.context import SEED_RANGE, bind_length
from spotweld.frontend.values import Values, example_of
from spotweld.ir.graph import (
    CallKind,
    Graph,
    Node,
    Origin,
    leaves,
    reachable,
)
from spotweld.ops import FROM_ATEN, library, operands
from spotweld.ops.context import AtenCall
from spotweld.options import Options
from spotweld.torch_shim.dtypes import is_plain

aten = torch.ops.aten
_NOT_THE_USERS = torch.__path__[0], "<eval_with_key>"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BUILDERS = control_flow.BUILDERS | in_place.BUILDERS
GENERATED = "spotweld_is_generated"  # in the `meta` of a GEMM that tuning gives to our kernels


def translate(module: fx.GraphModule, options: Options) -> Graph:
    return Translator(module, options).run()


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


class Translator(Values):
    def run(self) -> Graph:
        nodes = list(self.module.graph.nodes)
        arity = len(self.receive())
        self.translate(nodes)
        viewed = torch_shim.views_of_mutated_inputs(self.module.graph)
        results = enumerate(nodes[-1].args[0])
        outputs = [self.output(out, *viewed.get(at, ())) for at, out in results]
        names = {node.name: value for node, value in self.values.items() if isinstance(value, Node)}
        return replace(self.builder.finish(outputs, arity), names=names)

    def translate(self, nodes: list[fx.Node]) -> None:
        for node in nodes:
            self.builder.origin = origin_of(node)
            if node.op == "get_attr":
                self.values[node] = self._attribute(node)
            elif node.op == "call_function":
                self.values[node] = self._operation(node)
        self.builder.origin = Origin()

    def _function(self, module: fx.GraphModule, wanted: Any) -> tuple[list[Any], Any]:
        """The inputs of a score function, and the values of some of its nodes, in our sizes."""
        inner = Translator(module, self.options)
        inner.sizes = self.sizes
        roots = (x for x in leaves(wanted) if isinstance(x, fx.Node))
        needed = reachable(roots, lambda node: node.all_input_nodes)
        inputs = [inner.externals[node] for node in inner.receive()]
        inner.translate([node for node in module.graph.nodes if node in needed])
        return inputs, fx.node.map_arg(wanted, inner.values.__getitem__)

    def _attribute(self, node: fx.Node) -> Any:
        value = operator.attrgetter(node.target)(self.module)
        if not isinstance(value, torch.Tensor):
            return value
        node.meta.setdefault("val", value)
        if value.numel() == 1 and is_plain(value):
            layout = self.layout(value)
            return self.builder.constant(value.item(), layout.dtype, layout.device, layout.shape)
        call = self.call(_constant, CallKind.HOST, (value,))
        self.externals[node] = self.results(call, value)
        return self.externals[node]

    # Operations

    def _operation(self, node: fx.Node) -> Any:
        example = example_of(node)
        if node.target is operator.getitem:
            source, key = node.args
            if source in self.externals:
                self.externals[node] = self.externals[source][key]
                if isinstance(example, _SYMBOLIC):
                    self.data_dependent.add(node)
                return self.as_value(self.externals[node], example)
            return self.values[source][key]
        if node.target is aten.copy_.default and self._is_plain_update(node):
            return self._update(node)
        if collectives.communicates(node.target):
            return self._communication(node)
        if (
            getattr(node.target, "namespace", "") == "higher_order"
            and node.target.__name__ in _BUILDERS
        ):
            return self._higher_order(node)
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

    def _higher_order(self, node: fx.Node) -> Any:
        build = _BUILDERS[node.target.__name__]
        try:
            self.externals[node] = build(self, example_of(node), *node.args, **node.kwargs)
        except Unsupported as refusal:
            return self._call_node(node, CallKind.FALLBACK, str(refusal))
        return self.externals[node]

    def _structured(self, node: fx.Node) -> Any:
        """A structured op stands for the first result. None if it cannot, or others are read."""
        example = example_of(node)
        first, *others = leaves(example)
        tensors = (x for x in map(example_of, node.all_input_nodes) if isinstance(x, torch.Tensor))
        is_more_read = others and any(
            user.target is not operator.getitem or (user.args[1] and user.users)
            for user in node.users
        )
        if is_more_read or not all(map(is_plain, (first, *tensors))):
            return None

        layout, strides = self.layout(first), tuple(map(self.sizes, first.stride()))
        like = AtenCall(node.target, layout.shape, layout.dtype, strides, GENERATED in node.meta)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._placed)
        made = FROM_ATEN[node.target](self.builder, like, *args, **kwargs)
        return [made, *[None] * len(others)] if made and others else made

    def _placed(self, source: fx.Node) -> Any:
        value = self.values[source]
        if not isinstance(example_of(source), torch.Tensor):
            return value
        return operands.placed(self.builder, value, self.operand(source, fresh=False))

    def _attention(self, node: fx.Node, build: Callable[..., Any]) -> Any:
        results = [x for x in leaves(example_of(node)) if isinstance(x, torch.Tensor)]
        tensors = (x for x in map(example_of, node.all_input_nodes) if isinstance(x, torch.Tensor))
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
        takes_tensors = any(isinstance(example_of(source), torch.Tensor) for source in sources)
        kind = library.classify(node.target) if takes_tensors else CallKind.HOST
        return self.as_value(self._call_node(node, kind), example)

    def _lower(
        self, node: fx.Node, lowering: Callable[..., Any], args: Any, kwargs: Any, example: Any
    ) -> Any:
        results = [t for t in leaves(example) if isinstance(t, torch.Tensor)]
        operands = [t for source in node.all_input_nodes for t in leaves(example_of(source))]
        for tensor in results + operands:
            if isinstance(tensor, torch.Tensor) and not is_plain(tensor):
                raise Unsupported(f"a {tensor.dtype} {tensor.layout} tensor on {tensor.device}")
        if checks.is_refused(node.target, *fx.node.map_arg((args, kwargs), example_of)):
            raise Unsupported("arguments that eager refuses")
        args, kwargs = fx.node.map_arg((args, kwargs), self.values.__getitem__)
        if torch_shim.makes_sizes(node):
            bind_length(self, node, args, kwargs)
        context = Context(self, node, [self.layout(result) for result in results])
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
            (wrapped.state_args, wrapped.state_kwargs), lambda n: self.operand(n, fresh=False)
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
        saved = self.results(call, None, (0,))
        self.externals |= {user: saved for user in node.users if user.args[1] == 0}
        return [saved, value]

    def _is_plain_update(self, node: fx.Node) -> bool:
        target, source = map(example_of, node.args[:2])
        return (
            node.args[0].op == "placeholder"
            and is_plain(target)
            and is_plain(source)
            and target.device == source.device
        )

    def _update(self, node: fx.Node) -> Node:
        target, value = (self.values[arg] for arg in node.args[:2])
        value = self.builder.broadcast(self.builder.cast(value, target.dtype), target.shape)
        self.updates[node.args[0]] = self.update(target, value)
        self.externals[node] = target
        return value

    # Calls

    def _call_node(self, node: fx.Node, kind: CallKind, reason: str = "") -> Any:
        op = wrapped.op if (wrapped := rng_replay.unwrap(node)) else node.target
        may_view = kind is CallKind.FALLBACK
        kind = CallKind.HOST if library.is_view(op) else kind
        if kind is CallKind.FALLBACK:
            self.allow_fallback(op, reason)
        if kind is not CallKind.HOST or may_view:
            self.builder.origin = Origin(str(op), self.builder.origin.line)
        # A fallback may return a view of its argument, which must then belong to nobody else.
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda n: self.operand(n, fresh=may_view)
        )
        if getattr(op, "is_view", False) and self.base_of(node.args[0]) in self.overwritten:
            # Later passes would not know that the result reads the input's memory.
            args = (self.from_a_copy(node.args[0]), *args[1:])
        target, example, keys = node.target, example_of(node), None
        if isinstance(example, dict):
            keys, example = list(example), list(example.values())
        if keys is not None or dictionaries.holds_dicts((args, list(kwargs.values()))):
            target, args = dictionaries.ThroughLists(target, keys), dictionaries.as_lists(args)
            kwargs = {name: dictionaries.as_lists(value) for name, value in kwargs.items()}
        ordered = library.is_ordered(node.target) and not isinstance(example, _SYMBOLIC)
        # What ATen overwrites, it must have read first.
        ordered |= any(
            source in self.overwritten and not is_plain(example_of(source))
            for source in node.all_input_nodes
        )
        self.prepare_sizes(example)
        results = self.results(self.call(target, kind, args, dict(kwargs), ordered), example)
        self.externals[node] = results if keys is None else dict(zip(keys, results, strict=True))
        return self.externals[node]

    def _communication(self, node: fx.Node) -> Any:
        target, is_wait = node.target, collectives.is_wait(node.target)
        if is_wait and collectives.is_collective_result(node.args[0]):
            self.externals[node] = self.externals[node.args[0]]
            return self.externals[node]
        # A wait returns its argument, which must then belong to nobody else.
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda n: self.operand(n, fresh=is_wait)
        )
        self.prepare_sizes(example_of(node))
        if collectives.pattern_of(target):
            group = kwargs.get("group_name", args[-1])
            call = collectives.start_and_wait(self.builder, target, args, dict(kwargs), group)
        else:
            if is_wait and self.base_of(node.args[0]) in self.overwritten:
                target = collectives.finish_into_a_copy
            call = self.call(target, CallKind.HOST, args, dict(kwargs), ordered=True)
        self.externals[node] = self.results(call, example_of(node))
        return self.externals[node]
