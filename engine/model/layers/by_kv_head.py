"""Attention over pages of one KV head, where each head of each request is a sequence of its own."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from engine.model.inputs import BlockChoice, KeptCall, LayerCache, Probe, SelectedCall
from engine_kernels.contract import PAGE, AttentionCall, BlockList, Rotation
from engine_kernels.reference import Backend


def attend_kept(
    ops: Backend, q: Tensor, call: KeptCall, scale: float, probes: Sequence[Probe]
) -> tuple[Tensor, Tensor]:
    q = _by_kv_head(q, call.kv_heads)
    for probe in probes:
        probe.see_kept(AttentionCall(q, call.keys, call.values, call.bounds))
    return _by_token(*ops.attend(q, call.keys, call.values, call.bounds, scale), call.kv_heads)


def store_selected(ops: Backend, keys: Sequence[Tensor], v: Tensor, call: SelectedCall) -> None:
    """`keys` are rotated, and by key copy."""
    *keys, v = (_by_kv_head(each, call.kv_heads) for each in (*keys, v))
    store_rotated(ops, call.cache, call.slot_mapping, keys, v)


def attend_selected(
    ops: Backend,
    queries: Sequence[tuple[int, Tensor]],
    call: SelectedCall,
    scale: float,
    probes: Sequence[Probe],
) -> tuple[Tensor, Tensor]:
    """`queries` are by band, each with the key copy that it reads."""
    cache, heads = call.cache, call.kv_heads
    by_band = [(cache.keys[copy], _by_kv_head(q, heads)) for copy, q in queries]
    chosen = _choose(ops, by_band[0][1], cache, call.choice) if call.choice else None
    parts = []
    for band, bounds in call.parts:
        pages, q = by_band[band]
        for probe in probes:
            probe.see_selected(AttentionCall(q, pages, cache.values, bounds, chosen))
        if chosen:
            parts.append(ops.attend_blocks(q, pages, cache.values, bounds, chosen, scale))
        else:
            parts.append(ops.attend(q, pages, cache.values, bounds, scale))
    return _by_token(*reduce(lambda a, b: ops.merge(*a, *b), parts), heads)


def store_rotated(ops: Backend, cache: LayerCache, slots: Tensor, keys: Sequence[Tensor], v: Tensor) -> None:
    gain = torch.ones(len(slots), dtype=torch.float32, device=slots.device)
    no_angles = gain.new_empty(len(slots), 1, 0)
    for pages, k in zip(cache.keys, keys, strict=True):
        ops.store_keys(pages, slots, k, Rotation(no_angles, no_angles, gain))
    ops.store_values(cache.values, slots, v)


def summarised(keys: Tensor, size: int) -> Tensor:
    """[blocks, 2, head size]: each channel's least and largest value in each whole block of keys."""
    return torch.stack(keys[: len(keys) // size * size].unflatten(0, (-1, size)).aminmax(dim=1), 1)


def _choose(ops: Backend, q: Tensor, cache: LayerCache, choice: BlockChoice) -> BlockList:
    with choice.stopwatch:
        if (firsts := choice.completed) is not None:
            slots = (firsts[:, None] + torch.arange(choice.size, device=q.device)).flatten()
            k, _ = ops.read_entries(cache.keys[0], cache.values, slots, torch.zeros_like(slots), q.shape[2])
            choice.summaries[firsts // PAGE, firsts % PAGE // choice.size] = summarised(k, choice.size)
        return ops.top_blocks(q, choice.summaries, choice.bounds, choice.size, choice.count)


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    tokens, heads, size = x.shape
    if tokens > 1:  # a single token's heads are in order already, and each operation counts in its step
        x = x.view(tokens, kv_heads, -1, size).transpose(0, 1)
    return x.reshape(kv_heads * tokens, heads // kv_heads, size)


def _by_token(out: Tensor, lse: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    tokens, size = len(out) // kv_heads, out.shape[2]
    if tokens > 1:
        out, lse = (x.view(kv_heads, tokens, -1).transpose(0, 1) for x in (out, lse))
    return out.reshape(tokens, -1, size), lse.reshape(tokens, -1)
