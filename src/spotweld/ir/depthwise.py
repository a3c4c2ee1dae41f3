"""A Kernel that is a channels-last depthwise convolution with a stride of one, or its gradient."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from spotweld.ir.kernel import Kernel

_MOST_UNROLLED = 2600  # multiplications of a thread, which bound the time to build


@dataclass(frozen=True, eq=False, kw_only=True)
class DepthwiseKernel(Kernel):
    """Its rows are the result's (image, line, column, channel), and its columns are the taps.

    It loads the image, as if it began with its padding, and then the filters, with the channel
    fastest. For the filters' gradient it loads the result's instead, and writes a partial sum
    for each strip of columns in each band of lines.
    """

    padding: tuple[int, ...]
    strip: int  # columns
    bands: int
    is_gradient: bool

    @cached_property
    def schedule(self) -> str:
        return "depthwise"

    @property
    def is_unrolled(self) -> bool:
        """Whether a thread's lines are few and fixed."""
        _, lines, _, _, high, wide = (axis.extent for axis in self.axes)
        count = (lines * high * wide * self.strip).constant
        is_short = count is not None and count <= _MOST_UNROLLED
        return is_short and self.bands == 1 and not self.is_gradient
