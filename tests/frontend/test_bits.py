"""Views of a tensor's bits as another type."""

import pytest
import torch
from support import EXACT, short_name

from spotweld.ir.plan import Invoke

NARROW = torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


def calls_in(plans):
    return [step for plan in plans for step in plan.steps if isinstance(step, Invoke)]


def every_pattern(platform, dtype):
    whole = torch.int16 if dtype.itemsize == 2 else torch.uint8
    return torch.arange(256**dtype.itemsize, device=platform.device).to(whole)


def test_every_narrow_float_is_decoded_and_encoded(platform):
    def fn(patterns):
        values = [bits.view(dtype).float() for bits, dtype in zip(patterns, NARROW, strict=True)]
        numbers = (torch.where(x.isnan(), 0, x).to(t) for x, t in zip(values, NARROW, strict=True))
        return values, [x.view(bits.dtype) + 1 for x, bits in zip(numbers, patterns, strict=True)]

    plans = platform.plans()
    platform.check(fn, [every_pattern(platform, dtype) for dtype in NARROW], tolerance=EXACT)
    assert not calls_in(plans)


def test_bytes_regroup_inside_a_kernel(platform):
    def fn(x):
        data = (x * 3).view(torch.uint8)
        words = (data ^ 1).view(torch.int64) + 1, (data & 1).view(torch.bool) * 2
        return (
            *words,
            (x > 0).view(torch.int16) - 1,
            (x.bfloat16() * x.bfloat16()).view(torch.int32) + 1,
        )

    plans = platform.plans()
    platform.check_calls(fn, [(platform.randn(n, 6 * n),) for n in (3, 7)], tolerance=EXACT)
    assert not calls_in(plans)


@pytest.mark.parametrize("dtype", NARROW[:3], ids=short_name)
def test_data_survives_a_trip_through_a_narrow_float(device_platform, dtype):
    def fn(bits, stored):
        hidden = (bits ^ 1).view(dtype)
        return hidden, hidden[1:].view(bits.dtype) ^ 1, stored.view(bits.dtype) ^ 1

    bits = every_pattern(device_platform, dtype)
    hidden, back, read = device_platform.compile(fn)(bits, bits.view(dtype))
    assert torch.equal(hidden.view(bits.dtype), bits ^ 1)
    assert torch.equal(back, bits[1:]) and torch.equal(read, bits ^ 1)


def test_a_view_shares_memory_and_sees_writes(cpu):
    def fn(x):
        y, before = x + 1, x.view(torch.int16) + 1
        x.view(torch.int32).bitwise_and_(0x7FFF0000)
        return y, y.view(torch.int32), y[1:].view(torch.uint8), before

    cpu.check(fn, cpu.randn(3, 4), tolerance=EXACT)
    y, whole, parts, _ = cpu.compile(fn)(cpu.randn(3, 4))
    assert y.data_ptr() == whole.data_ptr() == parts.data_ptr() - 16
