"""Tries a traced graph at sizes of 0 and 1. torch traces as if each varying size were at least 2.

A branch on such a size, a `squeeze` or a slice then leaves no guard, so the graph is run and
compared with the model.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from spotweld.aot import autocast
from spotweld.aot.records import without_folders
from spotweld.aot.shapes import Shapes, expression, value_at
from spotweld.aot.tracing import Traced
from spotweld.errors import ExportError
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.translate import origin_of
from spotweld.torch_shim import exporting

Point = dict[Any, Any]  # a value for each symbol
# From the tensors among the arguments, to the results and to what has replaced some buffers.
Model = Callable[[list[torch.Tensor]], tuple[Any, dict[Hashable, torch.Tensor]]]
_MOST_COMBINED = 3  # symbols, of which every combination is tried
_MOST_BRANCHES = 8  # that are searched for further branches
_LARGEST_TRIED = 1 << 16
# Relative errors that prove nothing, by the graph's narrowest type. The exported program calls
# the model's own kernels, but the decomposed graph rounds in other places.
_ALLOWED = {
    torch.bfloat16: (2e-2, 0.25), torch.float16: (3e-3, 0.25), torch.float32: (1e-5, 1e-3),
    torch.float64: (1e-12, 1e-6),
}  # fmt: skip
# Parts of a softmax and of a norm. On an empty tensor they fail or warn, though the whole does not.
_OVER_NOTHING = aten.amax.default, aten.var_mean.correction
_MARGIN = 8  # times the error at the traced sizes


class _Differs(Exception):
    """The graph is not the model at these sizes."""


class _ModelFails(Exception):
    pass


class _Refuses(Exception):
    """The package would refuse these values, which says nothing of others."""


@dataclass(frozen=True)
class _Gap:
    """Between a result and the model's: root mean squares, and the ratio that is allowed."""

    error: float
    scale: float
    allowed: float

    def is_small(self, usual: _Gap | None = None) -> bool:
        """A result that cancels at this size is measured against its usual magnitude."""
        usual = usual or _Gap(0, 0, 0)
        scale = max(self.scale, usual.scale)
        noise = _MARGIN * usual.error / usual.scale if usual.scale else 0
        return self.error <= max(self.allowed, noise) * scale


def eager_model(module: torch.nn.Module, arguments: Any, state: autocast.State) -> Model:
    owner: Any = getattr(module.forward, "__self__", None)  # of a method that stands for a module
    owner = owner if isinstance(owner, torch.nn.Module) else module

    def call(tensors: list[torch.Tensor]) -> Any:
        given = iter(tensors)
        args, kwargs = exporting.map_tensors(lambda _: next(given), arguments)
        with _restoring(owner), autocast.set_to(state):
            before = dict(owner.named_buffers(remove_duplicate=False))
            results = module(*args, **kwargs)
            after = dict(owner.named_buffers(remove_duplicate=False))
            changed = (name for name in before if after.get(name, before[name]) is not before[name])
            return results, {exporting.memory_key(before[name]): after[name] for name in changed}

    return call


def _as_model(program: Any) -> Model:
    """Its Python is gone, but its operators still look at the real sizes."""
    stored, signature = {**program.state_dict, **program.constants}, program.graph_signature

    def call(tensors: list[torch.Tensor]) -> Any:
        given = iter(tensors)
        inputs: list[Any] = [
            stored.get(spec.target) if spec.kind.name != "USER_INPUT"
            else next(given) if isinstance(example(node), torch.Tensor) else example(node)
            for spec, node in zip(
                signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
            )
        ]  # fmt: skip
        results = fx.Interpreter(program.graph_module).run(*inputs, enable_io_processing=False)
        returned, rebound = [], {}
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind.name == "USER_OUTPUT":
                returned.append(result)
            elif spec.kind.name == "USER_INPUT_MUTATION":
                inputs[[own.arg.name for own in signature.input_specs].index(spec.target)].copy_(
                    result
                )
            elif spec.target in stored:
                rebound[exporting.memory_key(stored[spec.target])] = result
        return returned, rebound

    return call


@contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
    """What a module remembers of a call, such as a table for its length, must not outlast it."""
    tables = [vars(own) for own in module.modules()]
    tables += [x for table in tables for x in table.values() if isinstance(x, dict | list)]
    before = [table.copy() for table in tables]
    try:
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            if _identities(table) != _identities(old):  # another thread may be using the module
                table.clear()
                table.update(old) if isinstance(table, dict) else table.extend(old)


