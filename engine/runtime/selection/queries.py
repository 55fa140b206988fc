"""Some of a context's queries in one layer, as a selection rule reads them."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from engine.methods.positions.values import PlanValues
from engine.methods.selection.inputs import BuiltInInput
from engine.methods.selection.ranking import in_blocks
from engine.methods.selection.rule import BLOCK
from engine.runtime.compression.entries import attention_scores, band_queries
from engine.runtime.compression.observed import ObservedLayer
from engine.runtime.metadata import local_slopes

_Value = TypeVar("_Value")


class ObservedQueries(BuiltInInput):
    def __init__(self, whole: ObservedLayer, indices: range, shared: dict[Hashable, Any]) -> None:
        """All of the context's keys are in the layer's cache. `shared` lasts as long as the layer."""
        self._whole, self.query_indices, self._shared = whole, indices, shared
        self.layer, self.kv_heads, self.scale = whole.layer, whole.kv_heads, whole.scale
        self.context_len = len(whole.tokens)

    @cached_property
    def q(self) -> Tensor:
        return self._whole.all_query_heads(self._rotated[0].float().transpose(0, 1))

    @cached_property
    def k(self) -> Tensor:
        return self._whole.k[:, : self.query_indices.stop].clone()  # a rule may change it

    @property
    def key_means(self) -> Tensor:
        means = self._whole.once("key means", lambda: _block_means(self._whole.k))
        return means[:, : self.block_distances.shape[1]]

    @cached_property
    def block_scores(self) -> Tensor:
        q = _block_means(self.q) * self.scale
        scores = (q.reshape(self.kv_heads, -1, q.shape[2]) @ self.key_means.mT).view(*q.shape[:2], -1)
        return scores.masked_fill_(self.block_distances < 0, -math.inf)

    @cached_property
    def block_distances(self) -> Tensor:
        blocks = torch.arange(-(-self.query_indices.stop // BLOCK), device=self._whole.q.device)
        return blocks[self.query_indices.start // BLOCK :, None] - blocks

    def scores(self) -> Tensor:
        whole, decoder = self._whole, self._whole.decoder
        entries = whole.once("all entries", lambda: whole.entries_by_head(np.arange(self.context_len)))
        bands = band_queries(self._values, self._rotated, decoder.backend)
        slopes = local_slopes(whole.span.plan, decoder.tp, decoder.backend)
        scores = attention_scores(bands, entries.first_columns(self.query_indices.stop), whole.spec, slopes)
        return whole.all_query_heads(scores.flatten(0, 1))

    def between(self, start: int, end: int) -> "ObservedQueries":
        return ObservedQueries(self._whole, range(start, end), self._shared)

    def shared(self, name: Hashable, make: Callable[[], _Value]) -> _Value:
        if name not in self._shared:
            self._shared.clear()
            self._shared[name] = make()
        value: _Value = self._shared[name]
        return value

    @cached_property
    def _values(self) -> PlanValues:
        return self._whole.values(self.query_indices.start, self.query_indices.stop)

    @cached_property
    def _rotated(self) -> list[Tensor]:
        q = self._whole.q[self.query_indices.start : self.query_indices.stop]
        return self._whole.rotated(q, self._values)


def _block_means(x: Tensor) -> Tensor:
    """[heads, blocks, head size]"""
    means = in_blocks(x, BLOCK, dim=1).mean(2)
    means[:, -1] *= BLOCK / ((x.shape[1] - 1) % BLOCK + 1)
    return means
