"""Special functions that are formulas of the primitives."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from spotweld.frontend.lowering.context import Context, aten, lowers
from spotweld.ir.dtypes import DType
from spotweld.ir.graph import Node
from spotweld.ir.terms import Term, where

# Fits to erfinv(x) / x in t = ln((4 - ln(1 - x^2)) / 12), from the lowest power up. The first is
# within 3e-8. For float64 there are three pieces, each with the t at its start and at its centre.
_ERFINV = (
    2.661438618, 2.116286234, 0.3301637145, 0.04911207225, 0.1152734787, -0.1240127096,
    0.03911443596, 0.09099572184, -0.1162024748, -0.007721258425, 0.1042868059, -0.03669951037,
    -0.05483433797, 0.03182419761, 0.0167797394, -0.01219622831, -0.002311866603, 0.001895382829,
)  # fmt: skip
_ERFINV_PIECES = (
    (-1.1, -0.78, (
        1.2522821912684008, 1.3772202144942034, 0.7150658024699899, -0.09218108915476136,
        -0.2866689636730249, 0.02558015655707199, 0.23975743911141006, 0.0815708655774797,
        -0.16171796919461293, -0.1477518058262106, 0.06218403837243083, 0.15756758399340043,
        0.029361639012767806, -0.11899597590617905, -0.08746137760311322, 0.056135256411235186,
        0.09983772990471966, 0.0007190486864376147, -0.06284379407384058, -0.020395316809515358,
    )),
    (-0.45, -0.1, (
        2.4530752493184136, 2.0512023657451035, 0.32363262503932, -0.009808684476323876,
        0.17895199508574844, -0.1220914055963023, -0.052035375462519504, 0.16664637794330617,
        -0.06941198394733981, -0.11128777669160977, 0.1284807687758175, 0.022902333122702758,
        -0.1183099831744683, 0.047077921567445495, 0.06538957697767626, -0.0740776107180165,
        -0.00884730521481984, 0.06029283146915173, -0.014870010101636832, -0.026064155556754308,
    )),
    (0.25, 0.73, (
        4.417247194651442, 2.7513251983793268, 0.5579694353842787, 0.12007868170002364,
        0.008191686273213568, 0.0028761193243446326, -0.00024378128923207394,
        -0.0003669273812283078, 0.0010696083071642807, -0.001717881674405326, 0.001984497442452893,
        -0.0015006207955901396, 0.00031657055139741765, 0.0009083825470799244,
        -0.0013277375773561406, 0.0006356738225548164, 0.00046352148246232356,
        -0.0007109228087067079, 3.934172133042413e-05, 0.0002328967672747896,
    )),
)  # fmt: skip


def _polynomial(x: Term, coefficients: Sequence[Term]) -> Term:
    """By pairs of terms, in x * x: a loop is bound by the length of this chain."""
    pairs = zip(coefficients[::2], coefficients[1::2], strict=True)
    lines = [odd.apply("fma", x, even) for even, odd in pairs]
    return functools.reduce(lambda total, line: total.apply("fma", x * x, line), reversed(lines))


@lowers(aten.erfinv.default)
def erfinv(c: Context, x: Node) -> Term:
    size = c.term(x).apply("abs")
    t = ((4 - ((1 - size) * (1 + size)).apply("log")) * (1 / 12)).apply("log")
    (_, centre, first), *others = _ERFINV_PIECES if c.dtype is DType.F64 else [(0, 0, _ERFINV)]
    numbers = [t.like(number) for number in (centre, *first)]
    for start, centre, own in others:
        numbers = [where(t >= start, *pair) for pair in zip((centre, *own), numbers, strict=True)]
    result = _polynomial(t - numbers[0], numbers[1:]) * size
    return where(size.apply("eq", 1), math.inf, result).apply("copysign", c.term(x))
