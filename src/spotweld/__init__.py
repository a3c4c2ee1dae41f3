"""spotweld: a tensor fusion compiler for PyTorch.

Importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from spotweld import compat, platforms
from spotweld.errors import (
    BuildError,
    CheckError,
    ExportError,
    FallbackError,
    InputError,
    InternalError,
    OptionError,
    PackageError,
    SpotweldError,
    TuningError,
)
from spotweld.options import Options, override

if TYPE_CHECKING:
    from spotweld.aot.exporting import EntryPoint, export
    from spotweld.aot.loading import load
    from spotweld.driver.regions import compile
    from spotweld.tools.explain import explain
    from spotweld.tools.verification.verify import verify

__all__ = [
    "BuildError",
    "CheckError",
    "EntryPoint",
    "ExportError",
    "FallbackError",
    "InputError",
    "InternalError",
    "OptionError",
    "Options",
    "PackageError",
    "SpotweldError",
    "TuningError",
    "compat",
    "compile",
    "explain",
    "export",
    "load",
    "override",
    "verify",
]

# What needs torch or is seldom used, and the module that has it.
_LAZY = {
    "EntryPoint": "spotweld.aot.exporting",
    "compile": "spotweld.driver.regions",
    "explain": "spotweld.tools.explain",
    "export": "spotweld.aot.exporting",
    "load": "spotweld.aot.loading",
    "verify": "spotweld.tools.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        platforms.check_system()
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'spotweld' has no attribute {name!r}")
