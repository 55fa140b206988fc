"""Executes batches on one rank. The model runner owns the cache's tensors."""

from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from engine.cache.specs import CacheConfig
from engine.model.decoder import Decoder
from engine.model.inputs import LayerMetadata, ModelInput, RecurrentMetadata
from engine.runtime.batch import Batch, PendingOutput, StepOutput
from engine.runtime.cache_tensors import allocate_cache
from engine.runtime.decode_tables import DecodeTables
from engine.runtime.graphs import GraphedForward, Recorder, padded_size
from engine.runtime.inspection.likeliest import likeliest_ids
from engine.runtime.inspection.step import StepProbes
from engine.runtime.metadata import attention_metadata, last_rows
from engine.runtime.planner import Planner
from engine.runtime.request_state import RequestState, first_equal, metadata_sources
from engine.runtime.sampler import Sampler
from engine.runtime.state_runs import state_runs

_HAS_CUSTOM_ATTENTION = attrgetter("has_custom_attention")


class ModelRunner:
    """Runs batches through the decoder, and owns the KV cache's tensors.

    If `prunes_last_layer`, that layer only stores keys and values for a token whose logits nobody needs.
    """

    def __init__(
        self,
        decoder: Decoder,
        planner: Planner,
        cache: CacheConfig,
        prunes_last_layer: bool = True,
        recorder: Recorder | None = None,
    ) -> None:
        self._decoder, self._planner, self._prunes_last_layer = decoder, planner, prunes_last_layer
        self._groups = {layer: index for index, group in enumerate(cache.groups) for layer in group.layers}
        self._alike = first_equal(
            (layer.mixer, self._groups.get(index)) for index, layer in enumerate(decoder.config.layers)
        )
        self._caches = allocate_cache(cache, decoder.backend)
        self._forward = partial(decoder.forward, caches=self._caches)
        self._graphed = GraphedForward(self._forward, recorder) if recorder else None
        self._decode_tables = DecodeTables(decoder, self._groups, self._alike)
        self._sampler = Sampler(decoder)
        self._requests: dict[int, RequestState] = {}
        self._residuals = torch.empty(0)  # of the request that goes layer by layer

    @torch.inference_mode()
    def execute(self, batch: Batch) -> PendingOutput:
        """Queues the decoder's work on the batch. Only rank 0 has the LM head, and so an output."""
        for id in self._requests.keys() - batch.running:
            del self._requests[id]
            self._decode_tables.forget(id)
        if new := set(batch.columns.ids) - self._requests.keys():
            self._requests |= {c.id: RequestState(self._planner, c) for c in batch.chunks if c.id in new}
        probes = StepProbes(self._decoder, batch, self._groups)
        hidden = self._hidden_states(batch, probes)
        rows = probes.measured()
        if hidden is None or self._decoder.tp.rank:
            return partial(StepOutput, attention=rows)
        pending, top = self._sampler(hidden, batch), likeliest_ids(self._decoder, hidden, batch)
        return (lambda: replace(pending(), attention=rows, top_log_probs=top)) if rows or top else pending

    @property
    def _has_custom_attention(self) -> bool:
        """Such a function may keep state, so it must be given every query, also in the last layer."""
        return any(map(_HAS_CUSTOM_ATTENTION, self._requests.values()))

    def _hidden_states(self, batch: Batch, probes: StepProbes) -> Tensor | None:
        """The final ones, of the tokens whose logits are needed."""
        if batch.layer is not None:
            return self._run_layer(batch, batch.layer, probes)
        if batch.is_decode and not self._has_custom_attention:
            return self._decode(batch)
        return self._run_all_layers(batch, probes)

    def _run_all_layers(self, batch: Batch, probes: StepProbes) -> Tensor:
        sizes, num_logits = batch.sizes, batch.columns.num_logits
        prunes = (
            self._prunes_last_layer and num_logits != sizes and not (self._has_custom_attention or probes)
        )
        sources = list(metadata_sources(self._alike, [self._requests[chunk.id] for chunk in batch.chunks]))
        last = len(sources) - 1
        if prunes:
            sources[last] = last
        built = {layer: self._metadata(batch, layer, prunes and layer == last) for layer in set(sources)}
        metadata = [probes.added_to(built[source], layer) for layer, source in enumerate(sources)]
        hidden = self._forward(ModelInput(self._tokens(batch), metadata))
        return hidden if prunes or num_logits == sizes else hidden[self._rows_with_logits(batch)]

    def _rows_with_logits(self, batch: Batch) -> Tensor:
        rows = last_rows(batch.sizes, batch.columns.num_logits)
        return self._decoder.backend.upload(torch.tensor(rows, dtype=torch.int64))

    def _decode(self, batch: Batch) -> Tensor:
        """A decode step takes its metadata from tables, and can be a graph."""
        count = sum(batch.sizes)
        size = padded_size(count) if self._graphed else count
        config, backend = self._decoder.config, self._decoder.backend
        by_layer: dict[int, LayerMetadata] = {**self._decode_tables.metadata(batch, self._requests, size)}
        if config.recurrent_layers:
            # A graph has as many runs as tokens, so that no shape depends on the number of requests.
            runs = state_runs(batch.chunks, padded_to=size if self._graphed else 0)
            by_layer |= dict.fromkeys(config.recurrent_layers, RecurrentMetadata(backend.prepare_runs(runs)))
        metadata = [by_layer[layer] for layer in range(len(by_layer))]
        forward = self._graphed or self._forward
        return forward(ModelInput(self._tokens(batch, padding=size - count), metadata))[:count]

    def _run_layer(self, batch: Batch, index: int, probes: StepProbes) -> Tensor | None:
        """Takes one chunk through one layer. Only the last layer gives hidden states."""
        [chunk], decoder = batch.chunks, self._decoder
        if index == chunk.start == 0:
            shape = chunk.plan_key.total_len, decoder.config.hidden
            self._residuals = torch.empty(shape, dtype=torch.float32, device=decoder.backend.device)
        residual, is_last = self._residuals[chunk.start : chunk.end], index == len(decoder.layers) - 1
        if index == 0:
            residual.copy_(decoder.embed(self._tokens(batch)))
        prunes = is_last and not (self._has_custom_attention or probes)
        metadata = probes.added_to(self._metadata(batch, index, prunes), index)
        residual, update = decoder.run_layer(
            decoder.layers[index], residual, None, metadata, self._caches[index]
        )
        if is_last:
            hidden = decoder.finish(residual, update)
            return hidden if prunes else hidden[self._rows_with_logits(batch)]
        assert update is not None
        residual += update
        return None

    def _tokens(self, batch: Batch, padding: int = 0) -> Tensor:
        tokens = np.fromiter(chain(*batch.columns.tokens, repeat(0, padding)), np.int64)
        return self._sampler.input_tokens(tokens, batch)

    def _metadata(self, batch: Batch, layer: int, pruned: bool) -> LayerMetadata:
        decoder = self._decoder
        if layer not in self._groups:
            runs = decoder.backend.prepare_runs(state_runs(batch.chunks))
            return RecurrentMetadata(runs, self._rows_with_logits(batch) if pruned else None)
        spans = [self._requests[chunk.id].span(chunk, layer, self._groups[layer]) for chunk in batch.chunks]
        num_queries = batch.columns.num_logits if pruned else None
        spec = decoder.config.attention_layers[layer]
        return attention_metadata(spans, spec, decoder.tp, decoder.backend, num_queries)
