"""Index algebra: integer polynomials over sizes and loop axes, with floordiv, mod, min and max.

Expressions are kept in a normal form, so equal polynomials compare equal. Divisors are taken to be
positive: one is zero only where nothing is indexed.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

_serials = itertools.count()
_NOTHING: frozenset[Any] = frozenset()


class Atom:
    """A factor of a term. Atoms compare by identity."""

    def __init__(self, axes: frozenset[Axis], symbols: frozenset[Symbol]) -> None:
        self.serial = next(_serials)
        self.axes = axes
        self.symbols = symbols
        self.expr = Expr({(self,): 1})


class Symbol(Atom):
    """An integer known at launch. `hint` is a likely value: it steers cost, never legality."""

    def __init__(self, name: str, low: int | None = 0, hint: int = 1024) -> None:
        super().__init__(_NOTHING, frozenset([self]))
        self.name, self.low, self.hint = name, low, hint

    def __repr__(self) -> str:
        return self.name


class Axis(Atom):
    """A variable in [0, extent)."""

    def __init__(self, extent: Expr, name: str | None = None) -> None:
        super().__init__(frozenset([self]), _NOTHING)
        self.extent = extent
        self.name = name or f"i{self.serial}"

    def __repr__(self) -> str:
        return self.name


class DataAxis(Axis):
    """A position read from a tensor and checked against its extent."""


class Apply(Atom):
    """A floordiv, mod, min or max that does not simplify."""

    def __init__(self, op: str, left: Expr, right: Expr) -> None:
        super().__init__(left.axes | right.axes, left.symbols | right.symbols)
        self.op, self.left, self.right = op, left, right

    def __repr__(self) -> str:
        return f"{self.op}({self.left}, {self.right})"


Monomial = tuple[Atom, ...]


def _product(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=lambda atom: atom.serial)) if a and b else a or b


class Expr:
    """An immutable sum of terms."""

    __slots__ = ("_axes", "_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._axes: frozenset[Axis] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            known = self.constant
            self._hash = hash(frozenset(self.terms.items()) if known is None else known)
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    def __add__(self, other: Expr | int) -> Expr:
        terms = dict(self.terms)
        for monomial, factor in as_expr(other).terms.items():
            _accumulate(terms, monomial, factor)
        return Expr(terms)

    def __mul__(self, other: Expr | int) -> Expr:
        terms: dict[Monomial, int] = {}
        for b, y in as_expr(other).terms.items():
            for a, x in self.terms.items():
                _accumulate(terms, _product(a, b), x * y)
        return Expr(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return Expr({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Expr | int) -> Expr:
        return self + -other

    def __rsub__(self, other: int) -> Expr:
        return -self + other

    def __floordiv__(self, other: Expr | int) -> Expr:
        return _floordiv(self, as_expr(other))

    def __mod__(self, other: Expr | int) -> Expr:
        return _mod(self, as_expr(other))

    def __repr__(self) -> str:
        def term(monomial: Monomial, factor: int) -> str:
            return "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))

        return " + ".join(term(*t) for t in self.terms.items()).replace("+ -", "- ") or "0"

    @property
    def constant(self) -> int | None:
        if not self.terms:
            return 0
        return self.terms.get(()) if len(self.terms) == 1 else None

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is no more than that."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def axes(self) -> frozenset[Axis]:
        if self._axes is None:
            self._axes = _NOTHING.union(*(atom.axes for atom in self.atoms()))
        return self._axes

    @property
    def symbols(self) -> frozenset[Symbol]:
        return _NOTHING.union(*(atom.symbols for atom in self.atoms()))

    @property
    def hint(self) -> int:
        known = self.constant
        return self.evaluate({s: s.hint for s in self.symbols}) if known is None else known

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial in self.terms for atom in monomial)

    def applications(self) -> Iterator[Apply]:
        """Every floordiv, mod, min and max, at any depth."""
        for atom in self.atoms():
            if isinstance(atom, Apply):
                yield atom
                yield from atom.left.applications()
                yield from atom.right.applications()

    def evaluate(self, values: Mapping[Any, Any]) -> Any:
        """The value, given integers (or integer arrays) for the symbols and axes."""
        total = 0
        for monomial, factor in self.terms.items():
            for atom in monomial:
                if isinstance(atom, Apply):
                    left, right = atom.left.evaluate(values), atom.right.evaluate(values)
                    factor = factor * _EVALUATE[atom.op](left, right)
                else:
                    factor = factor * values[atom]
            total = total + factor
        return total

    def substitute(self, values: Mapping[Axis, Expr]) -> Expr:
        """Replace axes, all at once, and simplify."""
        if self.axes.isdisjoint(values):
            return self
        if isinstance(self.atom, Axis):
            return values[self.atom]
        total = ZERO
        for moving, term in self.by_axes().items():
            for atom in moving:
                if isinstance(atom, Apply):
                    left, right = atom.left.substitute(values), atom.right.substitute(values)
                    term = term * _BUILD[atom.op](left, right)
                elif isinstance(atom, Axis):
                    term = term * values.get(atom, atom.expr)
            total = total + term
        return recombine(total)

    def by_axes(self) -> dict[Monomial, Expr]:
        """The coefficient, in sizes alone, of each product of atoms that move with an axis."""
        groups: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, factor in self.terms.items():
            moving = tuple(atom for atom in monomial if atom.axes)
            groups.setdefault(moving, {})[tuple(a for a in monomial if not a.axes)] = factor
        return {moving: Expr(terms) for moving, terms in groups.items()}

    def strides(self) -> dict[Axis, Expr]:
        """The coefficients of the axes that appear as plain terms, and nowhere else."""
        plain: dict[Axis, Expr] = {}
        tangled: set[Axis] = set()
        for moving, coefficient in self.by_axes().items():
            if len(moving) == 1 and isinstance(moving[0], Axis):
                plain[moving[0]] = coefficient
            else:
                tangled.update(*(atom.axes for atom in moving))
        return {axis: stride for axis, stride in plain.items() if axis not in tangled}

    def split_on(self, atom: Atom) -> tuple[Expr, Expr]:
        """`(factor, rest)` such that this is `factor * atom + rest`."""
        factor: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, value in self.terms.items():
            if atom in monomial:
                at = monomial.index(atom)
                factor[monomial[:at] + monomial[at + 1 :]] = value
            else:
                rest[monomial] = value
        return Expr(factor), Expr(rest)


def _accumulate(terms: dict[Monomial, int], monomial: Monomial, factor: int) -> None:
    if total := terms.get(monomial, 0) + factor:
        terms[monomial] = total
    else:
        terms.pop(monomial, None)


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Expr({(): int(value)} if value else {})


ZERO, ONE = as_expr(0), as_expr(1)


def product(factors: Iterable[Expr]) -> Expr:
    return math.prod(factors, start=ONE)


def dot(index: Iterable[Expr], strides: Iterable[Expr]) -> Expr:
    return recombine(sum((i * s for i, s in zip(index, strides, strict=True)), start=ZERO))


def exact_quotient(value: Expr, divisor: Expr) -> Expr | None:
    """`value / divisor`, if that is a polynomial with integer coefficients."""

    def rank(monomial: Monomial) -> tuple[int, list[int]]:
        return len(monomial), [atom.serial for atom in reversed(monomial)]

    if not divisor.terms:
        return None
    lead = max(divisor.terms, key=rank)
    quotient = ZERO
    while value.terms:
        top = max(value.terms, key=rank)
        rest = list(top)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        factor, remainder = divmod(value.terms[top], divisor.terms[lead])
        if remainder:
            return None
        step = Expr({tuple(rest): factor})
        quotient, value = quotient + step, value - step * divisor
    return quotient


@lru_cache(maxsize=1 << 14)
def nonnegative(value: Expr) -> bool:
    """Whether `value >= 0` can be proven."""
    if (known := value.constant) is not None:
        return known >= 0
    # Axes go first, since their bounds bring in sizes that may cancel.
    atom = max(value.atoms(), key=lambda a: (bool(a.axes), not isinstance(a, Symbol), a.serial))
    factor, rest = value.split_on(atom)
    if nonnegative(factor):
        if atom in factor.atoms() and not nonnegative(atom.expr):
            return False
        bounds = _lower_bounds(atom)
    elif nonnegative(-factor) and atom not in factor.atoms():
        bounds = _upper_bounds(atom)
    else:
        return False
    return any(nonnegative(factor * bound + rest * scale) for bound, scale in bounds)


def _lower_bounds(atom: Atom) -> Iterator[tuple[Expr, int]]:
    """Pairs `(bound, scale)` with `scale * atom >= bound`."""
    if isinstance(atom, Symbol):
        if atom.low is not None:
            yield as_expr(atom.low), 1
    elif not isinstance(atom, Apply) or atom.op == "mod":
        yield ZERO, 1
    elif atom.op == "max":
        yield from ((atom.left, 1), (atom.right, 1))
    elif atom.op == "min":
        for low in (ONE, ZERO):
            if nonnegative(atom.left - low) and nonnegative(atom.right - low):
                yield low, 1
    else:
        if nonnegative(atom.left):
            yield ZERO, 1
        if divisor := atom.right.constant:
            yield atom.left - (divisor - 1), divisor


def _upper_bounds(atom: Atom) -> Iterator[tuple[Expr, int]]:
    """Pairs `(bound, scale)` with `scale * atom <= bound`."""
    if isinstance(atom, Axis):
        yield atom.extent - 1, 1
    elif isinstance(atom, Apply):
        if atom.op == "mod":
            yield atom.right - 1, 1
        elif atom.op == "min":
            yield from ((atom.left, 1), (atom.right, 1))
        elif atom.op == "floordiv":
            if isinstance(axis := atom.left.atom, Axis):
                yield (axis.extent - 1) // atom.right, 1
            if divisor := atom.right.constant:
                yield atom.left, divisor


def within(value: Expr, extent: Expr) -> bool:
    """Whether `0 <= value < extent` can be proven."""
    return nonnegative(value) and nonnegative(extent - 1 - value)


_applications: weakref.WeakValueDictionary[tuple[str, Expr, Expr], Apply]
_applications = weakref.WeakValueDictionary()
_interning = threading.Lock()


def applied(op: str, left: Expr, right: Expr) -> Apply:
    """The one atom for this, as it stands."""
    with _interning:
        return _applications.setdefault((op, left, right), Apply(op, left, right))


def _apply(op: str, left: Expr, right: Expr) -> Expr:
    return applied(op, left, right).expr


def _take_multiples(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`(quotient, rest)` with `value == quotient * divisor + rest`."""
    if len(divisor.terms) == 1:
        pieces = [Expr({monomial: factor}) for monomial, factor in value.terms.items()]
    else:
        pieces = [Expr({moving: 1}) * size for moving, size in value.by_axes().items()]
    quotient = sum((exact_quotient(piece, divisor) or ZERO for piece in pieces), start=ZERO)
    rest = value - quotient * divisor
    if step := divisor.constant:
        whole = rest.terms.get((), 0) // step
        quotient, rest = quotient + whole, rest - whole * step
    return quotient, rest


