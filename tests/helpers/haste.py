"""Spares tests and sweeps costs that have nothing to do with what they check."""

import gc
import os

# Several processes share the cores, and threads that spin would take them from each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def hurry():
    """Call it after the imports."""
    from torch._dynamo import guards
    from torch._logging._internal import trace_log

    # For a log line, Dynamo flushes the processor's caches and times each new set of guards.
    guards.profile_guard_manager = lambda *_: 0.0
    # pytest would give it a handler, and torch would then print every graph for it.
    trace_log.propagate = True
    gc.freeze()
    gc.set_threshold(20_000, 10, 20)
