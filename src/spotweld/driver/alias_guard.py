"""Guards a graph that overwrites an argument against arguments that overlap it in a new way.

Neither Dynamo nor AOTAutograd checks this, and the graph would silently miss the write.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld.errors import FallbackError
from spotweld.options import Options
from spotweld.torch_shim.running import span
from spotweld.torch_shim.storages import storage_address

Overlaps = set[tuple[int, int, int, bool]]


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    start = storage_address(tensor) + tensor.storage_offset() * tensor.element_size()
    return start, start + span(tensor) * tensor.element_size()


def _extents(tensors: list[torch.Tensor], keeps_marks: bool) -> tuple[list[int], list[int]]:
    """Where each storage starts, and its bytes. `data_ptr` is quicker, but unfreezes a weight."""
    storages = list(map(torch.Tensor.untyped_storage, tensors))
    sizes = list(map(torch.UntypedStorage.nbytes, storages))
    if keeps_marks or not all(sizes):
        return [size and storage_address(x) for x, size in zip(tensors, sizes, strict=True)], sizes
    return list(map(torch.UntypedStorage.data_ptr, storages)), sizes


def _are_apart(starts: list[int], sizes: list[int]) -> bool:
    pairs = itertools.pairwise(sorted(zip(starts, sizes, strict=True)))
    return all(start + size <= after for (start, size), (after, _) in pairs)


def _overlaps(args: Sequence[Any], tensors: list[int], written: set[int]) -> Overlaps:
    """Each overlapping pair that has a written member.

    With it come the bytes between their starts, and whether they have one storage.
    """
    storages = {position: args[position].untyped_storage() for position in tensors}
    tensors = [position for position in tensors if storages[position].nbytes()]
    found: Overlaps = set()
    earlier: list[tuple[int, int, int]] = []
    for start, end, position in sorted((*_byte_range(args[p]), p) for p in tensors):
        earlier = [entry for entry in earlier if entry[1] > start]
        for other_start, _, other in earlier:
            if end > start and (position in written or other in written):
                found.add(
                    (other, position, start - other_start, storages[other] is storages[position])
                )
        earlier.append((start, end, position))
    return found


def places(args: Sequence[Any], positions: Sequence[int]) -> list[tuple[int, int]]:
    """For each of some tensors, the first of them that has its storage, and its offset there."""
    firsts: dict[torch.UntypedStorage, int] = {}
    return [
        (firsts.setdefault(args[at].untyped_storage(), at), args[at].storage_offset())
        for at in positions
    ]


def guarded(
    compiled: Callable[..., Any],
    eager: Callable[..., Any],
    examples: Sequence[Any],
    mutated: list[bool],
    options: Options,
) -> Callable[..., Any]:
    tensors = [
        position
        for position, example in enumerate(examples)
        if type(example) in (torch.Tensor, torch.nn.Parameter) and example.layout is torch.strided
    ]
    # Where AOTAutograd merged aliased arguments, its flags no longer line up with ours.
    lines_up = len(mutated) == len(examples)
    written = {position for position in tensors if not lines_up or mutated[position]}
    # AOTAutograd has seen only the overlaps within one storage.
    expected = {overlap for overlap in _overlaps(examples, tensors, written) if overlap[-1]}
    # It rebuilds merged arguments from one base, at the offsets that they had when it traced.
    owners = [first for first, _ in places(examples, tensors)] if expected or not lines_up else []
    merged = [at for at, first in zip(tensors, owners, strict=False) if owners.count(first) > 1]
    traced = places(examples, merged)
    is_frozen, apart = bool(options.rewrite.freeze), None

    def run(*args: Any) -> Any:
        nonlocal apart
        extents = _extents(list(map(args.__getitem__, tensors)), is_frozen)
        if is_apart := extents == apart or _are_apart(*extents):
            apart = extents
        found = set() if is_apart else _overlaps(args, tensors, written)
        if found == expected and (not merged or places(args, merged) == traced):
            return compiled(*args)
        first, second, *_ = min(found ^ expected, default=merged)
        problem = (
            f"graph inputs {first} and {second} overlap or share memory differently than when the"
            " graph was compiled, and it overwrites one of them"
        )
        if not options.compile.fallback:
            raise FallbackError(f"{problem}; compile.fallback is False")
        warnings.warn(f"spotweld: {problem}, so this call runs eagerly", stacklevel=2)
        return eager(*args)

    return run
