"""Built kernels on disk. Entries are checksummed and written atomically; a bad one is a miss."""

from __future__ import annotations

import hashlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

from spotweld.options import CacheOptions

_FORMAT = b"spotweld-cache-1\n"
_warned: set[Path] = set()


def cache_folder(options: CacheOptions) -> Path:
    if chosen := options.dir or os.environ.get("SPOTWELD_CACHE_DIR"):
        return Path(chosen).expanduser()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or default).expanduser() / "spotweld"


def _sealed(name: str, content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(name.encode() + content).digest() + content


def read_entry(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[len(_sealed("", b"")) :]
    return content if stored == _sealed(path.name, content) else None


def write_atomically(path: Path, content: bytes) -> None:
    """A failure is one warning for the folder: the caller still has what it built."""
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        if path.parent not in _warned:
            _warned.add(path.parent)
            warnings.warn(f"spotweld cannot write to {path.parent}: {error}", stacklevel=2)


def write_entry(path: Path, content: bytes) -> None:
    write_atomically(path, _sealed(path.name, content))
