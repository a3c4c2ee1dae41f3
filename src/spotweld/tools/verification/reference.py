"""Evaluates FX nodes as eager does, in float64, and with every rounding chosen at random."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spotweld import torch_shim
from spotweld.driver.diagnostics.replaying import is_strided, relaid
from spotweld.ir.graph import leaves, map_leaves

# A cast to eight bits is meant to lose something, so it stays.
_WIDENED = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDENED[torch.complex64] = torch.complex128
_CASTS = {"float": "double", "half": "double", "bfloat16": "double", "cfloat": "cdouble"}
_SUMS = ("sum", "mean", "var", "std", "mm", "mv", "dot", "matmul", "norm", "add", "put", "softmax")


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(_widened(tensor.dtype), copy=True)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def ancestry(roots: Sequence[fx.Node], known: Container[fx.Node]) -> list[fx.Node]:
    """What must be computed for the roots, in order."""
    found, pending = set(roots), list(roots)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in known and source not in found:
                found.add(source)
                pending.append(source)
    return sorted(found)


class Eager(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def received(self, value: Any) -> Any:
        return value

    def values(self, nodes: Sequence[fx.Node], known: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        """Of some nodes in order, and of the known ones that they read."""
        read = {source for node in nodes for source in node.all_input_nodes} - set(nodes)
        self.env = {node: self.received(known[node]) for node in read}
        with torch.no_grad():
            for node in nodes:
                self.env[node] = self.run_node(node)
        return self.env


class Exact(Eager):
    """Computes in float64."""

    def received(self, value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype in _WIDENED
        return relaid(value, widen) if is_narrow else value

    def run_node(self, node: fx.Node) -> Any:
        if node.op not in ("call_function", "call_method"):
            result = super().run_node(node)
            return self.received(result) if node.op == "get_attr" else result
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        target, name = node.target, str(torch_shim.family(node.target))
        if name.endswith("view") and any(isinstance(arg, torch.dtype) for arg in args):
            args = (args[0].to(example_of(node.args[0]).dtype), *args[1:])  # it reads the bits
        else:
            args = tuple(map(_widened, args))
            kwargs = {key: _widened(v) for key, v in kwargs.items()}
            target = _CASTS.get(target, target)
        result = getattr(self, node.op)(target, self.operands(name, args), kwargs)
        if isinstance(result, Tensor) and result.dtype in _WIDENED:
            return widen(result)
        return result

    def operands(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args


def _widened(value: Any) -> Any:
    return _WIDENED.get(value, value) if isinstance(value, torch.dtype) else value


class Jittered(Exact):
    """Rounds each inexact result to a neighbour in eager's type, as another compiler might.

    How far the results of a few trials spread shows how much rounding can matter.
    """

    def __init__(self, module: fx.GraphModule, trial: int, least_error: float = 0) -> None:
        super().__init__(module)
        self.phase, self.least_error = 2.4 * trial, least_error

    def _shaken(self, x: Tensor, error: float) -> Tensor:
        # A function of the value, so that equal values stay equal.
        noise = torch.sin(torch.frexp(x.detach()).mantissa * (1e10 + 7e8 * self.phase) + self.phase)
        return x * (1 + error * noise.nan_to_num())

    def operands(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The order of a sum's terms matters as much as a small change to each."""
        words = name.rpartition(".")[2]
        if not name.startswith(("aten.", "spotweld.")) or words == "add":
            return args
        if not any(word in words for word in _SUMS):
            return args

        def shaken(x: Any) -> Any:
            is_float = is_strided(x) and x.dtype is torch.float64
            return self._shaken(x, 4 * torch.finfo(torch.float32).eps) if is_float else x

        return map_leaves(shaken, args)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        for value, example in zip(leaves(result), leaves(example_of(node)), strict=False):
            if is_strided(value) and value.dtype is torch.float64 and torch.is_tensor(example):
                data, dtype = value.data, example.dtype
                # Halves are computed in float32 and rounded once. Functions may be an ulp off.
                ulps = 0.5 if dtype.itemsize <= 2 else 2
                error = max(ulps * torch.finfo(dtype).eps, self.least_error)
                inexact = (data.to(dtype) != data) & data.isfinite()
                if inexact.any():  # so it is a new tensor, and no view of an older one
                    data.copy_(torch.where(inexact, self._shaken(data, error).to(dtype), data))
        return result
