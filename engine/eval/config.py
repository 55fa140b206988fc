"""A sweep's settings in the shape of a config file: how they are checked, combined and written back."""

import argparse
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from engine.errors import InputError
from engine.eval.settings import METHOD_PREFIX, OF_A_SERVER, Given, Settings, Table
from engine.flags import OF_A_MODEL
from engine.methods.plugins import load_plugin
from evalsuite.data.files import read_toml
from evalsuite.errors import choose, closest
from evalsuite.options import Options
from evalsuite.settings import Setting, flag, settings_of
from evalsuite.suites import SUITES

OF_A_SUITE = frozenset(each.name for each in settings_of(Options))
# And the methods' parameters.
OF_A_PAIR = frozenset({"name", "model", "adapter", "scaling", "suite", *OF_A_MODEL, *OF_A_SERVER})
_NAME = Setting("", None, None, keys=("name",), name="name")  # of a pair


class Config:
    """Unchecked settings from one source: a config file, the flags or a call's keywords."""

    def __init__(self, values: Mapping[str, Any], file: str | None = None, as_flags: bool = False) -> None:
        self._file, self._as_flags = file, as_flags
        # Only a parameter's name may have a capital that matters.
        self._values = {
            key.lower() if key.lower() in ("pair", "suite", "plugin") else key: value
            for key, value in values.items()
        }
        self._pairs = self._values.pop("pair", None) or []
        if not isinstance(self._pairs, list) or not all(isinstance(pair, dict) for pair in self._pairs):
            raise self._error(
                "write each pair as a [[pair]] table" if file else "pair must be a list of dicts"
            )
        self._suites: dict[str, dict[str, Any]] = {}
        if isinstance(tables := self._values.get("suite"), dict):
            if not all(isinstance(table, dict) for table in tables.values()):
                raise self._error(
                    "name the suite in its table's heading, as in [suite.perplexity]"
                    if file
                    else "a dict of suites holds a dict for each, as in suite={'perplexity': {'limit': 4}}"
                )
            self._suites, self._values["suite"] = tables, list(tables)

    @classmethod
    def from_file(cls, path: str | None) -> Self:
        return cls(read_toml(path) if path else {}, path)

    def load_plugins(self) -> None:
        """Before the other settings are read, since a method's parameters are among them."""
        files = self._values.get("plugin") or []
        for file in files if isinstance(files, list) else [files]:
            load_plugin(str(file))

    def overridden_by(self, top: "Config", known: Sequence[Setting]) -> Settings:
        """What `top` sets for the whole sweep also holds over this one's pairs and suites."""
        typed = top._table(top._values, known)
        given = self._table(self._values, known)
        if "plugin" in typed and "plugin" in given:
            files = list(dict.fromkeys(given["plugin"].value + typed["plugin"].value))
            typed["plugin"] = Given(files, files)
        # These three do not override: they add a pair, or choose the suites.
        overridden = typed.keys() - {"model", "scaling", "suite"}
        pairs = top._pair_tables(known) + [_without(pair, overridden) for pair in self._pair_tables(known)]
        suites = {name: _without(table, overridden) for name, table in self._suite_tables(known).items()}
        for name, table in top._suite_tables(known).items():
            suites[name] = suites.get(name, {}) | table
        return Settings.of(given | typed, pairs=pairs, suites=suites)

    def _pair_tables(self, known: Sequence[Setting]) -> list[Table]:
        allowed = OF_A_PAIR | {each.name for each in known if each.name.startswith(METHOD_PREFIX)}
        return [
            self._table(pair, [*known, _NAME], f"pair {number}", allowed)
            for number, pair in enumerate(self._pairs, 1)
        ]

    def _suite_tables(self, known: Sequence[Setting]) -> dict[str, Table]:
        return {
            choose("suite", name, SUITES): self._table(table, known, f"suite {name}", OF_A_SUITE)
            for name, table in self._suites.items()
        }

    def _table(
        self,
        values: Mapping[str, Any],
        known: Sequence[Setting],
        where: str = "",
        allowed: Collection[str] | None = None,
    ) -> Table:
        """Checks each value. `allowed` names the settings that the table may hold."""
        by_key = {key: each for each in known for key in each.keys}
        fitting = [key for key, each in by_key.items() if allowed is None or each.name in allowed]
        table: Table = {}
        for spelled, written in values.items():
            key = spelled.replace("-", "_")
            key = key if key in by_key else key.lower()
            if key not in fitting:
                if key in by_key or key in ("config", "pair", "help"):
                    raise self._error(f"the key '{spelled}' does not belong here", where)
                kind = "key" if self._file or where else "keyword"
                raise self._error(f"unknown {kind} '{spelled}'.{closest(spelled, fitting)}", where)
            if written is None:
                continue
            setting = by_key[key]
            if setting.many and setting.name in table:  # under both of its names
                written = listed(table[setting.name].written) + listed(written)
            try:
                value = setting.read(written)
            except argparse.ArgumentTypeError as error:
                raise self._error(f"{flag(key) if self._as_flags else key} {error}", where) from error
            # In a file, `false` is the same as no key. A keyword may turn off what the file turns on.
            if value is not None or not self._file:
                table[setting.name] = Given(value, written, self._file, key)
        return table

    def _error(self, message: str, where: str = "") -> InputError:
        place = ", ".join(filter(None, (self._file, where)))
        return InputError(f"{place}: {message}" if place else message)


def _without(table: Table, names: Collection[str]) -> Table:
    return {name: given for name, given in table.items() if name not in names}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def config_text(config: Mapping[str, Any]) -> str:
    """The TOML file of settings such as `Sweep.config`, whose suites and pairs are tables."""
    tables = [("", {key: value for key, value in config.items() if key not in ("suite", "pair")})]
    tables += [(f"[suite.{name}]\n", table) for name, table in config["suite"].items()]
    tables += [("[[pair]]\n", pair) for pair in config["pair"]]
    parts = (
        heading + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        for heading, table in tables
    )
    return "\n".join(filter(None, parts))


def _toml(value: object) -> str:
    if isinstance(value, list):
        return _toml(value[0]) if len(value) == 1 else f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    if re.fullmatch(r"0|[1-9][0-9]{0,14}", text):  # a whole number is read as the same text again
        return text
    # JSON's strings are TOML's, but for this one character.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
