"""The tables of differences between methods that spend the same."""

from collections.abc import Iterator, Sequence
from functools import reduce

from evalsuite.report.budgets import sees_question
from evalsuite.report.cells import (
    TEST_COLUMNS,
    correction_note,
    length_cell,
    percent_cell,
    task_cell,
    verdict_cells,
)
from evalsuite.report.costs import NOMINAL_NOTE, costs, finished_at
from evalsuite.report.formulas import Place
from evalsuite.report.inference import is_better
from evalsuite.report.pairing import Pair
from evalsuite.report.runs import Entry
from evalsuite.report.spending import TOLERANCE, Measure
from evalsuite.report.study import Study
from evalsuite.report.table import Cell, Number, Table
from evalsuite.results import group_by

_MEASURE_NAMES = {Measure.KEPT: "kept", Measure.DENSITY: "density", Measure.READ: "read"}


def equal_cost_tables(study: Study) -> Iterator[Table]:
    """Each method against its best rivals, and then all the pairs if there are more."""
    rivalries = {at: found for at in study.places(study.headlines) if (found := list(_rivalries(study, at)))}
    last_lengths = dict(list(rivalries))
    best: list[list[Cell]] = []
    every: list[list[Cell]] = []
    for place, groups in rivalries.items():
        for pairs in groups:
            rows = {pair.baseline: _equal_cost_row(study, pair, place) for pair in pairs}
            every += rows.values()
            if not study.is_crowded_sweep or place in last_lengths.items():
                best.append(rows[_best(study, list(rows), place)])
    names = ["task", "method", "against", "length", "unlike in"]
    spent = (f"{name} of {whose}" for name in _MEASURE_NAMES.values() for whose in ("baseline", "the other"))
    header = [*names, "n", *TEST_COLUMNS, *spent]
    ending = "The last columns give each method's cost as a share of the baseline's, and of its rival's. "
    ending += correction_note(study, f"all {len(every):,} pairs at equal cost" if every[1:] else "this pair")
    ending += " Perplexity differs in percent, and lower is better." * ("perplexity" in study.headlines)
    ending += f" {NOMINAL_NOTE}" * any("nominal" in str(row[len(names) - 1]) for row in every)
    selects = any(entry.selects for entry in study.entries)
    measures = "kept bytes, density or entries read" if selects else "kept bytes"
    opening = f"Methods whose {measures} agree within {TOLERANCE:.0%} on the samples that both finished."
    note = f"{opening} A row compares a method with its best rival. An unfair pair has a row of its own."
    yield Table("equal-cost", "Differences at equal cost", header, best, f"{note} {ending}", keys=4)
    if len(every) > len(best):
        note = f"{opening} Each pair has one row, with the better method under 'against'. {ending}"
        yield Table("equal-cost-pairs", "All pairs at equal cost", header, every, note, keys=4, long=True)


def _rivalries(study: Study, place: Place) -> Iterator[list[Pair]]:
    """The pairs at equal cost, in groups that have one entry and one kind of rival."""
    pairs = (pair for pair, tests in study.equal_cost.items() if place in tests)
    by_entry = group_by(pairs, lambda pair: pair.entry)
    # The methods of a budget stand together, from the largest budget down.
    leaders = {entry: _best(study, [pair.baseline for pair in own], place) for entry, own in by_entry.items()}
    spent = {entry: costs(finished_at(entry, place)) for entry in set(leaders.values())}
    ranks = {e: [-(x or 0) for x in (c.kept_mib, c.density, c.entries_read)] for e, c in spent.items()}
    for entry in sorted(
        filter(by_entry.__contains__, study.entries), key=lambda e: (e.model, ranks[leaders[e]])
    ):
        groups = group_by(by_entry[entry], lambda pair: unlike(study, pair, place))
        yield from (groups[kind] for kind in sorted(groups))


def unlike(study: Study, pair: Pair, place: Place) -> str:
    """What keeps a pair from being a fair one."""
    entries, found = (pair.entry, pair.baseline), []
    ours, theirs = ("seen" if sees_question(entry) else "hidden" for entry in entries)
    if ours != theirs:
        found.append(f"question {ours} against {theirs}")
    ours, theirs = ("nominal" if study.spending.nominal(entry, place) else "real" for entry in entries)
    if ours != theirs:
        found.append(f"{ours} bytes against {theirs}")
    for measure in study.spending.saved_by_either(*entries, place):
        if not study.spending.agree(measure, *entries, place):
            found.append(measure.value.replace("_", " "))
    return "; ".join(found)


def _best(study: Study, entries: Sequence[Entry], place: Place) -> Entry:
    results = {entry: study.scores[entry][place].result for entry in entries}
    return reduce(lambda best, entry: entry if is_better(results[entry], results[best]) else best, entries)


def _equal_cost_row(study: Study, pair: Pair, place: Place) -> list[Cell]:
    entry, difference = pair.entry, study.equal_cost[pair][place]
    saved = study.spending.saved_by_either(entry, pair.baseline, place)
    spent = (
        study.spending.share(measure, entry, other, place) if measure in saved else None
        for measure in _MEASURE_NAMES
        for other in (study.baseline(entry), pair.baseline)
    )
    names = task_cell(study, place[0]), entry.label, pair.baseline.label, length_cell(study, place)
    tests = Number(difference.result.n), *verdict_cells(difference)
    return [*names, unlike(study, pair, place), *tests, *map(percent_cell, spent)]
