"""Structured ops: the nodes of a Graph that either a library or our own kernels can compute.

They exist from a door until `passes/graph/lower_structured.py`. `ops/` has the rules for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spotweld.ir.graph import Node, Shape


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Placed(Node):
    """An operand in both forms: a value for our kernels to inline, and memory for a library."""

    @property
    def value(self) -> Node:
        return self.inputs[0]

    @property
    def memory(self) -> Any:
        return self.inputs[1]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Structured(Node):
    inputs: tuple[Any, ...]
    strides: Shape  # that torch's library gives the result
    name: str = ""  # of the operator, for reports, if the origin has another


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Dot(Structured):
    """A GEMM, `alpha * a @ b + beta * added`, of Placed (..., m, k) and (..., k, n).

    `added` is optional, and a value of the result's shape. The sums are at least float32.
    """

    alpha: float = 1
    beta: float = 1
    is_generated: bool = False  # whatever the heuristics say

    @property
    def added(self) -> Node | None:
        return self.inputs[2] if len(self.inputs) > 2 else None

    @property
    def sizes(self) -> Shape:
        """m, n and k."""
        return *self.shape[-2:], self.inputs[0].shape[-1]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class QuantizedDot(Structured):
    """A GEMM of Placed matrices of bytes. Those of float8 come with two scales, and maybe a bias.

    The result is `a @ b * scale_a * scale_b + bias`, where the last three broadcast.
    """

    is_fast_accum: bool = False


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GroupedDot(Structured):
    """A GEMM for each group, of Placed `a`, `b`, and where each group ends.

    If `b` has a matrix for each group, the groups divide the rows of `a`. Otherwise they divide k.
    Operands of float8 are followed by a scale for each row, and one for each group and column.
    """

    is_fast_accum: bool = False


@dataclass(frozen=True)
class Window:
    """How a filter moves over an image. Each tuple has an entry for each spatial dimension."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    output_padding: tuple[int, ...] | None = None  # only a transposed convolution has it


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Conv(Structured):
    """A convolution of a Placed image and Placed filters, plus an optional vector."""

    window: Window

    @property
    def bias(self) -> Node | None:
        return self.inputs[2] if len(self.inputs) > 2 else None

    @property
    def filter_shape(self) -> list[int]:
        """It is fixed: the filters, their channels, and then the taps."""
        return [size.hint for size in self.inputs[1].shape]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Attention(Structured):
    """`softmax(scale * query @ key.T + bias) @ value`, all Placed, and the bias optional.

    The first three are (batch, heads, length, width). Keys and values may have fewer heads (GQA).
    A row whose scores are all minus infinity gives zeros.
    """

    scale: float | None = None  # by default, one over the root of the width
    is_causal: bool = False
    kernel: Any = None  # the ATen operator that torch has chosen, if it has

    @property
    def bias(self) -> Placed | None:
        return self.inputs[3] if len(self.inputs) > 3 else None


class LibraryOp:
    """The target of a typed library step. A call with the step's operands goes through torch."""

    library = ""  # that runs it without torch, in a package

    def __call__(self, *operands: Any) -> Any:
        raise NotImplementedError

    def terms(self, operands: Sequence[Any]) -> int:
        """How many multiply-adds each element of the result takes, at the traced sizes."""
        raise NotImplementedError
