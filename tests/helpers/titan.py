"""Runs `torchtitan.train`. With `--eager` first, nothing is compiled.

torchtitan needs an accelerator. Where there is none, torch is made to present the CPU as one.
"""

import runpy
import sys
from types import SimpleNamespace

import torch
from torch.nn.attention import flex_attention


def present_the_cpu_as_an_accelerator():
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda *_: "CPU",
        get_device_properties=lambda *_: SimpleNamespace(total_memory=1 << 40),
        memory_stats=lambda *_: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    flex_attention._validate_device = lambda *_: None  # it refuses gradients on the CPU


if __name__ == "__main__":
    if not torch.cuda.is_available():
        present_the_cpu_as_an_accelerator()
    if sys.argv[1] == "--eager":
        del sys.argv[1]
        torch.compiler.set_stance("force_eager")
    runpy.run_module("torchtitan.train", run_name="__main__")
