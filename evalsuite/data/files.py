"""Finds files under the paths that a user names, zips included; reads them as text; writes them whole."""

import json
import logging
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from evalsuite.errors import SuiteError, closest

log = logging.getLogger(__name__)

File: TypeAlias = Path | zipfile.Path
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
ROW_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")


def suffix(file: File) -> str:
    return PurePath(file.name).suffix.lower()


def stem(file: File) -> str:
    return PurePath(file.name).stem


def read_text(file: File) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SuiteError(
            f"{file}, line {line}: it is not UTF-8 ({error.reason}); save it as UTF-8"
        ) from error
    except OSError as error:
        raise SuiteError(f"cannot read {file}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error) as error:
        raise SuiteError(f"cannot read {file}: the zip is damaged ({error})") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SuiteError(
            f"{file}, line {line}: it holds NUL bytes, so it is not UTF-8 text; save it as UTF-8"
        )
    if not text.strip():
        raise SuiteError(f"{file}, line 1: the file is empty")
    return text


def parse_json(text: str, file: File | str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        cause = error.msg.removesuffix(" at")
        raise SuiteError(
            f"{file}, line {line}: not valid JSON, or cut off ({cause} at column {error.colno})"
        ) from error


def list_files(paths: Sequence[str]) -> list[File]:
    """In the order named, and by name within a folder. Hidden files are passed over."""
    files: list[File] = []
    for name in paths:
        path = Path(name).expanduser()
        if not name:
            raise SuiteError("a path is empty; is a shell variable unset?")
        if not path.exists():
            raise SuiteError(f"{name} does not exist")
        try:
            found = list(_walk(zipfile.Path(path) if path.is_file() and suffix(path) == ".zip" else path))
        except (OSError, zipfile.BadZipFile) as error:
            raise SuiteError(f"cannot read {name}: {error}") from error
        if not found:
            raise SuiteError(f"{name} holds no files")
        files += found
    return list({str(file): file for file in files}.values())


def match_tasks(files: Sequence[File], stems: Mapping[str, str | None]) -> dict[str, File]:
    """Each task's file. `stems` gives the task for a lower-case stem, or None for a known file of no use."""
    matched: dict[str, File] = {}
    for file in files:
        name = stem(file).lower()
        if name not in stems or suffix(file) not in ROW_SUFFIXES:
            log.warning("%s matches no task, and is left out.%s", file, closest(name, stems.keys() - {name}))
        elif task := stems[name]:
            if task in matched:
                raise SuiteError(f"both {matched[task]} and {file} hold the task {task}; keep one")
            matched[task] = file
    return matched


def _walk(entry: File) -> Iterator[File]:
    if not entry.is_dir():
        yield entry
        return
    children: list[File] = [
        child for child in entry.iterdir() if not child.name.startswith((".", "__MACOSX"))
    ]
    for child in sorted(children, key=lambda child: child.name):
        yield from _walk(child)


def row_files(paths: Sequence[str]) -> list[File]:
    if not (files := [file for file in list_files(paths) if suffix(file) in ROW_SUFFIXES]):
        raise SuiteError(f"{', '.join(paths)} holds no file of rows: {', '.join(ROW_SUFFIXES)}")
    return files


def write_atomically(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as scratch:
            (Path(scratch) / file.name).write_bytes(content)
            (Path(scratch) / file.name).replace(file)
    except OSError as error:
        raise SuiteError(f"cannot write {file}: {error.strerror}") from error
