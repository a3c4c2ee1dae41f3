"""Prints two values at a time as a pair of halves in one register, as tensor cores take them.

Arithmetic stays packed wherever that gives the same bits as the scalar operations would. Small
integers are never converted: their bits are masked into the mantissa of a power of two.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from spotweld.ir.dtypes import DType
from spotweld.ir.kernel import Kernel, Literal, Load, Op, Value
from spotweld.targets.printer import Code

_MANTISSA_BITS = {DType.BF16: 7, DType.F16: 10}
_PACKED = frozenset({"add", "sub", "mul"})
Range = tuple[int, int]


class Place(NamedTuple):
    """Where a loaded element lies among a thread's registers."""

    word: str
    bit: int


@dataclass(frozen=True)
class _Field:
    """The integer that some bits of a word hold, times `2 ** up`."""

    word: str
    bit: int
    width: int
    is_signed: bool
    up: int = 0

    @property
    def range(self) -> Range:
        low = -(1 << self.width - 1) if self.is_signed else 0
        return low << self.up, low + (1 << self.width) - 1 << self.up

    def below(self, top: int, is_signed: bool) -> _Field | None:
        """The lowest `top` bits of its value."""
        if top <= self.up or (self.is_signed and top > self.up + self.width):
            return None
        is_whole = top > self.up + self.width
        return self if is_whole else replace(self, width=top - self.up, is_signed=is_signed)

    def shifted_down(self, by: int) -> _Field | None:
        lost = max(by - self.up, 0)
        if lost >= self.width:
            return None
        return replace(self, bit=self.bit + lost, width=self.width - lost, up=self.up + lost - by)

    def wrapped(self, dtype: DType) -> _Field | None:
        return self if _fits(self.range, dtype) else self.below(8 * dtype.size, dtype.is_signed)


def _fits(own: Range, dtype: DType) -> bool:
    if dtype.is_float:
        return max(map(abs, own)) <= 256  # which every float type of 16 bits or more counts up to
    return dtype.lowest <= own[0] and own[1] <= dtype.highest


