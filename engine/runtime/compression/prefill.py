"""Prefills one context layer by layer, and has each of its methods compress a layer as soon as that ends.

So only one layer's cache is ever whole, and the methods that agree on positions share one prefill. A sparse
layer takes two passes: the first stores all keys, so that the second can choose among them.
"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.cache.block_table import BlockTable
from engine.cache.specs import CacheConfig, blocks_for
from engine.errors import InputError, NumericalError
from engine.methods.positions.values import evaluate
from engine.model.decoder import Decoder
from engine.model.inputs import AttentionMetadata, Observed
from engine.runtime.batch import ContextStep, StepOutput
from engine.runtime.cache_tensors import allocate_pages
from engine.runtime.compression.compressor import Compressor
from engine.runtime.compression.kept import KeptContext, KeptPool
from engine.runtime.compression.observed import ObservedLayer
from engine.runtime.compression.recurrent import RecurrentPrefill
from engine.runtime.compression.replay import largest_weights
from engine.runtime.inspection.probe import AttentionProbe, ChunkPlace
from engine.runtime.metadata import Span, attention_metadata
from engine.runtime.planner import Planner
from engine.runtime.selection.sparse_prefill import SparsePrefill


class ContextPrefill:
    def __init__(
        self,
        decoder: Decoder,
        planner: Planner,
        pools: Sequence[KeptPool],
        recurrent: RecurrentPrefill,
        step: ContextStep,
    ) -> None:
        self._recurrent = recurrent
        self._decoder, self._chunk_size, replays = decoder, step.chunk_size, step.replays
        self._tokens = tokens = step.chunks[0].tokens
        plans = {chunk.id: planner.plan(chunk.plan_key) for chunk in step.chunks}
        self._compressors = {id: Compressor(decoder, plan, pools) for id, plan in plans.items()}
        self._plan = max(plans.values(), key=lambda plan: plan.context_reach)
        self._residual, self._replays = self._embedded(tokens), replays
        self._replay_residuals = {
            size: [self._embedded(piece.tokens) for piece in replay.pieces]
            for size, replay in replays.items()
        }
        replayed = max((len(piece.tokens) for each in replays.values() for piece in each.pieces), default=0)
        self._end = max(self._plan.context_reach, len(tokens) + replayed)
        blocks, groups = tuple(range(blocks_for(len(tokens) + replayed))), self._plan.groups
        self._block_table = BlockTable(blocks, blocks)
        self._caches = allocate_pages(
            CacheConfig(groups, (len(blocks),) * len(groups), True), decoder.backend
        )
        # Of the context's chunks, by their tokens and queries. It serves while layers have one plan and spec.
        self._metadata: dict[tuple[range, int], AttentionMetadata] = {}
        self._metadata_is_for: object = None
        self._pairs = self._causal_pairs = self._selection_seconds = 0.0  # of the sparse layers
        self._attention_at = step.attention_at
        self.finished: dict[int, KeptContext] = {}

    def run_layer(self, index: int) -> StepOutput:
        output, config = StepOutput(), self._decoder.config
        is_attention = index in config.attention_layers
        hidden = self._attention_layer(index, output) if is_attention else self._recurrent_layer(index)
        if index == len(config.layers) - 1:
            density = self._pairs / self._causal_pairs if self._causal_pairs else None
            for context_id, compressor in self._compressors.items():
                compressor.context.last_hidden, compressor.context.state_slot = hidden, self._recurrent.slot
                self.finished[context_id] = compressor.context
                output.compressed[context_id] = compressor.outcome(density, self._selection_seconds)
        return output

    def _recurrent_layer(self, index: int) -> Tensor:
        """No method acts on it. Returns the last token's final state, if this is the last layer."""
        started = time.perf_counter()
        self._recurrent.run_context(index, self._residual, self._chunk_size)
        hidden = self._decoder.finish(self._residual[-1:], None)
        self._charge(self._compressors.values(), started)
        for size, pieces in self._replay_residuals.items():
            started = time.perf_counter()
            self._recurrent.run_replays(index, pieces, self._chunk_size)
            self._charge((each for each in self._compressors.values() if each.replay_piece == size), started)
        return hidden

    def _charge(self, compressors: Iterable[Compressor], started: float) -> None:
        """Waits for the device, and gives each method the whole time, as if it had run alone."""
        self._decoder.backend.download(self._residual[-1:, 0])()
        seconds = time.perf_counter() - started
        for compressor in compressors:
            compressor.seconds += seconds

    def _attention_layer(self, index: int, output: StepOutput) -> Tensor:
        """Each method compresses it. Returns the last token's final state, if this is the last layer."""
        decoder, started = self._decoder, time.perf_counter()
        plan, spec = self._plan.layers[index], decoder.config.attention_layers[index]
        if self._metadata_is_for != (id(plan), spec):
            values = evaluate(plan, 0, self._end, self._plan.key.context(decoder.config, index))
            self._span, self._metadata = Span(plan, values, self._block_table), {}
            self._metadata_is_for = id(plan), spec
        probes: list[AttentionProbe] = []
        x, hidden = self._prefill_layer(index, probes)
        if rows := [row for probe in probes for row in probe.rows()]:
            output.attention.update(dict.fromkeys(self._compressors, rows))
        self._charge(self._compressors.values(), started)
        for piece_size in self._replays:  # they must pass through the layers that are left alone too
            x.replay_attention(piece_size)
        for context_id, compressor in list(self._compressors.items()):
            started, own = time.perf_counter(), x.for_method()
            if compressor.replay_piece:
                own.replay_attention(compressor.replay_piece)  # charges it, even where it evicts nothing
            try:
                compressor.add(own)
            except (InputError, NumericalError) as error:  # a rule that fails concerns its own requests alone
                output.errors[context_id] = type(error)(str(error))
                del self._compressors[context_id]
                continue
            compressor.seconds += own.seconds_saved + time.perf_counter() - started
        return hidden

    def _prefill_layer(self, index: int, probes: list[AttentionProbe]) -> tuple[ObservedLayer, Tensor]:
        """Returns the layer as the methods read it, and the last token's state after it. Fills `probes`."""
        decoder, tokens, cache = self._decoder, self._tokens, self._caches[index]
        compression, observed = self._plan.compression, self._observed(index, len(tokens))
        rule = compression and compression.prefill_rule(index, decoder.config.long_range_layers)
        if rule:
            observed = replace(observed, lse=None)  # eviction rules are given dense attention's weights
        x = ObservedLayer(decoder, index, tokens, self._span, cache, observed.q, observed.lse, self._replay)
        if not rule:
            return x, self._run(index, self._residual, 0, observed, probes=probes)
        self._run(index, self._residual, 0, observed, attends=False)
        sparse = SparsePrefill(rule, x.for_method())
        hidden = self._run(
            index, self._residual, 0, replace(observed, is_stored=True), sparse=sparse, probes=probes
        )
        self._pairs += sparse.pairs
        self._causal_pairs += sparse.causal_pairs
        self._selection_seconds += sparse.seconds
        return x, hidden

    def _observed(self, index: int, count: int) -> Observed:
        """Room for so many tokens. The last layer skips most queries, so it has no log-sum-exps."""
        decoder, mixer = self._decoder, self._decoder.attention(index)
        q = self._residual.new_empty(
            count, mixer.local_heads, mixer.spec.head_dim, dtype=decoder.backend.dtype
        )
        return Observed(
            q, None if index == len(decoder.layers) - 1 else self._residual.new_empty(q.shape[:2])
        )

    def _embedded(self, tokens: Sequence[int]) -> Tensor:
        return self._decoder.embed(self._decoder.backend.upload(torch.tensor(tokens)))

    def _run(
        self,
        index: int,
        residual: Tensor,
        first: int,
        observed: Observed,
        attends: bool = True,
        sparse: SparsePrefill | None = None,
        probes: list[AttentionProbe] | None = None,
    ) -> Tensor:
        """Takes the tokens from `first` on through a layer, and changes their residual stream in place.

        Returns the last one's state after the layer. Unless `attends`, it only stores their keys and values.
        With `probes`, it adds one to that list for each chunk that has a token whose attention is measured.
        """
        decoder, layer, count = self._decoder, self._decoder.layers[index], len(residual)
        is_last = index == len(decoder.layers) - 1
        size = sparse.chunk_size(self._chunk_size) if sparse else self._chunk_size
        chunks = []
        # The metadata is kept. Made between the chunks' activations, it would fragment a CPU's heap.
        for start in range(0, count, size):
            tokens = range(first + start, first + min(start + size, count))
            is_measured = probes is not None and any(token in tokens for token in self._attention_at)
            # Of the last layer's outputs, only the last token's is needed.
            prunes = is_last and not is_measured
            num_queries = attends * (tokens.stop == first + count if prunes else len(tokens))
            metadata = self._chunk_metadata(index, tokens, num_queries)
            if is_measured and probes is not None:
                place = ChunkPlace(tokens, self._block_table)
                probes.append(AttentionProbe(decoder, index, self._attention_at, place))
                metadata = replace(metadata, probes=probes[-1:])
            chunks.append((tokens, num_queries, metadata))
        for tokens, num_queries, metadata in chunks:
            rows = slice(tokens.start - first, tokens.stop - first)
            lse = None if observed.lse is None else observed.lse[rows]
            metadata = replace(metadata, observed=replace(observed, q=observed.q[rows], lse=lse))
            if sparse and num_queries:
                metadata = sparse.metadata(metadata, tokens[-num_queries:])
            state, update = decoder.run_layer(layer, residual[rows], None, metadata, self._caches[index])
            if update is not None and not is_last:
                state += update
        return decoder.finish(state, update)[-1:] if is_last else state[-1:]

    def _chunk_metadata(self, index: int, tokens: range, num_queries: int) -> AttentionMetadata:
        if metadata := self._metadata.get((tokens, num_queries)):
            return metadata
        decoder, span = (
            self._decoder,
            self._span._replace(values=self._span.values.between(tokens.start, tokens.stop)),
        )
        pruned = None if num_queries == len(tokens) else [num_queries]
        metadata = attention_metadata(
            [span], decoder.attention(index).spec, decoder.tp, decoder.backend, pruned
        )
        if tokens.stop <= len(self._tokens):
            self._metadata[tokens, num_queries] = metadata
        return metadata

    def _replay(self, x: ObservedLayer, piece_size: int) -> Tensor:
        """[this rank's query heads, tokens]. Each piece's entries are written over by the next piece's."""
        replay, length = self._replays[piece_size], len(self._tokens)
        largest = self._residual.new_full((x.q.shape[1], length), math.inf)
        for piece, residual in zip(replay.pieces, self._replay_residuals[piece_size], strict=True):
            observed = self._observed(x.layer, len(residual))
            self._run(x.layer, residual, length, observed)
            largest[:, piece.covers.start : piece.covers.stop] = largest_weights(
                x, replay.opening, piece, observed.q
            )
        return largest
