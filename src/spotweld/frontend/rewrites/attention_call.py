"""Puts a call of our attention operator into Dynamo's graph."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld.frontend import attention_op, nodes, score_programs
from spotweld.frontend.lowering import LOWERINGS
from spotweld.frontend.rewrites import calls
from spotweld.frontend.rewrites.attention_match import Operand
from spotweld.frontend.rewrites.splicing import Proxy, arguments, traced
from spotweld.ops import flash
from spotweld.torch_shim import graphs
from spotweld.torch_shim.dtypes import dtype_of, is_plain


class ScoreProgram:
    """Collects a score function's steps, and the tensors and numbers that it captures."""

    def __init__(self, last: fx.Node, scores: fx.Node | None = None) -> None:
        self.last, self.captured, self.steps = last, list[fx.Node](), list[Any]()
        # Each value is the scores, or so many captured tensors or steps along.
        self.places: dict[Any, tuple[str, int]] = {scores: ("scores", 0)}

    def add(self, node: Any, owner: Any, name: str, args: Any, kwargs: Any) -> None:
        for x in (*args, *kwargs.values()):
            if isinstance(x, fx.Node) and x not in self.places:
                self._capture(x)
        self.places[node] = "step", len(self.steps)
        self.steps.append((owner, name, args, kwargs))

    def add_call(self, node: fx.Node) -> None:
        self.add(node, calls.owner_of(node), calls.out_of_place(node), node.args, node.kwargs)

    def _capture(self, node: fx.Node) -> None:
        """What only broadcasts smaller tensors together is done inside, and so never stored."""
        source = node
        while calls.name_of(source) and source.target in ("contiguous", "expand"):
            source = source.args[0]
        inputs, example = source.all_input_nodes, traced(source)
        is_spread = calls.is_pointwise(source) and example.is_floating_point()
        is_spread = is_spread and all(
            _size(x) < _size(source) and _is_near(x, source) for x in inputs
        )
        if source is not node and not calls.is_undisturbed([node, source], source, self.last):
            source, is_spread = node, False
        if is_spread and calls.is_undisturbed([source, *inputs], source, self.last):
            self.add_call(source)
            self.places[node] = self.places[source]
        else:
            self.places[node] = "captured", len(self.captured)
            self.captured.append(source)

    @property
    def text(self) -> str:
        starts = {"scores": 0, "captured": 1, "step": 1 + len(self.captured)}

        def argument(x: Any) -> Any:
            if not (isinstance(x, fx.Node) or x is Ellipsis):
                return x
            kind, number = self.places[x]
            return {"value": starts[kind] + number}

        steps = [
            [owner, name, list(map(argument, args)), {k: argument(x) for k, x in kwargs.items()}]
            for owner, name, args, kwargs in self.steps
        ]
        return json.dumps(steps) if steps else ""

    def is_generated(self, device: torch.device, is_trained: bool) -> bool:
        examples = list(map(traced, self.captured))
        tensors = [x for x in examples if isinstance(x, Tensor)]
        if not all(is_plain(x) and x.dtype is not torch.float64 and x.dim() <= 4 for x in tensors):
            return False
        if not all(
            isinstance(x, Tensor | torch.SymFloat | torch.SymInt | float | int) for x in examples
        ):
            return False
        wanted = tuple(is_trained and isinstance(x, Tensor) and x.requires_grad for x in examples)
        if any(wanted) and device.type != "cpu" and torch.are_deterministic_algorithms_enabled():
            return False  # their gradients are summed by atomics
        dtypes = tuple(dtype_of(getattr(x, "dtype", torch.float32)) for x in examples)
        passes = [None, wanted] if is_trained else [None]
        modules = (score_programs.traced(self.text, dtypes, own) for own in passes if self.steps)
        targets = (x.target for own in modules for x in own.graph.nodes if x.op == "call_function")
        return all(target in LOWERINGS for target in targets)


def _size(node: fx.Node) -> int:
    return nodes.hint(*traced(node).shape) if isinstance(traced(node), Tensor) else 0


def _is_near(node: fx.Node, other: fx.Node) -> bool:
    x = traced(node)
    return not isinstance(x, Tensor) or (graphs.is_ordinary(x) and x.device == traced(other).device)


def in_four_dimensions(x: Any, rank: int) -> Any:
    return x[(None,) * (4 - rank)] if rank < 4 else x


