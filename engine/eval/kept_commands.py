"""A run folder's commands/: for each command, what was typed, the versions, and a config file that runs it.

Each command has files of its own, so shards need no lock. See docs/formats.md.
"""

import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

from engine.errors import InputError
from engine.eval.config import config_text, listed
from engine.flags import OF_THE_ENGINE
from engine.methods.plugins import ENTRY_POINTS
from evalsuite import __version__
from evalsuite.data.files import parse_json, read_text, read_toml, write_atomically
from evalsuite.shapes import misfit
from evalsuite.store import RunFolder

OF_THE_MACHINE = (*OF_THE_ENGINE, "workers", "ray_address")  # they change results only by rounding
COPIED = ("data", "prompts", "examples")
_NAMED_BY_PATH = ("model", "adapter", "tokenizer", "embedder", "reference", "longppl")
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "triton", "flash-attn", "datasets", "openai")


class _Facts(TypedDict):
    versions: dict[str, str]
    shown_as: dict[str, str]


@dataclass(frozen=True)
class KeptCommand:
    file: Path  # of its config
    config: dict[str, Any]
    versions: Mapping[str, str]
    shown_as: Mapping[str, str]  # a spec that has a vector's values in the config, as it was typed

    def name_of(self, spec: str) -> str:
        """By which the folder's samples know a method of the config."""
        return self.shown_as.get(spec, spec)


def kept_commands(folder: RunFolder) -> list[KeptCommand]:
    """Oldest first. Reading one runs nothing that it names."""
    found = []
    for file in sorted(folder.path.glob("commands/[!.]*.toml")):
        facts = parse_json(read_text(described := file.with_suffix(".json")), described)
        if problem := misfit(facts, _Facts):
            raise InputError(f"{described}: {problem}")
        found.append(KeptCommand(file, read_config(file), facts["versions"], facts["shown_as"]))
    return found


def with_paths(table: Mapping[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """A table of a config, with `change(key, value)` for each value that may be a path."""
    keys = {*COPIED, *_NAMED_BY_PATH, "plugin"} - ({"model"} if "endpoint" in table else set())
    paths = {key: [change(key, str(each)) for each in listed(table[key])] for key in keys & table.keys()}
    return {**table, **paths}


def versions() -> dict[str, str]:
    found = {"longscore": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    plugins = (entry.dist for entry in metadata.entry_points(group=ENTRY_POINTS))
    return found | {each.name: each.version for each in plugins if each}


def read_config(file: Path) -> dict[str, Any]:
    config = read_toml(str(file))
    suites, pairs = config.get("suite"), config.get("pair")
    tables = [*suites.values(), *pairs] if isinstance(suites, dict) and isinstance(pairs, list) else [None]
    if not all(isinstance(each, dict) for each in tables) or len(config["suite"]) != 1:
        raise InputError(f"{file} should have one [suite.NAME] table, and [[pair]] tables; mend or delete it")
    for pair in config["pair"]:
        if absent := {"name", "model", "scaling"} - pair.keys():
            raise InputError(f"{file} has a pair with no {min(absent)}; mend or delete it")
        pair |= {"name": str(pair["name"]), "scaling": listed(pair["scaling"])}
    return config


def write_config(file: Path, config: Mapping[str, Any]) -> None:
    # An argument that is not UTF-8 has no spelling in TOML.
    content = config_text(config).encode(errors="replace")
    if not (file.exists() and file.read_bytes() == content):
        write_atomically(file, content)
