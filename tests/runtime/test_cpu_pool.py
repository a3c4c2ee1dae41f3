"""Large CPU tensors reuse memory, but never memory that anyone can still reach."""

import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from spotweld.runtime.pool import SMALLEST, Pool

SIZE = SMALLEST // 4


def take(pool, size=SIZE):
    return pool.allocate((size // 4, 4), (1, size // 4), torch.float32)


@pytest.fixture
def pool():
    """It has met the size once, so it keeps the next tensor's memory."""
    made = Pool(4 * SMALLEST)
    take(made)
    assert made.bytes == 0
    return made


def test_idle_memory_comes_back_untouched(pool):
    place = take(pool).fill_(7).data_ptr()
    again = take(pool)
    assert again.data_ptr() == place and (again == 7).all()
    assert again.stride() == (1, SIZE // 4) and again._version == 0 and again._base is None


@pytest.mark.parametrize(
    "hold",
    [
        lambda t: t,
        lambda t: t[3:].detach(),
        lambda t: t.untyped_storage(),
        lambda t: t.numpy(),
        lambda t: torch.utils.dlpack.to_dlpack(t),
        lambda t: (t * torch.ones(4, requires_grad=True)).grad_fn,
    ],
    ids=["tensor", "view", "storage", "numpy", "dlpack", "saved"],
)
def test_memory_in_use_is_not_handed_out(pool, hold):
    first = take(pool)
    place, held = first.data_ptr(), hold(first)
    del first
    assert take(pool).data_ptr() != place
    del held


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.resize_(2 * SIZE),
        lambda t: t.share_memory_(),
        lambda t: t.numpy(),
    ],
    ids=["emptied", "grown", "shared", "fixed"],
)
def test_what_a_past_owner_did_does_not_show(pool, change):
    change(take(pool))
    storage = take(pool).untyped_storage()
    assert (storage.nbytes(), storage.resizable(), storage.is_shared()) == (SMALLEST, True, False)


def test_a_storage_that_was_marked_or_is_watched_is_not_handed_out(pool):
    take(pool).untyped_storage().mark = 1
    assert not vars(take(pool).untyped_storage())
    watched = weakref.ref(take(pool).untyped_storage())
    assert take(pool).untyped_storage() is not watched()


def test_threads_never_share_memory(pool):
    def work(number):
        return all((take(pool).fill_(number) == number).all() for _ in range(50))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(6)))
    assert 0 < pool.bytes <= pool.capacity


def test_empty_and_impossible_sizes_are_left_to_torch(pool):
    for _ in range(3):
        assert pool.allocate((0, SIZE), (SIZE, 1), torch.float32).untyped_storage().nbytes() == 0
        with pytest.raises(RuntimeError, match="overflow"):
            pool.allocate((5, SIZE), (1 << 62, 1), torch.float32)
    assert pool.bytes == 0


def test_inference_mode_does_not_leak(pool):
    for inference in (True, True, False, True, False):
        with torch.inference_mode(inference):
            assert take(pool).is_inference() == inference


def test_pool_keeps_to_its_capacity(pool):
    held = [take(pool) for _ in range(9)] + [take(pool, 5 * SIZE) for _ in range(2)]
    assert pool.bytes == pool.capacity
    assert len({tensor.data_ptr() for tensor in held}) == len(held)
    for size in range(SIZE, SIZE + 1200, 4):
        take(pool, size), take(pool, size)
        assert SMALLEST <= pool.bytes <= pool.capacity


@pytest.mark.parametrize("megabytes", [0, 7])
@pytest.mark.option("cpu.pool_mb")
def test_compiled_results_are_ordinary_tensors(cpu, megabytes):
    from spotweld.runtime.pool import shared_pool

    compiled = cpu.compile(lambda x: x + 1, options={"cpu.pool_mb": megabytes})
    results = [compiled(torch.full((SIZE,), float(n))) for n in range(4)]
    assert [set(result.tolist()) for result in results] == [{1}, {2}, {3}, {4}]
    assert shared_pool(megabytes).bytes == (3 * SMALLEST if megabytes else 0)
    file = io.BytesIO()
    torch.save(results[-1], file)
    assert file.tell() < 1.01 * SMALLEST
