"""A package's tensors in safetensors files, without torch."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors

from spotweld import saving
from spotweld.aot.arrays import Array
from spotweld.aot.interface import DTYPES
from spotweld.aot.loading import Entry
from spotweld.errors import InputError

Record = Mapping[str, Any]
_IN_FILES = "BOOL U8 I8 I16 I32 I64 F8_E4M3 F8_E5M2 F16 BF16 F32 F64"
_NAMES_IN_FILES = dict(zip(DTYPES, _IN_FILES.split(), strict=True))


def read_tensors(
    package: Entry, path: Path, records: Sequence[Record], laid_out: bool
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
