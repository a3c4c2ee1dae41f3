"""torch's functional collectives, which a build without torch.distributed lacks."""

from __future__ import annotations

from typing import Any

import torch

NAMESPACE = "_c10d_functional"


def name_of(op: Any) -> str:
    """`all_reduce` for that functional collective, and nothing for any other kind of operator."""
    return op._opname if getattr(op, "namespace", None) == NAMESPACE else ""


def is_blocking(op: Any) -> bool:
    """DTensor's own operators, which have finished when they return."""
    return getattr(op, "namespace", None) == "_dtensor"


def operator(name: str) -> Any:
    return getattr(torch.ops._c10d_functional, name).default


def wait(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops._c10d_functional.wait_tensor.default(tensor)


def ranks_of(group: Any) -> tuple[int, ...]:
    """Of the process group with this name. Empty if it is not known until the graph runs."""
    if not isinstance(group, str):
        return ()
    try:
        found = torch.distributed.distributed_c10d._resolve_process_group(group)
        return tuple(torch.distributed.get_process_group_ranks(found))
    except (KeyError, RuntimeError, ValueError):
        return ()
