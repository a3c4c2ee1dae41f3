"""Runs translated graphs on the reference evaluator, so that a test needs no C++ compiler."""

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from spotweld import Options
from spotweld.frontend import torch_private
from spotweld.frontend.decompositions import decompositions
from spotweld.frontend.lowering import LOWERINGS
from spotweld.frontend.torch_types import TORCH_DTYPES, is_plain
from spotweld.frontend.translate import translate
from spotweld.ir.dtypes import DType
from spotweld.ir.evaluate import evaluate
from spotweld.ir.graph import Input, Node, Operand, Update, leaves, map_leaves
from spotweld.ir.verify import verify_graph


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


def run_graph(graph, args):
    """A graph's outputs for torch arguments. Their strides and aliases mean nothing."""
    arrays = tree_map_only(torch.Tensor, _to_array, list(args))
    outputs = evaluate(graph, arrays, _invoke)
    for target in (node.inputs[0] for node in graph.nodes if isinstance(node, Update)):
        assert isinstance(target, Input)
        args[target.position].data.copy_(_to_tensor(target, arrays[target.position]))
    return [_to_tensor(node, value) for node, value in zip(graph.outputs, outputs, strict=True)]


def reference_backend(*passes):
    """A backend that evaluates each graph, after the given Graph-to-Graph passes."""

    def compile_graph(module, _):
        graph = translate(module, Options())
        for rewrite in passes:
            graph = rewrite(graph)
        verify_graph(graph)
        return lambda args: run_graph(graph, args)

    def backend(module, example_inputs):
        return torch_private.through_autograd(
            module, example_inputs, compile_graph, decompositions(), LOWERINGS
        )

    return backend
