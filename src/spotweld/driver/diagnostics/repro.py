"""Writes scripts that reproduce a fault with nothing of the user's program."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import fx

from spotweld import progress, torch_shim
from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics.excerpt import Excerpt, cut, operations, shrink
from spotweld.errors import InternalError, SpotweldError, is_our_fault
from spotweld.frontend.translate import translate
from spotweld.options import Options
from spotweld.passes.pipeline import plan_graph
from spotweld.runtime.repro import account, new_folder, script_options
from spotweld.torch_shim import dynamo

_HEAD = '''"""{purpose}

Written by spotweld, with torch {version}.
"""

import math
import operator
import sys
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import spotweld
import spotweld.driver.backend  # defines spotweld's own operators

{imports}
{function}

options = {options!r}
'''
_RANDOM_INPUTS = """

def tensor(shape, strides, dtype, place):
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    data = torch.randn(span) if dtype.is_floating_point else torch.zeros(span)
    return data.to(place, dtype).as_strided(shape, strides)


inputs = [
{inputs}
]
"""
_SAVED_INPUTS = 'inputs = torch.load(Path(__file__).with_name("inputs.pt"))\n'
_SYMBOLIC = """for at, dim in {dims!r}:
    torch._dynamo.maybe_mark_dynamic(inputs[at], dim)
"""
_COMPILE = "spotweld.compile(function, options=options, fullgraph=True)(*inputs)\n"
_VERIFY = """result = spotweld.verify(function, *inputs, options=options, script=False)
print(result)
sys.exit(not result.ok)
"""


def runnable(
    excerpt: Excerpt, values: Sequence[Any]
) -> tuple[fx.GraphModule, list[Any], list[tuple[int, int]]]:
    """A function of tensors alone, those of `values`, and their symbolic dimensions."""
    graph, examples = fx.Graph(), [node.meta.get("val") for node in excerpt.inputs]
    placeholders = excerpt.module.graph.find_nodes(op="placeholder")
    tensors = [at for at, value in enumerate(values) if isinstance(value, torch.Tensor)]
    copies: dict[fx.Node, Any] = dict(zip(placeholders, values, strict=True))
    copies |= {placeholders[at]: graph.placeholder(f"x{n}") for n, at in enumerate(tensors)}
    sizes = [
        (n, dim, torch_shim.sympy_of(size))
        for n, at in enumerate(tensors)
        for dim, size in enumerate(getattr(examples[at], "shape", ()))
        if isinstance(size, torch.SymInt)
    ]
    for node, example in zip(placeholders, examples, strict=True):
        if isinstance(example, torch.SymInt) and node.users:
            for n, dim, size in sizes:
                if size == torch_shim.sympy_of(example):
                    source = copies[placeholders[tensors[n]]]
                    copies[node] = graph.call_method("size", (source, dim))
                    break
        elif not isinstance(copies[node], fx.Node | int | float) and node.users:
            raise SpotweldError(f"it takes a {type(copies[node]).__name__}, which a script cannot")
    for node in excerpt.module.graph.nodes:
        if node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
    module = fx.GraphModule(torch.nn.Module(), graph)
    return module, [values[at] for at in tensors], [(n, dim) for n, dim, _ in sizes]


def _stand_in(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return dynamo.example_of(example)
    shape, strides = (list(map(dynamo.example_of, x)) for x in (example.shape, example.stride()))
    return torch.empty_strided(shape, strides, dtype=example.dtype, device="meta")


def write_script(
    folder: Path, excerpt: Excerpt, options: Options, values: Sequence[Any] | None = None
) -> Path:
    """With `values` the script verifies the excerpt on them. Without, it compiles and runs it."""
    examples = [node.meta.get("val") for node in excerpt.inputs]
    module, tensors, dims = runnable(excerpt, values or list(map(_stand_in, examples)))
    spaces = {getattr(node.target, "namespace", "aten") for node in module.graph.nodes}
    foreign = sorted(spaces - {"aten", "prims", "spotweld", "higher_order"})
    code = module.code[module.code.index("def forward(self") :].rstrip()
    text = _HEAD.format(
        purpose="Compiles and runs a graph." if values is None else "Checks a graph against eager.",
        version=torch.__version__,
        imports=f"# Import here whatever defines the operators in {foreign!r}.\n"
        if foreign
        else "",
        function=re.sub(r"forward\(self(, )?", "function(", code, count=1) + "\n",
        options=script_options(options),
    )
    if values is None:
        places = [str(x.device) for x in examples if isinstance(x, torch.Tensor)]
        rows = (
            f"    tensor({tuple(t.shape)}, {t.stride()}, {t.dtype}, {place!r}),"
            for t, place in zip(tensors, places, strict=True)
        )
        text += _RANDOM_INPUTS.format(inputs="\n".join(rows))
    else:
        torch.save(tensors, folder / "inputs.pt")
        text += _SAVED_INPUTS
    text += _SYMBOLIC.format(dims=dims) if dims else ""
    path = folder / "repro.py"
    path.write_text(text + (_COMPILE if values is None else _VERIFY), "utf-8")
    return path


def _signature(error: BaseException) -> tuple[type, str, int | None]:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), place.filename, place.lineno


@contextmanager
def attended(compilation: Compilation) -> Iterator[None]:
    """Shows progress, and leaves a script for a fault of our own."""
    try:
        with progress.activity(f"compiling {compilation.name}", compilation.options):
            yield
    except Exception as error:
        if not is_our_fault(error):
            raise
        raise _internal_error(compilation, error) from error


def _internal_error(compilation: Compilation, error: Exception) -> InternalError:
    options, was_planned = compilation.options, "planning" in compilation.made

    def fails(excerpt: Excerpt) -> bool:
        try:
            if was_planned:
                Compilation(excerpt.module, options, compilation.choose_target).build()
            else:
                plan_graph(translate(excerpt.module, options), options)
        except Exception as other:
            return _signature(other) == _signature(error)
        return False

    def write() -> Path:
        nodes = operations(compilation.module.graph)
        nodes = shrink(nodes, fails) if fails(cut(nodes)) else nodes
        return write_script(new_folder(options), cut(nodes), options)

    return InternalError(*account(error, write))
