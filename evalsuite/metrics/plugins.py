"""Metrics that users write: the `@metric` decorator, and the loading of a file of them."""

import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from evalsuite.data.files import read_bytes
from evalsuite.errors import SuiteError
from evalsuite.function_source import FunctionSource
from evalsuite.metrics.named import METRICS
from evalsuite.notebook_hash import notebook_hash
from evalsuite.samples import Record, text_hash

_Function = TypeVar("_Function", bound=Callable[[str, list[str]], float])


@dataclass(frozen=True)
class PluginMetric:
    name: str
    function: Callable[[str, list[str]], float]
    written: str  # the whole file or notebook cell, since it may call the helpers beside it

    def source(self) -> FunctionSource:
        """Of one that is not from a plug-in file."""
        return FunctionSource.of(self.function, [each.function for each in PLUGIN_METRICS.values()])

    def name_with_hash(self) -> str:
        """As a run folder stores it, so that scores from two versions of its source are never mixed."""
        text = self.written
        if not self.function.__module__.startswith(("longscore_plugin_", "longscore_metrics_")):
            # The text that a run folder keeps of it, so that it has the same hash when that is run again.
            source = self.source()
            text = source.text + (text + notebook_hash(self.function) if source.missing else "")
        return f"{self.name}@{text_hash(text)[:12]}"

    def __call__(self, record: Record) -> float:
        where = f"{record.task} sample {record.id}, with the output {(record.pred or '')[:60]!r}"
        try:
            value = float(self.function(record.pred or "", list(record.answers)))
        except Exception as error:
            cause = _explain(error, self.function.__code__.co_filename)
            raise SuiteError(f"the metric {self.name} failed on {where}: {cause}") from error
        if not 0 <= value <= 1:
            raise SuiteError(f"the metric {self.name} must be from 0 to 1, and is {value:g} for {where}")
        return value


PLUGIN_METRICS: dict[str, PluginMetric] = {}


def metric(function: _Function) -> _Function:
    """Registers `function(output, answers)`, which returns 0 to 1, under its name, with hyphens."""
    name = function.__name__.lower().replace("_", "-")
    try:
        inspect.signature(function).bind("", [])
    except TypeError:
        raise SuiteError(f"the metric {name} must take the arguments (output, answers)") from None
    # A module may define its metric again, as a notebook does.
    old = PLUGIN_METRICS.get(name)
    if name in METRICS or (old and _home(old.function) != _home(function)):
        where = f"defined in {inspect.getfile(old.function)}" if old else "built in"
        raise SuiteError(f"the metric {name} is already {where}; give it another name")
    try:
        source = "".join(inspect.findsource(function)[0])
    except OSError:
        raise SuiteError(f"the metric {name} has no source; define it in a file or a notebook") from None
    PLUGIN_METRICS[name] = PluginMetric(name, function, source)
    vars(function)["is_metric"] = True  # by which the engine, which knows no metrics, accepts its file
    return function


def _home(function: Callable[..., object]) -> str:
    """Its file, or for a notebook its module."""
    return str(function.__globals__.get("__file__", function.__module__))


def load_metrics(files: Sequence[str]) -> None:
    """Runs Python files for their metrics, in the commands that have no engine to load plug-ins."""
    for path in (Path(file).expanduser().resolve() for file in files):
        source, module = read_bytes(path), ModuleType(f"longscore_metrics_{path.stem}")
        module.__file__, sys.modules[module.__name__] = str(path), module
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            raise SuiteError(f"the plug-in {path} failed: {_explain(error, str(path))}") from error


def _explain(error: Exception, file: str) -> str:
    """The error, with the last line of `file` that led to it."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" ({Path(file).name}, line {lines[-1]})" if lines else "")
