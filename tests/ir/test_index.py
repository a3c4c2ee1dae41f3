"""The index algebra against Python's integers."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from spotweld.ir.index import (
    ZERO,
    Axis,
    Expr,
    Symbol,
    as_expr,
    dot,
    exact_quotient,
    maximum,
    minimum,
    nonnegative,
    within,
)
from spotweld.targets.cpu.affine_ranges import affine_range

M, N, SHIFT = Symbol("m", low=0), Symbol("n", low=2), Symbol("shift", low=None)
OUTER, INNER, FLAT, FIXED = Axis(M.expr), Axis(N.expr), Axis(M.expr * N.expr), Axis(as_expr(12))
SYMBOLS, AXES = (M, N, SHIFT), (OUTER, INNER, FLAT, FIXED)
ON_EXPRS = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv,
    "%": operator.mod, "min": minimum, "max": maximum,
}  # fmt: skip
ON_INTEGERS = ON_EXPRS | {"min": min, "max": max}

# A tree is an integer, an atom, or (operator, tree, tree).
sizes = st.sampled_from(
    [1, 2, 3, 4, 6, 12, M, N, ("*", M, N), ("*", 2, N), ("+", M, 1), ("-", N, 1)]
)
positions = st.sampled_from(AXES) | st.tuples(st.just("*"), st.sampled_from(AXES), sizes)
trees = st.recursive(
    st.integers(-13, 13) | st.sampled_from(SYMBOLS) | positions,
    lambda parts: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), parts, parts)
        | st.tuples(st.sampled_from(["//", "%"]), parts, sizes)
    ),
    max_leaves=6,
)
many = settings(max_examples=400)


def build(tree):
    if isinstance(tree, tuple):
        return ON_EXPRS[tree[0]](build(tree[1]), build(tree[2]))
    return as_expr(tree) if isinstance(tree, int) else tree.expr


def compute(tree, point):
    if isinstance(tree, tuple):
        return ON_INTEGERS[tree[0]](compute(tree[1], point), compute(tree[2], point))
    return tree if isinstance(tree, int) else point[tree]


def atoms_of(tree):
    return atoms_of(tree[1]) | atoms_of(tree[2]) if isinstance(tree, tuple) else {tree}


def samples(*forest):
    """Points at the ends and in the middle of every range, with the trees' values there."""
    used = set().union(*map(atoms_of, forest))
    axes = [axis for axis in AXES if axis in used]
    for numbers in itertools.product(
        (0, 1, 2, 5), (2, 3, 8), (-7, 0, 4) if SHIFT in used else (0,)
    ):
        point = dict(zip(SYMBOLS, numbers, strict=True))
        extents = [axis.extent.evaluate(point) for axis in axes]
        for place in itertools.product(*({0, n // 2, n - 1} if n else () for n in extents)):
            point = point | dict(zip(axes, place, strict=True))
            try:
                yield point, [compute(tree, point) for tree in forest]
            except ZeroDivisionError:
                continue  # a divisor is zero only where nothing is indexed


@many
@given(trees)
def test_simplifying_keeps_the_value(tree):
    expr = build(tree)
    for point, (value,) in samples(tree):
        assert expr.evaluate(point) == value


@many
@given(trees, trees)
def test_what_is_proven_holds(left, right):
    difference = ("-", left, right)
    for tree in (left, difference, ("-", -1, difference)):
        if nonnegative(build(tree)):
            assert all(value >= 0 for _, (value,) in samples(tree))


@many
@given(trees, st.sampled_from(AXES), trees)
def test_substituting_a_position_in_range(tree, axis, anything):
    extent = {OUTER: M, INNER: N, FLAT: ("*", M, N), FIXED: 12}[axis]
    position = ("%", anything, extent)
    expr = build(tree).substitute({axis: build(position)})
    for point, (_, value) in samples(("*", 0, tree), position):
        try:
            expected = compute(tree, point | {axis: value})
        except ZeroDivisionError:
            continue
        assert expr.evaluate(point) == expected


@many
@given(trees, trees)
def test_exact_quotients(left, right):
    a, b = build(left), build(right)
    assert exact_quotient(a * b, b) == (None if b == 0 else a)
    quotient = exact_quotient(a, b)
    assert quotient is None or quotient * b == a


@many
@given(trees, sizes, sizes)
def test_digits_recombine_to_the_same_value(tree, low, middle):
    digits = [("//", tree, ("*", low, middle)), ("%", ("//", tree, low), middle), ("%", tree, low)]
    joined = dot(map(build, digits), map(build, [("*", low, middle), low, 1]))
    for point, (value, *_) in samples(tree, *digits):
        assert joined.evaluate(point) == value


def test_the_simplifications_that_fusion_relies_on():
    outer, inner, flat, n = OUTER.expr, INNER.expr, FLAT.expr, N.expr
    assert (outer * n + inner) // n == outer and (outer * n + inner) % n == inner
    assert dot([flat // n, flat % n], [n, as_expr(1)]) == flat
    assert FIXED.expr // 2 // 3 == FIXED.expr // 6 and FIXED.expr // 12 == ZERO
    assert ((FIXED.expr + 5) % 12 + 9) % 12 == (FIXED.expr + 2) % 12
    assert within(outer * n + inner, M.expr * n) and within(n - 1 - inner, n)
    assert not nonnegative(M.expr - 1) and not nonnegative(SHIFT.expr)
    assert minimum(n, as_expr(2)) == 2 and maximum(M.expr, ZERO) == M.expr


def test_equal_polynomials_are_one_key():
    square = (M.expr + N.expr) * (M.expr - N.expr)
    assert {square: 1, as_expr(3): 2} == {M.expr * M.expr - N.expr * N.expr: 1, 3: 2}
    assert square - square == Expr({}) == 0


@many
@given(trees, st.sampled_from([INNER, FLAT, FIXED]))
def test_an_index_moves_evenly_between_ends_that_agree(tree, axis):
    if not (affine := affine_range(build(tree), axis, lanes=1)):
        return
    for start, (first,) in samples(tree):
        if axis not in start:
            continue
        points = [start | {axis: at} for at in range(start[axis], axis.extent.evaluate(start))][:4]
        if all(x.evaluate(start) == x.evaluate(points[-1]) for x in affine.steady):
            step = affine.step.evaluate(start)
            assert [compute(tree, x) for x in points] == [
                first + step * n for n in range(len(points))
            ]
