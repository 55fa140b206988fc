"""BABILong's files of samples and of predictions. A file's path tells its task and length."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from evalsuite.data.files import ROW_SUFFIXES, File, stem, suffix
from evalsuite.data.rows import Row, read_rows
from evalsuite.errors import SuiteError
from evalsuite.results import group_by
from evalsuite.samples import Record
from evalsuite.suites.babilong.tasks import LABELS, LENGTHS, TASKS, target_labels

log = logging.getLogger(__name__)

_SHARD = re.compile(r"-[0-9]+-of-[0-9]+$")


class Split(NamedTuple):
    """The rows of one task at one length."""

    task: str
    length: str
    setting: str  # the rest of a file's name, in which the authors' predictions say how they were prompted


def find_splits(files: Sequence[File]) -> dict[Split, list[File]]:
    """Each split's file, or its shards, in the order of tasks and lengths."""
    by_split = group_by(files, _split_of)
    for file in by_split.get(None, ()):
        log.warning("The path %s names no task and length, so it is left out.", file)
    splits = {split: shards for split, shards in by_split.items() if split}
    for split, shards in splits.items():
        names = {(str(file.parent), _SHARD.sub("", stem(file)), suffix(file)) for file in shards}
        if len(names) > 1 or len({stem(file) for file in shards}) < len(shards):
            raise SuiteError(
                f"both {shards[0]} and {shards[-1]} hold {split.task} at {split.length}; name only one"
            )
    order = sorted(splits, key=lambda split: (TASKS.index(split.task), LENGTHS.index(split.length)))
    return {split: splits[split] for split in order}


def _split_of(file: File) -> Split | None:
    """From qa1/4k.json, 4k/qa1-00000-of-00001.parquet or qa1_4k_<setting>.csv."""
    folder = Path(str(file)).absolute().parent.name.lower()
    name = _SHARD.sub("", stem(file)).lower()
    first, second, setting = (*name.split("_", 2), "", "")[:3]
    for task, length, rest in ((first, second, setting), (folder, name, ""), (name, folder, "")):
        if task in TASKS and length in LENGTHS and suffix(file) in ROW_SUFFIXES:
            return Split(task, length, rest)
    return None


def read_split(split: Split, shards: Sequence[File], field: str) -> list[tuple[Record, Row]]:
    """The rows also have `field`. They have no ids, and so are numbered."""
    rows = (row for file in shards for row in read_rows(file, [[field], ["question"], ["target"]]))
    return [(_record(split, index, row), row) for index, row in enumerate(rows)]


def _record(split: Split, index: int, row: Row) -> Record:
    target, question, labels = row.text("target").strip(), row.text("question").strip(), LABELS[split.task]
    if not set(target_labels(split.task, target)) <= set(labels):
        raise row.error(
            f"the target '{target[:40]}' is no answer of {split.task}, which has {'; '.join(labels)}"
        )
    if not question:
        raise row.error("'question' is empty")
    return Record(task=split.task, id=str(index), length=split.length, answers=[target], question=question)
