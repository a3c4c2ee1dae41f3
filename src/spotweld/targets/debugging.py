"""What profilers and debuggers see of a kernel: its name, and the file that holds its text."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from spotweld.errors import BuildError
from spotweld.ir.kernel import Kernel
from spotweld.options import TraceOptions

_OPERATIONS_IN_A_NAME = 5


def kernel_name(kernels: Iterable[Kernel]) -> str:
    """An identifier such as `spotweld_add_softmax`."""
    # A copy for a call has the call's name, which ends in its overload.
    names = (origin.op.split(".") for kernel in kernels for origin in kernel.origins)
    ops = (parts[:2][-1] for parts in names)
    words = dict.fromkeys("_".join(re.findall("[A-Za-z0-9]+", op))[:32] for op in ops)
    return "_".join(["spotweld", *(list(filter(None, words))[:_OPERATIONS_IN_A_NAME] or ["copy"])])


def keep(text: str, suffix: str, options: TraceOptions) -> Path:
    path = options.folder / "sources" / (hashlib.sha256(text.encode()).hexdigest()[:16] + suffix)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), path.open("x", encoding="utf-8") as file:  # follows no link
            file.write(text)
    except OSError as error:
        raise BuildError(f"a kernel's text cannot be kept in trace.dir: {error}") from error
    return path


def located(text: str, suffix: str, options: TraceOptions) -> str:
    """The text, with a line in front that points debug information at a lasting copy."""
    path = keep(text, suffix, options)
    # NVRTC copies the path into PTX unescaped. A debugger can be told where a bare name is.
    is_plain = re.fullmatch(r"[\w/. +@:=,~-]+", str(path), re.ASCII)
    return f'#line 1 "{path if is_plain else path.name}"\n{text}'
