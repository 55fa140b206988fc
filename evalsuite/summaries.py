"""Keeps a model's summaries, and LongPPL's key tokens, in the run folder: made again, they could differ."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

from evalsuite.data.files import parse_json, read_text
from evalsuite.errors import SuiteError
from evalsuite.samples import text_hash
from evalsuite.shapes import misfit

_Asked = TypeVar("_Asked")
_FILES = "[!.]*/texts.json"
_AT_ONCE = 256  # bounds what a kill can lose


def kept_summaries(
    run: Path,
    asked: Mapping[str, _Asked],
    write: Callable[[Sequence[_Asked]], Sequence[str]],
    kind: str = "summaries",
    at_once: int = _AT_ONCE,
) -> dict[str, str]:
    """The text under each key. Only those that the run folder lacks are written."""
    texts: dict[str, str] = {}
    read: set[Path] = set()
    folder = _folder(run, kind)
    while True:
        for file in sorted(set(folder.glob(_FILES)) - read):
            texts = _read(file, kind) | texts
            read.add(file)
        keys = list(islice((key for key in asked if key not in texts), at_once))
        if not keys:
            return texts
        batch = folder / text_hash(" ".join(keys))
        if batch / "texts.json" in read:
            raise SuiteError(f"{batch} lacks some of its {kind}; delete it to have them written again")
        _keep_first(batch, dict(zip(keys, write([asked[key] for key in keys]), strict=True)))


def stored_texts(run: Path, kind: str) -> dict[str, str]:
    """All that the run folder has. As above, the first file that has a key counts."""
    files = sorted(_folder(run, kind).glob(_FILES), reverse=True)
    return {key: text for file in files for key, text in _read(file, kind).items()}


def _folder(run: Path, kind: str) -> Path:
    return run / kind.replace(" ", "_")


def _read(file: Path, kind: str) -> dict[str, str]:
    try:
        texts = parse_json(read_text(file), file)
        if problem := misfit(texts, dict[str, str]):
            raise SuiteError(f"{file}: {problem}")
    except SuiteError as error:
        raise SuiteError(f"{error}. Delete {file.parent} to have its {kind} written again") from error
    return dict(texts)


def _keep_first(folder: Path, texts: Mapping[str, str]) -> None:
    """Shards write the same batch side by side. A folder, unlike a file, cannot be renamed over another."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            draft = Path(scratch, folder.name)
            draft.mkdir()
            (draft / "texts.json").write_text(json.dumps(texts), encoding="utf-8")
            draft.rename(folder)
    except OSError as error:
        if not (folder / "texts.json").is_file():
            raise SuiteError(f"cannot write {folder}: {error.strerror}") from error
