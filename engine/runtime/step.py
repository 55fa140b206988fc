"""Builds the tensors of one step from its chunks and their plans. Angles are formed in float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from engine.model.config import ModelConfig
from engine.positions.plan import Plan, identity
from engine.positions.rows import Array, key_maps, per_token, token_indices
from engine.runtime.scheduler import Chunk
from engine_kernels.contract import PAGE, Alibi, Batch, Rotation, Rows
from engine_kernels.reference import Backend


@dataclass(frozen=True)
class BandTable:
    """One call of the attention kernel. Requests whose plans lack the band have empty bounds."""

    key_copy: int
    rotation: Rotation  # of the queries
    batch: Batch


@dataclass(frozen=True)
class Tables:
    key_rotations: list[Rotation]  # by key copy
    bands: list[BandTable]


@dataclass(frozen=True)
class Step:
    tokens: Tensor
    slots: Tensor
    tables: list[Tables]  # by layer; layers with equal plans have the same object


def build_step(chunks: Sequence[Chunk], config: ModelConfig, backend: Backend) -> Step:
    tokens = [token for chunk in chunks for token in chunk.job.span(chunk.start, chunk.end)]
    slots = [c.job.pages[j // PAGE] * PAGE + j % PAGE for c in chunks for j in range(c.start, c.end)]
    built: dict[tuple[int, ...], Tables] = {}
    tables = []
    for plans in zip(*(chunk.job.plans for chunk in chunks), strict=True):
        key = tuple(map(id, plans))
        if key not in built:
            built[key] = TableBuilder(chunks, plans, config).build(backend)
        tables.append(built[key])
    return Step(backend.upload(torch.tensor(tokens)), backend.upload(torch.tensor(slots)), tables)


class TableBuilder:
    """Joins the values of one plan for each chunk."""

    def __init__(self, chunks: Sequence[Chunk], plans: Sequence[Plan], config: ModelConfig) -> None:
        self._chunks, self._plans, self._config = chunks, plans, config
        pairs = config.positions.rotary_dim // 2
        self._values = [
            c.job.plan_values(plan, c.start, c.end, pairs) for c, plan in zip(chunks, plans, strict=True)
        ]
        self._bands = {
            key: np.concatenate(
                [own.bands[key] if key in own.bands else np.zeros((len(own.amp), 3)) for own in self._values]
            )
            for key in sorted({key for own in self._values for key in own.bands})
        }

    def attention_rows(self) -> list[Rows]:
        """For each band."""
        config, pages = self._config, [chunk.job.pages for chunk in self._chunks]
        starts = (0, *accumulate(chunk.end - chunk.start for chunk in self._chunks))
        rows = []
        for (_, copy), band in self._bands.items():
            lo, hi = (torch.from_numpy(band[:, column].astype(np.int32)) for column in (0, 1))
            rows.append(
                Rows(
                    starts, pages, lo, hi, config.heads, config.kv_heads, alibi=self._alibi(band[:, 2], copy)
                )
            )
        return rows

    def build(self, backend: Backend) -> Tables:
        def joined(parts: Sequence[Array]) -> Tensor:
            return backend.upload(torch.from_numpy(np.concatenate(parts)).contiguous())

        values = self._values
        tables = max(own.freq.shape[1] for own in values)
        freq = joined(
            [own.freq if own.freq.shape[1] == tables else own.freq.repeat(tables, 1) for own in values]
        )
        amp, gain = (
            joined([own.amp for own in values])[:, None, None],
            joined([own.gain for own in values]).float(),
        )

        def rotation(positions: Sequence[Array], gain: Tensor) -> Rotation:
            angles = joined(positions)[:, None, None] * freq
            return Rotation((angles.cos() * amp).float(), (angles.sin() * amp).float(), gain)

        # A request that needs fewer copies than its company fills the rest with keys that nothing reads.
        key_rotations = [
            rotation([own.key_positions[: copy + 1][-1] for own in values], torch.ones_like(gain))
            for copy in range(max(len(own.key_positions) for own in values))
        ]
        bands = [
            BandTable(copy, rotation([band[:, 2]], gain), backend.prepare(rows))
            for ((_, copy), band), rows in zip(self._bands.items(), self.attention_rows(), strict=True)
        ]
        return Tables(key_rotations, bands)

    def _alibi(self, query_positions: Array, copy: int) -> Alibi | None:
        if all(plan.slopes is None for plan in self._plans):
            return None
        flat = torch.zeros(self._config.heads, dtype=torch.float64)
        slopes = torch.stack([flat if plan.slopes is None else plan.slopes for plan in self._plans]).float()
        maps = [identity if plan.slopes is None else key_maps(plan)[: copy + 1][-1] for plan in self._plans]
        keys = None
        if any(key_map is not identity for key_map in maps):
            # Rounded up, so that the shape stays the same from step to step.
            j = token_indices(0, -(-max(chunk.end for chunk in self._chunks) // 4096) * 4096)
            keys = torch.from_numpy(np.stack([per_token(key_map, j) for key_map in maps])).float()
        return Alibi(slopes, torch.from_numpy(query_positions.astype(np.float32)), keys)
