"""Seeded random programs, with arguments of awkward sizes and strides that eager accepts."""

import contextlib
import itertools
import math
import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from sweeps import grammar
from sweeps.compare import copied, differences, observe
from torch.utils.checkpoint import checkpoint

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 17, 32, 33, 64, 130)
LONG = (257, 1000, 1031, 4096, 8200, 20001, 33000)
WIDTHS = (1, 3, 8, 12, 16, 24, 30, 32, 64, 96)
DTYPES = (
    "float32", "float32", "float32", "float64", "bfloat16", "float16", "int64", "int32", "int8",
    "int16", "bool",
)  # fmt: skip
_NAMES = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
_REFUSALS = (RuntimeError, IndexError, TypeError, ValueError, AssertionError, ZeroDivisionError)


def names_in(expression):
    return set(re.findall(r"\b(?:[abcw]|[pv]\d+|picks|pair)\b", re.sub(r"'.*?'", "", expression)))


@dataclass(frozen=True)
class RandomProgram:
    lines: tuple[tuple[str, str], ...]  # names and expressions
    returned: tuple[str, ...]
    calls: tuple[dict, ...]  # the arguments of each, by name
    dynamic: bool
    is_exact: bool = True
    autocast: str | None = None  # the type of device

    @property
    def source(self):
        body = [f"{name} = {expression}" for name, expression in self.lines]
        body.append(f"return [{', '.join(self.returned)}]")
        if self.autocast:
            head = f"with torch.autocast({self.autocast!r}, torch.bfloat16):"
            body = [head, *(f"    {line}" for line in body)]
        return "\n    ".join([f"def program({', '.join(self.calls[0])}):", *body])

    def function(self):
        names = dict(_NAMES)
        exec(self.source, names)
        return names["program"]

    def differences(self, compiled, aliases=False):
        """Which layout an operation picks for such inputs is torch's own business."""
        eager, calls = self.function(), [list(call.values()) for call in self.calls]
        # All calls come first, since a later one must not disturb an earlier one's results.
        results = [observe(compiled, calls[0], aliases=aliases)]
        with torch.compiler.set_stance("eager_on_recompile"):
            results += [observe(compiled, args, aliases=aliases) for args in calls[1:]]
        for args, actual in zip(calls, results, strict=True):
            expected = observe(eager, args, aliases=aliases)
            if found := differences(actual, expected, self._references(eager, args)):
                return found
        return []

    def _references(self, eager, args):
        """The float64 result, and those for inputs that are a rounding error away."""
        if self.is_exact:
            return
        yield observe(eager, args, widen=True)
        generator = torch.Generator().manual_seed(0)
        for _ in range(6):
            nudged = list(map(copied, args))
            for x in (x for x in nudged if x.is_floating_point()):
                step = torch.finfo(torch.bfloat16 if self.autocast else x.dtype).eps
                x.data.mul_(1 + step * torch.randint(-1, 2, x.shape, generator=generator).to(x))
            yield observe(eager, nudged)

    def check(self, compiled):
        found = self.differences(compiled)
        assert not found, "\n".join([*found, str(self)])

    def __str__(self):
        layouts = (
            f"# {name}: {x.dtype}{list(x.shape)} {x.stride()}+{x.storage_offset()}"
            f"{' with a gradient' * x.requires_grad}"
            for call in self.calls
            for name, x in call.items()
        )
        return "\n".join([self.source, f"# dynamic={self.dynamic}", *layouts])


def _laid_out(rng, values, shift):
    """With gaps, an offset or another order of dimensions, or none of these."""
    rank = values.dim()
    order = rng.sample(range(rank), rank) if rng.random() < 0.3 else list(range(rank))
    order = [0, 2, 3, 1] if rank == 4 and rng.random() < 0.25 else order
    start, step = rng.choice([(0, 1), (0, 1), (0, 1), (0, 1), (1, 1), (3, 2)])
    stored = [values.shape[dim] for dim in order]
    stored[-1] = start + stored[-1] * step
    view = values.new_ones(shift + math.prod(stored))[shift:].view(stored)[..., start::step]
    return view.permute([order.index(dim) for dim in range(rank)]).copy_(values)


def _overlaps_itself(x):
    return any(size > 1 and step == 0 for size, step in zip(x.shape, x.stride(), strict=True))


