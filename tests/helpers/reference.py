"""Runs translated graphs on the reference evaluator, so that a test needs no C++ compiler."""

from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from spotweld import Options, torch_shim
from spotweld.frontend.decompositions import decompositions
from spotweld.frontend.joint import rewrite_joint
from spotweld.frontend.lowering import LOWERINGS
from spotweld.frontend.redraws import with_draws_saved
from spotweld.frontend.translate import translate
from spotweld.ir.dtypes import DType
from spotweld.ir.evaluate import evaluate
from spotweld.ir.graph import (
    Input,
    Node,
    Operand,
    Result,
    Store,
    Strided,
    Update,
    leaves,
    map_leaves,
)
from spotweld.ir.rewriter import rewrite
from spotweld.ir.verify import verify_graph
from spotweld.torch_shim.dtypes import TORCH_DTYPES, is_plain


def _to_array(tensor):
    if not is_plain(tensor):
        return tensor
    if tensor.is_floating_point() and tensor.itemsize < 4:
        flat = tensor.new_empty(0).set_(tensor.untyped_storage()).float()
        tensor = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return tensor.detach().numpy()


def _to_tensor(node, value):
    if not isinstance(node, Node) or node.dtype is DType.OPAQUE or value is None:
        return value
    return torch.from_numpy(np.array(value, order="C")).to(TORCH_DTYPES[node.dtype])


def _invoke(call, args, kwargs):
    templates = leaves([call.args, [value for _, value in call.kwargs]])

    def converted(value):
        template = next(templates)
        is_operand = isinstance(template, Operand)
        return _to_tensor(call.inputs[template.position], value) if is_operand else value

    args, values = map_leaves(converted, [args, list(kwargs.values())])
    result = call.target(*args, **dict(zip(kwargs, values, strict=True)))
    return tree_map_only(torch.Tensor, _to_array, result)


def _placed(tensor, strides, offset):
    """A copy at this place in a storage, since AOTAutograd rebuilds views from what we return."""
    size = offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(tensor.shape, strides, strict=True))
    storage = tensor.new_empty(size)
    storage[torch.arange(size).as_strided(tensor.shape, strides, offset).flatten()] = (
        tensor.flatten()
    )
    return storage.as_strided(tensor.shape, strides, offset)


def run_graph(graph, args):
    """A graph's outputs for torch arguments. They alias nothing."""
    arrays = tree_map_only(torch.Tensor, _to_array, list(args))
    views = [node for node in graph.outputs if isinstance(node, Strided)]
    sizes = tuple(size for view in views for size in (*view.strides, view.offset))
    values = iter(evaluate(replace(graph, outputs=graph.outputs + sizes), arrays, _invoke))
    for target in (node.inputs[0] for node in graph.nodes if isinstance(node, Update)):
        args[target.position].data.copy_(_to_tensor(target, arrays[target.position]))
    outputs = [_to_tensor(node, next(values)) for node in graph.outputs]
    for at, node in enumerate(graph.outputs):
        if isinstance(node, Strided):
            *strides, offset = islice(values, len(node.shape) + 1)
            while node.inputs and not isinstance(node, Store | Result):
                node = node.inputs[0]
            offset += args[node.position].storage_offset() if isinstance(node, Input) else 0
            outputs[at] = _placed(outputs[at], strides, offset)
    return outputs


def on(device):
    """A pass that moves a graph, for the passes that look at its device."""

    def moved(builder, node, inputs):
        return builder.add(replace(node, inputs=inputs, device=device))

    return lambda graph: rewrite(graph, moved)


def reference_backend(*passes):
    """A backend that evaluates each graph, after the given Graph-to-Graph passes."""

    def compile_graph(module, _):
        graph = translate(module, Options())
        for run_pass in passes:
            graph = run_pass(graph)
        verify_graph(graph)
        return lambda args: run_graph(graph, args)

    def backend(module, example_inputs):
        return torch_shim.through_autograd(
            module,
            example_inputs,
            compile_graph,
            decompositions(),
            LOWERINGS,
            partial(rewrite_joint, lambda _: None),
            with_draws_saved,
            lambda *_: None,
        )

    return backend
