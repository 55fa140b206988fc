"""The flags of `report`, and its steps in order."""

import argparse
import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from evalsuite.errors import SuiteError
from evalsuite.options import Options, add_scoring_flags
from evalsuite.terminal import console

if TYPE_CHECKING:
    from evalsuite.report.study import Study


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        metavar="RUN",
        help="run folders, folders of them, or another program's predictions",
    )
    add("--lengths", nargs="+", metavar="4096,16k", help="only these lengths or buckets")
    add("--suite", help="only this suite; another program's predictions need it")
    add("--common", action="store_true", help="where the runs' samples differ, use those that all have")
    add("--baseline", metavar="NAME", help="a method or a model (default: native, or else the first)")
    add("--methods", nargs="+", metavar="NAME", help="show only these methods or models, in this order")
    add("--drop", nargs="+", metavar="NAME", help="do not show these. They still count in corrected p-values")
    add("--rename", nargs=2, action="append", metavar=("NAME", "TEXT"), help="show a method or model as TEXT")
    add("--config", metavar="FILE", help="a TOML file with the keys baseline, methods, drop and rename")
    add("--threshold", metavar="X", help="of the effective length: a score, or a share such as 90%%")
    add("--out", metavar="DIR", help="also write HTML, Markdown, CSV, LaTeX and figures here")
    add("--figures", nargs="+", choices=["pdf", "svg", "png"], help="their formats (default: pdf)")
    add("--intervals", action="store_true", help="give the scores in LaTeX tables their intervals")
    add_scoring_flags(parser, normalises=False)


def run_report(flags: argparse.Namespace) -> None:
    gc.disable()  # it would walk all the records again and again, and free none
    try:
        _report(flags)
    finally:
        gc.enable()


def _report(flags: argparse.Namespace) -> None:
    from evalsuite.report.contents import Contents
    from evalsuite.report.effective_length import Threshold

    if (flags.figures or flags.intervals) and not flags.out:
        raise SuiteError("name a folder for the files with --out")
    threshold = None if flags.threshold is None else Threshold.parse(flags.threshold)
    contents = Contents.of(read_studies(flags), threshold)
    if flags.out:
        from evalsuite.report.files import write_report

        folder = Path(flags.out).expanduser()
        write_report(folder, contents, flags.figures or ["pdf"], flags.intervals)
    contents.print(console(sys.stdout))
    if flags.out:
        wrote = f"\nWrote {folder / 'report.html'}, with the tables and figures beside it."
        console(sys.stderr).print(wrote, soft_wrap=True)


def read_studies(flags: argparse.Namespace) -> list["Study"]:
    """One for each suite that has a method to show."""
    from evalsuite.output import warn_of_empty_outputs
    from evalsuite.report.pairing import pair_up
    from evalsuite.report.runs import read_entries
    from evalsuite.report.selection import Selection
    from evalsuite.report.study import Study
    from evalsuite.report.styles import set_styles

    selection = Selection.from_flags(flags)
    suites = read_entries(flags.runs, flags.suite, Options.from_flags(flags)).values()
    everyone = [entry for entries in suites for entry in entries]
    set_styles(suites)
    selection.set_ranks(everyone)
    for entry in (entry for entry in everyone if entry.shown):
        warn_of_empty_outputs(entry.records.values(), entry.label)
    shown = [entries for entries in suites if any(entry.shown for entry in entries)]
    pairs = [pair_up(entries, selection.baseline, flags.common) for entries in shown]
    selection.set_names(everyone)  # last, so that --baseline and the refusals go by the runs' own names
    return list(map(Study, shown, pairs))