def _identities(table: dict[Any, Any] | list[Any]) -> list[int]:
    return list(map(id, table.values() if isinstance(table, dict) else table))


class _AtPoint(fx.Interpreter):
    """Runs the graph, and requires the sizes that the package would compute."""

    def __init__(self, module: fx.GraphModule, point: Point) -> None:
        super().__init__(module)
        self.point, self.extra_traceback = dict(point), False

    def run_node(self, node: fx.Node) -> Any:
        traced = example(node)
        try:
            # torch may have simplified a size for larger ones.
            if isinstance(traced, torch.SymInt) and self._knows(traced):
                return int(expression(traced).xreplace(self.point))
            if node.target is aten.view.default:  # strides mean nothing at these sizes
                result = torch.reshape(*self.fetch_args_kwargs_from_env(node)[0])
            elif node.target in _OVER_NOTHING and not self.env[node.args[0]].numel():
                result = exporting.map_tensors(self._undefined, traced)
            else:
                result = super().run_node(node)
        except Exception as error:
            if node.target is aten._assert_scalar.default:
                raise _Refuses from None
            raise _Differs(f"{_title(node)} fails as it was traced ({_gist(error)})") from None
        for own, real in zip(_sizes_in(traced), _sizes_in(result), strict=False):
            if not self._knows(own) and expression(own).is_Symbol:  # it depends on data
                self.point[expression(own)] = sympy.Integer(real)
        if isinstance(traced, torch.Tensor):
            wanted = tuple(value_at(expression(size), self.point) for size in traced.shape)
            if wanted != tuple(result.shape):
                raise _Differs(
                    f"{_title(node)} gives the shape {tuple(result.shape)}, not {wanted}"
                )
        return result

    def _knows(self, size: Any) -> bool:
        return expression(size).free_symbols <= self.point.keys()

    def _undefined(self, like: torch.Tensor) -> torch.Tensor:
        shape = [int(expression(size).xreplace(self.point)) for size in like.shape]
        return torch.full(shape, math.nan, device=like.device).to(like.dtype)


def _sizes_in(value: Any) -> Sequence[Any]:
    return (
        value.shape if torch.is_tensor(value) else [value] * isinstance(value, int | torch.SymInt)
    )


def _title(node: fx.Node) -> str:
    origin = origin_of(node)
    return f"{origin.op} at {without_folders(origin.line)}" if origin.line else origin.op


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


