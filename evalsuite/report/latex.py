"""Floats for `\\input`, which need booktabs and graphicx, and fit a page of one column or of two."""

import re
import unicodedata
from textwrap import wrap

from evalsuite.report.table import Cell, Table, one_line

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
# pdflatex stops at these. Unicode spells lambda without its b.
_MATH = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda") for letter in _GREEK
} | {"≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"}
_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "#$%&_{}"}
    | {sign: rf"\ensuremath{{\{name.title() if sign.isupper() else name}}}" for sign, name in _MATH.items()}
    | {
        "\N{MINUS SIGN}": r"\ensuremath{-}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        # After the end of a row, these two would be read as its arguments.
        "[": "{[}",
        "*": "{*}",
    }
)
# A wider float spans both columns. The usual column has 3.2 inches, and a little shrinking does no harm.
_COLUMN_INCHES = 3.6
_CHARACTER_INCHES, _GAP_INCHES = 0.06, 0.11  # in \small, and between two columns
_SHORTEST_HEADER_LINE = 10  # characters


def latex_table(table: Table, label: str, suite: str = "", intervals: bool = False) -> str:
    """`intervals` is for the scores. A difference always has its own."""
    table = table if intervals else table.without_score_intervals()
    widths = [max(len(one_line(cell)) for cell in column) for column in zip(*table.rows, strict=True)]
    headers = [
        wrap(
            one_line(name), max(width, _SHORTEST_HEADER_LINE), break_long_words=False, break_on_hyphens=False
        )
        for name, width in zip(table.header, widths, strict=True)
    ]
    inches = sum(
        max([width, *map(len, lines)]) * _CHARACTER_INCHES + _GAP_INCHES
        for width, lines in zip(widths, headers, strict=True)
    )
    sides = ["r" if numeric else "l" for numeric in table.numeric]
    header = [_stacked(lines, side) for lines, side in zip(headers, sides, strict=True)]
    top, *rows = (" & ".join(row) + r" \\" for row in (header, *(map(_cell, row) for row in table.rows)))
    title = f"{table.title}." if suite in table.title.lower() else f"{table.title} ({suite})."
    tabular = [
        rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}",
        *(r"\toprule", top, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
    ]
    body = [
        r"\setlength{\belowcaptionskip}{6pt}",
        _caption(" ".join([title, *table.notes, *table.best_notes]), f"tab:{label}"),
        r"\small\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.1}",
        _fitted("\n".join(tabular)),
    ]
    return _float("table", inches, body)


def latex_figure(file: str, caption: str, label: str, suite: str, inches: float) -> str:
    """`file` lies beside this one, wherever the paper keeps the two."""
    caption += "" if suite in caption.lower() else f" The suite is {suite}."
    folder = r"\ifx\CurrentFilePath\empty\else\CurrentFilePath/\fi"
    graphic = rf"\includegraphics{{{folder} {file}}}"
    return _float("figure", inches, [_fitted(graphic), _caption(caption, f"fig:{label}")])


def _float(kind: str, inches: float, body: list[str]) -> str:
    """With one column, a starred float is an ordinary one."""
    kind += "*" if inches > _COLUMN_INCHES else ""
    return "\n".join([rf"\begin{{{kind}}}[!htb]", r"\centering", *body, rf"\end{{{kind}}}%", ""])


def _caption(text: str, label: str) -> str:
    return rf"\caption{{{_text(text)}}}" + "\n" + rf"\label{{{label}}}"


def _fitted(box: str) -> str:
    """Shrunk to the line's width and the page's height, if it must be."""
    height = r"\resizebox*{!}{\ifdim\totalheight>.7\textheight.7\textheight\else\totalheight\fi}"
    width = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
    return f"{height}{{%\n{width}{{%\n{box}}}}}"


def _stacked(lines: list[str], side: str) -> str:
    text = r"\\".join(map(_text, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text


def _text(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", one_line(text).translate(_ESCAPES))


def _cell(cell: Cell) -> str:
    if isinstance(cell, str) or cell.value is None:
        return _text(str(cell))
    figure = re.sub(r"e-0?(\d+)", r"\\cdot10^{-\1}", cell.figure(cell.value).replace(",", "{,}"))
    figure = rf"\mathbf{{{figure}}}" if cell.best else figure
    spaced = cell.ends.replace(" ", r"\,")
    ends = rf"\,{{\scriptstyle{spaced}}}" if cell.interval else ""
    return f"{_text(cell.marks)}${figure}{_text(cell.unit)}{ends}$"
