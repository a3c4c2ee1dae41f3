"""Reorders a Plan's steps where that lowers its peak of memory."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from spotweld.ir.graph import CallKind
from spotweld.ir.plan import Buffer, Invoke, Plan, Work, buffers_used
from spotweld.passes.dependencies import dependencies, is_pure
from spotweld.passes.memory.liveness import with_lifetimes

_LEAST_GAIN = 0.02  # the user's order tends to suit the caches better


def _bytes(buffer: Buffer) -> int:
    return 0 if buffer.strides is None else max(buffer.span.hint, 0) * buffer.dtype.size


def reorder_for_peak_memory(plan: Plan) -> Plan:
    """Pure steps move, between the others, which keep their places."""
    work, inputs = plan.work, {received.buffer for received in plan.inputs}
    if any(isinstance(step, Invoke) and step.call.kind is CallKind.COLLECTIVE for step in work):
        return plan  # its order already weighs memory against overlap
    kept = set(plan.returned) | inputs
    uses = Counter(buffer for step in work for buffer in set(buffers_used(step)))
    exists, moved = set(inputs), list[Work]()
    for is_movable, run in itertools.groupby(work, is_pure):
        steps = list(run)
        if is_movable:
            moved += _freeing_first(steps, uses, exists, kept)
        else:
            for step in steps:
                uses.subtract(set(buffers_used(step)))
                exists.update(buffers_used(step))
            moved += steps
    peaks = [peak_bytes(order, inputs, kept) for order in (work, moved)]
    return with_lifetimes(plan, moved) if peaks[1] < (1 - _LEAST_GAIN) * peaks[0] else plan


def peak_bytes(work: Sequence[Work], inputs: set[Buffer], kept: set[Buffer]) -> int:
    last_use = {buffer: at for at, step in enumerate(work) for buffer in buffers_used(step)}
    exists = set(inputs)
    peak = held = 0
    for at, step in enumerate(work):
        used = set(buffers_used(step))
        held += sum(map(_bytes, used - exists))
        exists |= used
        peak = max(peak, held)
        held -= sum(_bytes(buffer) for buffer in used - kept if last_use[buffer] == at)
    return peak


def _freeing_first(
    steps: list[Work], uses: Counter[Buffer], exists: set[Buffer], kept: set[Buffer]
) -> list[Work]:
    """The given order, except that a step runs as soon as it frees more than it allocates."""
    after, used = dependencies(steps), [set(buffers_used(step)) for step in steps]
    followers: dict[int, list[int]] = defaultdict(list)
    users: dict[Buffer, set[int]] = defaultdict(set)
    for at in range(len(steps)):
        for earlier in after[at]:
            followers[earlier].append(at)
        for buffer in used[at]:
            users[buffer].add(at)

    def entry(at: int) -> tuple[bool, int]:
        freed = sum(_bytes(buffer) for buffer in used[at] - kept if uses[buffer] == 1)
        return freed <= sum(map(_bytes, used[at] - exists)), at

    ready = sorted(entry(at) for at in range(len(steps)) if not after[at])
    order: dict[int, Work] = {}
    while ready:
        at = heapq.heappop(ready)[1]
        if at in order:
            continue
        order[at] = steps[at]
        uses.subtract(used[at])
        exists.update(used[at])
        changed = set(followers[at])
        for follower in changed:
            after[follower].discard(at)
        for buffer in used[at]:
            users[buffer].discard(at)
            changed.update(users[buffer] if uses[buffer] == 1 else ())
        for other in changed:
            if not after[other]:
                heapq.heappush(ready, entry(other))
    return list(order.values())
