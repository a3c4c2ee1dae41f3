"""Random attention, by each door, against float64: masks, score functions, sizes and layouts."""

import math
import random
import traceback
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F
from shim import AMPERE, Shim
from torch.nn.attention import flex_attention as flex

# Each is of the positions b, h, m and n, whether those are scalars or broadcast tensors.
MASKS = (
    "m >= n", "m + 100 > n", "(m - n).abs() < 70", "n < lengths[b]", "(m // 50 + n // 70) % 3 != 1",
    "rows[m] == columns[n]", "(n + h) % 5 != 0", "dense[m, n]", "n >= 128", "m < 0",
)  # fmt: skip
SCORES = (
    "s * 1.5", "5 * torch.tanh(s / 5)", "s + slopes[h] * (n - m) / 64", "s + bias[h, m, n]",
    "s + table[h, (m - n).clamp(-8, 8) + 8]", "s * torch.sigmoid(s)", "s + by_key[b, n]",
    "torch.where(m > n, s, s * 0.5)", "s * (1 + slopes[h] / 8)", "-s", "s + table[0, columns[n]]",
)  # fmt: skip
ENDS = ("y", "y * torch.sigmoid(gate)", "y.transpose(1, 2).flatten(2) * 2", "y.float().tanh()")
LENGTHS = (1, 2, 17, 64, 65, 127, 128, 129, 200, 256, 300, 385)
WIDTHS = (4, 8, 16, 20, 32, 48, 64, 64, 80, 96, 112, 128, 128, 136, 192, 256)
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}
ARGUMENTS = "q, k, v, gate, slopes, bias, table, by_key, lengths, rows, columns, dense"
PLACES = (
    "b, h, m, n = (torch.arange(size, device=q.device).view(-1, *[1] * (3 - dim))"
    " for dim, size in enumerate((*q.shape[:3], k.shape[2])))"
)
REPEATED = "k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))"


def with_gradients_on_a_cpu():
    """torch refuses them only because Inductor has none."""
    return mock.patch.object(flex, "_validate_device", lambda *_: None)


def _function(*lines):
    names = {"torch": torch, "F": F, "math": math, "flex": flex, "__name__": __name__}
    exec("\n    ".join([f"def program({ARGUMENTS}, blocks=None):", *lines]), names)
    return names["program"]


def _programs(draw, door):
    """The program, its dense twin, and one that gives the mask as a function of positions."""
    masks, scores = draw.sample(MASKS, draw.randint(0, 2)), draw.sample(SCORES, draw.randint(0, 2))
    mask = draw.choice((" & ", " | ")).join(f"({term})" for term in masks) or "n >= 0"
    end, scale = f"return {draw.choice(ENDS)}", draw.choice((0.1, 0.25))
    if door == "written":
        mask = f"({mask}) | (n == 0)"  # a row with no key is NaN there
    if door == "library":
        scores = [term for term in scores if term.startswith("s + ") and not masks][:1]
    steps = [f"s = q @ k.mT * {scale}", *(f"s = {term}" for term in scores)]
    hiding = [f"s = s.masked_fill(~({mask}), -math.inf)"] * bool(masks)
    weights = (
        "w = s.softmax(-1)" if door == "written" else "w = torch.ops.aten._safe_softmax(s, -1)"
    )
    dense = PLACES, REPEATED, *steps, *hiding, weights, "y = w.to(v.dtype) @ v", end
    lines = dense
    if door == "flex":
        body = [f"    s = {term}" for term in scores]
        call = f"y = flex.flex_attention(q, k, v, score, blocks, {scale}, enable_gqa=True)"
        lines = "def score(s, b, h, m, n):", *body, "    return s", call, end
    elif door == "library":
        given = f"({scores[0][4:]}).to(q.dtype)" if scores else mask if masks else "None"
        given = given if given == "None" else f"torch.atleast_2d({given})"
        expanded = "k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))"
        call = (
            f"y = F.scaled_dot_product_attention(q, k, v, {given}, scale={scale}, enable_gqa=True)"
        )
        lines = PLACES, expanded, call, end
    visible = _function(f"return lambda b, h, m, n: {mask}") if masks and door == "flex" else None
    return _function(*lines), _function(*dense), visible, "\n".join((*lines, mask))


