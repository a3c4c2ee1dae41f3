"""The operations of spotweld.fusion, in each type and layout.

    python tests/helpers/fusion_sweep.py [--device cuda]

Each fusion has symbolic sizes, runs at two, and is compared with torch and with its own `repr`.
"""

import argparse
import inspect
import itertools

import torch
from fusion_cases import VIEWS, define, replayed

from spotweld.fusion import ops
from spotweld.fusion.datatypes import category
from spotweld.fusion.ops.pointwise import POINTWISE

DTYPES = [
    torch.bool,
    torch.int32,
    torch.int64,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
]
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "gaps": lambda x: x.repeat_interleave(2, 0).repeat_interleave(3, 1)[1::2, 1::3],
    "expanded": lambda x: x[:1].expand_as(x),
}


def others(x, picks, dtype):
    row, flipped, own = ops.select(picks, 0, 0), ops.permute(x, [1, 0]), x.dtype()
    found = [build(x) for name, (build, _) in VIEWS.items() if name != "padded cat"]
    found += [ops.segment_set(x), ops.full(x.shape(), 1, own), ops.index_select(x, row, 1)]
    found += [ops.gather(x, picks, 1), ops.take_along_axis(x, picks, 1)]
    found += [ops.scatter(x, picks, x, 1), ops.embedding_fwd(picks, flipped)]
    found += [fold(x, dim) for fold in (ops.sum, ops.max, ops.min) for dim in (0, 1)]
    found += [ops.prod(x, 0), ops.cumsum(x, 1), ops.cummax(x, 0), ops.cummin(x, 1)]
    if dtype is not torch.bool:
        found += [ops.cumprod(x, 0), ops.iota(x.size(1), dtype=own), ops.threshold(x, 0, 2)]
        found += [ops.addcmul(x, x, x, 2), ops.clamp(x, -1, 1), ops.where(x > 0, x, 3)]
        found += [ops.topk(x, 2, sorted=True)[0], ops.argsort(x, 1, stable=True)]
    if dtype.is_floating_point:
        heads = ops.broadcast(x, [True, True, False, False])
        found += [
            ops.lerp(x, 2, 0.25),
            ops.var(x, [1]),
            *ops.var_mean(x, [0]),
            *ops.welford(x, [1]),
        ]
        found += [x @ flipped, ops.linear(x, x, ops.select(x, 0, 1))]
        found += ops.sdpfa_fwd(heads, heads, heads, is_causal=True)[:2]
    return found


def pointwise(x, picks, dtype):
    """Those with one or two operands that take this type. No divisor is zero."""
    y, found = ops.cast(picks % 3 + 1, x.dtype()), []
    for name, entry in POINTWISE.items():
        count = len(inspect.signature(operation := getattr(ops, name)).parameters)
        takes = category(x.dtype()) in entry.rule.takes or entry.rule.in_floats
        if count <= 2 and takes and name != "complex":  # with which torch would run them all
            found.append(operation(*[x, y][:count]))
    return found


def check(dtype, layout, device, operations=others):
    def arguments(rows, columns):
        x = torch.randint(-1, 4, (rows, columns)).to(device, dtype)  # a mean of zero has no slack
        picks = torch.rand(rows, columns, device=device).argsort(1)
        return [LAYOUTS[layout](x), LAYOUTS[layout](picks)]

    fd = define(lambda x, picks: operations(x, picks, dtype), arguments(5, 12))
    fd.validate(arguments(5, 12))
    outputs = fd.validate(inputs := arguments(7, 16))
    again = replayed(fd).execute(inputs)
    torch.testing.assert_close(again, outputs, equal_nan=True, check_stride=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, failures = parser.parse_args().device, 0
    torch.manual_seed(0)
    for operations, dtype, layout in itertools.product((pointwise, others), DTYPES, LAYOUTS):
        try:
            check(dtype, layout, device, operations)
            print(operations.__name__, dtype, layout, "ok", flush=True)
        except (AssertionError, RuntimeError) as error:
            failures += 1
            print(operations.__name__, dtype, layout, error, flush=True)
    raise SystemExit(bool(failures))
