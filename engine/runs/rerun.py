"""`longscore rerun`: runs the commands that a folder kept into another, and compares the two."""

import argparse
import json
import logging
import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.clients.server import KEY_VARIABLE
from engine.errors import InputError, NumericalError
from engine.eval.cli import run_and_print
from engine.eval.kept_commands import OF_THE_MACHINE, KeptCommand, kept_commands, versions
from engine.eval.settings import Settings
from engine.eval.wording import Wording
from engine.methods.plugins import SOURCES, all_methods
from engine.runs.replay import NO_COMMAND, add_moved_flag, chosen_folders, folder_parser, located, planned
from evalsuite.errors import closest
from evalsuite.metrics.plugins import PLUGIN_METRICS
from evalsuite.sameness import Spellings
from evalsuite.samples import Record
from evalsuite.settings import add_flags, settings_of
from evalsuite.store import RunFolder
from evalsuite.stored_run import StoredRun
from evalsuite.terminal import console, run_command

log = logging.getLogger(__name__)

_ROUNDING = 1e-3  # of a score that no output decides, such as a perplexity


def main(arguments: Sequence[str], prog: str = "longscore rerun") -> int:
    parser = folder_parser(prog, "Run a folder's commands again. This runs the plug-ins that it holds.")
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the new folder; the same command resumes"
    )
    parser.add_argument("--scaling", "--method", nargs="+", metavar="SPEC", help="only these methods")
    add_moved_flag(parser)
    help = "the folder's servers that may be sent requests, and your key"
    parser.add_argument("--endpoint", nargs="+", default=[], metavar="URL", help=help)
    add_flags(parser, (each for each in settings_of(Settings) if each.name in OF_THE_MACHINE), as_text=True)
    command, wording = [*prog.split(), *arguments], Wording(in_python=False)
    return run_command(
        lambda: _rerun(parser.parse_args(arguments), command, wording),
        InputError,
        NumericalError,
        wording=wording,
    )


def _rerun(flags: argparse.Namespace, command: Sequence[str], wording: Wording) -> int:
    top, out = RunFolder(flags.folder).path, Path(flags.out).expanduser()
    if out.resolve().is_relative_to(top.resolve()):
        raise InputError(f"--out must be a new folder, outside {top}")
    runs = [folder.read() for folder in chosen_folders(flags)]
    commands = {run: _commands(run, flags) for run in runs}  # so that a missing path is named before any work
    kept = [each for own in commands.values() for each in own]
    known = {each.name_of(spec) for each in kept for pair in each.config["pair"] for spec in pair["scaling"]}
    if absent := [spec for spec in flags.scaling or () if spec not in known]:
        stored = [record.scaling for run in runs for record in run.records.values()]
        raise InputError(f"no command of {top} ran {absent[0]}.{closest(absent[0], set(stored))}")

    typed, status = {name: getattr(flags, name) for name in OF_THE_MACHINE}, 0
    for run in runs:
        new = RunFolder(out / run.path.relative_to(top))
        for each in commands[run]:
            _announce(each)
            with _plugins_apart():
                sweep = planned(each.config, each.file, run, typed, wording)
                settings = replace(sweep.settings, out=str(new.path))
                status |= run_and_print(replace(sweep, settings=settings, folders=[new], command=command))
        if commands[run]:
            _compare(run, new.read(), flags.scaling)
    return status


def _commands(run: StoredRun, flags: argparse.Namespace) -> list[KeptCommand]:
    """With the chosen methods, and with paths for this machine. The shards of a command become one."""
    folder, found = RunFolder(run.path), dict[str, KeptCommand]()
    if not (kept := kept_commands(folder)):
        raise InputError(f"the run in {run.path} cannot be done again: {NO_COMMAND}")
    first_names = Spellings(folder.manifest()["models"]).first_names
    for each in kept:
        pairs: dict[str, dict[str, Any]] = {}
        for pair in each.config["pair"]:
            # A model that had two names has its first here, as it has in a report.
            name = first_names.get(pair["name"], pair["name"])
            if methods := [
                s for s in pair["scaling"] if not flags.scaling or each.name_of(s) in flags.scaling
            ]:
                pairs.setdefault(name, pair | {"name": name, "scaling": []})["scaling"] += methods
        for pair in pairs.values():
            if (url := pair.get("endpoint")) and url not in flags.endpoint:
                raise InputError(
                    f"{each.file} would send requests to {url}, with your key from "
                    f"{pair.get('api_key_env', KEY_VARIABLE)}. To allow that, pass --endpoint {url}"
                )
        config = each.config | {"pair": list(pairs.values())}
        if any(len(pair["scaling"]) < 2 for pair in pairs.values()):  # nothing is left to compare with
            config.pop("settle", None)
        if pairs:
            config = located(config, run.path, flags.moved)
            found.setdefault(json.dumps(config, default=str), replace(each, config=config))
    return list(found.values())


def _announce(command: KeptCommand) -> None:
    plugins = "".join(f"\n  with the plug-in {each}" for each in command.config.get("plugin", ()))
    console(sys.stderr).print(f"Running {command.file}{plugins}", soft_wrap=True)
    now, then = versions(), command.versions.items()
    if changed := [
        f"{name} {old} (here {now.get(name, 'none')})" for name, old in then if now.get(name) != old
    ]:
        log.warning("It first ran with %s.", ", ".join(changed))


@contextmanager
def _plugins_apart() -> Iterator[None]:
    """Two commands may have two versions of one plug-in."""
    registries: list[dict[str, Any]] = [all_methods(), SOURCES, PLUGIN_METRICS]
    before = list(map(dict, registries))
    try:
        yield
    finally:
        for registry, entries in zip(registries, before, strict=True):
            registry.clear()
            registry.update(entries)


def _compare(old: StoredRun, new: StoredRun, methods: Sequence[str] | None) -> None:
    def by_description(run: StoredRun) -> dict[object, Record]:
        """A method is known by what it does: a vector's file has become its values, and source may move."""
        models = run.manifest["models"]
        return {
            (r.model, _unhashed(models[r.model]["methods"][r.scaling]), r.context, r.source): r
            for r in run.records.values()
            if not r.error
        }

    before, after = by_description(old), by_description(new)
    before = {
        name: record for name, record in before.items() if record.scaling in (methods or [record.scaling])
    }
    pairs = [(record, after[name]) for name, record in before.items() if name in after]
    same = sum(_agree(*pair) for pair in pairs)
    found = f"{len(pairs):,} ran again, and {same:,} had the same result"
    console(sys.stderr).print(f"Of the {len(before):,} samples in {old.path}, {found}.", soft_wrap=True)
    if count := sum(one.key != other.key for one, other in pairs):
        log.warning("%s: %d samples had another prompt or answer this time.", old.path, count)
    if count := sum(one.checkpoint not in (None, other.checkpoint) for one, other in pairs):
        log.warning("%s: %d samples ran on other weights this time.", old.path, count)


def _unhashed(description: str) -> str:
    return re.sub(r" \(source \w+\)", "", description)


def _agree(one: Record, other: Record) -> bool:
    is_close = math.isclose(one.score or 0, other.score or 0, rel_tol=_ROUNDING, abs_tol=1e-6)
    outputs = [[draw.pred for draw in record.each_draw] for record in (one, other)]
    return is_close and one.key == other.key and outputs[0] == outputs[1]
