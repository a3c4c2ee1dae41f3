"""The builder, the evaluator, the printers and the verifiers, on graphs made by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from spotweld import Options
from spotweld.ir import evaluate as reference
from spotweld.ir.builder import GraphBuilder
from spotweld.ir.dtypes import DType
from spotweld.ir.evaluate import evaluate
from spotweld.ir.graph import Binding, Input, Lookup, Map, Origin, Store, dense_strides, positions
from spotweld.ir.index import Axis, DataAxis, Symbol, as_expr
from spotweld.ir.kernel import Load
from spotweld.ir.ops import PRIMITIVES
from spotweld.ir.plan import Allocate, Launch, Release
from spotweld.ir.printing import format_graph, format_plan
from spotweld.ir.verify import InvalidIR, verify_graph, verify_kernel, verify_plan
from spotweld.passes.pipeline import plan_graph
from spotweld.torch_shim.dtypes import TORCH_DTYPES

ROWS = Symbol("rows")


def argument(builder, *shape, position=0, dtype=DType.F32, **fields):
    shape = tuple(map(as_expr, shape))
    layout = {"shape": shape, "strides": dense_strides(shape), "dtype": dtype}
    return builder.add(Input(position=position, **layout, **fields))


def stored(builder, x):
    return builder.derive(Store, x, inputs=(x,), strides=dense_strides(x.shape), fresh=True)


@pytest.fixture
def graph():
    """The sum of the exponentials of each row."""
    builder = GraphBuilder()
    x = argument(builder, ROWS.expr, 20, bindings=(Binding(ROWS, "size", 0),))
    builder.origin = Origin("aten.logsumexp", "model.py:7")
    return builder.finish([stored(builder, builder.reduce("sum", builder.map("exp", x), [1]))], 1)


def test_the_builder_shares_equal_nodes_and_drops_unused_ones():
    builder = GraphBuilder()
    x = argument(builder, 4, 6)
    assert builder.map("exp", x) is builder.map("exp", x)
    assert builder.full_like(x, float("nan")) is builder.full_like(x, float("nan"))
    assert builder.full_like(x, 0.0) is not builder.full_like(x, -0.0)
    assert builder.finish([x], 1).nodes == (x,)


def test_views_that_undo_each_other_vanish():
    builder = GraphBuilder()
    x = argument(builder, ROWS.expr, 6)
    assert builder.permute(builder.permute(x, [1, 0]), [1, 0]) is x
    assert builder.reshape(builder.reshape(x, (x.numel,)), x.shape) is x


def test_evaluating_binds_sizes(graph):
    for rows in (3, 0):
        x = np.linspace(-1, 1, rows * 20, dtype=np.float32).reshape(rows, 20)
        np.testing.assert_allclose(evaluate(graph, [x])[0], np.exp(x).sum(1)[:, None], 1e-6)


@pytest.mark.parametrize("wraps", [False, True])
def test_evaluating_checks_looked_up_positions(wraps):
    builder = GraphBuilder()
    table, picks = argument(builder, 3), argument(builder, 1, position=1, dtype=DType.I64)
    lookup = Lookup(DataAxis(table.shape[0]), wraps)
    found = builder.reindex(table, picks.shape, [lookup.axis.expr], lookups=[(lookup, picks)])
    graph, values = builder.finish([found], 2), np.float32([5, 6, 7])
    assert evaluate(graph, [values, np.array([-1 if wraps else 2])])[0].tolist() == [7]
    for bad in (3, -4 if wraps else -1):
        with pytest.raises(IndexError):
            evaluate(graph, [values, np.array([bad])])


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_narrow], ids=str)
def test_the_evaluator_rounds_as_torch(dtype):
    x = torch.randn(5000) * 10 ** torch.empty(5000).uniform_(-9, 2)
    want = x.to(TORCH_DTYPES[dtype]).float()
    np.testing.assert_array_equal(reference.cast(x.numpy(), dtype), want.numpy())


def test_the_evaluator_knows_every_primitive():
    assert {*reference._PRIMITIVES, "cast", "bitcast"} == set(PRIMITIVES)


def test_printing_a_graph(graph):
    assert format_graph(graph).splitlines()[1:] == [
        "n1: f32[rows, 20] = map(n0, op=exp)  # aten.logsumexp model.py:7",
        "n2: f32[rows, 1] = reduce(n1, op=sum, dims=(1,))  # aten.logsumexp model.py:7",
        "n3: f32[rows, 1] = store(n2, strides=(1, 1), fresh=True)  # aten.logsumexp model.py:7",
        "return n3",
    ]


def test_printing_a_plan_and_its_kernel(graph):
    lines = [line.strip() for line in format_plan(plan_graph(graph, Options())).splitlines()]
    assert lines[:3] == ["receive b0", "b1 = f32[rows, 1] by (1, 1)", "launch (b0, b1)"]
    assert lines[3].startswith("row kernel: rows ") and lines[3].endswith(" < 20")
    assert lines[5:7] == ["v1: f32 = op(v0, op=exp)", "v2: f32 = reduction(v1, op=sum, level=ROW)"]
    assert lines[-2:] == ["release b0", "return b1"]


def _map(op, *inputs, dtype=DType.F32):
    return Map(op=op, inputs=inputs, shape=inputs[0].shape, dtype=dtype)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b, x: _map("exp", _map("exp", x)), "comes before an input"),
        (lambda b, x: _map("add", x), "wrong number of inputs"),
        (lambda b, x: _map("add", x, b.cast(x, DType.I32)), "mixes the types"),
        (lambda b, x: _map("add", x, b.reshape(x, (x.numel,))), "another rank"),
        (lambda b, x: _map("where", x, x, x), "no bool"),
        (lambda b, x: b.reindex(x, x.shape, positions(x.shape)[:1]), "does not fit"),
        (lambda b, x: b.reduce("sum", b.cast(x, DType.F16), [0]), "narrow type"),
        (lambda b, x: b.scan("argmax", x, 0), "unknown operation"),
    ],
)
def test_an_invalid_graph_is_refused(make, message):
    builder = GraphBuilder()
    node = builder.add(make(builder, argument(builder, 4, 6)))
    with pytest.raises(InvalidIR, match=message):
        verify_graph(builder.finish([node], 1))


def test_an_invalid_kernel_is_refused(graph):
    (launch,) = (step for step in plan_graph(graph, Options()).steps if isinstance(step, Launch))
    kernel, stray = launch.parts[0].kernel, Axis(as_expr(3)).expr
    verify_kernel(kernel)
    for message, broken in {
        "comes before": replace(kernel, body=kernel.body[::-1]),
        "no buffer": replace(kernel, buffers=kernel.buffers[:1]),
        "free axis": kernel.rewritten(lambda v: replace(v, index=stray) if type(v) is Load else v),
    }.items():
        with pytest.raises(InvalidIR, match=message):
            verify_kernel(broken)


def test_an_invalid_plan_is_refused(graph):
    plan = plan_graph(graph, Options())
    unallocated = tuple(step for step in plan.steps if not isinstance(step, Allocate))
    with pytest.raises(InvalidIR, match="Launch uses a buffer that does not exist"):
        verify_plan(replace(plan, steps=unallocated))
    with pytest.raises(InvalidIR, match="an output does not exist"):
        verify_plan(replace(plan, steps=(*plan.steps, Release(plan.outputs))))
