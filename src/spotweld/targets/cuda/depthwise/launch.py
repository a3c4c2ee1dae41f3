"""The launch of a DepthwiseKernel."""

from __future__ import annotations

from spotweld.ir.depthwise import DepthwiseKernel
from spotweld.ir.index import ZERO, as_expr
from spotweld.targets.cuda.codegen.function import ceil_div
from spotweld.targets.cuda.codegen.kernel_config import Emitted, Pass
from spotweld.targets.cuda.horizontal_fusion import Piece
from spotweld.targets.interface import Sizes
from spotweld.targets.printer import Printer, read_header

_THREADS, _REGISTERS = 128, 168


def depthwise_piece(kernel: DepthwiseKernel, sizes: Sizes, is_open: bool = False) -> Piece:
    """With `is_open`, it also serves any larger sizes."""
    is_wide = is_open or any(slot.span.evaluate(sizes) >= 2**30 for slot in kernel.buffers)
    printer, origin = Printer(kernel, is_wide), dict.fromkeys(kernel.axes, ZERO)
    images, lines, columns, channels, high, wide = (axis.extent for axis in kernel.axes)
    kind = f"sw::Depthwise<I, {kernel.buffers[0].dtype}, {high}, {wide}, {kernel.strip}>"
    fields = [*map(printer.size, (lines, columns, channels)), *map(str, kernel.padding)]
    pointers = (f"p{x.slot} + {printer.size(x.index.substitute(origin))}" for x in kernel.accesses)
    is_whole = str(columns.evaluate(sizes) % kernel.strip == 0).lower()
    call = f"correlate<{is_whole}>" if kernel.is_gradient else "convolve"
    if kernel.is_unrolled:
        call = f"convolve_unrolled<{lines}>"
    thread = f"I(block) * {_THREADS} + sw::thread_index()"
    body = [
        f"  {kind} own{{{', '.join(fields)}}};",
        f"  if (own.locate({thread}, {printer.size(images)}, {kernel.bands}))",
        f"    own.{call}({', '.join(pointers)});",
    ]
    threads = images * kernel.bands * ceil_div(columns, kernel.strip) * channels
    header = read_header("spotweld.targets.cuda.tiles", "intrinsics.h")
    header += read_header("spotweld.targets.cuda.depthwise", "strips.h")
    function = Pass(
        "\n".join([*printer.declarations(), *body]), printer.recipe, ceil_div(threads, _THREADS),
        as_expr(_THREADS), ZERO, _THREADS, _REGISTERS, header=header,
    )  # fmt: skip
    return Piece(Emitted((function,), ZERO), sizes, 0)
