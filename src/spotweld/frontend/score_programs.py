"""A score function as text, so that an operator can carry it through autograd and the caches.

A program is a JSON list of steps, each the name of a pointwise function of torch's and its
arguments. An argument `{"value": n}` is the scores if n is zero, and otherwise counts through the
captured tensors and then the earlier steps.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from spotweld import torch_shim
from spotweld.frontend.decompositions import decompositions
from spotweld.ir.dtypes import DType
from spotweld.torch_shim.dtypes import TORCH_DTYPES

OWNERS = {"torch": torch, "functional": torch.nn.functional, "method": Tensor, "operator": operator}


def run(program: str, scores: Tensor, *captured: Tensor) -> Tensor:
    values = [scores, *captured]

    def argument(given: Any) -> Any:
        return values[given["value"]] if isinstance(given, dict) else given

    for owner, name, args, kwargs in json.loads(program or "[]"):
        named = {key: argument(value) for key, value in kwargs.items()}
        values.append(getattr(OWNERS[owner], name)(*map(argument, args), **named))
    return values[-1] if program else scores


def _gradients(program: str, wanted: Sequence[bool]) -> Callable[..., list[Tensor]]:
    def gradients(scores: Tensor, upstream: Tensor, *captured: Tensor) -> list[Tensor]:
        marked = zip((scores, *captured), (True, *wanted), strict=True)
        inputs = [x.detach().requires_grad_(is_wanted) for x, is_wanted in marked]
        trained = [x for x in inputs if x.requires_grad]
        if not (result := run(program, *inputs)).requires_grad:
            return [torch.zeros_like(x) for x in trained]
        return list(torch.autograd.grad(result, trained, upstream, materialize_grads=True))

    return gradients


@lru_cache(maxsize=256)
def traced(
    program: str, dtypes: tuple[DType, ...], wanted: tuple[bool, ...] | None
) -> fx.GraphModule:
    """The ATen graph for one score. With `wanted`, it is the gradient's, for those tensors too."""
    with (
        torch_shim.real_tensors(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        kinds = [DType.F32] * (1 if wanted is None else 2) + [dtype.compute for dtype in dtypes]
        examples = [torch.ones((), dtype=TORCH_DTYPES[kind], device="cpu") for kind in kinds]
        function = (lambda *x: run(program, *x)) if wanted is None else _gradients(program, wanted)
        return make_fx(function, decompositions())(*examples)
