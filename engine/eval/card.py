"""`--dry-run --card SIZE`: whether a model and length fit a GPU, and the smallest `--tp` that does.

It reads config.json and nothing else, and uses the arithmetic by which a run plans its memory.
"""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from rich import box
from rich.table import Table

from engine.errors import InputError
from engine.eval.sweep import ModelSpec, Sweep
from engine.methods.spec import Chain
from engine.model.checkpoint import Checkpoint
from engine.model.tensor_parallel import TensorParallel, divisors
from engine.runtime.core import DEFAULT_CHUNK_SIZE
from engine.runtime.memory import USABLE_SHARE, MemoryPlanner, gibibytes
from engine.runtime.planner import Planner
from engine_kernels.reference import Backend
from evalsuite.suites.base import Suite
from evalsuite.terminal import console


class _Card(Backend):
    """Stands for the `auto` backend on any GPU, and needs neither Triton nor a card."""

    fuses_operations = gathers_pages = True


def plan_for_card(sweep: Sweep, card: int) -> None:
    settings = sweep.settings
    rows = [row for spec in sweep.models for row in _rows(spec, sweep.suites_of(spec), card)]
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
    out = console(sys.stderr if settings.json else sys.stdout)
    out.print(table)
    out.print(
        f"Estimates for one request on each card of {gibibytes(card)}, at --tp {settings.tp or 1}. "
        f"A run uses up to {USABLE_SHARE:.0%} of a card."
    )
    for model, quantization in {row["model"]: row["quantization"] for row in rows}.items():
        if quantization:
            out.print(f"{model} is {quantization}. Its weights are counted as they run, dequantised.")
    if settings.json:
        print(json.dumps({"card_bytes": card, "plan": rows}, indent=1))


def _rows(spec: ModelSpec, suites: Sequence[Suite], card: int) -> Iterator[dict[str, Any]]:
    settings = spec.settings
    # An adapter is merged into the weights, and takes no room of its own.
    of_the_config = {key: settings.get(key) for key in ("revision", "rope_ratio", "trained_length")}
    checkpoint = Checkpoint(settings["model"], **of_the_config)
    config = checkpoint.config
    dtype = checkpoint.stored_dtype if settings.get("dtype", "auto") == "auto" else settings["dtype"]
    dtype = dtype if dtype in ("bfloat16", "float16") else "float32"
    backend = _Card(torch.device("meta"), getattr(torch, dtype))
    chunk_size = settings.get("chunk_size", DEFAULT_CHUNK_SIZE["cuda"])

    def fit(chain: Chain, length: int, work: str, ranks: int) -> dict[str, Any]:
        tp = TensorParallel(0, ranks)
        memory = MemoryPlanner(config, backend, chunk_size, tp=tp)
        room = card * USABLE_SHARE - memory.weight_bytes
        plan = Planner(config, tp).plan_at(chain, length)
        by_layer, needed = memory.way_to_run(plan, work == "generation", room)
        sizes = {"weight_bytes": memory.weight_bytes, "working_bytes": needed}
        return sizes | {"by_layer": by_layer, "fits": needed <= room}

    def splits_to_fit(chain: Chain, length: int, work: str, ranks: int) -> bool:
        try:
            return bool(fit(chain, length, work, ranks)["fits"])
        except InputError:  # the method cannot be split among so many ranks
            return False

    heads = math.gcd(config.attention.heads, config.delta_net.value_heads if config.delta_net else 0)
    lengths = sorted({length for suite in suites for length in suite.lengths}) or [config.positions.window]
    for method, length, work in product(spec.methods, lengths, ("generation", "perplexity")):
        chain = Chain.parse(method)
        smallest = next(
            (ranks for ranks in divisors(heads) if splits_to_fit(chain, length, work, ranks)), None
        )
        labels = {"model": spec.name, "dtype": dtype, "scaling": method, "work": work, "length": length}
        labels["quantization"] = checkpoint.quantization and checkpoint.quantization.name
        yield labels | fit(chain, length, work, settings.get("tp", 1)) | {"smallest_tp": smallest}
