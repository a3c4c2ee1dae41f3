"""Which GEMMs a GPU's skinny kernel takes, and the form that their quantised weights get."""

from __future__ import annotations

from functools import cache

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Concat, Input, Map, Node, Reindex, Shape, at, positions, reachable
from spotweld.ir.index import ZERO, Axis, Expr, as_expr, dot
from spotweld.ir.structured import Dot, Placed
from spotweld.ir.terms import Term, where
from spotweld.ops import operands
from spotweld.ops.context import Context

MOST_ROWS = 64
_MOST_PLAIN_ROWS = 32  # with more, and weights that it can read, cuBLAS is as quick
_LEAST_DEPTH = 256
_LEAST_ROUND, _ROUND_BYTES = 32, 64  # the elements and bytes of a line that a warp takes at once
_BLOCK = 128  # elements, of which the depth of any stage is a multiple
_MOST_STEPS, _MOST_PARTS = 64, 8  # of a dequantisation, and of a concat in it


def _sides(gemm: Dot) -> tuple[Expr, Expr, Placed]:
    """The few rows, the lines of weights, and the weights. A symbolic size may grow."""
    (m, n, _), (a, b, *_) = gemm.sizes, gemm.inputs
    is_smaller = (n.constant is None, n.hint) < (m.constant is None, m.hint)
    return (n, m, a) if is_smaller and n.hint <= MOST_ROWS else (m, n, b)


