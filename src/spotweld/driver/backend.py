"""The torch.compile backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from spotweld import platforms, torch_shim
from spotweld.driver import alias_guard, watching
from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics.repro import attended
from spotweld.driver.eager_graphs import compiled_where_right
from spotweld.driver.gradient_layouts import return_in_memory_order, with_dimensions_put_back
from spotweld.driver.graph_cache import GraphCache
from spotweld.frontend import eager_rng, foreach
from spotweld.frontend.decompositions import decompositions, early_definitions
from spotweld.frontend.gated_activations import without_gated_activations
from spotweld.frontend.joint import rewrite_joint
from spotweld.frontend.lowering import LOWERINGS
from spotweld.frontend.redraws import with_draws_saved
from spotweld.frontend.rewrites.pipeline import Rewriter
from spotweld.frontend.saved_slices import with_slices_copied
from spotweld.frontend.saved_vectors import concat_saved_vectors
from spotweld.ir.graph import Graph
from spotweld.options import DebugOptions, Options
from spotweld.runtime.devices import TargetChooser, target_for
from spotweld.runtime.executor import Executable
from spotweld.runtime.saved import with_planned_layouts
from spotweld.runtime.versions import with_shared_versions
from spotweld.runtime.weight_writes import keeping_marks
from spotweld.torch_shim import autograd, dynamo, graphs


@dataclass(eq=False)
class Backend:
    """`choose_target` lets tests run CUDA text on the host; `observe` sees each compiled graph."""

    choose_target: TargetChooser = target_for
    observe: Callable[[Graph, Executable], None] | None = None
    __name__ = "spotweld"

    def __call__(
        self,
        module: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: Options | Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        resolved = watching.options_of_call(mode, options)
        if not resolved.compile.enabled or dynamo.guard_on_signs_of_zeros():
            return module.forward
        if any(getattr(x, "is_cuda", False) for x in example_inputs):
            platforms.check_gpu()
        if torch.autograd.function.FunctionCtx.mark_dirty.__code__ in dynamo.traced_code():
            for part in graphs.all_graphs(module):
                autograd.restore_dirty_marks(part)
        foreach.skip_reordered_lerp(module)
        foreach.sequence_foreach_entries(module)
        compile_module = partial(self._compile, module, example_inputs, resolved)
        return compiled_where_right(
            module, example_inputs, compile_module, resolved.compile.fallback
        )

    def _compile(
        self, module: torch.fx.GraphModule, example_inputs: Sequence[Any], resolved: Options
    ) -> Callable[..., Any]:
        orders = return_in_memory_order(module)
        watchers, function = _watchers_for(module, resolved), dynamo.traced_function()
        mutated: list[bool] = []
        rewriter = Rewriter(resolved)
        rewriter.before_autograd(module, example_inputs)
        is_watched = bool(watchers or self.observe)
        tag = None if is_watched else GraphCache.tag_for(module, example_inputs, resolved)
        cache = GraphCache(tag, resolved, self.choose_target, mutated) if tag else None

        def compile_graph(aten_graph: torch.fx.GraphModule, _: Sequence[Any]) -> Any:
            mutated[:] = mutated or torch_shim.mutated_inputs()
            compilation = Compilation(aten_graph, resolved, self.choose_target, rewriter, function)
            if cache:
                return cache.compile(compilation)
            with attended(compilation):
                executable = compilation.build()
            if self.observe:
                self.observe(compilation.made["lowering"], executable)
            run = executable.run
            for watcher in watchers:
                run = watcher.compiled(compilation, run)
            if torch_shim.gradient_positions(aten_graph):
                run = with_planned_layouts(executable.plan, run)
            run = with_shared_versions(compilation.share_versions(executable.plan), run)
            run = keeping_marks(compilation.read_weights, run)
            return compilation.preparation.around(run) if compilation.preparation else run

        with (
            early_definitions(),
            eager_rng.tracing(decompositions(), resolved) as table,
            cache.in_use(module) if cache else nullcontext(),
        ):
            compiled = torch_shim.through_autograd(
                module,
                example_inputs,
                compile_graph,
                table,
                LOWERINGS,
                partial(rewrite_joint, rewriter.before_partition),
                partial(_saved, resolved),
                partial(concat_saved_vectors, resolved),
                bool(cache),
            )
        with torch_shim.real_tensors():
            if any(mutated):
                compiled = alias_guard.guarded(compiled, module, example_inputs, mutated, resolved)
            for watcher in watchers:
                compiled = watcher.traced(compiled)
        return with_dimensions_put_back(compiled, orders)


def _saved(
    options: Options, joint: Any, chosen: list[Any], backward: Any, *tests: Any
) -> list[Any]:
    saved = with_draws_saved(joint, without_gated_activations(chosen, options), backward, *tests)
    return with_slices_copied(joint, saved, backward, options)


def _watchers_for(module: torch.fx.GraphModule, options: Options) -> list[watching.Watcher]:
    """If there are any, the graph must really be compiled, and not taken from a cache."""
    watchers = list(watching.active.get())
    # These are imported only when asked for, since they bring in rich and Jinja.
    if options.trace.dir or options.trace.log in ("info", "debug"):
        from spotweld.driver.diagnostics.tracing import Tracer

        watchers.append(Tracer())
    if options.debug != DebugOptions() or options.trace.profile != "off":
        from spotweld.driver.diagnostics.debugging import Debugger

        watchers.append(Debugger())
    return [watcher.begin(module, options) for watcher in watchers]


backend = Backend()
