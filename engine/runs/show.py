"""`longscore show`: lists a run's failures, and prints samples with their prompts.

It writes with `print` alone. That reads no markup, and `run_command` spells out control characters.
"""

import argparse
import json
import sys
from collections.abc import Sequence

from rich import box
from rich.table import Table

from engine.errors import InputError
from engine.runs.replay import add_prompt_flags, chosen_folders, folder_parser
from evalsuite.errors import closest
from evalsuite.options import Options, count, length_meanings
from evalsuite.results import describe_missing, group_by
from evalsuite.samples import Record
from evalsuite.stored_run import StoredRun, repeats_a_suite
from evalsuite.terminal import console, run_command

NO_PROMPT = 1  # the exit status when a prompt could not be built again as it ran
_LISTED = 30  # samples of each suite, by default
_EXCERPT = 48  # characters


def main(arguments: Sequence[str], prog: str = "longscore show") -> int:
    parser = folder_parser(prog, "List the samples that a run got wrong, or print one with its prompt.")
    add = parser.add_argument
    add("--id", nargs="+", metavar="ID", help="print these samples: the prompt, the answers and each output")
    add("--tasks", nargs="+", metavar="A,B", help="only these tasks")
    add("--lengths", nargs="+", metavar="4096,16k", help="only these lengths or buckets")
    add("--scaling", "--method", nargs="+", metavar="SPEC", help="only these methods")
    add("--model", nargs="+", metavar="NAME", help="only these models")
    add("--all", action="store_true", help="list the right answers too, and samples that have no answers")
    add("--limit", type=count, default=_LISTED, metavar="N", help=f"list so many (default: {_LISTED})")
    add_prompt_flags(parser)
    return run_command(lambda: _show(parser.parse_args(arguments)), InputError)


def _show(flags: argparse.Namespace) -> int:
    runs = {run: run.planned_records() for run in (folder.read() for folder in chosen_folders(flags))}
    named = repeats_a_suite(runs)
    runs = {run: records for run, records in _chosen(runs, flags).items() if records}
    if not runs:
        raise InputError(f"no sample of {flags.folder} fits all of those flags")
    status = 0
    for run, records in runs.items():
        if named:
            print(f"\nIn {run.path}:")
        if flags.id:
            status |= _print_samples(run, records, flags)
        else:
            _list(run, records, flags)
    if not flags.id:
        print("\nTo read one with its prompt, add --id ID. --tasks and --lengths narrow that.")
    return status


def _chosen(runs: dict[StoredRun, list[Record]], flags: argparse.Namespace) -> dict[StoredRun, list[Record]]:
    options = Options.of({"tasks": flags.tasks, "lengths": flags.lengths})
    tasks = [task.lower() for task in options.tasks or ()]
    wanted = {"task": tasks, "length": options.lengths, "id": flags.id}
    for field, names in (wanted | {"scaling": flags.scaling, "model": flags.model}).items():
        known = dict.fromkeys(getattr(record, field) for records in runs.values() for record in records)
        values: set[object] = set()
        for name in names or ():
            if not (meant := (length_meanings(name) if field == "length" else {name}) & known.keys()):
                some = [str(each) for each in known if each is not None]
                has = f" It has {', '.join(some[:8])}{', ...' * (len(some) > 8)}" * bool(some)
                hint = closest(name, some) * (field not in ("id", "length"))
                raise InputError(f"{flags.folder} has no sample with the {field} '{name}'.{hint}{has}")
            values |= meant
        if values:
            runs = {run: [r for r in own if getattr(r, field) in values] for run, own in runs.items()}
    return runs


def _is_failure(record: Record) -> bool:
    return bool(record.error or (record.answers and (record.score or 0) < 100 - 1e-6))


def _list(run: StoredRun, records: Sequence[Record], flags: argparse.Namespace) -> None:
    outputs = [record for record in records if record.has_run]
    errors = sum(bool(record.error) for record in outputs)
    wrong = sum(map(_is_failure, outputs)) - errors
    listed = sorted(
        (record for record in outputs if flags.all or _is_failure(record)),
        key=lambda r: (not r.error, not r.answers, (r.score or 0) * (1 if r.answers else -1)),
    )
    suite = run.manifest["suite"]
    print(f"\n{suite}: of {len(outputs):,} samples, {errors:,} had an error, and {wrong:,} scored under 100.")
    if missing := describe_missing(records):
        print(missing)
    if not listed:
        return
    has_models = len({record.model for record in outputs}) > 1
    has_lengths = any(record.length for record in outputs)
    names = ["task", *["length"] * has_lengths, "id", *["model"] * has_models, "method", "score"]
    table = Table(*names, "output", "answers", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for r in listed[: flags.limit]:
        labels = [r.task, *[str(r.length or "")] * has_lengths, r.id, *[r.model] * has_models, r.arm.method]
        answers = ", ".join(map(_excerpt, r.answers[:2])) + ", ..." * (len(r.answers) > 2)
        table.add_row(*labels, _score(r), _excerpt(r.error or r.pred), answers)
    console(sys.stdout).print(table)
    if len(listed) > flags.limit:
        print(f"Those are the worst {flags.limit:,} of {len(listed):,}; --limit lists more.")


def _score(record: Record) -> str:
    return "error" if record.error else f"{record.score:,.{2 if record.divergences is None else 4}f}"


def _quoted(text: str) -> str:
    """On one line, with the spaces at its ends in sight."""
    return json.dumps(text, ensure_ascii=False)


def _excerpt(text: str | None) -> str:
    return "" if text is None else _quoted(text[:_EXCERPT]) + "..." * (len(text) > _EXCERPT)


def _print_samples(run: StoredRun, records: Sequence[Record], flags: argparse.Namespace) -> int:
    from engine.runs.prompts import NoPrompt, Prompts  # which imports torch, for the tokenizer

    prompts, status = Prompts(run, flags.moved, flags.trust_remote_code), 0
    for group in group_by(records, lambda record: (record.model, record.context, record.source)).values():
        first = next((record for record in group if record.has_run), group[0])
        labels = {"length": first.length, "context": first.context, "model": first.model}
        named = "".join(f", {name} {value}" for name, value in labels.items() if value)
        print(f"=== {first.task}, sample {first.id}{named}")
        try:
            if first.has_run:
                text = prompts.of(first)
                print(f"--- prompt, built again: its hash {first.key} matches\n{text}\n--- end of prompt")
        except NoPrompt as problem:
            print(f"--- no prompt: {problem}.")
            status = NO_PROMPT
        for answer in first.answers:
            print(f"answer: {_quoted(answer)}")
        for record in group:
            for number, draw in enumerate(draws := record.each_draw):
                _print_output(draw, record.scaling + f", draw {number}" * (len(draws) > 1))
        print()
    return status


def _print_output(record: Record, label: str) -> None:
    if record.error:
        print(f"--- {label}: {'error: ' * record.has_run}{record.error}")
        return
    facts = [f"score {_score(record)}", f"{record.prompt_tokens or 0:,} prompt tokens"]
    facts += [f"{record.cut_tokens:,} cut"] if record.cut_tokens else []
    facts += [f"stopped by {record.stop_reason}"] if record.stop_reason else []
    print(f"--- {label}: {', '.join(facts)}")
    for name, text in {"first pass": record.first_output, "whole output": record.raw_output}.items():
        if text is not None:
            print(f"{name}:\n{text}")
    if record.pred is not None:
        print(f"output: {_quoted(record.pred)}")
