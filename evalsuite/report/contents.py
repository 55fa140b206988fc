"""What a report says, in the order in which the terminal, the page and the Markdown file say it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.console import Console

from evalsuite.report.effective_length import Threshold
from evalsuite.report.formats import markdown, markdown_text, print_table
from evalsuite.report.remarks import remarks
from evalsuite.report.study import Study
from evalsuite.report.summary import summary_table
from evalsuite.report.table import Table, one_line
from evalsuite.report.tables import tables
from evalsuite.report.verdict import verdict


@dataclass(frozen=True)
class Contents:
    verdicts: Sequence[str]
    summary: Table
    tables: Mapping[Study, Sequence[Table]]

    @classmethod
    def of(cls, studies: Sequence[Study], threshold: Threshold | None) -> "Contents":
        verdicts = [paragraph for study in studies for paragraph in verdict(study)]
        return cls(verdicts, summary_table(studies), {study: tables(study, threshold) for study in studies})

    def print(self, out: Console) -> None:
        out.print("Verdict", style="bold underline")
        out.print("\n\n".join(map(one_line, self.verdicts)), soft_wrap=not out.is_terminal)
        for table in _printed([self.summary]):
            print_table(out, table)
        for study, its_tables in self.tables.items():
            out.print(f"\n{study.suite.name}", style="bold underline")
            for remark in remarks(study):
                out.print(one_line(remark))
            for table in _printed(its_tables):
                print_table(out, table)
            if study.is_crowded_sweep:
                titles = "; ".join(one_line(table.title) for table in its_tables if table.long)
                out.print(f"\nToo long to print, and written by --out: {titles}.", style="dim")

    def markdown(self) -> str:
        blocks = ["# Verdict", *map(markdown_text, self.verdicts), *map(markdown, _printed([self.summary]))]
        for study, its_tables in self.tables.items():
            blocks += [f"# {study.suite.name}", *map(markdown_text, remarks(study))]
            blocks += map(markdown, _printed(its_tables))
        return "\n\n".join(blocks) + "\n"


def _printed(found: Sequence[Table]) -> list[Table]:
    return [table for table in found if not (table.long or table.repeats)]
