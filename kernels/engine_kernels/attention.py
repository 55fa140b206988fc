"""Attention over the paged cache, in plain PyTorch. `reference.Backend` describes each operation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from engine_kernels.contract import PAGE, BlockList, KeyBounds, PreparedBounds

TILE_TOKENS, _TILE_KEYS = 256, 512


def attend(
    q: Tensor, keys: Tensor, values: Tensor, batch: PreparedBounds, scale: float
) -> tuple[Tensor, Tensor]:
    out = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    lse = torch.full(q.shape[:2], -math.inf, dtype=torch.float32, device=q.device)
    kv_heads = keys.shape[2]
    group = q.shape[1] // kv_heads
    for request, first_row, end_row in batch.tiles.tolist():
        rows = slice(first_row // group, end_row // group)
        queries = q[rows].float().unflatten(1, (kv_heads, -1)) * scale
        # A token that sees no key must not bring in slots that were never stored.
        lo, hi = batch.lo[rows], batch.hi[rows]
        key_end = int(hi.where(lo < hi, 0).max())
        for key in range(int(lo.where(lo < hi, key_end).min()), key_end, _TILE_KEYS):
            j = torch.arange(key, min(key + _TILE_KEYS, key_end), device=q.device)
            slots = batch.page_table[request, j // PAGE], j % PAGE
            scores = torch.einsum("tkgd,jkd->tkgj", queries, keys[slots].float()).flatten(1, 2)
            scores = adjusted(scores, batch, request, rows, j)
            part_lse = scores.logsumexp(-1)
            weights = _weights(scores, part_lse[..., None]).unflatten(1, (kv_heads, -1))
            part = torch.einsum("tkgj,jkd->tkgd", weights, values[slots].float()).flatten(1, 2)
            out[rows], lse[rows] = merge(out[rows], lse[rows], part, part_lse)
    return out.to(q.dtype), lse


def attend_blocks(
    q: Tensor, keys: Tensor, values: Tensor, batch: PreparedBounds, chosen: BlockList, scale: float
) -> tuple[Tensor, Tensor]:
    out = torch.zeros(q.shape, dtype=torch.float32, device=q.device)
    lse = torch.full(q.shape[:2], -math.inf, dtype=torch.float32, device=q.device)
    kv_heads, heads = keys.shape[2], q.shape[1]
    for index, first in enumerate(range(0, len(q), chosen.query_block)):
        rows, request = slice(first, first + chosen.query_block), int(batch.tiles[first, 0])
        start, end = int(batch.lo[rows].min()), int(batch.hi[rows].max())
        if start >= end:
            continue
        j = torch.arange(start, end, device=q.device)
        is_listed = listed(chosen, index, j, end)
        slots = batch.page_table[request, j // PAGE], j % PAGE
        queries = q[rows].float().unflatten(1, (kv_heads, -1)) * scale
        scores = torch.einsum("tkgd,jkd->tkgj", queries, keys[slots].float()).flatten(1, 2)
        scores = adjusted(scores, batch, request, rows, j)
        scores.masked_fill_(~is_listed.repeat_interleave(heads // len(is_listed), 0), -math.inf)
        lse[rows] = scores.logsumexp(-1)
        weights = _weights(scores, lse[rows, :, None]).unflatten(1, (kv_heads, -1))
        out[rows] = torch.einsum("tkgj,jkd->tkgd", weights, values[slots].float()).flatten(1, 2)
    return out.to(q.dtype), lse


def top_blocks(q: Tensor, summaries: Tensor, batch: PreparedBounds, key_block: int, count: int) -> BlockList:
    blocks = torch.zeros(len(q), 1, count, dtype=torch.int32, device=q.device)
    counts = torch.zeros_like(blocks[:, :, 0])
    signed = torch.stack([q.float().clamp(max=0).sum(1), q.float().clamp(min=0).sum(1)], 1)
    for token, (lo, hi) in enumerate(zip(batch.lo.tolist(), batch.hi.tolist(), strict=True)):
        if lo < hi:
            last = (hi - 1) // key_block
            others = torch.arange(last - 1, lo // key_block - 1, -1, device=q.device)
            pages = batch.page_table[batch.tiles[token, 0], others * key_block // PAGE]
            bounds = (summaries[pages, others % (PAGE // key_block)].float() * signed[token]).sum((1, 2))
            best = others[bounds.argsort(descending=True, stable=True)[: count - 1]]
            blocks[token, 0, : len(best) + 1] = F.pad(best, (0, 1), value=last)
            counts[token] = len(best) + 1
    return BlockList(blocks, counts, 1, key_block)


def weight_sums(
    q: Tensor, lse: Tensor, keys: Tensor, rows: KeyBounds, batch: PreparedBounds, scale: float
) -> Tensor:
    count, kv_heads = int(rows.hi.max()), rows.kv_heads
    sums = lse.new_zeros(kv_heads, count)
    for first in range(0, len(q), TILE_TOKENS):
        tokens = slice(first, first + TILE_TOKENS)
        queries, key_end = (
            q[tokens].float().unflatten(1, (kv_heads, -1)) * scale,
            int(rows.hi[tokens].max()),
        )
        for key in range(int(rows.lo[tokens].min()), key_end, _TILE_KEYS):
            j = torch.arange(key, end := min(key + _TILE_KEYS, key_end), device=q.device)
            k = keys[batch.page_table[0, j // PAGE], j % PAGE].float()
            scores = torch.einsum("tkgd,jkd->tkgj", queries, k).flatten(1, 2)
            weights = _weights(adjusted(scores, batch, 0, tokens, j), lse[tokens, :, None])
            sums[:, key:end] += weights.unflatten(1, (kv_heads, -1)).sum((0, 2))
    return sums


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    lse = torch.logaddexp(lse_a, lse_b)
    out = _weights(lse_a, lse)[..., None] * out_a + _weights(lse_b, lse)[..., None] * out_b
    return out.to(out_a.dtype), lse


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def listed(chosen: BlockList, index: int, j: Tensor, end: int) -> Tensor:
    """[lists, keys]: whether the lists of one block of queries hold each of the keys `j`, all below `end`."""
    blocks, counts = chosen.blocks[index].long(), chosen.counts[index, :, None]
    spare = (end - 1) // chosen.key_block + 1
    blocks = blocks.where(torch.arange(blocks.shape[1], device=j.device) < counts, spare)
    is_listed = j.new_zeros(len(blocks), spare + 1, dtype=torch.bool)
    return is_listed.scatter_(1, blocks.clamp(max=spare), True)[:, j // chosen.key_block]


def adjusted(scores: Tensor, batch: PreparedBounds, request: int, rows: slice, j: Tensor) -> Tensor:
    """Scores [tokens, heads, keys] after the soft cap, ALiBi and the bounds."""
    scores = capped(scores, batch.softcap)
    if alibi := batch.alibi:
        key_positions = j if alibi.key_positions is None else alibi.key_positions[request, j]
        scores -= alibi.slopes[request, :, None] * (alibi.query_positions[rows, None, None] - key_positions)
    return scores.masked_fill_(
        (j < batch.lo[rows, None, None]) | (j >= batch.hi[rows, None, None]), -math.inf
    )


def _weights(scores: Tensor, lse: Tensor) -> Tensor:
    # An empty row would give exp(-inf + inf).
    return (scores - lse.masked_fill(lse == -math.inf, 0)).exp()
