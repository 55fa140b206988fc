"""The map of scores by the evidence's depth and the length."""

from collections.abc import Iterator
from math import nan
from textwrap import fill

import numpy as np

from evalsuite.report.canvas import PAGE_INCHES, Canvas, Picture, mark_window, panels_across
from evalsuite.report.cells import score_name
from evalsuite.report.dots import Partial
from evalsuite.report.panels import length_axis
from evalsuite.report.study import Study
from evalsuite.report.table import one_line

_TITLE_CHARACTERS_PER_INCH = 15
_FRAME_INCHES = 1.2  # of the depths on the left and the colour bar on the right


def depth_map(study: Study, task: str) -> Iterator[Picture]:
    """There is none if even the widest bins leave half of it blank."""
    found = {
        (entry, depth, length): score
        for depth, at_depth in study.by_depth.items()
        for entry, scores in at_depth.items()
        for (its_task, length), score in scores.items()
        if its_task == task and (length or not any(study.lengths(task)))
    }
    entries = [entry for entry in study.entries if any(key[0] is entry for key in found)]
    depths = list(dict.fromkeys(depth for _, depth, _ in found))
    lengths = [length for length in study.lengths(task) if any(key[2] == length for key in found)]
    if len(depths) < 2 or 2 * len({key[1:] for key in found}) <= len(depths) * len(lengths):
        return
    results = [score.result for score in found.values()]
    partial = Partial(results)
    width = max(1.5, 0.4 + 0.3 * len(lengths))
    titles = {
        entry: fill(one_line(entry.label), int(width * _TITLE_CHARACTERS_PER_INCH)) for entry in entries
    }
    height = 0.85 + 0.2 * max(len(depths), 4) + 0.13 * max(text.count("\n") for text in titles.values())
    across = panels_across(len(entries), (PAGE_INCHES - _FRAME_INCHES) / width)
    canvas = Canvas({}, len(entries), (width + _FRAME_INCHES / across, height), across)
    for axes, entry in zip(canvas.panels, entries, strict=True):
        grid = [[found.get((entry, depth, length)) for length in lengths] for depth in depths]
        values = np.array([[score.result.score if score else nan for score in row] for row in grid])
        image = axes.pcolormesh(values, cmap="cividis", vmin=0, vmax=100, edgecolors="face")
        for (row, column), value in np.ndenumerate(values):
            if score := grid[row][column]:
                marks = partial.star(score.result) + "?" * score.result.incomplete
                text = marks + (f"{value:.0f}" if score.result.n else "")
                color = "white" if value < 55 else "black"
                axes.text(column + 0.5, row + 0.5, text, color=color, ha="center", va="center", size=7)
        label, window = length_axis(study, entry, lengths)
        inside = sum(int(length or 0) <= (window or 0) for length in lengths)
        # A mark on the map's edge would pass a distant window off as the first or last length.
        if window and (0 < inside < len(lengths) or window in lengths):
            mark_window(axes, inside, color="#D55E00")
        names = [one_line(study.suite.length_name(length)) for length in lengths]
        axes.set_xticks(np.arange(len(lengths)) + 0.5, names, size=7)
        axes.set_yticks(np.arange(len(depths)) + 0.5, depths)
        axes.set(title=titles[entry], xlabel=label, ylabel="Evidence depth", ylim=(len(depths), 0))
        axes.grid(False)
    name = score_name(task)
    canvas.figure.colorbar(
        image, ax=canvas.panels, label=f"{one_line(name)}\n{partial.label}".strip(), aspect=20
    )
    counts = sorted({result.n for result in results if result.n}) or [0]
    sizes = " to ".join(dict.fromkeys(f"{n:,}" for n in (counts[0], counts[-1])))
    notes = [f"{name} by evidence depth and length. A cell has {sizes} sample{'s' * (counts != [1])}."]
    notes += partial.notes
    notes += ["A question mark means missing samples."] * any(result.incomplete for result in results)
    yield canvas.picture(f"{task}-by-depth", " ".join(notes))
