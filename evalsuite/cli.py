"""`python -m evalsuite`: score, report, export, build and download. None of them imports torch."""

import argparse
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalsuite.build.command import add_build_flags, run_build
from evalsuite.data.files import write_atomically
from evalsuite.data.rows import rows_as_bytes
from evalsuite.errors import SuiteError
from evalsuite.metrics.plugins import load_metrics
from evalsuite.options import Options, add_scoring_flags, length_meanings
from evalsuite.predictions import read_predictions
from evalsuite.report.command import add_report_flags, run_report
from evalsuite.results import describe_missing, group_by
from evalsuite.samples import SKIPPED, Record
from evalsuite.store import RunFolder
from evalsuite.suites import BENCHMARKS, SUITES, open_suite, suite_of_run
from evalsuite.suites.base import Benchmark, Suite
from evalsuite.terminal import Parser, run_command

log = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None, prog: str = "python -m evalsuite") -> int:
    def command() -> None:
        flags, unknown = _parser(prog).parse_known_args(arguments)
        if unknown:  # by the verb's own parser, which can suggest one of its flags
            flags.refuse(f"unrecognized arguments: {' '.join(unknown)}")
        load_metrics(getattr(flags, "plugin", None) or ())
        flags.run(flags)

    return run_command(command)


def _parser(prog: str) -> Parser:
    parser = Parser(prog=prog)
    verbs = parser.add_subparsers(required=True, metavar="VERB")

    def verb(name: str, run: object, help: str) -> argparse.ArgumentParser:
        sub = verbs.add_parser(name, help=help, description=help)
        sub.set_defaults(run=run, refuse=sub.error)
        sub.add_argument("--tasks", nargs="+", metavar="A,B", help="only these tasks")
        return sub

    score = verb("score", _score, "score a run folder, or another program's predictions")
    score.add_argument("folder", metavar="DIR")
    score.add_argument("--suite", help=f"{', '.join(BENCHMARKS)}; a run folder knows its own")
    score.add_argument("--lengths", nargs="+", metavar="1k,2k", help="only these lengths or buckets")
    score.add_argument("--json", action="store_true", help="results on stdout as JSON")
    add_scoring_flags(score)

    add_report_flags(verb("report", run_report, "compare runs: intervals, paired tests, tables and figures"))
    for name in ("score", "report"):
        help = "Python files of metrics, to score again with --metric"
        verbs.choices[name].add_argument("--plugin", nargs="+", metavar="FILE", help=help)

    export = verb("export", _export, "write a run's predictions in the benchmark's own format")
    export.add_argument("folder", metavar="RUN")
    export.add_argument("--out", required=True, metavar="DIR", help="where the official scorer is to be run")
    export.add_argument("--suite", help="a run folder knows its own")
    export.add_argument("--with-prompts", action="store_true", help="any suite's samples, with their prompts")

    add_build_flags(verb("build", run_build, "make long tasks out of short items"))

    download = verb(
        "download", _download, "fetch data and templates into HF_HOME, for a node with no network"
    )
    download.add_argument("names", nargs="*", metavar="SUITE", help=f"default: {', '.join(BENCHMARKS)}")
    download.add_argument("--suite", nargs="+", default=[], help="the same, as a flag")
    download.add_argument("--lengths", nargs="+", metavar="1k,2k", help="of BABILong (default: up to 128k)")
    download.add_argument("--data-revision", metavar="R", help="another revision of M4LE")
    return parser


def _benchmark(name: str, options: Options, job: str) -> Benchmark:
    suite = open_suite(name, options)
    if not isinstance(suite, Benchmark):
        raise SuiteError(f"{suite.name} has no {job}; {', '.join(BENCHMARKS)} have")
    return suite


def _chosen_run(flags: argparse.Namespace) -> RunFolder:
    top = RunFolder(flags.folder)
    runs = top.runs() or [top]
    if flags.suite:
        wanted = [each for each in runs if each.manifest()["suite"] == flags.suite.lower()]
        if len(wanted) == 1:
            return wanted[0]
        if top.exists:
            raise SuiteError(f"{flags.folder} is a run of {top.manifest()['suite']}, not {flags.suite}")
    if inner := ", ".join(str(each.path) for each in runs if each is not top):
        if not top.exists:
            raise SuiteError(f"{flags.folder} holds run folders; name one: {inner}")
        log.warning("This is its run of %s. Its other suites are in %s.", top.manifest()["suite"], inner)
    return top


