"""RULER's summaries of a score over lengths."""

from collections.abc import Mapping
from itertools import takewhile
from statistics import fmean
from typing import Any

THRESHOLD = 85.6  # Llama-2-7B-chat's score at 4k
RELATIVE_THRESHOLD = 0.85  # of the score at the shortest length


def curve_details(scores: Mapping[int, float]) -> dict[str, Any]:
    lengths = sorted(scores)
    values = [scores[length] for length in lengths]
    weights = range(1, len(lengths) + 1)
    passes = [value > THRESHOLD for value in values]
    kept = [value >= RELATIVE_THRESHOLD * values[0] > 0 for value in values]
    return {
        "weighted_increasing": fmean(values, weights),
        "weighted_decreasing": fmean(values, weights[::-1]),
        "effective_length": _last_before_failure(lengths, passes),
        "passes_again": passes != sorted(passes, reverse=True),
        "relative_effective_length": _last_before_failure(lengths, kept),
    }


def _last_before_failure(lengths: list[int], passes: list[bool]) -> str:
    """As RULER's table writes it: "32K", "<4K" if the first fails, and ">128K" if none does."""
    count = len(list(takewhile(bool, passes)))
    length = lengths[max(count - 1, 0)]
    bound = ">" if all(passes) else "" if count else "<"
    return bound + (f"{length // 1024}K" if length % 1024 == 0 else str(length))
