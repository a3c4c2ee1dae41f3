"""Prints a Kernel's values for a thread's *sites*: the vectors of columns that it works on at once.

Sites are numbered `u` and lanes `l`. Nothing branches around a site that lies outside the domain:
its accesses and accumulations are predicated instead, so all threads reach every collective.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from spotweld.ir.dtypes import HALVES, DType
from spotweld.ir.index import ZERO, Axis
from spotweld.ir.kernel import (
    Access,
    Bind,
    Bisect,
    Fault,
    Guard,
    Indexed,
    Level,
    Literal,
    Load,
    Op,
    Prefix,
    Random,
    Reduction,
    Value,
    Write,
    stride_along,
)
from spotweld.ir.ops import identity
from spotweld.targets.cuda.codegen.function import UNROLLED, Function
from spotweld.targets.cuda.codegen.precision import namespaces
from spotweld.targets.cuda.codegen.saturation import unclamped
from spotweld.targets.cuda.codegen.windows import Piece, assemblies
from spotweld.targets.cuda.vectorization import FlatKernel, Spread, VectorFacts
from spotweld.targets.printer import fold_type, literal, reducer

Known = dict[Value, str]  # the text of each value that is at hand


@dataclass(frozen=True)
class Batch:
    """Some sites, and what to do at each."""

    count: int
    place: Callable[[], None]  # defines `first`, the site's first column, and `ok`
    ragged: bool = False
    goals: Sequence[Value] = ()
    sums: Mapping[Value, str] = field(default_factory=dict)  # the accumulator that each feeds
    keep: Collection[Value] = ()  # stay known afterwards
    staged: Mapping[Value, str] = field(default_factory=dict)  # loads that come from elsewhere
    runs: Mapping[Write, str] = field(default_factory=dict)  # where scatter-adds wait for more
    each_lane: Callable[[Known], None] | None = None
    each_site: Callable[[Known], None] | None = None


@dataclass
class _Step:
    """What can be done at a site before its next segment reductions and scans."""

    values: list[Value] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    collectives: list[Reduction | Prefix] = field(default_factory=list)  # that end it
    used_later: set[Value] = field(default_factory=set)
    is_last: bool = False


def _steps(todo: Sequence[Value], batch: Batch) -> list[_Step]:
    number: dict[Value, int] = {}
    for value in todo:
        waits = isinstance(value, Reduction | Prefix)
        number[value] = max((number.get(arg, 0) for arg in value.args), default=0) + waits
    steps = [_Step() for _ in range(max(number.values(), default=0) + 1)]
    for value, n in number.items():
        if isinstance(value, Reduction | Prefix):
            steps[n - 1].collectives.append(value)
        elif isinstance(value, Write):
            steps[n].writes.append(value)
        else:
            steps[n].values.append(value)
        for earlier in steps[:n]:
            earlier.used_later.update(value.args)
    for earlier in steps[:-1]:
        earlier.used_later.update(arg for value in batch.sums for arg in value.args)
    steps[-1].is_last = True
    return steps


class VectorCodegen:
    def __init__(self, function: Function, flat: FlatKernel, facts: VectorFacts) -> None:
        self.function, self.flat, self.kernel = function, flat, flat.kernel
        self.vector, self.moving_levels = facts.vector, facts.moving_levels
        self.code, self.printer = function.code, function.printer
        self.spread = dict(zip(self.kernel.body, facts.spreads, strict=True))
        self.names = {value: f"v{i}" for i, value in enumerate(self.kernel.body)}
        self.namespaces = namespaces(self.kernel, function.config.numerics)
        self.unaligned = {self.kernel.body[place] for place in facts.unaligned}
        self.shifted = {self.kernel.body[place] for place in facts.shifted}
        windows = {self.kernel.body[place]: window for place, window in facts.windows}
        aligned = {v: s for v, s in self.spread.items() if v not in self.shifted}
        self.windows = assemblies(flat, windows, aligned, self.vector)
        self._sure_lanes = {self.kernel.body[place]: lanes for place, lanes in facts.sure_lanes}
        self._bundles = {self.kernel.body[place]: bundled for place, bundled in facts.bundles}
        self._chunks = {x.first: Value(dtype=DType.OPAQUE) for x in self._bundles.values()}
        self._pieces: dict[Piece, str] = {}  # that the current site has loaded
        self.scan_width = "32"
        self.wide_row = ""  # the row in 64 bits, where sites lie at constant distances from it
        self._kept: dict[Value, str] = {}  # the latest array for each value
        self._zeroed: set[Value] = set()  # loads that, as last printed, give zero where masked

    def scalars(self, roots: Sequence[Value], known: Known, axes: Sequence[Axis], ok: str) -> None:
        """Compute whatever `roots` need that does not vary with `axes`."""
        for value in self.kernel.needed(roots, known):
            if self.kernel.varies_with[value].isdisjoint(axes) and not isinstance(value, Write):
                self._define(value, known, ok)

    def write_scalar(self, write: Write, known: Known, ok: str) -> None:
        address, value = self._lane_address(write, known), known[write.args[0]]
        if write.combine:
            kind = fold_type(write.combine, write.dtype)
            self.code(f"sw::combine<{kind}>({address}, {value}, {ok});")
        else:
            self.code(f"sw::store_one({address}, {value}, {ok});")

    def address(self, access: Access, known: Known) -> str:
        """Terms that are added on their own leave constant distances between sites, or taps."""
        rest, columns, apart = self.flat.index[access], self.flat.columns, []
        if columns.axes:
            others = rest - columns.counts[-1].expr
            if others.axes.isdisjoint((*columns.axes, *columns.counts)):
                rest, apart = others, [columns.counts[-1].name]
        if self.wide_row and len(self.flat.rows.axes) == 1:
            (row,) = self.flat.rows.counts
            if step := (stride_along(rest, row) or ZERO).constant:
                rest -= row.expr * step
                apart.append(f"{self.wide_row} * {step}")
        if rest.axes and (shift := rest.by_axes().get((), ZERO).constant):
            rest -= shift
            apart.append(str(shift))
        self._name_lookups(access, known)
        terms = [self.printer.index(rest), *apart]
        return " + ".join([f"p{access.slot}", *terms])

    def _lane_address(self, access: Access, known: Known) -> str:
        if access in self.unaligned:
            return f"at_{self.names[access]} + l"
        return self.address(access, known)

    def partial_access(self, access: Access, known: Known, lanes: str = "lanes") -> str:
        """The arguments for reading a vector of which only `lanes` are wanted."""
        span = self.function.size(self.kernel.buffers[access.slot].span)
        inside = f"sw::fits<{self.vector}>(I({self.position(access, known)}), I({span}))"
        return f"{self.address(access, known)}, {lanes}, {inside}"

    def shifted_load(self, load: Load, known: Known) -> str:
        """Nothing uses what a masked lane holds, so the buffer's ends are limit enough."""
        span = self.function.size(self.kernel.buffers[load.slot].span)
        has_one_mask = load.masked and self.spread[load.args[0]] is Spread.UNIFORM
        wanted = f"ok && {known[load.args[0]]}" if has_one_mask else "ok"
        place = f"p{load.slot}, I({self.position(load, known)}), I({span})"
        return f"sw::load_shifted<{self.vector}>({place}, {wanted})"

    def lane_mask(self, ragged: bool) -> str:
        if not ragged:
            return f"ok ? {2**self.vector - 1}u : 0u"
        columns = self.function.size(self.kernel.extents[2])
        return f"sw::lanes_inside<{self.vector}>(first, I({columns}), ok)"

    def needs(self, batch: Batch, known: Collection[Value]) -> list[Value]:
        return self.kernel.needed([*batch.goals, *(x for v in batch.sums for x in v.args)], known)

    def early_loads(self, values: Sequence[Value]) -> list[Value]:
        """The loads that wait for no collective, so that they can all be in flight together."""
        late: set[Value] = set()
        for value in values:
            if isinstance(value, Reduction | Prefix) or not late.isdisjoint(value.args):
                late.add(value)
        return [value for value in values if isinstance(value, Load) and value not in late]

    def run_loads_first(self, batch: Batch, known: Known) -> None:
        """The compiler cannot move a load in front of a store by itself."""
        local = dict(known)
        loads = [v for v in self.early_loads(self.needs(batch, known)) if v not in batch.staged]
        if batch.count > 1 and loads:
            self.run(Batch(batch.count, batch.place, batch.ragged, loads, keep=loads), local)
        self.run(batch, local)
        known |= {value: local[value] for value in batch.keep}

    def run(self, batch: Batch, known: Known) -> None:
        todo = self.needs(batch, known)
        kept = {
            value: self._declare_kept(value, batch.count) for value in todo if value in batch.keep
        }
        with self.code.block(UNROLLED.format("u", batch.count)):
            batch.place()
            self.function.coordinates(self.flat.columns, "first")
            if batch.ragged:
                self.code(f"const u32 lanes = {self.lane_mask(True)};")
            local, self._pieces = dict(known), {}
            for step in _steps(todo, batch):
                self._step(step, batch, local)
            if batch.each_site:
                batch.each_site(local)
        known |= kept

    def _declare_kept(self, value: Value, count: int) -> str:
        name = self._kept[value] = f"kept{len(self.code.lines)}_{self.names[value]}"
        if self.spread[value] is Spread.UNIFORM:
            self.code(f"{value.dtype} {name}[{count}];")
            return f"{name}[u]"
        if isinstance(value, Load) and self.spread[value] is Spread.PACKED:
            self.code(f"{self.pack_type(value)} {name}[{count}];")
        else:
            self.code(f"{value.dtype} {name}[{count}][{self.vector}];")
        return f"{name}[u][l]"

    def pack_type(self, load: Load) -> str:
        dtype = self.kernel.buffers[load.slot].dtype
        if window := self.windows.get(load):
            picks = f"0x{bytes(window.picks[::-1]).hex()}ull"
            return f"sw::Window<{dtype}, {window.chunk}, {len(window.pieces)}, {picks}>"
        return f"sw::Pack<{dtype}, {self.vector}>"

    def _step(self, step: _Step, batch: Batch, known: Known) -> None:
        """First what all lanes share, then each lane, then wide stores and collectives."""
        code, vector = self.code, self.vector
        per_lane = [value for value in step.values if self.spread[value] is Spread.LANES]
        for value in (value for value in step.values if value not in per_lane):
            self._define_for_site(value, known, batch, "lanes != 0" if batch.ragged else "ok")
        for value in (*per_lane, *step.writes):
            if isinstance(value, Access) and value in self.unaligned:
                code(f"auto* const at_{self.names[value]} = {self.address(value, known)};")
        packed = [write for write in step.writes if self.spread[write] is Spread.PACKED]
        lasting = [value for value in per_lane if value in step.used_later]
        for value in (*packed, *lasting, *step.collectives):
            if isinstance(value, Reduction):
                code(f"auto part_{self.names[value]} = {reducer(value)}::empty();")
            else:
                code(f"{value.dtype} all_{self.names[value]}[{vector}];")

        start, outer = len(code.lines), dict(self.printer.atoms)
        with code.block(UNROLLED.format("l", vector)):
            own = self._lane(step, batch, dict(known), per_lane)
            code(*(f"all_{self.names[value]}[l] = {own[value]};" for value in lasting))
            sources = {x: unclamped(self.kernel, x) for x in packed if not batch.ragged}
            saturated = {x: source for x, source in sources.items() if source and source in own}
            for write in packed:
                code(f"all_{self.names[write]}[l] = {own[saturated.get(write, write.args[0])]};")
        self.printer.atoms = outer
        if len(code.lines) == start + 2:
            del code.lines[start:]
        for value, total in batch.sums.items() if step.is_last else ():
            if largest := self._largest_half(value, batch, known):
                code(f"if (ok) {total}.add({largest});")
        known |= {value: f"all_{self.names[value]}[l]" for value in lasting}

        for write in step.writes:
            if write in packed and write in batch.runs:
                given = f"{self.address(write, known)}, all_{self.names[write]}"
                code(f"{batch.runs[write]}[0].add({given}, {self.lane_mask(batch.ragged)});")
            elif write in packed:
                verb = "deposit" if write.combine else "store"
                store, where = (f"{verb}_lanes", "lanes") if batch.ragged else (verb, "ok")
                address, form = self.address(write, known), ", true" * (write in saturated)
                code(f"sw::{store}<{vector}{form}>({address}, all_{self.names[write]}, {where});")
            elif write.level is Level.SEGMENT:
                self.write_scalar(write, known, f"ok && first % {self.kernel.segment} == 0")
        for value in step.collectives:
            self._finish_collective(value, known, value in batch.keep)

    def _largest_half(self, total: Value, batch: Batch, known: Known) -> str | None:
        """A site's term of a row's maximum, if that can be taken before its halves are unpacked."""
        if not isinstance(total, Reduction) or (total.op, total.level) != ("max", Level.ROW):
            return None
        (term,) = total.args
        is_magnitude = isinstance(term, Op) and term.op == "abs"
        load = term.args[0] if is_magnitude else term
        if batch.ragged or not isinstance(load, Load) or load in self.windows:
            return None
        is_half = self.kernel.buffers[load.slot].dtype in HALVES
        if not is_half or self.spread[load] is not Spread.PACKED:
            return None
        return f"sw::largest<{is_magnitude:d}>({known[load].removesuffix('[l]')})"

    def _lane(self, step: _Step, batch: Batch, known: Known, values: list[Value]) -> Known:
        ok = "(lanes & 1 << l)" if batch.ragged else "ok"
        writes = [write for write in step.writes if self.spread[write] is not Spread.PACKED]
        writes = [write for write in writes if write.level is not Level.SEGMENT]
        indexed = {value for value in (*values, *writes) if isinstance(value, Indexed)}
        if self.vector > 1 and indexed - self.unaligned:
            self.function.coordinates(self.flat.columns, "first + l", self.moving_levels)
        for value in values:
            self._define(value, known, ok)
            if value in batch.keep:
                self.code(f"{self._kept[value]}[u][l] = {known[value]};")
        for write in filter(batch.runs.__contains__, writes):
            given = f"{self._lane_address(write, known)}, {{{known[write.args[0]]}}}, bool({ok})"
            self.code(f"{batch.runs[write]}[l].add({given});")
        self._write_scalars([write for write in writes if write not in batch.runs], known, ok)
        for value in step.collectives:
            self._feed_collective(value, known[value.args[0]], ok)
        if step.is_last:
            for value, total in batch.sums.items():
                if not self._largest_half(value, batch, known):
                    self.code(f"if ({ok}) {total}.add({', '.join(known[x] for x in value.args)});")
            if batch.each_lane:
                batch.each_lane(known)
        return known

    def _write_scalars(self, writes: list[Write], known: Known, ok: str) -> None:
        """Those that fill an aligned chunk together take one store."""
        for write in writes:
            first, width, lane = self._bundles.get(write, (None, 0, 0))
            own = [x for x in writes if x in self._bundles and self._bundles[x].first == first]
            if not width or len(own) < width:
                self.write_scalar(write, known, ok)
            elif lane == 0:
                values = (known[x.args[0]] for x in sorted(own, key=self._bundles.__getitem__))
                address = self._lane_address(write, known)
                self.code(f"sw::store<{width}>({address}, {{{', '.join(values)}}}, {ok});")

    def _keep_lanes(self, value: Value, known: Known) -> None:
        loop = UNROLLED.format("l", self.vector)
        self.code(f"{loop} {self._kept[value]}[u][l] = {known[value]};")

    def _feed_collective(self, value: Value, operand: str, ok: str) -> None:
        name = self.names[value]
        if isinstance(value, Prefix):
            nothing = literal(identity(value.op, value.dtype), value.dtype)
            self.code(f"all_{name}[l] = {ok} ? {operand} : {nothing};")
        else:
            self.code(f"part_{name}.add({operand});")

    def _finish_collective(self, value: Value, known: Known, keep: bool) -> None:
        name = self.names[value]
        if isinstance(value, Prefix):
            self.code(f"sw::scan(carry_{name}, all_{name}, {self.scan_width});")
            known[value] = f"all_{name}[l]" if self.vector > 1 else f"all_{name}[0]"
        else:
            total = f"sw::across_lanes(part_{name}, {self.kernel.segment // self.vector})"
            self.code(f"const {value.dtype} {name} = {total}.result();")
            known[value] = name
        if keep and self.spread[value] is Spread.UNIFORM:
            self.code(f"{self._kept[value]}[u] = {known[value]};")
        elif keep:
            self._keep_lanes(value, known)

    def _define_for_site(self, value: Value, known: Known, batch: Batch, ok: str) -> None:
        name, vector = self.names[value], self.vector
        self._zeroed.discard(value)
        if value in batch.staged:
            self.code(f"const auto {name} = {batch.staged[value]};")
            known[value] = f"{name}[{'l' if vector > 1 else 0}]"
        elif self.spread[value] is Spread.UNIFORM:
            self._define(value, known, ok)
        elif isinstance(value, Load) and value in self.windows:
            pieces = [self._piece(piece, value, known) for piece in self.windows[value].pieces]
            self.code(f"const {self.pack_type(value)} {name} = {{{{{', '.join(pieces)}}}}};")
            known[value] = f"{name}[l]"
        elif isinstance(value, Load) and value in self.shifted:
            self.code(f"const auto {name} = {self.shifted_load(value, known)};")
            known[value] = f"{name}[l]"
        elif isinstance(value, Load):
            mask = known[value.args[0]] if value.masked else ""
            wanted = f"ok && {mask}" if mask else "ok"
            if batch.ragged:
                lanes = f"{mask} ? lanes : 0" if mask else "lanes"
                loaded = f"sw::load_lanes<{vector}>({self.partial_access(value, known, lanes)})"
            else:
                loaded = f"sw::load<{vector}>({self.address(value, known)}, {wanted})"
                self._zeroed.add(value)
            self.code(f"const auto {name} = {loaded};")
            known[value] = f"{name}[l]"
        else:
            assert isinstance(value, Random)
            seed, position = known[value.args[0]], self.position(value, known)
            blocks = (f"sw::philox({seed}, u64({position}) / 4 + {n})" for n in range(vector // 4))
            self.code(f"const sw::RandomBlock {name}[] = {{{', '.join(blocks)}}};")
            known[value] = f"i32({name}[l / 4].words[l % 4])"
            if value in batch.keep:
                self._keep_lanes(value, known)
            return
        if value in batch.keep:
            self.code(f"{self._kept[value]}[u] = {name};")

    def _piece(self, piece: Piece, load: Load, known: Known) -> str:
        if piece not in self._pieces:
            self._name_lookups(load, known)
            start = self.printer.index(piece.chunk_start + piece.skipped)
            mask, *others = piece.masks
            if None in piece.masks:
                wanted = "ok"
            elif mask and not others and self.spread[mask] is Spread.UNIFORM:
                wanted = f"ok && {known[mask]}"
            else:  # nothing uses what a masked lane holds, so the buffer's ends are limit enough
                span = self.function.size(self.kernel.buffers[piece.slot].span)
                wanted = f"ok && sw::fits<{piece.width}>(I({start}), I({span}))"
            name = self._pieces[piece] = f"piece{len(self._pieces)}"
            loader = f"sw::load_front<{piece.width}, {self.windows[load].chunk}>"
            self.code(f"const auto {name} = {loader}(p{piece.slot} + {start}, {wanted});")
        return self._pieces[piece]

    def _define(self, value: Value, known: Known, ok: str) -> None:
        """One scalar. Unless `ok` holds, it touches no memory and raises no fault."""
        operands = [known[arg] for arg in value.args]
        if isinstance(value, Guard):
            kind = "probability" if value.fault is Fault.PROBABILITY else "index"
            self.code(f"if ({ok} && !{operands[1]}) sw::fail_on_{kind}();")
            text = operands[0]
        elif isinstance(value, Bind):
            text = operands[0]
        elif self._pads_with_zeros(value):
            text = operands[1]
        elif isinstance(value, Bisect):
            row, length = self.address(value, known), f"{ok} ? {operands[1]} : 0"
            text = f"sw::bisect<{value.right:d}, I>({row}, {operands[0]}, {length})"
        elif isinstance(value, Load):
            wanted = f"{ok} && {operands[0]}" if value.masked else ok
            text = self._element(value, known, wanted)
        elif isinstance(value, Random):
            text = f"sw::random({operands[0]}, I({self.position(value, known)}))"
        elif isinstance(value, Indexed):
            self._name_lookups(value, known)
            text = self.printer.scalar(replace(value, index=self.flat.index[value]), operands)
            if value in self._sure_lanes:
                text = f"({self._sure_lanes[value]} >> l & 1) || {text}"
        else:
            text = self.printer.scalar(value, operands, self._namespace(value))
        known[value] = self.names[value]
        self.code(f"const {value.dtype} {known[value]} = {text};")

    def _pads_with_zeros(self, value: Value) -> bool:
        """Whether it chooses between a load and the zero that the load's mask leaves anyway."""
        if not (isinstance(value, Op) and value.op == "where"):
            return False
        mask, load, fill = value.args
        is_zero = isinstance(fill, Literal) and str(fill.value) in ("0", "0.0", "False")
        return is_zero and load in self._zeroed and load.args[:1] == (mask,)

    def _element(self, load: Load, known: Known, wanted: str) -> str:
        address = self._lane_address(load, known)
        if load not in self._bundles:
            self._zeroed.add(load)
            return f"sw::load<1>({address}, {wanted})[0]"
        first, width, lane = self._bundles[load]
        if (chunk := self._chunks[first]) not in known:
            known[chunk] = f"chunk_{self.names[load]}"
            self.code(
                f"const auto {known[chunk]} = sw::load<{width}>({address} - {lane}, {wanted});"
            )
        return f"{known[chunk]}[{lane}]"

    def _namespace(self, value: Value) -> str:
        if value not in self.namespaces and isinstance(value, Op) and value.op == "div":
            axes, last = self.kernel.varies_with, set(self.kernel.columns[-1:])
            if value.dtype is DType.F32 and last & axes[value] - axes[value.args[1]]:
                return "sw::shared_divisor"
        return self.namespaces.get(value, "sw")

    def _name_lookups(self, value: Value, known: Known) -> None:
        self.printer.atoms |= {x.axis: f"I({known[x]})" for x in value.args if isinstance(x, Bind)}

    def position(self, value: Value, known: Known) -> str:
        self._name_lookups(value, known)
        return self.printer.index(self.flat.index[value])
