"""Builds generated attention from `flex_attention`, and from our operator for matched attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend import attention_op, score_programs
from spotweld.frontend.hidden_nans import poison_of_scores, poisoned, unless_empty
from spotweld.frontend.lowering import Unsupported
from spotweld.frontend.vmap import RANK, Vmap
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Constant, Node, Shape, positions
from spotweld.ir.index import ONE, ZERO
from spotweld.ir.structured import Placed
from spotweld.ir.terms import Term, where
from spotweld.ir.tiles import Block
from spotweld.ops import flash, operands
from spotweld.ops.block_masks import visits_for
from spotweld.ops.flash import LOG2_E, Flash, TableGradient, Visits

aten = torch.ops.aten
_WHOLE_LENGTH = 1 << 30  # the block size of a flex_attention without a BlockMask
_SPREADING = "replace", "add"  # the ways of hiding a score after which eager still reads its value


@dataclass(frozen=True)
class Site:
    """One call. Its tensors are Placed, and its integers may be sizes."""

    builder: GraphBuilder
    layouts: list[Shape]  # the strides of the tensors that it returns
    # Translates what some nodes of a sub-graph need. Gives its inputs, and their values.
    lower: Callable[[fx.GraphModule, Any], tuple[list[Any], Any]]
    fixed: list[int]  # a BlockMask's block size


def builder_for(node: fx.Node) -> Callable[..., Any] | None:
    is_higher_order = getattr(node.target, "namespace", "") == "higher_order"
    return _BUILDERS.get(node.target.__name__ if is_higher_order else node.target)


def block_size_of(node: fx.Node) -> list[int]:
    """A symbolic one is guarded on."""
    at = {"flex_attention": 4, "flex_attention_backward": 9}.get(node.target.__name__)
    sizes = node.args[at][-3:-1] if at else ()
    return [int(x.meta["val"] if isinstance(x, fx.Node) else x) for x in sizes]


def _checked(query: Any, key: Any, value: Any) -> None:
    if not all(isinstance(x, Placed) and x.dtype is query.dtype for x in (query, key, value)):
        raise Unsupported("its operands differ in type")
    widths = [x.shape[3].constant for x in (query, value)]
    if reason := flash.obstacle(query.dtype, widths, query.device):
        raise Unsupported(reason)
    if ZERO in (*query.shape, *value.shape):
        raise Unsupported("it is empty")


def _vector(builder: GraphBuilder, column: Node) -> Node:
    return builder.reshape(column, column.shape[:3])


# flex_attention


def _applied(
    site: Site,
    query: Placed,
    shape: Shape,
    module: fx.GraphModule,
    wanted: Any,
    scores: Sequence[Node],
    captured: Sequence[Any],
) -> tuple[Vmap, Any]:
    """torch orders a function's inputs so: the score, four positions, a gradient, and the rest."""
    builder, (inputs, values) = site.builder, site.lower(module, wanted)
    places = []
    for dim in range(RANK):
        own = tuple(size if at == dim else ONE for at, size in enumerate(shape))
        places.append(builder.cast(builder.iota(positions(own)[dim], query.device, own), DType.I32))
    whole = [
        builder.broadcast(operands.readable(x), (ONE,) * RANK + x.shape)
        if isinstance(x, Placed)
        else x
        for x in captured
    ]
    given = dict(zip(inputs, [*scores[:1], *places, *scores[1:], *whole], strict=True))
    wide = [x for x, outer in given.items() if any(outer is score for score in scores)]
    return Vmap(builder, query.device, given, wide), values


def _results_of(module: fx.GraphModule) -> list[Any]:
    (returned,) = module.graph.output_node().args
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def _flash_of(
    site: Site,
    matrices: Sequence[Placed],
    score_mod: Any,
    mask_mod: Any,
    scale: Any,
    *captured: Any,
) -> Flash:
    query, key, value = matrices
    _checked(query, key, value)
    if not isinstance(scale, int | float):
        raise Unsupported("its scale is symbolic")
    if any(size % flash.SMALLEST_BLOCK for size in site.fixed):
        raise Unsupported(f"its BlockMask's blocks are no multiples of {flash.SMALLEST_BLOCK}")
    plain = Flash(site.builder, query, key, value, scale)

    def call(module: fx.GraphModule, own: Sequence[Any], *scores: Node) -> Node:
        vmap, result = _applied(
            site, query, plain.shape, module, _results_of(module)[0], scores, own
        )
        return vmap[result]

    mask = site.builder.cast(call(mask_mod, captured[1]), DType.BOOL)
    is_identity = _results_of(score_mod)[0] is next(iter(score_mod.graph.nodes))
    return replace(
        plain,
        function=None if is_identity else partial(call, score_mod, captured[0]),
        mask=None if isinstance(mask, Constant) and mask.value else mask,
        block=plain.block if _WHOLE_LENGTH in site.fixed else (site.fixed[0], site.fixed[1]),
    )


