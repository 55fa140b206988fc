"""Times a job on our engine, or on a peer that waits in a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

from benches import peer_process
from engine import Completion, Engine, Generate, InputError, Score
from engine.runtime.core import EngineCore


class Timing(NamedTuple):
    seconds: float
    outputs: list[list[Any]]  # the new ids, or the log-probabilities that a peer gives for a Score


Run = Callable[[Sequence[Generate]], Timing]


def timed(engine: Engine | EngineCore, job: Sequence[Generate | Score]) -> Timing:
    started = time.perf_counter()
    results = sorted(engine.run(job))
    seconds = time.perf_counter() - started
    return Timing(seconds, [list(result.tokens) for _, result in results if isinstance(result, Completion)])


def median_of(timings: Sequence[Timing]) -> float:
    return median(timing.seconds for timing in timings)


def take_turns(runs: Mapping[str, Run], job: Sequence[Generate], rounds: int) -> dict[str, Sequence[Timing]]:
    """Each contender's timings of the job, after a warm-up."""
    for run in runs.values():
        run([replace(job[0], tokens=job[0].tokens[:300], max_new_tokens=2, context_len=None)])
    taken = [[run(job) for run in runs.values()] for _ in range(rounds)]
    return dict(zip(runs, zip(*taken, strict=True), strict=True))


def runs_alone(spec: str, engine: Engine) -> bool:
    """Whether a peer must end before the next engine loads: on a GPU, and for vLLM, which fills memory."""
    return engine.device != "cpu" or spec.partition(":")[0] == "vllm"


@dataclass
class Peer:
    process: "subprocess.Popen[str]"
    name: str = ""

    def timed(self, job: Sequence[Generate | Score]) -> Timing:
        requests = [
            {"tokens": list(request.tokens), "is_scored": True}
            if isinstance(request, Score)
            else {
                "tokens": list(request.tokens),
                "max_new_tokens": request.max_new_tokens,
                "min_new_tokens": request.min_new_tokens,
                "stop_ids": list(request.stop_ids or ()),
                "context_len": request.context_len,
            }
            for request in job
        ]
        print(json.dumps(requests), file=self.process.stdin, flush=True)
        return Timing(*self.reply())

    def reply(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise InputError("the peer has ended with the error above; does its python= have it installed?")
        return json.loads(line)


@contextmanager
def started(spec: str, model: str, engine: Engine, longest: int) -> Iterator[Peer]:
    """`spec` is NAME[:key=value,...]. `python` names the interpreter, `preload` is its LD_PRELOAD, and
    other keys go to the peer.

    No request will be longer than `longest`, with its output.
    """
    name, _, listed = spec.partition(":")
    if name not in peer_process.PEERS:
        raise InputError(f"unknown peer '{name}'; choose from {', '.join(peer_process.PEERS)}, or none")
    given = [setting.partition("=") for setting in listed.split(",") if setting]
    settings: dict[str, Any] = {"peer": name, "model": model, "dtype": engine.dtype, "device": engine.device}
    settings |= {"longest": longest} if name == "vllm" else {}
    settings |= {key: int(value) if value.isdecimal() else value for key, _, value in given}
    if name == "openvino" and settings["model"] == model:
        raise InputError(
            "name the folder that optimum-cli exported: openvino:python=ENV/bin/python,model=DIR"
        )
    env = os.environ | ({"LD_PRELOAD": settings.pop("preload")} if "preload" in settings else {})
    # -P keeps this folder, whose kernels.py would shadow a package, off the path.
    command = [settings.pop("python", sys.executable), "-P", peer_process.__file__, json.dumps(settings)]
    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from error
    with process:
        peer = Peer(process)
        peer.name = ", ".join([peer.reply(), *("".join(each) for each in given if each[2].isdecimal())])
        yield peer
