"""The figures of attention on a text, by layer."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from engine.inspect.findings import Findings
from engine.inspect.sheet import Sheet, distance_axis, position_axis, token_ticks
from evalsuite.report.canvas import Picture

_KEY_COLUMNS = 256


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
    sheet, is_shown = Sheet(findings.specs, len(layers)), findings.rows >= start
    for axes, layer in zip(sheet.panels, layers, strict=True):
        for spec, stats in findings.attention.items():
            entropy = stats.entropy[stats.layers.index(layer)].mean(0)
            sheet.curve(axes, spec, findings.rows[is_shown], entropy[is_shown])
        sheet.label(axes, "Position of the query", "Entropy (nats)", f"Layer {layer}")
        position_axis(axes, start, findings.length, findings.window)
    sheet.panels[0].set_ylim(bottom=0)
    caption = f"The entropy of attention at {is_shown.sum()} tokens, as the mean over heads."
    if findings.has_boundary:
        caption += f" The context ends at token {findings.boundary:,}: eviction and codecs act from there on."
    return sheet.picture(name, caption)


def _mass_by_distance(findings: Findings, layers: Sequence[int]) -> Picture:
    sheet = Sheet(findings.specs, len(layers))
    for axes, layer in zip(sheet.panels, layers, strict=True):
        for spec, stats in findings.attention.items():
            own, *others = findings.at_end(stats.mass_by_distance)[stats.layers.index(layer)]
            mass = np.array([own + others[0], *others[1:]])  # a logarithmic axis has no place for 0
            # A bin's point is at the middle of its distances.
            sheet.curve(axes, spec, np.r_[1, 2 ** (np.arange(1, len(mass)) + 0.5)], mass)
        sheet.label(axes, "Distance of the key", "Attention mass", f"Layer {layer}")
        distance_axis(axes, findings.length, findings.window)
    sheet.panels[0].set_ylim(bottom=0)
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
    sheet, seen = Sheet(findings.specs, len(findings.specs), drawn=()), int(findings.rows[-1]) + 1
    width = -(-seen // _KEY_COLUMNS)
    edges = np.r_[0:seen:width, seen]
    for axes, (spec, stats) in zip(sheet.panels, findings.attention.items(), strict=True):
        shares = np.add.reduceat(stats.keys_read[:, :seen], edges[:-1], axis=1) / np.diff(edges)
        rows = np.arange(len(stats.layers) + 1) - 0.5
        image = axes.pcolormesh(edges, rows, 100 * shares, vmin=0, vmax=100, cmap="Blues", rasterized=True)
        sheet.label(axes, "Position of the key", "Layer", spec)
        ticks = range(0, len(stats.layers), -(-len(stats.layers) // 6))
        axes.set_yticks(ticks, [str(stats.layers[tick]) for tick in ticks])
        axes.set_xlim(0, findings.length)
        token_ticks(axes.xaxis, 0, findings.length)
        axes.grid(False)
    sheet.colour_bar(image, "Keys read (%)")
    caption = (
        "The keys that the last query read: those that were kept, not hidden, and chosen. A cell is the mean "
        f"over heads{f' and over {width} keys' * (width > 1)}."
    )
    return sheet.picture("keys", caption)
