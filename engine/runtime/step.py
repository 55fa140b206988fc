"""Builds the tensors of one step from its chunks and their plans. Angles are formed in float64."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.model.config import ModelConfig
from engine.positions.plan import Map, Plan, identity
from engine.positions.rows import BandRows, key_maps, per_token, token_indices, visible_bands
from engine.runtime.scheduler import Chunk
from engine_kernels.contract import PAGE, Alibi, Batch, Rotation
from engine_kernels.reference import Backend


@dataclass(frozen=True)
class BandTable:
    """One call of the attention kernel. Requests whose plans lack the band have empty bounds."""

    key_copy: int
    rotation: Rotation  # of the queries
    lo: Tensor
    hi: Tensor
    alibi: Alibi | None


@dataclass(frozen=True)
class Tables:
    key_rotations: list[Rotation]  # by key copy
    bands: list[BandTable]


@dataclass(frozen=True)
class Step:
    tokens: Tensor
    slots: Tensor
    batch: Batch
    tables: list[Tables]  # by layer


def build_step(chunks: Sequence[Chunk], config: ModelConfig, backend: Backend) -> Step:
    tokens = [token for chunk in chunks for token in chunk.job.span(chunk.start, chunk.end)]
    slots = [c.job.pages[j // PAGE] * PAGE + j % PAGE for c in chunks for j in range(c.start, c.end)]
    built: dict[tuple[int, ...], Tables] = {}
    tables = []
    for plans in zip(*(chunk.job.plans for chunk in chunks), strict=True):
        key = tuple(map(id, plans))
        if key not in built:
            built[key] = _TableBuilder(chunks, plans, config, backend.device).build()
        tables.append(built[key])
    batch = backend.batch(
        [chunk.end - chunk.start for chunk in chunks],
        [chunk.job.pages for chunk in chunks],
        group=config.heads // config.kv_heads,
    )
    return Step(
        torch.tensor(tokens, device=backend.device), torch.tensor(slots, device=backend.device), batch, tables
    )


class _TableBuilder:
    """Evaluates one plan for each chunk on the host, and joins the rows on the device."""

    def __init__(
        self, chunks: Sequence[Chunk], plans: Sequence[Plan], config: ModelConfig, device: torch.device
    ) -> None:
        self._plans, self._config, self._device = plans, config, device
        self._key_count = max(chunk.end for chunk in chunks)
        self._indices = [token_indices(chunk.start, chunk.end) for chunk in chunks]
        pairs = config.positions.rotary_dim // 2
        freqs, amps, gains = [], [], []
        for plan, i in zip(plans, self._indices, strict=True):
            freqs.append(plan.freq(i) if plan.freq else i.new_zeros(pairs))
            amps.append(per_token(plan.amp, i) if plan.freq else torch.ones_like(i))
            gains.append(per_token(plan.gain, i))
        tables = max(freq.shape[-2] if freq.ndim > 1 else 1 for freq in freqs)
        rows = [freq.expand(len(i), tables, pairs) for freq, i in zip(freqs, self._indices, strict=True)]
        self._freq, self._amp = torch.cat(rows).to(device), torch.cat(amps).to(device)
        self._gain = self._join(gains, torch.float32)

    def build(self) -> Tables:
        maps = [key_maps(plan) for plan in self._plans]
        bands = [visible_bands(plan, i) for plan, i in zip(self._plans, self._indices, strict=True)]
        # A request that needs fewer copies than its company fills the rest with keys that nothing reads.
        copies = [[own[min(copy, len(own) - 1)] for own in maps] for copy in range(max(map(len, maps)))]
        key_rotations = [
            self._rotation(list(map(per_token, copy, self._indices)), torch.ones_like(self._gain))
            for copy in copies
        ]
        tables = []
        for band, copy in sorted({key for own in bands for key in own}):
            rows = [
                own.get((band, copy)) or BandRows(i, i, i)
                for own, i in zip(bands, self._indices, strict=True)
            ]
            positions = [row.positions for row in rows]
            lo = self._join([row.lo for row in rows], torch.int32)
            hi = self._join([row.hi for row in rows], torch.int32)
            rotation = self._rotation(positions, self._gain)
            tables.append(BandTable(copy, rotation, lo, hi, self._alibi(positions, copies[copy])))
        return Tables(key_rotations, tables)

    def _rotation(self, positions: list[Tensor], gain: Tensor) -> Rotation:
        angles = torch.cat(positions).to(self._device) * self._freq
        return Rotation((angles.cos() * self._amp).float(), (angles.sin() * self._amp).float(), gain)

    def _alibi(self, positions: list[Tensor], maps: list[Map]) -> Alibi | None:
        if all(plan.slopes is None for plan in self._plans):
            return None
        flat = torch.zeros(self._config.heads, dtype=torch.float64)
        slopes = self._join(
            [flat if plan.slopes is None else plan.slopes for plan in self._plans], torch.float32
        )
        if all(key_map is identity for key_map in maps):
            keys = torch.arange(self._key_count, dtype=torch.float32, device=self._device).expand(
                len(maps), -1
            )
        else:
            j = token_indices(0, self._key_count)
            keys = self._join([per_token(key_map, j) for key_map in maps], torch.float32).view(len(maps), -1)
        return Alibi(slopes.view(len(maps), -1), self._join(positions, torch.float32), keys)

    def _join(self, rows: list[Tensor], dtype: torch.dtype) -> Tensor:
        return torch.cat(rows).flatten().to(self._device, dtype)
