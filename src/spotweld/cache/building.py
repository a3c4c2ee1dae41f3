"""Builds kernels in parallel, each distinct one once."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from spotweld.cache.disk import cache_folder, offer, read_entry, sole_builder, write_entry
from spotweld.options import Options
from spotweld.platforms import check_system

check_system()  # whatever compiles imports this module


class _Workshop:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)  # threads do not survive a fork

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.pools: dict[int, ThreadPoolExecutor] = {}
        self.builds: dict[tuple[Path | None, str], _Build] = {}


_workshop = _Workshop()


class _Build:
    """A failure is never final: the compiler may have been killed, or the disk full."""

    def __init__(self, obtain: Callable[[], bytes], jobs: int, path: Path | None) -> None:
        self.obtain, self.jobs, self.path = obtain, jobs, path
        self.start()

    def start(self) -> None:
        if self.jobs not in _workshop.pools:
            _workshop.pools[self.jobs] = ThreadPoolExecutor(self.jobs, "spotweld-build")
        self.attempt, self.process = _workshop.pools[self.jobs].submit(self.obtain), os.getpid()
        self.predates_a_failure = False

    @property
    def has_failed(self) -> bool:
        return self.attempt.done() and (self.attempt.cancelled() or bool(self.attempt.exception()))

    def result(self) -> bytes:
        with _workshop.lock:
            for build in _workshop.builds.values() if self.attempt.cancelled() else ():
                if build.attempt.cancelled():
                    build.start()
            if self.has_failed or (self.process != os.getpid() and not self.attempt.done()):
                self.start()
        try:
            binary = self.attempt.result()
        except CancelledError:  # by a Ctrl-C in another thread
            return self.result()
        except (Exception, KeyboardInterrupt) as error:
            is_ctrl_c = isinstance(error, KeyboardInterrupt)
            if self.predates_a_failure and not is_ctrl_c:  # its cause may be gone by now
                return self.result()
            for build in list(_workshop.builds.values()):
                build.predates_a_failure = True
                if is_ctrl_c:  # Python would otherwise work through the whole queue before it exits
                    build.attempt.cancel()
            raise
        if self.path:
            offer(self.path, binary)
        return binary


def unfinished_builds() -> int:
    return sum(not build.attempt.done() for build in list(_workshop.builds.values()))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CachingBuilder:
    def __init__(self, options: Options) -> None:
        self.folder = cache_folder(options.cache) / "kernels" if options.cache.enabled else None
        self.max_bytes = options.cache.max_mb << 20
        self.jobs = options.build.jobs or min(_usable_cores(), 32)

    def __call__(self, key: Sequence[str], compile_: Callable[[], bytes]) -> _Build:
        name = hashlib.sha256("\0".join(key).encode()).hexdigest()
        with _workshop.lock:
            build = _workshop.builds.get((self.folder, name))
            if build is None or build.has_failed:
                path = self.folder and self.folder / name
                build = _Build(partial(self._obtain, path, compile_), self.jobs, path)
                _workshop.builds[self.folder, name] = build
        return build

    def _obtain(self, path: Path | None, compile_: Callable[[], bytes]) -> bytes:
        if path is None:
            return compile_()
        if (binary := read_entry(path, offers=False)) is None:
            with sole_builder(path):
                if (binary := read_entry(path, offers=False)) is None:
                    binary = compile_()
                    write_entry(path, binary, self.max_bytes, offers=False)
        return binary
