"""Launches a user's Triton kernel. Their Triton compiles and tunes it, once for each signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

Grid = tuple[int, ...]
_REMEMBERED = 256  # signatures


@cache
def _restoring(tuner: Any, written: tuple[str, ...]) -> Any:
    """Tuning runs a kernel many times, which must not add up in the tensors that it updates."""
    import triton

    names = [*dict.fromkeys([*tuner.restore_value, *written])]
    settings = {"reset_to_zero": tuner.reset_to_zero, "restore_value": names}
    return triton.autotune(tuner.configs, tuner.keys, **settings)(tuner.fn)


class TritonLaunch:
    """A call with a known signature skips Triton's autotuner and its binding of arguments."""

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
        self.known: dict[Any, tuple[Callable[..., None], list[Any]]] = {}

    def __call__(
        self, tensors: Sequence[torch.Tensor], numbers: tuple[Any, ...], grids: tuple[Grid, ...]
    ) -> None:
        if self.gpu is not None and self.gpu != torch.cuda.current_device():
            with torch.cuda.device(self.gpu):
                return self(tensors, numbers, grids)
        # Triton specialises on values, and on whether pointers are multiples of 16. By `repr`, a
        # NaN equals itself and the two zeros differ.
        key = repr(numbers), grids, *[x.data_ptr() % 16 for x in tensors]
        if known := self.known.get(key):
            launch, arguments = known[0], known[1].copy()
            for place, tensor in zip(self.places, tensors, strict=True):
                arguments[place] = tensor
            return launch(*arguments)
        return self._launch_through_triton(key, tensors, numbers, grids)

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
        self.known[key] = compiled[grid], arguments
