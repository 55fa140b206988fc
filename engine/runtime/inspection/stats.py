"""Divides a score's `attention_at` among the pieces that it runs in, and joins what they have measured."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from engine.model.config import ModelConfig
from engine.model.plans import place_of_row
from engine.requests import AttentionStats, Request, Score
from engine.runtime.batch import AttentionRow
from engine.runtime.inspection.probe import COLUMNS, FIRST_BIN, LEARNED_SINK, SINKS


class AttentionRequest:
    """`origins` has, for each piece, the index in the score of each of its tokens."""

    def __init__(self, request: Score, origins: Sequence[Sequence[int]]) -> None:
        self._tokens, self._length, self._origins = request.attention_at, len(request.tokens), origins
        places = (place_of_row(origins, token) for token in self._tokens)
        # By the column of the result: a piece, and an index in it.
        self._places = {column: place for column, place in enumerate(places) if place}

    def divided_among(self, pieces: Sequence[Request]) -> list[Request]:
        divided: list[Request] = []
        for number, piece in enumerate(pieces):
            assert isinstance(piece, Score)
            own = sorted(index for of_piece, index in self._places.values() if of_piece == number)
            divided.append(replace(piece, attention_at=tuple(own)))
        return divided

    def stats(
        self, by_piece: Sequence[Mapping[tuple[int, int], AttentionRow]], config: ModelConfig
    ) -> AttentionStats:
        layers = tuple(config.attention_layers)
        shape = len(layers), config.attention.heads, len(self._tokens)
        entropy, mass = np.full(shape, np.nan, np.float32), np.full((*shape, COLUMNS), np.nan, np.float32)
        keys_read = np.full((len(layers), self._length), np.nan, np.float32)
        for number, layer in enumerate(layers):
            for column, (piece, index) in self._places.items():
                row = by_piece[piece][layer, index]
                entropy[number, :, column], mass[number, :, column] = row.entropy, row.mass
                if column == len(self._tokens) - 1 and row.keys_read is not None:
                    keys_read[number] = 0
                    keys_read[number, self._origins[piece][: index + 1]] = row.keys_read
        by_distance = mass[..., FIRST_BIN : FIRST_BIN + self._tokens[-1].bit_length() + 1]
        return AttentionStats(
            layers=layers,
            tokens=self._tokens,
            entropy=entropy,
            sink_mass=mass[..., SINKS],
            learned_sink_mass=mass[..., LEARNED_SINK],
            mass_by_distance=by_distance,
            keys_read=keys_read,
        )
