"""The primitive operations that Graph and Kernel share.

Operands have one type, which is also the result's, except in predicates, `where` and the casts.
"""

from dataclasses import dataclass

from spotweld.ir.dtypes import DType


@dataclass(frozen=True)
class Primitive:
    arity: int
    cost: int = 1  # roughly, instructions per element
    predicate: bool = False  # gives a bool
    jumps: bool = False  # a small change in an operand can change the result a lot
    selects: bool = False  # the result is one of the operands, up to its sign


_TRANSCENDENTAL = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma", "sigmoid",
    "normal_cdf",
)  # fmt: skip

PRIMITIVES: dict[str, Primitive] = {
    **dict.fromkeys(_TRANSCENDENTAL, Primitive(1, cost=10)),
    **dict.fromkeys(("sqrt", "rsqrt"), Primitive(1, cost=6)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), Primitive(1, jumps=True)),
    **dict.fromkeys(("neg", "abs"), Primitive(1, selects=True)),
    **dict.fromkeys(("add", "sub", "mul", "bit_and", "bit_or", "bit_xor"), Primitive(2)),
    **dict.fromkeys(("shift_left", "shift_right"), Primitive(2)),
    **dict.fromkeys(("max", "min", "copysign"), Primitive(2, selects=True)),
    **dict.fromkeys(("pow", "atan2", "hypot", "logaddexp"), Primitive(2, cost=20)),
    **dict.fromkeys(("floordiv", "truncdiv", "fmod", "remainder"), Primitive(2, 12, jumps=True)),
    **dict.fromkeys(("eq", "ne", "lt", "le"), Primitive(2, predicate=True, jumps=True)),
    "signbit": Primitive(1, predicate=True, jumps=True),
    "probability": Primitive(1, jumps=True),  # its operand, and an error outside [0, 1]
    "bit_not": Primitive(1),
    "div": Primitive(2, cost=6),
    "fma": Primitive(3),
    "where": Primitive(3, selects=True),
    "cast": Primitive(1),  # to a narrow float, it rounds
    "bitcast": Primitive(1, jumps=True),  # the bits of a narrow float are the lowest of an int32
    # (seed, position) to 32 random bits, as an int32. Positions 4n to 4n+3 share a Philox block.
    "random": Primitive(2, cost=12),
}

INTEGER_DIVISIONS = frozenset({"floordiv", "truncdiv", "fmod", "remainder"})

# Reductions that are a fold of one primitive. These can also be scans and scatter combiners.
FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "logsumexp": "logaddexp"}
# `m2` is the sum of squared deviations from the mean.
REDUCTIONS = frozenset({*FOLDS, "argmax", "argmin", "m2"})


def identity(reduction: str, dtype: DType) -> float:
    """The result of a reduction over no elements."""
    others = {"prod": 1, "max": dtype.lowest, "logsumexp": dtype.lowest, "min": dtype.highest}
    return others.get(reduction, 0)
