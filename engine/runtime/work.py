"""Estimates the share of a run that is done, counting arithmetic rather than samples."""

from collections.abc import Sequence

from engine.model.config import ModelConfig
from engine.runtime.jobs import Generation, Job
from engine.runtime.scheduler import Chunk

# Decoding waits on memory, so a generated token takes about as long as this many prompt tokens.
_DECODE_COST = 16


class WorkMeter:
    def __init__(self, config: ModelConfig, jobs: Sequence[Job]) -> None:
        self._config = config
        self._total = sum(self._cost(job, job.total_len) for job in jobs)
        self._done = 0
        self._counted: dict[int, int] = {}

    def advance(self, chunks: Sequence[Chunk]) -> float:
        for chunk in chunks:
            job = chunk.job
            counted = self._counted.get(job.index, 0)
            cost = max(counted, self._cost(job, chunk.end if job.result is None else job.total_len))
            self._done += cost - counted
            self._counted[job.index] = cost
        return self._done / self._total

    def _cost(self, job: Job, tokens: int) -> int:
        config = self._config

        def prefill(n: int) -> int:
            return config.layers * n * (config.layer_parameters + config.heads * config.head_dim * n)

        if not isinstance(job, Generation):
            return prefill(tokens) + tokens * config.vocab * config.hidden
        prompt = prefill(min(tokens, job.prompt_len))
        return prompt + _DECODE_COST * (prefill(tokens) - prompt)
