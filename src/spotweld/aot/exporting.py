"""`spotweld.export`: compiles a model, and describes it in a package's two JSON files."""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from spotweld import progress
from spotweld.aot import autocast, folders, host_code, small_sizes
from spotweld.aot.formulas import Range, Ranges, bounds
from spotweld.aot.interface import MAX_RANK
from spotweld.aot.lowering import Lowered, check_graph, lower, memory_order
from spotweld.aot.machines import Machine, machine_for
from spotweld.aot.records import Record
from spotweld.aot.routines import Routine, Source, check_exportable, read_inputs
from spotweld.aot.shapes import Shapes, expression
from spotweld.aot.tracing import Traced, Weight, as_module, exported, trace
from spotweld.errors import ExportError
from spotweld.frontend.nodes import example
from spotweld.ir.plan import buffer_of
from spotweld.options import Options, resolve
from spotweld.targets.cuda.compiler import entry_name
from spotweld.targets.interface import Build
from spotweld.torch_shim import exporting, running

_ALLOWANCES = 7  # the bits of `matmul_precision` that cuBLASLt knows
_ONLY_IN_PYTHON = (
    "tune.", "cudagraphs.", "streams.", "debug.", "memory.pool", "cpu.matmul", "cpu.pool_mb",
    "rewrite.pre_grad_passes", "trace.artifacts", "trace.profile",
)  # fmt: skip


def export(
    module: Any,
    args: tuple[Any, ...] | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    options: Options | Mapping[str, Any] | None = None,
) -> Path:
    """Compiles a module or an `ExportedProgram` into a package, the folder `path`.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`. An `ExportedProgram`
    needs none of them. An earlier package at `path` is replaced in one step, at the end.
    """
    if path is None and isinstance(args, str | os.PathLike):
        args, path = None, args
    if path is None:
        raise ExportError("export needs the path of the package")
    resolved, destination = resolve(None, options), Path(path)
    folders.check_replaceable(destination)
    _warn_of_idle_options(resolved)
    host = host_code.start_building(resolved)
    around = autocast.current()
    with progress.activity(f"exporting {destination.name}", resolved), autocast.set_to({}):
        traced, shapes = _traced(module, args, kwargs, dynamic_shapes, around)
        if traced.autocasts and "numerics.round_every_op" not in resolved.chosen():
            resolved = resolved.updated({"numerics.round_every_op": True})
        tensors = [*map(example, traced.inputs.values()), *(w.tensor for w in traced.weights)]
        device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
        machine = machine_for(device, resolved)
        package = _Package(traced, shapes, lower(traced, shapes, machine, resolved), machine)
        with folders.replacing(destination) as folder:
            package.write(folder, resolved)
            host_code.write(folder, host, resolved)
    return destination


def _traced(
    module: Any, args: Any, kwargs: Any, dynamic_shapes: Any, around: autocast.State
) -> tuple[Traced, Shapes]:
    with autocast.set_to(around):
        program = exported(module, args, kwargs, dynamic_shapes)
    program, autocasts = autocast.with_explicit_casts(program, around)
    traced, model = trace(program), None
    traced.autocasts = autocasts
    if not isinstance(module, torch.export.ExportedProgram):
        arguments = tuple(args), dict(kwargs or {})
        traced.examples = list(filter(torch.is_tensor, exporting.tree_leaves(arguments)))
        model = small_sizes.eager_model(as_module(module), arguments, around)
    shapes = Shapes(traced)
    check_graph(traced.module.graph)
    small_sizes.Trial(traced, shapes, program, model).run()
    return traced, shapes


def _warn_of_idle_options(options: Options) -> None:
    usual = Options().as_dict()
    changed = [name for name, value in options.as_dict().items() if value != usual[name]]
    if options.tune.kernels or options.tune.descent or options.cache.tuning == "retime":
        reason = "export times no kernel: it can only use the tuning records of torch.compile"
        warnings.warn(reason, stacklevel=3)
    changed = [name for name in changed if name not in ("tune.kernels", "tune.descent")]
    if idle := [name for name in changed if name.startswith(_ONLY_IN_PYTHON)]:
        warnings.warn(f"these options do not apply to a package: {', '.join(idle)}", stacklevel=3)


