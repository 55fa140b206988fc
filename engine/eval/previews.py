"""What a run would do: `--show-prompt` and `--dry-run`. Neither reads weights or writes a file."""

import json
import sys
from typing import Any

from rich import box
from rich.table import Table

from engine.api import open_core
from engine.eval.estimate import Estimate, estimate
from engine.eval.header import describe_protocol
from engine.eval.model_run import ModelRun
from engine.eval.progress import clock
from engine.eval.run import suite_runs
from engine.eval.samples import SuiteModel, requests_for
from engine.eval.sweep import Sweep
from engine.eval.sweep_model import SweepModel
from engine.flags import OF_THE_ENGINE
from engine.language_model import LanguageModel
from engine.methods.facets import SELECTION
from engine.methods.spec import Chain
from engine.model_info import ModelInfo
from engine.runtime.core import EngineCore
from engine.runtime.memory import gibibytes
from evalsuite.results import group_by
from evalsuite.samples import Choice, Question, Sample, Window
from evalsuite.terminal import console

_COUNTS = ("samples", "done", "failed", "missing", "prompt_tokens", "output_budget")
_SIZES = ("cache_bytes", "memory_bytes")
_TIMES = ("least_seconds", "most_seconds")


def show_prompts(sweep: Sweep) -> None:
    for spec in sweep.models:
        # A fixed dtype and backend keep the weights unread and the kernels unbuilt.
        model = SweepModel(spec, dtype="float32", backend="reference")
        engine = model.engine
        print(f"model: {spec.name}, window {engine.window:,} tokens")
        print(*(f"scaling: {model.info.describe(method)}" for method in spec.methods), sep="\n")
        needs_boundary = any(Chain.parse(method).needs_boundary for method in spec.methods)
        for suite in sweep.suites_of(spec):
            workload = suite.build(SuiteModel(engine, spec.methods, preview=True, suite=suite.name))
            print(f"protocol: {describe_protocol(workload)}")
            if suite.template_note:
                print(suite.template_note)
            for sample in workload.samples:
                _show(sample, engine, needs_boundary)


def _show(sample: Sample, engine: LanguageModel, needs_boundary: bool) -> None:
    record, decode = sample.record, engine.tokenizer.decode
    length = f", length {record.length}" if record.length else ""
    context = f", context {record.context}" if record.context else ""
    print(f"\n=== {record.task}, sample {record.id}{length}{context}")
    cut = f"{record.cut_tokens:,} tokens from the middle" if record.cut_tokens else "nothing"
    print(f"prompt tokens: {len(sample.tokens)}\ncut: {cut}")
    if needs_boundary and not isinstance(sample, Window):
        start = sample.context_len
        question = start and f"from token {start}: {decode(sample.tokens[start:], special_tokens=True)!r}"
        print(f"question: {question or 'none follows the context'}")
    if isinstance(sample, Question):
        stops = (f"{id} {decode([id], special_tokens=True)!r}" for id in sample.decoding.stop_ids)
        print(f"output budget: {sample.decoding.max_new_tokens}\nstop ids: {', '.join(stops) or 'none'}")
    if isinstance(sample, Choice):
        print(f"continuations: {', '.join(repr(decode(ids)) for ids in sample.continuations.values())}")
    print(f"--- prompt\n{decode(sample.tokens, special_tokens=True)}\n--- end of prompt")


def dry_run(sweep: Sweep) -> None:
    rows: list[dict[str, Any]] = []
    notes = []
    for spec in sweep.models:
        model = SweepModel(spec)
        engine, settings = model.engine, spec.settings
        core = None
        if isinstance(model.info, ModelInfo):
            of_the_engine = {key: settings[key] for key in OF_THE_ENGINE if key in settings}
            core = open_core(model.info, engine.dtype, **of_the_engine)
            notes.append(f"{spec.name}: {engine.dtype} on {engine.device}, backend {engine.backend}")
        else:
            notes.append(f"{spec.name} is served, so its cache and time are unknown, and not in the total.")
        if quantization := model.info.quantization:
            notes.append(f"Its weights are {quantization.describe(engine.dtype)}.")
        if any(Chain.parse(method).of_facet(SELECTION) for method in spec.methods):
            notes.append("Sparse attention is given the time of dense, since only a run shows its density.")
        for run in suite_runs(sweep):
            for suite in filter(spec.runs, run.contexts):
                part = ModelRun(model, suite, run.folder, sweep.settings.shard, preview=True)
                part.check_folder()
                rows += [{"suite": suite.name} | row for row in _rows(part, core)]
    total = {key: sum(row[key] for row in rows) for key in _COUNTS}
    if timed := [row for row in rows if _TIMES[0] in row]:
        total |= {key: sum(row[key] for row in timed) for key in _TIMES}
    out = console(sys.stderr if sweep.settings.json else sys.stdout)
    out.print(_table(rows, total), *notes, sep="\n")
    out.print(
        "Tokens and time are of the missing samples, and the cache is that of the longest. Its memory adds "
        "the weights and the activations; more lets several samples run at once. The time is a "
        "rough estimate for one process on this device, from outputs of one token to outputs that fill their "
        "budgets." + " --settle may stop well short of these figures." * bool(sweep.settings.settle)
    )
    if sweep.settings.json:
        print(json.dumps({"dry_run": rows, "total": total}, indent=1))


def _rows(part: ModelRun, core: EngineCore | None) -> list[dict[str, Any]]:
    """Builds the missing samples a round at a time, to count their tokens. A served model has no `core`."""
    known = group_by(part.own_records(), lambda record: record.scaling)
    rows: dict[str, dict[str, Any]] = {}
    for method, arm in part.arms.items():
        samples, failed = len(part.drafts.roster), sum(bool(record.error) for record in known[method])
        done = len(known[method]) - failed
        labels = {"model": arm.model, "scaling": arm.scaling, "context": arm.context, "method": arm.method}
        counts = dict(zip(_COUNTS, (samples, done, failed, samples - done, 0, 0), strict=True))
        rows[method] = labels | counts | (vars(Estimate(0, 0, 0, 0)) if core else {})
    for of_round in part.rounds(part.drafts, lambda source: part.methods):
        for method, missing in group_by(of_round, lambda sample: sample.record.scaling).items():
            row = rows[method]
            # A server reads the prompt again for each draw, and our engine only once.
            prompts = {each.record.source: each for each in missing}.values() if core else missing
            row["prompt_tokens"] += sum(len(sample.tokens) for sample in prompts)
            row["output_budget"] += sum(sample.total_len - len(sample.tokens) for sample in missing)
            if not core:
                continue
            estimated = estimate(core, [request for sample in missing for request in requests_for(sample)])
            row |= {key: max(row[key], getattr(estimated, key)) for key in _SIZES}
            row["least_seconds"] += estimated.least_seconds
            row["most_seconds"] += estimated.most_seconds
    return list(rows.values())


def _table(rows: list[dict[str, Any]], total: dict[str, Any]) -> Table:
    table = Table("model", "suite", "method", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in (*_COUNTS, "cache", "memory", "time"):
        table.add_column(name.replace("_", " "), justify="right")
    for column in table.columns:
        column.overflow = "fold"
    for row in [*rows, {"model": "total", "suite": "", "method": ""} | total]:
        time = " to ".join(dict.fromkeys(clock(row[key]) for key in _TIMES if key in row))
        sizes = (gibibytes(row[key]) if row.get(key) else "" for key in _SIZES)
        table.add_row(
            row["model"], row["suite"], row["method"], *(f"{row[key]:,}" for key in _COUNTS), *sizes, time
        )
    return table
