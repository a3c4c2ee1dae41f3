"""Refuses the systems and GPUs that spotweld does not support, before an import fails on them."""

import sys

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
