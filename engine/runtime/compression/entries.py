"""Cache entries as plain tensors, and a plan's attention scores over them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.methods.positions.values import PlanValues
from engine.model.config import AttentionSpec
from engine_kernels.attention import capped
from engine_kernels.reference import Backend

NO_TOKEN = -1  # marks an entry that is only padding, or has been evicted. No band holds it


class Entries(NamedTuple):
    """The fields begin with the same dimensions: [entries], or [KV heads, entries]."""

    keys: Tensor  # [..., key copies, head size], rotated
    values: Tensor  # [..., head size]
    tokens: Tensor  # int32: the index of each entry's token
    positions: Tensor  # float32 [..., key copies], for ALiBi
    received: Tensor  # float32: the attention that each has had, where eviction goes on

    def map(self, function: Callable[[Tensor], Tensor]) -> "Entries":
        return Entries(*map(function, self))

    def picked(self, indices: NDArray[np.int64], backend: Backend) -> "Entries":
        """Of entries in one list, those at the indices, in the indices' shape."""
        flat = backend.upload(torch.from_numpy(indices.ravel()))
        return self.map(lambda x: x.index_select(0, flat).unflatten(0, indices.shape))

    def first_columns(self, count: int) -> "Entries":
        return self.map(lambda x: x[:, :count])

    @property
    def size_bytes(self) -> int:
        return sum(x.numel() * x.itemsize for x in self)


class BandQueries(NamedTuple):
    """Some consecutive queries, as one band of a plan has them."""

    key_copy: int
    q: Tensor  # [tokens, heads, head size], rotated
    limits: Tensor  # float64 [tokens, 3]: the band holds the tokens lo <= j < hi. The third is q's position

    def rows(self, start: int, end: int) -> "BandQueries":
        return BandQueries(self.key_copy, self.q[start:end], self.limits[start:end])


def band_queries(values: PlanValues, rotated: Sequence[Tensor], backend: Backend) -> list[BandQueries]:
    """`rotated` has the queries for each of the bands of `values`, in their order."""
    return [
        BandQueries(copy, q, backend.upload(torch.from_numpy(limits)))
        for ((_, copy), limits), q in zip(values.bands.items(), rotated, strict=True)
    ]


def attention_scores(
    bands: Sequence[BandQueries], entries: Entries, spec: AttentionSpec, slopes: Tensor | None
) -> Tensor:
    """Float32 [KV heads, query heads of each, tokens, entries], as the softmax would get them."""
    kv_heads, tokens = len(entries.keys), entries.tokens[:, None, None]
    merged = None
    for copy, q, limits in bands:
        queries = (q.float() * spec.scale).transpose(0, 1).reshape(kv_heads, -1, q.shape[-1])
        scores = capped(
            (queries @ entries.keys[:, :, copy].float().mT).unflatten(1, (-1, len(q))), spec.softcap
        )
        if slopes is not None:
            distances = limits[:, 2:].float() - entries.positions[:, None, None, :, copy]
            scores -= slopes.view(kv_heads, -1, 1, 1) * distances
        is_in_band = (tokens >= limits[:, :1]) & (tokens < limits[:, 1:2])
        merged = scores.where(is_in_band, -math.inf if merged is None else merged)
    assert merged is not None
    return merged