class _Writer:
    """Adds one statement at a time, keeping those that eager accepts."""

    def __init__(self, seed, is_exact, is_for_gpu):
        self.rng = rng = random.Random(seed)
        self.is_for_gpu = is_for_gpu
        self.generator = torch.Generator().manual_seed(seed)
        self.is_exact, self.lines = is_exact, []
        self.dynamic = rng.random() < 0.3
        self.trains = rng.random() < (0.2 if is_exact else 0.4)
        if is_exact:
            self.dtypes = ("float64",) if self.trains else DTYPES
            self.dtypes = [rng.choice(self.dtypes)] if rng.random() < 0.4 else self.dtypes
        else:
            self.dtypes = [rng.choice(["float32"] * 4 + ["bfloat16", "float16"])]
        self.seed, self.templates = seed, []
        self.shape = self._awkward_shape() if is_exact else self._model_shape()
        self.call = self._arguments(self.shape)
        self._rerun()

    def _awkward_shape(self):
        rng = self.rng
        rank, long_dim = rng.choice([1, 2, 2, 3, 3, 4]), rng.choice([None, None, None, -1, -1, 0])
        shape = [rng.choice(SIZES) for _ in range(rank)]
        if long_dim is not None:
            shape[long_dim] = rng.choice(LONG)
        while math.prod(shape) > 100_000:
            shape[rng.randrange(rank)] = rng.choice([1, 2, 3])
        return shape

    def _model_shape(self):
        rng = self.rng
        batch, length, side = (rng.choice(sizes) for sizes in (SIZES[:8], SIZES, SIZES[4:13]))
        width = rng.choice([*WIDTHS[1:], 128, 256])
        sequence, image = [batch, length, width], [batch, min(width, 32), side, 8]
        step, heads = [rng.randint(1, 2), 1, width], [2, batch, length, min(width, 32)]
        return rng.choice([[length, width], sequence, sequence, image, image, step, heads])

    def further_calls(self):
        """New values at new addresses, and with symbolic sizes at new shapes too."""
        rng = self.rng
        for _ in range(20 if self.dynamic else 1):
            # Equal sizes stay equal, and ones stay ones, or Dynamo would trace again.
            choices = {n: (n, n, 2 * n, n + 12, rng.choice(SIZES[1:] + LONG)) for n in self.shape}
            new = {n: rng.choice(to) if self.dynamic and n > 1 else n for n, to in choices.items()}
            shape = [new[n] for n in self.shape]
            if math.prod(shape) > 100_000 or (self.dynamic and shape == self.shape):
                continue
            call = self.call | self._arguments(shape, shift=rng.randrange(4))
            scope = {name: copied(x) for name, x in call.items()}
            with contextlib.suppress(*_REFUSALS):
                for line, (template, fields) in zip(self.lines, self.templates, strict=True):
                    self._execute(scope, *line, template, fields)
                yield call

    def _values(self, shape, dtype):
        if self.is_exact:
            return torch.randint(-3, 4, shape, generator=self.generator).to(dtype)
        return torch.randn(shape, generator=self.generator).to(dtype)

    def _arguments(self, shape, shift=0):
        rng = random.Random(self.seed)
        parts = {"a": shape, "b": shape, "c": shape[-1:], "w": [*shape[:-1], 1]}
        made = {}
        for name, part in parts.items():
            values = self._values(part, getattr(torch, rng.choice(self.dtypes)))
            made[name] = _laid_out(rng, values, shift).requires_grad_(self.trains)
        picks = torch.tensor([rng.randrange(100) for _ in range(3)])
        return made | {"picks": picks, "pair": torch.arange(2)}

    def _parameter(self, shape, dtype):
        if math.prod(shape) > 100_000:
            raise ValueError
        values = self._values(shape, dtype)
        values = values.sign() if self.is_exact else values / math.prod(shape[1:]) ** 0.5
        return torch.nn.Parameter(values, self.trains)

    def _rerun(self):
        self.scope = {name: copied(x) for name, x in self.call.items()}
        for name, expression in self.lines:
            self.scope[name] = eval(expression, _NAMES, self.scope)

    def _fields(self):
        rng = self.rng
        values = {name: x for name, x in self.scope.items() if not name.startswith("p")}
        names = [name for name, value in values.items() if value.dim()]
        x = rng.choice(names[-3 if self.is_exact else -2 :] if rng.random() < 0.7 else names)
        shape = values[x].shape

        def fits(other):
            pairs = zip(reversed(other), reversed(shape), strict=False)
            return len(other) <= len(shape) and all(a in (1, b) for a, b in pairs)

        d = rng.randrange(len(shape))
        y = rng.choice([name for name in names if values[name].shape == shape])
        return {
            "x": x, "y": y, "z": rng.choice([name for name in values if fits(values[name].shape)]),
            "d": d, "e": rng.randrange(len(shape)), "at": ":, " * d, "k": rng.randint(1, 4),
            "p": f"(picks % {x}.shape[{d}])", "q": f"((picks[:1] + pair) % {x}.shape[{d}])",
            "g": f"({y}.long() * 5 % {x}.shape[{d}])", "j": rng.randint(-3, 3), "c": shape[-1],
            "C": shape[min(1, len(shape) - 1)], "n": rng.choice(WIDTHS),
            "dtype": rng.choice(self.dtypes), "act": rng.choice(grammar.ACTIVATIONS),
        }  # fmt: skip

    def add(self, template):
        fields, name, parameters = self._fields(), f"v{len(self.lines)}", {}

        def declare(match):
            label, dtype = f"p{len(self.call) + len(parameters)}", self.scope[fields["x"]].dtype
            parameters[label] = self._parameter(eval(f"[{match[1]}]"), dtype)
            return label

        try:
            expression = re.sub(r"\$(.*?)\$", declare, template.format(**fields))
            scope = self.scope | {label: copied(x) for label, x in parameters.items()}
            self._execute(scope, name, expression, template, fields)
        except _REFUSALS:
            return self._rerun() if "_(" in template else None
        self.scope, self.call = scope, self.call | parameters
        self.lines.append((name, expression))
        self.templates.append((template, fields))

    def _refuse_on_a_gpu(self, template, subject, dim):
        """Statements are tried on the CPU, where eager takes more types and sums more exactly."""
        assert subject.is_floating_point() or not re.search("@|linear|pool", template)
        assert subject.dtype is not torch.bool or "scatter_reduce" not in template
        if self.is_exact and "cumsum" in template and subject.is_floating_point():
            # On a GPU, eager rounds a running sum of halves after every step.
            totals = subject.double().abs().sum(None if "flatten" in template else dim)
            assert (totals <= 2 / torch.finfo(subject.dtype).eps).all()

    def _execute(self, scope, name, expression, template, fields):
        """Raises where eager refuses the statement, or its result is not defined or too large."""
        writes, subject = "_(" in template, scope[fields["x"]]
        assert not (writes and _overlaps_itself(subject))
        if self.is_for_gpu:
            self._refuse_on_a_gpu(template, subject, fields["d"])
        assert "{q}" not in template or subject.shape[fields["d"]] > 1
        # torch takes up to a minute to trace thousands of parts, of which one is used.
        assert ".split(" not in template or subject.shape[fields["d"]] < 1000
        scope[name] = eval(expression, _NAMES, scope)
        changed = list(scope.values()) if writes else [scope[name]]
        for x in changed:
            assert x.numel() <= 250_000 and x.dim() <= 5 and (self.is_exact or x.numel())
            if x.numel() and template not in grammar.ENDINGS:
                assert x.detach().double().abs().max() <= 100
        if roots := [x.sum() for x in changed if x.requires_grad]:
            torch.autograd.backward(roots, retain_graph=True)


