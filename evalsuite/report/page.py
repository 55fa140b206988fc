"""One HTML page that needs no other file and no network."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from evalsuite.report.disagreements import Disagreement
from evalsuite.report.table import Number, Table
from evalsuite.results import group_by
from evalsuite.terminal import printable

# A browser stays quick with about this many. Each task of each comparison gets an even share.
_MOST_DISAGREEMENTS, _FEWEST_OF_A_TASK = 4000, 10


@dataclass(frozen=True)
class Section:
    suite: str
    remarks: Sequence[str]
    tables: Sequence[Table]
    figures: Mapping[str, bytes]  # SVG, by caption
    disagreements: Sequence[Disagreement]

    @property
    def listed(self) -> list[Disagreement]:
        """The widest gaps of each comparison and task."""
        groups = group_by(self.disagreements, lambda each: (each.pair, each.record.task)).values()
        share = max(_MOST_DISAGREEMENTS // max(len(groups), 1), _FEWEST_OF_A_TASK)
        if len(self.disagreements) <= _MOST_DISAGREEMENTS:
            return list(self.disagreements)
        return sorted((each for group in groups for each in group[:share]), key=lambda each: -abs(each.gap))


def page(verdicts: Sequence[str], summary: Table, sections: Sequence[Section]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    environment.tests["figure"] = lambda cell: isinstance(cell, Number) and cell.value is not None
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    filled = environment.from_string(template).render(verdicts=verdicts, summary=summary, sections=sections)
    return printable(filled)
