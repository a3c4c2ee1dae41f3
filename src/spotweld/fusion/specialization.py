"""Lowers a fusion for the arguments of one call, to a Graph that serves many others too."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spotweld.fusion.aliases import Alias, view_in_memory
from spotweld.fusion.arguments import checked_arguments
from spotweld.fusion.container import IrContainer, checked_fusion
from spotweld.fusion.datatypes import INTEGER, STAND_INS, category, kernel_type
from spotweld.fusion.declarations import memory_order
from spotweld.fusion.errors import FusionError, NotSupported
from spotweld.fusion.lowering import Lowering, Value, computed_size, variables
from spotweld.fusion.mesh import Sharding
from spotweld.fusion.recording import substituted
from spotweld.fusion.sharding.layout import Layout
from spotweld.fusion.sharding.propagation import Propagation
from spotweld.fusion.values import TensorView, Val
from spotweld.ir.graph import (
    Binding,
    Graph,
    Input,
    Node,
    Origin,
    Result,
    Update,
    dense_strides,
    leaves,
    map_leaves,
)
from spotweld.ir.index import ONE, ZERO, Expr, Symbol, as_expr, exact_quotient
from spotweld.ops import operands
from spotweld.options import Options

Place = tuple[int, str, int]  # an argument's position, "size", "stride" or "value", and a dimension
_MOST_PASSES = 6


class Definition:
    """What a fusion was when an executor took it. With `has_aliases`, views are not copied."""

    def __init__(self, fusion: IrContainer, has_aliases: bool = False) -> None:
        checked_fusion(fusion)
        self.has_aliases = has_aliases
        self.inputs, self.outputs = fusion.inputs(), list(fusion._outputs)
        self.operations = fusion._needed_for(fusion.outputs())
        used = [*(x for op in self.operations for x in op.inputs()), *fusion.outputs()]
        given = set(self.inputs)
        for value in used:
            if value._definition is None and value not in given:
                raise FusionError(f"{value} is used, but was never passed to add_input")
        self.written = [self.inputs.index(alias) for _, alias in self.outputs if alias is not None]
        # The scalar arguments that sizes depend on. The others go straight to kernels.
        self.steering = {
            position
            for position, value in enumerate(self.inputs)
            if not value.is_tensor() and variables(value._draft.node) <= fusion._draft.steering
        }
        numbers = leaves([list(op.arguments.values()) for op in self.operations])
        self.needs_torch = any(x.dtype() in STAND_INS for x in used + self.inputs) or any(
            isinstance(number, complex) for number in numbers
        )
        self._lay_out(Layout.of([*self.inputs, *used]))

    def _lay_out(self, layout: Layout | None) -> None:
        if layout and self.needs_torch:
            raise NotSupported("a fusion with a mesh cannot have a type that kernels lack")
        self.layout = layout
        self.shapes: dict[Val, tuple[int, ...]] = {
            x: layout.shard_shape(x) if layout else x._declaration.shape
            for x in self.inputs
            if isinstance(x, TensorView)
        }

    def laid_out(self, layout: Layout) -> Definition:
        twin = copy.copy(self)
        twin._lay_out(layout)
        return twin

    def checked(self, args: Any) -> list[Any]:
        return checked_arguments(self.inputs, self.shapes, args)


def _read(args: Sequence[Any], place: Place) -> int:
    position, source, dim = place
    return int(args[position]) if source == "value" else getattr(args[position], source)(dim)


@dataclass(frozen=True)
class Specialization:
    graph: Graph
    device: str
    devices: tuple[Any, ...]  # of the arguments
    sources: Mapping[Symbol, tuple[Place, int]]  # where each symbol is read, and its divisor
    expected: Mapping[Place, Expr]
    guards: frozenset[Expr]
    numbers: tuple[Input, ...]  # the scalar arguments
    computed: Mapping[Node, int]  # the sizes that are no expressions of symbols
    shardings: tuple[Sharding, ...]  # of the returned tensors, if there is a mesh
    aliases: tuple[Alias, ...]  # the returned tensors that the graph leaves out

    def _sizes(self, args: Sequence[Any]) -> dict[Symbol, int]:
        return {s: _read(args, place) // divisor for s, (place, divisor) in self.sources.items()}

    def aliases_for(self, args: Sequence[Any]) -> tuple[Alias, ...]:
        sizes = self._sizes(args)
        return map_leaves(lambda n: as_expr(n).evaluate(sizes), self.aliases)

    def serves(self, args: Sequence[Any], device: str) -> bool:
        """Whether the graph is right for these checked arguments."""
        if (device, _devices(args)) != (self.device, self.devices):
            return False
        sizes, numbers = self._sizes(args), {node: args[node.position] for node in self.numbers}
        return (
            all(value >= (symbol.low or 0) for symbol, value in sizes.items())
            and all(e.evaluate(sizes) == _read(args, place) for place, e in self.expected.items())
            and all(guard.evaluate(sizes) >= 0 for guard in self.guards)
            and all(computed_size(x, numbers, sizes) == n for x, n in self.computed.items())
        )


def _devices(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(getattr(arg, "device", None) for arg in args)


def specialize(
    definition: Definition,
    args: Sequence[Any],
    device: str,
    static: bool = False,
    options: Options | None = None,
) -> Specialization:
    """Every size starts as a symbol of its own. Each pass joins those that the last found equal.

    That gives better kernels, and no more: the guards make any pass right.
    """
    sizes = _Sizes(definition, args, static)
    for _ in range(_MOST_PASSES):
        attempt = _Pass(definition, args, Lowering(device, options=options), sizes, static)
        result = attempt.run()
        if not sizes.learn(attempt.c):
            break
    return result


class _Sizes:
    def __init__(self, definition: Definition, args: Sequence[Any], static: bool) -> None:
        self.sources: dict[Symbol, tuple[Place, int]] = {}
        self.at: dict[Place, Expr] = {}
        self.count = 0
        for position, value in enumerate(definition.inputs):
            places: list[tuple[Place, int]] = []
            if isinstance(value, TensorView):
                places = [
                    ((position, "size", d), n) for d, n in enumerate(value._declaration.shape)
                ]
            elif position in definition.steering and category(value.dtype()) == INTEGER:
                places = [((position, "value", 0), -1)]
            for place, declared in places:
                real = _read(args, place)
                is_fixed = static or declared >= 0 or real < 2
                self.at[place] = as_expr(real) if is_fixed else self._symbol(place, 1, 2, real)

    def _symbol(self, place: Place, divisor: int, low: int, hint: int) -> Expr:
        symbol = Symbol(f"s{self.count}", low, hint)
        self.count += 1
        self.sources[symbol] = place, divisor
        return symbol.expr

    def learn(self, c: Lowering) -> bool:
        """Whether any symbol could be written in terms of others."""
        known = {symbol: symbol.expr for symbol in self.sources}

        def settle(symbol: Symbol, value: Expr) -> None:
            del self.sources[symbol]
            step = {other: other.expr for other in self.sources} | {symbol: value}
            known.update({s: as_expr(e.evaluate(step)) for s, e in known.items()})

        for zero in c.equalities:
            if any(zero.applications()) or not zero.symbols <= known.keys():
                continue
            zero = as_expr(zero.evaluate(known))
            for symbol in zero.symbols:
                zero = exact_quotient(zero, symbol.expr) or zero
            for symbol in sorted(zero.symbols, key=lambda s: -s.serial):
                factor, rest = zero.split_on(symbol)
                if factor.constant and (value := exact_quotient(-rest, factor)) is not None:
                    settle(symbol, value)
                    break
        for symbol, factor_ in c.multiples.items():
            if symbol in self.sources:
                place, divisor = self.sources[symbol]
                quotient = self._symbol(place, divisor * factor_, 1, symbol.hint // factor_)
                settle(symbol, quotient * factor_)
        self.at = {place: as_expr(size.evaluate(known)) for place, size in self.at.items()}
        return known.keys() != self.sources.keys()


class _Pass:
    def __init__(
        self, definition: Definition, args: Sequence[Any], c: Lowering, sizes: _Sizes, static: bool
    ) -> None:
        self.definition, self.args, self.static = definition, args, static
        self.c = c
        self.sources, self.expected = dict(sizes.sources), dict(sizes.at)

    def run(self) -> Specialization:
        c, definition = self.c, self.definition
        values = {value: self._input(i, value) for i, value in enumerate(definition.inputs)}
        layout = definition.layout
        sharded = layout and Propagation(c, layout, definition.operations, values)
        for operation in definition.operations:
            c.builder.origin = operation.origin
            if sharded:
                sharded.lower(operation)
            else:
                results = operation.lower(c, **substituted(operation, values.__getitem__))
                values.update(zip(operation.outputs(), filter(None, leaves(results)), strict=True))
        c.builder.origin = Origin("add_output")
        for output, alias in definition.outputs:
            if alias is not None:
                new = (
                    sharded.placed(output, sharded.placements[alias]) if sharded else values[output]
                )
                self._overwrite(definition.inputs.index(alias), values[alias], new)
        outputs = [output for output, alias in definition.outputs if alias is None]
        nodes, aliases = self._returned(outputs, values)
        graph = c.builder.finish(nodes, len(self.args))
        shardings = tuple(
            Sharding(layout.mesh, sharded.placements[x]) for x in outputs if layout and sharded
        )
        return Specialization(
            graph, c.device, _devices(self.args), self.sources, self.expected, frozenset(c.guards),
            tuple(c.numbers), c.computed, shardings, aliases,
        )  # fmt: skip

    def _bindings(self, position: int) -> tuple[Binding, ...]:
        return tuple(
            Binding(symbol, source, dim, divisor)
            for symbol, ((at, source, dim), divisor) in self.sources.items()
            if at == position
        )

    def _input(self, position: int, value: Val) -> Value:
        c, arg, dtype = self.c, self.args[position], value.dtype()
        if not isinstance(value, TensorView):
            number = c.builder.add(Input(position=position, bindings=self._bindings(position)))
            if (position, "value", 0) not in self.expected:
                c.numbers[number] = arg
                return replace(c.converted(Value(number, dtype), dtype), is_tensor=False)
            node = c.builder.iota(self.expected[position, "value", 0], c.device)
            return Value(c.builder.cast(node, kernel_type(dtype)), dtype, False)
        shape = tuple(c.size(self.expected[position, "size", d], "") for d in range(value.ndim))
        order = memory_order(
            [step * (n != 1) for n, step in zip(arg.shape, arg.stride(), strict=True)]
        )
        strides = self._strides(position, shape, order)
        is_host_scalar = arg.is_cpu and not shape and c.device != "cpu"
        node = Input(
            position=position, shape=shape, strides=strides, dtype=kernel_type(dtype),
            device="cpu" if is_host_scalar else c.device, bindings=self._bindings(position),
        )  # fmt: skip
        c.builder.add(node)
        if is_host_scalar:
            return c.converted(Value(c.item(node), dtype), dtype)
        is_expanded = any(n != 1 and step == 0 for n, step in zip(shape, strides, strict=True))
        return Value(node, dtype, order=None if is_expanded else order)

    def _strides(self, position: int, shape: tuple[Expr, ...], order: Sequence[int]) -> Any:
        """The real layout, whatever was declared. Only a stride that leaves a gap is a symbol."""
        if ZERO in shape:
            return dense_strides(shape)
        strides, dense, inner = [ZERO] * len(shape), ONE, ZERO
        for dim in reversed(order):
            place = (position, "stride", dim)
            real = _read(self.args, place)
            if shape[dim] == 1 or real == dense.hint:
                strides[dim] = dense
            elif real < 2 or self.static:
                strides[dim] = as_expr(real)
            else:
                symbol = Symbol(f"t{position}_{dim}", 2, real)
                self.sources[symbol], strides[dim] = (place, 1), symbol.expr
            if shape[dim] != 1:
                self.expected[place] = strides[dim]
                if real:
                    self.c.guards.add(strides[dim] - inner)  # outputs follow this order
                    dense, inner = strides[dim] * shape[dim], strides[dim]
        return tuple(strides)

    def _returned(
        self, outputs: list[Val], values: Mapping[Val, Value]
    ) -> tuple[list[Node], tuple[Alias, ...]]:
        """The graph's outputs, and the other returned tensors."""
        definition, inputs = self.definition, self.definition.inputs
        written = {alias: output for output, alias in definition.outputs if alias is not None}
        memory: dict[Val, Node] = {}  # where each value lies when the call is over
        stored: dict[Val, Node] = {}
        wanted = set(outputs) - written.keys()
        if definition.has_aliases and not definition.layout:
            for x in inputs:
                if x not in written and isinstance(values[x].node, Input):
                    memory[x] = values[x].node
            for target, x in written.items():
                if x.dtype() is target.dtype():
                    memory.setdefault(x, values[target].node)
            for operation in definition.operations:
                for x in (x for x in operation.outputs() if x not in memory):
                    if view := view_in_memory(self.c, operation, values, memory):
                        memory[x] = view
                    elif x in wanted:
                        memory[x] = stored[x] = self._output(values[x], stored.values())
        for x in outputs:
            if x in wanted and x not in memory:
                memory[x] = stored[x] = self._output(values[x], stored.values())
        nodes = [stored[x] for x in outputs if x in stored]
        sources = {x: at for at, x in enumerate([*(values[x].node for x in inputs), *nodes])}
        aliases = []
        for place, x in enumerate(outputs):
            if x not in stored:
                own: Any = values[x].node if x in written else memory[x]
                source = sources[operands.base_of(own)]
                aliases.append((place, source, own.shape, own.strides, operands.offset_of(own)))
        return nodes, tuple(aliases)

    def _output(self, value: Value, taken: Iterable[Node]) -> Node:
        strides, node = dense_strides(value.shape, list(value.order or ())), value.node
        if isinstance(node, Result) and node.strides == strides and node not in taken:
            return node
        return self.c.stored(value, fresh=True)

    def _overwrite(self, position: int, target: Value, value: Value) -> None:
        c = self.c

        def problem() -> str:
            return (
                f"the output that overwrites input {position} must have its shape,"
                f" {c.show(target.shape)}, not {c.show(value.shape)}"
            )

        if not isinstance(target.node, Input):
            c.fail(f"input {position} is overwritten, so it must be on {c.device}, not on the CPU")
        c.equal_shapes(target.shape, value.shape, problem)
        steps, reach = target.node.strides or (), ZERO
        for dim in sorted(range(len(steps)), key=lambda dim: steps[dim].hint):
            if target.shape[dim] != 1 and ZERO not in target.shape:
                c.require(
                    steps[dim] - reach - 1,
                    lambda: (
                        f"input {position} is overwritten, so its elements must not share"
                        f" memory, as they may with the strides {c.show(steps)}"
                    ),
                )
                reach += steps[dim] * (target.shape[dim] - 1)
        new = replace(target, node=c.converted(value, target.dtype, target.shape).node)
        c.builder.derive(Update, target.node, inputs=(target.node, c.stored(new, fresh=False)))
