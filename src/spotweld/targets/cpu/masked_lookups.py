"""Keeps a looked-up row's position a scalar where only its mask differs from lane to lane."""

from __future__ import annotations

from dataclasses import replace

from spotweld.ir.dtypes import DType
from spotweld.ir.kernel import Bind, Guard, Kernel, Load, Value


def with_guarded_masks(kernel: Kernel) -> Kernel:
    """As in a concat of embeddings. A position's check moves to the masks of its loads."""
    last, moving = kernel.columns[-1:], kernel.varies_with
    guards: dict[Value, Guard] = {
        bind: guard
        for bind in kernel.body
        if isinstance(bind, Bind) and isinstance(guard := bind.args[0], Guard)
        if moving[guard.args[0]].isdisjoint(last) and not moving[guard].isdisjoint(last)
    }
    for value in (value for value in kernel.body if not (type(value) is Load and value.masked)):
        for arg in value.args:
            guards.pop(arg, None)
    if not guards:
        return kernel
    checks: dict[Value, Value] = {}  # by the new Bind
    originals = iter(kernel.body)

    def rule(value: Value) -> Value:
        if next(originals) in guards:
            (guard,) = value.args
            value = replace(value, args=guard.args[:1])
            checks[value] = guard
        for guard in filter(None, map(checks.get, value.args)):
            mask, *binds = value.args
            checked = replace(guard, args=(mask, guard.args[1]), dtype=DType.BOOL)
            value = replace(value, args=(checked, *binds))
        return value

    result = kernel.rewritten(rule)
    return result.only(result.writes)
