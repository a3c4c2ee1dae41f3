"""What the runtime asks of a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

from spotweld.ir.index import Symbol
from spotweld.ir.kernel import Kernel

Sizes = Mapping[Symbol, int]


class Builder(Protocol):
    """Runs `compile_` in the background, unless what `key` describes was built before."""

    def __call__(self, key: Sequence[str], compile_: Callable[[], bytes]) -> Future[bytes]: ...


class Variant(Protocol):
    """Kernels, scheduled for one set of sizes and pointer alignments. Building has begun."""

    sources: list[str]  # one for each launch

    def load(self) -> Callable[..., None]:
        """A function of each kernel's pointers, then its arguments, kernel after kernel."""


class Target(Protocol):
    def specialize(
        self, kernels: Sequence[Kernel], sizes: Sizes, residues: Sequence[Sequence[int]]
    ) -> Variant:
        """`residues` has each kernel's pointers modulo 16."""
