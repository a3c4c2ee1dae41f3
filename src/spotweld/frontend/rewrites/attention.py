"""Chooses what runs each attention of Dynamo's graph: our own kernels, a library, or its steps."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from spotweld.frontend.rewrites import generated_attention, sdpa_match
from spotweld.frontend.rewrites.attention_match import Match, match_at
from spotweld.frontend.rewrites.broadcast_masks import lay_out_masks
from spotweld.frontend.rewrites.merged_heads import twins
from spotweld.frontend.rewrites.splicing import splice
from spotweld.ir.graph import Origin
from spotweld.options import Options
from spotweld.torch_shim import graphs


def rewrite_attention(module: fx.GraphModule, options: Options) -> Iterator[Origin]:
    for node in list(module.graph.nodes):
        for way in (generated_attention.for_library_call, generated_attention.for_varlen_call):
            if not graphs.is_erased(node) and (replacement := way(node, options)):
                yield splice("attention generated", node, replacement)
    yield from lay_out_masks(module, options)
    for twin in twins(module.graph):
        if (match := match_at(twin.last)) and (origin := _replace(match, options)):
            twin.adopt()
            yield origin
        else:
            twin.discard()
    for node in list(module.graph.nodes):
        if (match := match_at(node)) and (origin := _replace(match, options)):
            yield origin


def _replace(match: Match, options: Options) -> Origin | None:
    if match.dropout and options.numerics.eager_rng:
        return None  # fused kernels draw in another order
    ways = [generated_attention.for_match, sdpa_match.for_match]
    # A GPU's library needs further passes to keep NaNs. A CPU's is quicker than our kernels.
    found = (way(match, options) for way in (ways if match.scores.is_cuda else ways[::-1]))
    if not (replacement := next(filter(None, found), None)):
        return None
    origin = splice("spelled-out attention", match.steps[-1], replacement)
    for step in reversed(match.steps[:-1]):
        step.graph.erase_node(step)
    return origin
