"""Stands in for Inductor, for libraries that offer no other backend."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from spotweld.compat.inductor import from_inductor_globals
from spotweld.options import MODES, sources
from spotweld.platforms import check_system

_lock = threading.Lock()
_in_force: set[Replacement] = set()
_redirection = ExitStack()


class Replacement:
    """What `replace_inductor` returns. Leaving it as a `with` block undoes it."""

    def undo(self) -> None:
        """Inductor is back when every replacement has been undone, in any order."""
        with _lock:
            _in_force.discard(self)
            if not _in_force:
                _redirection.close()

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def replace_inductor() -> Replacement:
    """From now on, and in every thread, `torch.compile` uses spotweld in place of Inductor."""
    check_system()
    from spotweld.torch_shim import inductor

    replacement = Replacement()
    with _lock:
        if not _in_force:
            _redirection.push(inductor.redirect(as_inductor))
        _in_force.add(replacement)
    return replacement


def as_inductor(
    module: Any,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: sources.Given = None,
) -> Callable[..., Any]:
    """The backend, for a caller who has configured Inductor."""
    from spotweld.torch_shim import inductor

    if mode not in MODES and mode in inductor.options_of_mode():
        mode, options = None, inductor.options_of_mode(mode)
    if isinstance(options, Mapping):  # Inductor takes a hyphen for an underscore
        options = {str(name).replace("-", "_"): value for name, value in options.items()}
    with sources.defaults(from_inductor_globals(inductor.changed_settings())):
        return inductor.backend_named("spotweld")(module, inputs, mode, options)
