"""Complex arithmetic between real tensors is generated, and keeps eager's values and aliases."""

import pytest
import torch
from support import INF, NAN, WITH_FALLBACK
from torch import view_as_complex, view_as_real

from spotweld.frontend.rewrites import complex_formulas
from spotweld.ir.plan import Invoke, Launch


def rotate(x, turns):
    pairs = view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotary_embedding_is_one_kernel(platform, dynamic):
    def fn(x, angles):
        return rotate(x, torch.polar(torch.ones_like(angles), angles))

    plans, x = platform.plans(), platform.randn(2, 9, 3, 16, dtype=torch.bfloat16)
    platform.check(fn, x, platform.randn(9, 8), dynamic=dynamic)
    assert [type(s) for s in plans[0].steps if isinstance(s, Launch | Invoke)] == [Launch]


def test_a_table_of_turns_is_read_in_place_in_both_passes(platform):
    plans, turns = platform.plans(), torch.complex(platform.randn(9, 8), platform.randn(9, 8))
    platform.check(rotate, platform.leaf(2, 9, 3, 16), turns, options=WITH_FALLBACK)
    calls = {s.call.origin.op for plan in plans for s in plan.steps if isinstance(s, Invoke)}
    assert len(plans) == 2 and not calls & {"aten.mul.Tensor", "aten.view_as_complex.default"}


def test_views_of_complex_memory_stay_views(cpu):
    def fn(z, x):
        square, mixed = z * z, view_as_real((z.conj() - torch.complex(x, x[0])).t()) + 1
        z.mul_(2)
        return square, view_as_real(square), mixed

    z, x = torch.randn(5, 6, dtype=torch.complex64), cpu.randn(5, 6)
    cpu.check(fn, z, x, options=WITH_FALLBACK)
    square, parts, _ = cpu.compile(fn, options=WITH_FALLBACK)(z, x)
    assert square.data_ptr() == parts.data_ptr()


@pytest.mark.parametrize("shape", [(), (5, 6)])
def test_gradients_through_complex_numbers(device_platform, shape):
    def fn(x):
        z = torch.complex(x, x.sin())
        return view_as_real(z * (2 + 1j) / 3j), (x * 1j + z).imag, torch.sub(z, x, alpha=2j).imag

    x = device_platform.tensor(0.5).requires_grad_() if not shape else device_platform.leaf(*shape)
    device_platform.check(fn, x, options=WITH_FALLBACK)


EDGES = [0.0, -0.0, 1.0, -2.5, 1e-3, 88.9, 1e-30, -1e30, INF, -INF, NAN]


def test_infinities_and_nans_are_eagers(platform):
    def fn(z, w, x):
        pairs = z + w, torch.sub(z, w, alpha=2j), z * w, z / w, z * x, 2 - z, z == w, z.bool()
        return *pairs, z.abs(), z.angle(), z.exp(), z.reciprocal(), z**2, z.log(), z.sqrt()

    z = torch.complex(*torch.cartesian_prod(*[platform.tensor(EDGES)] * 2).t())
    args = z, z[torch.randperm(len(z))], z.real.flip(0)
    got, wanted = list(platform.compile(fn)(*args)), fn(*args)
    for at in (-2, -1) if z.is_cuda else ():
        # A GPU's logarithms and roots go through polar form, which loses a part that is tiny.
        is_near = (got[at] - wanted[at]).abs() < 1e-6 * wanted[at].abs() + 1e-7
        got[at] = torch.where(is_near, wanted[at], got[at])
    for ours, eager in zip(got, wanted, strict=True):
        parts = (view_as_real(x) if x.is_complex() else x for x in (ours, eager))
        torch.testing.assert_close(*parts, rtol=1e-5, atol=1e-37, equal_nan=True)


def test_cubes_keep_eagers_infinities(device_platform):
    def fn(z):
        return view_as_real(z**3), view_as_real(z**-2)

    parts = device_platform.tensor([0, -2.5, 1e13, -1e20, INF, NAN])
    z = view_as_complex(torch.cartesian_prod(parts, parts))
    found = device_platform.compile(fn, options=WITH_FALLBACK)(z)
    torch.testing.assert_close(found, fn(z), rtol=1e-5, atol=1e-37, equal_nan=True)


def test_a_gpu_contracts_products_and_lets_an_exponential_overflow(gpu_platform, monkeypatch):
    monkeypatch.setattr(complex_formulas, "is_on_gpu", lambda _: True)
    z = gpu_platform.tensor([1e30 + 1e30j, 88.9 + 88.9j, 88.9 + 1j])
    square, power = gpu_platform.compile(lambda z: (z * z, z.exp()))(z)
    side = z[1].real
    assert square.real[:2].tolist() == [-INF, side.double() ** 2 - side**2]
    assert power[2] == complex(INF, INF)


def test_complex_arguments_results_and_gradients(platform):
    def fn(z, w, x):
        mixed = torch.where(x > 0, (z.t() * w.conj()).exp(), x / w)
        return (
            mixed,
            mixed.abs().sum(0),
            torch.cat([z, z.sgn()]).to(torch.complex128).sum(0).cfloat(),
        )

    z, w = (torch.complex(platform.randn(*n), platform.randn(*n)) for n in ((5, 6), (5,)))
    platform.check(fn, z.requires_grad_(), w.requires_grad_(), platform.leaf(6, 5))


def test_a_complex_result_can_be_overwritten(cpu):
    z = torch.randn(4, dtype=torch.complex64, requires_grad=True)
    compiled = cpu.compile(lambda z: (z * z, z * z))
    for given in (z, z.detach()):
        first, second = compiled(given)
        first.mul_(z)
        torch.testing.assert_close((first, second), (z**3, z**2))
