"""Random GEMMs with epilogues, in the Hopper kernel: types, odd sizes, layouts and empty groups.

The factors are small integers, so their sums are exact, and the reference computes them in float64.
"""

import itertools
import math
import random
import traceback
from contextlib import nullcontext
from unittest import mock

import torch
import torch.nn.functional as F

from spotweld.ops import gemm_cost
from spotweld.passes.graph import lower_gemm
from spotweld.targets.cuda.hopper_gemm.problem import GemmProblem

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
# Each call, and what it means.
KINDS = {
    "plain": ("a @ {b}", "exact(a, {b})"),
    "biased": ("torch.addmm(bias, a, {b}, alpha=0.5)", "exact(a, {b}) * 0.5 + bias"),
    "summed": (
        "a @ {b} + a[:, : (a.size(1) + 1) // 2] @ c[: (a.size(1) + 1) // 2] * -1 + a @ c.flip(0)",
        "exact(a, {b}) + exact(a[:, : (a.size(1) + 1) // 2], c[: (a.size(1) + 1) // 2]) * -1"
        " + exact(a, c.flip(0))",
    ),
    "batched": ("a @ {b}", "exact(a, {b})"),
    "int8": ("torch._int_mm(a, {b})", "exact(a, {b})"),
    "float8": (
        "torch._scaled_mm(a, {b}, sa, sb, out_dtype=dtype, use_fast_accum=fast)",
        "exact(a, {b}) * sa * sb",
    ),
    "rows in groups": ("torch._grouped_mm(a, {b}, ends)", "by_rows(a, {b}, ends)"),
    "terms in groups": ("torch._grouped_mm(a, {b}, ends)", "by_terms(a, {b}, ends)"),
    "float8 in groups": (
        "torch._scaled_grouped_mm(a, {b}, sa[:, 0], sb, ends, None, None, dtype, fast)",
        "by_rows(a, {b}.double() * sb[:, None], ends) * sa",
    ),
}
_OF_HALVES = ("plain", "biased", "summed", "batched")
STEPS = (
    "y + full", "y * row", "y - column", "y.relu()", "F.gelu(y / 8)", "F.silu(y / 4) * y",
    "y * full.sigmoid()", "y.masked_fill(row > 0, 0)", "y.float() * 1.5", "y.to(full.dtype) * 0.25",
    "torch.where(full > 0, y, column)", "y + full.flip(-1)", "y + turned.mT", "y * number",
    "y + torch.arange(y.size(-1), device=y.device) % 3", "y + full[..., :1, :]",
    "y.flip(-2)", "y - y.amax(-1, keepdim=True)", "y + column[picks]", "y * (1 + row * column)",
)  # fmt: skip
ENDS = (
    "y", "y", "y > 1", "y.mT.contiguous()", "y.clamp(-99, 99).to(torch.float8_e4m3fn).float()",
    "torch.cat([y * 2, y + 1], -1) - 1", "y.sum(-2)", "y[..., 1:] * 2", "y.flatten() + 1",
    "y.abs().amax(-1)", "y.float().flatten(0, -2).amin(0)", "y.float().logsumexp(-1)",
    "y.float().square().mean(-1)", "y.clamp(-9, 9).round().argmax(-1)", "y.flatten(0, -2).sum(0)",
    "torch.cat([y * 2, y + 1], -1).float().flatten(0, -2).sum(0)",
    "torch.cat([y * 2, y + 1], -1).float().log_softmax(-1).gather(-1, (row > 0).long())",
    "y[..., : y.size(-1) // 2].relu() * y[..., y.size(-1) // 2 :][..., : y.size(-1) // 2]",
)  # fmt: skip
SIZES = (2, 7, 8, 24, 63, 64, 65, 96, 127, 128, 129, 144, 200, 256, 272, 300)
ARGUMENTS = "a, b, c, bias, sa, sb, ends, full, turned, row, column, picks, number"


def exact(a, b):
    return a.double() @ b.double()


def _groups(ends):
    return itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))


def by_rows(a, b, ends):
    return torch.cat([exact(a[own], b[n]) for n, own in enumerate(_groups(ends))])


def by_terms(a, b, ends):
    return torch.stack([exact(a[:, own], b[own]) for own in _groups(ends)])


def _programs(draw, kind, dtype):
    steps = [f"y = {step}" for step in draw.sample(STEPS, draw.randint(0, 4))]
    if draw.random() < 0.3:
        steps.insert(draw.randint(0, len(steps)), "y = y * ({c}) / 16")
    if draw.random() < 0.4:
        steps.insert(draw.randint(0, len(steps)), "kept = y")
    lines = ["y, kept = {b}, None", *steps, f"return {draw.choice(ENDS)}, kept"]
    names = {**globals(), "F": F, "dtype": dtype, "fast": draw.random() < 0.5}
    texts = []
    for name, form in zip(("program", "reference"), KINDS[kind], strict=True):
        form = f"({form})" if name == "program" else f"({form}).to(dtype)"
        body = "\n    ".join(lines).format(b=form.format(b="b"), c=form.format(b="c"))
        texts.append(f"def {name}({ARGUMENTS}):\n    {body}\n")
        exec(texts[-1], names)
    return names["program"], names["reference"], texts[0]


