"""The engine's main loop: requests become jobs, and steps run until every job has a result."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeAlias

import torch

from engine.cache.block_table import BlockTable
from engine.cache.hybrid_manager import HybridCacheManager
from engine.cache.manager import CacheManager
from engine.cache.specs import CacheConfig, LayerGroup
from engine.errors import DoesNotFit, InputError
from engine.methods.positions.values import evaluate
from engine.requests import Request, Result, successes
from engine.runtime.compression.waves import WaveScheduler, waves
from engine.runtime.executor import Executor, Runner
from engine.runtime.intake import Intake
from engine.runtime.jobs import Generation, Job
from engine.runtime.loop import Step, StepLoop
from engine.runtime.memory import MemoryPlanner, gibibytes
from engine.runtime.metadata import MetadataBuilder, Span
from engine.runtime.planner import Planner, RequestPlan
from engine.runtime.scheduler import Finished, LayerwiseScheduler, Scheduler
from engine.runtime.sharing import Savings, by_prefix, deduplicate, part_for, shared_prefixes
from engine.runtime.usage import UsageCounter
from engine.runtime.vocabulary import Vocabulary
from engine.runtime.work import WorkMeter
from engine_kernels.contract import BackendUnavailable

log = logging.getLogger(__name__)

DEFAULT_CHUNK_SIZE = {"cpu": 1024, "cuda": 8192}
_LONGEST_PROBE = 8192

_NewScheduler: TypeAlias = Callable[[CacheManager], Scheduler]


@dataclass
class EngineCore:
    executor: Executor
    chunk_size: int
    memory_limit: int | None = None
    savings: Savings = field(default_factory=Savings)
    vocabulary: Vocabulary = field(default_factory=Vocabulary)

    def run(
        self,
        requests: Iterable[Request],
        *,
        progress: Callable[[float], object] | None = None,
        on_error: Callable[[int, Exception], object] | None = None,
    ) -> Iterator[tuple[int, Result]]:
        """As `Engine.run`."""
        planner, meter = self.new_planner(), WorkMeter(self.executor.config, self.executor.tp)
        intake = Intake(requests, planner, self.vocabulary, self.savings.speculation)
        jobs = intake.jobs
        while jobs:
            duplicates = deduplicate(jobs) if self.savings.deduplication else {job: [] for job in jobs}
            meter.expect(duplicates)
            jobs = []
            for step in self.steps(list(duplicates), planner, keeps_going=on_error is not None):
                layers = 1 / len(planner.config.layers) if step.layerwise else 1
                share_done = meter.record(step.chunks, step.finished, step.seconds, layers)
                if progress:
                    progress(share_done)
                results: Finished = {}
                for job, result in step.finished.items():
                    if isinstance(result, Exception):
                        results[job] = result
                        # Its duplicates run by themselves, since a shorter one may end before the failure.
                        jobs += duplicates[job]
                    else:
                        results |= self._with_usage(job, duplicates[job], result, meter, step.layerwise)
                yield from successes(intake.answers(results), on_error)

    def steps(self, jobs: Sequence[Job], planner: Planner, keeps_going: bool = False) -> Iterator[Step]:
        """Runs the jobs. If `keeps_going`, an exception in a step becomes the result of the job to blame."""
        batches, layerwise = self._divide(jobs)
        start = partial(self.executor.start, planner, prunes_last_layer=self.savings.last_layer)
        for batched in batches:
            for caches, new_scheduler in self._rounds(batched):
                yield from self._started(caches, new_scheduler, start, keeps_going).steps()
        for job in layerwise:
            cache = self.memory.cache_for(job.plan, layerwise=True)
            manager = self._manager(cache)
            scheduler = LayerwiseScheduler([job], manager, self.chunk_size)
            # The cache is allocated in the first step, so that only this job fails if it cannot be.
            yield from StepLoop(scheduler, partial(start, cache), self._device, keeps_going).steps()

    def new_planner(self) -> Planner:
        return Planner(self.executor.config, self.executor.tp)

    @cached_property
    def memory(self) -> MemoryPlanner:
        executor = self.executor
        return MemoryPlanner(
            executor.config, executor.backend, self.chunk_size, self.memory_limit, executor.tp
        )

    def room(self) -> float:
        """The memory that is free once the weights are loaded."""
        return self.memory.room() - (0 if self.executor.decoder else self.memory.weight_bytes)

    def attention_kernels(self, plan: RequestPlan) -> set[str]:
        """The kernels that would prefill a request. Raises InputError if the backend cannot."""
        config, backend, tp = self.executor.config, self.executor.backend, self.executor.tp
        chain, _, length, _ = plan.key
        size, kernels = min(self.chunk_size, length, _LONGEST_PROBE), set()
        for layer in {id(plan.layers[index]): index for index in config.attention_layers}.values():
            ctx, of_layer = plan.key.context(config, layer), plan.layers[layer]
            # The first and the last chunk. Routing reads no page, so any block table will do.
            spans = [
                Span(of_layer, evaluate(of_layer, start, start + size, ctx), BlockTable((0,), (0,)))
                for start in (0, length - size)
            ]
            if of_layer.attend:
                kernels.add("the method's own attention")
            try:
                for bounds in MetadataBuilder(
                    spans, config.attention_layers[layer], tp, backend
                ).key_bounds():
                    kernels |= backend.route(bounds)
            except BackendUnavailable as error:
                raise InputError(f"{chain}: {error}. The auto and triton backends run every plan") from error
        return kernels

    def _divide(self, jobs: Sequence[Job]) -> tuple[list[list[Job]], list[Job]]:
        """The sets of jobs that can share a cache, and the jobs that go layer by layer.

        It first refuses what cannot run, and then loads the weights if they are not loaded yet.
        """
        longest = {job.plan.key.chain: job.plan for job in sorted(jobs, key=lambda job: job.total_len)}
        for plan in longest.values():
            self.attention_kernels(plan)
        if not self.executor.decoder:
            self._layerwise(jobs)  # a length that cannot fit is refused before the weights are read
            self.executor.load()
        layerwise = self._layerwise(jobs)
        by_groups: dict[tuple[tuple[LayerGroup, ...], bool], list[Job]] = {}
        # Jobs with the largest output budget go first, so that they decode while the others prefill.
        for job in sorted(jobs, key=lambda job: job.num_tokens - job.total_len):
            if job not in layerwise:
                by_groups.setdefault((job.plan.groups, bool(job.plan.compression)), []).append(job)
        return list(by_groups.values()), [job for job in jobs if job in layerwise]

    def _rounds(self, jobs: list[Job]) -> Iterator[tuple[Iterator[CacheConfig], _NewScheduler]]:
        """For each set of the jobs that runs on one cache: the sizes to try for it, and its scheduler."""
        memory, budget = self.memory, self.chunk_size
        shares = self.savings.prefix_caching
        if not jobs[0].plan.compression:
            jobs = by_prefix(jobs) if shares else jobs
            prefixes = shared_prefixes(jobs) if shares else {}
            yield (
                memory.caches_to_try([job.plan for job in jobs]),
                partial(Scheduler, jobs, token_budget=budget, prefixes=prefixes),
            )
            return
        for wave in waves(jobs, memory, shares):
            caches = memory.caches_to_try(
                [job.plan for job in wave.jobs], [each[0].plan for each in wave.readers]
            )
            yield caches, partial(WaveScheduler, wave, token_budget=budget, vocabulary=self.vocabulary)

    def _started(
        self,
        caches: Iterable[CacheConfig],
        new_scheduler: _NewScheduler,
        start: Callable[[CacheConfig], Runner],
        keeps_going: bool,
    ) -> StepLoop:
        """A loop on the first of the caches that can be allocated."""
        for cache in caches:
            scheduler = new_scheduler(self._manager(cache))
            runs_ahead = self.executor.new_recorder is not None and not cache.kept_pages
            loop = StepLoop(scheduler, partial(start, cache), self._device, keeps_going, runs_ahead)
            size = gibibytes(cache.size_bytes(self.executor.backend))
            try:
                loop.start()
            except torch.OutOfMemoryError:
                log.warning("A KV cache of %s could not be allocated on %s.", size, self._device)
            else:
                return loop
        raise DoesNotFit(
            f"the longest request needs a KV cache of {size}, which could not be allocated on "
            f"{self._device}. Another program may have taken the memory"
        )

    def _manager(self, cache: CacheConfig) -> CacheManager:
        if cache.states:
            return HybridCacheManager(cache.num_pages, self.chunk_size, cache.num_states)
        return CacheManager(cache.num_pages, self.chunk_size)

    @property
    def _device(self) -> torch.device:
        return self.executor.backend.device

    def _layerwise(self, jobs: Sequence[Job]) -> set[Job]:
        """The jobs that fit only layer by layer. Raises if one does not fit at all."""
        room, memory = self.room(), self.memory
        return {job for job in jobs if memory.must_run_layerwise(job.plan, isinstance(job, Generation), room)}

    def _times_selection(self, job: Job) -> bool:
        """A GPU chooses keys after the boundary inside a step, where the host cannot time it."""
        compression = job.plan.compression
        return self._device.type == "cpu" or not (compression and compression.decode_rules)

    def _with_usage(
        self, job: Job, duplicates: Sequence[Job], result: Result, meter: WorkMeter, layerwise: bool
    ) -> Finished:
        """The result of a job that ran, and those of its duplicates, each with what it would take alone."""
        seconds, results = (
            meter.seconds.pop(job) + (job.compressed.seconds if job.compressed else 0),
            Finished(),
        )
        for each in (job, *duplicates):
            key = each.plan.key  # which may leave out a score's last token
            tokens = max(min(job.num_tokens, key.total_len), key.boundary + 1)
            usage = UsageCounter(self.memory).usage(each.plan, tokens, layerwise, job.compressed)
            share = meter.cost(each) / meter.cost(job)
            choosing = job.selection_seconds * share if self._times_selection(job) else None
            usage = replace(usage, seconds=seconds * share, selection_seconds=choosing)
            results[each] = replace(part_for(each, job, result), usage=usage)
        return results
