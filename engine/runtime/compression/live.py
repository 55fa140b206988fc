"""The entries of one request in one layer that a method still changes after the boundary.

They are the recent ones under a codec, and all under eviction that goes on. Where keys are chosen among live
entries, all are live too. They are plain tensors, and attention over them is plain PyTorch. The tokens pass
in order, so chunks change nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.methods.codecs.codec import Codec, Rounding
from engine.methods.compression import Compression
from engine.methods.positions.values import PlanValues
from engine.methods.selection.rule import DecodeInput, DecodeRule
from engine.model.config import AttentionSpec
from engine.model.inputs import Stopwatch
from engine.model.layers.sinks import share_of_keys
from engine.runtime.compression.entries import NO_TOKEN, BandQueries, Entries, attention_scores, band_queries
from engine.runtime.inspection.probe import AttentionProbe
from engine_kernels.reference import Backend

_TOKENS_AT_ONCE = 128
_MOST_EVICTED = 16  # entries in each head that stay in the tensors, marked, before those are packed


@dataclass
class LiveEntries:
    """Each head's entries are in order, and end in the last column. Shorter heads begin with padding."""

    compression: Compression
    spec: AttentionSpec
    backend: Backend
    slopes: Tensor | None
    sinks: Tensor | None
    entries: Entries  # [KV heads, columns]
    largest: tuple[Tensor, Tensor]  # the magnitudes that a codec is told, for keys and for values
    rule: DecodeRule | None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)  # of choosing keys
    _uncut: int = 0  # tokens since the last cut
    _evicted: int = 0  # by head, since the tensors were packed

    def for_request(self, stopwatch: Stopwatch) -> "LiveEntries":
        """A copy to change. It can share the tensors, since `attend` first makes new ones."""
        return replace(self, stopwatch=stopwatch)

    def round_context(self) -> None:
        """Rounds what the first token after the boundary sees rounded."""
        boundary, codec, columns = self.compression.boundary, self._codec, self.entries.keys.shape[1]
        self._round_keys(0, columns - (boundary % codec.residual if codec.residual else 0))
        self._round_values(0, columns - codec.residual)

    def attend(
        self,
        values: PlanValues,
        queries: Sequence[Tensor],
        keys: Sequence[Tensor],
        v: Tensor,
        probe: AttentionProbe | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Takes in the tokens of `values`, and returns their output and log-sum-exp over these entries."""
        bands, column = band_queries(values, queries, self.backend), self.entries.keys.shape[1]
        self._append(values, keys, v)
        parts, token = [], values.start
        while token < values.end:
            end = min(values.end, *(token + each - token % each for each in self._periods))
            rows = [band.rows(token - values.start, end - values.start) for band in bands]
            parts.append(self._attend_run(rows, token, column, probe))
            column, token = column + end - token, end
        self._pack()
        out, lse = (torch.cat(each) for each in zip(*parts, strict=True))
        return out.to(v.dtype), lse

    @property
    def _codec(self) -> Codec:
        assert self.compression.codec
        return self.compression.codec

    @property
    def _periods(self) -> list[int]:
        """Entries change only at the multiples of these, apart from a codec's values."""
        codec, rolling = self.compression.codec, self.compression.rolling
        return [
            each for each in (_TOKENS_AT_ONCE, codec and codec.residual, rolling and rolling.every) if each
        ]

    def _append(self, values: PlanValues, keys: Sequence[Tensor], v: Tensor) -> None:
        tokens = torch.arange(values.start, values.end, dtype=torch.int32, device=v.device)
        positions = self.backend.upload(torch.from_numpy(np.stack(values.key_positions, 1, dtype=np.float32)))
        alike = (
            x.expand(v.shape[1], *x.shape) for x in (tokens, positions, torch.zeros_like(positions[:, 0]))
        )
        new = Entries(torch.stack(list(keys), 2).transpose(0, 1), v.transpose(0, 1), *alike)
        self.entries = Entries(*(torch.cat(pair, 1) for pair in zip(self.entries, new, strict=True)))

    def _attend_run(
        self, bands: Sequence[BandQueries], token: int, column: int, probe: AttentionProbe | None
    ) -> tuple[Tensor, Tensor]:
        """For a run of tokens between two changes. The first is `token`, and its entry is in `column`."""
        count, codec = len(bands[0].q), self.compression.codec
        end = column + count
        if codec and not codec.residual:
            self._round_keys(column, end)
            self._round_values(column, end)
        seen = self.entries.first_columns(end)
        scores = attention_scores(bands, seen, self.spec, self.slopes)
        if self.rule:
            with self.stopwatch:
                reads = self.rule.reads(
                    DecodeInput(token, column, bands[0].q, seen.keys[:, :, 0], seen.tokens, scores)
                )
            scores.masked_fill_(~reads, -math.inf)
        if probe:
            probe.see_live(token, scores, seen.tokens)
        weights, lse = scores.softmax(-1), scores.logsumexp(-1)
        out = (weights.flatten(1, 2) @ seen.values.float()).unflatten(1, (-1, count))
        if codec and (residual := codec.residual):
            # One value is rounded after each token, so a later token of the run sees more of them rounded.
            due = slice(column - residual, end - residual)
            exact = seen.values[:, due].to(torch.float32, copy=True)
            self._round_values(due.start, due.stop)
            out += weights[..., due].tril(-1) @ (seen.values[:, due] - exact)[:, None]
            if (token + count) % residual == 0:
                self._round_keys(end - residual, end)
        if rolling := self.compression.rolling:
            if self.sinks is not None:  # all the entries are live, so `lse` is the layer's
                weights = weights * share_of_keys(lse, self.sinks.view(len(lse), -1, 1))[..., None]
            seen.received.add_(weights.mean(1).sum(1))
            self._uncut += count
            if (token + count) % rolling.every == 0:
                self._cut(seen, token + count)
        return out.flatten(0, 1).transpose(0, 1), lse.flatten(0, 1).T

    def _cut(self, seen: Entries, length: int) -> None:
        """Evicts as many entries of each head as have come since the last cut. In a tie, the later stays."""
        rule, rolling = self.compression.eviction, self.compression.rolling
        assert rule
        assert rolling
        scores = seen.received / (length - seen.tokens) if rolling.normalize else seen.received
        stays = (seen.tokens == NO_TOKEN) | (seen.tokens >= length - rule.keeps_last)
        scores = scores.masked_fill(stays, math.inf)
        lowest = scores.argmin(1, keepdim=True) if self._uncut == 1 else scores.argsort(dim=1, stable=True)
        seen.tokens.scatter_(1, lowest[:, : self._uncut], NO_TOKEN)
        self._evicted, self._uncut = self._evicted + self._uncut, 0

    def _pack(self) -> None:
        """Drops evicted entries. Those that a codec has yet to round stay, since their places matter."""
        recent = self.compression.codec.residual if self.compression.codec else 0
        if (count := self._evicted - recent) < _MOST_EVICTED:
            return
        is_held = self.entries.tokens != NO_TOKEN
        is_held[:, is_held.shape[1] - recent :] = True
        order = is_held.byte().argsort(dim=1, stable=True)[:, count:]
        heads = torch.arange(len(order), device=order.device)[:, None]
        self.entries, self._evicted = self.entries.map(lambda x: x[heads, order]), recent

    def _round_keys(self, start: int, end: int) -> None:
        for keys in self.entries.keys.unbind(2):
            _round(self._codec.keys, keys[:, start:end], self.largest[0])

    def _round_values(self, start: int, end: int) -> None:
        _round(self._codec.values, self.entries.values[:, start:end], self.largest[1])


def _round(rounding: Rounding | None, x: Tensor, largest: Tensor) -> None:
    if rounding and x.shape[1]:
        x.copy_(rounding(x.float(), largest))


def by_head(
    entries: Entries, counts: NDArray[np.int64], compression: Compression, backend: Backend
) -> tuple[Entries, NDArray[np.bool_]]:
    """Lays a list of entries out for `LiveEntries`, and says which columns of each head are no padding."""
    columns = int(counts.max())
    if codec := compression.codec:
        # The first column's place must begin a group of keys.
        columns = max(columns, codec.residual)
        columns += (compression.boundary - columns) % codec.key_group
    ranks = np.arange(columns) - (columns - counts)[:, None]
    # Padding repeats a head's first entry, and so changes the range of no group.
    padded = entries.picked((counts.cumsum() - counts)[:, None] + ranks.clip(min=0), backend)
    padded.tokens.masked_fill_(backend.upload(torch.from_numpy(ranks < 0)), NO_TOKEN)
    return padded, ranks >= 0
