"""Keeps Plans on disk, so that a later process neither traces with AOTAutograd nor plans again."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.cache.disk import cache_folder, read_entry, write_entry
from spotweld.driver import alias_guard
from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics.repro import attended
from spotweld.frontend.rewrites import hooks
from spotweld.ir.plan import Plan, Run
from spotweld.options import Options
from spotweld.runtime.devices import TargetChooser
from spotweld.runtime.executor import Executable
from spotweld.runtime.saved import with_planned_layouts
from spotweld.runtime.stored_plans import dump_plan, load_plan
from spotweld.runtime.versions import Aliases, with_shared_versions
from spotweld.torch_shim import caching, graphs
from spotweld.torch_shim.custom_op_keys import custom_op_keys

_ENTRIES_PER_KEY = 8


@dataclass(frozen=True)
class _Stored:
    plan: bytes
    gradients: list[int]  # the positions of those among the inputs
    mutated: list[bool]
    aliases: list[Aliases]


@cache
def _source_digest() -> str:
    root = Path(__file__).parents[1]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(root.rglob("*.py"))))).hexdigest()


def _torch_settings() -> list[Any]:
    """What decides which library calls a graph gets."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    attention = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    return [
        *(is_enabled() for is_enabled in (*attention, cuda.math_sdp_enabled)),
        *(torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in ("cpu", "cuda")),
        cudnn.enabled,
        torch.backends.mkldnn.enabled,
        torch.backends.cpu.get_cpu_capability(),
        [torch.cuda.get_device_name(index) for index in gpus],
        gpus and (cudnn.version(), torch.cuda.current_device()),
    ]


def _has_subclasses(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """What a tensor subclass does when traced is in no key."""
    # A DTensor that is made on the way is traced for one rank, and names this job's groups.
    made = (node.meta.get("example_value") for node in graphs.all_nodes(module))
    return any(hasattr(x, "__tensor_flatten__") for x in made) or any(
        isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, torch.nn.Parameter)
        for x in inputs
    )


class GraphCache:
    """The cache's part in compiling one graph of Dynamo's."""

    def __init__(
        self, tag: str, options: Options, choose_target: TargetChooser, mutated: list[bool]
    ) -> None:
        self.tag, self.options, self.choose_target = tag, options, choose_target
        self.folder = cache_folder(options.cache) / "graphs"
        self.mutated = mutated  # filled in on a hit, as tracing would have
        self.is_whole = True  # whether every pass can be stored
        self.values: set[Any] = set()

    @staticmethod
    def tag_for(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
        """None if this graph must be compiled afresh."""
        passes = hooks.cache_key(options)
        if not (options.cache.enabled and caching.is_enabled()) or passes is None:
            return None
        if options.rewrite.freeze or options.cache.tuning == "retime":
            return None
        if _has_subclasses(module, inputs) or (custom := custom_op_keys(module)) is None:
            return None
        settings = {k: v for k, v in options.affecting_code().items() if not k.endswith("passes")}
        lines = [node.meta.get("stack_trace") for node in module.graph.nodes]  # errors name them
        # Writes to arguments and `as_strided` are traced for where the arguments lie.
        dense = [at for at, x in enumerate(inputs) if getattr(x, "layout", None) is torch.strided]
        places = alias_guard.places(inputs, dense)
        described = _source_digest(), settings, passes, _torch_settings(), lines, places, custom
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def in_use(self, module: fx.GraphModule) -> AbstractContextManager[None]:
        self.values = caching.value_symbols(module.graph)
        caching.vouch_for_new_nodes(module.graph)
        return caching.caching(self.tag, self, self._revive)

    def compile(self, compilation: Compilation) -> caching.Compiled:
        gradients = torch_shim.gradient_positions(compilation.module)
        try:
            with attended(compilation):
                plan = compilation.plan()
                dumped, aliases = dump_plan(plan), compilation.share_versions(plan)
                # Its own copy too comes from the bytes, so that every process emits the same text.
                run = self._runner(load_plan(dumped) if dumped else plan, gradients, aliases)
        except Exception as error:
            if not gradients:
                raise
            dumped, run = None, _raising(error)  # nobody may ever ask for gradients
        self.is_whole &= dumped is not None
        stored = dumped and _Stored(dumped, gradients, list(self.mutated), aliases)
        return caching.Compiled(run, stored)

    def read(self, key: str) -> list[bytes]:
        stored = read_entry(self.folder / key)
        return pickle.loads(stored) if stored else []

    def add(self, key: str, entry: bytes) -> None:
        # An entry keeps only the guards on sizes, so it would be used for any value of a float.
        if self.is_whole and not caching.guards_on(self.values):
            entries = [entry, *self.read(key)][:_ENTRIES_PER_KEY]
            write_entry(self.folder / key, pickle.dumps(entries), self.options.cache.max_mb << 20)

    def _revive(self, stored: _Stored) -> Run:
        self.mutated[:] = stored.mutated
        with torch_shim.real_tensors():
            return self._runner(load_plan(stored.plan), stored.gradients, stored.aliases)

    def _runner(self, plan: Plan, gradients: list[int], aliases: list[Aliases]) -> Run:
        generate = cache(partial(Executable, plan, self.options, self.choose_target))
        if not gradients:
            return with_shared_versions(aliases, generate().run)
        # A backward pass is built when it is first needed.
        run = with_planned_layouts(plan, lambda args: generate().run(args))
        return torch_shim.as_backward_pass(gradients, run)


def _raising(error: Exception) -> Run:
    def run(_: list[Any]) -> Any:
        raise error

    return run
