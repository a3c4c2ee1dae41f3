"""Defines fusions from functions, and cases that several tests share."""

import torch
import torch.nn.functional as F

from spotweld.fusion import DataType, FusionDefinition, ops


def define(build, inputs, static=False):
    with FusionDefinition() as fd:
        scalars = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double}
        values = [
            fd.from_pytorch(x, static) if torch.is_tensor(x) else fd.define_scalar(scalars[type(x)])
            for x in inputs
        ]
        outputs = build(*values)
        for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
            fd.add_output(output)
    return fd


def replayed(fd):
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    return again


VIEWS = {
    "broadcast": (lambda x: ops.broadcast(x, [False, True, False]), lambda x: x[:, None]),
    "broadcast_in_dim": (
        lambda x: ops.broadcast_in_dim(x, [x.size(0), 3, x.size(1)], [0, 2]),
        lambda x: x[:, None].expand(-1, 3, -1),
    ),
    "expand": (
        lambda x: ops.expand(ops.broadcast(x, [True, False, False]), [2, -1, x.size(1)]),
        lambda x: x.expand(2, -1, -1),
    ),
    "reshape": (lambda x: ops.reshape(x, [x.size(0), -1, 4]), lambda x: x.reshape(len(x), -1, 4)),
    "flatten": (lambda x: ops.reshape(ops.permute(x, [1, 0]), [-1]), lambda x: x.T.flatten()),
    "halves": (
        lambda x: ops.reshape(x, [x.shape()[0] * 2, x.size(1) // 2]),
        lambda x: x.reshape(len(x) * 2, -1),
    ),
    "permute": (lambda x: ops.permute(x, [-1, 0]), lambda x: x.T),
    "squeeze": (lambda x: ops.squeeze(ops.broadcast(x, [True, False, False]), [0]), lambda x: x),
    "squeeze expanded": (
        lambda x: ops.squeeze(ops.broadcast_in_dim(x, [3, *x.shape()], [1, 2]), [0], True),
        lambda x: x,
    ),
    "stride_order": (lambda x: ops.stride_order(x, [0, 1]), lambda x: x),
    "slice": (
        lambda x: ops.slice(x, [1, x.size(1) - 7], [99, x.size(1) - 1], [1, 2]),
        lambda x: x[1:, x.size(1) - 7 : -1 : 2],
    ),
    "select": (lambda x: ops.select(x, -2, 1), lambda x: x[:, -2]),
    "pad": (lambda x: ops.pad(x, [2, -1, 0, 1], 7), lambda x: F.pad(x, [2, -1, 0, 1], value=7)),
    "cat": (lambda x: ops.cat([x, ops.set(x)], -1), lambda x: torch.cat([x, x], 1)),
    "padded cat": (
        lambda x: ops.cat([ops.pad(x, [0, x.size(1)]), ops.pad(x, [x.size(1), 0])], 1, True),
        lambda x: torch.cat([x, x], 1),
    ),
    "triu": (lambda x: ops.triu(x, 1), lambda x: x.triu(1)),
}
