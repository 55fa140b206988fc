"""Continuous batching: fills each step with decode rows and prefill chunks, under one token budget."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from engine.runtime.cache import PagePool, pages_for
from engine.runtime.jobs import Job

# Bounds the logits of one step, which are [jobs, vocabulary].
MAX_RUNNING = 256


@dataclass(frozen=True)
class Chunk:
    job: Job
    start: int
    end: int


class Scheduler:
    """First come, first served. The pool must be able to hold any one job whole."""

    def __init__(self, jobs: Iterable[Job], pool: PagePool, token_budget: int) -> None:
        self._waiting = deque(jobs)
        self._running: list[Job] = []
        self._pool = pool
        self._token_budget = token_budget

    def schedule(self) -> list[Chunk]:
        """The next step, which is empty when all is done."""
        self._grow_running()
        chunks: list[Chunk] = []
        budget = self._token_budget
        # A job starts only when those before it have all their prompt scheduled, so decoding comes first.
        while budget and (len(chunks) < len(self._running) or self._admit()):
            job = self._running[len(chunks)]
            end = min(job.known, job.cached + budget)
            chunks.append(Chunk(job, job.cached, end))
            budget -= end - job.cached
        return chunks

    def complete(self, chunks: list[Chunk]) -> list[Job]:
        """Records that the step ran, and returns the jobs that it finished."""
        for chunk in chunks:
            chunk.job.cached = chunk.end
        finished = [chunk.job for chunk in chunks if chunk.job.result is not None]
        for job in finished:
            self._remove(job)
        return finished

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) == MAX_RUNNING:
            return False
        needed = pages_for(self._waiting[0].known)
        # A spare page for each running job keeps a newcomer from being evicted at once.
        if needed + len(self._running) > self._pool.free:
            return False
        job = self._waiting.popleft()
        job.pages = self._pool.take(needed)
        self._running.append(job)
        return True

    def _grow_running(self) -> None:
        """When pages run out, the newest job gives up its own, and is computed again later."""
        for job in list(self._running):
            while job.pages and len(job.pages) < pages_for(job.known):
                if self._pool.free:
                    job.pages += self._pool.take(1)
                else:
                    self._waiting.appendleft(self._running[-1])
                    self._remove(self._running[-1])

    def _remove(self, job: Job) -> None:
        self._running.remove(job)
        self._pool.release(job.pages)
        job.reset()
