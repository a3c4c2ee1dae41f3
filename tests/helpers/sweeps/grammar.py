"""The statements that random programs are made of.

x is any earlier value, y has its shape, and z broadcasts to it. d and e are dimensions of x, and
`at` is the subscript that reaches d. p holds positions along d, q distinct ones, and g has the
shape of x. k is a small positive number, j a small one of either sign, and n a layer's width. c is
the last size of x, and C its second. `$2, 3$` is a new parameter of that shape.
"""

# Over small whole numbers, so that eager's results are exact.

VIEWS = (
    "{x}.transpose({d}, {e})", "{x}.movedim({d}, {e})", "{x}.flatten({d})", "{x}.reshape(-1, {k})",
    "{x}.unflatten({d}, ({k}, -1))", "{x}.unflatten({d}, (-1, {k}))", "{x}[{at}{j}:]",
    "{x}[{at}:{j}]", "{x}[{at}{j}::{k}]", "{x}[{at}{j}]", "{x}.unsqueeze({d})", "{x}.contiguous()",
    "{x}.diagonal({j}, {d}, {e})", "{x}.chunk(2, {d})[-1]", "{x}.squeeze({d})",
    "{z}.expand_as({x})", "{x}.transpose({d}, {e}).reshape({x}.shape)", "{x}.split({k}, {d})[0]",
    "{x}[{at}{x}.shape[{d}] // 2:]", "{x}.narrow({d}, 1, {x}.shape[{d}] - {k})",
)  # fmt: skip
MOVES = (
    "{x}.flip({d})", "{x}.roll({j}, {d})", "{x}.tril({j})", "{x}.repeat_interleave({k}, {d})",
    "torch.cat([{x}, {y}[{at}{j}:]], {d})", "torch.stack([{x}, {y}], {d})", "{x}.repeat({k}, 1)",
    "torch.cat([-{x}[{at}{k}:], {x}[{at}:{k}]], {d})", "torch.cat([{x}, {y}] * 5, {d})",
    "F.pad({x}, ({j}, {k}), value=1)", "F.pad({x}, (0, 0, {k}, {j}))", "{x}.clone()",
    "{x}.unfold({d}, {k}, 2).clone()", "torch.cat({x}.chunk({k}, {d}), {e})", "{x}.roll({j})",
    "torch.cat({x}.chunk({k}, {d})[::-1], {d})", "F.pad({x}, ({k}, 1), 'reflect')",
    "F.pad({x}, (1, {k}, {k}, 0), 'replicate')", "F.pad({x}, ({k}, 1), 'circular')",
    "F.pixel_shuffle({x}, 2)", "F.interpolate({x}, scale_factor={k})", "{x}.diag_embed({j})",
    "F.pad({x}, (0, -{x}.shape[-1] % 8))", "torch.stack([{x}, {y}], -1).flatten(-2)",
    "{x}.contiguous(memory_format=torch.channels_last)",
)  # fmt: skip
ARITHMETIC = (
    "{x} + {z}", "{x} * {z}", "{x} - {y}", "{x} + {y}", "torch.maximum({x}, {z})", "{x} > {z}",
    "torch.where({y} > 0, {x}, {z})", "{x} * {j}", "{x}.relu()", "{x}.to(torch.{dtype})",
    "{x} // {k}", "{x} + torch.arange({x}.shape[-1], device={x}.device) % 5",
    "{x} + {x}.shape[{d}] % 3", "{x}.clamp({j}, {k})", "{x} ^ {z}", "{x}.abs() - {z}.sign()",
    "torch.add({x}, {z}, alpha={j})", "({x} == {z}) | ({y} < {j})", "torch.full_like({x}, {j})",
    "{x}.fmod({k})", "{x}.div({z}.abs() + 1, rounding_mode='trunc')", "{x}.detach() + {y}",
)  # fmt: skip
REDUCTIONS = (
    "{x}.sum({d}) % 7", "{x}.sum({d}, True) % 7", "{x}.sum(({d}, {e}), True) % 7", "{x}.sum() % 7",
    "{x} - {x}.amax({d}, True)", "{y} + {x}.sum({d}, True) % 5", "{x}.amin(({d}, {e}))",
    "{x}.argmax({d}, True) % 9", "{x}.min({d}).indices % 9", "{x}.any({d})", "{x}.argmin() % 9",
    "{x}.cumsum({d}) % 7", "({x} * {z}).sum({d}, True) % 7", "{x}.sign().prod({d})",
    "{x}.sum({d}, True) % 3 + {y}.sum({e}, True) % 3", "F.max_pool2d({x}, {k}, 2, {k} // 2)",
    "F.avg_pool2d({x}, {k}, 1, divisor_override=1)", "{x}.max({d}, True).values",
    "F.max_pool2d({x}, ({k} + 1, 5), 1, 1)", "F.adaptive_max_pool2d({x}, ({k}, 5))",
)  # fmt: skip
INDEXING = (
    "{x}[{at}{p} - 1]", "{x}.index_select({d}, {p})", "{x}.gather({d}, {g})",
    "{x}.scatter_add({d}, {g}, {y}.to({x}.dtype).clamp(0, 1))", "{x}.index_fill({d}, {p}, 1)",
    "{x}.scatter_reduce({d}, {g}, {y}.to({x}.dtype), 'amax')", "{x}.scatter({d}, {g}, {j})",
    "{x}.index_add({d}, {p}, {y}[{at}{p}].to({x}.dtype))", "F.one_hot({x}.long() % {k}, {k})",
    "{x}[{at}{p}[:, None], pair % {x}.shape[{d} + 1]]", "{x}.gather({d}, {y}.argmax({d}, True))",
    "{x}[{at}{g}.flatten()[:9].int() - 1]", "{x}.gather({d}, {g}.int())",
    "picks[torch.stack([{x}, {y}], -1).long() % 3].flatten(-2)",
    "{x}.index_select({d}, torch.arange({x}.shape[{d}] * {k}, device={x}.device).int() // {k})",
)  # fmt: skip
CALLS = (
    "{x} @ ${c}, {n}$ % 7", "F.linear({x}, ${n}, {c}$, ${n}$).relu() % 7", "{x} @ {y}.mT % 7",
    "F.linear({x}, ${c}, {c}$) + {y}", "F.conv2d({x}, ${n}, {C}, 1, 1$, ${n}$) % 7",
    "{x}.sort(dim={d}, stable=True).values", "{x}.detach().median({d}).values",
    "{x}.cummax({d}).values", "{x}.cummin({d}).indices % 7", "torch.bucketize({x}, pair)",
    "{x}.detach().topk({k}, {d}).values",
)  # fmt: skip
WRITES = (
    "{x}.add_({z} + 0)", "{x}.copy_({z} + 0)", "{x}.neg_()", "{x}[{at}{j}:].fill_({k})",
    "{x}[{at}::{k}].copy_({y}[{at}::{k}] + 1)", "{x}.masked_fill_({y} > 0, 1)",
    "{x}.index_copy_({d}, {q}, {y}[{at}{q} * 0].to({x}.dtype))", "{x}.copy_({x}.flip({d}))",
    "{x}.sub_({x}.amax({d}, True))", "{x}.index_fill_({d}, {p}, 1)", "{x}[{at}{j}].mul_({j})",
    "{x}[{at}{k}:].copy_({x}[{at}:-{k}].clone())", "{x}.diagonal({j}, {d}, {e}).add_(1)",
    "{x}.scatter_add_({d}, {g}, ({y} > 0).to({x}.dtype))", "{x}.zero_()", "{x}.relu_()",
    "{x}.index_add_({d}, {p}, {y}[{at}{p}].to({x}.dtype))",
)  # fmt: skip
# Repeated, constant and empty operands leave work that turns out to be dead or the same everywhere.
DEGENERATE = (
    "torch.stack([{x}, {x}], {d}).amax({e})", "torch.stack([{x}, {y}, {x}], {d})[{at}{j}]",
    "torch.cat([{x}.sum({d}, True) % 5, {y}], {d})[{at}1:]", "torch.cat([{x}[{at}:0], {y}], {d})",
    "torch.cat([{x}, torch.zeros_like({x}), {x}.amax({d}, True)], {d})", "{x}.amax() - {y}",
    "{x}[..., None].expand(*{x}.shape, 11).sum(-1) % 7", "F.pad({x}, ({k}, {k}))[..., {j}:{k}]",
    "torch.zeros_like({x}).scatter({d}, {x}.argmax({d}, True), 1)", "{x} * {x}.flatten()[{j}]",
)  # fmt: skip
RARER = (
    "{x}.rot90({j}, ({d}, {e}))", "{x}.unfold({d}, {k}, 1).amax(-1)", "{x}.diff(dim={d})",
    "{x}.slice_scatter({y}[{at}{j}::{k}].to({x}.dtype), {d}, {j}, None, {k})", "{x}.take({g})",
    "{x}.flatten().cumsum(0).view({x}.shape) % 5", "{x}.masked_scatter({y} > 0, {x}.flip({d}))",
    "{x}.long() >> {y}.long().abs()", "({x}[..., None, :] * {y}[..., :3, None]).sum(-1) % 7",
    "F.pad({x}, ({k}, 0)).flatten()[:{x}.numel()].view({x}.shape)", "F.unfold({x}, {k}, 1, 1, 2)",
    "{x}.copy_({x}.cumsum({d}) % 3)", "{x}.add_({x}.sum() % 3)", "{x}.mT.copy_({x}.clone())",
)  # fmt: skip
# These round, so nothing may be decided from them.
ENDINGS = (
    "{x}.double().softmax({d})", "{x}.double().var({d}, correction=0)", "{x}.double().mean()",
)  # fmt: skip
EXACT = VIEWS * 2 + MOVES + ARITHMETIC * 2 + REDUCTIONS * 2 + INDEXING + CALLS + WRITES
EXACT += DEGENERATE + RARER

