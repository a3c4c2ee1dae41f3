"""Records CUDA graphs."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from spotweld import torch_shim
from spotweld.runtime.streams import new_stream

_capturing = threading.RLock()
_shared: weakref.WeakValueDictionary[Any, GraphPool] = weakref.WeakValueDictionary()


class GraphPool:
    """The memory for the temporaries of some graphs, which hold `lock` while they use it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.RLock()
        self._handle = torch.cuda.graph_pool_handle()
        self._anchor: Any = None
        # torch keeps a cuBLAS workspace for each stream, which a captured call goes on using.
        self._stream = new_stream(device)

    def record(self, body: Callable[[], None]) -> Callable[[], None]:
        """A function that does again what `body` would have queued on the GPU."""
        with _capturing, torch.cuda.device(self.device):
            if self._anchor is None:  # torch drops a pool for good with its last graph
                with warnings.catch_warnings(action="ignore"):
                    self._anchor = self._capture(lambda: None)
            return self._capture(body).replay

    def _capture(self, body: Callable[[], None]) -> Any:
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream, collects = self._stream, gc.isenabled()
        stream.wait_stream(caller)  # beginning resets the generator's state, which replays read
        gc.disable()  # freeing another graph would end the capture
        try:
            with torch.cuda.stream(stream):
                with torch.inference_mode(False):
                    graph.capture_begin(self._handle, capture_error_mode="thread_local")
                try:
                    body()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        caller.wait_stream(stream)
        return graph


class Recorder:
    """All that replaying needs of one GPU."""

    def __init__(self, device: torch.device, shares_pool: bool) -> None:
        self.device, self.shares_pool = device, shares_pool
        self.is_inside_capture = torch.cuda.is_current_stream_capturing
        self._switch = torch_shim.cuda_device_switch()

    def stream(self) -> int:
        return torch_shim.current_stream(self.device.index)

    def pool(self) -> GraphPool:
        """Graphs on different streams may run at once, so they share nothing."""
        if not self.shares_pool:
            return GraphPool(self.device)
        key = self.device, self.stream()
        return _shared.get(key) or _shared.setdefault(key, GraphPool(self.device))

    def on_device(self, run: Callable[[list[Any]], Any], args: list[Any]) -> Any:
        enter, restore = self._switch
        previous = enter(self.device.index)
        try:
            return run(args)
        finally:
            if previous != self.device.index:
                restore(previous)
