"""Small column sums that only leave the graph are taken in bands, and merged together."""

import pytest
import torch
import torch.nn.functional as F
from reference import on, reference_backend
from support import agree

from spotweld.ir.graph import Reduce
from spotweld.passes.graph.banded_sums import sum_in_bands


@pytest.mark.parametrize(
    ("shape", "then", "bands"),
    [
        ((16, 128, 64), torch.Tensor.half, 256),
        ((64, 50, 64), torch.Tensor.flatten, 320),
        ((64, 49, 64), torch.Tensor.half, None),
        ((16, 128, 768), torch.Tensor.half, None),
        ((16, 128, 64), torch.exp, None),
    ],
)
def test_bands_cut_rows_evenly(shape, then, bands):
    def fn(*terms):
        return [then(x.sum((0, 1))) for x in terms]

    def note(graph):
        found.extend(x.inputs[0].shape[0] for x in graph.nodes if isinstance(x, Reduce))
        return graph

    found, backend = [], reference_backend(on("cuda:0"), sum_in_bands, note, on("cpu"))
    args = [torch.randint(-1, 2, shape) / 64 for _ in range(4)]
    agree(torch.compile(fn, backend=backend), fn, *args)
    assert found == ([bands] * 8 if bands else [shape[0]] * 4)


def test_the_gradients_of_norms_on_a_gpu(cuda):
    def fn(x, *parameters):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            x = F.layer_norm(x, (200,), weight, bias).roll(1, 0)
        return x

    cuda.check(
        fn, cuda.leaf(16, 128, 200), *(cuda.leaf(200) for _ in range(6)), tolerance=(1e-3, 1e-2)
    )
