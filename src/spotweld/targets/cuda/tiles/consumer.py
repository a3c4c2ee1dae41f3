"""Emits a tile kernel's consumers: each visit's GEMMs and scores, and then the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from spotweld.ir.index import Axis
from spotweld.ir.kernel import Bind, Level, Load, Value, Write
from spotweld.ir.tiles import Accumulate, Product, Visible
from spotweld.targets.cuda.codegen.function import UNROLLED
from spotweld.targets.cuda.tiles.config import TileConfig, round_up
from spotweld.targets.cuda.tiles.producer import place_rows, streamed_of
from spotweld.targets.cuda.tiles.scalars import Levels, Scalars, staged_type
from spotweld.targets.printer import literal, reducer

_LOG2_E = 1.4426950408889634


class Consumer:
    """In its loops, a lane's element `n` is pair `j`, row `r` and neighbour `c`: see math.h."""

    def __init__(self, s: Scalars, levels: Levels, config: TileConfig) -> None:
        self.s, self.levels, self.config, self.code, self.name = s, levels, config, s.code, s.names
        self.kernel, self.products, self.streamed = s.kernel, s.kernel.each(Product), streamed_of(s)
        (self.row,), (self.group, self.column) = self.kernel.rows, self.kernel.columns
        length = self.column.extent.constant
        self.is_ragged = length is None or length % config.columns != 0
        self.half = config.columns // 2
        self.rate = (
            literal(levels.terms.scale * _LOG2_E, levels.terms.dtype) if levels.terms else ""
        )
        # The operands that each half of a visit reads. The first also guards what is staged.
        self.first = {self.streamed.index(x.args[1]) for x in self.products}  # type: ignore[arg-type]
        self.second = {self.streamed.index(x.args[1]) for x in levels.accumulates}  # type: ignore[arg-type]

    def emit(self) -> None:
        code, config = self.code, self.config
        code(
            f"using Gemms = sw::Gemms<sw::Engine::{self.s.problem.engine}>;",
            "const int pair = lane % 4 * 2;",
            "Pipeline::At at;",
        )
        with self.s.scope("for (u32 done = 0;; ++done)"):
            code("sw::Note note = pipeline.next(at);", "if (note.flags & sw::END) break;")
            code("const int top = note.row + (warp - 4) * 16 + lane / 4;")
            place_rows(self.s)
            self._begin()
            code("pipeline.await_resident(done);")
            self._overlapped() if config.overlaps else self._in_order()
            self._finish()

    def _begin(self) -> None:
        s, code, levels = self.s, self.code, self.levels
        code(*(f"{x.dtype} row_{self.name[x]}[2];" for x in levels.by_row))
        with self._rows():
            for value, text in zip(levels.by_row, s.compute(levels.by_row), strict=True):
                code(f"row_{self.name[value]}[r] = {text};")
        for sums in levels.accumulates:
            code(f"f32 {self.name[sums]}[{round_up(sums.axis.extent.hint, 16) // 2}] = {{}};")
            code(f"sw::Weights<T, {self.config.columns}> weights_{self.name[sums]};")
        for total in levels.reductions:
            empty = f"{reducer(total)}::empty().result()"
            code(f"f32 partial_{self.name[total]}[4] = {{{', '.join([empty] * 4)}}};")
        if levels.terms:
            precise = str(not s.is_relaxed).lower()
            code(f"sw::OnlineSoftmax<{precise}> softmax;")

    # The two schedules

    def _in_order(self) -> None:
        with self.s.scope("for (;; note = pipeline.next(at))"):
            self._each("await", self.first - {0}, "at")
            self._issue(has_products=True)
            self._scores(pending=0)
            self._each("await", self.second - self.first, "at")
            self._isolate("at", "note.flags")
            self._issue(sums_at="at")
            self._end_sums("at")
            self.code("at.advance();", "if (note.flags & sw::LAST) break;")

    def _overlapped(self) -> None:
        with self.s.scope():
            self._issue(has_products=True)
            self._scores(pending=0, is_first=True)
        with self.s.scope("while (!(note.flags & sw::LAST))"):
            self.code("const Pipeline::At before = at;", "const int flags = note.flags;")
            self.code("at.advance();", "note = pipeline.next(at);")
            self._each("await", self.second - self.first, "before")
            self._isolate("before", "flags")
            self._issue(has_products=True, sums_at="before")
            self._scores(pending=1)
        self._each("await", self.second - self.first, "at")
        self._isolate("at", "note.flags")
        self._issue(sums_at="at")
        self._end_sums("at")
        self.code("at.advance();")

    def _isolate(self, at: str, flags: str) -> None:
        for sums in self.levels.accumulates if self.kernel.is_isolated else ():
            name, matrix = self.name[sums], f"{self.name[sums.args[1]]}[{at}.stage]"
            call = f"sw::isolate<{self.config.groups}>({name}, weights_{name}, {matrix})"
            self.code(f"if ({flags} & sw::PARTIAL) {call};")

    def _each(self, action: str, operands: Iterable[int], at: str) -> None:
        self.code(*(f"pipeline.{action}({operand}, {at});" for operand in sorted(operands)))

    def _issue(self, has_products: bool = False, sums_at: str = "") -> None:
        code, name = self.code, self.name
        if has_products:
            code(*(f"f32 {name[x]}[{self.half}];" for x in self.products))
        if sums_at:
            self._pin_sums()
        code("Gemms::begin();")
        if has_products:
            for own in self.products:
                resident, streamed = map(name.get, own.args)
                code(f"Gemms::product({name[own]}, {resident}, warp - 4, {streamed}[at.stage]);")
            code("Gemms::commit();")
        if sums_at:
            for sums in self.levels.accumulates:
                matrix = f"{name[sums.args[1]]}[{sums_at}.stage]"
                code(f"Gemms::accumulate({name[sums]}, weights_{name[sums]}, {matrix});")
            code("Gemms::commit();")

    def _pin_sums(self) -> None:
        for name in map(self.name.get, self.levels.accumulates):
            self.code(f"Gemms::pin({name}), Gemms::pin(weights_{name}.words);")

    def _end_sums(self, at: str) -> None:
        self.code("Gemms::wait<0>();")
        self._pin_sums()
        self._each("release", self.second, at)

    # Between the GEMMs

    def _scores(self, pending: int, is_first: bool = False) -> None:
        """From the products to the weights. The sums of the visit before may be `pending`."""
        code, levels, terms = self.code, self.levels, self.levels.terms
        code(f"Gemms::wait<{pending}>();", *(f"Gemms::pin({self.name[x]});" for x in self.products))
        code("pipeline.release_resident(note);")
        done, held = self.first - self.second, {0} if levels.staged else set()
        self._each("release", done - held, "at")
        code(*(f"f32 next_{self.name[x]}[{self.half}];" for x in levels.accumulates))
        if terms:
            code(f"f32 {self.name[terms]}[{self.half}];")
            self._by_kind(terms.args, lambda texts: code(f"{self.name[terms]}[n] = {texts[0]};"))
            code(f"softmax.exponentiate({self.name[terms]}, {self.rate});")
            self._rescale([f"partial_{self.name[x]}" for x in levels.reductions if not is_first])
        self._by_kind(levels.roots, self._keep, is_last=True)
        self._each("release", done & held, "at")
        if pending:
            self._end_sums("before")
        if terms:
            self._rescale([self.name[x] for x in levels.accumulates if not is_first])
            self._set_weights()

    def _set_weights(self) -> None:
        for name in map(self.name.get, self.levels.accumulates):
            self.code(f"weights_{name}.set(next_{name});")

    def _rescale(self, arrays: list[str]) -> None:
        self.code(*(f"sw::scale_rows({x}, softmax.factors);" for x in arrays))

    def _keep(self, texts: list[str]) -> None:
        rest = iter(texts)
        for sums in self.levels.accumulates:
            self.code(f"next_{self.name[sums]}[n] = {next(rest)};")
        for total in self.levels.reductions:
            own = f"partial_{self.name[total]}[n % 4]"
            self.code(
                f"{own} = sw::{'add' if total.op == 'sum' else total.op}({own}, {next(rest)});"
            )
        for write in self.levels.additions:
            self._add_to_table(write)

    def _add_to_table(self, write: Write) -> None:
        s, name, value = self.s, self.name[write], self.s.known[write.args[0]]
        wanted = f"top + 8 * r < {s.printer.size(self.row.extent)} && is_inside"
        if s.is_dense_along(write, self.column, 2):
            self.code(f"{name}[c] = {value};")
            self.code(f"if (c) sw::deposit<2>({s.address(write)} - 1, {name}, {wanted});")
        else:
            self.code(
                f"if ({wanted} && {value} != 0.0f) sw::atomic_add({s.address(write)}, {value});"
            )

    def _by_kind(
        self, roots: Sequence[Value], keep: Callable[[list[str]], None], is_last: bool = False
    ) -> None:
        """One loop for partial blocks, and one for full ones, which pay nothing for the mask."""
        terms = [self.levels.terms] if is_last and self.levels.terms else []
        is_masked = any(isinstance(x, Visible) for x in self.kernel.needed(roots, terms))
        kinds = {"if (note.flags & sw::PARTIAL)": True, "else": False}
        for head, is_partial in (kinds if is_masked else {"": self.is_ragged}).items():
            with self.s.scope(head):
                self._over_scores(roots, keep, terms, is_partial)
                if is_last and not terms:
                    self._set_weights()

    def _over_scores(
        self,
        roots: Sequence[Value],
        keep: Callable[[list[str]], None],
        terms: Sequence[Value],
        is_partial: bool,
    ) -> None:
        s, code, levels = self.s, self.code, self.levels
        s.place(self.group, "note.group()")
        for value in (*self.products, *terms):
            s.bind(value, f"{self.name[value]}[n]")
        if is_partial:
            length = s.printer.size(self.column.extent)
            code(f"const I limit = note.flags & sw::HIDDEN ? 0 : {length};")
        else:
            s.known.update(dict.fromkeys(self.kernel.each(Visible), "true"))
        for value in levels.by_row:
            s.bind(value, f"row_{self.name[value]}[r]")
        for value in levels.staged:
            s.bind(value, f"{value.dtype}(both_{self.name[value]}.own[c])")
        is_clamped = is_partial and self.is_ragged
        with s.scope(UNROLLED.format("j", self.config.columns // 8)):
            code("const I left = note.column + pair + 8 * j;")
            for value in levels.staged:
                name, kind = self.name[value], f"sw::Two<{staged_type(value)}>"
                place = f"staged_{name} + at.stage * {self.config.columns} + pair + 8 * j"
                code(f"const auto both_{name} = *({kind}*)({place});")
            with self._rows(), self._pairs(roots, self.column, "note.column + pair", is_clamped):
                edge = "left + c < limit" if self.is_ragged else "limit != 0"
                code(f"const bool is_inside = {edge if is_partial else 'true'};")
                keep(s.compute(roots))

    @contextmanager
    def _rows(self) -> Iterator[None]:
        with self.s.scope(UNROLLED.format("r", 2)):
            length = self.row.extent.constant
            self.s.place(self.row, "top + 8 * r", not length or length % self.config.rows != 0)
            yield

    @contextmanager
    def _pairs(
        self, roots: Iterable[Value], axis: Axis, start: str, is_clamped: bool
    ) -> Iterator[None]:
        """The loop over two neighbours along an axis. Where it can, it loads them together."""
        s = self.s
        self.code(*(f"f32 {self.name[write]}[2];" for write in self.levels.additions))
        for load in self.kernel.needed(roots, s.known):
            if isinstance(load, Load) and not load.masked and s.is_dense_along(load, axis, 2):
                if not all(isinstance(x, Bind) and x in s.known for x in load.args):
                    continue
                last = s.printer.size(axis.extent - 2)
                # Past a pointer, the unrolled steps become the instructions' own offsets.
                s.printer.atoms[axis] = (
                    f"sw::min(I({start} + 8 * j), I({last}))" if is_clamped else f"I({start})"
                )
                place = s.address(load) + ("" if is_clamped else " + 8 * j")
                self.code(f"const auto both_{self.name[load]} = sw::load<2>({place}, 1);")
                s.bind(load, f"both_{self.name[load]}[c]")
        with s.scope(UNROLLED.format("c", 2)):
            self.code("const int n = 4 * j + 2 * r + c;")
            s.place(axis, f"{start} + 8 * j + c", is_clamped)
            yield

    # After the last visit

    def _finish(self) -> None:
        s, code, levels = self.s, self.code, self.levels
        writes = [write for write in self.kernel.writes if write.level is Level.ROW]
        with self._rows():
            code(f"const bool is_inside = top + 8 * r < {s.printer.size(self.row.extent)};")
            s.known.update(dict.fromkeys(levels.tops, "softmax.top[r]"))
            for total in levels.reductions:
                own, op = f"partial_{self.name[total]}", "add" if total.op == "sum" else total.op
                both = f"sw::{op}({own}[2 * r], {own}[2 * r + 1])"
                code(f"const f32 {self.name[total]} = sw::over_row<{reducer(total)}>({both});")
                s.bind(total, self.name[total])
            depths, varies = frozenset(self.kernel.depths), self.kernel.varies_with
            s.known.update({x: f"{self.name[x]}[n]" for x in levels.accumulates})
            needed = self.kernel.needed((x for write in writes for x in write.args), s.known)
            s.compute(x for x in needed if not varies[x] & depths)
            for write in writes:
                sums = (x.axis for x in self.kernel.needed([write]) if isinstance(x, Accumulate))
                if axis := next(sums, None):
                    self._write_line(write, axis)
                else:
                    self._write_one(write, "is_inside && pair == 0")

    def _write_one(self, write: Write, wanted: str) -> None:
        value, address = self.s.compute(write.args)[0], self.s.address(write)
        if write.combine:
            self.code(f"if ({wanted}) sw::atomic_add({address}, {value});")
        else:
            self.code(f"sw::store_one({address}, {value}, {wanted});")

    def _write_line(self, write: Write, axis: Axis) -> None:
        s, width, dtype = self.s, axis.extent.hint, self.kernel.buffers[write.slot].dtype
        depth = round_up(width, 16)
        is_packed = dtype.is_float and dtype.size == 2 and s.is_dense_along(write, axis, 8)
        with s.scope():
            self.code(f"f32 line[{depth // 2}];")
            with (
                s.scope(UNROLLED.format("j", depth // 8)),
                self._pairs(write.args, axis, "pair", width < depth),
            ):
                if is_packed:
                    self.code(f"line[n] = {s.compute(write.args)[0]};")
                else:
                    self._write_one(write, f"is_inside && pair + 8 * j + c < {width}")
            if is_packed:
                s.place(axis, "0")
                self.code(f"sw::store_row({s.address(write)}, line, r, {width}, is_inside);")
