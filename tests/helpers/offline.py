"""Plans a function for a GPU that is not there."""

import pytest
import torch
from support import narrow_moments

from spotweld.driver.backend import Backend
from spotweld.targets.cuda.arch import Gpu
from spotweld.targets.cuda.target import CudaTarget
from spotweld.torch_shim import dynamo

H100 = Gpu("H100", 90, 132, 227 << 10)


A100 = Gpu("A100", 80, 108, 163 << 10)


class Planned(BaseException):
    pass


def planned(fn, args, gpu=H100, dynamic=False, options=None):
    """The variants that a GPU would get. Nothing is built or run."""
    variants = []

    def stop(args):
        raise Planned

    def observe(graph, executable):
        variants.extend(launcher.likely for launcher in executable.launchers)
        executable.run = stop

    backend = Backend(lambda _, options: CudaTarget.text_only(gpu, options), observe)
    settings = {"dynamic": dynamic, "options": options}
    with pytest.raises(Planned), dynamo.watched(), dynamo.fixed_sizes(), narrow_moments():
        torch.compile(fn, backend=backend, **settings)(*args)
    return variants


def sources(*args, **kwargs):
    return [source for variant in planned(*args, **kwargs) for source in variant.sources]


def schedules(*args, **kwargs):
    return [schedule for variant in planned(*args, **kwargs) for schedule, _ in variant.parts]


def methods(*args, **kwargs):
    """Each kernel's scheduler, and whether blocks share a row or a column."""
    return [
        (scheduler.NAME, any(vars(config).get(n, 1) > 1 for n in ("column_parts", "row_parts")))
        for _, scheduler, config in schedules(*args, **kwargs)
    ]
