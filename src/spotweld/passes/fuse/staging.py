"""Turns a Graph into buffers, the stages that fill them, and calls."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from spotweld.ir.builder import MAX_REPETITION
from spotweld.ir.graph import (
    Call,
    Concat,
    Donated,
    External,
    Graph,
    Input,
    Map,
    Node,
    Overwritten,
    Reduce,
    Reindex,
    Result,
    Scan,
    Scatter,
    Shape,
    Store,
    Strided,
    Transposed,
    Update,
    dense_strides,
)
from spotweld.ir.index import ZERO, Axis, DataAxis, Expr, exact_quotient, nonnegative, repetition
from spotweld.ir.kernel import Indexed, Level, Load
from spotweld.ir.plan import Buffer, Invoke, Receive, View
from spotweld.ops.operands import base_of
from spotweld.options import FusionOptions
from spotweld.passes.fuse.body import BodyBuilder
from spotweld.passes.fuse.in_place import in_place_calls, in_place_scatters
from spotweld.passes.fuse.materialize import choose_staged
from spotweld.passes.fuse.stage import Home, Role, Stage, StageGraph, bytes_touched
from spotweld.passes.layouts import grains

_THIN_BYTES, _MANY_ELEMENTS = 4, 1 << 20


def make_stages(graph: Graph, options: FusionOptions) -> StageGraph:
    return _Stager(graph, options).run()


class _Stager:
    def __init__(self, graph: Graph, options: FusionOptions) -> None:
        self.graph, self.users, self.grains = graph, graph.users(), grains(graph)
        self.in_place, early = in_place_scatters(graph)
        self.donations = in_place_calls(graph)
        early |= self.donations.early
        self.staged = choose_staged(graph, early | _tangled(graph), self.grains, options)
        self.homes: dict[Node, Home] = {}
        self.pinned: set[Buffer] = set()
        self.work: list[Stage | Invoke] = []

    def run(self) -> StageGraph:
        inputs = [self._receive(n, (n.position,)) for n in self.graph.nodes if isinstance(n, Input)]
        for node in self.graph.nodes:
            if isinstance(node, Call):
                self._invoke(node)
            elif isinstance(node, Strided):
                (memory,) = node.inputs
                source = self.homes[memory.inputs[0] if isinstance(memory, Update) else memory]
                self.homes[node] = Home(source.buffer, node.strides, source.offset + node.offset)
            elif isinstance(node, Store):
                self._store(node)
            elif isinstance(node, Donated):
                self._donate(node)
            elif isinstance(node, Overwritten):
                self.homes[node] = self.homes[node.inputs[1]]
            elif node in self.staged:
                self._define(node)
        for node in self.graph.nodes:
            if isinstance(node, Update) and not self._is_done_in_place(node):
                self._stage(node.inputs[1], Role.UPDATE, self.homes[node.inputs[0]])
        outputs = tuple(map(self._operand, self.graph.outputs))
        return StageGraph(self.graph.arity, tuple(inputs), tuple(self.work), self.homes, outputs)

    def _is_done_in_place(self, node: Node) -> bool:
        is_scattered = isinstance(node, Update) and node.inputs[1].inputs[0] in self.in_place
        return is_scattered or node in self.donations.done

    def _new_home(self, node: Node, strides: Shape | None, pinned: bool = True) -> Home:
        buffer = Buffer(node.dtype, node.device, node.shape, strides)
        if pinned:
            self.pinned.add(buffer)
        return Home(buffer, strides or ())

    def _receive(self, node: External, path: tuple[int, ...]) -> Receive:
        self.homes[node] = self._new_home(node, node.strides)
        is_donated = isinstance(node, Input) and node.is_donated
        return Receive(self.homes[node].buffer, path, node.bindings, is_donated)

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return value
        home = self.homes[value]
        is_reshaped = (value.shape, home.strides) != (home.buffer.shape, home.buffer.strides)
        if isinstance(value, Strided) or (isinstance(value, Donated | Overwritten) and is_reshaped):
            return View(home.buffer, value.shape, home.strides, home.offset)
        return home.buffer

    def _invoke(self, call: Call) -> None:
        results = [self._receive(r, r.path) for r in self.users[call] if isinstance(r, Result)]
        operands = tuple(map(self._operand, call.inputs))
        donated = (self.homes[x].buffer for x in call.inputs if isinstance(base_of(x), Donated))
        self.work.append(Invoke(call, operands, tuple(results), tuple(dict.fromkeys(donated))))

    def _donate(self, node: Donated) -> None:
        if source := self.donations.sources.get(node):
            self.homes[node] = Home(self.homes[source].buffer, node.strides)
            return
        self.homes[node] = self._new_home(node, node.strides)
        for value in node.inputs:
            self._stage(value, Role.PART, self.homes[node])

    def _store(self, store: Store) -> None:
        if store in self.homes or (
            self.users[store]
            and not store.fresh
            and all(map(self._is_done_in_place, self.users[store]))
        ):
            return
        (value,) = store.inputs
        home = self.homes.get(value)
        is_ours = value in self.staged or isinstance(value, Result)
        if home and is_ours and not store.fresh and home.strides == store.strides:
            self.homes[store] = home
        elif not store.fresh and (twin := self._returned_twin(store)):
            self._store(twin)
            self.homes[store] = self.homes[twin]
        else:
            self.homes[store] = self._new_home(store, store.strides)
            role = Role.PART if isinstance(store, Transposed) else Role.COPY
            self._stage(value, role, self.homes[store])

    def _returned_twin(self, store: Store) -> Store | None:
        """The same copy, made for the caller alone, as when a GEMM's operand is also saved."""
        for twin in self.users[store.inputs[0]]:
            is_alike = type(twin) is Store and twin.fresh and twin.strides == store.strides
            users = self.users[twin]
            if is_alike and all(isinstance(x, Strided) and not self.users[x] for x in users):
                return cast(Store, twin)
        return None

    def _home_for(self, node: Node) -> Home:
        if node in self.in_place:
            return self.homes[self.in_place[node]]
        chain = [node]
        while self._continues_in_place(chain[-1]):
            chain.append(self.users[chain[-1]][0])
        stores = [user for user in self.users[chain[-1]] if isinstance(user, Store)]
        if not stores:
            strides = dense_strides(node.shape, self.grains[node].order(node))
            return self._new_home(node, strides, pinned=False)
        store = max(stores, key=lambda store: store.fresh)
        self.homes[store] = self._new_home(store, store.strides)
        return self.homes[store]

    def _home_of_concat(self, node: Concat) -> Home:
        """Many thin parts each get a plane, since a GPU writes a part of a sector no quicker."""
        is_thin = all(x.shape[node.dim].hint * x.dtype.size <= _THIN_BYTES for x in node.inputs)
        is_last = all(size == 1 for size in node.shape[node.dim + 1 :])
        is_large = node.device != "cpu" and node.numel.hint >= _MANY_ELEMENTS
        if not (is_thin and is_last and is_large and len(node.inputs) > 4) or node in self.in_place:
            return self._home_for(node)
        order = sorted(range(len(node.shape)), key=node.dim.__ne__)
        return self._new_home(node, dense_strides(node.shape, order), pinned=False)

    def _continues_in_place(self, node: Node) -> bool:
        """Whether a scatter's only use is to be scattered into again."""
        if not isinstance(node, Scatter) or len(self.users[node]) != 1:
            return False
        (user,) = self.users[node]
        return isinstance(user, Scatter) and node not in user.inputs[1:]

    def _define(self, node: Node) -> None:
        base = node.inputs[0]
        if isinstance(node, Scatter):
            continues = self._continues_in_place(base) and self.users[base] == [node]
            home = self.homes[base] if continues else self._home_for(node)
            if not continues and node not in self.in_place:
                self._stage(base, Role.PART, home)
            self._stage(node, Role.SCATTER, home, over=node.inputs[1])
        elif isinstance(node, Concat):
            home, start = self._home_of_concat(node), ZERO
            for part in node.inputs:
                self._stage(part, Role.PART, replace(home, offset=start * home.strides[node.dim]))
                start += part.shape[node.dim]
        else:
            home = self._home_for(node)
            self._stage(node, Role.DEFINE, home, base if isinstance(node, Reduce) else node)
        self.homes[node] = home

    def _stage(self, node: Node, role: Role, target: Home, over: Node | None = None) -> None:
        shape = (over or node).shape
        if ZERO in shape:
            return
        axes = {dim: Axis(size) for dim, size in enumerate(shape) if size != 1}
        index = tuple(axes[dim].expr if dim in axes else ZERO for dim in range(len(shape)))
        spanned: tuple[int, ...] = ()
        if role is Role.DEFINE and isinstance(node, Reduce | Scan):
            spanned = node.dims if isinstance(node, Reduce) else (node.dim,)
        reduced = frozenset(axes[dim] for dim in spanned)
        is_pinned, order = target.buffer in self.pinned, len(self.work)
        stage = Stage(
            node, role, target, index, tuple(axes.values()), reduced, pinned=is_pinned, order=order
        )
        self.work.append(_in_memory_order(_without_divisions(with_accesses(stage, self.homes))))


