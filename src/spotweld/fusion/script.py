"""A fusion as text: Python that defines it again, and a listing for people."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from spotweld.fusion.container import IrContainer, checked_fusion
from spotweld.fusion.datatypes import DataType
from spotweld.fusion.recording import plain_number
from spotweld.fusion.values import Operation, TensorView, Val
from spotweld.ir.graph import leaves
from spotweld.torch_shim.running import span


def _literal(value: Any, names: Mapping[Val, str]) -> str:
    if isinstance(value, Val):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_literal(item, names) for item in value)}]"
    if isinstance(value, complex):
        return f"complex({_literal(value.real, names)}, {_literal(value.imag, names)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    assert isinstance(value, int | float | DataType | None)
    return repr(value)


def _call(operation: Operation, names: Mapping[Val, str]) -> str:
    """Leading values go by position, and the rest by name."""
    parts, by_name = [], False
    for name, value in operation.arguments.items():
        by_name |= not isinstance(value, Val) or name.startswith("rng_")
        parts.append(f"{name}=" * by_name + _literal(value, names))
    return f"{operation.origin.op}({', '.join(parts)})"


def _declaration(value: Val) -> str:
    if not isinstance(value, TensorView):
        return f"define_scalar(None, dtype={value.dtype()!r})"
    own = value._declaration
    order = f", stride_order={list(own.stride_order)}" if own.stride_order else ""
    return (
        f"define_tensor(shape={list(own.shape)}, contiguity={list(own.contiguity)},"
        f" dtype={value.dtype()!r}, is_cpu={own.is_cpu}{order})"
    )


def translate_fusion(fusion: IrContainer) -> str:
    """The source of `nvfuser_fusion(fd)`. Equal definitions give equal text."""
    checked_fusion(fusion)
    names: dict[Val, str] = {}

    def named(value: Val) -> str:
        return names.setdefault(value, f"{'tv' if value.is_tensor() else 'c'}{len(names)}")

    operations = fusion._needed_for(fusion.outputs())
    used = [*(x for operation in operations for x in operation.inputs()), *fusion.outputs()]
    lines = [f"{named(value)} = fd.{_declaration(value)}" for value in fusion._inputs]
    for value in used:
        if value._definition is None and value not in names:
            lines.append(f"{named(value)} = {_declaration(value)}  # not an input")
    for operation in operations:
        call = _call(operation, names)
        results = ", ".join("_" if x is None else named(x) for x in leaves(operation.result))
        lines.append(
            f"{f'[{results}]' if isinstance(operation.result, list) else results} = fd.{call}"
        )
    for output, alias in fusion._outputs:
        lines.append(
            f"fd.add_output({names[output]}{'' if alias is None else f', {names[alias]}'})"
        )
    domains = [
        (x._axes, name) for x, name in names.items() if isinstance(x, TensorView) and x._axes
    ]
    if sharding := [line for domain, name in domains for line in domain.source_lines(name)]:
        lines += ["from spotweld.fusion import DeviceMesh, ParallelType", *sharding]
    head = "def nvfuser_fusion(fd: FusionDefinition) -> None:"
    return "\n    ".join([head, *(lines or ["pass"])]) + "\n"


def math_text(fusion: IrContainer, from_outputs_only: bool) -> str:
    names = {value: repr(value).partition(":")[0] for value in fusion._vals}
    lines = ["Inputs:", *(f"  {value}" for value in fusion._inputs), "Outputs:"]
    for output, alias in fusion._outputs:
        lines.append(f"  {output}{'' if alias is None else f' overwrites {names[alias]}'}")
    lines.append("Math:")
    for op in fusion._needed_for(fusion.outputs()) if from_outputs_only else fusion._operations:
        lines.append(f"  {', '.join(map(repr, op.outputs()))} = {_call(op, names)}")
    return "\n".join(lines) + "\n"


def input_source(value: Any) -> str:
    """An expression for a random argument that is laid out like this one."""
    if not isinstance(value, torch.Tensor):
        return _literal(plain_number(value), {})
    shape, strides, start = tuple(value.shape), tuple(value.stride()), value.storage_offset()
    count = start + span(value)
    if value.is_floating_point() or value.is_complex():
        values = f"torch.randn({count}{', dtype=torch.complex128' * value.is_complex()})"
    else:
        # They may be positions, so they stay within the range of the real ones.
        low, high = map(int, value.long().aminmax()) if value.numel() else (0, 0)
        values = f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, ({count},))"
        values = f"torch.full(({count},), {low})" if low == high else values
    return f"{values}.to('{value.device}', {value.dtype}).as_strided({shape}, {strides}, {start})"


def repro_script(fusion: IrContainer, inputs: Sequence[str] | None, version: str) -> str:
    lines = [
        f"# spotweld {version}, torch {torch.__version__}, CUDA {torch.version.cuda}",
        "import torch",
        "from spotweld.fusion import DataType, FusionDefinition",
        "\n",
        translate_fusion(fusion),
        "",
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if inputs is not None:
        lines += ["", "inputs = [", *(f"    {source}," for source in inputs), "]"]
        lines.append("outputs = fd.execute(inputs)")
    return "\n".join(lines) + "\n"
