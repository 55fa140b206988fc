"""The tables of a study, in order, and those of its scores and differences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from evalsuite.report.cells import (
    TEST_COLUMNS,
    correction_note,
    length_cell,
    score_cells,
    score_name,
    task_cell,
    verdict_cells,
)
from evalsuite.report.cost_table import cost_table
from evalsuite.report.divergence import divergence_table
from evalsuite.report.effective_length import Threshold, effective_length_table
from evalsuite.report.equal_cost import equal_cost_tables
from evalsuite.report.formulas import Place
from evalsuite.report.inference import Difference
from evalsuite.report.metrics import in_points, is_perplexity
from evalsuite.report.published import published_table
from evalsuite.report.study import Differences, Study
from evalsuite.report.table import Cell, Number, Table, score_cell
from evalsuite.results import OVERALL

_WEAKEST = 2  # tasks of each kind, for each method
# In a crowded sweep, a longer table is not printed, unless it is one of costs.
_MOST_ROWS, _COST_TABLES = 100, ("costs", "equal-cost")


def tables(study: Study, threshold: Threshold | None) -> list[Table]:
    breakdown = [task for task in study.rows if task not in study.headlines]
    found = [
        *_by_length(study),
        divergence_table(study),
        _by_task(study),
        _tests(study, study.differences, study.headlines, "differences", "Differences from the baseline"),
        _inside_window(study),
        effective_length_table(study, threshold),
        _weakest(study),
        *_by_depth(study),
        cost_table(study),
        *equal_cost_tables(study),
        published_table(study),
        _all_scores(study),
        _tests(study, study.differences, breakdown, "task-differences", "Differences by task", long=True),
    ]
    filled = [table.without_empty_columns() for table in found if table and table.rows]
    if not study.is_crowded_sweep:
        return filled
    return [
        replace(table, long=True)
        if len(table.rows) > _MOST_ROWS and table.name not in _COST_TABLES
        else table
        for table in filled
    ]


def _counts(study: Study, place: Place) -> Cell:
    counts = {study.scores[e][place].result.n for e in study.entries if place in study.scores[e]} or {0}
    return Number(min(counts)) if len(counts) == 1 else f"{min(counts):,}-{max(counts):,}"


def _by_length(study: Study) -> Iterator[Table]:
    for task in (task for task in study.headlines if any(study.lengths(task))):
        places = study.places([task])
        columns = [score_cells(study, place) for place in places]
        rows = [[entry.label, *(column[entry] for column in columns)] for entry in study.entries]
        rows.append(["(samples)", *(_counts(study, place) for place in places)])
        windows = {entry.model: f"{entry.window:,} tokens" for entry in study.entries if entry.window}
        results = (scores[at].result for scores in study.scores.values() for at in places if at in scores)
        note = "Lower is better." * (not all(map(in_points, results)))
        note += "".join(f" The trained window of {model} is {window}." for model, window in windows.items())
        header = ["method", *(length_cell(study, place) for place in places)]
        yield Table(f"{task}-by-length", f"{score_name(task)} by length", header, rows, note.strip())


def _by_task(study: Study) -> Table | None:
    places = [place for place in study.places(study.rows, with_repeats=True) if place[1] is None]
    if study.headlines == study.tasks and any(any(study.lengths(task)) for task in study.tasks):
        return None
    rows = [[place[0], _counts(study, place), *score_cells(study, place).values()] for place in places]
    header = ["task", "n", *(entry.label for entry in study.entries)]
    return Table("by-task", "Score by task", header, rows, keys=2)


def _all_scores(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for entry in study.entries:
        scores, names = study.scores[entry], [entry.model, entry.arm.method]
        for score in (
            scores[place] for place in study.places(study.rows, with_repeats=True) if place in scores
        ):
            row = score.result
            length = Number(row.length, "d") if isinstance(row.length, int) else row.length or ""
            counts = Number(row.n), *(Number(row.details.get(kind, 0)) for kind in ("failed", "missing"))
            rows.append([*names, row.task, length, *counts, score_cell(score), str(entry.alias or "")])
    header = ["model", "method", "task", "length", "n", "failed", "missing", "score", "name"]
    return Table("scores", "All scores", header, rows, long=True)


def _tests(
    study: Study, found: Differences, tasks: Sequence[str], name: str, title: str, long: bool = False
) -> Table:
    baselines = {pair.baseline.label for pair in found}
    rows: list[list[Cell]] = []
    for task in tasks:
        for pair, tests in found.items():
            against = pair.baseline.label if len(baselines) > 1 or long else ""
            for place in (place for place in study.places([task]) if place in tests):
                names = [task_cell(study, task), pair.entry.label, against, length_cell(study, place)]
                rows.append([*names, Number(tests[place].result.n), *verdict_cells(tests[place])])
    note = correction_note(study)
    if len(baselines) == 1:
        note = f"Against {min(baselines)}. {note}"
    if any(
        is_perplexity(each.result) for tests in found.values() for at, each in tests.items() if at[0] in tasks
    ):
        note += " Perplexity differs in percent, and lower is better."
    header = ["task", "method", "baseline", "length", "n", *TEST_COLUMNS]
    return Table(name, title, header, rows, note, keys=4, long=long)


def _inside_window(study: Study) -> Table:
    """It repeats the differences where each of its rows has just the samples of one of theirs."""

    def figures(tests: Mapping[Place, Difference]) -> set[tuple[str, int, float]]:
        return {
            (task, each.result.n, round(each.value, 9)) for (task, _), each in tests.items() if each.result.n
        }

    table = _tests(
        study, study.inside_window, study.headlines, "native-window", "Cost inside the trained window"
    )
    repeats = all(
        figures(tests) <= figures(study.differences[pair]) for pair, tests in study.inside_window.items()
    )
    return replace(table, repeats=repeats)


def _weakest(study: Study) -> Table | None:
    if study.headlines != [OVERALL]:
        return None
    rows: list[list[Cell]] = []
    for entry in study.entries:
        row = study.scores[entry]
        changes = next((found for pair, found in study.differences.items() if pair.entry is entry), {})
        cells = [at for at in study.places(study.tasks) if at in row and row[at].result.n]
        cells = [at for at in cells if at[1] or not any(study.lengths(at[0]))]
        lost = {at: changes[at].value for at in cells if at in changes and changes[at].value < 0}
        for kind, values in {"lowest": {at: row[at].result.score for at in cells}, "lost most": lost}.items():
            worst: dict[str, Place] = {}
            for place in sorted(values, key=values.__getitem__):
                worst.setdefault(place[0], place)
            for place in list(worst.values())[:_WEAKEST]:
                scores = score_cell(row[place]), score_cell(row.get((OVERALL, place[1])))
                change, _, verdict, _ = verdict_cells(changes.get(place))
                rows.append(
                    [entry.label, kind, place[0], length_cell(study, place), *scores, change, verdict]
                )
    header = ["method", "why", "task", "length", "score", "overall", "from baseline", "verdict"]
    note = (
        "Each method's lowest scores, and its largest losses to the baseline. The verdict is corrected over "
        "all tasks; the worst of many is in part bad luck."
    )
    return Table("weakest", "Weakest tasks", header, rows, note, keys=4)


def _by_depth(study: Study) -> Iterator[Table]:
    for task in study.headlines:
        rows: list[list[Cell]] = []
        for entry in study.entries:
            for place in study.places([task]):
                cells = [
                    score_cell(at_depth.get(entry, {}).get(place)) for at_depth in study.by_depth.values()
                ]
                if any(cells):
                    rows.append([entry.label, length_cell(study, place), *cells])
        note = "Over the samples whose depth is known. 0% is the start of the context."
        header = ["method", "length", *study.by_depth]
        yield Table(f"{task}-by-depth", f"{score_name(task)} by evidence depth", header, rows, note, keys=2)
