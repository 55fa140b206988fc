"""A run folder: manifest.json, and samples/*.jsonl appended as samples finish. See docs/formats.md."""

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from evalsuite.data.downloads import write_atomically
from evalsuite.data.files import parse_json, read_text
from evalsuite.errors import SuiteError
from evalsuite.samples import Record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FIELDS = [field.name for field in fields(Record)]
_ALWAYS_WRITTEN = _FIELDS[: _FIELDS.index("score") + 1]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._manifest_file = self.path / "manifest.json"
        # A file for each process: nothing is ever appended to a line that a kill has torn.
        self._own_file = (
            self.path / "samples" / f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(4).hex()}.jsonl"
        )

    @property
    def exists(self) -> bool:
        return self._manifest_file.is_file() and "format_version" in self._read_manifest()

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
        return manifest

    def declare(self, settings: Mapping[str, Any]) -> None:
        """Adds to the manifest, and refuses a setting that differs from what its samples were run with."""
        if not self.exists and (self._manifest_file.exists() or self._sample_files()):
            raise SuiteError(f"{self.path} holds other files; name another --out folder")
        manifest = self.manifest() if self.exists else {}
        # A model that failed before its first sample binds nothing.
        if run := {record.model for record in self.records()}:
            manifest["models"] = {name: own for name, own in manifest["models"].items() if name in run}
        else:
            manifest = {"format_version": FORMAT_VERSION}
        if conflicts := list(_merge(manifest, json.loads(json.dumps(settings)))):
            raise SuiteError(
                f"{self.path} holds a run with other settings: {'; '.join(conflicts)}. Name another --out"
            )
        write_atomically(
            self._manifest_file, (json.dumps(manifest, indent=1, ensure_ascii=False) + "\n").encode()
        )

    def append(self, record: Record) -> None:
        values = {
            name: value
            for name, value in asdict(record).items()
            if value is not None or name in _ALWAYS_WRITTEN
        }
        try:
            self._own_file.parent.mkdir(exist_ok=True)
            with self._own_file.open("a", encoding="utf-8") as file:
                # ASCII only, so that a torn line cannot end inside a character.
                file.write(json.dumps(values) + "\n")
        except OSError as error:
            raise SuiteError(
                f"cannot write {self._own_file}: {error.strerror}. The same command resumes"
            ) from error

    def records(self) -> list[Record]:
        """Each sample once."""
        found = {record.identity: record for file in self._sample_files() for record in _read_records(file)}
        return list(found.values())

    def _sample_files(self) -> list[Path]:
        return [file for file in sorted(self.path.glob("samples/*.jsonl")) if file.stat().st_size]


def _read_records(file: Path) -> Iterator[Record]:
    lines = read_text(file).split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            values = parse_json(line, file, number)
        except SuiteError:
            if number < len(lines):
                raise
            log.warning("%s ends in a line that was cut off while it was written; it is left out.", file)
            return
        if not isinstance(values, dict) or not values.keys() >= set(_ALWAYS_WRITTEN):
            raise SuiteError(f"{file}, line {number}: a sample must have {', '.join(_ALWAYS_WRITTEN)}")
        yield Record(**{name: values[name] for name in _FIELDS if name in values})


def _merge(stored: dict[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Adds what is new to `stored`, and yields a phrase for each value that differs."""
    for name, value in new.items():
        known = stored.setdefault(name, value)
        if isinstance(known, dict) and isinstance(value, dict):
            yield from _merge(known, value)
        elif known != value:
            yield f"{name} was {json.dumps(known)} and is now {json.dumps(value)}"
