"""Writes a report's folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from evalsuite.data.files import write_atomically
from evalsuite.report.canvas import paper_style
from evalsuite.report.contents import Contents
from evalsuite.report.disagreements import disagreement_table, disagreements
from evalsuite.report.figures import figures
from evalsuite.report.formats import as_csv
from evalsuite.report.latex import latex_figure, latex_table
from evalsuite.report.page import Section, page
from evalsuite.report.remarks import remarks
from evalsuite.report.study import Study
from evalsuite.report.table import Table


def write_report(out: Path, contents: Contents, formats: Sequence[str], intervals: bool) -> None:
    """`formats` are those of the figures. `intervals` is for the scores in LaTeX."""
    _write_table(out / "tables", contents.summary, "", intervals)
    sections = []
    for study, tables in contents.tables.items():
        differing = disagreements(study)
        for table in [*tables, disagreement_table(differing)]:
            _write_table(out / "tables", table, study.suite.name, intervals)
        pictures = _write_figures(out / "figures", study, formats)
        sections.append(Section(study.suite.name, remarks(study), tables, pictures, differing))
    write_atomically(out / "report.md", contents.markdown().encode())
    write_atomically(out / "report.html", page(contents.verdicts, contents.summary, sections).encode())


def _stem(suite: str, name: str) -> str:
    """Of a file, and its label in LaTeX. The name may hold a task's."""
    return re.sub(r"[^\w-]+", "_", f"{suite}-{name}" if suite else name)


def _write_table(folder: Path, table: Table, suite: str, intervals: bool) -> None:
    stem = _stem(suite, table.name)
    write_atomically(folder / f"{stem}.csv", as_csv(table).encode())
    if not table.long:
        write_atomically(folder / f"{stem}.tex", latex_table(table, stem, suite, intervals).encode())


def _write_figures(folder: Path, study: Study, formats: Sequence[str]) -> dict[str, bytes]:
    """Returns each as SVG, by its caption."""
    pictures = {}
    with paper_style():
        for picture in figures(study):
            stem = _stem(study.suite.name, picture.name)
            rendered = {format: picture.render(format) for format in dict.fromkeys(["svg", *formats])}
            pictures[picture.caption] = rendered["svg"]
            for format in formats:
                write_atomically(folder / f"{stem}.{format}", rendered[format])
            if "pdf" in formats:
                source = latex_figure(
                    f"{stem}.pdf", picture.caption, stem, study.suite.name, picture.bounds.width
                )
                write_atomically(folder / f"{stem}.tex", source.encode())
    return pictures
