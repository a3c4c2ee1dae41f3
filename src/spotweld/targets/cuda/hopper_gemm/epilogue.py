"""Prints what follows a Hopper GEMM's sums.

The consumers take each sum to its first rounding, in wgmma's layout, and hand it over through
shared memory. The epilogue's warps do the rest on vectors of eight columns. They reduce
along a row by shuffles, and down the columns in registers and then through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from spotweld.ir.gemm_kernel import COLUMN_RUN, LANES, Partial, vector_start
from spotweld.ir.kernel import Access, Literal, Load, Value, Write, stride_along
from spotweld.ops.gemm_cost import TILE_ROWS
from spotweld.options import NumericsOptions
from spotweld.targets.cuda.codegen.function import UNROLLED
from spotweld.targets.cuda.codegen.precision import namespaces
from spotweld.targets.cuda.hopper_gemm.problem import GemmConfig, GemmProblem
from spotweld.targets.printer import Code, Printer, fold_type

_EACH_LANE = UNROLLED.format("lane", LANES)
_HANDING_REGISTERS = 28  # of a consumer, besides its sums and its loads in flight
_STAGED_AHEAD = 3  # loads in flight in a consumer, of four registers each
_WORKING_REGISTERS = 56  # that do not hold loads in flight


def _type(total: Any) -> str:
    return fold_type(total.op, total.dtype)


class Epilogue:
    def __init__(self, problem: GemmProblem, config: GemmConfig, numerics: NumericsOptions) -> None:
        self.problem, self.config, self.kernel = problem, config, problem.kernel
        self.printer, self.code = Printer(problem.kernel, problem.is_wide), Code()
        self.names = {value: f"v{n}" for n, value in enumerate(self.kernel.body)}
        self.namespaces = namespaces(self.kernel, numerics)
        self.width = config.columns // len(self.kernel.sums)
        self.threads = 32 * config.epilogue_warps
        # With symbolic sizes, one build serves those that split k and those that do not.
        self.can_split = bool(config.split or (problem.size.may_split and self.kernel.symbols))
        self.m, self.n = self.kernel.rows
        self.printer.atoms |= {self.kernel.batch[0]: "batch", self.m: "row", self.n: "column"}

    @contextmanager
    def each_tile(self) -> Iterator[None]:
        with self.code.block("for (u32 done = 0;; ++done)"):
            self.code("const Work work = pipeline.next(done);", "if (work.terms < 0) break;")
            self.code("const I batch = work.batch;")
            yield

    def group_end(self) -> str:
        assert self.kernel.group_end
        return self._compute(self.kernel.group_end.args, {})[0]

    def _compute(self, roots: Sequence[Value], given: Mapping[Value, str]) -> list[str]:
        known = dict(given)
        for value in self.kernel.needed(roots, given):
            if isinstance(value, Load):
                text = f"sw::load<1>({self._address(value)}, 1)[0]"
            else:
                operands = [known[arg] for arg in value.args]
                text = self.printer.scalar(value, operands, self.namespaces.get(value, "sw"))
            self.code(f"const {value.dtype} {self.names[value]} = {text};")
            known[value] = self.names[value]
        return [known[root] for root in roots]

    def _address(self, access: Access) -> str:
        return f"p{access.slot} + {self.printer.index(access.index)}"

    def _clamped(self, name: str, offset: str) -> str:
        """A position past the end repeats the last one, so that its loads stay in range."""
        last = self.printer.size((self.m if name == "row" else self.n).extent - 1)
        return f"const I {name} = sw::min(I(work.{name} + {offset}), I({last}));"

    def _is_by_column(self, value: Value) -> bool:
        return self.n in self.kernel.varies_with[value]

    def hand_over(self, registers: int) -> None:
        """In a consumer warp."""
        code, (values, dtype) = self.code, self.problem.handed_over
        first = self.config.epilogue_warps + 1
        spare = registers - self.config.columns // 2 - _HANDING_REGISTERS
        code(f"const int top = (warp - {first}) * 16, lane = sw::thread_index() % 32;")
        known: dict[Value, str] = {}
        for value in self.problem.staged:
            name = self.names[value]
            if self._is_by_column(value):
                known[value] = f"{name}[first / 4 + n / 4 * 2 + n % 2]"
                code(f"{value.dtype} {name}[{self.width // 4}];")
            else:
                known[value] = f"{name}[n / 2 % 2]"
                both = (f"staged_{name}[top + lane / 4 + {more}]" for more in (0, 8))
                code(f"const {value.dtype} {name}[2] = {{{', '.join(both)}}};")
        for at, (total, value) in enumerate(zip(self.kernel.sums, values, strict=True)):
            needed = self.kernel.needed([value], self.kernel.sums)
            read = [x for x in self.problem.staged if x in needed and self._is_by_column(x)]
            # No load can pass a store, so those for later columns are written out earlier.
            ahead = 16 * (min(spare // 4, _STAGED_AHEAD) // max(len(read), 1))
            loop = f"SW_UNROLL for (int first = {-ahead}; first < {self.width}; first += 16)"
            with code.block(loop):
                self._read_staged(read, f"first + {ahead}")
                code("if (first < 0) continue;", f"{dtype.compute} x[8];")
                with code.block(UNROLLED.format("n", 8)):
                    code("const int place = first + n / 4 * 8 + lane % 4 * 2 + n % 2;")
                    code(self._clamped("row", "top + lane / 4 + n / 2 % 2 * 8"))
                    code(self._clamped("column", "place"))
                    known[total] = f"sums[({at * self.width} + first) / 2 + n]"
                    unrounded = value.args[:1] if value is not total else [total]
                    code(f"x[n] = {self._compute(unrounded, known)[0]};")
                code(f"results.write(top, {at * self.width} + first, x);")

    def _read_staged(self, values: Sequence[Value], first: str) -> None:
        """A consumer's four of the 16 columns from `first` on."""
        with self.code.block(f"SW_UNROLL for (int n = 0; n < 4 && {first} < {self.width}; ++n)"):
            for name in map(self.names.__getitem__, values):
                place = f"{first} + n / 2 * 8 + lane % 4 * 2 + n % 2"
                self.code(f"{name}[({first}) / 4 + n] = staged_{name}[{place}];")

    def emit(self, registers: int) -> None:
        """The epilogue's warps. A thread keeps its columns, and goes down the rows."""
        kernel, code, across = self.kernel, self.code, self.width // LANES
        staged = self.problem.staged_by_row
        own = kernel.needed(kernel.writes, [*self.problem.handed_over[0], *staged])
        by_row = [x for x in own if self.m in kernel.varies_with[x]]
        loads = [x for x in by_row if isinstance(x, Load)]
        read = {arg for x in by_row for arg in x.args}
        hoisted = [x for x in own if x in read and x not in by_row and not isinstance(x, Literal)]
        in_flight = sum(self._loaded_words(x) for x in loads)
        spare = registers - _WORKING_REGISTERS - LANES * sum(map(self._is_by_column, hoisted))
        down = [x for x in kernel.partials if not x.is_by_row]
        spare -= LANES * len(down)
        unroll = next((n for n in (4, 2) if n * (2 * in_flight + 4) <= spare), 1)
        step = self.threads // across
        code(
            "const int thread = sw::thread_index() - 32;",
            f"const int place = thread % {across} * {LANES}, top = thread / {across};",
        )
        with self.each_tile():
            # No whole tile follows another block's, so the barriers' phases stay in step.
            code(*["if (work.part) continue;"] * self.can_split)
            self._stage()
            width = self.printer.size(self.n.extent)
            code(
                "sw::arrive(&pipeline.sums_empty);",
                "const I first = work.column + place;",
                f"const bool is_idle = top >= {step} || first >= {width};",
                f"const int height = sw::min(work.row_end - work.row, {TILE_ROWS});",
                "const int lines = is_idle ? 0 : height;",
            )
            known = self._hoist(hoisted)
            self._fetcher(loads, step)
            each = UNROLLED.format("u", unroll)
            code(f"Loaded next[{unroll}];", f"{each} next[u] = fetch(top + u * {step});")
            code("sw::await_phase(&pipeline.sums_full, done % 2);")
            code(
                *(f"auto {self.names[x]} = sw::Totals<{_type(x)}, {LANES}>::empty();" for x in down)
            )
            ahead = unroll * step
            # Every thread must take part in a shuffle.
            shuffles = kernel.partials != down or any(map(self._is_shifted, kernel.writes))
            more = f"at - top < {TILE_ROWS}" if shuffles else "at < lines"
            with code.block(f"SW_NO_UNROLL for (int at = top; {more}; at += {ahead})"):
                code(f"Loaded now[{unroll}];", f"{each} now[u] = next[u];")
                code(f"{each} next[u] = fetch(at + {ahead} + u * {step});")
                with code.block(each):
                    code(f"const int line = at + u * {step};", "const I row = work.row + line;")
                    self._vector(known, loads)
            for write in self._writes(are_partial=True):
                if write.args[0] in down:
                    self._write_column_totals(write, step)

    def _writes(self, are_partial: bool) -> list[Write]:
        return [x for x in self.kernel.writes if isinstance(x.args[0], Partial) == are_partial]

    def _write_column_totals(self, write: Write, step: int) -> None:
        (total,), code, width = write.args, self.code, self.printer.size(self.n.extent)
        meet = f"sw::sync_named(2, {self.threads});"
        with code.block():
            # The tile's results have all been read, so their memory is free.
            code(f"auto* const slots = ({_type(total)}*)results.memory;", meet)
            own = f"*(decltype({self.names[total]})*)(slots + top * {self.width} + place)"
            code(f"if (top < {step}) {own} = {self.names[total]};", meet)
            with code.block(f"for (int at = thread; at < {self.width}; at += {self.threads})"):
                code("const I row = work.row, column = work.column + at;")
                value = f"sw::collect_alone(slots + at, {step}, {self.width}).result()"
                wanted = f"row < work.row_end && column < {width}"
                code(f"sw::store_one({self._address(write)}, {value}, {wanted});")

    def _reduce(self, known: dict[Value, str]) -> None:
        """Takes a vector into each partial result. Those along its row become known."""
        code, width = self.code, self.n.extent
        for total in self.kernel.partials:
            name, own = self.names[total], f"{self.names[total]}.lane[lane]"
            wanted = "line < lines"
            if total.is_by_row:
                own = f"own_{name}"
                wanted = (
                    "true" if width % COLUMN_RUN == 0 else f"column < {self.printer.size(width)}"
                )
                code(f"auto {own} = {_type(total)}::empty();")
            with code.block(_EACH_LANE):
                code("const I column = first + lane;")
                code(f"if ({wanted}) {own}.add({self._compute(total.args, known)[0]});")
            if total.is_by_row:
                code(
                    f"const auto {name} = sw::across_lanes({own}, {COLUMN_RUN // LANES}).result();"
                )
                known[total] = name
        for write in self._writes(are_partial=True):
            if write.args[0] in known:
                with code.block():
                    wanted = f"line < lines && place % {COLUMN_RUN} == 0"
                    code("const I column = first;")
                    code(
                        f"sw::store_one({self._address(write)}, {known[write.args[0]]}, {wanted});"
                    )

    def _stage(self) -> None:
        for name in ("row", "column"):
            values = [x for x in self.problem.staged if self._is_by_column(x) == (name == "column")]
            places = [f"staged_{self.names[x]}[at]" for x in values]
            count = TILE_ROWS if name == "row" else self.width
            if name == "row":
                values += self.problem.staged_by_row
                places += [self._by_row(x, "at") for x in self.problem.staged_by_row]
            if values:
                with self.code.block(
                    f"SW_UNROLL for (int at = thread; at < {count}; at += {self.threads})"
                ):
                    self.code(self._clamped(name, "at"))
                    for place, text in zip(places, self._compute(values, {}), strict=True):
                        self.code(f"{place} = {text};")

    def _by_row(self, value: Value, line: str) -> str:
        """Tiles take turns, since one warp may stage the next while another still reads."""
        return f"by_row_{self.names[value]}[done % 2 * {TILE_ROWS} + {line}]"

    def _hoist(self, values: list[Value]) -> dict[Value, str]:
        """What does not change from row to row."""
        uniform = [x for x in values if not self._is_by_column(x)]
        known = dict(zip(uniform, self._compute(uniform, {}), strict=True))
        if by_column := [x for x in values if x not in known]:
            self.code(*(f"{x.dtype} lanes_{self.names[x]}[{LANES}];" for x in by_column))
            with self.code.block(_EACH_LANE):
                self.code(self._clamped("column", "place + lane"))
                for value, text in zip(by_column, self._compute(by_column, known), strict=True):
                    known[value] = f"lanes_{self.names[value]}[lane]"
                    self.code(f"{known[value]} = {text};")
        return known

    def _is_vector(self, access: Access) -> bool:
        start = vector_start(access.index, self.n)
        steps = [*start.by_axes().values(), self.n.extent] if start is not None else []
        return bool(steps) and self.problem.is_aligned(access, steps, LANES)

    def _is_shifted(self, write: Write) -> bool:
        """Whether its halves lie side by side, but not in aligned vectors."""
        is_half = self.kernel.buffers[write.slot].dtype.size == 2
        is_run = stride_along(write.index, self.n) == 1
        return is_half and is_run and not self._is_vector(write)

    def _loaded_words(self, load: Load) -> int:
        size = self.kernel.buffers[load.slot].dtype.size
        return 2 * size if self._is_vector(load) else LANES if self._is_by_column(load) else 1

    def _pieces(self, load: Load) -> tuple[int, int]:
        """How many loads a thread makes of a row, and how many elements each has."""
        return (
            (1, LANES) if self._is_vector(load) else (LANES if self._is_by_column(load) else 1, 1)
        )

    def _fetcher(self, loads: list[Load], step: int) -> None:
        code, width = self.code, self.printer.size(self.n.extent)
        with code.block("struct Loaded"):
            for load in loads:
                (count, lanes), dtype = self._pieces(load), self.kernel.buffers[load.slot].dtype
                code(f"sw::Pack<{dtype}, {lanes}> {self.names[load]}[{count}];")
        code(";")
        with code.block("const auto fetch = [&](int line)"):
            code("Loaded own;", "const I row = work.row + line;")
            for load in loads:
                count, lanes = self._pieces(load)
                with code.block(UNROLLED.format("lane", count)):
                    wanted = "line < lines" + f" && column < {width}" * (count > 1)
                    loaded = f"sw::load<{lanes}>({self._address(load)}, {wanted})"
                    code(
                        "const I column = first + lane;",
                        f"own.{self.names[load]}[lane] = {loaded};",
                    )
            code("return own;")
        code(";")
        # The sums take a while yet, in which the other operands can reach L2.
        if vectors := list(filter(self._is_vector, loads)):
            with code.block(f"SW_NO_UNROLL for (int line = top; line < lines; line += {step})"):
                code("const I row = work.row + line, column = first;")
                code(*(f"sw::prefetch({self._address(load)});" for load in vectors))

    def _vector(self, hoisted: dict[Value, str], loads: list[Load]) -> None:
        code, known, (values, dtype) = self.code, dict(hoisted), self.problem.handed_over
        for at, value in enumerate(values):
            place = f"sw::min(line, {TILE_ROWS - 1}), {at * self.width} + place"
            code(f"const auto sum{at} = results.read({place});")
            known[value] = f"sum{at}[lane]"
        for value in self.problem.staged_by_row:
            known[value] = f"row_{self.names[value]}"
            there = self._by_row(value, f"sw::min(line, {TILE_ROWS - 1})")
            code(f"const {value.dtype} {known[value]} = {there};")
        for load in loads:
            count, lanes = self._pieces(load)
            picks = "".join("[lane]" if n > 1 else "[0]" for n in (count, lanes))
            known[load] = f"now[u].{self.names[load]}{picks}"
        writes, buffers = self._writes(are_partial=False), self.kernel.buffers
        partials = set(self.kernel.partials)
        given = (x.args[0] for x in self.kernel.partials if x.args[0] not in known)
        terms = [x for x in dict.fromkeys(given) if partials.isdisjoint(self.kernel.needed([x]))]
        arrays = {
            self.names[x]: (buffers[x.slot].dtype.compute, self._unrounded(x, known))
            for x in writes
        }
        arrays |= {f"lanes_{self.names[x]}": (x.dtype, x) for x in terms}
        code(*(f"{kind} {name}[{LANES}];" for name, (kind, _) in arrays.items()))
        with code.block(_EACH_LANE):
            code("const I column = first + lane;")
            texts = self._compute([value for _, value in arrays.values()], known)
            code(*(f"{name}[lane] = {text};" for name, text in zip(arrays, texts, strict=True)))
        self._reduce(known | {x: f"lanes_{self.names[x]}[lane]" for x in terms})
        for write in writes:
            name, address = self.names[write], self._address(write)
            is_vector = self._is_vector(write) or self._is_shifted(write)
            stored, width = buffers[write.slot].dtype, self.printer.size(self.n.extent)
            packed = f"sw::pack<{stored}, {LANES}>({name})"
            if write.args[0] in values and stored is dtype:
                packed = f"sum{values.index(write.args[0])}"
            with code.block("" if is_vector else _EACH_LANE):
                code(f"const I column = first{'' if is_vector else ' + lane'};")
                if not is_vector:
                    wanted = f"line < lines && column < {width}"
                    code(f"sw::store_one({address}, {name}[lane], {wanted});")
                elif self._is_shifted(write):
                    across = self.width // LANES
                    is_there = f"top < {self.threads // across} && line < height"
                    left = f"{is_there} ? int(sw::min(I({width}) - first, I(512))) : -{LANES}"
                    store = f"sw::hopper::store_shifted<{math.gcd(across, 32)}>"
                    code(f"{store}({address}, {packed}, {left});")
                elif stored.size == 2:
                    code(f"sw::store_words<16>({address}, {packed}.words, line < lines);")
                else:
                    code(f"sw::store<{LANES}>({address}, {name}, line < lines);")

    def _unrounded(self, write: Write, known: Mapping[Value, str]) -> Value:
        """A store rounds."""
        (value,), dtype = write.args, self.kernel.buffers[write.slot].dtype
        rounds = getattr(value, "op", "") == "cast" and getattr(value, "narrow", None) is dtype
        return value.args[0] if rounds and value not in known else value
