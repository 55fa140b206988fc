"""The few sentences that open a report: what won, where, by how much and at what cost.

They call a method better or worse only where a corrected test does.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from evalsuite.report.cells import score_name, tells_its_suite
from evalsuite.report.costs import costs, finished_at
from evalsuite.report.equal_cost import unlike
from evalsuite.report.formulas import Place
from evalsuite.report.inference import Difference, Score
from evalsuite.report.metrics import in_points, is_divergence
from evalsuite.report.pairing import Pair
from evalsuite.report.spending import Measure
from evalsuite.report.study import Study
from evalsuite.report.table import Cell, Number, difference_cell, score_cell
from evalsuite.results import OVERALL, group_by

_MOST_NAMED = 3  # methods in one list
_SPENT = {
    Measure.KEPT: "kept {} of the baseline's cache",
    Measure.DENSITY: "computed {} of the baseline's query-key pairs",
    Measure.READ: "read {} of the baseline's entries",
}
_Tests = Mapping[Pair, Mapping[Place, Difference]]


def verdict(study: Study) -> list[str]:
    """A paragraph for each headline and baseline."""
    found = []
    for task in study.headlines:
        places = study.places([task])
        tests = {
            pair: {at: each[at] for at in places if at in each} for pair, each in study.differences.items()
        }
        name = score_name(task) + f" on {study.suite.name}" * (not tells_its_suite(study, task))
        groups = group_by(filter(tests.get, tests), lambda pair: (not pair.same_model, pair.baseline))
        paragraphs = []
        for (of_models, baseline), pairs in sorted(groups.items(), key=lambda group: group[0][0]):
            heading = name if of_models or baseline.omits_model else f"{name}, for {baseline.model}"
            paragraphs.append([f"{heading}:", *_compared(study, {pair: tests[pair] for pair in pairs})])
        paragraphs = paragraphs or [[f"{name}:", _not_compared(study, task)]]
        if len(paragraphs) > 1:
            paragraphs.append([])  # for what holds of them all
        paragraphs[-1] += [*_at_equal_cost(study, places), *_by_task(study, tests), *_caveats(study, places)]
        found += [" ".join(sentences) for sentences in paragraphs if sentences]
    return found


def _name(pair: Pair) -> str:
    """Of its entry. Within one model, the paragraph's heading has the model."""
    return pair.entry.method if pair.same_model else pair.entry.label


def _baseline_name(pair: Pair) -> str:
    return pair.baseline.method if pair.same_model else pair.baseline.label


def _not_compared(study: Study, task: str) -> str:
    said = []
    for entry in study.entries:
        scores = study.scores[entry]
        if places := [at for at in study.places([task]) if at in scores and scores[at].result.n]:
            said.append(
                f"{entry.label} has {_unmarked(score_cell(scores[places[-1]]))}{_at(study, places[-1])}"
            )
    return f"{_listed(said)}. Nothing is compared." if said else "no sample has a score."


def _compared(study: Study, tests: _Tests) -> Iterator[str]:
    """Of the methods that have one baseline."""
    baseline = _baseline_name(next(iter(tests)))
    wins, losses = _with_verdict(tests, "better"), _with_verdict(tests, "worse")
    if wins:
        yield from _winners(study, wins)
    elif any(each.p is not None for found in tests.values() for each in found.values()):
        yield f"no {'method' if next(iter(tests)).same_model else 'other model'} is shown to beat {baseline}."
    else:
        yield f"no difference from {baseline} could be tested, as that takes two samples or documents."
        return
    if losses:
        # The winners' losses are a part of their cost, so they come first.
        said = [
            f"{_name(pair)}{_where(study, list(losses[pair]))} ({_size(study, losses[pair])})"
            for pair in sorted(losses, key=lambda pair: pair not in wins)
        ]
        yield f"Worse than {baseline}: {_listed(said)}."
    others = {pair: found for pair, found in tests.items() if pair not in wins and pair not in losses}
    yield from _undecided(study, others)


def _with_verdict(tests: _Tests, *wanted: str) -> _Tests:
    chosen = {
        pair: {place: each for place, each in found.items() if each.verdict in wanted}
        for pair, found in tests.items()
    }
    return {pair: found for pair, found in chosen.items() if found}


