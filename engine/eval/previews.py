"""What a run would do: `--show-prompt` and `--dry-run`. Neither reads weights or writes a file."""

import json
import sys
from typing import Any

from rich import box
from rich.table import Table

from engine.eval.engines import SweepEngine
from engine.eval.header import describe_protocol
from engine.eval.model_run import ModelRun
from engine.eval.progress import clock
from engine.eval.run import suite_runs
from engine.eval.samples import SuiteModel, requests_for
from engine.eval.sweep import Sweep
from engine.runtime.memory import gibibytes
from evalsuite.samples import Choice, Question, Sample
from evalsuite.terminal import console

_COUNTS = ("samples", "done", "failed", "missing", "prompt_tokens", "output_budget")


def show_prompts(sweep: Sweep) -> None:
    for subject in sweep.subjects:
        # A fixed dtype and backend keep the weights unread and the kernels unbuilt.
        engine = SweepEngine(subject, dtype="float32", backend="reference")
        print(f"model: {subject.name}, window {engine.window:,} tokens")
        print(*(f"scaling: {engine.describe(method)}" for method in subject.methods), sep="\n")
        for suite in sweep.suites_of(subject):
            workload = suite.build(SuiteModel(engine, subject.methods, preview=True))
            print(f"protocol: {describe_protocol(workload)}")
            for sample in workload.samples:
                _show(sample, engine)


def _show(sample: Sample, engine: SweepEngine) -> None:
    record, decode = sample.record, engine.tokenizer.decode
    length = f", length {record.length}" if record.length else ""
    context = f", context {record.context}" if record.context else ""
    print(f"\n=== {record.task}, sample {record.id}{length}{context}")
    cut = f"{record.cut_tokens:,} tokens from the middle" if record.cut_tokens else "nothing"
    print(f"prompt tokens: {len(sample.tokens)}\ncut: {cut}")
    if isinstance(sample, Question):
        stops = (f"{id} {decode([id], special_tokens=True)!r}" for id in sample.decoding.stop_ids)
        print(f"output budget: {sample.decoding.max_new_tokens}\nstop ids: {', '.join(stops)}")
    if isinstance(sample, Choice):
        print(f"continuations: {', '.join(repr(decode(ids)) for ids in sample.continuations.values())}")
    print(f"--- prompt\n{decode(sample.tokens, special_tokens=True)}\n--- end of prompt")


def dry_run(sweep: Sweep) -> None:
    rows: list[dict[str, Any]] = []
    notes = []
    for subject in sweep.subjects:
        engine = SweepEngine(subject)
        notes.append(f"{subject.name}: {engine.dtype} on {engine.device}, backend {engine.backend}")
        for run in suite_runs(sweep):
            for suite in filter(subject.runs, run.contexts):
                part = ModelRun(subject, engine, suite, run.folder, sweep.flags.shard, preview=True)
                part.check_folder()
                rows += [{"suite": suite.name} | row for row in _rows(part)]
    total = {key: sum(row[key] for row in rows) for key in (*_COUNTS, "least_seconds", "most_seconds")}
    out = console(sys.stderr if sweep.flags.json else sys.stdout)
    out.print(_table(rows, total), *notes, sep="\n")
    out.print(
        "Tokens and time are of the missing samples, and the cache is that of the longest. The time is a "
        "rough estimate for one process on this device, from outputs of one token to outputs that fill their "
        "budgets."
    )
    if sweep.flags.json:
        print(json.dumps({"dry_run": rows, "total": total}, indent=1))


def _rows(part: ModelRun) -> list[dict[str, Any]]:
    rows = []
    for arm, samples in part.by_arm.items():
        missing = part.missing(samples)
        failed = sum(sample.record.identity in part.stored for sample in missing)
        counts = (
            *(len(samples), len(samples) - len(missing), failed, len(missing)),
            sum(len(sample.tokens) for sample in missing),
            sum(sample.total_len - len(sample.tokens) for sample in missing),
        )
        estimate = part.engine.estimate([request for sample in missing for request in requests_for(sample)])
        labels = {"model": arm.model, "scaling": arm.scaling, "context": arm.context, "method": arm.method}
        rows.append(labels | dict(zip(_COUNTS, counts, strict=True)) | vars(estimate))
    return rows


def _table(rows: list[dict[str, Any]], total: dict[str, Any]) -> Table:
    table = Table("model", "suite", "method", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in (*_COUNTS, "cache", "time"):
        table.add_column(name.replace("_", " "), justify="right")
    for column in table.columns:
        column.overflow = "fold"
    for row in [*rows, {"model": "total", "suite": "", "method": ""} | total]:
        time = " to ".join(dict.fromkeys(clock(row[key]) for key in ("least_seconds", "most_seconds")))
        cache = gibibytes(row["cache_bytes"]) if row.get("cache_bytes") else ""
        table.add_row(
            row["model"], row["suite"], row["method"], *(f"{row[key]:,}" for key in _COUNTS), cache, time
        )
    return table