def _matrix(p, layout, shape, dtype):
    batch, heads, length, width = shape
    if layout == "heads inside":
        return p.randn(batch, length, heads, width, dtype=dtype).transpose(1, 2)
    if layout == "lines across":
        return p.randn(batch, heads, width, length, dtype=dtype).mT
    start = {"dense": 0, "sliced": 8, "misaligned": 3}[layout]
    return p.randn(batch, heads, length, width + 2 * start, dtype=dtype)[..., start : start + width]


def _arguments(p, sizes, layouts, dtype):
    batch, shared_batch, heads, shared, queries, keys, width, value_width = sizes
    shapes = [(batch, heads, queries, width)]
    shapes += [(shared_batch, shared, keys, own) for own in (width, value_width)]
    tables = (
        (batch, heads, queries, value_width),
        (heads,),
        (heads, queries, keys),
        (heads, 17),
        (batch, keys),
    )
    return [
        *(_matrix(p, *own, dtype) for own in zip(layouts, shapes, strict=True)),
        *(p.randn(*shape, dtype=dtype) for shape in tables),
        p.randint(0, keys + 1, batch),
        *(p.randint(0, 3, n).sort().values for n in (queries, keys)),
        p.randn(queries, keys) > -1,
    ]


def _results(function, args, trained, *more):
    args = [x.detach().requires_grad_(at in trained) for at, x in enumerate(args)]
    result = function(*args, *more)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    leaves = [args[at] for at in trained]
    gradients = trained and torch.autograd.grad(
        result, leaves, seed.to(result), materialize_grads=True
    )
    return [result, *gradients]


def check(seed, platform):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    door, dtype = (
        draw.choice(("flex", "flex", "written", "library")),
        draw.choice(2 * [*TOLERANCE][:2] + [*TOLERANCE]),
    )
    program, dense, visible, text = _programs(draw, door)
    options = {"fusion.attention": True, "compile.fallback": door != "flex"}
    if draw.random() < 0.25 and platform.name == "shim":
        platform = replace(platform, backend=Shim(AMPERE).backend)
    elif draw.random() < 0.25 and platform.name == "cuda":
        options["build.arch"] = 80
    batch, shared = draw.randint(1, 2), draw.randint(1, 2)
    widths = [x for x in WIDTHS if x * dtype.itemsize <= 512]
    width = draw.choice(widths)
    sizes = [
        batch,
        draw.choice((1, batch, batch)) if visible or door != "flex" else batch,
        shared * draw.randint(1, 2),
        shared,
    ]
    sizes += [
        *draw.choices(LENGTHS, k=2),
        width,
        draw.choice((width, width, *draw.choices(widths))),
    ]
    layouts = draw.choices(
        ("dense", "heads inside", "sliced", "misaligned", "lines across"), (8, 8, 3, 1, 1), k=3
    )
    trained = draw.choice(([], [0, 1, 2], [*range(8)], [*range(8)], [2], [0, 5]))
    dynamic, block = draw.random() < 0.3, draw.choice((128, 128, 64, (64, 128), 256))
    described = f"{door}, {dtype}, {sizes}, {layouts}, {trained=}, {dynamic=}, {block=}\n{text}"
    compiled = platform.compile(program, dynamic, options)
    try:
        for _ in range(1 + dynamic):
            args = _arguments(platform, sizes, layouts, dtype)
            shape = sizes[0], sizes[2], *sizes[4:6]
            blocks = visible and flex.create_block_mask(
                visible(*args), *shape, platform.device, block
            )
            with with_gradients_on_a_cpu():
                got = _results(compiled, args, trained, blocks)
            wide = [x.double() if x.is_floating_point() else x for x in args]
            # A sum that cancels is only as exact as its terms, which the same in the type shows.
            exact, rounded = (_results(dense, own, trained) for own in (wide, args))
            for at, (ours, right, eager) in enumerate(zip(got, exact, rounded, strict=True)):
                error, allowed = ((x - right).abs().max() for x in (ours, eager))
                allowed = 3 * allowed + TOLERANCE[dtype] * (right.abs().max() + 1)
                assert error <= allowed, f"result {at} is off by {error:.3g}, and not {allowed:.3g}"
            sizes[4:6] = (n + 37 for n in sizes[4:6])
    except Exception:
        return {"failures": [f"{described}\n{traceback.format_exc()[-1500:]}"]}
    return {"failures": [], "agree": 1}
