"""PyTorch's operator database (OpInfo) through the backend. A case is an operator in a variant."""

import contextlib
import functools
import itertools
import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from support import significant_strides
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from spotweld.driver.backend import backend as spotweld_backend
from spotweld.ir.graph import Call, CallKind
from sweeps.compare import briefly, differences, observe

# Floats have gradients. Unless they are permuted, every other sample has gaps between its elements.
VARIANTS = {
    "float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64, "bool": torch.bool,
    "symbolic": torch.float32, "permuted": torch.float32,
}  # fmt: skip
OPERATORS = {op.full_name: op for op in database.op_db}
_SAMPLES_PER_GRAPH = 6
_UNDEFINED = ("empty", "new_empty", "resize")  # the values, for names that start so
# After two results come the generator's state, which is unset without dropout, and sizes.
_ATTENTION = tuple(f"torch.ops.aten._{kind}_attention_forward" for kind in ("efficient", "flash"))
# Their samples describe contiguous memory. On others, the last leaves its result partly unwritten.
_STRIDE_BOUND = ("as_strided", "resize", "torch.ops.aten._scaled_dot_product_flash_attention_for")

# Random operators are wrapped to seed the generator, which cannot be traced.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def cases(device):
    """Every case's name, in a seeded order, so that any prefix is a fair slice."""
    names = [
        f"{name}:{variant}"
        for name, op in OPERATORS.items()
        for variant, dtype in VARIANTS.items()
        if dtype in op.supported_dtypes(device)
    ]
    names += error_cases() if device == "cpu" else []  # a failed assert would end a GPU's context
    return sorted(names, key=lambda name: random.Random(name).random())


def error_cases():
    """These take the inputs that eager refuses."""
    return [f"{name}:errors" for name, op in OPERATORS.items() if op.error_inputs_func]


@dataclass
class Sample:
    op: Any
    leaves: list
    structure: Any
    is_random: bool = False

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs, canonical = *tree_unflatten(leaves, self.structure)[:2], leaves[-1]
        result = self.op(*args, **kwargs)
        # This removes what is not unique, such as the signs of eigenvectors.
        return canonical(result) if any(x.requires_grad for x in tensors) else result

    def __str__(self):
        def brief(x):
            if not torch.is_tensor(x):
                return x
            return f"{x.dtype}{list(x.shape)}{x.stride() if x.layout is torch.strided else ''}"

        return str(tree_unflatten(list(map(brief, self.leaves)), self.structure)[:2])


def _with_gaps(x):
    if not torch.is_tensor(x) or x.layout is not torch.strided:
        return x
    return noncontiguous_like(x.detach()).requires_grad_(x.requires_grad)


def _permuted(x, choose):
    """The same values, dense, with their dimensions in another order in memory."""
    if not torch.is_tensor(x) or x.layout is not torch.strided or x.dim() < 2:
        return x
    order = straight = list(range(x.dim()))
    if x.dim() > 2 and choose.random() < 0.3:
        order = [0, *straight[2:], 1]
    while order == straight:
        order = choose.sample(straight, x.dim())
    moved = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
    return moved.copy_(x.detach()).requires_grad_(x.requires_grad)


def _samples(name, variant, device, limit, seed):
    """Those that eager accepts."""
    op, dtype, choose = OPERATORS[name], VARIANTS[variant], random.Random(seed)
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    trains = trains and dtype.is_floating_point
    given = list(op.sample_inputs(device, dtype, requires_grad=trains))
    # A GPU leaves the order of ties open.
    for sample in given if name == "topk" and torch.device(device).type == "cuda" else ():
        ranks = sample.input.detach().flatten().argsort().argsort().view(sample.input.shape)
        sample.input = ranks.to(dtype).requires_grad_(trains)
    choose.shuffle(given)
    if variant == "permuted":
        given.sort(key=lambda sample: not torch.is_tensor(sample.input) or sample.input.dim() < 2)
    run = (lambda *args, **kwargs: op(*args, **kwargs)[:2]) if name in _ATTENTION else op.get_op()
    for number, sample in enumerate(given[:limit]):
        parts = (sample.input, *sample.args), sample.kwargs, sample.output_process_fn_grad
        leaves, structure = tree_flatten(parts, is_leaf=lambda x: isinstance(x, torch.Size))
        if variant == "permuted" and not name.startswith(_STRIDE_BOUND):
            leaves = [_permuted(leaf, choose) for leaf in leaves]
        elif number % 2 and not name.startswith(_STRIDE_BOUND):
            leaves = list(map(_with_gaps, leaves))
        made = Sample(run, leaves, structure)
        state = _generator_state(device)
        with contextlib.suppress(Exception):
            observe(made, [made.tensors])
            yield replace(made, is_random=state != _generator_state(device))


def _generator_state(device):
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
    return [state.numpy().tobytes() for state in states]


_current = []


