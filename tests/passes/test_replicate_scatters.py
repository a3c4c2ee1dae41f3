from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from reference import reference_backend
from support import agree

from spotweld.ir.graph import Scatter
from spotweld.ir.rewriter import rewrite
from spotweld.passes.graph.replicate_scatters import replicate_scatters

CASES = {
    "rows": (lambda table, picks: F.embedding(picks, table), (4, 3)),
    "heads outside": (
        lambda table, picks: F.embedding(picks, table).permute(2, 0, 1).contiguous(),
        (4, 3),
    ),
    "elements": (lambda table, picks: table[picks - 2], (5,)),
}


def on(device):
    def moved(builder, node, inputs):
        return builder.add(replace(node, inputs=inputs, device=device))

    return lambda graph: rewrite(graph, moved)


@pytest.mark.parametrize("name", CASES)
def test_replicas_sum_to_the_table(name):
    (fn, shape), sizes = CASES[name], []

    def note(graph):
        sizes.extend(node.numel.hint for node in graph.nodes if isinstance(node, Scatter))
        return graph

    backend = reference_backend(on("cuda:0"), replicate_scatters, note, on("cpu"))
    args = torch.randn(shape, requires_grad=True), torch.randint(4, (80, 70))
    agree(torch.compile(fn, backend=backend), fn, *args, tolerance=(1e-4, 1e-3))
    assert sizes and min(sizes) == 1024 * args[0].numel()


@pytest.mark.parametrize("name", CASES)
def test_a_crowded_table_on_a_gpu(cuda, name):
    fn, shape = CASES[name]
    cuda.check(fn, cuda.leaf(*shape), cuda.randint(0, 4, 300, 200), tolerance=(1e-4, 1e-2))
