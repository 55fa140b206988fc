import csv
import io

import pytest

from evalsuite.cli import _parser
from evalsuite.options import Options
from evalsuite.report.command import read_studies
from evalsuite.report.formats import as_csv
from evalsuite.report.pairing import pair_up
from evalsuite.report.runs import read_entries
from evalsuite.report.study import Study
from evalsuite.report.tables import tables


@pytest.fixture
def report(evalsuite):
    return lambda *arguments: evalsuite("report", *arguments)


@pytest.fixture
def tables_of():
    """A report's tables as rows of CSV, by name, without the time that its figures take."""

    def make(*runs, suite=None, baseline=None, common=False, threshold=None, **options):
        [entries] = read_entries(list(map(str, runs)), suite, Options(**options)).values()
        study = Study(entries, pair_up(entries, baseline, common))
        return {t.name: list(csv.DictReader(io.StringIO(as_csv(t)))) for t in tables(study, threshold)}

    return make


@pytest.fixture
def studies_of():
    """Those of a `report` command, one for each suite."""
    return lambda *arguments: read_studies(_parser("longscore").parse_args(["report", *map(str, arguments)]))
