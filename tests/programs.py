"""Seeded random programs over small whole numbers, so that eager's results are exact.

`python tests/programs.py shim 100 200` compares those of seeds 100 to 199 with eager.
"""

import random
import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import PLATFORMS, agree, twin

SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 17, 32, 33, 64, 130)
LONG = (257, 1000, 1031, 4096, 8200, 20001, 33000)
DTYPES = ("float32", "float32", "float64", "bfloat16", "float16", "int64", "int32", "int8", "bool")

# x is any earlier value, y has its shape, and z broadcasts to it. d and e are dimensions of x, and
# `at` is the subscript that reaches d. p holds positions along d, q distinct ones, and g has the
# shape of x. k is a small positive number, and j a small one of either sign.
VIEWS = (
    "{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.flatten({d})", "{x}.reshape(-1, {k})",
    "{x}.unflatten({d}, ({k}, -1))", "{x}.unflatten({d}, (-1, {k}))", "{x}[{at}{j}:]",
    "{x}[{at}:{j}]", "{x}[{at}{j}::{k}]", "{x}[{at}{j}]", "{x}.unsqueeze({d})", "{x}.contiguous()",
    "{x}.diagonal({j}, {d}, {e})", "{x}.chunk(2, {d})[-1]",
    "{z}.expand_as({x})", "{x}.transpose({d}, {e}).reshape({x}.shape)",
)  # fmt: skip
MOVES = (
    "{x}.flip({d})", "{x}.roll({j}, {d})", "{x}.tril({j})", "{x}.repeat_interleave({k}, {d})",
    "torch.cat([{x}, {y}[{at}{j}:]], {d})", "torch.stack([{x}, {y}], {d})", "{x}.repeat({k}, 1)",
    "torch.cat([-{x}[{at}{k}:], {x}[{at}:{k}]], {d})", "torch.cat([{x}, {y}] * 5, {d})",
    "F.pad({x}, ({j}, {k}), value=1)", "F.pad({x}, (0, 0, {k}, {j}))", "{x}.clone()",
    "{x}.unfold({d}, {k}, 2).clone()",
)  # fmt: skip
ARITHMETIC = (
    "{x} + {z}", "{x} * {z}", "{x} - {y}", "{x} + {y}", "torch.maximum({x}, {z})", "{x} > {z}",
    "torch.where({y} > 0, {x}, {z})", "{x} * {j}", "{x}.relu()", "{x}.to(torch.{dtype})",
    "{x} // {k}", "{x} + torch.arange({x}.shape[-1], device={x}.device) % 5",
    "{x} + {x}.shape[{d}] % 3",
)  # fmt: skip
REDUCTIONS = (
    "{x}.sum({d}) % 7", "{x}.sum({d}, True) % 7", "{x}.sum(({d}, {e}), True) % 7", "{x}.sum() % 7",
    "{x} - {x}.amax({d}, True)", "{y} + {x}.sum({d}, True) % 5", "{x}.amin(({d}, {e}))",
    "{x}.argmax({d}, True) % 9", "{x}.min({d}).indices % 9", "{x}.any({d})",
    "{x}.cumsum({d}) % 7",
)  # fmt: skip
INDEXING = (
    "{x}[{at}{p} - 1]", "{x}.index_select({d}, {p})", "{x}.gather({d}, {g})",
    "{x}.scatter_add({d}, {g}, {y}.to({x}.dtype).clamp(0, 1))", "{x}.index_fill({d}, {p}, 1)",
    "{x}.scatter_reduce({d}, {g}, {y}.to({x}.dtype), 'amax')",
)  # fmt: skip
WRITES = (
    "{x}.add_({z} + 0)", "{x}.copy_({z} + 0)", "{x}.neg_()", "{x}[{at}{j}:].fill_({k})",
    "{x}[{at}::{k}].copy_({y}[{at}::{k}] + 1)", "{x}.masked_fill_({y} > 0, 1)",
    "{x}.index_copy_({d}, {q}, {y}[{at}{q} * 0].to({x}.dtype))", "{x}.copy_({x}.flip({d}))",
    "{x}.sub_({x}.amax({d}, True))", "{x}.index_fill_({d}, {p}, 1)",
)  # fmt: skip
# These round, so nothing may be decided from them.
ENDINGS = (
    "{x}.double().softmax({d})",
    "{x}.double().var({d}, correction=0)",
    "{x}.double().mean()",
)
STEPS = VIEWS * 2 + MOVES + ARITHMETIC * 2 + REDUCTIONS * 2 + INDEXING + WRITES * 2


@dataclass
class Program:
    source: str
    calls: list[tuple]
    dynamic: bool

    def function(self):
        names = {"torch": torch, "F": F, "__name__": __name__}
        exec(self.source, names)
        return names["program"]

    def check(self, compiled):
        """Values only: which layout an operation picks for such inputs is torch's own business."""
        for args in self.calls:
            agree(compiled, self.function(), *args, strides=False)


