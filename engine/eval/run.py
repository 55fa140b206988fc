"""Runs a suite's samples on each model under each method, and keeps the records."""

import argparse
import hashlib
import logging
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console

from engine import Completion, Engine, Generate, InputError, LogProbs, Score
from engine.eval.progress import RunProgress
from evalsuite.chat import THOUGHT_END, THOUGHT_START
from evalsuite.output import report
from evalsuite.samples import Question, Record, Sample, Window
from evalsuite.store import RunFolder
from evalsuite.suites.base import Suite, Workload
from evalsuite.terminal import console

log = logging.getLogger(__name__)


def evaluate(flags: argparse.Namespace, suite: Suite, methods: Sequence[str]) -> None:
    status = console(sys.stderr)
    folder = RunFolder(flags.out) if flags.out else None
    # Every model and method is checked before the first one runs.
    engines = {name: _open(name, flags, methods, flags.dtype, flags.backend) for name in flags.model}
    manifest: dict[str, Any] = {"suite": suite.name, "scoring": suite.scoring, "models": {}}
    records: list[Record] = []
    for name in flags.model:
        engine = engines.pop(name)  # so that its weights go before the next model's come
        workload = suite.build(engine)
        for method in methods:
            engine.check(max(sample.total_len for sample in workload.samples), method)
        manifest["models"][name] = _settings(engine, workload, methods)
        if folder:
            folder.declare(manifest)
        _print_header(status, name, engine, workload, methods)
        records += _run(name, engine, suite, workload, methods, folder, status)
    if not flags.thinking and any(
        mark in (r.pred or "") for r in records for mark in (THOUGHT_START, THOUGHT_END)
    ):
        log.warning("Some outputs hold a thought, which was scored as the answer. See --thinking.")
    report(suite, records, manifest, flags.json)


def show_prompts(flags: argparse.Namespace, suite: Suite, methods: Sequence[str]) -> None:
    for name in flags.model:
        # A fixed dtype and backend keep the weights unread and the kernels unbuilt.
        engine = _open(name, flags, methods, "float32", "reference")
        tokenizer, workload = engine.tokenizer, suite.build(engine)
        print(f"model: {name}, window {engine.window:,} tokens")
        print(*(f"scaling: {engine.describe(method)}" for method in methods), sep="\n")
        print(f"protocol: {_describe(workload)}")
        for sample in workload.samples:
            record = sample.record
            length = f", length {record.length}" if record.length else ""
            print(f"\n=== {record.task}, sample {record.id}{length}")
            cut = f"{record.cut_tokens:,} tokens from the middle" if record.cut_tokens else "nothing"
            print(f"prompt tokens: {len(sample.tokens)}\ncut: {cut}")
            if isinstance(sample, Question):
                stops = (
                    f"{id} {tokenizer.decode([id], special_tokens=True)!r}" for id in sample.decoding.stop_ids
                )
                print(f"output budget: {sample.decoding.max_new_tokens}\nstop ids: {', '.join(stops)}")
            print(f"--- prompt\n{tokenizer.decode(sample.tokens, special_tokens=True)}\n--- end of prompt")


def _open(name: str, flags: argparse.Namespace, methods: Sequence[str], dtype: str, backend: str) -> Engine:
    engine = Engine(
        name,
        dtype=dtype,
        device=flags.device,
        backend=backend,
        chunk_size=flags.chunk_size,
        revision=flags.revision,
        tokenizer=flags.tokenizer,
    )
    for method in methods:
        engine.describe(method)
    return engine


def _settings(engine: Engine, workload: Workload, methods: Sequence[str]) -> dict[str, Any]:
    return {
        "fingerprint": engine.fingerprint,
        "dtype": engine.dtype,
        "window": engine.window,
        "methods": {method: engine.describe(method) for method in methods},
        "protocol": workload.protocol,
    }


