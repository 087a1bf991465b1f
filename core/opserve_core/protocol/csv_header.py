"""Separates the titles and the header of a CSV file from its data, by the documented rules."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opserve_core.errors import RequestError, format_value
from opserve_core.protocol.csv_cells import (
    find_decimal_marks,
    has_digit,
    is_missing,
    is_text,
    is_text_column,
    is_value,
    parse_number,
)
from opserve_core.protocol.csv_rows import Row

HEADER_OPTION = "--header (header=true)"
_NO_HEADER_OPTION = "--no-header (header=false)"
_DATE_COLUMN_NAMES = "date", "datetime", "timestamp"
_YEARS = frozenset(map(str, range(1900, 2101)))


@dataclass(frozen=True)
class Layout:
    """A table's data `rows`, and one name per column, which is empty if the column has none.

    `label_indices` are the columns that the header declares to have labels, even numeric ones.
    """

    rows: list[Row]
    names: list[str]
    label_indices: frozenset[int]


def find_layout(
    rows: list[Row], delimiter: str, decimal: str | None, has_header: bool | None
) -> Layout:
    """Split `rows` into column names and data. Unless `has_header` is set, reject ambiguity."""
    return _LayoutParser(rows, delimiter, decimal, has_header).parse()


class _LayoutParser:
    """Classifies the rows above the first row with a value, and that row itself."""

    def __init__(
        self, rows: list[Row], delimiter: str, decimal: str | None, has_header: bool | None
    ) -> None:
        self._rows, self._delimiter = rows, delimiter
        self._decimal, self._has_header = decimal, has_header
        self._first_index = _find_first_value_row(rows)
        self._first = rows[self._first_index]
        self._below = [row for row in rows[self._first_index + 1 :] if not row.is_blank]
        body = self._below or [self._first]
        self._width = Counter(len(row.cells) for row in body).most_common(1)[0][0]
        self._check_widths(body)
        self._text_indices = {
            i
            for i in range(self._width)
            if is_text_column([row.cells[i] for row in body])
            and not any(map(is_value, self._first.cells[i : i + 1]))
        }
        # A column that is empty from the first value on may have a label above that.
        self._non_label_indices = [
            i
            for i in range(self._width)
            if i not in self._text_indices
            and (i == 0 or any(self._first.cells[i : i + 1]) or any(row.cells[i] for row in body))
        ]

    def parse(self) -> Layout:
        """Return the layout of the rows."""
        header, start = self._split_leading_rows()
        if self._is_header_row(header):
            header, start = [*header, self._first], self._first_index + 1
        has_index_name = len(header) > 1 and self._is_index_name_row(header, self._rows[start:])
        rows = self._select_data_rows(self._rows[start + has_index_name :], has_header=bool(header))
        if not header:
            return Layout(rows, [""] * self._width, frozenset())
        names = self._join_names([self._align_names(row, rows) for row in header])
        has_index = self._width > 1 and (has_index_name or not names[0])
        if has_index_name:
            names[0] = self._rows[start].cells[0]
        else:
            self._check_last_header_row(header)
        date_indices = {i for i, name in enumerate(names) if _is_date_name(name)}
        return Layout(rows, names, frozenset(date_indices | ({0} if has_index else set())))

    def _check_widths(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if not self._has_full_width(row):
                message = f"other rows have {self._width} cells, and this has {len(row.cells)}"
                raise row.make_error(message)

    def _has_full_width(self, row: Row) -> bool:
        return len(row.cells) >= self._width and not any(row.cells[self._width :])

    def _get_numeric_cells(self, row: Row) -> list[str]:
        """Return the cells of `row` in the columns that are not text."""
        return [x for i, x in enumerate(row.cells[: self._width]) if i not in self._text_indices]

    def _split_leading_rows(self) -> tuple[list[Row], int]:
        """Return the header rows above the first row with a value, and the data's start index."""
        start = self._first_index
        while start and self._can_be_data(self._rows[start - 1]):
            start -= 1
        above = [row for row in self._rows[:start] if any(row.cells)]
        header = [*itertools.takewhile(self._can_be_header, reversed(above))][::-1]
        if above and not header:
            self._check_title(above[-1])
        if header and self._has_header is False:
            start = next(i for i, row in enumerate(self._rows) if row is header[0])
            header = []
        elif not header:
            start = self._skip_titles(start)
        return header, start

    def _can_be_data(self, row: Row) -> bool:
        """Return whether `row` is blank or has only labels and missing values."""
        return row.is_blank or (
            self._has_full_width(row)
            and not any(is_text(row.cells[i]) for i in self._non_label_indices)
        )

    def _can_be_header(self, row: Row) -> bool:
        """Return whether `row`, which has no value, has names rather than a title."""
        if self._width > 1 and not any(row.cells[1:]):
            # One cell is a title, unless it is above R's row names, which are quoted or 1, 2, ...
            is_quoted = row.has_quotes and self._first.has_quotes
            row_names = [x.cells[0] for x in (self._first, *self._below[:1])]
            is_numbered = self._delimiter != "," and row_names == ["1", "2"]
            if len(row.cells) > 1 or not (is_quoted or is_numbered):
                return False
        elif self._has_full_width(row):
            return True
        return len(row.cells) == self._width - 1 and self._has_header is not False

    def _check_title(self, title: Row) -> None:
        """Reject `title`, the last row above the data, if it may name a different column count."""
        if self._has_header is False or self._has_full_width(title):
            return
        if len(title.cells) > 1 and any(title.cells[1:]) and self._delimiter != " ":
            raise title.make_error(
                f"the header has {len(title.cells)} cells, and the data has {self._width}; "
                f"name each column, or set {_NO_HEADER_OPTION} if the line is a title"
            )
        if len(title.cells) > 1 or self._has_header:
            return
        text = self._delimiter.join(self._first.cells)
        marks = find_decimal_marks(text)
        if self._decimal in marks if self._decimal else marks:
            raise self._first.make_error(
                f"under one name, {format_value(text)} may be one number or more; name each "
                f"column, set `decimal`, or set {_NO_HEADER_OPTION} if line {title.line} is a title"
            )

    def _skip_titles(self, start: int) -> int:
        """Return the first data row's index, from `start`, in a table with no names above it."""
        if self._has_header is False:
            return start
        for index in range(start, self._first_index):
            row = self._rows[index]
            # A title that a spreadsheet pads with empty cells looks like a row of missing values.
            if row.is_blank or not is_text(row.cells[0]) or any(row.cells[1:]):
                continue
            if self._has_header or _has_date_name(self._first):
                return self._first_index
            raise _make_ambiguity_error(row, "a title or a row of missing values")
        return start

    def _is_header_row(self, header: Sequence[Row]) -> bool:
        """Return whether the first row with a value has names, given the `header` rows above it."""
        row = self._first
        if self._has_header is False:
            return False
        if _has_date_name(row):
            return True
        if header:
            names = self._get_numeric_cells(header[-1])
            is_incomplete = len(set(names)) < len(names) or not row.cells[0]
            if not (is_incomplete and self._has_years()):
                return False
            if self._has_header:
                return True
            raise row.make_error(
                f"{self._format_row(row)} may be a header row or data; set {HEADER_OPTION} if it "
                "has names, or else give each column a distinct name and each row a label"
            )
        if self._has_header or self._has_pandas_default_names():
            return True
        if self._below and not self._has_full_width(row):
            raise row.make_error(
                f"other rows have {self._width} cells, and this has {len(row.cells)}; "
                f"set {HEADER_OPTION} if it has column names"
            )
        if self._below and (
            self._has_years()
            or self._has_column_indices()
            or self._has_integers_above_fractions()
            or self._has_name_above_labels()
        ):
            raise _make_ambiguity_error(row, "column names or data")
        return False

    def _has_pandas_default_names(self) -> bool:
        """Return whether the first row is `,0,1,...`, above an index of integers or text."""
        cells = self._first.cells
        return (
            cells == ("", *map(str, range(max(len(cells) - 1, 1))))
            and bool(self._below)
            and (0 in self._text_indices or all(_is_integer(x.cells[0]) for x in self._below))
        )

    def _has_years(self) -> bool:
        """Return whether the first row's numbers are sorted years, unlike the next row's."""
        years = [*filter(is_value, self._first.cells)]
        return (
            bool(self._below)
            and _YEARS.issuperset(years)
            and sorted(set(years)) in (years, years[::-1])
            and not all(
                below in _YEARS
                for cell, below in zip(self._first.cells, self._below[0].cells, strict=False)
                if cell in _YEARS
            )
        )

    def _has_column_indices(self) -> bool:
        """Return whether the first row is 0, 1, ..., unlike a row of the data below it."""
        indices = [*filter(None, self._get_numeric_cells(self._first))]
        if indices != [*map(str, range(len(indices)))]:
            return False
        if len(indices) == 1:
            return self._has_only_fractions_below()
        small_integers = {str(i) for i in range(-len(indices), 2 * len(indices))}
        rows = ([*filter(is_value, self._get_numeric_cells(row))] for row in self._below)
        return not small_integers.issuperset(next(filter(None, rows), []))

    def _has_only_fractions_below(self) -> bool:
        """Return whether no row below the first has a number that is written as an integer."""
        return not any(_is_integer(x) for row in self._below for x in self._get_numeric_cells(row))

    def _has_integers_above_fractions(self) -> bool:
        """Return whether the first row has distinct integers, and no other row has an integer."""
        cells = [*filter(is_value, self._first.cells)]
        return (
            self._width > 2
            and len(set(cells)) == len(cells) > 1
            and all(map(_is_integer, cells))
            and self._has_only_fractions_below()
        )

    def _has_name_above_labels(self) -> bool:
        """Return whether the first row's label is empty, or lacks the digits of all the others."""
        label = self._first.cells[0]
        return 0 in self._text_indices and (
            not label or (not has_digit(label) and all(has_digit(x.cells[0]) for x in self._below))
        )

    def _is_index_name_row(self, header: Sequence[Row], rows: Sequence[Row]) -> bool:
        """Return whether `rows` starts with the index's name, as pandas writes below a `header`."""
        if len(rows) < 2 or self._width == 1 or any(rows[0].cells[1:]):
            return False
        name = rows[0].cells[0]
        if not is_text(name) or has_digit(name):
            return False
        if _is_date_name(name) or has_digit(rows[1].cells[0]) or self._has_header:
            return True
        raise rows[0].make_error(
            f"{format_value(name)} may be the index's name or a row of missing values; set "
            f"{HEADER_OPTION} if it is a name, or else write NA in its empty cells"
        )

    def _check_last_header_row(self, header: Sequence[Row]) -> None:
        """Reject a second `header` row that may be data, with a word for its missing values."""
        row = header[-1]
        if len(header) < 2 or 0 not in self._text_indices or _has_date_name(row):
            return
        label, words = row.cells[0], {*filter(is_text, self._get_numeric_cells(row))}
        if label and not self._has_header and (has_digit(label) or len(words) == 1):
            raise row.make_error(
                f"{self._format_row(row)} may be a header row or data; set {HEADER_OPTION} if it "
                "has names, or else write NA for a missing value"
            )

    def _select_data_rows(self, rows: list[Row], *, has_header: bool) -> list[Row]:
        """Return `rows` without the blank rows that are not rows of missing values."""
        start = next((i for i, row in enumerate(rows) if not row.is_blank), None)
        if start is None:
            raise _make_empty_table_error()
        stop = next(i for i in range(len(rows), 0, -1) if not rows[i - 1].is_blank)
        # Blank rows separate a title from the data, but can be data at the start of the file.
        is_at_start = rows[0] is self._rows[0] and self._width > 1
        rows = rows[0 if has_header or is_at_start else start : stop]
        rows = [
            row
            for row in rows
            if not row.is_blank or (len(row.cells) >= self._width and 0 not in self._text_indices)
        ]
        self._check_widths(rows)
        return rows

    def _align_names(self, header_row: Row, rows: Sequence[Row]) -> Sequence[str]:
        """Return one cell of `header_row` for each column of `rows`."""
        names = header_row.cells
        if self._has_full_width(header_row):
            return names[: self._width]
        if len(names) != self._width - 1:
            self._check_widths([header_row])
        if not any(row.cells[self._width - 1] for row in rows):  # a trailing delimiter
            return [*names, ""]
        if 0 in self._text_indices or self._has_header:  # R omits the row names' header cell.
            return ["", *names]
        raise header_row.make_error(
            f"the header names {len(names)} of {self._width} columns; set "
            f"{HEADER_OPTION} if the first column has row names, or else name each column"
        )

    def _join_names(self, header: Sequence[Sequence[str]]) -> list[str]:
        """Return the last row of `header`, joined with the others if its names are not distinct."""
        columns = [*zip(*header, strict=True)]
        last_names = [next(filter(None, reversed(cells)), "") for cells in columns]
        if len(set(last_names)) == len(last_names):
            return last_names
        return [
            name if i in self._text_indices or _is_date_name(name) else " ".join(filter(None, x))
            for i, (name, x) in enumerate(zip(last_names, columns, strict=True))
        ]

    def _format_row(self, row: Row) -> str:
        return format_value(self._delimiter.join(row.cells))


def _find_first_value_row(rows: Sequence[Row]) -> int:
    """Return the index of the first row with a value, or else with a missing value's marker."""
    for predicate in (is_value, lambda cell: cell and is_missing(cell)):
        for index, row in enumerate(rows):
            if any(map(predicate, row.cells)):
                return index
    raise _make_empty_table_error()


def _is_date_name(cell: str) -> bool:
    return cell.lower() in _DATE_COLUMN_NAMES


def _has_date_name(row: Row) -> bool:
    return any(map(_is_date_name, row.cells))


def _is_integer(cell: str) -> bool:
    return type(parse_number(cell, ".")) is int


def _make_ambiguity_error(row: Row, alternatives: str) -> RequestError:
    return row.make_error(
        f"{format_value([*filter(None, row.cells)])} may be {alternatives}; "
        f"set {HEADER_OPTION} if the table has a header, or else {_NO_HEADER_OPTION}"
    )


def _make_empty_table_error() -> RequestError:
    return RequestError("invalid_file", "the table has no row of numbers")
