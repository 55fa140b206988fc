"""The model runner for requests whose contexts are compressed.

Such a request starts at its context's last token, and has ordinary pages only from there on. Its attention is
merged from up to three parts: those pages, the context's kept entries, and its live entries. In a layer where
it chooses its keys, it has head tables in place of all three.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from typing import NamedTuple

import torch
from torch import Tensor

from engine.cache.specs import CacheConfig
from engine.methods.positions.plan import Band
from engine.model.decoder import Decoder
from engine.model.inputs import (
    AttentionMetadata,
    KeptCall,
    LayerMetadata,
    LiveCall,
    ModelInput,
    RecurrentMetadata,
    Stopwatch,
)
from engine.runtime.batch import Batch, Chunk, ContextStep, PendingOutput
from engine.runtime.compression.kept import KeptContext, KeptPool
from engine.runtime.compression.live import LiveEntries
from engine.runtime.compression.prefill import ContextPrefill
from engine.runtime.compression.recurrent import RecurrentPrefill
from engine.runtime.graphs import GraphedForward, Recorder, padded_size
from engine.runtime.inspection.step import StepProbes
from engine.runtime.metadata import BandKey, Span, attention_metadata
from engine.runtime.model_runner import ModelRunner
from engine.runtime.planner import Planner
from engine.runtime.request_state import first_equal, metadata_sources
from engine.runtime.selection.head_tables import HeadTables, SelectedCalls
from engine.runtime.state_runs import state_runs
from engine_kernels.contract import NO_SLOT


class _OwnCache(NamedTuple):
    """What a request holds beside its ordinary pages and its context, by layer."""

    live: dict[int, LiveEntries]
    tables: dict[int, HeadTables]


class CompressingRunner(ModelRunner):
    def __init__(
        self, decoder: Decoder, planner: Planner, cache: CacheConfig, recorder: Recorder | None = None
    ) -> None:
        super().__init__(decoder, planner, cache, recorder=recorder)
        groups = zip(cache.groups, cache.kept_pages, strict=True)
        self._pools = [KeptPool(g.spec, pages, cache.summarised, decoder.backend) for g, pages in groups]
        self._prefill: ContextPrefill | None = None
        self._state_slots = count(cache.num_states)  # one for each prefill
        self._contexts: dict[int | None, KeptContext] = {}
        self._own: dict[int, _OwnCache] = {}  # by request
        self._stopwatch = Stopwatch()  # of choosing keys
        # By layer, for steps of these contexts and sizes. Most decode steps are like the one before.
        self._kept_calls: dict[int, list[KeptCall | None]] = {}
        self._kept_calls_are_for: object = None

    @torch.inference_mode()
    def execute(self, batch: Batch) -> PendingOutput:
        if not isinstance(batch, ContextStep):
            self._prefill, self._stopwatch.seconds = None, 0.0
            pending = super().execute(batch)
            seconds = self._selection_seconds(batch)
            return lambda: replace(pending(), selection_seconds=seconds)
        if batch.layer == 0:
            self._prefill = None  # frees the last one's memory first
            recurrent = RecurrentPrefill(self._decoder, self._caches, next(self._state_slots))
            self._prefill = ContextPrefill(self._decoder, self._planner, self._pools, recurrent, batch)
        assert self._prefill
        output = self._prefill.run_layer(batch.layer or 0)
        self._contexts.update(self._prefill.finished.items())
        return lambda: output

    def _selection_seconds(self, batch: Batch) -> dict[int, float]:
        """The step's time of choosing keys, divided among its chunks by the keys that they choose among."""
        if not self._stopwatch.seconds:
            return {}
        rules = ((chunk, self._planner.plan(chunk.plan_key).compression) for chunk in batch.chunks)
        work = {c.id: len(c.tokens) * c.end * len(each.decode_rules) for c, each in rules if each}
        return {id: self._stopwatch.seconds * each / sum(work.values()) for id, each in work.items()}

    def _start(self, chunk: Chunk) -> None:
        context, total_len = self._contexts[chunk.context_id], chunk.plan_key.total_len
        live = {layer: each.for_request(self._stopwatch) for layer, each in context.live.items()}
        tables = {
            layer: HeadTables.allocate(each, self._pool_of(layer), total_len)
            for layer, each in context.paged.items()
        }
        self._own[chunk.id] = _OwnCache(live, tables)
        # Only now, so that the pages are released even if this runs out of memory.
        for layer, each in tables.items():
            each.copy_last_page(self._pool_of(layer))

    def _forget(self, id: int) -> None:
        for layer, tables in self._own.pop(id).tables.items():
            self._pool_of(layer).release(tables.own)

    def _pool_of(self, layer: int) -> KeptPool:
        return self._pools[self._groups[layer]]

    def _hidden_states(self, batch: Batch, probes: StepProbes) -> Tensor:
        for id in self._own.keys() - batch.running:
            self._forget(id)
        first_rows = accumulate(batch.sizes, initial=0)
        starting = [
            (row, c)
            for row, c in zip(first_rows, batch.chunks, strict=False)
            if c.start < c.plan_key.boundary
        ]
        for _, chunk in starting:
            self._start(chunk)
        if self._graphed and batch.is_decode and not any(self._own[id].live for id in batch.columns.ids):
            hidden = self._graphed_step(batch, probes, self._graphed)
        else:
            metadata = self._layers_metadata(batch, batch.chunks, probes, is_graphed=False)
            hidden = self._forward(ModelInput(self._tokens(batch), metadata))
        for row, chunk in starting:
            # The context's last token is fed again only to take this row. Its true state saw the whole cache.
            hidden[row] = self._contexts[chunk.context_id].last_hidden[0]
        is_all = batch.sizes == batch.columns.num_logits
        return hidden if is_all else hidden[self._rows_with_logits(batch)]

    def _graphed_step(self, batch: Batch, probes: StepProbes, forward: GraphedForward) -> Tensor:
        """Each token becomes a chunk, and the last is repeated as padding, so that shapes seldom change."""
        chunks = [
            chunk._replace(start=chunk.start + offset, tokens=[token])
            for chunk in batch.chunks
            for offset, token in enumerate(chunk.tokens)
        ]
        padding = padded_size(len(chunks)) - len(chunks)
        metadata = self._layers_metadata(batch, chunks + chunks[-1:] * padding, probes, is_graphed=True)
        return forward(ModelInput(self._tokens(batch, padding), metadata))[: len(chunks)]

    def _layers_metadata(
        self, batch: Batch, chunks: Sequence[Chunk], probes: StepProbes, is_graphed: bool
    ) -> list[LayerMetadata]:
        """`chunks` are the batch's, as attention takes them. Those that only pad a graph store nothing."""
        decoder, real = self._decoder, sum(batch.sizes) if is_graphed else len(chunks)
        padding, num_runs = len(chunks) - real, len(chunks) if is_graphed else 0
        states = [self._requests[chunk.id] for chunk in chunks]
        if self._kept_calls_are_for != (form := [(chunk.context_id, len(chunk.tokens)) for chunk in chunks]):
            self._kept_calls, self._kept_calls_are_for = {}, form
        # Layers share their metadata only if the same requests have head tables in them.
        tables = [
            [self._own[chunk.id].tables.get(layer) for chunk in chunks] for layer in range(len(self._alike))
        ]
        alike = first_equal(zip(self._alike, (tuple(map(bool, each)) for each in tables), strict=True))
        built: dict[int, tuple[list[Span], list[BandKey], AttentionMetadata, SelectedCalls]] = {}
        found: list[LayerMetadata] = []
        for layer, source in enumerate(metadata_sources(alike, states)):
            if layer not in self._groups:
                found.append(self._recurrent_metadata(batch, num_runs) if source == layer else found[source])
                continue
            group, spec = self._groups[layer], decoder.config.attention_layers[layer]
            if source == layer:
                spans = [state.span(chunk, layer, group) for state, chunk in zip(states, chunks, strict=True)]
                bands = sorted({BandKey(*band) for span in spans for band in span.values.bands})
                paged = [self._in_pages(span, c, layer) for span, c in zip(spans, chunks, strict=True)]
                metadata = attention_metadata(paged, spec, decoder.tp, decoder.backend)
                if padding:
                    metadata.slot_mapping[real:] = NO_SLOT
                calls = SelectedCalls(spans, bands, spec, decoder.tp, self._stopwatch)
                built[layer] = spans, bands, replace(metadata, only_selected=all(tables[layer])), calls
            spans, bands, metadata, calls = built[source]
            selected = calls.of_layer(self._pool_of(layer), [*tables[layer][:real], *[None] * padding])
            kept = self._kept(chunks, spans, bands, layer)
            metadata = probes.added_to(metadata, layer, self._contexts)
            live = self._live_calls(chunks, spans, bands, layer, probes)
            found.append(replace(metadata, kept_calls=kept, selected_calls=selected, live_calls=live))
        return found

    def _recurrent_metadata(self, batch: Batch, padded_to: int) -> RecurrentMetadata:
        runs = state_runs(batch.chunks, padded_to)
        for index, (chunk, run) in enumerate(zip(batch.chunks, runs, strict=False)):
            if chunk.start < chunk.plan_key.boundary:  # the context's state has had its last token already
                slot = self._contexts[chunk.context_id].state_slot
                runs[index] = run._replace(
                    first_row=run.first_row + 1, num_tokens=run.num_tokens - 1, source=slot
                )
        return RecurrentMetadata(self._decoder.backend.prepare_runs(runs))

    def _in_pages(self, span: Span, chunk: Chunk, layer: int) -> Span:
        """The span with only the keys that it reads from its ordinary pages."""
        reads_none = layer in self._own[chunk.id].live or layer in self._own[chunk.id].tables
        return span._replace(
            values=span.values.from_key(chunk.end if reads_none else chunk.plan_key.boundary)
        )

    def _kept(
        self, chunks: Sequence[Chunk], spans: Sequence[Span], bands: Sequence[BandKey], layer: int
    ) -> list[KeptCall | None]:
        is_constant = all(span.plan.bands == (Band(),) and span.plan.slopes is None for span in spans)
        if is_constant and layer in self._kept_calls:
            return self._kept_calls[layer]
        pool, spec = self._pool_of(layer), self._decoder.config.attention_layers[layer]
        kept = [self._contexts[chunk.context_id].layers[layer] for chunk in chunks]
        calls = [pool.call(band, spans, kept, spec, self._decoder.tp) for band in bands]
        self._kept_calls |= {layer: calls} if is_constant else {}
        return calls

    def _live_calls(
        self,
        chunks: Sequence[Chunk],
        spans: Sequence[Span],
        bands: Sequence[BandKey],
        layer: int,
        probes: StepProbes,
    ) -> list[LiveCall]:
        calls = []
        for chunk, span, end_row in zip(chunks, spans, accumulate(span.size for span in spans), strict=True):
            live = self._own[chunk.id].live.get(layer)
            tokens = min(span.size, chunk.end - chunk.plan_key.boundary)
            if live and tokens:
                values = span.last(tokens).values
                places = [bands.index(BandKey(*band)) for band in values.bands]
                attend = partial(live.attend, values, probe=probes.of(chunk.id, layer))
                calls.append(LiveCall(slice(end_row - tokens, end_row), places, attend))
        return calls
