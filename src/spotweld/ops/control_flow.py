"""What control flow does, given its bodies as functions of a list of inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Bodies = Sequence[Callable[[list[Any]], list[Any]]]
Tensors = Sequence[torch.Tensor]
RADIX = 8  # elements of an associative scan that one thread combines


def branch(bodies: Bodies, predicate: Any, operands: Sequence[Any]) -> Sequence[Any]:
    return bodies[0 if predicate else 1](list(operands))


def loop(
    bodies: Bodies, initial: Sequence[Any], fixed: Sequence[Any], stacks: bool = False
) -> Sequence[Any]:
    """With `stacks`, the carried values after every step, which the backward pass needs."""
    test, step = bodies
    if not test([*initial, *fixed])[0]:
        return _copies([x[None] for x in initial] if stacks else initial)
    carried, count, goes_on, history = initial, len(initial), True, []
    while goes_on:
        carried = step([*carried, *fixed])
        goes_on = carried.pop() if len(carried) > count else test([*carried, *fixed])[0]
        if stacks:
            history.append(carried)
    return [torch.stack(x) for x in zip(*history, strict=True)] if stacks else carried


def scan(
    bodies: Bodies, initial: Tensors, read: Tensors, fixed: Sequence[Any], written: Tensors
) -> Tensors:
    """Each step takes a slice of every tensor in `read`, and fills one of each in `written`."""
    (step,), carried, count = bodies, initial, len(read)
    for slices in zip(*(x.unbind() for x in (*read, *written)), strict=True):
        carried = step([*carried, *slices[:count], *fixed, *slices[count:]])
    return _copies(initial) if carried is initial else carried


def in_chunks(bodies: Bodies, rows: int, size: int, written: Tensors, fixed: Sequence[Any]) -> None:
    """Each step fills up to `size` rows of every tensor in `written`."""
    for start in range(0, rows, size):
        slices = [x[start : start + size] for x in written]
        bodies[0]([start, min(size, rows - start), *slices, *fixed])


def associative_scan(
    bodies: Bodies, orders: Sequence[list[int]], xs: Tensors, fixed: Sequence[Any]
) -> Tensors:
    """Reduces blocks, scans their totals, and scans each block from there. Results are padded.

    `orders` has each tensor's dimensions from slowest to fastest in memory.
    """
    reduce_blocks, scan_blocks = bodies
    blocks, before = -(-len(xs[0]) // RADIX), xs
    if blocks > 1:
        before = associative_scan(bodies, orders, reduce_blocks([*xs, *fixed]), fixed)
    results = [
        torch.empty_permuted((blocks * RADIX, *x.shape[1:]), order, dtype=x.dtype, device=x.device)
        for x, order in zip(xs, orders, strict=True)
    ]
    places = (place for y in results for place in y.unflatten(0, (blocks, RADIX)).unbind(1))
    scan_blocks([*xs, *fixed, *before, *places])
    return results


def _copies(values: Sequence[Any]) -> list[Any]:
    """Results must not be the caller's tensors."""
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in values]
