"""Finds files under the paths that a user names; reads them, zipped or gzipped too; writes them whole."""

import gzip
import io
import json
import logging
import os
import tempfile
import tomllib
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from evalsuite.data import limits
from evalsuite.errors import SuiteError, closest, first_line

log = logging.getLogger(__name__)

File: TypeAlias = Path | zipfile.Path
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
ROW_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")
_MACOS_LITTER = (".DS_Store", "._", "__MACOSX")


def _is_gzipped(file: File) -> bool:
    return file.name.lower().endswith(".gz")


def _unpacked_name(file: File) -> PurePath:
    return PurePath(file.name[: -len(".gz")] if _is_gzipped(file) else file.name)


def suffix(file: File) -> str:
    """That of a.JSONL.gz is .jsonl, and its stem is a."""
    return _unpacked_name(file).suffix.lower()


def stem(file: File) -> str:
    return _unpacked_name(file).stem


@contextmanager
def _reading(file: File | str) -> Iterator[None]:
    """Turns what the file system and the archive libraries raise into one message."""
    try:
        yield
    except (SuiteError, MemoryError):
        raise
    except OSError as error:
        raise SuiteError(f"cannot read {file}: {error.strerror or error}") from error
    except RuntimeError as error:  # zipfile's, for a password or a compression that it lacks
        cause = "it is encrypted" if "encrypted" in str(error) else first_line(error)
        raise SuiteError(f"cannot read {file}: {cause}; unpack it first") from error
    except Exception as error:  # the decompressors' errors share no base class
        raise SuiteError(f"cannot read {file}: the archive is damaged ({first_line(error)})") from error


def read_bytes(file: File) -> bytes:
    """Unpacked."""
    with _reading(file):
        content = _member_bytes(file) if isinstance(file, zipfile.Path) else file.read_bytes()
        if not _is_gzipped(file):
            return content
        with gzip.open(io.BytesIO(content)) as stream:
            # gzip stores no size that can be relied on. Seeking finds it, and keeps nothing in memory.
            size = stream.seek(limits.UNPACKED_FILE_BYTES + 1)
            limits.check_unpacked(size, file, limits.UNPACKED_FILE_BYTES)
            stream.seek(0)
            return stream.read()


def _member_bytes(member: zipfile.Path) -> bytes:
    size = member.root.getinfo(member.at).file_size
    limits.check_unpacked(size, member, limits.UNPACKED_FILE_BYTES)
    with member.open("rb") as stream:
        return stream.read(size)  # with no size, zipfile would unpack past the one that the zip states


def read_text(file: File) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(read_bytes(file)), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SuiteError(
            f"{file}, line {line}: it is not UTF-8 ({error.reason}); save it as UTF-8"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise SuiteError(
            f"{file}, line {line}: it holds NUL bytes, so it is not UTF-8 text; save it as UTF-8"
        )
    if not text.strip():
        raise SuiteError(f"{file}, line 1: the file is empty")
    return text


def read_prose(file: File) -> str:
    """Text that goes to a tokenizer as it is. JSON's lines have no limit, as one may hold all the rows."""
    text = read_text(file)
    for number, line in enumerate(text.split("\n"), 1):
        if 4 * len(line) > limits.TEXT_BYTES:  # a character has at most four bytes
            limits.check_text([line], f"{file}, line {number}: it")
    return text


def read_toml(path: str) -> dict[str, Any]:
    text = read_text(Path(path).expanduser())
    try:
        values = tomllib.loads(text)
    except ValueError as error:  # not only TOMLDecodeError: int() refuses thousands of digits
        raise SuiteError(f"{path} is not TOML: {error}") from error
    except RecursionError as error:
        raise limits.too_deep(path) from error
    limits.check_nesting(values, path)
    return values


def parse_json(text: str, file: File | str, first_line: int = 1) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        cause = error.msg.removesuffix(" at")
        raise SuiteError(
            f"{file}, line {line}: not valid JSON, or cut off ({cause} at column {error.colno})"
        ) from error
    except ValueError as error:
        raise SuiteError(f"{file}, line {first_line}: a number has too many digits; quote it") from error
    except RecursionError as error:
        raise limits.too_deep(f"{file}, line {first_line}") from error
    if text.count("[") + text.count("{") > limits.NESTING:  # counting is far quicker than the check
        limits.check_nesting(value, f"{file}, line {first_line}")
    return value


def list_files(paths: Sequence[str]) -> list[File]:
    """In the order named, and by name within a folder."""
    files: list[File] = []
    for name in paths:
        path = Path(os.path.expanduser(name))  # Path.expanduser raises for an unknown user
        if not name:
            raise SuiteError("a path is empty; is a shell variable unset?")
        with _reading(name):
            if not path.exists():
                raise SuiteError(f"{name} does not exist")
            found = list(_walk(_open_zip(path) if path.is_file() and path.suffix.lower() == ".zip" else path))
        if not found:
            raise SuiteError(f"{name} holds no files")
        files += found
    return list({str(file): file for file in files}.values())


def _open_zip(path: Path) -> zipfile.Path:
    archive = zipfile.ZipFile(path)
    limits.check_unpacked(
        sum(each.file_size for each in archive.infolist()), path, limits.UNPACKED_TOTAL_BYTES
    )
    for name, count in Counter(archive.namelist()).items():
        # zipfile.Path would not list these.
        if not name.endswith("/") and (count > 1 or "" in name.split("/")):
            raise SuiteError(f"{path} holds {name} twice, or under an irregular path; unpack it first")
    return zipfile.Path(archive)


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


def _walk(entry: File, above: tuple[Path, ...] = ()) -> Iterator[File]:
    if not entry.is_dir():
        yield entry
        return
    if isinstance(entry, Path):
        if entry.resolve() in above:
            raise SuiteError(f"{entry} links back to a folder that holds it; remove the link")
        above += (entry.resolve(),)
    children: list[File] = [child for child in entry.iterdir() if not child.name.startswith(_MACOS_LITTER)]
    for child in sorted(children, key=lambda child: child.name):
        if child.name.startswith("."):
            log.warning("%s is hidden, and is left out.", child)
        else:
            yield from _walk(child, above)


def row_files(paths: Sequence[str]) -> list[File]:
    files, known = list_files(paths), ", ".join(ROW_SUFFIXES)
    if not (kept := [file for file in files if suffix(file) in ROW_SUFFIXES]):
        raise SuiteError(f"{', '.join(paths)} holds no file of rows: {known}")
    for file in files:
        if suffix(file) not in ROW_SUFFIXES:
            log.warning("%s is no file of rows (%s), and is left out.", file, known)
    return kept


def write_atomically(file: Path, content: bytes) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=".") as scratch:
            (Path(scratch) / file.name).write_bytes(content)
            (Path(scratch) / file.name).replace(file)
    except OSError as error:
        raise SuiteError(f"cannot write {file}: {error.strerror}") from error
