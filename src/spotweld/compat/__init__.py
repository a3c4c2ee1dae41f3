"""Other systems' settings, as `spotweld.Options`, and Inductor's place. See docs/switching.md."""

from spotweld.compat.aitemplate import from_aitemplate_env
from spotweld.compat.cache_dit import set_compile_configs
from spotweld.compat.cosmos import CompileConfig
from spotweld.compat.inductor import from_inductor_env
from spotweld.compat.replacement import replace_inductor

__all__ = [
    "CompileConfig",
    "from_aitemplate_env",
    "from_inductor_env",
    "replace_inductor",
    "set_compile_configs",
]