# What models are made of, over real numbers.

_HEADS = "{}.unflatten(-1, ({{k}}, -1)).transpose(1, 2)"
_Q = _V = _HEADS.format("F.linear({x}, ${c}, {c}$, ${c}$)")
_K = _HEADS.format("F.linear({x}, ${c}, {c}$)")  # a bias's gradient would be only rounding errors
_CAUSAL = "torch.ones({x}.shape[-2], {x}.shape[-2], dtype=torch.bool, device={x}.device).triu(1)"
GEMMS = (
    "F.linear({x}, ${n}, {c}$)", "F.linear({x}, ${n}, {c}$, ${n}$)", "{x} @ ${c}, {n}$ + ${n}$",
    "{act}(F.linear({x}, ${n}, {c}$, ${n}$))", "{y} + F.linear({x}, ${c}, {c}$, ${c}$)",
    "{act}(F.linear({x}, ${c}, {c}$) + {z})", "{x} @ {y}.mT / {c}", "{x} @ ${c}$",
    "{act}(F.linear({x}, ${n}, {c}$)) * F.linear({x}, ${n}, {c}$)", "{x}.mT @ {y} / {x}.shape[-2]",
    "F.linear({x}, ${n}, {c}$, ${n}$) - F.linear({y}, ${n}, {c}$).flip(-1)",
    "torch.addmm({z}, {x}, ${c}, {c}$, beta={j}, alpha=0.5)", "{x} @ $2 * {c}, {n}$[::2]",
    "torch.baddbmm({z}, {x}, $1, {c}, {c}$.expand({x}.shape[0], -1, -1), beta={j})",
    "F.linear({x}[..., -1:, :], ${n}, {c}$) * {j}", "F.linear({x}, ${c}, {c}$) * {z}",
    "torch.einsum('...c,hdc->...hd', {x}, ${k}, {n}, {c}$)",
    "F.linear({x}, (${n}, {c}$ * 40).to(torch.int8).to({x}.dtype)) * ${n}$ / 40",
)  # fmt: skip
ATTENTION = (
    f"F.scaled_dot_product_attention({_Q}, {_K}, {_V}, is_causal={{j}} > 0).transpose(1, 2)"
    ".flatten(2)",
    f"(({_Q} @ {_K}.mT * 0.3).softmax(-1) @ {_V}).transpose(1, 2).flatten(2)",
    f"(({{x}} @ {{y}}.mT / {{c}}).masked_fill({_CAUSAL}, -torch.inf).softmax(-1) @ {{y}})",
    "({x} @ {y}.mT / {c} + {y}[..., None, :, 0]).float().softmax(-1).to({x}.dtype) @ {x}",
    "({x} * 0.1 @ {y}.mT).softmax({j} % 2 - 2) @ {y}[..., :{k}]",
    "F.scaled_dot_product_attention({x}[..., -1:, :], {y}, {x}, {y}[..., None, :, 0] > {j})",
    "F.scaled_dot_product_attention({x}[:, :, :1], {y}[:, :1], {x}[:, :1], enable_gqa=True)",
    "F.scaled_dot_product_attention({x}, {y}, {y}, {x}[..., None, :, 0])",
    "{x} * {z}.cos() + torch.cat([-{x}[..., {c} // 2:], {x}[..., :{c} // 2]], -1) * {z}.sin()",
    "torch.view_as_real(torch.view_as_complex({x}.float().unflatten(-1, (-1, 2)).contiguous())"
    " * torch.polar({y}.float().abs(), {z}.float())[..., ::2]).flatten(-2).to({x}.dtype)",
)  # fmt: skip
IMAGES = (
    "F.conv2d({x}, ${n}, {C}, {k}, {k}$, ${n}$, padding=1)", "F.conv2d({x}, ${n}, {C}, 1, 1$)",
    "F.conv2d({x}, ${n}, {C}, 1, 1$, ${n}$, stride={k})", "F.conv1d({x}, ${n}, {C}, {k}$, ${n}$)",
    "(F.conv2d({x}, ${C}, {C}, 3, 3$, ${C}$, padding=1) + {y}).relu()",
    "F.conv2d({x}, ${C}, 1, 3, 3$, None, 1, {k}, {k}, {C})", "F.avg_pool2d({x}, {k}, 2, {k} // 2)",
    "{act}(F.batch_norm(F.conv2d({x}, ${n}, {C}, 3, 3$, None, 2, 1), ${n}$.detach(),"
    " ${n}$.detach().abs() + 0.5, ${n}$, ${n}$))",
    "{act}(F.conv1d({x}.mT, ${c}, 1, {k}$, ${c}$, 1, {k} - 1, 1, {c})[..., :{x}.shape[1]]).mT",
    "F.conv_transpose2d({x}, ${C}, {n}, 2, 2$, ${n}$, 2)", "F.max_pool2d({x}, 3, 2, 1)",
    "F.adaptive_avg_pool2d({x}, {k})", "F.interpolate({x}, scale_factor=2.0)", "F.unfold({x}, 2)",
    "F.interpolate({x}, scale_factor=1.5, mode='bilinear')", "{x}.flatten(2).transpose(1, 2)",
    "{x} * {x}.mean((-2, -1), True).sigmoid()", "{x}.permute(0, 2, 3, 1)",
    "{x}.permute(0, 3, 1, 2)", "F.interpolate({x}, ({n}, 5 * {k}), mode='bicubic')",
    "F.interpolate({x}, scale_factor=0.7 * {k}, mode='bilinear', align_corners=True)",
    "F.grid_sample({x}, {y}.detach()[..., :2], padding_mode=['zeros', 'reflection'][{k} % 2])",
)  # fmt: skip
NORMS = (
    "F.layer_norm({x}, [{c}], ${c}$, ${c}$)", "F.layer_norm({x} + {y}, {x}.shape[-2:])",
    "F.rms_norm({x}, [{c}], ${c}$, 1e-6)", "F.group_norm({x}, {k}, ${C}$, ${C}$)",
    "({x}.float() * ({x}.float().pow(2).mean(-1, True) + 1e-6).rsqrt()).to({x}.dtype) * ${c}$",
    "F.batch_norm({x}, None, None, ${C}$, ${C}$, True)", "F.instance_norm({x})",
    "F.batch_norm({x}, ${C}$.detach(), ${C}$.detach().abs_(), ${C}$, ${C}$, True)",
    "F.normalize({x}, 2, {d}, 1e-3)", "{x}.softmax({d})", "{x}.log_softmax({d})", "{x}.mean({d})",
    "({x} - {x}.mean({d}, True)) / ({x}.var({d}, keepdim=True) + 0.1).sqrt()",
    "{x}.logsumexp({d}, True)", "{x}.std(({d}, {e}), keepdim=True)", "{x}.cumsum({d}) / 8",
    "({x} * ({z} > 0)).sum({d}) / (({y} > 0).sum({d}) + 1)",
    "{x} / ({x}.abs().amax({d}, True) + 1)", "{x}.softmax({d}) * {y}.softmax({e})",
    "{x}.unflatten(-1, (-1, 4)).softmax(-1).flatten(-2)", "({x} - {x}.mean()) / ({x}.std() + 1)",
)  # fmt: skip
POINTWISE = (
    "{act}({x})", "{act}({x} + {z})", "{x} * {z}", "{x} + {y}", "{x} * (1 + ${c}$) + {z}",
    "F.glu({x}, {d})", "torch.lerp({x}, {y}, 0.3)", "({x} / 5).tanh() * 5", "{x} / ({z} * {z} + 1)",
    "{x} * {x}.shape[{d}] ** -0.5", "torch.where({z} > 0, {x}, {y} * 0.5)", "(-{x}.abs()).exp()",
    "{x}[{at}{p}]", "{x} + F.embedding(picks % 5, $5, {c}$)[{j}]", "{x}.mul_(0.5).add_({z} + 0)",
    "{x}.clone().index_copy_({d}, {q}, {y}[{at}{q} * 0].to({x}.dtype))",
    "checkpoint(lambda t, u: {act}(t * u).softmax(-1), {x}, {z}, use_reentrant=False)",
)  # fmt: skip
LOSSES = (
    "F.cross_entropy({x}.flatten(0, -2), torch.arange({x}[..., 0].numel(), device={x}.device)"
    " % {c}, ignore_index={k}, label_smoothing={j} % 2 / 10)",
    "F.mse_loss({x}, {y})", "F.binary_cross_entropy_with_logits({x}, {y}.sigmoid())",
    "F.cosine_similarity({x}, {y}, {d}, 1e-3)",  # the default is zero in float16
    "{x} + {z}", "{x}.mean({d})",
)  # fmt: skip
LAYERS = GEMMS * 3 + ATTENTION * 2 + IMAGES * 3 + NORMS * 2 + POINTWISE * 2 + VIEWS + MOVES
ACTIVATIONS = (
    "F.relu", "F.relu", "F.gelu", "(lambda t: F.gelu(t, approximate='tanh'))", "F.silu",
    "torch.tanh", "torch.sigmoid", "F.softplus", "F.leaky_relu", "F.elu", "F.mish", "F.relu6",
)  # fmt: skip
