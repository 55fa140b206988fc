"""Sparse prefill in which each block of queries chooses for itself."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import TYPE_CHECKING

from engine.methods.parameters import Count, Positive
from engine.methods.positions.plan import Context
from engine.methods.selection.decorator import built_in_selection, with_prefill
from engine.methods.selection.inputs import BuiltInInput
from engine.methods.selection.ranking import highest, in_blocks, sums_before
from engine.methods.selection.rule import BLOCK, PIECE, PrefillRule, Selection

if TYPE_CHECKING:
    from torch import Tensor


def check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value:g}")


@built_in_selection(neutral={"density": 1})
def block_top_k(selection: Selection, ctx: Context, *, density: Positive = 0.25) -> Selection:
    """The plain control: a fixed share of the key blocks, by the product of mean query and mean key."""
    check_share("density", density)
    share = Fraction(repr(density))  # as it was typed, so that 0.1 of 30 blocks is 3

    def choose(x: BuiltInInput) -> list[Tensor]:
        import torch

        is_forced = _first_or_own(x)
        scores = x.block_scores.unflatten(0, (x.kv_heads, -1)).mean(1).masked_fill(is_forced, math.inf)
        counts = [[math.ceil(share * (first // BLOCK + 1))] for first in x.query_indices[::BLOCK]]
        return [highest(scores, torch.tensor(counts).to(scores.device, non_blocking=True)) | is_forced]

    return with_prefill(selection, PrefillRule(choose))


@built_in_selection(paper="arXiv 2503.16428", neutral={"threshold": 1})
def xattention(
    selection: Selection, ctx: Context, *, threshold: Positive = 0.9, cell: Count = 8
) -> Selection:
    """The key blocks that hold a share of the attention, estimated from the antidiagonals of small cells."""
    check_share("threshold", threshold)
    if BLOCK % cell:
        raise ValueError(f"cell must divide a block of {BLOCK} tokens, and {cell} does not")

    def choose(x: BuiltInInput) -> list[Tensor]:
        if threshold == 1:  # rounding must not drop a block of very little weight
            return [(x.block_distances >= 0).expand(x.kv_heads, -1, -1)]
        weights, is_forced = _antidiagonal_weights(x, cell), _first_or_own(x)
        others = weights.masked_fill(is_forced, 0)
        wanted = threshold * weights.sum(-1, keepdim=True) - (weights - others).sum(-1, keepdim=True)
        return [(sums_before(others) < wanted) | is_forced]

    return with_prefill(selection, PrefillRule(choose, scratch=64 + 12 * PIECE // cell**2))


def _antidiagonal_weights(x: BuiltInInput, cell: int) -> Tensor:
    """[heads, query blocks, key blocks]: the softmax over cells of keys, summed over each pair of blocks."""
    import torch

    q = in_blocks(x.q * (x.scale / cell), cell, dim=1).flip(2).flatten(2)
    k = in_blocks(x.k, cell, dim=1).flatten(2)
    heads, cells, _ = q.shape
    scores = (q.view(x.kv_heads, -1, q.shape[2]) @ k.mT).view(heads, cells, -1)
    scores[:, :, -cells:].masked_fill_(q.new_ones(cells, cells, dtype=torch.bool).triu(1), -math.inf)
    by_query_block = in_blocks(scores.softmax(-1), BLOCK // cell, dim=1).sum(2)
    return in_blocks(by_query_block, BLOCK // cell).sum(-1)


@built_in_selection(paper="arXiv 2608.19758", neutral={"alpha": 0})
def flashprefill(selection: Selection, ctx: Context, *, alpha: float = 0.12) -> Selection:
    """The key blocks whose mean key draws at least a share of what the best one draws."""
    check_share("alpha", alpha)

    def choose(x: BuiltInInput) -> list[Tensor]:
        distances, q = x.block_distances, x.q * x.scale
        scores = (q.reshape(x.kv_heads, -1, q.shape[2]) @ x.key_means.mT).view(*q.shape[:2], -1)
        drawn = in_blocks(scores, BLOCK, dim=1, padding=-math.inf).logsumexp(2)
        drawn.masked_fill_(distances < 0, -math.inf)
        chosen = ((drawn - drawn.amax(-1, keepdim=True)).exp() >= alpha) | (distances < 4)
        chosen[:, :, :2] = True
        last_two = (x.context_len - 1) // BLOCK - 1 - x.query_indices.start // BLOCK
        chosen[:, max(last_two, 0) :] = True
        return [chosen]

    return with_prefill(selection, PrefillRule(choose, scratch=64 + 12 * PIECE // BLOCK))


def _first_or_own(x: BuiltInInput) -> Tensor:
    is_forced = x.block_distances == 0
    is_forced[:, 0] = True
    return is_forced
