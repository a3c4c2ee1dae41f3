"""Sums and padding move in front of a large concat on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from reference import on, reference_backend
from support import agree

from spotweld.ir.graph import Concat, Reduce
from spotweld.passes.graph import concats

# Each with the reductions that it ends with, and the parts of its largest concat.
CASES = {
    "sum": (lambda x: x.flatten(0, 1).sum(0), 3, 3),
    "widened maximum": (lambda x: x.double().amax((0, 1)), 3, 3),
    "some rows": (lambda x: x[1:, ::2].sum(1), 3, 3),
    "along the parts": (lambda x: x.sum((1, 2)), 1, 3),
    "some columns": (lambda x: x[..., 1:].sum(0), 1, 3),
    "read by more": (lambda x: x - x.sum(0), 1, 3),
    "padded": (lambda x: F.pad(x.flatten(0, 1), (0, 3), value=2.0), 0, 4),
    "padded in front": (lambda x: F.pad(x, (3, 0)), 0, 3),
    "padded all round": (lambda x: F.pad(x, (0, 3, 0, 1)), 0, 3),
    "padded sum": (lambda x: F.pad(x, (0, 3), value=2.0).sum(0), 4, 4),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_parts_work_apart(monkeypatch, name, dynamic):
    (then, reductions, parts), nodes = CASES[name], []

    def fn(a, b, c):
        return then(torch.cat([a * 2, b, c], -1))

    def note(graph):
        nodes.extend(graph.nodes)
        return graph

    monkeypatch.setattr(concats, "_LARGE", 1)
    backend = reference_backend(
        on("cuda:0"), concats.reduce_and_pad_before_concats, note, on("cpu")
    )
    args = [torch.randn(5, 6, width) for width in (72, 8, 1)]
    agree(torch.compile(fn, backend=backend, dynamic=dynamic), fn, *args)
    assert sum(isinstance(x, Reduce) for x in nodes) == reductions
    assert max(len(x.inputs) for x in nodes if isinstance(x, Concat)) == parts


def test_the_gradient_of_a_split_layer_on_a_gpu(cuda):
    def fn(x, w, bias):
        a, b, gates = F.linear(x, w, bias).split((384, 384, 3), -1)
        return a * b * gates.sum(-1, keepdim=True)

    shapes = (4, 1024, 256), (771, 256), (771,)
    args = [cuda.randint(-1, 2, *shape).half().div(8).requires_grad_() for shape in shapes]
    cuda.check(fn, *args, tolerance=(2e-2, 0.5))
