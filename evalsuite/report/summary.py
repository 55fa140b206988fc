"""One table across suites: a row for each method, and a column for each headline."""

from collections import Counter
from collections.abc import Hashable, Sequence

from evalsuite.report.cells import score_cells, tells_its_suite
from evalsuite.report.metrics import in_points, is_divergence
from evalsuite.report.runs import Entry
from evalsuite.report.study import Study, in_order
from evalsuite.report.table import Cell, Table
from evalsuite.results import OVERALL, group_by


def summary_table(studies: Sequence[Study]) -> Table:
    """A column is of the whole task, or else of its longest length."""
    header, columns, lower, results = ["method"], list[dict[Entry, Cell]](), [], []
    for study in studies:
        for task in study.headlines:
            place = task, study.lengths(task)[-1]
            length = study.suite.length_name(place[1]) if place[1] else ""
            words = [
                study.suite.name
                * (task == OVERALL or (len(studies) > 1 and not tells_its_suite(study, task))),
                task * (task != OVERALL),
                length,
            ]
            header.append(" ".join(dict.fromkeys(filter(None, words))))
            columns.append(score_cells(study, place))
            own = [study.scores[e][place].result for e in study.entries if place in study.scores[e]]
            lower += header[-1:] * (not all(map(in_points, own)))
            results += own
    entries = in_order([entry for study in studies for entry in study.entries])
    methods = list(group_by(entries, _identity).values())
    rows = [
        [name, *(next((column[e] for e in group if e in column), "") for column in columns)]
        for name, group in zip(_names([group[0] for group in methods]), methods, strict=True)
    ]
    note = f"Lower is better for {', '.join(lower)}." if lower else ""
    if any(map(is_divergence, results)):
        note += " Divergence is the mean KL divergence of the next token's distribution, in nats."
    return Table("summary", "Scores across suites", header, rows, note, repeats=len(studies) == 1)


def _identity(entry: Entry) -> Hashable:
    """Equal for one model and method in several suites."""
    return str(sorted(entry.checkpoint.items())), entry.description, entry.arm.context, entry.method


def _names(entries: Sequence[Entry]) -> list[str]:
    """A suite's labels leave the model out where it has only one, though another suite may have more."""
    several = len({entry.model for entry in entries}) > 1
    names = [f"{e.model}: {e.label}" if several and e.omits_model else e.label for e in entries]
    counts = Counter(names)
    return [
        name if counts[name] == 1 else f"{name} ({e.folder})" for name, e in zip(names, entries, strict=True)
    ]
