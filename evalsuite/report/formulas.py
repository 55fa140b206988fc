"""Finds how a suite weighs its samples in each of its results, by asking the suite itself.

A cell holds the samples that a suite tells apart only by their scores. With one cell perfect and all others
at zero, each result shows that cell's weight. So a new suite needs no code here.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeAlias

import numpy as np

from evalsuite.report.metrics import Floats, Metric, additive
from evalsuite.results import OVERALL
from evalsuite.samples import Length, Record
from evalsuite.suites.base import Suite

Place: TypeAlias = tuple[str, Length]  # names a result: its task or aggregate, and its length

_SENTENCE = "a b c d e f g h"


def cell_of(record: Record) -> Hashable:
    return record.task, record.length, tuple(sorted(record.traits.items())) if record.traits else ()


def agree(one: float, other: float) -> bool:
    return abs(one - other) < 1e-9 * max(1, abs(one))


class Formulas:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._known: dict[Hashable, dict[Place, Floats]] = {}

    def weights(self, cells: Sequence[Sequence[Record]], metrics: Sequence[Metric]) -> dict[Place, Floats]:
        """Over the cells, for each result that is a weighted mean of them."""
        examples = [cell[0].each_draw[0] for cell in cells]
        sizes = [len(cell) for cell in cells]
        levels = np.random.default_rng(0).uniform(50, 100, len(cells)).tolist()
        trial = list(map(_scoring, examples, levels))
        expected = self._results(trial, sizes)
        values = np.array([metric.value(record) for metric, record in zip(metrics, trial, strict=True)])

        def confirmed(found: Mapping[Place, Floats]) -> dict[Place, Floats]:
            return {
                place: weights
                for place, weights in found.items()
                if weights.min() >= 0
                and agree(weights.sum(), 1)
                and agree(weights @ values, expected.get(place, np.nan))
            }

        # Two short cuts. Most weights do not depend on the cells' sizes, and then one sample of each will do.
        if _same(self._results(trial, [1] * len(cells)), expected):
            sizes = [1] * len(cells)
        # Those that do are mostly of plain means, which need no asking.
        elif len(pooled := confirmed(_pooled(examples, sizes))) == len(expected):
            return pooled
        key = tuple(zip(map(cell_of, examples), sizes, strict=True))
        if key not in self._known:
            self._known[key] = self._ask(examples, sizes, list(expected))
        return confirmed(self._known[key])

    def _ask(self, examples: list[Record], sizes: list[int], places: list[Place]) -> dict[Place, Floats]:
        zeros, columns = [_scoring(record, 0) for record in examples], []
        for index, record in enumerate(examples):
            results = self._results([*zeros[:index], _scoring(record, 100), *zeros[index + 1 :]], sizes)
            columns.append([results.get(place, np.nan) / 100 for place in places])
        return dict(zip(places, np.array(columns).T, strict=True))

    def _results(self, examples: Sequence[Record], sizes: Sequence[int]) -> dict[Place, float]:
        records = [each for record, size in zip(examples, sizes, strict=True) for each in [record] * size]
        logging.disable(logging.WARNING)  # a warning would speak of these made-up samples
        try:
            return {(row.task, row.length): additive(row) for row in self._suite.summarize(records)}
        finally:
            logging.disable(logging.NOTSET)


def _pooled(examples: Sequence[Record], sizes: Sequence[int]) -> dict[Place, Floats]:
    """The weights of a mean over all the samples of each task, trait and length."""
    counts: dict[Place, Floats] = defaultdict(lambda: np.zeros(len(sizes)))
    for index, record in enumerate(examples):
        traits = (f"{trait}:{value}" for trait, value in (record.traits or {}).items())
        for place in product((record.task, *traits, OVERALL), (record.length, None)):
            counts[place][index] = sizes[index]
    return {place: count / count.sum() for place, count in counts.items()}


def _scoring(record: Record, level: float) -> Record:
    """A record of the same cell that gets 0 or 100 at those levels under every metric, or else between."""
    output = _SENTENCE[: round(len(_SENTENCE) * level / 100)]
    return replace(
        record, id="", score=level, loss=level, pred=output, answers=[_SENTENCE], prompt_tokens=None
    )


def _same(one: Mapping[Place, float], other: Mapping[Place, float]) -> bool:
    return one.keys() == other.keys() and all(agree(one[place], other[place]) for place in one)
