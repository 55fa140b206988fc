"""`python -m benches.kernels`: each kernel's rate beside its peers', as a table, JSON and a plot.

A GPU runs Llama 3.1 8B's shape, and a CPU SmolLM2-135M's. Prefill is one causal pass over the whole length.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch
from rich.table import Table

from benches import workloads
from benches.hardware import Peak, add_device_flags, device_and_dtype, machine, peak, seconds
from benches.sparse_workloads import LISTS, AlibiSkip, ListedAttention
from benches.synthetic import llama_config
from benches.workloads import METHODS, Attention, Work
from engine.model.config import ModelConfig
from engine_kernels.contract import BackendUnavailable
from engine_kernels.gpu.libraries import LIBRARIES
from engine_kernels.reference import Backend
from engine_kernels.select import Target, build_backend, unavailable
from evalsuite.options import count
from evalsuite.results import group_by
from evalsuite.terminal import console

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49_152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_DECODE_REQUESTS = 8


@dataclass(frozen=True)
class Rate:
    kernel: str
    method: str
    length: int
    backend: str
    unit: str
    seconds: float | None = None
    rate: float | None = None
    share_of_peak: float | None = None
    error: str | None = None


def our_backends(target: Target) -> dict[str, Backend]:
    """The first is the one that has every kernel."""
    if target.device.type == "cpu":
        return {"cpu": build_backend("cpu", target)}
    libraries = [library for library in LIBRARIES if not unavailable(library, target)]
    return {"triton": build_backend("triton", target)} | {
        f"ours on {library.name}": build_backend(library.name, target, library) for library in libraries
    }


def measure(
    config: ModelConfig,
    backends: dict[str, Backend],
    best: Peak,
    lengths: Sequence[int],
    methods: Sequence[str],
    flex: bool,
) -> Iterator[Rate]:
    tested_name, tested = next(iter(backends.items()))

    def rates(
        kernel: str, method: str, length: int, name: str, setup: Callable[[], Work], amount: float, unit: str
    ) -> Iterator[Rate]:
        try:
            with torch.inference_mode():
                taken = seconds(setup(), tested.device)
        except BackendUnavailable:
            return
        except Exception as error:  # one contender's failure is a result, and the others go on
            yield Rate(kernel, method, length, name, unit, error=f"{type(error).__name__}: {str(error)[:80]}")
            return
        scale, top = (1e12, best.tflops) if unit == "TFLOP/s" else (1e9, best.gigabytes_per_second)
        yield Rate(
            kernel, method, length, name, unit, taken, amount / scale / taken, amount / scale / taken / top
        )

    for kernel, method, length in product(("prefill", "decode"), methods, lengths):
        if kernel == "prefill":
            case = Attention(config.attention, length, length, 1, method)
            amount, unit, contenders = case.flops, "TFLOP/s", backends
        else:
            case = Attention(config.attention, length, 1, _DECODE_REQUESTS, method)
            amount = case.cache_bytes(tested.dtype)
            unit = "GB/s"
            contenders = {tested_name: tested}
        ours: list[tuple[str, Callable[[], Work]]] = [
            (name, partial(case.ours, backend)) for name, backend in contenders.items()
        ]
        for name, setup in (*ours, *case.peers(tested, flex)):
            yield from rates(f"{kernel} attention", method, length, name, setup, amount, unit)

    tokens = min(max(lengths), 8192 if tested.device.type == "cuda" else 1024)
    for lists in LISTS:
        listed = ListedAttention(config.attention, max(lengths), min(tokens, max(lengths) // 4), lists)
        amount, unit = (
            (listed.cache_bytes(tested.dtype), "GB/s") if listed.decodes else (listed.flops, "TFLOP/s")
        )
        yield from rates(
            f"lists: {lists}", "", listed.length, tested_name, partial(listed.ours, tested), amount, unit
        )

    weights = config.vocab * config.hidden
    for name, backend in ((tested_name, tested), ("plain PyTorch", Backend(tested.device, tested.dtype))):
        log_probs, arg_max = workloads.head(backend, config, tokens)
        others = [
            (kernel, tokens, work, moved, "GB/s")
            for kernel, work, moved in workloads.rowwise(backend, config, tokens)
        ]
        others += [("target log-probs", tokens, log_probs, 2 * tokens * weights, "TFLOP/s")]
        others += [("arg-max", 1, arg_max, weights * tested.dtype.itemsize, "GB/s")]
        for kernel, rows, work, size, unit in others:
            yield from rates(kernel, "", rows, name, partial(lambda ready: ready, work), size, unit)


def table(results: Sequence[Rate]) -> Table:
    grid = Table("kernel", "method", "tokens", "backend", "ms", "rate", "of peak", box=None)
    for rows in group_by(results, lambda row: row.kernel).values():
        for row in rows:
            figures = [row.error or ""]
            if row.seconds:
                figures = [
                    f"{1000 * row.seconds:.3f}",
                    f"{row.rate:.4g} {row.unit}",
                    f"{row.share_of_peak:.0%}",
                ]
            grid.add_row(row.kernel, row.method, f"{row.length:,}", row.backend, *figures)
    return grid


def plot(results: Sequence[Rate], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    timed = [row for row in results if row.method and row.rate]
    kernels, methods, names = (
        list(dict.fromkeys(getattr(r, key) for r in timed)) for key in ("kernel", "method", "backend")
    )
    figure = Figure(figsize=(1 + 3.6 * len(methods), 6.4), layout="constrained")
    axes = figure.subplots(len(kernels), len(methods), sharex=True, sharey="row", squeeze=False)
    lengths, lines = sorted({row.length for row in timed}), {}
    for (kernel, method, name), rows in group_by(
        timed, lambda row: (row.kernel, row.method, row.backend)
    ).items():
        panel = axes[kernels.index(kernel), methods.index(method)]
        style = names.index(name)
        points = [row.length for row in rows], [row.rate for row in rows]
        [lines[name]] = panel.plot(*points, color=f"C{style}", marker="osD^vPX*"[style % 8])
        panel.set_xscale("log", base=2)
        panel.set_xticks(lengths, [f"{length:,}" for length in lengths])
        panel.set(title=f"{kernel}, {method}", xlabel="tokens", ylabel=rows[0].unit)
    for panel in axes.flat:
        panel.set_ylim(bottom=0)
        panel.label_outer()
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=150)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benches.kernels", description=__doc__)
    add_device_flags(parser)
    add = parser.add_argument
    add("--lengths", type=lambda text: sorted(map(count, text.split(","))), metavar="4k,16k")
    add("--methods", nargs="+", choices=METHODS, default=METHODS)
    add("--alibi-length", type=count, default="64k", help="where to time the skip of far keys (default: 64k)")
    add("--no-flex", action="store_true", help="leave out FlexAttention, which compiles for each case")
    add(
        "--out",
        type=Path,
        default=Path("runs/kernels"),
        help="for kernels.json and kernels.png (default: %(default)s)",
    )
    add("--json", action="store_true", help="also print the JSON, with the table on stderr")
    flags = parser.parse_args(arguments)
    device, dtype = device_and_dtype(parser, flags)
    on_gpu = device.type == "cuda"
    config = llama_config() if on_gpu else llama_config(**SMOLLM2)
    spec = config.attention
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        backends = our_backends(
            Target(device, getattr(torch, dtype), spec.heads, spec.kv_heads, spec.head_dim)
        )
    except (OSError, BackendUnavailable) as error:
        parser.error(str(error))
    best = peak(next(iter(backends.values())))
    lengths = flags.lengths or ([4096, 16_384, 65_536] if on_gpu else [1024, 4096])
    results = list(measure(config, backends, best, lengths, flags.methods, not flags.no_flex))
    skip = AlibiSkip.measure(next(iter(backends.values())), flags.alibi_length)

    title = f"{machine(device)}, {dtype}, {spec.heads} heads on {spec.kv_heads} of size {spec.head_dim}"
    out = console(sys.stderr if flags.json else sys.stdout)
    out.print(title, table(results))
    out.print(
        f"Peak, from {best.source}: {best.tflops:.4g} TFLOP/s and {best.gigabytes_per_second:.4g} GB/s."
    )
    out.print(f"With BLOOM's slopes at {skip.length:,} tokens, ALiBi attention is {skip}.")
    if any((row.share_of_peak or 0) > 1 and row.unit == "GB/s" for row in results):
        out.print("A rate passes the memory's peak where the data fits in a cache.")
    report = json.dumps(
        {
            "results": list(map(asdict, results)),
            "machine": title,
            "peak": asdict(best),
            "alibi_skip": asdict(skip),
        },
        indent=1,
    )
    (flags.out / "kernels.json").write_text(report, encoding="utf-8")
    plot(results, title, flags.out / "kernels.png")
    out.print(f"Wrote kernels.json and kernels.png in {flags.out}.")
    if flags.json:
        print(report)
    return int(any(row.error and row.backend in backends for row in results))


if __name__ == "__main__":
    sys.exit(main())
