"""Maps between torch's element types and ours."""

import torch

from spotweld.ir.dtypes import DType

TORCH_DTYPES: dict[DType, torch.dtype] = {
    d: getattr(torch, d.torch_name) for d in DType if d is not DType.OPAQUE
}
_OURS = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    return _OURS.get(dtype, DType.OPAQUE)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether our kernels can read this tensor."""
    return (
        tensor.dtype in _OURS
        and tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_neg())
    )
