"""Runs a fusion one torch operation at a time: to validate, and for types that kernels lack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld.fusion.datatypes import FROM_TORCH, TORCH, DataType, common_type, number_type, widened
from spotweld.fusion.errors import NotSupported
from spotweld.fusion.lowering import Value
from spotweld.fusion.ops import attention, gemm
from spotweld.fusion.ops.pointwise import POINTWISE
from spotweld.fusion.recording import plain_number, substituted
from spotweld.fusion.specialization import Definition, Specialization
from spotweld.fusion.values import Operation, Val
from spotweld.ir.graph import Node, leaves
from spotweld.ops.operands import order_of


def _tensor(x: Any, dtype: torch.dtype, device: Any) -> Tensor:
    if not isinstance(x, Tensor):
        x = torch.tensor(x, dtype=TORCH[number_type(x)])
    return (x.real if x.is_complex() and dtype.is_floating_point else x).to(device, dtype)


def _pointwise(operation: Operation, args: list[Any], device: Any) -> Tensor:
    entry = POINTWISE[operation.name]
    drafts = [
        x._draft if isinstance(x, Val) else Value(Node(), number_type(x), False)
        for x in operation.arguments.values()
    ]
    dtype = entry.rule.operand_type(drafts)
    return entry.eager(*(_tensor(x, TORCH[dtype], device).to(TORCH[widened(dtype)]) for x in args))


def _dims(x: Tensor, dims: Any) -> list[int]:
    if dims is None or isinstance(dims, DataType):
        return list(range(x.dim()))
    return [dim % x.dim() for dim in leaves(dims)]


def _fold(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(to: Tensor, x: Tensor, dims: Any, keepdim: bool, dtype: Any, dim: Any) -> Tensor:
        x = x.to(to.dtype)
        x = x.float() if x.is_floating_point() and x.itemsize < 4 else x
        for d in sorted(_dims(x, dims if dim is None else dim), reverse=True):
            x = function(x, d, bool(keepdim))
        return x

    return run


def _scan(function: Callable[..., Tensor], combine: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(to: Tensor, x: Tensor, dim: int, init: Any) -> Tensor:
        result = function(x.to(TORCH[widened(FROM_TORCH[to.dtype])]), dim)
        return result if init is None else combine(result, _like(result, init))

    return run


def _like(to: Tensor, x: Any) -> Tensor:
    return _tensor(x, to.dtype, to.device)


def _var_mean(to: Tensor, x: Tensor, dims: Any, correction: float, keepdim: bool) -> Any:
    x = x.to(torch.promote_types(to.dtype, x.dtype) if x.is_complex() else to.dtype)
    return torch.var_mean(x, _dims(x, dims), correction=correction, keepdim=bool(keepdim))


def _welford(to: Tensor, x: Tensor, dims: Any) -> Any:
    variance, mean = _var_mean(to, x, dims, 0, False)
    count = x.numel() // max(mean.numel(), 1)
    return mean, variance * count, torch.full(mean.shape, count)


def _clamp(to: Tensor, x: Any, low: Any, high: Any) -> Tensor:
    x = _like(to, x) if low is None else torch.maximum(_like(to, x), _like(to, low))
    return x if high is None else torch.minimum(x, _like(to, high))


def _with_new_dims(x: Tensor, is_new: Sequence[bool]) -> Tensor:
    return x[tuple(None if flag else slice(None) for flag in is_new)]


def _slice(to: Tensor, x: Tensor, starts: Any, ends: Any, steps: Any, _: Any) -> Tensor:
    return x[tuple(map(slice, starts, ends, steps or [1] * x.dim()))]


def _squeeze(to: Tensor, x: Tensor, dims: Any, _: Any) -> Tensor:
    return x[tuple(0 if dim in _dims(x, dims) else slice(None) for dim in range(x.dim()))]


def _pad(to: Tensor, x: Tensor, widths: list[int], value: Any) -> Tensor:
    inside = F.pad(torch.ones_like(x, dtype=torch.bool), widths)
    return F.pad(x, widths).where(inside, _like(to, 0 if value is None else value))


def _cat(to: Tensor, parts: list[Tensor], dim: int, is_padded: bool) -> Tensor:
    parts = [_like(to, part) for part in parts]
    return torch.stack(parts).sum(0) if is_padded else torch.cat(parts, dim)


def _iota(to: Tensor, length: int, start: Any, step: Any, _: Any) -> Tensor:
    start, step = 0 if start is None else start, 1 if step is None else step
    wide = common_type((number_type(_number(x)), None) for x in (start, step, 0))
    return _number(start) + torch.arange(length).to(TORCH[wide]) * _number(step)


def _whole(argument: Any) -> Any:
    """The numbers in a list are sizes."""
    if not isinstance(argument, list):
        return argument
    return [int(x) if isinstance(x, float) else x for x in argument]


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _scaled_mm(to: Tensor, a: Tensor, b: Tensor, *others: Any) -> Tensor:
    left, right, alpha, bias, beta = (
        _tensor(default if x is None else x, torch.float64, to.device)
        for x, default in zip(others, (1, 1, 1, 0, 1), strict=False)
    )
    result = (a.double() @ b.double() * left * right).reshape(len(a), b.size(1))
    return alpha * result + beta * bias


def _embedding(
    to: Tensor, picks: Tensor, weight: Tensor, _: Any, limit: Any, p: Any, *__: Any
) -> Any:
    rows = F.embedding(picks, weight)
    if limit is None:
        return rows
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    norms = torch.linalg.vector_norm(rows, 2 if p is None else float(p), -1, keepdim=True)
    return torch.where(norms > float(limit), rows * float(limit) / (norms + 1e-7), rows)


def _attention(to: Tensor, *args: Any) -> Any:
    if args[5] is not None and float(args[5]):
        raise NotSupported("attention with dropout cannot be validated without reference_outputs")
    return attention.attend(*args), attention.log_normalizer(*args), 0, 0


# Each takes an empty tensor with the type and device of its first result, then its arguments.
_OTHERS: dict[str, Callable[..., Any]] = {
    "define_scalar": lambda to, value, _: value,
    "cast": lambda to, x, _: x,
    "set": lambda to, x: x,
    "segment_set": lambda to, x: x,
    "stride_order": lambda to, x, _: x,
    "clamp": _clamp,
    "where": lambda to, test, x, y: _like(to, x).where(_like(to.bool(), test), _like(to, y)),
    "sum": _fold(torch.sum),
    "prod": _fold(torch.prod),
    "max": _fold(torch.amax),
    "min": _fold(torch.amin),
    "cumsum": _scan(torch.cumsum, torch.add),
    "cumprod": _scan(torch.cumprod, torch.mul),
    "cummax": _scan(lambda x, dim: x.cummax(dim).values, torch.maximum),
    "cummin": _scan(lambda x, dim: x.cummin(dim).values, torch.minimum),
    "var": lambda *args: _var_mean(*args)[0],
    "var_mean": _var_mean,
    "welford": _welford,
    "size": lambda to, x, dim: x.size(dim),
    "shape": lambda to, x: list(x.shape),
    "broadcast": lambda to, x, flags: _with_new_dims(x, flags),
    "broadcast_in_dim": lambda to, x, shape, dims: _with_new_dims(
        x, [d not in dims and d - len(shape) not in dims for d in range(len(shape))]
    ).expand(shape),
    "expand": lambda to, x, shape: x.expand(shape),
    "reshape": lambda to, x, shape: x.reshape(shape),
    "permute": lambda to, x, dims: x.permute(dims),
    "squeeze": _squeeze,
    "select": lambda to, x, index, dim: x.select(dim, index),
    "slice": _slice,
    "pad": _pad,
    "cat": _cat,
    "triu": lambda to, x, diagonal: x.triu(diagonal),
    "index_select": lambda to, x, index, dim: x.index_select(dim, index.flatten()),
    "gather": lambda to, x, index, dim: x.gather(dim, index.long()),
    "take_along_axis": lambda to, x, index, dim: x.take_along_dim(index.long(), dim),
    "scatter": lambda to, x, index, src, dim: x.scatter(dim, index.long(), src),
    "embedding_fwd": _embedding,
    "full": lambda to, shape, value, _: _like(to, value).expand(shape),
    "iota": _iota,
    "matmul": lambda to, a, b: a @ b,
    "sdpfa_fwd": _attention,
    "sdpfa_bwd": lambda to, grad, q, k, v, _, __, p, is_causal, seed, offset, scale: (
        attention.gradients(grad, q, k, v, p, is_causal, scale, seed)
    ),
    "grouped_mm": lambda to, a, b, offsets, *_: gemm.grouped_gemm(a, b, offsets),
    "scaled_mm": _scaled_mm,
    "linear": lambda to, *args: F.linear(*args),
    "topk": lambda to, x, k, dim, largest, sorted: tuple(
        x.topk(k, dim, bool(largest), bool(sorted))
    ),
    "argsort": lambda to, x, dim, down, stable: x.argsort(
        dim=dim, descending=bool(down), stable=bool(stable)
    ),
}


@torch.no_grad()
def evaluate(definition: Definition, args: Sequence[Any], device: Any) -> list[Tensor]:
    """Every output, also those that overwrite an input. They may be views of the arguments."""
    values: dict[Val, Any] = {}

    def keep(value: Val, result: Any) -> None:
        result = _tensor(result, TORCH[value.dtype()], device if value.is_tensor() else "cpu")
        values[value] = result if value.is_tensor() else result.item()

    for value, arg in zip(definition.inputs, args, strict=True):
        keep(value, arg.detach() if value.is_tensor() else plain_number(arg))
    for operation in definition.operations:
        given = list(map(_whole, substituted(operation, values.__getitem__).values()))
        outputs = operation.outputs()
        if operation.name in POINTWISE:
            results = _pointwise(operation, given, device)
        elif operation.name in _OTHERS:
            to = torch.empty(0, dtype=TORCH[outputs[0].dtype()], device=device)
            results = _OTHERS[operation.name](to, *given)
        else:
            raise NotSupported(
                f"{operation.origin.op} has no equal in torch, so it can neither be validated"
                " without reference_outputs nor share a fusion with a type that kernels lack"
            )
        for value, result in zip(outputs, leaves(results), strict=True):
            keep(value, result)
    new = {x: values[output].to(values[x]) for output, x in definition.outputs if x is not None}
    return [
        new.get(output, values[output]) if alias is None else values[output]
        for output, alias in definition.outputs
    ]


@torch.no_grad()
def run_with_torch(
    definition: Definition, made: Specialization, args: Sequence[Any]
) -> list[Tensor]:
    """Returns what the fusion's Graph would, in the same layouts."""
    results = list(zip(evaluate(definition, args, made.device), definition.outputs, strict=True))
    left_out = {place for place, *_ in made.aliases}
    kept = enumerate(result for result, (_, alias) in results if alias is None)
    returned = []
    for x, node in zip(
        (x for at, x in kept if at not in left_out), made.graph.outputs, strict=True
    ):
        copy = torch.empty_permuted(x.shape, order_of(node.strides), dtype=x.dtype, device=x.device)
        returned.append(copy.copy_(x))
    updates = [result.clone() for result, (_, alias) in results if alias is not None]
    for position, result in zip(definition.written, updates, strict=True):
        args[position].copy_(result)
    return returned
