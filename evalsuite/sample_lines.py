"""The lines of samples/*.jsonl, one for each record."""

import codecs
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints

from evalsuite.errors import SuiteError
from evalsuite.samples import Record
from evalsuite.shapes import misfit

log = logging.getLogger(__name__)

_SHAPES = get_type_hints(Record)
_FIELDS = list(_SHAPES)
_ALWAYS_WRITTEN = _FIELDS[: _FIELDS.index("score") + 1]
_COLLECTIONS = [name for name, shape in _SHAPES.items() if "[" in str(shape)]


def values_of(record: Record) -> dict[str, Any]:
    return {name: v for name, v in vars(record).items() if v is not None or name in _ALWAYS_WRITTEN}


def line_of(record: Record) -> str:
    return json.dumps(values_of(record)) + "\n"


def read_records(file: Path, newest: bool) -> Iterator[Record]:
    """A crash can leave a line cut off, or zeros or other bytes in its place. Such a line is left out."""
    try:
        lines = file.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    except OSError as error:
        raise SuiteError(f"cannot read {file}: {error.strerror}") from error
    damaged, forms = [], dict[object, list[str]]()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            values = json.loads(line.decode())
        except (ValueError, RecursionError):
            damaged.append(number)
            continue
        # Checking every line would take longer than parsing it, so one of each form is checked.
        if (names := forms.get(form := _form(values))) is None:
            if problem := _problem(values):
                raise SuiteError(f"{file}, line {number}: {problem}. Delete the line to have it run again")
            names = forms[form] = list(values)
        # A frozen dataclass would set its fields one by one. The records of a form share its names.
        record = object.__new__(Record)
        vars(record).update(zip(names, values.values(), strict=True))
        for name in values.keys() - _SHAPES.keys():
            del vars(record)[name]
        yield record
    # A kill cuts off the last line, and the next run has made up for that.
    if damaged and (newest or damaged != [len(lines)]):
        where = f"line {damaged[0]}" + f" and {len(damaged) - 1} more" * (len(damaged) > 1)
        log.warning("%s, %s: cut off or damaged, and left out.", file, where)


def _form(values: Any) -> object:
    """All that the shape of a line depends on: its names, its types, and the types inside its collections."""
    if type(values) is not dict:
        return None
    form = [*values, *map(type, values.values()), not values.get("error")]
    for name in _COLLECTIONS:
        if type(items := values.get(name)) is list:
            form.append(frozenset(map(type, items)))
        elif type(items) is dict:
            form.append(frozenset(map(type, items.values())))
    return tuple(form)


def _problem(values: Any) -> str | None:
    if not isinstance(values, dict) or not values.keys() >= set(_ALWAYS_WRITTEN):
        return f"a sample must have {', '.join(_ALWAYS_WRITTEN)}"
    if not values.get("error"):
        if values["score"] is None:
            return "the sample has no score"
        if not values["answers"] and None in (values.get("loss"), values.get("scored_tokens")):
            return "the sample has neither answers nor a loss over its scored_tokens"
    found = (misfit(value, _SHAPES.get(name, Any), name) for name, value in values.items())
    return next(filter(None, found), None)
