"""Keeps a number of workers alive and busy, and gives a dead one's requests to the others."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from engine import Completion, Generate, InputError, LogProbs, Score
from engine.errors import ProcessLost
from engine.methods.plugins import Plugins
from engine.workers.ray_cluster import worker_resources
from engine.workers.shares import WorkQueue, compression_keys
from engine.workers.worker import Worker

log = logging.getLogger(__name__)

_FAILED_STARTS = 3  # in a row, for each worker
_SECONDS_OF_SILENCE = 300


@dataclass(eq=False)
class _Slot:
    actor: Any
    awaited: Any = None  # the reference to its loading, or the stream of its results; None while idle
    assigned: list[int] = field(default_factory=list)
    unfinished: set[int] = field(default_factory=set)
    loaded: bool = False


class WorkerPool:
    def __init__(self, settings: Mapping[str, Any], workers: int) -> None:
        self._resources = worker_resources(workers, settings.get("device", "auto"), settings.get("tp", 1))
        self._slots = [self._new_slot() for _ in range(workers)]
        self._failed_starts = 0
        self._plugins = Plugins.of_this_process()
        self._settings = dict(settings) | {"device": "cuda" if "num_gpus" in self._resources else "cpu"}
        self._first_opened = self._slots[0].actor.open.remote(self._settings, self._plugins, False)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Of the first worker. Until they are asked for, the driver works while the workers start."""
        return dict(_get(self._first_opened))

    def close(self) -> None:
        for slot in self._slots:
            ray.kill(slot.actor)

    def check(self, length: int, scaling: str, generates: bool) -> str:
        """`Engine.check`, on a worker."""
        _ = self.facts  # raises if the model could not be opened
        slot = next((slot for slot in self._slots if slot.loaded), self._slots[0])
        kernels, warnings = _get(slot.actor.check.remote(length, scaling, generates))
        for warning in warnings:
            log.warning("%s", warning)
        return str(kernels)

    def load(self) -> None:
        """Returns once any worker has the weights."""
        for slot in self._slots:
            if not (slot.loaded or slot.awaited):
                self._start_loading(slot)
        while not any(slot.loaded for slot in self._slots):
            self._welcome(self._next_to_speak())

    def run(
        self, requests: Sequence[Generate | Score], progress: Callable[[float], object] | None
    ) -> Iterator[tuple[int, Completion | LogProbs | Exception]]:
        self.load()
        queue = WorkQueue(
            [request.tokens for request in requests], len(self._slots), compression_keys(requests)
        )
        while queue.remain or any(slot.assigned for slot in self._slots):
            for slot in self._slots:
                if not slot.awaited and queue.remain:
                    slot.assigned = queue.take()
                    slot.unfinished = set(slot.assigned)
                    slot.awaited = slot.actor.run.remote([requests[index] for index in slot.assigned])
            if not (slot := self._next_to_speak()).loaded:
                self._welcome(slot)
                continue
            try:
                place, result = _get(next(slot.awaited))
            except StopIteration:
                slot.awaited, slot.assigned = None, []
            except ProcessLost as lost:
                log.warning("Some samples are handed out again, since %s.", lost)
                self._replace(slot)
                if (failed := queue.requeue(sorted(slot.unfinished))) is not None:
                    yield failed, ProcessLost(f"it keeps killing workers; the last time, {lost}")
            else:
                slot.unfinished.remove(index := slot.assigned[place])
                yield index, result
                if progress:
                    progress(queue.share_done(index))

    def _new_slot(self) -> _Slot:
        return _Slot(ray.remote(**self._resources)(Worker).remote())

    def _replace(self, dead: _Slot) -> None:
        """If its node is gone, the new one may never start. So work goes only to a worker that has loaded."""
        ray.kill(dead.actor)
        self._slots[self._slots.index(dead)] = new = self._new_slot()
        self._start_loading(new)

    def _start_loading(self, slot: _Slot) -> None:
        # `auto` could give another dtype on another node.
        slot.awaited = slot.actor.open.remote(
            self._settings | {"dtype": self.facts["dtype"]}, self._plugins, True
        )

    def _next_to_speak(self) -> _Slot:
        awaited = [slot.awaited for slot in self._slots if slot.awaited]
        while not (ready := ray.wait(awaited, timeout=_SECONDS_OF_SILENCE)[0]):
            if not any(slot.loaded for slot in self._slots):
                log.warning("No worker is ready yet: they are loading, or Ray has no free node for them.")
        return next(slot for slot in self._slots if slot.awaited is ready[0])

    def _welcome(self, slot: _Slot) -> None:
        try:
            facts = _get(slot.awaited)
        except ProcessLost as lost:
            self._failed_starts += 1
            if self._failed_starts >= _FAILED_STARTS * len(self._slots):
                raise ProcessLost(
                    f"workers keep dying as they load the model; the last time, {lost}"
                ) from lost
            self._replace(slot)
            return
        if facts["fingerprint"] != self.facts["fingerprint"]:
            raise InputError(f"{self._settings['model']} is not the same checkpoint on every node")
        if facts["backend"] != self.facts["backend"]:
            log.warning("Some workers run on another backend than the one recorded: %s.", facts["backend"])
        slot.awaited, slot.loaded, self._failed_starts = None, True, 0


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise InputError(f"on a worker: {error.cause}") from None
        raise ProcessLost(f"a worker failed ({type(error.cause).__name__}: {error.cause})") from None
    except RayError as error:
        raise ProcessLost(f"a worker died ({type(error).__name__})") from None
