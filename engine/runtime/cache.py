"""The paged KV cache: its tensors, and which pages are free."""

from collections import Counter

import torch
from torch import Tensor

from engine.model.config import ModelConfig
from engine.model.inputs import LayerCache
from engine_kernels.contract import PAGE
from engine_kernels.reference import Backend


def new_cache(
    config: ModelConfig, backend: Backend, pages: int, key_copies: int, layers: int | None = None
) -> list[LayerCache]:
    # PyTorch would split the blocks of an earlier cache of another shape, and strand what is left of each.
    torch.cuda.empty_cache()

    def tensor() -> Tensor:
        return backend.new_pages(pages, len(config.own_kv_heads), config.head_dim)

    return [
        LayerCache([tensor() for _ in range(key_copies)], tensor()) for _ in range(layers or config.layers)
    ]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    """Hands out the lowest free pages, adjacent where it can. On a CPU, pages never used take no memory."""

    def __init__(self, pages: int) -> None:
        self._used = bytearray(pages)
        self._sharers: Counter[int] = Counter()  # beside a page's first holder
        self.free = pages

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        page = max(self._used.find(bytes(count)), 0)
        pages = []
        for _ in range(count):
            page = self._used.index(0, page)
            self._used[page] = 1
            pages.append(page)
        self.free -= count
        return pages

    def share(self, pages: list[int]) -> list[int]:
        self._sharers.update(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        for page in pages:
            if self._sharers[page]:
                self._sharers[page] -= 1
            else:
                self._used[page] = 0
                self.free += 1
