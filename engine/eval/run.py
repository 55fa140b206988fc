"""What the command does once its flags and files are good: each model runs every suite."""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rich.console import Console

from engine import InputError, NumericalError
from engine.errors import ProcessLost
from engine.eval.header import print_header
from engine.eval.model_run import ModelRun
from engine.eval.sweep import Sweep
from engine.eval.sweep_model import SweepModel
from engine.parallel.team import Team
from engine.workers.ray_cluster import connected
from evalsuite.errors import SuiteError
from evalsuite.looks import Schedule
from evalsuite.manifest import merge_settings
from evalsuite.output import print_results
from evalsuite.samples import Record
from evalsuite.store import RunFolder
from evalsuite.suites.base import Suite
from evalsuite.terminal import console
from evalsuite.thoughts import THINK_TAGS

if TYPE_CHECKING:  # the statistics take a while to import, and only --settle needs them
    from evalsuite.settle import Verdict

log = logging.getLogger(__name__)

INCOMPLETE = 1  # the exit status when samples failed, or a process was lost


@dataclass
class SuiteRun:
    contexts: Sequence[Suite]
    folder: RunFolder | None
    manifest: dict[str, Any] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    verdicts: list["Verdict"] = field(default_factory=list)  # of --settle


def suite_runs(sweep: Sweep) -> list[SuiteRun]:
    return [SuiteRun(*each) for each in zip(sweep.suites, sweep.folders, strict=True)]


def evaluate(sweep: Sweep) -> int:
    settings = sweep.settings
    status = console(sys.stderr)
    runs = suite_runs(sweep)
    kept = f"The finished samples are in {settings.out}: run the same command to go on."
    how_to_go_on = (
        kept if settings.out else "Nothing was kept. With --out DIR, the same command resumes a run."
    )
    try:
        with connected(settings.ray_address, settings.workers) if settings.workers else Team.lasting():
            _run_all(sweep, runs, status)
    except (InputError, NumericalError, SuiteError):
        if any(run.records for run in runs):
            status.print("The run failed. This much had finished:")
            _report(runs, settings.json)
        raise
    except ProcessLost as error:
        status.print(f"error: {error}. {how_to_go_on}", soft_wrap=True)
        return INCOMPLETE
    except KeyboardInterrupt as stop:
        stop.add_note(how_to_go_on)
        raise
    records = [record for run in runs for record in run.records if record.has_run]
    outputs = (
        each.pred or "" for run in runs if not run.contexts[0].options.thinking for each in run.records
    )
    marks = (THINK_TAGS.start, THINK_TAGS.end)
    if any(mark in output for output in outputs for mark in marks):
        log.warning("Some outputs hold a thought, which was scored as the answer. See --thinking.")
    _report(runs, settings.json)
    if settings.shard:
        status.print(f"That is this shard's part. For all of them: longscore report {settings.out}")
    if failed := sum(bool(record.error) for record in records):
        retry = " The same command retries them." if settings.out else ""
        status.print(f"error: {failed:,} of {len(records):,} samples failed.{retry}")
        return INCOMPLETE
    return 0


def _run_all(sweep: Sweep, runs: Sequence[SuiteRun], status: Console) -> None:
    # A bad config or method of any model is reported before the first one runs.
    for model in [SweepModel(spec, sweep.settings.workers) for spec in sweep.models]:
        with model:
            _run_model(sweep, model, runs, status)


def _run_model(sweep: Sweep, model: SweepModel, runs: Sequence[SuiteRun], status: Console) -> None:
    parts = {
        ModelRun(model, suite, run.folder, sweep.settings.shard): run
        for run in runs
        for suite in run.contexts
        if model.spec.runs(suite)
    }
    for part, run in parts.items():
        merge_settings(run.manifest, part.settings())
        part.check_folder()
    print_header(model.spec.name, list(parts), status)
    schedules = {part: _schedule(part, sweep.settings.settle) for part in parts}
    # All at once, so that after a kill a report knows of the parts that never began.
    for part in parts:
        part.declare([each.name for each in sweep.models if each.runs(part.suite)], schedules[part])
    for part, run in parts.items():
        part.print_resumed(status)
        if schedule := schedules[part]:
            from engine.eval.settling import run_until_settled

            arms = sum(len(each.methods_on(part.suite)) for each in sweep.models if each.runs(part.suite))
            run.verdicts += run_until_settled(part, schedule, arms - 1, status)
        else:
            part.run_missing(status)
        run.records += part.records()


def _schedule(part: ModelRun, margin: float | None) -> Schedule | None:
    if margin and len(part.methods) < 2:
        raise InputError(f"--settle needs a baseline and another method, and these are all {part.methods[0]}")
    return Schedule(part.drafts.roster, part.suite.options.seed, margin) if margin else None


def _print_run(run: SuiteRun, as_json: bool) -> dict[str, Any]:
    """Returns its object for --json."""
    found = print_results(run.contexts[0], run.records, run.manifest, as_json)
    if run.verdicts:
        from evalsuite.settle import print_verdicts

        print_verdicts(console(sys.stderr if as_json else sys.stdout), run.contexts[0], run.verdicts)
        found["settled"] = [verdict.as_json() for verdict in run.verdicts]
    return found


def _report(runs: Sequence[SuiteRun], as_json: bool) -> None:
    objects = [_print_run(run, as_json) for run in runs]
    if as_json:
        results = [row for each in objects for row in each.pop("results")]
        rest = objects[0] if len(runs) == 1 else {"suites": objects}
        print(json.dumps({"results": results, **rest}, indent=1))
