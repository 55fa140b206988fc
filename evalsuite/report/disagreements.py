"""The samples on which a method and its baseline score differently."""

from collections.abc import Iterator
from typing import NamedTuple

from evalsuite.report.pairing import Pair
from evalsuite.report.study import Study
from evalsuite.report.table import Cell, Number, Table
from evalsuite.samples import Record


class Disagreement(NamedTuple):
    pair: Pair
    record: Record
    baseline: Record

    @property
    def gap(self) -> float:
        return (self.record.score or 0) - (self.baseline.score or 0)


def disagreements(study: Study) -> list[Disagreement]:
    """The widest gaps first. A failed sample has no score to differ in, and a perplexity no output."""
    found = (
        Disagreement(pair, record, base)
        for pair in study.pairs
        for record, base in pair.samples
        if record.score != base.score and record.pred is not None and not (record.error or base.error)
    )
    return sorted(found, key=lambda each: -abs(each.gap))


def _outputs(record: Record, base: Record) -> list[str]:
    """Of several draws, the better side's best and the other side's worst."""
    sides = (max, min) if (record.score or 0) > (base.score or 0) else (min, max)
    return [
        choose(each.each_draw, key=lambda draw: draw.score or 0).pred or ""
        for choose, each in zip(sides, (record, base), strict=True)
    ]


def disagreement_table(found: list[Disagreement]) -> Table:
    def rows() -> Iterator[list[Cell]]:
        for pair, record, base in found:
            names = [pair.entry.label, pair.baseline.label, record.task, str(record.length or ""), record.id]
            texts = ["\n".join(record.answers), *_outputs(record, base)]
            yield [*names, Number(record.score), Number(base.score), *texts]

    header = ["method", "baseline", "task", "length", "id", "score", "baseline score", "answers"]
    return Table(
        "disagreements", "Disagreements", [*header, "output", "baseline output"], list(rows()), long=True
    )
