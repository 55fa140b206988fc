"""The figures of each token's loss against the baseline's."""

from collections.abc import Iterator

import numpy as np

from engine.inspect.findings import Findings
from engine.inspect.sheet import Sheet, position_axis
from evalsuite.report.canvas import Picture

_POINTS = 32  # of a curve along the text


def loss_figures(findings: Findings) -> Iterator[Picture]:
    if whole := [spec for spec, score in findings.scores.items() if len(score.values) == findings.length - 1]:
        yield _by_position(findings, whole, "loss", 1)
    if findings.has_boundary:
        yield _by_position(findings, findings.specs, "loss-after-boundary", findings.boundary)
    if len(findings.specs) > 1:
        yield _by_token(findings)


def _by_position(findings: Findings, specs: list[str], name: str, start: int) -> Picture:
    baseline, width = findings.specs[0], -(-(findings.length - start) // _POINTS)
    compares = baseline in specs and len(specs) > 1
    sheet = Sheet(findings.specs, 1 + compares, share_y=False, drawn=specs)
    edges = np.r_[start : findings.length : width, findings.length]
    means = {spec: np.add.reduceat(findings.losses(spec), edges[:-1]) / np.diff(edges) for spec in specs}
    less = (0, means.get(baseline))
    for axes, title, zero in zip(sheet.panels, ("Loss (nats)", "Less the baseline's"), less, strict=False):
        for spec in specs:
            sheet.curve(axes, spec, (edges[:-1] + edges[1:] - 1) / 2, means[spec] - zero)
        sheet.label(axes, "Position of the token", "", title)
        position_axis(axes, start if start > 1 else 0, findings.length, findings.window)
    caption = f"The loss along the text. A point is the mean over {width:,} tokens."
    if len(specs) < len(findings.specs):
        caption += " Methods with a boundary score no token before it, and are left out."
    return sheet.picture(name, caption)


def _by_token(findings: Findings) -> Picture:
    baseline, *others = findings.specs
    sheet, theirs = Sheet(findings.specs, len(others), drawn=()), findings.losses(baseline)
    highest = 1.03 * max(np.nanmax(findings.losses(spec)) for spec in findings.specs)
    is_past = np.arange(findings.length) > findings.window
    for axes, spec in zip(sheet.panels, others, strict=True):
        ours = findings.losses(spec)
        # The more points there are, the fainter each is.
        alpha = float(np.clip(20 / np.sqrt(np.isfinite(ours + theirs).sum()), 0.05, 0.8))
        for chosen, colour in ((is_past, "#D55E00"), (~is_past, "#0072B2")):
            axes.plot(theirs[chosen], ours[chosen], "o", c=colour, alpha=alpha, ms=2, mew=0, rasterized=True)
        axes.axline((0, 0), slope=1, color="0.3", linewidth=0.6)
        axes.set(xlim=(0, highest), ylim=(0, highest))
        sheet.label(axes, "Baseline's loss (nats)", "Method's loss (nats)", spec)
    caption = (
        f"Each token's loss against its loss under {baseline}. Below the line the method is better. Blue "
        f"tokens are predicted inside the trained window of {findings.window:,}, and orange ones past it."
    )
    return sheet.picture("token-loss", caption)
