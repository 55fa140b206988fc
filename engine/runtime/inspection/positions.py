"""Evaluates a method's plans on a grid of tokens. These are the plans and the pieces that a score runs."""

from collections.abc import Sequence
from functools import cache
from numbers import Integral

import numpy as np

from engine.errors import InputError
from engine.methods.positions.plan import Context, Plan
from engine.methods.positions.position_map import PositionMap
from engine.methods.positions.values import Array, PlanValues, evaluate, key_maps, per_token, token_indices
from engine.methods.spec import Chain
from engine.model.config import ModelConfig
from engine.model.plans import context, layer_plans, piece_origins, place_of_row
from engine.requests import Score
from engine.runtime.planner import MAX_LENGTH

_EVEN_TOKENS = 192
_NEAR_TOKENS = 64  # at distances from the last query that grow by a constant factor


def map_positions(config: ModelConfig, chain: Chain, length: int) -> PositionMap:
    if not (isinstance(length, Integral) and 2 <= length <= MAX_LENGTH):
        raise InputError(f"the length must be a whole number from 2 to {MAX_LENGTH:,}, not {length!r}")
    last = length - 2  # nothing is predicted from a score's last token
    near = last + 1 - np.geomspace(1, last + 1, _NEAR_TOKENS)
    tokens = np.unique(np.r_[np.linspace(0, last, _EVEN_TOKENS), near].round().astype(int)).tolist()
    origins = piece_origins(chain, Score(range(length)), context(config, chain, length, length), [])
    size = len(origins[0])  # all pieces are equally long
    plans, layers = layer_plans(config, chain, size, size), tuple(config.long_range_layers)

    @cache
    def of_layer(layer: int) -> tuple[Array, ...]:
        return _evaluated(plans[layer], context(config, chain, size, size, layer), tokens, origins)

    first_alike = {id(plans[layer]): layer for layer in reversed(layers)}
    by_layer = [of_layer(first_alike[id(plans[layer])]) for layer in layers]
    wavelengths, slopes, gains, amplitudes, distances = map(np.stack, zip(*by_layer, strict=True))
    return PositionMap(
        layers=layers,
        tokens=tuple(tokens),
        wavelengths=wavelengths,
        slopes=slopes,
        gains=gains,
        amplitudes=amplitudes,
        distances=distances,
    )


def _evaluated(
    plan: Plan, ctx: Context, tokens: Sequence[int], origins: Sequence[Sequence[int]]
) -> tuple[Array, ...]:
    """One layer's wavelengths, slopes, gains, amplitudes and distances."""
    key_positions = [per_token(key_map, token_indices(0, ctx.total_len)) for key_map in key_maps(plan)]
    indices_in = cache(lambda piece: _indices_in(origins[piece], tokens))
    rows, distances = [], []
    for token in tokens:
        place = place_of_row(origins, token)
        assert place, "a score of a whole text predicts from every token but the last"
        piece, index = place
        rows.append(evaluate(plan, index, index + 1, ctx))
        distances.append(_distances(rows[-1], key_positions, indices_in(piece)))
    freq = np.broadcast_to(rows[-1].freq[0], (ctx.kv_heads, ctx.rotary_dim // 2))
    wavelengths = np.divide(2 * np.pi, abs(freq), out=np.full(freq.shape, np.inf), where=freq != 0)
    slopes = np.zeros(ctx.heads) if plan.slopes is None else plan.slopes.double().numpy()
    gains = np.stack([np.broadcast_to(row.gain[0], ctx.heads) for row in rows], axis=1)
    amplitudes = np.stack([np.broadcast_to(row.amp[0], ctx.kv_heads) for row in rows], axis=1)
    return wavelengths, slopes, gains, amplitudes, np.stack(distances)


def _indices_in(origins: Sequence[int], tokens: Sequence[int]) -> list[int]:
    """Each token's index in a piece, or -1."""
    found = {token: index for index, token in enumerate(origins)}
    return [found.get(token, -1) for token in tokens]


def _distances(query: PlanValues, key_positions: Sequence[Array], keys: Sequence[int]) -> Array:
    j, distances = np.array(keys), np.full(len(keys), np.nan)
    for (_, copy), [(lo, hi, position)] in query.bands.items():
        is_in_band = (j >= lo) & (j < hi)
        distances[is_in_band] = position - key_positions[copy][j[is_in_band]]
    return distances
