"""Runs a function compiled, eagerly and in float64, and checks each graph and each kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import torch
from torch import Tensor, fx

from spotweld import torch_shim
from spotweld.driver import regions
from spotweld.driver.compilation import Compilation
from spotweld.driver.diagnostics import repro
from spotweld.driver.diagnostics.describing import operations_of
from spotweld.driver.diagnostics.excerpt import Excerpt, cut, shrink
from spotweld.driver.diagnostics.replaying import Replay, stand_ins
from spotweld.driver.diagnostics.stepping import followed
from spotweld.driver.watching import Watcher, watching
from spotweld.errors import SpotweldError
from spotweld.ir.plan import Launch
from spotweld.options import Options, resolve
from spotweld.runtime.nvtx import name_of
from spotweld.runtime.repro import new_folder, script_options
from spotweld.tools.explain import own_keyword
from spotweld.tools.verification.comparing import Difference, compare
from spotweld.tools.verification.reference import Eager, Exact, Jittered, widen
from spotweld.tools.verification.result import Check, Verification
from spotweld.tools.verification.steps import Fault, StepChecker, least_error
from spotweld.tools.verification.ties import with_ties_in_order
from spotweld.torch_shim import dynamo, graphs

_TRIALS = 8
_NOT_RUN = Difference("unchecked", "it did not run")


class _GraphChecker(Watcher):
    """One of Dynamo's graphs."""

    def __init__(self, module: fx.GraphModule, options: Options, failures: list[Any]) -> None:
        # Our rewrites must not reach the eager reference.
        self.eager, self.options = with_ties_in_order(graphs.copied(module)), options
        self.name = dynamo.traced_function()
        self.failures = failures  # of all graphs, in the order in which they show
        self.parts: list[tuple[Compilation, StepChecker]] = []
        self.mutates = self.is_finished = False
        self.worst: Difference | None = None

    def compiled(self, compilation: Compilation, run: Callable[..., Any]) -> Callable[..., Any]:
        self.mutates |= any(torch_shim.mutated_inputs())
        self.parts.append((compilation, StepChecker(compilation)))
        return followed(compilation, run, self.parts[-1][1])

    def traced(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        self.is_finished = True

        def call(*args: Any) -> Any:
            difference = self._compare(compiled, args)
            self.worst = max(difference, self.worst or difference, key=lambda d: d.rank)
            found: list[Any] = [(checker, at) for _, checker in self.parts for at in checker.faults]
            found += [(self, None)] if difference.verdict == "wrong" else []
            self.failures += [failure for failure in found if failure not in self.failures]
            return self.eager(*args)  # so that what follows starts from right values

        return call

    def _compare(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Difference:
        replay, least = Replay(args), least_error(self.options.numerics)

        def outcome(function: Callable[..., Any], convert: Any) -> dict[str, Any]:
            inputs = stand_ins(args, convert)
            found = replay(function, inputs)
            changed = enumerate(inputs if self.mutates else ())
            return found | {f"input {at}": x for at, x in changed if isinstance(x, Tensor)}

        copy = torch.clone if self.mutates else None
        eager, ours = outcome(self.eager, copy), outcome(compiled, copy)
        try:
            # In float64, the same seed gives other random numbers.
            exact = {} if replay.draws else outcome(Exact(self.eager).run, widen)
        except RuntimeError:  # an operation has no float64 version
            exact = {}
        jittered: list[dict[str, Any]] = []

        def trials(name: str) -> Iterator[Any]:
            for trial in range(_TRIALS):
                if trial == len(jittered):
                    jittered.append(outcome(Jittered(self.eager, trial, least).run, widen))
                yield jittered[trial][name]

        worst = Difference("equal")
        for name in eager:
            values = ours.get(name), eager[name], exact.get(name), trials(name)
            found = compare(*values, least_error=least, each_element=False)
            if found.rank > worst.rank:
                worst = replace(found, detail=found.detail and f"{name}: {found.detail}")
        return worst


class _Verifier(Watcher):
    def __init__(self) -> None:
        self.graphs: list[_GraphChecker] = []
        self.failures: list[Any] = []

    def begin(self, module: fx.GraphModule, options: Options) -> Watcher:
        self.graphs.append(_GraphChecker(module, options, self.failures))
        return self.graphs[-1]

    def result(self) -> Verification:
        result, checks, number = Verification(), dict[Any, Check](), 0
        for graph in (graph for graph in self.graphs if graph.is_finished):
            for compilation, checker in graph.parts:
                for at, step in enumerate(checker.work):
                    is_kernel, ops = isinstance(step, Launch), operations_of(step)
                    if is_kernel or at in checker.differences:
                        checks[checker, at] = Check(
                            compilation.name, name_of(step), number if is_kernel else None,
                            tuple(dict.fromkeys(op.op for op in ops)),
                            tuple(dict.fromkeys(op.line for op in ops if op.line)),
                            *astuple(checker.differences.get(at, _NOT_RUN)),
                        )  # fmt: skip
                        result.steps.append(checks[checker, at])
                    number += is_kernel
            if whole := graph.worst:
                figures = astuple(whole)
                checks[graph, None] = Check(graph.name, "the whole graph", None, (), (), *figures)
                result.graphs.append(checks[graph, None])
        result.first_wrong = checks[self.failures[0]] if self.failures else None
        return result


def _watch(fn: Any, args: Sequence[Any], kwargs: Any, settings: dict[str, Any]) -> _Verifier:
    # Eager can repeat only its own random numbers, and needs the weights.
    settings = {**settings, "numerics.eager_rng": True}
    if resolve(None, settings).rewrite.freeze:
        settings["rewrite.freeze"] = True
    verifier = _Verifier()
    with (
        watching(verifier),
        dynamo.watched(),
        dynamo.fixed_sizes(),
        regions.compiled_for_now(fn, settings) as compiled,
    ):
        compiled(*args, **kwargs)
    return verifier


def _write_script(result: Verification, verifier: _Verifier) -> None:
    checker, at = verifier.failures[0]
    if at is None:
        result.notes.append("each kernel is right, so try the options rewrite.* one by one")
        return
    fault: Fault = checker.faults[at]
    options = next(g.options for g in verifier.graphs for _, part in g.parts if part is checker)
    values = Eager(checker.module).values(fault.nodes, fault.known)

    def inputs(excerpt: Excerpt) -> list[Any]:
        return [values.get(n, dynamo.example_of(n.meta.get("val"))) for n in excerpt.inputs]

    def fails(excerpt: Excerpt) -> bool:
        try:
            module, tensors, dims = repro.runnable(excerpt, inputs(excerpt))
            tensors = [tensor.detach() for tensor in tensors]
            for position, dim in dims:
                dynamo.make_symbolic(tensors[position], dim)
            return bool(_watch(module, tensors, {}, script_options(options)).failures)
        except Exception:  # another fault, or no valid graph
            return False

    if fails(cut(fault.nodes)):
        nodes = shrink(fault.nodes, fails)
    else:
        nodes = fault.nodes
        result.notes.append("compiled alone, the script's operations gave the right result here")
    excerpt = cut(nodes)
    result.script = repro.write_script(new_folder(options), excerpt, options, inputs(excerpt))


def verify(
    fn: Callable[..., Any],
    *args: Any,
    mode: str | None = None,
    options: Options | Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    **kwargs: Any,
) -> Verification:
    """Call `fn` once, and check what it compiles to against eager and float64, kernel by kernel.

    If its results need gradients, the backward pass is checked too, and no `.grad` changes. For
    the first wrong kernel a script is written, unless `script=False`.
    """
    wants_script = own_keyword(fn, kwargs, "script", True)
    settings = regions.call_settings(mode, options, {} if dynamic is None else {"dynamic": dynamic})
    verifier = _watch(fn, args, kwargs, settings)
    result = verifier.result()
    if not result.graphs:
        raise SpotweldError("verify has nothing to check: no tensor operation was compiled")
    if wants_script and not result.ok:
        try:
            _write_script(result, verifier)
        except (OSError, RuntimeError) as obstacle:
            result.notes.append(f"no script could be written: {obstacle}")
    return result
