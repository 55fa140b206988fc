"""Splits a CSV or TSV file into its header and its rows of cells."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Mapping, Sequence

from evalsuite.data.files import File, read_text, suffix
from evalsuite.errors import SuiteError

log = logging.getLogger(__name__)

_HEADER_WITHIN = 20  # lines
_QUOTING = "A cell that starts with a quote must be put in quotes, with its own quotes doubled"


def field_name(name: str) -> str:
    """The one spelling under which a field is looked up."""
    return name.strip().lower().replace(" ", "_")


def has_column(file: File, name: str) -> bool:
    lines = read_text(file).split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    return any(field_name(cell.strip('" ')) == name for line in lines for cell in re.split("[,;\t|]", line))


def read_table(file: File, columns: Sequence[Sequence[str]]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line, and its cells by the names in the header."""
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(read_text(file)).readlines()
    header_line, delimiter, header = _find_header(lines, file, columns)
    named = [field_name(name) for name in header if name]
    if len(set(named)) < len(named):
        raise SuiteError(f"{file}, line {header_line}: two columns have the same name")
    # A space after each separator is padding only if the header has it too: in an output it can matter.
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    reader = csv.reader(lines[header_line:], delimiter=delimiter, strict=True, skipinitialspace=padded)
    last, long_rows = header_line, {}
    try:
        for cells in reader:
            first, last = last + 1, header_line + reader.line_num
            if not "".join(cells).strip() or cells == header:
                continue
            if len(cells) < len(named) or "".join(cells[len(header) :]).strip():
                raise SuiteError(
                    f"{file}, line {first}: it has {len(cells)} cells, and the header has {len(header)}"
                )
            if last > first:
                long_rows[first, last] = lines[first - 1 : last]
            yield first, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        cause = str(error).replace("\t", r"\t")
        raise SuiteError(
            f"{file}, line {last + 1}: not valid CSV, or cut off ({cause}). {_QUOTING}"
        ) from error
    _check_quotes(file, long_rows, delimiter, len(header))


def _check_quotes(
    file: File, long_rows: Mapping[tuple[int, int], Sequence[str]], delimiter: str, columns: int
) -> None:
    """Two stray quotes make one valid cell of all the rows between them.

    `long_rows` has the lines of each row of several, under the numbers of its first and its last.
    """
    tabs = delimiter == "\t" and columns > 1
    doubtful = [place for place, lines in long_rows.items() if _look_like_rows(lines, delimiter, columns)]
    # One cell that is plainly a text of several lines shows that the file's writer does quote. And prose
    # may have a comma in each line, but hardly a tab.
    quotes_are_meant = len(doubtful) < len(long_rows)
    if quotes_are_meant and not tabs:
        doubtful = [place for place in doubtful if _cannot_be_prose(long_rows[place], delimiter, columns)]
    if not doubtful:
        return
    first, last = doubtful[0]
    doubt = f"{file}, line {first}: quotes make one row of the lines up to {last}, which look like rows"
    if tabs and not quotes_are_meant:
        raise SuiteError(f"{doubt}. {_QUOTING}; or save the file as JSON lines")
    log.warning("%s. %s.", doubt, _QUOTING)


def _cannot_be_prose(lines: Sequence[str], delimiter: str, columns: int) -> bool:
    """Every line has a cell for each column, and no space follows a delimiter as it would in a sentence."""
    rows = [line.rstrip("\n").split(delimiter) for line in lines if line.strip()]
    later_cells = [cell for cells in rows for cell in cells[1:]]
    fit = columns > 1 and all(len(cells) == columns for cells in rows)
    return fit and all(cell[:1].strip() for cell in later_cells)


def _look_like_rows(lines: Sequence[str], delimiter: str, columns: int) -> bool:
    """Whether most have a cell for each column. A tab that indents a line divides no cells."""
    fits = [line.lstrip().count(delimiter) + 1 == columns for line in lines if line.strip()]
    return 2 * sum(fits) > len(fits)


def _find_header(
    lines: Sequence[str], file: File, columns: Sequence[Sequence[str]]
) -> tuple[int, str, list[str]]:
    fewest_missing = columns
    for number, line in enumerate(lines[:_HEADER_WITHIN], 1):
        # A header of one column fits any delimiter, so the suffix's own comes first.
        for delimiter in "\t,;|" if suffix(file) == ".tsv" else ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter))
            names = set(map(field_name, header))
            missing = [spellings for spellings in columns if names.isdisjoint(map(field_name, spellings))]
            if not missing:
                return number, delimiter, header
            fewest_missing = min(fewest_missing, missing, key=len)
    wanted = ", ".join(" or ".join(spellings) for spellings in fewest_missing)
    raise SuiteError(f"{file}, line 1: the header lacks these columns: {wanted}")
