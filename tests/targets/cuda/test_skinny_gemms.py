"""GEMMs with few rows on tensor cores, and the decoding of their weights."""

import pytest
import torch
import torch.nn.functional as F
from forcing import Forcing
from gemms import ON, steps, weight
from offline import A100, H100, methods, schedules, sources
from support import EXACT, agree

from spotweld.ir.plan import Invoke
from spotweld.ops import skinny
from spotweld.runtime.executor import Executable
from spotweld.runtime.stored_plans import dump_plan, load_plan
from spotweld.targets.cuda import nvrtc

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
I8, U8, I32, E4M3 = torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn
CLOSE = (2e-2, 2e-2)


def by_group(x):
    return x.unflatten(1, (4, -1))


def nibbles(w):
    return torch.stack([w & 15, w >> 4], -1).flatten(1)


def unpacked(w, bits):
    shifts = torch.arange(0, 32, bits, dtype=w.dtype, device=w.device)
    return (w[..., None] >> shifts & 2**bits - 1).flatten(1)


def halves_of_blocks(w):
    blocks = w.unflatten(1, (-1, 16))
    return torch.cat([blocks % 16, blocks // 16], -1).flatten(1)


# The codes' type, how many each holds, and the weights from them, scales and integer zero points.
FORMATS = {
    "int8": (I8, 1, lambda w, s, z: w.to(s.dtype)),
    "int8 by group": (I8, 1, lambda w, s, z: by_group(w) * s),
    "uint8 with zeros": (U8, 1, lambda w, s, z: (by_group(w).int() - z.int()).to(s.dtype) * s),
    "int8 that wraps": (I8, 1, lambda w, s, z: (by_group(w) - z.to(I8)) * s),
    "float8": (E4M3, 1, lambda w, s, z: (w.float() * s[:, 0].float() * 1.01).to(s.dtype)),
    "float8 by group": (E4M3, 1, lambda w, s, z: by_group(w).to(s.dtype) * s),
    "nibbles": (U8, 2, lambda w, s, z: (by_group(nibbles(w)) - z * 0.75).to(s.dtype) * s),
    "nibbles with offsets": (U8, 2, lambda w, s, z: (by_group(nibbles(w)).to(s.dtype) - 8) * s + s),
    "signed nibbles": (
        I8, 2, lambda w, s, z: by_group(torch.stack([w << 4 >> 4, w >> 4], -1).flatten(1)) * s,
    ),
    "nibbles in words": (I32, 8, lambda w, s, z: (by_group(unpacked(w, 4)) - z) * s),
    "halves of blocks": (U8, 2, lambda w, s, z: by_group(halves_of_blocks(w).to(I8) - 8) * s),
    "halves of lines": (
        U8, 2, lambda w, s, z: by_group(torch.cat([(w & 0xF0) >> 4, w & 15], 1)) * s,
    ),
    "a table": (U8, 2, lambda w, s, z: s.flatten()[by_group(nibbles(w)).int()] * s),
}  # fmt: skip


def quantised(platform, name, n, k, dtype):
    kind, packed, decode = FORMATS[name]
    codes = platform.randint(0, 256, n, k // packed * kind.itemsize, dtype=U8)
    codes = codes.where(codes % 128 != 127, 0) if kind is E4M3 else codes
    scales, zeros = (
        platform.randn(n, 4, 1, dtype=dtype) / 8,
        platform.randint(0, 16, n, 4, 1, dtype=U8),
    )

    def linear(x, *tensors):
        return F.linear(x, decode(*tensors).flatten(1))

    return linear, (codes.view(kind), scales, zeros)


def used(executables):
    launchers = executables[0].launchers
    return [own.scheduler.NAME for launcher in launchers for own, _ in launcher.likely.parts]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, BF16) for name in FORMATS]
    + [(name, F16) for name in ("uint8 with zeros", "float8 by group", "signed nibbles")],
)
def test_weights_decode_to_eagers_bits(gpu_platform, name, dtype):
    made = gpu_platform.executables()
    linear, tensors = quantised(gpu_platform, name, 40, 512, dtype)
    picks = torch.eye(512, dtype=dtype, device=gpu_platform.device)[::17][:31].contiguous()
    gpu_platform.check(linear, picks, *tensors, options=ON, tolerance=EXACT)
    assert used(made) == ["skinny"]


@pytest.mark.parametrize(
    ("sizes", "threads", "tile", "more"),
    [
        ((3, 75, 352), 128, (8, 32, 128), {}),
        ((21, 130, 416), 96, (16, 48, 64), {"column_parts": 2}),
        ((33, 67, 288), 128, (40, 64, 128), {"matrix_rows": 2, "column_parts": 4}),
    ],
)
def test_edges_and_split_sums(gpu_platform, sizes, threads, tile, more):
    def fn(x, gate, up, bias, residual):
        return F.silu(F.linear(x, gate, bias)) * F.linear(x, up) + residual

    tiling = dict(zip(("tile_rows", "tile_columns", "tile_depth"), tile, strict=True))
    forcing = Forcing(
        gpu_platform, "skinny", vector=2, unroll=3, threads_x=threads, **tiling, **more
    )
    m, n, k = sizes
    rest = (weight(gpu_platform, *shape, dtype=BF16) for shape in [(n, k), (n, k), (n,), (m, n)])
    forcing.platform.check(
        fn, gpu_platform.randn(m, k, dtype=BF16), *rest, options=ON, tolerance=CLOSE
    )
    assert forcing.taken == 1


