"""Reads a numeric table from a CSV file, as written by a program or a spreadsheet."""

import array
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opserve_core.dtypes import Array, DType, Number
from opserve_core.errors import RequestError, format_value
from opserve_core.protocol.csv_cells import (
    MAX_NUMBER_LENGTH,
    find_decimal_marks,
    is_missing,
    is_text,
    is_text_column,
    parse_number,
    parse_unformatted,
)
from opserve_core.protocol.csv_header import HEADER_OPTION, Layout, find_layout
from opserve_core.protocol.csv_rows import Row, split_rows
from opserve_core.protocol.json_values import parse_array

CSV_SUFFIXES = ".csv", ".tsv", ".txt"
# The bytes of memory to reserve for parsing, per byte of the file.
CSV_MEMORY_PER_BYTE = 100

_TOTAL_LABEL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_NUMBER_WITH_UNIT = re.compile(
    r"[-+]?[0-9.,]+ ?(?!jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z°µ/]+"
    r"|[a-z]{3} ?-?[0-9]+[.,][0-9.,]+|%",
    re.IGNORECASE,
)
# A number next to a symbol that was saved in another code page.
_MISENCODED_NUMBER = re.compile(r"[-(]?(\ufffd ?[-0-9.,]+|[0-9.,]+\W?\ufffd)\)?")
# Rows are converted in chunks of this size, so that other threads can take the GIL.
_CHUNK_ROWS = 1 << 12


class Table(NamedTuple):
    """A parsed table. `columns` names the array's columns; `labels` has the non-numeric ones."""

    array: Array
    columns: list[str]
    labels: dict[str, list[str]]


def read_table(
    content: bytes | bytearray,
    dtype: DType | None = None,
    *,
    decimal: str | None = None,
    has_header: bool | None = None,
) -> Table:
    """Parse the CSV file `content` as `dtype`. A single column becomes a vector.

    A missing value is NaN. `decimal` is the decimal mark, and `has_header` is whether the first row
    has column names. Each is inferred if None, and a file in which it is ambiguous is rejected.
    """
    text = content.decode(json.detect_encoding(content), errors="replace")
    delimiter, rows = split_rows(text, decimal)
    layout = find_layout(rows, delimiter, decimal, has_header)
    rows = layout.rows
    # Unboxed indices, and no object per numeric column, keep a wide table's memory use low.
    numeric_indices, labels = array.array("I"), dict[str, list[str]]()
    name_counts = Counter(layout.names)
    for index in _select_columns(layout):
        cells = _get_column(rows, index)
        if index in layout.label_indices or is_text_column(cells):
            _check_labels(rows, cells)
            name = _make_unique_name(layout.names, name_counts, index)
            labels[name] = cells.copy()  # The copy has no spare capacity.
        else:
            numeric_indices.append(index)
    if not numeric_indices:
        raise RequestError("invalid_file", "the table has no column of numbers")
    decimal = decimal or _detect_decimal_mark(rows, numeric_indices, delimiter)
    may_have_header = has_header is None and not any(layout.names)
    columns = (
        _parse_column(rows, _get_column(rows, i), decimal, may_have_header) for i in numeric_indices
    )
    matrix = _stack_columns(columns, len(rows), dtype)
    column_names = [_make_unique_name(layout.names, name_counts, i) for i in numeric_indices]
    return Table(matrix[:, 0] if len(column_names) == 1 else matrix, column_names, labels)


def _get_column(rows: Sequence[Row], index: int) -> list[str]:
    return [row.cells[index] for row in rows]


def _make_unique_name(names: Sequence[str], name_counts: Counter[str], index: int) -> str:
    """Return the name at `index`, with the column's number if it is empty or repeated."""
    if not (name := names[index]):
        return f"column {index + 1}"
    return f"{name} (column {index + 1})" if name_counts[name] > 1 else name


