"""torch's private interfaces around autograd: dual levels, version counters and `Function`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import fx
from torch._functorch import eager_transforms
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from spotweld.torch_shim import graphs


def dual_level() -> int:
    """-1 outside forward-mode AD."""
    return forward_ad._current_level


@contextmanager
def leaving_transforms() -> Iterator[None]:
    """If tracing fails inside a dual level or a `torch.func` transform, torch stays inside it."""
    functorch = torch._C._functorch
    level, depth = dual_level(), functorch.get_dynamic_layer_stack_depth()
    nesting = eager_transforms.JVP_NESTING
    try:
        yield
    except Exception:
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        eager_transforms.JVP_NESTING = nesting
        if level < 0:
            # `forward_ad` does not know whether the graph has entered a level.
            with suppress(RuntimeError):
                torch._C._exit_dual_level(level=0)
            forward_ad._current_level = level
        raise


def is_zero_tensor(value: Any) -> bool:
    """Whether it is one of autograd's tensors of zeros, which have no memory."""
    return isinstance(value, torch.Tensor) and value._is_zerotensor()


def materialized(x: torch.Tensor) -> torch.Tensor:
    """With its values in its memory, which a zero tensor and a negated or conjugated view lack."""
    if x._is_zerotensor():
        return x.new_empty_strided(x.shape, x.stride()).fill_(0)
    return x.resolve_conj().resolve_neg() if x.is_neg() or x.is_conj() else x


def visible_outputs() -> int:
    """How many outputs of the forward graph that is being compiled precede the saved ones."""
    metadata = TracingContext.get().fw_metadata
    return len(metadata.tokens) + metadata.num_forward_returns


def keep_version_counters(outputs: Collection[int]) -> None:
    """AOTAutograd would hide from autograd that these are views, by giving them new counters."""
    metadata = TracingContext.get().fw_metadata
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    hidden = [at for at in metadata.unsafe_view_out_indices if first + at not in outputs]
    metadata.unsafe_view_out_indices, metadata.num_unsafe_view_outputs = hidden, len(hidden)


def plain_python(op: Any) -> Callable[..., Any]:
    """A control-flow operator as the `if` or loop that it stands for, which autograd records."""
    kernel = op.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd]

    def control_flow(*args: Any, **kwargs: Any) -> Any:
        return kernel(*args, **kwargs)

    return control_flow


def restore_dirty_marks(module: fx.GraphModule) -> None:
    """Dynamo of torch 2.11 drops `ctx.mark_dirty`, so later uses of the input skip `backward`."""
    nodes = [
        node
        for node in module.graph.nodes
        if getattr(node.target, "__name__", "") == "autograd_function_apply"
    ]
    for node in nodes:
        graphs.retarget(node, _apply_marking_dirty)
    if nodes:
        module.recompile()


def dirties_an_input(module: fx.GraphModule) -> bool:
    """AOTAutograd takes such a write for one under `no_grad`, and leaves the input's history."""
    calls = [
        node
        for node in graphs.all_nodes(module)
        if node.target is _apply_marking_dirty or node.kwargs.get("dirty_idx")
    ]
    inputs = module.graph.find_nodes(op="placeholder")
    return bool(calls) and not _storages(calls).isdisjoint(_storages(inputs))


def _storages(nodes: Iterable[fx.Node]) -> set[int]:
    examples = tree_leaves([node.meta.get("example_value") for node in nodes])
    return {graphs.storage_key(x) for x in examples if graphs.is_ordinary(x)}


def _apply_marking_dirty(
    forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **notes: Any
) -> Any:
    saved: list[Any] = []
    # After the user's results Dynamo returns other values of `forward`, which get no gradient.
    parameters = backward.graph.find_nodes(op="placeholder")
    count = sum(node.name.startswith("unused") for node in parameters)
    others: list[Any] = []

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            before = [(x, x._version) for x in args if isinstance(x, torch.Tensor)]
            results, saved[:] = fx.Interpreter(forward).run(*args)
            written = [x for x, version in before if x._version != version]
            # Dynamo returns a view in place of each input that `forward` returns.
            results = [next((x for x in written if _is_whole_view(y, x)), y) for y in results]
            results, others[:] = results[: len(results) - count], results[len(results) - count :]
            ctx.mark_dirty(*(x for x in written if any(y is x for y in results)))
            ctx.mark_non_differentiable(*(results[at] for at in notes["non_differentiable_idx"]))
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return fx.Interpreter(backward).run(*gradients, *[None] * count, *saved)

    return (*Traced.apply(*args), *others)


def _is_whole_view(view: Any, x: torch.Tensor) -> bool:
    return (
        isinstance(view, torch.Tensor)
        and view._base is (x if x._base is None else x._base)
        and (view.shape, view.storage_offset()) == (x.shape, x.storage_offset())
    )
