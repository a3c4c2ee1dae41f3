"""Finds Inductor's peak memory on fake tensors, counted as harvest.py counts ours.

Inductor plans each graph as usual, and its wrapper then runs with kernels that do nothing.
"""

import gc
import re
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Padding needs timings, and only ever adds memory.
_SETTINGS = {"shape_padding": False, "force_disable_caches": True, "compile_threads": 1}


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def _hold(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def storages(value: Any) -> set[torch.UntypedStorage]:
            return {x.untyped_storage() for x in tree_leaves(value) if torch.is_tensor(x)}

        result = op(*args, **kwargs or {})
        for storage in storages(result) - storages((args, kwargs)):
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())
        return result


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _allocator(device: str) -> Callable[..., torch.Tensor]:
    return lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=device)


def _view(x: torch.Tensor, size: Any, stride: Any, offset: int = 0) -> torch.Tensor:
    return x.detach().as_strided(size, stride, x.storage_offset() + offset)


def _without_kernels(graph: GraphLowering, mode: FakeTensorMode, counted: _Allocations) -> Any:
    source = graph.codegen()[0].value
    source = re.sub(r"async_compile\.triton\(", "no_kernel(", source)
    source = re.sub(r"async_compile\.cpp_pybinding\(", "no_function(", source)
    names: dict[str, Any] = {
        "__name__": "wrapper",
        "no_kernel": lambda *_, **__: SimpleNamespace(run=_nothing),
        "no_function": lambda *_, **__: _nothing,
    }
    exec(source, names)
    names |= graph.constants | {f"empty_strided_{x}": _allocator(x) for x in ("cpu", "cuda")}
    names |= {"reinterpret_tensor": _view, "assert_size_stride": _nothing}
    names |= {"assert_alignment": _nothing}

    def call(args: list[Any]) -> Any:
        with mode, counted:
            return names["call"](args)

    graph.cache_key, graph.cache_path, graph.cache_linemap = "", "/dev/null", []
    return SimpleNamespace(call=call, runner=None)


def inductor_peak(step: Callable[[Any], Any], mode: FakeTensorMode) -> int:
    """`step` compiles something with the backend that it gets, and calls it on fake tensors."""
    counted = _Allocations()
    planning = mock.patch.object(
        GraphLowering, "compile_to_module", lambda graph: _without_kernels(graph, mode, counted)
    )
    unaligned = mock.patch("torch._inductor.output_code.maybe_realign_inputs", _nothing)
    torch.compiler.reset()
    gc.disable()
    try:
        with config.patch(_SETTINGS), planning, unaligned, mode:
            step("inductor")
    finally:
        gc.enable()
    return counted.peak
