"""All that is estimated for one suite: scores, differences, and both on the subsets that matter."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import comb
from operator import is_

from evalsuite.report import inference
from evalsuite.report.budgets import sweeps
from evalsuite.report.depths import depth_names
from evalsuite.report.formulas import Formulas, Place
from evalsuite.report.inference import Difference, Score
from evalsuite.report.jackknife import Resampled, Units, resample
from evalsuite.report.pairing import Pair, failing_together
from evalsuite.report.runs import Entry
from evalsuite.report.spending import Spending
from evalsuite.report.stopped import WHOLE, Look, at_last_looks
from evalsuite.results import OVERALL, group_by
from evalsuite.samples import Length, Record

_MOST_METHODS = 12  # that one panel of a figure shows well

Differences = dict[Pair, dict[Place, Difference]]


def in_order(entries: Sequence[Entry]) -> list[Entry]:
    """Those that are shown, by rank, with each model's together."""
    ranked = sorted((entry for entry in entries if entry.shown), key=lambda entry: entry.rank or 0)
    return list(chain(*group_by(ranked, lambda entry: entry.model).values()))


class Study:
    """Its entries, pairs and differences are those that are shown.

    The dropped entries are tested too, and count in each correction. Otherwise dropping methods after seeing
    their results would make the others' p-values smaller.
    """

    def __init__(self, entries: Sequence[Entry], pairs: Sequence[Pair]) -> None:
        self.suite, self.entries = entries[0].suite, in_order(entries)
        self.dropped = [pair.entry for pair in pairs if not pair.entry.shown]
        self.pairs = [pair for entry in self.entries for pair in pairs if pair.entry is entry]
        self._all_pairs = pairs
        self.units = Units(record for entry in entries for record in entry.records.values())
        self._formulas = Formulas(self.suite)
        self._done: dict[Entry, list[tuple[Sequence[Record], Resampled]]] = {entry: [] for entry in entries}
        self.scores = {entry: self._scores(entry, list(entry.records.values())) for entry in entries}
        results = [score.result for scores in self.scores.values() for score in scores.values()]
        self.tasks = list(dict.fromkeys(row.task for row in results if row.tasks is None))
        aggregates = sorted({row.task: 0 for row in results if row.tasks}, key=lambda name: name == OVERALL)
        self.rows = [*self.tasks, *aggregates]
        # What stands for the suite: its overall score, unless there is none or it has but one task.
        self.headlines = [OVERALL] if OVERALL in aggregates and len(self.tasks) > 1 else self.tasks
        # A failure makes a row for its whole task, even in a suite that gives none.
        places = {(row.task, row.length): 0 for row in results if row.n or row.length}
        places |= {(task, None): 0 for task in self.rows if task not in dict(list(places))}
        if self.headlines == [OVERALL]:
            for scores in self.scores.values():
                scores |= _lost_overall(scores)
                places |= {place: 0 for place in scores if place[0] == OVERALL}
        self._lengths = group_by(places, lambda place: place[0])
        # Such a whole task is neither shown beside its length, nor tested again.
        self._repeats = {(task, None) for task, its in self._lengths.items() if self._is_one_length(its)}

    def _is_one_length(self, places: Sequence[Place]) -> bool:
        """Whether they are a whole task and its only length, with the same samples."""
        counts = [[each[at].result.n if at in each else 0 for each in self.scores.values()] for at in places]
        return sorted(length is None for _, length in places) == [False, True] and counts[0] == counts[1]

    def lengths(self, task: str, with_repeats: bool = False) -> list[Length]:
        """Rising. None, the whole task, comes last if the suite has it and it repeats no length."""
        lengths = [at[1] for at in self._lengths[task] if with_repeats or at not in self._repeats]
        return self.suite.in_order(filter(None, lengths)) + [length for length in lengths if length is None]

    def places(self, tasks: Sequence[str], with_repeats: bool = False) -> list[Place]:
        return [(task, length) for task in tasks for length in self.lengths(task, with_repeats)]

    def longest(self, entry: Entry, task: str) -> Length:
        scored = [length for length in self.lengths(task) if length and (task, length) in self.scores[entry]]
        return scored[-1] if scored else None

    def baseline(self, entry: Entry) -> Entry:
        """Of its own model."""
        return next((p.baseline for p in self._all_pairs if p.entry is entry and p.same_model), entry)

    @cached_property
    def differences(self) -> Differences:
        """The headlines are one family of tests, and the breakdown is another."""
        found = {pair: self._compare(pair, pair.samples) for pair in self._all_pairs}
        headlines = _corrected(found, lambda place: place[0] in self.headlines)
        breakdown = _corrected(found, lambda place: place[0] not in self.headlines)
        return {pair: headlines[pair] | breakdown[pair] for pair in self.pairs}

    @cached_property
    def inside_window(self) -> Differences:
        """The headlines' differences on the samples that fit the trained window under both methods."""
        found = {}
        for pair in (pair for pair in self._all_pairs if pair.same_model):
            window = pair.entry.window or 0
            samples = [
                both for both in pair.samples if not (_past(both[0], window) or _past(both[1], window))
            ]
            found[pair] = self._compare(pair, samples)
        whole = {task for places in found.values() for task, length in places if length is None}
        tests = _corrected(
            found, lambda at: at[0] in self.headlines and (at[1] is None or at[0] not in whole)
        )
        return {pair: tests[pair] for pair in self.pairs if pair in tests}

    def beats(self, one: Entry, other: Entry, place: Place) -> bool:
        """Of one model's entries, which may have been picked by their scores, as may the place.

        So Bonferroni's correction is over every pair of entries at every place of the headlines.
        """
        pair = Pair(one, other)
        difference = self._compare(pair, pair.samples, [place]).get(place)
        if difference is None or difference.p is None:
            return False
        tests = comb(len(self.scores), 2) * len(self.places(self.headlines))
        return difference.better and difference.p * tests < inference.LEVEL

    @cached_property
    def is_crowded_sweep(self) -> bool:
        """Whether a model has too many methods to show together, because several sweep their budgets."""
        for entries in group_by(self.entries, lambda entry: entry.model).values():
            measured = any(r.kept_bytes for entry in entries for r in entry.records.values())
            swept = [sweep for sweep in sweeps(entries).values() if len(sweep) > 1]
            if measured and len(entries) > _MOST_METHODS and len(swept) > 1:
                return True
        return False

    @cached_property
    def spending(self) -> Spending:
        return Spending({entry: self.baseline(entry) for entry in self.scores}, self.places(self.headlines))

    @cached_property
    def equal_cost(self) -> Differences:
        """The headlines' differences between all methods that spend the same, as one family of tests.

        A pair's baseline is the one with the better score.
        """
        places = defaultdict[Pair, list[Place]](list)
        for place in self.places(self.headlines):
            for one, other in self.spending.at_equal_cost(place):
                if place in self.scores[one] and place in self.scores[other]:
                    leads = inference.is_better(*(self.scores[each][place].result for each in (other, one)))
                    places[Pair(one, other) if leads else Pair(other, one)].append(place)
        # On a copy of the pair, so that the samples of many pairs do not stay in memory.
        found = {pair: self._compare(pair, replace(pair).samples, at) for pair, at in places.items()}
        tests = _corrected(found, lambda place: True)
        return {pair: each for pair, each in tests.items() if pair.entry.shown and pair.baseline.shown}

    @cached_property
    def by_depth(self) -> dict[str, dict[Entry, dict[Place, Score]]]:
        """From the start of the context to its end. Depths are in bins if they are many, or samples few."""
        placed = {e: [r for r in e.records.values() if r.depth is not None] for e in self.entries}
        of_all_tasks = self.headlines == [OVERALL]
        names = depth_names(
            {
                ((of_all_tasks or r.task, r.length), r.depth or 0)
                for records in placed.values()
                for r in records
            }
        )
        found: dict[str, dict[Entry, dict[Place, Score]]] = {name: {} for name in names.values()}
        for entry, records in placed.items():
            for name, group in group_by(records, lambda record: names[record.depth or 0]).items():
                found[name][entry] = self._scores(entry, group)
        return found if len(found) > 1 else {}

    def _resample(self, entry: Entry, records: Sequence[Record], look: Look) -> Resampled:
        """Once for each set of records, as a baseline's serve many pairs."""
        if look is not WHOLE:
            return resample(entry.suite, records, self.units, self._formulas, look.among, look.scales)
        for known, resampled in self._done[entry]:
            if len(known) == len(records) and all(map(is_, known, records)):
                return resampled
        self._done[entry].append((records, resample(entry.suite, records, self.units, self._formulas)))
        return self._done[entry][-1][1]

    def _scores(self, entry: Entry, records: Sequence[Record]) -> dict[Place, Score]:
        def at(look: Look) -> dict[Place, Score]:
            return inference.scores(self._resample(entry, [r for r in records if look.has(r.source)], look))

        return at_last_looks(entry.looks, entry.records.values(), at)

    def _compare(
        self, pair: Pair, samples: Sequence[tuple[Record, Record]], only: Sequence[Place] | None = None
    ) -> dict[Place, Difference]:
        looks = pair.entry.looks | pair.baseline.looks

        def at(look: Look) -> dict[Place, Difference]:
            ours, theirs = failing_together([both for both in samples if look.has(both[0].source)])
            resampled = self._resample(pair.entry, ours, look)
            found = inference.differences(
                resampled.at(only) if only else resampled, self._resample(pair.baseline, theirs, look)
            )
            found = {place: each for place, each in found.items() if place not in self._repeats}
            if not looks.margin:
                return found
            return {place: replace(each, margin=looks.margin) for place, each in found.items()}

        return at_last_looks(looks, chain(pair.entry.records.values(), pair.baseline.records.values()), at)