def with_accesses(stage: Stage, homes: Mapping[Node, Home]) -> Stage:
    """Fills in what it reads, writes and computes, by building its body."""
    body = BodyBuilder(homes)
    write = body.add_stage(stage, Level.ELEMENT, Level.ROW)
    buffers, values = list(body.buffers), list(body.values.values())
    reads = [(buffers[v.slot], v.index) for v in values if isinstance(v, Load)]
    reads += [(buffer, ZERO) for buffer, _ in body.arguments]
    exprs = [*(axis.extent for axis in stage.axes), *stage.target.buffer.shape]
    exprs += [*stage.target.strides, *(v.index for v in values if isinstance(v, Indexed))]
    return replace(
        stage,
        offset=write.index,
        reads=tuple(dict.fromkeys(reads)),
        computed=frozenset(body.computed),
        symbols=frozenset(symbol for expr in exprs for symbol in expr.symbols),
    )


def _tangled(graph: Graph) -> set[Node]:
    """The values to keep in memory, since the index of a read through them would be too long."""
    found: set[Node] = set()
    growth: dict[Node, int] = {}
    for node in graph.nodes:
        own = repetition(node.index) if isinstance(node, Reindex) else 1
        inlined = node.inputs if isinstance(node, Map | Reindex | Concat) else ()
        found.update(x for x in inlined if growth[x] > 1 and growth[x] * own > MAX_REPETITION)
        growth[node] = own * max((growth[x] for x in inlined if x not in found), default=1)
    return found


