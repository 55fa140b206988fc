"""Evaluates a request's plans: which layers share one, and their values for a run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.positions.plan import Map, Plan

_COMPARED_AT_ONCE = 8192


@dataclass(frozen=True)
class BandRows:
    lo: Tensor  # each query sees the keys lo <= j < hi
    hi: Tensor
    positions: Tensor  # of the queries


def token_indices(start: int, end: int) -> Tensor:
    return torch.arange(start, end, dtype=torch.float64).view(-1, 1, 1)


def per_token(function: Map, i: Tensor) -> Tensor:
    """The function's values as [tokens, 1, 1]."""
    return function(i).expand_as(i)


def key_maps(plan: Plan) -> list[Map]:
    """The cache holds one rotated copy of the keys for each of these."""
    return list(dict.fromkeys(band.k for band in plan.bands if band.q is not None))


def visible_bands(plan: Plan, i: Tensor) -> dict[tuple[int, int], BandRows]:
    """By the band's index and the copy of the keys that it reads."""
    bands, copies, end = {}, key_maps(plan), i + 1
    for index, band in enumerate(plan.bands):
        # The nearest band always holds the query's own key.
        start = band.start(i).clamp(min=0).minimum(end if index else i)
        if band.q is not None:
            bands[index, copies.index(band.k)] = BandRows(start, end, per_token(band.q, i))
        end = start
    return bands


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
