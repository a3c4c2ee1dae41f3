"""Hands attention to our own kernels: written-out steps, and library calls that have a mask."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from spotweld import torch_shim
from spotweld.frontend import attention_op, score_programs
from spotweld.frontend.lowering import LOWERINGS
from spotweld.frontend.rewrites import calls, nodes
from spotweld.frontend.rewrites.attention_match import Match
from spotweld.frontend.rewrites.splicing import Proxy, arguments, traced
from spotweld.ir.graph import reachable, slowest_first
from spotweld.ops import flash
from spotweld.options import Options
from spotweld.runtime.devices import gpu_at
from spotweld.torch_shim import graphs
from spotweld.torch_shim.dtypes import dtype_of, is_plain

Replacement = Callable[[Proxy], Any]
_SHORTEST = 64  # queries or keys, below which most of a tile would be idle
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class _Program:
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


def _suits_kernels(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """The operands have four dimensions."""
    if not all(map(is_plain, (query, key, value))) or 0 in map(
        nodes.hint, (*query.shape, *value.shape)
    ):
        return False
    batch, heads = key.shape[:2]
    shares = nodes.equal(key.shape[:3], value.shape[:3]) and nodes.equal(
        [query.shape[1] % heads], [0]
    )
    if not shares or not any(nodes.equal([batch], [own]) for own in (query.shape[0], 1)):
        return False
    widths = [nodes.hint(x.shape[3]) for x in (query, value)]
    return not any(map(graphs.is_unbacked, (query, value))) and not flash.obstacle(
        dtype_of(dtype), widths, query.device.type
    )


def _fills_tiles(query: Tensor, key: Tensor, dtype: torch.dtype) -> bool:
    is_long = min(nodes.hint(x.shape[-2]) for x in (query, key)) >= _SHORTEST
    return query.is_cuda and dtype in nodes.HALVES and is_long


def _is_wanted(options: Options, gains: bool) -> bool:
    return gains if options.fusion.attention == "auto" else bool(options.fusion.attention)


def _in_four_dimensions(x: Any, rank: int) -> Any:
    return x[(None,) * (4 - rank)] if rank < 4 else x


def _made(beside: Any, factory: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    return beside.tracer.create_proxy("call_function", factory, args, kwargs)


def _attend(
    proxy: Proxy,
    operands: Sequence[Any],
    examples: Sequence[Tensor],
    program: _Program,
    allowed: Any,
    scale: float,
    dropout: float,
    is_safe: bool,
    order: list[int],
) -> tuple[Any, Any]:
    """The result and the log-sum-exp."""
    for x in examples:
        int(x.shape[-1])  # guards on the head size
    query, captured = operands[0], []
    for node in program.captured:
        x, example = proxy(node), traced(node)
        if not isinstance(example, Tensor):
            captured.append(query.new_ones((1, 1, 1, 1), dtype=torch.float32) * x)
            continue
        if example.dim() and not any(
            nodes.equal([n], [1]) for n in (example.shape[-1], example.stride(-1))
        ):
            x = x.contiguous()  # kernels walk along the keys
        captured.append(_in_four_dimensions(x, example.dim()))
    seed = None
    if dropout:
        seed = _made(query, torch.randint, 2**62, (), device=examples[0].device)
    settings = program.text, float(scale), float(dropout), is_safe, order
    results = attention_op.forward(*operands, captured, allowed, seed, *settings)
    return results[0], results[1]


def for_match(match: Match, options: Options) -> Replacement | None:
    dtype, rank, operands = (
        match.scores.dtype,
        match.scores.dim(),
        (match.query, match.key, match.value),
    )
    examples = [_in_four_dimensions(x.example, rank) for x in operands]
    if not _is_wanted(options, _fills_tiles(*examples[:2], dtype)):
        return None
    if not _suits_kernels(*examples, dtype) or not nodes.equal(
        match.query.example.shape[:-1], match.scores.shape[:-1]
    ):
        return None
    if any(x.dtype is torch.float64 for x in map(traced, match.steps) if isinstance(x, Tensor)):
        return None
    program = _Program(match.steps[-1], match.steps[0])
    for step in match.steps:
        if step in match.skipped:
            program.places[step] = program.places[match.skipped[step]]
        elif step in match.function:
            program.add_call(step)
    if not program.is_generated(match.scores.device, match.result.requires_grad):
        return None
    return partial(_written_out, match, examples, program)


def _written_out(match: Match, examples: list[Tensor], program: _Program, proxy: Proxy) -> Any:
    dtype, rank, given = (
        match.scores.dtype,
        match.scores.dim(),
        (match.query, match.key, match.value),
    )
    # Under autocast, the GEMMs would have cast their operands.
    operands = [_in_four_dimensions(proxy(x.node).permute(x.order), rank).to(dtype) for x in given]
    masks = [
        _in_four_dimensions(proxy(x) if keeps else ~proxy(x), traced(x).dim())
        for x, keeps in match.masks
    ]
    allowed = reduce(torch.logical_and, masks) if masks else None
    strides = [nodes.hint(step) for step in match.result.stride()]
    order = [*range(4 - rank), *(4 - rank + match.order[dim] for dim in slowest_first(strides))]
    settings = match.scale, match.dropout, match.sinks is not None, order
    result, lse = (
        x[(0,) * (4 - rank)]
        for x in _attend(proxy, operands, examples, program, allowed, *settings)
    )
    if match.sinks:
        # A sink takes its share of the weights, and that is all that it does.
        result = (result * torch.sigmoid(lse - proxy(match.sinks))).to(dtype)
    return result.permute(match.order)


def for_library_call(node: fx.Node, options: Options) -> Replacement | None:
    if node.target is not F.scaled_dot_product_attention:
        return None
    named = arguments(node, *_PARAMETERS)
    mask, scale, dropout = named.get("attn_mask"), named.get("scale"), named.get("dropout_p", 0.0)
    is_causal, given = named.get("is_causal", False), [named[name] for name in _PARAMETERS[:3]]
    if any(isinstance(x, fx.Node) for x in (scale, dropout, is_causal)) or (mask and is_causal):
        return None
    examples, result = list(map(traced, given)), traced(node)
    tensors = [*examples, traced(mask)] if mask else examples
    if not all(graphs.is_ordinary(x) and not x.is_nested for x in tensors):
        return None
    if any(x.dim() != 4 for x in examples) or not nodes.equal(
        result.shape[:3], examples[0].shape[:3]
    ):
        return None
    if not 0 <= dropout < 1 or (dropout and options.numerics.eager_rng):
        return None
    program, is_boolean = _Program(node), bool(mask) and traced(mask).dtype is torch.bool
    if mask and not is_boolean:
        program.places[...] = "scores", 0
        program.add(node, "torch", "add", (..., mask), {})
    gains = _fills_tiles(*examples[:2], result.dtype) and _beats_library(node, mask, program)
    if not (_is_wanted(options, gains) and _suits_kernels(*examples, result.dtype)):
        return None

    def replacement(proxy: Proxy) -> Any:
        operands = [proxy(x).to(result.dtype) for x in given]
        allowed = _in_four_dimensions(proxy(mask), traced(mask).dim()) if is_boolean else None
        if is_causal:
            rows, columns = (
                _made(x, torch.arange, x.size(2), device=result.device) for x in operands[:2]
            )
            allowed = (rows[:, None] >= columns)[None, None]
        factor = 1 / math.sqrt(int(examples[0].shape[3])) if scale is None else scale
        order = slowest_first([nodes.hint(step) for step in result.stride()])
        return _attend(proxy, operands, examples, program, allowed, factor, dropout, True, order)[0]

    return replacement if program.is_generated(result.device, result.requires_grad) else None


def _beats_library(call: fx.Node, mask: fx.Node | None, program: _Program) -> bool:
    """A library visits every block, and stores a trained bias's gradient for each of the batch."""
    example = traced(mask)
    if mask is None or not gpu_at(example.device).has_wgmma:
        return mask is not None and example.requires_grad
    if example.dtype is torch.bool:
        return not _becomes_a_flag(mask)
    is_by_key = all(nodes.equal([n], [1]) for n in example.shape[-2:-1])
    return example.requires_grad or is_by_key or len(program.steps) > 1


def _becomes_a_flag(mask: fx.Node) -> bool:
    """Whether it is a constant that allows all, or the causal one: see masks.py."""
    steps = sorted(reachable([mask], lambda node: node.all_input_nodes))
    if any(x.op in ("placeholder", "get_attr") for x in steps):
        return False
    if not all(calls.owner_of(x) for x in steps):
        return True  # it cannot be computed here, and most are
    values: dict[fx.Node, Any] = {}
    with torch_shim.real_tensors(), torch.random.fork_rng([traced(mask).device]):
        for step in steps:
            args, kwargs = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
            is_method = step.op == "call_method"
            function = getattr(args[0], step.target) if is_method else step.target
            values[step] = function(*args[is_method:], **kwargs)
        value = torch.atleast_2d(values[mask])
        return bool(value.all()) or torch.equal(value, torch.ones_like(value).tril())
