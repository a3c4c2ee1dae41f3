"""Options for ahead-of-time export."""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.options.definition import Group, option


@dataclass(frozen=True)
class AotOptions(Group):
    affects_code = False

    target: str | None = option(
        None,
        'What an [exported](export.md) package runs on: `"cpu"`, or a GPU architecture such as'
        ' `"sm_90"`. `None` is `build.arch` if that is set, and else the device of the tensors',
    )
    standalone: bool = option(
        False, "Also put a program in the package that runs, checks and times it"
    )
    bundle_blas: bool = option(
        True, "Put NumPy's OpenBLAS in a package for the CPU. Without it, the system's BLAS is used"
    )
