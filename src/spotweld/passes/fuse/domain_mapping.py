"""Puts two sets of stages on one loop domain, by matching how they walk the memory they share."""

from collections.abc import Sequence

from spotweld.ir.graph import Scan
from spotweld.ir.index import Axis, Expr, exact_quotient, nonnegative
from spotweld.ir.plan import Buffer
from spotweld.passes.fuse.stage import Role, Stage, bytes_touched, flattened


def align(first: Sequence[Stage], second: Sequence[Stage]) -> list[Stage] | None:
    """All of the stages, with axes renamed and split so that one domain contains the other."""
    first, second = _in_step(first, second), _in_step(second, first)
    matcher = _Matcher(_domain(first), _domain(second))
    for ours, theirs in _shared_accesses(first, second):
        if matcher.left and matcher.right:
            matcher.match_strides(ours, theirs)
    while matcher.left and matcher.right:
        if not matcher.unify(matcher.left[-1], matcher.right[-1]):
            return None
    pieces = matcher.resolved()
    return sorted((stage.split(pieces) for stage in (*first, *second)), key=lambda s: s.order)


def _in_step(stages: Sequence[Stage], others: Sequence[Stage]) -> Sequence[Stage]:
    """Pointwise stages run backwards where they read a scan's result so, as its gradient does."""
    if any(stage.reduced or stage.role is Role.SCATTER for stage in stages):
        return stages
    scanned = {x.target.buffer for x in others if isinstance(x.node, Scan)}
    offsets = (at for stage in stages for buffer, at in stage.reads if buffer in scanned)
    # Along memory, the stores would then go lane by lane.
    axes = {x for at in offsets for x, step in at.strides().items() if step.hint < -1}
    values = {axis: axis.extent - 1 - axis.expr for axis in axes.intersection(_domain(stages))}
    return [stage.substituted(values) for stage in stages] if values else stages


def _domain(stages: Sequence[Stage]) -> tuple[Axis, ...]:
    return max((stage.axes for stage in stages), key=len)


def _shared_accesses(first: Sequence[Stage], second: Sequence[Stage]) -> list[tuple[Expr, Expr]]:
    """Pairs of offsets into one buffer. Written ones come first, since they must agree."""

    def accesses(stages: Sequence[Stage]) -> dict[Buffer, Expr]:
        found = {buffer: offset for stage in stages for buffer, offset in stage.reads}
        return found | {stage.target.buffer: stage.offset for stage in stages}

    ours, theirs = accesses(first), accesses(second)
    written = {stage.target.buffer for stage in (*first, *second)}
    shared = [buffer for buffer in ours if buffer in theirs]
    shared.sort(key=lambda buffer: (buffer not in written, -bytes_touched(buffer, ours[buffer])))
    return [(ours[buffer], theirs[buffer]) for buffer in shared]


class _Matcher:
    def __init__(self, left: Sequence[Axis], right: Sequence[Axis]) -> None:
        self.left, self.right = list(left), list(right)  # not matched yet
        self.pieces: dict[Axis, list[Axis]] = {}

    def resolved(self) -> dict[Axis, list[Axis]]:
        def digits(axis: Axis) -> list[Axis]:
            if axis not in self.pieces:
                return [axis]
            return [digit for piece in self.pieces[axis] for digit in digits(piece)]

        return {axis: digits(axis) for axis in self.pieces}

    def match_strides(self, ours: Expr, theirs: Expr) -> None:
        progress = True
        while progress and self.left and self.right:
            values = {axis: flattened(digits) for axis, digits in self.resolved().items()}
            left, right = ours.substitute(values).strides(), theirs.substitute(values).strides()
            pairs = [
                (a, b)
                for a in self.left
                for b in self.right
                if a in left and left[a] == right.get(b)
            ]
            progress = any(self.unify(a, b) for a, b in pairs)

    def unify(self, a: Axis, b: Axis) -> bool:
        """Make the smaller axis the low digit of the larger."""
        if a.extent == b.extent:
            self.pieces[b] = [a]
            self.left.remove(a)
            self.right.remove(b)
            return True
        sides = ((a, self.left, b, self.right), (b, self.right, a, self.left))
        for large, large_side, small, small_side in sides:
            rest = exact_quotient(large.extent, small.extent)
            if rest is not None and nonnegative(rest):
                high = large_side[large_side.index(large)] = Axis(rest)
                self.pieces[large] = [high, small]
                small_side.remove(small)
                return True
        return False
