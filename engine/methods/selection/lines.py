"""Sparse prefill along the columns and diagonals on which the last queries put their attention.

The context is cut into spans, by default one. Each span's pattern comes from its own last queries.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from engine.methods.parameters import Count, Positive
from engine.methods.positions.plan import Context
from engine.methods.selection.blocks import check_share
from engine.methods.selection.decorator import built_in_selection, with_prefill
from engine.methods.selection.inputs import BuiltInInput
from engine.methods.selection.ranking import highest, in_blocks, sums_before
from engine.methods.selection.rule import BLOCK, PIECE, PrefillRule, Selection

if TYPE_CHECKING:
    from torch import Tensor

_QUERIES_AT_ONCE = 16
_SCRATCH = 24 * _QUERIES_AT_ONCE
# MInference's own numbers.
_LAST_QUERIES, _FIRST_COLUMNS, _NEAREST_DIAGONALS = 64, 30, 100


def _piece(span: int | None) -> int:
    if span and span % BLOCK:
        raise ValueError(f"span must be a multiple of {BLOCK}, not {span}")
    return math.gcd(span or PIECE, PIECE)


def _span_of(x: BuiltInInput, size: int | None) -> range:
    size = size or x.context_len
    start = x.query_indices.start // size * size
    return range(start, min(start + size, x.context_len))


def _line_weights(x: BuiltInInput, queries: range) -> tuple[Tensor, Tensor]:
    """These queries' mean attention on each column, and on each diagonal from the farthest: [heads, keys]."""
    import torch
    import torch.nn.functional as F

    end, sums = queries.stop, None
    for first in queries[::_QUERIES_AT_ONCE]:
        weights = x.between(first, min(first + _QUERIES_AT_ONCE, end)).scores().softmax(-1)
        weights = F.pad(weights, (0, end - weights.shape[2]))
        # Each row moves right until its own key is the last. What comes round to the front is zeros.
        rows = torch.arange(first + 1, first + 1 + weights.shape[1], device=weights.device)
        places = (torch.arange(end, device=weights.device) + rows[:, None]) % end
        part = torch.stack([weights.sum(1), weights.gather(2, places.expand_as(weights)).sum(1)])
        sums = part if sums is None else sums + part
    assert sums is not None
    return sums[0] / len(queries), sums[1] / len(queries)


def _along_diagonals(by_distance: Tensor, x: BuiltInInput) -> Tensor:
    """[heads, query blocks, key blocks], from a mask of the distances between blocks."""
    return by_distance[:, x.block_distances.clamp(min=0)]


@built_in_selection(paper="arXiv 2407.02490", neutral={"slash": "n"})
def minference(
    selection: Selection,
    ctx: Context,
    *,
    vertical: Count = 1000,
    slash: Count = 6096,
    span: Count | None = None,
) -> Selection:
    """A fixed number of columns and of diagonals. A diagonal is widened to the key blocks that it crosses."""

    def pattern(x: BuiltInInput, queries: range) -> tuple[Tensor, Tensor]:
        import torch.nn.functional as F

        columns, diagonals = _line_weights(x, queries[-_LAST_QUERIES:])
        columns[:, :_FIRST_COLUMNS] = diagonals[:, -_NEAREST_DIAGONALS:] = math.inf
        by_distance = in_blocks(highest(diagonals, max(slash, _NEAREST_DIAGONALS)).flip(1), BLOCK)
        # Unless its distance is a whole number of blocks, a diagonal also crosses the next block back.
        block_distances = by_distance.any(2) | F.pad(by_distance[:, :-1, 1:].any(2), (1, 0))
        return highest(columns, max(vertical, _FIRST_COLUMNS)), block_distances

    def choose(x: BuiltInInput) -> list[Tensor]:
        queries, keys = _span_of(x, span), x.query_indices.stop
        columns, block_distances = x.shared(queries, lambda: pattern(x, queries))
        blocks = _along_diagonals(block_distances, x)
        is_covered = blocks[..., None].expand(-1, -1, -1, BLOCK).flatten(2)[..., :keys]
        return [blocks, columns[:, None, :keys] & ~is_covered]

    return with_prefill(selection, PrefillRule(choose, (BLOCK, 1), piece=_piece(span), scratch=_SCRATCH))


