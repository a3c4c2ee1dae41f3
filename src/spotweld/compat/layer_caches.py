"""Lets decoder layers share their compiled code, though each has its place in a KV cache.

A layer of transformers calls `cache.update(keys, values, self.layer_idx)`, and Dynamo would trace
it again for each index. For the length of a call, the index is therefore an object, and `update`
finds the layer's own part of the cache without looking at its value.
"""

from __future__ import annotations

import copy
import dis
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

from torch import nn


class _OwnIndex:
    """Whoever else looks at it gets the number, and is traced for that number."""

    def __init__(self, value: int) -> None:
        self.value = value

    def __index__(self) -> int:
        return self.value

    def __int__(self) -> int:
        return self.value

    def __float__(self) -> float:
        return float(self.value)

    def __bool__(self) -> bool:
        return self.value != 0

    def __hash__(self) -> int:
        return hash(self.value)

    def __neg__(self) -> int:
        return -self.value

    def __repr__(self) -> str:
        return str(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


def _pass_on(name: str, is_reflected: bool) -> None:
    function = getattr(operator, f"__{name}__")

    def method(self: _OwnIndex, other: Any) -> Any:
        return function(other, self.value) if is_reflected else function(self.value, other)

    setattr(_OwnIndex, f"__{'r' * is_reflected}{name}__", method)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _pass_on(_name, False)
for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    _pass_on(_name, False)
    _pass_on(_name, True)


class _Update:
    def __init__(self, cache: Any, index: int) -> None:
        self.whole, self.own = cache.update, copy.copy(cache)
        self.own.layers = [cache.layers[index]]

    def __call__(self, keys: Any, values: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if isinstance(layer_idx, _OwnIndex):
            return self.own.update(keys, values, 0, *args, **kwargs)
        return self.whole(keys, values, layer_idx, *args, **kwargs)


def _only_updates(kind: type) -> bool:
    """Whether a class reads its index only to update a cache."""
    methods = (
        (name, inspect.unwrap(method))
        for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
        for name, method in vars(base).items()
        if name != "__init__" and inspect.isfunction(method)
    )
    readers = [
        (name, method.__code__.co_names)
        for name, method in methods
        for step in dis.get_instructions(method)
        if step.opname == "LOAD_ATTR" and step.argval == "layer_idx"
    ]
    # The further reads beside `is_updated` serve an encoder's cache, which we leave alone.
    return bool(readers) and all(
        name == "forward" and "update" in names and (len(readers) == 1 or "is_updated" in names)
        for name, names in readers
    )


def _is_plain_cache(value: Any, base: Any, index: int) -> bool:
    return (
        isinstance(value, base)
        and type(value).update is base.update
        and "update" not in vars(value)
        and not getattr(value, "offloading", True)
        and index < len(value.layers)
    )


def sharing(block: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run` stands for the block's `forward`. Most blocks get it back as it is."""
    base = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    indexed = [m for m in block.modules() if type(vars(m).get("layer_idx")) is int]
    users = [vars(module) for module in indexed if _only_updates(type(module))]
    if base is None or len(users) != 1:
        return run
    (attributes,) = users

    def call(*args: Any, **kwargs: Any) -> Any:
        index = int(attributes["layer_idx"])
        caches = [x for x in (*args, *kwargs.values()) if _is_plain_cache(x, base, index)]
        if len(caches) != 1:
            return run(*args, **kwargs)
        (cache,) = caches
        cache.update, attributes["layer_idx"] = _Update(cache, index), _OwnIndex(index)
        try:
            return run(*args, **kwargs)
        finally:
            del cache.update
            attributes["layer_idx"] = index

    return call
