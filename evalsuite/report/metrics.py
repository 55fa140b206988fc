"""Each metric as counts that add up over samples, so that it can be computed again on any subset."""

from collections.abc import Callable, Sequence
from math import log
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from evalsuite.metrics.bleu import bleu_counts, bleu_of_counts
from evalsuite.results import Result
from evalsuite.samples import Record
from evalsuite.suites.base import Suite

Floats: TypeAlias = NDArray[np.float64]


class Metric(NamedTuple):
    counts: Callable[[Record], Sequence[float]]
    values: Callable[[Floats], Floats]  # of each row of summed counts

    def value(self, record: Record) -> float:
        return float(self.values(np.array([self.counts(record)], float))[0])


def is_perplexity(result: Result) -> bool:
    return result.details.get("metric") == "perplexity"


def is_divergence(result: Result) -> bool:
    return result.details.get("metric") == "divergence"


def in_points(result: Result) -> bool:
    """Whether it lies from 0 to 100, with higher better. The others have no top, and lower is better."""
    return not (is_perplexity(result) or is_divergence(result))


def additive(result: Result) -> float:
    """The result on the scale on which it is averaged: a perplexity as a loss."""
    return log(result.score) if is_perplexity(result) else result.score


def metric_of(suite: Suite, name: str) -> Metric:
    """For a result's `metric`. It gives values on the scale of `additive`."""
    if name == "perplexity":
        return Metric(lambda r: ((r.loss or 0) * (r.scored_tokens or 0), r.scored_tokens or 0), _ratios)
    if not name.startswith("bleu"):
        return Metric(lambda record: (record.score or 0, 1), _ratios)

    def counts(record: Record) -> Sequence[float]:
        outputs, answers = map(suite.scored_part, record.each_draw), tuple(record.answers)
        of_draws = (bleu_counts(output, answers, name == "bleu-zh") for output in outputs)
        return [sum(column) for column in zip(*of_draws, strict=True)]

    return Metric(counts, lambda sums: 100 * np.array([bleu_of_counts(row) for row in sums.tolist()]))


def _ratios(sums: Floats) -> Floats:
    return sums[:, 0] / sums[:, 1]
