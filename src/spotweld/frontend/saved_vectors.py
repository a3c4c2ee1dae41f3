"""Saves many small tensors, such as norms' statistics, as one.

Each saved tensor costs the host an allocation and some of autograd's time in both passes.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx

from spotweld import torch_shim
from spotweld.frontend import nodes
from spotweld.frontend.nodes import aten, example
from spotweld.frontend.rewrites.editor import Editor
from spotweld.options import Options

_FEWEST, _MOST_BYTES, _ALIGNMENT = 16, 16 << 10, 16


def concat_saved_vectors(
    options: Options, forward: fx.GraphModule, backward: fx.GraphModule, returned: int
) -> None:
    """`forward` gives `returned` results, and then what `backward` takes under the same names."""
    output = forward.graph.output_node()
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    groups = defaultdict[tuple[torch.dtype, torch.device], list[fx.Node]](list)
    results = {nodes.base_of(x) for x in output.args[0][:returned] if isinstance(x, fx.Node)}
    for node in output.args[0][returned:]:
        is_own = node.name in received and nodes.base_of(node) not in results
        if is_own and _may_join(node, received[node.name]):
            groups[example(node).dtype, example(node).device].append(node)
    for parts in (own for own in groups.values() if len(own) >= _FEWEST):
        edit = Editor(forward, options)
        with edit.before(output, like=parts[0]):
            flat = [edit.reshaped(part, [nodes.hint(*example(part).shape)]) for part in parts]
            whole = edit.call(aten.cat.default, flat)
        saved = (x for x in output.args[0][returned:] if x not in parts[1:])
        torch_shim.replace_saved(forward, returned, [whole if x is parts[0] else x for x in saved])
        _receive_as_one(backward, [received[part.name] for part in parts], whole, options)


def _may_join(made: fx.Node, received: fx.Node) -> bool:
    if not (nodes.is_tensor(made) and nodes.is_tensor(received)):
        return False
    value, base = example(made), nodes.base_of(made)
    sizes = *value.shape, *value.stride(), *example(received).shape
    if not (nodes.are_fixed(sizes) and nodes.has_strides(value, nodes.dense_strides(value.shape))):
        return False
    size = nodes.hint(*value.shape) * value.element_size()
    fits = 0 < size <= _MOST_BYTES and size % _ALIGNMENT == 0
    fits &= nodes.equal([example(received).storage_offset()], [0])
    fits &= torch_shim.has_version_check(made)
    return fits and nodes.is_generated(base) and nodes.is_fused_onward(received)


def _receive_as_one(
    backward: fx.GraphModule, parts: list[fx.Node], whole: fx.Node, options: Options
) -> None:
    graph, edit, start = backward.graph, Editor(backward, options), 0
    with graph.inserting_before(parts[0]):
        received = graph.placeholder(f"saved_{whole.name}")
    received.meta = parts[0].meta | {"val": example(whole)}
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for part in parts:
        end = start + nodes.hint(*example(part).shape)
        with edit.before(first, like=first):
            own = edit.call(aten.slice.Tensor, received, 0, start, end)
            own = edit.reshaped(own, example(part).shape)
            part.replace_all_uses_with(edit.copy(own, example(part).stride()))
        graph.erase_node(part)
        start = end
    backward.recompile()
