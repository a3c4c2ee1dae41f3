"""Decides whether a choice comes from a record, from autotuning, or is the default."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from spotweld import progress
from spotweld.autotune import records
from spotweld.errors import TuningError
from spotweld.options import Options
from spotweld.targets.interface import Choice


@dataclass(frozen=True)
class Key:
    name: str  # of the record's file
    machine: str  # the hardware, as the record names it
    title: str  # for messages


@dataclass(frozen=True)
class Candidates:
    default: Choice  # it also gives the names and types of the parameters
    device: torch.device
    search: Callable[[], Choice] | None  # times them and returns the best; None if not asked for
    fit: Callable[[Choice], Choice | None] = lambda choice: choice  # None rejects a stored choice


def always_reads(options: Options) -> bool:
    """Whether records apply even where no tuning is asked for."""
    return options.cache.tuning in ("read", "require")


def recorded(
    key: Key, default: Choice, fit: Callable[[Choice], Choice | None], options: Options
) -> Choice | None:
    if not options.cache.enabled or options.cache.tuning in ("off", "retime"):
        return None
    stored = records.read_record(records.path_of(key.name, options.cache), default)
    return fit(stored) if stored and stored != default else stored


def choose(key: Key, candidates: Candidates, options: Options) -> Choice:
    if stored := recorded(key, candidates.default, candidates.fit, options):
        return stored
    if candidates.search is None:
        return candidates.default
    cache, path = options.cache, records.path_of(key.name, options.cache)
    if cache.tuning == "require":
        raise TuningError(f'cache.tuning is "require", but {path} has no record for {key.title}')
    if candidates.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return candidates.default
    with progress.activity(f"tuning {key.title}", options):
        best = candidates.search()
    if cache.enabled and cache.tuning != "off":
        records.write_record(path, key.machine, best)
    return best
