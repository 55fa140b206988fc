"""`python -m benches.hybrid`: a gated delta-net hybrid's prefill beside transformers', and how it grows.

The model has Qwen3.5-27B's pattern of layers and its heads, but is narrower and has random weights. Both
sides score every token of one text, in turns. The second table prefills one period of the pattern. Its
attention layer is then the last and has only one query, so nearly all the time is the delta-net layers'.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch
import transformers
from rich.table import Table

from benches.hardware import add_device_flags, device_and_dtype, machine, now
from benches.synthetic import QWEN3_5_27B, qwen3_5_config, steps
from engine import Engine, Generate
from engine.model.weights import random_decoder
from engine.runtime.core import DEFAULT_CHUNK_SIZE
from engine.runtime.hardware import backend_for
from evalsuite.options import count
from evalsuite.terminal import console

_VOCAB = 1024  # so that the LM head takes little of the time
_WARM_UP = 256  # tokens


@dataclass(frozen=True)
class Comparison:
    tokens: int
    our_seconds: float
    their_seconds: float
    ratio: float  # of their time to ours: the median over the rounds
    lowest_ratio: float
    highest_ratio: float
    mean_difference: float  # of the two sides' log-probabilities


def _timed(work: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    started, result = now(device), work()
    return now(device) - started, result


def _shape(flags: argparse.Namespace) -> dict[str, Any]:
    width = QWEN3_5_27B["intermediate_size"] * flags.hidden // QWEN3_5_27B["hidden_size"]
    return {"hidden_size": flags.hidden, "intermediate_size": width, "vocab_size": _VOCAB}


def compare(flags: argparse.Namespace, device: torch.device, dtype: str) -> Comparison:
    torch.manual_seed(0)
    values = QWEN3_5_27B | _shape(flags) | {"num_hidden_layers": flags.layers}
    config = transformers.AutoConfig.for_model("qwen3_5_text", **values)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    ids = torch.randint(_VOCAB, (flags.tokens,)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        engine = Engine(folder, device=device.type, dtype=dtype)
        engine.load()
    model.to(device)

    def ours(ids: list[int]) -> torch.Tensor:
        return torch.tensor(engine.score([ids])[0].values)

    @torch.inference_mode()
    def theirs(ids: list[int]) -> torch.Tensor:
        tokens = torch.tensor(ids, device=device)
        logits: torch.Tensor = model(tokens[None], use_cache=False).logits[0, :-1]
        return logits.float().log_softmax(1).gather(1, tokens[1:, None])[:, 0].cpu()

    for side in (ours, theirs):
        side(ids[:_WARM_UP])
    times = []
    for _ in range(flags.rounds):
        (ours_took, found), (theirs_took, wanted) = (
            _timed(lambda: ours(ids), device),
            _timed(lambda: theirs(ids), device),
        )
        times.append((ours_took, theirs_took))
    ratios = [theirs_took / ours_took for ours_took, theirs_took in times]
    our_seconds, their_seconds = map(median, zip(*times, strict=True))
    spread, difference = (median(ratios), min(ratios), max(ratios)), float((found - wanted).abs().mean())
    return Comparison(flags.tokens, our_seconds, their_seconds, *spread, difference)


def growth(flags: argparse.Namespace, device: torch.device, dtype: str) -> dict[int, float]:
    """The seconds that each length takes."""
    config = qwen3_5_config(**_shape(flags), num_hidden_layers=QWEN3_5_27B["full_attention_interval"])
    decoder = random_decoder(config, backend_for(config, device, getattr(torch, dtype), "auto"))

    def seconds(length: int) -> float:
        request = Generate(torch.randint(_VOCAB, (length,)).tolist(), max_new_tokens=1)
        return _timed(lambda: list(steps(decoder, [request], DEFAULT_CHUNK_SIZE[device.type])), device)[0]

    seconds(_WARM_UP)
    return {length: seconds(length) for length in flags.lengths}


def tables(found: Comparison, by_length: dict[int, float]) -> list[Table]:
    first = Table(
        "tokens", "longscore", "transformers", "ratio", "over the rounds", "mean difference", box=None
    )
    first.add_row(
        *(f"{found.tokens:,}", f"{found.our_seconds:.1f} s", f"{found.their_seconds:.1f} s"),
        *(f"{found.ratio:.2f}", f"{found.lowest_ratio:.2f} to {found.highest_ratio:.2f}"),
        f"{found.mean_difference:.2g}",
    )
    second = Table("tokens", "three delta-net layers", "for each token", box=None)
    for length, seconds in by_length.items():
        second.add_row(f"{length:,}", f"{seconds:.2f} s", f"{1e6 * seconds / length:.0f} µs")
    return [first, second]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.hybrid", description=__doc__)
    add_device_flags(parser)
    add = parser.add_argument
    add("--tokens", type=count, default=8000, help="of the text that both sides score")
    add("--lengths", type=count, nargs="*", default=[8192, 16_384, 32_768, 65_536])
    add("--hidden", type=count, default=1024)
    add("--layers", type=count, default=8)
    add("--rounds", type=count, default=3)
    add("--json", action="store_true", help="also print the JSON, with the tables on stderr")
    flags = parser.parse_args(arguments)
    if flags.layers < 4 or flags.tokens < 2:
        parser.error("it takes at least 4 layers and 2 tokens")
    device, dtype = device_and_dtype(parser, flags)
    transformers.logging.disable_progress_bar()
    found, by_length = compare(flags, device, dtype), growth(flags, device, dtype)
    title = f"{machine(device)}, {dtype}, transformers {transformers.__version__}"
    console(sys.stderr if flags.json else sys.stdout).print(title, *tables(found, by_length))
    if flags.json:
        print(json.dumps({"results": [asdict(found)], "seconds": by_length, "machine": title}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