def _without_divisions(stage: Stage) -> Stage:
    """Split axes where views divide them, until floordiv and mod no longer appear."""
    for offset in (stage.offset, *(offset for _, offset in stage.reads)):
        for division in offset.applications():
            if division.op not in ("floordiv", "mod") or division.right.axes:
                continue
            for axis, stride in division.left.strides().items():
                low = exact_quotient(division.right, stride)
                high = low and exact_quotient(axis.extent, low)
                if isinstance(axis, DataAxis) or not (low and high) or low == 1 or high == 1:
                    continue
                if nonnegative(low) and nonnegative(high):
                    return _without_divisions(stage.split({axis: [Axis(high), Axis(low)]}))
    return stage


def _in_memory_order(stage: Stage) -> Stage:
    """Sort the axes by the strides of the write or, for a reduction, of the largest reads."""
    guides = [(stage.target.buffer, stage.offset)]
    if stage.reduced or stage.role is Role.SCATTER:
        guides = sorted(stage.reads, key=lambda read: -bytes_touched(*read))
    axes = list(stage.axes)
    for _, offset in guides:
        strides = {axis: _mean_stride(offset, axis) for axis in axes if axis in offset.axes}
        if len(strides) == len(axes):
            axes.sort(key=lambda axis: -strides[axis])
            break
    else:
        # As in a GEMM, no read has every axis. The largest is walked along its memory.
        walked = guides and not stage.reduced.isdisjoint(guides[0][1].axes)
        steps = guides[0][1].strides() if walked else {}
        # A looked-up row is read at every point, however small its table.
        steps = (
            next(filter(None, (_row_strides(offset) for _, offset in guides)), steps)
            if walked
            else steps
        )
        axes.sort(key=lambda axis: steps.get(axis) == 1)
    if isinstance(stage.node, Scan) and stage.reduced:
        scanned = [axis for axis in stage.axes if axis in stage.reduced]
        axes = [axis for axis in axes if axis not in stage.reduced] + scanned
    return replace(stage, axes=tuple(axes))


def _row_strides(offset: Expr) -> dict[Axis, Expr]:
    strides = offset.strides()
    units = [axis for axis, step in strides.items() if step == 1 and not isinstance(axis, DataAxis)]
    is_row = any(isinstance(axis, DataAxis) for axis in offset.axes)
    return strides if is_row and any(axis.extent.hint >= 8 for axis in units) else {}


def _mean_stride(offset: Expr, axis: Axis) -> float:
    start: dict[Any, int] = {symbol: symbol.hint for symbol in offset.symbols}
    start |= dict.fromkeys(offset.axes, 0)
    steps = max(axis.extent.hint - 1, 1)
    return abs(offset.evaluate({**start, axis: steps}) - offset.evaluate(start)) / steps
