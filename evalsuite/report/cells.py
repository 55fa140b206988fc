"""The names and cells that several of a study's tables share."""

from dataclasses import replace

from evalsuite.report.formulas import Place
from evalsuite.report.inference import Difference
from evalsuite.report.metrics import in_points
from evalsuite.report.runs import Entry
from evalsuite.report.study import Study
from evalsuite.report.table import TO_SETTLE, Cell, Number, difference_cell, score_cell
from evalsuite.results import OVERALL, group_by

_SCORE_NAMES = {
    OVERALL: "Overall score",
    "perplexity": "Perplexity",
    "longppl": "LongPPL",
    "passkey": "Passkey score",
    "divergence": "Mean KL",
}
TEST_COLUMNS = ["difference", "corrected p", "verdict", TO_SETTLE]


def score_name(task: str) -> str:
    return _SCORE_NAMES.get(task, f"{task} score")


def tells_its_suite(study: Study, task: str) -> bool:
    """As perplexity and LongPPL do, whose suite is named after one of them."""
    return study.suite.name in (task, *study.suite.known_tasks)


def length_cell(study: Study, place: Place) -> str:
    """Blank in a suite that has no lengths."""
    return study.suite.length_name(place[1]) if any(study.lengths(place[0])) else ""


def task_cell(study: Study, task: str) -> str:
    """Blank where the table is of one task."""
    return "" if study.headlines == [task] else task


def number_cell(value: float | None, style: str, unit: str = "") -> Cell:
    return "" if value is None else Number(value, style, unit)


def percent_cell(share: float | None) -> Cell:
    return number_cell(None if share is None else 100 * share, ".1f", "%")


def score_cells(study: Study, place: Place) -> dict[Entry, Cell]:
    """The scores that are shown at one place, with the best marked.

    They compete as they are printed, within each model unless each has one method. A score that lacks samples
    is never marked, and where all tie there is no best.
    """
    cells = {entry: score_cell(study.scores[entry].get(place)) for entry in study.entries}
    results = {e: study.scores[e][place].result for e in study.entries if place in study.scores[e]}
    numbers = {e: cell for e, cell in cells.items() if isinstance(cell, Number) and results[e].n}
    by_model = len({entry.model for entry in study.entries}) < len(study.entries)

    def contest(entry: Entry) -> object:
        # Two tokenizers' perplexities do not compare.
        return entry.model * by_model, in_points(results[entry]) or entry.settings.get("tokenizer")

    # A divergence is measured from one method, which would always win with its 0.
    competing = (e for e in numbers if e.arm.scaling != e.protocol.get("divergence_from"))
    for rivals in group_by(competing, contest).values():
        printed = {entry: float(numbers[entry].figure(results[entry].score)) for entry in rivals}
        best = (max if in_points(results[rivals[0]]) else min)(printed.values())
        leaders = [entry for entry in rivals if printed[entry] == best]
        if len(leaders) < len(rivals):
            cells |= {e: replace(numbers[e], best=True) for e in leaders if not results[e].incomplete}
    return cells


def verdict_cells(difference: Difference | None) -> list[Cell]:
    """Under TEST_COLUMNS."""
    if difference is None or difference.corrected_p is None:
        return [difference_cell(difference), "", "not tested" if difference else "", ""]
    needed = Number(difference.samples_to_settle) if difference.samples_to_settle else ""
    return [difference_cell(difference), Number(difference.corrected_p, ".2g"), difference.verdict, needed]


def correction_note(study: Study, family: str = "this table") -> str:
    if dropped := len(study.dropped):
        family += f" and the {f'{dropped} methods' if dropped > 1 else 'method'} not shown"
    return (
        f"Paired by sample, with 95% intervals. The p-values have Holm's correction over {family}; the "
        "intervals have none."
    )
