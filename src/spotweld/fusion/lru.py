"""Caches that let equal definitions share their plans."""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from spotweld.fusion.definition import Fusion, FusionDefinition
from spotweld.fusion.errors import FusionError
from spotweld.fusion.executor_cache import FusionExecutorCache
from spotweld.fusion.script import translate_fusion


class LRUCache:
    def __init__(self, max_fusions: int) -> None:
        if type(max_fusions) is not int or max_fusions < 1:
            raise FusionError(f"max_fusions must be a positive integer, not {max_fusions!r}")
        self._capacity, self._lookups, self._hits = max_fusions, 0, 0
        self._entries: OrderedDict[str, FusionExecutorCache] = OrderedDict()
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        key = translate_fusion(fusion)
        with self._lock:
            self._lookups += 1
            if key in self._entries:
                self._hits += 1
                self._entries.move_to_end(key)
            else:
                self._entries[key] = FusionExecutorCache(fusion, self._lookups - self._hits - 1)
                if len(self._entries) > self._capacity:
                    self._entries.popitem(last=False)
            return self._entries[key]

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        return (
            f"{len(self._entries)} of at most {self._capacity} fusions,"
            f" {self._lookups} lookups, {self._hits} hits"
        )


class LruFusionCache(LRUCache):
    """Decorates a function that returns a FusionDefinition, and gives it `stats`, `num_fusions`."""

    def __init__(self, max_fusions: int = 16384) -> None:
        super().__init__(max_fusions)

    def __call__(self, define: Callable[..., FusionDefinition]) -> Any:
        @functools.wraps(define)
        def cached(*args: Any, **kwargs: Any) -> FusionDefinition:
            fd = define(*args, **kwargs)
            if not isinstance(fd, FusionDefinition):
                came = type(fd).__name__
                raise FusionError(f"the function must return a FusionDefinition, not a {came}")
            fd.fec = self.cache_compile(fd._defined())
            return fd

        vars(cached).update(stats=self.stats, num_fusions=self.num_fusions)
        return cached
