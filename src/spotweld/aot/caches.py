"""transformers' DynamicCache as an argument or a result. To a package it is two lists."""

from __future__ import annotations

import importlib
import sys
from typing import Any

CLASS = "transformers.cache_utils:DynamicCache"
KEYS = "key_cache", "value_cache"


def _class() -> Any:
    return getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)


def register() -> None:
    """Teaches torch.export the class, if this process has it."""
    if _class():
        support = importlib.import_module("transformers.integrations.executorch")
        getattr(support, "register_dynamic_cache_export_support", list)()  # old versions need none


def is_cache(value: Any) -> bool:
    return type(value) is _class()


def as_lists(cache: Any) -> dict[str, list[Any]]:
    layers = [layer for layer in cache.layers if layer.keys is not None]
    return dict(zip(KEYS, ([x.keys for x in layers], [x.values for x in layers]), strict=True))


def filled(cache: Any, keys: list[Any], values: list[Any]) -> Any:
    """A cache with these tensors. As in eager, that is the call's own, if it had one.

    None where they cannot be put in a cache.
    """
    torch = sys.modules.get("torch")
    if not (torch and _class() and all(map(torch.is_tensor, keys))):
        return None
    cache = cache if is_cache(cache) else _class()()
    for at, (key, value) in enumerate(zip(keys, values, strict=True)):
        if at >= len(cache.layers) or cache.layers[at].keys is None:
            cache.update(key[..., :0, :], value[..., :0, :], at)
        cache.layers[at].keys, cache.layers[at].values = key, value
    return cache
