"""Generated attention, forward and backward, with any score function and any mask.

The backward pass is two kernels, one over queries and one over keys, which both compute the scores
again. That needs no atomics and no float32 copy of a gradient, so it is deterministic and lean.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.graph import Lookup, Node, Scatter, Shape, dense_strides, positions
from spotweld.ir.index import ONE, ZERO, Expr, as_expr, dot, product
from spotweld.ir.structured import Placed
from spotweld.ir.terms import Term, where
from spotweld.ir.tiled import BelowTop, OverKeys, Part, Scores, Tiled, Unmasked, Weighted
from spotweld.ir.tiles import Block
from spotweld.ops import operands
from spotweld.options import Options

LOG2_E = math.log2(math.e)
BLOCK = 128  # queries and keys, where nothing else says how large a block is
SMALLEST_BLOCK = 64
_WIDEST_BYTES = 512  # of a head
_ENOUGH_TILES = 256  # for blocks of unequal work to even out over a GPU
_REPLICATED_BELOW, _REPLICATED_TO = 1 << 12, 1 << 18  # elements of a table that gets a gradient


@dataclass(frozen=True)
class TableGradient:
    """Each score's `values` add into a tensor of this shape, at an index that is as a Scatter's."""

    shape: Shape
    index: Shape
    lookups: list[tuple[Lookup, Node]]
    values: Node


Visits = Sequence[tuple[Node, Node, Node]]  # see Tiled
# From the scaled scores and the gradient of the function's result: their gradient, and the tables'.
Derivative = Callable[[Node, Node], tuple[Node, list[TableGradient]]]


def obstacle(dtype: DType, widths: Sequence[int | None], device: str) -> str | None:
    """Why attention of this type, with these head sizes, cannot be generated."""
    if dtype not in (*HALVES, DType.F32):
        return f"its type is {dtype.torch_name}"
    if None in widths:
        return "its head size is symbolic"
    widest = _WIDEST_BYTES // (2 if device == "cpu" else dtype.size)
    if (width := max(filter(None, widths), default=0)) > widest:
        return f"its head size is {width}, and the largest for {dtype.torch_name} is {widest}"
    return None


def is_wanted(options: Options, gains: bool) -> bool:
    return gains if options.fusion.attention == "auto" else bool(options.fusion.attention)


def beats_library(
    sizes: Sequence[int], is_causal: bool, is_trained: bool, drops: bool, multiprocessors: int
) -> bool:
    """For plain attention in halves, against cuDNN on Hopper. docs/attention.md has the figures.

    `sizes` are the batch, the heads, the queries, the keys and the head size. Our backward pass has
    seven GEMMs to cuDNN's five, so it wins only while the passes around those still count.
    """
    batch, heads, queries, keys, width = sizes
    is_short = keys <= (512 if drops else 2048 if is_causal else 768) and width <= 128
    is_full = batch * heads * -(-queries // BLOCK) >= multiprocessors
    return is_full and width % 8 == 0 and (is_short or not is_trained)


@dataclass(frozen=True)
class Flash:
    """`softmax(function(scale * query @ key.T)) @ value`, over the keys that `mask` allows."""

    builder: GraphBuilder
    query: Placed
    key: Placed
    value: Placed
    scale: float
    function: Callable[[Node], Node] | None = None
    mask: Node | None = None  # broadcasts to the scores
    block: tuple[int, int] = (BLOCK, BLOCK)
    is_isolated: bool = False  # not even a NaN passes the mask
    dropout: tuple[float, Node] | None = None  # the probability and the seed
    splits: Expr = ONE  # of the keys. Each counts as a head, and has its own list of blocks.

    @property
    def shape(self) -> Shape:
        batch, heads, queries, _ = self.query.shape
        return batch, heads * self.splits, queries, self.key.shape[2]

    @property
    def rate(self) -> float:
        """The factor of the exponent. A plain scale is left to it, which saves a multiplication."""
        return self.scale if self.function is None and 0 < self.scale < math.inf else 1.0

    def forward(self, empty_rows: float) -> tuple[Term, Term, Term]:
        """The result, each row's greatest score over `rate`, and the sum of the terms below it.

        These are for `results`. A row whose scores are all minus infinity gives `empty_rows`.
        """
        scores = where(self._unmasked(), self._modified(), -math.inf)
        terms = self._term(BelowTop, scores.node, inputs=(scores.node,), scale=self.rate)
        top, total = self._over_keys("max", scores), self._over_keys("sum", terms)
        sums = self._weighted(self._dropped(terms), self.value, self.shape[:3])
        factor = where(total.apply("eq", 0), empty_rows, 1 / total)
        return sums * self._spread(factor.node, sums.node.shape), top, total

    def backward(
        self,
        upstream: Placed,
        delta: Node,
        top: Node | None,
        log2_total: Node,
        derivative: Derivative | None,
        visits: tuple[Visits, Visits],
        layouts: Sequence[Shape],
    ) -> list[Node]:
        """The gradients of the queries, the keys and the values, and then those of the tables.

        `delta` is the sum of `upstream` times the result, less the log-sum-exp's gradient. Without
        `top`, the logarithm is of the whole sum of exponentials.
        """
        builder, unmasked, scores = self.builder, self._unmasked(), self._modified()
        if top:
            # The difference comes first, since scores may be so large that it is all that is exact.
            scores -= self._spread(self._unless_empty(top, 0))
        exponent = scores * (self.rate * LOG2_E)
        exponent -= self._spread(self._unless_empty(log2_total, math.inf))
        weights = where(unmasked, exponent.apply("exp2"), 0.0)
        gradient = weights * (
            self._dropped(self._scores(upstream, self.value)) - self._spread(delta)
        )
        tables: list[TableGradient] = []
        if derivative:
            scaled = self._scores(self.query, self.key) * self.scale
            through, tables = derivative(scaled.node, gradient.node)
            gradient = self._spread(through)
        gradient = where(unmasked, gradient, 0.0)
        heads = self.key.shape[1] * self._group_parts()
        lines = (self.shape[0], heads, self.shape[3])
        keys = self._weighted(gradient, self.query, lines) * self.scale
        values = self._weighted(self._dropped(weights), upstream, lines)
        # Those come first, so that their partial sums are gone before this is allocated.
        dk, dv = self._over_queries([keys, values], layouts[1:], visits[1])
        sums = [self._table(table, unmasked) for table in tables]
        queries = self._weighted(gradient, self.key, self.shape[:3]) * self.scale
        dq, *sums = self.results(
            [queries.to(self.query.dtype).node, *sums],
            [layouts[0], *(dense_strides(x.shape) for x in sums)],
            visits[0],
        )
        sums = [
            builder.reshape(builder.reduce("sum", x, [0]), table.shape)
            for x, table in zip(sums, tables, strict=True)
        ]
        return [dq, dk, dv, *sums]

    def results(
        self,
        values: Sequence[Node],
        layouts: Sequence[Shape],
        visits: Visits,
        key_heads: Expr | None = None,
    ) -> list[Node]:
        """Makes one kernel of them. Without `visits`, it visits every block."""
        lists = visits or [self.every_block(int(key_heads is None))]
        tiled = self.builder.derive(
            Tiled, self.query, inputs=(*values, *(x for own in lists for x in own)), strides=(),
            shape=self.shape, layouts=tuple(layouts), block=self.block, key_heads=key_heads,
            is_isolated=self.is_isolated,
        )  # fmt: skip
        return [
            self.builder.derive(Part, x, inputs=(tiled,), position=at)
            for at, x in enumerate(values)
        ]

    def _group_parts(self) -> int:
        """Into how many parts to cut the heads that share their keys, if there is too little work.

        A part has at least two, so that the partial sums are no larger than the queries' gradient.
        """
        (batch, heads, _, keys), shared = self.shape, self.key.shape[1]
        group, tiles = (heads // shared).constant or 1, (batch * shared * keys).hint // BLOCK
        counts = [n for n in range(1, max(group // 2, 1) + 1) if group % n == 0]
        is_gpu = self.key.device != "cpu"
        return next((n for n in counts if n * tiles >= _ENOUGH_TILES or not is_gpu), counts[-1])

    def _over_queries(
        self, sums: list[Term], layouts: Sequence[Shape], visits: Visits
    ) -> list[Node]:
        builder, dtype, (batch, shared) = self.builder, self.key.dtype, self.key.shape[:2]
        rounded = [x.to(dtype).node for x in sums]
        every, heads = rounded[0].shape[:2]
        if (every, heads) == (batch, shared):
            return self.results(rounded, layouts, visits, heads)
        found = []
        for part in self.results(rounded, [dense_strides(x.shape) for x in rounded], visits, heads):
            split = builder.reshape(part, (every, shared, heads // shared, *part.shape[2:]))
            total = builder.reduce(
                "sum", builder.cast(split, DType.F32), [2, 0][: 1 + (every != batch)]
            )
            found.append(
                builder.reshape(builder.cast(total, dtype), (batch, shared, *part.shape[2:]))
            )
        return found

    def every_block(self, along: int) -> tuple[Node, Node, Node]:
        """The list of all blocks of queries if `along` is zero, and otherwise of keys."""
        builder, device = self.builder, self.query.device
        count = (self.shape[2 + along] + self.block[along] - 1) // self.block[along]
        shape, one = (ONE, ONE, ONE, count), (ONE,) * 4
        kind = builder.constant(Block.PARTIAL if self.mask else Block.FULL, DType.I32, device, one)
        return (
            builder.iota(count, device, one),
            builder.iota(positions(shape)[3], device, shape),
            kind,
        )

    def _term(self, kind: type[Node], like: Node, **fields: object) -> Term:
        return Term(self.builder, self.builder.derive(kind, like, **fields))

    def _spread(self, x: Node, shape: Shape | None = None) -> Term:
        return Term(self.builder, self.builder.broadcast(x, shape or self.shape))

    def _unless_empty(self, x: Node, instead: float) -> Node:
        row = Term(self.builder, x)
        return where(row.apply("eq", -math.inf), instead, row).node

    def _scores(self, a: Placed, b: Placed) -> Term:
        return self._term(Scores, a, inputs=(a, b), shape=self.shape, dtype=DType.F32)

    def _modified(self) -> Term:
        scores = self._scores(self.query, self.key) * (self.scale / self.rate)
        return self._spread(self.function(scores.node)).to(DType.F32) if self.function else scores

    def _unmasked(self) -> Term:
        inputs = (self._spread(self.mask).node,) if self.mask else ()
        return self._term(Unmasked, self.query, inputs=inputs, shape=self.shape, dtype=DType.BOOL)

    def _over_keys(self, op: str, x: Term) -> Term:
        return self._term(OverKeys, x.node, inputs=(x.node,), op=op, shape=(*self.shape[:3], ONE))

    def _weighted(self, weights: Term, matrix: Placed, lines: Shape) -> Term:
        shape = (*lines, matrix.shape[3])
        return self._term(Weighted, weights.node, inputs=(weights.node, matrix), shape=shape)

    def _dropped(self, x: Term) -> Term:
        """Philox gives each query and each key a number, and a hash of the two decides.

        So a score costs a few instructions, whichever way round a kernel holds it.
        """
        if not self.dropout:
            return x
        builder, (probability, seed), shape = self.builder, self.dropout, self.shape
        drawn, start = [], ZERO
        for own in ((*shape[:3], ONE), (*shape[:2], ONE, shape[3])):
            place = builder.iota(start + dot(positions(own), dense_strides(own)), seed.device, own)
            bits = builder.map("random", builder.broadcast(seed, own), place, dtype=DType.I32)
            drawn.append(self._spread(bits))
            start += product(own)
        mixed = drawn[0] + drawn[1]
        for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
            mixed = mixed.apply("bit_xor", mixed.apply("shift_right", shift)) * multiplier
        is_kept = mixed >= min(round(probability * 2**32), 2**32 - 1) - 2**31
        return x * where(is_kept, x.like(1 / (1 - probability)), 0.0)

    def _table(self, table: TableGradient, unmasked: Term) -> Node:
        """A small table gets a replica for each of many queries, so that atomics seldom collide."""
        builder, size = self.builder, max(product(table.shape).hint, 1)
        values = where(unmasked, self._spread(table.values).to(DType.F32), 0.0)
        along_keys, looked_up = positions(self.shape)[3].axes, [x for _, x in table.lookups]
        spanned = (x.inputs[0] if operands.is_view(x) else x for x in looked_up)
        if all(along_keys.isdisjoint(x.axes) for x in table.index) and all(
            x.shape[3:] == (ONE,) for x in spanned
        ):
            values = self._over_keys("sum", values)
            looked_up = [builder.slice(x, 3, ZERO, ONE) for x in looked_up]
        shape = values.node.shape
        replicas = as_expr(min(_REPLICATED_TO // size, 256) if size < _REPLICATED_BELOW else 1)
        zeros = builder.constant(0, DType.F32, values.node.device, (replicas, *table.shape))
        return builder.derive(
            Scatter, zeros, inputs=(zeros, values.node, *looked_up), combine="sum",
            index=(positions(shape)[2] % replicas, *table.index),
            lookups=tuple(lookup for lookup, _ in table.lookups),
        )  # fmt: skip


def delta_of(builder: GraphBuilder, result: Node, upstream: Node, of_lse: Node | None) -> Node:
    """What the softmax's gradient subtracts from each score's. `of_lse` has three dimensions."""
    terms = Term(builder, result).to(DType.F32) * Term(builder, upstream).to(DType.F32)
    total = Term(builder, builder.reduce("sum", terms.node, [3]))
    return (total - Term(builder, as_column(builder, of_lse)) if of_lse else total).node


def as_column(builder: GraphBuilder, x: Node) -> Node:
    return builder.reshape(builder.cast(x, DType.F32), (*x.shape, ONE))
