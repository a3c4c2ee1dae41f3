"""From a traced graph to two Plans: one that folds the weights, and one for each call."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from spotweld.aot.attention import ATTENTION, use_one_form_of_attention
from spotweld.aot.fractions import TranslatorWithFractions
from spotweld.aot.index_checks import IndexCheck, index_checks
from spotweld.aot.machines import Machine
from spotweld.aot.shapes import Shapes
from spotweld.aot.tracing import Traced, Weight
from spotweld.autotune import merges
from spotweld.driver.gemm_autotune import autotune_gemms
from spotweld.errors import ExportError
from spotweld.frontend import collectives, nodes
from spotweld.frontend.lowering.pointwise import register_late_operators
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.frontend.rewrites.pipeline import Rewriter
from spotweld.frontend.sizes import Sizes
from spotweld.frontend.translate import origin_of
from spotweld.ir.graph import slowest_first
from spotweld.ir.plan import Plan
from spotweld.options import Options
from spotweld.passes.graph.freeze import Folding, freeze
from spotweld.passes.graph.lower_structured import lower_structured_ops
from spotweld.passes.pipeline import plan_graph
from spotweld.torch_shim import exporting, graphs
from spotweld.torch_shim.dtypes import is_plain

_NOT_FOR_PACKAGES = {
    "numerics.eager_rng": False,
    "compile.fallback": True,  # the Plan's own check names every kind of call, with its line
}


@dataclass
class Lowered:
    calls: Plan
    folding: Folding | None
    index_plan: Plan  # gives what `index_checks` need
    index_checks: list[IndexCheck]
    sizes: Sizes
    placeholders: list[fx.Node]  # the inputs of `calls`, before the results of `folding`
    outputs: list[torch.Tensor]  # fake


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Dimensions from slowest to fastest. Where the strides leave a choice, the usual one."""
    usual = list(range(tensor.dim()))
    by_strides = slowest_first([graphs.size_hint(stride) for stride in tensor.stride()])
    for order in (usual, [*usual[:1], *usual[2:], *usual[1:2]], by_strides):
        if nodes.has_strides(tensor, nodes.dense_strides(tensor.shape, order)):
            return order
    return usual


@torch.no_grad()
def lower(traced: Traced, shapes: Shapes, machine: Machine, options: Options) -> Lowered:
    rewriter = Rewriter(options.updated(_NOT_FOR_PACKAGES))
    module, options = traced.module, rewriter.options
    register_late_operators()
    _finish_graph(traced, Editor(module, options))
    use_one_form_of_attention(Editor(module, options))
    _move(module.graph, machine.device)
    autotune_gemms(module, options, None)
    setting = rewriter.after_autograd(module)
    if _lift_attributes(traced):
        _move(module.graph, machine.device)
    _give_own_memory(Editor(module, options))
    inputs = module.graph.find_nodes(op="placeholder")
    translator = TranslatorWithFractions(module, options)
    frozen = {weight.node for weight in traced.weights if not weight.is_state}
    weights = {at for at, node in enumerate(inputs) if node in frozen}
    setting = replace(setting, has_torch=False, weights=weights)
    with exporting.reaching_down_to(shapes.environment, shapes.lows):
        graph = translator.run()
    index_plan, checks = Plan(0, (), (), ()), list[IndexCheck]()
    if traced.changed:
        names = {inputs.index(weight.node): weight.names[0] for weight in traced.weights}
        index_graph, checks = index_checks(graph, names)
        index_plan = plan_graph(index_graph, options)
    graph, folding = freeze(lower_structured_ops(graph, setting), setting)
    return Lowered(
        calls=plan_graph(graph, options, judge_for=partial(merges.judge_for, options, None)),
        folding=folding,
        index_plan=index_plan,
        index_checks=checks,
        sizes=translator.sizes,
        placeholders=inputs,
        outputs=list(map(example, module.graph.output_node().args[0])),
    )


def refusal(op: str, line: str, reason: str) -> ExportError:
    return ExportError(f"{op}, from {line or 'an unknown line'}, cannot be exported: {reason}")


