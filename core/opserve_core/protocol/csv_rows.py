"""Splits the text of a CSV file into rows of cells."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from opserve_core.errors import RequestError
from opserve_core.protocol.csv_cells import has_digit

# In order of precedence.
_DELIMITERS = "\t;|, "
_DELIMITER_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])')
_COMMENT = re.compile(r" *#( |$)")
_SAMPLE_LINE_COUNT = 100


@dataclass(slots=True)
class Row:
    """A record that ends on line number `line`, and whether that line has `"` and has `""`."""

    line: int
    cells: tuple[str, ...]
    has_quotes: bool
    has_empty_quotes: bool

    @property
    def is_blank(self) -> bool:
        """Whether the row has only delimiters and whitespace."""
        return not (self.has_empty_quotes or any(self.cells))

    def make_error(self, message: str) -> RequestError:
        """Return an error with `message` and the row's line number."""
        return RequestError("invalid_file", f"line {self.line}: {message}")


def split_rows(text: str, decimal: str | None) -> tuple[str, list[Row]]:
    """Return the delimiter of `text`, whose decimal mark is `decimal`, and its rows."""
    # On Windows, `csv.writer` ends lines with CR CR LF in a file opened without `newline=""`.
    text = text.replace("\r\r\n", "\n")
    if declaration := _DELIMITER_DECLARATION.match(text):
        delimiter, text = declaration[1], "#" + text[declaration.end() :]
    else:
        delimiter = _detect_delimiter(text, decimal)
    rows: list[Row] = []
    line, line_number, record_start = "", 0, 0

    def read_lines() -> Iterator[str]:
        nonlocal line, line_number, record_start
        for line in io.StringIO(text, newline=None):
            line_number += 1
            if record_start or not _COMMENT.match(line):  # A quoted cell can span lines.
                record_start = record_start or line_number
                yield line.rstrip(" \n") + "\n"

    reader = csv.reader(read_lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    # A new object per byte or two of the file would exceed `CSV_MEMORY_PER_BYTE`, so equal rows of
    # one character, equal cells with undecodable bytes, and consecutive blank rows are shared.
    shared_rows, shared_cells = dict[tuple[str, ...], tuple[str, ...]](), dict[str, str]()
    try:
        for raw_cells in reader:
            cells = tuple(map(str.strip, raw_cells)) or ("",)
            if "\N{REPLACEMENT CHARACTER}" in line:
                cells = tuple(map(shared_cells.setdefault, cells, cells))
            if len(line) <= 2:
                cells = shared_rows.setdefault(cells, cells)
            is_repeated = line == "\n" and rows and rows[-1].is_blank and rows[-1].cells == cells
            rows.append(
                rows[-1] if is_repeated else Row(line_number, cells, '"' in line, '""' in line)
            )
            record_start = 0
    except csv.Error as error:
        message = f"line {record_start}: this is not a CSV file: {error}"
        raise RequestError("invalid_file", message) from None
    return delimiter, rows


def _detect_delimiter(text: str, decimal: str | None) -> str:
    """Return the first of `_DELIMITERS` that most lines with a digit have outside quotes."""
    lines = (x for x in io.StringIO(text, newline=None) if x.strip() and not _COMMENT.match(x))
    sample = "".join(itertools.islice(lines, _SAMPLE_LINE_COUNT))
    sample = re.sub(r'"[^"]*"', lambda match: '"0"' if has_digit(match[0]) else '""', sample)
    all_lines = [line.strip(" ") for line in sample.rstrip("\n").split("\n")]
    data_lines = [*filter(has_digit, all_lines)] or all_lines
    if len(data_lines) % 2 == 0:  # The last line, which is not a title, breaks a tie.
        data_lines.append(data_lines[-1])
    for delimiter in _DELIMITERS:
        # The decimal mark is also the delimiter only if the numbers are quoted.
        is_allowed = delimiter != decimal or re.search('"0",|,"0"', data_lines[-1])
        if is_allowed and 2 * sum(delimiter in line for line in data_lines) > len(data_lines):
            return delimiter
    return ";"