class PairCodegen:
    """`scalar` gives the text of one value, for whatever has no packed form."""

    def __init__(
        self,
        kernel: Kernel,
        half: DType,
        code: Code,
        places: Mapping[Value, Place],
        scalar: Callable[[Value], str],
    ) -> None:
        self.kernel, self.half, self.code = kernel, half, code
        self.places, self.scalar = places, scalar
        self.names: dict[str, str] = {}
        self.fields: dict[Value, _Field] = {}
        self.ranges: dict[Value, Range] = {}  # of the values that are known to be whole numbers
        for value in kernel.body:
            if field := self._field(value):
                self.fields[value] = field
            if own := field.range if field else self._range(value):
                self.ranges[value] = own

    # What is known of one value

    def _field(self, value: Value) -> _Field | None:
        dtype = value.dtype
        if not dtype.is_integer:
            return None
        if value in self.places:
            return _Field(*self.places[value], 8 * dtype.size, dtype.is_signed)
        if not isinstance(value, Op):
            return None
        source, other = value.args[0], value.args[-1]
        if value.op == "bit_and" and isinstance(source, Literal):
            source, other = other, source
        if (field := self.fields.get(source)) is None:
            return None
        if value.op == "cast":
            return field.wrapped(dtype)
        if not isinstance(other, Literal) or other.value < 0:
            return None
        op, number = value.op, int(other.value)
        if op in ("floordiv", "remainder") and number.bit_count() == 1:
            is_shift = op == "floordiv"
            op, number = (
                ("shift_right", number.bit_length() - 1) if is_shift else ("bit_and", number - 1)
            )
        if op == "shift_right":
            return field.shifted_down(number)
        if op == "shift_left" and number < 8 * dtype.size:
            return replace(field, up=field.up + number).wrapped(dtype)
        zeros = (number & -number).bit_length() - 1
        if op == "bit_and" and number and ((number >> zeros) + 1).bit_count() == 1:
            kept = field.shifted_down(zeros)
            kept = kept and kept.below((number >> zeros).bit_length(), False)
            return kept and replace(kept, up=kept.up + zeros)
        return None

    def _range(self, value: Value) -> Range | None:
        if isinstance(value, Literal):
            is_whole = abs(value.value) < 2**31 and value.value == int(value.value)
            is_whole = is_whole and str(value.value) != "-0.0"
            return (int(value.value),) * 2 if is_whole else None
        if isinstance(value, Load) and value.dtype.is_integer:
            return int(value.dtype.lowest), int(value.dtype.highest)
        if not isinstance(value, Op) or value.op not in ("cast", "add", "sub", "where"):
            return None
        args = value.args[value.op == "where" :]
        if not all(arg in self.ranges for arg in args):
            return None
        (a, b), (c, d) = self.ranges[args[0]], self.ranges[args[-1]]
        own = {"add": (a + c, b + d), "sub": (a - d, b - c)}.get(value.op, (min(a, c), max(b, d)))
        is_kept = value.dtype is not DType.BOOL and not (value.narrow and value.narrow.size == 1)
        return own if is_kept and _fits(own, value.dtype) else None

    def _is_small(self, value: Value) -> bool:
        return value in self.ranges and _fits(self.ranges[value], self.half)

    def _is_exact(self, value: Value) -> bool:
        """Whether a half holds it without loss."""
        if isinstance(value, Literal):
            return self._is_small(value) or self._bits(value.value) is not None
        if isinstance(value, Load) and self.kernel.buffers[value.slot].dtype.is_narrow:
            stored = self.kernel.buffers[value.slot].dtype
            return stored is self.half or stored.size == 1
        return self._is_small(value) or (isinstance(value, Op) and value.narrow is self.half)

    def _bits(self, number: float) -> int | None:
        if not abs(number) <= DType.F16.largest:
            return None
        if self.half is DType.F16:
            packed = struct.pack("<e", number)
            kept = struct.unpack("<e", packed)[0]
        else:
            packed = struct.pack("<f", number)[2:]
            kept = struct.unpack("<f", bytes(2) + packed)[0]
        return int.from_bytes(packed, "little") if kept == number else None

    # Pairs

    def pair(self, a: Value, b: Value) -> str:
        """The two values, each rounded to a half."""
        if self._is_small(a) and self._is_small(b):
            return self._unbiased(*self._integers(a, b))
        if a in self.places and b in self.places and self._stored(a, b) in (self.half, DType.E4M3):
            return self._loaded(a, b)
        if isinstance(a, Op) and isinstance(b, Op) and (a.op, a.narrow) == (b.op, b.narrow):
            if a.op == "cast" and a.narrow is self.half:
                return self.pair(a.args[0], b.args[0])
            if a.op == "where" and a.args[0] is b.args[0]:
                return self._selected(a, b)
            is_packed = a.op in _PACKED and a.dtype is b.dtype is DType.F32
            if is_packed and all(map(self._is_exact, (*a.args, *b.args))):
                return self._call(a.op, *map(self.pair, a.args, b.args))
        return self._converted(a, b)

    def _named(self, text: str) -> str:
        if text not in self.names:
            self.names[text] = f"pair{len(self.names)}"
            self.code(f"const u32 {self.names[text]} = {text};")
        return self.names[text]

    def _call(self, op: str, x: str, y: str) -> str:
        return self._named(f"sw::{op}_pairs<{self.half}>({x}, {y})")

    def _converted(self, a: Value, b: Value) -> str:
        return self._named(f"sw::to_{self.half}_pair(f32({self.scalar(a)}), f32({self.scalar(b)}))")

    def _selected(self, a: Value, b: Value) -> str:
        chosen, other = map(self.pair, a.args[1:], b.args[1:])
        return self._named(f"{self.scalar(a.args[0])} ? {chosen} : {other}")

    def _constant(self, number: int) -> str:
        bits = self._bits(number)
        assert bits is not None
        return f"{bits * 0x10001:#x}u"

    def _stored(self, *loads: Value) -> DType | None:
        dtypes = {self.kernel.buffers[x.slot].dtype for x in loads if isinstance(x, Load)}
        return dtypes.pop() if len(dtypes) == 1 else None

    def _loaded(self, a: Value, b: Value) -> str:
        low, high = self.places[a], self.places[b]
        if self._stored(a, b) is self.half:
            return self._gathered(low, high, 2)
        if high != (low.word, low.bit + 8) or low.bit % 16:
            return self._converted(a, b)
        return self._named(f"sw::pair_from_e4m3<{self.half}>(u16({low.word} >> {low.bit}))")

    def _gathered(self, low: Place, high: Place, size: int) -> str:
        """A word whose halves start with the `size` bytes at these places."""
        if high == (low.word, low.bit + 16):
            return f"({low.word} >> {low.bit})" if low.bit else low.word
        words = [f"{x.word} >> {x.bit % 8}" if x.bit % 8 else x.word for x in (low, high)]
        starts = low.bit // 8, 4 + high.bit // 8
        picks = (start + min(n, size - 1) for start in starts for n in range(2))
        selector = sum(pick << 4 * n for n, pick in enumerate(picks))
        return self._named(f"sw::permute_bytes({words[0]}, {words[1]}, {selector:#x})")

    def _unbiased(self, text: str, bias: int) -> str:
        return self._call("sub", text, self._constant(bias)) if bias else text

    def _integers(self, a: Value, b: Value) -> tuple[str, int]:
        """Two small integers, and a constant that is still to be subtracted from both."""
        x, y = self.fields.get(a), self.fields.get(b)
        if x and y and x.range == y.range and not x.up and x.width <= 8:
            return self._from_fields(x, y)
        if isinstance(a, Op) and isinstance(b, Op) and a.op == b.op and not (x or y):
            if a.op == "where" and a.args[0] is b.args[0]:
                return self._selected(a, b), 0
            if a.op != "where" and all(map(self._is_small, (*a.args, *b.args))):
                return self._integers(a.args[0], b.args[0]) if a.op == "cast" else self._sum(a, b)
        return self._converted(a, b), 0

    def _sum(self, a: Op, b: Op) -> tuple[str, int]:
        left, bias = self._integers(a.args[0], b.args[0])
        if isinstance(term := a.args[1], Literal) and term is b.args[1]:
            moved = bias + int(term.value) * (1 if a.op == "sub" else -1)
            if self._bits(moved) is not None:
                return left, moved
        right, other = self._integers(a.args[1], b.args[1])
        if a.op == "sub" and bias == other:
            return self._call("sub", left, right), 0
        return self._call(a.op, self._unbiased(left, bias), self._unbiased(right, other)), 0

    def _from_fields(self, x: _Field, y: _Field) -> tuple[str, int]:
        bits = self._gathered(Place(x.word, x.bit), Place(y.word, y.bit), 1)
        room = _MANTISSA_BITS[self.half]
        base, sign = self._bits(1 << room) or 0, 1 << x.width - 1

        def masked(mask: int, flipped: int = 0) -> str:
            constants = f"{mask * 0x10001:#x}u, {(base | flipped) * 0x10001:#x}u"
            return self._named(f"sw::masked_into({bits}, {constants})")

        if x.width <= room:
            return masked(2 * sign - 1, sign * x.is_signed), (1 << room) + sign * x.is_signed
        # A byte's top bit falls into the exponent of a bfloat16, where it makes 128 into 256.
        top = masked(sign, 0 if x.is_signed else sign)
        return self._call("sub", masked(sign - 1), top), 0 if x.is_signed else -sign
