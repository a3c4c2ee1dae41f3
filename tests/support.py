"""Compiles a function for a platform, and compares it with eager."""

from dataclasses import dataclass
from typing import Any

import torch
from shim import Shim
from torch.utils._pytree import tree_leaves, tree_map_only

# (rtol, atol). Other types must match exactly.
TOLERANCE = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
}


@dataclass
class Platform:
    name: str
    device: torch.device
    backend: Any

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)

    def randint(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape).to(self.device, dtype)

    def compile(self, fn, dynamic=None, options=None, mode=None):
        """As one graph, and with no fallback unless the options allow it."""
        options = {"compile.fallback": False, **(options or {})}
        backend = self.backend
        if mode:  # torch.compile takes a mode or options, never both
            return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True, mode=mode)
        return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True, options=options)

    def check(self, fn, *args, dynamic=None, options=None, tolerance=None):
        """Results, their strides, mutated arguments and gradients must be eager's."""
        agree(self.compile(fn, dynamic, options), fn, *args, tolerance=tolerance)


PLATFORMS = {
    "cpu": lambda: Platform("cpu", torch.device("cpu"), "spotweld"),
    "shim": lambda: Platform("shim", torch.device("cpu"), Shim().backend),
    "cuda": lambda: Platform("cuda", torch.device("cuda"), "spotweld"),
}


def _twin(tensor):
    """A copy with the same strides and alignment."""
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def _observe(fn, args):
    args = tree_map_only(torch.Tensor, _twin, args)
    outputs = tree_leaves(fn(*args))
    roots = [t for t in outputs if torch.is_tensor(t) and t.requires_grad]
    leaves = [t for t in tree_leaves(args) if torch.is_tensor(t) and t.requires_grad]
    generator = torch.Generator().manual_seed(0)
    seeds = [(torch.rand(t.shape, generator=generator) + 0.5).to(t) for t in roots]
    grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots and leaves else ()
    return outputs, [*tree_leaves(args), *grads]


def significant_strides(tensor):
    return [
        s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1 and tensor.numel()
    ]


def agree(compiled, fn, *args, tolerance=None):
    (got, got_rest), (want, want_rest) = _observe(compiled, args), _observe(fn, args)
    for actual, expected in zip(got + got_rest, want + want_rest, strict=True):
        if not torch.is_tensor(expected):
            assert actual == expected
            continue
        rtol, atol = tolerance or TOLERANCE.get(expected.dtype, (0, 0))
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    for actual, expected in zip(got, want, strict=True):
        if torch.is_tensor(expected):
            assert significant_strides(actual) == significant_strides(expected)
