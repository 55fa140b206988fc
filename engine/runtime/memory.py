"""Sizes the cache from free memory, and refuses a length that cannot fit before any work is done."""

import math
from dataclasses import dataclass

import psutil
import torch

from engine.errors import InputError
from engine.model.config import ModelConfig
from engine.runtime.cache import pages_for
from engine.runtime.scheduler import MAX_RUNNING
from engine_kernels.contract import PAGE
from engine_kernels.reference import HEAD_SLICE, Backend

_USABLE_SHARE = 0.92
# Other programs need a CPU's memory too, so batching alone may take only this share of it.
_CPU_BATCHING_SHARE = 0.25


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    kept_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + kept_by_torch


@dataclass(frozen=True)
class MemoryPlanner:
    config: ModelConfig
    backend: Backend
    chunk_size: int

    @property
    def weight_bytes(self) -> int:
        config = self.config
        # A tied head is still packed apart from the embedding on a CPU.
        tables = 1 if config.tied and self.backend.device.type != "cpu" else 2
        parameters = config.layers * config.layer_parameters + tables * config.vocab * config.hidden
        return parameters * self.backend.dtype.itemsize

    def cache_pages(self, longest: int, wanted: int, key_copies: int, reserved_bytes: int = 0) -> int:
        """Up to `wanted` pages, and always enough for a request of `longest` tokens."""
        shape, dtype = self.backend.page_spec(self.config.kv_heads, self.config.head_dim)
        page_bytes = self.config.layers * (1 + key_copies) * math.prod(shape) * dtype.itemsize
        device, needed = self.backend.device, pages_for(longest)
        if device.type != "cpu":
            # An attention library may need one layer's keys and values gathered from scattered pages.
            page_bytes += page_bytes // self.config.layers
        free = free_bytes(device) * _USABLE_SHARE - reserved_bytes - self._workspace_bytes(wanted * PAGE)
        fitting = max(int(free // page_bytes), 0)
        if needed > fitting:
            raise InputError(
                f"{longest:,} tokens need {needed * page_bytes / 2**30:,.1f} GiB of KV cache, but beside the "
                f"model only {max(free, 0) / 2**30:,.1f} GiB are free on {device}. "
                f"The longest that fits is {fitting * PAGE:,} tokens"
            )
        if device.type == "cpu":
            fitting = max(needed, int(fitting * _CPU_BATCHING_SHARE))
        return min(wanted, fitting)

    def _workspace_bytes(self, all_tokens: int) -> int:
        """A generous bound on one step's activations and logits."""
        config, tokens = self.config, min(self.chunk_size, all_tokens)
        per_token = (
            4 * config.mlp_hidden + 12 * max(config.hidden, config.heads * config.head_dim) + 3 * HEAD_SLICE
        )
        return 4 * (tokens * per_token + 2 * min(tokens, MAX_RUNNING) * config.vocab)