def _input(rng, shape, dtype, device):
    """A tensor with gaps, an offset or another order of dimensions, or none of these."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    start, step = rng.choice([(0, 1), (0, 1), (0, 1), (1, 1), (3, 2)])
    stored = [shape[dim] for dim in order]
    stored[-1] = start + stored[-1] * step
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    whole = torch.randint(-3, 4, stored, generator=generator).to(device, getattr(torch, dtype))
    return whole[..., start::step].permute([order.index(dim) for dim in range(len(shape))])


def _overlaps_itself(x):
    return any(size > 1 and step == 0 for size, step in zip(x.shape, x.stride(), strict=True))


def _fields(rng, values):
    names = [name for name, value in values.items() if value.dim()]
    x = rng.choice(names[-3:] if rng.random() < 0.6 else names)
    shape = values[x].shape

    def fits(other):
        pairs = zip(reversed(other), reversed(shape), strict=False)
        return len(other) <= len(shape) and all(a in (1, b) for a, b in pairs)

    d = rng.randrange(len(shape))
    y = rng.choice([name for name in names if values[name].shape == shape])
    return {
        "x": x, "y": y, "z": rng.choice([n for n, value in values.items() if fits(value.shape)]),
        "d": d, "e": rng.randrange(len(shape)), "at": ":, " * d,
        "p": f"(picks % {x}.shape[{d}])", "q": f"((picks[:1] + pair) % {x}.shape[{d}])",
        "g": f"({y}.long() * 5 % {x}.shape[{d}])", "k": rng.randint(1, 4), "j": rng.randint(-3, 3),
    }  # fmt: skip


def _run(lines, inputs):
    """The values after some statements, or None if eager refuses one or it is not exact."""
    values = {name: twin(x) for name, x in inputs.items()}
    for template, fields, name in lines:
        if template in WRITES and _overlaps_itself(values[fields["x"]]):
            return None
        if "{q}" in template and values[fields["x"]].shape[fields["d"]] < 2:
            return None
        try:
            value = values[name] = eval(template.format(**fields), {"torch": torch, "F": F}, values)
            if name == lines[-1][2] and values["a"].requires_grad:
                sum(x.sum() for x in values.values()).backward()
        except (RuntimeError, IndexError, TypeError, ValueError, NotImplementedError):
            return None
        too_large = template not in ENDINGS and value.numel() and value.double().abs().max() > 100
        if too_large or value.numel() > 250_000 or value.dim() > 5:
            return None
    return values


def generate(seed, device="cpu"):
    rng = random.Random(seed)
    dynamic, trains = rng.random() < 0.4, rng.random() < 0.25
    dtypes = ("float64",) if trains else DTYPES
    rank = rng.choice([1, 2, 2, 3, 3, 4])
    shapes = [[rng.choice(SIZES) for _ in range(rank)] for _ in range(1 + dynamic)]
    long_dim = rng.choice([None, None, None, -1, -1, 0])
    for shape in shapes:
        if long_dim is not None:
            shape[long_dim] = rng.choice(LONG)
        while torch.Size(shape).numel() > 100_000:
            shape[rng.randrange(rank)] = rng.choice([1, 2, 3])

    def arguments(shape, device):
        same = random.Random(seed)
        parts = {"a": shape, "b": shape, "c": shape[-1:], "w": [*shape[:-1], 1]}
        made = {
            name: _input(same, part, same.choice(dtypes), device) for name, part in parts.items()
        }
        for name in parts:
            made[name].requires_grad_(trains)
        picks = torch.tensor([same.randrange(100) for _ in range(3)], device=device)
        return made | {"picks": picks, "pair": torch.arange(2, device=device)}

    inputs, lines = [arguments(shape, "cpu") for shape in shapes], []
    values, length = inputs[0], rng.randint(3, 12)
    for _ in range(200):
        tensors = {name: x for name, x in values.items() if name not in ("picks", "pair")}
        template = rng.choice(STEPS if len(lines) < length else ENDINGS + REDUCTIONS)
        fields = _fields(rng, tensors) | {"dtype": rng.choice(dtypes)}
        longer = [*lines, (template, fields, f"v{len(lines)}")]
        results = [_run(longer, given) for given in inputs]
        if all(results):
            lines, values = longer, results[0]
        if len(lines) > length:
            break

    read = {fields[key] for line, fields, _ in lines for key in "xyz" if f"{{{key}}}" in line}
    returned = [name for _, _, name in lines if name not in read or rng.random() < 0.15]
    if trains:  # AOTAutograd miscounts the gradient of some returned views of inputs
        returned = [f"{name}.clone()" for name in returned]
    body = [f"{name} = {template.format(**fields)}" for template, fields, name in lines]
    head = f"def program({', '.join(inputs[0])}):"
    source = "\n    ".join([head, *body, f"return {', '.join(returned)}"])
    return Program(source, [tuple(arguments(s, device).values()) for s in shapes], dynamic)


def check_seed(platform, seed):
    program = generate(seed, platform.device)
    try:
        options = {"compile.fallback": True}
        program.check(platform.compile(program.function(), program.dynamic, options))
    except Exception as error:
        layouts = [[(x.dtype, x.shape, x.stride()) for x in call[:4]] for call in program.calls]
        error.add_note(f"seed {seed}, dynamic={program.dynamic}, {layouts}\n{program.source}")
        raise


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[2:])):
        torch.compiler.reset()
        check_seed(PLATFORMS[sys.argv[1]](), number)
