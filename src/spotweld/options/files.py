"""Settings from `spotweld.toml`, or from `[tool.spotweld]` in `pyproject.toml`."""

from __future__ import annotations

import codecs
import os
import stat
import tomllib
import warnings
from pathlib import Path
from typing import Any

from spotweld.errors import OptionError
from spotweld.options.environment import FILE_VARIABLE
from spotweld.options.setting import Setting, agreeing, checked, flattened
from spotweld.options.text import trimmed

FORMAT = 1
# They name a program, a function, or a folder whose contents run.
NAMING_CODE = (
    "build.cxx", "cache.dir", "rewrite.pre_grad_passes", "rewrite.passes", "rewrite.late_passes",
)  # fmt: skip


def from_files() -> list[Setting]:
    """Those of the nearest folder that has any, from the working one upwards."""
    if chosen := trimmed(os.environ.get(FILE_VARIABLE, "")):
        path = Path(chosen).expanduser().absolute()
        return _settings(path, _table(path) or {}, is_named=True)
    try:
        start = Path.cwd()
    except OSError:
        return []
    for folder in (start, *start.parents):
        paths = [folder / "pyproject.toml", folder / "spotweld.toml"]
        tables = [(path, _table(path)) for path in paths if os.path.isfile(path) and _is_ours(path)]
        if any(table is not None for _, table in tables):
            return [s for path, own in tables for s in _settings(path, own or {}, is_named=False)]
    return []


def _is_ours(path: Path) -> bool:
    """Anyone can leave a file in a folder such as /tmp."""
    is_public = path.parent.stat().st_mode & stat.S_IWOTH and hasattr(os, "getuid")
    if is_public and path.lstat().st_uid not in (0, os.getuid(), path.parent.stat().st_uid):
        warnings.warn(
            f"spotweld ignores {path}, which another user left in a public folder", stacklevel=1
        )
        return False
    return True


def _table(path: Path) -> dict[str, Any] | None:
    is_shared, text = path.name.lower() == "pyproject.toml", ""
    try:
        raw = path.read_bytes()
        encoding = (
            "utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        )
        text = raw.decode(encoding, "replace")
        if is_shared and "spotweld" not in text:
            return None
        table = tomllib.loads(raw.decode(encoding))
    except (OSError, ValueError) as error:
        if is_shared and "tool.spotweld" not in text and FILE_VARIABLE not in os.environ:
            return None
        raise OptionError(f"the settings file {path} cannot be read: {error}") from None
    tools = table.get("tool")
    ours = tools.get("spotweld") if isinstance(tools, dict) else None
    if ours is not None and not isinstance(ours, dict):
        raise OptionError(f"tool.spotweld in {path} must be a table")
    return ours if is_shared or (ours and table.keys() == {"tool"}) else table


def _settings(path: Path, table: dict[str, Any], is_named: bool) -> list[Setting]:
    """A file that was only found may have come with a download, so it is not trusted."""
    version = table.pop("format", FORMAT)
    if str(version) != str(FORMAT):
        raise OptionError(f"{path} has format {version!r}; this spotweld reads format {FORMAT}")
    settings = []
    for name, value in flattened(table):
        if name in NAMING_CODE and not is_named:  # before it is parsed, which imports a function
            _ignore(name, path, "choose code that runs")
            continue
        setting = checked(name, value, str(path), as_text=True)
        if name.endswith(".dir") and setting.value:
            folder = path.parent / os.path.expanduser(setting.value)
            setting = Setting(name, str(folder), setting.where)
            if not (is_named or _lies_in(folder, path.parent)):
                _ignore(name, path, "send files out of its own folder")
                continue
        settings.append(setting)
    return agreeing(settings)


def _lies_in(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _ignore(name: str, path: Path, deed: str) -> None:
    warnings.warn(
        f"spotweld ignores {name} in {path}: a file that was only found may not {deed}. If you"
        f" trust the file, name it in {FILE_VARIABLE}",
        stacklevel=1,
    )
