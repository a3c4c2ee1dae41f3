"""The passes, in order."""

from collections.abc import Callable
from dataclasses import replace

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.graph import ControlFlow, Graph, Node
from spotweld.ir.plan import Plan
from spotweld.ir.rewriter import rewrite
from spotweld.ir.verify import verify_graph, verify_plan
from spotweld.ops.context import Setting
from spotweld.options import Options
from spotweld.passes.comm.donation import donate_to_collectives
from spotweld.passes.comm.overlap import overlap_collectives
from spotweld.passes.fuse.fuse import Judge, fuse_stages
from spotweld.passes.fuse.kernel_dedup import dedup_kernels
from spotweld.passes.fuse.stage import StageGraph
from spotweld.passes.fuse.staging import make_stages
from spotweld.passes.fuse.units import order_units
from spotweld.passes.graph.banded_sums import sum_in_bands
from spotweld.passes.graph.called_kernels import launch_called_kernels
from spotweld.passes.graph.compact_scatters import compact_scatters
from spotweld.passes.graph.concats import (
    concats_as_views,
    map_before_concats,
    reduce_and_pad_before_concats,
)
from spotweld.passes.graph.gemv_prologue import fuse_gemv_prologues
from spotweld.passes.graph.lower_sorts import generate_sorts
from spotweld.passes.graph.lower_structured import lower_structured_ops
from spotweld.passes.graph.reductions import (
    simplify_reductions,
    split_interleaved_reductions,
    sum_rows_first,
    zero_variance_of_equal_values,
)
from spotweld.passes.graph.rounding import round_where_observed
from spotweld.passes.graph.short_broadcasts import widen_short_broadcasts
from spotweld.passes.graph.transpose_operands import transpose_operands
from spotweld.passes.memory.concat_in_place import concat_in_place
from spotweld.passes.memory.donated import claim_donated, in_claimed_memory
from spotweld.passes.memory.liveness import make_plan
from spotweld.passes.memory.memory_reorder import reorder_for_peak_memory
from spotweld.passes.memory.reuse import reuse_in_place


def plan_graph(
    graph: Graph,
    options: Options,
    finished: Callable[[str, object], None] = lambda *_: None,
    judge_for: Callable[[StageGraph], Judge | None] = lambda _: None,
    may_add_copies: bool = True,
) -> Plan:
    """`finished` gets the name and the product of each phase. A judge may veto merges."""
    verify_graph(graph)
    graph = _with_bodies_planned(graph, options)
    graph = lower_structured_ops(graph, Setting(options))
    graph = round_where_observed(graph, options.numerics.round_every_op)
    graph = map_before_concats(reduce_and_pad_before_concats(concats_as_views(graph)))
    graph = compact_scatters(graph)
    graph = simplify_reductions(graph, options.fusion)
    graph = transpose_operands(graph) if may_add_copies else graph
    graph = sum_rows_first(graph)
    graph = sum_in_bands(graph) if options.fusion.horizontal and may_add_copies else graph
    graph = fuse_gemv_prologues(graph)
    graph = zero_variance_of_equal_values(graph)
    graph = split_interleaved_reductions(graph)
    graph = widen_short_broadcasts(graph) if may_add_copies else graph
    graph = generate_sorts(graph)
    verify_graph(graph)
    finished("simplifying", graph)
    staged = make_stages(graph, options.fusion)
    finished("staging", staged)
    units = fuse_stages(staged, options.fusion, judge_for(staged))
    finished("grouping", units)
    units = donate_to_collectives(staged, units)
    units = overlap_collectives(staged, units, options.comm)
    donated = (x.buffer for x in staged.inputs if x.is_donated and x.buffer.strides is not None)
    plan = launch_called_kernels(make_plan(staged, order_units(units, options.fusion, donated)))
    plan = concat_in_place(plan, staged.concats)
    if options.memory.reorder:
        plan = reorder_for_peak_memory(plan)
    plan = claim_donated(plan, options)
    finished("ordering", plan)
    if options.memory.reuse:
        plan = reuse_in_place(in_claimed_memory(plan))
    plan = dedup_kernels(plan)
    verify_plan(plan)
    finished("planning", plan)
    return plan


def _with_bodies_planned(graph: Graph, options: Options) -> Graph:
    def rule(builder: GraphBuilder, node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node, ControlFlow):
            return None
        bodies = tuple(plan_graph(body, options) for body in node.bodies)
        return builder.add(replace(node, inputs=inputs, bodies=bodies))

    return rewrite(graph, rule) if any(isinstance(x, ControlFlow) for x in graph.nodes) else graph
