"""Runs a graph of Dynamo's again, with its backward pass, and leaves the program's state alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from spotweld.ir.graph import leaves
from spotweld.torch_shim.running import span

Convert = Callable[[Tensor], Tensor]


def is_strided(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter)
    return is_plain and value.layout is torch.strided and not value.is_quantized


def relaid(tensor: Tensor, convert: Convert = torch.clone) -> Tensor:
    """`convert(tensor)` with the same strides and alignment, even if it has gaps or overlaps."""
    tensor = tensor.detach()
    if not is_strided(tensor) or not tensor.numel():
        return convert(tensor)
    length, offset = span(tensor), tensor.storage_offset()
    lead = offset if offset <= 4 * length + 64 else offset % 16
    memory = convert(tensor.as_strided((lead + length,), (1,), offset - lead))
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def stand_ins(args: Sequence[Any], convert: Convert | None) -> list[Any]:
    """New autograd leaves, in converted memory unless `convert` is None. Aliases stay aliases."""
    memories: dict[tuple[int, torch.dtype], Tensor] = {}
    made: dict[int, Tensor] = {}

    def stand_in(x: Tensor) -> Tensor:
        twin = x.detach()
        if convert and is_strided(x) and x.numel():
            key = x.untyped_storage().data_ptr(), x.dtype
            if key not in memories:
                count = x.untyped_storage().nbytes() // x.itemsize
                memories[key] = convert(twin.as_strided((count,), (1,), 0))
            twin = memories[key].as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        elif convert:
            twin = convert(twin)
        twin.requires_grad_(x.requires_grad)
        return twin if x.is_leaf or not convert else _NonLeaf.apply(twin)

    for arg in args:
        if isinstance(arg, Tensor) and id(arg) not in made:
            made[id(arg)] = stand_in(arg)
    return [made.get(id(arg), arg) for arg in args]


class _NonLeaf(torch.autograd.Function):
    """The same memory, which a graph may now overwrite."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.data

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


class Replay:
    """Each run starts from the same random state, and gets the same gradients of its results."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.gpus = sorted({x.device.index for x in args if isinstance(x, Tensor) and x.is_cuda})
        if torch.cuda.is_initialized():
            self.gpus = sorted({*self.gpus, torch.cuda.current_device()})
        self.seeds: dict[int, Tensor] = {}
        self.draws = False

    def __call__(self, function: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
        """The results and the gradients, by name."""
        with self.leaving_no_trace():
            before = self._random_state()
            found = self.run(function, args)
            self.draws = not all(map(torch.equal, before, self._random_state()))
        return found

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with torch.random.fork_rng(self.gpus), torch.set_grad_enabled(torch.is_grad_enabled()):
            yield

    def run(self, function: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
        wanted = {at: x for at, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
        edges = [torch.autograd.graph.get_gradient_edge(x) for x in wanted.values()]
        results = list(leaves(function(*args)))
        found = {f"result {at}": result for at, result in enumerate(results)}
        roots = {at: x for at, x in enumerate(results) if isinstance(x, Tensor) and x.requires_grad}
        if roots and wanted:
            seeds = [self._seed(at, root) for at, root in roots.items()]
            gradients = torch.autograd.grad(list(roots.values()), edges, seeds, allow_unused=True)
            found |= {f"gradient {at}": g for at, g in zip(wanted, gradients, strict=True)}
        return found

    def _seed(self, at: int, root: Tensor) -> Tensor:
        if at not in self.seeds:
            with torch.random.fork_rng(self.gpus):
                self.seeds[at] = torch.randn_like(root.detach())
        return self.seeds[at].to(root.dtype)

    def _random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]
