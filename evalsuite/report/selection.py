"""Which methods a report shows, in what order and under what names. None of it changes a figure's value."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from evalsuite.data.files import read_toml
from evalsuite.errors import SuiteError, closest
from evalsuite.report.budgets import links
from evalsuite.report.runs import Alias, Entry
from evalsuite.results import group_by


@dataclass(frozen=True)
class Selection:
    """Its fields are flags, and the keys of the file that `--config` names. All use the runs' own names."""

    methods: Sequence[str] = ()
    drop: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    baseline: str | None = None

    @classmethod
    def from_flags(cls, flags: argparse.Namespace) -> "Selection":
        """A flag replaces the file's value, but --rename adds to it."""
        saved = cls(**_read_config(flags.config)) if flags.config is not None else cls()
        rename = {**saved.rename, **dict(flags.rename or ())}
        if blank := [old for old, new in rename.items() if not new.strip()]:
            raise SuiteError(f"the new name for '{blank[0]}' is empty")
        return cls(
            flags.methods or saved.methods, flags.drop or saved.drop, rename, flags.baseline or saved.baseline
        )

    def set_ranks(self, entries: Sequence[Entry]) -> None:
        """`entries` are those of all suites, since a name need not be in each."""
        chosen = [matching(entries, name, "show") for name in self.methods] or [list(entries)]
        dropped = {entry for name in self.drop for entry in matching(entries, name, "drop")}
        for entry in entries:
            ranks = (rank for rank, group in enumerate(chosen) if entry in group)
            entry.rank = None if entry in dropped else next(ranks, None)
        if not any(entry.shown for entry in entries):
            raise SuiteError("every method is dropped, so there is nothing to report")

    def set_names(self, entries: Sequence[Entry]) -> None:
        aliases, models, labels = dict[Entry, Alias](), dict[Entry, str](), dict[Entry, str]()
        # A name that stands for fewer entries comes later, and so wins.
        found = {old: matching(entries, old, "rename") for old in self.rename}
        for old in sorted(found, key=lambda old: -len(found[old])):
            new, varying = self.rename[old], _varying_settings([e for e in found[old] if e.shown])
            for entry in found[old]:
                if old in (entry.model, entry.arm.model):
                    models[entry] = new
                elif entry.is_named(old):
                    aliases[entry] = Alias(new)
                    if old == entry.label and not entry.omits_model:
                        labels[entry] = new
                else:
                    aliases[entry] = Alias(new, tuple(s for s in _settings(entry) if s in varying))
        for entry in entries:
            entry.alias, entry.model = aliases.get(entry), models.get(entry, entry.model)
            entry.method = str(entry.alias or entry.method)
            parts = filter(None, ["" if entry.omits_model else entry.model, entry.method])
            entry.label = labels.get(entry, ": ".join(parts))
        if self.rename:
            _check_names(entries)


def _check_names(entries: Sequence[Entry]) -> None:
    """Rows, panels and curves are told apart by their names."""
    for suite in group_by((e for e in entries if e.shown), lambda entry: entry.suite.name).values():
        for model, group in group_by(suite, lambda entry: entry.model).items():
            if any(entry.checkpoint != group[0].checkpoint for entry in group):
                raise SuiteError(f"two models would both be called '{model}'")
        for name in (lambda e: e.label, lambda e: f"{e.model}: {e.method}"):
            for first, second, *_ in (group for group in group_by(suite, name).values() if len(group) > 1):
                raise SuiteError(
                    f"{first.arm.method} and {second.arm.method} would both be called '{first.label}'"
                )


def matching(entries: Sequence[Entry], name: str, purpose: str) -> list[Entry]:
    """The entries of just that name, or else those whose spec only adds settings to it."""
    found = [entry for entry in entries if name and entry.is_named(name)]
    if found := found or [entry for entry in entries if name and _extends(entry, name)]:
        return found
    labels = list(dict.fromkeys(entry.label for entry in entries))
    raise SuiteError(
        f"cannot {purpose} '{name}', which is not in the runs.{closest(name, labels)} "
        f"They hold: {'; '.join(labels)}"
    )


def _parsed(spec: str) -> list[tuple[str, list[str]]]:
    """Each method of a chain, with its settings."""
    parts = (link.partition(":") for link in links(spec))
    return [(name, list(filter(None, settings.split(",")))) for name, _, settings in parts]


def _extends(entry: Entry, spec: str) -> bool:
    ours, theirs = _parsed(entry.arm.scaling), _parsed(spec)
    if entry.arm.context or [name for name, _ in ours] != [name for name, _ in theirs]:
        return False
    return all(set(wanted) <= set(own) for (_, own), (_, wanted) in zip(ours, theirs, strict=True))


def _settings(entry: Entry) -> list[str]:
    return [setting for _, settings in _parsed(entry.arm.scaling) for setting in settings]


def _varying_settings(entries: Sequence[Entry]) -> set[str]:
    each = [set(_settings(entry)) for entry in entries]
    return set.union(*each) - set.intersection(*each) if each else set()


def _read_config(path: str) -> dict[str, Any]:
    values = read_toml(path)
    keys = [each.name for each in fields(Selection)]
    if unknown := [key for key in values if key not in keys]:
        hint = closest(unknown[0], keys)
        raise SuiteError(f"{path}: unknown key '{unknown[0]}'.{hint} A report's keys are {', '.join(keys)}")
    for key in ("methods", "drop"):
        names = values[key] = [values[key]] if isinstance(values.get(key), str) else values.get(key, [])
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise SuiteError(f'{path}: {key} should be a list of names, such as ["native", "yarn"]')
    rename = values.get("rename", {})
    if not (isinstance(rename, dict) and all(isinstance(new, str) for new in rename.values())):
        raise SuiteError(f'{path}: under [rename], write both names in quotes, as in "yarn" = "YaRN"')
    if not isinstance(values.get("baseline", ""), str):
        raise SuiteError(f"{path}: baseline should be one name")
    return values
