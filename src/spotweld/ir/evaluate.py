"""What a Graph means, said plainly in numpy. It is the reference for tests, and is not fast.

Narrow floats are held in float32 arrays, and round at casts and on their way into memory.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from spotweld.ir import graph, structured
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Call, Graph, Node, Operand, Shape, map_leaves, positions
from spotweld.ir.index import Expr
from spotweld.ir.ops import identity

Array = Any
Invoker = Callable[[Call, Sequence[Any], dict[str, Any]], Any]

# Fraction bits, and the least normal exponent.
_NARROW = {DType.F16: (10, -14), DType.BF16: (7, -126), DType.E4M3: (3, -6), DType.E5M2: (2, -14)}


def evaluate(program: Graph, args: Sequence[Any], invoke: Invoker | None = None) -> list[Any]:
    """The outputs for arrays and numbers. Arrays that the graph updates are overwritten.

    `invoke` runs the calls, for those whose targets do not take arrays.
    """
    evaluator = _Evaluator(args, invoke or (lambda call, a, kw: call.target(*a, **kw)))
    # Any input may bind a size that another one's layout needs.
    with np.errstate(all="ignore"):
        for node in sorted(program.nodes, key=lambda node: not isinstance(node, graph.Input)):
            evaluator.values[node] = evaluator.compute(node)
    outputs = [evaluator.resolve(output) for output in program.outputs]
    for node in program.nodes:
        if isinstance(node, graph.Update) and isinstance(node.inputs[0], graph.Input):
            args[node.inputs[0].position][...] = evaluator.values[node]
    return outputs


def evaluate_node(root: Node, known: Mapping[Node, Any], sizes: Mapping[Any, int]) -> Array | None:
    """One node's value from those of earlier ones, or None if these do not suffice."""
    evaluator = _Evaluator((), lambda *_: None)
    evaluator.values, evaluator.symbols = dict(known), dict(sizes)
    pending = [root]
    with np.errstate(all="ignore"):
        while pending:
            if isinstance(pending[-1], graph.External):
                return None
            if missing := [x for x in pending[-1].inputs if x not in evaluator.values]:
                pending.append(missing[0])
            else:
                node = pending.pop()
                evaluator.values[node] = evaluator.compute(node)
    return evaluator.values[root]


def cast(x: Array, dtype: DType) -> Array:
    x = np.asarray(x)
    if dtype.is_integer and x.dtype.kind == "f":
        x = x.astype(np.int64)
    x = x.astype(dtype.compute.torch_name)
    if not dtype.is_narrow:
        return x
    fraction, least = _NARROW[dtype]
    spacing = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, least) - fraction)
    rounded = np.rint(x / spacing) * spacing
    beyond = np.nan if dtype is DType.E4M3 else np.copysign(np.inf, x)
    return np.where(np.abs(rounded) > dtype.largest, beyond, rounded).astype(np.float32)


def _bitcast(x: Array, old: DType, new: DType) -> Array:
    if not (old.is_narrow or new.is_narrow):
        return x.copy().view(new.torch_name)
    dtype = old if old.is_narrow else new
    (fraction, least), sign = _NARROW[dtype], 1 << 8 * dtype.size - 1
    exponent, digits = np.divmod(np.arange(sign), 1 << fraction)
    sizes = (digits / 2**fraction + (exponent > 0)) * 2.0 ** (least + np.maximum(exponent - 1, 0))
    sizes = np.where(sizes <= dtype.largest, sizes, np.where(digits, np.nan, np.inf))
    if new.is_narrow:
        return np.where(x & sign, -1, 1) * sizes[x & sign - 1]
    return np.searchsorted(sizes, np.abs(cast(x, dtype))) + np.signbit(x) * sign