def check_graph(graph: fx.Graph) -> None:
    """Refuses what no rewrite would make fit for a package."""
    for node in graph.nodes:
        results = exporting.tree_leaves(example(node)) if node.op == "call_function" else []
        reason = None
        if collectives.communicates(node.target):
            reason = "a package runs in one process, without collectives"
        elif node.op == "call_function" and node.meta.get("unbacked_bindings"):
            reason = "it gives a size or a number that depends on data"
        elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            is_attention = node.target is ATTENTION
            is_pure = (
                not graphs.named_arguments(node)["dropout_p"]
                if is_attention
                else nodes.is_pure(node)
            )
            reason = None if is_pure else "a package has no random numbers; use eval mode"
        elif any(isinstance(x, torch.Tensor) and x.layout is not torch.strided for x in results):
            reason = "its result is not a strided tensor"
        if reason:
            raise refusal(origin_of(node).op, origin_of(node).line, reason)


def _finish_graph(traced: Traced, edit: Editor) -> None:
    """Weights come row-major, results are tensors, and the graph overwrites what it should."""
    graph, end = edit.graph, edit.graph.output_node()
    with edit.before(end):
        results = [
            node
            if isinstance(example(node), torch.Tensor)
            else edit.call(
                aten.full.default, [], node, dtype=torch.int64, device=torch.device("cpu")
            )
            for node in traced.outputs.values()
        ]
    end.args = (tuple(results),)
    with edit.before(end):
        writes = {
            target: edit.call_giving(example(target), aten.copy_.default, target, value)
            for target, value in traced.updates.items()
        }
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in (weight.node for weight in traced.weights):
        was, users = example(node), set(node.users)
        row_major = nodes.dense_strides(was.shape)
        if not nodes.has_strides(was, row_major):
            edit.restride(node, row_major)
            with edit.before(first):
                copy = edit.copy(node, was.stride())
            node.replace_all_uses_with(copy, users.__contains__)
            if node in writes:
                writes[node].update_arg(0, node)
                writes[node].meta["val"] = example(node)


def _lift_attributes(traced: Traced) -> bool:
    """Makes the graph's constant tensors weights. Says whether there were any."""
    graph, count = traced.module.graph, len(traced.weights)
    for node in graph.find_nodes(op="get_attr"):
        value = getattr(traced.module, node.target, None)
        if isinstance(value, torch.Tensor) and is_plain(value):
            order = memory_order(value)
            with graph.inserting_before(next(iter(graph.nodes))):
                lifted = graph.placeholder(f"constant_{len(traced.weights)}")
            traced.weights.append(Weight([f"_{lifted.name}"], value.permute(order), lifted))
            edit = Editor(traced.module, Options())
            with edit.faking():
                lifted.meta["val"] = aten.permute.default(example(node), order)
            with edit.before(node):
                back = edit.call(aten.permute.default, lifted, slowest_first([-d for d in order]))
            node.replace_all_uses_with(back)
            graph.erase_node(node)
    return len(traced.weights) > count


def _move(graph: fx.Graph, device: torch.device) -> None:
    for node in graph.nodes:
        if "val" in node.meta:
            node.meta["val"] = exporting.on_device(node.meta["val"], device)
        if node.kwargs.get("device") is not None:
            node.update_kwarg("device", device)


def _give_own_memory(edit: Editor) -> None:
    """Each result must fill a buffer of the caller's, which nothing else does."""
    end = edit.graph.output_node()
    writes = edit.graph.find_nodes(op="call_function", target=aten.copy_.default)
    taken: set[fx.Node] = set()
    results = []
    for node in end.args[0]:
        value, base = example(node), nodes.base_of(node)
        if not is_plain(value):
            raise refusal(origin_of(node).op, origin_of(node).line, f"it gives {value.dtype}")
        strides = nodes.dense_strides(value.shape, memory_order(value))
        fills = nodes.has_strides(value, strides) and _spans_alike(value, example(base))
        if not fills or base in taken or base.op != "call_function":
            with edit.before(writes[0] if writes else end, like=node):
                node = base = edit.copy(node, strides)
        taken.add(base)
        results.append(node)
    end.args = (tuple(results),)


def _spans_alike(view: torch.Tensor, base: Any) -> bool:
    if not isinstance(base, torch.Tensor):
        return False
    is_dense = nodes.has_strides(base, nodes.dense_strides(base.shape, memory_order(base)))
    return is_dense and nodes.equal(
        [view.numel(), view.storage_offset()], [base.numel(), base.storage_offset()]
    )
