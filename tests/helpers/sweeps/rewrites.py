"""Random chains of library calls, views and pointwise work, with every rewrite forced on."""

import random
import traceback

import torch
import torch.nn.functional as F
from rewriting import EVERYWHERE, seeing
from support import agree, significant_strides
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

# Each maps images of 8 channels to one: x is the latest, y an earlier one of its shape.
STEPS = (
    "F.conv2d(x, m.dot, m.bias)",
    "F.conv2d(x, m.dot)",
    "F.conv2d(x, m.filter, m.bias, padding=1)",
    "F.conv2d(x, m.filter[:, :4], None, padding=1, groups=2)",
    "F.interpolate(F.conv2d(x, m.dot, stride=2), x.shape[2:])",
    "F.conv_transpose2d(x, m.filter, padding=1)",
    "F.batch_norm(x, m.mean, m.variance, m.scale, m.bias)",
    "F.batch_norm(F.conv2d(x, m.filter, padding=1), m.mean, m.variance).add(y).relu()",
    "(F.conv2d(x, m.dot, m.bias) + F.conv2d(y, m.filter, m.scale, padding=1)).relu()",
    "F.group_norm(x, 2)",
    "F.max_pool2d(x, 3, 1, 1)",
    "F.linear(x.movedim(1, -1), m.weight, m.bias).movedim(-1, 1)",
    "F.linear(x.movedim(1, -1), m.weight).add(y.movedim(1, -1)).relu().movedim(-1, 1)",
    "F.gelu(x.movedim(1, -1) @ m.other + m.bias, approximate='tanh').movedim(-1, 1)",
    "(F.linear(x.mT.transpose(1, 3)[..., :5], m.weight[:7, :5]) @ m.other[:7]).transpose(1, 3).mT",
    "(m.weight @ x.flatten(2)).mT.contiguous().mT.reshape(x.shape)",
    "sum(F.linear(x.movedim(1, -1), w, m.bias) for w in (m.weight, m.other)).movedim(-1, 1)",
    "attend(*(F.linear(x.flatten(2).mT, w)[:, None] for w in m.three)).mT.reshape(x.shape)",
    "((x @ y.mT * 0.1).softmax(-1) @ x)",
    "((x @ y.mT).masked_fill(y[:, :1] @ x[:, :1].mT > 999, -1e9).softmax(-1) @ y)",
    "torch.cat([part.tanh() for part in x.split([3, 5], 1)], 1)",
    "torch.cat([x, y], 1).chunk(2, 1)[1] * 2",
    "torch.cat([x[:, 4:], y[:, :4]], 1)",
    "x * torch.arange(8, device=x.device).cumsum(0).view(8, 1, 1).cos()",
    "x * m.scale.view(8, 1, 1)",
    "x + m.bias.view(1, 8, 1, 1)",
    "x + y",
    "x.relu()",
    "x.clone()",
    "x.clone().add_(y)",
    "x.detach()",
    "x.contiguous()",
    "x.contiguous(memory_format=torch.channels_last)",
    "x.mT.contiguous().mT",
    "x * 1",
    "F.conv2d(F.linear(x.movedim(1, -1), m.weight).movedim(-1, 1).contiguous(), m.dot)",
    "(F.conv2d(x, m.filter, padding=1).movedim(1, -1).contiguous() @ m.other).movedim(-1, 1)",
    "F.layer_norm(x.movedim(1, -1), [8], m.scale).movedim(-1, 1).contiguous()",
    "F.conv2d(x, m.filter[:, :1, :2, :2], m.bias, padding=1, groups=8)[..., 1:, :-1]",
    "F.conv1d(x.flatten(2), m.filter[..., 0], padding=1).reshape(x.shape)",
    "torch.cat([x, y], 0)[x.shape[0] :].clone()",
    # Numbers where rewrites expect a tensor.
    "torch.add(1, F.linear(x.movedim(1, -1), m.weight)).relu().movedim(-1, 1)",
    "torch.mul(0.5, torch.sub(1, F.conv2d(x, m.dot)))",
    "torch.mul(0.1, x @ y.mT).softmax(-1) @ x",
    "torch.div(1, x.square() + 1) + torch.mul(1, torch.add(1, 2))",
    # ATen computes these, and lays out their results by their arguments.
    "(x * 1j + y).imag",
    "(x.to(torch.complex64) + 2j).flatten(1).sin().real.reshape(x.shape)",
    "(torch.complex(x, y).conj() * torch.polar(m.variance, m.mean).view(8, 1, 1)).imag",
    "torch.view_as_real(torch.complex(x, y).clone().mT.contiguous().mT).sum(-1)",
    "torch.fft.irfft2(torch.fft.rfft2(x) * m.scale.view(8, 1, 1), x.shape[2:])",
    "F.conv2d(torch.complex(x, y), m.dot * (1 + 1j)).real",
    "x.sort(1)[0]",
    "(x.tanh() / 2).erfinv()",
    "x.logcumsumexp(2)",
    "(x.tanh() / 2).i0()",
    "x + x.detach().clone(memory_format=torch.contiguous_format).view(torch.uint8)[..., 3::4] * 0",
)
RESULTS = ("{}", "{}", "{}[:, 1:]", "{}.flatten(2)", "{}.mT", "{}.sum(1)")


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"dot": (8, 8, 1, 1), "filter": (8, 8, 3, 3), "weight": (8, 8), "other": (8, 8)}
        for name, shape in (shapes | {"bias": (8,), "scale": (8,)}).items():
            setattr(self, name, torch.nn.Parameter(torch.randn(shape) / (3 * shape[-1]) ** 0.5 / 2))
        self.three = torch.nn.ParameterList(torch.randn(8, 8) / 4 for _ in range(3))
        self.register_buffer("mean", torch.randn(8))
        self.register_buffer("variance", torch.rand(8) + 0.5)


