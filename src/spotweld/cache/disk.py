"""Compiled code on disk. Entries are checksummed and written atomically; a bad one is a miss."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from spotweld.options import CacheOptions

REBUILDABLE = ("kernels", "graphs")  # tuning records took measuring, so nothing prunes them
_FORMAT = b"spotweld-cache-1\n"
_OUR_NAME = re.compile(r"[0-9a-f]{64}(\.\w+)?|\w+\.partial")
_HOUR = 3600
_LONGEST_WAIT = 120  # seconds, for another process that is building the same entry
_warned: set[Path] = set()
_unchecked_bytes: dict[Path, int] = {}  # written to each cache since it was last pruned


def cache_folder(options: CacheOptions) -> Path:
    if options.dir:
        return Path(options.dir).expanduser()
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    home = Path(os.environ.get("XDG_CACHE_HOME", "")).expanduser()
    # A relative one would let the working folder supply code, and the standard calls it invalid.
    return (home if home.is_absolute() else Path(default).expanduser()) / "spotweld"


def _warn_once(folder: Path, problem: str) -> None:
    if folder not in _warned:
        _warned.add(folder)
        warnings.warn(f"spotweld {problem}", stacklevel=3)


def _sealed(name: str, content: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(name.encode() + content).digest() + content


def _without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _is_open_to_others(status: os.stat_result, own_group: int | None) -> bool:
    """In a sticky folder, such as /tmp, they can add files but cannot swap ours."""
    is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
    others = stat.S_IWOTH | stat.S_IWGRP * (status.st_gid != own_group)
    return status.st_uid not in (os.geteuid(), 0) or bool(status.st_mode & others and not is_sticky)


def _private_group() -> int | None:
    """The group that some systems make for one user alone, and then let write to new files."""
    import grp
    import pwd

    with suppress(KeyError):
        group, user = grp.getgrgid(os.getegid()), pwd.getpwuid(os.geteuid()).pw_name
        if {group.gr_name, *group.gr_mem} == {user}:
            return group.gr_gid
    return None


def _read(path: Path, name: str, depth: int, own_group: int | None = None) -> bytes | None:
    """An entry is code that we will run, so it and `depth` folders above it must be ours."""
    try:
        statuses = {folder: folder.stat() for folder in reversed(path.parents[:depth])}
        with open(path, "rb", opener=_without_following) as file:
            status, stored = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    for place, own in (statuses | {path: status}).items():
        if _is_open_to_others(own, own_group):
            folder = path.parents[depth - 2]
            _warn_once(
                folder,
                f"ignores entries in {folder} that another user can change: {place} must"
                " belong to you or to root, and neither its group nor others may write to it",
            )
            return None
    if time.time() - status.st_mtime > _HOUR:
        with suppress(OSError):
            os.utime(path)  # pruning goes by last use
    content = stored[len(_sealed("", b"")) :]
    return content if stored == _sealed(name, content) else None


def offer(path: Path, content: bytes) -> None:
    """`torch.compiler.save_cache_artifacts` will include this entry."""
    from spotweld.torch_shim import artifacts  # the commands that manage the cache need no torch

    artifacts.record(path, _sealed(path.name, content))


def read_loaded(path: Path) -> bytes | None:
    """The entry, if `torch.compiler.load_cache_artifacts` has brought it."""
    from spotweld.torch_shim import artifacts

    with suppress(OSError):
        for file in artifacts.loaded(path):  # torch wrote it, with the user's umask
            if (content := _read(file, path.name, 3, _private_group())) is not None:
                return content
    return None


def read_entry(path: Path, offers: bool = True) -> bytes | None:
    if (content := _read(path, path.name, 2)) is None:
        content = read_loaded(path)
    if offers and content is not None:
        offer(path, content)
    return content


def _make_folder(folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """A failure is one warning for the cache: the caller still has what it built."""
    try:
        _make_folder(path.parent)
        handle, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        _warn_once(path.parents[1], f"cannot write to {path.parent}: {error}")


def write_entry(path: Path, content: bytes, max_bytes: int, offers: bool = True) -> None:
    if offers:
        offer(path, content)
    write_atomically(path, _sealed(path.name, content))
    cache = path.parents[1]
    _unchecked_bytes[cache] = _unchecked_bytes.get(cache, max_bytes) + len(content)
    if _unchecked_bytes[cache] > max_bytes // 16:
        _unchecked_bytes[cache] = 0
        prune(cache, max_bytes - max_bytes // 16)


def entries(cache: Path, kinds: Iterable[str]) -> list[tuple[float, int, Path]]:
    """The last use, size and path of each file. `cache.dir` may hold the user's files too."""
    files = []
    for path in (path for kind in kinds for path in (cache / kind).glob("*")):
        with suppress(OSError):
            if _OUR_NAME.fullmatch(path.name) and path.is_file():
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
    return files


def prune(cache: Path, max_bytes: int) -> int:
    """Removes the least recently used entries, and what killed writers left. Returns the bytes."""
    files = entries(cache, REBUILDABLE)
    total, freed = sum(size for _, size, _ in files), 0
    for used, size, path in sorted(files):
        is_entry = path.suffix not in (".partial", ".lock")
        if (total - freed > max_bytes) if is_entry else (time.time() - used > _HOUR):
            with suppress(OSError):
                path.unlink()
                freed += size
    return freed


@contextmanager
def sole_builder(path: Path) -> Iterator[None]:
    """Waits for whoever else is making an entry. This saves work; nothing relies on it."""
    lock = path.with_suffix(".lock")
    with ExitStack() as stack:
        with suppress(OSError):  # a timeout is one too
            _make_folder(path.parent)
            stack.enter_context(FileLock(lock, _LONGEST_WAIT, 0o600).acquire(poll_interval=0.01))
            stack.callback(_remove, lock)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
