"""The probes of one step: one for each layer of each chunk whose request has its attention measured."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

from engine.model.decoder import Decoder
from engine.model.inputs import AttentionMetadata, LayerMetadata
from engine.runtime.batch import AttentionRow, Batch, Targets
from engine.runtime.compression.kept import KeptContext
from engine.runtime.inspection.probe import AttentionProbe, ChunkPlace

_Metadata = TypeVar("_Metadata", bound=LayerMetadata)


class StepProbes:
    """It is false if the step has none. `groups` has each attention layer's layer group."""

    def __init__(self, decoder: Decoder, batch: Batch, groups: Mapping[int, int]) -> None:
        self._decoder, self._batch, self._groups = decoder, batch, groups
        self._attention_at = {  # by the chunk's index
            index: wanted.attention_at
            for index, wanted in enumerate(batch.columns.wanted if batch.has_scores else ())
            if isinstance(wanted, Targets) and wanted.attention_at
        }
        self._probes: dict[tuple[int, int], AttentionProbe] = {}  # by the chunk's id and the layer

    def __bool__(self) -> bool:
        return bool(self._attention_at)

    def added_to(
        self, metadata: _Metadata, layer: int, contexts: Mapping[int | None, KeptContext] | None = None
    ) -> _Metadata:
        """A layer's metadata with its probes. All of the step's rows must have their queries in it."""
        if not (self._attention_at and isinstance(metadata, AttentionMetadata)):
            return metadata
        chunks, first_rows = self._batch.chunks, list(accumulate(self._batch.sizes, initial=0))
        probes = []
        for index, attention_at in self._attention_at.items():
            chunk = chunks[index]
            tokens, table = range(chunk.start, chunk.end), chunk.block_tables[self._groups[layer]]
            place = ChunkPlace(tokens, table, first_rows[index], index, len(chunks))
            if contexts:
                context = contexts[chunk.context_id]
                kept = context.paged[layer].kept if layer in context.paged else context.layers[layer]
                place = place._replace(boundary=kept.boundary, first_slot=kept.first_slot, order=kept.order)
            probes.append(AttentionProbe(self._decoder, layer, attention_at, place))
            self._probes[chunk.id, layer] = probes[-1]
        return replace(metadata, probes=probes)

    def of(self, id: int, layer: int) -> AttentionProbe | None:
        return self._probes.get((id, layer))

    def measured(self) -> dict[int, list[AttentionRow]]:
        """By the chunks' ids, once the step has run."""
        rows = defaultdict[int, list[AttentionRow]](list)
        for (id, _), probe in self._probes.items():
            rows[id] += probe.rows()
        return dict(rows)