def source(draw):
    count = draw.randint(2, 6)
    lines = ["def program(v0):"]
    for n in range(count):
        lines += [f"x, y = v{n}, v{draw.randint(0, n)}", f"v{n + 1} = {draw.choice(STEPS)}"]
    returned = [count, *draw.sample(range(1, count + 1), draw.randint(0, 2))]
    lines.append("return " + ", ".join(draw.choice(RESULTS).format(f"v{n}") for n in returned))
    return "\n    ".join(lines)


def check(seed, platform):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    text, mode = source(draw), draw.choice(("inference", "frozen", "training"))
    names = {"F": F, "torch": torch, "m": Weights().to(platform.device), "__name__": __name__}
    exec(text, names := names | {"attend": F.scaled_dot_product_attention})
    x = platform.randn(draw.choice((1, 2)), 8, *draw.choice(((4, 6), (5, 5), (1, 1), (12, 8))))
    x = x.contiguous(memory_format=draw.choice((torch.contiguous_format, torch.channels_last)))
    options = {name: True for name in EVERYWHERE if draw.random() < 0.8}
    options |= {"rewrite.freeze": mode == "frozen", "compile.fallback": True}
    dynamic = draw.random() < 0.15
    program, x = names["program"], x.requires_grad_(mode == "training")

    def problem(compiled, strides=True):
        torch.compiler.reset()
        try:
            with seeing():
                agree(compiled, program, x, tolerance=(2e-3, 2e-3), strides=strides)
        except Exception:
            return traceback.format_exc()[-1500:]

    with (
        torch.set_grad_enabled(mode == "training"),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        compiled = platform.compile(program, dynamic, options)
        if not (error := problem(compiled)):
            return {"failures": [], "agree": 1}
        if theirs := problem(torch.compile(program, backend="aot_eager", dynamic=dynamic)):
            return {"failures": [], "excluded": [f"`aot_eager` fails too: {theirs[-200:]}"]}
        if not problem(compiled, strides=False) and _is_mispredicted(program, x):
            return {"failures": [], "excluded": ["torch's fake result is not like eager's"]}
    return {"failures": [f"{mode}, {x.shape}, {x.stride()}, {dynamic=}\n{text}\n{error}"]}


def _is_mispredicted(program, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = tree_leaves(program(mode.from_tensor(x)))
    pairs = zip(tree_leaves(program(x)), fakes, strict=True)
    return any(significant_strides(real) != significant_strides(fake) for real, fake in pairs)
