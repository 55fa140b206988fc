"""Runs a whole set of jobs on a decoder, using what is known of them in advance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from engine.errors import InputError
from engine.model.config import ModelConfig
from engine.model.decoder import Decoder
from engine.requests import Generate, Score, Usage
from engine.runtime.cache import PagePool
from engine.runtime.graphs import Recorder
from engine.runtime.jobs import Generation, Job, Scoring
from engine.runtime.layout import Layout, Planner
from engine.runtime.loop import Progress, run_by_layer, run_steps, survivable
from engine.runtime.memory import MemoryPlanner
from engine.runtime.passes import Pass, all_layers, one_layer
from engine.runtime.scheduler import Chunk, Scheduler
from engine.runtime.sharing import Savings, by_prefix, follow, leaders
from engine.runtime.step import TableBuilder
from engine.runtime.work import WorkMeter, cost
from engine_kernels.contract import BackendUnavailable
from engine_kernels.reference import Backend

DEFAULT_CHUNK_SIZE = {"cpu": 512, "cuda": 8192}
_LONGEST_PROBE = 8192


@dataclass
class Runner:
    config: ModelConfig
    backend: Backend
    read_weights: Callable[[], Decoder]  # called when the first job is about to run
    chunk_size: int
    memory_limit: int | None = None
    new_recorder: Callable[[], Recorder] | None = None
    savings: Savings = field(default_factory=Savings)
    loaded: Decoder | None = field(default=None, init=False)

    def decoder(self) -> Decoder:
        self.loaded = self.loaded or self.read_weights()
        return self.loaded

    @property
    def memory(self) -> MemoryPlanner:
        return MemoryPlanner(self.config, self.backend, self.chunk_size, self.memory_limit)

    def planner(self) -> Planner:
        return Planner(self.config, self.chunk_size)

    def room(self) -> float:
        """The memory that is free once the weights are loaded."""
        return self.memory.room(0 if self.loaded else self.memory.weight_bytes)

    def attention_kernels(self, scaling: str, layout: Layout) -> set[str]:
        """What would prefill the request. Raises InputError if the backend cannot."""
        job = Job(0, (), scaling, replace(layout, recycled=None))
        length = layout.ctx.total_len
        job.held, size = [0], min(self.chunk_size, length, _LONGEST_PROBE)
        chunks = [Chunk(job, 0, size), Chunk(job, length - size, length)]
        builders = [TableBuilder(chunks, [plan, plan], self.config) for plan in layout.distinct_plans]
        own = {"the method's own attention" for plan in layout.distinct_plans if plan.attend}
        try:
            return own.union(
                *(self.backend.route(rows) for each in builders for rows in each.attention_rows())
            )
        except BackendUnavailable as error:
            raise InputError(f"{scaling}: {error}. The auto and triton backends run every plan") from error

    def jobs(
        self,
        requests: Sequence[Generate | Score],
        planner: Planner | None = None,
        decode: Callable[[Sequence[int]], str] = str,
    ) -> list[Job]:
        planner = planner or self.planner()
        return [
            Scoring(index, request, planner)
            if isinstance(request, Score)
            else Generation(index, request, planner, decode, self.savings.speculation)
            for index, request in enumerate(requests)
        ]

    def run(
        self, jobs: Sequence[Job], progress: Callable[[float], object] | None = None, keep_going: bool = False
    ) -> Iterator[tuple[Job, Usage]]:
        """Yields each job as it finishes. Its result may be an exception."""
        jobs = leaders(jobs) if self.savings.shared_results else jobs
        for job in {job.scaling: job for job in sorted(jobs, key=lambda job: job.total_len)}.values():
            self.attention_kernels(job.scaling, job.layout)
        # Before the weights are read, so that a length that cannot fit is refused at once.
        if jobs and not self.loaded:
            self._by_layer(jobs)
            self.decoder()
        by_layer, meter = self._by_layer(jobs), WorkMeter(self.config, jobs)
        for step in self.steps(jobs, by_layer, keep_going):
            share = meter.advance(step)
            if progress and step.chunks:
                progress(share)
            for job in step.finished:
                yield job, self._usage(job, job in by_layer)
                for follower in job.followers:
                    follow(job, follower)
                    own, whole = (cost(self.config, each, each.total_len) for each in (follower, job))
                    follower.seconds = job.seconds * own / whole
                    yield follower, self._usage(follower, job in by_layer)
                for each in (job, *job.followers):
                    each.result = None  # or a long run's results would all stay in memory
            meter.resume()

    def steps(self, jobs: Sequence[Job], by_layer: set[Job], keep_going: bool = False) -> Iterator[Progress]:
        batched = [job for job in jobs if job not in by_layer]
        # A cache has as many copies of the keys as any of its jobs needs.
        for copies in dict.fromkeys(job.layout.key_copies for job in batched):
            yield from self._batch([job for job in batched if job.layout.key_copies == copies], keep_going)
        for job in jobs:
            if job in by_layer:
                assert isinstance(job, Scoring)
                try:
                    yield from self._alone(job)
                except Exception as error:
                    job.finish(survivable(error, keep_going, self.backend.device))
                    yield Progress([], [job])

    def start(self, make: Callable[..., Pass], *arguments: object) -> Pass:
        return make(self.decoder(), *arguments)

    def _alone(self, job: Scoring) -> Iterator[Progress]:
        forward = self.start(one_layer, job.layout.peak_pages, job.layout.key_copies, job.known)
        return run_by_layer(self.decoder(), forward, job, self.chunk_size)

    def _batch(self, jobs: list[Job], keep_going: bool) -> Iterator[Progress]:
        reuse = self.savings.prefix_reuse
        # Long outputs start first, so that their tokens ride along with the other prompts' chunks.
        jobs = sorted(jobs, key=lambda job: job.settled - job.total_len)
        pages = self.memory.cache_pages([job.layout for job in jobs])
        recorder = self.new_recorder() if self.new_recorder else None
        forward = self.start(all_layers, pages, jobs[0].layout.key_copies, self.savings.last_layer, recorder)
        scheduler = Scheduler(by_prefix(jobs) if reuse else jobs, PagePool(pages), self.chunk_size, reuse)
        return run_steps(self.decoder(), forward, scheduler, keep_going)

    def _by_layer(self, jobs: Sequence[Job]) -> set[Job]:
        room, memory = self.room(), self.memory
        return {
            job for job in jobs if memory.must_run_by_layer(job.layout, isinstance(job, Generation), room)
        }

    def _usage(self, job: Job, by_layer: bool) -> Usage:
        pages = job.layout.pages_needed(job.settled)
        return Usage(
            job.seconds, self.memory.cache_bytes(pages, job.layout.key_copies, 1 if by_layer else None)
        )
