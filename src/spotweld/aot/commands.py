"""What `spotweld export`, `run` and `inspect` do. Only the first needs torch."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors

from spotweld import saving
from spotweld.aot.arrays import Array
from spotweld.aot.folders import Folder
from spotweld.aot.interface import DTYPES
from spotweld.aot.loading import Package
from spotweld.errors import ExportError, InputError

Record = Mapping[str, Any]
_IN_FILES = "BOOL U8 I8 I16 I32 I64 F8_E4M3 F8_E5M2 F16 BF16 F32 F64"
_NAMES_IN_FILES = dict(zip(DTYPES, _IN_FILES.split(), strict=True))
_WARM_UP_CALLS = 3


def export_file(model: Path, path: Path, options: Mapping[str, Any]) -> Path:
    import torch

    from spotweld.aot.exporting import export

    try:
        program = torch.export.load(model)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ExportError(f"{model} is not a program from torch.export.save: {reason}") from None
    return export(program, path=path, options=options)


def read_tensors(
    package: Package, path: Path, records: Sequence[Record], laid_out: bool
) -> list[Array]:
    """Those that the records name, in the package's memory."""
    try:
        stored = dict(safetensors.deserialize(path.read_bytes()))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a safetensors file: {error}") from None
    names = {theirs: ours for ours, theirs in _NAMES_IN_FILES.items()}
    found = []
    for record in records:
        if (tensor := stored.get(record["name"])) is None:
            raise InputError(f"{path} has no tensor named {record['name']!r}")
        if tensor["dtype"] not in names:
            raise InputError(f"{record['name']!r} is {tensor['dtype']}, which no package takes")
        shape = tuple(tensor["shape"])
        order = record["order"] if laid_out and len(shape) == len(record["order"]) else None
        found.append(
            Array(package._handle, names[tensor["dtype"]], shape, order or range(len(shape)))
        )
        found[-1].fill_with(bytes(tensor["data"]))
    return found


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    """safetensors' own writers need a framework that has every type."""
    header, data, end = {}, [tensor.tobytes() for tensor in tensors.values()], 0
    for (name, tensor), own in zip(tensors.items(), data, strict=True):
        offsets = [end, end := end + len(own)]
        dtype = _NAMES_IN_FILES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    saving.save(path, b"".join([len(text).to_bytes(8, "little"), text, *data]))


def relative_error(got: Array, wanted: Array) -> float:
    """The norm of the difference over that of `wanted`. Integers and bytes must be equal."""
    import numpy as np

    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return math.inf
    if "float" not in got.dtype or "float8" in got.dtype:
        return 0 if got.tobytes() == wanted.tobytes() else math.inf
    x, y = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
    with np.errstate(all="ignore"):
        error = np.linalg.norm(x[differs] - y[differs]) / np.linalg.norm(y[np.isfinite(y)])
    return float(error) if differs.any() else 0


def usual_tolerance(dtype: str) -> float:
    return 3e-2 if DTYPES[dtype][0] < 4 else 1e-3


def seconds_a_call(package: Package, inputs: Sequence[Array], calls: int) -> float:
    for _ in range(_WARM_UP_CALLS):
        package.run(inputs)
    start = time.perf_counter()
    for _ in range(calls):
        package.run(inputs)
    return (time.perf_counter() - start) / calls


def checked(path: Path) -> Folder:
    """Loads none of its code."""
    folder = Folder(path)
    for name in folder.files:
        folder.check(name)
    return folder


def summary(folder: Folder) -> Iterator[tuple[str, str]]:
    manifest, target = folder.manifest, folder.manifest["target"]
    device = (
        f"sm_{target['arch']}" if "arch" in target else " ".join(["cpu", *target["instructions"]])
    )
    libraries = [manifest["blas"] or name for name in manifest["libraries"]]
    yield "format", str(manifest["format"])
    yield "target", f"{device}, on {target['host']} Linux"
    yield "libraries", ", ".join(libraries) or "none"
    yield "kernels", str(sum(name.startswith("kernels/") for name in folder.files))
    yield "weights", str(len(manifest["weights"]))
    yield "files", f"{len(folder.files)}, all intact"


def shape_text(record: Record) -> str:
    """Such as `(1..8, 128)`."""
    ends = zip(record["smallest"], record["largest"], strict=True)
    sizes = (
        str(low) if low == high else f"{low}..{'' if high < 0 else high}" for low, high in ends
    )
    order = "" if record["order"] == sorted(record["order"]) else f" in the order {record['order']}"
    return f"({', '.join(sizes)}){order}"
