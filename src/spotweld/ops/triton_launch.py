"""Launches a user's Triton kernel. Their Triton compiles and tunes it, once for each signature."""

from __future__ import annotations

import ctypes
import re
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from spotweld.native.loading import engine
from spotweld.torch_shim import running

Grid = tuple[int, ...]
_FLOATS = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}
_NEEDS = (
    "global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl",
    "tensordesc_meta",
)  # fmt: skip
_REMEMBERED = 256  # signatures


@cache
def _restoring(tuner: Any, written: tuple[str, ...]) -> Any:
    """Tuning runs a kernel many times, which must not add up in the tensors that it updates."""
    import triton

    names = [*dict.fromkeys([*tuner.restore_value, *written])]
    settings = {"reset_to_zero": tuner.reset_to_zero, "restore_value": names}
    return triton.autotune(tuner.configs, tuner.keys, **settings)(tuner.fn)


class TritonLaunch:
    """A call with a known signature skips Triton's autotuner and its binding of arguments.

    It returns the engine's kernel for that signature, if the engine may launch it from then on.
    """

    def __init__(
        self, kernel: Any, constants: dict[str, Any], tensors: list[str], numbers: list[str],
        written: list[str], device: torch.device,
    ) -> None:  # fmt: skip
        self.configs = getattr(kernel, "configs", ())
        function = kernel.fn if self.configs else kernel
        self.__name__ = f"triton.{function.fn.__name__}"
        self.kernel = _restoring(kernel, tuple(written)) if len(self.configs) > 1 else kernel
        self.constants, self.tensors, self.numbers = constants, tensors, numbers
        self.has_hooks = bool(function.pre_run_hooks) or any(c.pre_hook for c in self.configs)
        self.places = [function.arg_names.index(name) for name in tensors]
        self.gpu = device.index if device.type == "cuda" else None
        self.known: dict[Any, tuple[Callable[..., None], list[Any], Any]] = {}

    def __call__(
        self, tensors: Sequence[torch.Tensor], numbers: tuple[Any, ...], grids: tuple[Grid, ...]
    ) -> Any:
        if self.gpu is not None and self.gpu != running.current_gpu():
            with torch.cuda.device(self.gpu):
                return self(tensors, numbers, grids)
        # Triton specialises on values, and on whether pointers are multiples of 16. By `repr`, a
        # NaN equals itself and the two zeros differ.
        key = repr(numbers), grids, *[x.data_ptr() % 16 for x in tensors]
        if known := self.known.get(key):
            launch, arguments = known[0], known[1].copy()
            for place, tensor in zip(self.places, tensors, strict=True):
                arguments[place] = tensor
            launch(*arguments)
        else:
            self._launch_through_triton(key, tensors, numbers, grids)
            known = self.known.get(key)
        return known[2] if known and not has_launch_hooks() else None

    def _launch_through_triton(self, key: Any, tensors: Any, numbers: Any, grids: Any) -> None:
        latest: list[Any] = []

        def grid_for(bound: dict[str, Any]) -> Grid:
            """There is a grid for each config, unless they all have the same."""
            pairs = zip(self.configs, grids, strict=True) if len(grids) > 1 else ()
            fitting = (
                g for c, g in pairs if all(bound.get(k, v) == v for k, v in c.kwargs.items())
            )
            latest[:] = (*next(fitting, grids[0]), 1, 1)[:3], list(bound.values())
            return latest[0]

        named = dict(zip([*self.tensors, *self.numbers], [*tensors, *numbers], strict=True))
        compiled = self.kernel[grid_for](**self.constants | named)
        if compiled is None or self.has_hooks:  # Triton's interpreter compiles nothing
            return
        grid, arguments = latest
        for place in self.places:
            arguments[place] = None
        if len(self.known) >= _REMEMBERED:
            self.known.clear()
        launch = compiled[grid]
        is_local = self.gpu is not None and all(x.is_cuda for x in tensors)
        direct = _direct(compiled, grid, arguments, self.places) if is_local else None
        self.known[key] = launch, arguments, direct


def has_launch_hooks() -> bool:
    """Profilers set them, and only Triton's own launcher calls them."""
    knobs = sys.modules["triton"].knobs.runtime
    enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def _direct(compiled: Any, grid: Grid, values: list[Any], tensors: list[int]) -> Any:
    """A kernel of our engine that takes the tensors' pointers. None if Triton must do more."""
    facts, kinds = compiled.metadata, list(compiled.src.signature.values())
    is_plain = facts.num_ctas == 1 and not any(getattr(facts, name, 0) for name in _NEEDS)
    is_flat = len(kinds) == len(values) and all(isinstance(x, str) for x in kinds)
    if not (is_plain and is_flat and min(grid) > 0):
        return None
    words: list[int] = []
    places = {}
    for at, (kind, value) in enumerate(zip(kinds, values, strict=True)):
        if at in tensors and kind.startswith("*"):
            places[at], value = len(words), 0
        elif kind in _FLOATS:
            value = int.from_bytes(bytes(_FLOATS[kind](value)), "little")
        elif kind != "constexpr" and not re.fullmatch(r"[iu]\d+", kind):
            return None
        words += [] if kind == "constexpr" else [int(value)]
    if len(places) != len(tensors):
        return None
    # Triton's own last parameters point to scratch memory, of which it needs none.
    parameters = struct.pack(f"{len(words) + 4}Q", *(x % 2**64 for x in words), 0, 0, 0, 0)
    shape, order = (*grid, 32 * facts.num_warps, facts.shared), [places[at] for at in tensors]
    return engine().foreign_kernel(compiled.function, shape, parameters, order, compiled)
