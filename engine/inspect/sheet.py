"""What these figures share: the report's canvas with a curve for each method, and axes of tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.ticker import FixedLocator, NullLocator

from evalsuite.report.canvas import PAGE_INCHES, Canvas, Picture, mark_window
from evalsuite.report.runs import Entry, Style
from evalsuite.report.table import one_line

_TITLE_CHARACTERS = 34  # on one line of a panel that is a third of the page


class _Method(NamedTuple):
    """All that a canvas reads of a report's entry."""

    spec: str
    style: Style


class Sheet:
    """Up to three panels across. The legend has the methods that are `drawn` as curves, by default all."""

    def __init__(
        self, specs: Sequence[str], panels: int, drawn: Sequence[str] | None = None, share_y: bool = True
    ) -> None:
        self._methods = {spec: cast(Entry, _Method(spec, Style(n))) for n, spec in enumerate(specs)}
        names = {self._methods[spec]: spec for spec in (specs if drawn is None else drawn)}
        across = 2 if panels == 4 else min(panels, 3)
        size = min(PAGE_INCHES / across, 3.3), 2.1 if panels <= 3 else 1.85
        self._canvas = Canvas(names, panels, size, across, share_y)
        self.panels, self._across = self._canvas.panels, across

    def style(self, spec: str, **changes: Any) -> dict[str, Any]:
        return self._canvas.style(self._methods[spec], **changes)

    def curve(self, axes: Axes, spec: str, x: Any, y: Any) -> None:
        """Each method has its few markers at other places, so that one shows where curves coincide."""
        offset = 0.25 * (list(self._methods).index(spec) + 0.5) / len(self._methods)
        has_many = np.isfinite(y).sum() > 8
        axes.plot(x, y, **self.style(spec, markevery=(offset, 0.25) if has_many else 1))

    def label(self, axes: Axes, x: str, y: str, title: str = "") -> None:
        """Only a row's first panel keeps `y`, so panels of different things name them in `title`."""
        axes.set_xlabel(x)
        axes.set_ylabel(y)
        axes.set_title(_wrapped(one_line(title)))

    def colour_bar(self, image: ScalarMappable, label: str, extend: str = "neither") -> Axes:
        bar = self._canvas.figure.colorbar(
            image, ax=self.panels, label=label, extend=extend, aspect=30, pad=0.02
        )
        bar.outline.set_visible(False)
        return bar.ax

    def picture(self, name: str, caption: str) -> Picture:
        for axes in self.panels[: -self._across]:  # the panel below has the same label
            axes.set_xlabel("")
        for axes in self.panels:
            if not any(
                each.texts for each in self.panels
            ):  # with no mark of the window, a title needs no room under it
                axes.set_title(axes.get_title(), pad=5)
        return self._canvas.picture(name, caption)


def _wrapped(spec: str) -> str:
    """A long spec breaks after a plus, a colon or a comma."""
    cut = max(spec.rfind(mark, 0, _TITLE_CHARACTERS) for mark in "+:,") + 1
    return f"{spec[:cut]}\n{_wrapped(spec[cut:])}" if cut and len(spec) > _TITLE_CHARACTERS else spec


def in_tokens(count: float, _: object = None) -> str:
    for unit, size in (("M", 2**20), ("k", 2**10)):
        if count >= size and count % (size // 2) == 0:
            return f"{count / size:g}{unit}"
    return f"{count:,.0f}"


def token_ticks(axis: Any, start: int, end: int) -> None:
    """At most five, at the multiples of a power of two."""
    step = 1 << max((end - start - 1).bit_length() - 2, 0)
    axis.set_major_locator(FixedLocator(range(-(-start // step) * step, end + 1, step)))
    axis.set_major_formatter(in_tokens)


def position_axis(axes: Axes, start: int, end: int, window: int) -> None:
    axes.set_xlim(start, end)
    token_ticks(axes.xaxis, start, end)
    if start < window < end:
        mark_window(axes, window)


def distance_axis(axes: Axes, longest: int, window: int) -> None:
    """Logarithmic, from 1."""
    axes.set_xscale("log", base=2)
    power = max(longest.bit_length() // 5 + 1, 1)
    axes.xaxis.set_major_locator(FixedLocator([2**n for n in range(0, longest.bit_length() + 1, power)]))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(in_tokens)
    if window < longest:
        mark_window(axes, window)
