"""What comes before a run, for the command and for `evaluate`. All that can be is checked without torch."""

import textwrap

from engine.errors import InputError
from engine.eval.settings import Settings
from engine.eval.sweep import Sweep, plan_sweep, suite_names
from engine.methods.listing import list_methods
from engine.methods.plugins import reaches_other_processes
from engine.methods.spec import Chain
from engine.parallel.torchrun import torchrun_place
from evalsuite.options import flag
from evalsuite.suites import SUITES

_NEEDS = {"shard": "out", "card": "dry_run", "ray_address": "workers"}


def sweep_to_run(settings: Settings) -> Sweep | None:
    """The sweep, with its data read. None if the settings ask for a list or a preview, which is printed."""
    _check_together(settings)
    if settings.list_methods:
        print(list_methods())
        return None
    if settings.list_tasks:
        for name in suite_names(settings.suite or list(SUITES)):
            tasks = ", ".join(SUITES[name].known_tasks) or "one for each file of --data, named by its stem"
            print(textwrap.fill(f"{name}: {tasks}", 100, subsequent_indent="    ", break_on_hyphens=False))
        return None
    sweep = plan_sweep(settings)
    if settings.workers or (settings.tp or 1) > 1:
        _refuse_local_methods(sweep)
    if settings.card:
        from engine.eval.card import plan_for_card

        plan_for_card(sweep, settings.card)
        return None
    for suite in (suite for contexts in sweep.suites for suite in contexts):
        suite.read()

    if not (settings.show_prompt or settings.dry_run):
        return sweep
    from engine.eval import previews

    (previews.show_prompts if settings.show_prompt else previews.dry_run)(sweep)
    return None


def _refuse_local_methods(sweep: Sweep) -> None:
    """Other processes are sent plug-in files. They would not know a method that was defined in this one."""
    specs = {
        each for model in sweep.models for suite in sweep.suites_of(model) for each in model.methods_on(suite)
    }
    for link in (link for spec in sorted(specs) for link in Chain.parse(spec).links):
        if not reaches_other_processes(link.method):
            cause = "--workers" if sweep.settings.workers else "--tp"
            raise InputError(
                f"{cause} starts other processes, and {link.name} is defined only in this one. Put it in a "
                "file, as with %%writefile in a notebook, and name that file in --plugin"
            )


def _check_together(settings: Settings) -> None:
    typed = {name for name, given in settings.given.items() if given.value and not given.file}
    if settings.show_prompt and (unused := sorted(typed & {"json", "out", "dry_run"})):
        raise InputError(f"--show-prompt runs nothing, so {flag(unused[0])} does not apply")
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
