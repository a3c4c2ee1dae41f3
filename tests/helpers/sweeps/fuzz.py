"""Checks one random program, and shrinks it if it differs from eager."""

import contextlib
import random
import time
from dataclasses import replace
from unittest import mock

import torch
from programs import generate, names_in
from rewriting import seeing

from spotweld import Options
from sweeps.compare import briefly, copied, observe

# Options that must never change a result: these groups' switches, and these values.
_SWITCHES = ("fusion.", "rewrite.", "memory.", "streams.", "cudagraphs.enabled")
_VALUES = {
    "fusion.max_size": (2, 8), "fusion.recompute_limit": (0, 999), "fusion.max_cat_inputs": (0, 99),
    "fusion.unroll_reductions": (0, 40), "cpu.grain": (1, 300), "cpu.simd": (128, 256),
    "fusion.matmul": (True,), "memory.pool": ("none", "all"), "streams.extra": (1, 3),
}  # fmt: skip
# The sizes from which these steps pay. Like all thresholds, they may change only the speed.
_THRESHOLDS = (
    "passes.fuse.unrolling._LEAST_POINTS",
    "passes.graph.short_broadcasts._LARGE",
    "passes.graph.short_broadcasts._LEAST_REUSE",
    "passes.fuse.materialize._LARGE", "passes.fuse.domain._LARGE",
    "passes.graph.reductions._WORTH_TWO_STEPS", "passes.memory.reuse._SMALLEST_BYTES",
    "driver.gradient_layouts._FEWEST_ELEMENTS",
)  # fmt: skip
_SECONDS_TO_SHRINK = 20


def options_for(seed):
    """The defaults for half of the seeds. A new option leaves the others' values as they were."""
    chosen = {}
    for name, default in Options().as_dict().items() if seed % 4 >= 2 else ():
        rng = random.Random(f"{name} {seed}")
        if name in _VALUES and rng.random() < (0.5 if name == "fusion.matmul" else 0.25):
            chosen[name] = rng.choice(_VALUES[name])
        elif name.startswith(_SWITCHES) and (isinstance(default, bool) or default == "auto"):
            # True applies a rewrite even to tensors as small as these.
            flips = rng.random() < (0.2 if default is True else 0.6)
            chosen |= {name: default is not True} if flips else {}
    return chosen


def problems(program, backend, options=None):
    torch.compiler.reset()
    settings = {"backend": backend, "dynamic": program.dynamic, "fullgraph": True}
    try:
        compiled = torch.compile(program.function(), options=options or None, **settings)
        return program.differences(compiled, aliases=True)
    except Exception as error:
        return [briefly(error)]


def _without_unused(program):
    needed, lines = names_in(" ".join(program.returned)), []
    for name, expression in reversed(program.lines):
        if name in needed or "_(" in expression:
            lines.insert(0, (name, expression))
            needed |= names_in(expression)
    calls = tuple({n: x for n, x in call.items() if n in needed} for call in program.calls)
    return replace(program, lines=tuple(lines), calls=calls)


def _given(program, at):
    """One statement's value as an argument."""
    name, calls = program.lines[at][0], []
    before = replace(program, lines=program.lines[: at + 1], returned=(name,)).function()
    for call in program.calls:
        (value,) = before(*map(copied, call.values()))
        calls.append(call | {name: value.detach().clone().requires_grad_(value.requires_grad)})
    return replace(program, lines=program.lines[:at] + program.lines[at + 1 :], calls=tuple(calls))


def with_arguments(program, change):
    calls = tuple({name: change(x) for name, x in call.items()} for call in program.calls)
    return replace(program, calls=calls)


def _contiguous(x):
    return x.detach().contiguous().requires_grad_(x.requires_grad)


def _in_float32(x):
    return x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _simpler(program):
    tensors = list(program.calls[0].values())
    if program.dynamic or len(program.calls) > 1:
        yield from (replace(program, calls=(call,), dynamic=False) for call in program.calls[:4])
    if any(x.requires_grad for x in tensors):
        yield with_arguments(program, torch.Tensor.detach)
    if len(program.returned) > 1:
        yield from (replace(program, returned=(name,)) for name in program.returned)
    for at, (name, _) in list(enumerate(program.lines))[:-1]:
        yield replace(program, lines=program.lines[: at + 1], returned=(name,))
    yield from (_given(program, at) for at in reversed(range(len(program.lines))))
    if program.autocast:
        yield replace(program, autocast=None)
    if not all(x.is_contiguous() for x in tensors):
        yield with_arguments(program, _contiguous)


