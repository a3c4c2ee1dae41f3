"""The common activations and their gradients, kept whole so that halves round only once."""

from __future__ import annotations

import math

from spotweld.frontend.lowering.context import Context, aten, lowers
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node
from spotweld.ir.terms import Term, where

# The tanh form of GELU is x * sigmoid(x * (LINEAR + CUBIC * x^2)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


@lowers(aten.relu)
def relu(c: Context, x: Node) -> Node:
    return c.builder.map("max", x, c.builder.full_like(x, 0))


@lowers(aten.threshold_backward)
def threshold_backward(c: Context, grad: Node, x: Node, threshold: float) -> Node:
    dropped = c.term(x) <= c.term(threshold)
    return c.builder.map("where", dropped.node, c.tensor(0), c.tensor(grad))


@lowers(aten.leaky_relu)
def leaky_relu(c: Context, x: Node, negative_slope: float = 0.01) -> Term:
    value = c.term(x)
    return where(value > 0, value, value * c.term(negative_slope))


@lowers(aten.silu)
def silu(c: Context, x: Node) -> Term:
    return c.term(x) * c.term(x).apply("sigmoid")


@lowers(aten.silu_backward)
def silu_backward(c: Context, grad: Node, x: Node) -> Term:
    g, value = c.terms(grad, x)
    gate = value.apply("sigmoid")
    return g * gate * (1 + value * (1 - gate))


def _gelu_gate(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return (x * (_LINEAR + _CUBIC * (x * x))).apply("sigmoid")
    return x.apply("normal_cdf")


@lowers(aten.gelu)
def gelu(c: Context, x: Node, approximate: str = "none") -> Term:
    return c.term(x) * _gelu_gate(c.term(x), approximate)


@lowers(aten.gelu_backward)
def gelu_backward(c: Context, grad: Node, x: Node, approximate: str = "none") -> Term:
    g, value = c.terms(grad, x)
    gate, square = _gelu_gate(value, approximate), value * value
    if approximate == "tanh":
        slope = gate * (1 - gate) * (_LINEAR + 3 * _CUBIC * square)
    else:
        slope = (square * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return g * (gate + value * slope)


@lowers(aten.sigmoid_backward)
def sigmoid_backward(c: Context, grad: Node, result: Node) -> Term:
    g, y = c.terms(grad, result)
    return g * (1 - y) * y


@lowers(aten.tanh_backward)
def tanh_backward(c: Context, grad: Node, result: Node) -> Term:
    g, y = c.terms(grad, result)
    return g * (1 - y * y)


@lowers(aten.native_dropout_backward)
def dropout_backward(c: Context, grad: Node, mask: Node, scale: float) -> Term:
    return c.term(grad) * where(c.term(mask, DType.BOOL), c.term(scale), 0)