@torch.compiler.allow_in_graph
def _run_current(tensors):
    """Opaque to Dynamo, which is slow to read the database's wrappers and fails on some."""
    return [sample(given) for sample, given in zip(_current, tensors, strict=True)]


def _program(tensors):
    return _run_current(tensors)


def _problems(name, samples, backend, dynamic):
    _current[:] = samples
    args = [[sample.tensors for sample in samples]]
    torch.compiler.reset()
    try:
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            compiled = torch.compile(_program, backend=backend, dynamic=dynamic, fullgraph=True)
            actual = observe(compiled, args)
    except Exception as error:
        return [briefly(error)]

    def exact():
        with contextlib.suppress(Exception):
            yield observe(_program, args, widen=True)

    defined = not (name.startswith(_UNDEFINED) or any(sample.is_random for sample in samples))
    return differences(actual, observe(_program, args), exact(), values=defined, strides=True)


def _lie_otherwise(real, fake):
    if all(type(size) is int for size in fake.shape):
        return significant_strides(real) != significant_strides(fake)
    return fake.is_contiguous() and not real.is_contiguous()


def _is_mispredicted(sample, problems):
    """Whether the fake result that every backend compiles for is wrong, so as to cause these."""
    about_strides = all(": strides" in problem for problem in problems)
    tensors = [x.detach() for x in sample.tensors]
    with contextlib.suppress(Exception):
        real = tree_leaves(sample(tensors))
        with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode:
            fake = tree_leaves(sample(list(map(mode.from_tensor, tensors))))
        return any(
            (a.dim(), a.dtype) != (b.dim(), b.dtype) or (about_strides and _lie_otherwise(a, b))
            for a, b in zip(real, fake, strict=True)
        )
    return False


def _divides_by_zero(sample):
    """Whole numbers then give an error on a CPU, and whatever the hardware leaves on a GPU."""
    try:
        sample([x.detach().cpu() for x in sample.tensors])
    except Exception as error:
        return "ZeroDivisionError" in str(error)
    return False


def _refuses(function, sample):
    _current[:] = [sample]
    try:
        function([sample.tensors])
    except Exception:
        return True
    return False


def _check_errors(name, platform, limit):
    op, record = OPERATORS[name], {"agree": 0, "random": 0, "excluded": [], "failures": []}
    for given in itertools.islice(op.error_inputs(platform.device.type), limit):
        bad = given.sample_input
        parts = (bad.input, *bad.args), bad.kwargs, bad.output_process_fn_grad
        flat = tree_flatten(parts, is_leaf=lambda x: isinstance(x, torch.Size))
        sample = Sample(op.get_op(), *flat)
        torch.compiler.reset()
        if not _refuses(_program, sample):
            record["excluded"].append("eager accepts it")
        elif _refuses(torch.compile(_program, backend=platform.backend), sample):
            record["agree"] += 1
        else:
            record["failures"].append(f"{sample}: no error, where eager says {given.error_regex!r}")
    return record | {"library": [], "fallback": []}


def check(case, platform, samples=None, seed=0):
    """The record of a case: how many samples agree, which do not, and the calls in its graphs."""
    name, variant = case.rsplit(":", 1)
    if variant == "errors":
        return _check_errors(name, platform, samples)
    calls = {CallKind.LIBRARY: set(), CallKind.FALLBACK: set(), CallKind.HOST: set()}

    def note_calls(graph, _):
        for call in (node for node in graph.nodes if isinstance(node, Call)):
            calls[call.kind].add(call.origin.op)

    ours = spotweld_backend if platform.backend == "spotweld" else platform.backend
    ours = replace(ours, observe=note_calls)
    problems = functools.partial(_problems, name, dynamic=variant == "symbolic")
    chosen = _samples(name, variant, platform.device.type, samples, f"{case} {seed}")
    record = {"agree": 0, "random": 0, "excluded": [], "failures": []}
    for is_random, alike in itertools.groupby(
        sorted(chosen, key=lambda sample: sample.is_random), lambda sample: sample.is_random
    ):
        alike = list(alike)
        for start in range(0, len(alike), _SAMPLES_PER_GRAPH):
            batch = alike[start : start + _SAMPLES_PER_GRAPH]
            together = problems(batch, ours)
            alone = [problems([s], ours) if together and batch[1:] else together for s in batch]
            if together and not any(alone):
                record["failures"].append(f"only in one graph: {together[0]}")
            for sample, found in zip(batch, alone, strict=True):
                if not found:
                    record["random" if is_random else "agree"] += 1
                elif theirs := problems([sample], "aot_eager"):
                    record["excluded"].append(f"`aot_eager` fails too: {theirs[0][:200]}")
                elif _is_mispredicted(sample, found):
                    record["excluded"].append("torch's fake result is not like eager's")
                elif _divides_by_zero(sample):
                    record["excluded"].append("a whole number is divided by zero")
                else:
                    record["failures"].append(f"{sample}: {'; '.join(found)}")
    return record | {kind.value: sorted(ops) for kind, ops in calls.items() if kind.value != "host"}