def _describe(workload: Workload) -> str:
    shown = {name: value for name, value in workload.protocol.items() if value is not None}
    hidden = ("hash", "hashes", "version")
    pairs = (
        f"{name.replace('_', ' ')}: {value}" for name, value in shown.items() if not name.endswith(hidden)
    )
    return "; ".join(pairs).replace("\n", "\\n")


def _print_header(
    status: Console, name: str, engine: Engine, workload: Workload, methods: Sequence[str]
) -> None:
    tokens = sum(len(sample.tokens) for sample in workload.samples)
    lines = {
        "model": f"{name}, window {engine.window:,} tokens",
        "engine": f"{engine.dtype} on {engine.device}, backend {engine.backend}",
        "methods": "; ".join(map(engine.describe, methods)),
        "samples": f"{len(workload.samples):,} for each method, with {tokens:,} prompt tokens",
        "protocol": _describe(workload),
    }
    for label, text in lines.items():
        status.print(f"{label:<9}{text}")
    # Generated tasks pass the window on purpose.
    limited = "max_length" in workload.protocol and "passkey_version" not in workload.protocol
    if limited and (past := sum(len(sample.tokens) > engine.window for sample in workload.samples)):
        log.warning(
            "%d of %d prompts pass the model's window of %d tokens; --max-length would cut them.",
            *(past, len(workload.samples), engine.window),
        )


def _run(
    name: str,
    engine: Engine,
    suite: Suite,
    workload: Workload,
    methods: Sequence[str],
    folder: RunFolder | None,
    status: Console,
) -> Iterator[Record]:
    """The records of every method and sample, in that order. Those in the folder are not run again."""
    known = {record.identity: record for record in folder.records()} if folder else {}
    wanted = [_labelled(sample, name, method, engine) for method in methods for sample in workload.samples]
    for record in (sample.record for sample in wanted):
        if record.identity in known and known[record.identity].key != record.key:
            raise InputError(
                f"the folder holds {record.task} sample {record.id} with another prompt or answer: the data "
                "or the tokenizer has changed. Name another --out folder"
            )
    missing = [sample for sample in wanted if sample.record.identity not in known]
    if len(missing) < len(wanted):
        status.print(
            f"Resuming: {len(wanted) - len(missing):,} of {len(wanted):,} samples are in the folder."
        )
    if missing:
        engine.load()
        with RunProgress(status, len(missing)) as progress:
            for index, result in engine.run(list(map(_request, missing)), progress=progress.update):
                record = suite.scored(_record(missing[index], result, engine.window))
                known[record.identity] = record
                if folder:
                    folder.append(record)
                progress.sample_finished()
    return (known[sample.record.identity] for sample in wanted)


def _labelled(sample: Sample, model: str, method: str, engine: Engine) -> Sample:
    """The manifest fixes the model and the method. The key covers what is particular to the sample."""
    task = sample.decoding if isinstance(sample, Question) else sample.scored
    key = hashlib.sha256(repr((task, sample.record.answers, sample.record.all_classes)).encode())
    key.update(array("i", sample.tokens))
    record = replace(
        sample.record, model=model, scaling=method, key=key.hexdigest()[:16], backend=engine.backend
    )
    return replace(sample, record=record)


def _request(sample: Sample) -> Generate | Score:
    scaling = sample.record.scaling
    if isinstance(sample, Window):
        return Score(sample.tokens, last=sample.scored, scaling=scaling)
    return Generate(
        sample.tokens,
        scaling=scaling,
        max_new_tokens=sample.decoding.max_new_tokens,
        stop_ids=sample.decoding.stop_ids,
        min_new_tokens=sample.decoding.min_new_tokens,
    )


def _record(sample: Sample, result: Completion | LogProbs, window: int) -> Record:
    if isinstance(sample, Window):
        assert isinstance(result, LogProbs)
        record = sample.measured(result.values)
    else:
        assert isinstance(result, Completion)
        record = sample.answered(result.text, result.tokens, result.stop_reason)
    return replace(record, past_window=len(sample.tokens) + (record.output_tokens or 0) > window)
