"""Schedules jobs whose contexts are compressed. They run in waves of as many as fit.

A wave first prefills and compresses each of its contexts, once for all the jobs that have it. Its jobs then
go on from their boundaries under the ordinary scheduler.
"""

import hashlib
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

from engine.cache.manager import CacheManager
from engine.methods.positions.compare import last_values, layers_equal
from engine.runtime.batch import GREEDY, Batch, Chunk, ContextStep, StepOutput
from engine.runtime.compression.replay_prompts import Replay
from engine.runtime.jobs import Job
from engine.runtime.memory import MemoryPlanner
from engine.runtime.scheduler import MAX_RUNNING, Finished, Scheduler
from engine.runtime.vocabulary import Vocabulary

# No result comes until a wave's contexts are prefilled, so they are at most this many chunks long together.
_MOST_CHUNKS = 128


@dataclass
class Wave:
    """Each prefill maps the id of a compressed context to the jobs that read it."""

    prefills: list[dict[int, list[Job]]] = field(default_factory=list)

    @property
    def readers(self) -> list[list[Job]]:
        return [jobs for prefill in self.prefills for jobs in prefill.values()]

    @property
    def jobs(self) -> list[Job]:
        return [job for jobs in self.readers for job in jobs]


def waves(jobs: Sequence[Job], memory: MemoryPlanner, shares: bool = True) -> Iterator[Wave]:
    """Each job must fit by itself. A wave is sized when it is asked for, once the one before has ended."""
    waiting = deque(_by_context(jobs) if shares else [(n, n, job) for n, job in enumerate(jobs)])
    while waiting:
        taken: list[tuple[int, int, Job]] = []
        room, kept, beside, tokens = memory.batching_room(), 0, 0, 0
        while waiting and len(taken) < MAX_RUNNING:
            prefill_id, context_id, job = waiting[0]
            if not taken or context_id != taken[-1][1]:
                kept += memory.context_bytes(job.plan)
            if not taken or prefill_id != taken[-1][0]:
                tokens += job.plan.key.boundary
                if taken and tokens > _MOST_CHUNKS * memory.chunk_size:
                    break
            kept += memory.own_bytes(job.plan)
            beside = max(beside, memory.needed_bytes(job.plan, False) - memory.context_bytes(job.plan))
            if taken and kept + beside > room:
                break
            taken.append(waiting.popleft())
        yield Wave(
            [
                {
                    id: [job for *_, job in readers]
                    for id, readers in groupby(of_prefill, lambda each: each[1])
                }
                for _, of_prefill in groupby(taken, lambda each: each[0])
            ]
        )


def _by_context(jobs: Sequence[Job]) -> Iterator[tuple[int, int, Job]]:
    """Each job with the ids of its prefill and of its compressed context, in the order of those."""
    by_tokens: dict[Hashable, list[list[Job]]] = {}
    for job in jobs:
        boundary = job.plan.key.boundary
        key = hashlib.sha256(job.prompt[:boundary]).digest(), last_values(job.plan.layers, boundary)
        prefills = by_tokens.setdefault((key, job.attention_at), [])
        same = next((each for each in prefills if _prefill_alike(each[0], job)), None)
        if same is None:
            prefills.append(same := [])
        same.append(job)
    context_ids = count()
    for prefill_id, prefill in enumerate(each for prefills in by_tokens.values() for each in prefills):
        by_method: dict[object, list[Job]] = {}
        for job in prefill:
            by_method.setdefault(job.plan.compression, []).append(job)
        for readers, context_id in zip(by_method.values(), context_ids, strict=False):
            yield from ((prefill_id, context_id, job) for job in readers)


def _prefill_alike(one: Job, other: Job) -> bool:
    if len({job.plan.compression and job.plan.compression.prefill_method for job in (one, other)}) > 1:
        return False
    reach = max(one.plan.context_reach, other.plan.context_reach)
    return layers_equal(one.plan.layers, other.plan.layers, reach)


class WaveScheduler(Scheduler):
    """Its first steps each take one context through one layer."""

    def __init__(self, wave: Wave, cache: CacheManager, token_budget: int, vocabulary: Vocabulary) -> None:
        super().__init__(wave.jobs, cache, token_budget)
        self._prefills, self._layer = deque(map(dict, wave.prefills)), 0
        self._vocabulary = vocabulary
        for prefill in wave.prefills:
            for context_id, readers in prefill.items():
                for job in readers:
                    job.context_id = context_id

    def schedule(self) -> Batch | None:
        if not self._prefills:
            return super().schedule()
        jobs = {id: readers[0] for id, readers in self._prefills[0].items()}
        first = next(iter(jobs.values()))
        tokens = first.prompt[: first.plan.key.boundary]
        chunks = [Chunk(id, job.plan.key, 0, tokens, (), 0, GREEDY) for id, job in jobs.items()]
        rules = (job.plan.compression and job.plan.compression.eviction for job in jobs.values())
        sizes = set() if self._layer else {rule.replay_piece for rule in rules if rule and rule.replay_piece}
        replays = {size: Replay.of(tokens, size, self._vocabulary) for size in sorted(sizes)}
        return ContextStep(chunks, (), self._layer, self._token_budget, replays, first.attention_at)

    def valid_chunks(self, batch: Batch) -> dict[Job, Chunk]:
        if not self._prefills:
            return super().valid_chunks(batch)
        return {job: chunk for chunk in batch.chunks for job in self._prefills[0][chunk.id]}

    def commit(self, chunks: Mapping[Job, Chunk], output: StepOutput) -> Finished:
        if not self._prefills:
            for job, chunk in chunks.items():
                job.selection_seconds += output.selection_seconds.get(chunk.id, 0)
            return super().commit(chunks, output)
        prefill, failed = self._prefills[0], Finished()
        for job, chunk in chunks.items():
            job.keep_attention(output.attention.get(chunk.id, ()))
        for id, compressed in output.compressed.items():
            readers = prefill.pop(id)
            for job in readers:
                job.compressed = compressed._replace(seconds=compressed.seconds / len(readers))
                job.selection_seconds = compressed.selection_seconds / len(readers)
        for id, error in output.errors.items():
            failed |= dict.fromkeys(prefill.pop(id), error)
        self._waiting = deque(job for job in self._waiting if job not in failed)
        self._layer += 1
        if not prefill:
            self._prefills.popleft()
            self._layer = 0
        return failed

    def abort(self, batch: Batch, error: Exception) -> Finished:
        if not self._prefills:
            return super().abort(batch, error)
        return self.commit({}, StepOutput(errors=dict.fromkeys(batch.columns.ids, error)))