def shrink(program, fails, seconds=_SECONDS_TO_SHRINK):
    """The simplest program found, in the time given, for which `fails` still holds."""
    deadline = time.process_time() + seconds
    while True:
        for candidate in map(_without_unused, _simpler(program)):
            if time.process_time() > deadline:
                return program
            if fails(candidate):
                program = candidate
                break
        else:
            return program


def check(seed, platform):
    """The record of a seed. Even ones give exact programs, and odd ones a model's layers."""
    with contextlib.ExitStack() as stack:
        for name in _THRESHOLDS if seed % 3 == 0 else ():
            stack.enter_context(mock.patch(f"spotweld.{name}", 1))
        if seed % 3 == 0:
            everywhere = {"_FAR": 2, "_is_large": lambda node: node.numel.hint > 0}
            stack.enter_context(
                mock.patch.multiple("spotweld.passes.graph.transpose_operands", **everywhere)
            )
        if seed % 2 and seed % 5:  # a watched graph bypasses the cache
            stack.enter_context(seeing())
        return _check(seed, platform)


def _eager_fault(program):
    """Asked first, since a fault on a GPU also fails whatever runs after it."""
    try:
        for call in program.calls:
            observe(program.function(), list(call.values()))
        torch.cuda.synchronize()
    except RuntimeError as error:
        return f"eager fails: {str(error).splitlines()[0]}"
    return None


@contextlib.contextmanager
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _eager_contradicts_itself(program, fails):
    """Whether eager has two answers, of which we give the one for the plainer conditions."""
    eager = program.function()
    # Its threads round their parts of a long sum of halves.
    if program.differences(_one_thread()(eager)):
        with _one_thread():
            return not fails(program)
    # Its batch norm misreads a gradient beside some strides.
    found = program.differences(lambda *args: eager(*(x.contiguous() for x in args)))
    wavers = found and all(problem.startswith("gradient") for problem in found)
    return wavers and not fails(with_arguments(program, _contiguous))


def _is_only_rounding(program, platform, options):
    """Large terms can cancel exactly in eager, which rounds them all, and not where we do not."""
    types = {x.dtype for x in program.calls[0].values()}
    if program.is_exact or not (program.autocast or types & {torch.float16, torch.bfloat16}):
        return False
    widened = with_arguments(replace(program, autocast=None), _in_float32)
    as_eager = options | {"numerics.round_every_op": True}
    return not (
        problems(program, platform.backend, as_eager)
        or problems(widened, platform.backend, options)
    )


def _check(seed, platform):
    program, options = generate(seed, platform.device, seed % 2 == 0), options_for(seed)
    if platform.name == "cuda" and (fault := _eager_fault(program)):
        return {"agree": 0, "failures": [], "excluded": [fault], "eager_faults": True}
    if options.get("cudagraphs.enabled") and platform.name == "cuda":
        program = replace(program, calls=program.calls * 3)  # to record, and then to replay
    found = problems(program, platform.backend, options)
    if not found and seed % 5 == 0:
        found = problems(program, platform.backend, options)  # now from the cache
    if not found:
        return {"agree": 1, "failures": []}
    if theirs := problems(program, "aot_eager"):
        return {"agree": 0, "failures": [], "excluded": [theirs[0][:200]]}
    if _is_only_rounding(program, platform, options):
        return {"agree": 0, "failures": [], "excluded": ["halves round in other places"]}

    def fails(candidate):
        nonlocal found
        now = problems(candidate, platform.backend, options)
        if not now or problems(candidate, "aot_eager"):
            return False
        found = now
        return True

    with contextlib.suppress(RuntimeError):  # a device-side assert fails everything after it
        program = shrink(program, fails)
        for name in list(options):
            value = options.pop(name)
            if not fails(program):
                options[name] = value
        if _eager_contradicts_itself(program, fails):
            return {"agree": 0, "failures": [], "excluded": ["eager contradicts itself"]}
    return {"agree": 0, "failures": ["\n".join([*found[:3], str(program), f"# {options=}"])]}
