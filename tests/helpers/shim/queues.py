"""Stand-ins for CUDA graphs and streams, which run on CPU tensors."""

import ctypes
import threading

import torch

from spotweld.runtime import streams
from spotweld.runtime.cuda_graphs import capture_safety, capturing, replaying


def at_same_address(value):
    """A graph knows where a tensor was, and does not keep it alive."""
    if not torch.is_tensor(value) or not value.numel():
        return value
    span = 1 + sum((n - 1) * step for n, step in zip(value.shape, value.stride(), strict=True))
    memory = (ctypes.c_char * (span * value.itemsize)).from_address(value.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


class Recorder:
    lock = threading.RLock()

    def __init__(self, device, shares_pool):
        self.device = device

    def is_inside_capture(self):
        return False

    def stream(self):
        return 0

    def pool(self):
        return self

    def record(self, body):
        return body

    def on_device(self, run, args):
        return run(args)


class Lanes(streams.Lanes):
    def fork(self, count):
        pass

    def switch(self, lane):
        pass

    def hand_over(self, *made):
        pass


def install(monkeypatch):
    record, regions = replaying.Replayer._record, streams.parallel_regions
    monkeypatch.setattr(capture_safety, "is_gpu", lambda device: True)
    monkeypatch.setattr(capturing, "Recorder", Recorder)
    monkeypatch.setattr(
        replaying.Replayer,
        "_record",
        lambda self, shape, values: record(self, shape, list(map(at_same_address, values))),
    )
    monkeypatch.setattr(streams, "Lanes", Lanes)
    # The last lane first, which is as valid an order as any.
    monkeypatch.setattr(streams, "parallel_regions", lambda *a: [r[::-1] for r in regions(*a)])
