"""What the tests of generated GEMMs share."""

import torch

ON = {"fusion.matmul": True}


def steps(plan, kind):
    return [step for step in plan.steps if isinstance(step, kind)]


def weight(platform, *shape, dtype=torch.float32):
    return platform.randn(*shape, dtype=dtype) / shape[-1] ** 0.5
