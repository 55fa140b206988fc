"""Sparse attention that acts on the tokens after the boundary, or on all tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

from engine.methods.parameters import Count, Vector
from engine.methods.positions.plan import Context
from engine.methods.selection.blocks import check_share
from engine.methods.selection.decorator import built_in_selection, with_prefill
from engine.methods.selection.inputs import BuiltInInput
from engine.methods.selection.ranking import highest, in_blocks
from engine.methods.selection.rule import BLOCK, DecodeInput, DecodeRule, PrefillRule, Range, Selection

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

_ORACLE_QUERIES = 16  # at once, since it takes every score


@dataclass(frozen=True)
class TopBlocks(DecodeRule):
    """Quest: a query's own block, and those with the highest bounds on q . k, for each KV head.

    Blocks are counted by place, which is a token's index. After eviction, the kept entries take the places
    just before the boundary.
    """

    count: int
    size: int

    def reads(self, x: DecodeInput) -> Tensor:
        import torch
        import torch.nn.functional as F

        # The first column is repeated until it begins a block, which changes no bound.
        lead = (x.first_query - x.first_column) % self.size
        keys = in_blocks(torch.cat([x.keys[:, :1].expand(-1, lead, -1), x.keys], 1).float(), self.size, dim=1)
        q = x.q.float().unflatten(1, (len(keys), -1)).transpose(0, 1)
        bounds = q.clamp(max=0).sum(2) @ keys.amin(2).mT + q.clamp(min=0).sum(2) @ keys.amax(2).mT
        is_seen = in_blocks(F.pad(x.scores[:, 0] > -math.inf, (lead, 0)), self.size).any(-1)
        columns = torch.arange(lead, lead + x.keys.shape[1], device=keys.device)
        own, blocks = (
            columns[x.first_column :, None] // self.size,
            torch.arange(keys.shape[1], device=keys.device),
        )
        bounds = bounds.masked_fill((is_seen.cumsum(-1) == 0) | (blocks > own), -math.inf)
        return highest(bounds.masked_fill(blocks == own, math.inf), self.count)[
            :, None, :, columns // self.size
        ]

    def most_read(self, queries: NDArray[Any]) -> NDArray[Any]:
        most: NDArray[Any] = (self.count - 1) * self.size + queries % self.size + 1
        return most


@built_in_selection(paper="arXiv 2406.10774", neutral={"dense_layers": "2**20"})
def quest(
    selection: Selection, ctx: Context, *, tokens: Count = 2048, page: Count = 16, dense_layers: int = 2
) -> Selection:
    """While decoding, the blocks of keys whose least and largest channels allow the highest scores."""
    if page not in (16, 32, 64, 128):
        raise ValueError(f"page must be 16, 32, 64 or 128, not {page}")
    if tokens < page:
        raise ValueError(f"tokens must be at least a page of {page}, not {tokens}")
    if dense_layers < 0:
        raise ValueError("dense_layers cannot be negative")
    rule = TopBlocks(tokens // page, page)
    return replace(
        selection, decode=tuple(rule if n >= dense_layers else None for n in range(selection.layers))
    )


@dataclass(frozen=True)
class StreamingHeads(DecodeRule):
    """Some KV heads read only the first and the most recent tokens."""

    is_streaming: tuple[bool, ...]
    sinks: int
    recent: int

    def reads(self, x: DecodeInput) -> Tensor:
        import torch

        j, i = x.tokens[:, None, None], x.first_query + torch.arange(len(x.q), device=x.q.device)[:, None]
        is_streaming = torch.tensor(self.is_streaming).to(j.device, non_blocking=True)
        return ~is_streaming[:, None, None, None] | (j < self.sinks) | (j > i - self.recent)

    def ranges(self, queries: NDArray[Any]) -> list[Range]:
        import numpy as np

        first_recent = np.outer(self.is_streaming, (queries + 1 - self.recent).clip(min=0))
        return [(first_recent, queries + 1), (0 * queries, first_recent.clip(max=self.sinks))]

    def of_heads(self, kv_heads: list[int]) -> StreamingHeads:
        return replace(self, is_streaming=tuple(self.is_streaming[head] for head in kv_heads))

    def far_blocks(self, size: int, x: BuiltInInput) -> list[Tensor]:
        """What each head reads in prefill, beside the recent tokens."""
        import torch

        limits = torch.tensor([self.sinks if each else x.context_len for each in self.is_streaming])
        firsts = torch.arange(0, x.query_indices.stop, size, device=x.block_distances.device)
        chosen = firsts < limits.to(firsts.device, non_blocking=True)[:, None, None]
        return [chosen.expand(-1, len(x.block_distances), -1)]


@built_in_selection(paper="arXiv 2410.10819", neutral={"sparsity": 0})
def duo_attention(
    selection: Selection,
    ctx: Context,
    *,
    gates: Vector,
    sparsity: float = 0.5,
    sinks: int = 64,
    recent: Count = 256,
) -> Selection:
    """The KV heads with the lowest trained gates read only the first and the most recent tokens."""
    check_share("sparsity", sparsity)
    if sinks < 0:
        raise ValueError("sinks cannot be negative")
    shape = [selection.layers, ctx.kv_heads]
    if [n for n in gates.shape if n > 1] != [n for n in shape if n > 1]:
        raise ValueError(
            f"gates must have a row for each of {shape[0]} layers, and a column for each of "
            f"{shape[1]} KV heads, not shape {list(gates.shape)}"
        )
    streaming = math.floor(Fraction(repr(sparsity)) * gates.numel())
    is_streaming = ~highest(gates.flatten().clamp(0, 1), gates.numel() - streaming).view(shape)
    rules = [StreamingHeads(tuple(row), sinks, recent) for row in is_streaming.tolist()]
    size = math.gcd(sinks, BLOCK)
    prefill = (
        PrefillRule(partial(rule.far_blocks, size), (size,), recent=recent, scratch=256) for rule in rules
    )
    decode = (rule if any(rule.is_streaming) else None for rule in rules)
    return replace(selection, prefill=tuple(prefill), decode=tuple(decode))


@dataclass(frozen=True)
class TopKeys(DecodeRule):
    count: int

    in_kernels = False

    def reads(self, x: DecodeInput) -> Tensor:
        return highest(x.scores, self.count)

    def most_read(self, queries: NDArray[Any]) -> float:
        return self.count


@built_in_selection(neutral={"tokens": "n"})
def oracle_top_k(selection: Selection, ctx: Context, *, tokens: Count = 2048) -> Selection:
    """The upper bound: each query reads the keys with its highest true scores. It is slower than dense."""
    rule = PrefillRule(lambda x: [highest(x.scores(), tokens)], (1,), 1, _ORACLE_QUERIES, scratch=4096)
    return replace(with_prefill(selection, rule), decode=(TopKeys(tokens),) * selection.layers)