def _read_run(flags: argparse.Namespace) -> tuple[Suite, list[Record], dict[str, Any]]:
    run, options = _chosen_run(flags).read(), Options.from_flags(flags)
    # `score` chooses among the stored lengths, even where `eval` takes no --lengths.
    takes_lengths = "lengths" in getattr(SUITES.get(run.manifest["suite"]), "accepts", ())
    suite = suite_of_run(run, options if takes_lengths else replace(options, lengths=None))
    records = [r for r in run.planned_records() if not options.tasks or r.task in suite.tasks]
    if not records:
        raise SuiteError(f"{flags.folder} holds no samples of those tasks")
    for arm, group in group_by(records, lambda record: record.arm).items():
        if missing := describe_missing(group):
            log.warning("%s, %s: %s", arm.model, arm.method, missing)
    _warn_of_unlike_samples(records)
    return suite, records, run.manifest


def _warn_of_unlike_samples(records: Sequence[Record]) -> None:
    for model, group in group_by(records, lambda record: record.model).items():
        by_method = group_by(group, lambda record: record.arm.method)
        if len({frozenset(record.source for record in each) for each in by_method.values()}) > 1:
            counts = ", ".join(f"{len(each)} for {method}" for method, each in by_method.items())
            log.warning(
                "The methods of %s have different samples (%s), so their scores do not compare.",
                model,
                counts,
            )


def _read_predictions(flags: argparse.Namespace) -> tuple[Suite, list[Record], dict[str, Any]]:
    found = read_predictions(flags.folder, flags.suite, Options.from_flags(flags))
    if len(suites := dict.fromkeys(each.suite.name for each in found)) > 1:
        raise SuiteError(f"{flags.folder} holds predictions of {', '.join(suites)}; choose one with --suite")
    records = [record for each in found for record in each.records]
    _warn_of_unlike_samples(records)
    return found[0].suite, records, {"suite": found[0].suite.name}


def _score(flags: argparse.Namespace) -> None:
    from evalsuite.output import print_results

    suite, records, manifest = (_read_run if RunFolder(flags.folder).runs() else _read_predictions)(flags)
    named = Options.from_flags(flags).lengths or []
    # A bin goes by its name. A suite that takes --lengths knows what its k stands for.
    wanted = {*suite.lengths, *map(str.lower, named)}
    wanted |= set() if suite.options.lengths else {each for text in named for each in length_meanings(text)}
    records = [record for record in records if record.length in wanted or not wanted]
    for text in named:
        if not length_meanings(text) & {record.length for record in records}:
            raise SuiteError(f"{flags.folder} has no samples at the length {text}")
    if not records:
        raise SuiteError(f"{flags.folder} holds no samples of those tasks")
    results = print_results(suite, [suite.scored(record) for record in records], manifest, flags.json)
    if flags.json:
        print(json.dumps(results, indent=1))


def _prediction_sets(records: Sequence[Record]) -> Iterator[tuple[str, Sequence[Record]]]:
    """One for each arm and draw, with its name: an official scorer takes one output for each sample."""
    for arm, group in group_by(records, lambda record: record.arm).items():
        name = re.sub(r"[^\w.+=-]+", "_", f"{arm.model}--{arm.method}").strip("._")
        if len(counts := {len(record.each_draw) for record in group}) > 1:
            raise SuiteError(
                f"the samples of {arm.method} have from {min(counts)} to {max(counts)} draws; "
                f"run them all with --draws {max(counts)}"
            )
        for index, draws in enumerate(zip(*(record.each_draw for record in group), strict=True)):
            yield name if counts == {1} else f"{name}--draw-{index}", draws


def _export(flags: argparse.Namespace) -> None:
    if flags.with_prompts:
        raise SuiteError("--with-prompts needs the model's tokenizer, so run it as `longscore export`")
    suite, records, _ = _read_run(flags)
    benchmark = _benchmark(suite.name, suite.options, "official format")
    files: dict[Path, bytes] = {}
    if failed := sum(bool(record.error) for record in records):
        unsettled = ", without --settle" * any(record.error == SKIPPED for record in records)
        raise SuiteError(
            f"{failed:,} samples of {flags.folder} failed or have not run; finish the run first{unsettled}"
        )
    for name, group in _prediction_sets(records):
        for path, rows in benchmark.export(group, name).items():
            target = Path(flags.out).expanduser() / path
            content = rows_as_bytes(rows, path)
            if files.setdefault(target, content) != content or (
                target.is_file() and target.read_bytes() != content
            ):
                raise SuiteError(f"{target} would be overwritten with other predictions; name another --out")
    for target, content in files.items():
        write_atomically(target, content)
    for folder, own_files in group_by(files, lambda target: target.parent).items():
        print(f"{folder}: {len(own_files)} file{'s' * (len(own_files) > 1)}")


def _download(flags: argparse.Namespace) -> None:
    names = [name for part in flags.names + flags.suite for name in part.split(",")] or BENCHMARKS
    benchmarks = [_benchmark(name, Options.from_flags(flags), "data to download") for name in names]
    for benchmark in benchmarks:
        for place in benchmark.stage():
            print(f"{benchmark.name}: {place}")
