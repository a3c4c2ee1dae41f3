"""Keeps what follows from weights alone, and computes it again when they change.

Dynamo runs one graph for every module of a class, so the results cannot be constants of the graph.
They are extra inputs, kept for as long as the weights that they came from.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spotweld.ir.plan import Run
from spotweld.runtime import weight_writes
from spotweld.runtime.weight_writes import WeightWatch
from spotweld.torch_shim import graphs

_FREED = (
    'this weight\'s memory was freed by spotweld, because rewrite.freeze is "discard"; build the'
    " model again to run the model in any other way"
)


@dataclass
class _Prepared:
    watch: WeightWatch
    results: Sequence[torch.Tensor] | None = None


@dataclass(frozen=True)
class Preparation:
    """`fold` maps the inputs at `positions` to the extra inputs of the graph."""

    fold: Callable[[list[Any]], Sequence[torch.Tensor]]
    positions: list[int]
    unread: list[int]  # the positions of weights that may be freed afterwards

    def around(self, run: Run) -> Run:
        known: dict[tuple[int, ...], _Prepared] = {}
        pick = operator.itemgetter(*self.positions, self.positions[0])

        def frozen(args: list[Any]) -> Any:
            key = tuple(map(id, weights := pick(args)))
            if key not in known:
                known[key] = _Prepared(WeightWatch(args, self.positions))
                for weight in weights:
                    weakref.finalize(weight, known.pop, key, None).atexit = False
            prepared = known[key]
            if not prepared.watch.is_untouched(args) or (results := prepared.results) is None:
                results = self._refreshed(prepared, args)
            args += results
            return run(args)

        return frozen

    def _refreshed(self, prepared: _Prepared, args: list[Any]) -> Sequence[torch.Tensor]:
        with weight_writes.lock:
            # Other threads must wait for the new results, and a failure must not leave old ones.
            results, prepared.results = prepared.results, None
            if prepared.watch.has_changed(args) or results is None:
                results = self._prepare([args[at] for at in self.positions])
                if freed := self._free(args):
                    prepared.watch.after_freeing(args, freed)
            prepared.results = results
            return results

    def _prepare(self, weights: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.inference_mode(False), torch.no_grad(), weight_writes.only_reading(weights):
            return list(map(_as_weight, self.fold(list(weights))))

    def _free(self, args: list[Any]) -> list[int]:
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.layout is torch.strided]
        freed = []
        for at in self.unread:
            storage = args[at].untyped_storage()
            is_alone = sum(x.untyped_storage() is storage for x in tensors) == 1
            if is_alone and storage.nbytes() == args[at].nbytes and storage.resizable():
                graphs.free_storage(storage, _FREED)
                freed.append(at)
        return freed


def _as_weight(x: torch.Tensor) -> torch.Tensor:
    """A parameter, so that CUDA graphs read it where it is."""
    return torch.nn.Parameter(x, requires_grad=False) if x.layout is torch.strided else x
