"""A package as a folder: its checksums, and how one takes another's place."""

from __future__ import annotations

import ctypes
import fcntl
import glob
import json
import os
import shutil
import stat
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spotweld import saving
from spotweld.errors import ExportError, PackageError

FORMAT = 2
MANIFEST, CHECKSUMS, WEIGHTS = "manifest.json", "checksums.txt", "weights.safetensors"
STATE = "state.safetensors"
LIBRARY, HEADER, PROGRAM = "libspotweld_model.so", "spotweld.h", "run"
_FOLDERS = "kernels", "blas"
_HERE, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


def _plain_file(path: Path) -> Path:
    """A pipe or a device might never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a file")
    return path


def _summed(path: Path) -> tuple[int, int]:
    total = 0
    with _plain_file(path).open("rb") as file:
        while chunk := file.read(1 << 22):
            total = zlib.crc32(chunk, total)
        return total, file.tell()


def _closing_line(lines: bytes) -> bytes:
    return f"{zlib.crc32(lines):08x} {len(lines)} {CHECKSUMS}\n".encode()


def write_checksums(folder: Path) -> None:
    files = sorted(p for p in folder.rglob("*") if p.is_file() and p != folder / CHECKSUMS)
    sums = {path.relative_to(folder): _summed(path) for path in files}
    lines = "".join(f"{total:08x} {size} {name}\n" for name, (total, size) in sums.items())
    (folder / CHECKSUMS).write_bytes(lines.encode() + _closing_line(lines.encode()))


def _read_checksums(folder: Path) -> dict[str, tuple[int, int]]:
    *lines, last = _plain_file(folder / CHECKSUMS).read_bytes().splitlines(keepends=True) or [b""]
    if last != _closing_line(b"".join(lines)):
        raise ValueError("it does not match its checksum")
    fields = (line.decode().rstrip("\n").split(" ", 2) for line in lines)
    return {name: (int(total, 16), int(size)) for total, size, name in fields}


class Folder:
    """A package that is opened. `check` reads a file, and compares it with its checksum."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        if not self.path.is_dir():
            raise PackageError(f"no package at {path}: a package is a folder that export wrote")
        # A later format may keep its checksums in another way, so its number is read first.
        with self.reading(MANIFEST):
            self.manifest: dict[str, Any] = json.loads(
                _plain_file(self.path / MANIFEST).read_bytes()
            )
            is_newer = self.manifest["format"] > FORMAT
        if is_newer:
            raise PackageError(
                f"{path} has format {self.manifest['format']}, newer than the format {FORMAT} that"
                " this spotweld reads: upgrade spotweld"
            )
        with self.reading(CHECKSUMS):
            self.files = _read_checksums(self.path)
        self.check(MANIFEST)

    def check(self, name: str) -> Path:
        with self.reading(name):
            (total, size), wanted = _summed(self.path / name), self.files[name]
            if size != wanted[1]:
                raise ValueError(f"it has {size} bytes, not {wanted[1]}")
            if total != wanted[0]:
                raise ValueError("it does not match its checksum")
        return self.path / name

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise PackageError(f"the package {self.path} is damaged: {name}: {reason}") from None


def check_replaceable(path: Path) -> None:
    """Only a package's checksums tell its files from the user's."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    try:
        _read_checksums(path)
    except (OSError, ValueError):
        raise ExportError(
            f"{path} exists and is not a package with an intact {CHECKSUMS}, so export will not"
            " replace it: remove it, or choose another path"
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `path`. The user's files there are kept."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:48]}."
    _remove_abandoned(path.parent, prefix)
    folder = path.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.part")
    folder.mkdir()
    usual_mode = stat.S_IMODE(folder.stat().st_mode)
    try:
        with _locking(folder):
            folder.chmod(usual_mode & ~0o077)  # until its files have their own modes
            yield folder
            write_checksums(folder)
            check_replaceable(path)
            if path.exists():
                _take_over(path, folder)
            else:
                folder.chmod(usual_mode)
            for written in (*folder.rglob("*"), folder):
                _flush(written)
            _exchange(folder, path) if path.exists() else folder.rename(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locking(folder: Path) -> Iterator[bool]:
    """Says whether the lock is ours. It ends with its process, and some file systems have none."""
    descriptor, is_ours = os.open(folder, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        yield is_ours
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """What an export that was killed has left. One that is empty may be about to be locked."""
    for folder in parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.part"):
        with suppress(OSError), _locking(folder) as is_ours:
            if is_ours and any(folder.iterdir()):
                shutil.rmtree(folder)


def _flush(path: Path) -> None:
    status = path.lstat()
    if not (
        stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink == 1)
    ):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _take_over(old: Path, new: Path) -> None:
    """Gives `new` the permissions of `old`, and every file there that export did not write."""
    own, written = _unchanged_files(old), [p.relative_to(new) for p in new.rglob("*")]
    for name in written:
        is_folder = (
            (new / name).is_dir() and (old / name).is_dir() and not (old / name).is_symlink()
        )
        if os.path.lexists(old / name) and name not in own and not is_folder:
            raise ExportError(
                f"export will not replace {old / name}, which it did not write or which has"
                " changed since: move it away, or choose another path"
            )
    for name in (name for name in written if (new / name).is_file()):
        if name in own:
            saving.copy_access(old / name, new / name)
        elif peers := [old / x for x in own if x.parent == name.parent] or [old / x for x in own]:
            _narrow(new / name, peers)

    def left_behind(place: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(place, name).relative_to(old) in own]

    shutil.copytree(old, new, True, left_behind, _link_or_copy, dirs_exist_ok=True)
    for ours in {path.parent for path in own}.intersection(map(Path, _FOLDERS)):
        with suppress(OSError):
            (new / ours).rmdir()  # if it is empty
    for folder in (new, *new.rglob("*")):
        if not folder.is_symlink() and folder.is_dir() and (old / folder.relative_to(new)).is_dir():
            saving.copy_access(old / folder.relative_to(new), folder)


def _unchanged_files(folder: Path) -> set[Path]:
    """Those that are as export wrote them."""
    if not any(folder.iterdir()):
        return set()
    found = {Path(CHECKSUMS)}
    for name, wanted in _read_checksums(folder).items():
        with suppress(OSError, ValueError):
            if _summed(folder / name) == wanted:
                found.add(Path(name))
    return found


def _narrow(path: Path, peers: list[Path]) -> None:
    """A file with a new name is closed to whoever could read none of the earlier ones."""
    status, earlier = path.stat(), [peer.stat() for peer in peers]
    mode = stat.S_IMODE(status.st_mode)
    if not any(own.st_mode & stat.S_IROTH for own in earlier):
        mode &= ~stat.S_IRWXO
    groups = [own.st_gid for own in earlier if own.st_mode & stat.S_IRGRP]
    if groups and status.st_gid not in groups:
        with suppress(OSError):
            os.chown(path, -1, groups[0])
    path.chmod(mode if path.stat().st_gid in groups else mode & ~stat.S_IRWXG)


def _link_or_copy(source: str, destination: str) -> None:
    """With a link it stays the same file, for a program that has it open too."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
        saving.copy_access(Path(source), Path(destination))


def _exchange(new: Path, path: Path) -> None:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and not swap(_HERE, os.fsencode(new), _HERE, os.fsencode(path), _EXCHANGE):
        return
    aside = new.with_suffix(".old")  # on a file system that cannot swap
    try:
        path.rename(aside)
        new.rename(path)
    finally:
        if aside.exists():
            aside.rename(new if path.exists() else path)