def _select_columns(layout: Layout) -> Sequence[int]:
    """Return the indices of the columns of `layout`, without those that are only padding."""
    indices = [
        i for i, name in enumerate(layout.names) if name or any(x.cells[i] for x in layout.rows)
    ]
    if any(layout.names):
        return indices
    # Without a header, an empty column has missing values unless it is unquoted and at an edge.
    if layout.rows[0].has_empty_quotes:
        return range(len(layout.names))
    return range(indices[0], indices[-1] + 1)


def _detect_decimal_mark(rows: Sequence[Row], indices: Sequence[int], delimiter: str) -> str:
    """Return the decimal mark of the first unambiguous number in the columns at `indices`."""
    ambiguous = None
    for row in rows:
        for index in indices:
            if "." not in (cell := row.cells[index]) and "," not in cell:
                continue
            if len(marks := find_decimal_marks(cell)) == 1:
                return marks[0]
            if marks and ("," in cell or delimiter == ";"):
                ambiguous = ambiguous or (row, cell)
    if ambiguous:
        row, cell = ambiguous
        message = f"{format_value(cell)} may have a decimal mark or a thousands separator"
        raise row.make_error(f"{message}; save it without separators, or set `decimal`")
    return "."


def _check_labels(rows: Sequence[Row], labels: Sequence[str]) -> None:
    """Reject `labels` that are numbers with a unit or a misencoded symbol, or end in a total."""
    present = [(row, x) for row, x in zip(rows, labels, strict=True) if not is_missing(x)]
    messages = {
        _NUMBER_WITH_UNIT: "has a unit; move that to the column's name",
        _MISENCODED_NUMBER: "has a sign that is not UTF-8; save the file as CSV UTF-8",
    }
    for pattern, message in messages.items():
        if present and all(pattern.fullmatch(x[:MAX_NUMBER_LENGTH]) for _, x in present):
            row, label = present[0]
            raise row.make_error(f"{format_value(label)} {message}")
    if _TOTAL_LABEL.fullmatch(labels[-1]):
        message = f"{format_value(labels[-1])} would be read as data; delete that row"
        raise rows[-1].make_error(message)


def _parse_column(
    rows: Sequence[Row], cells: Sequence[str], decimal: str, may_have_header: bool
) -> list[Number]:
    """Parse `cells`, one from each of `rows`. `may_have_header` selects an error's hint."""

    def parse_chunk(chunk: slice) -> Iterator[Number]:
        for row, cell in zip(rows[chunk], cells[chunk], strict=True):
            if (number := parse_number(cell, decimal)) is None:
                hint = "for a missing value, leave the cell empty or write NA"
                if find_decimal_marks(cell):
                    hint = f"the decimal mark is {format_value(decimal)}"
                elif may_have_header and row is rows[0] and is_text(cell):
                    hint = f"set {HEADER_OPTION} if the row has column names"
                message = f"{format_value(cell)} is not a number, in a numeric column; {hint}"
                raise row.make_error(message)
            yield number

    numbers: list[Number] = []
    for start in range(0, len(cells), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        numbers += (decimal == "." and parse_unformatted(cells[chunk])) or parse_chunk(chunk)
    return numbers


def _stack_columns(columns: Iterable[list[Number]], row_count: int, dtype: DType | None) -> Array:
    """Return `columns`, of `row_count` numbers each, as a matrix. `dtype` is inferred if None."""
    numbers = [*itertools.chain.from_iterable(columns)]
    kinds = {type(number) for number in numbers}
    dtype = dtype or DType.from_scalar(0.0 if float in kinds else 0 if int in kinds else False)
    matrix = np.empty((row_count, len(numbers) // row_count), dtype.numpy)
    for i in range(matrix.shape[1]):
        column = numbers[i * row_count : (i + 1) * row_count]
        if bool in kinds and dtype is not DType.BOOL:
            column = [number + 0 if type(number) is bool else number for number in column]
        matrix[:, i] = parse_array(column, dtype)
    return matrix
