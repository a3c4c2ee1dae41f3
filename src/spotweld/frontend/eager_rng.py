"""`numerics.eager_rng`: random operations stay whole, and ATen runs them in the user's order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from spotweld.options import Options
from spotweld.torch_shim import dynamo

Decompositions = Mapping[Any, Callable[..., Any]]


def draws(op: Any, options: Options) -> bool:
    return options.numerics.eager_rng and torch.Tag.nondeterministic_seeded in getattr(
        op, "tags", ()
    )


@contextmanager
def tracing(table: Decompositions, options: Options) -> Iterator[Decompositions]:
    """The context to trace in, and the decompositions to trace with."""
    with dynamo.keeping_every_draw() if options.numerics.eager_rng else nullcontext():
        yield {op: function for op, function in table.items() if not draws(op, options)}
