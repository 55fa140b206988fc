"""A table as every format gets it: text, and numbers that are still numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from evalsuite.report.inference import Difference, Score
from evalsuite.report.metrics import is_divergence, is_perplexity
from evalsuite.terminal import printable

MARKS = {
    "*": "partial: over fewer tasks than the benchmark defines for it",
    "?": "incomplete: samples that failed, have not run or have no output were left out",
    "^": "sequential: on the samples of the last look of --settle that all its cells reached, and allowing "
    "for every look",
}
TO_SETTLE = "n to settle"
_TO_SETTLE_NOTE = f" The {TO_SETTLE} is how many samples would give 80% power for a difference of this size."
_BEST_NOTE = "Bold is the best among comparable scores, and its lead may be within noise."


@dataclass(frozen=True)
class Number:
    value: float | None  # None where no sample finished
    style: str = ",.0f"
    unit: str = ""
    interval: tuple[float, float] | None = None
    marks: str = ""
    why_empty: str = ""
    is_score: bool = False
    best: bool = False  # among the scores that it competes with

    def figure(self, value: float) -> str:
        return format(value, self.style)

    @property
    def point(self) -> str:
        return self.why_empty if self.value is None else f"{self.marks}{self.figure(self.value)}{self.unit}"

    @property
    def ends(self) -> str:
        return f"[{', '.join(map(self.figure, self.interval))}]" if self.interval else ""

    def __str__(self) -> str:
        return f"{self.point} {self.ends}".rstrip()


Cell: TypeAlias = str | Number


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    keys: int = 1  # the leading columns, which name a row
    long: bool = False  # too long to read: it is written as CSV and put on the page, but not printed
    repeats: bool = False  # another table has its figures, so it is only written as CSV and LaTeX

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(cell, Number) for cell in column) for column in zip(*self.rows, strict=True)]

    @property
    def _numbers(self) -> list[Number]:
        return [cell for row in self.rows for cell in row if isinstance(cell, Number)]

    @property
    def notes(self) -> list[str]:
        numbers = self._numbers
        intervals = "With 95% intervals. " * any(each.is_score and each.interval for each in numbers)
        note = self.note + _TO_SETTLE_NOTE * (TO_SETTLE in self.header)
        used = {mark for number in numbers for mark in number.marks}
        marks = (f"{mark} {MARKS[mark]}." for mark in MARKS if mark in used)
        return [*filter(None, [(intervals + note).strip()]), *marks]

    @property
    def best_notes(self) -> list[str]:
        """For the formats that have bold type."""
        return [_BEST_NOTE] * any(number.best for number in self._numbers)

    def without_score_intervals(self) -> "Table":
        def bare(cell: Cell) -> Cell:
            return replace(cell, interval=None) if isinstance(cell, Number) and cell.is_score else cell

        return replace(self, rows=[list(map(bare, row)) for row in self.rows])

    def without_empty_columns(self) -> "Table":
        kept = [index for index in range(len(self.header)) if any(row[index] != "" for row in self.rows)]
        header = [self.header[i] for i in kept]
        rows = [[row[i] for i in kept] for row in self.rows]
        keys = sum(index < self.keys for index in kept)
        return replace(self, header=header, rows=rows, keys=keys)


def score_cell(score: Score | None) -> Cell:
    if score is None:
        return ""
    result = score.result
    marks = "*" * bool(result.partial) + "?" * result.incomplete + "^" * (score.looks > 1)
    style = ".4f" if is_divergence(result) else ".2f" if is_perplexity(result) else ".1f"
    value = result.score if result.n else None
    return Number(value, style, "", score.interval, marks, result.why_empty, is_score=True)


def difference_cell(difference: Difference | None) -> Cell:
    if difference is None:
        return ""
    result = difference.result
    marks = "*" * bool(result.partial) + "?" * difference.incomplete
    marks += "^" * bool(difference.spread and difference.spread.looks > 1)
    unit = "%" if is_perplexity(result) else ""
    value = difference.value if result.n else None
    style = "+z.4f" if is_divergence(result) else "+z.1f"
    return Number(value, style, unit, difference.interval, marks, result.why_empty)


def one_line(cell: Cell) -> str:
    return printable(str(cell)).replace("\n", r"\n").replace("\t", r"\t")
