"""Says what this machine is, and refuses one that is unsupported before an import fails on it."""

import functools
import sys
from pathlib import Path

from spotweld.errors import BuildError

SUPPORTED = "spotweld supports Linux, on CPUs and on NVIDIA GPUs from sm_80 on"


def check_system() -> None:
    if sys.platform == "win32":
        raise BuildError(f"{SUPPORTED}. It does not run on Windows itself: use WSL 2")


def check_gpu() -> None:
    """Call it for a tensor on the device "cuda", which is also ROCm's name for its GPUs."""
    import torch

    if torch.version.hip:
        raise BuildError(
            f"{SUPPORTED}. This torch is built for ROCm, so only its CPU tensors can be compiled"
        )


@functools.cache
def cpu_vendor() -> str:
    """Such as "AuthenticAMD" or "GenuineIntel", and empty if the system does not say."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next((line.split()[-1] for line in lines if line.startswith("vendor_id")), "")
    except OSError:
        return ""
