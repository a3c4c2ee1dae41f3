"""Replaces definitions that torch applies while it traces, before any table of decompositions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch._C import DispatchKey

Definitions = Mapping[Any, Callable[..., Any]]


@contextmanager
def defined_as(
    differentiated: Definitions, whole: Definitions, on_cpu: Definitions, by_table: bool
) -> Iterator[None]:
    """Autograd sees the parts of the first, and takes its own formulas for the `whole` ones.

    Those are taken apart afterwards: at once, or `by_table`, which is the only way that export has.
    Those `on_cpu` are like the first, for that device alone, and may replace a composite.
    """
    saved = {op: dict(op.py_kernels) for op in (*differentiated, *whole, *on_cpu)}
    try:
        for op, definition in differentiated.items():
            op.py_kernels[DispatchKey.Autograd] = definition
        for op, definition in on_cpu.items():
            op.py_kernels[DispatchKey.AutogradCPU] = definition
        for op, definition in whole.items():
            op.py_kernels.pop(DispatchKey.Autograd, None)
            if not by_table:
                op.py_kernels[DispatchKey.CompositeImplicitAutograd] = definition
        for op in saved:
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
