"""What a set of requests will take, without reading any weights."""

import functools
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from engine.model.config import MlpSpec, ModelConfig
from engine.model.sizes import widest_mlp
from engine.model.tensor_parallel import SINGLE_RANK
from engine.model.weights import random_decoder
from engine.requests import Request, Score
from engine.runtime.core import DEFAULT_CHUNK_SIZE, EngineCore
from engine.runtime.executor import Executor
from engine.runtime.intake import Intake
from engine.runtime.jobs import Generation, Job
from engine.runtime.memory import MemoryPlanner
from engine.runtime.work import WorkMeter
from engine_kernels.reference import HEAD_SLICE, Backend

_PROBE_SECONDS = 0.3


@dataclass(frozen=True)
class Estimate:
    cache_bytes: int  # of the largest request
    memory_bytes: int  # the same, with the weights and a step's activations
    least_seconds: float  # if every output is one token
    most_seconds: float  # if every output fills its budget


def estimate(core: EngineCore, requests: Iterable[Request]) -> Estimate:
    config, backend = core.executor.config, core.executor.backend
    jobs = Intake(requests, core.new_planner(), core.vocabulary).jobs
    meter, rate = WorkMeter(config, core.executor.tp), _measured_rate(config, backend)
    # The draws of a sample share their prefill.
    prefills = {
        (job.plan.key, hash(job.prompt.tobytes())): meter.cost(job, end=len(job.prompt)) for job in jobs
    }
    least = sum(prefills.values())
    room = core.room()
    sizes = [_sizes(core.memory, job, room) for job in jobs]
    return Estimate(
        max((cache for cache, _ in sizes), default=0),
        core.memory.weight_bytes + max((needed for _, needed in sizes), default=0),
        least / rate,
        (least + sum(meter.cost(job, start=len(job.prompt)) for job in jobs)) / rate,
    )


def _sizes(memory: MemoryPlanner, job: Job, room: float) -> tuple[int, int]:
    """Its cache, and that with its working memory, in the way that it would run with so much room."""
    layerwise, needed = memory.way_to_run(job.plan, isinstance(job, Generation), room)
    cache = memory.cache_for(job.plan, layerwise).size_bytes(memory.backend)
    return cache + memory.context_bytes(job.plan), needed


@functools.cache
def _measured_rate(config: ModelConfig, backend: Backend) -> float:
    """Multiplications a second in one dense layer of this shape, on a text long enough to time."""
    layer = config.layers[config.long_range_layers[0]]
    if not isinstance(layer.feed_forward, MlpSpec):
        layer = replace(layer, feed_forward=replace(layer.feed_forward.expert, hidden=widest_mlp(config)))
    config = replace(config, layers=(layer,), vocab=HEAD_SLICE).with_attention(sliding_window=None)
    core = EngineCore(Executor.of(random_decoder(config, backend)), DEFAULT_CHUNK_SIZE[backend.device.type])
    tokens = 64
    while True:
        requests = [Score([0] * tokens)]
        # The first round loads and compiles.
        for _ in range(2):
            started = time.perf_counter()
            list(core.run(requests))
            seconds = time.perf_counter() - started
        if seconds > _PROBE_SECONDS or tokens >= 4 * core.chunk_size:
            [job] = Intake(requests, core.new_planner(), core.vocabulary).jobs
            return WorkMeter(config, SINGLE_RANK).cost(job) / seconds
        tokens *= 4
