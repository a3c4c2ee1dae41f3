"""The C++ that precedes a kernel. A header that it does not use is left out, to build sooner."""

from spotweld.ir.dtypes import DType
from spotweld.ir.kernel import Op, Prefix, Random, Reduction, Value
from spotweld.ir.ops import INTEGER_DIVISIONS
from spotweld.targets.cpu import skinny
from spotweld.targets.cpu.kernel_config import LoopNest
from spotweld.targets.cpu.tiles.plan import TilePlan
from spotweld.targets.printer import read_header

_VECTOR_MATH = frozenset({
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh", "sigmoid", "erf",
    "normal_cdf", "pow", "logaddexp", "logsumexp",
})  # fmt: skip
_RARER_MATH = frozenset({
    "tan", "sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "atan", "atan2", "hypot",
    "erfc", "lgamma",
})  # fmt: skip
_MATH_HEADERS = {DType.F32: "math.h", DType.F64: "doubles.h"}


def _own(*names: str) -> str:
    return "".join(read_header("spotweld.targets.cpu", name) for name in names)


def _shared(name: str) -> str:
    return read_header("spotweld.targets", name)


def _vectors(lanes: int, vector_bytes: int) -> str:
    text = f"#define SW_LANES {lanes}\n#define SW_VECTOR_BYTES {vector_bytes}\n"
    text += _own("platform.h") + _shared("types.h") + _own("halves.h") + _shared("scalar.h")
    return text + _own("vector.h", "instructions.h", "memory.h")


def for_gemm(vector_bytes: int) -> str:
    return _vectors(vector_bytes // 4, vector_bytes) + _own("gemm.h")


def for_kernel(nest: LoopNest) -> str:
    vectors = list(filter(nest.is_vector, nest.kernel.body))
    text = _vectors(nest.lanes, nest.vector_bytes) + _functions(vectors)
    if nest.kernel.schedule != "tile":
        text += _shared("reducers.h") + _own("folds.h")
    return text


def for_tiles(plan: TilePlan) -> str:
    text = f"#define SW_TILE_ROWS {plan.rows}\n" + _vectors(plan.lanes, plan.vector_bytes)
    softmax = Op(op="exp2", dtype=DType.F32)
    text += _functions([*plan.vectors, softmax])
    return text + read_header("spotweld.targets.cpu.tiles", "tiles.h")


def for_skinny(writer: skinny.SkinnyWriter) -> str:
    names = "BLOCK_ROWS", "SMALL_BYTES", "LARGE_BYTES"
    text = "".join(f"#define SW_{name} {getattr(skinny, name)}\n" for name in names)
    text += _vectors(writer.lanes, 4 * writer.lanes) + _functions(writer.vectors)
    return text + _own("skinny.h")


def _functions(vectors: list[Value]) -> str:
    text = ""
    ops = [value for value in vectors if isinstance(value, Op | Prefix | Reduction)]
    types = {value.dtype for value in ops if value.op in _VECTOR_MATH | _RARER_MATH}
    if headers := [header for dtype, header in _MATH_HEADERS.items() if dtype in types]:
        text += _own("series.h", *headers)
    if any(value.op in _RARER_MATH for value in ops):
        text += _own("rarer_math.h")
    if any(value.op in INTEGER_DIVISIONS for value in ops):
        text += _own("division.h")
    if any(isinstance(value, Random) for value in vectors):
        text += _own("random.h")
    return text


def launcher() -> str:
    return _own("platform.h") + _shared("types.h") + _own("launch.h")
