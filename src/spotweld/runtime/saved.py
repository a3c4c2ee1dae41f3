"""Checks the inputs of a backward pass, which no guard covers.

A saved-tensor hook, such as one that offloads to the CPU, may give a tensor back in another layout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.errors import SpotweldError
from spotweld.ir.index import Symbol
from spotweld.ir.plan import Plan, Receive, Run
from spotweld.runtime.layout_guards import as_planned, read_by_layout
from spotweld.runtime.program import reader_of
from spotweld.torch_shim.dtypes import TORCH_DTYPES

_REMEMBERED_SHAPES = 256


def with_planned_layouts(plan: Plan, run: Run) -> Run:
    matters = read_by_layout(plan)
    tensors = [x for x in plan.inputs if x.buffer in matters and x.buffer.strides]
    positions = [received.path[0] for received in tensors]
    readers = [(b.symbol, reader_of(b), x.path[0]) for x in plan.inputs for b in x.bindings]
    tests: dict[tuple[int, ...], Callable[..., bool]] = {}

    def checked(args: list[Any]) -> Any:
        key = tuple([read(args[at]) for _, read, at in readers])
        test = tests.get(key)
        if test is None or not test(*[args[at] for at in positions]):
            sizes = {symbol: size for (symbol, _, _), size in zip(readers, key, strict=True)}
            for received, at in zip(tensors, positions, strict=True):
                args[at] = _conformed(args[at], received, sizes)
            if len(tests) >= _REMEMBERED_SHAPES:
                tests.clear()
            tests[key] = torch_shim.same_kind_as([args[at] for at in positions])
        return run(args)

    return checked if tensors else run


def _conformed(tensor: torch.Tensor, received: Receive, sizes: dict[Symbol, int]) -> torch.Tensor:
    buffer = received.buffer
    # The plan computes some sizes only later, such as one scaled by a float.
    for size, real in zip(buffer.shape, tensor.shape, strict=False):
        if isinstance(size.atom, Symbol):
            sizes.setdefault(size.atom, real)
    if any(s not in sizes for n in (*buffer.shape, *(buffer.strides or ())) for s in n.symbols):
        return tensor
    shape, strides = buffer.layout_at(sizes)
    dtype = TORCH_DTYPES[buffer.dtype]
    if (tensor.shape, tensor.dtype, str(tensor.device)) != (shape, dtype, buffer.device):
        raise SpotweldError(
            f"the backward pass got {tensor.dtype} {tuple(tensor.shape)} on {tensor.device} where"
            f" {dtype} {shape} on {buffer.device} was saved; did a saved-tensor hook change it?"
        )
    return as_planned(tensor, shape, strides, dtype, "", may_be_lazy=True)
