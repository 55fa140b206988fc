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
    return Estimate(
        max(
            (
                core.memory.cache_for(job.plan).size_bytes(backend) + core.memory.context_bytes(job.plan)
                for job in jobs
            ),
            default=0,
        ),
        core.memory.weight_bytes
        + max((core.memory.needed_bytes(job.plan, layerwise=False) for job in jobs), default=0),
        least / rate,
        (least + sum(meter.cost(job, start=len(job.prompt)) for job in jobs)) / rate,
    )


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
