"""The figures of attention on a text, by layer."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from engine.inspect.findings import Findings
from engine.inspect.sheet import Sheet, distance_axis, position_axis, token_ticks
from engine.runtime.inspection.probe import SINK_KEYS
from evalsuite.report.canvas import Picture

_KEY_COLUMNS = 256
_ENTROPY_POINTS = 12  # on each side of the boundary, at the most


def attention_figures(findings: Findings, layers: Sequence[int]) -> Iterator[Picture]:
    yield _entropy(findings, layers, "entropy", 0)
    if findings.has_boundary:  # all that such a method changes may lie in a sliver of the first figure
        yield _entropy(findings, layers, "entropy-after-boundary", findings.boundary)
    yield _mass_by_distance(findings, layers)
    yield _by_layer(findings)
    yield _keys_read(findings)


def _of_the_end(findings: Findings) -> str:
    count = (findings.rows >= findings.boundary).sum()
    return f"It is the mean over heads, and over {count} of the last {findings.last_tokens:,} tokens."


def _entropy(findings: Findings, layers: Sequence[int], name: str, start: int) -> Picture:
    """One token's entropy is noisy, so a point is of a few neighbours, all on one side of the boundary."""
    sheet, rows = Sheet(findings.specs, len(layers)), findings.rows
    sides = np.split(np.arange(len(rows)), [rows.searchsorted(findings.boundary)])[bool(start) :]
    width = -(-len(sides[0]) // _ENTROPY_POINTS)
    points = [side[first : first + width] for side in sides for first in range(0, len(side), width)]
    for axes, layer in zip(sheet.panels, layers, strict=True):
        for spec, stats in findings.attention.items():
            entropy = stats.entropy[stats.layers.index(layer)].mean(0)
            sheet.curve(axes, spec, [rows[n].mean() for n in points], [entropy[n].mean() for n in points])
        sheet.label(axes, "Position of the query", "Entropy (nats)", f"Layer {layer}")
        position_axis(axes, start, findings.length, findings.window)
    sheet.panels[0].set_ylim(bottom=0)
    caption = (
        f"The entropy of attention. A point is the mean over heads, and over up to {width} sampled tokens."
    )
    if findings.has_boundary:
        caption += f" The context ends at token {findings.boundary:,}: eviction and codecs act from there on."
    return sheet.picture(name, caption)


def _mass_by_distance(findings: Findings, layers: Sequence[int]) -> Picture:
    sheet = Sheet(findings.specs, len(layers), share_y=False)
    for axes, layer in zip(sheet.panels, layers, strict=True):
        for spec, stats in findings.attention.items():
            own, *others = findings.at_end(stats.mass_by_distance)[stats.layers.index(layer)]
            mass = np.array([own + others[0], *others[1:]])  # a logarithmic axis has no place for 0
            # A bin's point is at the middle of its distances.
            sheet.curve(axes, spec, np.r_[1, 2 ** (np.arange(1, len(mass)) + 0.5)], mass)
        sheet.label(axes, "Distance of the key", "Attention mass", f"Layer {layer}")
        distance_axis(axes, findings.length, findings.window)
        axes.set_ylim(bottom=0)
    caption = (
        "The attention mass at the distances 0-1, 2-3, 4-7 and so on, counted in tokens. The first four keys "
        "are left out, as the sinks."
    )
    return sheet.picture("mass-by-distance", f"{caption} {_of_the_end(findings)}")


def _by_layer(findings: Findings) -> Picture:
    titles = {"sink_mass": "Mass on the first four keys", "entropy": "Entropy (nats)"}
    if any(stats.learned_sink_mass.any() for stats in findings.attention.values()):
        titles = {"learned_sink_mass": "Mass on the learned sink"} | titles
    sheet = Sheet(findings.specs, len(titles), share_y=False)
    for axes, (name, title) in zip(sheet.panels, titles.items(), strict=True):
        for spec, stats in findings.attention.items():
            sheet.curve(axes, spec, stats.layers, findings.at_end(getattr(stats, name)))
        sheet.label(axes, "Layer", "", title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_ylim(bottom=0)
    caption = "The attention mass on the sinks, and the entropy of attention, in each layer."
    return sheet.picture("sinks", f"{caption} {_of_the_end(findings)}")


def _keys_read(findings: Findings) -> Picture:
    """The sinks are too few to show at scale, so they have a wider column of their own."""
    seen, attention = int(findings.rows[-1]) + 1, findings.attention
    whole = [spec for spec, stats in attention.items() if (stats.keys_read[:, :seen] == 1).all()]
    shown = [spec for spec in attention if spec not in whole] or whole[:1]
    sheet, width = Sheet(findings.specs, len(shown), drawn=()), -(-seen // _KEY_COLUMNS)
    edges = np.r_[0, SINK_KEYS:seen:width, seen]
    drawn_edges = np.r_[-findings.length / 40, edges[1:]]
    for axes, spec in zip(sheet.panels, shown, strict=True):
        stats = attention[spec]
        shares = 100 * np.add.reduceat(stats.keys_read[:, :seen], edges[:-1], axis=1) / np.diff(edges)
        rows = np.arange(len(stats.layers) + 1) - 0.5
        image = axes.pcolormesh(drawn_edges, rows, shares, vmin=0, vmax=100, cmap="Blues", rasterized=True)
        sheet.label(axes, "Position of the key", "Layer", spec)
        ticks = range(0, len(stats.layers), -(-len(stats.layers) // 6))
        axes.set_yticks(ticks, [str(stats.layers[tick]) for tick in ticks])
        axes.set_xlim(drawn_edges[0], findings.length)
        token_ticks(axes.xaxis, 0, findings.length)
        axes.grid(False)
    sheet.colour_bar(image, "Keys read (%)")
    caption = (
        "The keys that the last query read: those that were kept, not hidden, and chosen. A cell is the mean "
        f"over heads{f' and over {width} keys' * (width > 1)}. The column left of 0 is the first four keys."
    )
    return sheet.picture("keys", caption + f" Every key is read under {', '.join(whole)}." * bool(whole))
