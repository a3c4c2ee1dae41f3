"""Finds the clamps that a saturating conversion to float8 does for nothing."""

from __future__ import annotations

from spotweld.ir.dtypes import DType
from spotweld.ir.kernel import Kernel, Literal, Op, Value, Write


def unclamped(kernel: Kernel, write: Write) -> Value | None:
    """What a write stores if it saturates, where it is clamped to a float8's whole range."""
    dtype, value, sides = kernel.buffers[write.slot].dtype, write.args[0], set[str]()
    if dtype not in (DType.E4M3, DType.E5M2):
        return None
    limits = {"min": dtype.largest, "max": -dtype.largest}
    if isinstance(value, Op) and value.op == "cast" and value.narrow is dtype:
        value = value.args[0]
    while isinstance(value, Op) and value.op in limits and value.dtype is DType.F32:
        if not (isinstance(limit := value.args[1], Literal) and limit.value == limits[value.op]):
            break
        sides.add(value.op)
        value = value.args[0]
    return value if len(sides) == 2 else None
