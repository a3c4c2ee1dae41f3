"""Writes a file that the user named, and loses nothing that was there."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from spotweld.errors import InputError


def check_is_none_of(output: Path, inputs: Iterable[Path]) -> None:
    """Links and other spellings of a path count too."""
    for path in inputs if os.path.isfile(output) else ():
        if os.path.isfile(path) and output.samefile(path):
            raise InputError(f"{output} would overwrite {path}, which this command reads")


def copy_access(old: Path, new: Path) -> None:
    """Gives `new` the owner, group, mode and access list of `old`, and so no further readers."""
    status = old.stat()
    for owner, group in ((status.st_uid, -1), (-1, status.st_gid)):
        with suppress(OSError):
            os.chown(new, owner, group)
    shutil.copystat(old, new)
    os.utime(new)
    if new.stat().st_gid != status.st_gid:
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)


def save(path: Path, content: bytes) -> None:
    """After a failure, `path` is as it was."""
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".spotweld-{uuid.uuid4().hex}.part")
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        mode = 0o600 if target.exists() else 0o666
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            copy_access(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()
