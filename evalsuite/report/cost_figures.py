"""The figures of quality against time, memory and work."""

from collections.abc import Iterator
from itertools import product

from evalsuite.report.canvas import Canvas, Picture
from evalsuite.report.cells import score_name
from evalsuite.report.cost_curves import CostAxis, cost_curves
from evalsuite.report.costs import costs, finished_at
from evalsuite.report.dots import ScoreDots
from evalsuite.report.panels import legend_names, model_panels
from evalsuite.report.study import Study
from evalsuite.report.table import one_line


def against_time_and_memory(study: Study, task: str) -> Iterator[Picture]:
    places = {entry: (task, study.longest(entry, task)) for entry in study.entries}
    spent = {entry: costs(finished_at(entry, place)) for entry, place in places.items()}
    measures = {
        "Seconds for each sample": {e: cost.seconds for e, cost in spent.items() if cost.seconds is not None},
        "Peak cache (MiB)": {e: cost.peak_mib for e, cost in spent.items() if cost.peak_mib is not None},
    }
    kinds = {name: by_entry for name, by_entry in measures.items() if by_entry}
    if not kinds:
        return
    models = {
        model: panel for model, panel in model_panels(study).items() if not all(e.imported for e in panel)
    }
    canvas = Canvas(legend_names(study), len(models) * len(kinds), across=len(kinds))
    dots = ScoreDots(canvas)
    for axes, (model, kind) in zip(canvas.panels, product(models, kinds), strict=True):
        for entry in (entry for entry in models[model] if entry in kinds[kind]):
            dots.add(axes, entry, [kinds[kind][entry]], [study.scores[entry][places[entry]]])
        axes.set(title=one_line(model), xlabel=kind, xlim=(0, 1.1 * max(kinds[kind].values()) or 1))
    marks = dots.draw(task)
    lengths = dict.fromkeys(study.suite.length_name(length) for _, length in places.values() if length)
    where = f" at {' or '.join(lengths)}" if lengths else ""
    yield canvas.picture(f"{task}-costs", f"{score_name(task)}{where} against time and memory. {marks}")


def against_cost(study: Study, task: str, axis: CostAxis) -> Iterator[Picture]:
    panels, curves, notes = cost_curves(study, task, axis)
    if not panels:
        return
    names = {entry: name for name, sweep in curves.items() for entry in sweep}
    # Each has its own scale: past the window, a perplexity would flatten the curves of the other lengths.
    canvas = Canvas(names, len(panels), (3.3, 2.6), share_y=False)
    dots = ScoreDots(canvas)
    for axes, ((model, length), spent) in zip(canvas.panels, panels.items(), strict=True):
        scores = {entry: study.scores[entry][task, length] for entry in spent}
        for sweep in curves.values():
            if points := sorted(filter(spent.__contains__, sweep), key=spent.__getitem__):
                places, values = [spent[e] for e in points], [scores[e].result.score for e in points]
                axes.plot(places, values, **canvas.style(points[0], marker=""))
                dots.add(axes, points[0], places, [scores[entry] for entry in points])
        baseline = study.baseline(next(entry for entry in study.entries if entry.model == model))
        if score := study.scores[baseline].get((task, length)):
            dots.add_level(axes, baseline, score)
        least, most = min(spent.values(), default=1), max(spent.values(), default=1)
        if axis.is_logarithmic:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x >= 1 else f"{x:.3g}")
        axes.set_xlim((least / 1.5, most * 1.5) if axis.is_logarithmic else (0, most * 1.05))
        title = f"{model}, {study.suite.length_name(length)}" if length else model
        axes.set(title=one_line(title), xlabel=axis.label)
    marks = dots.draw(task)
    caption = (
        f"{score_name(task)} against {axis.subject}. A line joins a method's budgets, and the dotted one is "
        f"the baseline's score. {marks}"
    )
    yield canvas.picture(f"{task}-by-{axis.name}", " ".join([caption, *notes]))
