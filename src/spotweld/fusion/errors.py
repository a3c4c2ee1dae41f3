"""The errors of the explicit API. Each is a RuntimeError, which is what nvFuser mostly raises."""

from collections.abc import Callable
from typing import Any, NoReturn

from spotweld.errors import SpotweldError


class FusionError(SpotweldError, ValueError):
    """A definition, or an argument to run one with, is wrong."""


class NotSupported(FusionError, NotImplementedError):
    """nvFuser has this, and spotweld does not."""


class WrongType(FusionError, TypeError):
    """An argument is of a Python type that nvFuser's bindings refuse."""


class FailedAssertion(FusionError, AssertionError):
    """What nvFuser checks with `assert`."""


def expect(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise WrongType(f"{name} must be a {kind.__name__}, not {value!r}")


def unsupported(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotSupported(message)

    return refuse


def loop_transform(name: str) -> Callable[..., NoReturn]:
    return unsupported(
        f"{name}: nvFuser's loop transforms are not supported. To schedule by hand, edit the"
        " parameter record from schedule.compute_heuristics and pass it to manual_execute"
    )
