"""Finds where an index that wraps, divides or is clamped still moves evenly along a vector."""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.ir.index import ONE, ZERO, Apply, Atom, Axis, Expr

_SHORTEST_RUN = 6  # that is worth a masked load of its own


@dataclass(frozen=True)
class AffineRange:
    """Between two points at which each of `steady` is the same, an index moves by `step`."""

    step: Expr
    steady: tuple[Expr, ...] = ()
    # If the index only wraps around: for each of `steady`, how many more points it stays the same.
    lengths: tuple[Expr, ...] | None = ()


def affine_range(index: Expr, axis: Axis, lanes: int) -> AffineRange | None:
    """None if ranges of this many lanes are rare, or cannot be told from their ends."""
    step, parts = ZERO, list[AffineRange]()
    for atoms, size in index.by_axes().items():
        if any(axis in atom.axes for atom in atoms):
            if len(atoms) > 1 or not (part := _of_atom(atoms[0], axis, lanes)):
                return None
            step += size * part.step
            parts.append(part)
    steady = dict.fromkeys(x for part in parts for x in part.steady)
    lengths = dict.fromkeys(x for part in parts for x in part.lengths or ())
    only_wraps = all(part.lengths is not None for part in parts)
    return AffineRange(step, tuple(steady), tuple(lengths) if only_wraps else None)


def _of_atom(atom: Atom, axis: Axis, lanes: int) -> AffineRange | None:
    """What is added to `steady` only rises or only falls, so its ends speak for all between."""
    if not isinstance(atom, Apply):
        return AffineRange(ONE)
    left, right = (affine_range(side, axis, lanes) for side in (atom.left, atom.right))
    if not (left and right):
        return None
    inner = left.steady + right.steady
    if atom.op in ("min", "max"):
        # Of a clamp the side that moves mostly wins, and of a reflection the one that moves on.
        sides = (left.step, atom.left), (right.step, atom.right)
        step, winner = max(sides, key=lambda side: (side[0] != 0, side[0].hint))
        return AffineRange(step, (*inner, atom.expr - winner), None)
    lengths, shortest = None, lanes * abs(left.step.hint)
    if atom.op == "mod" and left.step == 1 and left.lengths is not None:
        lengths, shortest = (*left.lengths, atom.right - atom.expr), min(lanes, _SHORTEST_RUN)
    if atom.right.axes or atom.right.hint < shortest:
        return None
    step = left.step if atom.op == "mod" else ZERO
    return AffineRange(step, (*inner, atom.left // atom.right), lengths)
