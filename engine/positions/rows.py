"""Evaluates a request's plans: which layers share one, and their values for a run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.positions.plan import Map, Plan

Array: TypeAlias = NDArray[np.float64]

_COMPARED_AT_ONCE = 8192


@dataclass(frozen=True)
class PlanValues:
    """A plan at the tokens [start, end). These are arrays because slicing a tensor costs more."""

    start: int
    end: int
    freq: Array  # [tokens, 1 or KV heads, pairs]
    amp: Array
    gain: Array
    key_positions: list[Array]  # by key copy
    # By the band's index and the key copy that it reads: [tokens, 3] of lo, hi and the query's position.
    bands: dict[tuple[int, int], Array]

    def between(self, start: int, end: int) -> "PlanValues":
        rows = slice(start - self.start, end - self.start)
        keys, bands = [each[rows] for each in self.key_positions], {k: v[rows] for k, v in self.bands.items()}
        return PlanValues(start, end, self.freq[rows], self.amp[rows], self.gain[rows], keys, bands)


def token_indices(start: int, end: int) -> Tensor:
    return torch.arange(start, end, dtype=torch.float64).view(-1, 1, 1)


def per_token(function: Map, i: Tensor) -> Array:
    return function(i).double().expand_as(i).flatten().numpy()


def key_maps(plan: Plan) -> list[Map]:
    """The cache holds one rotated copy of the keys for each of these."""
    return list(dict.fromkeys(band.k for band in plan.bands if band.q is not None))


def evaluate(plan: Plan, start: int, end: int, pairs: int) -> PlanValues:
    i, copies = token_indices(start, end), key_maps(plan)
    freq = plan.freq(i) if plan.freq else i.new_zeros(pairs)
    freq = freq.double().expand(len(i), freq.shape[-2] if freq.ndim > 1 else 1, pairs)
    bands, hi = {}, i.flatten().numpy() + 1
    for index, band in enumerate(plan.bands):
        # The nearest band always holds the query's own key.
        lo = np.ceil(per_token(band.start, i)).clip(0, hi if index else hi - 1)
        if band.q is not None:
            bands[index, copies.index(band.k)] = np.stack([lo, hi, per_token(band.q, i)], axis=1)
        hi = lo
    amp = per_token(plan.amp, i) if plan.freq else np.ones(len(i))
    return PlanValues(
        start, end, freq.numpy(), amp, per_token(plan.gain, i), [per_token(k, i) for k in copies], bands
    )


def share_equal(plans: Sequence[Plan], length: int) -> list[Plan]:
    """Makes plans with equal values over `length` tokens one object, so that layers share their tables."""
    distinct: list[Plan] = []
    shared = []
    for plan in plans:
        match = next((other for other in distinct if _equal(plan, other, length)), None)
        if match is None:
            distinct.append(plan)
        shared.append(match or plan)
    return shared


def _equal(a: Plan, b: Plan, length: int) -> bool:
    if len(a.bands) != len(b.bands) or _slopes(a) != _slopes(b):
        return False
    for f, g in zip(_maps(a), _maps(b), strict=True):
        if f is g:
            continue
        if f is None or g is None:
            return False
        for start in range(0, length, _COMPARED_AT_ONCE):
            i = token_indices(start, min(start + _COMPARED_AT_ONCE, length))
            if not (f(i) == g(i)).all():
                return False
    return True


def _slopes(plan: Plan) -> list[float] | None:
    return None if plan.slopes is None else plan.slopes.tolist()


def _maps(plan: Plan) -> list[Map | None]:
    return [plan.freq, plan.amp, plan.gain, *(f for band in plan.bands for f in (band.start, band.q, band.k))]
