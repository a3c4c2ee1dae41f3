"""`spotweld.compile`: compiles a function, or the chosen regions of a model."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, overload

import torch
from torch import nn

from spotweld.compat import layer_caches
from spotweld.driver.backend import backend
from spotweld.driver.blocks import find_blocks
from spotweld.driver.watching import BEFORE_TRACING, AfterTracing
from spotweld.errors import OptionError
from spotweld.options import CompileOptions, resolve, sources
from spotweld.options.record import DEFINITIONS, advice
from spotweld.options.setting import agreeing
from spotweld.torch_shim import dynamo

M = TypeVar("M", bound=Callable[..., Any])


@overload
def compile(model: M, **settings: Any) -> M: ...
@overload
def compile(model: None = None, **settings: Any) -> Callable[[M], M]: ...
def compile(
    model: Any = None, *, mode: str | None = None, options: sources.Given = None, **keywords: Any
) -> Any:
    """Compile a function, or a module in place, and return it. Without one, this is a decorator.

    Each keyword is an option of the group `compile`: `region`, `blocks`, `methods`, `dynamic`,
    `fullgraph`, `recompile_limit`, `data_dependent`, `fallback` or `enabled`.
    """
    settings = call_settings(mode, options, keywords)
    if model is None:
        return functools.partial(_apply, settings=settings)
    return _apply(model, settings)


def call_settings(
    mode: str | None, options: sources.Given, keywords: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of a call, on top of the overrides that surround it, as checked options."""
    known = [name.removeprefix("compile.") for name in DEFINITIONS if name.startswith("compile.")]
    for keyword in keywords:
        if keyword not in known:
            raise OptionError(f"unknown argument {keyword!r}{advice(keyword, known)}")
    named = {f"compile.{keyword}": value for keyword, value in keywords.items()}
    own = sources.settings_in(named, "the call's keywords")
    if isinstance(options, dict):
        agreeing([*own, *(s for s in sources.of_call(None, options) if s.name in named)])
    settings = {s.name: s.value for s in (*sources.of_call(mode, options), *own)}
    resolve(None, settings)
    return sources.overrides() | settings


def _apply(model: Any, settings: dict[str, Any]) -> Any:
    if not callable(model):
        raise TypeError(f"spotweld.compile takes a module or a function, not {model!r}")
    wanted = resolve(None, settings).compile
    if isinstance(model, nn.Module):
        regions = _regions(model, wanted, settings) if wanted.enabled else []
        for owner, name, _ in list(compiled_methods(model)):
            _restore(owner, name)
        for owner, name, method in regions:
            vars(owner)[name] = method
        return model
    for name in ("compile.methods", "compile.blocks", "compile.region"):
        if settings.get(name, "model") not in ("model", ()):
            raise OptionError(f"{name} is {settings[name]!r}, which needs a module, not {model!r}")
    if not wanted.enabled:
        return model
    compiled = _Compiled(model, wanted, settings)

    @functools.wraps(model, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    function._spotweld = compiled  # type: ignore[attr-defined]
    return function


class _Compiled:
    """A compiled function or bound method. A copy or a pickle of its module gets its own."""

    def __init__(
        self, eager: Any, wanted: CompileOptions, settings: dict[str, Any], sharers: int = 1
    ) -> None:
        self.__wrapped__, self.arguments = eager, (wanted, settings, sharers)
        self.__name__ = getattr(eager, "__name__", type(eager).__name__)
        rest = AfterTracing({k: v for k, v in settings.items() if k not in BEFORE_TRACING})
        self.compiled = torch.compile(
            eager, backend=backend, fullgraph=wanted.fullgraph, dynamic=wanted.dynamic, options=rest
        )
        # A copy of a block is still empty when it gets here, so this waits for the first call.
        self.block = getattr(eager, "__self__", None) if sharers > 1 else None
        tracing = dynamo.TRACING_CHECKPOINTS | dynamo.settings_for(wanted, sharers)
        self.patch = dynamo.quick_patch(tracing)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        if self.block is not None:
            self.compiled, self.block = layer_caches.sharing(self.block, self.compiled), None
        undo = self.patch()
        try:
            return self.compiled(*args, **kwargs)
        finally:
            undo()

    def __reduce__(self) -> Any:
        return _Compiled, (self.__wrapped__, *self.arguments)


def _regions(
    model: nn.Module, wanted: CompileOptions, settings: dict[str, Any]
) -> list[tuple[Any, str, _Compiled]]:
    owners = find_blocks(model, wanted.blocks) if wanted.region == "blocks" else [model]
    sharers = Counter(type(owner).forward for owner in owners)
    regions = [
        (o, "forward", _Compiled(_eager(o, "forward"), wanted, settings, sharers[type(o).forward]))
        for o in owners
    ]
    if wanted.dynamic_methods:
        wanted = replace(wanted, dynamic=True)
    for owner, name in (_method(model, path) for path in wanted.methods):
        regions.append((owner, name, _Compiled(_eager(owner, name), wanted, settings)))
    return regions


def _method(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    owner, found = model, model
    for name in path.split("."):
        if not isinstance(found, nn.Module) or not hasattr(found, name):
            raise OptionError(
                f"compile.methods names {path!r}, but {type(found).__name__} has no {name!r}"
                f"{advice(name, dir(found))}"
            )
        owner, found = found, getattr(found, name)
    if not callable(found):
        raise OptionError(f"compile.methods names {path!r}, which is no method and no module")
    return (found, "forward") if isinstance(found, nn.Module) else (owner, name)


def _eager(owner: nn.Module, name: str) -> Any:
    method = getattr(owner, name)
    return method.__wrapped__ if isinstance(method, _Compiled) else method


def _restore(owner: nn.Module, name: str) -> None:
    eager = vars(owner).pop(name).__wrapped__
    if getattr(owner, name, None) != eager:  # it had been set on the instance
        vars(owner)[name] = eager


def compiled_methods(model: nn.Module) -> Iterator[tuple[nn.Module, str, _Compiled]]:
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, _Compiled):
                yield module, name, value


def is_compiled(function: Any) -> bool:
    """Whether a call runs compiled code of ours as it is."""
    if isinstance(function, nn.Module) and any(compiled_methods(function)):
        return True
    if isinstance(function, _Compiled) or hasattr(function, "_spotweld"):
        return True
    owner = getattr(function, "__self__", None)
    return isinstance(owner, nn.Module) and is_compiled(owner)


@contextmanager
def compiled_for_now(function: Any, settings: dict[str, Any]) -> Iterator[Callable[..., Any]]:
    """Like `compile`, but a module is left as it was."""
    if is_compiled(function):
        if late := sorted(settings.keys() & BEFORE_TRACING - sources.overrides().keys()):
            raise OptionError(f"{late[0]} cannot be changed: spotweld.compile was already applied")
        with sources.override(settings):
            yield function
        return
    if earlier := dynamo.arguments_of(function, backend.__name__):
        dynamic = {} if earlier["dynamic"] is None else {"dynamic": earlier["dynamic"]}
        settings = call_settings(earlier.get("mode"), earlier.get("options"), dynamic) | settings
    wanted = resolve(None, settings).compile
    if callable(function) and wanted.region == "model" and not wanted.methods:
        yield _Compiled(function, wanted, settings)
        return
    try:
        yield _apply(function, settings)
    finally:
        if isinstance(function, nn.Module):
            for owner, name, _ in list(compiled_methods(function)):
                _restore(owner, name)
