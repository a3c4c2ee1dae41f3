"""spotweld's version, under nvFuser's names. It is a string that compares as a version."""

import importlib.metadata

from torch.torch_version import TorchVersion

NvfuserVersion = Version = TorchVersion


def version() -> str:
    return Version(importlib.metadata.version("spotweld"))


def __getattr__(name: str) -> str:
    """`__version__` is read on demand, since a source tree that is not installed has none."""
    if name != "__version__":
        raise AttributeError(f"spotweld.fusion has no attribute {name!r}")
    return version()
