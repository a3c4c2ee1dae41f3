"""Says in a terminal that a long compile is going on. Whole lines mix well with other output."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from spotweld.cache.building import unfinished_builds
from spotweld.options import Options
from spotweld.torch_shim import dynamo

_FIRST_LINE, _NEXT_LINE, _POLL = 3.0, 5.0, 0.2  # seconds
_activities: list[str] = []
_reporter: threading.Thread | None = None
os.register_at_fork(after_in_child=_activities.clear)


def expect(options: Options) -> None:
    """Work is beginning. It is reported until nothing is traced, compiled, built or tuned."""
    global _reporter
    is_wanted = options.trace.log != "quiet" and getattr(sys.stderr, "isatty", bool)()
    if is_wanted and not (_reporter and _reporter.is_alive()):
        _reporter = threading.Thread(target=_report, name="spotweld-progress", daemon=True)
        _reporter.start()


@contextmanager
def activity(text: str, options: Options) -> Iterator[None]:
    _activities.append(text)
    expect(options)
    try:
        yield
    finally:
        _activities.remove(text)


def _state() -> list[str]:
    parts = _activities[-1:] or (["tracing"] if dynamo.is_busy() else [])
    builds = unfinished_builds()
    return [*parts, f"{builds} kernel{'s' * (builds > 1)} to build"] if builds else parts


def _report() -> None:
    start = busy = time.monotonic()
    due, has_spoken, idle_polls = start + _FIRST_LINE, False, 0
    # Polls are counted, not timed: a long garbage collection would look like the end of the work.
    while idle_polls < 3:
        time.sleep(_POLL)
        idle_polls += 1
        if state := _state():
            busy, idle_polls = time.monotonic(), 0
            if busy >= due:
                due, has_spoken = busy + _NEXT_LINE, True
                sys.stderr.write(f"spotweld: {busy - start:.0f} s, {', '.join(state)}\n")
    if has_spoken:
        sys.stderr.write(f"spotweld: compiled in {busy - start:.0f} s\n")
