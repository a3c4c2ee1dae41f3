"""Every FFT as complex transforms of rows, which FFTW and cuFFT run, on pairs of real numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld.aot.steps import Fourier
from spotweld.frontend.lowering.context import Context, aten, lowers
from spotweld.ir.graph import CallKind, Node, Result, dense_strides
from spotweld.ops import operands

_library = torch.library.Library("spotweld", "FRAGMENT")
_library.define("fourier(Tensor pairs, bool forward) -> Tensor")
_fourier = torch.ops.spotweld.fourier.default


@torch.library.impl("spotweld::fourier", "default", lib=_library)
def _in_eager(pairs: Tensor, forward: bool) -> Tensor:
    """Along the dimension before the pairs, and not normalised."""
    x = torch.complex(*pairs.unbind(-1))
    return torch.view_as_real(torch.fft.fft(x) if forward else torch.fft.ifft(x, norm="forward"))


@torch.library.register_fake(_fourier, lib=_library)
def _fake(pairs: Tensor, forward: bool) -> Tensor:
    return pairs.new_empty(pairs.shape)


@lowers(_fourier)
def _lower(c: Context, pairs: Node, forward: bool) -> Node:
    step = Fourier(forward, "fftw" if c.device == "cpu" else "cufft")
    given = operands.stored(c.builder, c.builder.cast(pairs, pairs.dtype.compute))
    call = c.translator.call(step, CallKind.LIBRARY, (given,))
    return c.builder.derive(Result, given, inputs=(call,), strides=dense_strides(c.shape))


def _transformed(pairs: Tensor, dims: list[int], forward: bool) -> Tensor:
    for dim in dims:
        pairs = _fourier(pairs.movedim(dim, -2), forward).movedim(-2, dim)
    return pairs


def _scaled(x: Tensor, sizes: list[Any], normalization: int) -> Tensor:
    """torch's modes divide by 1, by the root of the number of points, and by that number."""
    return x / math.prod(sizes) ** (normalization / 2) if normalization else x


def _as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))


def _c2c(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    pairs = _transformed(torch.view_as_real(x.resolve_conj()), dims, forward)
    return _as_complex(_scaled(pairs, [x.shape[dim] for dim in dims], normalization))


def _r2c(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = dims
    pairs = _transformed(F.pad(x[..., None], (0, 1)), [last], True)
    pairs = pairs.narrow(last, 0, x.shape[last] // 2 + 1) if onesided else pairs
    pairs = _transformed(pairs, others, True)
    return _as_complex(_scaled(pairs, [x.shape[dim] for dim in dims], normalization))


def _c2r(x: Tensor, dims: list[int], normalization: int, length: Any) -> Tensor:
    """The other half of the spectrum adds the conjugate, which doubles the real part."""
    *others, last = dims
    pairs = _transformed(torch.view_as_real(x.resolve_conj()), others, False)
    half = pairs.narrow(last, 0, length // 2 + 1).movedim(last, -2)
    at = torch.arange(half.shape[-2], device=x.device)[:, None]
    half = torch.where((at > 0) & (2 * at < length), 2 * half, half)
    whole = F.pad(half, (0, 0, 0, length - half.shape[-2]))
    real = _fourier(whole, False)[..., 0].movedim(-1, last).contiguous()
    return _scaled(real, [real.shape[dim] for dim in dims], normalization)


DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten._fft_c2c.default: _c2c,
    aten._fft_r2c.default: _r2c,
    aten._fft_c2r.default: _c2r,
}
