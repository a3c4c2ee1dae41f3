"""Writes a Plan as the words that native/program.h reads."""

from __future__ import annotations

import struct
from collections.abc import Callable
from enum import IntEnum
from functools import reduce

from spotweld.ir.graph import Shape
from spotweld.ir.index import ONE, ZERO, Apply, Atom, Expr
from spotweld.ir.plan import Allocate, Buffer, Invoke, Launch, Plan, Release, Step, View, as_view
from spotweld.ops.gemm import ACTIVATIONS, TYPES, Gemm

_OPS = ("constant", "add", "multiply", "floordiv", "mod", "min", "max")
LARGEST_PACKED = {"none": -1, "small": 1 << 20, "all": 2**62}  # bytes, by `memory.pool`


class Kind(IntEnum):
    ALLOCATE = 0
    RELEASE = 1
    LAUNCH = 2
    MATMUL = 3
    CALL = 4


class Word(IntEnum):
    POINTER = 0
    INTEGER = 1
    REAL = 2


class Encoding:
    """Numbers a plan's sizes and buffers. Its sizes must all follow from its inputs."""

    def __init__(self, plan: Plan, is_native: Callable[[Invoke], bool]) -> None:
        self.symbols = [binding.symbol for received in plan.inputs for binding in received.bindings]
        self.slots: dict[Buffer, int] = {}
        self.addressed: set[Buffer] = set()  # whose pointers the engine needs
        self.steps: list[tuple[Kind, Step, list[int]]] = []
        self._formulas: dict[tuple[int, int, int], int] = {}
        self._sizes = {symbol.expr: at for at, symbol in enumerate(self.symbols)}
        for step in plan.steps:
            if isinstance(step, Allocate):
                self.steps.append((Kind.ALLOCATE, step, [self.slot(step.buffer)]))
            elif isinstance(step, Release):
                self.steps.append((Kind.RELEASE, step, list(map(self.slot, step.buffers))))
            elif isinstance(step, Launch):
                self.steps.append((Kind.LAUNCH, step, self._launch(step)))
            elif is_native(step):
                # Without torch, a library writes into memory that it is given.
                for made in (Allocate(result.buffer) for result in step.results):
                    self.steps.append((Kind.ALLOCATE, made, [self.slot(made.buffer)]))
                gemm = step.call.target
                words = self._gemm(gemm, step) if isinstance(gemm, Gemm) else []
                self.steps.append((Kind.MATMUL if words else Kind.CALL, step, words))
            else:
                self.steps.append((Kind.CALL, step, []))

    @property
    def allocated(self) -> set[Buffer]:
        return {step.buffer for _, step, _ in self.steps if isinstance(step, Allocate)}

    def slot(self, buffer: Buffer) -> int:
        return self.slots.setdefault(buffer, len(self.slots))

    def size(self, expr: Expr) -> int:
        if expr not in self._sizes:
            terms = [self._term(atoms, factor) for atoms, factor in expr.terms.items()]
            total = terms or [self._formula("constant", 0)]
            self._sizes[expr] = reduce(lambda a, b: self._formula("add", a, b), total)
        return self._sizes[expr]

    def code(self, packable: set[Buffer], largest_packed: int) -> bytes:
        """Call it once every size and slot has been asked for."""
        sizes = [self.size(b.span * b.dtype.size) if b in packable else -1 for b in self.slots]
        words = [len(self.symbols), largest_packed, len(self._formulas)]
        words += [word for formula in self._formulas for word in formula]
        words += [len(sizes), *sizes, len(self.steps)]
        for kind, _, operands in self.steps:
            words += [kind, len(operands), *operands]
        return struct.pack(f"{len(words)}Q", *(word % 2**64 for word in words))

    def user_kernel(self, step: Invoke) -> tuple[list[int], list[int]]:
        """Where its pointers come from, and the numbers that are neither constants nor sizes."""
        views = [as_view(step.operands[x.position]) for x in step.call.args[0]]
        self.addressed.update(view.buffer for view in views)
        pointers, numbers = [], []
        for view in views:
            pointers += [self.slot(view.buffer), self.size(view.offset * view.buffer.dtype.size)]
        for buffer in (x for x in step.operands if isinstance(x, Buffer) and x.strides is None):
            numbers += [self.slot(buffer), Word.REAL if buffer.dtype.is_float else Word.INTEGER]
        return pointers, numbers

    def _formula(self, op: str, left: int, right: int = 0) -> int:
        number = len(self.symbols) + len(self._formulas)
        return self._formulas.setdefault((_OPS.index(op), left, right), number)

    def _term(self, atoms: tuple[Atom, ...], scale: int) -> int:
        factors = [
            self._formula(atom.op, self.size(atom.left), self.size(atom.right))
            if isinstance(atom, Apply)
            else self._sizes[atom.expr]
            for atom in atoms
        ]
        if scale != 1 or not factors:
            factors.append(self._formula("constant", scale))
        return reduce(lambda a, b: self._formula("multiply", a, b), factors)

    def _launch(self, launch: Launch) -> list[int]:
        words: list[int] = []
        for part in launch.parts:
            self.addressed.update(part.buffers)
            for at, buffer in enumerate(part.buffers):
                offset = part.offsets[at] if part.offsets else 0
                words += [self.slot(buffer), Word.POINTER - offset]
            for buffer, dtype in zip(part.arguments, part.kernel.arguments, strict=True):
                words += [self.slot(buffer), Word.REAL if dtype.is_float else Word.INTEGER]
        return words

    def _gemm(self, gemm: Gemm, step: Invoke) -> list[int]:
        a, bs, biases, c = gemm.unpacked(list(map(as_view, step.operands)))
        (*batch, m, k), n = a.shape, bs[0].shape[-1]
        scales = struct.unpack("2q", struct.pack("2d", gemm.alpha, gemm.beta))
        words = [TYPES.index(a.buffer.dtype), list(ACTIVATIONS).index(gemm.activation), *scales]
        words += [*map(self.size, (batch[0] if batch else ONE, m, n, k)), len(bs)]
        result = c if step.overwrites else View(step.results[0].buffer, (), (m * n, n, ONE), ZERO)
        operands = [result, a, c, *(x for pair in zip(bs, biases, strict=True) for x in pair)]
        return words + [word for operand in operands for word in self._operand(operand)]

    def _operand(self, view: View | None) -> list[int]:
        if view is None:
            return [-1, *[self.size(ZERO)] * 4]
        self.addressed.add(view.buffer)
        strides: Shape = (ZERO, ZERO, *view.strides)[-3:]
        offset = view.offset * view.buffer.dtype.size
        return [self.slot(view.buffer), *map(self.size, (offset, *strides))]