def _arguments(draw, p, kind, dtype, sizes, turns):
    (groups, m, n, k), (turns_a, turns_b) = sizes, turns
    factor = torch.int8 if kind == "int8" else E4M3 if "float8" in kind else dtype

    def whole(*shape, dtype=BF16 if dtype is torch.int32 else dtype):
        return p.randint(-2, 3, *shape).to(dtype)

    def matrix(*shape, is_turned):
        if is_turned:
            return matrix(*shape[:-2], shape[-1], shape[-2], is_turned=False).mT
        start = int(kind in _OF_HALVES and draw.random() < 0.05)  # misaligned
        memory = whole(*shape[:-1], shape[-1] // 16 * 16 + 16, dtype=factor)
        return memory[..., start : start + shape[-1]]

    left = [groups] * (kind == "batched")
    right = [groups] * (kind in ("batched", "rows in groups", "float8 in groups"))
    shape = *[groups] * (kind in ("batched", "terms in groups")), m, n
    total = k if kind == "terms in groups" else m
    ends = sorted(draw.choice((0, total, draw.randint(0, total))) for _ in range(groups - 1))
    scales = (2.0 ** whole(*own).float() for own in ((m, 1), (*(right or [1]), n)))
    full = whole(math.prod(shape) + 1)[draw.random() < 0.1 :][: math.prod(shape)]
    return (
        matrix(*left, m, k, is_turned=turns_a),
        *(matrix(*right, k, n, is_turned=turns_b) for _ in "bc"),
        whole(n), *scales, p.tensor([*ends, total], torch.int32), full.view(shape), whole(n, m),
        whole(*shape[:-1], 1), whole(n), p.randint(0, n, n), draw.choice((0.5, 2.0)),
    )  # fmt: skip


def _forced_config(draw):
    columns, cluster = draw.choice((64, 128, 192, 256)), draw.randint(1, 2)

    def config(problem):
        fits = columns % (64 * len(problem.kernel.sums)) == 0
        fits &= columns * problem.handed_over[1].size <= 512
        return problem.configured(columns if fits else 128, cluster)

    return mock.patch.object(GemmProblem, "config", config)


def free_splitting():
    """For the cost model, nothing this small gains by splitting k."""
    costs = "_PARTIAL_STAGES", "_SENDING_SECONDS", "_SPLITTING_SECONDS", "_SPLITTING_SHARE"
    return mock.patch.multiple(gemm_cost, **dict.fromkeys(costs, 0))


def most_taken(c, plain, epilogue):
    """In place of the cost model, for which nothing this small gains by reducing or summing."""
    return 100 * (len(epilogue.reductions) + len(epilogue.summands)) + len(epilogue.taken)


def check(seed, platform):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    kind = draw.choice(list(KINDS))
    is_bytes = "8" in kind
    dtype = torch.int32 if kind == "int8" else BF16
    if kind in (*_OF_HALVES, "float8"):
        dtype = draw.choice((BF16, BF16, torch.float16, *[torch.float32] * is_bytes))
    program, reference, text = _programs(draw, kind, dtype)
    scale = draw.choice((1, 1, 9)) if platform.name == "cuda" else 1
    m, n, k = (size * draw.choice((1, scale)) for size in draw.choices(SIZES, k=3))
    if kind == "summed":  # a term that stays apart rounds, so each must be exact in 8 bits
        k = min(k, max(SIZES))
    if is_bytes or "groups" in kind:  # as torch asks
        m, n, k = m + 16 * is_bytes, -(-n // 16) * 16, -(-k // 16) * 16 if is_bytes else k
    turns = (False, True) if is_bytes else (draw.random() < 0.4, draw.random() < 0.5)
    turns = (True, False) if kind == "terms in groups" else turns
    turns = (False, turns[1]) if kind == "rows in groups" else turns
    sizes, dynamic = [draw.randint(2, 4), m, n, k], draw.random() < 0.25
    described = f"{kind}, {dtype}, {sizes}, {turns=}, {dynamic=}\n{text}"
    options = {"fusion.matmul": True, "numerics.round_every_op": True}
    compiled = platform.compile(program, None, options | {"rewrite.epilogues": kind == "summed"})
    on_shim = mock.patch.object(gemm_cost, "hopper_multiprocessors", lambda device: 4)
    reducing = mock.patch.object(lower_gemm, "_gain", most_taken)
    try:
        with (
            on_shim if platform.name == "shim" else nullcontext(),
            reducing if seed % 3 else nullcontext(),
            free_splitting() if seed % 2 else nullcontext(),
            _forced_config(draw),
        ):
            for _ in range(1 + 2 * dynamic):
                args = _arguments(draw, platform, kind, dtype, sizes, turns)
                for got, wanted in zip(compiled(*args), reference(*args), strict=True):
                    if wanted is not None:
                        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
                        error, size = (got.double() - wanted.double()).abs(), wanted.double().abs()
                        error = error.masked_fill((got == wanted) | got.isnan() & wanted.isnan(), 0)
                        allowed = (
                            0.02 * size.nan_to_num()
                            + 0.02 * size.nan_to_num().clamp(max=1e4).mean()
                            + 0.02
                        )
                        assert (error <= allowed).all(), f"off by {error.max():.3g}"
                sizes[1] += 48
    except Exception as raised:
        if "only supports per-tensor scaling" in str(raised):  # torch 2.11's library, on the host
            return {"failures": [], "excluded": ["this torch has no scales by row on a CPU"]}
        return {"failures": [f"{described}\n{traceback.format_exc()[-1500:]}"]}
    return {"failures": [], "agree": 1}
