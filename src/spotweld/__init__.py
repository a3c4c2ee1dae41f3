"""spotweld: a tensor fusion compiler for PyTorch.

Importing this package does not import torch.
"""

from typing import TYPE_CHECKING, Any

from spotweld.errors import BuildError, FallbackError, OptionError, SpotweldError, TuningError
from spotweld.options import Options

if TYPE_CHECKING:
    from spotweld.tools.explain import explain

__all__ = [
    "BuildError",
    "FallbackError",
    "OptionError",
    "Options",
    "SpotweldError",
    "TuningError",
    "explain",
]


def __getattr__(name: str) -> Any:
    if name == "explain":
        from spotweld.tools.explain import explain

        return explain
    raise AttributeError(f"module 'spotweld' has no attribute {name!r}")
