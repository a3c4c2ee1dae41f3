"""Rough times of computing and communicating, in seconds, at the traced sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from spotweld.ir.graph import CallKind, Pattern
from spotweld.ir.index import product
from spotweld.ir.plan import Buffer, Invoke, View, buffer_of
from spotweld.ir.structured import LibraryOp
from spotweld.options import CommOptions
from spotweld.passes.fuse.units import Unit


@dataclass(frozen=True)
class _Machine:
    launch: float
    memory: float  # bytes a second
    narrow_flops: float  # of GEMMs
    flops: float
    latency: float  # of a collective, for each doubling of its ranks
    bandwidth: float  # GB/s, as the options are
    network_bandwidth: float


_GPU = _Machine(3e-6, 2.5e12, 6e14, 5e13, 6e-6, 300, 25)
_CPU = _Machine(3e-6, 2e10, 1e11, 1e11, 2e-4, 1, 1)
_RANKS_IF_UNKNOWN = 8
_COMPUTING = (CallKind.LIBRARY, CallKind.FALLBACK, CallKind.USER_KERNEL)


def _machine(device: str) -> _Machine:
    return _CPU if device == "cpu" else _GPU


def _elements(tensor: Buffer | View) -> int:
    return product(tensor.shape).hint


def bytes_of(tensor: Buffer | View) -> int:
    buffer = buffer_of(tensor)
    return 0 if buffer.strides is None else _elements(tensor) * buffer.dtype.size


def transfer_seconds(
    pattern: Pattern, size: int, ranks: Sequence[int], device: str, options: CommOptions
) -> float:
    """`size` is the bytes of the larger of one rank's input and result.

    Each rank exchanges all but its own share, over its node's links and the network at once.
    """
    machine, ranks = _machine(device), ranks or range(_RANKS_IF_UNKNOWN)
    count, nodes = len(ranks), len({rank // options.node_size for rank in ranks})
    near = size * (1 - nodes / count)
    # Ranks of one node split its traffic with the others, unless each has its own to send.
    far = size * (1 - 1 / nodes) * (1 if pattern is Pattern.ALL_TO_ALL else nodes / count)
    seconds = max(
        near / (options.bandwidth or machine.bandwidth),
        far / (options.network_bandwidth or machine.network_bandwidth),
    )
    passes = 2 if pattern is Pattern.ALL_REDUCE else 1
    return passes * (seconds / 1e9 + machine.latency * (count - 1).bit_length())


def arithmetic_of(invoke: Invoke) -> int:
    """Of a library call: a multiply and an add for each term of its sums."""
    target, matrices = invoke.call.target, [x for x in invoke.operands if len(x.shape) > 1]
    if len(matrices) < 2 or not invoke.results:
        return 0
    name, result = invoke.call.origin.op, _elements(invoke.results[0].buffer)
    if isinstance(target, LibraryOp):
        return 2 * result * target.terms(invoke.operands)
    if "attention" in name or "sdpfa" in name:  # the passes of training are no structured ops
        keys = matrices[2 % len(matrices)].shape[-2].hint
        return (10 if "backward" in name else 4) * result * keys
    if "convolution" in name:
        return 4 * _elements(matrices[0]) * product(matrices[-1].shape[1:]).hint
    return 2 * result * matrices[0].shape[-1].hint


def compute_seconds(unit: Unit) -> float:
    invoke = unit.invoke
    if invoke is None:
        machine = _machine(unit.stages[0].target.buffer.device)
        return machine.launch + unit.traffic / machine.memory
    tensors = [*invoke.operands, *unit.written]
    if invoke.call.kind not in _COMPUTING or not tensors:
        return 0.0
    largest = buffer_of(max(tensors, key=bytes_of))
    machine = _machine(largest.device)
    seconds = sum(map(bytes_of, tensors)) / machine.memory
    if invoke.call.kind is CallKind.LIBRARY:
        rate = machine.narrow_flops if largest.dtype.is_narrow else machine.flops
        seconds = max(seconds, arithmetic_of(invoke) / rate)
    return machine.launch + seconds
