"""Which entries share a panel, what the legend calls them, and the axes of lengths and of tasks."""

from collections.abc import Sequence

from evalsuite.report.budgets import budget_of
from evalsuite.report.canvas import Canvas
from evalsuite.report.runs import Entry
from evalsuite.report.study import Study
from evalsuite.report.styles import compares_models
from evalsuite.report.table import one_line
from evalsuite.results import Result, group_by
from evalsuite.samples import Length


def _models(study: Study) -> dict[str, list[Entry]]:
    """A panel for each model, unless each has a single curve and all have one window."""
    models = group_by(study.entries, lambda entry: entry.model)
    everyone = list(study.scores)  # with the dropped ones, on which the colours depend
    together = compares_models(everyone) and len({entry.window for entry in study.entries}) == 1
    return {"": list(study.entries)} if together else models


def model_panels(study: Study) -> dict[str, list[Entry]]:
    """As `_models`, but a crowded sweep has a panel for each budget, and the baseline is in each."""
    if not study.is_crowded_sweep:
        return _models(study)
    panels: dict[str, list[Entry]] = {}
    for model, entries in _models(study).items():
        baseline = study.baseline(entries[0])
        shared = [] if budget_of(baseline) or not baseline.shown else [baseline]
        others = (entry for entry in entries if entry not in shared)
        groups = group_by(others, lambda e: budget.setting if (budget := budget_of(e)) else "no budget")
        panels |= {f"{model}, {setting}": shared + group for setting, group in groups.items()} or {
            model: shared
        }
    return panels


def legend_names(study: Study) -> dict[Entry, str]:
    """For the legend of `model_panels`: a method looks the same in each."""
    together = "" in _models(study)
    names = {entry: entry.label if together or entry.imported else entry.method for entry in study.entries}
    if study.is_crowded_sweep:
        names |= {entry: budget.name for entry in study.entries if (budget := budget_of(entry))}
    return names


def length_axis(study: Study, entry: Entry, lengths: Sequence[Length]) -> tuple[str, int | None]:
    """Its label, and the window if that can be placed on it: some lengths count words, or are named bins."""
    if not all(isinstance(length, int) for length in lengths):
        return "Length", None
    unit = entry.protocol.get("length_unit", "tokens" if study.suite.k == 1024 else "words")
    return f"Length ({unit})", entry.window if unit == "tokens" else None


def task_canvas(study: Study, entries: Sequence[Entry], tasks: int) -> tuple[Canvas, dict[str, list[Entry]]]:
    """For a row for each task. Its panels, which share both axes, come with their titles and entries."""
    panels, names = {"": list(entries)}, {entry: entry.label for entry in entries}
    if study.is_crowded_sweep:
        kept = {title: [e for e in panel if e in names] for title, panel in model_panels(study).items()}
        panels = {title: panel for title, panel in kept.items() if panel}
        names = {entry: name for entry, name in legend_names(study).items() if entry in names}
    height = 0.6 + tasks * (0.1 + 0.05 * max(map(len, panels.values())))
    canvas = Canvas(names, len(panels), (3.3 if len(panels) == 1 else 2.6, height))
    for axes in canvas.panels[1:]:
        axes.sharex(canvas.panels[0])
    return canvas, panels


def task_row(row: int, entry: Entry, entries: Sequence[Entry]) -> float:
    """A panel's entries lie one below the other within a task's row."""
    return row + 0.7 * ((entries.index(entry) + 0.5) / len(entries) - 0.5)


def task_names(tasks: Sequence[str], results: Sequence[Result]) -> list[str]:
    partial = {result.task for result in results if result.partial}
    return [one_line(task) + " (partial)" * (task in partial) for task in tasks]
