"""A module for each structured op: how it is built, expanded into our own code, or called.

A module in `OPS` has these names:

- `NODE`, its class of `ir/structured.py`;
- `FROM_ATEN`, which maps ATen operators to functions that build the node, or return None;
- `expand(context, node)`, which gives the node in simpler terms, or None to leave it to a library;
- `call_library(context, node)`, which plans that call.
"""

from typing import Any

from spotweld.ops import attention, conv, gemm, grouped_gemm, quantized_gemm

OPS: tuple[Any, ...] = (gemm, quantized_gemm, grouped_gemm, conv, attention)
FROM_ATEN = {target: build for op in OPS for target, build in op.FROM_ATEN.items()}
