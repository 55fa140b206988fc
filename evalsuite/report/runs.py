"""Reads run folders and other programs' predictions into one study for each suite."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from evalsuite.draws import pooled
from evalsuite.errors import SuiteError, choose
from evalsuite.looks import Looks
from evalsuite.options import Options, flag, length_meanings
from evalsuite.predictions import UNCOMPRESSED, read_predictions
from evalsuite.results import group_by
from evalsuite.roster import Roster
from evalsuite.sameness import from_other_data, same_checkpoint, two_files
from evalsuite.samples import Arm, Length, Record, Source
from evalsuite.store import RunFolder
from evalsuite.stored_run import StoredRun, begun_runs
from evalsuite.suites import SUITES, suite_of_run
from evalsuite.suites.base import Suite

log = logging.getLogger(__name__)


class Alias(NamedTuple):
    """The user's name for a method, and the settings that tell it from others of that name."""

    name: str
    settings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.settings)})" if self.settings else self.name


class Style(NamedTuple):
    colour: int = 0  # counted from 0, as is the next
    variant: int = 0  # among the entries of that colour, which differ in marker and dashes


@dataclass(eq=False)
class Entry:
    """One model and method, with its samples."""

    arm: Arm
    suite: Suite
    folder: str
    settings: Mapping[str, Any]  # the manifest's for the model; empty for another program's predictions
    records: dict[Source, Record] = field(repr=False)
    declared: list[Roster] = field(default_factory=list, repr=False)  # by each command of its model
    looks: Looks = field(default_factory=Looks, repr=False)  # of the cells that ran under --settle
    other_names: set[Arm] = field(default_factory=set)
    tool: str = ""  # that saved the predictions, if its files name their model
    weights: str = ""  # the best fingerprint that any of the folders has for its model
    # As they are shown. The label has as much of the other two as tells the entry from the rest.
    model: str = ""
    method: str = ""
    label: str = ""
    left_out: int = 0  # samples that another entry lacks
    data_seeds: set[int] = field(init=False)  # that its samples were generated from
    alias: Alias | None = None
    omits_model: bool = False  # from its label, as the suite has no other
    rank: int | None = 0  # lower ones are shown first, and None is dropped
    style: Style = field(default_factory=Style)

    def __post_init__(self) -> None:
        self.data_seeds = {self._protocol["seed"]} if "seed" in self._protocol else set()

    @property
    def shown(self) -> bool:
        return self.rank is not None

    def is_named(self, name: str) -> bool:
        spellings = (text for arm in (self.arm, *self.other_names) for text in (arm.method, arm.model))
        return name in (self.label, self.model, *spellings)

    @property
    def imported(self) -> bool:
        return not self.settings

    @property
    def is_native(self) -> bool:
        scaling = self.arm.scaling
        return scaling.partition(":")[0].lower() in UNCOMPRESSED if self.tool else scaling == "native"

    @cached_property
    def selects(self) -> bool:
        """Whether its method has sparse attention."""
        return any(record.selects for record in self.records.values())

    @property
    def window(self) -> int | None:
        return self.settings.get("window")

    @property
    def description(self) -> str:
        """Its method, with the defaults spelled out."""
        return str(self.settings.get("methods", {}).get(self.arm.scaling, self.arm.scaling))

    @property
    def _protocol(self) -> Mapping[str, Any]:
        contexts, context = self.settings.get("contexts", {}), self.arm.context
        protocol: Mapping[str, Any] = (
            contexts.get(context, {}) if context else self.settings.get("protocol", {})
        )
        return protocol

    @property
    def cuts_prompts(self) -> bool:
        return self.arm.scaling in self.settings.get("cuts_prompts", ())

    @property
    def full_outputs(self) -> bool:
        return bool(self._protocol.get("full_outputs"))

    @property
    def sampling_seed(self) -> int | None:
        """None if no output was sampled."""
        return self._protocol.get("sampling_seed")

    @property
    def protocol(self) -> dict[str, Any]:
        """Less what changes no score: where a text or an evaluator lay, and --full-outputs."""
        found = {
            name: value for name, value in self._protocol.items() if name not in ("text", "full_outputs")
        }
        if rule := found.get("longppl"):  # each sample's key tokens are compared too
            found["longppl"] = rule | {"evaluator": PurePosixPath(rule["evaluator"]).name}
        return found

    @property
    def checkpoint(self) -> dict[str, Any]:
        """Equal for the entries of one model, whatever they call it."""
        if self.imported:
            return {"tool": self.tool, "model": self.arm.model} if self.tool else {"folder": self.folder}
        return {"weights": self.weights} | {k: self.settings[k] for k in ("tokenizer", "dtype", "window")}


