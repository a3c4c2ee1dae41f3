"""Hands attention to our own kernels where they are quicker: written out, or a library's call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from spotweld import torch_shim
from spotweld.frontend import nodes
from spotweld.frontend.rewrites import calls
from spotweld.frontend.rewrites.attention_call import (
    ScoreProgram,
    attend,
    in_four_dimensions,
    made,
    suits_kernels,
)
from spotweld.frontend.rewrites.attention_match import Match, Operand
from spotweld.frontend.rewrites.splicing import Proxy, arguments, traced
from spotweld.ir.graph import reachable, slowest_first
from spotweld.ops import flash
from spotweld.options import Options
from spotweld.runtime.devices import gpu_at
from spotweld.torch_shim import graphs

Replacement = Callable[[Proxy], Any]
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_COPYING = ("contiguous", "reshape", "flatten")
_VARLEN_PARAMETERS = (
    "query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k", "is_causal", "scale",
    "window_size", "enable_gqa", "seqused_k", "block_table",
)  # fmt: skip


def _fills_tiles(operands: Sequence[Operand], dtype: torch.dtype) -> bool:
    is_long = min(nodes.hint(x.example.shape[-2]) for x in operands) >= flash.SMALLEST_BLOCK
    return operands[0].example.is_cuda and dtype in nodes.HALVES and is_long


def _memory_order(x: Tensor) -> list[int]:
    return slowest_first([nodes.hint(step) for step in x.stride()])


def _order_for_reader(node: fx.Node) -> list[int]:
    """The order in memory that makes a copy needless, as in `.transpose(1, 2).contiguous()`."""
    result, view = traced(node), node
    while (user := nodes.sole_user(view)) and calls.name_of(user) and not calls.writes(user):
        if graphs.storage_key(traced(user)) != graphs.storage_key(result):
            break
        view = user
    steps, wanted = ([*map(nodes.hint, traced(x).stride())] for x in (node, view))
    is_copied = user is not None and calls.out_of_place(user) in _COPYING
    if not is_copied or sorted(steps) != sorted(wanted) or steps[-1] != wanted[-1]:
        return _memory_order(result)
    return sorted(range(len(steps)), key=lambda dim: (wanted.index(steps[dim]), dim))


def _laid_out_like(x: Any, example: Tensor) -> Any:
    """If this copies, the reader copies back, and `drop_attention_round_trips` removes both."""
    order = _memory_order(example)
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


# Written out


def for_match(match: Match, options: Options) -> Replacement | None:
    scores, operands = match.scores, (match.query, match.key, match.value)
    # On a CPU, the libraries' GEMMs of halves may have instructions that ours lack.
    is_long = min(map(nodes.hint, scores.shape[-2:])) >= flash.BLOCK
    gains_on_cpu = scores.is_cpu and scores.dtype is torch.float32 and is_long
    if not flash.is_wanted(options, gains_on_cpu or _fills_tiles(operands, scores.dtype)):
        return None
    if not nodes.equal(match.query.example.shape[:-1], scores.shape[:-1]):
        return None
    is_double = any(getattr(traced(x), "dtype", None) is torch.float64 for x in match.steps)
    if is_double or not suits_kernels(operands, scores.dtype):
        return None
    program = ScoreProgram(match.steps[-1], match.steps[0])
    for step in match.steps:
        if step in match.skipped:
            program.places[step] = program.places[match.skipped[step]]
        elif step in match.function:
            program.add_call(step)
    is_generated = program.is_generated(scores.device, match.result.requires_grad)
    return partial(_written_out, match, program) if is_generated else None


def _written_out(match: Match, program: ScoreProgram, proxy: Proxy) -> Any:
    dtype, missing = match.scores.dtype, 4 - match.scores.dim()
    masks = [
        in_four_dimensions(proxy(x) if keeps else ~proxy(x), traced(x).dim())
        for x, keeps in match.masks
    ]
    allowed = reduce(torch.logical_and, masks) if masks else None
    wanted = _order_for_reader(match.steps[-1])
    order = [*range(missing), *(missing + match.order[dim] for dim in wanted)]
    operands, is_safe = (match.query, match.key, match.value), match.sinks is not None
    settings = match.scale, match.dropout, is_safe, "replace"
    both = attend(proxy, operands, dtype, program, allowed, order, *settings)
    result, lse = (x[(0,) * missing] for x in both)
    if match.sinks:
        # A sink takes its share of the weights, and that is all that it does.
        result = (result * torch.sigmoid(lse - proxy(match.sinks))).to(dtype)
    return _laid_out_like(result.permute(match.order), match.result)


# scaled_dot_product_attention


def for_library_call(node: fx.Node, options: Options) -> Replacement | None:
    if node.target is not F.scaled_dot_product_attention:
        return None
    named, result = arguments(node, *_PARAMETERS), traced(node)
    mask, scale, dropout = named.get("attn_mask"), named.get("scale"), named.get("dropout_p", 0.0)
    is_causal = named.get("is_causal", False)
    if any(isinstance(x, fx.Node) for x in (scale, dropout, is_causal)) or (mask and is_causal):
        return None
    tensors = [traced(x) for x in node.all_input_nodes]
    if not all(graphs.is_ordinary(x) and not x.is_nested for x in tensors):
        return None
    operands = [Operand(named[name], [0, 1, 2, 3]) for name in _PARAMETERS[:3]]
    if any(traced(x.node).dim() != 4 for x in operands) or not 0 <= dropout < 1:
        return None
    is_whole = nodes.equal(result.shape[:3], operands[0].example.shape[:3])
    if not is_whole or (dropout and options.numerics.eager_rng):
        return None
    program, is_boolean = ScoreProgram(node), bool(mask) and traced(mask).dtype is torch.bool
    if mask and not is_boolean:
        program.places[...] = "scores", 0
        program.add(node, "torch", "add", (..., mask), {})
    gains = _fills_tiles(operands, result.dtype) and _beats_library(node, program)
    if not (flash.is_wanted(options, gains) and suits_kernels(operands, result.dtype)):
        return None

    def replacement(proxy: Proxy) -> Any:
        allowed = in_four_dimensions(proxy(mask), traced(mask).dim()) if is_boolean else None
        if is_causal:
            given = (proxy(x.node) for x in operands[:2])
            rows, columns = (made(x, torch.arange, x.size(2), device=result.device) for x in given)
            allowed = (rows[:, None] >= columns)[None, None]
        hiding = "skip" if is_causal or result.is_cuda else "add"  # as for flex_attention
        settings = _order_for_reader(node), scale, dropout, True, hiding
        own, _ = attend(proxy, operands, result.dtype, program, allowed, *settings)
        return _laid_out_like(own, result)

    return replacement if program.is_generated(result.device, result.requires_grad) else None


def _beats_library(call: fx.Node, program: ScoreProgram) -> bool:
    """A library visits every block, and stores a trained bias's gradient for each of the batch."""
    named, result = arguments(call, *_PARAMETERS), traced(call)
    mask, gpu = traced(named.get("attn_mask")), gpu_at(result.device)
    if mask is not None and mask.is_floating_point():
        # torch has no fused kernel for a bias that does not lie along the keys.
        is_across = mask.dim() and not any(
            nodes.equal([n], [1]) for n in (mask.shape[-1], mask.stride(-1))
        )
        if is_across or (mask.requires_grad and result.requires_grad):
            return True
    if not gpu.has_wgmma:
        return False
    sizes = [*result.shape[:3], *traced(named["key"]).shape[2:]]

    def wins_plain(is_causal: bool) -> bool:
        hints, is_trained = list(map(nodes.hint, sizes)), result.requires_grad
        drops = bool(named.get("dropout_p"))
        wins = flash.beats_library(hints, is_causal, is_trained, drops, gpu.multiprocessors)
        return wins or not nodes.are_fixed(sizes)  # for each new shape, cuDNN makes a plan

    if mask is None:
        return wins_plain(named.get("is_causal", False))
    if mask.dtype is torch.bool:
        return wins_plain(False) or not _becomes_a_flag(named["attn_mask"]) or wins_plain(True)
    return len(program.steps) > 1 or all(nodes.equal([n], [1]) for n in mask.shape[-2:-1])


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


