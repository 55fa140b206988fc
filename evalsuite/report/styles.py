"""Gives each method one look for all figures and suites, before any is dropped, moved or renamed."""

from collections.abc import Iterable, Sequence

from evalsuite.report.budgets import budget_of, sweeps
from evalsuite.report.runs import Entry, Style
from evalsuite.results import group_by


def set_styles(suites: Iterable[Sequence[Entry]]) -> None:
    """A method has one colour at all its budgets and in all models. `native` has the first."""
    names = {entry: name for entries in suites for entry, name in _colour_names(entries).items()}
    groups = group_by(sorted(names, key=lambda entry: not entry.is_native), names.__getitem__)
    for colour, entries in enumerate(groups.values()):
        # Where models share a suite, and so maybe a panel, their entries must differ too.
        alike = group_by(entries, lambda entry: (entry.suite.name, entry.method)).values()
        keys = {entry: (entry.method, index) for same in alike for index, entry in enumerate(same)}
        variants = list(dict.fromkeys(keys.values()))
        for entry, key in keys.items():
            entry.style = Style(colour, variants.index(key))


def _colour_names(entries: Sequence[Entry]) -> dict[Entry, str]:
    if compares_models(entries):
        return {entry: entry.label for entry in entries}
    swept = {entry: name for name, sweep in sweeps(entries).items() for entry in sweep}
    return {e: budget.name if (budget := budget_of(e)) else swept[e] or e.label for e in entries}


def compares_models(entries: Sequence[Entry]) -> bool:
    """Whether there are several models, with one method each."""
    return len({entry.model for entry in entries}) == len(entries) > 1
