"""Checks of the invariants of each IR. A failure is a bug in spotweld, not the user's."""

from spotweld.ir import graph, tiles
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Graph, Node
from spotweld.ir.index import Axis
from spotweld.ir.kernel import Access, Bind, Indexed, Kernel, Level, Reduction, Value, Write
from spotweld.ir.ops import FOLDS, PRIMITIVES, REDUCTIONS
from spotweld.ir.plan import (
    Allocate,
    Buffer,
    Invoke,
    Launch,
    Plan,
    Release,
    View,
    buffer_of,
    buffers_used,
)
from spotweld.ir.structured import Placed, Structured
from spotweld.ir.tiled import Tiled


class InvalidIR(AssertionError):
    pass


def verify_graph(checked: Graph) -> None:
    seen: set[Node] = set()
    for node in checked.nodes:
        problem = _node_problem(node) if seen.issuperset(node.inputs) else "comes before an input"
        if problem:
            raise InvalidIR(f"{type(node).__name__} of {node.origin} {problem}")
        for body in node.bodies if isinstance(node, graph.ControlFlow) else ():
            verify_graph(body) if isinstance(body, Graph) else verify_plan(body)
        seen.add(node)


def _node_problem(node: Node) -> str | None:
    if isinstance(node, graph.Map):
        if len(node.inputs) != PRIMITIVES[node.op].arity:
            return "has the wrong number of inputs"
        if any(len(x.shape) != len(node.shape) or x.device != node.device for x in node.inputs):
            return "has an input of another rank or device"
        types = [x.dtype.compute for x in node.inputs]
        if node.op == "where" and types.pop(0) is not DType.BOOL:
            return "has a condition that is no bool"
        if node.op not in ("cast", "bitcast", "random") and not PRIMITIVES[node.op].predicate:
            types.append(node.dtype.compute)
        if len(set(types)) > 1:
            return f"mixes the types {types}"
    if isinstance(node, graph.Reindex | graph.Scatter):
        looked_up = node.inputs[2 if isinstance(node, graph.Scatter) else 1 :]
        if len(node.index) != len(node.inputs[0].shape) or len(looked_up) != len(node.lookups):
            return "has an index that does not fit its inputs"
    if isinstance(node, graph.Reduce | graph.Scan):
        known = REDUCTIONS if isinstance(node, graph.Reduce) else FOLDS
        if node.op not in known or node.inputs[0].dtype.is_narrow:
            return "has an unknown operation, or accumulates in a narrow type"
    is_library = isinstance(node, Structured) and not isinstance(node, Tiled)
    if is_library and not all(isinstance(x, Placed) for x in node.inputs[:2]):
        return "needs its operands placed"
    if isinstance(node, graph.Call | graph.Strided | graph.Update | Placed):
        in_memory = graph.External | graph.Store | graph.Strided | graph.Update | graph.Donated
        if not all(isinstance(x, in_memory) for x in node.inputs[isinstance(node, Placed) :]):
            return "needs its inputs in memory"
    return None


def verify_kernel(kernel: Kernel) -> None:
    seen: set[Value] = set()
    for value in kernel.body:
        bound: set[Axis] = {arg.axis for arg in value.args if isinstance(arg, Bind)}
        if not seen.issuperset(value.args):
            raise InvalidIR("a value comes before its argument")
        if isinstance(value, Indexed) and not value.index.axes <= bound.union(kernel.axes):
            raise InvalidIR(f"the index {value.index} has a free axis")
        if isinstance(value, Access) and value.slot >= len(kernel.buffers):
            raise InvalidIR("an access has no buffer")
        if isinstance(value, Write) and value.level is not Level.ELEMENT:
            used = kernel.varies_with[value.args[0]] | value.index.axes.intersection(kernel.axes)
            if any(axis.extent != 1 for axis in used - kernel.varies_with[value]):
                raise InvalidIR("a write varies with more axes than its level has")
        if isinstance(value, Reduction) and value.level is Level.SEGMENT and not kernel.segment:
            raise InvalidIR("a reduction spans a segment, but the kernel has none")
        seen.add(value)
    if isinstance(kernel, tiles.TileKernel):
        _verify_tiles(kernel)


def _verify_tiles(kernel: tiles.TileKernel) -> None:
    for value in kernel.body:
        streamed = [x.is_streamed for x in value.args if isinstance(x, tiles.Matrix)]
        if streamed != {tiles.Product: [False, True], tiles.Accumulate: [True]}.get(
            type(value), []
        ):
            raise InvalidIR("a GEMM's operands are not where it needs them")
    sums = [*kernel.each(tiles.Accumulate), *(x for x in kernel.each(Reduction) if x.op == "sum")]
    for terms in kernel.each(tiles.Exponential):
        if any(isinstance(x, tiles.Product) for x in kernel.needed(sums, known=[terms])):
            raise InvalidIR("a sum reads the scores past the online softmax")
    for write in kernel.writes:
        if write.level is Level.ELEMENT and write.combine != "sum":
            raise InvalidIR("a score is stored")


def verify_plan(plan: Plan) -> None:
    live = {received.buffer for received in plan.inputs}
    for step in plan.steps:
        if isinstance(step, Allocate):
            live.add(step.buffer)
        elif isinstance(step, Invoke):
            live.update(result.buffer for result in step.results)
        elif isinstance(step, Launch):
            for part in step.parts:
                verify_kernel(part.kernel)
        if not live.issuperset(buffers_used(step)):
            raise InvalidIR(f"a {type(step).__name__} uses a buffer that does not exist")
        if isinstance(step, Release):
            live.difference_update(step.buffers)
    if not live.issuperset(buffer_of(x) for x in plan.outputs if isinstance(x, Buffer | View)):
        raise InvalidIR("an output does not exist")