class Trial:
    """`program` is what torch exported, and `module` the Python that it came from, if known."""

    def __init__(self, traced: Traced, shapes: Shapes, program: Any, module: Model | None) -> None:
        self.traced, self.shapes, self.module = traced, shapes, module
        self.program = _as_model(program)
        values = map(example, traced.module.graph.nodes)
        types = {x.dtype for x in values if isinstance(x, torch.Tensor)}
        self.allowed = _ALLOWED[next((t for t in _ALLOWED if t in types), torch.float64)]
        self.usual = {
            symbol: sympy.Integer(exporting.example_of(shapes.environment, symbol))
            for symbol in sorted(shapes.symbols, key=str)
        }
        self._usual_gaps: dict[bool, list[_Gap] | None] = {}

    @torch.no_grad()
    def run(self) -> None:
        """Refuses a graph that is wrong at a size of 1, and has `shapes` exclude other failures."""
        excluded: list[Point] = []
        gpus = {x.device for x in map(example, self.traced.inputs.values()) if x.is_cuda}
        for small in self._points():
            checking: Any = (
                exporting.CheckingOnTheCpu if gpus or 0 in small.values() else nullcontext
            )
            point = self.usual | small
            if not self.shapes.allows(point) or any(x.items() <= small.items() for x in excluded):
                continue
            try:
                with (
                    warnings.catch_warnings(action="ignore"),
                    checking(),
                    torch.random.fork_rng(gpus),
                ):
                    self._compare(point)
                    self._compare_other_branches(small)
            except _ModelFails as error:
                reason = f"the model fails ({error})"
            except _Differs as error:
                # Every Dim without a `min` starts at 0, so that is no promise that 0 is needed.
                if not self.shapes.is_empty(point):
                    raise self._refusal(small, error) from None
                reason = f"its trace does not hold: {error}"
            else:
                continue
            excluded.append(small)
            self.shapes.exclude(small, reason)

    def _compare_other_branches(self, small: Point) -> None:
        """At a size of 1 the model may ask about the other sizes, which its trace never did."""
        if self.module is None or 0 in small.values() or len(small) == len(self.usual):
            return
        fakes = map(example, self.traced.inputs.values())
        shapes = [[expression(size).xreplace(small) for size in x.shape] for x in fakes]
        points = [small | {x: size for x, size in self.usual.items() if x not in small}]
        for point in itertools.islice(points, _MOST_BRANCHES):  # it grows
            tensors = list(self._inputs(point, is_random=False).values())
            guards = exporting.guards_of_call(self.module, tensors, shapes)
            for at, guard in enumerate(guards):
                other = self._flipping(guard, guards[:at], point)
                if other and other not in points:
                    points.append(other)
                    try:
                        with suppress(_ModelFails):
                            self._compare(other)
                    except _Differs as error:
                        raise self._refusal(other, error) from None

    def _flipping(self, guard: Any, earlier: list[Any], point: Point) -> Point | None:
        """A small point that the package serves, where this guard is the first to fail."""
        near = [abs(int(n)) + step for n in guard.atoms(sympy.Number) for step in (-1, 0, 1)]
        sizes = {*near, *range(2, 10), *(1 << n for n in range(17))}
        sizes |= {int(size) + step for size in point.values() for step in (-1, 0, 1)}
        for symbol in sorted(guard.free_symbols & point.keys(), key=str):
            most = min(self.shapes.declared[symbol].upper, _LARGEST_TRIED)
            for size in sorted(n for n in sizes if 1 < n <= most):
                other = point | {symbol: sympy.Integer(size)}
                fails = (value_at(x, other) == sympy.false for x in (guard, *earlier))
                if next(fails) and not any(fails) and self.shapes.allows(other):
                    return other
        return None

    def _refusal(self, small: Point, error: Exception) -> ExportError:
        return ExportError(
            f"the package would be wrong where {self.shapes.point_text(small)}: {error}. torch"
            " traces as if a varying size were at least 2, and so misses a branch on a size of 1,"
            " a squeeze or a slice that it cuts short. Declare the Dim with min=2 and export that"
            " size as a package of its own, or write the model so that it treats 1 like any size"
        )

    def _points(self) -> Iterator[Point]:
        declared = self.shapes.declared
        choices = {
            symbol: [sympy.Integer(n) for n in (1, 0) if declared[symbol].lower <= n]
            for symbol in self.usual
        }
        symbols = [symbol for symbol in choices if choices[symbol]]
        counts = range(1, len(symbols) + 1) if len(symbols) <= _MOST_COMBINED else (1, len(symbols))
        for count in counts:
            for chosen in itertools.combinations(symbols, count):
                values = itertools.product(*(choices[symbol] for symbol in chosen))
                for own in itertools.islice(values, 1 << _MOST_COMBINED):
                    yield dict(zip(chosen, own, strict=True))

    def _compare(self, point: Point) -> None:
        """On the examples' values, which may hide a difference, and on random ones."""
        failures = []
        for is_random in (False, True):
            try:
                gaps = self._gaps(point, is_random)
            except _ModelFails as error:  # cutting the examples may have spoilt their indices
                failures.append(error)
                continue
            except _Refuses:
                continue
            except _Differs:
                if self._gaps_when_usual(is_random) is not None:
                    raise
                continue
            if all(gap.is_small() for gap in gaps):
                continue
            usual = self._gaps_when_usual(is_random)
            if usual and not all(map(_Gap.is_small, gaps, usual)):
                raise _Differs("the model gives other values than its trace")
        if len(failures) == 2 and any(self._gaps_when_usual(x) is not None for x in (False, True)):
            raise failures[0]

    def _gaps_when_usual(self, is_random: bool) -> list[_Gap] | None:
        """None if the graph and the model cannot be compared even at the traced sizes."""
        if is_random not in self._usual_gaps:
            try:
                self._usual_gaps[is_random] = self._gaps(self.usual, is_random)
            except (_Differs, _ModelFails, _Refuses):
                self._usual_gaps[is_random] = None
        return self._usual_gaps[is_random]

    def _gaps(self, point: Point, is_random: bool) -> list[_Gap]:
        """Of each result, and of each argument after the call."""
        traced, inputs = self.traced, self._inputs(point, is_random)
        try:
            wanted = self._outcome(self.module or self.program, inputs)
        except Exception as error:
            raise _ModelFails(_gist(error)) from None
        given = inputs | {weight.node: weight.tensor for weight in traced.weights}
        _restart_draws(inputs)
        got = _AtPoint(traced.module, point).run(initial_env=given, enable_io_processing=False)
        after = inputs | dict(zip(traced.updates, got, strict=False))  # and then the state
        got = [*got[len(traced.updates) :], *after.values()]
        if len(got) != len(wanted):
            raise _Differs("the model gives other results than its trace")
        gaps = [_gap(*pair, self.allowed[1]) for pair in zip(got, wanted, strict=True)]
        # Another rounding may change an argmax or a comparison altogether.
        is_real = (torch.is_tensor(x) and x.is_floating_point() for x in wanted)
        gaps = list(itertools.compress(gaps, is_real))
        if self.module is None:
            return gaps
        try:
            got = self._outcome(self.program, inputs)
        except Exception as error:
            raise _Differs(f"its trace fails ({_gist(error)})") from None
        return gaps + [_gap(*pair, self.allowed[0]) for pair in zip(got, wanted, strict=True)]

    def _outcome(self, model: Model, inputs: dict[fx.Node, torch.Tensor]) -> list[Any]:
        """The results, the arguments and the state. The model's own state stays as it was."""
        copies, changed = [x.clone() for x in inputs.values()], self.traced.changed
        before = {weight.node: weight.tensor.clone() for weight in changed}
        try:
            _restart_draws(inputs)
            results, rebound = model(copies)
            after = {w.node: rebound.get(w.key, w.tensor).clone() for w in changed}
            results = exporting.map_tensors(torch.clone, exporting.tree_leaves(results))
            return [*results, *copies, *(after[x] for x in self.traced.updates if x in after)]
        finally:
            for weight in changed:
                weight.tensor.data.copy_(before[weight.node])

    def _inputs(self, point: Point, is_random: bool) -> dict[fx.Node, torch.Tensor]:
        generator, made = torch.Generator().manual_seed(0), {}
        for node, given in itertools.zip_longest(self.traced.inputs.values(), self.traced.examples):
            fake = example(node)
            shape = [int(expression(size).xreplace(point)) for size in fake.shape]
            if is_random and fake.is_floating_point():
                value = torch.randn(shape, generator=generator)
            elif is_random or given is None or given.is_meta or not given.numel():
                value = torch.full(shape, int(not is_random or fake.dtype is torch.bool))
            else:
                value = _resized(given.detach(), shape)
            # A slice's dimension of size one may have a stride with a symbol of its own.
            steps = zip(fake.shape, fake.stride(), strict=True)
            strides = [
                1 if expression(n) == 1 else int(expression(x).xreplace(point)) for n, x in steps
            ]
            device = "cpu" if fake.is_meta else fake.device
            empty = torch.empty_strided(shape, strides, dtype=fake.dtype, device=device)
            made[node] = empty.copy_(value)
        return made