def _listed(site: Site, lists: Sequence[Placed | None]) -> Visits:
    """A BlockMask has the count and the numbers of its partial blocks, then of its full ones."""
    builder, found = site.builder, []
    for kind, (counts, numbers) in ((Block.PARTIAL, lists[:2]), (Block.FULL, lists[2:4])):
        if counts and numbers and _WHOLE_LENGTH not in site.fixed:
            count = builder.reshape(operands.readable(counts), (*counts.shape, ONE))
            most = builder.cast(
                builder.iota(numbers.shape[3], count.device, count.shape), count.dtype
            )
            kinds = builder.constant(kind, DType.I32, count.device, (ONE,) * RANK)
            found.append((builder.map("min", count, most), operands.readable(numbers), kinds))
    return found


def _spreads_nans(attend: Flash) -> bool:
    """Eager's flex_attention is dense. On a GPU, the passes to follow it would cost too much."""
    return bool(attend.mask) and attend.query.device == "cpu"


def _flex(site: Site, *args: Any) -> list[Node]:
    *matrices, score_mod, blocks, scale, _, for_scores, for_mask = args
    attend = _flash_of(site, matrices, score_mod, blocks[-1], scale, for_scores, for_mask)
    result, top, total = attend.forward(empty_rows=0)
    if _spreads_nans(attend):
        result = Term(site.builder, poisoned(site.builder, result.node, attend.value.memory))
    top *= attend.rate * LOG2_E
    lse = where(top.apply("eq", math.inf), top, top + total.apply("log2"))
    values = result.to(attend.query.dtype), lse, top
    layouts = [site.layouts[0], *((*strides, ONE) for strides in site.layouts[1:])]
    out, *rows = attend.results([x.node for x in values], layouts, _listed(site, blocks[2:6]))
    return [out, *(_vector(site.builder, x) for x in rows)]


def _flex_backward(site: Site, *args: Any) -> list[Any]:
    *matrices, out, lse, upstream, of_lse, score_mod, joint, blocks, scale, _, captured, more = args
    builder = site.builder
    attend = _flash_of(site, matrices, score_mod, blocks[-1], scale, captured, more)
    of_scores, _, _, _, _, *of_captured = _results_of(joint)
    terms = [list(_scattered(x)) if x else [] for x in of_captured]

    def derivative(scores: Node, gradient: Node) -> tuple[Node, list[TableGradient]]:
        wanted = [of_scores, terms]
        vmap, (through, lowered) = _applied(
            site, attend.query, attend.shape, joint, wanted, (scores, gradient), captured
        )
        tables = []
        for table, own in zip(captured, lowered, strict=True):
            for picks, values in own:
                if len(picks) != len(table.shape) or any(x.shape for x in (*picks, values)):
                    raise Unsupported("a trained tensor is indexed in several steps")
                picks = [builder.broadcast(vmap[x], attend.shape) for x in picks]
                tables.append(
                    TableGradient(table.shape, *vmap.index(picks, table.shape), vmap[values])
                )
        if tables and torch.are_deterministic_algorithms_enabled() and scores.device != "cpu":
            raise Unsupported("deterministic mode rules out the atomics of a trained tensor")
        return vmap[through] if through else builder.full_like(scores, 0), tables

    upstream = upstream or operands.placed(builder, builder.full_like(out, 0))
    of_lse = of_lse and (Term(builder, of_lse.value) * LOG2_E).node
    dq, dk, dv, *sums = attend.backward(
        upstream,
        flash.delta_of(builder, out.value, upstream.value, of_lse),
        None,
        flash.as_column(builder, operands.readable(lse)),
        derivative if attend.function else None,
        (_listed(site, blocks[2:6]), _listed(site, blocks[6:10])),
        site.layouts[:3],
    )
    if _spreads_nans(attend):
        weights = unless_empty(builder, flash.as_column(builder, operands.readable(lse)))
        dq, dk = (
            poisoned(builder, dq, attend.key.memory),
            poisoned(builder, dk, attend.query.memory),
        )
        dv = poisoned(builder, dv, upstream.memory, weights)
    rest = iter(Term(builder, x) for x in sums)
    tables = [
        sum((next(rest) for _ in own[1:]), next(rest)).to(table.dtype).node if own else None
        for table, own in zip(captured, terms, strict=True)
    ]
    return [dq, dk, dv, tables]


def _scattered(gradient: fx.Node) -> Iterator[list[Any]]:
    """The terms of a captured tensor's gradient, each as its indices and its value."""
    if "zeros_and_scatter" in str(gradient.target):
        yield list(gradient.args[1:])
    elif not gradient.meta["val"].dim():
        yield [[], gradient]
    elif gradient.target is aten.add.Tensor or torch_shim.family(gradient.target) is aten._to_copy:
        for term in gradient.args:
            yield from _scattered(term)
    else:
        raise Unsupported("a trained tensor is not read by plain indexing")


