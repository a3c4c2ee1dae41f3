"""Checks a rewrite: that it fires or holds back, and that the results are eager's."""

import operator
from collections import Counter
from contextlib import contextmanager

import torch

from spotweld.driver.watching import Watcher, watching
from spotweld.frontend import nodes
from spotweld.ir.graph import CallKind
from spotweld.ir.plan import Invoke, Launch
from spotweld.ops.attention import FusedAttention
from spotweld.ops.conv import Convolution
from spotweld.ops.gemm import Gemm
from spotweld.torch_shim import graphs

EVERYWHERE = {
    f"rewrite.{name}": True
    for name in (
        "attention", "fold_batch_norm", "epilogues", "batch_ops", "conv_as_matmul", "pad_matmul",
        "layout", "conv_patches", "depthwise", "pack_weights",
    )
}  # fmt: skip


def _stale_views(module):
    """Libraries read memory by these nodes' fake strides, which must follow from their source's."""
    for node in filter(nodes.is_tensor, module.graph.nodes):
        if node.target is operator.getitem or nodes.is_view(node):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), nodes.example)
            with graphs.faking(module.graph)():
                true, claimed = node.target(*args, **kwargs), nodes.example(node)
            # A generator's saved state has no fake.
            if true is not None and _placing(true) != _placing(claimed):
                yield f"{node.format_node()} claims {_placing(claimed)}, not {_placing(true)}"


def _placing(x):
    steps = (step for size, step in zip(x.shape, x.stride(), strict=True) if nodes.hint(size) > 1)
    return nodes.hint(*x.shape) and [nodes.hint(step) for step in (*steps, x.storage_offset())]


def _name(target):
    if isinstance(target, Gemm):
        has_epilogue = target.activation != "none" or target.has_c
        plain = "addmm" if target.has_bias else "mm"
        return (
            "sibling gemms" if target.siblings > 1 else "gemm epilogue" if has_epilogue else plain
        )
    if isinstance(target, Convolution):
        return "convolution epilogue" if target.has_relu else "convolution"
    return "attention" if isinstance(target, FusedAttention) else target.__name__.partition(".")[0]


class Seen(Watcher):
    """What the graphs that are compiled in the block became."""

    def __init__(self):
        self.rewrites, self.calls, self.launches, self.modules = Counter(), Counter(), 0, []
        self.steps, self.graphs = [], []  # the calls, and the Graphs that were planned

    def compiled(self, compilation, run):
        stale = list(_stale_views(compilation.module))
        assert not stale, stale
        steps = compilation.executable.plan.steps
        calls = [step.call for step in steps if isinstance(step, Invoke)]
        self.rewrites.update(rewrite.op for rewrite in compilation.rewrites)
        self.calls.update(_name(call.target) for call in calls if call.kind is not CallKind.HOST)
        self.steps += [step for step in steps if isinstance(step, Invoke)]
        self.launches += sum(isinstance(step, Launch) for step in steps)
        self.modules.append(compilation.module)
        self.graphs.append(compilation.made["lowering"])
        return run


@contextmanager
def seeing():
    with watching(seen := Seen()):
        yield seen


def checked(platform, fn, *args, on=(), options=None, **settings):
    """Compares with eager, with the rewrites in `on` applied wherever they are right."""
    forced = {f"rewrite.{name}": True for name in on.split()} if on else {}
    with seeing() as seen:
        platform.check(fn, *args, options=forced | (options or {}), **settings)
    return seen
