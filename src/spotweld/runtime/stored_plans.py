"""Turns a Plan into bytes for this user's own cache, and back."""

from __future__ import annotations

import io
import pickle
import types
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.ir.graph import Call, Operand, Position, leaves
from spotweld.ir.index import Apply, Atom, Axis, Expr, Monomial, Symbol, applied
from spotweld.ir.kernel import Kernel
from spotweld.ir.plan import Plan
from spotweld.ir.structured import LibraryOp

# What means the same in another process.
_PORTABLE = (
    type(None), bool, int, float, complex, str, Expr, Operand, torch.dtype, torch.device,
    torch.layout, torch.memory_format, torch.Tensor, torch_shim.Operator, types.FunctionType,
    types.BuiltinFunctionType, types.MethodDescriptorType, LibraryOp,
)  # fmt: skip


def _operator(namespace: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def _expr(terms: list[tuple[Monomial, int]]) -> Expr:
    return Expr({tuple(sorted(atoms, key=lambda a: a.serial)): scale for atoms, scale in terms})


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self.file, self.atoms = io.BytesIO(), list[Atom]()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Expr):
            return _expr, (list(value.terms.items()),)
        if isinstance(value, Atom):
            self.atoms.append(value)
            return _atom(value)
        if isinstance(value, torch_shim.Operator):
            return _operator, (value.namespace, *value.__name__.split("."))
        if isinstance(value, Call | Kernel):  # without the rest of the Graph, or derived facts
            values = {own.name: getattr(value, own.name) for own in fields(value)}
            if isinstance(value, Call):
                values["inputs"] = ()
                for item in leaves((value.target, value.args, value.kwargs)):
                    if not isinstance(item, _PORTABLE):
                        raise pickle.PicklingError(f"{item!r} belongs to this process")
            return partial(type(value), **values), ()
        return NotImplemented


def _atom(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return Symbol, (atom.name, atom.low, atom.hint)
    if isinstance(atom, Apply):
        return applied, (atom.op, atom.left, atom.right)
    assert isinstance(atom, Axis)
    if isinstance(atom, Position):
        return Position, (atom.dim, atom.extent)
    return type(atom), (atom.extent, atom.name)


def dump_plan(plan: Plan) -> bytes | None:
    """None if the plan holds something that another process could not have."""
    finder, writer = _Pickler(), _Pickler()
    try:
        finder.dump(plan)
        # Normal forms go by the atoms' ages, so they are made again in their order.
        writer.dump((sorted(finder.atoms, key=lambda atom: atom.serial), plan))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return writer.file.getvalue()


def load_plan(stored: bytes) -> Plan:
    return pickle.loads(stored)[1]
