"""`evaluate`: a sweep from Python. See docs/api.md."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping, Set
from inspect import isfunction
from typing import TYPE_CHECKING, Any

from engine.errors import InputError, ProcessLost
from engine.eval.config import Config
from engine.eval.settings import Settings, known_settings
from engine.eval.start import sweep_to_run
from engine.eval.wording import Wording
from engine.methods.plugins import all_methods
from engine.parallel.torchrun import torchrun_place
from evalsuite.errors import SuiteError
from evalsuite.metrics.plugins import PLUGIN_METRICS
from evalsuite.terminal import console, in_notebook, warnings_shown

if TYPE_CHECKING:
    from evalsuite.run import Run


def evaluate(*, config: str | os.PathLike[str] | None = None, **settings: Any) -> "Run":
    """Runs what `longscore eval` would, and returns the run, with its `results` and `samples`.

    The keywords are the keys of a config file, such as `model`, `scaling`, `suite`, `lengths`, `limit` and
    `out`. They take precedence over the file that `config` names. `longscore eval --help` lists them all.
    """
    if torchrun_place():
        raise InputError("evaluate starts its own ranks for `tp`, so run it without torchrun")
    wording = Wording(in_python=True)
    try:
        # A program that has set up logging gets the warnings there.
        with warnings_shown(wording, prints=not logging.getLogger().handlers):
            sources = Config.from_file(os.fspath(config or "")), Config(plain(settings, ""))
            for source in sources:
                source.load_plugins()
            wording.settings = sources[0].overridden_by(sources[1], known_settings())
            return _run(wording.settings)
    except (InputError, SuiteError) as error:
        kind = type(error) if isinstance(error, InputError) else InputError
        # The cause may be an error in the user's own method, whose traceback helps.
        raise kind(wording(str(error))) from error.__cause__
    except (KeyboardInterrupt, ProcessLost) as stop:
        stop.__notes__ = [wording(note) for note in getattr(stop, "__notes__", ())]
        raise


def _run(settings: Settings) -> "Run":
    from evalsuite.run import Run, SuiteRecords

    if not (sweep := sweep_to_run(settings)):
        return Run([])
    from engine.eval.run import print_runs, print_verdicts, run_sweep

    status = console(sys.stdout if in_notebook() else sys.stderr)  # a notebook shows stderr as an error
    runs = run_sweep(sweep, status)
    if settings.json:
        print_runs(runs, as_json=True)
    else:
        for run in runs:
            print_verdicts(run, status)
    return Run(SuiteRecords(run.contexts[0], run.records, run.manifest) for run in runs)


def plain(value: Any, key: str) -> Any:
    """In the types that a config file has. A method's or a metric's function becomes its name."""
    if hasattr(value, "tolist"):  # NumPy's, pandas's and torch's
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): plain(each, str(name)) for name, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, bytes | Set):  # the first method is the baseline
        return [plain(each, key) for each in value]
    if isfunction(value):
        known = (PLUGIN_METRICS if key == "metric" else all_methods()).items()
        if name := next((name for name, each in known if each.function is value), None):
            return name
        kind, marks = (
            ("metric", "@metric") if key == "metric" else ("method", "@method, @eviction or @selection")
        )
        raise InputError(
            f"`{key}` has the function {value.__name__}, which is no {kind}, or was defined again since. "
            f"A {kind} has {marks} above it"
        )
    raise InputError(f"`{key}` takes text, numbers, paths and lists of them, not a {type(value).__name__}")
