"""Lets a GEMM or attention write its result straight into the concat that it is a part of.

A GEMM may also write over the tensor that its result updates, such as a sum of gradients.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from spotweld.ir.gemm_kernel import GemmKernel
from spotweld.ir.index import ONE, ZERO, Expr, product, recombine
from spotweld.ir.kernel import Kernel, Load, Slot, Value, Write
from spotweld.ir.plan import BoundKernel, Buffer, Launch, Plan, Work, buffers_used, symbols_in
from spotweld.ir.tiles import TileKernel
from spotweld.ops.operands import ALIGNMENT
from spotweld.passes.memory.liveness import with_lifetimes
from spotweld.passes.memory.reuse import overwriting


def concat_in_place(plan: Plan, concats: set[Buffer]) -> Plan:
    """Each element of `concats` is written once, before any is read, so a part may come early."""
    work: list[Work] = plan.work
    users: dict[Buffer, list[int]] = defaultdict(list)
    for at, step in enumerate(work):
        for buffer in buffers_used(step):
            users[buffer].append(at)
    given = {binding.symbol for received in plan.inputs for binding in received.bindings}
    returned, copied = set(plan.returned), set[int]()
    for at, step in enumerate(plan.work):
        for copy in filter(_is_copy, step.parts) if isinstance(step, Launch) else ():
            source, target = copy.buffers
            first, *others = users[source]
            is_private = source not in returned and others == [at] != [first]
            is_sized = symbols_in(target) <= given  # and so can be allocated earlier
            redirected = None
            if is_private and is_sized and target in concats:
                redirected = _redirected(work[first], copy)
            elif is_private and [n for n in users[target] if first <= n <= at] == [first, at]:
                redirected = _updating(work[first], copy)
            if redirected:
                work[first] = redirected
                copied.add(id(copy))
    if not copied:
        return plan
    for at, step in enumerate(work):
        if isinstance(step, Launch):
            work[at] = replace(step, parts=tuple(x for x in step.parts if id(x) not in copied))
    return with_lifetimes(plan, [x for x in work if not isinstance(x, Launch) or x.parts])


def _is_copy(part: BoundKernel) -> bool:
    kernel = part.kernel
    if [type(value) for value in kernel.body] != [Load, Write] or kernel.writes[0].combine:
        return False
    return bool(kernel.axes) and len({x.dtype for x in part.buffers}) < len(part.buffers)


def _redirected(step: Work, copy: BoundKernel) -> Launch | None:
    if not (isinstance(step, Launch) and isinstance(step.parts[0].kernel, GemmKernel | TileKernel)):
        return None
    (part,), (source, target) = step.parts, copy.buffers
    slot = part.buffers.index(source)
    accesses = [x for x in part.kernel.accesses if x.slot == slot]
    if len(accesses) != 1 or not isinstance(write := accesses[0], Write) or write.combine:
        return None
    if target in part.buffers or (index := _moved(write.index, copy.kernel, source)) is None:
        return None

    def rule(value: Value) -> Value:
        is_ours = isinstance(value, Write) and value.slot == slot
        return replace(value, index=index) if is_ours else value  # type: ignore[call-arg]

    buffers = tuple(target if x is source else x for x in part.buffers)
    slots = tuple(Slot(x.dtype, x.span) for x in buffers)
    kernel = replace(part.kernel.rewritten(rule), buffers=slots)
    return replace(step, parts=(replace(part, kernel=kernel, buffers=buffers),))


def _updating(step: Work, copy: BoundKernel) -> Launch | None:
    if not (isinstance(step, Launch) and isinstance(step.parts[0].kernel, GemmKernel)):
        return None
    (source, target), (load, write) = copy.buffers, copy.kernel.accesses
    homes: dict[Buffer, Buffer] = {}
    is_whole = product(copy.kernel.extents) == source.span and load.index == write.index
    part = overwriting(step.parts[0], {target}, {source}, homes)
    return replace(step, parts=(part,)) if homes and is_whole else None


def _moved(offset: Expr, copy: Kernel, source: Buffer) -> Expr | None:
    """Where a copy of all of `source`, in order, puts an element. Its vectors must stay whole."""
    load, write = copy.accesses
    steps, moves = load.index.strides(), write.index.strides()
    digits, inner = {}, ONE
    for axis in reversed(copy.axes):
        if steps.get(axis) != inner or axis not in moves:
            return None
        digits[axis] = offset // inner if axis is copy.axes[0] else offset // inner % axis.extent
        inner *= axis.extent
    start = write.index.substitute(dict.fromkeys(digits, ZERO))
    *jumps, step = (moves[axis] for axis in copy.axes)
    is_aligned = all(n * source.dtype.size % ALIGNMENT == 0 for n in (start, *jumps))
    if inner != product(source.shape) or step != 1 or not is_aligned:
        return None
    index = recombine(write.index.substitute(digits))
    return None if any(index.applications()) else index
