"""What the figures share: sizes for a paper's columns, safe colours, a legend and the window's mark."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from evalsuite.report.runs import Entry, Style
from evalsuite.report.table import one_line
from evalsuite.results import group_by

log = logging.getLogger(__name__)

# Okabe and Ito's palette, less its yellow. Markers and dashes repeat what the colour says.
_COLORS = ("#000000", "#E69F00", "#0072B2", "#009E73", "#D55E00", "#56B4E9", "#CC79A7")
_MARKERS = "os^vDPX<>p*"
_DASHES = ("-", "--", "-.", (0, (1, 1)))
PAGE_INCHES = 6.9  # across both columns of a paper. No figure is wider, so that its text needs no shrinking
_LEGEND_CHARACTERS_PER_INCH = 17
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,
    "axes.titlepad": 13,  # room for the window's mark
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.columnspacing": 1.0,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # a name may hold dollar signs
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "longscore",  # the same runs give the same bytes
    "savefig.dpi": 300,
}
_NO_DATE: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


@contextmanager
def paper_style() -> Iterator[None]:
    """Figures are to be made and rendered inside this."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        yield
    for message in (str(each.message) for each in caught):
        lacks_glyph = "missing from" in message
        log.warning("A name has characters that the figures' font lacks." if lacks_glyph else message)


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure
    bounds: Bbox

    def render(self, format: str) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format=format, metadata=_NO_DATE[format], bbox_inches=self.bounds)
        return file.getvalue()


class Canvas:
    """Panels with one legend, in which entries of the same name look the same."""

    def __init__(
        self,
        names: Mapping[Entry, str],
        panels: int,
        size: tuple[float, float] = (3.3, 2.4),
        across: int = 3,
        share_y: bool = True,
    ) -> None:
        self.share_y = share_y
        self._names = names
        self._legend = {
            name: min(e.style for e in same) for name, same in group_by(names, names.__getitem__).items()
        }
        self._across = across = min(panels, across)
        down, width = ceil(panels / across), min(across * size[0], PAGE_INCHES)
        longest = max(map(len, self._legend), default=0)
        self._columns = max(1, int(width * _LEGEND_CHARACTERS_PER_INCH / (longest + 6)))
        height = down * size[1] + 0.18 * ceil(len(self._legend) / self._columns)
        self.figure = Figure((width, height), layout="constrained")
        FigureCanvasAgg(self.figure)  # measures the text
        self.panels: list[Axes] = []
        for index in range(panels):
            first = self.panels[0] if self.panels and share_y else None
            self.panels.append(self.figure.add_subplot(down, across, index + 1, sharey=first))

    def style(self, entry: Entry, **changes: Any) -> dict[str, Any]:
        return _style(self._legend[self._names[entry]] if entry in self._names else entry.style) | changes

    def picture(self, name: str, caption: str) -> Picture:
        for axes in (axes for index, axes in enumerate(self.panels) if index % self._across):
            axes.set_ylabel("")
            axes.tick_params(which="both", labelleft=not self.share_y)
        if self._legend:
            handles = [Line2D([], [], **_style(style)) for style in self._legend.values()]
            legend = self.figure.legend(
                handles, ["."] * len(handles), loc="outside lower center", ncols=self._columns, frameon=False
            )
            # Set afterwards, as matplotlib drops a label that starts with an underscore.
            for text, label in zip(legend.get_texts(), self._legend, strict=True):
                text.set_text(one_line(label))
        # Laid out once, as each format would otherwise do it twice.
        ConstrainedLayoutEngine().execute(self.figure)
        self.figure.set_layout_engine(None)
        return Picture(name, caption, self.figure, self.figure.get_tightbbox().padded(0.05))


def _style(style: Style) -> dict[str, Any]:
    colour, variant = style
    return {
        "color": _COLORS[colour % len(_COLORS)],
        "marker": _MARKERS[(colour + variant) % len(_MARKERS)],
        "linestyle": _DASHES[(colour // len(_COLORS) + variant) % len(_DASHES)],
    }


def panels_across(panels: int, room: float) -> int:
    """How many go in a line that has room for so many, if the lines are to be about equally full."""
    return ceil(panels / ceil(panels / max(1, int(room))))


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """From the top down, at 0, 1 and so on."""
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.yaxis.grid(False)


def mark_window(axes: Axes, place: float, color: str = "0.4") -> None:
    axes.axvline(place, color=color, linestyle=":", linewidth=1.2, clip_on=False)
    where = axes.get_xaxis_transform()
    axes.text(place, 1.01, "trained window", transform=where, color=color, size=7, ha="center", va="bottom")
