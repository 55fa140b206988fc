"""The table that `longscore inspect` prints."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from engine.inspect.findings import Findings


def print_summary(out: Console, model: str, findings: Findings) -> None:
    out.print(f"{model} at {findings.length:,} tokens, with a trained window of {findings.window:,}")
    rows = {spec: _of_positions(findings, spec) | _of_text(findings, spec) for spec in findings.specs}
    table = Table("method", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].overflow = "fold"
    for name in rows[findings.specs[0]]:
        table.add_column(name, justify="right")
    for spec, cells in rows.items():
        table.add_row(spec, *cells.values())
    out.print(table)
    if findings.scores:
        out.print(f"Loss, entropy and sink mass are means over the last {findings.last_tokens:,} tokens.")


def _of_positions(findings: Findings, spec: str) -> dict[str, str]:
    positions = findings.positions[spec]
    turns = np.isfinite(positions.wavelengths)
    turning = positions.wavelengths[turns]
    # No method changes the distances of a layer that has no positions.
    has_positions = turns.any((1, 2)) | positions.slopes.any(1)
    distances = positions.distances[has_positions] if has_positions.any() else positions.distances
    return {
        "longest wavelength": f"{turning.max():,.0f}" if len(turning) else "none",
        "longest distance": f"{np.nanmax(distances):,.0f}",
    }


def _of_text(findings: Findings, spec: str) -> dict[str, str]:
    if not findings.scores:
        return {}
    stats = findings.attention[spec]
    return {
        "loss": f"{findings.losses(spec)[findings.boundary :].mean():.3f}",
        "entropy": f"{findings.at_end(stats.entropy).mean():.2f}",
        "sink mass": f"{findings.at_end(stats.sink_mass + stats.learned_sink_mass).mean():.3f}",
        "keys read": f"{stats.keys_read[:, : stats.tokens[-1] + 1].mean():.1%}",
    }
