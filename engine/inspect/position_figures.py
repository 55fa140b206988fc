"""The figures that need no weights: wavelengths, what scales the scores, and distances."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator, NullFormatter

from engine.inspect.findings import Findings, Floats
from engine.inspect.sheet import Sheet, distance_axis, in_tokens, position_axis, token_ticks
from engine.methods.positions.position_map import PositionMap
from evalsuite.report.canvas import Picture

_SPREAD = "Where layers or heads differ, the curve is their median and the shade their range."
_ONE_LAYER = "It is of the first layer that methods act on. Eviction and sparse attention hide more keys."


def position_figures(findings: Findings) -> Iterator[Picture]:
    maps = findings.positions.values()
    if any(np.isfinite(each.wavelengths).any() for each in maps):
        yield _wavelengths(findings)
    if any(each.slopes.any() for each in maps):
        yield _slopes(findings)
    if any((each.gains != 1).any() or (each.amplitudes != 1).any() for each in maps):
        yield _gains(findings)
    yield _distance_maps(findings)
    yield _last_distances(findings)


def _spread(sheet: Sheet, axes: Axes, x: Any, by_spec: Mapping[str, Floats]) -> None:
    """The values' last dimension is `x`. Those that are not finite are left out."""
    for spec, values in by_spec.items():
        known = (column[np.isfinite(column)] for column in values.reshape(-1, len(x)).T)
        low, median, high = np.array(
            [np.quantile(c, [0, 0.5, 1]) if len(c) else [np.nan] * 3 for c in known]
        ).T
        sheet.curve(axes, spec, x, median)
        if (low < high).any():
            axes.fill_between(x, low, high, color=sheet.style(spec)["color"], alpha=0.15, linewidth=0)


def _logarithmic(axes: Axes) -> None:
    """With plain numbers, since the figures' style sets no mathematics."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def _wavelengths(findings: Findings) -> Picture:
    by_spec = {spec: each.wavelengths for spec, each in findings.positions.items()}
    baseline = by_spec[findings.specs[0]]
    sheet = Sheet(findings.specs, 2 if np.isfinite(baseline).any() else 1, share_y=False)
    pairs, first = np.arange(baseline.shape[-1]), sheet.panels[0]
    _spread(sheet, first, pairs, by_spec)
    sheet.label(first, "Rotary pair", "", "Wavelength (tokens)")
    _logarithmic(first)
    first.axhline(findings.window, color="0.4", linestyle=":", linewidth=1.2)
    place: dict[str, Any] = {
        "xycoords": first.get_yaxis_transform(),
        "textcoords": "offset points",
        "xytext": (2, 2),
    }
    first.annotate("trained window", (0, findings.window), color="0.4", size=7, **place)
    for axes in sheet.panels[1:]:
        turning = np.where(np.isfinite(baseline), baseline, np.nan)
        _spread(sheet, axes, pairs, {spec: values / turning for spec, values in by_spec.items()})
        sheet.label(axes, "Rotary pair", "", "As a multiple of the baseline's")
        if axes.dataLim.ymax > 32:
            _logarithmic(axes)
    for axes in sheet.panels:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    caption = f"The wavelength of each rotary pair in a text of {findings.length:,} tokens."
    return sheet.picture("wavelengths", f"{caption} A pair that does not turn is left out. {_SPREAD}")


def _slopes(findings: Findings) -> Picture:
    sheet = Sheet(findings.specs, 1)
    [axes] = sheet.panels
    by_spec = {spec: np.where(m.slopes > 0, m.slopes, np.nan) for spec, m in findings.positions.items()}
    _spread(sheet, axes, np.arange(by_spec[findings.specs[0]].shape[1]), by_spec)
    sheet.label(axes, "Head", "Slope (per token)")
    _logarithmic(axes)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return sheet.picture("slopes", f"ALiBi's slope in each head, under the methods that have one. {_SPREAD}")


def _gains(findings: Findings) -> Picture:
    def factor(each: PositionMap) -> Floats:
        group = each.gains.shape[1] // each.amplitudes.shape[1]
        return each.gains * each.amplitudes.repeat(group, axis=1) ** 2

    sheet, maps = Sheet(findings.specs, 1), findings.positions
    [axes] = sheet.panels
    _spread(sheet, axes, maps[findings.specs[0]].tokens, {spec: factor(each) for spec, each in maps.items()})
    sheet.label(axes, "Position of the query", "Factor on the scores")
    position_axis(axes, 0, findings.length, findings.window)
    caption = "The query's gain times the square of the amplitude, which acts on the rotary dimensions alone."
    return sheet.picture("gains", f"{caption} {_SPREAD}")


def _distance_maps(findings: Findings) -> Picture:
    """Distances that the model was never trained on have a colour of their own."""
    sheet, window = Sheet(findings.specs, len(findings.specs), drawn=()), findings.window
    longest = max(np.nanmax(each.distances[0]) for each in findings.positions.values())
    scale = Normalize(0, min(window, longest + 1))
    for axes, (spec, each) in zip(sheet.panels, findings.positions.items(), strict=True):
        cells: dict[str, Any] = {"shading": "nearest", "rasterized": True, "norm": scale, "cmap": "viridis"}
        image = axes.pcolormesh(each.tokens, each.tokens, each.distances[0], **cells)
        image.set_cmap(image.get_cmap().with_extremes(over="#D55E00"))
        sheet.label(axes, "Key", "Query", spec)
        axes.set(xlim=(0, findings.length), ylim=(findings.length, 0))
        axes.grid(False)
        for axis in (axes.xaxis, axes.yaxis):
            token_ticks(axis, 0, findings.length)
    bar = sheet.colour_bar(image, "Distance as seen", "max" if longest > window else "neither")
    token_ticks(bar.yaxis, 0, int(min(window, longest + 1)))
    caption = (
        "The distance at which each query sees each key. White keys are hidden, and orange ones lie past the "
        f"trained window of {window:,} tokens. A method that only stretches wavelengths keeps its distances."
    )
    return sheet.picture("distances", f"{caption} {_ONE_LAYER}")


def _last_distances(findings: Findings) -> Picture:
    sheet = Sheet(findings.specs, 1)
    [axes] = sheet.panels
    for spec, each in findings.positions.items():
        true, seen = each.tokens[-1] - np.array(each.tokens[:-1]), each.distances[0, -1, :-1]
        seen = np.where(seen > 0, seen, np.nan)
        sheet.curve(axes, spec, true[::-1], seen[::-1])
        # A key with hidden neighbours, such as a sink, makes no line.
        is_hidden = np.isnan(np.pad(seen, 1, constant_values=np.nan))
        is_alone = is_hidden[:-2] & is_hidden[2:]
        axes.plot(true[is_alone], seen[is_alone], **sheet.style(spec, linestyle="none"))
    sheet.label(axes, "Distance in the text", "Distance as seen")
    distance_axis(axes, findings.length, findings.window)
    axes.set_yscale("log", base=2)
    axes.set_yticks([tick for tick in axes.get_xticks() if tick <= axes.get_ylim()[1]])
    axes.yaxis.set_major_formatter(in_tokens)
    axes.yaxis.set_minor_formatter(NullFormatter())
    caption = (
        f"The distance at which the last of {findings.length:,} tokens sees each key that is not hidden."
    )
    return sheet.picture("last-distances", f"{caption} {_ONE_LAYER}")