def _common_factor(value: Expr, divisor: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """`(f, high, low, d)` with `value == f*high + low`, `divisor == f*d` and `0 <= low < f`."""
    candidates = [size for moving, size in value.by_axes().items() if moving]
    factors = [factor for monomial, factor in value.terms.items() if monomial]
    candidates.append(as_expr(math.gcd(*factors, *divisor.terms.values())))
    for factor in candidates:
        reduced = exact_quotient(divisor, factor)
        if reduced is not None and factor != 1 and nonnegative(factor):
            high, low = _take_multiples(value, factor)
            if within(low, factor):
                return factor, high, low, reduced
    return None


@lru_cache(maxsize=1 << 14)
def _floordiv(value: Expr, divisor: Expr) -> Expr:
    if divisor == 0:
        return ZERO
    quotient, rest = _take_multiples(value, divisor)
    if rest == 0 or within(rest, divisor):
        return quotient
    if common := _common_factor(rest, divisor):
        return quotient + common[1] // common[3]
    inner = rest.atom
    if isinstance(inner, Apply) and inner.op == "floordiv":
        return quotient + inner.left // (inner.right * divisor)
    return quotient + _apply("floordiv", rest, divisor)


@lru_cache(maxsize=1 << 14)
def _mod(value: Expr, divisor: Expr) -> Expr:
    if divisor == 0:
        return ZERO
    _, rest = _take_multiples(value, divisor)
    if rest == 0 or within(rest, divisor):
        return rest
    if common := _common_factor(rest, divisor):
        factor, high, low, reduced = common
        return factor * (high % reduced) + low
    inner = (rest - rest.by_axes().get((), ZERO)).atom or rest.atom
    if isinstance(inner, Apply) and inner.op == "mod" and exact_quotient(inner.right, divisor):
        return (rest - inner.expr + inner.left) % divisor
    return _apply("mod", rest, divisor)


def repetition(index: Iterable[Expr]) -> int:
    """How often the most used axis is written out. These multiply when indices are composed."""
    counts: Counter[Atom] = Counter()
    pending = [(entry, 1) for entry in index]
    while pending:
        expr, times = pending.pop()
        for atom in (atom for moving in expr.by_axes() for atom in moving):
            if isinstance(atom, Apply):
                # A remainder is computed from a quotient, so its operands appear twice.
                pending += [(side, times << (atom.op == "mod")) for side in (atom.left, atom.right)]
            else:
                counts[atom] += times
    return max(counts.values(), default=1)


def minimum(a: Expr, b: Expr) -> Expr:
    return a if nonnegative(b - a) else b if nonnegative(a - b) else _apply("min", a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    return b if nonnegative(b - a) else a if nonnegative(a - b) else _apply("max", a, b)


def recombine(value: Expr) -> Expr:
    """Undo digit splitting: `d * (a // d) + a % d` is `a`."""
    for atom in value.atoms():
        if isinstance(atom, Apply) and atom.op == "mod":
            factor, rest = value.split_on(atom)
            joined = rest + factor * (atom.left - atom.right * (atom.left // atom.right))
            if len(set(joined.applications())) < len(set(value.applications())) - 1 or (
                set(joined.applications()) < set(value.applications())
            ):
                return recombine(joined)
    return value


_BUILD: dict[str, Callable[[Expr, Expr], Expr]] = {
    "floordiv": _floordiv,
    "mod": _mod,
    "min": minimum,
    "max": maximum,
}
# Written without branches, so that they serve arrays too. A zero divisor counts as one.
_EVALUATE = {
    "floordiv": lambda a, b: a // (b + (b == 0)),
    "mod": lambda a, b: a % (b + (b == 0)),
    "min": lambda a, b: b + (a - b) * (a < b),
    "max": lambda a, b: b + (a - b) * (a > b),
}