class _Package:
    def __init__(self, traced: Traced, shapes: Shapes, lowered: Lowered, machine: Machine) -> None:
        self.traced, self.shapes, self.lowered, self.machine = traced, shapes, lowered, machine
        for plan in (lowered.calls, lowered.folding):
            check_exportable(plan)
        used = read_inputs(lowered.calls)
        read = {node for at, node in enumerate(lowered.placeholders) if at in used}
        read.update(lowered.folding_inputs)
        self.weights = [weight for weight in traced.weights if weight.node in read]
        self.places = {x: (Source.INPUT, n) for n, x in enumerate(traced.inputs.values())}
        self.places |= {w.node: (Source.WEIGHT, n) for n, w in enumerate(self.weights)}
        self.binaries: dict[Build, int] = {}
        self.symbols, self.ranges = self._symbols(traced.examples)
        # By kernels. The library runs none where an empty size leaves nothing to write.
        self.served = {s: Range(max(r.low, s.low or 0), r.high) for s, r in self.ranges.items()}

    def _symbols(self, examples: list[torch.Tensor]) -> tuple[list[list[int]], Ranges]:
        """Where each is read, and its range. Its hint becomes its value in the examples."""
        places, ranges = [], {}
        for received in self.lowered.calls.inputs:
            for binding in received.bindings:
                node = self.lowered.placeholders[received.path[0]]
                if binding.source != "size":
                    raise ExportError(f"the strides of {node.name} do not follow from its sizes")
                size = self.shapes.range_of(expression(example(node).shape[binding.dim]))
                at, symbol, unit = self.places[node][1], binding.symbol, binding.divisor
                low, high = -(-size.low // unit), size.high and size.high // unit
                hint = examples[at].shape[binding.dim] // unit if examples else symbol.hint
                symbol.hint = max(low, 1, min(hint, high or hint))
                ranges[symbol] = Range(low, high)
                places.append([at, binding.dim, unit])
        return places, ranges

    def write(self, folder: Path, options: Options) -> None:
        program, libraries = self._program()
        tensors = {w.names[0]: w.tensor.detach().cpu().contiguous() for w in self.weights}
        save_file(_without_sharing(tensors), folder / folders.WEIGHTS)
        program["binaries"] = [self._binary(folder, build.result()) for build in self.binaries]
        (folder / "program.json").write_text(json.dumps(program, separators=(",", ":")))
        bundles = "blas" in libraries and options.aot.bundle_blas
        manifest = self._manifest(libraries, host_code.bundle_blas(folder) if bundles else "")
        lines = (f" {json.dumps(name)}: {_by_lines(value)}" for name, value in manifest.items())
        (folder / folders.MANIFEST).write_text("{\n" + ",\n".join(lines) + "\n}\n")
        shutil.copymode(folder / folders.MANIFEST, folder / folders.WEIGHTS)  # it was private

    def _binary(self, folder: Path, binary: bytes) -> Record:
        """The loader tells libraries apart by path, so a name follows from the content."""
        is_gpu = self.machine.device.type == "cuda"
        name = f"kernels/{hashlib.sha256(binary).hexdigest()[:16]}.{'cubin' if is_gpu else 'so'}"
        (folder / "kernels").mkdir(exist_ok=True)
        (folder / name).write_bytes(binary)
        return {"file": name} | ({"entry": entry_name(binary).decode()} if is_gpu else {})

    def _program(self) -> tuple[Record, list[str]]:
        lowered = self.lowered

        def binary(build: Build) -> int:
            return self.binaries.setdefault(build, len(self.binaries))

        calls, folding = (
            Routine(p, self.machine, binary) for p in (lowered.calls, lowered.folding)
        )

        def shapes(tensors: Any) -> list[list[int]]:
            return [[calls.size(lowered.sizes(n)) for n in tensor.shape] for tensor in tensors]

        def placed(nodes: Any) -> dict[int, tuple[Source, int]]:
            return {at: self.places[x] for at, x in enumerate(nodes) if x in self.places}

        folded, first = list(map(buffer_of, lowered.folding.outputs)), len(lowered.placeholders)
        inputs = placed(lowered.placeholders)
        inputs |= {first + n: (Source.FOLDED, n) for n in range(len(folded))}
        checks = self.shapes.checks(lowered.sizes)
        program = {
            "symbols": self.symbols,
            "example": [symbol.hint for symbol in self.ranges],
            "input_shapes": shapes(map(example, self.traced.inputs.values())),
            "output_shapes": shapes(lowered.outputs),
            "checks": [
                [calls.size(n), text] for n, text in checks if bounds(n, self.ranges)[0] < 0
            ],
            "allowances": running.matmul_precision() & _ALLOWANCES,
            "folded_bytes": [max(buffer.span.hint, 0) * buffer.dtype.size for buffer in folded],
            "calls": calls.record(inputs, Source.OUTPUT, self.served),
            "folding": folding.record(placed(lowered.folding_inputs), Source.FOLDED, {}),
        }
        return program, sorted(calls.libraries | folding.libraries)

    def _manifest(self, libraries: list[str], blas: str) -> Record:
        traced = self.traced
        inputs = [self._tensor(name, example(node), True) for name, node in traced.inputs.items()]
        for record, node in zip(inputs, traced.inputs.values(), strict=True):
            record |= {"is_overwritten": True} if node in traced.updates else {}
        outputs = zip(traced.outputs, self.lowered.outputs, strict=True)
        unused = (w for w in traced.weights if all(w is not own for own in self.weights))
        return {
            "format": folders.FORMAT,
            "target": self.machine.record,
            "libraries": libraries,
            "blas": blas,
            "inputs": inputs,
            "outputs": [self._tensor(name, tensor, False) for name, tensor in outputs],
            "arguments": traced.arguments,
            "results": traced.results,
            "weights": list(map(self._weight, self.weights)),
            "unused_weights": [name for weight in unused for name in weight.names],
        }

    def _weight(self, weight: Weight) -> Record:
        record = self._tensor(weight.names[0], example(weight.node), False)
        return record | {"aliases": weight.names[1:]}

    def _tensor(self, name: str, tensor: torch.Tensor, is_input: bool) -> Record:
        if tensor.dim() > MAX_RANK:
            raise ExportError(f"{name} has more than {MAX_RANK} dimensions")
        sizes = list(map(expression, tensor.shape))
        ends: list[Any] = [bounds(self.lowered.sizes(n), self.ranges) for n in tensor.shape]
        if is_input:
            ends = [
                (r.low, math.inf if r.high is None else r.high)
                for r in map(self.shapes.range_of, sizes)
            ]
        return {
            "name": name,
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": [int(n) if n.is_Integer else self.shapes.text(n) for n in sizes],
            "smallest": [int(max(low, 0)) for low, _ in ends],
            "largest": [int(high) if high < 2**62 else -1 for _, high in ends],
            "order": memory_order(tensor),
        }


def _without_sharing(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses views of one storage."""
    seen: set[int] = set()
    for name, tensor in tensors.items():
        if (storage := tensor.untyped_storage().data_ptr()) in seen:
            tensors[name] = tensor.clone()
        seen.add(storage)
    return tensors


def _by_lines(value: Any) -> str:
    if not (value and isinstance(value, list) and isinstance(value[0], dict)):
        return json.dumps(value)
    return "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
