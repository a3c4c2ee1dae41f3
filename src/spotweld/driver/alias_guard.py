"""Guards a graph that overwrites an argument against arguments that overlap it in a new way.

Neither Dynamo nor AOTAutograd checks this, and the graph would silently miss the write.
"""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from spotweld.errors import FallbackError
from spotweld.frontend import nodes
from spotweld.native.loading import engine
from spotweld.options import Options
from spotweld.torch_shim.running import span
from spotweld.torch_shim.storages import storage_address

Overlaps = set[tuple[int, int, int, bool]]


def _start(tensor: torch.Tensor) -> int:
    """`data_ptr` is quicker, but unfreezes a weight."""
    return storage_address(tensor) + tensor.storage_offset() * tensor.element_size()


def _bytes(tensor: torch.Tensor) -> int:
    return span(tensor) * tensor.element_size()


def _quick_check(
    module: fx.GraphModule, examples: Sequence[Any], tensors: list[int], written: set[int],
    is_frozen: bool,
) -> Callable[[Sequence[Any]], bool]:  # fmt: skip
    """Makes a test of whether nothing overlaps what is written, which the engine runs."""
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    table = array("q", [x for at in tensors for x in (at, _bytes(examples[at]), at in written)])
    growing = [
        (3 * row + 1, at)
        for row, at in enumerate(tensors)
        if fakes[at] is None or not nodes.are_fixed((*fakes[at].shape, *fakes[at].stride()))
    ]
    are_apart = partial(engine().are_apart, _start if is_frozen else torch.Tensor.data_ptr)

    def check(args: Sequence[Any]) -> bool:
        sizes = table[:]
        for place, at in growing:
            sizes[place] = _bytes(args[at])
        return are_apart(args, sizes.tobytes())

    return check


def _overlaps(args: Sequence[Any], tensors: list[int], written: set[int]) -> Overlaps:
    """Each overlapping pair that has a written member.

    With it come the bytes between their starts, and whether they have one storage.
    """
    storages = {position: args[position].untyped_storage() for position in tensors}
    tensors = [position for position in tensors if storages[position].nbytes()]
    found: Overlaps = set()
    earlier: list[tuple[int, int, int]] = []
    for start, size, position in sorted((_start(args[p]), _bytes(args[p]), p) for p in tensors):
        end = start + size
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
    module: fx.GraphModule,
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
    are_apart = _quick_check(module, examples, tensors, written, bool(options.rewrite.freeze))
    eager = module.forward

    def run(*args: Any) -> Any:
        found = set() if are_apart(args) else _overlaps(args, tensors, written)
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