class _Evaluator:
    def __init__(self, args: Sequence[Any], invoke: Invoker) -> None:
        self.args, self.invoke = args, invoke
        self.values: dict[Node, Any] = {}
        self.symbols: dict[Any, Any] = {}

    def resolve(self, value: Any) -> Any:
        if isinstance(value, Expr):
            return value.evaluate(self.symbols)
        return self.values[value] if isinstance(value, Node) else value

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.resolve, shape))

    def compute(self, node: Node) -> Any:
        inputs = [self.values[source] for source in node.inputs]
        if isinstance(node, graph.Input):
            return self._receive(node, self.args[node.position])
        if isinstance(node, graph.Result):
            return self._receive(node, functools.reduce(lambda x, k: x[k], node.path, inputs[0]))
        if isinstance(node, Call):
            return self._call(node, inputs)
        result = np.asarray(self._tensor(node, inputs)).astype(node.dtype.compute.torch_name)
        return np.broadcast_to(result, self.sizes(node.shape))

    def _receive(self, node: graph.External, value: Any) -> Any:
        for binding in node.bindings:
            if binding.source == "size":
                number = value.shape[binding.dim]
            elif binding.source == "stride":
                number = value.strides[binding.dim] // value.itemsize
            else:
                # Only differences of storage offsets matter, so any offset will do.
                number = int(value) if binding.source == "value" else binding.symbol.hint
            self.symbols[binding.symbol] = number // binding.divisor
        return value.copy() if isinstance(value, np.ndarray) else value

    def _call(self, call: Call, inputs: list[Any]) -> Any:
        def argument(value: Any) -> Any:
            return inputs[value.position] if isinstance(value, Operand) else self.resolve(value)

        kwargs = {name: map_leaves(argument, value) for name, value in call.kwargs}
        args = map_leaves(argument, call.args)
        if isinstance(call, graph.ControlFlow):
            return call.target(
                [partial(evaluate, x, invoke=self.invoke) for x in call.bodies], *args
            )
        return self.invoke(call, args, kwargs)

    def _tensor(self, node: Node, inputs: list[Any]) -> Array:
        match node:
            case graph.Constant():
                return node.value
            case graph.Scalar():
                return inputs[0]
            case graph.Iota():
                return self._at(node.shape, (node.value,))[0]
            case graph.Map(op="cast") | graph.Store():
                return cast(inputs[0], node.dtype)
            case graph.Map(op="bitcast"):
                return _bitcast(inputs[0], node.inputs[0].dtype, node.dtype)
            case graph.Map():
                return _PRIMITIVES[node.op](*inputs)
            case graph.Reindex():
                count = len(node.index)
                found = self._at(node.shape, node.index + node.mask, node.lookups, inputs[1:])
                result = np.full(self.sizes(node.shape), node.fill, inputs[0].dtype)
                inside = np.ones(result.shape, bool)
                for test in found[count:]:
                    inside &= test >= 0
                index = tuple(entry[inside] for entry in found[:count])
                result[inside] = inputs[0][_checked(index, inputs[0].shape)]
                return result
            case graph.Concat():
                return np.concatenate(inputs, node.dim)
            case graph.Reduce():
                return _reduce(node, inputs[0])
            case graph.Scan():
                return _FOLDS[node.op].accumulate(inputs[0], node.dim, inputs[0].dtype)
            case graph.Search():
                return _search(inputs[0], inputs[1], node.right)
            case graph.Scatter():
                found = self._at(node.inputs[1].shape, node.index, node.lookups, inputs[2:])
                result, index = inputs[0].copy(), _checked(tuple(found), inputs[0].shape)
                if node.combine:
                    _FOLDS[node.combine].at(result, index, inputs[1])
                else:
                    result[index] = inputs[1]
                return result
            case graph.Strided():
                return self._memory(node.inputs[0])[self._offsets(node) + self.resolve(node.offset)]
            case structured.Placed():
                return inputs[1]
            case structured.Dot():
                added = sum(node.beta * term for term in inputs[2:])
                return cast(node.alpha * inputs[0] @ inputs[1] + added, node.dtype)
            case structured.Conv():
                return cast(_convolve(node.window, self.sizes(node.shape), *inputs), node.dtype)
            case structured.Attention():
                return cast(_attend(node, *inputs), node.dtype)
        assert isinstance(node, graph.Update), node
        return inputs[1]

    def _at(
        self,
        shape: Shape,
        exprs: Shape,
        lookups: Sequence[graph.Lookup] = (),
        picks: Sequence[Array] = (),
    ) -> list[Array]:
        """Index expressions at every position of a shape."""
        sizes = self.sizes(shape)
        grid = list(np.indices(sizes, np.int64, sparse=True))
        values = dict(self.symbols)
        # By dimension, since equal positions need not be one object.
        for axis in frozenset().union(*(expr.axes for expr in exprs)):
            if isinstance(axis, graph.Position):
                values[axis] = grid[axis.dim]
        for lookup, found in zip(lookups, picks, strict=True):
            extent = self.resolve(lookup.axis.extent)
            found = np.where(found < 0, found + extent * lookup.wraps, found)
            (values[lookup.axis],) = _checked((found,), (extent,))
        return [np.broadcast_to(expr.evaluate(values), sizes) for expr in exprs]

    def _offsets(self, node: Any) -> Array:
        terms = (i * step for i, step in zip(positions(node.shape), node.strides, strict=True))
        return self._at(node.shape, (sum(terms, start=Expr({})),))[0]

    def _memory(self, node: Node) -> Array:
        owner = node.inputs[0] if isinstance(node, graph.Update) else node
        offsets, value = self._offsets(owner), self.values[node]
        memory = np.zeros(offsets.max(initial=0) + 1, value.dtype)
        memory[offsets] = value
        return memory


