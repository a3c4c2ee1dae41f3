"""Replaces Inductor in a launched program and in its children, as soon as each has imported torch.

Importing torch here would be too early for the variables that a program sets first. A child may
be any Python, so this file imports nothing of ours until then.
"""

import importlib.util
import os
import sys
import warnings
from functools import partial
from typing import Any


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.origin:
            spec.loader.exec_module = partial(_import_and_replace, spec.loader.exec_module)
        return spec


def _import_and_replace(execute: Any, torch: Any) -> None:
    execute(torch)
    _replace()


def _replace() -> None:
    if importlib.util.find_spec("spotweld"):
        from spotweld.compat import replace_inductor

        replace_inductor()
    else:
        warnings.warn(f"{sys.executable} has no spotweld, so it will use Inductor", stacklevel=1)


if "torch" in sys.modules:  # by a .pth file
    _replace()
else:
    sys.meta_path.insert(0, _AfterTorch())
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

# This file has hidden the installation's own, if there is one.
_this = sys.modules.pop(__name__)
try:
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
