"""Spares tests and sweeps costs that have nothing to do with what they check."""

import gc
import os

# Several processes share the cores, and threads that spin would take them from each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def hurry():
    """Call it after the imports."""
    from torch._dynamo import guards

    # For a log line, Dynamo flushes the processor's caches and times each new set of guards.
    guards.profile_guard_manager = lambda *_: 0.0
    gc.freeze()
    gc.set_threshold(20_000, 10, 20)