def _convolve(
    window: structured.Window, shape: Sequence[int], x: Array, weight: Array, bias: Array = 0
) -> Array:
    """Tap by tap. Each pixel of the smaller side meets one of the other, or the padding."""
    result: Array = np.zeros((shape[0], *shape[2:], shape[1]), x.dtype)
    groups = window.groups
    x, is_transposed = np.moveaxis(x, 1, -1), window.output_padding is not None
    near, far = (x, result) if is_transposed else (result, x)
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    for tap in np.ndindex(*weight.shape[2:]):
        steps = zip(
            near.shape[1:], tap, window.stride, window.dilation, window.padding, strict=False
        )
        met = [np.arange(n) * step + at * gap - margin for n, at, step, gap, margin in steps]
        kept = [
            np.flatnonzero((m >= 0) & (m < n)) for m, n in zip(met, far.shape[1:], strict=False)
        ]
        own, other = (slice(None), *np.ix_(*kept)), (slice(None), *np.ix_(*map(np.take, met, kept)))
        read, written = (own, other) if is_transposed else (other, own)
        grouped = x[read].reshape(*x[read].shape[:-1], groups, x.shape[-1] // groups)
        formula = "...gi,gio->...go" if is_transposed else "...gi,goi->...go"
        terms = np.einsum(formula, grouped, filters[..., *tap])
        result[written] += terms.reshape(*terms.shape[:-2], shape[1])
    return np.moveaxis(result + bias, -1, 1)


def _attend(node: structured.Attention, q: Array, k: Array, v: Array, bias: Array = 0) -> Array:
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (
        q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if node.scale is None else node.scale) + bias
    )
    scores = np.where(np.tri(*scores.shape[2:]), scores, -np.inf) if node.is_causal else scores
    terms = np.exp(scores - (top := scores.max(3, keepdims=True)))
    return np.where(top == -np.inf, 0, terms / terms.sum(3, keepdims=True)) @ v


def _checked(index: tuple[Array, ...], shape: Sequence[int]) -> tuple[Array, ...]:
    """numpy would let a negative index count from the end."""
    if any(((i < 0) | (i >= size)).any() for i, size in zip(index, shape, strict=True)):
        raise IndexError("index out of range")
    return index


