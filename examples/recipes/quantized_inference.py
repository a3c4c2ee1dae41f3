"""Runs a model that torchao has quantized: `spotweld launch quantized_inference.py`."""

import copy

import torch
from torch import nn
from torchao import quantization

SCHEMES = {
    "int8 weights": quantization.Int8WeightOnlyConfig(),
    "int8 weights and activations": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4 weights": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
    "float8 weights": quantization.Float8WeightOnlyConfig(),
}


@torch.no_grad()
def main() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))
    x, results = torch.randn(32, 64).to(device), {}
    for name, scheme in SCHEMES.items():
        model = copy.deepcopy(plain).to(device)
        quantization.quantize_(model, scheme)
        results[name] = torch.compile(model, fullgraph=True)(x)
    return results


if __name__ == "__main__":
    print({name: result[0, :3] for name, result in main().items()})
