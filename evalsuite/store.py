"""A run folder: manifest.json, and samples/*.jsonl appended as samples finish. See docs/formats.md."""

import hashlib
import json
import os
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsuite import __version__
from evalsuite.data.files import parse_json, read_text, write_atomically
from evalsuite.errors import SuiteError
from evalsuite.looks import Schedule, Stops
from evalsuite.manifest import (
    FORMAT_VERSION,
    NewerFormat,
    conflicts,
    copied,
    merge_settings,
    read_declaration,
    read_manifest,
    read_stops,
)
from evalsuite.roster import Roster
from evalsuite.sameness import paths_of
from evalsuite.sample_lines import line_of, read_records
from evalsuite.samples import Arm, Record, Source
from evalsuite.stored_run import NOT_ONE_RUN, StoredRun

__all__ = ["FORMAT_VERSION", "RunFolder", "Source"]

# Hidden names are never ours: macOS puts a `._` file beside each file that it copies.
_DECLARATIONS, _SAMPLES = "declared/[!.]*.json", "samples/[!.]*.jsonl"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._manifest_file = self.path / "manifest.json"
        self._own_file = self._new_file()
        self._declared: dict[Path, dict[str, Any]] = {}

    def _new_file(self) -> Path:
        """For each process, and after a failed write: nothing is ever appended to a torn line."""
        return self.path / "samples" / f"{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(4).hex()}.jsonl"

    @property
    def exists(self) -> bool:
        if any(self.path.glob(_DECLARATIONS)):
            return True
        file = self._manifest_file
        manifest = parse_json(read_text(file), file) if file.is_file() else None
        return isinstance(manifest, dict) and "format_version" in manifest

    def inner_runs(self, deep: bool = True) -> list["RunFolder"]:
        """A run of several suites has a folder for each, and may itself lie in a folder of runs."""
        places = ("[!.]*", "[!.]*/[!.]*") if deep else ("[!.]*",)
        patterns = (f"{place}/{name}" for place in places for name in ("manifest.json", "declared"))
        paths = {found.parent for pattern in patterns for found in self.path.glob(pattern)}
        return [folder for path in sorted(paths) if (folder := RunFolder(path)).exists]

    def runs(self) -> list["RunFolder"]:
        """Itself with the suites that were added to it later, or else the runs inside it."""
        if not self.exists:
            return self.inner_runs()
        inner = self.inner_runs(deep=False)
        return [self, *(each for each in inner if each.path.name == each.manifest()["suite"])]

    def manifest(self) -> dict[str, Any]:
        """With what the declarations add: two processes that rewrite the file at once lose an update."""
        if not self.exists:
            raise SuiteError(f"{self.path} is not a run folder: it has no manifest.json of ours")
        manifest, declarations = self._known_settings()
        for file, declaration in declarations.items():
            if found := merge_settings(manifest, declaration["settings"]):
                raise SuiteError(f"{file} is of a run with other settings: {'; '.join(found)}. {NOT_ONE_RUN}")
        return manifest

    def _known_settings(self) -> tuple[dict[str, Any], dict[Path, dict[str, Any]]]:
        """The manifest as its file has it, and the declarations, from which it can be made again."""
        declarations = self._declarations()
        if not self._manifest_file.exists():
            return {"format_version": FORMAT_VERSION}, declarations
        try:
            return read_manifest(self._manifest_file), declarations
        except SuiteError as error:
            if isinstance(error, NewerFormat) or not declarations:
                raise
            raise SuiteError(f"{error}. Delete it: the files in declared/ hold the same settings") from error

    def _declarations(self) -> dict[Path, dict[str, Any]]:
        """Each is read once, since it is named by a hash of its content."""
        found = {}
        for file in self.declaration_files():
            try:
                found[file] = self._declared.get(file) or read_declaration(file)
            except NewerFormat:
                raise
            except SuiteError as error:
                # A process that was refused takes its own away.
                if file.exists():
                    raise SuiteError(f"{error}. Delete it, and run its command again") from error
        self._declared = found
        return found

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuses a setting that differs from what the folder's samples were run with."""
        # In this order, since another process may be making it a run folder just now.
        if (self._manifest_file.exists() or self.sample_files()) and not self.exists:
            raise SuiteError(f"{self.path} holds other files; name another --out folder")
        manifest, declarations = self._known_settings()
        others = [manifest, *(each["settings"] for each in declarations.values())]
        names = {name for other in others for name in other.get("models", ())}
        models = {_as_spelled_in(names, name): model for name, model in settings["models"].items()}
        for other in others:
            if found := conflicts(other, {**settings, "models": models}):
                edited = [each.partition(" was ")[0] for each in found if "(source " in each]
                redo = (
                    f", or first run `longscore remove {shlex.join([str(self.path), '--scaling', *edited])}`"
                )
                raise SuiteError(
                    f"{self.path} holds a run with other settings: {'; '.join(found)}. Name another --out"
                    + redo * (len(edited) == len(found))
                )

    def declare(
        self,
        settings: Mapping[str, Any],
        arms: Sequence[Arm],
        roster: Roster,
        models: Sequence[str] = (),
        schedule: Schedule | None = None,
        draws: int = 1,
    ) -> Path:
        """Binds the folder to the settings, and says which samples are to come, and which other `models`.

        With a `schedule`, they may stop early. Returns the declaration's file.

        Shared file systems lock badly. So each process first writes its declaration and then reads the
        others': of two that disagree, at least one sees the other, and withdraws.
        """
        content = json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "longscore": __version__,
                "settings": settings,
                "models": models,
                "arms": arms,
                **roster.as_json(),
                **({"settle": {"seed": schedule.seed, "margin": schedule.margin}} if schedule else {}),
                **({"draws": draws} if draws > 1 else {}),
            }
        ).encode()
        file = self.declaration_file(content)
        if is_new := not file.exists():
            write_atomically(file, content)
        try:
            self.check(settings)
        except SuiteError:
            if is_new:
                file.unlink(missing_ok=True)
            raise
        # Another's declaration that disagrees with the rest is about to be withdrawn, and is no error here.
        manifest, declarations = self._known_settings()
        for other in (settings, *(each["settings"] for each in declarations.values())):
            if not conflicts(manifest, other):
                merge_settings(manifest, other)
        self.write_manifest(manifest)
        return file

    def declaration_file(self, content: bytes) -> Path:
        return self.path / "declared" / f"{hashlib.sha256(content).hexdigest()[:16]}.json"

    def declaration_files(self) -> list[Path]:
        return sorted(self.path.glob(_DECLARATIONS))

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        write_atomically(
            self._manifest_file, (json.dumps(manifest, indent=1, ensure_ascii=False) + "\n").encode()
        )

    def keep_stops(self, declaration: Path, stops: Stops) -> None:
        """Says which of the samples that a command declared it will not need."""
        rows = [(method, *cell, samples) for (method, cell), samples in stops.items()]
        write_atomically(self.path / "stops" / declaration.name, json.dumps(rows).encode())

    def append(self, record: Record) -> None:
        try:
            self._own_file.parent.mkdir(exist_ok=True)
            with self._own_file.open("a", encoding="utf-8") as file:
                file.write(line_of(record))
        except OSError as error:
            torn, self._own_file = self._own_file, self._new_file()
            raise SuiteError(f"cannot write {torn}: {error.strerror}. The same command resumes") from error

    def read(self, command: Mapping[str, Any] | None = None) -> StoredRun:
        """`command` are the settings of a command, whose names for a model or method then come first."""
        # The samples first: whoever wrote one had declared its settings by then.
        files = self.sample_files()
        records = [record for file in files for record in read_records(file, newest=file == files[-1])]
        manifest = self.manifest()
        if command:
            stored, manifest = manifest, copied(command)
            merge_settings(manifest, stored)
        stop_files = {each: self.path / "stops" / each.name for each in self._declared}
        stops = {each: read_stops(file) for each, file in stop_files.items() if file.is_file()}
        return StoredRun(self.path, manifest, self._declared, records, stops)

    def records(self) -> list[Record]:
        return list(self.read().records.values())

    def planned_records(self) -> list[Record]:
        return self.read().planned_records()

    def sample_files(self) -> list[Path]:
        return [file for file in sorted(self.path.glob(_SAMPLES)) if file.is_file() and file.stat().st_size]


def _as_spelled_in(names: Collection[str], name: str) -> str:
    """So that `./dir/` is held to the settings of `dir`. Links are not followed: one may have been moved."""
    paths = paths_of(name, os.path.abspath)
    others = (each for each in names if paths_of(each, os.path.abspath) == paths)
    return name if name in names else min(others, default=name)
