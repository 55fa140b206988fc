"""Writes into a run folder what it takes to run a command again. `kept_commands.py` reads it."""

import json
import logging
import os
import time
from pathlib import Path
from typing import Any

from engine.eval.kept_commands import COPIED, OF_THE_MACHINE, read_config, versions, with_paths, write_config
from engine.eval.model_run import ModelRun
from engine.eval.plugin_sources import plugin_sources
from engine.eval.sweep import Sweep
from engine.eval.sweep_model import SweepModel
from engine.methods.spec import Chain
from engine.model.hub import is_local
from engine.model_info import ModelInfo
from evalsuite import inputs
from evalsuite.data.files import write_atomically
from evalsuite.samples import text_hash
from evalsuite.store import RunFolder
from evalsuite.suites.base import Suite

log = logging.getLogger(__name__)

_METHODS_OF_A_SUITE = ("divergence_from", "longppl_scaling")


def keep_command(sweep: Sweep, model: SweepModel, part: ModelRun, folder: RunFolder | None) -> None:
    """A model joins the command's config once the folder has accepted it."""
    # A shard may have no samples, and a finished folder may be read-only.
    if not (folder and folder.exists and os.access(folder.path, os.W_OK)):
        return
    run, suite = folder.path, part.suite
    specs = [method for each in sweep.models if each.runs(suite) for method in each.methods_on(suite)]
    config = _without_pairs(sweep, suite, specs, run)
    facts = {
        "command": sweep.command,
        "working_directory": os.getcwd(),
        "versions": versions(),
        "shown_as": {whole: spec for spec in specs if (whole := Chain.parse(spec).self_contained()) != spec},
    }
    name = text_hash(json.dumps([facts, config, sweep.config["pair"]], default=str))[:8]
    if not (described := min(run.glob(f"commands/[!.]*-{name}.json"), default=None)):
        # The number keeps the commands in order, whatever the clocks of their machines say.
        number = len(list(run.glob("commands/[!.]*.json"))) + 1
        described = run / "commands" / f"{number:04}-{time.strftime('%Y%m%dT%H%M%S')}-{name}.json"
        write_atomically(described, (json.dumps(facts, indent=1) + "\n").encode())
    file = described.with_suffix(".toml")
    pairs = {pair["name"]: pair for pair in (read_config(file)["pair"] if file.exists() else ())}
    pairs[model.spec.name] = _pair(sweep, model, part, run)
    write_config(file, config | {"pair": list(pairs.values())})


def _without_pairs(sweep: Sweep, suite: Suite, specs: list[str], run: Path) -> dict[str, Any]:
    left_out = ("out", "plugin", "suite", "pair", *OF_THE_MACHINE, *["settle"] * (not suite.can_settle))
    config = {key: value for key, value in sweep.config.items() if key not in left_out}
    own = {key: spec for key in _METHODS_OF_A_SUITE if (spec := getattr(suite.options, key))}
    if sources := plugin_sources([*specs, *own.values()], suite.options.metric):
        config["plugin"] = [f"{inputs.keep_content(run, {name: text})}/{name}" for name, text in sources]
    # The default of --rules depends on the folder.
    table = sweep.config["suite"][suite.name] | {k: v for k, v in suite.scoring.items() if k == "rules"}
    for key, spec in own.items():
        if (chain := Chain.parse(spec)).self_contained() != str(chain):  # it names a vector's file
            table[key] = chain.self_contained()
    return config | {"suite": {suite.name: with_paths(table, lambda key, path: _kept(run, key, path, suite))}}


def _pair(sweep: Sweep, model: SweepModel, part: ModelRun, run: Path) -> dict[str, Any]:
    """With what its defaults came to here: on another day or machine, they may mean something else."""
    written = sweep.config["pair"][sweep.models.index(model.spec)]
    pair = {"name": model.spec.name} | with_paths(
        written, lambda key, path: _kept(run, key, path, part.suite)
    )
    pair.pop("suite", None)
    pair["scaling"] = [chain.self_contained() for chain in part.chains.values()]
    if isinstance(model.info, ModelInfo):
        pair["dtype"] = model.engine.dtype
        if not is_local(model.info.checkpoint.name):
            pair["revision"] = model.info.checkpoint.folder.name  # a snapshot is named after its commit
    return pair


def _kept(run: Path, key: str, path: str, suite: Suite) -> str:
    """The path of its copy, relative to the run folder, or else its own absolute one."""
    whole = os.path.abspath(os.path.expanduser(path))
    if (key == "prompts" and path in suite.prompt_names) or not os.path.exists(whole):  # or it is on the hub
        return path
    # A folder of templates is its authors' whole repository.
    if key not in COPIED or (key == "prompts" and os.path.isdir(whole)):
        return whole
    if not (copy := inputs.keep_path(run, path, suite.has_read, key == "data" and suite.reads_folder_names)):
        limit = inputs.MOST_BYTES >> 20
        log.warning(
            "The run folder keeps only the path of %s, as it copies files of up to %d MiB.", path, limit
        )
    return copy or whole
