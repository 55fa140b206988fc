"""Rows of JSON lines, a JSON array, a CSV file or a hub data set, with checked access to their fields."""

import csv
import io
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from evalsuite.data import limits
from evalsuite.data.cells import Cells
from evalsuite.data.files import CSV_SUFFIXES, File, parse_json, read_bytes, read_text, suffix
from evalsuite.data.tables import field_name, read_table
from evalsuite.errors import SuiteError, first_line

HUB_PREFIX = "hf:"
_PARQUET_BATCH = 64  # rows
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row:
    """Field names are matched whatever their case. `place` says where the row is, for messages."""

    def __init__(self, values: object, place: str, index: int, cells: Cells | None = None) -> None:
        """`cells` are those of its CSV file, if it is from one."""
        if not isinstance(values, Mapping):
            raise SuiteError(f"{place}: expected an object with named fields, not {reprlib.repr(values)}")
        items = (item for value in values.values() for item in _listed(value))
        limits.check_text((item for item in items if isinstance(item, str)), f"{place}: the row")
        self._values = values
        self._keys = {field_name(name): name for name in values}
        self._cells = cells
        self.place = place
        self.index = index

    @property
    def id(self) -> str:
        return self.text("_id") if self.has("_id") else str(self.index)

    def has(self, name: str) -> bool:
        return self._get(name) is not None

    def value(self, name: str) -> Any:
        """A nested field, which a CSV cell holds as JSON."""
        value = self._required(name)
        if self._cells:
            with suppress(ValueError, RecursionError):
                parsed = json.loads(value)
                limits.check_nesting(parsed, self.place)
                return parsed
        return value

    def one_of(self, name: str, known: Sequence[str]) -> str:
        """The field's value as `known` spells it."""
        spellings = {value.lower(): value for value in known}
        if (found := self.text(name).strip().lower()) not in spellings:
            raise self.error(f"'{name}' should be one of {', '.join(known)}, not '{self.text(name)[:40]}'")
        return spellings[found]

    def first_field(self, *names: str) -> str:
        """The name that the row uses, of several spellings."""
        return next((name for name in names if self.has(name)), names[0])

    def text(self, name: str) -> str:
        return self._as_text(self._required(name), name)

    def label(self, name: str) -> str:
        """Text that an output is to match. A whole number that was stored as a float loses its ".0"."""
        value = self._required(name)
        return self._as_label(self._cells.plain(value, self._key(name)) if self._cells else value, name)

    def texts(self, name: str) -> list[str]:
        """A list of labels. A bare value counts as a list of one."""
        value = self._required(name)
        try:
            value = self._cells.parsed(value, self._key(name)) if self._cells else value
        except ValueError as error:
            raise self.error(f"'{name}' {error}") from error
        # SQuAD has a list of objects with one text each, and its copy on the hub one object with all.
        items = [
            item
            for each in _listed(value)
            for item in (_listed(each["text"]) if isinstance(each, Mapping) and "text" in each else [each])
        ]
        if not items or value == "":
            raise self.error(f"'{name}' is empty")
        return [self._as_label(item, name) for item in items]

    def answers(self, *names: str) -> list[str]:
        name = self.first_field(*names or ("answers", "answer"))
        if not all(map(str.strip, answers := self.texts(name))):
            raise self.error(f"'{name}' holds an empty answer, which any output would contain")
        return answers

    def integer(self, name: str) -> int:
        if (number := self.integer_if_any(name)) is None:
            raise self.error(f"'{name}' should be a whole number, not '{self.text(name)}'")
        return number

    def integer_if_any(self, name: str) -> int | None:
        # "1.000" may be a thousand, so only the ".0" of a float column is taken.
        text = str(self._get(name)).strip().removesuffix(".0")
        return int(text) if re.fullmatch(r"\d{1,100}", text) else None

    def error(self, problem: str) -> SuiteError:
        return SuiteError(f"{self.place}: {problem}")

    def _key(self, name: str) -> str:
        """The field's name as the row spells it."""
        return name if name in self._values else self._keys.get(field_name(name), name)

    def _get(self, name: str) -> Any:
        value = self._values.get(self._key(name))
        return None if _is_null(value) else value

    def _required(self, name: str) -> Any:
        if not self.has(name):
            raise self.error(f"'{name}' is missing or null; the row has {', '.join(self._values)}")
        return self._get(name)

    def _as_text(self, value: object, name: str) -> str:
        if not isinstance(value, str | int | float) or _is_null(value):
            raise self.error(f"'{name}' should hold text, not {reprlib.repr(value)}")
        if _SURROGATE.search(str(value)):
            raise self.error(f"'{name}' holds half of a surrogate pair, which is not a character")
        return str(value)

    def _as_label(self, value: object, name: str) -> str:
        text = self._as_text(value, name)
        return text.removesuffix(".0") if isinstance(value, float) else text


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_null(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)  # as pandas writes it


