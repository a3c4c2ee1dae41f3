"""Lets several tools follow the steps of one executable."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

from spotweld.driver.compilation import Compilation
from spotweld.ir.plan import Buffer, Invoke, Work, buffer_of
from spotweld.runtime.observing import Moment, Observer
from spotweld.targets.interface import Sizes


class Follower:
    """`at` is a step's place in `Compilation.work`. With none active, calls run as usual."""

    is_active = True

    def begin(self, args: list[Any]) -> None: ...

    def before(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None: ...

    def after(self, at: int, step: Work, values: Mapping[Buffer, Any], sizes: Sizes) -> None: ...

    def failed(self, step: Work, error: Exception) -> None:
        """The step itself has raised."""

    def end(self) -> None: ...


class _Followed(Observer):
    def __init__(self, compilation: Compilation, plain: Callable[..., Any]) -> None:
        executable, self.work = compilation.executable, compilation.work
        self.plain, self.observed = plain, executable.observed(self)
        self.places = {id(step): at for at, step in enumerate(executable.plan.work)}
        self.followers: list[Follower] = []
        self.running: Work | None = None
        self.lock = threading.RLock()  # followers keep the state of one call

    def __call__(self, args: list[Any]) -> Any:
        if not (active := [follower for follower in self.followers if follower.is_active]):
            return self.plain(args)
        with self.lock:
            self.active, self.running = active, None
            for follower in active:
                follower.begin(args)
            try:
                return self.observed(args)
            except Exception as error:
                for follower in active:
                    if self.running:
                        follower.failed(self.running, error)
                raise
            finally:
                for follower in active:
                    follower.end()

    def before(self, moment: Moment) -> None:
        at = self.places[id(moment.step)]
        values = _Rehomed(self.work[at], moment)
        for follower in self.active:
            follower.before(at, self.work[at], values, moment.sizes)
        self.running = self.work[at]

    def after(self, moment: Moment) -> None:
        at, self.running = self.places[id(moment.step)], None
        values = _Rehomed(self.work[at], moment)
        for follower in reversed(self.active):
            follower.after(at, self.work[at], values, moment.sizes)


class _Rehomed(dict[Buffer, Any]):
    """The values of `step`'s buffers, some of which lie in others' memory in the step that runs.

    It looks only when asked, which a follower that takes times never does.
    """

    def __init__(self, step: Work, moment: Moment) -> None:
        self.step, self.moment = step, moment

    def __missing__(self, buffer: Buffer) -> Any:
        values, sizes = self.moment.values, self.moment.sizes
        if buffer in values:
            return values[buffer]
        home = next(
            b for a, b in zip(_uses(self.step), _uses(self.moment.step), strict=True) if a is buffer
        )
        return values[home].as_strided(*buffer.layout_at(sizes))


def _uses(step: Work) -> list[Buffer]:
    if isinstance(step, Invoke):
        return list(map(buffer_of, step.operands))
    return [part.buffers[access.slot] for part in step.parts for access in part.kernel.accesses]


def followed(
    compilation: Compilation, run: Callable[..., Any], follower: Follower
) -> Callable[..., Any]:
    """`run` with one more follower, which is the innermost."""
    if not isinstance(run, _Followed):
        run = _Followed(compilation, run)
    run.followers.append(follower)
    return run