def _search(values: Array, rows: Array, right: bool) -> Array:
    found = np.zeros(values.shape, np.int64)
    for at in np.ndindex(*values.shape):
        row, value = rows[at[: rows.ndim - 1]], values[at]
        found[at] = bisect.bisect_left(row > value if right else row >= value, True)
    return found


def _probability(x: Array) -> Array:
    if not np.all((x >= 0) & (x <= 1)):
        raise ValueError("a probability is not between 0 and 1")
    return x


def _reduce(node: graph.Reduce, x: Array) -> Array:
    if node.op in ("argmax", "argmin"):
        moved = np.moveaxis(x, node.dims, range(-len(node.dims), 0))
        count = math.prod(x.shape[dim] for dim in node.dims)
        found = getattr(np, node.op)(moved.reshape(*moved.shape[: -len(node.dims)], count), -1)
        return np.expand_dims(found, node.dims)
    wide = x.astype(np.float64) if node.dtype.is_float else x
    if node.op == "m2":
        mean = wide.sum(node.dims, keepdims=True) / math.prod(x.shape[dim] for dim in node.dims)
        return np.square(wide - mean).sum(node.dims, keepdims=True)
    start = identity(node.op, node.dtype)
    return _FOLDS[node.op].reduce(wide, node.dims, wide.dtype, keepdims=True, initial=start)


def _by_element(function: Callable[[float], float]) -> Callable[[Array], Array]:
    def total(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return math.inf  # lgamma, at its poles and for huge values

    return np.vectorize(total, [np.float64])


def _shift(function: Any, x: Array, by: Array) -> Array:
    emptied = 0 if function is np.left_shift else np.where(x < 0, -1, 0)
    fits = (by >= 0) & (by < 8 * x.itemsize)
    return np.where(fits, function(x, by), np.asarray(emptied).astype(x.dtype))


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return base**exponent
    reciprocal = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, base ** np.maximum(exponent, 0))


def _random(seed: Array, position: Array) -> Array:
    """Philox4x32-10."""
    low, seed, counter = 0xFFFFFFFF, seed.astype(np.uint64), position.astype(np.uint64) >> 2
    a, b, c, d = counter & low, counter >> 32, counter * 0, counter * 0
    for step in range(10):
        key0, key1 = seed + step * 0x9E3779B9 & low, (seed >> 32) + step * 0xBB67AE85 & low
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ key0, second & low, first >> 32 ^ d ^ key1, first & low
    return np.choose(position & 3, [a, b, c, d])


_FOLDS: dict[str, Any] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "logsumexp": np.logaddexp,
}
_SAME_NAME = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh",
    "tanh", "sqrt", "floor", "ceil", "trunc", "abs", "copysign", "hypot", "fmod", "remainder",
    "signbit", "where", "add", "logaddexp",
)  # fmt: skip
_RENAMED = {
    "asin": "arcsin", "acos": "arccos", "atan": "arctan", "asinh": "arcsinh", "acosh": "arccosh",
    "atanh": "arctanh", "atan2": "arctan2", "round": "rint", "neg": "negative", "sub": "subtract",
    "mul": "multiply", "div": "divide", "floordiv": "floor_divide", "max": "maximum",
    "min": "minimum", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "bit_and": "bitwise_and", "bit_or": "bitwise_or", "bit_xor": "bitwise_xor", "bit_not": "invert",
}  # fmt: skip
_PRIMITIVES: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_NAME},
    **{name: getattr(np, theirs) for name, theirs in _RENAMED.items()},
    **{name: _by_element(getattr(math, name)) for name in ("erf", "erfc", "lgamma")},
    "normal_cdf": _by_element(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda x, y, z: x.astype(np.longdouble) * y + z,
    "truncdiv": lambda x, y: (x - np.fmod(x, y)) // y,
    "shift_left": functools.partial(_shift, np.left_shift),
    "shift_right": functools.partial(_shift, np.right_shift),
    "pow": _power,
    "probability": _probability,
    "random": _random,
}
