"""The nesting of a module's arguments and results, as a package records it. It needs no torch.

A node is `{"tensor": index}`, `{"integer": index}`, `{"constant": value}`, or has a `"kind"`
and `"items"`. Dicts and objects also have `"keys"`, and objects their `"class"`.
"""

from __future__ import annotations

import ast
import collections
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from spotweld.aot import caches
from spotweld.errors import InputError

Node = dict[str, Any]


class Fields(dict[str, Any]):
    """A result whose own class this process has not imported."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@functools.cache
def constant_of(text: str) -> Any:
    return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)


@dataclass
class Bound:
    """The tensors of a call, by their numbers, and its caches in order."""

    tensors: dict[int, Any] = field(default_factory=dict)
    caches: list[Any] = field(default_factory=list)


def bind(signature: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
    names = signature["keys"]
    given = dict(zip(names, args, strict=False))
    if len(args) > signature["positional"]:
        raise InputError(f"the model takes {signature['positional']} arguments, not {len(args)}")
    if wrong := [name for name in kwargs if name in given or name not in names]:
        raise InputError(f"unexpected argument {wrong[0]!r}: the model takes {', '.join(names)}")
    given.update(kwargs)
    found = Bound()
    for name, node in zip(names, signature["items"], strict=True):
        if name not in given:
            raise InputError(f"the argument {name!r} is missing")
        _gather(node, given[name], name, found)
    return found


def _gather(node: Node, value: Any, where: str, found: Bound) -> None:
    if "tensor" in node:
        found.tensors[node["tensor"]] = value
        return
    if "constant" in node:
        wanted = constant_of(node["constant"])
        is_number = type(value) in (int, float) and type(wanted) in (int, float)
        if not (repr(value) == node["constant"] or (is_number and value == wanted)):
            raise InputError(f"{where} was exported as the constant {wanted!r}, but is {value!r}")
        return
    if node.get("class") == caches.CLASS:
        found.caches.append(value)
        value = caches.as_lists(value) if caches.is_cache(value) else value
    items, keys = node["items"], list(map(constant_of, node.get("keys", ())))
    if isinstance(value, list | tuple) and node["kind"] != "dict" and len(value) == len(items):
        children = list(value)
    elif isinstance(value, Mapping) and "keys" in node and set(value) == set(keys):
        children = [value[key] for key in keys]
    elif "class" in node and all(hasattr(value, key) for key in keys):
        children = [getattr(value, key) for key in keys]
    else:
        content = f"with {keys}" if "keys" in node else f"of {len(items)} items"
        raise InputError(f"{where} must be a {node.get('class', node['kind'])} {content}")
    for key, item, child in zip(keys or range(len(items)), items, children, strict=True):
        _gather(item, child, f"{where}[{key!r}]", found)


def assemble(node: Node, tensors: Sequence[Any], given_caches: Iterator[Any]) -> Any:
    if "tensor" in node:
        return tensors[node["tensor"]]
    if "integer" in node:
        return int(tensors[node["integer"]].item())
    if "constant" in node:
        return constant_of(node["constant"])
    items = [assemble(item, tensors, given_caches) for item in node["items"]]
    if "keys" not in node:
        return items if node["kind"] == "list" else tuple(items)
    fields = dict(zip(map(constant_of, node["keys"]), items, strict=True))
    if "class" not in node:
        return fields
    if node["class"] == caches.CLASS:
        cache = caches.filled(next(given_caches, None), *items)
        return Fields(fields) if cache is None else cache
    # Importing it might import torch.
    module, _, name = node["class"].partition(":")
    own: Any = sys.modules.get(module)
    for part in name.split("."):
        own = getattr(own, part, None)
    if own is None and node["kind"] == "namedtuple":
        own = _named_tuple(name.rpartition(".")[2], tuple(fields))
    if own is None:
        return Fields(fields)
    if issubclass(own, tuple) and not hasattr(own, "_fields"):  # one of torch.return_types
        return own(items)
    return own(**dict.fromkeys(node.get("empty", ())), **fields)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields)
