"""What a set of jobs will take, without reading any weights."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.model.config import ModelConfig
from engine.model.split import Split
from engine.model.weights import random_decoder
from engine.requests import Score
from engine.runtime.jobs import Generation, Job
from engine.runtime.runner import DEFAULT_CHUNK_SIZE, Runner
from engine.runtime.work import cost
from engine_kernels.reference import HEAD_SLICE, Backend

_PROBE_SECONDS = 0.3


@dataclass(frozen=True)
class Estimate:
    cache_bytes: int  # of the largest request
    least_seconds: float  # if every output is one token
    most_seconds: float  # if every output fills its budget


def estimate(runner: Runner, jobs: Sequence[Job]) -> Estimate:
    config, memory = runner.config, runner.memory
    ends = [
        (job, job.prompt_len if isinstance(job, Generation) else job.total_len, job.total_len) for job in jobs
    ]
    rate = _measured_rate(config, runner.backend)
    return Estimate(
        max((memory.cache_bytes(job.layout.peak_pages, job.layout.key_copies) for job in jobs), default=0),
        sum(cost(config, job, least) for job, least, _ in ends) / rate,
        sum(cost(config, job, most) for job, _, most in ends) / rate,
    )


@functools.cache
def _measured_rate(config: ModelConfig, backend: Backend) -> float:
    """Multiplications a second in one layer of this shape, on a text long enough to time."""
    config = replace(config, layers=1, vocab=HEAD_SLICE, mixture=None, sliding=None, split=Split())
    chunk_size = DEFAULT_CHUNK_SIZE[backend.device.type]
    runner = Runner(config, backend, lambda: random_decoder(config, backend), chunk_size)
    tokens = 64
    while True:
        # The first round loads and compiles.
        for _ in range(2):
            jobs, started = runner.jobs([Score([0] * tokens)]), time.perf_counter()
            list(runner.run(jobs))
            seconds = time.perf_counter() - started
        if seconds > _PROBE_SECONDS or tokens >= 4 * chunk_size:
            return cost(config, jobs[0], tokens) / seconds
        tokens *= 4
