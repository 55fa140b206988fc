"""A run folder: manifest.json, and samples/*.jsonl appended as samples finish. See docs/formats.md."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

from evalsuite import __version__
from evalsuite.data.files import parse_json, read_text, write_atomically
from evalsuite.errors import SuiteError
from evalsuite.samples import NOT_RUN, Arm, Length, Record

log = logging.getLogger(__name__)

Source: TypeAlias = tuple[str, Length, str]
Identity: TypeAlias = tuple[Arm, Source]

FORMAT_VERSION = 1
_FIELDS = [field.name for field in fields(Record)]
_ALWAYS_WRITTEN = _FIELDS[: _FIELDS.index("score") + 1]
_REQUIRED = set(_ALWAYS_WRITTEN)
_KNOWN = {name: name for name in _FIELDS}  # so that all records share one string for each name


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._manifest_file = self.path / "manifest.json"
        self._own_file = self._new_file()

    def _new_file(self) -> Path:
        """For each process, and after a failed write: nothing is ever appended to a torn line."""
        return self.path / "samples" / f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(4).hex()}.jsonl"

    @property
    def exists(self) -> bool:
        return self._manifest_file.is_file() and "format_version" in self._read_manifest()

    def inner_runs(self) -> list["RunFolder"]:
        """A run of several suites has a folder for each, and may itself lie in a folder of runs."""
        files = (*self.path.glob("*/manifest.json"), *self.path.glob("*/*/manifest.json"))
        return [folder for file in sorted(files) if (folder := RunFolder(file.parent)).exists]

    def _read_manifest(self) -> dict[str, Any]:
        manifest = parse_json(read_text(self._manifest_file), self._manifest_file)
        return manifest if isinstance(manifest, dict) else {}

    def manifest(self) -> dict[str, Any]:
        if not self.exists:
            raise SuiteError(f"{self.path} is not a run folder: it has no manifest.json of ours")
        manifest = self._read_manifest()
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise SuiteError(f"{self._manifest_file} has format version {version}, not {FORMAT_VERSION}")
        if missing := {"suite", "scoring", "models"} - manifest.keys():
            raise SuiteError(f"{self._manifest_file} lacks {', '.join(sorted(missing))}")
        return self._with_declarations(manifest)

    def _declarations(self) -> dict[Path, dict[str, Any]]:
        found = {}
        for file in sorted(self.path.glob("declared/*.json")):
            # A process that was refused takes its own away.
            with suppress(FileNotFoundError):
                found[file] = parse_json(file.read_text(encoding="utf-8-sig"), file)
        return found

    def _with_declarations(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """Two processes that rewrite the manifest at once lose an update, but never a declaration."""
        for declaration in self._declarations().values():
            merge_settings(manifest, declaration["settings"])
        return manifest

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuses a setting that differs from what the folder's samples were run with."""
        # In this order, since another process may be making it a run folder just now.
        if (self._manifest_file.exists() or self._sample_files()) and not self.exists:
            raise SuiteError(f"{self.path} holds other files; name another --out folder")
        known = [self.manifest()] if self.exists else []
        for other in known + [each["settings"] for each in self._declarations().values()]:
            if conflicts := merge_settings(other, settings):
                raise SuiteError(
                    f"{self.path} holds a run with other settings: {'; '.join(conflicts)}. Name another --out"
                )

    def declare(
        self,
        settings: Mapping[str, Any],
        arms: Sequence[Arm],
        sources: Sequence[Source],
        models: Sequence[str] = (),
    ) -> None:
        """Binds the folder to the settings, and says which samples are to come, and which other `models`.

        Shared file systems lock badly. So each process first writes its declaration and then reads the
        others': of two that disagree, at least one sees the other, and withdraws.
        """
        content = json.dumps(
            {
                "longscore": __version__,
                "settings": settings,
                "models": models,
                "arms": arms,
                "samples": sources,
            }
        ).encode()
        file = self.path / "declared" / f"{hashlib.sha256(content).hexdigest()[:16]}.json"
        if is_new := not file.exists():
            write_atomically(file, content)
        try:
            self.check(settings)
        except SuiteError:
            if is_new:
                file.unlink(missing_ok=True)
            raise
        manifest = (
            self.manifest() if self.exists else self._with_declarations({"format_version": FORMAT_VERSION})
        )
        write_atomically(
            self._manifest_file, (json.dumps(manifest, indent=1, ensure_ascii=False) + "\n").encode()
        )

    def missing(self, records: Iterable[Record]) -> list[Identity]:
        """The samples that a command set out to run, and that are not among the records."""
        present = {record.identity for record in records}
        missing: dict[Identity, None] = {}
        for file, declaration in self._declarations().items():
            planned = (
                (Arm(*arm), tuple(source)) for arm in declaration["arms"] for source in declaration["samples"]
            )
            if own := dict.fromkeys(identity for identity in planned if identity not in present):
                log.warning("A command is unfinished. To give up its other samples, delete %s.", file)
                missing |= own
        return list(missing)

    def planned_records(self) -> list[Record]:
        """The records, and a failed one for each that is missing, so that no cell passes for complete.

        Methods are in the order in which they were named, not that in which they happened to finish.
        """
        if not (records := self.records()):
            raise SuiteError(f"{self.path} holds no samples yet")
        records += [
            Record(**arm._asdict(), task=task, length=length, id=id, error=NOT_RUN)
            for arm, (task, length, id) in self.missing(records)
        ]
        begun = self.manifest()["models"]
        announced = (model for each in self._declarations().values() for model in each.get("models", ()))
        if absent := [model for model in dict.fromkeys(announced) if model not in begun]:
            log.warning("%s lacks %s, which its command had not reached.", self.path, ", ".join(absent))
        named = (
            (model, method) for model, settings in begun.items() for method in settings.get("methods", ())
        )
        places = {name: place for place, name in enumerate(named)}
        return sorted(records, key=lambda record: places.get((record.model, record.scaling), len(places)))

    def append(self, record: Record) -> None:
        values = {
            name: value
            for name, value in vars(record).items()
            if value is not None or name in _ALWAYS_WRITTEN
        }
        try:
            self._own_file.parent.mkdir(exist_ok=True)
            with self._own_file.open("a", encoding="utf-8") as file:
                # ASCII only, so that a torn line cannot end inside a character.
                file.write(json.dumps(values) + "\n")
        except OSError as error:
            torn, self._own_file = self._own_file, self._new_file()
            raise SuiteError(f"cannot write {torn}: {error.strerror}. The same command resumes") from error

    def records(self) -> list[Record]:
        """Each sample once: its first result, or else its last failure."""
        files, found = self._sample_files(), dict[Identity, Record]()
        for record in (record for file in files for record in _read_records(file, newest=file == files[-1])):
            if found.setdefault(record.identity, record).error:
                found[record.identity] = record
        return list(found.values())

    def _sample_files(self) -> list[Path]:
        return [file for file in sorted(self.path.glob("samples/*.jsonl")) if file.stat().st_size]


def _read_records(file: Path, newest: bool) -> Iterator[Record]:
    lines = read_text(file).split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            values = parse_json(line, file, number)
        except SuiteError:
            if number < len(lines):
                raise
            if newest:
                log.warning("%s ends in a line that was cut off while it was written; it is left out.", file)
            return
        if not isinstance(values, dict) or not values.keys() >= _REQUIRED:
            raise SuiteError(f"{file}, line {number}: a sample must have {', '.join(_ALWAYS_WRITTEN)}")
        # A frozen dataclass sets its fields one by one, which would take longer than the parsing.
        record = object.__new__(Record)
        vars(record).update({_KNOWN[name]: value for name, value in values.items() if name in _KNOWN})
        yield record


def merge_settings(stored: dict[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Adds what is new to `stored`, and returns a phrase for each value that differs."""
    conflicts = []
    for name, value in json.loads(json.dumps(new)).items():
        known = stored.setdefault(name, value)
        if isinstance(known, dict) and isinstance(value, dict):
            conflicts += merge_settings(known, value)
        # Beside its hash, a text's path says only where it lay.
        elif known != value and not (name == "text" and "text_hash" in new):
            conflicts.append(f"{name} was {json.dumps(known)} and is now {json.dumps(value)}")
    return conflicts
