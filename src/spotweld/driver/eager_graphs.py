"""The graphs of Dynamo's, and the calls, that only eager PyTorch gets right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.autograd.forward_ad import unpack_dual

from spotweld.errors import FallbackError
from spotweld.frontend.redraws import RedrawsInControlFlow, is_control_flow
from spotweld.torch_shim import autograd, dynamo, graphs

Compiled = Callable[..., Any]


def compiled_where_right(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_module: Callable[[], Compiled],
    may_fall_back: bool,
) -> Compiled:
    """`compile_module` edits the module. Dynamo's guards tell the cases apart, at no cost."""
    nodes = graphs.all_nodes(module)
    names = [getattr(node.target, "__name__", "") for node in nodes]
    in_dual_level, makes_duals = dynamo.guard_on_dual_level(), "_make_dual" in names
    if in_dual_level and ("_unpack_dual" in names or _inlines_a_custom_jvp()):
        dynamo.skip_frame("it depends on tangents, which Dynamo does not see")
    ends_in_dual_level = names.count("_enter_dual_level") != names.count("_exit_dual_level")
    if ends_in_dual_level or (in_dual_level and makes_duals):
        return module.forward
    if any(map(autograd.is_zero_tensor, example_inputs)) or autograd.dirties_an_input(module):
        return module.forward
    if not (in_dual_level or makes_duals or any(map(is_control_flow, nodes))):
        return compile_module()
    if _casts_a_body_twice(module):
        problem = "control flow under autocast would lose the autocast setting of its body"
        return _with_plain_control_flow(module, problem, may_fall_back)
    original = graphs.copied(module)
    try:
        with autograd.leaving_transforms():
            compiled = compile_module()
    except RedrawsInControlFlow as error:
        return _with_plain_control_flow(original, str(error), may_fall_back)
    except RuntimeError as error:
        # AOTAutograd cannot trace the tangent of a Python number, which has no memory.
        if makes_duals and type(error) is RuntimeError:
            return original.forward
        raise
    return _unless_dual(compiled, original.forward) if in_dual_level else compiled


def _unless_dual(compiled: Compiled, eager: Compiled) -> Compiled:
    def run(*args: Any) -> Any:
        tensors = (x for x in args if isinstance(x, torch.Tensor) and x.layout is torch.strided)
        is_dual = any(unpack_dual(x).tangent is not None for x in tensors)
        return eager(*args) if is_dual else compiled(*args)

    return run


def _casts_a_body_twice(module: fx.GraphModule) -> bool:
    """torch traces a body to ATen, and then traces the result under the autocast around it."""
    switching = [
        part
        for part in graphs.all_graphs(module)
        if any(
            getattr(node.target, "__name__", "") == "_enter_autocast" for node in part.graph.nodes
        )
    ]
    is_around = module in switching or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    has_bodies = any(map(is_control_flow, graphs.all_nodes(module)))
    return is_around and has_bodies and any(part is not module for part in switching)


def _inlines_a_custom_jvp() -> bool:
    """Where nothing needs a gradient, Dynamo keeps only the `forward` of a `Function`."""
    traced = set(dynamo.traced_code())
    return any(
        kind.jvp is not torch.autograd.Function.jvp
        and getattr(kind.forward, "__code__", None) in traced
        for kind in _subclasses(torch.autograd.Function)
    )


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _with_plain_control_flow(module: fx.GraphModule, problem: str, may_fall_back: bool) -> Compiled:
    if not may_fall_back:
        raise FallbackError(f"{problem}, so the graph must run eagerly; compile.fallback is False")
    for part in graphs.all_graphs(module):
        for node in part.graph.nodes:
            if is_control_flow(node):
                graphs.retarget(node, autograd.plain_python(node.target))
        part.recompile()
    return module.forward
