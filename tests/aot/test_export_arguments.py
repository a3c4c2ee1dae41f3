"""What a package does to the memory of its arguments, its results and its temporaries."""

import ctypes
import gc
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld import InputError


class Foreign:
    """An array of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def step(x, cache):
    return cache.add_(x) * 2


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    shapes, args = [{0: Dim("n", min=2)}] * 2, (torch.ones(4), torch.ones(4))
    path = tmp_path_factory.mktemp("step")
    return spotweld.load(spotweld.export(step, args, path, dynamic_shapes=shapes))


def resident_mib():
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20


@pytest.mark.parametrize("stride", [1, 2])
def test_autograd_learns_of_a_write(package, stride):
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    cache = torch.ones(4 * stride)[::stride]
    of_x, of_cache = (weight * x).sum(), (weight * cache).sum()
    package(x, cache)
    assert_close(torch.autograd.grad(of_x, weight), (x,))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_cache.backward()
    with pytest.raises(InputError, match="'cache' is overwritten, but requires a gradient"):
        package(x, weight)
    with torch.no_grad():
        package(x, weight)
    with torch.inference_mode():
        assert_close(package(x, torch.ones(4)), weight * 2)


def test_a_write_reaches_a_lazily_negated_tensor(package):
    cache = torch.complex(torch.zeros(4), torch.ones(4)).conj().imag
    assert_close(package(torch.full((4,), 3.0), cache), torch.full((4,), 4.0))
    assert_close(cache, torch.full((4,), 2.0))


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray, Foreign])
def test_strided_arguments_must_not_overlap_one_that_is_written(package, wrap):
    memory = np.arange(12, dtype=np.float32)
    for x, cache in ((memory[:8:2], memory[:4]), (memory[2:6], memory[:8:2]), (memory[::3],) * 2):
        with pytest.raises(InputError, match="'cache' is written, and so must not overlap input"):
            package(wrap(x), wrap(cache))
    with pytest.raises(InputError, match="its elements must not overlap each other"):
        package(wrap(memory[4:8]), wrap(np.lib.stride_tricks.as_strided(memory, (4,), (0,))))
    assert memory.tolist() == list(range(12))
    package(wrap(memory[:8:2]), wrap(memory[1:8:2]))
    assert memory[:8].tolist() == [0, 1, 2, 5, 4, 9, 6, 13]


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_a_read_only_array_is_read_but_not_written(package, wrap):
    constant = np.frombuffer(np.ones(4, np.float32).tobytes(), np.float32)
    with pytest.raises(InputError, match="'cache' is overwritten, but is read-only"):
        package(wrap(constant.copy()), wrap(constant))
    assert np.from_dlpack(package(wrap(constant), wrap(constant.copy()))).tolist() == [4] * 4


def test_a_capsule_frees_its_memory_whether_or_not_it_is_used(package):
    ones = np.ones(1 << 21, np.float32)
    before = resident_mib()
    for _ in range(16):
        result = package(Foreign(ones), Foreign(ones.copy()))
        used = torch.from_dlpack(result.__dlpack__())
        with pytest.raises(TypeError):  # the capsule dies while this is pending
            int(result.__dlpack__())
    del result
    assert resident_mib() - before < 64 and used.eq(4).all()


def test_the_temporaries_of_large_calls_are_given_back(tmp_path):
    def model(x, up, down):
        return (x @ up).relu() @ down

    weights, small, large = (
        (torch.ones(1, 1024), torch.ones(1024, 1)),
        *torch.ones(80_008, 1).split([8, 80_000]),
    )
    shapes = {0: Dim("rows", min=1)}, None, None
    package = spotweld.load(
        spotweld.export(model, (small, *weights), tmp_path, dynamic_shapes=shapes)
    )
    package(small, *weights)
    before = resident_mib()
    threads = [threading.Thread(target=package, args=(large, *weights)) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert resident_mib() - before < 128
    for _ in range(3):
        assert package(large, *weights).eq(1024).all()
    assert resident_mib() - before > 256  # a steady need keeps its memory
    for _ in range(40):
        assert package(small, *weights).eq(1024).all()
    assert resident_mib() - before < 128
