"""A run for use from Python: its results and samples as DataFrames. See docs/api.md."""

import html
import io
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from evalsuite.options import Options
from evalsuite.output import print_results
from evalsuite.samples import NOT_RUN, SKIPPED, Record
from evalsuite.store import RunFolder
from evalsuite.stored_run import begun_runs, repeats_a_suite
from evalsuite.suites import suite_of_run
from evalsuite.suites.base import Suite
from evalsuite.terminal import console, printable

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

# The columns that every run has. The others are there only if some row has a value.
_LABELS = ("suite", "model", "scaling", "context", "task", "length")
_OF_RESULTS = (*_LABELS, "n", "score", "failed", "missing")
_OF_SAMPLES = (*_LABELS, "id", "score", "pred", "answers", "error")


class SuiteRecords(NamedTuple):
    suite: Suite
    records: Sequence[Record]
    manifest: Mapping[str, Any]
    folder: str | None = None  # where that is needed to tell two runs of one suite apart


class Run:
    """The scores and samples of one or more suites. It prints as the tables of `longscore eval`."""

    def __init__(self, suites: Iterable[SuiteRecords]) -> None:
        tables = io.StringIO()
        self._records: list[tuple[dict[str, Any], Record]] = []  # each with its suite and folder
        self._rows: list[dict[str, Any]] = []
        out = console(tables, plain=True)
        for suite, records, manifest, folder in suites:
            if folder:
                out.print(f"\nIn {folder}:")
            labels = {"suite": suite.name, "folder": folder}
            self._rows += [
                labels | row for row in print_results(suite, records, manifest, False, out)["results"]
            ]
            self._records += [(labels, record) for record in records if record.error != SKIPPED]
        lines = tables.getvalue().strip("\n").splitlines() or ["A run with no samples."]
        for gap in self._gaps():
            log.warning("%s", gap)
            lines.append(printable(gap))
        self._text = "\n".join(line.rstrip() for line in lines)

    def _gaps(self) -> list[str]:
        """A sentence for each kind of sample that the scores leave out."""
        errors = [record.error for _, record in self._records if record.error]
        failures, of_all = (
            [error for error in errors if error != NOT_RUN],
            f"of {len(self._records):,} samples",
        )
        gaps = (
            [f"{len(failures):,} {of_all} failed, and are in no score. The first: {failures[0]}"]
            if failures
            else []
        )
        return gaps + [f"{errors.count(NOT_RUN):,} {of_all} have not run."] * (NOT_RUN in errors)

    @cached_property
    def results(self) -> "DataFrame":
        """One row for each model, method, task and length, as in `--json`."""
        return _frame([{"failed": 0, "missing": 0} | row for row in self._rows], _OF_RESULTS)

    @cached_property
    def samples(self) -> "DataFrame":
        """One row for each sample, or each of its draws, under each model and method, as in a run folder."""
        names = [each.name for each in fields(Record)]
        rows = [
            labels | {name: getattr(each, name) for name in names}
            for labels, record in self._records
            for each in ([record] if record.error else record.each_draw)
        ]
        return _frame(rows, _OF_SAMPLES)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        """A notebook would fold the lines of a wide table."""
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self._text)}</pre>'


def _frame(rows: Sequence[Mapping[str, Any]], first: Sequence[str]) -> "DataFrame":
    import pandas as pd

    filled = (name for row in rows for name, value in row.items() if value is not None)
    columns = {}
    for name in dict.fromkeys([*first, *filled]):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values}
        # Beside a gap, pandas would make floats of whole numbers, such as lengths.
        dtype = "float64" if name == "score" else "Int64" if kinds == {int, type(None)} else None
        columns[name] = pd.Series(values, dtype=dtype)
    return pd.DataFrame(columns)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Reads the folder that `--out` named, with all its suites. Scores are those that the run stored."""
    top = RunFolder(path)
    begun = begun_runs([folder.read() for folder in top.runs() or [top]])
    named = repeats_a_suite(begun)
    return Run(
        SuiteRecords(
            suite_of_run(run, Options()),
            run.planned_records(),
            run.manifest,
            str(run.path) if named else None,
        )
        for run in begun
    )
