"""The user's own passes."""

from __future__ import annotations

import functools
import hashlib
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.errors import SpotweldError
from spotweld.frontend import nodes
from spotweld.frontend.nodes import example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.ir.graph import Origin
from spotweld.options import Options

Pass = Callable[[fx.Graph], Any]
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def name_of(hook: Pass) -> str:
    return getattr(hook, "__name__", type(hook).__name__)


def run_pass(hook: Pass, graph: fx.Graph) -> Origin:
    try:
        result = hook(graph)
        graph.lint()
    except Exception as error:
        raise SpotweldError(f"your pass {name_of(hook)} failed: {error!r}") from error
    if isinstance(result, fx.Graph | fx.GraphModule) and result not in (graph, graph.owning_module):
        raise SpotweldError(f"your pass {name_of(hook)} must edit its graph, not return another")
    return Origin(f"your pass {name_of(hook)}")


def run_aten_passes(edit: Editor, hooks: Sequence[Pass]) -> None:
    """A pass need not keep the fake tensors up, and the outputs keep their layouts."""
    for hook in hooks:
        calls = {node: (node.target, node.args, node.kwargs) for node in edit.each()}
        outputs = list(map(example, edit.graph.output_node().args[0]))
        edit.applied.append(run_pass(hook, edit.graph))
        try:
            _refresh(edit, calls)
            _conform(edit, outputs)
        except Exception as error:
            raise SpotweldError(f"your pass {name_of(hook)} broke the graph: {error}") from error


def _refresh(edit: Editor, calls: dict[fx.Node, Any]) -> None:
    changed: set[fx.Node] = set()
    for node in edit.each():
        is_same = calls.get(node) == (node.target, node.args, node.kwargs) and "val" in node.meta
        if is_same and changed.isdisjoint(node.all_input_nodes):
            continue
        if isinstance(node.target, torch_shim.OperatorFamily):
            raise TypeError(f"{node.target} needs an overload, such as {node.target}.default")
        was = example(node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: _fake(edit, x))
        with edit.faking():
            node.meta["val"] = now = node.target(*args, **kwargs)
        if not (_is_in_place_of(now, was) and node in calls):
            changed.add(node)


def _fake(edit: Editor, node: fx.Node) -> Any:
    if node.op != "get_attr" or "val" in node.meta:
        return example(node)
    value = operator.attrgetter(node.target)(edit.module)
    if isinstance(value, torch.Tensor):
        with edit.faking():
            kind = {"dtype": value.dtype, "device": value.device}
            return torch.empty_strided(value.shape, value.stride(), **kind)
    return value


def _is_in_place_of(now: Any, was: Any) -> bool:
    if not (isinstance(now, torch.Tensor) and isinstance(was, torch.Tensor)):
        return False
    layouts = [(*x.stride(), x.storage_offset()) for x in (now, was)]
    return nodes.are_alike(now, was) and nodes.equal(*layouts)


def _conform(edit: Editor, expected: list[Any]) -> None:
    output = edit.graph.output_node()
    results = list(output.args[0])
    if len(results) != len(expected):
        raise ValueError(f"it has {len(results)} outputs instead of {len(expected)}")
    for at, (result, was) in enumerate(zip(results, expected, strict=True)):
        now = example(result)
        if not isinstance(was, torch.Tensor) or now is was:
            continue
        if not isinstance(now, torch.Tensor) or not nodes.are_alike(now, was):
            raise ValueError(f"output {at} is no longer a {was.dtype} tensor of {tuple(was.shape)}")
        if not nodes.has_strides(now, was.stride()):
            with edit.before(output, like=result):
                results[at] = edit.copy(result, was.stride())
    output.args = (tuple(results),)


# Cache keys


class _Unstable(Exception):
    pass


def cache_key(options: Options) -> str | None:
    """What the user's passes add to a cache key. None if they cannot be told from other ones."""
    rewrite = options.rewrite
    try:
        text = repr(_described((rewrite.pre_grad_passes, rewrite.passes, rewrite.late_passes), []))
    except (_Unstable, ValueError):  # the latter from a closure's variable that is not set
        return None
    return hashlib.sha256(text.encode()).hexdigest()


def _described(value: Any, within: list[int]) -> Any:
    """A value as plain data: a function is its code, with all that the code can reach by name."""
    if id(value) in within:
        return "recursion", within.index(id(value))
    describe = functools.partial(_described, within=[*within, id(value)])
    if isinstance(value, (*_PLAIN, torch_shim.Operator, torch_shim.OperatorFamily)):
        return type(value).__name__, str(value)
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(describe(item)) for item in value)
    if isinstance(value, dict):
        return [(describe(key), describe(item)) for key, item in value.items()]
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, describe(value.co_consts)
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords))
    if _is_from_a_library(value):
        return getattr(value, "__module__", ""), getattr(value, "__qualname__", value.__name__)
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        named = {
            name: value.__globals__[name] for name in _names(value.__code__, value.__globals__)
        }
        return describe((value.__code__, value.__defaults__, value.__kwdefaults__, cells, named))
    if callable(getattr(value, "uuid", None)) and (given := value.uuid()) is not None:
        return type(value).__qualname__, describe(given)
    raise _Unstable


def _is_from_a_library(value: Any) -> bool:
    """Of torch or of Python, whose versions are in the key already."""
    kinds = (types.ModuleType, types.BuiltinFunctionType, types.FunctionType, type)
    if not isinstance(value, kinds):
        return False
    home = value.__name__ if isinstance(value, types.ModuleType) else value.__module__ or ""
    return home.partition(".")[0] in ("torch", *sys.stdlib_module_names)


def _names(code: types.CodeType, known: dict[str, Any]) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    own = [name for name in code.co_names if name in known]
    return own + [name for const in inner for name in _names(const, known)]
