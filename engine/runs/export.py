"""`longscore export --with-prompts`: every sample of a run as a line of JSON, with its prompt."""

import argparse
import filecmp
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.errors import InputError
from engine.runs.replay import add_prompt_flags, chosen_folders, folder_parser
from engine.runs.show import NO_PROMPT
from evalsuite.errors import choose
from evalsuite.options import Options
from evalsuite.results import describe_missing, group_by
from evalsuite.sample_lines import values_of
from evalsuite.samples import Record
from evalsuite.stored_run import StoredRun, repeats_a_suite
from evalsuite.terminal import run_command

log = logging.getLogger(__name__)


def main(arguments: Sequence[str], prog: str = "longscore export") -> int:
    parser = folder_parser(prog, "Write every sample of a run with its prompt, output and answers.")
    parser.add_argument("--with-prompts", action="store_true", help="in place of a benchmark's own format")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="gets a file of JSON lines for each suite"
    )
    parser.add_argument("--tasks", nargs="+", metavar="A,B", help="only these tasks")
    add_prompt_flags(parser)
    return run_command(lambda: _export(parser.parse_args(arguments)), InputError)


def _export(flags: argparse.Namespace) -> int:
    runs = {run: run.planned_records() for run in (folder.read() for folder in chosen_folders(flags))}
    if repeats_a_suite(runs):
        raise InputError(f"{flags.folder} holds several runs of one suite; name one of their folders")
    known = dict.fromkeys(record.task for records in runs.values() for record in records)
    tasks = {choose("task", name, known) for name in Options.of(vars(flags)).tasks or ()} or known
    problems: Counter[str] = Counter()
    for run, planned in runs.items():
        chosen = [record for record in planned if record.task in tasks]
        if missing := describe_missing(chosen):
            log.warning("%s: %s", run.path, missing)
        if records := [record for record in chosen if record.has_run]:
            file = Path(flags.out).expanduser() / f"{run.manifest['suite']}.jsonl"
            _write(file, _lines(run, records, flags, problems))
            print(f"{file}: {len(records):,} samples")
    if problems:
        log.warning("%d samples have no prompt. Of the first, %s.", problems.total(), next(iter(problems)))
    return NO_PROMPT if problems else 0


def _lines(
    run: StoredRun, records: Sequence[Record], flags: argparse.Namespace, problems: Counter[str]
) -> Iterator[str]:
    """Counts into `problems` the reasons why a prompt is absent."""
    from engine.runs.prompts import NoPrompt, Prompts  # which imports torch, for the tokenizer

    prompts = Prompts(run, flags.moved, flags.trust_remote_code)
    for group in group_by(records, lambda record: (record.model, record.context, record.source)).values():
        draws = [draw for record in group for draw in record.each_draw]
        prompt: dict[str, str | None]
        try:
            prompt = {"prompt": prompts.of(group[0])}
        except NoPrompt as problem:
            prompt = {"prompt": None, "no_prompt": str(problem)}
            problems[str(problem)] += len(group)
        yield from (json.dumps(values_of(record) | prompt) + "\n" for record in draws)


def _write(file: Path, lines: Iterator[str]) -> None:
    """Line by line, as the prompts may not fit in memory together. Never over another file."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as scratch:
            with (draft := Path(scratch, file.name)).open("w", encoding="utf-8", newline="\n") as stream:
                stream.writelines(lines)
            if file.exists() and not filecmp.cmp(file, draft, shallow=False):
                raise InputError(f"{file} holds other samples; remove it, or name another --out")
            draft.replace(file)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
