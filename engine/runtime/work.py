"""Estimates work by counting arithmetic: for progress, each sample's share of a step, and dry runs."""

import time
from collections.abc import Sequence

from engine.model.config import ModelConfig
from engine.runtime.jobs import Generation, Job
from engine.runtime.loop import Progress

# Decoding waits on memory, so a generated token takes about as long as this many prompt tokens.
_DECODE_COST = 8


def cost(config: ModelConfig, job: Job, end: int) -> float:
    """The multiplications that take the job to position `end`."""
    parameters = config.layer_parameters()
    width = config.layers * len(config.own_heads) * config.head_dim

    def prefill(tokens: int) -> int:
        return tokens * (parameters + width * tokens)

    if not isinstance(job, Generation):
        return prefill(end) + end * config.vocab * config.hidden
    prompt = prefill(min(end, job.prompt_len))
    return prompt + _DECODE_COST * (prefill(end) - prompt)


class WorkMeter:
    """Also adds to each job its share of the time that each step took."""

    def __init__(self, config: ModelConfig, jobs: Sequence[Job]) -> None:
        self._config = config
        self._left = {job: cost(config, job, job.total_len) for job in jobs}
        self._total = sum(self._left.values())
        self._done = 0.0
        self.resume()

    def resume(self) -> None:
        self._started = time.perf_counter()

    def advance(self, step: Progress) -> float:
        """The share of all the work that is done."""
        seconds, config = time.perf_counter() - self._started, self._config
        costs = {c.job: cost(config, c.job, c.end) - cost(config, c.job, c.start) for c in step.chunks}
        total = sum(costs.values())
        for job, own in costs.items():
            job.seconds += seconds * own / total
            # An evicted job is computed twice.
            counted = min(own * step.layers, self._left[job])
            self._left[job] -= counted
            self._done += counted
        self._done += sum(self._left.pop(job) for job in step.finished)
        return min(self._done / self._total, 1.0) if self._left else 1.0
