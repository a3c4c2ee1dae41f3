"""The rewrites, in order."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend import nodes
from spotweld.frontend.rewrites import hooks
from spotweld.frontend.rewrites.attention import rewrite_attention
from spotweld.frontend.rewrites.complexes import spell_out_complex_arithmetic
from spotweld.frontend.rewrites.constants import choose_constant_branches, fold_constants
from spotweld.frontend.rewrites.convolution_gradients import split_convolution_gradients
from spotweld.frontend.rewrites.depthwise import spell_out_depthwise
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.huge_results import recompute_huge_results
from spotweld.frontend.rewrites.layout import use_channels_last
from spotweld.frontend.rewrites.masks import simplify_masks
from spotweld.frontend.rewrites.nested_regions import inline_regions, region_bodies
from spotweld.frontend.rewrites.padded_logits import pad_logits, save_with_padding
from spotweld.frontend.rewrites.permutations import gather_by_inverse_permutation
from spotweld.frontend.rewrites.pool_indices import narrow_pool_indices
from spotweld.frontend.rewrites.simplify import (
    cse,
    dce,
    drop_attention_round_trips,
    drop_copies,
    drop_round_trips,
)
from spotweld.frontend.rewrites.splicing import may_choose_kernels
from spotweld.frontend.rewrites.splits import cancel_splits
from spotweld.frontend.rewrites.upsampling import broadcast_upsampling
from spotweld.ir.graph import Origin
from spotweld.ops.context import Setting
from spotweld.options import Options
from spotweld.runtime.weight_writes import is_watchable
from spotweld.torch_shim import graphs

# Each with its switch.
Rewrites = Sequence[tuple[Callable[[Editor], None], str]]

# These change what the forward pass saves, so they see both passes together.
_JOINT: Rewrites = (
    (choose_constant_branches, "simplify"),
    (simplify_masks, "attention"),
    (drop_attention_round_trips, "attention"),
    (spell_out_depthwise, "depthwise"),
    (narrow_pool_indices, "patterns"),
    (gather_by_inverse_permutation, "patterns"),
    (use_channels_last, "layout"),
    (split_convolution_gradients, "patterns"),
    (save_with_padding, "pad_matmul"),
)
_SEPARATE: Rewrites = (
    (dce, "simplify"),
    (spell_out_complex_arithmetic, "patterns"),
    (cancel_splits, "patterns"),
    (drop_copies, "simplify"),
    (drop_round_trips, "simplify"),
    (cse, "simplify"),
    (fold_constants, "simplify"),
)
# The rewrites of structured ops that move work past other work.
_MOVING = ("epilogues", "batch_ops", "fold_batch_norm")


class Rewriter:
    """Rewrites one graph of Dynamo's, and then the ATen graphs that it becomes."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._applied: list[Origin] = []
        self._weights: set[int] = set()
        self.is_training = False

    def before_autograd(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        rewrite = self.options.rewrite
        if rewrite.freeze:
            pairs = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
            self._weights = {at for at, pair in pairs if graphs.is_weight(*pair)}
            self._leave_out_shared_weights(inputs)
        for hook in rewrite.pre_grad_passes:
            self._applied.append(hooks.run_pass(hook, module.graph))
            module.recompile()
        # Before inlining, since a shared body has the fake values of only one of its calls.
        for part in (*region_bodies(module), module):
            self._replace_calls(part)
        inline_regions(module)

    def _leave_out_shared_weights(self, inputs: Sequence[Any]) -> None:
        plain = [
            at for at in self._weights if type(inputs[at]) in (torch.Tensor, torch.nn.Parameter)
        ]
        if shared := {at for at in plain if not is_watchable(inputs[at])}:
            self._weights -= shared
            warnings.warn(
                f"spotweld: rewrite.freeze leaves out {len(shared)} weights whose memory is not"
                " torch's alone, such as a loaded file's or a NumPy array's, since writes to it"
                " cannot be seen; `weight.data = weight.data.clone()` lets one be frozen",
                stacklevel=1,
            )

    def _replace_calls(self, module: fx.GraphModule) -> None:
        applied = list(broadcast_upsampling(module)) if self.options.rewrite.patterns else []
        if self.options.wants_rewrite("attention") and may_choose_kernels(module):
            applied += rewrite_attention(module, self.options)
        if self.options.wants_rewrite("pad_matmul"):
            applied += pad_logits(module, self.options)
        if applied:
            self._applied += applied
            module.recompile()

    def before_partition(self, joint: fx.GraphModule) -> None:
        self.is_training = True
        edit = Editor(joint, self.options)
        with torch_shim.real_tensors():
            self._apply(_JOINT, edit)
            recompute_huge_results(edit)
        self._applied += edit.applied

    def after_autograd(self, module: fx.GraphModule) -> Setting:
        """Returns what the graph's structured ops are lowered by, with the rewrites so far."""
        edit, options = Editor(module, self.options), self.options
        hooks.run_aten_passes(edit, options.rewrite.passes)
        if not self.is_training:
            self._apply(_JOINT, edit)
        inputs = [] if self.is_training else module.graph.find_nodes(op="placeholder")
        if _writes_last(module.graph):
            self._apply(_SEPARATE, edit)
        else:
            options, inputs = options.updated({f"rewrite.{name}": False for name in _MOVING}), []
        hooks.run_aten_passes(edit, options.rewrite.late_passes)
        weights = {
            at
            for at, node in enumerate(inputs)
            if graphs.dynamo_position(node) in self._weights and node not in edit.overwritten
        }
        applied, self._applied = self._applied + edit.applied, []
        return Setting(options, weights=weights, applied=applied)

    def _apply(self, rewrites: Rewrites, edit: Editor) -> None:
        for rewrite, switch in rewrites:
            if self.options.wants_rewrite(switch):
                rewrite(edit)


def _writes_last(graph: fx.Graph) -> bool:
    """Whether nothing is computed after an input is overwritten, so that work may move."""
    has_written = False
    for node in graph.nodes:
        if torch_shim.writes_arguments(node.target):
            has_written = True
        elif has_written and node.op == "call_function" and not nodes.is_view(node):
            return False
    return True
