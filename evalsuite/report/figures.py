"""The figures of a study, in order, and those of its scores by length, task and position."""

from collections.abc import Iterator
from itertools import product
from math import ceil

import numpy as np

from evalsuite.report.canvas import Canvas, Picture, mark_window, name_rows
from evalsuite.report.cells import score_name
from evalsuite.report.cost_curves import COST_AXES
from evalsuite.report.cost_figures import against_cost, against_time_and_memory
from evalsuite.report.costs import finished_at
from evalsuite.report.depth_map import depth_map
from evalsuite.report.difference_figures import differences_by_length, differences_by_task
from evalsuite.report.dots import ScoreDots
from evalsuite.report.panels import legend_names, length_axis, model_panels, task_canvas, task_names, task_row
from evalsuite.report.runs import Entry
from evalsuite.report.study import Study
from evalsuite.report.table import one_line
from evalsuite.samples import LOSS_BIN

_LOSS_POINTS = 128  # in a curve, at most


def figures(study: Study) -> Iterator[Picture]:
    for task in study.headlines:
        if any(study.lengths(task)):
            yield _by_length(study, task)
            yield from differences_by_length(study, task)
        yield from depth_map(study, task)
        yield from against_time_and_memory(study, task)
        for axis in COST_AXES:
            yield from against_cost(study, task, axis)
    if not any(any(study.lengths(task)) for task in study.tasks):
        yield _by_task(study)
        yield from differences_by_task(study)
    if "perplexity" in study.tasks:
        yield _loss_by_position(study)


def _by_length(study: Study, task: str) -> Picture:
    lengths = [length for length in study.lengths(task) if length]
    models = model_panels(study)
    at = {length: np.log2(length) if isinstance(length, int) else i for i, length in enumerate(lengths)}
    canvas = Canvas(legend_names(study), len(models))
    dots = ScoreDots(canvas)
    for axes, (model, entries) in zip(canvas.panels, models.items(), strict=True):
        for index, entry in enumerate(entries):
            scores = {n: study.scores[entry][task, n] for n in lengths if (task, n) in study.scores[entry]}
            # Set a little apart, so that the intervals do not hide each other.
            places = [at[length] + 0.02 * (index - (len(entries) - 1) / 2) for length in scores]
            values = [score.result.score for score in scores.values()]
            axes.plot(places, values, **canvas.style(entry, marker=""))
            dots.add(axes, entry, places, list(scores.values()))
        label, window = length_axis(study, entries[0], lengths)
        if window:
            mark_window(axes, np.log2(window))
        axes.set_xticks(list(at.values()), [one_line(study.suite.length_name(n)) for n in lengths])
        if len(lengths) > 8 or max(len(study.suite.length_name(n)) for n in lengths) * len(lengths) > 40:
            axes.tick_params("x", labelrotation=45)
        axes.set(title=one_line(model), xlabel=label)
    return canvas.picture(f"{task}-by-length", f"{score_name(task)} by length. {dots.draw(task)}")


def _by_task(study: Study) -> Picture:
    tasks = list(dict.fromkeys(study.tasks + study.headlines))
    canvas, panels = task_canvas(study, study.entries, len(tasks))
    dots = ScoreDots(canvas, upright=False)
    results = [score.result for entry in study.entries for score in study.scores[entry].values()]
    for axes, (title, entries) in zip(canvas.panels, panels.items(), strict=True):
        for entry, (row, task) in product(entries, enumerate(tasks)):
            if score := study.scores[entry].get((task, None)):
                dots.add(axes, entry, [task_row(row, entry, entries)], [score])
        axes.set_title(one_line(title))
        name_rows(axes, task_names(tasks, results))
    return canvas.picture("by-task", f"Score by task. {dots.draw(None)}")


def loss_curve(entry: Entry, length: int) -> tuple[list[float], list[float]]:
    """Positions, and the mean loss of the windows that score them."""
    bins = ceil(length / LOSS_BIN)
    totals, counts = np.zeros(bins), np.zeros(bins)
    for record in finished_at(entry, ("perplexity", length)):
        losses = record.loss_by_position or []
        # The scored tokens end with the window, wherever they begin.
        totals[bins - len(losses) :] += losses
        counts[bins - len(losses) :] += 1
    starts = np.arange(0, bins, ceil(bins / _LOSS_POINTS))
    middles = (np.arange(bins) + 0.5) * LOSS_BIN
    positions, totals, counts = (np.add.reduceat(each, starts) for each in (middles * counts, totals, counts))
    scored = counts > 0
    return (positions[scored] / counts[scored]).tolist(), (totals[scored] / counts[scored]).tolist()


def _loss_by_position(study: Study) -> Picture:
    models = model_panels(study)
    canvas = Canvas(legend_names(study), len(models))
    for axes, (model, entries) in zip(canvas.panels, models.items(), strict=True):
        for index, entry in enumerate(entries):
            lengths = (int(record.length or 0) for record in finished_at(entry, ("perplexity", None)))
            curve = loss_curve(entry, max(lengths, default=LOSS_BIN))
            axes.plot(*curve, **canvas.style(entry), markevery=(0.03 * index, 0.2))
        if window := entries[0].window:
            mark_window(axes, window)
        axes.set(title=one_line(model), xlabel="Position (tokens)", ylabel="Loss (nats)")
    return canvas.picture(
        "loss-by-position", "Loss by position, averaged over each method's longest finished windows."
    )
