"""From a config that a run folder kept to a sweep, wherever the folder lies now."""

import argparse
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.eval.config import Config
from engine.eval.kept_commands import with_paths
from engine.eval.settings import known_settings
from engine.eval.start import check_together
from engine.eval.sweep import Sweep, plan_sweep
from engine.eval.wording import Wording
from evalsuite import inputs
from evalsuite.errors import choose
from evalsuite.store import RunFolder
from evalsuite.stored_run import StoredRun
from evalsuite.suites import SUITES
from evalsuite.terminal import Parser

NO_COMMAND = (
    "the folder does not hold the command that ran it, as no folder of format 1 does. Run that command once "
    "more, with the same model, data and --out: it computes no finished sample, and is then kept"
)


def folder_parser(prog: str, description: str) -> Parser:
    parser = Parser(prog=prog, description=description)
    parser.add_argument("folder", metavar="RUN", help="a run folder, or the --out of several suites")
    parser.add_argument("--suite", help="only this suite")
    return parser


def add_moved_flag(parser: Parser) -> None:
    help = "where a model, or data that was too large to keep, lies now"
    parser.add_argument("--moved", nargs="+", default=[], type=_move, metavar="OLD=NEW", help=help)


def add_prompt_flags(parser: Parser) -> None:
    add_moved_flag(parser)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the tokenizer's own code")


def _move(text: str) -> tuple[Path, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"takes OLD=NEW, such as /home/ann/models=models, not '{text}'")
    return Path(old), new


def chosen_folders(flags: argparse.Namespace) -> list[RunFolder]:
    if not (folders := RunFolder(flags.folder).runs()):
        raise InputError(f"{flags.folder} is not a run folder: it has no manifest.json of ours")
    suite = flags.suite and choose("suite", flags.suite, SUITES)
    if not (folders := [each for each in folders if suite in (None, each.manifest()["suite"])]):
        raise InputError(f"{flags.folder} holds no run of {suite}")
    return folders


def located(config: Mapping[str, Any], run: Path, moved: Sequence[tuple[Path, str]]) -> dict[str, Any]:
    """With paths that lead from the working directory. Raises if one leads nowhere."""

    def place(key: str, path: str) -> str:
        if path.startswith(f"{inputs.FOLDER}/"):
            if not (run / path).exists():
                raise InputError(f"{run} lacks {path}, its copy of the {key}; copy the whole folder")
            return os.path.abspath(run / path)
        for old, new in moved:
            if Path(path).is_relative_to(old):
                return os.path.expanduser(Path(new, Path(path).relative_to(old)))
        if os.path.isabs(path) and not os.path.exists(path):
            raise InputError(f"the {key} was at {path}, which does not exist here; pass --moved {path}=PATH")
        return path

    suites = {name: with_paths(table, place) for name, table in config["suite"].items()}
    return with_paths(config, place) | {
        "suite": suites,
        "pair": [with_paths(p, place) for p in config["pair"]],
    }


def planned(
    config: Mapping[str, Any], file: Path, run: StoredRun, typed: Mapping[str, Any], wording: Wording
) -> Sweep:
    """With no folder to write to. It loads the plug-ins that `config` names, and reads the data."""
    stored = Config(config, str(file))
    stored.load_plugins()
    wording.settings = settings = stored.overridden_by(Config(typed, as_flags=True), known_settings())
    check_together(settings)
    sweep = plan_sweep(settings)
    protocols = (model.get("protocol", {}) for model in run.manifest["models"].values())
    # `quick` shapes its samples for a method with a boundary, which may not be among these.
    is_after_boundary = any(each.get("last_tokens") for each in protocols)
    for suite in sweep.suites[0]:
        if is_after_boundary:
            suite.expect_compression("a method of the run")
        suite.read()
    return sweep