def _lost_overall(scores: Mapping[Place, Score]) -> dict[Place, Score]:
    """A suite gives no overall score at a length with no finished sample, and a gap would hide that."""
    lost = (score.result for (_, length), score in scores.items() if (OVERALL, length) not in scores)
    found = {}
    for length, rows in group_by((row for row in lost if not row.n), lambda row: row.length).items():
        counts = sum((Counter[str](row.details) for row in rows), Counter[str]())
        found[OVERALL, length] = Score(replace(rows[0], task=OVERALL, details=dict(counts)), None)
    return found


def _corrected(
    found: Mapping[Pair, Mapping[Place, Difference]], wanted: Callable[[Place], bool]
) -> Differences:
    keys = [(pair, place) for pair, tests in found.items() for place in tests if wanted(place)]
    family: Differences = {pair: {} for pair in found}
    adjusted = inference.corrected([found[pair][place] for pair, place in keys])
    for (pair, place), difference in zip(keys, adjusted, strict=True):
        family[pair][place] = difference
    return family


def _past(record: Record, window: int) -> bool:
    if record.past_window is not None:
        return record.past_window
    # A failed sample has only its prompt to go by, and a missing one only its length.
    return (record.prompt_tokens or (record.length if isinstance(record.length, int) else 0)) > window
