"""Checks the arguments of a call against the inputs that a fusion declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.fusion.datatypes import COMPLEX, FLOATING, INTEGER, TORCH, category, number_type
from spotweld.fusion.errors import FusionError
from spotweld.fusion.recording import plain_number
from spotweld.fusion.values import TensorView, Val
from spotweld.ir.graph import leaves
from spotweld.torch_shim.autograd import is_zero_tensor

_KEYS = """
def key(args):
    {unpack}
    return ({scalars}), {layouts}

def matcher(same_kind, scalars):
    def matches(args):
        {unpack}
        return same_kind({tensors}) and ({scalars}) == scalars
    return matches
"""


def as_device(device: Any) -> torch.device:
    """An integer is the index of a GPU."""
    try:
        found = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise FusionError(f"device must be a CPU, a CUDA device or a GPU's index, not {device!r}")
    if found.type == "cpu":
        return torch.device("cpu")
    if found.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return found


def _tensor_problem(declared: TensorView, shape: tuple[int, ...], arg: Any) -> str | None:
    if not isinstance(arg, torch.Tensor):
        return f"a tensor, not a {type(arg).__name__}"
    if type(arg).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        advice = "; use execute_with_dtensors" * hasattr(arg, "device_mesh")
        return f"a plain tensor, not a {type(arg).__name__}{advice}"
    if arg.layout is not torch.strided or arg.is_nested:
        return f"a strided tensor, not a {'nested' if arg.is_nested else arg.layout} one"
    if arg.is_neg():
        return "a tensor without a lazy negation; call resolve_neg() on it"
    if arg.dtype is not TORCH[declared.dtype()]:
        return f"of dtype {TORCH[declared.dtype()]}, not {arg.dtype}"
    if arg.dim() != len(shape):
        return f"of rank {len(shape)}, not {arg.dim()}"
    if any(want not in (-1, size) for want, size in zip(shape, arg.shape, strict=True)):
        what = "" if shape == declared._declaration.shape else "this rank's part, "
        return f"{what}of shape {list(shape)}, not {list(arg.shape)}"
    if declared._declaration.is_cpu and arg.is_cuda:
        return f"on the CPU, not on {arg.device}"
    return None


def _scalar_problem(declared: Val, arg: Any) -> str | None:
    number, kind = plain_number(arg), category(declared.dtype())
    if number is None or category(number_type(number)) > kind:
        wanted = {INTEGER: "an int", FLOATING: "a float", COMPLEX: "a complex"}.get(kind, "a bool")
        return f"{wanted}, not a {type(arg).__name__}"
    if kind == INTEGER:
        limits = torch.iinfo(TORCH[declared.dtype()])
        if not limits.min <= number <= limits.max:
            return f"within the range of {declared.dtype().name}, not {number}"
    return None


def checked_arguments(
    declared: Sequence[Val], shapes: Mapping[Val, tuple[int, ...]], args: Any
) -> list[Any]:
    """One for each input: a list among them, as for `define_vector`, stands for its items."""
    if not isinstance(args, list | tuple):
        raise FusionError(f"inputs must be a list, not a {type(args).__name__}")
    args = list(leaves(args))
    if len(args) != len(declared):
        raise FusionError(f"inputs must have {len(declared)} entries, not {len(args)}")
    for position, (value, arg) in enumerate(zip(declared, args, strict=True)):
        if isinstance(value, TensorView):
            problem = _tensor_problem(value, shapes[value], arg)
        else:
            problem = _scalar_problem(value, arg)
        if problem:
            raise FusionError(f"input {position} must be {problem}")
    return args


def device_of(args: Sequence[Any], asked: Any) -> torch.device:
    """Where a call runs. 0-d CPU tensors go with any device."""
    device, reason = (None, "") if asked is None else (as_device(asked), "as `device` asks")
    tensors = [(i, arg) for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    for position, arg in tensors:
        if not (arg.is_cpu or arg.is_cuda):
            raise FusionError(f"input {position} must be on a CPU or a GPU, not on {arg.device}")
        if arg.is_cuda or arg.dim():
            if device is None:
                device, reason = arg.device, f"as input {position} is"
            if arg.device != device:
                raise FusionError(
                    f"input {position} must be on {device}, {reason}, not {arg.device}"
                )
    if device is None:
        return as_device("cuda" if not tensors and torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise FusionError(f"device must be one of {torch.cuda.device_count()} GPUs, not {device}")
    return device


class CallKeys:
    """Fast functions of all that the checks and a plan depend on. They may raise on bad input."""

    def __init__(self, declared: Sequence[Val], steering: set[int]) -> None:
        self.tensors = [i for i, value in enumerate(declared) if value.is_tensor()]
        layouts = "".join(
            f"type(a{i}), a{i}.shape, a{i}.stride(), a{i}.dtype, a{i}.device, a{i}.is_neg(), "
            f"is_zero_tensor(a{i}), "
            for i in self.tensors
        )
        scalars = "type(args), "
        for i, value in enumerate(declared):
            if i in steering:
                scalars += f"type(a{i}), a{i}, "
            elif not value.is_tensor():
                scalars += f"type(a{i}), "
                if category(value.dtype()) == INTEGER:
                    limits = torch.iinfo(TORCH[value.dtype()])
                    scalars += f"{limits.min:d} <= a{i} <= {limits.max:d}, "
        unpack = f"[{', '.join(f'a{i}' for i in range(len(declared)))}] = args"
        text = _KEYS.format(
            unpack=unpack, layouts=layouts, scalars=scalars,
            tensors=", ".join(f"a{i}" for i in self.tensors),
        )  # fmt: skip
        scope: dict[str, Any] = {"is_zero_tensor": is_zero_tensor}
        exec(text, scope)
        self.key: Callable[[Any], Any] = scope["key"]
        self._matcher = scope["matcher"]

    def matcher(self, args: Sequence[Any]) -> Callable[[Any], bool]:
        """A test, cheaper than a key, that passes only arguments with the same key as these."""
        same_kind = torch_shim.same_kind_as([args[i] for i in self.tensors])
        return self._matcher(same_kind, self.key(args)[0])
