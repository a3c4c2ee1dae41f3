"""The operator that carries matched attention through autograd, which no Graph node can do.

Compiled graphs never call the definitions here. They serve `verify`, repro scripts and the like.
All tensors have four dimensions, and the captured ones broadcast to the scores.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from spotweld.frontend import score_programs

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor[] captured, Tensor? allowed, Tensor? seed,"
    " str program, float scale, float dropout, bool is_safe, str hiding"
)
_library = torch.library.Library("spotweld", "FRAGMENT")
# With `is_safe`, a row with no key gives zeros and not NaN. `hiding` is what eager does with a
# hidden score, which decides where NaNs spread: "skip" its block, "replace" it, "add" minus
# infinity, or "isolate" sequences. `order` is the result's, in memory. The other results are the
# log-sum-exp, and two parts of it that only the backward pass reads.
_library.define(f"attention({_OPERANDS}, int[] order) -> (Tensor, Tensor, Tensor, Tensor)")
_library.define(
    "attention_backward(Tensor upstream, Tensor? of_lse, Tensor result, Tensor top,"
    f" Tensor log2_total, bool[] wanted, {_OPERANDS}) -> Tensor[]"
)
forward = torch.ops.spotweld.attention.default
backward = torch.ops.spotweld.attention_backward.default


def _dense(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    captured, allowed, seed, program, scale, dropout, is_safe, hiding = rest
    query, key, value, *captured = (
        x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x
        for x in (query, key, value, *captured)
    )
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = score_programs.run(program, query @ key.mT * scale, *captured)
    if allowed is not None:
        scores = scores.where(allowed, scores - math.inf if hiding == "add" else -math.inf)
    top = scores.detach().amax(-1, keepdim=True)
    is_empty = (top == -math.inf) & is_safe
    terms = (scores - top.where(~is_empty, 0)).exp()
    total = terms.sum(-1, keepdim=True)
    weights = terms / total.where(~is_empty, 1)
    if seed is not None:
        generator = torch.Generator(seed.device).manual_seed(int(seed))
        drawn = torch.rand(weights.shape, generator=generator, device=seed.device)
        weights = weights * (drawn >= dropout) / (1 - dropout)
    lse = top + total.where(~is_empty, 1).log()
    return weights @ value, lse, top if program else top / scale, total.log2()


@torch.library.register_fake(forward, lib=_library)
def _empty_results(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows, wide = query.shape[:3], torch.promote_types(query.dtype, torch.float32)
    kind = {"dtype": query.dtype, "device": query.device}
    result = torch.empty_permuted((*rows, value.shape[3]), rest[-1], **kind)
    return result, *(query.new_empty((*rows, 1), dtype=wide) for _ in range(3))


@torch.library.impl("spotweld::attention", "default", lib=_library)
def _forward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(map(Tensor.copy_, _empty_results(*args), _dense(*args[:-1])))


def _trained(wanted: list[bool], *operands: Any) -> list[Tensor]:
    return [*operands[:3], *(x for x, own in zip(operands[3], wanted, strict=True) if own)]


@torch.library.register_fake(backward, lib=_library)
def _empty_gradients(*args: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x in _trained(*args[5:])]


@torch.library.impl("spotweld::attention_backward", "default", lib=_library)
def _backward(upstream: Tensor, of_lse: Tensor | None, *args: Any) -> list[Tensor]:
    wanted, *operands = args[3:]

    def attend(query: Tensor, key: Tensor, value: Tensor, *tables: Tensor) -> tuple[Tensor, ...]:
        rest = iter(tables)
        captured = [next(rest) if own else x for x, own in zip(operands[3], wanted, strict=True)]
        return _dense(query, key, value, captured, *operands[4:])[:2]

    (result, lse), pull = torch.func.vjp(attend, *_trained(wanted, *operands))
    gradients = pull(
        (upstream.to(result.dtype), torch.zeros_like(lse) if of_lse is None else of_lse)
    )
    return list(map(Tensor.copy_, _empty_gradients(upstream, of_lse, *args), gradients))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    result, _, top, log2_total = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(top, log2_total)
    ctx.save_for_backward(result, top, log2_total, *inputs[:3], *inputs[4:6], *inputs[3])
    ctx.settings = inputs[6:-1]


def _differentiate(ctx: Any, upstream: Tensor | None, of_lse: Tensor | None, *_: Any) -> Any:
    result, top, log2_total, query, key, value, allowed, seed, *captured = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[3])
    upstream = torch.zeros_like(result) if upstream is None else upstream
    dq, dk, dv, *tables = backward(
        upstream, of_lse, result, top, log2_total, wanted, query, key, value, captured, allowed,
        seed, *ctx.settings,
    )  # fmt: skip
    rest = iter(tables)
    return dq, dk, dv, [next(rest) if own else None for own in wanted], *[None] * 8


torch.library.register_autograd(forward, _differentiate, setup_context=_save, lib=_library)