# Written-out attention, and scaled_dot_product_attention with a mask


def _program_of(
    site: Site, matrices: Sequence[Placed], hiding: str, *settings: Any
) -> tuple[Flash, Any]:
    """Also gives the derivative, as a function of which captured tensors want a gradient."""
    (query, key, value), (captured, allowed, seed, program, scale, dropout) = matrices, settings
    builder = site.builder
    _checked(query, key, value)

    def call(wanted: Sequence[bool] | None, *scores: Node) -> list[Node]:
        module = score_programs.traced(program, tuple(x.dtype for x in captured), wanted)
        inputs, values = site.lower(module, _results_of(module))
        read = [builder.cast(operands.readable(x), x.dtype.compute) for x in captured]
        vmap = Vmap(builder, query.device, dict(zip(inputs, [*scores, *read], strict=True)), ())
        return [vmap[x] for x in values]

    def derivative(wanted: Sequence[bool], *scores: Node) -> tuple[Node, list[TableGradient]]:
        (through, *others), own = call(tuple(wanted), *scores), positions(attend.shape)
        shapes = (x.shape for x, is_wanted in zip(captured, wanted, strict=True) if is_wanted)
        return through, [
            TableGradient(
                shape, tuple(ZERO if n == 1 else own[d] for d, n in enumerate(shape)), [], x
            )
            for shape, x in zip(shapes, others, strict=True)
        ]

    attend = Flash(
        builder, query, key, value, scale,
        function=(lambda scores: call(None, scores)[0]) if program else None,
        mask=allowed and _unexpanded(builder, allowed),
        dropout=(dropout, seed.value) if seed else None,
        is_isolated=hiding == "isolate",
    )  # fmt: skip
    return attend, derivative


def _unexpanded(builder: GraphBuilder, x: Placed) -> Node:
    value = operands.readable(x)
    for dim, stride in enumerate(x.memory.strides):
        value = builder.slice(value, dim, ZERO, ONE) if stride == 0 else value
    return value


def _matched(site: Site, query: Placed, key: Placed, value: Placed, *rest: Any) -> list[Node]:
    builder, (*settings, is_safe, hiding, _) = site.builder, rest
    attend, _ = _program_of(site, (query, key, value), hiding, *settings)
    result, top, total = attend.forward(empty_rows=0 if is_safe else math.nan)
    visits = visits_for(attend)[0]
    if attend.mask and hiding == "add":
        rows = poison_of_scores(builder, query.memory, key.memory, attend.scale)
        result += Term(builder, builder.broadcast(rows.node, result.node.shape))
        total += rows
    if attend.mask and hiding in _SPREADING:
        result = Term(builder, poisoned(builder, result.node, value.memory))
    lse = top * attend.rate + total.apply("log")
    outputs = [x.node for x in (result.to(query.dtype), lse, top, total.apply("log2"))]
    return attend.results(outputs, site.layouts, visits)


def _matched_backward(site: Site, upstream: Any, of_lse: Any, *rest: Any) -> list[Node]:
    out, top, log2_total, wanted, query, key, value, *settings, is_safe, hiding = rest
    builder = site.builder
    attend, derivative = _program_of(site, (query, key, value), hiding, *settings)
    of_lse = of_lse and _vector(builder, of_lse.value)
    delta = flash.delta_of(builder, out.value, upstream.value, of_lse)
    dq, dk, dv, *sums = attend.backward(
        upstream,
        delta,
        operands.readable(top),
        operands.readable(log2_total),
        partial(derivative, wanted) if attend.function else None,
        visits_for(attend),
        site.layouts[:3],
    )
    if attend.mask and hiding in _SPREADING:
        weights = unless_empty(builder, log2_total.memory) if is_safe else log2_total.memory
        dq, dk = poisoned(builder, dq, key.memory), poisoned(builder, dk, query.memory)
        dv = poisoned(builder, dv, upstream.memory, weights)
    if attend.mask and hiding == "add":  # a hidden score has a gradient too, of zero times this
        rows = Term(builder, builder.broadcast(delta, dq.shape))
        dq = (Term(builder, dq) + (rows - rows)).to(dq.dtype).node
        dk = poisoned(builder, dk, delta)
    trained = (x for x, is_wanted in zip(settings[0], wanted, strict=True) if is_wanted)
    return [dq, dk, dv, *(builder.cast(x, own.dtype) for x, own in zip(sums, trained, strict=True))]


_BUILDERS: dict[Any, Callable[..., Any]] = {
    "flex_attention": _flex,
    "flex_attention_backward": _flex_backward,
    attention_op.forward: _matched,
    attention_op.backward: _matched_backward,
}
