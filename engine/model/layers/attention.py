"""The attention mixer: project, store the new keys and values, attend once for each band, and merge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeAlias

import torch
from torch import Tensor

from engine.errors import InputError
from engine.methods.plugins import explain
from engine.methods.positions.attention_input import AttentionInput
from engine.model.config import AttentionSpec
from engine.model.inputs import AttentionMetadata, CustomCall, LayerCache, LayerMemory, LayerMetadata, Probe
from engine.model.layers.by_kv_head import attend_kept, attend_selected, store_selected
from engine.model.layers.norm import JointNorm, normed
from engine.model.layers.sinks import WatchedSoftmax, share_of_keys
from engine_kernels.contract import AttentionCall, Linear, Norm, Rotation
from engine_kernels.reference import Backend

_CUSTOM_QUERIES = 128  # in one call of a method's attention function, which may well build queries x keys

NewEntries: TypeAlias = tuple[Sequence[Tensor], Tensor]  # a step's rotated keys, by copy, and its values


@dataclass(frozen=True)
class Attention:
    spec: AttentionSpec
    local_heads: int
    local_kv_heads: int
    qkv: Linear
    qk_norms: list[Norm]  # none, or one for q and one for k
    out: Linear
    joint_qk_norms: Sequence[JointNorm] = ()  # none, or one for q and one for k
    v_norm: Norm | None = None
    sinks: Tensor | None = None  # float32, for each of this rank's heads
    output_gate: Linear | None = None

    def __call__(self, ops: Backend, x: Tensor, metadata: LayerMetadata, cache: LayerMemory) -> Tensor | None:
        """Stores every row's key and value. Returns the output of the rows with a query, if any has one."""
        assert isinstance(metadata, AttentionMetadata)
        assert isinstance(cache, LayerCache)
        if metadata.observed and metadata.observed.is_stored:
            q, new_entries = _only(metadata.query_rows, metadata.observed.q), None
        else:
            q, new_entries = self._store(ops, x, metadata, cache)
        if not len(q):
            return None
        out = attend(ops, q, metadata, cache, self.spec.scale, self.q_norm, new_entries, self.sinks)
        if self.output_gate:
            x = _only(metadata.query_rows, x)
            out = ops.linear(x, self.output_gate).sigmoid_().view(out.shape).mul_(out)
        return ops.linear(out.flatten(1), self.out)

    def _store(
        self, ops: Backend, x: Tensor, metadata: AttentionMetadata, cache: LayerCache
    ) -> tuple[Tensor, NewEntries | None]:
        """Returns the query rows' queries, and the new entries if any call keeps them outside this cache."""
        q, k, v = self._project(ops, x, None if metadata.observed else metadata.query_rows)
        k_norm = self.qk_norms[1] if self.qk_norms else None
        store(ops, k, v, metadata, cache, k_norm)
        if metadata.observed:
            q = _only(metadata.query_rows, metadata.observed.q.copy_(q))
        if not (metadata.live_calls or metadata.selected_calls):
            return q, None
        keys = [ops.rotate(k, each, k_norm) for each in metadata.key_rotations]
        for call in metadata.selected_calls:
            store_selected(ops, keys, v, call)
        return q, (keys, v)

    @property
    def q_norm(self) -> Norm | None:
        return self.qk_norms[0] if self.qk_norms else None

    def _project(self, ops: Backend, x: Tensor, query_rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        size = self.spec.head_dim
        width = self.local_heads * size
        # In the last layer of a prefill, few rows or none have a query.
        if query_rows is not None and 4 * len(query_rows) <= len(x):
            q, kv = ops.linear(_only(query_rows, x), self.qkv)[:, :width], ops.linear_from(x, self.qkv, width)
        else:
            qkv = ops.linear(x, self.qkv)
            q, kv = _only(query_rows, qkv[:, :width]), qkv[:, width:]
        if clip := self.spec.qkv_clip:
            q, kv = q.clamp_(-clip, clip), kv.clamp_(-clip, clip)
        q = q.unflatten(1, (self.local_heads, size))
        k, v = kv.unflatten(1, (2, self.local_kv_heads, size)).unbind(1)
        if self.joint_qk_norms:
            q, k = (norm(ops, each) for norm, each in zip(self.joint_qk_norms, (q, k), strict=True))
        return q, k, normed(ops, v, self.v_norm) if self.v_norm else v


def _only(rows: Tensor | None, x: Tensor) -> Tensor:
    return x if rows is None else x.index_select(0, rows)


def store(
    ops: Backend,
    k: Tensor,
    v: Tensor,
    metadata: AttentionMetadata,
    cache: LayerCache,
    norm: Norm | None = None,
) -> None:
    ops.store_values(cache.values, metadata.slot_mapping, v)
    for keys, rotation in zip(cache.keys, metadata.key_rotations, strict=True):
        ops.store_keys(keys, metadata.slot_mapping, k, rotation, norm)


def attend(
    ops: Backend,
    q: Tensor,
    metadata: AttentionMetadata,
    cache: LayerCache,
    scale: float,
    norm: Norm | None = None,
    new_entries: NewEntries | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    gain, by_band = metadata.head_gain, []
    merged: tuple[Tensor, Tensor] | None = None

    def add(part: tuple[Tensor, Tensor]) -> None:
        nonlocal merged
        merged = ops.merge(*merged, *part) if merged else part

    for band, kept in zip_longest(metadata.bands, metadata.kept_calls):
        queries, pages = rotated_queries(ops, q, band.rotation, norm, gain), cache.keys[band.key_copy]
        if band.blocks:
            add(ops.attend_blocks(queries, pages, cache.values, band.bounds, band.blocks, scale))
        elif not metadata.only_selected:
            add(ops.attend(queries, pages, cache.values, band.bounds, scale))
        for probe in metadata.probes:
            probe.see_pages(AttentionCall(queries, pages, cache.values, band.bounds, band.blocks))
        if kept:
            add(attend_kept(ops, queries, kept, scale, metadata.probes))
        by_band += [(band.key_copy, queries)] if new_entries else []  # else they are freed at once
    for selected in metadata.selected_calls:
        add(attend_selected(ops, by_band, selected, scale, metadata.probes))
    out, lse = merged or (torch.empty_like(q), q)
    if new_entries:
        keys, v = new_entries
        for live in metadata.live_calls:
            rows = live.rows
            own = [by_band[band][1][rows] for band in live.bands], [k[rows] for k in keys], v[rows]
            out[rows], lse[rows] = ops.merge(out[rows], lse[rows], *live.attend(*own))
    if merged and sinks is not None:
        out *= share_of_keys(lse, sinks)[:, :, None]
    for call in metadata.custom_calls:
        rows = slice(call.first_row, call.first_row + len(call.bounds.lo))
        queries = rotated_queries(ops, q[rows], call.rotation, norm, None if gain is None else gain[rows])
        own_probe = next((each for each in metadata.probes if each.first_row == call.first_row), None)
        out[rows] = _call_custom(ops, queries, call, cache, scale, sinks, own_probe)
    if metadata.observed and metadata.observed.lse is not None:
        metadata.observed.lse.copy_(lse)
    return out


def rotated_queries(
    ops: Backend, q: Tensor, rotation: Rotation, norm: Norm | None, head_gain: Tensor | None
) -> Tensor:
    queries = ops.rotate(q, rotation, norm)
    return queries if head_gain is None else (queries * head_gain).to(q.dtype)


def _call_custom(
    ops: Backend,
    q: Tensor,
    call: CustomCall,
    cache: LayerCache,
    scale: float,
    sinks: Tensor | None,
    probe: Probe | None,
) -> Tensor:
    """Hands a method's function dense tensors. Its request keeps every page, so key j is token j."""
    bounds, (tokens, heads, head_dim) = call.bounds, q.shape
    table = ops.upload(torch.tensor(bounds.pages[0]))
    end = call.first_token + tokens
    entries = ops.read_pages(cache.keys[0], cache.values, table, end, head_dim)
    outputs = []
    for first in range(0, tokens, _CUSTOM_QUERIES):
        rows = slice(first, min(first + _CUSTOM_QUERIES, tokens))
        j = torch.arange(call.first_token + rows.stop)
        bias = torch.zeros(())
        if alibi := bounds.alibi:
            key_positions = j if alibi.key_positions is None else alibi.key_positions[0, j]
            bias = -alibi.slopes[0, :, None, None] * (alibi.query_positions[rows, None] - key_positions)
        bias = bias.where((j >= bounds.lo[rows, None]) & (j < bounds.hi[rows, None]), -math.inf)
        i, j, bias = map(ops.upload, (j[call.first_token + first :, None], j, bias))
        queries = q[rows].float().transpose(0, 1)
        # Copied for each call, so that a change in place cannot reach the next one.
        k, v = (
            each[: len(j)].float().repeat_interleave(heads // bounds.kv_heads, dim=1).transpose(0, 1)
            for each in entries
        )
        softmax = WatchedSoftmax(sinks)
        given = AttentionInput(queries, k, v, i, j, scale, bounds.softcap, bias, softmax=softmax)
        try:
            out = probe.call_custom(call.function, given) if probe else call.function(given)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(f"a method's attention function failed: {explain(error)}") from error
        if getattr(out, "shape", None) != queries.shape:
            raise InputError(f"an attention function must return a tensor shaped as q, {list(queries.shape)}")
        if sinks is not None and not softmax.was_called:
            raise InputError(
                "the model has attention sinks, so an attention function must use x.softmax(scores)"
            )
        outputs.append(out.transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)
