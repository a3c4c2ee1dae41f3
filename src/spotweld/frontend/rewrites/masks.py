"""Replaces an attention mask that is a constant by what it means."""

from __future__ import annotations

import math

import torch
from torch import fx

from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.causal_nans import keep_nans
from spotweld.frontend.rewrites.constants import Constants
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ops import library
from spotweld.ops.flash_decoding import CUDNN_FALSE
from spotweld.torch_shim import graphs


def attention_calls(edit: Editor) -> list[tuple[fx.Node, list[fx.Node]]]:
    """Each forward call with its backward calls. One whose other pass is elsewhere is left out."""
    found = []
    for node in edit.each():
        if library.is_attention(node.target) and "backward" not in node.target.__name__:
            saved = [item for item in node.users if item.args[1] != 0]
            backward = {user for item in saved for user in nodes.readers(item)}
            if all(library.is_attention(user.target) for user in backward):
                found.append((node, sorted(backward)))
    return found


def simplify_masks(edit: Editor) -> None:
    """With the causal flag a library skips half of its work, and reads no mask."""
    calls = attention_calls(edit)
    constants = Constants(edit) if calls else None
    meanings: dict[object, str | None] = {}
    for forward, backward in calls:
        named = graphs.named_arguments(forward)
        name = "attn_mask" if "attn_mask" in named else "attn_bias"
        mask, lengths = named.get(name), [example(named[x]).shape[-2] for x in ("query", "key")]
        if not constants or mask not in constants.nodes or not nodes.are_fixed(lengths):
            continue
        # Each layer converts the shared mask anew, so equal masks are told by their recipe.
        hidden = _hidden_score(constants.steps(mask), forward)
        recipe = (constants.recipe(mask), hidden, *lengths)
        if recipe not in meanings:
            meanings[recipe] = _meaning(constants.value(mask), hidden, *lengths)
        if meanings[recipe] is None:
            continue
        edit.note(f"{meanings[recipe]} attention mask", forward)
        if meanings[recipe] == "causal" and not named["is_causal"]:
            keep_nans(edit, forward, backward)
        changes = {name: None, "is_causal": named["is_causal"] or meanings[recipe] == "causal"}
        for call in (forward, *backward):
            values = graphs.named_arguments(call)
            call.args, call.kwargs = graphs.arranged(call.target, values | changes)
            if values[name] is not None and not graphs.is_erased(values[name]):
                edit.erase(values[name])


def _hidden_score(steps: list[fx.Node], call: fx.Node) -> float:
    """Any finite number of the user's own is outweighed by a large enough score."""
    source = call.meta.get("source_fn_stack")
    conversions = (step for step in steps if step.target is aten.where.self)
    was_boolean = source and any(x.meta.get("source_fn_stack") == source for x in conversions)
    return CUDNN_FALSE if was_boolean and "cudnn" in call.target.__name__ else -math.inf


def _meaning(mask: torch.Tensor | None, hidden: float, queries: int, keys: int) -> str | None:
    if mask is None or not mask.is_floating_point() or not mask.numel():
        return None
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    if not mask.any():
        return "empty"
    if queries != keys or mask.shape[-2:] != (queries, keys):
        return None
    causal = torch.full((queries, keys), hidden, dtype=mask.dtype, device=mask.device).triu(1)
    return "causal" if torch.equal(mask.clamp(min=hidden), causal.expand_as(mask)) else None
