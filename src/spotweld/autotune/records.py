"""Tuning results on disk, by kernel, size bucket and hardware. docs/tuning.md has the format."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from spotweld.cache.disk import cache_folder, offer, read_loaded, write_atomically
from spotweld.ir.kernel import Access, Kernel, Op, Reduction, Value
from spotweld.options import CacheOptions
from spotweld.targets.interface import Choice, Sizes

FORMAT = 1


def path_of(name: str, options: CacheOptions) -> Path:
    return cache_folder(options) / "tuning" / name


def hashed_name(description: str) -> str:
    """Users hold records under these names, so what goes into a description must not change."""
    return hashlib.sha256(description.encode()).hexdigest() + ".json"


def machine_of(device: torch.device) -> str:
    """For merges and GEMMs. A kernel's search space names its machine itself."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.backends.cpu.get_cpu_capability()} x{torch.get_num_threads()}"


def _without_equal_values(kernel: Kernel) -> Kernel:
    """A variance's special case for equal values is no part of a kernel's name."""
    spreads = {v.args for v in kernel.body if isinstance(v, Reduction) and v.op == "m2"}

    def is_guard(value: Value) -> bool:
        for op in ("where", "bit_and", "eq", "max"):
            if getattr(value, "op", None) != op:
                return False
            value = value.args[0]
        return isinstance(value, Op) and value.op == "bitcast" and value.args in spreads

    plain = kernel.rewritten(lambda value: value.args[2] if is_guard(value) else value)
    return plain.only(plain.writes) if spreads else kernel


def record_name(kernel: Kernel, sizes: Sizes, residues: Sequence[int], machine: str) -> str:
    """Depends on what a kernel computes, not on the code that we generate for it."""
    kernel = _without_equal_values(kernel)
    places = {axis: place for place, axis in enumerate(kernel.axes)}
    steps = [
        (
            f"{type(value).__name__} {getattr(value, 'op', '')} {value.dtype}",
            str(kernel.buffers[value.slot].dtype) if isinstance(value, Access) else "",
            sorted(places[axis] for axis in kernel.varies_with[value]),
        )
        for value in kernel.body
    ]
    extents = [axis.extent.evaluate(sizes) for axis in kernel.axes]
    # Sizes within a factor of two share a record, if they allow the same vectors.
    bucket = [(extent - 1).bit_length() for extent in extents], [n % 8 == 0 for n in extents[-1:]]
    described = [machine, kernel.schedule, steps, bucket, any(residues), bool(kernel.symbols)]
    return hashed_name(json.dumps(described))


def read_record(path: Path, like: Choice) -> Choice | None:
    """The stored choice, with `like` giving the parameters' names and types."""
    try:
        content = path.read_bytes() if path.exists() else read_loaded(path)
        if content is None:
            return None
        record = json.loads(content)
        if record["format"] != FORMAT:
            raise ValueError(f"it has format {record['format']!r}, and this release reads {FORMAT}")
        choice = {**like, **record["choice"]}
        if wrong := [name for name in choice if type(choice[name]) is not type(like.get(name))]:
            raise ValueError(f"its {wrong[0]!r} is {choice[wrong[0]]!r}")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        warnings.warn(f"spotweld ignores the tuning record {path}: {error}", stacklevel=2)
        return None
    offer(path, content)
    return choice


def write_record(path: Path, machine: str, choice: Choice) -> None:
    record = {"format": FORMAT, "machine": machine, "choice": dict(choice)}
    content = json.dumps(record, indent=1).encode() + b"\n"
    offer(path, content)
    write_atomically(path, content)
