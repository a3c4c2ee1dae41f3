"""The passes, in order."""

from collections.abc import Callable

from spotweld.ir.graph import Graph
from spotweld.ir.plan import Plan
from spotweld.ir.verify import verify_graph, verify_plan
from spotweld.ops.context import Setting
from spotweld.options import Options
from spotweld.passes.concats import concats_as_views
from spotweld.passes.crosswise import copy_crosswise_operands
from spotweld.passes.donation import donate_to_collectives
from spotweld.passes.graph.lower_structured import lower_structured_ops
from spotweld.passes.grouping import Judge, group_stages
from spotweld.passes.overlap import overlap_collectives
from spotweld.passes.peaks import lower_peak
from spotweld.passes.planning import make_plan
from spotweld.passes.products import absorb_norms
from spotweld.passes.reductions import (
    simplify_reductions,
    split_interleaved_reductions,
    sum_rows_first,
)
from spotweld.passes.repeats import share_kernels
from spotweld.passes.reuse import reuse_in_place
from spotweld.passes.rounding import round_where_observed
from spotweld.passes.stage import Program
from spotweld.passes.staging import make_stages
from spotweld.passes.units import order_units


def plan_graph(
    graph: Graph,
    options: Options,
    finished: Callable[[str, object], None] = lambda *_: None,
    judge_for: Callable[[Program], Judge | None] = lambda _: None,
    may_add_copies: bool = True,
) -> Plan:
    """`finished` gets the name and the product of each phase. A judge may veto merges."""
    verify_graph(graph)
    graph = lower_structured_ops(graph, Setting(options))
    graph = round_where_observed(graph, options.numerics.round_every_op)
    graph = concats_as_views(graph)
    graph = simplify_reductions(graph, options.fusion)
    graph = copy_crosswise_operands(graph) if may_add_copies else graph
    graph = sum_rows_first(graph)
    graph = absorb_norms(graph)
    graph = split_interleaved_reductions(graph)
    verify_graph(graph)
    finished("simplifying", graph)
    program = make_stages(graph, options.fusion)
    finished("staging", program)
    units = group_stages(program, options.fusion, judge_for(program))
    finished("grouping", units)
    units = donate_to_collectives(program, units)
    units = overlap_collectives(program, units, options.comm)
    plan = make_plan(program, order_units(units, options.fusion))
    if options.memory.reorder:
        plan = lower_peak(plan)
    finished("ordering", plan)
    if options.memory.reuse:
        plan = reuse_in_place(plan)
    plan = share_kernels(plan)
    verify_plan(plan)
    finished("planning", plan)
    return plan
