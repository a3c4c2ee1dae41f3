"""Finds a kernel's quickest schedule: a few starting points, then coordinate descent."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from spotweld.autotune import records, timing
from spotweld.autotune.choosing import Candidates, Key, always_reads, choose, recorded
from spotweld.autotune.trials import Function, Trials
from spotweld.ir.kernel import Kernel
from spotweld.options import Options
from spotweld.targets.interface import Choice, SearchSpace, Sizes, TunableVariant

log = logging.getLogger("spotweld.tuning")

_ROUNDS = 6
_JOINT_MOVES = 48
_LEAST_GAIN = 0.01  # anything smaller may be noise
# On a GPU, a schedule also changes what its neighbours find in L2, and how they overlap with it.
# Timing it alone cannot show that, so a gain must be larger than either of these to be sure.
_UNSEEN_SECONDS, _UNSEEN_SHARE = 5e-6, 0.12
_SECONDS_PER_TIMING = 5e-4


def wants_tuning(options: Options) -> bool:
    return _is_asked_for(options) or always_reads(options)


def _is_asked_for(options: Options) -> bool:
    tune = options.tune
    return tune.kernels or tune.descent or options.cache.tuning in ("require", "retime")


def title_of(kernel: Kernel) -> str:
    return ", ".join(dict.fromkeys(origin.op for origin in kernel.origins)) or "a copy"


def _key(space: SearchSpace, kernel: Kernel, sizes: Sizes, residues: Sequence[int]) -> Key:
    name = records.record_name(kernel, sizes, residues, space.machine)
    return Key(name, space.machine, title_of(kernel))


def recorded_choice(
    space: SearchSpace, kernel: Kernel, sizes: Sizes, residues: Sequence[int], options: Options
) -> Choice | None:
    """For export, which times nothing: the fitted record, if the JIT would read it.

    A miss is never an error, since a package also serves sizes that no tuning has met.
    """
    if not wants_tuning(options):
        return None
    return recorded(_key(space, kernel, sizes, residues), space.default, space.fit, options)


def tuned_choice(
    space: SearchSpace, kernel: Kernel, sizes: Sizes, words: Sequence[float], device: str,
    options: Options,
) -> Choice:  # fmt: skip
    """`words` are the pointers and arguments of a real call."""
    key = _key(space, kernel, sizes, [int(word) % 16 for word in words[: len(kernel.buffers)]])

    def search() -> Choice:
        return _Search(space, Trials(kernel, sizes, words, device), options, key.title).run()

    asked = search if _is_asked_for(options) else None
    return choose(key, Candidates(space.default, torch.device(device), asked, space.fit), options)


def _frozen(choice: Choice) -> tuple[object, ...]:
    return tuple(sorted(choice.items()))


class _Search:
    def __init__(self, space: SearchSpace, trials: Trials, options: Options, title: str) -> None:
        self.space, self.trials, self.options, self.title = space, trials, options.tune, title
        default = space.variant(space.default)
        self.spill_limit = default.spilled_bytes() + 4 * self.options.max_spills
        self.best, self.best_function = space.default, default.load()
        self.expected = [result.clone() for result in trials.results(self.best_function)]
        self.seen = {_frozen(self.best)}
        self.default_seconds = self.best_seconds = trials.seconds(self.best_function, 3)
        self.calls = min(max(int(_SECONDS_PER_TIMING / max(self.best_seconds, 1e-9)), 2), 20)

    def run(self) -> Choice:
        options = self.options
        if options.kernels or not options.descent:
            self._try([*self.space.others, *self._single_moves(1)])
        for _ in range(_ROUNDS if options.descent else 0):
            if not self._try(self._single_moves(options.radius)) and not (
                options.joint_moves and self._try(self._joint_moves())
            ):
                break
        times = 1e6 * self.default_seconds, 1e6 * self.best_seconds
        log.info(
            "%s: %.1f to %.1f us of %d tried, by %s", self.title, *times, len(self.seen), self.best
        )
        return self.best

    def _single_moves(self, radius: int) -> list[Choice]:
        moves = self.space.moves(self.best, radius).values()
        return [{**self.best, **move} for own in moves for move in own]

    def _joint_moves(self) -> Iterable[Choice]:
        pairs = itertools.combinations(self.space.moves(self.best, self.options.radius).values(), 2)
        return ({**self.best, **a, **b} for first, second in pairs for a in first for b in second)

    def _try(self, choices: Iterable[Choice]) -> bool:
        """Whether one of these is right, and clearly quicker than the best so far."""
        variants: list[tuple[Choice, TunableVariant]] = []
        for choice in filter(None, map(self.space.fit, choices)):
            if _frozen(choice) not in self.seen and len(variants) < _JOINT_MOVES:
                self.seen.add(_frozen(choice))
                variants.append((choice, self.space.variant(choice)))  # they build in parallel
        loaded = [(c, own.load()) for c, own in variants if own.spilled_bytes() <= self.spill_limit]
        timed = [(self.trials.seconds(f, self.calls), choice, f) for choice, f in loaded]
        for seconds, choice, function in sorted(timed, key=lambda entry: entry[0])[:3]:
            if seconds < self.best_seconds and self._beats_best(function):
                self.best, self.best_function = choice, function
                return True
        return False

    def _beats_best(self, function: Function) -> bool:
        """Timed again, in turns, since the quickest of many is often just the luckiest."""
        rivals = self.best_function, function
        clock = partial(self.trials.seconds, calls=self.calls)
        self.best_seconds, seconds = timing.alternating(clock, rivals)
        if seconds > (1 - _LEAST_GAIN) * self.best_seconds:
            return False
        if self.trials.device.type == "cuda":
            unseen = min(_UNSEEN_SECONDS, _UNSEEN_SHARE * self.best_seconds)
            if seconds > self.best_seconds - unseen:
                return False
            # Run again and again, a kernel finds its data in L2. In a program it often does not.
            before, after = map(self.trials.cold_seconds, rivals)
            if after > (1 - _LEAST_GAIN) * before:
                return False
        if not self.trials.agrees(function, self.expected):
            log.warning("%s: dropped a schedule whose result differs", self.title)
            return False
        self.best_seconds = seconds
        return True
