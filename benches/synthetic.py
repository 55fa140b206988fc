"""Decoders with random weights, made on the device, so that a benchmark needs no download."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from engine import Generate, Score
from engine.model.config import ConfigReader, ModelConfig
from engine.model.decoder import Decoder
from engine.model.families import FAMILIES
from engine.model.weights import build_decoder
from engine.runtime.cache import PagePool, new_cache, pages_for
from engine.runtime.graphs import Recorder
from engine.runtime.jobs import Generation, Job, Scoring
from engine.runtime.loop import run_steps
from engine.runtime.scheduler import Chunk, Scheduler
from engine_kernels.reference import Backend

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
}


def llama_config(**changes: Any) -> ModelConfig:
    """Llama 3.1 8B's shape, but for the changes."""
    return FAMILIES["llama"].read_config(ConfigReader(LLAMA_8B | changes))


def random_decoder(config: ModelConfig, backend: Backend) -> Decoder:
    def take(name: str, *shape: int) -> Tensor:
        weight = torch.empty(shape, dtype=backend.dtype, device=backend.device)
        return weight.fill_(1) if len(shape) == 1 else weight.normal_(std=shape[1] ** -0.5)

    torch.manual_seed(0)
    return build_decoder(config, FAMILIES["llama"].names, take, backend)


def steps(
    decoder: Decoder, requests: Sequence[Generate | Score], chunk_size: int, recorder: Recorder | None = None
) -> Iterator[tuple[list[Chunk], list[Job]]]:
    """The engine's own loop, with a cache that holds every request."""
    jobs = [
        Scoring(index, request)
        if isinstance(request, Score)
        else Generation(index, request, request.stop_ids or (), str)
        for index, request in enumerate(requests)
    ]
    pages = sum(pages_for(job.total_len) + 1 for job in jobs)
    cache = new_cache(decoder.config, decoder.backend, pages, key_copies=1)
    return run_steps(decoder, cache, Scheduler(jobs, PagePool(pages), chunk_size), recorder)
