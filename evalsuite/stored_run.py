"""What a run folder holds: each sample once, under one name, and none that is unlike the others."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import product, starmap
from pathlib import Path
from typing import Any

from evalsuite.draws import pooled
from evalsuite.errors import SuiteError
from evalsuite.looks import FIRST_LOOK, Schedule, Stops
from evalsuite.results import group_by
from evalsuite.roster import Roster
from evalsuite.sameness import Spellings, from_other_data, two_files
from evalsuite.samples import NOT_RUN, SKIPPED, Arm, Cell, Identity, Record

log = logging.getLogger(__name__)

NOT_ONE_RUN = "Keep each run in a folder of its own; `report` takes several"


def checkpoint_mark(settings: Mapping[str, Any]) -> str:
    """What a line says of its model, so that it is known when it is copied into another's folder."""
    return f"{settings.get('full_fingerprint')} {settings['dtype']}"


class StoredRun:
    def __init__(
        self,
        path: Path,
        manifest: Mapping[str, Any],
        declarations: Mapping[Path, Mapping[str, Any]],
        lines: Iterable[Record],
        stops: Mapping[Path, Stops],  # by declaration
    ) -> None:
        self.path, self._declarations, self._stops = path, declarations, stops
        self._spellings = Spellings(manifest["models"])
        self.manifest = {**manifest, "models": self._spellings.models}
        self.other_names: dict[Arm, set[Arm]] = {}
        # Of each sample's draws, the first result or else the last failure.
        draws: dict[Identity, dict[int | None, Record]] = {}
        first_arm = cache(self._first_arm)
        for record in lines:
            arm = first_arm(record.model, record.scaling, record.context, record.checkpoint)
            if arm.model != record.model or arm.scaling != record.scaling:
                record = replace(record, model=arm.model, scaling=arm.scaling)
            own = draws.setdefault((arm, record.source), {})
            known = own.get(record.draw) or next(iter(own.values()), record)
            if known.key != record.key:
                raise SuiteError(
                    f"{path} holds {record.task} sample {record.id} twice, with different prompts or "
                    f"answers. {NOT_ONE_RUN}"
                )
            if known.boundary != record.boundary and not (known.error or record.error):
                raise SuiteError(
                    f"{path} holds {record.task} sample {record.id} twice, with its boundary at token "
                    f"{known.boundary} and at token {record.boundary}. {NOT_ONE_RUN}"
                )
            if own.setdefault(record.draw, record).error:
                own[record.draw] = record
        self._draws_declared = [
            (set(starmap(first_arm, each["arms"])), each["samples"], each.get("draws", 1))
            for each in declarations.values()
        ]
        self.records: dict[Identity, Record] = {
            identity: whole
            for identity, own in draws.items()
            if (whole := own.get(None) or self._pooled(identity, own.values()))
        }
        if len(declarations) > 1:
            self._check_data()

    def _pooled(self, identity: Identity, draws: Collection[Record]) -> Record | None:
        """Of as many draws as a command declared. Those of a command that was given up are left out."""
        arm, source = identity
        declared = (count for arms, roster, count in self._draws_declared if arm in arms and source in roster)
        needed = max(declared, default=1 + max(each.draw or 0 for each in draws))
        wanted = [each for each in draws if (each.draw or 0) < needed]
        return pooled(wanted, needed) if wanted else None

    def _first_arm(self, model: str, scaling: str, context: str | None, checkpoint: str | None = None) -> Arm:
        named = Arm(model, scaling, context)
        arm = self._spellings.first(named)
        if not (settings := self._spellings.models.get(arm.model)):
            raise SuiteError(
                f"{self.path} has samples of {model}, which its manifest does not list. {NOT_ONE_RUN}"
            )
        if checkpoint and "full_fingerprint" in settings and checkpoint != checkpoint_mark(settings):
            raise SuiteError(
                f"{self.path} has samples of {model} with other weights or another dtype than its manifest "
                f"gives. {NOT_ONE_RUN}"
            )
        if arm != named:
            self.other_names.setdefault(arm, set()).add(named)
        return arm

    def _check_data(self) -> None:
        for model, identities in group_by(self.records, lambda identity: identity[0].model).items():
            if unlike := from_other_data({source for _, source in identities}, self.declared(model)):
                raise SuiteError(f"{self.path} holds {two_files(*unlike)}. {NOT_ONE_RUN}")

    def declared(self, model: str) -> list[Roster]:
        """The samples of each command that ran the model."""
        return [
            each["samples"]
            for each in self._declarations.values()
            if model in map(self._spellings.first_names.get, each["settings"]["models"])
        ]

    def cells(self) -> set[Cell]:
        """Each task and length that has run, or is to run."""
        declared = {cell for each in self._declarations.values() for cell in each["samples"].ids}
        return declared | {source[:2] for _, source in self.records}

    def planned_records(self) -> list[Record]:
        """The records, and a failed one for each that has not run, so that no cell passes for complete.

        Methods are in the order in which they were named, not that in which they happened to finish.
        """
        if not self.records:
            raise SuiteError(f"{self.path} holds no samples yet")
        records = [*self.records.values(), *starmap(Record.standing_for, self._absent().items())]
        begun = self._spellings.first_names
        announced = (model for each in self._declarations.values() for model in each.get("models", ()))
        if absent := [model for model in dict.fromkeys(announced) if model not in begun]:
            log.warning("%s lacks %s, which its command had not reached.", self.path, ", ".join(absent))
        for name, first in begun.items():
            if name != first:
                log.warning("%s is the same checkpoint as %s, and is shown under that name.", name, first)
        models = self._spellings.models
        named = ((model, method) for model in models for method in models[model].get("methods", ()))
        places = {name: place for place, name in enumerate(named)}
        return sorted(records, key=lambda record: places.get((record.model, record.scaling), len(places)))

    def _absent(self) -> dict[Identity, str]:
        """The samples that a command set out to run and that have no record, each with the reason."""
        missing, skipped = dict[Identity, str](), dict[Identity, str]()
        for file, declaration in self._declarations.items():
            roster, schedule, stops = (
                declaration["samples"],
                _schedule(declaration),
                self._stops.get(file, {}),
            )
            unfinished = False
            for named, (cell, ids) in product(declaration["arms"], roster.ids.items()):
                arm, stop = self._first_arm(*named), stops.get((named[1], cell))
                needed = set(schedule.first(cell, stop)) if schedule and stop else roster
                for source in ((*cell, id) for id in ids):
                    if record := self.records.get((arm, source)):
                        unfinished |= not record.has_run and len(record.each_draw) < declaration.get(
                            "draws", 1
                        )
                        continue
                    if source in needed:
                        missing[arm, source], unfinished = NOT_RUN, True
                    else:
                        skipped[arm, source] = SKIPPED
            if unfinished:
                log.warning("A command is unfinished. To give up its other samples, delete %s.", file)
        return skipped | missing

    def settled_cells(self, arm: Arm) -> dict[Cell, list[Schedule]]:
        """Those that ran under --settle, unless a command without it has since taken all their samples."""
        if not any("settle" in each for each in self._declarations.values()):
            return {}
        own = [each for each in self._declarations.values() if arm in starmap(self._first_arm, each["arms"])]
        whole = [each["samples"] for each in own if "settle" not in each]
        found: dict[Cell, list[Schedule]] = {}
        for schedule in filter(None, map(_schedule, own)):
            for cell, ids in schedule.roster.ids.items():
                sources = ((*cell, id) for id in ids)
                if len(ids) > FIRST_LOOK and not all(
                    (arm, source) in self.records and any(source in roster for roster in whole)
                    for source in sources
                ):
                    found.setdefault(cell, []).append(schedule)
        return found


def _schedule(declaration: Mapping[str, Any]) -> Schedule | None:
    settle = declaration.get("settle")
    return Schedule(declaration["samples"], settle["seed"], settle["margin"]) if settle else None


def begun_runs(runs: list[StoredRun]) -> list[StoredRun]:
    """Leaves out the suites that a command has declared and not reached, unless it has reached none."""
    begun = [run for run in runs if run.records] or runs
    for run in runs:
        if run not in begun:
            log.warning("%s holds no samples yet, and is left out.", run.path)
    return begun


def repeats_a_suite(runs: Collection[StoredRun]) -> bool:
    """As a folder of runs with several seeds does. Only their paths then tell them apart."""
    return len({run.manifest["suite"] for run in runs}) < len(runs)
