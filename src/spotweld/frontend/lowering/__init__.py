"""ATen operations as Graph nodes, in a module for each family."""

from spotweld.frontend.lowering import (  # noqa: F401  (they fill the table)
    activations,
    bags,
    bits,
    counting,
    creation,
    indexing,
    pointwise,
    pooling,
    reductions,
    sampling,
    searching,
    sorting,
    special,
    views,
)
from spotweld.frontend.lowering.context import LOWERINGS, Context, Layout, Transfer, Unsupported

__all__ = ["LOWERINGS", "Context", "Layout", "Transfer", "Unsupported"]
