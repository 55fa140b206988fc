"""Sizes the cache from free memory, and refuses a length that cannot fit before any work is done."""

import math
from dataclasses import dataclass

import psutil
import torch

from engine.errors import DoesNotFit
from engine.model.config import ModelConfig
from engine.runtime.drafts import MAX_DRAFT
from engine.runtime.layout import Layout
from engine.runtime.scheduler import MAX_RUNNING
from engine_kernels.contract import PAGE
from engine_kernels.reference import HEAD_SLICE, Backend

USABLE_SHARE = 0.92
# Other programs need a CPU's memory too, so batching alone may take only this share of it.
_CPU_BATCHING_SHARE = 0.25


def free_bytes(device: torch.device, limit: int | None, ranks: int = 1) -> float:
    """`limit` is for the whole process on a CPU, and for its tensors on a GPU."""
    if device.type == "cpu":
        free = psutil.virtual_memory().available / ranks
        used = psutil.Process().memory_info().rss
    else:
        used = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    return float(min(free, (limit or math.inf) - used))


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.{1 if size >= 2**30 else 3}f} GiB"


@dataclass(frozen=True)
class MemoryPlanner:
    config: ModelConfig
    backend: Backend
    chunk_size: int
    limit: int | None = None

    @property
    def weight_bytes(self) -> int:
        config = self.config
        # A tied head is still packed apart from the embedding on a CPU.
        tables = 1 if config.tied and self.backend.device.type != "cpu" else 2
        parameters = config.layer_parameters(stored=True) + tables * config.vocab * config.hidden
        return parameters * self.backend.dtype.itemsize

    def cache_bytes(self, pages: int, key_copies: int, layers: int | None = None) -> int:
        shape, dtype = self.backend.page_spec(len(self.config.own_kv_heads), self.config.head_dim)
        return (layers or self.config.layers) * pages * (1 + key_copies) * math.prod(shape) * dtype.itemsize

    def needed_bytes(self, layout: Layout, by_layer: bool) -> int:
        """For one request, beside the weights."""
        tokens = layout.ctx.total_len
        needed = layout.peak_pages * self._page_bytes(
            layout.key_copies, 1 if by_layer else self.config.layers
        )
        return needed + by_layer * 4 * tokens * self.config.hidden + self._workspace_bytes(tokens, 1)

    def room(self, reserved_bytes: int = 0) -> float:
        """Of the first rank, which holds the most."""
        return (
            free_bytes(self.backend.device, self.limit, self.config.split.ranks) * USABLE_SHARE
            - reserved_bytes
        )

    def way_to_run(self, layout: Layout, generates: bool, room: float) -> tuple[bool, int]:
        """Whether to go layer by layer, which only a score can, and the bytes that it then needs."""
        by_layer = not generates and self.needed_bytes(layout, by_layer=False) > room
        return by_layer, self.needed_bytes(layout, by_layer)

    def must_run_by_layer(self, layout: Layout, generates: bool, room: float) -> bool:
        """Raises unless the request fits in some way."""
        by_layer, needed = self.way_to_run(layout, generates, room)
        if needed <= room:
            return by_layer
        tokens = layout.ctx.total_len
        fixed = self._workspace_bytes(tokens, 1)
        longest = max(int(tokens * (room - fixed) / (needed - fixed)) // PAGE * PAGE, 0)
        raise DoesNotFit(
            f"{tokens:,} tokens need {gibibytes(needed)} of KV cache and working memory, but beside the "
            f"model only {gibibytes(max(room, 0))} are free on {self.backend.device}"
            f"{' within the memory limit' if self.limit else ''}. The longest that fits is {longest:,} tokens"
        )

    def cache_pages(self, layouts: list[Layout]) -> int:
        """As many as the requests can use and memory allows, and always enough for any one of them."""
        wanted = sum(each.peak_pages + 1 for each in layouts)
        page = self._page_bytes(layouts[0].key_copies)
        room = self.room() - self._workspace_bytes(wanted * PAGE, len(layouts))
        share = _CPU_BATCHING_SHARE if self.backend.device.type == "cpu" and not self.limit else 1
        return max(min(wanted, int(room * share // page)), *(each.peak_pages for each in layouts))

    def _page_bytes(self, key_copies: int, layers: int | None = None) -> int:
        # An attention library may need one layer's keys and values gathered from scattered pages.
        gathered = self.backend.device.type != "cpu"
        return self.cache_bytes(1, key_copies, (layers or self.config.layers) + gathered)

    def _workspace_bytes(self, all_tokens: int, requests: int) -> int:
        """A generous bound on one step's activations and logits."""
        config, tokens = self.config, min(self.chunk_size, all_tokens)
        width = max(config.hidden, config.heads * config.head_dim)
        per_token = 4 * config.mlp_hidden // config.split.ranks + 12 * width + 3 * HEAD_SLICE
        logit_rows = min(tokens, min(requests, MAX_RUNNING) * (1 + MAX_DRAFT))
        return 4 * (tokens * per_token + 2 * logit_rows * config.vocab)
