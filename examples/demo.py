"""Compiles a Llama-style transformer block, and compares it with eager PyTorch."""

import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import spotweld


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q_norm, self.k_norm = nn.RMSNorm(width // heads), nn.RMSNorm(width // heads)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 6 * width, False), nn.Linear(3 * width, width, False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotated(t: torch.Tensor) -> torch.Tensor:
            low, high = t.chunk(2, dim=-1)
            return t * cos + torch.cat((-high, low), dim=-1) * sin

        mixed = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = mixed.transpose(1, 3).unbind(2)
        q, k = rotated(self.q_norm(q)), rotated(self.k_norm(k))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class CountOperators(TorchDispatchMode):
    """Counts the operators that move data. In eager, each is at least one kernel."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or op is torch.ops.aten._unsafe_view.default)
        return op(*args, **(kwargs or {}))


def seconds(fn, args: tuple) -> float:
    synchronize = torch.get_device_module(args[0].device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(5):
        fn(*args)
    synchronize()
    return (time.perf_counter() - began) / 5


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    batch, length, width, heads = (16, 2048, 1024, 8) if on_gpu else (8, 256, 256, 4)
    torch.manual_seed(0)
    block = Block(width, heads).to(device, dtype)
    angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, width // heads // 2))
    inputs = torch.randn(batch, length, width), angles.cos().tile(2), angles.sin().tile(2)
    args = tuple(tensor.to(device, dtype) for tensor in inputs)
    print(
        f"A transformer block on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, {dtype}\n"
    )

    with CountOperators() as operators:
        expected = block(*args)
    report = spotweld.explain(block, *args)
    print(f"{report}\n")
    after = len(report.kernels) + len(report.library_calls) + len(report.fallbacks)
    print(f"kernels: {operators.count} in eager, {after} compiled")

    compiled = torch.compile(block, backend="spotweld")
    error = (compiled(*args) - expected).float().norm() / expected.float().norm()
    print(f"relative difference from eager: {error:.1e}")
    rounds = [(seconds(block, args), seconds(compiled, args)) for _ in range(7)]
    eager, ours = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"time: {eager * 1e3:.2f} ms in eager, {ours * 1e3:.2f} ms compiled ({eager / ours:.2f}x)"
    )


if __name__ == "__main__":
    main()
