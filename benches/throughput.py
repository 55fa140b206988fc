"""`python -m benches.throughput`: speed beside other engines, shared documents, memory and the scheduler.

The reference job is the first row of each of LongBench's 21 tasks, cut to 4,096 tokens, with the official
output budgets. All engines get the same ids, dtype and stop ids, and take turns. Loading is not timed.
On a GPU, each peer runs all its rounds and ends before the next engine loads its weights.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from benches import jobs
from benches.contenders import Peer, Run, Timing, median_of, runs_alone, started, take_turns, timed
from benches.hardware import machine, peak, seconds
from benches.memory import limited_run, working_memory_mib
from benches.sweep import sweep
from benches.synthetic import llama_config, steps
from benches.workloads import Attention
from engine import Context, Engine, Generate, InputError, Plan, Score, method
from engine.api import open_core
from engine.flags import size
from engine.methods.positions.distances import self_extend
from engine.methods.positions.frequencies import linear
from engine.methods.spec import Chain
from engine.model.sizes import layer_parameters
from engine.model.weights import random_decoder
from engine.model_info import ModelInfo
from engine.runtime.executor import Executor
from engine.runtime.memory import gibibytes
from engine.runtime.planner import PlanKey, Planner
from evalsuite.options import count
from evalsuite.terminal import Parser, run_command

_TINY = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def my_linear(plan: Plan, ctx: Context, *, factor: float) -> Plan:
    return linear(plan, ctx, factor=factor)


def my_self_extend(plan: Plan, ctx: Context, *, window: int) -> Plan:
    return self_extend(plan, ctx, window=window)


@dataclass
class Race:
    """A job that every engine runs."""

    title: str
    job: Sequence[Generate]
    earlier: dict[str, Sequence[Timing]] = field(default_factory=dict)  # of the peers that ran alone


def _races(flags: argparse.Namespace, engine: Engine) -> dict[str, Race]:
    races = {}
    if "reference" in flags.only:
        races["reference"] = Race("The reference job", jobs.requests_of(jobs.longbench(flags), engine))
    if "prompt" in flags.only:
        request = Generate(jobs.document(engine, flags.document), max_new_tokens=1, stop_ids=[])
        races["prompt"] = Race("One long prompt", [request])
    return races


@dataclass
class Sections:
    """Each public method is one. It prints its findings, and returns its figures."""

    flags: argparse.Namespace
    engine: Engine
    races: Mapping[str, Race]  # by section
    peers: Sequence[Peer]  # those that take turns with the engine
    say: Callable[[str], None]

    @cached_property
    def _executor(self) -> Executor:
        """The engine's config and backend, with no weights."""
        return open_core(ModelInfo(self.flags.model), self.flags.dtype, self.flags.device).executor

    def reference(self) -> dict[str, Any]:
        return self._race(self.races["reference"])

    def prompt(self) -> dict[str, Any]:
        return self._race(self.races["prompt"])

    def sweep(self) -> dict[str, Any]:
        flags = self.flags
        engine = Engine(flags.sweep_model, dtype=self.engine.dtype, device=flags.device)
        return sweep(flags.sweep_model, engine, flags.sweep_lengths, flags.peer, flags.rounds, self.say)

    def prefill(self) -> dict[str, Any]:
        """Counts only the products that the first new token needs."""
        config, tokens = self._executor.config, self.flags.document
        job = [Generate(jobs.document(self.engine, tokens), max_new_tokens=1, stop_ids=[])]
        # The last layer makes only keys and values.
        earlier = replace(config, layers=config.layers[:-1])
        last = config.attention_layers.get(len(config.layers) - 1)
        flops = 2.0 * tokens * layer_parameters(earlier, active=True)
        flops += 4 * tokens * config.hidden * last.kv_heads * last.head_dim if last else 0
        for spec in earlier.attention_layers.values():
            seen = min(spec.sliding_window or tokens, tokens)
            flops += 4 * spec.heads * spec.head_dim * seen * (tokens - (seen - 1) / 2)
        timed(self.engine, [replace(job[0], tokens=job[0].tokens[:300])])
        return self._share_of_peak(f"A prefill of {tokens:,}", flops, lambda: timed(self.engine, job).seconds)

    def attention(self) -> dict[str, Any]:
        backend, tokens = self._executor.backend, self.flags.document
        case = Attention(self._executor.config.attention, tokens, tokens, 1, "rotary")
        work = partial(seconds, case.ours(backend), backend.device)
        return self._share_of_peak("Its attention alone", case.flops, work)

    def _share_of_peak(self, title: str, flops: float, work: Callable[[], float]) -> dict[str, Any]:
        rounds = [(work(), peak(self._executor.backend)) for _ in range(self.flags.rounds)]
        taken, best = median(each for each, _ in rounds), median(each.tflops for _, each in rounds)
        rate = flops / taken / 1e12
        share = f"{rate / best:.0%} of the peak of {1e3 * best:,.0f}"
        self.say(f"{title}: {taken:.2f} s, {1e3 * rate:,.0f} GFLOP/s, {share}")
        return {"seconds": taken, "tflops": rate, "peak_tflops": best}

    def questions(self) -> dict[str, Any]:
        eight = jobs.questions(self.engine, self.flags.document)
        rounds = [
            (timed(self.engine, eight[:1]), timed(self.engine, eight)) for _ in range(self.flags.rounds)
        ]
        one, all_eight = (median_of(times) for times in zip(*rounds, strict=True))
        self.say(
            f"One document: one question {one:.1f} s, eight {all_eight:.1f} s, {all_eight / one:.2f} times"
        )
        return {"one": one, "eight": all_eight}

    def bands(self) -> dict[str, float]:
        text = jobs.document(self.engine, self.flags.max_length)
        specs = ("native", "self-extend", "dual-chunk")
        rounds = [
            [timed(self.engine, [Score(text, scaling=spec)]) for spec in specs]
            for _ in range(self.flags.rounds)
        ]
        found = dict(zip(specs, map(median_of, zip(*rounds, strict=True)), strict=True))
        figures = (f"{spec} {each:.1f} s ({each / found['native']:.2f})" for spec, each in found.items())
        self.say(f"Perplexity of {len(text):,} tokens: {', '.join(figures)}")
        return found

    def scheduler(self) -> dict[int, float]:
        """Whole steps of a tiny model, so that any growth in the bookkeeping shows."""
        decoder = random_decoder(llama_config(**_TINY), self._executor.backend)
        found = {}
        for waiting in (500, 5000):
            requests = [Generate([n % 256] * 64, max_new_tokens=4, stop_ids=[]) for n in range(waiting)]
            running = steps(decoder, requests, chunk_size=64)
            ends = [time.perf_counter() for _ in zip(range(400), running, strict=False)]
            found[waiting] = median(end - start for start, end in pairwise(ends))
        self.say(
            "A step: " + ", ".join(f"{1e3 * each:.2f} ms with {n:,} waiting" for n, each in found.items())
        )
        return found

    def planning(self) -> dict[str, float]:
        """Planning a request of 128k tokens on 32 layers: built-in methods, and their code as plug-ins."""
        config = llama_config()

        def milliseconds(spec: str) -> float:
            key = PlanKey(Chain.parse(spec), 2**17, 2**17)
            return 1e3 * seconds(lambda: Planner(config).plan(key), torch.device("cpu"))

        ratios = {}
        for spec, plugin in (("linear:factor=2", my_linear), ("self-extend:window=1024", my_self_extend)):
            method(plugin)
            built_in, plugged = milliseconds(spec), milliseconds(f"my-{spec}")
            ratios[spec] = plugged / built_in
            self.say(f"Planning {spec}: {built_in:.2f} ms, and {ratios[spec]:.2f} times that as a plug-in")
        return ratios

    def memory(self) -> dict[int, float]:
        engine, model = self.engine, self.flags.model
        found = {n: working_memory_mib(model, engine.dtype, engine.device, n) for n in (2048, 20 * 1024)}
        figures = ", ".join(f"{mib:.0f} MiB at {n:,} tokens" for n, mib in found.items())
        self.say(f"Peak memory beyond weights and cache: {figures}")
        return found

    def reach(self) -> dict[str, Any]:
        flags = self.flags
        highest, perplexity, refusal = limited_run(
            flags.reach_model, "perplexity", flags.reach, "dynamic-yarn", flags.memory_limit
        )
        if refusal:
            raise InputError(f"the run under the memory limit failed: {refusal}")
        self.say(
            f"Perplexity of {flags.reach_model} at {flags.reach:,} tokens in float32: {perplexity:.2f}, "
            f"with a peak of {highest / 2**30:.2f} GiB under a limit of {gibibytes(flags.memory_limit)}"
        )
        return {"peak_bytes": highest, "perplexity": perplexity}

    def _race(self, race: Race) -> dict[str, Any]:
        job = race.job
        self.say(f"{race.title}: {len(job)} prompts, {sum(len(request.tokens) for request in job):,} tokens")
        runs: dict[str, Run] = {"longscore": partial(timed, self.engine)}
        runs |= {peer.name: peer.timed for peer in self.peers}
        timings = take_turns(runs, job, self.flags.rounds) | race.earlier
        found = {}
        ours = timings["longscore"]
        for name, taken in timings.items():
            # Ours may stop once the scored part is whole, and a peer may leave out the stop id.
            equal = sum(
                a[: len(b)] == b[: len(a)] for a, b in zip(ours[0].outputs, taken[0].outputs, strict=True)
            )
            ratio = median_of(taken) / median_of(ours)
            tokens = sum(map(len, taken[0].outputs))
            every = ", ".join(f"{each.seconds:.1f}" for each in taken)
            against = f"  {ratio:.2f} times ours, {equal} of {len(job)} outputs agree" * (taken is not ours)
            self.say(f"  {name:<36}{median_of(taken):7.1f} s ({every}){tokens:7,} new tokens{against}")
            found[name] = {
                "seconds": median_of(taken),
                "ratio": ratio,
                "new_tokens": tokens,
                "equal_outputs": equal,
            }
        return found


