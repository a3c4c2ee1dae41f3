"""The errors of the explicit API. Each is a RuntimeError, which is what nvFuser mostly raises."""

from spotweld.errors import SpotweldError


class FusionError(SpotweldError, ValueError):
    """A definition, or an argument to run one with, is wrong."""


class NotSupported(FusionError, NotImplementedError):
    """nvFuser has this, and spotweld does not."""
