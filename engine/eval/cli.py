"""`python -m engine.eval`. All that can be checked without torch is checked before it is imported."""

import sys
import textwrap
from collections.abc import Sequence

from engine.errors import InputError, NumericalError
from engine.eval.flags import read_flags
from engine.eval.settings import Settings
from engine.eval.sweep import plan_sweep, suite_names
from engine.methods.listing import list_methods
from engine.parallel.torchrun import torchrun_place
from evalsuite.options import flag
from evalsuite.suites import SUITES
from evalsuite.terminal import run_command

_NEEDS = {"shard": "out", "card": "dry_run", "ray_address": "workers"}


def main(arguments: Sequence[str] | None = None, prog: str = "python -m engine.eval") -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if (place := torchrun_place()) and place[0] > 0:
        from engine.parallel.worker import serve

        return 0 if {"-h", "--help"} & set(arguments) else serve("env://", *place)
    return run_command(lambda: _command(arguments, prog), InputError, NumericalError)


def _command(arguments: Sequence[str], prog: str) -> int:
    settings = read_flags(arguments, prog)
    _check_together(settings)
    if settings.list_methods:
        print(list_methods())
        return 0
    if settings.list_tasks:
        for name in suite_names(settings.suite or list(SUITES)):
            tasks = ", ".join(SUITES[name].known_tasks) or "one for each file of --data, named by its stem"
            print(textwrap.fill(f"{name}: {tasks}", 100, subsequent_indent="    ", break_on_hyphens=False))
        return 0
    sweep = plan_sweep(settings)
    if settings.card:
        from engine.eval.card import plan_for_card

        plan_for_card(sweep, settings.card)
        return 0
    for suite in (suite for contexts in sweep.suites for suite in contexts):
        suite.read()

    from engine.eval import previews, run

    if not (settings.show_prompt or settings.dry_run):
        return run.evaluate(sweep)
    (previews.show_prompts if settings.show_prompt else previews.dry_run)(sweep)
    return 0


def _check_together(settings: Settings) -> None:
    typed = {name for name, given in settings.given.items() if not given.file}
    if settings.show_prompt and typed & {"json", "out", "dry_run"}:
        raise InputError("--show-prompt runs nothing, so --json, --out and --dry-run do not apply")
    if settings.settle and settings.shard:
        raise InputError("--settle must see all of a task's samples, and a --shard has a part. Use --workers")
    for name, needed in _NEEDS.items():
        if getattr(settings, name) and not getattr(settings, needed):
            raise InputError(f"{flag(name)} needs {flag(needed)}")
    if place := torchrun_place():
        if settings.tp != place[1]:
            raise InputError(f"torchrun has started {place[1]} processes, so pass --tp {place[1]}")
        for name in ("workers", "dry_run", "show_prompt", "list_methods", "list_tasks"):
            if getattr(settings, name):
                raise InputError(f"run {flag(name)} without torchrun")
