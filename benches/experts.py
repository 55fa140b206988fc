"""`python -m benches.experts`: a layer of experts beside a dense layer with the same active parameters.

The shape is OLMoE's. Weights and inputs are random, so the tokens spread about evenly over the experts. The
experts' time includes their router. The two layers take turns, so a change in the machine's load meets both.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import median

import torch
from rich.table import Table

from benches.hardware import add_device_flags, device_and_dtype, machine, seconds
from benches.synthetic import llama_config
from engine.model.config import MlpSpec, MoESpec
from engine.model.weights import random_decoder
from engine_kernels.reference import Backend
from engine_kernels.select import Target, build_backend
from evalsuite.options import count
from evalsuite.terminal import console


@dataclass(frozen=True)
class Comparison:
    tokens: int
    dense_gflops: float
    experts_gflops: float
    ratio: float  # of the experts' rate to the dense layer's: the median over the rounds
    lowest_ratio: float
    highest_ratio: float


def compare(backend: Backend, flags: argparse.Namespace) -> list[Comparison]:
    config = llama_config(hidden_size=flags.hidden, num_hidden_layers=1, vocab_size=8)
    active = flags.width * flags.top
    blocks = MlpSpec(active), MoESpec(MlpSpec(flags.width), flags.experts, flags.top, renormalised=False)
    config = replace(config, layers=tuple(replace(config.layers[0], feed_forward=each) for each in blocks))
    layers = [layer.feed_forward for layer in random_decoder(config, backend).layers]
    comparisons = []
    for tokens in flags.tokens:
        x = backend.place(torch.randn(tokens, flags.hidden, generator=torch.Generator().manual_seed(0)))
        calls = [partial(layer, backend, x) for layer in layers]
        rounds = [[seconds(call, backend.device) for call in calls] for _ in range(flags.rounds)]
        gigaflop = 2 * tokens * 3 * active * flags.hidden / 1e9
        dense, experts = (gigaflop / median(times) for times in zip(*rounds, strict=True))
        ratios = [dense_seconds / experts_seconds for dense_seconds, experts_seconds in rounds]
        comparisons.append(Comparison(tokens, dense, experts, median(ratios), min(ratios), max(ratios)))
    return comparisons


def table(comparisons: Sequence[Comparison]) -> Table:
    grid = Table("tokens", "dense GFLOP/s", "experts GFLOP/s", "ratio", "over the rounds", box=None)
    for each in comparisons:
        rates = f"{each.dense_gflops:,.1f}", f"{each.experts_gflops:,.1f}"
        spread = f"{each.lowest_ratio:.2f} to {each.highest_ratio:.2f}"
        grid.add_row(f"{each.tokens:,}", *rates, f"{each.ratio:.2f}", spread)
    return grid


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.experts", description=__doc__)
    add_device_flags(parser)
    add = parser.add_argument
    add("--tokens", type=count, nargs="+", default=[1, 512])
    add("--hidden", type=count, default=2048)
    add("--width", type=count, default=1024, help="hidden units of one expert")
    add("--experts", type=count, default=64)
    add("--top", type=count, default=8, help="experts for each token")
    add("--rounds", type=count, default=5)
    add("--json", action="store_true", help="also print the JSON, with the table on stderr")
    flags = parser.parse_args(arguments)
    if flags.top > flags.experts:
        parser.error("--top cannot be more than --experts")
    device, dtype = device_and_dtype(parser, flags)
    target = Target(device, getattr(torch, dtype), heads=1, kv_heads=1, head_dim=64)  # no attention is run
    backend = build_backend("cpu" if device.type == "cpu" else "triton", target)
    with torch.inference_mode():
        comparisons = compare(backend, flags)
    title = f"{machine(device)}, {dtype}, {backend.describe()}"
    console(sys.stderr if flags.json else sys.stdout).print(title, table(comparisons))
    if flags.json:
        print(json.dumps({"results": list(map(asdict, comparisons)), "machine": title}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
