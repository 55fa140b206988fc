"""Estimates as points with bars. The bars of unpaired scores are cut where they would squeeze the points."""

from collections import defaultdict
from collections.abc import Sequence
from math import exp, log
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.markers import CARETDOWN, CARETLEFT, CARETRIGHT, CARETUP
from matplotlib.ticker import LogLocator

from evalsuite.report.canvas import Canvas
from evalsuite.report.cells import score_name
from evalsuite.report.inference import Score
from evalsuite.report.metrics import in_points, is_perplexity
from evalsuite.report.runs import Entry
from evalsuite.report.table import one_line
from evalsuite.results import Result, group_by

HOLLOW_NOTE = "A point is hollow if it lacks samples, and absent if it has none."
# Bars may widen an axis, at each end, by this share of the points' span.
_ROOM = 0.25
# But close points get this much, in points or as a share of the score, so that noise does not fill the panel.
_LEAST_POINTS, _LEAST_SHARE = 10, 0.05
_MARGIN = 0.04


def draw_points(
    canvas: Canvas,
    axes: Axes,
    entry: Entry,
    points: Sequence[tuple[float, float]],
    hollow: bool,
    alpha: float = 1,
) -> None:
    style = canvas.style(entry, linestyle="none", **{"markerfacecolor": "white"} if hollow else {})
    axes.plot(*zip(*points, strict=True), **style, alpha=alpha, zorder=3)


class Partial:
    """How a figure marks the aggregates that are over fewer tasks than the benchmark defines."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._scored = [result for result in results if result.n]
        self._all = all(result.partial for result in self._scored)
        self._tasks = {task for result in self._scored for task in result.tasks or ()}

    def star(self, result: Result) -> str:
        """Where all are partial the label says so, and a star is for those that lack still more."""
        lacks = set(result.tasks or ()) < self._tasks if self._all else result.partial
        return "*" if result.n and lacks else ""

    @property
    def label(self) -> str:
        """For an axis, so that the figure says it without its caption."""
        if not any(result.partial for result in self._scored):
            return ""
        if not self._all:
            return "(* partial)"
        fewer = ", * fewer" if any(map(self.star, self._scored)) else ""
        return f"(partial: {len(self._tasks)} task{'s' * (len(self._tasks) > 1)}{fewer})"

    @property
    def notes(self) -> list[str]:
        return ["A partial score is over fewer tasks than the benchmark defines."] * bool(self.label)


class _Dot(NamedTuple):
    entry: Entry
    place: float  # along the other axis
    score: Score


class ScoreDots:
    """Collects a canvas's scores, and draws them once all are known."""

    def __init__(self, canvas: Canvas, upright: bool = True) -> None:
        """`upright` puts the scores on the y axis."""
        self._canvas, self._upright = canvas, upright
        self._dots = defaultdict[Axes, list[_Dot]](list)
        self._levels = defaultdict[Axes, list[Score]](list)
        self._is_cut = False

    def add(self, axes: Axes, entry: Entry, places: Sequence[float], scores: Sequence[Score]) -> None:
        both = zip(places, scores, strict=True)
        self._dots[axes] += [_Dot(entry, place, score) for place, score in both if score.result.n]

    def add_level(self, axes: Axes, entry: Entry, score: Score) -> None:
        """A dotted line across an upright panel."""
        if score.result.n:
            axes.axhline(
                score.result.score, color=self._canvas.style(entry)["color"], linestyle=":", linewidth=1
            )
            self._levels[axes].append(Score(score.result, None))

    def draw(self, task: str | None) -> str:
        """Returns what the caption must say of them. With no task, the caller marks partial aggregates."""
        canvas = self._canvas
        results = [dot.score.result for dots in self._dots.values() for dot in dots]
        partial = Partial(results if task else [])
        for group in [canvas.panels] if canvas.share_y else [[axes] for axes in canvas.panels]:
            scores = [dot.score for axes in group for dot in self._dots[axes]]
            scores += [score for axes in group for score in self._levels[axes]]
            for axes in group:
                label = f"{one_line(score_name(task))}\n{partial.label}".strip() if task else "Score"
                (axes.set_ylabel if self._upright else axes.set_xlabel)(label)
                if scores:
                    self._draw_panel(axes, scores, partial)
        bars = "Bars are 95% intervals" + ", and end in an arrow where they are cut" * self._is_cut
        notes = [f"{bars}.", HOLLOW_NOTE * any(result.incomplete for result in results)]
        return " ".join(filter(None, notes + partial.notes))

    def _xy(self, place: float, value: float) -> tuple[float, float]:
        return (place, value) if self._upright else (value, place)

    def _draw_panel(self, axes: Axes, scores: Sequence[Score], partial: Partial) -> None:
        """`scores` are of all the panels that share its axis."""
        values = [score.result.score for score in scores]
        logarithmic = self._upright and is_perplexity(scores[0].result) and max(values) > 10 * min(values)
        if logarithmic:
            axes.set_yscale("log")
            if max(values) < 1000 * min(values):
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:,g}")
            axes.yaxis.set_minor_formatter("")
        low, high = _limits(scores, logarithmic)
        for entry, dots in group_by(self._dots[axes], lambda dot: dot.entry).items():
            for hollow, some in group_by(dots, lambda dot: dot.score.result.incomplete).items():
                points = [self._xy(dot.place, dot.score.result.score) for dot in some]
                draw_points(self._canvas, axes, entry, points, hollow)
            self._draw_bars(axes, dots, low, high)
            for dot in (dot for dot in dots if partial.star(dot.score.result)):
                point = self._xy(dot.place, dot.score.result.score)
                axes.annotate("*", point, (2, 0), textcoords="offset points")
        (axes.set_ylim if self._upright else axes.set_xlim)(low, high)

    def _draw_bars(self, axes: Axes, dots: Sequence[_Dot], low: float, high: float) -> None:
        color = self._canvas.style(dots[0].entry)["color"]
        if not (bars := [(dot.place, *dot.score.interval) for dot in dots if dot.score.interval]):
            return
        shown = [(place, max(start, low), min(end, high)) for place, start, end in bars]
        draw = axes.vlines if self._upright else axes.hlines
        draw(*zip(*shown, strict=True), color=color, linewidth=0.8, alpha=0.7)
        below = [self._xy(place, low) for place, start, _ in bars if start < low]
        above = [self._xy(place, high) for place, _, end in bars if end > high]
        markers = (CARETDOWN, CARETUP) if self._upright else (CARETLEFT, CARETRIGHT)
        for marker, ends in zip(markers, (below, above), strict=True):
            if ends:
                self._is_cut = True
                style = {"color": color, "marker": marker, "markersize": 2.5, "alpha": 0.7}
                axes.plot(*zip(*ends, strict=True), linestyle="none", clip_on=False, **style)


def _limits(scores: Sequence[Score], logarithmic: bool) -> tuple[float, float]:
    """The points' range, and as much of the bars as there is room for."""
    scale, unscale = (log, exp) if logarithmic else (float, float)
    values = [score.result.score for score in scores]
    ends = [*values, *(end for score in scores for end in score.interval or ())]
    low, high = scale(min(values)), scale(max(values))
    least = _LEAST_POINTS if in_points(scores[0].result) else _LEAST_SHARE * abs(high)
    room = max(_ROOM * (high - low), least)
    low, high = scale(max(min(ends), unscale(low - room))), scale(min(max(ends), unscale(high + room)))
    margin = _MARGIN * (high - low) or least or 1
    return unscale(low - margin), unscale(high + margin)
