"""What a sweep does once its settings and files are good: each model runs every suite."""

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
from engine.eval.keep_command import keep_command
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


@dataclass
class SuiteRun:
    contexts: Sequence[Suite]
    folder: RunFolder | None
    manifest: dict[str, Any] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    verdicts: list["Verdict"] = field(default_factory=list)  # of --settle


def suite_runs(sweep: Sweep) -> list[SuiteRun]:
    return [SuiteRun(*each) for each in zip(sweep.suites, sweep.folders, strict=True)]


def run_sweep(sweep: Sweep, status: Console) -> list[SuiteRun]:
    settings = sweep.settings
    runs = suite_runs(sweep)
    kept = f"The finished samples are in {settings.out}: run the same command to go on."
    how_to_go_on = kept if settings.out else "Nothing was kept. With --out, the same command resumes a run."
    try:
        with connected(settings.ray_address, settings.workers) if settings.workers else Team.lasting():
            _run_all(sweep, runs, status)
    except (InputError, NumericalError, SuiteError):
        if any(run.records for run in runs):
            status.print("The run failed. This much had finished:")
            print_runs(runs, bool(settings.json))
        raise
    except (KeyboardInterrupt, ProcessLost) as stop:
        stop.add_note(how_to_go_on)
        raise
    outputs = (
        each.pred or "" for run in runs if not run.contexts[0].options.thinking for each in run.records
    )
    marks = (THINK_TAGS.start, THINK_TAGS.end)
    if any(mark in output for output in outputs for mark in marks):
        log.warning("Some outputs hold a thought, which was scored as the answer. See --thinking.")
    return runs


def _run_all(sweep: Sweep, runs: Sequence[SuiteRun], status: Console) -> None:
    # A bad config or method of any model is reported before the first one runs.
    models = [SweepModel(spec, sweep.settings.workers) for spec in sweep.models]
    # So is a wrong URL or key, unless the server has answered before, and so may have no more to do.
    known = {name for each in sweep.folders if each and each.exists for name in each.manifest()["models"]}
    for model in models:
        if model.spec.is_served and model.spec.name not in known:
            model.engine.load()
    for model in models:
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
        keep_command(sweep, model, part, parts[part].folder)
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
    if not margin or not part.suite.can_settle:
        return None
    if len(part.methods) < 2:
        raise InputError(f"--settle needs a baseline and another method, and these are all {part.methods[0]}")
    return Schedule(part.drafts.roster, part.suite.options.seed, margin)


def print_verdicts(run: SuiteRun, out: Console) -> None:
    if run.verdicts:
        from evalsuite import settle

        settle.print_verdicts(out, run.contexts[0], run.verdicts)


def _print_run(run: SuiteRun, as_json: bool) -> dict[str, Any]:
    """Returns its object for --json."""
    found = print_results(run.contexts[0], run.records, run.manifest, as_json)
    print_verdicts(run, console(sys.stderr if as_json else sys.stdout))
    return found | ({"settled": [verdict.as_json() for verdict in run.verdicts]} if run.verdicts else {})


def print_runs(runs: Sequence[SuiteRun], as_json: bool) -> None:
    objects = [_print_run(run, as_json) for run in runs]
    if as_json:
        results = [row for each in objects for row in each.pop("results")]
        rest = objects[0] if len(runs) == 1 else {"suites": objects}
        print(json.dumps({"results": results, **rest}, indent=1))
