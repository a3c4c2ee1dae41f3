"""Lets tools see what the backend compiles, and step into the calls that follow."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import fx

from spotweld import progress
from spotweld.driver.compilation import Compilation
from spotweld.options import Options, sources
from spotweld.options.record import DEFINITIONS
from spotweld.torch_shim import dynamo

# These steer Dynamo, so they must be known before the backend is called.
BEFORE_TRACING = frozenset(
    f"compile.{name}"
    for name in (
        "region", "blocks", "methods", "dynamic_methods", "fullgraph", "dynamic",
        "recompile_limit", "data_dependent",
    )
)  # fmt: skip


class AfterTracing(dict[str, Any]):
    """The options that `spotweld.compile` hands on, having applied those of `BEFORE_TRACING`."""

    def __bool__(self) -> bool:
        return True  # torch.compile drops empty options


class Watcher:
    """Each method returns the function to use in place of the one that it is given."""

    def begin(self, module: fx.GraphModule, options: Options) -> Watcher:
        """The backend has got a graph from Dynamo. The result watches that graph."""
        return self

    def compiled(self, compilation: Compilation, run: Callable[..., Any]) -> Callable[..., Any]:
        """An ATen graph, forward or backward, has become `run`, which takes a list."""
        return run

    def traced(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """The graph of Dynamo's has become `compiled`."""
        return compiled


active: ContextVar[tuple[Watcher, ...]] = ContextVar("spotweld_watchers", default=())


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Whatever is called in the block is compiled afresh, for the block alone."""
    token = active.set((*active.get(), watcher))
    try:
        with sources.separate_scope():
            yield
    finally:
        active.reset(token)


def options_of_call(mode: str | None, options: sources.Given) -> Options:
    """What the backend was asked for. The graph is guarded against other overrides."""
    resolved = sources.resolve(mode, options)
    progress.expect(resolved)
    dynamo.guard_on(sources.__name__, "scope", "key")
    if resolved.compile.enabled and not isinstance(options, AfterTracing):
        _warn_of_late_settings(mode, options, resolved)
    return resolved


def _warn_of_late_settings(mode: str | None, options: sources.Given, resolved: Options) -> None:
    names = set(BEFORE_TRACING)
    if all(dynamo.setting(k) == v for k, v in dynamo.settings_for(resolved.compile).items()):
        names -= {"compile.recompile_limit", "compile.data_dependent"}
    late = [
        str(setting)
        for name, setting in sources.settings_for(mode, options).items()
        if name in names and setting.value != DEFINITIONS[name].default
    ]
    if late:
        warnings.warn(
            f"torch.compile has already traced when it hands over {', '.join(late)}:"
            " use spotweld.compile",
            stacklevel=1,
        )