def _last(study: Study, tests: _Tests) -> Place:
    """The longest length that any of them has, or else the whole task."""
    places = {place for found in tests.values() for place in found}
    ordered = [place for place in study.places([next(iter(places))[0]]) if place in places]
    return next((place for place in reversed(ordered) if place[1]), ordered[-1])


def _winners(study: Study, wins: _Tests) -> Iterator[str]:
    """In full, the one that gains most at the longest length at which any gains."""
    place = _last(study, wins)
    leader = max(
        (pair for pair in wins if place in wins[pair]), key=lambda pair: abs(wins[pair][place].value)
    )
    gain = wins[leader][place]
    ours, theirs = (_unmarked(score_cell(Score(each, None))) for each in (gain.result, gain.baseline))
    has_several = sum(bool(length) for _, length in wins[leader]) > 1
    there = f"At {study.suite.length_name(place[1])} it" if has_several else "It"
    yield f"{_name(leader)} beats {_baseline_name(leader)}{_where(study, list(wins[leader]))}."
    yield f"{there} has {ours} against {theirs}, a difference of {_amount(gain)}."
    if spent := [*_time(leader, place), *_shares(study, leader, place)]:
        yield f"It {_listed(spent, most=len(spent))}."
    if others := [pair for pair in wins if pair is not leader]:
        said = [f"{_name(pair)}{_where(study, list(wins[pair]))}" for pair in others]
        yield f"Also better than {_baseline_name(leader)}: {_listed(said)}."
    rivals = [pair.entry for pair in others if place in wins[pair] and pair.same_model]
    if rivals:
        close = [rival.method for rival in rivals if not study.beats(leader.entry, rival, place)]
        claim = f"is not shown to beat {_listed(close, 'or')}" if close else "also beats every other winner"
        yield f"{_name(leader)} {claim}{_at(study, place)}."


def _undecided(study: Study, tests: _Tests) -> Iterator[str]:
    """Within noise is not the same as equal, so the cheapest of them is given with its interval."""
    verdicts = {
        pair: {each.verdict for each in found.values() if each.p is not None} for pair, found in tests.items()
    }

    def kind(pair: Pair) -> str:
        return min(verdicts[pair], default="not tested") if len(verdicts[pair]) < 2 else "within noise"

    for name, pairs in group_by(tests, kind).items():
        yield f"{name.capitalize()}: {_listed([_name(pair) for pair in pairs])}."
    if not (tested := {pair: tests[pair] for pair in tests if verdicts[pair]}):
        return
    place = _last(study, tested)
    saved = {pair: _savings(study, pair, place) for pair in tested if place in tested[pair]}
    if savers := [pair for pair in saved if saved[pair] and tested[pair][place].interval]:
        pair = min(savers, key=lambda pair: min(saved[pair].values()))
        spent = _listed(_shares(study, pair, place))
        yield f"{_name(pair)} {spent}{_at(study, place)}, and differs by {_amount(tested[pair][place])}."


def _at_equal_cost(study: Study, places: Sequence[Place]) -> Iterator[str]:
    """The widest gap between two methods that are alike in all their costs."""
    fair = {
        pair: {at: found[at] for at in places if at in found and not unlike(study, pair, at)}
        for pair, found in study.equal_cost.items()
    }
    if not (tests := [each for found in fair.values() for each in found.values() if each.p is not None]):
        return
    if not (settled := _with_verdict(fair, "better", "worse")):
        yield "In the fair pairs at equal cost, no method is shown to beat another."
        return
    place = _last(study, settled)
    pair = max(
        (pair for pair in settled if place in settled[pair]), key=lambda p: abs(settled[p][place].value)
    )
    gap = settled[pair][place]
    claim = f"{pair.entry.label} is {gap.verdict} than {pair.baseline.label}{_at(study, place)}"
    yield f"At equal cost, {claim}: {_amount(gap)}."
    if len(tests) > 1:
        yield f"The gap is beyond noise in {sum(each.settled for each in tests)} of {len(tests)} such pairs."