def read_entries(paths: Sequence[str], suite: str | None, options: Options) -> dict[str, list[Entry]]:
    """By suite. `options` may choose tasks and lengths, and score the samples again."""
    suite = suite and choose("suite", suite, SUITES)
    spellings = group_by(paths, lambda path: path and os.path.realpath(os.path.expanduser(path)))
    entries = [entry for path, *_ in spellings.values() for entry in _read(path, suite, options)]
    _name_weights([entry for entry in entries if not entry.imported])
    _select(entries, options)
    by_suite = group_by((entry for entry in entries if entry.records), lambda entry: entry.suite.name)
    if not by_suite:
        raise SuiteError("no sample has both one of those --tasks and one of those --lengths")
    for group in by_suite.values():
        if changed := dict(differing(group[0].suite.scoring, *(entry.suite.scoring for entry in group))):
            name, values = next(iter(changed.items()))
            raise SuiteError(f"the runs were scored differently: {name} is {values}. Pass {flag(name)}")
        if len({seed for entry in group for seed in entry.data_seeds}) > 1:
            for entry in group:
                _put_seed_in_ids(entry)
    return {name: _labelled(_joined(group)) for name, group in by_suite.items()}


def differing(first: Mapping[str, Any], *others: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting that two of them have with different values, and those values in words."""
    for other in others:
        for name in (name for name in first if name in other):
            one, two = first[name], other[name]
            if isinstance(one, dict) and isinstance(two, dict):
                yield from ((f"{name}.{inner}", values) for inner, values in differing(one, two))
            elif one != two:
                yield name, f"{one!r} and {two!r}"


def _read(name: str, suite: str | None, options: Options) -> Iterator[Entry]:
    path = Path(name).expanduser()
    if not name or not path.exists():
        raise SuiteError(f"'{name}' does not exist")
    if not (folders := RunFolder(path).runs()):
        yield from _read_predictions(name, suite, options)
        return
    wanted = [folder for folder in folders if suite in (None, folder.manifest()["suite"])]
    if not wanted:
        raise SuiteError(f"{name} holds no run of {suite}")
    for run in begun_runs([folder.read() for folder in wanted]):
        yield from _read_run(run, options)


def _scoring(options: Options) -> Options:
    return replace(options, tasks=None, lengths=None)


def _read_run(run: StoredRun, options: Options) -> Iterator[Entry]:
    suite = suite_of_run(run, _scoring(options))
    records = run.planned_records()
    if suite.scoring != run.manifest["scoring"]:
        records = list(map(suite.scored, records))
    for arm, group in group_by(records, lambda record: record.arm).items():
        yield Entry(
            *(arm, suite, str(run.path), run.manifest["models"][arm.model], {r.source: r for r in group}),
            declared=run.declared(arm.model),
            looks=Looks.of(run.settled_cells(arm)),
            other_names=set(run.other_names.get(arm, ())),
        )


def _name_weights(entries: Sequence[Entry]) -> None:
    """A folder of format 1 has only the sampled fingerprint. It stands for the full one, if just one fits."""
    for sampled, group in group_by(entries, lambda entry: entry.settings["fingerprint"]).items():
        full = {entry.settings.get("full_fingerprint") for entry in group} - {None}
        best = full.pop() if len(full) == 1 else sampled
        for entry in group:
            entry.weights = entry.settings.get("full_fingerprint", best)


def _read_predictions(path: str, suite: str | None, options: Options) -> Iterator[Entry]:
    for found in read_predictions(path, suite, _scoring(options)):
        for arm, group in group_by(found.records, lambda record: record.arm).items():
            model = arm.model.removesuffix(".gz").removesuffix(".jsonl")
            # Outputs sampled for one question have ids such as q#1 and q#2, and are resampled together.
            records = {
                r.source: replace(r, model=model, document=r.id.partition("#")[0] if "#" in r.id else None)
                for r in group
            }
            yield Entry(arm._replace(model=model), found.suite, path, {}, records, tool=found.tool)


def _select(entries: Sequence[Entry], options: Options) -> None:
    sources = {source[:2] for entry in entries for source in entry.records}
    known = {task.lower(): task for task, _ in sorted(sources, key=str)}
    tasks = {known[choose("task", name, known)] for name in options.tasks or known}
    lengths: set[Length] = set()
    for text in options.lengths or ():
        if not (meant := length_meanings(text) & {length for _, length in sources}):
            raise SuiteError(f"no run has samples at the length {text}")
        lengths |= meant
    for entry in entries:
        entry.records = {
            source: entry.suite.scored(record) if entry.imported else record
            for source, record in entry.records.items()
            if record.task in tasks and (record.length in lengths or not lengths)
        }


def _put_seed_in_ids(entry: Entry) -> None:
    """Every seed numbers its samples from 0, and they are other samples."""

    def renamed(source: Source) -> Source:
        task, length, id = source
        if not entry.data_seeds or task in entry.suite.unseeded_tasks:
            return source
        return task, length, f"{id} (seed {min(entry.data_seeds)})"

    records = (replace(record, id=renamed(source)[2]) for source, record in entry.records.items())
    entry.records = {record.source: record for record in records}
    entry.looks = replace(entry.looks, entered={renamed(s): n for s, n in entry.looks.entered.items()})


def _joined(entries: Sequence[Entry]) -> list[Entry]:
    """An arm that is in several folders becomes one, unless its name stands for different things there."""
    groups: list[list[Entry]] = []
    for entry in entries:
        if group := next((each for each in groups if _same_arm(each[0], entry)), None):
            group.append(entry)
        else:
            groups.append([entry])
    for first, *others in (group for group in groups if len(group) > 1):
        # Folders with one sampling seed repeat each other's draws, and those with another add new ones.
        by_seed = group_by((first, *others), lambda entry: entry.sampling_seed).values()
        for leader, *repeats in by_seed:
            for entry in repeats:
                _add_to(leader, entry)
            if leader is not first:
                _add_to(first, leader)
        ran = {source for source, record in first.records.items() if record.has_run}
        declared = dict.fromkeys(tuple(each) for entry in (first, *others) for each in entry.declared)
        if rows := from_other_data(ran, list(declared)):
            folders = " and ".join(dict.fromkeys(entry.folder for entry in (first, *others)))
            raise SuiteError(f"{folders} hold {two_files(*rows)}. Report them apart")
    return [group[0] for group in groups]


def _add_to(first: Entry, entry: Entry) -> None:
    first.other_names |= {entry.arm, *entry.other_names}
    first.looks |= entry.looks
    first.data_seeds |= entry.data_seeds
    unlike = 0
    for source, stored in entry.records.items():
        record = stored if entry.arm == first.arm else replace(stored, **first.arm._asdict())
        known = first.records.setdefault(source, record)
        for name, meaning in {"key": "prompts or answers", "key_tokens": "key tokens"}.items():
            if known.has_run and record.has_run and getattr(known, name) != getattr(record, name):
                raise SuiteError(
                    f"{first.folder} and {entry.folder} hold {record.task} sample {record.id} with different "
                    f"{meaning}"
                )
        is_sampled = any(each.each_draw[0].draw is not None for each in (known, record))
        if is_sampled and known is not record and first.sampling_seed != entry.sampling_seed:
            if first.looks.orders:
                raise SuiteError(
                    f"{first.folder} and {entry.folder} hold draws of the same samples, and --settle chose "
                    "those samples by their results. Report them apart"
                )
            draws = [*known.each_draw, *record.each_draw]
            first.records[source] = (
                known if known.error else record if record.error else pooled(draws, len(draws))
            )
        elif record.has_run and (
            known.error or (not record.error and len(record.each_draw) > len(known.each_draw))
        ):
            first.records[source] = record
        elif not record.error:
            unlike += known.pred != record.pred and first.full_outputs == entry.full_outputs
    if unlike:
        log.warning(
            "%s is in %s and %s, with other outputs for %d samples. The first folder's are used.",
            *(entry.arm.method, first.folder, entry.folder, unlike),
        )


def _same_arm(one: Entry, other: Entry) -> bool:
    if one.imported or other.imported:
        return (one.arm, one.checkpoint) == (other.arm, other.checkpoint)
    return (
        (one.description, one.arm.context) == (other.description, other.arm.context)
        and one.checkpoint == other.checkpoint
        and same_checkpoint(one.arm.model, one.settings, other.arm.model, other.settings)
        and dict(differing(one.protocol, other.protocol)).keys() <= {"seed", "sampling_seed"}
    )


def _labelled(entries: list[Entry]) -> list[Entry]:
    """Each model gets the shortest name that tells it from the others."""
    models = list(group_by(entries, lambda entry: str(sorted(entry.checkpoint.items()))).values())
    firsts = [group[0] for group in models]
    short = [PurePosixPath(entry.arm.model).name or entry.arm.model for entry in firsts]
    full = [entry.arm.model for entry in firsts]
    for group, first, short_name in zip(models, firsts, short, strict=True):
        name = short_name if short.count(short_name) == 1 else first.arm.model
        if full.count(first.arm.model) > 1:
            name = f"{name} ({first.tool or first.folder})"
        methods = [entry.arm.method for entry in group]
        for entry in group:
            method = entry.arm.method
            if methods.count(method) > 1:
                method = f"{method} ({entry.folder})"
            entry.model, entry.method = name, method
            entry.omits_model = len(models) == 1 and bool(method)
            entry.label = ": ".join(filter(None, ["" if entry.omits_model else name, method]))
    return [entry for group in models for entry in group]
