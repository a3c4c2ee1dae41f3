"""The launches of a SortKernel: one for short rows, and otherwise two for each of its digits."""

from __future__ import annotations

from functools import cache

from spotweld.ir.index import ZERO, Expr, as_expr
from spotweld.ir.kernel import Access, Load
from spotweld.ir.sorting import LONGEST_BITONIC, SortKernel
from spotweld.targets.cuda.codegen.kernel_config import Emitted, Pass
from spotweld.targets.cuda.horizontal_fusion import Piece
from spotweld.targets.interface import Sizes
from spotweld.targets.printer import Printer, read_header

_DIGITS = 256
_BITONIC_THREADS, _LEAST_ITEMS = 128, 8
_WARPS, _ITEMS, _REGISTERS = 16, 16, 64


@cache
def _headers(method: str) -> str:
    own = (read_header("spotweld.targets.cuda.sorting", f"{name}.h") for name in ("keys", method))
    return read_header("spotweld.targets.cuda.tiles", "intrinsics.h") + "".join(own)


def sort_piece(kernel: SortKernel, sizes: Sizes) -> Piece:
    sort = _Sort(kernel)
    if sort.length.hint <= LONGEST_BITONIC:
        return Piece(Emitted((sort.bitonic(),), ZERO), sizes, 0)
    passes = [launch(turn) for turn in range(kernel.digits) for launch in (sort.count, sort.move)]
    return Piece(Emitted(tuple(passes), sort.place_of(min(kernel.digits - 1, 2))), sizes, 0)


class _Sort:
    """The workspace holds the counts, and then two copies of the rows that passes take in turns."""

    def __init__(self, kernel: SortKernel) -> None:
        self.kernel, self.source = kernel, kernel.accesses[0]
        self.dtype = kernel.buffers[self.source.slot].dtype
        self.values = next((x for x in kernel.writes if isinstance(x.args[0], Load)), None)
        self.columns = next((x for x in kernel.writes if x is not self.values), None)
        self.element_bytes = self.dtype.size + 4 * bool(self.columns)
        self.items = _ITEMS if self.element_bytes <= 4 else _ITEMS // 2
        self.tile = 32 * _WARPS * self.items
        _, rows, self.length = kernel.extents
        self.blocks = rows * ((self.length + self.tile - 1) // self.tile)
        self.padded = (rows * self.length + 15) // 16 * 16

    def place_of(self, copy: int) -> Expr:
        return self.blocks * _DIGITS * 4 + self.padded * self.element_bytes * copy

    def bitonic(self) -> Pass:
        printer, rows = Printer(self.kernel, wide=True), self.kernel.extents[1]
        places, threads = 1 << (self.length.hint - 1).bit_length(), _BITONIC_THREADS
        items = max(places // 32, _LEAST_ITEMS)
        lanes, key = places // items, "u32" if self.dtype.size <= 2 else "u64"
        form = f"{self.dtype}, {key}, {str(self.kernel.descending).lower()}, {lanes}, {items}"
        pointers = self._before(printer, 0)[0], *self._before(printer, self.kernel.digits)
        given = ", ".join(["block", printer.size(rows), printer.size(self.length), *pointers])
        lines = [
            f"  using U = sw::Bits<{self.dtype}>;",
            f"  sw::Bitonic<{form}, {threads}>().run({given});",
        ]
        blocks, shared = (rows * lanes + threads - 1) // threads, threads * (items + 1) * 4
        return Pass(
            "\n".join([*printer.declarations(), *lines]), printer.recipe, blocks, as_expr(threads),
            as_expr(shared), threads, header=_headers("bitonic"),
        )  # fmt: skip

    def count(self, turn: int) -> Pass:
        printer = Printer(self.kernel, wide=True)
        return self._pass(printer, turn, f"count({self._before(printer, turn)[0]})", _DIGITS * 4)

    def move(self, turn: int) -> Pass:
        printer = Printer(self.kernel, wide=True)
        pointers = ", ".join([*self._before(printer, turn), *self._before(printer, turn + 1)])
        shared = self.tile * self.element_bytes + (_WARPS + 2) * _DIGITS * 4
        return self._pass(printer, turn, f"move({pointers})", shared)

    def _before(self, printer: Printer, turn: int) -> tuple[str, str]:
        """Where the elements and their columns are before a pass."""

        def pointer(access: Access | None) -> str:
            if access is None:
                return "nullptr"
            start = access.index.substitute(dict.fromkeys(self.kernel.axes, as_expr(0)))
            return f"p{access.slot} + {printer.size(start)}"

        if turn == 0:
            return f"(U*)({pointer(self.source)})", "(int*)nullptr"
        if turn == self.kernel.digits:
            return f"(U*)({pointer(self.values)})", f"(i64*)({pointer(self.columns)})"
        start = self.place_of((turn - 1) % 2)
        places = (printer.word(x) for x in (start, start + self.padded * self.dtype.size))
        return f"(U*)(workspace + {next(places)})", f"(int*)(workspace + {next(places)})"

    def _pass(self, printer: Printer, turn: int, call: str, shared_bytes: int) -> Pass:
        flags = (str(bool(x)).lower() for x in (self.kernel.descending, self.columns))
        kind = f"sw::Radix<{self.dtype}, {', '.join(flags)}, {_WARPS}, {self.items}>"
        # The shift is passed at launch, so that the passes share their binaries.
        settings = f"block, {printer.size(self.length)}, int({printer.word(as_expr(8 * turn))})"
        lines = [f"  using U = sw::Bits<{self.dtype}>;", f"  {kind}({settings}, workspace).{call};"]
        return Pass(
            "\n".join([*printer.declarations(), *lines]), printer.recipe, self.blocks,
            as_expr(32 * _WARPS), as_expr(shared_bytes), 32 * _WARPS, _REGISTERS,
            header=_headers("radix"),
        )  # fmt: skip
