"""Text forms of the three IRs, for people."""

from textwrap import indent
from typing import Any

from spotweld.ir.graph import ControlFlow, Graph, Node
from spotweld.ir.kernel import Kernel
from spotweld.ir.plan import Allocate, Buffer, Invoke, Launch, Plan, View, buffer_of


def _fields(item: object, *skipped: str) -> list[str]:
    if getattr(item, "vector", None) == 0:  # only a norm's statistics have these
        skipped += "vector", "place"
    shown = ((k, v) for k, v in vars(item).items() if k not in skipped and v not in (None, ()))
    return [f"{name}={getattr(value, 'name', value)}" for name, value in shown]


def _bodies(node: Node) -> list[str]:
    bodies = node.bodies if isinstance(node, ControlFlow) else ()
    return [
        indent((format_plan if isinstance(x, Plan) else format_graph)(x), "  | ") for x in bodies
    ]


def format_graph(graph: Graph) -> str:
    names = {node: f"n{i}" for i, node in enumerate(graph.nodes)}
    lines = []
    for node, name in names.items():
        parts = [names[x] for x in node.inputs]
        parts += _fields(node, "shape", "dtype", "device", "inputs", "origin", "bodies")
        head = f"{name}: {node.dtype}{list(node.shape)} = {type(node).__name__.lower()}"
        lines.append(
            f"{head}({', '.join(parts)})  # {node.origin.op} {node.origin.line}".rstrip("# ")
        )
        lines += _bodies(node)
    outputs = (names[out] if isinstance(out, Node) else repr(out) for out in graph.outputs)
    return "\n".join([*lines, f"return {', '.join(outputs)}"])


def format_kernel(kernel: Kernel) -> str:
    names = {value: f"v{i}" for i, value in enumerate(kernel.body)}
    domain = {"batch": kernel.batch, "rows": kernel.rows, "columns": kernel.columns}
    loops = (
        f"{kind} {', '.join(f'{axis} < {axis.extent}' for axis in axes)}"
        for kind, axes in domain.items()
        if axes
    )
    lines = [f"{kernel.schedule} kernel: {'; '.join(loops)}"]
    for value, name in names.items():
        parts = [names[arg] for arg in value.args] + _fields(value, "dtype", "args")
        lines.append(
            f"  {name}: {value.dtype} = {type(value).__name__.lower()}({', '.join(parts)})"
        )
    return "\n".join(lines)


def format_plan(plan: Plan) -> str:
    names: dict[Buffer, str] = {}

    def name(*operands: Any) -> str:
        return ", ".join(
            names.setdefault(buffer_of(x), f"b{len(names)}") + "'" * isinstance(x, View)
            if isinstance(x, Buffer | View)
            else repr(x)
            for x in operands
        )

    lines = [f"receive {name(*(received.buffer for received in plan.inputs))}"]
    for step in plan.steps:
        if isinstance(step, Allocate):
            buffer = step.buffer
            lines.append(f"{name(buffer)} = {buffer.dtype}{list(buffer.shape)} by {buffer.strides}")
        elif isinstance(step, Launch):
            for i, part in enumerate(step.parts):
                starts = f" from bytes {part.offsets}" * bool(part.offsets)
                lines.append(f"{'and' if i else 'launch'} ({name(*part.buffers)}){starts}")
                lines += [f"  {line}" for line in format_kernel(part.kernel).splitlines()]
        elif isinstance(step, Invoke):
            results = name(*(result.buffer for result in step.results))
            lines.append(f"{results or '_'} = {step.call.target}({name(*step.operands)})")
            lines += _bodies(step.call)
        else:
            lines.append(f"release {name(*step.buffers)}")
    return "\n".join([*lines, f"return {name(*plan.outputs)}"])
