"""The figures of paired differences from the baseline. Here the intervals set the axis."""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.axes import Axes

from evalsuite.report.canvas import PAGE_INCHES, Canvas, Picture, name_rows, panels_across
from evalsuite.report.cells import score_name
from evalsuite.report.dots import HOLLOW_NOTE, Partial, draw_points
from evalsuite.report.inference import Difference
from evalsuite.report.metrics import in_points, is_perplexity
from evalsuite.report.pairing import Pair
from evalsuite.report.panels import task_canvas, task_names, task_row
from evalsuite.report.runs import Entry
from evalsuite.report.study import Study
from evalsuite.report.table import one_line

_PANEL_INCHES, _ROW_INCHES, _CHARACTER_INCHES = 1.5, 0.17, 0.062
_BARS = (
    "Bars are 95% intervals of the paired difference. A faint point with a thin bar is within noise after "
    "Holm's correction."
)


def differences_by_length(study: Study, task: str) -> Iterator[Picture]:
    """A row for each method, and a panel with its own scale for each length."""
    places = [place for place in study.places([task]) if place[1]]
    found = {
        pair: {at: tests[at] for at in places if at in tests and tests[at].result.n}
        for pair, tests in study.differences.items()
    }
    if not (found := {pair: tests for pair, tests in found.items() if tests}):
        return
    places = [place for place in places if any(place in tests for tests in found.values())]
    differences = [each for tests in found.values() for each in tests.values()]
    results = [each.result for each in differences]
    partial = Partial(results)
    names = [one_line(pair.entry.label) for pair in found]
    names_inches = _CHARACTER_INCHES * max(map(len, names))
    across = panels_across(len(places), (PAGE_INCHES - names_inches) / _PANEL_INCHES)
    size = _PANEL_INCHES + names_inches / across, 0.6 + _ROW_INCHES * len(names)
    canvas = Canvas({}, len(places), (max(size[0], 3.3 / across), size[1]), across)
    for axes, place in zip(canvas.panels, places, strict=True):
        there = {
            row: (pair, tests[place]) for row, (pair, tests) in enumerate(found.items()) if place in tests
        }
        for row, (pair, difference) in there.items():
            _draw(canvas, axes, pair.entry, {row: difference})
        star = max(partial.star(each.result) for _, each in there.values())
        axes.set_title(one_line(study.suite.length_name(place[1])) + star, pad=3)
        axes.locator_params("x", nbins=4)
        _frame(axes, names)
    unit = "points" if in_points(results[0]) else "%" if is_perplexity(results[0]) else "nats"
    name = score_name(task)
    canvas.figure.supxlabel(one_line(f"{name}: difference in {unit} {partial.label}".strip()), size=8)
    caption = f"{name} against {_baselines(list(found))}, by length. Each panel has its own scale."
    yield canvas.picture(f"{task}-differences", " ".join([caption, _notes(differences), *partial.notes]))


def differences_by_task(study: Study) -> Iterator[Picture]:
    tasks = list(dict.fromkeys(study.tasks + study.headlines))
    found = {
        pair: {
            row: each for row, task in enumerate(tasks) if (each := tests.get((task, None))) and each.result.n
        }
        for pair, tests in study.differences.items()
    }
    if not (by_entry := {pair.entry: rows for pair, rows in found.items() if rows}):
        return
    differences = [each for rows in by_entry.values() for each in rows.values()]
    canvas, panels = task_canvas(study, list(by_entry), len(tasks))
    for axes, (title, entries) in zip(canvas.panels, panels.items(), strict=True):
        for entry in entries:
            rows = {task_row(row, entry, entries): each for row, each in by_entry[entry].items()}
            _draw(canvas, axes, entry, rows)
        axes.set(title=one_line(title), xlabel="Difference in points")
        _frame(axes, task_names(tasks, [each.result for each in differences]))
    caption = f"Score against {_baselines([pair for pair in found if found[pair]])}, by task."
    yield canvas.picture("differences-by-task", f"{caption} {_notes(differences)}")


def _draw(canvas: Canvas, axes: Axes, entry: Entry, rows: Mapping[float, Difference]) -> None:
    color = canvas.style(entry)["color"]
    for row, each in rows.items():
        draw_points(canvas, axes, entry, [(each.value, row)], each.incomplete, 1 if each.settled else 0.5)
    if bars := [(row, *each.interval) for row, each in rows.items() if each.interval]:
        widths = [2.2 if each.settled else 0.6 for each in rows.values() if each.interval]
        axes.hlines(*zip(*bars, strict=True), color=color, linewidth=widths)


def _frame(axes: Axes, names: Sequence[str]) -> None:
    axes.axvline(0, color="0.3", linewidth=0.7, zorder=1)
    name_rows(axes, names)


def _baselines(pairs: Sequence[Pair]) -> str:
    if len({pair.baseline for pair in pairs}) == 1:
        return pairs[0].baseline.label
    others = {pair.baseline.label for pair in pairs if not pair.same_model}
    return "each model's baseline" + "".join(f", and that against {label}" for label in others)


def _notes(differences: Sequence[Difference]) -> str:
    notes = [f"{'Right' if in_points(differences[0].result) else 'Left'} is better.", _BARS]
    notes += [HOLLOW_NOTE] * any(each.incomplete for each in differences)
    return " ".join(notes)
