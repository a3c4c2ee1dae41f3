"""Spells out complex arithmetic, such as a rotary embedding, in real numbers, which then fuse.

Complex memory is read and written through views of it as pairs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.complex_formulas import FORMULAS, POWERS, Parts, Real
from spotweld.frontend.rewrites.editor import Editor
from spotweld.torch_shim import graphs
from spotweld.torch_shim.dtypes import is_plain

_TYPES = (torch.complex64, torch.complex128)
_COPIES = (aten.clone, aten.alias, aten.detach, aten._to_copy, torch.ops.prims.convert_element_type)
_RESHAPES = (aten.view.default, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
# These do the same to both parts of their first argument.
_MOVES = (
    aten.expand, aten.permute, aten.transpose, aten.t, aten.slice, aten.select, aten.flip,
    aten.roll, aten.repeat, aten.index, aten.index_select, aten.gather, aten.cat,
)  # fmt: skip
_SUMS = (aten.sum, aten.mean, aten.cumsum)
_FILLS: dict[Any, Callable[..., Any]] = {
    aten.scalar_tensor: lambda value: value,
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full), lambda *args: args[-1]),
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), lambda *_: 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda *_: 1),
}
_POLAR_ON_GPU = 3, -2  # exponents that eager takes through a logarithm, with other infinities


def spell_out_complex_arithmetic(edit: Editor) -> None:
    speller, before = _Speller(edit), set(edit.graph.nodes)
    spelled = [node for node in edit.each() if _can_spell(node)]
    for node in spelled:
        with edit.before(node):
            speller.spell(node)
    for node in reversed(spelled):  # so that a value's users have all had their turn
        if graphs.is_erased(node):
            continue
        if node.users and node in speller.computed:
            with edit.before(node):
                speller.replace(node)
        if not node.users and not graphs.is_erased(node):
            edit.graph.erase_node(node)
    for node in reversed([node for node in edit.graph.nodes if node not in before]):
        if not node.users:
            edit.graph.erase_node(node)


def _is_complex(value: Any) -> bool:
    return isinstance(example(value), torch.Tensor) and example(value).is_complex()


def _is_usual(x: torch.Tensor) -> bool:
    is_known = is_plain(x) or (x.dtype in _TYPES and x.layout is torch.strided and not x.is_neg())
    return is_known and x.device.type in ("cpu", "cuda") and not graphs.is_unbacked(x)


def _is_among(node: fx.Node, ops: Any) -> bool:
    return node.target in ops or torch_shim.family(node.target) in ops


def _can_spell(node: fx.Node) -> bool:
    if not isinstance(example(node), torch.Tensor) or torch_shim.writes_arguments(node.target):
        return False
    values = node, *node.all_input_nodes
    if not any(map(_is_complex, values)) or torch_shim.makes_sizes(node):
        return False
    tensors = [x for x in map(example, values) if isinstance(x, torch.Tensor)]
    # A 0-d tensor on the CPU may join arithmetic on any device.
    placed = (x for x in tensors if x.dim() or not x.is_cpu or _is_among(node, _COPIES))
    if not all(map(_is_usual, tensors)) or any(x.device != tensors[0].device for x in placed):
        return False
    if _is_among(node, (aten.complex, aten.polar)):  # eager refuses other types
        return all(x.dtype == tensors[0].dtype.to_real() for x in tensors[1:])
    if _is_among(node, (aten.pow,)):
        is_known = node.target is aten.pow.Tensor_Scalar and node.args[1] in POWERS
        return is_known and (tensors[0].is_cpu or node.args[1] not in _POLAR_ON_GPU)
    if _is_among(node, (*_MOVES, *_SUMS)):
        sources = node.args[0] if isinstance(node.args[0], list | tuple) else node.args[:1]
        return all(example(x).dtype == example(node).dtype for x in sources)
    if _is_among(node, (*_COPIES, *_FILLS)):
        is_real_fill = _is_among(node, _FILLS) and not _is_complex(node)
        return not (node.kwargs.get("pin_memory") or is_real_fill)
    others = aten.view_as_complex, aten.view_as_real, *_RESHAPES, *FORMULAS
    return _is_among(node, others) and not node.kwargs.get("rounding_mode")


class _Speller:
    def __init__(self, edit: Editor) -> None:
        self.edit = edit
        self.values: dict[fx.Node, Any] = {}
        self.computed: set[fx.Node] = set()  # the others only move what is in memory

    def spell(self, node: fx.Node) -> None:
        only_moves = nodes.is_view(node) or _is_among(node, _MOVES)
        sources = [x for x in node.all_input_nodes if _is_complex(x)]
        if not (only_moves and sources and self.computed.isdisjoint(sources)):
            self.computed.add(node)
        self.values[node] = self._value(node)

    def replace(self, node: fx.Node) -> None:
        """Makes the value itself from its parts. Views of memory that others can see stay views."""
        edit, value, was = self.edit, self.values[node], example(node)
        if node.target is aten.view_as_real.default:
            source = node.args[0]
            if nodes.escapes(node) and (len(source.users) > 1 or nodes.is_view(source)):
                return
        elif nodes.is_view(node):
            return
        edit.note("complex arithmetic", node)
        if isinstance(value, Real):
            new = edit.cast(value.node, was.dtype)
        else:
            new = edit.call(aten.stack.default, [part.node for part in value], -1)
        strides = [*(2 * step for step in was.stride()), 1] if was.is_complex() else was.stride()
        # A copy, since equal parts may be shared, and this may be someone's own memory.
        new = edit.copy(new, strides)
        if was.is_complex():
            # Detached, since autograd would not let the caller overwrite a view.
            for op in (aten.view_as_complex.default, aten.detach.default):
                new = edit.call_giving(was, op, new)
        edit.replace(node, new)

    def _value(self, node: fx.Node) -> Any:
        edit, result, (first, *rest) = self.edit, example(node), node.args
        if node.target is aten.view_as_complex.default:
            return self._unpacked(first)
        if _is_among(node, FORMULAS):
            return self._formula(node)
        if _is_among(node, _FILLS):
            return self._operand(_FILLS[torch_shim.family(node.target)](*node.args), result)
        if _is_among(node, _COPIES):
            real, imaginary = parts = self._operand(
                first, result if result.is_complex() else example(first)
            )
            if result.dtype is torch.bool:
                return real.op("ne", 0) | imaginary.op("ne", 0)
            return parts if result.is_complex() else real
        if isinstance(first, list | tuple):
            sides: Any = [
                [x.node for x in side] for side in zip(*map(self._parts, first), strict=True)
            ]
        elif node.target is aten.view_as_real.default:
            return self._parts(first)
        else:
            sides = [part.node for part in self._parts(first)]
        if _is_among(node, _RESHAPES):
            return tuple(Real(edit, edit.reshaped(side, result.shape)) for side in sides)
        kwargs = {name: value for name, value in node.kwargs.items() if name != "dtype"}
        return tuple(Real(edit, edit.call(node.target, side, *rest, **kwargs)) for side in sides)

    def _formula(self, node: fx.Node) -> Any:
        family, like, args = torch_shim.family(node.target), example(node), list(node.args)
        dtype = like.dtype
        if not dtype.is_complex:
            given = [example(x) for x in args]
            dtype = torch.result_type(*given) if len(given) > 1 else given[0].dtype
        kept = {aten.where: 0, aten.masked_fill: 1, aten.pow: 1}.get(
            family
        )  # the condition and the exponent
        if family in (aten.add, aten.sub, aten.rsub) and len(args) == 2:
            args.append(node.kwargs.get("alpha", 1))
        operands = (x if at == kept else self._operand(x, like, dtype) for at, x in enumerate(args))
        return FORMULAS[family](*operands)

    def _operand(self, value: Any, like: torch.Tensor, dtype: torch.dtype | None = None) -> Parts:
        """A tensor or a number, as complex numbers of this shape and type."""
        edit, dtype = self.edit, (dtype or like.dtype).to_real()

        def part(x: Any) -> Real:
            if not isinstance(example(x), torch.Tensor):
                return Real(
                    edit,
                    edit.call(aten.full.default, like.shape, x, dtype=dtype, device=like.device),
                )
            x = edit.cast(x, dtype)
            if example(x).device != like.device:
                x = edit.call(aten.add.Tensor, part(-0.0).node, x)
            is_whole = nodes.equal(example(x).shape, like.shape)
            return Real(edit, x if is_whole else edit.call(aten.expand.default, x, like.shape))

        if _is_complex(value):
            real, imaginary = (x.node for x in self._parts(value))
        else:
            real, imaginary = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
        return part(real), part(imaginary)

    def _parts(self, node: fx.Node) -> Parts:
        if node not in self.values:
            is_lazy = example(node).is_conj()
            stored = self.edit.call(aten._conj.default, node) if is_lazy else node
            real, imaginary = self._unpacked(self.edit.call(aten.view_as_real.default, stored))
            self.values[node] = real, -imaginary if is_lazy else imaginary
        return self.values[node]

    def _unpacked(self, pairs: fx.Node) -> Parts:
        real, imaginary = (self.edit.call(aten.select.int, pairs, -1, at) for at in (0, 1))
        return Real(self.edit, real), Real(self.edit, imaginary)
