"""A Kernel that is one GEMM with few rows, and the decoding of its weights."""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.ir.kernel import Kernel, Level, Value


@dataclass(frozen=True, eq=False, kw_only=True)
class SkinnyKernel(Kernel):
    """Its rows are (m, n) and its column is k. It writes one float32 sum of products, row-major.

    It means what any Kernel with its body does, so a target need not know it.
    """

    is_along_k: bool  # whether the weights are contiguous along k, or else along n

    @property
    def factors(self) -> tuple[Value, ...]:
        """The element of the activations, which is contiguous along k, and that of the weights."""
        return self.reductions(Level.ROW)[0].args[0].args