def _most_rows(gemm: Dot) -> int:
    """Up to which the kernel is the quickest way. Zero if it cannot take the GEMM."""
    (_, lines, weights), k = _sides(gemm), gemm.sizes[2].constant or 0
    if gemm.dtype not in HALVES or k < _LEAST_DEPTH or k % _LEAST_ROUND:
        return 0
    value, depth_dim = weights.value, len(weights.shape) - 1 - (weights is gemm.inputs[1])
    if codes := codes_of(value):
        is_repeated = operands.is_view(value) and value.inputs[0].numel.hint < value.numel.hint
        packed = -(-value.numel.hint // codes.numel.hint)
        size = codes.dtype.size
        if is_repeated or packed > 2 * size or k * size % (_ROUND_BYTES * max(packed, 1)):
            return 0
        return MOST_ROWS if _unpacks(value, codes) and _runs_along(value, codes, depth_dim) else 0
    is_linear = len(gemm.shape) == 2 and weights.memory.strides[depth_dim] == 1
    # With few lines, too few blocks would share the work.
    return _MOST_PLAIN_ROWS if is_linear and lines.hint >= min(k / 4, 2048) else 0


def suits(gemm: Dot) -> bool:
    """Whether the kernel is the quickest way, at the traced number of rows."""
    return 0 < (rows := _sides(gemm)[0].hint) <= MOST_ROWS and rows <= _most_rows(gemm)


def assumes_few_rows(c: Context, gemm: Dot) -> bool:
    """For a symbolic number of rows. The door then needs another Plan for when it has grown."""
    limits, rows = c.setting.row_limits, _sides(gemm)[0]
    is_open = c.options.fusion.matmul is None and _is_on_gpu(gemm) and gemm.alpha
    is_known = rows.symbols and rows.symbols <= c.input_symbols
    if limits is None or not (is_open and is_known and suits(gemm)):
        return False
    # Leaving early would cost quantised weights far more than staying costs plain ones.
    limits[rows] = max(limits.get(rows, 0), _most_rows(gemm))
    return True


def _is_on_gpu(gemm: Dot) -> bool:
    return gemm.device != "cpu"


def with_decoded_weights(c: Context, gemm: Dot, left: Node, right: Node) -> tuple[Node, Node]:
    """The factors, of which quantised weights are never to be stored."""
    weights = _sides(gemm)[2]
    if not (codes_of(weights.value) and suits(gemm)):
        return left, right
    value = _decoded(c.builder, c[weights.value])
    return (left, value) if weights is gemm.inputs[1] else (value, right)


def _is_step(node: Node) -> bool:
    return isinstance(node, Map | Reindex | Concat)


def _steps(value: Node) -> list[Node]:
    """The value, and all that pointwise steps make it from, or nothing if that is too much."""
    found: list[Node] = []

    def sources(node: Node) -> tuple[Node, ...]:
        found.append(node)
        return node.inputs if _is_step(node) and len(found) <= _MOST_STEPS else ()

    reachable([value], sources)
    return found if len(found) <= _MOST_STEPS else []


def codes_of(value: Node) -> Input | None:
    """The argument that holds a quantised value: bytes, or several codes in each integer."""
    tensors = [x for x in _steps(value) if isinstance(x, Input) or (x.inputs and not _is_step(x))]
    largest = max(tensors, key=lambda x: x.likely_bytes, default=None)
    if not isinstance(largest, Input) or largest.dtype is DType.BOOL:
        return None
    is_packed = largest.dtype in (DType.I16, DType.I32)
    is_packed &= 0 < largest.likely_bytes <= value.numel.hint
    return largest if largest.numel.hint and (largest.dtype.size == 1 or is_packed) else None


def _is_large(node: Node, value: Node) -> bool:
    """Unlike scales and zero points."""
    return _MOST_PARTS * node.numel.hint >= value.numel.hint


def _unpacks(value: Node, codes: Input) -> bool:
    """Whether each concat only joins equal fields of the codes, in blocks that suit a stage."""
    for node in _steps(value):
        if isinstance(node, Concat) and _is_large(node, value):
            parts, length = node.inputs, node.inputs[0].shape[node.dim].hint
            if len(parts) > _MOST_PARTS or (length % _BLOCK and _BLOCK % length):
                return False
            if any(x.shape != parts[0].shape or codes not in _steps(x) for x in parts):
                return False
    return True


def _runs_along(value: Node, codes: Input, dim: int) -> bool:
    """Whether the start of a line of the value comes from neighbouring codes."""

    @cache
    def offsets(node: Node, index: Shape) -> frozenset[int]:
        if node is codes:
            return frozenset({dot(index, codes.strides or ()).hint})
        sources = node.inputs if isinstance(node, Map) else ()
        if isinstance(node, Concat):
            sources, length = node.inputs[:1], node.inputs[0].shape[node.dim]
            index = (*index[: node.dim], index[node.dim] % length, *index[node.dim + 1 :])
        elif isinstance(node, Reindex) and codes in _steps(node.inputs[0]):
            rows: dict[Axis, Expr] = {lookup.axis: ZERO for lookup in node.lookups}
            sources, index = node.inputs[:1], tuple(at(x, index, rows) for x in node.index)
        elif isinstance(node, Reindex):  # the codes may look up a table of values
            sources = node.inputs[1:]
        return frozenset().union(*(offsets(source, index) for source in sources))

    points = (tuple(as_expr(n * (d == dim)) for d in range(len(value.shape))) for n in range(32))
    found = frozenset().union(*(offsets(value, point) for point in points))
    return len(found) > 1 and max(found) - min(found) < 2 * len(found)


def _decoded(builder: GraphBuilder, value: Node) -> Node:
    """The same value, in the form that decodes in packed halves.

    Each step rounds, as it does in eager. A concat of equal parts, such as the nibbles of a byte,
    computes all at one position and selects among them, so that no load has a mask.
    """

    @cache
    def rebuilt(node: Node) -> Node:
        if not _is_step(node) or not _is_large(node, value):
            return node
        parts = tuple(map(rebuilt, node.inputs))
        if isinstance(node, Concat):
            return _selected(builder, node, parts)
        new = builder.rebuild(node, parts)
        rounds = isinstance(node, Map) and node.op != "cast" and node.dtype in HALVES
        return builder.map("cast", new) if rounds else new

    return rebuilt(value)


def _selected(builder: GraphBuilder, node: Concat, parts: tuple[Node, ...]) -> Node:
    index, length = list(positions(node.shape)), parts[0].shape[node.dim]
    number = Term(builder, builder.iota(index[node.dim] // length, node.device, node.shape))
    index[node.dim] %= length
    result, *others = (Term(builder, builder.reindex(x, node.shape, index)) for x in parts)
    for n, other in enumerate(others, 1):
        result = where(number.apply("eq", n), other, result)
    return result.node
