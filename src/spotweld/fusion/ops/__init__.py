"""The operations of a fusion, under nvFuser's names. docs/fusion.md lists them."""

# isort: off
from spotweld.fusion.ops.attention import sdpfa_bwd, sdpfa_fwd
from spotweld.fusion.ops.creation import full, iota, normal, rand_like, randn_like, uniform
from spotweld.fusion.ops.gemm import (
    cutlass_nvfp4_grouped_mm, grouped_mm, linear, matmul, nv_block_quantize,
    nv_grouped_block_quantize, preprocess_grouped_matmul_input_sf, scaled_mm,
)  # fmt: skip
from spotweld.fusion.ops.indexing import (
    embedding_fwd, gather, index_select, scatter, take_along_axis,
)  # fmt: skip
from spotweld.fusion.ops.pointwise import (
    abs, acos, acosh, add, addcmul, asin, asinh, atan, atan2, atanh, bitwise_and,
    bitwise_left_shift, bitwise_not, bitwise_or, bitwise_right_shift, bitwise_xor, cast, ceil,
    clamp, complex, cos, cosh, div, eq, erf, erfc, erfcinv, erfinv, exp, exp2, expm1, floor,
    floor_divide, fmod, frac, gcd, ge, gt, imag, isfinite, isinf, isnan, isneginf, isposinf,
    isreal, le, lerp, lgamma, log, log10, log1p, log2, logical_and, logical_not, logical_or,
    logical_right_shift, lt, maximum, minimum, mod, mul, ne, neg, nextafter, pow, real, reciprocal,
    relu, remainder, round, rsqrt, segment_set, set, sigmoid, sign, signbit, silu, sin, sinh, sqrt,
    sub, tan, tanh, threshold, truediv, trunc, where,
)  # fmt: skip
from spotweld.fusion.ops.reductions import (
    argsort, cummax, cummin, cumprod, cumsum, max, min, prod, sum, topk, var, var_mean, welford,
)  # fmt: skip
from spotweld.fusion.ops.views import (
    broadcast, broadcast_in_dim, cat, expand, pad, permute, reshape, select, shape, size, slice,
    squeeze, stride_order, triu,
)  # fmt: skip

__all__ = [
    "abs", "acos", "acosh", "add", "addcmul", "argsort", "asin", "asinh", "atan", "atan2", "atanh",
    "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "broadcast", "broadcast_in_dim", "cast", "cat", "ceil", "clamp", "complex",
    "cos", "cosh", "cummax", "cummin", "cumprod", "cumsum", "cutlass_nvfp4_grouped_mm", "div",
    "embedding_fwd", "eq", "erf", "erfc", "erfcinv", "erfinv", "exp", "exp2", "expand", "expm1",
    "floor", "floor_divide", "fmod", "frac", "full", "gather", "gcd", "ge", "grouped_mm", "gt",
    "imag", "index_select", "iota", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal",
    "le", "lerp", "lgamma", "linear", "log", "log1p", "log2", "log10", "logical_and", "logical_not",
    "logical_or", "logical_right_shift", "lt", "matmul", "max", "maximum", "min", "minimum", "mod",
    "mul", "ne", "neg", "nextafter", "normal", "nv_block_quantize", "nv_grouped_block_quantize",
    "pad", "permute", "pow", "preprocess_grouped_matmul_input_sf", "prod", "rand_like",
    "randn_like", "real", "reciprocal", "relu", "remainder", "reshape", "round", "rsqrt",
    "scaled_mm", "scatter", "sdpfa_bwd", "sdpfa_fwd", "segment_set", "select", "set", "shape",
    "sigmoid", "sign", "signbit", "silu", "sin", "sinh", "size", "slice", "sqrt", "squeeze",
    "stride_order", "sub", "sum", "take_along_axis", "tan", "tanh", "threshold", "topk", "triu",
    "truediv", "trunc", "uniform", "var", "var_mean", "welford", "where",
]  # fmt: skip