SECTIONS = (
    "reference",
    "prompt",
    "sweep",
    "prefill",
    "attention",
    "questions",
    "bands",
    "planning",
    "scheduler",
    "memory",
    "reach",
)


def benchmark(flags: argparse.Namespace) -> None:
    def say(line: str) -> None:
        print(line, file=sys.stderr if flags.json else sys.stdout, flush=True)

    engine = Engine(flags.model, dtype=flags.dtype, device=flags.device)
    where = machine(torch.device(engine.device))
    say(f"{flags.model} in {engine.dtype} on {where}, backend {engine.backend}")
    races = _races(flags, engine)
    specs = [spec for spec in flags.peer if races and spec != "none"]
    lengths = (len(each.tokens) + each.max_new_tokens for race in races.values() for each in race.job)
    start = partial(started, model=flags.model, engine=engine, longest=max(lengths, default=0))
    for spec in (spec for spec in specs if runs_alone(spec, engine)):
        with start(spec) as peer:
            for race in races.values():
                race.earlier |= take_turns({peer.name: peer.timed}, race.job, flags.rounds)
    with ExitStack() as stack:
        peers = [stack.enter_context(start(spec)) for spec in specs if not runs_alone(spec, engine)]
        sections = Sections(flags, engine, races, peers, say)
        # The sweep's commands load weights of their own, so they run before ours take the memory.
        results = {"sweep": sections.sweep()} if "sweep" in flags.only else {}
        for name in (name for name in flags.only if name != "sweep"):
            engine.load()
            results[name] = getattr(sections, name)()
    if flags.json:
        setting = {"model": flags.model, "dtype": engine.dtype, "backend": engine.backend, "machine": where}
        print(json.dumps(setting | results, indent=1))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = Parser(prog="python -m benches.throughput", description=__doc__)
    jobs.add_job_flags(parser)
    add = parser.add_argument
    add(
        "--peer",
        nargs="+",
        default=["transformers"],
        metavar="NAME[:KEY=VALUE,...]",
        help="transformers, openvino, vllm or none. python=PATH is its interpreter, preload=A:B its "
        "LD_PRELOAD, and model=DIR its files. peer_process.py has each one's other keys",
    )
    add("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("--sweep-model", default="EleutherAI/pythia-160m")
    add("--sweep-lengths", nargs="+", default=["2k", "4k"], metavar="N")
    add("--reach", type=count, default="64k", metavar="N", help="the length to score under --memory-limit")
    add("--reach-model", default="EleutherAI/pythia-160m")
    add("--memory-limit", type=size, default="2.5GiB")
    return run_command(lambda: benchmark(parser.parse_args(arguments)), InputError)


if __name__ == "__main__":
    sys.exit(main())
