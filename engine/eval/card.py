"""`--dry-run --card SIZE`: whether a model and length fit a GPU, and the smallest `--tp` that does.

It reads config.json and nothing else, and uses the arithmetic by which a run plans its memory.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from rich import box
from rich.table import Table

from engine.eval.sweep import Subject, Sweep
from engine.model.checkpoint import Checkpoint
from engine.model.split import Split, divisors
from engine.runtime.layout import Layout, Planner
from engine.runtime.memory import USABLE_SHARE, MemoryPlanner, gibibytes
from engine.runtime.runner import DEFAULT_CHUNK_SIZE
from engine_kernels.reference import Backend
from evalsuite.suites.base import Suite
from evalsuite.terminal import console


def plan_for_card(sweep: Sweep) -> None:
    flags = sweep.flags
    rows = [row for subject in sweep.subjects for row in _rows(subject, sweep.suites_of(subject), flags.card)]
    table = Table("model", "dtype", "method", "work", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in ("tokens", "weights", "cache and work", "fits", "smallest --tp"):
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(
            *(row[key] for key in ("model", "dtype", "scaling", "work")),
            f"{row['length']:,}",
            *(gibibytes(row[key]) for key in ("weight_bytes", "working_bytes")),
            ("yes, layer by layer" if row["by_layer"] else "yes") if row["fits"] else "no",
            str(row["smallest_tp"] or "none"),
        )
    out = console(sys.stderr if flags.json else sys.stdout)
    out.print(table)
    out.print(
        f"Estimates for one request on each card of {gibibytes(flags.card)}, at --tp {flags.tp or 1}. "
        f"A run uses up to {USABLE_SHARE:.0%} of a card."
    )
    if flags.json:
        print(json.dumps({"card_bytes": flags.card, "plan": rows}, indent=1))


def _rows(subject: Subject, suites: Sequence[Suite], card: int) -> Iterator[dict[str, Any]]:
    settings = subject.settings
    # An adapter is merged into the weights, and takes no room of its own.
    of_the_config = {key: settings.get(key) for key in ("revision", "rope_ratio", "trained_length")}
    checkpoint = Checkpoint(settings["model"], **of_the_config)
    config = checkpoint.config
    dtype = checkpoint.stored_dtype if settings.get("dtype", "auto") == "auto" else settings["dtype"]
    dtype = dtype if dtype in ("bfloat16", "float16") else "float32"
    backend = Backend(torch.device("meta"), getattr(torch, dtype))
    chunk_size = settings.get("chunk_size", DEFAULT_CHUNK_SIZE["cuda"])
    planner = Planner(config, chunk_size)

    def fit(layout: Layout, work: str, ranks: int) -> dict[str, Any]:
        memory = MemoryPlanner(replace(config, split=Split(0, ranks)), backend, chunk_size)
        room = card * USABLE_SHARE - memory.weight_bytes
        by_layer, needed = memory.way_to_run(layout, work == "generation", room)
        sizes = {"weight_bytes": memory.weight_bytes, "working_bytes": needed}
        return sizes | {"by_layer": by_layer, "fits": needed <= room}

    lengths = sorted({length for suite in suites for length in suite.lengths}) or [config.positions.window]
    for method, length, work in product(subject.methods, lengths, ("generation", "perplexity")):
        layout = planner.layout_at(method, length)
        smallest = next((ranks for ranks in divisors(config.heads) if fit(layout, work, ranks)["fits"]), None)
        labels = {"model": subject.name, "dtype": dtype, "scaling": method, "work": work, "length": length}
        yield labels | fit(layout, work, settings.get("tp", 1)) | {"smallest_tp": smallest}
