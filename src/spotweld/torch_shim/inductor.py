"""torch's private interfaces for standing in for Inductor."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch._dynamo.backends import inductor, registry
from torch._inductor import config, list_mode_options

from spotweld.torch_shim import dynamo

backend_named = registry.lookup_backend
options_of_mode = list_mode_options
is_redirected = False  # graphs are guarded on it

_Wrapper = torch._TorchCompileInductorWrapper
_SET_BY_TORCH = ("compile_threads", "deterministic")


def changed_settings() -> dict[str, Any]:
    """Those of `torch._inductor.config` that the program has moved off their defaults."""
    entries = config._config
    touched = (n for n, e in entries.items() if not (e.alias or e.hide or config._is_default(n)))
    values = {name: getattr(config, name) for name in touched if name not in _SET_BY_TORCH}
    changed = {name: value for name, value in values.items() if value != entries[name].default}
    return changed | ({"force_disable_caches": True} if config.force_disable_caches else {})


def redirect(backend: Any) -> ExitStack:
    """Until the result is closed, `backend` gets the graphs that were meant for Inductor.

    `torch.compile` makes a wrapper of one class for Inductor, however it was imported or called.
    Subclasses, such as AOTInductor's, are left alone.
    """
    initialize, call = _Wrapper.__init__, _Wrapper.__call__

    @torch.compiler.disable
    def initialize_ours(self: Any, mode: Any, options: Any, dynamic: Any, *a: Any, **k: Any) -> Any:
        if type(self) is not _Wrapper:
            return initialize(self, mode, options, dynamic, *a, **k)
        self.__class__ = torch._TorchCompileWrapper
        self.__init__(backend, mode, options, dynamic)
        self.compiler_name = "spotweld"

    def by_name(module: Any, inputs: Any, config_patches: Any = None, **arguments: Any) -> Any:
        return backend(module, inputs, **{"options": config_patches, **arguments})

    def call_ours(self: Any, module: Any, inputs: Any, **arguments: Any) -> Callable[..., Any]:
        """For a wrapper that was made earlier. It must not keep our graphs once this is undone."""
        if type(self) is not _Wrapper:
            return call(self, module, inputs, **arguments)
        dynamo.guard_on(__name__, "is_redirected")
        return by_name(module, inputs, self.config | (arguments.get("config_patches") or {}))

    vars(by_name).update(vars(inductor.inductor))  # the registry's tags
    undo = ExitStack()
    undo.enter_context(mock.patch(f"{__name__}.is_redirected", True))
    undo.enter_context(mock.patch.multiple(_Wrapper, __init__=initialize_ours, __call__=call_ours))
    # Backends that are registered meanwhile must stay, so only this entry is put back.
    undo.callback(registry._COMPILER_FNS.update, inductor=registry._COMPILER_FNS["inductor"])
    registry._COMPILER_FNS["inductor"] = by_name
    return undo
