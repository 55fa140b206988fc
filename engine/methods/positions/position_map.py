"""What a method does to positions, as numbers to look at."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.methods.positions.values import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class PositionMap:
    """A method's plans for a score of some length, at a few hundred of its tokens."""

    layers: tuple[int, ...]  # those that methods act on
    tokens: tuple[int, ...]  # rising: evenly spread, and closer together toward the last query
    wavelengths: Array  # [layers, KV heads, pairs], in tokens, at the last query. Infinite with no rotation
    slopes: Array  # [layers, heads], of ALiBi. 0 without it
    gains: Array  # [layers, heads, tokens], on the whole query
    amplitudes: Array  # [layers, KV heads, tokens], on the rotary dimensions of both the query and the key
    # [layers, tokens, tokens]: a query's position less a key's. NaN where the query does not see the key.
    distances: Array