def test_weights_on_the_left_and_in_slices(gpu_platform):
    def fn(w, scales, x):
        return ((w[:, 64:].to(x.dtype) * scales) @ x.T).relu()

    made, w = gpu_platform.executables(), gpu_platform.randint(-128, 128, 90, 384, dtype=I8)
    scales, x = (weight(gpu_platform, *shape, dtype=BF16) / 4 for shape in [(90, 1), (5, 320)])
    gpu_platform.check(fn, w, scales, x, options=ON, tolerance=CLOSE)
    assert used(made) == ["skinny"]


def test_weights_at_any_address(gpu_platform):
    compiled = gpu_platform.compile(fn := lambda x, w: F.linear(x, w.to(x.dtype)), options=ON)
    codes = gpu_platform.randint(-9, 9, 48 * 256 + 16, dtype=I8)
    x = gpu_platform.randint(-1, 2, 12, 256, dtype=BF16)
    for start in (0, 4, 1):
        agree(compiled, fn, x, codes[start : start + 48 * 256].view(48, 256), tolerance=EXACT)


def test_experts_are_read_through_their_indices(gpu_platform):
    def fn(x, w, scales, chosen):
        return x @ (w[chosen].to(x.dtype) * scales[chosen]).mT

    made, w = gpu_platform.executables(), gpu_platform.randint(-128, 128, 5, 72, 256, dtype=I8)
    x, scales = gpu_platform.randn(3, 1, 256, dtype=BF16), gpu_platform.randn(5, 72, 1, dtype=BF16)
    args = x, w, scales / 999, gpu_platform.tensor([4, 0, -2])
    gpu_platform.check(fn, *args, options=ON, tolerance=CLOSE)
    assert used(made) == ["skinny"]


@pytest.mark.parametrize("name", ["nibbles with offsets", "signed nibbles", "nibbles in words"])
def test_frozen_codes_stay_packed(cpu, name):
    linear, tensors = quantised(cpu, name, 2048, 2048, BF16)
    weights = [torch.nn.Parameter(x, requires_grad=False) for x in tensors]
    x, options = torch.empty(8, 2048, dtype=BF16), {**ON, "rewrite.freeze": True}
    with torch.no_grad():
        (schedule,) = schedules(lambda x: linear(x, *weights), (x,), options=options)
    slots = schedule.problem.kernel.buffers
    assert sum(slot.span.hint * slot.dtype.size for slot in slots) < 1.1 * weights[0].nbytes


def test_symbolic_rows_go_to_the_library_once_they_are_many(gpu_platform, monkeypatch):
    def fn(x, w):
        return F.linear(F.rms_norm(x, x.shape[-1:]), w).relu()

    monkeypatch.setattr(skinny, "_is_on_gpu", lambda _: True)
    w = weight(gpu_platform, 80, 256, dtype=BF16)
    executables = gpu_platform.executables()
    compiled = gpu_platform.compile(fn, options={"cpu.matmul": False})
    for rows in (2, 32, 19, 33):
        x = gpu_platform.randn(rows, 256, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x, w), fn(x, w), rtol=2e-2, atol=2e-2)
    (executable,) = executables
    assert used(executables)[1:] == ["skinny"] and not steps(executable.plan, Invoke)
    met = {key[0] for key in executable.launchers[1]._loaded}
    assert met == {2, 32, 19}


def test_both_plans_of_symbolic_rows_can_be_stored(cpu, monkeypatch):
    monkeypatch.setattr(skinny, "_is_on_gpu", lambda _: True)
    built, build = [], Executable.__init__
    monkeypatch.setattr(
        Executable,
        "__init__",
        lambda own, plan, *rest: built.append(plan) or build(own, plan, *rest),
    )
    linear, tensors = quantised(cpu, "int8 by group", 80, 256, BF16)
    x = cpu.randn(8, 256, dtype=BF16)
    torch._dynamo.mark_dynamic(x, 0)
    cpu.compile(linear, options={"cpu.matmul": False})(x, *tensors)
    (plan,) = (load_plan(dump_plan(plan)) for plan in built)
    (rows,) = (binding.symbol for x in plan.inputs for binding in x.bindings)
    assert plan.alternative.tests == (64 - rows.expr,)
    assert steps(plan.alternative.plan, Invoke) and not steps(plan, Invoke)


@pytest.mark.parametrize("gpu", [H100, A100], ids=["sm_90", "sm_80"])
@pytest.mark.parametrize("name", ["nibbles in words", "int8 by group"])
def test_common_formats_stay_packed_and_do_not_spill(cpu, gpu, name):
    linear, tensors = quantised(cpu, name, 2048, 1024, BF16)
    args = torch.empty(32, 1024, dtype=BF16), *tensors
    (text,) = sources(linear, args, gpu, options=ON)
    assert "mul_pairs" in text and "sw::cast" not in text
    flags = [*nvrtc.flags_for(gpu.arch), "--ptxas-options=-v"]
    assert " 0 bytes spill stores" in nvrtc.compile_cubin(nvrtc.prelude() + text, flags)[1]


def test_what_the_kernel_leaves_to_others():
    def first(x, w, fn=F.linear):
        return methods(fn, (torch.empty(x, dtype=BF16), torch.empty(w, dtype=BF16)), options=ON)[0][
            0
        ]

    assert first((16, 1024), (2048, 1024)) == "skinny"
    assert first((16, 1000), (2048, 1000)) == "tensor"
    assert first((16, 1024), (1024, 2048), torch.mm) == "tensor"
    assert first((512, 1024), (2048, 1024)) == "tensor"
