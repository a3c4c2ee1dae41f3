"""Runs a Plan on torch tensors, as one straight-line Python function.

Only names and integers of our own are written into its text. Everything that comes from the user's
program is passed in as an object.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from spotweld.errors import SpotweldError
from spotweld.frontend import torch_private
from spotweld.frontend.torch_types import TORCH_DTYPES
from spotweld.ir.graph import CallKind, Operand, Shape, leaves
from spotweld.ir.index import Apply, Atom, Expr
from spotweld.ir.plan import Allocate, Buffer, Invoke, Launch, Plan, Receive, View
from spotweld.options import Options
from spotweld.runtime import pool
from spotweld.runtime.devices import TargetChooser
from spotweld.runtime.launcher import Launcher
from spotweld.targets.interface import Target

_READERS = {
    "size": "{0}.size({1})",
    "stride": "{0}.stride({1})",
    "offset": "{0}.storage_offset()",
    "value": "int({0})",
}
_FUNCTIONS = {
    "floordiv": "({0}) // (({1}) or 1)",
    "mod": "({0}) % (({1}) or 1)",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
}


def _as_planned(
    tensor: torch.Tensor, shape: Any, strides: Any, dtype: Any, op: str
) -> torch.Tensor:
    """Kernels rely on the layout that tracing predicted, which a real operator may not keep to."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise SpotweldError(
            f"{op} returned {tensor.dtype} {tuple(tensor.shape)}, but its fake implementation"
            f" promised {dtype} {shape}"
        )
    steps = zip(shape, tensor.stride(), strides, strict=True)
    if not tensor.numel() or all(size == 1 or real == planned for size, real, planned in steps):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


class Executable:
    def __init__(self, plan: Plan, options: Options, choose_target: TargetChooser) -> None:
        self.plan = plan
        self.launchers: list[Launcher] = []
        targets: dict[str, Target] = {}
        for step in plan.steps:
            if isinstance(step, Launch):
                if step.device not in targets:
                    targets[step.device] = choose_target(torch.device(step.device), options)
                self.launchers.append(Launcher(step, targets[step.device], options))
        self.run = _Writer(plan, self.launchers, options).function()


