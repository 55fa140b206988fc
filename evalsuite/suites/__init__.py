"""The suites, by name."""

from dataclasses import replace

from evalsuite.errors import SuiteError, choose
from evalsuite.options import Options, add_scoring_flags, flag
from evalsuite.stored_run import StoredRun
from evalsuite.suites.babilong.suite import BABILong
from evalsuite.suites.base import Benchmark, Suite
from evalsuite.suites.built import Built
from evalsuite.suites.custom import Custom
from evalsuite.suites.divergence import Divergence
from evalsuite.suites.infinitebench import InfiniteBench
from evalsuite.suites.longbench import LongBench, LongBenchE
from evalsuite.suites.longbench_pro import LongBenchPro
from evalsuite.suites.longbench_v2 import LongBenchV2
from evalsuite.suites.m4le import M4LE
from evalsuite.suites.mrcr import MRCR
from evalsuite.suites.passkey import Passkey
from evalsuite.suites.perplexity import Perplexity
from evalsuite.suites.quick import Quick
from evalsuite.suites.ruler.suite import Ruler
from evalsuite.terminal import Parser

SUITES: dict[str, type[Suite]] = {
    suite.name: suite
    for suite in (
        Quick,
        Perplexity,
        Divergence,
        Passkey,
        LongBench,
        LongBenchE,
        LongBenchV2,
        LongBenchPro,
        M4LE,
        Ruler,
        InfiniteBench,
        MRCR,
        BABILong,
        Built,
        Custom,
    )
}
BENCHMARKS = [name for name, suite in SUITES.items() if issubclass(suite, Benchmark)]


def open_suite(name: str, options: Options) -> Suite:
    return SUITES[choose("suite", name, SUITES)](options)


def suite_of_run(run: StoredRun, options: Options) -> Suite:
    """It scores as the run did, but for what `options` sets."""
    name, scoring = run.manifest["suite"], run.manifest["scoring"]
    parser = Parser()
    add_scoring_flags(parser)
    try:
        parser.parse_args([f"{flag(key)}={value}" for key, value in scoring.items()])
        as_run = open_suite(name, Options(**scoring))
    except SuiteError as error:
        raise SuiteError(f"the manifest of {run.path} cannot be used: {error}") from error
    for task, length in run.cells():
        known_task = task in as_run.known_tasks or not as_run.known_tasks
        known_length = length is None or (length in as_run.bins if as_run.bins else isinstance(length, int))
        if not (known_task and known_length):
            what = f"the length {length!r}" if known_task else f"the task {task!r}"
            raise SuiteError(f"{run.path} has samples of {what}, which {name} lacks. Delete those lines")
    if "@" in (options.metric or "") and options.metric != scoring.get("metric"):
        raise SuiteError(f"{run.path} was not scored by {options.metric}; name a metric without a hash")
    unset = {key: value for key, value in scoring.items() if key not in options.given()}
    return open_suite(name, replace(options, **unset))