def _by_task(study: Study, headline: _Tests) -> Iterator[str]:
    """An overall score can hide a loss on one task."""
    if study.headlines != [OVERALL]:
        return
    losses = _with_verdict(study.differences, "worse")
    said = []
    for pair in (pair for pair in losses if pair not in _with_verdict(headline, "worse")):
        if tasks := list(dict.fromkeys(task for task, _ in losses[pair] if task in study.tasks)):
            said.append(f"{pair.entry.label} ({_listed(tasks)})")
    if said:
        yield f"Worse on single tasks: {_listed(said)}."


def _caveats(study: Study, places: Sequence[Place]) -> Iterator[str]:
    entries = dict.fromkeys([*study.entries, *(pair.baseline for pair in study.pairs)])
    results = [study.scores[e][at].result for e in entries for at in places if at in study.scores[e]]
    if any(result.partial for result in results):
        yield "The score is over fewer tasks than the benchmark defines."
    if any(result.incomplete for result in results):
        yield "Some samples have no score, and are left out."
    if dropped := sum(entry not in entries for entry in study.dropped):
        yield f"This leaves out {dropped} dropped method{'s' * (dropped > 1)}."


def _time(pair: Pair, place: Place) -> list[str]:
    ours, theirs = (costs(finished_at(entry, place)).seconds for entry in (pair.entry, pair.baseline))
    if ours is None or theirs is None:
        return []
    style = ",.0f" if min(ours, theirs) >= 100 else "#.3g"
    return [f"took {ours:{style}} s a sample against {theirs:{style}}"]


def _savings(study: Study, pair: Pair, place: Place) -> dict[Measure, float]:
    """Its share of the baseline's, in each cost that it lowers."""
    if not pair.same_model:
        return {}
    measures = Measure if pair.entry.selects else [Measure.KEPT]
    shares = {each: study.spending.share(each, pair.entry, pair.baseline, place) for each in measures}
    return {m: share for m, share in shares.items() if share and study.spending.saves(m, pair.entry, place)}


def _shares(study: Study, pair: Pair, place: Place) -> list[str]:
    """What it saves, and its cache where that is known."""
    shares = _savings(study, pair, place)
    if pair.same_model and (kept := study.spending.share(Measure.KEPT, pair.entry, pair.baseline, place)):
        shares = {Measure.KEPT: kept} | shares
    said = {measure: _SPENT[measure].format(f"{100 * share:.3g}%") for measure, share in shares.items()}
    if Measure.KEPT in said and study.spending.nominal(pair.entry, place):
        said[Measure.KEPT] += " in nominal bytes"
    return list(said.values())


def _unmarked(cell: Cell) -> str:
    """The caveats say in words what a table's marks do."""
    return str(replace(cell, marks="") if isinstance(cell, Number) else cell)


def _amount(difference: Difference) -> str:
    unit = " points" if in_points(difference.result) else " nats" if is_divergence(difference.result) else ""
    return _unmarked(difference_cell(difference)).replace(" [", f"{unit} [")


def _size(study: Study, found: Mapping[Place, Difference]) -> str:
    """Of one method's differences, that at the longest length."""
    at_lengths = [place for place in found if place[1]]
    place = (at_lengths or list(found))[-1]
    return _amount(found[place]) + _at(study, place) * (len(at_lengths) > 1)


def _at(study: Study, place: Place) -> str:
    return _where(study, [place])


def _where(study: Study, places: Sequence[Place]) -> str:
    """The places are of one task, in order. This is blank if the task has no lengths."""
    every = [length for length in study.lengths(places[0][0]) if length]
    lengths = [length for _, length in places if length]
    if not lengths:
        return " over all lengths together" if every else ""
    names = list(map(study.suite.length_name, lengths))
    start = every.index(lengths[0])
    if len(lengths) > 2 and lengths == every[start : start + len(lengths)]:
        return f" from {names[0]} to {names[-1]}"
    return f" at {_listed(names, most=len(names))}"


def _listed(items: Sequence[str], conjunction: str = "and", most: int = _MOST_NAMED) -> str:
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most} more"]
    if len(items) == 1:
        return items[0]
    comma = "," * (len(items) > 2 or any(" and " in item for item in items))
    return f"{', '.join(items[:-1])}{comma} {conjunction} {items[-1]}"
