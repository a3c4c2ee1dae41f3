"""Compiles a function for a platform, and compares it with eager."""

import copy
import ctypes
import mmap
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from shim import Shim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map_only

from spotweld.driver.backend import backend as spotweld_backend

ROOT = Path(__file__).parents[2]
# (rtol, atol). Other types must match exactly.
TOLERANCE = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.complex128: (1e-9, 1e-11),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
}
EXACT = (0, 0)
WITH_FALLBACK = {"compile.fallback": True}
INF, NAN = float("inf"), float("nan")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def short_name(dtype):
    return str(dtype).removeprefix("torch.")


@dataclass
class Platform:
    name: str
    device: torch.device
    backend: Any

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)

    def leaf(self, *shape, dtype=torch.float32):
        return self.randn(*shape, dtype=dtype).requires_grad_()

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def randint(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape).to(self.device, dtype)

    def moved(self, tree):
        """With copies of its tensors and modules on the device."""
        kinds = torch.Tensor, torch.nn.Module
        return tree_map_only(kinds, lambda x: copy.deepcopy(x).to(self.device), tree)

    def compile(self, fn, dynamic=None, options=None, mode=None):
        """As one graph, and with no fallback unless the options allow it."""
        options = {"compile.fallback": False, **(options or {})}
        backend = self.backend
        if mode:  # torch.compile takes a mode or options, never both
            return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True, mode=mode)
        return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True, options=options)

    def plans(self):
        """A list that gets the Plan of each graph that is compiled from now on."""
        plans = []
        backend = spotweld_backend if self.backend == "spotweld" else self.backend
        self.backend = replace(backend, observe=lambda _, executable: plans.append(executable.plan))
        return plans

    def executables(self):
        """The same for each Executable."""
        made = []
        backend = spotweld_backend if self.backend == "spotweld" else self.backend
        self.backend = replace(backend, observe=lambda _, executable: made.append(executable))
        return made

    def check(self, fn, *args, dynamic=None, options=None, tolerance=None):
        """Results, their strides, mutated arguments and gradients must be eager's."""
        agree(self.compile(fn, dynamic, options), fn, *args, tolerance=tolerance)

    def check_calls(self, fn, calls, dynamic=True, options=None, tolerance=None):
        """The same for several tuples of arguments, with symbolic sizes."""
        compiled = self.compile(fn, dynamic, options)
        for args in calls:
            agree(compiled, fn, *args, tolerance=tolerance)


PLATFORMS = {
    "cpu": lambda: Platform("cpu", torch.device("cpu"), "spotweld"),
    "shim": lambda: Platform("shim", torch.device("cpu"), Shim().backend),
    "cuda": lambda: Platform("cuda", torch.device("cuda"), "spotweld"),
}


def narrow_moments():
    """Lowers `var` of CPU tensors as that of a GPU's: eager takes float64 only on the CPU."""
    return mock.patch(
        "spotweld.frontend.lowering.reductions._for_moments",
        lambda c, x: c.builder.cast(x, c.dtype.compute),
    )


def twin(tensor):
    """A copy with the same strides and alignment."""
    storage = tensor.untyped_storage().clone()
    made = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return made.requires_grad_(tensor.requires_grad)


def _labelled(kind, tree):
    return {f"{kind}{keystr(path)}": value for path, value in tree_leaves_with_path(tree)}


def _observe(fn, args):
    args = tree_map_only(torch.Tensor, twin, args)
    outputs = fn(*args)
    roots = [t for t in tree_leaves(outputs) if torch.is_tensor(t) and t.requires_grad]
    leaves = [t for t in tree_leaves(args) if torch.is_tensor(t) and t.requires_grad]
    generator = torch.Generator().manual_seed(0)
    seeds = [(torch.rand(t.shape, generator=generator) + 0.5).to(t) for t in roots]
    grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots and leaves else ()
    return _labelled("output", outputs) | _labelled("argument", args) | _labelled("gradient", grads)


def significant_strides(tensor):
    return [
        s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1 and tensor.numel()
    ]


def _difference(actual, expected, tolerance):
    if not torch.is_tensor(expected):
        return None if actual == expected else f"{actual!r}, eager {expected!r}"
    rtol, atol = TOLERANCE.get(expected.dtype, (0, 0))
    if tolerance and expected.is_floating_point():
        rtol, atol = tolerance
    if expected.is_floating_point() and expected.itemsize == 1 and actual.dtype == expected.dtype:
        actual, expected = actual.float(), expected.float()
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


class GemmsOnHost(TorchDispatchMode):
    """Keeps eager away from cuBLAS, whose kernels for halves abort NVIDIA's racecheck."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ not in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv"):
            return op(*args, **kwargs or {})
        return op(*(x.cpu() for x in args), **kwargs or {}).to(args[0].device)


around_eager = nullcontext


def agree(compiled, fn, *args, tolerance=None, strides=True):
    got = _observe(compiled, args)
    with around_eager():
        want = _observe(fn, args)
    assert got.keys() == want.keys()
    problems = []
    for label, expected in want.items():
        problem = _difference(got[label], expected, tolerance)
        has_strides = strides and not problem and "output" in label and torch.is_tensor(expected)
        if has_strides and significant_strides(got[label]) != significant_strides(expected):
            problem = f"strides {got[label].stride()}, eager {expected.stride()}"
        if problem:
            problems.append(f"{label}: {problem}")
    assert not problems, "\n".join(problems)


def fenced(values):
    """A copy that ends where a page that cannot be touched begins."""
    pages = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + pages)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[pages - values.nbytes : pages].view(values.dtype).view(values.shape).copy_(values)
