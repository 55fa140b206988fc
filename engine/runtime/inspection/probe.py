"""Measures the attention of a few tokens in one layer, from the very arguments that the kernels are given.

A token's attention is merged from parts: bands, lists of blocks, kept entries, live entries and a learned
sink. Each part is reduced to a few numbers for each head, and those are merged by log-sum-exp, as the outputs
are. So no row of weights outlasts its part.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.cache.block_table import BlockTable
from engine.methods.positions.attention_input import AttentionInput
from engine.model.decoder import Decoder
from engine.runtime.batch import AttentionRow
from engine.runtime.planner import MAX_LENGTH
from engine_kernels.contract import AttentionCall

log = logging.getLogger(__name__)

SINK_KEYS = 4  # as in StreamingLLM
# The columns of a row's mass. A key at the distance d is in FIRST_BIN + d.bit_length(), unless it is a sink.
LEARNED_SINK, SINKS, FIRST_BIN = range(3)
COLUMNS = FIRST_BIN + MAX_LENGTH.bit_length()
_KEYS_AT_ONCE = 4096
_ALL_HEADS = slice(None)


class ChunkPlace(NamedTuple):
    """Where one chunk's queries are in a step, and where its keys are in one layer's cache."""

    tokens: range
    block_table: BlockTable
    first_row: int = 0
    number: int = 0  # among the step's chunks
    num_chunks: int = 1
    # Of a compressed context: its length, and its entries as `KeptLayer` has them.
    boundary: int = 0
    first_slot: int = 0
    order: NDArray[np.int64] = np.empty(0, np.int64)


class _Row:
    """One token's attention over the parts so far, for each of this rank's heads, in float64."""

    def __init__(self, token: int, heads: int, device: torch.device, counts_keys: bool) -> None:
        self.token = token
        self.lse = torch.full((heads,), -math.inf, dtype=torch.float64, device=device)
        self.entropy, self.mass = torch.zeros_like(self.lse), self.lse.new_zeros(heads, COLUMNS)
        self.readers = self.lse.new_zeros(token + 1) if counts_keys else None  # heads, for each key

    def add_scores(self, heads: slice, scores: Tensor, keys: Tensor) -> None:
        """`scores` is [heads, keys], and `keys` has the token of each key."""
        scores = scores.double()
        lse = scores.logsumexp(1)
        self.add_weights(heads, _shares(scores, lse[:, None]), lse, keys, scores > -math.inf)

    def add_weights(self, heads: slice, weights: Tensor, lse: Tensor, keys: Tensor, is_read: Tensor) -> None:
        # The exponent of a whole number is its bit length.
        bins = FIRST_BIN + (self.token - keys).double().frexp().exponent
        columns = bins.where(keys >= SINK_KEYS, SINKS)
        mass = weights.new_zeros(len(weights), COLUMNS).index_add_(1, columns, weights)
        self._merge(heads, lse, torch.special.entr(weights).sum(1), mass)
        if self.readers is not None:
            # Evicted entries and later tokens are among a live part's keys, and nothing reads them.
            self.readers.index_add_(0, keys.clamp(0, self.token), is_read.sum(0).double())

    def add_learned_sink(self, score: Tensor) -> None:
        mass = torch.zeros_like(self.mass)
        mass[:, LEARNED_SINK] = 1
        self._merge(_ALL_HEADS, score.double(), torch.zeros_like(self.entropy), mass)

    def _merge(self, heads: slice, lse: Tensor, entropy: Tensor, mass: Tensor) -> None:
        total = self.lse[heads].logaddexp(lse)
        old, new = _shares(self.lse[heads], total), _shares(lse, total)
        between_parts = torch.special.entr(old) + torch.special.entr(new)
        self.entropy[heads] = old * self.entropy[heads] + new * entropy + between_parts
        self.mass[heads] = old[:, None] * self.mass[heads] + new[:, None] * mass
        self.lse[heads] = total


def _shares(scores: Tensor, lse: Tensor) -> Tensor:
    """Zeros where a head has no key."""
    return (scores - lse.masked_fill(lse == -math.inf, 0)).exp()


class AttentionProbe:
    """The `Probe` of one chunk. `attention_at` are all the tokens that its request measures."""

    def __init__(self, decoder: Decoder, layer: int, attention_at: Sequence[int], place: ChunkPlace) -> None:
        self._decoder, self._layer, self._place, self.first_row = decoder, layer, place, place.first_row
        self._mixer = mixer = decoder.attention(layer)
        self._group = mixer.local_heads // mixer.local_kv_heads
        # A compressed context's last token is fed again, but it attended when the context was prefilled.
        tokens = (token for token in attention_at if token in place.tokens and token >= place.boundary)
        self._rows = [
            _Row(token, mixer.local_heads, decoder.backend.device, token == attention_at[-1])
            for token in tokens
        ]
        self._needs_learned_sink = mixer.sinks is not None

    def see_pages(self, call: AttentionCall) -> None:
        if self._rows:
            keys = self._upload(self._place.block_table.token_indices())
            for row, j, scores in self._scores(call, self._place.number, 0, self._mixer.local_kv_heads):
                row.add_scores(_ALL_HEADS, scores, keys[j])

    def see_kept(self, call: AttentionCall) -> None:
        """A key is a slot of the pool."""
        place = self._place
        for row, _, heads, j, scores in self._scores_by_kv_head(call):
            keys = place.order[j.cpu().numpy() - place.first_slot] % place.boundary
            row.add_scores(heads, scores, self._upload(keys))

    def see_selected(self, call: AttentionCall) -> None:
        """A key is a token, except that a head's kept entries take the places just before the boundary."""
        boundary, order = self._place.boundary, self._place.order
        for row, kv_head, heads, j, scores in self._scores_by_kv_head(call):
            keys, end = j.cpu().numpy().copy(), order.searchsorted((kv_head + 1) * boundary)
            is_kept = keys < boundary
            keys[is_kept] = order[end - boundary + keys[is_kept]] % boundary
            row.add_scores(heads, scores, self._upload(keys))

    def see_live(self, first_token: int, scores: Tensor, keys: Tensor) -> None:
        """`scores` is [KV heads, query heads of each, tokens, entries], and `keys` [KV heads, entries]."""
        for row in self._rows_among(first_token, scores.shape[2]):
            for kv_head, (of_head, own_keys) in enumerate(zip(scores, keys, strict=True)):
                row.add_scores(self._heads_of(kv_head), of_head[:, row.token - first_token], own_keys.long())

    def call_custom(self, function: Callable[[AttentionInput], Tensor], x: AttentionInput) -> Tensor:
        """Calls a method's own attention function, which keeps its weights to itself.

        A key's weight is then how far the output moves with the key's value. Every call of the request is
        outside inference mode, since the function's state passes from each to the next.
        """
        first = int(x.i[0])
        rows = self._rows_among(first, len(x.i))
        with torch.inference_mode(False), torch.set_grad_enabled(bool(rows)):
            shift = torch.zeros(*x.v.shape[:2], 1, device=x.v.device, requires_grad=True)
            q, k, i, j, bias = (each.clone() for each in (x.q, x.k, x.i, x.j, x.bias))
            out = function(replace(x, q=q, k=k, v=x.v + shift, i=i, j=j, bias=bias))
            if getattr(out, "shape", None) != x.q.shape:
                return out  # the layer says what is wrong with it
            for row in rows:
                weights = _derivative(out[:, row.token - first], shift)
                with torch.inference_mode():
                    self._add_custom(row, weights, x, out[:, row.token - first].detach())
        return out.detach()

    def rows(self) -> list[AttentionRow]:
        """Once the layer has run. Every rank must ask, and each gets all the model's heads."""
        tp, spec, found = self._decoder.tp, self._mixer.spec, []
        for row in self._rows:
            if self._needs_learned_sink and self._mixer.sinks is not None:
                row.add_learned_sink(self._mixer.sinks)
            table = row.mass.new_zeros(spec.heads, 1 + COLUMNS, dtype=torch.float32)
            table[tp.shard(spec.heads)] = torch.cat([row.entropy[:, None], row.mass], 1).float()
            values = tp.all_reduce(table).cpu().numpy()
            read = None if row.readers is None else tp.all_reduce(row.readers.float()).cpu().numpy()
            shares = None if read is None else read / np.float32(spec.heads)
            found.append(AttentionRow(self._layer, row.token, values[:, 0], values[:, 1:], shares))
        return found

    def _add_custom(self, row: _Row, weights: Tensor, x: AttentionInput, out: Tensor) -> None:
        error = ((weights[:, None] @ x.v)[:, 0] - out).abs().max()
        if not (error <= 1e-3 * x.v.abs().max() and weights.min() >= 0):
            log.warning(
                "The output of a method's attention function is no sum of x.v under weights of 0 or more, "
                "so its attention cannot be measured, and is given as NaN."
            )
            for each in (row.entropy, row.mass, row.readers):
                if each is not None:
                    each.fill_(math.nan)
            return
        weights, keys = weights[:, : row.token + 1].double(), x.j[: row.token + 1]
        row.add_weights(_ALL_HEADS, weights, torch.zeros_like(row.lse), keys, weights > 0)
        if self._mixer.sinks is not None:  # `x.softmax` has given the sink what the keys lack
            rest = (1 - weights.sum(1)).clamp(min=0)
            row.mass[:, LEARNED_SINK] = rest
            row.entropy += torch.special.entr(rest)
            self._needs_learned_sink = False

    def _scores(
        self, call: AttentionCall, request: int, offset: int, kv_heads: int
    ) -> Iterator[tuple[_Row, Tensor, Tensor]]:
        """Each row with a run of its keys, and their scores. The step's tokens begin at the row `offset`."""
        backend, place = self._decoder.backend, self._place
        for row in self._rows:
            token = offset + place.first_row + row.token - place.tokens.start
            lo, hi = int(call.bounds.lo[token]), int(call.bounds.hi[token])
            for first in range(lo, hi, _KEYS_AT_ONCE):
                j = torch.arange(first, min(first + _KEYS_AT_ONCE, hi), device=backend.device)
                yield row, j, backend.token_scores(call, request, token, j, kv_heads, self._mixer.spec.scale)

    def _scores_by_kv_head(self, call: AttentionCall) -> Iterator[tuple[_Row, int, slice, Tensor, Tensor]]:
        """For a call that has the step's chunks once for each KV head in turn."""
        place, kv_heads = self._place, self._mixer.local_kv_heads
        for kv_head in range(kv_heads):
            request, offset = kv_head * place.num_chunks + place.number, kv_head * len(call.q) // kv_heads
            for row, j, scores in self._scores(call, request, offset, kv_heads=1):
                yield row, kv_head, self._heads_of(kv_head), j, scores

    def _heads_of(self, kv_head: int) -> slice:
        return slice(kv_head * self._group, (kv_head + 1) * self._group)

    def _rows_among(self, first_token: int, count: int) -> list[_Row]:
        return [row for row in self._rows if first_token <= row.token < first_token + count]

    def _upload(self, keys: NDArray[np.int64]) -> Tensor:
        return self._decoder.backend.upload(torch.from_numpy(keys.astype(np.int64)))


def _derivative(out: Tensor, shift: Tensor) -> Tensor:
    """[heads, keys]: of one token's output [heads, head size], by a shift of each key's whole value."""
    if not out.requires_grad:
        return torch.zeros_like(shift[:, :, 0])
    [found] = torch.autograd.grad(out.mean(1).sum(), shift, retain_graph=True, materialize_grads=True)
    return found[:, :, 0]