def read_rows(file: File, columns: Sequence[Sequence[str]]) -> list[Row]:
    """A CSV file's header is the first line that has, for each entry of `columns`, one of its names."""
    if suffix(file) == ".parquet":
        rows = list(_parquet_rows(file))
    elif suffix(file) in CSV_SUFFIXES:
        rows = _csv_rows(file, columns)
    else:
        rows = list(_json_rows(read_text(file), file))
    if not rows:
        raise SuiteError(f"{file}, line 1: the file has no rows")
    return rows


def rows_as_bytes(rows: Sequence[Mapping[str, Any]], file: File) -> bytes:
    """As CSV if that is the file's suffix, and otherwise as JSON lines."""
    if suffix(file) != ".csv":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    table = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    table.writeheader()
    table.writerows(rows)
    return text.getvalue().encode()


def read_hub_rows(source: str, revision: str | None, label_names: bool = False) -> Iterator[Row]:
    """`source` is hf:ID[:CONFIG[:SPLIT]]. The split defaults to test. `label_names` spells out classes."""
    import datasets

    name, config, split, *_ = *source.removeprefix(HUB_PREFIX).split(":", 2), "", ""
    try:
        rows = datasets.load_dataset(name, config or None, split=split or "test", revision=revision)
    except Exception as error:  # its errors share no base class
        raise SuiteError(f"cannot load {source} (hf:ID[:CONFIG[:SPLIT]]): {first_line(error)}") from error
    features = rows.features.items() if label_names else ()
    names = {name: kind.names for name, kind in features if isinstance(kind, datasets.ClassLabel)}
    for index, values in enumerate(rows):
        # A hidden label is -1.
        named = {name: labels[values[name]] if values[name] >= 0 else None for name, labels in names.items()}
        yield Row(values | named, f"{source}, row {index + 1}", index)


def _parquet_rows(file: File) -> Iterator[Row]:
    for index, values in enumerate(_parquet_values(file)):
        yield Row(values, f"{file}, row {index + 1}", index)


def _parquet_values(file: File) -> Iterator[object]:
    from pyarrow import ArrowException, BufferReader, parquet  # type: ignore[import-untyped]

    content, size = read_bytes(file), 0
    # Parquet is packed too. Only reading shows the size, as a value that repeats is stored once.
    limit = limits.UNPACKED_TOTAL_BYTES
    try:
        for batch in parquet.ParquetFile(BufferReader(content)).iter_batches(_PARQUET_BATCH):
            if (size := size + batch.nbytes) > limit:
                break
            yield from batch.to_pylist()
    except (OSError, ArrowException, ValueError, OverflowError) as error:
        raise SuiteError(f"cannot read {file} as Parquet: {first_line(error)}") from error
    limits.check_unpacked(size, file, limit, "split it")


def _json_rows(text: str, file: File) -> Iterator[Row]:
    if re.match(r"\s*\[", text):
        for index, values in enumerate(parse_json(text, file)):
            yield Row(values, f"{file}, item {index + 1}", index)
        return
    if re.match(r"\s*{\s*\n", text):  # one object, indented
        yield Row(parse_json(text, file), str(file), 0)
        return
    # Not splitlines: a string may hold U+2028 and its like.
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        yield Row(parse_json(line, file, number), f"{file}, line {number}", index)


def _csv_rows(file: File, columns: Sequence[Sequence[str]]) -> list[Row]:
    by_line = dict(read_table(file, columns))
    cells = Cells(file, list(by_line.values()))
    return [Row(by_line[line], f"{file}, line {line}", index, cells) for index, line in enumerate(by_line)]


def check_unique_ids(rows: Sequence[Row], id_of: Callable[[Row], str] = lambda row: row.id) -> None:
    seen: dict[str, Row] = {}
    for row in rows:
        if (first := seen.setdefault(id := id_of(row), row)) is not row:
            raise row.error(f"the _id '{id}' is already that of {first.place}")
