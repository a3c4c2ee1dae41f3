"""The errors that spotweld raises."""

import re
from pathlib import Path


class SpotweldError(RuntimeError):
    """The base of all of them."""


class OptionError(SpotweldError, ValueError):
    """An option or mode is unknown, or has a value that it cannot take."""


class FallbackError(SpotweldError):
    """Something would have run through eager PyTorch, and `compile.fallback` forbids that."""


class BuildError(SpotweldError):
    """The machine is not supported, or a compiler is missing or could not build a kernel."""


class CheckError(SpotweldError):
    """A check that one of the `debug.*` options asks for has failed."""


class InternalError(SpotweldError):
    """A fault in spotweld stopped a compile. `script` is a file that reproduces it, or None."""

    def __init__(self, message: str, script: Path | None = None) -> None:
        super().__init__(message)
        self.script = script


class TuningError(SpotweldError):
    """`cache.tuning` is "require", and a kernel has no usable tuning record."""


class ExportError(SpotweldError):
    """A model has something that a package cannot hold."""


class PackageError(SpotweldError):
    """A package is damaged, of a newer format, or for another machine."""


class InputError(SpotweldError, ValueError, TypeError):
    """An argument or a weight is not what a package was exported for."""


# Eager raises either base, depending on the operation, so handlers of both keep working.
class IndexOutOfRange(SpotweldError, IndexError):
    """A CPU kernel met an index outside its tensor."""


class DivisionByZero(SpotweldError, ZeroDivisionError):
    """A CPU kernel met an integer division by zero."""


def is_our_fault(error: Exception) -> bool:
    """Not what we raise on purpose, nor what torch raises to steer tracing."""
    if isinstance(error, BuildError):  # if the compiler ran, and objects to a line of our text
        return re.search(r"\.(cpp:\d+:\d+|cu\(\d+\)): error", str(error)) is not None
    is_torchs = type(error).__module__.startswith("torch")
    return not (is_torchs or isinstance(error, SpotweldError | OSError | MemoryError))
