"""The rewrites, in order."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spotweld.frontend import torch_private
from spotweld.frontend.rewrites import hooks, nodes
from spotweld.frontend.rewrites.attention_operands import read_slices_in_place, share_heads
from spotweld.frontend.rewrites.batch_norms import fold_batch_norms
from spotweld.frontend.rewrites.broadcast_masks import lay_out_masks
from spotweld.frontend.rewrites.complexes import spell_out_complex_arithmetic
from spotweld.frontend.rewrites.constants import choose_constant_branches, fold_constants
from spotweld.frontend.rewrites.convolution_calls import fuse_convolutions
from spotweld.frontend.rewrites.depthwise import spell_out_depthwise
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.epilogues import fuse_epilogues
from spotweld.frontend.rewrites.freezing import Preparation, freeze
from spotweld.frontend.rewrites.layout import use_channels_last
from spotweld.frontend.rewrites.masks import simplify_masks
from spotweld.frontend.rewrites.nested_regions import inline_regions, region_bodies
from spotweld.frontend.rewrites.packing import pack_weights
from spotweld.frontend.rewrites.padding import pad_products
from spotweld.frontend.rewrites.patches import gather_patches
from spotweld.frontend.rewrites.pool_indices import narrow_pool_indices
from spotweld.frontend.rewrites.siblings import batch_siblings
from spotweld.frontend.rewrites.simplify import (
    drop_copies,
    drop_dead_code,
    drop_round_trips,
    merge_common_subexpressions,
)
from spotweld.frontend.rewrites.spelled_attention import fuse_spelled_attention
from spotweld.frontend.rewrites.splits import cancel_splits
from spotweld.frontend.rewrites.transposes import absorb_transposes
from spotweld.frontend.rewrites.upsampling import broadcast_upsampling
from spotweld.frontend.torch_private import graphs
from spotweld.ir.graph import Origin
from spotweld.options import Options
from spotweld.runtime.weight_writes import is_watchable

# Each with the options of which one must be on.
Rewrites = Sequence[tuple[Callable[[Editor], None], str]]

# These change what the forward pass saves, so they see both passes together.
_JOINT: Rewrites = (
    (choose_constant_branches, "simplify"),
    (simplify_masks, "attention"),
    (spell_out_depthwise, "depthwise"),
    (narrow_pool_indices, "patterns"),
    (use_channels_last, "layout"),
)
_SEPARATE: Rewrites = (
    (drop_dead_code, "simplify"),
    (spell_out_complex_arithmetic, "patterns"),
    (cancel_splits, "patterns"),
    (share_heads, "attention"),
    (drop_copies, "simplify"),
    (drop_round_trips, "simplify"),
    (merge_common_subexpressions, "simplify"),
    (fold_constants, "simplify"),
    (absorb_transposes, "patterns"),
    (gather_patches, "conv_patches"),
    (fold_batch_norms, "fold_batch_norm"),
    (fuse_convolutions, "epilogues conv_as_matmul"),
    (pad_products, "pad_matmul"),
    (fuse_epilogues, "epilogues"),
    (batch_siblings, "batch_ops"),
    (read_slices_in_place, "batch_ops"),
    (pack_weights, "pack_weights"),
)
# These round in other places than eager.
_ROUNDING = ("attention", "fold_batch_norm", "epilogues", "depthwise")


class Rewriter:
    """Rewrites one graph of Dynamo's, and then the ATen graphs that it becomes."""

    def __init__(self, options: Options) -> None:
        if options.numerics.round_every_op:
            automatic = [name for name in _ROUNDING if getattr(options.rewrite, name) == "auto"]
            options = options.updated({f"rewrite.{name}": False for name in automatic})
        self.options = options
        self._applied: list[Origin] = []
        self._weights: set[int] = set()
        self.is_training = False
        self.read_weights: list[int] = []  # the inputs that the latest graph reads and leaves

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
        rewrite = self.options.rewrite
        if rewrite.patterns:
            self._applied += broadcast_upsampling(module)
        if rewrite.attention:
            self._applied += lay_out_masks(module, self.options)
            self._applied += fuse_spelled_attention(module, self.options)

    def before_partition(self, joint: fx.GraphModule) -> None:
        self.is_training = True
        edit = Editor(joint, self.options)
        with torch_private.real_tensors():
            self._apply(_JOINT, edit)
        self._applied += edit.applied

    def after_autograd(self, module: fx.GraphModule) -> tuple[list[Origin], Preparation | None]:
        """The rewrites since the last graph, and what freezing has taken out of this one."""
        inputs = [] if self.is_training else module.graph.find_nodes(op="placeholder")
        weights = [x for x in inputs if graphs.dynamo_position(x) in self._weights]
        edit = Editor(module, self.options, weights)
        hooks.run_aten_passes(edit, self.options.rewrite.passes)
        if not self.is_training:
            self._apply(_JOINT, edit)
        preparation = None
        if _writes_last(module.graph):
            self._apply(_SEPARATE, edit)
            preparation = freeze(edit) if weights else None
        hooks.run_aten_passes(edit, self.options.rewrite.late_passes)
        self.read_weights = [at for at, x in enumerate(inputs) if x.users and edit.is_frozen(x)]
        applied, self._applied = self._applied + edit.applied, []
        return applied, preparation

    def before_freezing(self, edit: Editor) -> None:
        """For an exported graph, whose owner does the freezing. It writes its inputs last."""
        hooks.run_aten_passes(edit, self.options.rewrite.passes)
        self._apply((*_JOINT, *_SEPARATE), edit)

    def _apply(self, rewrites: Rewrites, edit: Editor) -> None:
        for rewrite, switches in rewrites:
            if any(getattr(self.options.rewrite, name) for name in switches.split()):
                rewrite(edit)


def _writes_last(graph: fx.Graph) -> bool:
    """Whether nothing is computed after an input is overwritten, so that work may move."""
    has_written = False
    for node in graph.nodes:
        if torch_private.writes_arguments(node.target):
            has_written = True
        elif has_written and node.op == "call_function" and not nodes.is_view(node):
            return False
    return True
