"""A small sweep as whole commands: our one command, and a launch of vLLM for each method."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from math import exp, fsum
from pathlib import Path
from statistics import median
from typing import Any

from benches.contenders import started
from engine import Engine, Generate, InputError, Score, export_config
from engine.eval.samples import SuiteModel, requests_for
from evalsuite.options import Options
from evalsuite.suites import open_suite

METHODS = ("native", "linear", "ntk", "yarn", "dynamic-ntk")
_SUITES = ("passkey", "perplexity")


def sweep(
    model: str,
    engine: Engine,
    lengths: Sequence[str],
    peers: Sequence[str],
    rounds: int,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """`engine` is `model`'s, and need not be loaded. Of the `peers`, only vLLM can run a sweep."""
    timed = [_our_command(model, engine, lengths) for _ in range(rounds)]
    ours, perplexities = median(seconds for seconds, _ in timed), timed[0][1]
    say(f"The sweep: {', '.join(METHODS)} on {' and '.join(_SUITES)} of {model} at {', '.join(lengths)}")
    say(f"  {'longscore':<36}{ours:7.1f} s, with its start-up")
    found: dict[str, Any] = {"longscore": {"seconds": ours}}
    job = _requests(engine, lengths)
    longest = max(len(each.tokens) + getattr(each, "max_new_tokens", 1) for each in job)
    for spec in (spec for spec in peers if spec.partition(":")[0] == "vllm"):
        whole, working, differences = [0.0] * rounds, [0.0] * rounds, {}
        for method in METHODS:
            with tempfile.TemporaryDirectory() as folder:
                _export(model, method, Path(folder), longest)
                for turn in range(rounds):
                    began = time.perf_counter()
                    with started(spec, folder, engine, longest) as peer:
                        timing = peer.timed(job)
                    whole[turn] += time.perf_counter() - began
                    working[turn] += timing.seconds
            theirs = [exp(-fsum(each) / len(each)) for each in timing.outputs[-len(lengths) :]]
            differences[method] = max(
                abs(a / b - 1) for a, b in zip(theirs, perplexities[method], strict=True)
            )
        launched, bare = median(whole), median(working)
        say(f"  {peer.name:<36}{launched:7.1f} s with its launches, {launched / ours:.2f} times ours")
        say(f"  {'':<36}{bare:7.1f} s without any, {bare / ours:.2f} times ours")
        say(
            "  Perplexities differ by "
            + ", ".join(f"{x:.2%} under {name}" for name, x in differences.items())
        )
        found[peer.name] = {"seconds": launched, "without_launches": bare, "differences": differences}
    return found


def _our_command(model: str, engine: Engine, lengths: Sequence[str]) -> tuple[float, dict[str, list[float]]]:
    """Its seconds, and each method's perplexities by length."""
    command = [sys.executable, "-m", "engine.eval", "--model", model, "--suite", *_SUITES, "--limit", "1"]
    command += ["--lengths", *lengths, "--scaling", *METHODS, "--dtype", engine.dtype]
    began = time.perf_counter()
    done = subprocess.run([*command, "--device", engine.device, "--json"], capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode:
        raise InputError(f"the sweep failed: {done.stderr[-500:]}")
    rows = [row for row in json.loads(done.stdout)["results"] if row["task"] == "perplexity"]
    return seconds, {name: [row["score"] for row in rows if row["scaling"] == name] for name in METHODS}


def _requests(engine: Engine, lengths: Sequence[str]) -> list[Generate | Score]:
    """Those of one method in our command. The perplexities come last."""
    suites = [open_suite(name, Options(lengths=list(lengths), limit=1)) for name in _SUITES]
    for suite in suites:
        suite.read()
    samples = (sample for suite in suites for sample in suite.build(SuiteModel(engine)).samples)
    return [request for sample in samples for request in requests_for(sample)]


def _export(model: str, method: str, folder: Path, longest: int) -> None:
    """vLLM's dynamic NTK does not follow the length, so it gives other numbers for the same arithmetic."""
    with redirect_stdout(sys.stderr):
        flags = ["--model", model, "--scaling", method, "--out", str(folder), "--transformers-only"]
        if export_config.main(flags):
            raise InputError(f"{method} could not be written for vLLM")
    config = json.loads((folder / "config.json").read_text())
    # vLLM refuses a longer request. Dynamic NTK reads this as its window, which vLLM stretches by the factor.
    if method != "dynamic-ntk":
        config["max_position_embeddings"] = max(config["max_position_embeddings"], longest)
    (folder / "config.json").write_text(json.dumps(config))