def _restart_draws(inputs: dict[fx.Node, torch.Tensor]) -> None:
    torch.default_generator.manual_seed(0)
    for gpu in {x.get_device() for x in inputs.values() if x.is_cuda}:
        torch.cuda.default_generators[gpu].manual_seed(0)


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            positions = torch.arange(size, device=tensor.device) % tensor.shape[dim]
            tensor = tensor.index_select(dim, positions)
    return tensor


def _gap(got: Any, wanted: Any, allowed: float) -> _Gap:
    if not (torch.is_tensor(got) and torch.is_tensor(wanted)):
        if torch.is_tensor(got) or torch.is_tensor(wanted) or got != wanted:
            raise _Differs("the model gives other results than its trace")
        return _Gap(0, 0, allowed)
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        raise _Differs(
            f"the model gives {wanted.dtype} of shape {tuple(wanted.shape)}, but its trace"
            f" {got.dtype} of shape {tuple(got.shape)}"
        )
    x, y = got.double(), wanted.double()
    agrees = torch.equal(x.isfinite(), y.isfinite())
    x, y = x.nan_to_num(0, 0, 0), y.nan_to_num(0, 0, 0)
    error, scale = (float(own.norm()) / max(own.numel(), 1) ** 0.5 for own in (x - y, y))
    return _Gap(error if agrees else math.inf, scale, allowed)
