"""Targets that give kernels a chosen or a random schedule."""

import random
from dataclasses import replace

from spotweld.driver.backend import Backend, backend
from spotweld.targets.cuda.schedulers.registry import SCHEDULERS


class Forcing:
    """A target that gives one schedule to each kernel that can take it."""

    def __init__(self, platform, method, **parameters):
        self.choice = {"method": method, "vector": 4, "unroll": 2, "threads_x": 64, **parameters}
        self.inner = backend if platform.backend == "spotweld" else platform.backend
        self.platform = replace(platform, backend=Backend(self.choose))
        self.taken = 0

    def choose(self, device, options):
        self.target = self.inner.choose_target(device, options)
        return self

    def pick(self, space):
        return space.fit(self.choice)

    def specialize(self, kernels, sizes, residues):
        space = len(kernels) == 1 and self.target.search_space(kernels[0], sizes, residues[0])
        if choice := space and self.pick(space):
            self.taken += 1
            return space.variant(choice)
        return self.target.specialize(kernels, sizes, residues)


class Gambling(Forcing):
    """Gives each kernel any schedule that a tuner might reach."""

    def __init__(self, platform, seed):
        super().__init__(platform, "tile")
        self.random = random.Random(seed)

    def pick(self, space):
        ranges = {
            "method": [scheduler.NAME for scheduler in SCHEDULERS],
            "vector": (1, 2, 4, 8),
            "unroll": (1, 2, 3, 4),
            "threads_x": (1, 4, 32, 64, 96, 128),
            "threads_y": (1, 1, 2, 32),
            "column_parts": (1, 1, 2, 3),
            "row_parts": (1, 1, 3, 4),
            "peel": (False, True),
            "abreast": (False, False, True),
            "clustered": (False, True),
            "prefetch": (False, False, True),
        }
        draws = ({k: self.random.choice(v) for k, v in ranges.items()} for _ in range(2000))
        return next(filter(None, (space.fit(self.choice | draw) for draw in draws)), None)
