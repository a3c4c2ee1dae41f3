"""What only a real GPU can show."""

import threading

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def normalize(x):
    return (x - x.mean(0)).softmax(-1)


def test_more_than_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    x = torch.randint(0, 100, (2**16 + 3, 2**15 + 8), dtype=torch.int8, device="cuda")
    x[-1, -1] = 120
    compiled = torch.compile(
        lambda x: (x + 1, x.t().contiguous(), x.amax(1), x.amax(0), x.argmax()), backend="spotweld"
    )
    plus, turned, along, down, position = compiled(x)
    assert torch.equal(plus, x + 1) and torch.equal(turned, x.t())
    assert torch.equal(along, x.amax(1)) and torch.equal(down, x.amax(0))
    assert position == x.numel() - 1


def test_kernels_run_on_the_current_stream():
    compiled, x = (
        torch.compile(normalize, backend="spotweld"),
        torch.randn(4096, 512, device="cuda"),
    )
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        torch.testing.assert_close(compiled(x.mul_(3)), normalize(x))


def test_a_chain_of_overlapping_launches_sees_each_result():
    def step(x):
        return x.flip(0) + 1

    compiled, x = torch.compile(step, backend="spotweld"), torch.zeros(1 << 20, device="cuda")
    compiled(x)
    torch.cuda._sleep(100_000_000)
    for _ in range(500):
        x = compiled(x)
    assert x.unique().tolist() == [500]


def test_capture_in_a_cuda_graph():
    compiled, x = (
        torch.compile(normalize, backend="spotweld"),
        torch.randn(4096, 512, device="cuda"),
    )
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, normalize(x))


def test_calls_from_new_threads():
    compiled = torch.compile(normalize, backend="spotweld")
    inputs, results = list(torch.randn(4, 300, 200, device="cuda").clone().unbind()), {}
    compiled(inputs[0])

    def work(n):
        for _ in range(100):
            results[n] = compiled(inputs[n])

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close([results[n] for n in range(4)], list(map(normalize, inputs)))


def test_scalars_on_the_host_mix_with_gpu_tensors():
    def fn(x, scale):
        return x * scale + scale.sqrt(), (x.sum() * 2).cpu() + 1

    args = torch.randn(100, device="cuda"), torch.tensor(2.5)
    torch.testing.assert_close(torch.compile(fn, backend="spotweld")(*args), fn(*args))


def whole_numbers(*shape):
    return torch.randint(-1, 2, shape, device="cuda").bfloat16()


@pytest.mark.parametrize("shared_pool", [True, False])
def test_graphs_on_two_streams_share_no_workspace(cuda, shared_pool):
    def fn(a, b):  # torch runs this GEMM, and splits its long sums through its workspace
        return torch.mm(a * 2, b, out_dtype=torch.float32) + 1

    options = {"cudagraphs.enabled": True, "cudagraphs.shared_pool": shared_pool}
    executables, jobs = cuda.executables(), []
    compiled = cuda.compile(
        fn, options=options | {"fusion.matmul": False, "compile.fallback": True}
    )
    for _ in range(2):
        args = whole_numbers(128, 1 << 17), whole_numbers(1 << 17, 128)
        jobs.append((torch.cuda.Stream(), args, fn(*args), torch.zeros((), device="cuda")))
    for delay in (0, 30_000_000, 30_000_000):
        torch.cuda.synchronize()
        for stream, *_ in jobs:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(delay)
        for stream, args, expected, wrong in jobs * 30:
            with torch.cuda.stream(stream):
                wrong += (compiled(*args) != expected).any()
    torch.cuda.synchronize()
    assert executables[0].replayers[0].replays > 100
    assert [job[-1].item() for job in jobs] == [0, 0]


def test_results_of_side_streams_wait_for_the_callers_stream(cuda, monkeypatch):
    def fn(inputs, w):
        return [(x @ w).tanh() @ w for x in inputs]

    recorded = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, s: recorded.append((x, s)))
    options = {"streams.extra": 2, "rewrite.batch_ops": False, "fusion.horizontal": False}
    args = [cuda.randn(rows, 64) for rows in (64, 80, 96)], cuda.randn(64, 64)
    results = cuda.compile(fn, options=options)(*args)
    assert {stream for _, stream in recorded} == {torch.cuda.current_stream()}
    assert len({x.data_ptr() for x, _ in recorded} & {x.data_ptr() for x in results}) == 2


def test_deterministic_results_do_not_depend_on_addresses(cuda):
    def fn(x, *weights):
        return [(x @ w.T).tanh() for w in weights]

    x, weights = cuda.randn(64, 8192), (cuda.randn(512, 8192) / 90).repeat(3, 1, 1)
    evenly = [w.detach() for w in weights]
    torch.use_deterministic_algorithms(True)
    try:
        compiled = cuda.compile(fn, options={"fusion.matmul": False})
        assert all(map(torch.equal, compiled(x, *evenly), compiled(x, *evenly[::-1])))
    finally:
        torch.use_deterministic_algorithms(False)
