"""`longscore remove`: takes methods out of a run folder, for good or so that they can be done again."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import InputError
from engine.eval.kept_commands import kept_commands, write_config
from engine.runs.replay import chosen_folders, folder_parser
from evalsuite import removal
from evalsuite.errors import closest
from evalsuite.store import RunFolder
from evalsuite.terminal import run_command


def main(arguments: Sequence[str], prog: str = "longscore remove") -> int:
    parser = folder_parser(prog, "Delete a method's samples from a run folder that nothing is writing to.")
    add = parser.add_argument
    add("--scaling", "--method", nargs="+", required=True, metavar="SPEC", help="as `score` shows them")
    add("--model", nargs="+", metavar="NAME", help="only from these models")
    return run_command(lambda: _remove(parser.parse_args(arguments)), InputError)


def _remove(flags: argparse.Namespace) -> None:
    folders = chosen_folders(flags)
    top = RunFolder(flags.folder).path
    if other := next((f for f in folders if f.path not in (top, top / f.manifest()["suite"])), None):
        raise InputError(f"{top} holds several runs; name one, such as {other.path}")
    counts = []
    for folder in folders:  # a damaged one is refused before any of them changes
        counts.append(Counter((arm.model, arm.scaling) for arm, _ in folder.read().records))
        kept_commands(folder)
    _check_names(flags, [each for folder in folders for each in folder.manifest()["models"].items()])
    for folder, samples in zip(folders, counts, strict=True):
        if names := removal.spellings_of(folder, flags.scaling, flags.model):
            removal.remove_samples(folder, names)
            _remove_from_configs(folder, names)
            removal.remove_settings(folder, names)
            methods = ", ".join(sorted({spec for _, spec in names}))
            print(f"Removed {methods} from {folder.path}: {sum(samples[name] for name in names):,} samples.")


def _check_names(flags: argparse.Namespace, models: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    names = dict(models)
    if absent := next((name for name in flags.model or () if name not in names), None):
        raise InputError(f"{flags.folder} has no model {absent}; it has {', '.join(names)}")
    known = {
        spec: None for name, each in models if name in (flags.model or names) for spec in each["methods"]
    }
    if absent := next((spec for spec in flags.scaling if spec not in known), None):
        has = f"It has {', '.join(known)}" if known else "It is empty"
        raise InputError(f"{flags.folder} has no method {absent}.{closest(absent, known)} {has}")


def _remove_from_configs(folder: RunFolder, names: removal.Names) -> None:
    """The command's other file stays, as a record of what was typed."""
    for command in kept_commands(folder):
        pairs = []
        for pair in command.config["pair"]:
            if left := [
                spec for spec in pair["scaling"] if (pair["name"], command.name_of(spec)) not in names
            ]:
                pairs.append(pair | {"scaling": left})
        if not pairs:
            removal.delete(command.file)
        elif pairs != command.config["pair"]:
            write_config(command.file, command.config | {"pair": pairs})
