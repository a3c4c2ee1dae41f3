"""Puts our entries into `torch.compiler.save_cache_artifacts`, and finds them once they are loaded.

A process may load them before it imports spotweld, and torch drops a whole blob for one type that
it does not know. So they travel as AOTAutograd's, which torch unpacks into its own cache folder.
"""

from pathlib import Path

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheArtifact
from torch.compiler._cache import CacheArtifactManager


def _key(entry: Path) -> str:
    return f"spotweld-{entry.parent.name}-{entry.name}"


def record(entry: Path, content: bytes) -> None:
    """torch takes no lock for this, so a thread that builds in the background must not call it."""
    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), _key(entry), content)


def loaded(entry: Path) -> list[Path]:
    """The files that hold versions of the entry, the latest first."""
    files = Path(AOTAutogradCache._get_tmp_dir_for_key(_key(entry))).glob("[!.]*")
    return sorted(files, key=lambda x: (x.stat().st_mtime_ns, x.stat().st_size), reverse=True)
