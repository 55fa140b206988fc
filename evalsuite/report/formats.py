"""A table for the terminal, Markdown and CSV. In each, a name or an output stays text."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from evalsuite.report.table import MARKS, Cell, Number, Table, one_line
from evalsuite.terminal import printable

_GAP = 3  # columns between two cells in the terminal


def print_table(out: Console, table: Table) -> None:
    """In several blocks of columns, if it is wider than the terminal."""
    lines = [list(map(one_line, row)) for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = table.numeric
    keys = list(range(table.keys))
    blocks = [keys.copy()]
    for index in range(table.keys, len(widths)):
        if blocks[-1] != keys and sum(widths[i] + _GAP for i in (*blocks[-1], index)) - 1 > out.width:
            blocks.append(keys.copy())
        blocks[-1].append(index)
    out.print(f"\n{one_line(table.title)}", style="bold")
    for block in blocks:
        shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
        for index in block:
            shown.add_column(
                Text(lines[0][index]), justify="right" if numeric[index] else "left", overflow="fold"
            )
        for line in lines[1:]:
            shown.add_row(*(Text(line[index]) for index in block))
        out.print(shown)
    for note in table.notes:
        out.print(one_line(note), style="dim")


def markdown_text(cell: Cell) -> str:
    if isinstance(cell, Number):
        return str(cell).replace("*", r"\*")
    return re.sub(r"[\\`*_\[\]<>|&~$#]|^[-+]|(?<=\d)[.)](?= )", r"\\\g<0>", one_line(cell))


def markdown(table: Table) -> str:
    header, *rows = (list(map(markdown_text, row)) for row in (table.header, *table.rows))
    lines = [header, ["--:" if numeric else "---" for numeric in table.numeric], *rows]
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n\n".join([f"## {markdown_text(table.title)}", grid, *map(markdown_text, table.notes)])


def as_csv(table: Table) -> str:
    """Numbers are unrounded. Their intervals, units and marks get columns of their own."""
    columns = [
        column
        for index, name in enumerate(table.header)
        for column in _csv_columns(name, [row[index] for row in table.rows])
    ]
    text = io.StringIO()
    csv.writer(text).writerows(zip(*columns, strict=True))
    return text.getvalue()


def _csv_columns(name: str, cells: Sequence[Cell]) -> Iterator[list[object]]:
    yield [_csv_text(name), *(cell.value if isinstance(cell, Number) else _csv_text(cell) for cell in cells)]
    numbers = [cell if isinstance(cell, Number) else None for cell in cells]
    if any(number and (number.interval or number.unit or number.marks) for number in numbers):
        extras: dict[str, list[object]] = {
            "low": [each.interval[0] if each and each.interval else "" for each in numbers],
            "high": [each.interval[1] if each and each.interval else "" for each in numbers],
            "unit": [each.unit if each else "" for each in numbers],
            "status": [_status(each.marks) if each else "" for each in numbers],
        }
        for suffix, values in extras.items():
            if any(value != "" for value in values):
                yield [_csv_text(f"{name} {suffix}"), *values]


def _status(marks: str) -> str:
    return " ".join(MARKS[mark].partition(":")[0] for mark in marks)


def _csv_text(text: str) -> str:
    """A spreadsheet would take text that starts so for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
