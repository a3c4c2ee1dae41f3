"""Reorders a Plan's steps where that lowers its peak of memory."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

from spotweld.ir.graph import CallKind
from spotweld.ir.plan import Buffer, Invoke, Plan, Work, buffers_used, buffers_written
from spotweld.passes.dependencies import dependencies, is_pure
from spotweld.passes.memory.liveness import with_lifetimes

_LEAST_GAIN = 0.02  # the user's order tends to suit the caches better
_LEAST_DEFERRED, _PLACES_TRIED = 0.05, 6  # a share of the peak, and a count


def reorder_for_peak_memory(plan: Plan) -> Plan:
    """Pure steps move, between the others, which keep their places."""
    work, inputs = plan.work, {received.buffer for received in plan.inputs}
    if any(isinstance(step, Invoke) and step.call.kind is CallKind.COLLECTIVE for step in work):
        return plan  # its order already weighs memory against overlap
    kept = kept_buffers(plan)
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
    other = with_lifetimes(plan, moved)
    peaks = [max(held_bytes(order), default=0) for order in (plan, other)]
    plan = other if peaks[1] < (1 - _LEAST_GAIN) * peaks[0] else plan
    return _with_neighbour_behind_peak(_with_largest_result_deferred(plan))


def _with_neighbour_behind_peak(plan: Plan) -> Plan:
    """Of a layer's two gradients, the one that frees an operand should come first."""
    work, needs, (peak, top) = plan.work, dependencies(plan.work), _peak_of_calls(plan)
    best, least, most = plan, (1 - _LEAST_GAIN) * peak, max(held_bytes(plan), default=0)
    for at in range(top - 1, max(top - 1 - _PLACES_TRIED, -1), -1):
        if not all(map(is_pure, work[at : top + 1])):
            break
        if not any(at in earlier for earlier in needs[at + 1 : top + 1]):
            own, _ = _peak_of_calls(other := _moved_behind(plan, at, top))
            if own < least and max(held_bytes(other)) <= most:
                best, least = other, own
    return best


def _moved_behind(plan: Plan, at: int, later: int) -> Plan:
    work = plan.work
    order = [*work[:at], *work[at + 1 : later + 1], work[at], *work[later + 1 :]]
    return with_lifetimes(plan, order)


def _peak_of_calls(plan: Plan) -> tuple[int, int]:
    """Its bytes and its step. Kernels are left out, since they may yet work in place."""
    steps = enumerate(zip(plan.work, held_bytes(plan), strict=True))
    return max(((held, at) for at, (x, held) in steps if isinstance(x, Invoke)), default=(0, 0))


def _with_largest_result_deferred(plan: Plan) -> Plan:
    """The gradient of a language model's head comes first, when all activations are still held.

    Only the steps from there on count, since in-place reuse may yet lower an earlier peak.
    """
    work, needed = plan.work, set[int]().union(*dependencies(plan.work))
    unread = {
        at: sum(buffer.likely_bytes for buffer in buffers_written(step))
        for at, step in enumerate(work)
        if at not in needed and is_pure(step)
    }
    if not unread:
        return plan
    at, held = max(unread, key=unread.__getitem__), held_bytes(plan)
    if unread[at] < _LEAST_DEFERRED * max(held):
        return plan
    end = next((n for n in range(at + 1, len(work)) if not is_pure(work[n])), len(work))
    places = range(at + 1, end, max((end - at) // _PLACES_TRIED, 1))
    others = (_moved_behind(plan, at, later) for later in places)
    # Of equal peaks, take the one with the lowest runners-up, since reuse may lower the highest.
    best = min(others, key=lambda other: sorted(held_bytes(other)[at:])[::-1], default=plan)
    return best if max(held_bytes(best)[at:]) < (1 - _LEAST_GAIN) * max(held[at:]) else plan


def kept_buffers(plan: Plan) -> set[Buffer]:
    """Those that outlive a call."""
    return {x.buffer for x in plan.inputs if not x.is_donated}.union(plan.returned)


def held_bytes(plan: Plan) -> list[int]:
    """While each step runs: what the plan has made or been donated, and has not yet freed."""
    donated = sum(x.buffer.likely_bytes for x in plan.inputs if x.is_donated)
    live = live_bytes(plan.work, {x.buffer for x in plan.inputs}, kept_buffers(plan))
    return [donated + size for size in live]


def live_bytes(work: Sequence[Work], inputs: set[Buffer], kept: set[Buffer]) -> Iterator[int]:
    """Of the buffers that the steps make, while each step runs."""
    last_use = {buffer: at for at, step in enumerate(work) for buffer in buffers_used(step)}
    exists, held = set(inputs), 0
    for at, step in enumerate(work):
        used = set(buffers_used(step))
        held += sum(buffer.likely_bytes for buffer in used - exists)
        exists |= used
        yield held
        held -= sum(buffer.likely_bytes for buffer in used - kept if last_use[buffer] == at)


def _freeing_first(
    steps: list[Work], uses: Counter[Buffer], exists: set[Buffer], kept: set[Buffer]
) -> list[Work]:
    """The given order, except that a step runs as soon as it frees more than it allocates."""
    used = [set(buffers_used(step)) for step in steps]
    users: dict[Buffer, set[int]] = defaultdict(set)
    for at, buffers in enumerate(used):
        for buffer in buffers:
            users[buffer].add(at)

    def entry(at: int) -> tuple[bool, int]:
        freed = sum(buffer.likely_bytes for buffer in used[at] - kept if uses[buffer] == 1)
        return freed <= sum(buffer.likely_bytes for buffer in used[at] - exists), at

    sorter = TopologicalSorter(dict(enumerate(dependencies(steps))))
    sorter.prepare()
    ready, order = set(sorter.get_ready()), []
    queue = sorted(map(entry, ready))
    while queue:
        if (at := heapq.heappop(queue)[1]) not in ready:
            continue
        ready.remove(at)
        order.append(steps[at])
        uses.subtract(used[at])
        exists.update(used[at])
        sorter.done(at)
        ready.update(followers := sorter.get_ready())
        last_users = (other for b in used[at] if uses[b] == 1 for other in users[b])
        for other in ready.intersection((*followers, *last_users)):
            heapq.heappush(queue, entry(other))
    return order