def made(beside: Any, factory: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """A new tensor, in the graph that another proxy is of."""
    return beside.tracer.create_proxy("call_function", factory, args, kwargs)


def suits_kernels(operands: Sequence[Operand], dtype: torch.dtype) -> bool:
    query, key, value = examples = [in_four_dimensions(x.example, len(x.order)) for x in operands]
    if not all(
        is_plain(x) and nodes.hint(*x.shape) and not graphs.is_unbacked(x) for x in examples
    ):
        return False
    (batch, heads, _, width), shared = query.shape, key.shape[:3]
    if not nodes.equal([*shared, heads % shared[1]], [*value.shape[:3], 0]):
        return False
    widths = [nodes.hint(width), nodes.hint(value.shape[3])]
    is_batched = nodes.equal(shared[:1], [batch]) or nodes.equal(shared[:1], [1])
    return is_batched and not flash.obstacle(dtype_of(dtype), widths, query.device.type)


def _before_repeating(x: Operand, last: fx.Node) -> Operand | None:
    """The keys or the values before each head was repeated for its group of queries."""
    node, order = x
    is_swapped = calls.name_of(node) == "transpose" and {*node.args[1:]} in ({2, 3}, {-2, -1})
    if is_swapped or (calls.name_of(node) == "getattr" and node.args[1] == "mT"):
        node, order = node.args[0], [{2: 3, 3: 2}.get(dim, dim) for dim in order]
    if order != [0, 1, 2, 3] or not (name := calls.name_of(node)) or not node.args:
        return None
    source, named = node.args[0], arguments(node, "input", "repeats", "dim")
    if name in ("reshape", "flatten") and calls.name_of(source) == "expand":
        spread, widened = traced(source).shape, source.args[0]
        whole = slice(None)
        is_new_dim = widened.args[1:] in (
            (2,),
            *(((whole, whole, None, *[whole] * n),) for n in range(3)),
        )
        if (
            calls.name_of(widened) not in ("getitem", "unsqueeze")
            or not is_new_dim
            or len(spread) != 5
        ):
            return None
        source = widened.args[0]
        if not nodes.equal([*spread[:2], *spread[3:]], traced(source).shape):
            return None
    elif (
        name != "repeat_interleave"
        or named.get("dim") not in (1, -3)
        or not isinstance(named.get("repeats"), int)
    ):
        return None
    before, after = traced(source).shape, traced(node).shape
    is_alike = nodes.equal([before[0], *before[2:]], [after[0], *after[2:]])
    return (
        Operand(source, order)
        if is_alike and calls.is_undisturbed([source, node], source, last)
        else None
    )


def attend(
    proxy: Proxy,
    operands: Sequence[Operand],
    dtype: torch.dtype,
    program: ScoreProgram,
    allowed: Any,
    order: list[int],
    scale: float | None,
    dropout: float = 0,
    is_safe: bool = True,
    hiding: str = "skip",
) -> tuple[Any, Any]:
    """The result and the log-sum-exp, in four dimensions."""
    keys, values = (_before_repeating(x, program.last) for x in operands[1:])
    if keys and values and nodes.equal(keys.example.shape[:2], values.example.shape[:2]):
        operands = operands[0], keys, values
    widths = [int(x.example.shape[-1]) for x in operands]  # this guards on symbolic ones
    # Under autocast, the GEMMs would have cast their operands.
    query, key, value = (
        in_four_dimensions(proxy(node).permute(own), len(own)).to(dtype) for node, own in operands
    )
    captured = []
    for node in program.captured:
        x, example = proxy(node), traced(node)
        if not isinstance(example, Tensor):
            captured.append(query.new_ones((1, 1, 1, 1), dtype=torch.float32) * x)
            continue
        ends = zip(example.shape[-1:], example.stride()[-1:], strict=True)
        if any(not (nodes.equal([n], [1]) or nodes.equal([step], [1])) for n, step in ends):
            x = x.contiguous()  # kernels walk along the keys
        captured.append(in_four_dimensions(x, example.dim()))
    device = operands[0].example.device
    seed = made(query, torch.randint, 2**62, (), device=device) if dropout else None
    factor = widths[0] ** -0.5 if scale is None else float(scale)
    settings = program.text, factor, float(dropout), is_safe, hiding, order
    results = attention_op.forward(query, key, value, captured, allowed, seed, *settings)
    return results[0], results[1]