class _Writer:
    def __init__(self, plan: Plan, launchers: list[Launcher], options: Options) -> None:
        self.plan, self.launchers, self.options = plan, iter(launchers), options
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {"view": torch_private.viewer(), "as_planned": _as_planned}
        self.names: dict[Buffer, str] = {}
        self.external: set[Buffer] = set()  # not from our allocations, so perhaps misaligned
        self.device: torch.device | None = None  # the CUDA device that is current by now
        self.read_by_layout = {
            buffer
            for step in plan.steps
            if isinstance(step, Launch)
            for part in step.parts
            for buffer in part.buffers
        }
        operands = [step.operands for step in plan.steps if isinstance(step, Invoke)]
        views = (x for x in leaves([operands, plan.outputs]) if isinstance(x, View))
        self.read_by_layout.update(view.buffer for view in views)
        self.read_by_layout.update(out for out in plan.outputs if isinstance(out, Buffer))

    def function(self) -> Callable[[list[Any]], Any]:
        for received in self.plan.inputs:
            self._receive(received, "args")
        self.lines.append("args.clear()")
        for step in self.plan.steps:
            if isinstance(step, Allocate):
                self._allocate(step.buffer)
            elif isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, Invoke):
                self._invoke(step)
            else:
                self.lines.append(f"del {', '.join(map(self._name, step.buffers))}")
        self.lines.append(f"return {self._value(list(self.plan.outputs))}")
        lines = self.lines
        if self.device is not None:
            current, select = map(self._object, torch_private.cuda_device_switch())
            lines = [f"device = {current}()", "try:", *(f"  {line}" for line in lines)]
            lines += ["finally:", f"  {select}(device)"]
        text = "\n  ".join(["def run(args):", *lines])
        exec(compile(text, "<spotweld plan>", "exec"), self.objects)
        return self.objects["run"]

    def _select(self, device: torch.device) -> None:
        if device.type == "cuda" and device != self.device:
            self.device = device
            select = self._object(torch_private.cuda_device_switch()[1])
            self.lines.append(f"{select}({device.index})")

    def _receive(self, received: Receive, source: str) -> str:
        name = self._name(received.buffer)
        self.external.add(received.buffer)
        self.lines.append(f"{name} = {source}{''.join(f'[{key:d}]' for key in received.path)}")
        for binding in received.bindings:
            value = _READERS[binding.source].format(name, binding.dim)
            scale = f" // {binding.divisor}" if binding.divisor != 1 else ""
            self.lines.append(f"{binding.symbol.name} = {value}{scale}")
        return name

    def _allocate(self, buffer: Buffer) -> None:
        device = torch.device(buffer.device)
        self._select(device)
        allocator = pool.allocator_for(buffer, self.options) or torch_private.allocator(device)
        allocate = self._object(allocator)
        self.lines.append(f"{self._name(buffer)} = {allocate}({self._layout(buffer)})")

    def _launch(self, step: Launch) -> None:
        self._select(torch.device(step.device))
        launcher = next(self.launchers)
        buffers = [buffer for part in step.parts for buffer in part.buffers]
        pointers = {buffer: f"p{i}" for i, buffer in enumerate(dict.fromkeys(buffers))}
        self.lines += [f"{p} = {self._name(buffer)}.data_ptr()" for buffer, p in pointers.items()]
        sizes = "".join(f"{symbol.name}, " for symbol in launcher.symbols)
        function = f"{self._object(launcher.aligned)}({sizes})"
        if unsure := [pointer for buffer, pointer in pointers.items() if buffer in self.external]:
            every = ", ".join(map(pointers.__getitem__, buffers))
            other = f"{self._object(launcher.misaligned)}(({sizes}), [{every}])"
            function = f"({other} if ({' | '.join(unsure)}) & 15 else {function})"
        words = []
        for part in step.parts:
            words += [*map(pointers.__getitem__, part.buffers), *map(self._name, part.arguments)]
        self.lines.append(f"{function}({', '.join(words)})")

    def _invoke(self, step: Invoke) -> None:
        call = step.call
        args = [self._value(arg, step.operands) for arg in call.args]
        if call.kwargs:
            pairs = (f"{self._object(k)}: {self._value(v, step.operands)}" for k, v in call.kwargs)
            args.append(f"**{{{', '.join(pairs)}}}")
        self.lines.append(
            f"r = {self._object(torch_private.direct(call.target))}({', '.join(args)})"
        )
        names = [self._receive(received, "r") for received in step.results]
        self.lines.append("del r")
        for name, received in zip(names, step.results, strict=True):
            buffer = received.buffer
            if buffer.strides is None or buffer not in self.read_by_layout:
                continue
            if call.kind is CallKind.LIBRARY and len(step.results) > 1 and not buffer.shape:
                continue
            differs = f"{name}.stride() != {self._sizes(buffer.strides)}"
            if call.kind is CallKind.FALLBACK:
                differs += f" or {name}.shape != {self._sizes(buffer.shape)}"
                differs += f" or {name}.dtype != {self._object(TORCH_DTYPES[buffer.dtype])}"
            mended = f"as_planned({name}, {self._layout(buffer)}, {self._object(call.origin.op)})"
            self.lines.append(f"if {name} is not None and ({differs}): {name} = {mended}")

    # Expressions

    def _name(self, buffer: Buffer) -> str:
        return self.names.setdefault(buffer, f"b{len(self.names)}")

    def _object(self, value: Any) -> str:
        name = f"c{len(self.objects)}"
        self.objects[name] = value
        return name

    def _layout(self, buffer: Buffer) -> str:
        dtype = self._object(TORCH_DTYPES[buffer.dtype])
        return f"{self._sizes(buffer.shape)}, {self._sizes(buffer.strides or ())}, {dtype}"

    def _value(self, value: Any, operands: tuple[Buffer | View, ...] = ()) -> str:
        if isinstance(value, Operand):
            value = operands[value.position]
        if isinstance(value, Buffer):
            return self._name(value)
        if isinstance(value, View):
            layout = f"{self._sizes(value.shape)}, {self._sizes(value.strides)}"
            return f"view({self._name(value.buffer)}, {layout}, {self._size(value.offset)})"
        if isinstance(value, list | tuple):
            items = "".join(f"{self._value(item, operands)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self._size(value) if isinstance(value, Expr) else self._object(value)

    def _sizes(self, sizes: Shape) -> str:
        return f"({''.join(f'{self._size(size)}, ' for size in sizes)})"

    def _size(self, expr: Expr) -> str:
        def factor(atom: Atom) -> str:
            if isinstance(atom, Apply):
                return f"({_FUNCTIONS[atom.op].format(*map(self._size, (atom.left, atom.right)))})"
            return str(atom)

        terms = (
            "*".join([*map(factor, atoms), *([str(scale)] if scale != 1 or not atoms else [])])
            for atoms, scale in expr.terms.items()
        )
        return " + ".join(terms) or "0"
