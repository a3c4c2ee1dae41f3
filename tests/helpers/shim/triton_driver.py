"""A Triton driver with no GPU: kernels compile for sm_90, and each launch is interpreted."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction


def launcher(source, metadata):
    def launch(x, y, z, stream, function, packed, extra, enter, leave, *args):
        # The binary is right only for the arguments that it was specialised on.
        for (at,), value in source.constants.items():
            assert args[at] == value
        for (at,), facts in source.attrs.items():
            number = args[at].data_ptr() if torch.is_tensor(args[at]) else args[at]
            assert not facts or number % 16 == 0
        InterpretedFunction(source.fn.fn)[x, y, z](*args)

    return launch


def benchmark(call, quantiles):
    call()
    benchmark.calls += 1
    return [1 / benchmark.calls] * 3  # the last config wins


def install(monkeypatch):
    benchmark.calls = 0
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        get_device_properties=lambda _: {"max_shared_mem": 1 << 17},
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: -1,  # Triton caches by device, and a real GPU may be 0
        get_current_stream=lambda _: 0,
        get_benchmarker=lambda: benchmark,
        launcher_cls=launcher,
        utils=utils,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: True)
