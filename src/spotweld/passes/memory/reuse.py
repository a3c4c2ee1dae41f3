"""In-place buffer reuse: a kernel writes a result over an operand that is no longer live."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from spotweld.ir.gemm_kernel import GemmKernel
from spotweld.ir.index import ZERO, product
from spotweld.ir.kernel import Access, Kernel, Level, Load, Value, Write
from spotweld.ir.plan import (
    BoundKernel,
    Buffer,
    Launch,
    Plan,
    View,
    Work,
    buffer_of,
    buffers_used,
    buffers_written,
)
from spotweld.passes.dependencies import is_pure
from spotweld.passes.memory.liveness import with_lifetimes

# Smaller results are not worth a kernel that differs from its twins in other layers.
_SMALLEST_BYTES = 1 << 16


def reuse_in_place(plan: Plan) -> Plan:
    work = plan.work
    last_use = {buffer: at for at, step in enumerate(work) for buffer in buffers_used(step)}
    foreign = foreign_buffers(plan)
    returned, exists = set(plan.returned), set(foreign)
    homes: dict[Buffer, Buffer] = {}
    done: list[Work] = []
    for at, step in enumerate(work):
        if isinstance(step, Launch):
            users = Counter(buffer for part in step.parts for buffer in set(part.buffers))
            own = {buffer for buffer, count in users.items() if count == 1} - foreign
            dying = {b for b in own & exists if last_use[b] == at and b not in returned}
            dying -= set(buffers_written(step))
            parts = [overwriting(part, dying, own - exists, homes) for part in step.parts]
            done.append(with_homes(replace(step, parts=tuple(parts)), homes))
        else:
            done.append(with_homes(step, homes))
        exists.update(buffers_used(step))
    return with_lifetimes(
        replace(plan, outputs=tuple(at_home(x, homes) for x in plan.outputs)), done
    )


def foreign_buffers(plan: Plan) -> set[Buffer]:
    """What is the caller's, or may be held or viewed by a call that we know nothing of."""
    unknown = (step for step in plan.work if not is_pure(step))
    return {received.buffer for received in plan.inputs}.union(*map(buffers_used, unknown))


def at_home(value: Any, homes: dict[Buffer, Buffer]) -> Any:
    if not isinstance(value, Buffer | View) or buffer_of(value) not in homes:
        return value
    offset = value.offset if isinstance(value, View) else ZERO
    return View(homes[buffer_of(value)], value.shape, value.strides or (), offset)


def with_homes(step: Work, homes: dict[Buffer, Buffer]) -> Work:
    if isinstance(step, Launch):
        parts = (replace(p, buffers=tuple(homes.get(b, b) for b in p.buffers)) for p in step.parts)
        return replace(step, parts=tuple(parts))
    return replace(step, operands=tuple(at_home(operand, homes) for operand in step.operands))


def overwriting(
    part: BoundKernel, dying: set[Buffer], new: set[Buffer], homes: dict[Buffer, Buffer]
) -> BoundKernel:
    kernel, buffers, merged = part.kernel, part.buffers, dict[int, int]()
    for write, slot in overwritable(kernel):
        result, operand = buffers[write.slot], buffers[slot]
        is_free = write.slot not in merged and slot not in merged.values()
        if is_free and result in new and operand in dying:
            merged[write.slot] = slot
            homes[result] = homes.get(operand, operand)
    if merged:
        kept = [slot for slot in range(len(buffers)) if slot not in merged]
        numbers = {slot: kept.index(merged.get(slot, slot)) for slot in range(len(buffers))}
        kernel = kernel.rewritten(
            lambda v: replace(v, slot=numbers[v.slot]) if isinstance(v, Access) else v
        )
        kernel = replace(kernel, buffers=tuple(kernel.buffers[slot] for slot in kept))
        buffers = tuple(buffers[slot] for slot in kept)
    return replace(part, kernel=kernel, buffers=buffers)


def overwritable(kernel: Kernel) -> Iterator[tuple[Write, int]]:
    """Writes, each with a slot that is read only at the very element that the write goes to."""
    # Schedules for rows with column sums may run the kernel's parts in separate launches.
    is_in_parts = (kernel.schedule == "row" and kernel.reductions(Level.COLUMN)) or kernel.segment
    if is_in_parts or type(kernel) not in (Kernel, GemmKernel):
        return
    by_slot: dict[int, list[Access]] = {}
    for access in kernel.accesses:
        by_slot.setdefault(access.slot, []).append(access)
    for write in kernel.writes:
        slot = kernel.buffers[write.slot]
        if len(by_slot[write.slot]) > 1 or not _covers(kernel, write):
            continue
        if slot.span.hint * slot.dtype.size < _SMALLEST_BYTES:
            continue
        sources: set[Value] = set(kernel.needed([write], getattr(kernel, "sums", ())))
        for other, reads in by_slot.items():
            is_elementwise = all(
                isinstance(read, Load) and read.index == write.index and read in sources
                for read in reads
            )
            if is_elementwise and kernel.buffers[other] == slot:
                yield write, other


def _covers(kernel: Kernel, write: Write) -> bool:
    """Whether each point of the domain writes an element of its own, and they fill the buffer."""
    level, axes = Level.ELEMENT, kernel.axes
    if isinstance(kernel, GemmKernel):  # whose groups of rows are no dimension of the result
        level, axes = Level.ROW, (*(x for x in kernel.batch if x in write.index.axes), *kernel.rows)
    is_plain = write.level is level and not write.combine
    is_linear = set(write.index.strides()) == set(axes) == write.index.axes
    points = product(axis.extent for axis in axes)
    return is_plain and is_linear and points == kernel.buffers[write.slot].span