class _FlexPattern(NamedTuple):
    columns: Tensor  # [heads, key blocks]
    block_distances: Tensor
    cells: Tensor  # [heads, the span's query blocks, key blocks]: what query-aware heads add


@built_in_selection(paper="arXiv 2502.20766", neutral={"min_budget": "n"})
def flexprefill(
    selection: Selection,
    ctx: Context,
    *,
    gamma: Positive = 0.9,
    tau: float = 0.1,
    min_budget: Count = 512,
    span: Count | None = None,
) -> Selection:
    """The columns and diagonals that hold a share of the attention, or in some heads the best blocks."""
    check_share("gamma", gamma)
    fewest = -(-min_budget // BLOCK)

    def pattern(x: BuiltInInput, queries: range) -> _FlexPattern:
        last = queries[-BLOCK:]
        lines = _line_weights(x, last)
        columns, diagonals = (in_blocks(each, BLOCK).sum(2) for each in lines)
        estimate = x.between(last.start, last.stop)
        mean_query = estimate.q.mean(1).unflatten(0, (x.kv_heads, -1)) * x.scale
        estimated = (mean_query @ estimate.key_means.mT).flatten(0, 1).softmax(-1)
        is_query_aware = _jensen_shannon_distance(estimated, columns)[:, None] < tau
        columns[:, 0] = diagonals[:, -1] = math.inf
        needed = ((sums_before(each) <= gamma).sum(1, keepdim=True) // BLOCK + 1 for each in lines)
        counts = [each.clamp(min=fewest).masked_fill(is_query_aware, fewest) for each in needed]
        cells = _likeliest_cells(x, queries, gamma) & is_query_aware[:, None]
        return _FlexPattern(highest(columns, counts[0]), highest(diagonals, counts[1]).flip(1), cells)

    def choose(x: BuiltInInput) -> list[Tensor]:
        queries, (rows, blocks) = _span_of(x, span), x.block_distances.shape
        if gamma == 1 or queries.stop <= max(2 * BLOCK, min_budget):  # rounding must not drop a block
            return [(x.block_distances >= 0).expand(x.kv_heads, -1, -1)]
        found, first = (
            x.shared(queries, lambda: pattern(x, queries)),
            (x.query_indices.start - queries.start) // BLOCK,
        )
        lines = found.columns[:, None, :blocks] | _along_diagonals(found.block_distances, x)
        return [lines | found.cells[:, first : first + rows, :blocks]]

    blocks = min(span or ctx.total_len, ctx.total_len) // BLOCK
    scratch = _SCRATCH + (6 + 48 // ctx.heads) * blocks // BLOCK
    return with_prefill(selection, PrefillRule(choose, piece=_piece(span), scratch=scratch))


def _likeliest_cells(x: BuiltInInput, queries: range, gamma: float) -> Tensor:
    """The best pairs of blocks by their means, for as long as they hold at most `gamma` of all the weight."""
    import torch

    rows, blocks = len(queries[::BLOCK]), -(-queries.stop // BLOCK)
    weights = x.key_means.new_zeros(len(x.block_scores), rows, blocks)
    for first in queries[::PIECE]:
        part, row = x.between(first, min(first + PIECE, queries.stop)).block_scores, first - queries.start
        weights[:, row // BLOCK : (row + PIECE) // BLOCK, : part.shape[2]] = part.softmax(-1)
    taken = [sums_before(head) + head <= gamma * rows for head in weights.flatten(1)]
    return torch.stack(taken).view(weights.shape)


def _jensen_shannon_distance(p: Tensor, q: Tensor) -> Tensor:
    mean = (p + q) / 2
    divergence = (p.xlogy(p) + q.xlogy(q)).sum(-1) / 2 - mean.xlogy(mean).sum(-1)
    return divergence.clamp(min=0).sqrt()