# varlen_attn


def for_varlen_call(node: fx.Node, options: Options) -> Replacement | None:
    """The sequences become one, under a mask. It gives the result and the log-sum-exp."""
    if str(torch_shim.family(node.target)) != "torch_attn._varlen_attn":
        return None
    named = arguments(node, *_VARLEN_PARAMETERS)
    settings: Any = [
        named.get("is_causal"),
        named.get("scale"),
        *(named.get("window_size") or (-1, -1)),
    ]
    if named.get("seqused_k") or named.get("block_table") or not named["cu_seq_k"]:
        return None
    if any(isinstance(x, fx.Node) for x in settings) or any(
        user.target is not operator.getitem or (user.args[1] == 2 and user.users)
        for user in node.users
    ):
        return None
    operands = [Operand(named[name], [1, 0, 2]) for name in _PARAMETERS[:3]]
    example = traced(named["query"])
    gains = _fills_tiles(operands, example.dtype) and gpu_at(example.device).has_wgmma
    if not (flash.is_wanted(options, gains) and suits_kernels(operands, example.dtype)):
        return None
    is_causal, scale, left, right = settings

    def replacement(proxy: Proxy) -> Any:
        query, key, query_ends, key_ends = (
            proxy(named[x]) for x in ("query", "key", "cu_seq_q", "cu_seq_k")
        )
        rows, columns = (
            made(x, torch.arange, x.size(0), device=example.device) for x in (query, key)
        )
        sequence = (rows[:, None] >= query_ends[1:-1]).sum(-1)
        low, high = key_ends[sequence].long(), key_ends[sequence + 1].long()
        # A sequence's last query is level with its last key.
        level = rows - query_ends[sequence + 1] + high
        if is_causal or right >= 0:
            high = torch.minimum(high, level + (1 if is_causal else right + 1))
        if left >= 0:
            low = torch.maximum(low, level - left)
        low, high = low.int(), high.int()
        allowed = ((columns.int() >= low[:, None]) & (columns.int() < high[:, None]))[None, None]
        order = [0, *(1 + [1, 0, 2][dim] for dim in _memory_order(traced(node)[0]))]
        program = ScoreProgram(node)
        given = proxy, operands, example.dtype, program, allowed, order, scale
        result, lse = attend(*given, hiding="isolate")
        return result[0].transpose(0, 1), lse[0, :, :, 0].detach()

    return replacement
