"""AOTAutograd's cache of traced graphs, made to hold ours and to keep them where we say."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from unittest import mock

import torch
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheDetails
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.output_code import OutputCode

_describe_for_inductor = FxGraphHashDetails.__init__


class Store(Protocol):
    """One key has an entry for each set of guards on sizes."""

    def read(self, key: str) -> list[bytes]: ...

    def add(self, key: str, entry: bytes) -> None: ...


class Compiled(OutputCode):
    """`run` takes a list. `stored` is what a later process gets to make it again."""

    def __init__(self, run: Callable[[list[Any]], Any], stored: Any) -> None:
        self.run, self.stored = run, stored
        self._boxed_call, self._time_taken_ns = True, 0

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def prepare_for_serialization(self) -> None:
        del self.run  # from a copy

    def post_compile(self, *_: Any, **__: Any) -> None:
        self.run = _revive(self.stored)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """We have none."""


def _revive(stored: Any) -> Callable[[list[Any]], Any]:
    raise RuntimeError("only spotweld's backend can load its graphs")


def is_enabled() -> bool:
    return config.enable_autograd_cache and not torch.compiler.config.force_disable_caches


def value_symbols(graph: torch.fx.Graph) -> set[Any]:
    """Those for the values of Python floats and 0-d tensors among the inputs of Dynamo's graph."""
    examples = (node.meta.get("example_value") for node in graph.find_nodes(op="placeholder"))
    values = (x if type(x) is torch.SymFloat else getattr(x, "item_memo", None) for x in examples)
    symbolic = (x for x in values if isinstance(x, torch.SymFloat | torch.SymInt))
    return {symbol for x in symbolic for symbol in x.node._expr.free_symbols}


def guards_on(symbols: set[Any]) -> bool:
    """Whether the graph that is being compiled holds only for some values of these."""
    if not symbols:
        return False
    shapes = TracingContext.get().fake_mode.shape_env
    guarded = (symbol for guard in shapes.guards for symbol in guard.expr.free_symbols)
    return not symbols.isdisjoint([*guarded, *shapes.replacements])


def vouch_for_new_nodes(graph: torch.fx.Graph) -> None:
    """torch takes a node without an example for no tensor, and a method of it as not cacheable."""
    for node in graph.nodes:
        if node.op == "call_method":
            node.args[0].meta.setdefault("example_value", None)


def serializable(compiler: Callable[[Any, Sequence[Any]], Any]) -> Any:
    return SerializableAOTDispatchCompiler(Compiled, compiler)


def _tracing_context() -> list[Any]:
    """What steers tracing, besides the graph, its inputs and AOTAutograd's own settings."""
    return [
        str(torch.__version__),
        torch.version.git_version,
        sys.version,
        torch.get_default_dtype(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch._C._get_sdp_priority_order(),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
        [torch._C._get_fp32_precision_getter("cuda", op) for op in ("conv", "matmul")],
    ]


@contextmanager
def caching(tag: str, store: Store, revive: Callable[[Any], Any]) -> Iterator[None]:
    """torch's key leaves the backend out, so `tag` must say all that ours depends on."""

    def find(key: str, _: Any, __: Any, holds: Callable[..., Any], sizes: Any) -> Any:
        for content in store.read(key):
            entry = pickle.loads(content)
            if not entry.guards_expr or holds(entry.guards_expr, sizes):
                return entry, content, {"cache_status_detailed": "hit"}
        return None, None, {"cache_status_detailed": "full_miss"}

    def describe(details: Any, module: Any, inputs: Any, *rest: Any) -> None:
        """Inductor's own part of the key takes seconds of importing and hashing."""
        if not isinstance(details, AOTAutogradCacheDetails):
            return _describe_for_inductor(details, module, inputs, *rest)
        details.gm, details.example_inputs = module, inputs
        details.context = tag, torch.compiler.config.cache_key_tag, _tracing_context()

    # The entry is written when both passes are compiled, which must be within this block.
    settings = {"force_non_lazy_backward_lowering": True}
    settings |= {"bundled_autograd_cache": True, "enable_remote_autograd_cache": False}
    with (
        config.patch(settings),
        mock.patch.object(FxGraphHashDetails, "__init__", describe),
        mock.patch.object(
            AOTAutogradCacheDetails, "get_triton_source_codes_from_gm", lambda *_: []
        ),
        mock.patch.object(AOTAutogradCache, "find_guarded_entry", find),
        mock.patch.object(AOTAutogradCache, "_write_to_local_cache", store.add),
        mock.patch(f"{__name__}._revive", revive),
    ):
        yield