def generate(seed, device="cpu", is_exact=True):
    """An exact program works on small whole numbers; the others are made of a model's layers."""
    writer = _Writer(seed, is_exact, torch.device(device).type == "cuda")
    rng, lines = writer.rng, writer.lines
    steps = grammar.EXACT if is_exact else grammar.LAYERS
    endings = grammar.ENDINGS + grammar.REDUCTIONS if is_exact else grammar.LOSSES
    length = rng.randint(3, 12 if is_exact else 7)
    for _ in range(200):
        if len(lines) <= length:
            writer.add(rng.choice(steps if len(lines) < length else endings))
    read = set().union(*(names_in(expression) for _, expression in lines))
    returned = [name for name, _ in lines if name not in read or rng.random() < 0.15]
    if writer.trains:  # AOTAutograd miscounts the gradient of some returned views of inputs
        returned = [f"{name}.clone()" for name in returned]
    calls = [writer.call, *itertools.islice(writer.further_calls(), 3)]
    calls = [{n: copied(x, device) for n, x in call.items() if n in read} for call in calls]
    casts = not is_exact and writer.dtypes == ["float32"] and rng.random() < 0.15
    autocast = torch.device(device).type if casts else None
    return RandomProgram(
        tuple(lines), tuple(returned), tuple(calls), writer.dynamic, is_exact, autocast
    )
